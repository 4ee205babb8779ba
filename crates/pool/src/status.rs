//! The figures that a running pool publishes, for probes, metrics and progress reports.

use std::time::{Duration, Instant};

/// The state of a whole pool.
#[derive(Clone, Debug, Default)]
pub struct Status {
    /// The number of workers that are alive.
    pub workers: usize,
    /// The number of long-lived workers that have been replaced since the pool started.
    pub replaced: u64,
    /// Why the pool cannot take work just now, or `None` if it can.
    pub reason_not_ready: Option<&'static str>,
    /// Whether any worker's output has gone to standard output.
    pub has_printed: bool,
    /// Each pipeline's status, in the order of the settings. The list is empty until the pool has started.
    pub pipelines: Vec<PipelineStatus>,
}

/// One pipeline's figures, counted since the pool started.
#[derive(Clone, Copy, Debug, Default)]
pub struct PipelineStatus {
    /// The number of records that were acked.
    pub acked: u64,
    /// The number of times that a record got any other verdict.
    pub failed: u64,
    /// The number of records that workers have now.
    pub running: u64,
    /// The total time that workers have spent on the pipeline's records.
    pub worker_time: Duration,
    /// The time since which the pipeline has had a record ready without starting any, or `None` if it is not waiting.
    pub(crate) waiting_since: Option<Instant>,
    /// The longest of the waits that ended with the start of a task.
    pub(crate) longest_wait: Duration,
}

impl PipelineStatus {
    /// Returns how long the pipeline has now had a record ready without starting any.
    pub fn wait(&self) -> Duration {
        self.waiting_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Returns the longest that [`Self::wait`] has been, including the present wait.
    pub fn longest_wait(&self) -> Duration {
        self.longest_wait.max(self.wait())
    }
}
