//! Records that one handler or worker has taken, to run one after another.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use weirgate_api::text;

use crate::inbox::{Inbox, RunOutcome, Span};
use crate::reader_state::ReaderState;
use crate::{Record, Verdict};

/// Quick handlers report this often, rather than after each record.
const REPORT_EVERY: Duration = Duration::from_millis(1);

/// Dropping it reports its acks, and gives back the rest untried. Its work must have stopped by then.
pub struct Job {
    shared: Arc<ReaderState>,
    /// What has no verdict. Those from `acked_from` up to it are acked and not yet reported.
    rest: Span,
    acked_from: usize,
    timed_from: Instant,
    last_started: Instant,
}

impl Job {
    pub(crate) fn new(shared: Arc<ReaderState>, rest: Span) -> Self {
        let now = Instant::now();
        Self { shared, acked_from: rest.range.start, rest, timed_from: now, last_started: now }
    }

    /// The record to run now. `None` if none is left, the lease is over, the rest is withdrawn, or the reader is stopping.
    #[inline]
    pub fn start_next(&mut self) -> Option<Record> {
        self.last_started = Instant::now();
        let has_lease = self.shared.millis_at(self.last_started) < self.rest.deadline();
        self.rest.first().filter(|_| has_lease && !self.is_withdrawn() && !self.shared.is_stopping.load(Relaxed))
    }

    /// Whether a seek or a pause has taken its records back, so that no more of them may start.
    #[inline]
    pub fn is_withdrawn(&self) -> bool {
        self.rest.is_withdrawn()
    }

    /// All that has no verdict, in an order in which it may run.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        self.rest.range.clone().map(|index| Record { batch: self.rest.batch.clone(), index })
    }

    /// Gives the verdict on the running record. An ack waits for [`Self::report`].
    #[inline]
    pub fn settle(&mut self, verdict: Verdict) {
        match verdict.0 {
            None => self.rest.range.start += 1,
            Some(failure) => self.end_run(RunOutcome::Failed(*failure)),
        }
    }

    fn end_run(&mut self, outcome: RunOutcome) {
        self.update(1, |inbox, rest| inbox.settle(rest.split_run(), outcome));
    }

    pub(crate) fn is_report_due(&self) -> bool {
        self.last_started.saturating_duration_since(self.timed_from) >= REPORT_EVERY
    }

    /// Hands on the acks so far. Runs after the present one go back in line, so that none waits for a slow record.
    pub fn report(&mut self) {
        if self.acked_from < self.rest.range.start
            || self.rest.batch.run_end(self.rest.range.start) < self.rest.range.end
        {
            let now = self.shared.now();
            self.update(0, |inbox, rest| {
                let run = rest.split_run();
                inbox.untake(now, std::mem::replace(rest, run));
            });
        }
    }

    fn update(&mut self, failed: usize, change: impl FnOnce(&mut Inbox, &mut Span)) {
        let acked = Span { batch: self.rest.batch.clone(), range: self.acked_from..self.rest.range.start };
        let mut inbox = self.shared.inbox.lock();
        if let records @ 1.. = acked.range.len() + failed {
            let now = Instant::now();
            inbox.timed(records, now - std::mem::replace(&mut self.timed_from, now));
        }
        inbox.settle(acked, RunOutcome::Acked);
        change(&mut inbox, &mut self.rest);
        self.acked_from = self.rest.range.start;
        if inbox.has_work() {
            self.shared.work.notify_one();
        }
        drop(inbox);
        self.shared.news.notify_one();
    }

    /// Hands on the acks so far, and puts the rest back in line.
    pub fn put_back(mut self) {
        let now = self.shared.now();
        self.update(0, |inbox, rest| match rest.range.is_empty() {
            true => inbox.expect_successor(now),
            false => inbox.untake(now, rest.split_run()),
        });
    }

    /// Whether it has been with readers that died, so that nothing may run beside it.
    pub fn must_run_alone(&self) -> bool {
        self.rest.batch.note(self.rest.range.start).is_some_and(|note| note.alone)
    }

    /// When its work must stop, unless the lease is renewed.
    pub fn lease_ends_at(&self) -> Instant {
        self.shared.instant_of(self.rest.deadline())
    }

    /// Waits until the running record must stop.
    pub(crate) async fn time_up(&self, timeout: Duration) -> TimeUp {
        let timeout_at = self.shared.millis_at(self.last_started).saturating_add(text::millis(timeout));
        loop {
            match (self.shared.now(), self.rest.deadline()) {
                (now, deadline) if now >= deadline => return TimeUp::Lease,
                (now, _) if now > timeout_at => return TimeUp::Timeout,
                (_, deadline) => self.shared.sleep_until(deadline.min(timeout_at.saturating_add(1))).await,
            }
        }
    }
}

pub(crate) enum TimeUp {
    /// It could not be renewed.
    Lease,
    Timeout,
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.acked_from < self.rest.range.end {
            self.update(0, |inbox, rest| inbox.settle(rest.clone(), RunOutcome::Untried));
        }
    }
}
