//! Worker processes, fed from a reader. Start at [`run`]. It uses only the client.
//!
//! Invariant: a worker is dead, with its children, before its record is given back or fails.
//! Invariant: no worker outlives the pool's process, however that ends.

mod each;
mod guard;
mod long_lived;
mod output;
mod process;
mod protocol;

use std::ffi::OsString;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use weirgate_api::json::BytesAs;
use weirgate_api::{FailureKind, text};
use weirgate_client::internal::{Job, Reader};
use weirgate_client::{Record, Verdict};

use self::guard::Guard;
pub use self::guard::stand_guard;

pub const MAX_WORKERS: usize = 4096;
/// The `tracing` target of what workers print.
pub const WORKER_LOG: &str = "worker";

pub struct Settings {
    pub group: String,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Whether the command runs once a record.
    pub each: bool,
    pub workers: usize,
    pub timeout: Duration,
    pub bytes: BytesAs,
    /// A command that calls [`stand_guard`].
    pub guard: Vec<OsString>,
    /// Workers keep this open, so that its lock shows whether any is alive.
    pub inherited: Option<Arc<File>>,
}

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
}

/// Counts verdicts as they are given.
#[derive(Debug, Default)]
pub struct Tally {
    pub acked: AtomicU64,
    pub failed: AtomicU64,
}

struct Pool {
    settings: Settings,
    reader: Arc<Reader>,
    tally: Arc<Tally>,
    guard: Guard,
    abort: CancellationToken,
    long_lived: long_lived::Shared,
}

/// Works until `reader` is stopped and what runs has finished. On `abort`, what runs is killed and given back.
pub async fn run(
    reader: Arc<Reader>,
    settings: Settings,
    tally: Arc<Tally>,
    abort: CancellationToken,
) -> Result<(), Error> {
    let guard = Guard::start(&settings.guard)?;
    let pool = Arc::new(Pool { settings, reader, tally, guard, abort, long_lived: Default::default() });
    let mut workers = JoinSet::new();
    for number in 1..=pool.settings.workers {
        let pool = pool.clone();
        workers.spawn(async move {
            let result = if pool.settings.each {
                each::work(&pool, number).await
            } else {
                long_lived::work(&pool, number).await
            };
            result.inspect_err(|_| pool.reader.stop())
        });
    }
    workers.join_all().await.into_iter().collect()
}

/// Why a record was cut short.
enum Cut {
    TimedOut,
    /// It is given back, and not charged.
    Withdrawn,
}

impl Pool {
    async fn cut_short(&self, job: &Job) -> Cut {
        tokio::select! {
            () = tokio::time::sleep(self.settings.timeout) => Cut::TimedOut,
            () = self.abort.cancelled() => Cut::Withdrawn,
            () = job.lease_ending() => {
                tracing::warn!("a worker is stopped, because its lease could not be renewed");
                Cut::Withdrawn
            }
        }
    }

    fn timed_out(&self, last_words: &str) -> Verdict {
        let timeout = text::duration(text::millis(self.settings.timeout));
        Verdict::crash(format_args!("the worker gave no answer within the timeout of {timeout}{last_words}"))
    }

    fn settle(&self, job: &mut Job, record: &Record, verdict: Verdict) {
        if let Some(failure) = verdict.as_failure() {
            let key = record.key().map(|key| format!(", key {}", text::printable(&key[..key.len().min(100)])));
            let what = match failure.kind() {
                FailureKind::Reject => "was rejected".into(),
                FailureKind::Hold => "is held".into(),
                FailureKind::Retry | FailureKind::Crash => format!("failed attempt {}", record.attempt()),
            };
            let (partition, offset, error) =
                (record.partition(), record.offset(), text::printable(failure.error.as_bytes()));
            tracing::warn!("partition {partition}, offset {offset}{} {what}: {error}", key.unwrap_or_default());
        }
        if verdict.as_failure().is_some() { &self.tally.failed } else { &self.tally.acked }.fetch_add(1, Relaxed);
        job.settle(verdict);
        job.report();
    }
}
