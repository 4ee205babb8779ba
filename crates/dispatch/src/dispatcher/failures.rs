//! Decides what a failed record waits for, and keeps its key and the index of waits in step with it. Records are also
//! finished here, because finishing a failed record unblocks its key.

use weirgate_api::{Failure, FailureKind, NO_KEY_ID, OnFailure, limits, text};
use weirgate_ids::{Offset, SeatId};

use super::Dispatcher;
use crate::offsets::Offsets;
use crate::state::{EarlyTry, FailedRecord, Wait};
use crate::{KeyId, Millis};

/// A record that is held because its retries ran out is still tried this often, in case the cause has gone. One whose
/// last failure was a crash is not.
const HELD_RETRY_INTERVAL_MS: Millis = 300_000;
/// No record is delayed for longer than 30 days, whatever its worker asks for.
const MAX_DELAY_MS: Millis = 30 * 86_400_000;

/// Says whether other records succeeded at about the same time as a failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FailureContext {
    /// The failure's batch of verdicts also has acks, so the failure is no sign of an outage.
    AmongAcks,
    WithoutAcks,
}

/// What a failure does to its record's attempts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum AttemptCost {
    /// The failure uses up no attempt, because it is in an outage.
    Free,
    OneAttempt,
}

/// Returns true if the worker chose the record's fate. Such a failure is no sign of an outage, and is never free.
fn is_deliberate(failure: &Failure) -> bool {
    matches!(failure.kind(), FailureKind::Reject | FailureKind::Hold)
}

impl Dispatcher {
    /// Takes a record that has failed from its seat, with the rest of its run, and makes it wait for a retry, for an
    /// operator or for its dead letter. If it has run out of attempts under `on-failure skip`, it is dropped instead.
    ///
    /// Returns false if the verdict is refused, because the record is not the first that the seat holds of its run.
    pub(super) fn apply_failure(
        &mut self,
        now: Millis,
        id: SeatId,
        failure: &Failure,
        context: FailureContext,
    ) -> bool {
        let offset = failure.offset;
        let Some(key) = self.key_if_first(id, offset) else { return false };
        // This comes first, because the failure may begin an outage and so be free.
        self.update_streak(now, failure, context);
        let cost = self.attempt_cost(failure);
        if cost == AttemptCost::Free {
            self.work.outage.free_failures += 1;
        }

        let error = text::cut(&failure.error, limits::ERROR_BYTES);
        let updated = self.with_one_more_failure(now, offset, key, error, cost);
        let is_at_limit = self.settings.attempts > 0 && updated.attempts >= self.settings.attempts;
        let has_run_out = cost == AttemptCost::OneAttempt && is_at_limit;
        let gives_up = matches!(self.settings.on_failure, OnFailure::DeadLetter | OnFailure::Skip);
        let mut failed = match failure.kind() {
            FailureKind::Hold => updated.waiting_for(Wait::Held, None),
            FailureKind::Reject => updated.waiting_for(Wait::DeadLetter, None),
            FailureKind::Retry | FailureKind::Crash if !has_run_out => self.with_retry_delay(updated, failure, cost),
            // Under `on-failure skip`, the record is dropped below, before its dead letter can be written.
            FailureKind::Retry | FailureKind::Crash if gives_up => updated.waiting_for(Wait::DeadLetter, None),
            FailureKind::Retry => updated.waiting_for(Wait::Held, Some(HELD_RETRY_INTERVAL_MS)),
            // A record that crashes workers is not retried automatically.
            FailureKind::Crash => updated.waiting_for(Wait::Held, None),
        };
        // A dead letter carries its record's error, so that error is kept even beyond the budget.
        if failed.wait != Wait::DeadLetter && self.work.waits.error_bytes >= self.error_budget_bytes {
            failed.error = Box::default();
        }
        self.last_error = Some((now, error.into()));

        let this_record = Offsets::from([offset]);
        let unordered = self.remove_from_seat(id, &this_record);
        self.state.parked.add(&unordered);
        if failure.kind() != FailureKind::Crash {
            self.state.clear_suspicion(&this_record);
        }
        self.set_failed(offset, failed);
        if !is_deliberate(failure) && has_run_out && self.settings.on_failure == OnFailure::Skip {
            self.state.head.dropped += 1;
            self.finish_without_running(&this_record);
        }
        true
    }

    /// Adds a failure to the group's streak, if it could be a sign of an outage.
    fn update_streak(&mut self, now: Millis, failure: &Failure, context: FailureContext) {
        if is_deliberate(failure) {
            self.take_out_of_streak(failure.offset);
        } else if context == FailureContext::WithoutAcks && self.counts_in_streak(failure.offset) {
            self.count_first_failure(now, failure.offset);
        } else {
            self.follow_streak(now);
        }
    }

    /// Returns what a failure costs. In an outage it is free, unless it is deliberate or its record was already held.
    fn attempt_cost(&self, failure: &Failure) -> AttemptCost {
        let was_held = self.state.failed_records.get(failure.offset).is_some_and(|failed| failed.wait == Wait::Held);
        if self.work.outage.is_on() && !is_deliberate(failure) && !was_held {
            AttemptCost::Free
        } else {
            AttemptCost::OneAttempt
        }
    }

    /// Returns the record at `offset` as it is after one more failure. The caller has yet to choose what it waits for.
    fn with_one_more_failure(
        &self,
        now: Millis,
        offset: Offset,
        key: KeyId,
        error: &str,
        cost: AttemptCost,
    ) -> FailedRecord {
        let before = self.state.failed_records.get(offset);
        let attempts_before = before.map_or(0, |failed| failed.attempts);
        FailedRecord {
            key,
            attempts: match cost {
                AttemptCost::Free => attempts_before,
                AttemptCost::OneAttempt => attempts_before.saturating_add(1),
            },
            failures: before.map_or(0, |failed| failed.failures).saturating_add(1),
            wait: Wait::Delayed,
            failed_at: now,
            delay_ms: 0,
            is_timed: false,
            early_try: before.map_or(EarlyTry::NotOwed, |failed| failed.early_try),
            error: error.into(),
            released: false,
        }
    }

    /// Returns the record changed to wait for its backoff, or for the delay that its worker chose. A record whose
    /// worker chose the delay is never tried early.
    fn with_retry_delay(&mut self, failed: FailedRecord, failure: &Failure, cost: AttemptCost) -> FailedRecord {
        let (delay_ms, early_try) = match failure.delay_ms.filter(|delay_ms| *delay_ms > 0) {
            Some(chosen_ms) if failure.at_least => {
                let backoff_ms = self.settings.backoff_after(failed.attempts, &mut self.random);
                (chosen_ms.max(backoff_ms), EarlyTry::Never)
            }
            Some(chosen_ms) => (chosen_ms, EarlyTry::Never),
            None => {
                // In an outage the attempts do not grow, but the backoff must grow all the same.
                let failures = if cost == AttemptCost::Free { failed.failures } else { failed.attempts };
                let backoff_ms = self.settings.backoff_after(failures, &mut self.random);
                (backoff_ms, self.work.outage.early_try_after_failure(failed.failed_at, failed.early_try))
            }
        };
        FailedRecord { early_try, ..failed }.waiting_for(Wait::Delayed, Some(delay_ms.min(MAX_DELAY_MS)))
    }

    /// Stores a failed record in place of what was known of it, and blocks or unblocks its key to match. The record
    /// must be parked or redriven, so neither queued nor with a seat.
    pub(super) fn set_failed(&mut self, offset: Offset, failed: FailedRecord) {
        self.remove_failed(offset);
        let ticket = self.outbox.request_commit();
        if failed.key != NO_KEY_ID && !failed.released {
            self.work.keys.block(failed.key);
        } else if failed.key == NO_KEY_ID && failed.released {
            // A released record with a key is swept with its key's backlog. An unordered one must be put back itself.
            let this_record = Offsets::from([offset]);
            self.state.parked.remove(&this_record);
            self.work.unordered.put_back(&this_record, ticket);
        }
        self.work.waits.add(offset, &failed, ticket);
        self.state.failed_records.insert(offset, failed);
    }

    /// Replaces what is known of a failed record that is released and stays so. Unlike [`Self::set_failed`], this does
    /// not move the record, which may therefore be queued or running.
    pub(super) fn update_released(&mut self, offset: Offset, failed: FailedRecord) {
        if let Some(known) = self.state.failed_records.get_mut(offset) {
            self.work.waits.remove(offset, known);
            self.work.waits.add(offset, &failed, self.outbox.committed);
            *known = failed;
        }
    }

    /// Forgets that a record has failed, and unblocks its key. Does nothing if it is not a failed record.
    fn remove_failed(&mut self, offset: Offset) {
        let Some(failed) = self.state.failed_records.remove(offset) else { return };
        if failed.key != NO_KEY_ID && !failed.released {
            let ticket = self.outbox.request_commit();
            self.work.keys.unblock(failed.key, ticket);
        }
        self.work.waits.remove(offset, &failed);
        self.work.retries.forget(offset);
    }

    /// Rebuilds the waits and timers of the failed records in the delivery state, and finds the last error among them.
    pub(super) fn restore_failed_records(&mut self, now: Millis) {
        let latest = self.state.failed_records.values().max_by_key(|failed| (failed.failed_at, &failed.error));
        if let Some(failed) = latest {
            self.last_error = Some((failed.failed_at, failed.error.to_string()));
        }
        for (offset, failed) in self.state.failed_records.iter_mut_untracked() {
            // This owner's clock may be behind the last owner's, and a wait must not grow by the difference.
            failed.failed_at = failed.failed_at.min(now);
            self.work.waits.add(offset, failed, self.outbox.committed);
        }
        // The map has no order, so sort the dead letters to have them written in the order of their offsets.
        self.work.waits.dead_letter_queue.make_contiguous().sort_unstable();
    }

    /// Finishes records that are no longer in a queue or with a seat. Any that had failed unblock their keys.
    pub(super) fn finish(&mut self, offsets: &Offsets) {
        // Go through the smaller of the two. Usually nothing has failed, and this costs nothing for each record.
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

    /// Finishes records that are not in memory and will not run again, because they are dead letters, dropped or lost.
    /// Those that are redriven or have failed are first taken from their keys.
    pub(super) fn finish_without_running(&mut self, offsets: &Offsets) {
        for offset in offsets {
            if let Some(redrive) = self.state.redrives.get(offset) {
                self.work.keys.remove_redrive(self.state.head.order(), offset, redrive);
            } else if let Some(key) = self.state.failed_records.get(offset).map(|failed| failed.key) {
                self.work.keys.remove_parked(&mut self.state, key, offset);
            }
        }
        self.finish(offsets);
    }

    /// Parks a failed record that was released and is not running, whether or not it has been read again since.
    pub(super) fn park_released(&mut self, offset: Offset, key: KeyId) {
        let this_record = Offsets::from([offset]);
        if key == NO_KEY_ID {
            self.work.unordered.cancel_put_back(&this_record);
            self.work.unordered.unload(offset);
            self.state.parked.add(&this_record);
        } else {
            self.work.keys.park_all(&mut self.state, key, offset);
        }
        self.work.scan.skip(&this_record);
    }
}
