//! Records that go to a worker together: one, or a batch. A batch that fails is halved until the cause is alone.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use weirgate_api::{FailureKind, text};
use weirgate_client::internal::{Job, Reader};
use weirgate_client::{Record, Verdict};

use crate::PipelineStatus;

/// A batch takes no further record once it has this many bytes.
const BATCH_BYTES: usize = 8 << 20;

/// A failed batch that was given a delay waits that long before its halves run, and no longer than this.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Dropping it gives back what has no verdict, untried.
pub struct Task {
    jobs: Vec<Job>,
    /// What is left, each record with its job. They run one after another, from the last.
    parts: Vec<Vec<(usize, Record)>>,
    /// Whether it must have its worker to itself, so that a death would be known to be its own.
    pub is_suspect: bool,
    pub not_before: Option<Instant>,
}

impl Task {
    pub fn take(reader: &Reader, most: usize) -> Option<Self> {
        let (mut jobs, mut part, mut bytes) = (Vec::new(), Vec::new(), 0);
        while part.len() < most
            && bytes < BATCH_BYTES
            && let Some(job) = reader.try_job()
        {
            for record in job.records().take(most - part.len()) {
                if bytes < BATCH_BYTES {
                    bytes += record.value().map_or(0, <[u8]>::len);
                    part.push((jobs.len(), record));
                }
            }
            jobs.push(job);
        }
        part.sort_by_key(|(_, record)| (record.partition(), record.offset()));
        Some(Self { is_suspect: jobs.first()?.must_run_alone(), jobs, parts: vec![part], not_before: None })
    }

    /// Those to run now.
    pub fn records(&self) -> impl ExactSizeIterator<Item = &Record> + DoubleEndedIterator {
        self.parts.last().map_or(&[][..], Vec::as_slice).iter().map(|(_, record)| record)
    }

    pub fn lease_ends_at(&self) -> Option<Instant> {
        self.parts.iter().flatten().map(|(job, _)| self.jobs[*job].lease_ends_at()).min()
    }

    /// Whether a seek or a pause has taken some of it back. It must then be dropped, and not run.
    pub fn is_withdrawn(&self) -> bool {
        self.jobs.iter().any(Job::is_withdrawn)
    }

    /// Which run each of [`Self::records`] is in. A run's records must finish in order.
    pub fn runs(&self) -> impl Iterator<Item = usize> {
        self.parts.last().into_iter().flatten().map(|(job, _)| *job)
    }

    /// Takes one verdict on all of [`Self::records`]. Gives the task back if it has more to run.
    pub fn settle(mut self, verdict: Verdict, status: &mut PipelineStatus) -> Option<Self> {
        match verdict.as_failure() {
            None => self.settle_each(BTreeMap::new(), status),
            Some(_) if self.records().len() == 1 => self.settle_each([(0, verdict)].into(), status),
            Some(failure) => {
                let delay = failure.delay_ms.map(Duration::from_millis);
                self.not_before = delay.map(|delay| Instant::now() + delay.min(LONGEST_PAUSE));
                let mut first_half = self.parts.pop()?;
                let second_half = first_half.split_off(first_half.len() / 2);
                self.parts.extend([second_half, first_half]);
                self.go_on()
            }
        }
    }

    /// Fails those of [`Self::records`] that are at these places, and acks the others unless they are behind one.
    pub fn settle_each(mut self, mut failures: BTreeMap<usize, Verdict>, status: &mut PipelineStatus) -> Option<Self> {
        let mut failed_jobs = Vec::new();
        for (place, (job, record)) in self.parts.pop()?.into_iter().enumerate() {
            match failures.remove(&place) {
                _ if failed_jobs.contains(&job) => {}
                None => {
                    status.acked += 1;
                    self.jobs[job].settle(Verdict::ack());
                }
                Some(verdict) => {
                    status.failed += 1;
                    log_failure(&record, &verdict);
                    self.jobs[job].settle(verdict);
                    failed_jobs.push(job);
                }
            }
        }
        if !failed_jobs.is_empty() {
            // The rest of a run has gone back with the record that failed.
            self.parts.iter_mut().for_each(|part| part.retain(|(job, _)| !failed_jobs.contains(job)));
            self.parts.retain(|part| !part.is_empty());
        }
        self.go_on()
    }

    fn go_on(mut self) -> Option<Self> {
        if self.parts.is_empty() {
            self.jobs.into_iter().for_each(Job::put_back);
            return None;
        }
        self.jobs.iter_mut().for_each(Job::report);
        Some(self)
    }

    /// For one that got no verdict. Gives it back if it knows more than its records would by themselves.
    pub fn put_back(self) -> Option<Self> {
        if self.is_suspect || self.parts.len() > 1 {
            return Some(self);
        }
        self.jobs.into_iter().for_each(Job::put_back);
        None
    }
}

fn log_failure(record: &Record, verdict: &Verdict) {
    let Some(failure) = verdict.as_failure() else { return };
    let key = record.key().map(|key| format!(", key {}", text::printable(&key[..key.len().min(100)])));
    let what = match failure.kind() {
        FailureKind::Reject => "was rejected".into(),
        FailureKind::Hold => "is held".into(),
        FailureKind::Retry | FailureKind::Crash => format!("failed attempt {}", record.attempt()),
    };
    let (stream, partition, offset) = (record.stream(), record.partition(), record.offset());
    let error = text::printable(failure.error.as_bytes());
    tracing::warn!("{stream}, partition {partition}, offset {offset}{} {what}: {error}", key.unwrap_or_default());
}
