//! Records that have failed: what each waits for, and how it is finished.

use weirgate_api::{Failure, FailureKind, NO_KEY_ID, OnFailure, limits, text};
use weirgate_ids::SeatId;

use super::Dispatcher;
use crate::KeyId;
use crate::Millis;
use crate::offsets::Offsets;
use crate::state::{EarlyTry, FailedRecord, Wait};

/// A key that is held because its retries ran out is tried this often, in case the cause has gone.
const HELD_TRY_EVERY: Millis = 300_000;
const LONGEST_DELAY: Millis = 30 * 86_400_000;

impl Dispatcher {
    /// False if the verdict is refused. `is_among_acks` says that records succeeded at about the same time.
    pub(super) fn fail(&mut self, now: Millis, seat: SeatId, failure: &Failure, is_among_acks: bool) -> bool {
        let offset = failure.offset;
        let Some(key) = self.key_if_first(seat, offset) else { return false };
        let is_deliberate = matches!(failure.kind(), FailureKind::Reject | FailureKind::Hold);
        if is_deliberate {
            self.take_out_of_streak(offset);
        } else if is_among_acks || !self.counts_in_streak(offset) {
            self.follow_streak(now);
        } else {
            self.count_first_failure(now, offset);
        }
        let before = self.state.failed_records.get(offset);
        let was_held = before.is_some_and(|failed| failed.wait == Wait::Held);
        let is_free = self.work.outage.is_on() && !is_deliberate && !was_held;
        self.work.outage.free_failures += u64::from(is_free);
        let error = text::cut(&failure.error, limits::ERROR_BYTES);
        let updated = FailedRecord {
            key,
            attempts: before.map_or(0, |failed| failed.attempts).saturating_add((!is_free).into()),
            failures: before.map_or(0, |failed| failed.failures).saturating_add(1),
            wait: Wait::Delayed,
            failed_at: now,
            delay: 0,
            is_timed: false,
            early_try: before.map_or(EarlyTry::NotOwed, |failed| failed.early_try),
            error: error.into(),
            released: false,
        };
        let has_run_out = !is_free && self.settings.attempts > 0 && updated.attempts >= self.settings.attempts;
        let mut failed = match (failure.kind(), has_run_out.then_some(self.settings.on_failure)) {
            (FailureKind::Hold, _) => updated.waiting(Wait::Held, None),
            (FailureKind::Reject, _) | (_, Some(OnFailure::DeadLetter | OnFailure::Skip)) => {
                updated.waiting(Wait::DeadLetter, None)
            }
            (FailureKind::Retry, Some(_)) => updated.waiting(Wait::Held, Some(HELD_TRY_EVERY)),
            (FailureKind::Crash, Some(_)) => updated.waiting(Wait::Held, None),
            (_, None) => self.delay(updated, failure, is_free),
        };
        if failed.wait != Wait::DeadLetter && self.work.waits.error_bytes >= self.error_budget {
            failed.error = Box::default();
        }
        self.last_error = Some((now, error.into()));

        let only = Offsets::from([offset]);
        let unordered = self.withdraw(seat, &only);
        self.state.parked.add(&unordered);
        if failure.kind() != FailureKind::Crash {
            self.state.clear_suspicion(&only);
        }
        self.set_failed(offset, failed);
        if !is_deliberate && has_run_out && self.settings.on_failure == OnFailure::Skip {
            self.state.head.dropped += 1;
            self.finish_waiting(&only);
        }
        true
    }

    /// Makes a record wait for its backoff, or for the delay that its worker chose.
    fn delay(&mut self, updated: FailedRecord, failure: &Failure, is_free: bool) -> FailedRecord {
        let (delay, early_try) = match failure.delay_ms.filter(|delay| *delay > 0) {
            Some(chosen) if failure.at_least => {
                (chosen.max(self.settings.wait_after(updated.attempts, &mut self.random)), EarlyTry::Never)
            }
            Some(chosen) => (chosen, EarlyTry::Never),
            None => {
                // In an outage no attempt is counted, and the backoff must grow all the same.
                let failures = if is_free { updated.failures } else { updated.attempts };
                let early_try = self.work.outage.early_try(updated.failed_at, updated.early_try);
                (self.settings.wait_after(failures, &mut self.random), early_try)
            }
        };
        FailedRecord { early_try, ..updated }.waiting(Wait::Delayed, Some(delay.min(LONGEST_DELAY)))
    }

    /// Records a trouble, and blocks or frees its key to match. Its record must be parked, or a letter.
    pub(super) fn set_failed(&mut self, offset: u64, failed: FailedRecord) {
        self.remove_failed(offset);
        let ticket = self.outbox.ticket();
        if failed.key != NO_KEY_ID && !failed.released {
            self.work.keys.block(failed.key);
        } else if failed.key == NO_KEY_ID && failed.released {
            self.state.parked.remove(&[offset].into());
            self.work.unordered.put_back(&[offset].into(), ticket);
        }
        self.work.waits.add(offset, &failed, ticket);
        self.state.failed_records.insert(offset, failed);
    }

    /// Changes the trouble of a record that is released, and stays so. The record may be anywhere.
    pub(super) fn change_released(&mut self, offset: u64, failed: FailedRecord) {
        if let Some(known) = self.state.failed_records.get_mut(offset) {
            self.work.waits.remove(offset, known);
            self.work.waits.add(offset, &failed, self.outbox.committed);
            *known = failed;
        }
    }

    fn remove_failed(&mut self, offset: u64) {
        let Some(failed) = self.state.failed_records.remove(offset) else { return };
        if failed.key != NO_KEY_ID && !failed.released {
            self.work.keys.unblock(failed.key, self.outbox.ticket());
        }
        self.work.waits.remove(offset, &failed);
        self.work.retries.forget(offset);
    }

    /// Sets the timers of the troubles that an earlier owner left.
    pub(super) fn restore_failed_records(&mut self, now: Millis) {
        let latest = self.state.failed_records.values().max_by_key(|failed| (failed.failed_at, &failed.error));
        if let Some(failed) = latest {
            self.last_error = Some((failed.failed_at, failed.error.to_string()));
        }
        for (offset, failed) in self.state.failed_records.iter_mut_unrecorded() {
            // If the clock has gone back, a wait must not grow by that much.
            failed.failed_at = failed.failed_at.min(now);
            self.work.waits.add(offset, failed, self.outbox.committed);
        }
        self.work.waits.dead_letter_writes.make_contiguous().sort_unstable();
    }

    /// Finishes records that are no longer in a queue or with a seat.
    pub(super) fn finish(&mut self, offsets: &Offsets) {
        let failed_records = &self.state.failed_records;
        let failed_offsets: Vec<_> = if (failed_records.len() as u64) < offsets.len() {
            failed_records.ids().filter(|offset| offsets.contains(*offset)).collect()
        } else {
            offsets.iter().filter(|offset| failed_records.contains(*offset)).collect()
        };
        for offset in failed_offsets {
            self.remove_failed(offset);
            self.take_out_of_streak(offset);
        }
        self.state.finish(offsets);
    }

    /// Finishes failed records without running them again.
    pub(super) fn finish_waiting(&mut self, offsets: &Offsets) {
        for offset in offsets {
            if let Some(redrive) = self.state.redrives.get(offset) {
                self.work.keys.remove_redrive(self.state.head.order(), offset, redrive);
            } else if let Some(key) = self.state.failed_records.get(offset).map(|failed| failed.key) {
                self.work.keys.remove_parked(&mut self.state, key, offset);
            }
        }
        self.finish(offsets);
    }

    /// Takes a record that was released, and is not running, out of memory again.
    pub(super) fn park_again(&mut self, offset: u64, key: KeyId) {
        let only = [offset].into();
        if key == NO_KEY_ID {
            self.work.unordered.forget(&only);
            self.work.unordered.take_one(offset, &mut Default::default());
            self.state.parked.add(&only);
        } else {
            self.work.keys.park_all(&mut self.state, key, offset);
        }
        self.work.scan.skip(&only);
    }
}
