//! Applies what a reader says of the records that it holds, and takes records back from seats.

use weirgate_api::{Failure, FailureKind, Verdicts};
use weirgate_ids::{Offset, SeatId};

use super::Dispatcher;
use super::failures::FailureContext;
use crate::offsets::{self, Offsets};
use crate::seats::GrantPause;
use crate::state::RunningAlone;
use crate::{KeyId, Millis};

/// A seat that has given records back waits at most this long for them to be read again, before it may have others.
const MAX_GRANT_PAUSE_MS: Millis = 250;

impl Dispatcher {
    /// Applies one batch of a seat's verdicts. An ack, a failure or a `starting` is refused if the seat does not hold
    /// its record, or still holds an earlier one of its run, and its offset is then appended to `refused`. Lost or
    /// untried offsets that the seat does not hold are ignored.
    pub(super) fn apply_verdicts(&mut self, now: Millis, id: SeatId, batch: &Verdicts, refused: &mut Vec<Offset>) {
        self.apply_acks(id, &batch.acks, refused);
        let context = if batch.acks.is_empty() { FailureContext::WithoutAcks } else { FailureContext::AmongAcks };
        for failure in &batch.failures {
            let is_accepted = self.apply_failure(now, id, failure, context);
            if !is_accepted {
                refused.push(failure.offset);
            }
        }
        self.take_back_after_crash(now, id, &offsets::from_unsorted(batch.lost.clone()));
        self.take_back_untried(now, id, &offsets::from_unsorted(batch.untried.clone()));
        if let Some(seat) = self.seats.get_mut(id) {
            seat.update_slowness(now);
        }
        // The reader starts this suspect only once the batch is confirmed. So if it crashes, the journal has the cause.
        if let Some(offset) = batch.starting {
            match self.key_if_first(id, offset) {
                Some(key) => self.state.running_alone.insert(offset, RunningAlone { key }),
                None => refused.push(offset),
            }
        }
    }

    /// Finishes the records that a seat has acked, and appends the other offsets of `acks` to `refused`.
    ///
    /// Acks of one run that follow each other in `acks` are applied together, with one lookup of their key.
    fn apply_acks(&mut self, id: SeatId, acks: &[Offset], refused: &mut Vec<Offset>) {
        if acks.is_empty() {
            return;
        }
        let Some(seat) = self.seats.get_mut(id) else { return };
        let ticket = self.outbox.request_commit();
        let mut keyed = Vec::with_capacity(acks.len());
        // An ack that is not the first record of a run is either of an unordered record, or is refused.
        let mut others = Vec::new();
        let mut remaining = acks;
        while let Some(&offset) = remaining.first() {
            let Some(key) = seat.runs.remove(&offset) else {
                others.push(offset);
                remaining = &remaining[1..];
                continue;
            };
            let acked = self.work.keys.ack(key, remaining, id, ticket);
            if let Some(next) = acked.next_out {
                seat.runs.insert(next, key);
            }
            seat.keyed_records -= acked.count as u64;
            keyed.extend_from_slice(&remaining[..acked.count]);
            remaining = &remaining[acked.count..];
        }
        let others = offsets::from_unsorted(others);
        let unordered = &others & &seat.unordered;
        refused.extend(others - &unordered);
        seat.unordered -= &unordered;

        let finished = offsets::from_unsorted(keyed) | unordered;
        if !finished.is_empty() {
            self.state.head.succeeded = true;
            self.group_wide.count_acks(finished.len());
            self.finish(&finished);
        }
    }

    /// Returns the key of the record at `offset`, if the seat `id` holds that record and no earlier one of its run.
    pub(super) fn key_if_first(&self, id: SeatId, offset: Offset) -> Option<KeyId> {
        self.seats.get(id)?.key_if_first(offset)
    }

    /// Takes back records that a reader has returned without starting them, and pauses the grants to its seat.
    pub(super) fn take_back_untried(&mut self, now: Millis, id: SeatId, offsets: &Offsets) {
        self.take_back(id, offsets);
        if !offsets.is_empty()
            && let Some(seat) = self.seats.get_mut(id)
        {
            let ticket = self.outbox.request_commit();
            seat.grant_pause = Some(GrantPause { ticket, until: now + MAX_GRANT_PAUSE_MS });
        }
    }

    /// Takes back records whose reader or worker died while it had them, and makes them suspects.
    ///
    /// Only a record that was running alone is known to be the cause, so only such a record uses up an attempt.
    pub(super) fn take_back_after_crash(&mut self, now: Millis, id: SeatId, offsets: &Offsets) {
        if offsets.is_empty() {
            return;
        }
        let Some(seat) = self.seats.get(id) else { return };
        let suspects = offsets & seat.offsets(&self.work.keys);
        self.state.suspect(&suspects);
        let mut ran_alone: Vec<_> =
            self.state.running_alone.ids().filter(|offset| suspects.contains(*offset)).collect();
        ran_alone.sort_unstable();
        for offset in ran_alone {
            let error = "the reader died while it ran this record alone".into();
            let failure = Failure { offset, kind: FailureKind::Crash.into(), error, ..Failure::default() };
            self.apply_failure(now, id, &failure, FailureContext::WithoutAcks);
        }
        self.take_back(id, &suspects);
    }

    /// Takes from a seat those of `offsets` that it holds, with the rest of their runs, so that they are granted again.
    /// None of them uses up an attempt. The retries among them wait for their turn to be released again.
    pub(super) fn take_back(&mut self, id: SeatId, offsets: &Offsets) {
        let running = self.work.retries.running_among(offsets);
        let retries: Offsets = running.into_iter().filter(|offset| self.key_if_first(id, *offset).is_some()).collect();
        let unordered = self.remove_from_seat(id, offsets);
        if !retries.is_empty() {
            self.state.parked.add(&(&unordered & &retries));
            self.put_retries_back(&retries);
        }
        let untried = unordered - retries;
        if !untried.is_empty() {
            let ticket = self.outbox.request_commit();
            self.work.unordered.put_back(&untried, ticket);
        }
    }

    /// Removes from a seat those of `offsets` that it holds, with the rest of their runs. The keyed records are parked.
    /// Returns the unordered ones, which the caller must park or put back.
    pub(super) fn remove_from_seat(&mut self, id: SeatId, offsets: &Offsets) -> Offsets {
        if offsets.is_empty() {
            return Offsets::new();
        }
        let Some(seat) = self.seats.get_mut(id) else { return Offsets::new() };
        let ticket = self.outbox.request_commit();

        // The first record of a run can be looked up. One in the middle takes a search through all the seat's records.
        let are_all_first = offsets.iter().all(|offset| seat.key_if_first(offset).is_some());
        let mut run_cuts: Vec<(Offset, KeyId)> = if are_all_first {
            offsets.iter().filter_map(|offset| Some((offset, *seat.runs.get(&offset)?))).collect()
        } else {
            seat.keyed_offsets(&self.work.keys).filter(|(offset, _)| offsets.contains(*offset)).collect()
        };
        // Each run is cut at the earliest of its records that was named, and the later ones come back with that one.
        run_cuts.dedup_by_key(|(_, key)| *key);

        let mut keyed = Vec::new();
        let mut parked = Vec::new();
        for (offset, key) in run_cuts {
            let rest_of_run = self.work.keys.put_back(&mut self.state, key, offset, ticket, &mut parked);
            seat.runs.remove(&offset);
            seat.keyed_records -= rest_of_run.len() as u64;
            keyed.extend(rest_of_run);
        }
        self.state.parked.add(&offsets::from_unsorted(parked));
        let unordered = offsets & &seat.unordered;
        seat.unordered -= &unordered;

        let removed = offsets::from_unsorted(keyed) | &unordered;
        self.state.mark_not_running(&removed);
        unordered
    }
}
