//! Defines the *task*: the records that go to a worker in one request, which are a single record or a batch.
//!
//! A batch that fails is split in two and each half is run, until the record that fails is alone. Only that record uses
//! up an attempt.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use weirgate_api::{FailureKind, text};
use weirgate_client::internal::{Job, Reader};
use weirgate_client::{Record, Verdict};

use crate::PipelineStatus;
use weirgate_formats::keys;

/// A batch takes no further record once its values have this many bytes.
const BATCH_BYTES: usize = 8 << 20;
/// If a failed batch's verdict has a delay, the batch waits for that long before its halves run, up to this limit.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// The log shows at most this much of a failed record's key.
const LOGGED_KEY_BYTES: usize = 100;

/// One record or one batch, from when it is taken from the reader until all its records have verdicts.
///
/// Dropping a task gives its records that have no verdict back to the group, untried.
pub struct Task {
    /// The reader's jobs that the records came from. Each job is one run: records of one key that must finish in order.
    jobs: Vec<Job>,
    /// The records that have no verdict, in parts that run one after another. The last part in the list runs first.
    /// There is only one part until a batch is halved.
    parts: Vec<Vec<TaskRecord>>,
    /// Whether the task may have killed a worker. It then gets a worker to itself, so that another death would be known
    /// to be its fault.
    pub is_suspect: bool,
    /// The task may not run before this time, because its batch failed with a delay.
    pub paused_until: Option<Instant>,
}

struct TaskRecord {
    /// The index in [`Task::jobs`] of the job that the record came from.
    job: usize,
    record: Record,
}

impl Task {
    /// Takes up to `max_records` records from `reader`. Returns `None` if the reader has none ready.
    ///
    /// A record that the node could not decode goes to no worker. It is rejected once it is the first of its run.
    pub fn take(reader: &Reader, max_records: usize, status: &mut PipelineStatus) -> Option<Self> {
        let mut jobs = Vec::new();
        let mut part: Vec<TaskRecord> = Vec::new();
        let mut bytes = 0;
        while part.len() < max_records
            && bytes < BATCH_BYTES
            && let Some(mut job) = reader.try_job()
        {
            if reject_if_undecoded(&mut job) {
                status.failed += 1;
                continue;
            }
            for record in job.records().take(max_records - part.len()) {
                if bytes >= BATCH_BYTES || record.decode_error().is_some() {
                    break;
                }
                bytes += record.value().map_or(0, <[u8]>::len);
                part.push(TaskRecord { job: jobs.len(), record });
            }
            jobs.push(job);
        }
        part.sort_by_key(|entry| (entry.record.partition(), entry.record.offset()));
        let is_suspect = jobs.first()?.must_run_alone();
        Some(Self { jobs, parts: vec![part], is_suspect, paused_until: None })
    }

    fn current_part(&self) -> &[TaskRecord] {
        self.parts.last().map(Vec::as_slice).unwrap_or_default()
    }

    /// Returns the records to run now. After a batch has been halved, they are only a part of the task.
    pub fn records(&self) -> impl ExactSizeIterator<Item = &Record> + DoubleEndedIterator {
        self.current_part().iter().map(|entry| &entry.record)
    }

    /// Returns, for each of [`Self::records`], a number that identifies its run. A run's records must finish in order.
    pub fn runs(&self) -> impl Iterator<Item = usize> {
        self.current_part().iter().map(|entry| entry.job)
    }

    /// Returns when the first lease of the unfinished records ends, or `None` if no record is unfinished.
    pub fn lease_ends_at(&self) -> Option<Instant> {
        self.parts.iter().flatten().map(|entry| self.jobs[entry.job].lease_ends_at()).min()
    }

    /// Returns true if a seek or a pause of the group has taken some records back. The task must then be dropped.
    pub fn is_withdrawn(&self) -> bool {
        self.jobs.iter().any(Job::is_withdrawn)
    }

    pub fn is_paused(&self, now: Instant) -> bool {
        self.paused_until.is_some_and(|time| time > now)
    }

    /// Applies one verdict to all of [`Self::records`]. A failure of several records halves them, and fails none.
    ///
    /// Returns the task if it has more to run.
    pub fn settle(mut self, verdict: Verdict, status: &mut PipelineStatus) -> Option<Self> {
        let Some(failure) = verdict.as_failure() else {
            return self.settle_each(BTreeMap::new(), status);
        };
        if self.records().len() == 1 {
            return self.settle_each(BTreeMap::from([(0, verdict)]), status);
        }
        let delay = failure.delay_ms.map(Duration::from_millis);
        self.paused_until = delay.map(|delay| Instant::now() + delay.min(LONGEST_PAUSE));
        let mut first_half = self.parts.pop()?;
        let second_half = first_half.split_off(first_half.len() / 2);
        self.parts.push(second_half);
        self.parts.push(first_half);
        self.report_progress()
    }

    /// Fails the records whose indexes in [`Self::records`] are in `failures`, and acks the others. A record that
    /// follows a failed one in its run gets no verdict, and goes back to the group.
    ///
    /// Returns the task if it has more to run.
    pub fn settle_each(mut self, mut failures: BTreeMap<usize, Verdict>, status: &mut PipelineStatus) -> Option<Self> {
        let part = self.parts.pop()?;
        let mut failed_jobs = Vec::new();
        for (index, TaskRecord { job, record }) in part.into_iter().enumerate() {
            if failed_jobs.contains(&job) {
                continue;
            }
            match failures.remove(&index) {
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
            // The rest of a run has gone back to the group with the record that failed, so no later part may run it.
            for later_part in &mut self.parts {
                later_part.retain(|entry| !failed_jobs.contains(&entry.job));
            }
            self.parts.retain(|later_part| !later_part.is_empty());
        }
        self.report_progress()
    }

    /// Reports the acks so far to the reader. Returns the task if it has more to run.
    fn report_progress(mut self) -> Option<Self> {
        if self.parts.is_empty() {
            self.return_jobs_to_reader();
            return None;
        }
        for job in &mut self.jobs {
            job.report();
        }
        Some(self)
    }

    /// Puts the records of a task that got no verdict back in the reader's queue, and returns `None`.
    ///
    /// A task that is a suspect or has several parts is returned whole instead, because the reader would forget that.
    pub fn put_back(self) -> Option<Self> {
        if self.is_suspect || self.parts.len() > 1 {
            return Some(self);
        }
        self.return_jobs_to_reader();
        None
    }

    /// Reports the jobs' acks, and puts their other records back in the reader's queue for a later task.
    fn return_jobs_to_reader(self) {
        for job in self.jobs {
            job.put_back();
        }
    }
}

/// Rejects a job's first record if that could not be decoded. Returns true if it has, and the job is then empty.
fn reject_if_undecoded(job: &mut Job) -> bool {
    let Some(record) = job.records().next() else { return false };
    let Some(reason) = record.decode_error() else { return false };
    let verdict = Verdict::reject(reason);
    log_failure(&record, &verdict);
    job.settle(verdict);
    true
}

fn log_failure(record: &Record, verdict: &Verdict) {
    let Some(failure) = verdict.as_failure() else { return };
    let key = match record.key() {
        Some(key) => {
            let typeable = record.key_text().map_or_else(|| keys::typeable(key), Into::into);
            format!(", key {}", text::printable(text::cut(&typeable, LOGGED_KEY_BYTES).as_bytes()))
        }
        None => String::new(),
    };
    let outcome = match failure.kind() {
        FailureKind::Reject => "was rejected".into(),
        FailureKind::Hold => "is held".into(),
        FailureKind::Retry | FailureKind::Crash => format!("failed attempt {}", record.attempt()),
    };
    let stream = record.stream();
    let partition = record.partition();
    let offset = record.offset();
    let error = text::printable(failure.error.as_bytes());
    tracing::warn!("{stream}, partition {partition}, offset {offset}{key} {outcome}: {error}");
}
