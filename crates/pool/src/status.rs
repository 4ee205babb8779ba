use std::time::{Duration, Instant};

#[derive(Clone, Debug, Default)]
pub struct Status {
    /// Those that are alive, and how many have been replaced.
    pub workers: usize,
    pub replaced: u64,
    /// Why it cannot take work just now.
    pub hindrance: Option<&'static str>,
    /// Whether workers' output has gone to standard output.
    pub has_printed: bool,
    /// In the order of the settings. Empty until the pool has started.
    pub pipelines: Vec<PipelineStatus>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PipelineStatus {
    pub acked: u64,
    pub failed: u64,
    /// Records that workers have now.
    pub running: u64,
    pub worker_time: Duration,
    /// Since when it has had a record ready, and started none.
    pub(crate) waiting_since: Option<Instant>,
    pub(crate) longest_wait: Duration,
}

impl PipelineStatus {
    pub fn wait(&self) -> Duration {
        self.waiting_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn longest_wait(&self) -> Duration {
        self.longest_wait.max(self.wait())
    }
}
