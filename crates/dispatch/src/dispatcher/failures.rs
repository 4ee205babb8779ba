//! Records that have failed: what each waits for, and how it is let go or finished.

use weirgate_api::{Failure, FailureKind, NO_KEY_ID, OnFailure, limits, text};

use super::Dispatcher;
use crate::Millis;
use crate::keys::KEY_BYTES;
use crate::ledger::{Trouble, Wait};
use crate::offsets::Offsets;

/// A key that is held because its retries ran out is tried this often, in case the cause has gone.
const HELD_TRY_EVERY: Millis = 300_000;
const LONGEST_DELAY: Millis = 30 * 86_400_000;

impl Dispatcher {
    /// False if the verdict is refused.
    pub(super) fn fail(&mut self, now: Millis, seat: u64, failure: &Failure) -> bool {
        let (offset, kind) = (failure.offset, failure.kind());
        let Some(key) = self.key_if_first(seat, offset) else { return false };
        let before = self.ledger.troubles.get(&offset);
        let was_held = before.is_some_and(|trouble| trouble.wait() == Wait::Held);
        let is_deliberate = matches!(kind, FailureKind::Reject | FailureKind::Hold);
        let is_charged = is_deliberate || was_held || self.work.outage.fail(now, offset, self.settings.backoff);
        self.ledger.head.in_outage = self.work.outage.is_on();
        let attempts = before.map_or(0, |trouble| trouble.attempts).saturating_add(is_charged.into());
        let ran_out = is_charged && self.settings.attempts > 0 && attempts >= self.settings.attempts;
        let (wait, delay) = match (kind, ran_out.then_some(self.settings.on_failure)) {
            (FailureKind::Hold, _) => (Wait::Held, None),
            (FailureKind::Reject, _) | (_, Some(OnFailure::DeadLetter | OnFailure::Skip)) => (Wait::Burial, None),
            (_, Some(_)) => (Wait::Held, (kind == FailureKind::Retry).then_some(HELD_TRY_EVERY)),
            (_, None) => {
                let backoff = || self.settings.wait_after(attempts, &mut self.random);
                (Wait::Delayed, Some(failure.delay_ms.unwrap_or_else(backoff).min(LONGEST_DELAY)))
            }
        };

        let only = Offsets::from([offset]);
        let loose = self.withdraw(seat, &only);
        self.ledger.parked.add(&loose);
        if kind != FailureKind::Crash {
            self.ledger.clear_suspicion(&only);
        }
        let error = text::cut(&failure.error, limits::ERROR_BYTES).to_owned();
        self.last_error = Some((now, error.clone()));
        let due = delay.map(|delay| now + delay);
        self.set_trouble(
            offset,
            Trouble { key, attempts, wait: wait.into(), due, failed_at: now, error, released: false },
        );
        if !is_deliberate && ran_out && self.settings.on_failure == OnFailure::Skip {
            self.ledger.head.dropped += 1;
            self.finish_waiting(&only);
        }
        true
    }

    pub(super) fn end_outage(&mut self) {
        self.work.outage.end();
        self.ledger.head.in_outage = false;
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
        self.schedule(offset, &trouble, ticket);
        self.ledger.troubles.insert(offset, trouble);
    }

    fn schedule(&mut self, offset: u64, trouble: &Trouble, ticket: crate::Ticket) {
        self.work.trouble_bytes += KEY_BYTES + trouble.error.len();
        match (trouble.wait(), trouble.due) {
            _ if trouble.released => {}
            (Wait::Delayed, due) => _ = self.work.retries.insert((due.unwrap_or(0), offset)),
            (Wait::Held, due) => self.work.held_tries.extend(due.map(|due| (due, offset))),
            (Wait::Burial, _) => self.work.burials.push_back((ticket, offset)),
        }
    }

    fn remove_trouble(&mut self, offset: u64) {
        let Some(trouble) = self.ledger.troubles.remove(offset) else { return };
        if trouble.key != NO_KEY_ID && !trouble.released {
            self.work.keys.unblock(trouble.key, self.outbox.ticket());
        }
        self.work.trouble_bytes -= KEY_BYTES + trouble.error.len();
        let timer = (trouble.due.unwrap_or(0), offset);
        self.work.retries.remove(&timer);
        self.work.held_tries.remove(&timer);
    }

    /// Sets the timers of the troubles that an earlier owner left.
    pub(super) fn recall_troubles(&mut self, now: Millis) {
        let mut troubles = Vec::new();
        for (offset, trouble) in self.ledger.troubles.iter_mut_unrecorded() {
            // If the clock has gone back, a wait must not grow by that much.
            trouble.due = trouble.due.map(|due| due.min(now.saturating_add(due.saturating_sub(trouble.failed_at))));
            troubles.push((*offset, trouble.clone()));
        }
        troubles.sort_unstable_by_key(|(offset, _)| *offset);
        for (offset, trouble) in &troubles {
            self.schedule(*offset, trouble, self.outbox.counted);
        }
        let latest = troubles.into_iter().map(|(_, trouble)| (trouble.failed_at, trouble.error)).max();
        self.last_error = latest.or(self.last_error.take());
    }

    pub(super) fn release(&mut self, offset: u64) {
        if let Some(trouble) = self.ledger.troubles.get(&offset) {
            self.set_trouble(offset, Trouble { released: true, ..trouble.clone() });
        }
    }

    pub(super) fn release_due(&mut self, now: Millis) {
        let is_due = |timer: &&(Millis, u64)| timer.0 <= now;
        while let Some(&(_, offset)) = self.work.held_tries.first().filter(is_due) {
            self.release(offset);
        }
        // In an outage they are let go one at a time, as probes.
        while let Some(&(_, offset)) = self.work.retries.first().filter(is_due).filter(|_| !self.work.outage.is_on()) {
            self.release(offset);
        }
    }

    /// Finishes records that are no longer in a queue or with a seat.
    pub(super) fn finish(&mut self, offsets: &Offsets) {
        let troubled: Vec<_> = match self.ledger.troubles.len() as u64 {
            count if count < offsets.len() => {
                self.ledger.troubles.keys().copied().filter(|offset| offsets.contains(*offset)).collect()
            }
            _ => offsets.iter().collect(),
        };
        troubled.into_iter().for_each(|offset| self.remove_trouble(offset));
        self.ledger.finish(offsets);
    }

    /// Finishes failed records without running them again.
    pub(super) fn finish_waiting(&mut self, offsets: &Offsets) {
        for offset in offsets {
            if let Some(letter) = self.ledger.letters.get(&offset) {
                self.work.keys.remove_letter(self.ledger.head.order(), offset, letter);
            } else if let Some(key) = self.ledger.troubles.get(&offset).map(|trouble| trouble.key)
                && let Some(backlog) = self.ledger.backlogs.get_mut(key)
            {
                backlog.count = backlog.count.saturating_sub(1);
            }
        }
        self.finish(offsets);
    }
}
