//! What a reader says of the records that it holds.

use weirgate_api::{Failure, FailureKind, NO_KEY_ID, Verdicts};

use super::Dispatcher;
use crate::Millis;
use crate::ledger::Started;
use crate::offsets::{self, Offsets};

impl Dispatcher {
    pub(super) fn apply_verdicts(&mut self, now: Millis, id: u64, batch: &Verdicts, refused: &mut Vec<u64>) {
        self.ack(id, &batch.acks, refused);
        for failure in &batch.failures {
            if !self.fail(now, id, failure) {
                refused.push(failure.offset);
            }
        }
        self.lose(now, id, &offsets::from_unsorted(batch.lost.clone()));
        self.take_back(id, &offsets::from_unsorted(batch.untried.clone()));
        if let Some(offset) = batch.starting {
            match self.key_if_first(id, offset) {
                Some(key) => _ = self.ledger.started.insert(offset, Started { key }),
                None => refused.push(offset),
            }
        }
    }

    fn ack(&mut self, id: u64, acks: &[u64], refused: &mut Vec<u64>) {
        let Some(seat) = self.seats.get_mut(id).filter(|_| !acks.is_empty()) else { return };
        let ticket = self.outbox.ticket();
        let (mut keyed, mut others) = (Vec::with_capacity(acks.len()), Vec::new());
        for &offset in acks {
            match seat.keyed.remove(&offset) {
                Some(key) if self.work.keys.ack(key, offset, id, ticket) => keyed.push(offset),
                Some(key) => {
                    seat.keyed.insert(offset, key);
                    refused.push(offset);
                }
                None => others.push(offset),
            }
        }
        let others = offsets::from_unsorted(others);
        let loose = &others & &seat.loose;
        refused.extend(others - &loose);
        seat.loose -= &loose;

        let finished = offsets::from_unsorted(keyed) | loose;
        if !finished.is_empty() {
            self.ledger.head.succeeded = true;
            self.work.outage.end();
            self.finish(&finished);
        }
    }

    /// The key of `offset`, if the seat holds it and no earlier record of that key.
    pub(super) fn key_if_first(&self, id: u64, offset: u64) -> Option<u64> {
        let key = self.seats.get(id)?.key_of(offset)?;
        (key == NO_KEY_ID || self.work.keys.is_first_out(key, offset)).then_some(key)
    }

    /// Takes from a seat those of `offsets` that it holds, with the rest of their runs, and charges none.
    pub(super) fn take_back(&mut self, id: u64, offsets: &Offsets) {
        let loose = self.withdraw(id, offsets);
        if !loose.is_empty() {
            self.work.loose.put_back(&loose, self.outbox.ticket());
        }
    }

    /// As [`Self::take_back`], but the caller must find a place for the loose records, which this gives.
    pub(super) fn withdraw(&mut self, id: u64, offsets: &Offsets) -> Offsets {
        let Some(seat) = self.seats.get_mut(id).filter(|_| !offsets.is_empty()) else { return Offsets::new() };
        let ticket = self.outbox.ticket();
        let (mut keyed, mut parked) = (Vec::new(), Vec::new());
        for offset in offsets {
            if let Some(&key) = seat.keyed.get(&offset) {
                let run = self.work.keys.put_back(&mut self.ledger, key, offset, ticket, &mut parked);
                run.iter().for_each(|offset| _ = seat.keyed.remove(offset));
                keyed.extend(run);
            }
        }
        self.ledger.parked.add(&offsets::from_unsorted(parked));
        let loose = offsets & &seat.loose;
        seat.loose -= &loose;

        let returned = offsets::from_unsorted(keyed) | &loose;
        self.ledger.came_back(&returned);
        self.work.outage.came_back(&returned);
        loose
    }

    /// Something that was running these died. Only a record that ran alone is known to be the cause.
    pub(super) fn lose(&mut self, now: Millis, id: u64, offsets: &Offsets) {
        let Some(seat) = self.seats.get(id).filter(|_| !offsets.is_empty()) else { return };
        let held = offsets & seat.offsets();
        self.ledger.suspect(&held);
        let mut killers: Vec<_> = self.ledger.started.keys().copied().filter(|offset| held.contains(*offset)).collect();
        killers.sort_unstable();
        for offset in killers {
            let error = "the reader died while it ran this record alone".into();
            self.fail(now, id, &Failure { offset, kind: FailureKind::Crash.into(), error, delay_ms: None });
        }
        self.take_back(id, &held);
    }
}
