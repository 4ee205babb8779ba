//! Keeps a query with many tasks from filling the engine's queue, where other queries would wait behind them all.
//!
//! DataFusion spawns a task for each partition, so a `UNION` of 60 tables has over a hundred. A query's first tasks run
//! freely. Each of the others needs one of a few *slots* for each poll, and waits for it outside the engine's queue.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use datafusion::common::utils::get_available_parallelism;
use tokio::sync::Semaphore;

/// So many of a query's tasks need no slot, for each core. That is enough for a join or a group.
const FREE_TASKS_A_CORE: usize = 4;

/// This shares the processor among the tasks of one query.
pub struct TaskSlots {
    /// A task holds one of these for its whole life, and then needs no slot.
    free_passes: Arc<Semaphore>,
    slots: Arc<Semaphore>,
}

/// Puts the current task at the back of the engine's queue. Tokio's `yield_now` may hold it back for many more turns.
async fn go_to_back_of_queue() {
    let wake = poll_fn(|context| {
        context.waker().wake_by_ref();
        Poll::Ready(())
    });
    wake.await;
    futures::pending!();
}

async fn run_in_slots<F: Future + Unpin>(slots: &Semaphore, mut task: F) -> F::Output {
    loop {
        let slot = slots.acquire().await;
        // While this task waits there with its slot, the query's other queued tasks find none free, and leave the queue.
        go_to_back_of_queue().await;
        if let Poll::Ready(output) = futures::poll!(&mut task) {
            return output;
        }
        drop(slot);
        futures::pending!();
    }
}

impl TaskSlots {
    pub fn new() -> Self {
        let cores = get_available_parallelism();
        let free_passes = Semaphore::new(FREE_TASKS_A_CORE * cores);
        Self { free_passes: free_passes.into(), slots: Semaphore::new(cores).into() }
    }

    /// Wraps a task that is about to be spawned. Spawn the wrapper by itself: once it is handed a slot, it keeps that
    /// until it is polled.
    pub fn admit<F: Future + Unpin>(&self, task: F) -> impl Future<Output = F::Output> + use<F> {
        let free_pass = self.free_passes.clone().try_acquire_owned();
        let slots = self.slots.clone();
        async move {
            match free_pass {
                Ok(_held_until_it_ends) => task.await,
                Err(_) => run_in_slots(&slots, task).await,
            }
        }
    }
}

#[cfg(test)]
#[tokio::test]
async fn another_query_waits_for_only_a_few_of_many_tasks_and_all_of_those_end() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    let few = (FREE_TASKS_A_CORE + 1) * get_available_parallelism();
    let many = 100 * few;
    let slots = TaskSlots::new();
    let steps = Arc::new(AtomicUsize::new(0));
    let spawn_task = |_| {
        let steps = steps.clone();
        let work = Box::pin(async move {
            for _ in 0..3 {
                steps.fetch_add(1, Relaxed);
                go_to_back_of_queue().await;
            }
        });
        tokio::spawn(slots.admit(work))
    };
    let tasks = Vec::from_iter((0..many).map(spawn_task));
    let steps_so_far = steps.clone();
    let other_query = tokio::spawn(async move { steps_so_far.load(Relaxed) });

    let steps_waited = other_query.await.unwrap();
    assert!(steps_waited <= 3 * few, "it waited for {steps_waited} steps of {many} tasks");
    futures::future::try_join_all(tasks).await.unwrap();
    assert_eq!(steps.load(Relaxed), 3 * many);
}
