//! This crate starts named tasks and threads, and has the [`Backoff`] that paces every retry.
//!
//! A panic in a task is never left unnoticed. Either it ends the process ([`spawn`], [`spawn_blocking`] and
//! [`spawn_thread`]), or the task's owner is told of it ([`catch_panic`]) and fails a call or starts the work again.
//! The client library runs in the user's process, so it uses only [`catch_panic`].

mod backoff;

use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use tokio::task::JoinHandle;

pub use self::backoff::Backoff;

/// This says that a task has panicked. The panic has been logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Panicked {
    pub task: &'static str,
}

impl std::fmt::Display for Panicked {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the task \"{}\" has panicked", self.task)
    }
}

impl Panicked {
    fn log(task: &'static str) -> Self {
        tracing::error!(task, "a task has panicked; this is a fault in weirgate, so please report it");
        Self { task }
    }

    /// All that was acknowledged is durable, so it is safe to end. Going on would leave a process that looks ready and
    /// is not.
    fn end_process(self) -> ! {
        tracing::error!(task = self.task, "weirgate cannot go on without this task, so the process ends");
        std::process::exit(1)
    }
}

/// Runs `work`, and returns an error that names the task if it panics.
///
/// The caller must then drop whatever state `work` was changing, since the panic may have left it half changed.
pub async fn catch_panic<T>(name: &'static str, work: impl Future<Output = T>) -> Result<T, Panicked> {
    AssertUnwindSafe(work).catch_unwind().await.map_err(|_| Panicked::log(name))
}

/// Wraps a task that the process cannot do without, so that a panic in it ends the process.
pub async fn essential<T>(name: &'static str, task: impl Future<Output = T>) -> T {
    catch_panic(name, task).await.unwrap_or_else(|panicked| panicked.end_process())
}

/// Starts an [`essential`] task.
pub fn spawn<T: Send + 'static>(name: &'static str, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    tokio::spawn(essential(name, task))
}

/// Does the same as [`catch_panic`], for work that blocks.
pub fn catch_blocking_panic<T>(name: &'static str, work: impl FnOnce() -> T) -> Result<T, Panicked> {
    std::panic::catch_unwind(AssertUnwindSafe(work)).map_err(|_| Panicked::log(name))
}

fn run_essential<T>(name: &'static str, work: impl FnOnce() -> T) -> T {
    catch_blocking_panic(name, work).unwrap_or_else(|panicked| panicked.end_process())
}

/// Runs blocking work on one of the runtime's threads for such work. A panic in it ends the process.
pub fn spawn_blocking<T: Send + 'static>(
    name: &'static str,
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    tokio::task::spawn_blocking(move || run_essential(name, work))
}

/// Runs `work` on a new thread. A panic in it ends the process.
pub fn spawn_thread(name: &'static str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(move || run_essential(name, work))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[tokio::test]
    async fn a_panic_that_is_caught_names_its_task() {
        assert_eq!(catch_panic("some task", async { panic!("planted") }).await, Err(Panicked { task: "some task" }));
    }

    /// The test runs itself again as a child process, and the child is the one that panics.
    #[tokio::test]
    async fn a_panic_in_an_essential_task_ends_the_process() {
        const PANICS_IN: &str = "WEIRGATE_TEST_PANICS_IN";
        match std::env::var(PANICS_IN).as_deref() {
            Ok("task") => drop(spawn("some task", async { panic!("planted") }).await),
            Ok("blocking") => drop(spawn_blocking("some work", || panic!("planted")).await),
            Ok(_) => {
                spawn_thread("some thread", || panic!("planted")).unwrap();
                // This only bounds the test. The thread ends the process long before.
                std::thread::sleep(std::time::Duration::from_secs(30));
            }
            Err(_) => {
                for kind in ["task", "blocking", "thread"] {
                    let mut child = Command::new(std::env::current_exe().unwrap());
                    child.arg("a_panic_in_an_essential_task_ends_the_process").env(PANICS_IN, kind);
                    assert_eq!(child.output().unwrap().status.code(), Some(1), "{kind}");
                }
            }
        }
    }
}
