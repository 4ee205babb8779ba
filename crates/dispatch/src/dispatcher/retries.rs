//! Lets failed records run again, in such a way that they do not hold up those that have not been tried.
//!
//! A record that is released is read again, and then goes out first, since it is older. So retries are released a
//! few at a time: as many as readers are taking at once, and only a small share while untried records wait.

use super::Dispatcher;
use crate::Millis;
use crate::action::IoKind;
use crate::group_wide::{ACKS_FOR_A_RETRY, HasUntried};
use crate::offsets::Offsets;
use crate::state::{EarlyTry, FailedRecord};
use crate::waits::Round;

const LARGEST_BATCH: u64 = 1024;
/// A batch that has to wait this long for readers was too large.
const LONGEST_WAIT: Millis = 50;
/// While untried records wait, batches are this far apart, since each costs a read.
const BATCH_EVERY: Millis = 20;

#[derive(Default)]
pub(super) struct Retries {
    /// The records of the last batch that have not been granted, and those of any batch that readers hold.
    waiting: Offsets,
    running: Offsets,
    last_batch: u64,
    /// Since when records have been ready with some of the batch left, and whether that has been too long.
    ready_since: Option<Millis>,
    was_too_large: bool,
    /// Set while retries are due and must give way.
    next_batch_at: Option<Millis>,
    round: Round,
    has_untried: Option<HasUntried>,
}

impl Retries {
    pub fn granted(&mut self, now: Millis, offset: u64) {
        if self.waiting.remove(offset) {
            self.running.insert(offset);
            self.was_too_large |= self.ready_since.is_some_and(|since| now > since + LONGEST_WAIT);
        }
    }

    pub fn running_among(&self, offsets: &Offsets) -> Offsets {
        offsets & &self.running
    }

    /// The record has failed again, or is finished.
    pub fn forget(&mut self, offset: u64) {
        self.waiting.remove(offset);
        self.running.remove(offset);
    }

    pub fn next_batch_at(&self) -> Option<Millis> {
        self.next_batch_at
    }
}

impl Dispatcher {
    /// Tells the group's other partitions whether untried records wait here for a reader.
    pub(super) fn note_untried(&mut self, has_readers: bool) {
        let work = &self.work;
        let is_ready =
            work.keys.ready() + work.unordered.ready() + self.backlog_for_ranges() > work.retries.waiting.len();
        let is_coming = !work.only_parks
            && work.full_since.is_none()
            && work.io.failure(IoKind::Scan).is_none()
            && self.has_more_to_scan();
        if !(has_readers && (is_ready || is_coming) && self.may_grant()) {
            self.work.retries.has_untried = None;
        } else if self.work.retries.has_untried.is_none() {
            self.work.retries.has_untried = Some(HasUntried::new(&self.group));
        }
    }

    pub(super) fn release_retries(&mut self, now: Millis) {
        if self.state.failed_records.is_empty() || self.is_last_batch_waiting(now) {
            return;
        }
        let batch = if self.group.has_untried() { self.batch_beside_untried(now) } else { self.batch_when_idle(now) };
        if batch.is_empty() {
            return;
        }
        let retries = &mut self.work.retries;
        retries.last_batch = batch.len() as u64;
        retries.was_too_large = false;
        for offset in batch {
            let Some(mut failed) = self.state.failed_records.get(offset).cloned() else { continue };
            if self.work.waits.early.contains(offset) {
                failed.early_try = EarlyTry::Used;
            }
            self.set_failed(offset, FailedRecord { released: true, ..failed });
            self.work.retries.waiting.insert(offset);
        }
    }

    /// Makes retries that a reader gave back wait their turn again. They must be parked.
    pub(super) fn put_retries_back(&mut self, offsets: &Offsets) {
        self.work.retries.last_batch = 0;
        for offset in offsets {
            if let Some(failed) = self.state.failed_records.get(offset).cloned() {
                let wait = failed.wait;
                self.set_failed(offset, failed.waiting(wait, Some(0)));
            }
        }
    }

    fn is_last_batch_waiting(&mut self, now: Millis) -> bool {
        let work = &mut self.work;
        // A redriven record that fails can block the key of one that was released.
        if !self.state.redrives.is_empty() {
            let key_of = |offset| self.state.failed_records.get(offset).map(|failed| failed.key);
            let can_run = |offset: &u64| key_of(*offset).is_some_and(|key| !work.keys.is_blocked(key));
            work.retries.waiting = work.retries.waiting.iter().filter(can_run).collect();
        }
        let is_waiting = !work.retries.waiting.is_empty();
        let is_ready = is_waiting && work.keys.ready() + work.unordered.ready() > 0;
        work.retries.ready_since = is_ready.then(|| work.retries.ready_since.unwrap_or(now));
        is_waiting
    }

    fn batch_when_idle(&mut self, now: Millis) -> Vec<u64> {
        let (retries, waits) = (&mut self.work.retries, &self.work.waits);
        retries.next_batch_at = None;
        let size = if retries.was_too_large { retries.last_batch / 2 } else { retries.last_batch * 2 };
        let source = if waits.due.is_empty() { &waits.early } else { &waits.due };
        if !source.is_empty() {
            return retries.round.take(source, size.clamp(1, LARGEST_BATCH));
        }
        retries.last_batch = 0;
        // Probes that hang must not take one worker after another.
        if retries.running.is_empty() { Vec::from_iter(self.next_probe(now)) } else { Vec::new() }
    }

    fn batch_beside_untried(&mut self, now: Millis) -> Vec<u64> {
        let (retries, waits) = (&mut self.work.retries, &self.work.waits);
        if waits.due.is_empty() && waits.early.is_empty() {
            retries.next_batch_at = None;
            return Vec::new();
        }
        if retries.next_batch_at.is_some_and(|time| time > now) {
            return Vec::new();
        }
        retries.next_batch_at = Some(now + BATCH_EVERY);
        // Retries may be far slower than other records, so their share of the workers is limited too.
        let runs_out: u64 = self.seats.all().map(|seat| seat.runs.len() as u64 + seat.unordered.len()).sum();
        let room = (runs_out / ACKS_FOR_A_RETRY).clamp(1, LARGEST_BATCH).saturating_sub(retries.running.len());
        retries.round.take(&waits.due, self.group.spend_on_retries(room.min(waits.due.len())))
    }
}
