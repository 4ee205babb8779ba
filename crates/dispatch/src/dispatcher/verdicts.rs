//! What a reader says of the records that it holds.

use weirgate_api::{Failure, FailureKind, Verdicts};
use weirgate_ids::SeatId;

use super::Dispatcher;
use crate::Millis;
use crate::offsets::{self, Offsets};
use crate::state::Started;

const READ_AGAIN_TIME: Millis = 250;

impl Dispatcher {
    pub(super) fn apply_verdicts(&mut self, now: Millis, id: SeatId, batch: &Verdicts, refused: &mut Vec<u64>) {
        self.ack(id, &batch.acks, refused);
        for failure in &batch.failures {
            if !self.fail(now, id, failure, !batch.acks.is_empty()) {
                refused.push(failure.offset);
            }
        }
        self.lose(now, id, &offsets::from_unsorted(batch.lost.clone()));
        self.take_untried(now, id, &offsets::from_unsorted(batch.untried.clone()));
        self.seats.get_mut(id).into_iter().for_each(|seat| seat.note_speed(now));
        if let Some(offset) = batch.starting {
            match self.key_if_first(id, offset) {
                Some(key) => self.state.started.insert(offset, Started { key }),
                None => refused.push(offset),
            }
        }
    }

    pub(super) fn take_untried(&mut self, now: Millis, id: SeatId, offsets: &Offsets) {
        self.take_back(id, offsets);
        if let Some(seat) = self.seats.get_mut(id).filter(|_| !offsets.is_empty()) {
            seat.gave_back = Some((self.outbox.ticket(), now + READ_AGAIN_TIME));
        }
    }

    fn ack(&mut self, id: SeatId, acks: &[u64], refused: &mut Vec<u64>) {
        let Some(seat) = self.seats.get_mut(id).filter(|_| !acks.is_empty()) else { return };
        let ticket = self.outbox.ticket();
        let (mut keyed, mut others) = (Vec::with_capacity(acks.len()), Vec::new());
        let mut rest = acks;
        while let Some(offset) = rest.first() {
            let Some(key) = seat.runs.remove(offset) else {
                others.extend(rest.split_off_first());
                continue;
            };
            let (count, next) = self.work.keys.ack(key, rest, id, ticket);
            seat.runs.extend(next.map(|next| (next, key)));
            seat.in_runs -= count as u64;
            keyed.extend_from_slice(rest.split_off(..count).unwrap_or_default());
        }
        let others = offsets::from_unsorted(others);
        let unordered = &others & &seat.unordered;
        refused.extend(others - &unordered);
        seat.unordered -= &unordered;

        let finished = offsets::from_unsorted(keyed) | unordered;
        if !finished.is_empty() {
            self.state.head.succeeded = true;
            self.group.end_streak(finished.len());
            self.finish(&finished);
        }
    }

    pub(super) fn key_if_first(&self, id: SeatId, offset: u64) -> Option<u64> {
        self.seats.get(id)?.key_if_first(offset)
    }

    /// Takes from a seat those of `offsets` that it holds, with the rest of their runs, and charges none.
    pub(super) fn take_back(&mut self, id: SeatId, offsets: &Offsets) {
        let running = self.work.retries.running_among(offsets);
        let retries: Offsets = running.into_iter().filter(|offset| self.key_if_first(id, *offset).is_some()).collect();
        let unordered = self.withdraw(id, offsets);
        if !retries.is_empty() {
            self.state.parked.add(&(&unordered & &retries));
            self.put_retries_back(&retries);
        }
        let untried = unordered - retries;
        if !untried.is_empty() {
            self.work.unordered.put_back(&untried, self.outbox.ticket());
        }
    }

    /// As [`Self::take_back`], but the caller must find a place for the loose records, which this gives.
    pub(super) fn withdraw(&mut self, id: SeatId, offsets: &Offsets) -> Offsets {
        let Some(seat) = self.seats.get_mut(id).filter(|_| !offsets.is_empty()) else { return Offsets::new() };
        let ticket = self.outbox.ticket();
        let (mut keyed, mut parked) = (Vec::new(), Vec::new());
        // Finding a record in the middle of a run takes a search, which the first of one is spared.
        let mut wanted: Vec<_> = match offsets.iter().all(|offset| seat.key_if_first(offset).is_some()) {
            true => offsets.iter().filter_map(|offset| Some((offset, *seat.runs.get(&offset)?))).collect(),
            false => seat.keyed(&self.work.keys).filter(|(offset, _)| offsets.contains(*offset)).collect(),
        };
        wanted.dedup_by_key(|(_, key)| *key);
        for (offset, key) in wanted {
            let run = self.work.keys.put_back(&mut self.state, key, offset, ticket, &mut parked);
            seat.runs.remove(&offset);
            seat.in_runs -= run.len() as u64;
            keyed.extend(run);
        }
        self.state.parked.add(&offsets::from_unsorted(parked));
        let unordered = offsets & &seat.unordered;
        seat.unordered -= &unordered;

        let returned = offsets::from_unsorted(keyed) | &unordered;
        self.state.came_back(&returned);
        unordered
    }

    /// Something that was running these died. Only a record that ran alone is known to be the cause.
    pub(super) fn lose(&mut self, now: Millis, id: SeatId, offsets: &Offsets) {
        let Some(seat) = self.seats.get(id).filter(|_| !offsets.is_empty()) else { return };
        let held = offsets & seat.offsets(&self.work.keys);
        self.state.suspect(&held);
        let mut killers: Vec<_> = self.state.started.ids().filter(|offset| held.contains(*offset)).collect();
        killers.sort_unstable();
        for offset in killers {
            let error = "the reader died while it ran this record alone".into();
            self.fail(
                now,
                id,
                &Failure { offset, kind: FailureKind::Crash.into(), error, ..Failure::default() },
                false,
            );
        }
        self.take_back(id, &held);
    }
}
