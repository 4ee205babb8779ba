//! The settings of a pool and of its pipelines.

use std::ffi::OsString;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use weirgate_api::json::BytesAs;

use crate::Url;

/// The highest value that a user may give for [`Settings::workers`].
pub const MAX_WORKERS: usize = 4096;
/// The highest value that a user may give for [`Settings::window`].
pub const MAX_WINDOW: usize = 4096;
/// The highest value that a user may give for [`Pipeline::batch`].
pub const MAX_BATCH: usize = 10_000;
/// The most pipelines that a user may give one pool.
pub const MAX_PIPELINES: usize = 256;

/// Says what processes the records.
pub enum Handler {
    /// Each worker runs this program and its arguments, which reads records and prints replies for as long as it lives.
    LongLived(Vec<OsString>),
    /// This program and its arguments are run once for each record, and the exit status is the verdict.
    Each(Vec<OsString>),
    /// Each record or batch is POSTed to this URL, and the HTTP status is the verdict.
    Url(Url),
}

/// The settings of a whole pool.
pub struct Settings {
    pub handler: Handler,
    pub pipelines: Vec<Arc<Pipeline>>,
    pub workers: usize,
    /// The number of requests that a long-lived worker may have unanswered at once.
    pub window: usize,
    /// The fraction of the workers' time that waiting pipelines of less urgent priorities get between them.
    pub min_share: f64,
    /// How keys and values are written in a request's JSON.
    pub bytes: BytesAs,
    /// A long-lived worker is replaced once it has been sent this many records.
    pub max_records: Option<u64>,
    /// A long-lived worker is replaced once it and its children have more than this many bytes of resident memory.
    pub max_memory: Option<u64>,
    /// How long running records may take to finish after a stop, before their workers are killed.
    pub grace: Duration,
    /// The pool's reader id in each group. It must be chosen at random, since no other reader may have the same one.
    pub reader: u64,
    /// The program and arguments that start the guard process, which must call [`crate::run_guard`].
    pub guard: Vec<OsString>,
    /// Every worker inherits this open file, so that the file's lock shows whether any worker is still alive.
    pub inherited: Option<Arc<File>>,
}

/// The settings of one pipeline, which is a stream together with one of its groups.
#[derive(Clone, Debug)]
pub struct Pipeline {
    pub stream: String,
    pub group: String,
    /// A pipeline with a lower number runs first.
    pub priority: i32,
    /// Pipelines of the same priority share the workers' time in proportion to their weights.
    pub weight: u32,
    /// The most workers that the pipeline may use at once, or `None` if it may use them all.
    pub max_workers: Option<usize>,
    /// How long a worker may take over one record or batch before it is killed.
    pub timeout: Duration,
    /// The most records in a batch. With `None`, each request is one record, and not a list of records.
    pub batch: Option<usize>,
    /// How long a batch may wait to fill.
    pub batch_wait: Duration,
    /// The stream that the workers' outputs are written to. With `None`, they go to standard output.
    pub output: Option<String>,
    /// How the node decodes records for the workers. With `None`, they get them as they are.
    pub decoding: Option<weirgate_api::Decoding>,
    /// Whether the group had runnable records just before the pool started. If so, workers are kept free for them.
    pub has_backlog: bool,
}
