//! Keeps a query with many tasks from filling the engine's queue, where other queries would wait behind them all.
//!
//! DataFusion spawns a task for each partition, so a `UNION` of 60 tables has over a hundred. A query's first tasks run
//! freely. Each of the others needs one of a few *slots* for each poll, and waits for it outside the engine's queue.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use datafusion::common::utils::get_available_parallelism;
use tokio::sync::Semaphore;

/// For each core, this many of a query's tasks need no slot. That is enough for a join or a `GROUP BY`.
const FREE_TASKS_PER_CORE: usize = 4;

/// Limits how many of one query's tasks are in the engine's queue at once.
pub struct TaskSlots {
    /// A task that gets one of these permits keeps it for its whole life, and needs no slot.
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

/// Runs `task` to its end, and holds a slot for each poll of it.
async fn run_in_slots<F: Future + Unpin>(slots: &Semaphore, mut task: F) -> F::Output {
    loop {
        let slot = slots.acquire().await;
        // While this task waits in the queue with its slot, the query's other queued tasks find no slot free, and leave
        // the queue.
        go_to_back_of_queue().await;
        if let Poll::Ready(output) = futures::poll!(&mut task) {
            return output;
        }
        drop(slot);
        // Wait, with no slot, until `task` is woken.
        futures::pending!();
    }
}

impl TaskSlots {
    pub fn new() -> Self {
        let cores = get_available_parallelism();
        let free_passes = Semaphore::new(FREE_TASKS_PER_CORE * cores);
        Self { free_passes: free_passes.into(), slots: Semaphore::new(cores).into() }
    }

    /// Wraps a task that is about to be spawned. Spawn the result as a task of its own: once it has been handed a slot,
    /// it keeps that slot until it is next polled.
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

    let few = (FREE_TASKS_PER_CORE + 1) * get_available_parallelism();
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
