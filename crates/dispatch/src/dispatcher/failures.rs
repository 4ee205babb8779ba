//! Records that have failed: what each waits for, and how it is finished.

use weirgate_api::{Failure, FailureKind, NO_KEY_ID, OnFailure, limits, text};

use super::Dispatcher;
use crate::Millis;
use crate::ledger::{EarlyTry, Trouble, Wait};
use crate::offsets::Offsets;

/// A key that is held because its retries ran out is tried this often, in case the cause has gone.
const HELD_TRY_EVERY: Millis = 300_000;
const LONGEST_DELAY: Millis = 30 * 86_400_000;

impl Dispatcher {
    /// False if the verdict is refused. `is_among_acks` says that records succeeded at about the same time.
    pub(super) fn fail(&mut self, now: Millis, seat: u64, failure: &Failure, is_among_acks: bool) -> bool {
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
        let before = self.ledger.troubles.get(offset);
        let was_held = before.is_some_and(|trouble| trouble.wait == Wait::Held);
        let is_free = self.work.outage.is_on() && !is_deliberate && !was_held;
        self.work.outage.free_failures += u64::from(is_free);
        let error = text::cut(&failure.error, limits::ERROR_BYTES);
        let failed = Trouble {
            key,
            attempts: before.map_or(0, |trouble| trouble.attempts).saturating_add((!is_free).into()),
            failures: before.map_or(0, |trouble| trouble.failures).saturating_add(1),
            wait: Wait::Delayed,
            failed_at: now,
            delay: 0,
            is_timed: false,
            early_try: before.map_or(EarlyTry::NotOwed, |trouble| trouble.early_try),
            error: error.into(),
            released: false,
        };
        let has_run_out = !is_free && self.settings.attempts > 0 && failed.attempts >= self.settings.attempts;
        let mut trouble = match (failure.kind(), has_run_out.then_some(self.settings.on_failure)) {
            (FailureKind::Hold, _) => failed.waiting(Wait::Held, None),
            (FailureKind::Reject, _) | (_, Some(OnFailure::DeadLetter | OnFailure::Skip)) => {
                failed.waiting(Wait::Burial, None)
            }
            (FailureKind::Retry, Some(_)) => failed.waiting(Wait::Held, Some(HELD_TRY_EVERY)),
            (FailureKind::Crash, Some(_)) => failed.waiting(Wait::Held, None),
            (_, None) => self.delay(failed, failure, is_free),
        };
        if trouble.wait != Wait::Burial && self.work.waits.error_bytes >= self.error_budget {
            trouble.error = Box::default();
        }
        self.last_error = Some((now, error.into()));

        let only = Offsets::from([offset]);
        let loose = self.withdraw(seat, &only);
        self.ledger.parked.add(&loose);
        if failure.kind() != FailureKind::Crash {
            self.ledger.clear_suspicion(&only);
        }
        self.set_trouble(offset, trouble);
        if !is_deliberate && has_run_out && self.settings.on_failure == OnFailure::Skip {
            self.ledger.head.dropped += 1;
            self.finish_waiting(&only);
        }
        true
    }

    /// Makes a record wait for its backoff, or for the delay that its worker chose.
    fn delay(&mut self, failed: Trouble, failure: &Failure, is_free: bool) -> Trouble {
        let (delay, early_try) = match failure.delay_ms.filter(|delay| *delay > 0) {
            Some(chosen) if failure.at_least => {
                (chosen.max(self.settings.wait_after(failed.attempts, &mut self.random)), EarlyTry::Never)
            }
            Some(chosen) => (chosen, EarlyTry::Never),
            None => {
                // In an outage no attempt is counted, and the backoff must grow all the same.
                let failures = if is_free { failed.failures } else { failed.attempts };
                let early_try = self.work.outage.early_try(failed.failed_at, failed.early_try);
                (self.settings.wait_after(failures, &mut self.random), early_try)
            }
        };
        Trouble { early_try, ..failed }.waiting(Wait::Delayed, Some(delay.min(LONGEST_DELAY)))
    }

    /// Records a trouble, and blocks or frees its key to match. Its record must be parked, or a letter.
    pub(super) fn set_trouble(&mut self, offset: u64, trouble: Trouble) {
        self.remove_trouble(offset);
        let ticket = self.outbox.ticket();
        if trouble.key != NO_KEY_ID && !trouble.released {
            self.work.keys.block(trouble.key);
        } else if trouble.key == NO_KEY_ID && trouble.released {
            self.ledger.parked.remove(&[offset].into());
            self.work.loose.put_back(&[offset].into(), ticket);
        }
        self.work.waits.add(offset, &trouble, ticket);
        self.ledger.troubles.insert(offset, trouble);
    }

    /// Changes the trouble of a record that is released, and stays so. The record may be anywhere.
    pub(super) fn change_released(&mut self, offset: u64, trouble: Trouble) {
        if let Some(known) = self.ledger.troubles.get_mut(offset) {
            self.work.waits.remove(offset, known);
            self.work.waits.add(offset, &trouble, self.outbox.counted);
            *known = trouble;
        }
    }

    fn remove_trouble(&mut self, offset: u64) {
        let Some(trouble) = self.ledger.troubles.remove(offset) else { return };
        if trouble.key != NO_KEY_ID && !trouble.released {
            self.work.keys.unblock(trouble.key, self.outbox.ticket());
        }
        self.work.waits.remove(offset, &trouble);
        self.work.retries.forget(offset);
    }

    /// Sets the timers of the troubles that an earlier owner left.
    pub(super) fn recall_troubles(&mut self, now: Millis) {
        let latest = self.ledger.troubles.values().max_by_key(|trouble| (trouble.failed_at, &trouble.error));
        if let Some(trouble) = latest {
            self.last_error = Some((trouble.failed_at, trouble.error.to_string()));
        }
        for (offset, trouble) in self.ledger.troubles.iter_mut_unrecorded() {
            // If the clock has gone back, a wait must not grow by that much.
            trouble.failed_at = trouble.failed_at.min(now);
            self.work.waits.add(offset, trouble, self.outbox.counted);
        }
        self.work.waits.burials.make_contiguous().sort_unstable();
    }

    /// Finishes records that are no longer in a queue or with a seat.
    pub(super) fn finish(&mut self, offsets: &Offsets) {
        let troubles = &self.ledger.troubles;
        let troubled: Vec<_> = if (troubles.len() as u64) < offsets.len() {
            troubles.ids().filter(|offset| offsets.contains(*offset)).collect()
        } else {
            offsets.iter().filter(|offset| troubles.contains(*offset)).collect()
        };
        for offset in troubled {
            self.remove_trouble(offset);
            self.take_out_of_streak(offset);
        }
        self.ledger.finish(offsets);
    }

    /// Finishes failed records without running them again.
    pub(super) fn finish_waiting(&mut self, offsets: &Offsets) {
        for offset in offsets {
            if let Some(letter) = self.ledger.letters.get(offset) {
                self.work.keys.remove_letter(self.ledger.head.order(), offset, letter);
            } else if let Some(key) = self.ledger.troubles.get(offset).map(|trouble| trouble.key) {
                self.work.keys.remove_parked(&mut self.ledger, key, offset);
            }
        }
        self.finish(offsets);
    }

    /// Takes a record that was released, and is not running, out of memory again.
    pub(super) fn park_again(&mut self, offset: u64, key: u64) {
        let only = [offset].into();
        if key == NO_KEY_ID {
            self.work.loose.forget(&only);
            self.work.loose.take_one(offset, &mut Default::default());
            self.ledger.parked.add(&only);
        } else {
            self.work.keys.park_all(&mut self.ledger, key, offset);
        }
        self.work.scan.skip(&only);
    }
}
