//! A pool of workers that serves several pipelines. Start at [`run`].
//!
//! A *pipeline* is a stream together with one of its groups. The pool joins each group as one reader, and reaches the
//! server only through the client library. One task, the scheduler, owns all of the pool's state. It groups records
//! into *tasks* (one record, or one batch), gives each task to a worker, and turns the worker's reply into a verdict.
//!
//! Invariant: a worker and its children are dead before a record that it left unanswered is given back or fails.
//! Invariant: no worker outlives the pool's process, however that process ends.
//! Invariant: a failure uses up one of a record's attempts only if that record is known to have caused it.

pub mod fuzzing;
mod guard;
mod handlers;
mod lines;
mod memory;
mod pipeline_runner;
mod process;
mod scheduler;
mod settings;
mod shares;
mod sink;
mod status;
mod task;
mod worker;

use std::ffi::OsString;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use weirgate_client::Client;

pub use self::guard::run_guard;
pub use self::handlers::Url;
use self::scheduler::Scheduler;
pub use self::settings::*;
pub use self::status::{PipelineStatus, Status};

/// The `tracing` target under which the pool logs what its workers print.
pub const WORKER_LOG: &str = "worker";

/// An error that ends the whole pool. A record's failure is a verdict, and never one of these errors.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot start {program:?}: {cause}; check its path, and that it is executable. No record used up an attempt"
    )]
    CannotStart { program: OsString, cause: std::io::Error },

    #[error(
        "the worker {ending} before it read a record, each time it was started; try the command by itself. \
         No record used up an attempt"
    )]
    NeverReads { ending: String },

    #[error("cannot write to standard output: {0}")]
    Output(std::io::Error),

    #[error("cannot use https: {0}; install the system's CA certificates, or name a file of them in SSL_CERT_FILE")]
    NoCertificates(std::io::Error),

    #[error("HTTPS_PROXY must be such as http://HOST:PORT; change it, or name the URL's host in NO_PROXY")]
    UnusableProxy,

    #[error(transparent)]
    Server(#[from] weirgate_client::Error),
}

/// Lets the caller of [`run`] control and watch the pool while it runs.
#[derive(Default)]
pub struct Controls {
    /// Cancel this to stop gracefully. The pool starts no new records, and ends when the running ones have finished or
    /// [`Settings::grace`] has passed.
    pub stop: CancellationToken,
    /// Cancel this to kill the workers at once, and give their records back to the groups.
    pub abort: CancellationToken,
    /// Notify this to replace the workers one by one. That begins once a new worker has shown that it works.
    pub reload: Notify,
    /// The scheduler updates this status each time that it has handled some events.
    pub status: Mutex<Status>,
}

/// Runs a pool until it is stopped or fails, and then leaves the pipelines' groups. The groups must already exist.
pub async fn run(client: Client, settings: Settings, controls: Arc<Controls>) -> Result<(), Error> {
    // The scheduler is spawned, not awaited here, so that it can share a thread with the tasks that it talks to.
    let scheduling = weirgate_tasks::spawn("schedule workers", async move {
        let scheduler = Scheduler::start(client, settings, controls).await?;
        scheduler.run().await
    });
    scheduling.await.expect("nothing aborts the task, and a panic in it ends the process")
}
