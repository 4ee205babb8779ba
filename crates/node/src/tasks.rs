//! Starts the node's tasks, and tells them when the node stops.
//!
//! Every task has a name, and a panic in one is never left unnoticed. It ends the process ([`spawn`]), fails the one
//! call that the task served ([`spawn_for_call`]), or is caught by an owner that starts the work again
//! ([`catch_panic`]).

use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use tokio_util::sync::CancellationToken;
use weirgate_api::{Error, Reason};
use weirgate_tasks::Panicked;
pub use weirgate_tasks::{essential, spawn};

use crate::error::{self, Result};

/// Runs `work`, and turns a panic in it into an error for the caller, which names the task.
///
/// The caller must drop whatever state `work` was changing, since the panic may have left it half changed.
pub async fn catch_panic<T>(name: &'static str, work: impl Future<Output = T>) -> Result<T> {
    weirgate_tasks::catch_panic(name, work).await.map_err(panic_to_error)
}

fn panic_to_error(Panicked { task }: Panicked) -> Error {
    Error::new(Reason::Interrupted, format!("the server's task \"{task}\" failed; its log says why"))
}

/// Runs one call's blocking work on a thread for such work. A panic in it fails that call.
pub async fn run_blocking<T: Send + 'static>(
    name: &'static str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let task = tokio::task::spawn_blocking(move || weirgate_tasks::catch_blocking_panic(name, work));
    // The task is cancelled only when the whole runtime shuts down.
    task.await.map_err(|_| error::stopping())?.map_err(panic_to_error)
}

/// Starts the work of one call in a task of its own, so that it runs to its end even if the caller leaves.
///
/// The work begins at once. The returned future only waits for its result, and can be dropped.
pub fn spawn_for_call<T, F>(name: &'static str, work: F) -> impl Future<Output = Result<T>> + Unpin + use<T, F>
where
    T: Send + 'static,
    F: Future<Output = T> + Send + 'static,
{
    let task = tokio::spawn(catch_panic(name, work));
    // The task is cancelled only when the whole runtime shuts down.
    task.map(|joined| joined.unwrap_or_else(|_| Err(error::interrupted())))
}

/// These are the stages that a node goes through when it stops, in order.
#[derive(Clone, Default)]
pub struct Lifecycle {
    /// The node takes no more calls, and ends those that stream.
    pub stopping: CancellationToken,
    /// The calls have ended, and the tables have stored their rows.
    pub stopped_serving: CancellationToken,
    /// The shards have made their last commits.
    pub stopped: CancellationToken,
}

impl Lifecycle {
    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Starts an [`essential`] task that runs until the node has stopped.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        spawn(name, self.stopped.clone().run_until_cancelled_owned(task));
    }

    /// Waits for `work`, or fails once the node begins to stop.
    pub async fn unless_stopping<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.stopping.run_until_cancelled(work).await.ok_or_else(error::stopping)
    }

    /// Ends a stream with an error once the node begins to stop, so that a part of it cannot pass for the whole.
    pub fn fail_on_stop<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let stopping = self.stopping.clone();
        let mut items = items.boxed();
        Box::pin(async_stream::try_stream! {
            while let Some(item) = stopping.run_until_cancelled(items.next()).await.ok_or_else(error::stopping)? {
                yield item?;
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_in_a_call_fails_that_call_and_names_its_task() {
        let error = spawn_for_call("some call", async { panic!("planted") }).await.unwrap_err();
        assert_eq!(error.reason(), Reason::Interrupted);
        assert!(error.to_string().contains("some call"), "{error}");
    }
}
