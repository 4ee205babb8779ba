//! Lets failed records run again, in such a way that they do not hold up records that have not been tried.
//!
//! A released record is read again, and then goes out before untried ones, because it is older. So retries that are due
//! are released in batches, and each batch must have been granted before the next is released.
//!
//! - If no untried records wait in the group, the batches grow or shrink to as many records as readers take at once.
//! - If some do, retries get only a small share, which the group earns with its acks.

use std::sync::Arc;

use weirgate_ids::Offset;

use super::Dispatcher;
use crate::action::IoKind;
use crate::group_wide::{ACKS_PER_RETRY, UntriedGuard};
use crate::offsets::Offsets;
use crate::state::{EarlyTry, FailedRecord};
use crate::waits::RoundRobin;
use crate::{GroupWide, Millis};

/// The most retries that are released at once.
const MAX_BATCH_SIZE: u64 = 1024;
/// A batch was too large if some of it has to wait longer than this for readers.
const MAX_BATCH_WAIT_MS: Millis = 50;
/// While untried records wait, batches are this far apart, because each costs a read.
const BATCH_INTERVAL_MS: Millis = 20;

/// Tracks the batches of retries that have been released.
#[derive(Default)]
pub(super) struct Retries {
    /// The records of the last batch that have not been granted yet.
    not_granted: Offsets,
    /// The records of any batch that readers hold.
    running: Offsets,
    /// The size of the last batch, or 0 if the next is to start again from one record.
    last_batch_size: u64,
    /// Since when there have been records ready for readers, while some of the last batch has not been granted.
    ready_since: Option<Millis>,
    /// Whether a record of the last batch waited too long for a reader, so that the next batch should be smaller.
    was_too_large: bool,
    /// When the next batch may be released. It is set while retries are due and must give way to untried records.
    next_batch_at: Option<Millis>,
    round_robin: RoundRobin,
    /// Kept while this partition has untried records that wait for a reader.
    untried_guard: Option<UntriedGuard>,
}

impl Retries {
    /// Notes that a released record has been granted.
    pub fn mark_running(&mut self, now: Millis, offset: Offset) {
        let was_in_batch = self.not_granted.remove(offset);
        if was_in_batch {
            self.running.insert(offset);
            self.was_too_large |= self.ready_since.is_some_and(|since| now > since + MAX_BATCH_WAIT_MS);
        }
    }

    /// Returns those of `offsets` that were released in a batch and are with a reader.
    pub fn running_among(&self, offsets: &Offsets) -> Offsets {
        offsets & &self.running
    }

    /// Forgets a record that has failed again, has been given back or is finished.
    pub fn forget(&mut self, offset: Offset) {
        self.not_granted.remove(offset);
        self.running.remove(offset);
    }

    pub fn next_batch_at(&self) -> Option<Millis> {
        self.next_batch_at
    }

    /// Starts to count this partition as one that has untried records, unless it is counted already.
    fn set_untried(&mut self, group_wide: &Arc<GroupWide>) {
        if self.untried_guard.is_none() {
            self.untried_guard = Some(UntriedGuard::new(group_wide));
        }
    }

    /// Stops counting this partition as one that has untried records.
    pub fn clear_untried(&mut self) {
        self.untried_guard = None;
    }
}

impl Dispatcher {
    /// Tells the group's partitions, this one included, whether untried records wait here for a reader.
    pub(super) fn update_untried(&mut self, has_readers: bool) {
        let work = &self.work;
        // If more runs are ready than the last batch of retries could account for, some are untried.
        let are_ready = work.ready_runs() + self.backlog_for_ranges() > work.retries.not_granted.len();
        let are_about_to_be_read = !work.last_scan_only_parked
            && work.full_memory.is_none()
            && work.io.failure(IoKind::Scan).is_none()
            && self.has_more_to_scan();
        if has_readers && (are_ready || are_about_to_be_read) && self.may_grant() {
            self.work.retries.set_untried(&self.group_wide);
        } else {
            self.work.retries.clear_untried();
        }
    }

    /// Releases the next batch of retries, if the last batch has been granted and any retry may go now.
    pub(super) fn release_retries(&mut self, now: Millis) {
        if self.state.failed_records.is_empty() {
            return;
        }
        self.review_last_batch(now);
        if !self.work.retries.not_granted.is_empty() {
            return;
        }
        let batch = if self.group_wide.has_untried() {
            self.choose_batch_beside_untried(now)
        } else {
            self.choose_batch_without_untried(now)
        };
        if batch.is_empty() {
            return;
        }
        self.work.retries.last_batch_size = batch.len() as u64;
        self.work.retries.was_too_large = false;
        for offset in batch {
            let Some(mut failed) = self.state.failed_records.get(offset).cloned() else { continue };
            if self.work.waits.may_try_early.contains(offset) {
                failed.early_try = EarlyTry::Used;
            }
            self.set_failed(offset, FailedRecord { released: true, ..failed });
            self.work.retries.not_granted.insert(offset);
        }
    }

    /// Makes retries that a reader gave back due again, so that they wait for a later batch. They must be parked.
    pub(super) fn put_retries_back(&mut self, offsets: &Offsets) {
        self.work.retries.last_batch_size = 0;
        for offset in offsets {
            if let Some(failed) = self.state.failed_records.get(offset).cloned() {
                let wait = failed.wait;
                self.set_failed(offset, failed.waiting_for(wait, Some(0)));
            }
        }
    }

    /// Stops waiting for records of the last batch that cannot be granted, and times the wait of the rest for readers.
    fn review_last_batch(&mut self, now: Millis) {
        let work = &mut self.work;
        // A redriven record that fails can block the key of a record that was released.
        if !self.state.redrives.is_empty() {
            let key_of = |offset| self.state.failed_records.get(offset).map(|failed| failed.key);
            let can_run = |offset: &Offset| key_of(*offset).is_some_and(|key| !work.keys.is_blocked(key));
            work.retries.not_granted = work.retries.not_granted.iter().filter(can_run).collect();
        }
        let waits_for_readers = !work.retries.not_granted.is_empty() && work.ready_runs() > 0;
        if waits_for_readers {
            work.retries.ready_since.get_or_insert(now);
        } else {
            work.retries.ready_since = None;
        }
    }

    /// Chooses the next batch when no untried records wait. It is twice the size of the last, or half if that was too
    /// large. Records that are due go first, then those with an early try. If there are neither, it may be one probe.
    fn choose_batch_without_untried(&mut self, now: Millis) -> Vec<Offset> {
        let retries = &mut self.work.retries;
        let waits = &self.work.waits;
        retries.next_batch_at = None;
        let size = if retries.was_too_large { retries.last_batch_size / 2 } else { retries.last_batch_size * 2 };
        let candidates = if waits.due.is_empty() { &waits.may_try_early } else { &waits.due };
        if !candidates.is_empty() {
            return retries.round_robin.take(candidates, size.clamp(1, MAX_BATCH_SIZE));
        }
        retries.last_batch_size = 0;
        // No probe goes out while a retry is running. Otherwise probes that hang would take one worker after another.
        if !retries.running.is_empty() {
            return Vec::new();
        }
        let probe = self.next_probe(now);
        Vec::from_iter(probe)
    }

    /// Chooses the next batch while untried records wait. It has only records that are due, and no more than the
    /// group's acks have earned. Early tries wait until no untried records are left.
    fn choose_batch_beside_untried(&mut self, now: Millis) -> Vec<Offset> {
        let retries = &mut self.work.retries;
        let waits = &self.work.waits;
        if waits.due.is_empty() && waits.may_try_early.is_empty() {
            retries.next_batch_at = None;
            return Vec::new();
        }
        if retries.next_batch_at.is_some_and(|time| time > now) {
            return Vec::new();
        }
        retries.next_batch_at = Some(now + BATCH_INTERVAL_MS);
        // Retries may be far slower than other records, so their share of the runs that are out is limited too.
        let runs_out: u64 = self.seats.all().map(|seat| seat.runs.len() as u64 + seat.unordered.len()).sum();
        let max_running = (runs_out / ACKS_PER_RETRY).clamp(1, MAX_BATCH_SIZE);
        let wanted = max_running.saturating_sub(retries.running.len()).min(waits.due.len());
        let earned = self.group_wide.spend_on_retries(wanted);
        retries.round_robin.take(&waits.due, earned)
    }
}
