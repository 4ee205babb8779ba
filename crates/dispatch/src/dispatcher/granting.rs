//! Fills a reader's credit with the oldest runnable records.

use weirgate_api::{Failure, FailureKind, Note, limits, text};
use weirgate_ids::SeatId;

use super::Dispatcher;
use crate::action::Content;
use crate::offsets;
use crate::seats::{Phase, Seat};
use crate::{Action, Credit, GrantBatch, Link, Millis, Reply};

/// A grant ends once it is this large, or refers to twice as much in chunks.
const GRANT_BYTES: usize = 256 << 10;
/// A guess, for the memory that a grant starts with.
const RUN_BYTES: usize = 256;
/// A run may step over so many offsets for each run that is out, and over the least in any case.
const STEP_FOR_EACH_RUN: u64 = 4;
const LEAST_STEP: u64 = 1024;
/// A seat that is joining is counted on for this long. So one record does not seat every reader.
const JOINING_TIME: Millis = 100;

impl Dispatcher {
    pub(super) fn room_in_flight(&self) -> u64 {
        self.settings.in_flight.saturating_sub(self.seats.all().map(|seat| seat.held()).sum())
    }

    pub(super) fn may_grant(&self) -> bool {
        self.may_read() && !self.waits_for_old_seats() && self.room_in_flight() > 0
    }

    /// How many runs could be granted now, at most.
    pub fn grantable(&self) -> u64 {
        let ready = self.work.keys.ready() + self.work.unordered.ready() + self.backlog_for_ranges();
        if ready > 0 && self.may_grant() { ready } else { 0 }
    }

    /// How long a reader's records take, if that is long; otherwise 0. Quicker readers are to be offered records first.
    pub fn slowness(&self, link: Link) -> Millis {
        self.seats.of_reader(link.reader).and_then(|id| self.seats.get(id)).map_or(0, |seat| seat.slowness)
    }

    /// Makes one grant within `credit`, and gives what that used. A reader with no seat is offered one.
    pub fn offer(&mut self, now: Millis, link: Link, credit: Credit) -> Option<Credit> {
        if credit.runs == 0 || credit.bytes == 0 || self.grantable() == 0 {
            return None;
        }
        let Some(id) = self.seats.of_reader(link.reader) else {
            let is_joining = |seat: &&Seat| self.joining_until(seat).is_some_and(|time| time > now);
            if (self.seats.all().filter(is_joining).count() as u64) < self.grantable() {
                self.invite(now, link);
            }
            return None;
        };
        let seat = self.seats.get(id)?;
        let has_joined = matches!(seat.phase, Phase::Active(ticket) if ticket <= self.outbox.committed);
        // A seat that has stopped renewing would only hold the records up.
        if !has_joined || seat.link != Some(link) || seat.expires < now + self.settings.lease / 3 {
            return None;
        }
        let is_coming_back = |ticket| ticket > self.outbox.committed || self.has_to_sweep();
        if seat.gave_back.is_some_and(|(ticket, until)| now < until && is_coming_back(ticket)) {
            return None;
        }
        let batch = self.pack(id, credit);
        if batch.records == 0 {
            return self.send_range(link, id, credit.range_length).then_some(Credit { runs: 0, bytes: 0, ..credit });
        }
        let used = Credit { runs: batch.runs, bytes: batch.bytes, range_length: 0, ..credit };
        self.hand_to_seat(now, id, &batch);
        if !self.work.oversized.is_empty() && self.hold_oversized(now, id, &batch) {
            return Some(Credit { runs: 0, bytes: 0, ..used });
        }
        self.send(now, link, id, batch);
        Some(used)
    }

    fn hand_to_seat(&mut self, now: Millis, id: SeatId, batch: &GrantBatch) {
        let Some(seat) = self.seats.get_mut(id) else { return };
        seat.gave_back = None;
        seat.timed = seat.timed.or_else(|| batch.keyed_runs().next().map(|(offset, _)| (offset, now)));
        seat.runs.extend(batch.keyed_runs());
        seat.in_runs += batch.keyed.len() as u64;
        seat.unordered |= &offsets::from_unsorted(batch.unordered_offsets().collect());
    }

    /// Holds any record of a parcel that no message could carry, and takes the rest back. False if there is none.
    fn hold_oversized(&mut self, now: Millis, id: SeatId, batch: &GrantBatch) -> bool {
        let packed = offsets::from_unsorted(batch.offsets().collect());
        let oversized = &packed & &self.work.oversized;
        if oversized.is_empty() {
            return false;
        }
        let limit = text::size(limits::SENT_RECORD_BYTES as u64);
        for offset in &oversized {
            let error = format!(
                "the record at offset {offset} is over the limit of {limit}, so no worker can be given it; \
                 go on without it by `weirgate group skip --drop`"
            );
            self.fail(now, id, &Failure { offset, kind: FailureKind::Hold.into(), error, ..Failure::default() }, false);
        }
        self.work.oversized -= oversized;
        self.take_back(id, &packed);
        true
    }

    fn has_to_sweep(&self) -> bool {
        self.work.keys.needs_sweep() || !self.work.unordered.unread.is_empty()
    }

    pub(super) fn joining_until(&self, seat: &Seat) -> Option<Millis> {
        let is_joining = match seat.phase {
            Phase::Active(ticket) => ticket > self.outbox.committed,
            phase => phase == Phase::Recalled,
        };
        is_joining.then(|| (seat.expires + JOINING_TIME).saturating_sub(self.settings.lease))
    }

    /// The most records that a run may have, and the most offsets between two of them.
    fn longest_run(&self, credit: Credit, room: u64) -> (usize, u64) {
        let (running, ready) =
            (self.seats.all().map(|seat| seat.runs.len() as u64).sum::<u64>(), self.work.keys.ready());
        // One key must not use up the limit on records in flight, since its run may turn out slow.
        let records = (self.settings.in_flight / (running + ready).max(1)).min(room / 2).min(credit.run_length as u64);
        // While keys wait their turn, a run must not reach far past them. If many did, the oldest record would move
        // on slowly, and the busiest key, which needs every moment, would have to wait for it.
        let step =
            if ready > credit.runs { (STEP_FOR_EACH_RUN * (running + credit.runs)).max(LEAST_STEP) } else { u64::MAX };
        (records as usize, step)
    }

    fn pack(&mut self, seat: SeatId, credit: Credit) -> GrantBatch {
        let (max_records, max_bytes) = (self.room_in_flight(), credit.bytes.min(GRANT_BYTES));
        let (run_length, longest_step) = self.longest_run(credit, max_records);
        // Each of these is a run by itself.
        let suspects = Some(&*self.state.lost_twice | &self.work.oversized).filter(|suspects| !suspects.is_empty());
        let has_room = |batch: &GrantBatch| batch.records < max_records && batch.bytes < max_bytes;
        let goes_on = |batch: &GrantBatch, length: usize, neighbours: [u64; 2]| {
            let has_suspect =
                suspects.as_ref().is_some_and(|suspects| neighbours.iter().any(|offset| suspects.contains(*offset)));
            length < run_length
                && neighbours[1].saturating_sub(neighbours[0]) <= longest_step
                && has_room(batch)
                && !has_suspect
        };
        // A slow reader would keep a key for ever if it could have it back before any other could.
        let is_slow = self.seats.get(seat).is_some_and(|seat| seat.slowness > 0) && self.seats.all().nth(1).is_some();
        let favoured = (!is_slow).then_some(seat);
        let (keys, unordered) = (&mut self.work.keys, &mut self.work.unordered);
        let (mut batch, mut chunk_bytes) = (GrantBatch::default(), 0);
        batch.keyed.reserve(max_bytes.min(keys.bytes()).min((credit.runs as usize).saturating_mul(RUN_BYTES)));
        while batch.runs < credit.runs && has_room(&batch) && chunk_bytes < 2 * GRANT_BYTES {
            match (keys.first_ready(favoured), unordered.first_ready()) {
                (None, None) => break,
                (Some((offset, slot)), other) if other.is_none_or(|other| offset < other) => {
                    keys.take_run(slot, &mut batch, goes_on)
                }
                (keyed, _) => {
                    let (before, chunks) = (keyed.map_or(u64::MAX, |(offset, _)| offset), batch.unordered.len());
                    let records = (credit.runs - batch.runs).min(max_records - batch.records);
                    unordered.take(before, records, max_bytes - batch.bytes, &mut batch);
                    chunk_bytes += batch.unordered[chunks..].iter().map(|(chunk, _)| chunk.size()).sum::<usize>();
                }
            }
        }
        batch
    }

    fn send(&mut self, now: Millis, link: Link, id: SeatId, mut batch: GrantBatch) {
        batch.more = self.buffered() > 0 || self.has_more_to_scan() || !self.work.keys.flowing().is_empty();
        batch.notes = self.take_notes(now, &batch);

        let is_watched = self.left_to_watch > 0;
        if is_watched {
            self.left_to_watch = self.left_to_watch.saturating_sub(batch.records);
            self.state.watched.add(&offsets::from_unsorted(batch.offsets().collect()));
        }
        let grant = Action::Send(link, Reply { seat: id, epoch: self.epoch, content: Content::Records(batch) });
        if is_watched { self.outbox.push_after_commit(grant) } else { self.outbox.ready.push_back(grant) }
    }

    /// Gives a note for each record that is not simply on its first attempt, and counts the retries among them as running.
    fn take_notes(&mut self, now: Millis, batch: &GrantBatch) -> Vec<Note> {
        let (state, released, mut notes) = (&self.state, &self.work.waits.released, Vec::new());
        if released.is_empty() && state.lost_twice.is_empty() && state.redrives.is_empty() {
            return notes;
        }
        for (index, offset) in (0..).zip(batch.offsets()) {
            let failed = released.contains(offset).then(|| state.failed_records.get(offset)).flatten();
            let (alone, redriven) = (state.lost_twice.contains(offset), state.redrives.contains(offset));
            if failed.is_some() {
                self.work.retries.granted(now, offset);
            }
            if failed.is_some() || alone || redriven {
                let attempt = failed.map_or(0, |failed| failed.failures.max(1)).saturating_add(1);
                let redrive_id = state.redrives.get(offset).map_or(0, |redrive| redrive.redrive_id.max(1));
                notes.push(Note { index, attempt, alone, redriven, redrive_id });
            }
        }
        notes
    }
}
