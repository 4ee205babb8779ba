//! Takes over the seats of an earlier owner.
//!
//! The journal has each seat and its lease, but normally not its records. So a new owner reads and grants nothing until
//! the reader of each inherited seat has reported what it holds, or its lease has run out. In a group with no order, it
//! waits at most `UNORDERED_TAKEOVER_MS`.
//!
//! A reader that never reports may have died together with the last owner, as when one process runs both. A record may
//! have crashed them, and nothing says which records were out. So the new owner journals its next grants before it
//! sends them. If the crash happens again, the owner after it knows which records to suspect.

use weirgate_api::{Claim, NO_KEY_ID, Order};
use weirgate_ids::SeatId;

use super::Dispatcher;
use crate::Millis;
use crate::offsets::{self, Offsets};
use crate::seats::SeatPhase;

/// How long a group with no order waits for its inherited seats. The wait is short, as it only saves repeated work.
const UNORDERED_TAKEOVER_MS: Millis = 3000;
/// How many records have their grants journaled, after a reader and the node may have died together.
const RECORDS_TO_JOURNAL: u64 = 100_000;

impl Dispatcher {
    /// Returns true if grants must wait, because a reader may be running records that this owner does not know of. With
    /// no order, a revoked seat holds up nothing.
    pub(super) fn waits_for_old_seats(&self) -> bool {
        self.seats.any_in(SeatPhase::Inherited)
            || (self.settings.order != Order::None && self.seats.any_in(SeatPhase::Revoked))
    }

    /// If the group has no order and is waiting for inherited seats, returns when it stops waiting.
    pub(super) fn unordered_takeover_ends_at(&self) -> Option<Millis> {
        let is_waiting = self.settings.order == Order::None && self.seats.any_in(SeatPhase::Inherited);
        is_waiting.then_some(self.claimed_at + UNORDERED_TAKEOVER_MS)
    }

    /// Revokes every inherited seat that has not reported, which finishes the takeover.
    pub(super) fn give_up_on_inherited_seats(&mut self, now: Millis) {
        for id in self.seats.ids_where(|seat| seat.phase == SeatPhase::Inherited) {
            self.is_inherited_reader_missing = true;
            self.revoke(id);
            self.finish_takeover_if_last(now, id);
        }
    }

    /// Gives a seat the records that an earlier owner granted to it. This owner must not have read any records yet.
    ///
    /// A claim is ignored if its record cannot be with this seat: the record is finished or is waiting after a failure,
    /// its key is blocked, or another seat has the record or its key.
    pub(super) fn adopt(&mut self, id: SeatId, mut claims: Vec<Claim>) {
        // Sort them in the order in which they ran, which a redriven record makes differ from the order of offsets.
        // Claims with no verdict have a `settled_in` of 0, which wraps round and so sorts last.
        claims.sort_unstable_by_key(|claim| (claim.settled_in.wrapping_sub(1), claim.offset));
        let mut taken = self.seats.offsets(&self.work.keys);
        let Some(seat) = self.seats.get_mut(id) else { return };
        let mut adopted = Vec::new();
        for Claim { offset, key_id, .. } in claims {
            let is_finished = self.state.is_finished(offset) && !self.state.redrives.contains(offset);
            let is_waiting = self.state.failed_records.get(offset).is_some_and(|failed| !failed.released);
            let run_start = self.work.keys.get(key_id).and_then(|key| key.offsets_out().next());
            let is_key_with_another = run_start.is_some_and(|first| !seat.runs.contains_key(&first));
            let is_key_blocked = self.work.keys.is_blocked(key_id);
            if is_finished || is_waiting || is_key_with_another || is_key_blocked || taken.contains(offset) {
                continue;
            }
            taken.insert(offset);
            if key_id == NO_KEY_ID {
                seat.unordered.insert(offset);
            } else {
                seat.runs.insert(run_start.unwrap_or(offset), key_id);
                seat.keyed_records += 1;
                self.work.keys.adopt(&mut self.state, key_id, offset);
            }
            adopted.push(offset);
        }
        let adopted = offsets::from_unsorted(adopted);
        self.state.parked.remove(&adopted);
        self.work.scan.skip(&adopted);
        self.work.unordered.cancel_put_back(&adopted);
    }

    /// Finishes the takeover if no inherited seat is left. `id` is the one that has just reported, ended or been
    /// revoked.
    ///
    /// The journal may say that records were out which no seat has claimed. If some reader is missing, those records
    /// were with it when it died, so they become suspects.
    pub(super) fn finish_takeover_if_last(&mut self, now: Millis, id: SeatId) {
        if self.seats.any_in(SeatPhase::Inherited) {
            return;
        }
        let claimed = self.seats.offsets(&self.work.keys);
        let unclaimed_alone = self.state.running_alone.iter().filter(|(offset, _)| !claimed.contains(*offset));
        let missing_claims: Vec<_> =
            unclaimed_alone.map(|(offset, alone)| Claim { offset, key_id: alone.key, settled_in: 0 }).collect();
        let ran_alone: Offsets = missing_claims.iter().map(|claim| claim.offset).collect();
        let unclaimed = (&*self.state.journaled_grants - claimed) | &ran_alone;
        if self.is_inherited_reader_missing {
            self.records_left_to_journal = RECORDS_TO_JOURNAL;
            self.state.suspect(&unclaimed);
            // A record that ran alone is known to have caused its crash, and uses up an attempt. Only a record that a
            // seat holds can fail, so these are first lent to the seat `id`.
            self.adopt(id, missing_claims);
            self.take_back_after_crash(now, id, &ran_alone);
        }
        self.state.mark_not_running(&unclaimed);
    }
}
