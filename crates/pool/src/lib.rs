//! One set of workers, fed from several pipelines. Start at [`run`]. It uses only the client.
//!
//! Invariant: a worker is dead, with its children, before a record that it had is given back or fails.
//! Invariant: no worker outlives the pool's process, however that ends.
//! Invariant: a record is charged only for an attempt that was its own.

mod foreman;
pub mod fuzzing;
mod guard;
mod handlers;
mod lane;
mod lines;
mod memory;
mod process;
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

pub use self::guard::stand_guard;
pub use self::handlers::Url;
pub use self::settings::*;
pub use self::status::{PipelineStatus, Status};

/// The `tracing` target of what workers print.
pub const WORKER_LOG: &str = "worker";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot start {program:?}: {cause}; check its path, and that it is executable. No record was charged")]
    CannotStart { program: OsString, cause: std::io::Error },

    #[error(
        "the worker {ending} before it read a record, each time it was started; try the command by itself. No record was charged"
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

/// Steers and watches a pool from outside.
#[derive(Default)]
pub struct Controls {
    /// Start nothing new, and end when what runs has finished or its grace is over.
    pub stop: CancellationToken,
    /// Kill what runs, and give it back.
    pub abort: CancellationToken,
    /// Replace the workers one by one, once a new one has shown that it works.
    pub reload: Notify,
    pub status: Mutex<Status>,
}

/// Works until it is stopped or fails, and then leaves its groups, which must exist.
pub async fn run(client: Client, settings: Settings, controls: Arc<Controls>) -> Result<(), Error> {
    // Spawned, so that it shares a thread with the tasks that it talks to.
    let working = weirgate_tasks::spawn("schedule workers", async move {
        foreman::Foreman::start(client, settings, controls).await?.run().await
    });
    working.await.expect("nothing aborts the task, and a panic in it ends the process")
}
