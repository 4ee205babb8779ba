//! Seats: how they begin, are renewed, outlast a connection or an owner, and end.

use weirgate_api::{
    Claim, Confirm, Ended, GiveBack, NO_KEY_ID, Order, Recall, Report, Verdicts, seat_request, seat_response,
};
use weirgate_ids::{Epoch, ReaderId, SeatId};

use super::Dispatcher;
use crate::offsets::{self, Offsets};
use crate::seats::{Phase, Seat};
use crate::state::SeatEntry;
use crate::{Link, Millis};

/// With no order, waiting for a missing reader only saves repeated work, so the wait is short.
const UNORDERED_TAKEOVER: Millis = 3000;
/// How many records are journaled as they are granted, after a reader and the node died together.
const WATCHED_RECORDS: u64 = 100_000;

impl Dispatcher {
    /// A reader has connected, for the first time or again.
    pub fn handle_attach(&mut self, link: Link) {
        for id in self.seats.ids_where(|seat| seat.reader == link.reader) {
            let Some(seat) = self.seats.get_mut(id) else { continue };
            seat.link = Some(link);
            match seat.phase {
                Phase::Revoked => self.tell_ended(link, id),
                Phase::Inherited => self.recall(id),
                Phase::Recalled | Phase::Active(_) => {
                    seat.phase = Phase::Recalled;
                    self.recall(id);
                }
            }
        }
    }

    /// The reader may still be working, so its seats keep their records until their leases end.
    pub fn handle_detach(&mut self, now: Millis, link: Link) {
        for id in self.seats.ids_where(|seat| seat.link == Some(link)) {
            let never_had_a_lease = self.applied(id) == 0;
            let Some(seat) = self.seats.get_mut(id) else { continue };
            seat.link = None;
            if never_had_a_lease && seat.phase == Phase::Recalled {
                self.end_seat(now, id, false);
            }
        }
    }

    pub fn has_seat_of(&self, reader: ReaderId) -> bool {
        self.seats.all().any(|seat| seat.reader == reader)
    }

    /// The reader and all its workers are known to be dead, so its leases need not be waited out.
    pub fn handle_gone(&mut self, now: Millis, reader: ReaderId) {
        for id in self.seats.ids_where(|seat| seat.reader == reader) {
            self.end_seat(now, id, true);
        }
    }

    pub fn handle_request(&mut self, now: Millis, link: Link, id: SeatId, message: seat_request::Message) {
        self.end_lapsed_seats(now);
        let Some(seat) = self.seats.get(id).filter(|seat| seat.reader == link.reader) else {
            if !matches!(message, seat_request::Message::Leave(_)) {
                self.tell_ended(link, id);
            }
            return;
        };
        match (message, seat.phase) {
            _ if seat.link != Some(link) => {}
            (seat_request::Message::Leave(_), _) => self.end_seat(now, id, false),
            (_, Phase::Revoked) => {}
            (seat_request::Message::Report(report), phase) => self.take_report(now, id, phase, report),
            (seat_request::Message::Verdicts(batch), Phase::Active(_))
                if batch.sequence == self.applied(id).wrapping_add(1) =>
            {
                self.take_batches(now, id, &[batch]);
            }
            // Its report will hold this batch too.
            (seat_request::Message::Verdicts(_), _) => {}
        }
    }

    pub(super) fn invite(&mut self, now: Millis, link: Link) {
        // Random, so that no two owners give out one id; and 53 bits, so that any JSON reader keeps it.
        let id = SeatId(self.random.u64(1..1 << 53));
        let lease = self.settings.lease;
        self.seats.insert(id, Seat { link: Some(link), ..Seat::new(link.reader, Phase::Recalled, now + lease) });
        self.state.seats.insert(id.0, SeatEntry { reader: link.reader.0, lease, applied: 0, revoked: false });
        self.recall(id);
    }

    pub(super) fn recall(&mut self, id: SeatId) {
        if let Some(link) = self.seats.get(id).and_then(|seat| seat.link) {
            let recall = seat_response::Message::Recall(Recall { applied: self.applied(id) });
            self.outbox.ready.push_back(self.message(link, id, recall));
        }
    }

    fn tell_ended(&mut self, link: Link, id: SeatId) {
        self.outbox.push_after_commit(self.message(link, id, seat_response::Message::Ended(Ended {})));
    }

    fn applied(&self, id: SeatId) -> u64 {
        self.state.seats.get(id.0).map_or(0, |entry| entry.applied)
    }

    fn take_report(&mut self, now: Millis, id: SeatId, phase: Phase, report: Report) {
        // A report of offsets past the known end is asked for again when the end moves.
        if Epoch(report.epoch) != self.epoch || report.claims.iter().any(|claim| claim.offset >= self.end()) {
            return;
        }
        let Report { batches, mut claims, .. } = report;
        let applied = self.applied(id);
        claims.retain(|claim| claim.settled_in == 0 || claim.settled_in > applied);
        let open = offsets::from_unsorted(
            claims.iter().filter(|claim| claim.settled_in == 0).map(|claim| claim.offset).collect(),
        );
        if phase == Phase::Inherited {
            self.adopt(id, claims);
        }
        self.take_batches(now, id, &batches);
        // A second report on one link may have crossed with grants, so only the first says what is held.
        if let Some(seat) = self.seats.get_mut(id).filter(|_| !matches!(phase, Phase::Active(_))) {
            seat.phase = Phase::Active(self.outbox.ticket());
            let never_arrived = seat.offsets(&self.work.keys) - open;
            self.take_back(id, &never_arrived);
        }
        if phase == Phase::Inherited {
            self.finish_takeover(now, id);
        }
        if self.settings.paused {
            self.ask_to_give_back(id);
        }
    }

    /// Tells a seat's reader to start nothing more of what it holds.
    pub(super) fn ask_to_give_back(&mut self, id: SeatId) {
        if let Some(link) = self.seats.get(id).filter(|seat| seat.held() > 0).and_then(|seat| seat.link) {
            // After the commit, so that it follows any grant that waits for one.
            self.outbox.push_after_commit(self.message(link, id, seat_response::Message::GiveBack(GiveBack {})));
        }
    }

    /// Gives a seat the records that an earlier owner granted it. None has been read yet.
    pub(super) fn adopt(&mut self, id: SeatId, mut claims: Vec<Claim>) {
        // The order in which they ran, which a redriven record makes differ from that of offsets.
        claims.sort_unstable_by_key(|claim| (claim.settled_in.wrapping_sub(1), claim.offset));
        let mut taken: Offsets =
            self.seats.all().fold(Offsets::new(), |taken, seat| taken | seat.offsets(&self.work.keys));
        let Some(seat) = self.seats.get_mut(id) else { return };
        let mut adopted = Vec::new();
        for Claim { offset, key_id, .. } in claims {
            let is_open = !self.state.is_finished(offset) || self.state.redrives.contains(offset);
            let waits = self.state.failed_records.get(offset).is_some_and(|failed| !failed.released);
            let first_out = self.work.keys.get(key_id).and_then(|key| key.offsets_out().next());
            let is_with_another = first_out.is_some_and(|first| !seat.runs.contains_key(&first));
            if !is_open || waits || is_with_another || self.work.keys.is_blocked(key_id) || !taken.insert(offset) {
                continue;
            }
            if key_id == NO_KEY_ID {
                seat.unordered.insert(offset);
            } else {
                seat.runs.insert(first_out.unwrap_or(offset), key_id);
                seat.in_runs += 1;
                self.work.keys.adopt(&mut self.state, key_id, offset);
            }
            adopted.push(offset);
        }
        let adopted = offsets::from_unsorted(adopted);
        self.state.parked.remove(&adopted);
        self.work.scan.skip(&adopted);
        self.work.unordered.forget(&adopted);
    }

    /// Applies the batches that are new, renews the lease, and confirms both once that has counted.
    fn take_batches(&mut self, now: Millis, id: SeatId, batches: &[Verdicts]) {
        let (mut applied, mut refused) = (self.applied(id), Vec::new());
        for batch in batches {
            if batch.sequence > applied {
                applied = batch.sequence;
                self.apply_verdicts(now, id, batch, &mut refused);
            }
        }
        let (Some(seat), Some(entry)) = (self.seats.get_mut(id), self.state.seats.get_mut(id.0)) else { return };
        // The reader counts from when it sent the batch, which was before now and before the commit.
        seat.expires = seat.expires.max(now + self.settings.lease);
        (entry.applied, entry.lease) = (applied, seat.expires - now);
        if let Some(link) = seat.link {
            let confirm = Confirm { sequence: applied, lease_ms: self.settings.lease, refused };
            self.outbox.push_after_commit(self.message(link, id, seat_response::Message::Confirm(confirm)));
        }
    }

    fn unordered_takeover_ends_at(&self) -> Option<Millis> {
        (self.settings.order == Order::None && self.seats.any_in(Phase::Inherited))
            .then_some(self.claimed_at + UNORDERED_TAKEOVER)
    }

    pub(super) fn seat_deadline(&self) -> Option<Millis> {
        self.seats.all().map(|seat| seat.ends_at(self.settings.lease)).chain(self.unordered_takeover_ends_at()).min()
    }

    pub(super) fn end_lapsed_seats(&mut self, now: Millis) {
        for id in self.seats.ids_where(|seat| seat.ends_at(self.settings.lease) <= now) {
            self.end_seat(now, id, true);
        }
        if self.unordered_takeover_ends_at().is_some_and(|time| time <= now) {
            for id in self.seats.ids_where(|seat| seat.phase == Phase::Inherited) {
                self.takeover_was_blind = true;
                self.revoke(id);
                self.finish_takeover(now, id);
            }
        }
    }

    fn end_seat(&mut self, now: Millis, id: SeatId, died: bool) {
        let Some(seat) = self.seats.get_mut(id) else { return };
        let (held, link, was_inherited) = (seat.offsets(&self.work.keys), seat.link, seat.phase == Phase::Inherited);
        seat.phase = Phase::Recalled;
        if died {
            self.lose(now, id, &held);
        } else {
            self.take_back(id, &held);
        }
        if was_inherited {
            self.takeover_was_blind |= died;
            self.finish_takeover(now, id);
        }
        self.seats.remove(id);
        self.state.seats.remove(id.0);
        if let Some(link) = link.filter(|_| died) {
            self.tell_ended(link, id);
        }
    }

    /// Refuses a seat's verdicts from now on. It holds up ordered work until it leaves or its lease ends.
    pub(super) fn revoke(&mut self, id: SeatId) {
        let Some(seat) = self.seats.remove(id) else { return };
        if seat.is_idle() {
            self.state.seats.remove(id.0);
        } else {
            self.seats.insert(id, Seat { link: seat.link, ..Seat::new(seat.reader, Phase::Revoked, seat.expires) });
            self.state.seats.get_mut(id.0).into_iter().for_each(|entry| entry.revoked = true);
        }
        if let Some(link) = seat.link {
            self.tell_ended(link, id);
        }
    }

    /// Once the last inherited seat, `id`, is accounted for, what none of them has was lost with a reader.
    fn finish_takeover(&mut self, now: Millis, id: SeatId) {
        if self.seats.any_in(Phase::Inherited) {
            return;
        }
        let held = self.seats.all().fold(Offsets::new(), |held, seat| held | seat.offsets(&self.work.keys));
        let started = self.state.started.iter().filter(|(offset, _)| !held.contains(*offset));
        let started: Vec<_> = started.map(|(offset, run)| Claim { offset, key_id: run.key, settled_in: 0 }).collect();
        let killers: Offsets = started.iter().map(|claim| claim.offset).collect();
        let unclaimed = (&*self.state.watched - held) | &killers;
        if self.takeover_was_blind {
            self.left_to_watch = WATCHED_RECORDS;
            self.state.suspect(&unclaimed);
            self.adopt(id, started);
            self.lose(now, id, &killers);
        }
        self.state.came_back(&unclaimed);
    }

    /// Whether a reader may be running records that this owner does not know of.
    pub(super) fn waits_for_old_seats(&self) -> bool {
        self.seats.any_in(Phase::Inherited) || self.settings.order != Order::None && self.seats.any_in(Phase::Revoked)
    }
}
