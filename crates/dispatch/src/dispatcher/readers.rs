//! Runs the protocol with readers: how a seat begins, is renewed, outlasts a connection, and ends.
//!
//! A seat begins when the dispatcher has records for a reader, and sends it a `Recall`. The same message asks a reader
//! that has connected again what it still holds. In both cases the reader answers with a `Report`. Each report and each
//! batch of verdicts renews the lease, and is answered with a `Confirm` once it is committed.

use weirgate_api::{Confirm, Ended, GiveBack, Recall, Report, Verdicts, seat_request, seat_response};
use weirgate_ids::{Epoch, ReaderId, SeatId};

use super::Dispatcher;
use crate::offsets;
use crate::seats::{Seat, SeatPhase};
use crate::state::StoredSeat;
use crate::{Link, Millis};

/// Seat ids are below this, so that a JSON parser which uses doubles keeps them exactly.
const SEAT_ID_LIMIT: u64 = 1 << 53;

/// Why a seat ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SeatEnding {
    /// The reader has left in good order, so the seat's records go back untried.
    Left,
    /// The lease has run out or the reader is known to be dead, so the seat's records are suspected of a crash.
    Died,
}

impl Dispatcher {
    /// Notes that a reader has connected, for the first time or again, and asks what each of its seats holds.
    pub fn handle_attach(&mut self, link: Link) {
        for id in self.seats.ids_where(|seat| seat.reader == link.reader) {
            let Some(seat) = self.seats.get_mut(id) else { continue };
            seat.link = Some(link);
            match seat.phase {
                SeatPhase::Revoked => self.send_ended(link, id),
                SeatPhase::Inherited => self.request_report(id),
                SeatPhase::AwaitingReport | SeatPhase::Active(_) => {
                    seat.phase = SeatPhase::AwaitingReport;
                    self.request_report(id);
                }
            }
        }
    }

    /// Notes that a connection has ended. The reader may still be working, so its seats keep their records until their
    /// leases end. Only a seat that was offered and never taken up ends at once.
    pub fn handle_detach(&mut self, now: Millis, link: Link) {
        for id in self.seats.ids_where(|seat| seat.link == Some(link)) {
            let never_had_a_lease = self.applied_sequence(id) == 0;
            let Some(seat) = self.seats.get_mut(id) else { continue };
            seat.link = None;
            if never_had_a_lease && seat.phase == SeatPhase::AwaitingReport {
                self.end_seat(now, id, SeatEnding::Left);
            }
        }
    }

    /// Returns true if the reader has a seat here, even a revoked one.
    pub fn has_seat_of(&self, reader: ReaderId) -> bool {
        self.seats.all().any(|seat| seat.reader == reader)
    }

    /// Ends a reader's seats without waiting for their leases. The reader and all its workers must be known to be dead.
    pub fn handle_reader_died(&mut self, now: Millis, reader: ReaderId) {
        for id in self.seats.ids_where(|seat| seat.reader == reader) {
            self.end_seat(now, id, SeatEnding::Died);
        }
    }

    /// Takes a reader's message about one of its seats. A message from an earlier connection is ignored.
    pub fn handle_request(&mut self, now: Millis, link: Link, id: SeatId, message: seat_request::Message) {
        // This comes first, so that a late message cannot renew a lease that has run out.
        self.end_expired_seats(now);
        let Some(seat) = self.seats.get(id).filter(|seat| seat.reader == link.reader) else {
            if !matches!(message, seat_request::Message::Leave(_)) {
                self.send_ended(link, id);
            }
            return;
        };
        if seat.link != Some(link) {
            return;
        }
        let phase = seat.phase;
        let next_sequence = self.applied_sequence(id).wrapping_add(1);
        match (message, phase) {
            (seat_request::Message::Leave(_), _) => self.end_seat(now, id, SeatEnding::Left),
            (_, SeatPhase::Revoked) => {}
            (seat_request::Message::Report(report), _) => self.apply_report(now, id, phase, report),
            (seat_request::Message::Verdicts(batch), SeatPhase::Active(_)) if batch.sequence == next_sequence => {
                self.apply_batches(now, id, &[batch]);
            }
            // Any other batch can be dropped, because the reader's next report has every batch that is not confirmed.
            (seat_request::Message::Verdicts(_), _) => {}
        }
    }

    /// Makes a new seat for a reader, and asks the reader to take it up by sending a report.
    pub(super) fn offer_seat(&mut self, now: Millis, link: Link) {
        // The id is random, so that no two owners give out the same one.
        let id = SeatId(self.random.u64(1..SEAT_ID_LIMIT));
        let lease_ms = self.settings.lease;
        let seat = Seat { link: Some(link), ..Seat::new(link.reader, SeatPhase::AwaitingReport, now + lease_ms) };
        self.seats.insert(id, seat);
        let stored = StoredSeat { reader: link.reader.0, lease_ms, applied_sequence: 0, revoked: false };
        self.state.seats.insert(id.0, stored);
        self.request_report(id);
    }

    /// Sends a `Recall`, which asks a seat's reader to report what it holds. Does nothing if it is not connected.
    pub(super) fn request_report(&mut self, id: SeatId) {
        if let Some(link) = self.seats.get(id).and_then(|seat| seat.link) {
            let recall = seat_response::Message::Recall(Recall { applied: self.applied_sequence(id) });
            self.outbox.push(self.send_action(link, id, recall));
        }
    }

    /// Tells a reader that its seat has ended, once that is committed.
    fn send_ended(&mut self, link: Link, id: SeatId) {
        self.outbox.push_after_commit(self.send_action(link, id, seat_response::Message::Ended(Ended {})));
    }

    /// Returns the sequence number of a seat's last batch of verdicts that took effect, or 0 if none has.
    fn applied_sequence(&self, id: SeatId) -> u64 {
        self.state.seats.get(id.0).map_or(0, |stored| stored.applied_sequence)
    }

    /// Takes a reader's report, which has its unconfirmed batches of verdicts and a claim for each record that it has.
    /// `phase` is the seat's phase before the report.
    fn apply_report(&mut self, now: Millis, id: SeatId, phase: SeatPhase, report: Report) {
        // A report that names offsets past the known end is asked for again when the end moves.
        let is_past_end = report.claims.iter().any(|claim| claim.offset >= self.end());
        if Epoch(report.epoch) != self.epoch || is_past_end {
            return;
        }
        let Report { batches, mut claims, .. } = report;
        // A claim's `settled_in` is the batch that has its verdict, or 0. If that batch is applied, the claim is over.
        let applied = self.applied_sequence(id);
        claims.retain(|claim| claim.settled_in == 0 || claim.settled_in > applied);
        let without_verdict = offsets::from_unsorted(
            claims.iter().filter(|claim| claim.settled_in == 0).map(|claim| claim.offset).collect(),
        );
        if phase == SeatPhase::Inherited {
            self.adopt(id, claims);
        }
        self.apply_batches(now, id, &batches);
        // A second report on one link may have crossed with grants, so only the first says what the reader holds.
        let is_first_on_link = !matches!(phase, SeatPhase::Active(_));
        if is_first_on_link && let Some(seat) = self.seats.get_mut(id) {
            seat.phase = SeatPhase::Active(self.outbox.request_commit());
            let never_arrived = seat.offsets(&self.work.keys) - without_verdict;
            self.take_back(id, &never_arrived);
        }
        if phase == SeatPhase::Inherited {
            self.finish_takeover_if_last(now, id);
        }
        if self.settings.paused {
            self.ask_to_give_back(id);
        }
    }

    /// Tells a seat's reader to start no more of the records that it holds, and to give them back.
    pub(super) fn ask_to_give_back(&mut self, id: SeatId) {
        if let Some(seat) = self.seats.get(id)
            && seat.record_count() > 0
            && let Some(link) = seat.link
        {
            // This waits for a commit, so that it follows any grant that also waits for one.
            self.outbox.push_after_commit(self.send_action(link, id, seat_response::Message::GiveBack(GiveBack {})));
        }
    }

    /// Applies those batches of verdicts that are new, renews the lease, and confirms both once they are committed.
    fn apply_batches(&mut self, now: Millis, id: SeatId, batches: &[Verdicts]) {
        let mut applied = self.applied_sequence(id);
        let mut refused = Vec::new();
        for batch in batches {
            if batch.sequence > applied {
                applied = batch.sequence;
                self.apply_verdicts(now, id, batch, &mut refused);
            }
        }
        let (Some(seat), Some(stored)) = (self.seats.get_mut(id), self.state.seats.get_mut(id.0)) else { return };
        // The reader counts its lease from when it sent the batch, which was before now and before the commit. So its
        // lease ends before this owner, or the next, takes its records away.
        seat.expires_at = seat.expires_at.max(now + self.settings.lease);
        stored.applied_sequence = applied;
        stored.lease_ms = seat.expires_at - now;
        if let Some(link) = seat.link {
            let confirm = Confirm { sequence: applied, lease_ms: self.settings.lease, refused };
            self.outbox.push_after_commit(self.send_action(link, id, seat_response::Message::Confirm(confirm)));
        }
    }

    /// Returns the next time at which [`Self::end_expired_seats`] will have something to do.
    pub(super) fn seat_deadline(&self) -> Option<Millis> {
        self.seats.all().map(|seat| seat.ends_at(self.settings.lease)).chain(self.unordered_takeover_ends_at()).min()
    }

    /// Ends the seats whose time is up, and revokes the inherited seats that an unordered group has waited enough for.
    pub(super) fn end_expired_seats(&mut self, now: Millis) {
        for id in self.seats.ids_where(|seat| seat.ends_at(self.settings.lease) <= now) {
            self.end_seat(now, id, SeatEnding::Died);
        }
        if self.unordered_takeover_ends_at().is_some_and(|time| time <= now) {
            self.give_up_on_inherited_seats(now);
        }
    }

    /// Takes back all that a seat holds, and removes the seat.
    fn end_seat(&mut self, now: Millis, id: SeatId, ending: SeatEnding) {
        let Some(seat) = self.seats.get_mut(id) else { return };
        let records = seat.offsets(&self.work.keys);
        let link = seat.link;
        let was_inherited = seat.phase == SeatPhase::Inherited;
        let has_died = ending == SeatEnding::Died;
        // No report is expected. The seat only has to stop counting as inherited, so that the takeover can finish.
        seat.phase = SeatPhase::AwaitingReport;
        if has_died {
            self.take_back_after_crash(now, id, &records);
        } else {
            self.take_back(id, &records);
        }
        if was_inherited {
            self.is_inherited_reader_missing |= has_died;
            self.finish_takeover_if_last(now, id);
        }
        self.seats.remove(id);
        self.state.seats.remove(id.0);
        if has_died && let Some(link) = link {
            self.send_ended(link, id);
        }
    }

    /// Refuses a seat's verdicts from now on, and forgets what it holds.
    ///
    /// A seat that is known to be idle ends at once. Any other may still be running records, so it holds up all ordered
    /// work until its reader leaves or its lease ends.
    pub(super) fn revoke(&mut self, id: SeatId) {
        let Some(seat) = self.seats.remove(id) else { return };
        if seat.is_idle() {
            self.state.seats.remove(id.0);
        } else {
            let revoked = Seat { link: seat.link, ..Seat::new(seat.reader, SeatPhase::Revoked, seat.expires_at) };
            self.seats.insert(id, revoked);
            if let Some(stored) = self.state.seats.get_mut(id.0) {
                stored.revoked = true;
            }
        }
        if let Some(link) = seat.link {
            self.send_ended(link, id);
        }
    }
}
