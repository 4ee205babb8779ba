use std::ffi::OsString;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use weirgate_api::json::BytesAs;

use crate::Url;

pub const MAX_WORKERS: usize = 4096;
pub const MAX_WINDOW: usize = 4096;
pub const MAX_BATCH: usize = 10_000;
pub const MAX_PIPELINES: usize = 256;

/// What does the work.
pub enum Handler {
    /// A program and its arguments, which reads records for as long as it lives.
    LongLived(Vec<OsString>),
    /// The same, run once for each record.
    Each(Vec<OsString>),
    Url(Url),
}

pub struct Settings {
    pub handler: Handler,
    pub pipelines: Vec<Arc<Pipeline>>,
    pub workers: usize,
    /// How many lines a long-lived worker may have unanswered.
    pub window: usize,
    /// The part of the workers' time that waiting lower priorities get between them.
    pub min_share: f64,
    pub bytes: BytesAs,
    /// A long-lived worker is replaced after this many records, or at this many bytes.
    pub max_records: Option<u64>,
    pub max_memory: Option<u64>,
    pub grace: Duration,
    /// The pool's id in each group. It must be chosen at random.
    pub reader: u64,
    /// A command that calls [`crate::stand_guard`].
    pub guard: Vec<OsString>,
    /// Workers keep this open, so that its lock shows whether any is alive.
    pub inherited: Option<Arc<File>>,
}

#[derive(Clone, Debug)]
pub struct Pipeline {
    pub stream: String,
    pub group: String,
    /// Lower runs first.
    pub priority: i32,
    pub weight: u32,
    pub max_workers: Option<usize>,
    pub timeout: Duration,
    pub batch: Option<usize>,
    pub batch_wait: Duration,
    /// The stream for what workers give back. With none, that goes to standard output.
    pub output: Option<String>,
    /// Whether its group had runnable records just before the start.
    pub has_backlog: bool,
}
