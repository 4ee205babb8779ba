//! Defines the [`Job`]: the records that one handler or worker has taken from a reader, to run one after another.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use weirgate_api::text;

use crate::inbox::{Inbox, RunOutcome, Span};
use crate::reader_state::ReaderState;
use crate::{Record, Verdict};

/// A quick handler reports its acks this often, and not after each record, because each report locks the inbox.
const REPORT_INTERVAL: Duration = Duration::from_millis(1);

/// One or more runs of records, which one handler must process in order.
///
/// Dropping a job reports its acks, and gives its other records back to the group untried. Work on those records must
/// have stopped by then, because another reader may get them.
pub struct Job {
    shared: Arc<ReaderState>,
    /// The records that have no verdict yet. The first of them is running, or is the next to run.
    rest: Span,
    /// The records from this index in the grant up to the start of `rest` are acked, but the inbox has not been told.
    unreported_from: usize,
    /// The handler's time since this moment has not yet been reported to the inbox.
    timed_from: Instant,
    /// The time of the latest call of [`Self::start_next`].
    last_started_at: Instant,
}

impl Job {
    pub(crate) fn new(shared: Arc<ReaderState>, span: Span) -> Self {
        let now = Instant::now();
        Self { shared, unreported_from: span.range.start, rest: span, timed_from: now, last_started_at: now }
    }

    /// Returns the record to run now.
    ///
    /// Returns `None` if no record is left, the lease has ended, the records are withdrawn, or the reader is stopping.
    #[inline]
    pub fn start_next(&mut self) -> Option<Record> {
        self.last_started_at = Instant::now();
        let has_lease = self.shared.millis_at(self.last_started_at) < self.rest.deadline();
        if !has_lease || self.is_withdrawn() || self.shared.is_stopping.load(Relaxed) {
            return None;
        }
        self.rest.first()
    }

    /// Returns true if a seek or a pause of the group has taken the records back, so that no more of them may start.
    #[inline]
    pub fn is_withdrawn(&self) -> bool {
        self.rest.is_withdrawn()
    }

    /// Returns the records that have no verdict yet, in an order in which they may run.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        self.rest.range.clone().map(|index| Record { batch: self.rest.batch.clone(), index })
    }

    /// Gives the verdict on the first record that has none.
    ///
    /// An ack is only remembered until the next [`Self::report`]. A failure is reported at once, and the rest of the
    /// record's run goes back to the group with it.
    #[inline]
    pub fn settle(&mut self, verdict: Verdict) {
        match verdict.0 {
            None => self.rest.range.start += 1,
            Some(failure) => self.end_run(RunOutcome::Failed(*failure)),
        }
    }

    /// Reports that the first record of `rest` has failed, and removes its whole run from the job.
    fn end_run(&mut self, outcome: RunOutcome) {
        let failed_records = 1;
        self.update_inbox(failed_records, |inbox, rest| {
            let run = rest.split_run();
            inbox.settle(run, outcome);
        });
    }

    /// Returns true if the handler has gone so long without a report that it should call [`Self::report`].
    pub(crate) fn is_report_due(&self) -> bool {
        self.last_started_at.saturating_duration_since(self.timed_from) >= REPORT_INTERVAL
    }

    /// Reports the acks so far. The runs after the present one go back to the inbox's queue, so that they do not wait
    /// for a slow record while other handlers are free.
    pub fn report(&mut self) {
        let has_unreported_acks = self.unreported_from < self.rest.range.start;
        if !has_unreported_acks && !self.has_later_runs() {
            return;
        }
        let now = self.shared.now();
        self.update_inbox(0, |inbox, rest| {
            let present_run = rest.split_run();
            let later_runs = std::mem::replace(rest, present_run);
            inbox.requeue(now, later_runs);
        });
    }

    fn has_later_runs(&self) -> bool {
        self.rest.batch.run_end(self.rest.range.start) < self.rest.range.end
    }

    /// Locks the inbox once, to report the acks so far and the time that they took, and then to call `change` with the
    /// inbox and `rest`. `failed_records` is the number of records that also ran in that time, but failed.
    fn update_inbox(&mut self, failed_records: usize, change: impl FnOnce(&mut Inbox, &mut Span)) {
        let acked = Span { batch: self.rest.batch.clone(), range: self.unreported_from..self.rest.range.start };
        let mut inbox = self.shared.inbox.lock();
        let timed_records = acked.range.len() + failed_records;
        if timed_records > 0 {
            let now = Instant::now();
            inbox.timed(timed_records, now - self.timed_from);
            self.timed_from = now;
        }
        inbox.settle(acked, RunOutcome::Acked);
        change(&mut inbox, &mut self.rest);
        self.unreported_from = self.rest.range.start;
        if inbox.has_work() {
            self.shared.wake_handler.notify_one();
        }
        drop(inbox);
        self.shared.wake_driver.notify_one();
    }

    /// Reports the acks so far, and puts the rest of the present run back in the inbox's queue, for a later job.
    ///
    /// If no record is left, the inbox expects the server to send another run in place of this one.
    pub fn put_back(mut self) {
        let now = self.shared.now();
        self.update_inbox(0, |inbox, rest| {
            if rest.range.is_empty() {
                inbox.expect_successor(now);
            } else {
                let run = rest.split_run();
                inbox.requeue(now, run);
            }
        });
    }

    /// Returns true if nothing may run beside the next record, because it was with earlier readers that died.
    pub fn must_run_alone(&self) -> bool {
        self.rest.batch.note(self.rest.range.start).is_some_and(|note| note.alone)
    }

    /// Returns the time by which work on the job must stop, unless the lease is renewed before then.
    pub fn lease_ends_at(&self) -> Instant {
        self.shared.instant_of(self.rest.deadline())
    }

    /// Waits until the running record must stop, because the lease has ended or the record has run for over `timeout`.
    pub(crate) async fn time_up(&self, timeout: Duration) -> TimeUp {
        let timeout_at = self.shared.millis_at(self.last_started_at).saturating_add(text::millis(timeout));
        loop {
            let now = self.shared.now();
            // A renewal moves the end of the lease, so it is read again after each sleep.
            let lease_ends_at = self.rest.deadline();
            if now >= lease_ends_at {
                return TimeUp::LeaseEnded;
            }
            // Times are rounded down to milliseconds, so the whole timeout has passed only after `timeout_at`.
            if now > timeout_at {
                return TimeUp::TimedOut;
            }
            self.shared.sleep_until(lease_ends_at.min(timeout_at.saturating_add(1))).await;
        }
    }
}

/// Says why a running record must stop.
pub(crate) enum TimeUp {
    /// The lease could not be renewed, so the record may soon go to another reader.
    LeaseEnded,
    /// The record has run for longer than the handler's timeout.
    TimedOut,
}

impl Drop for Job {
    fn drop(&mut self) {
        let has_unreported_records = self.unreported_from < self.rest.range.end;
        if has_unreported_records {
            self.update_inbox(0, |inbox, rest| inbox.settle(rest.clone(), RunOutcome::Untried));
        }
    }
}
