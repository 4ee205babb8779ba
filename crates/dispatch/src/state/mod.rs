//! Holds the part of a dispatcher that is stored in the journal, and turns its changes into deltas.

mod failed_record;
mod format;
#[cfg(test)]
mod tests;
mod tracked_map;
mod tracked_offsets;

use weirgate_api::Order;
use weirgate_ids::{GroupId, Offset};
use weirgate_journal::FeatureLevel;

pub(crate) use self::failed_record::FailedRecord;
pub(crate) use self::format::{Backlog, EarlyTry, Head, RunningAlone, StoredSeat, Wait};
pub use self::format::{Delta, Redrive};
use self::tracked_map::TrackedMap;
use self::tracked_offsets::TrackedOffsets;
use crate::offsets::{self, Offsets};

/// The most holes that a replayed state may have. A hole is an offset between the floor and the known end that is
/// neither finished nor parked, so the last owner had it in memory.
///
/// This is far more than any owner has had in memory, and a set of so many still takes under 100 MiB.
const MAX_HOLES: u64 = 1 << 36;

/// The durable state of one group on one partition.
///
/// It tracks its own changes, which each commit takes as a [`Delta`]. Applying the deltas in order gives the same state
/// again, starting either from a whole delta or from the beginning of a snapshot that was completed.
///
/// # Finding records that crash a reader
///
/// When a reader dies, the cause is unknown, so every record that it held becomes a *suspect*. A record that is
/// suspected twice must run alone, and its reader says when it starts it. If the reader then dies again, the record
/// is known to be the cause and uses up an attempt. The fields from `journaled_grants` on keep track of this.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeliveryState {
    pub(crate) head: Head,
    /// The head as of the last delta, or `None` if the next delta must have the head even if it is unchanged.
    last_delta_head: Option<Head>,
    /// Whether the state has been replaced since the last delta, so that the next delta must be a whole one.
    is_replaced: bool,
    /// The finished offsets above the floor. Every offset below the floor is finished too.
    pub(crate) finished: TrackedOffsets,
    /// Unfinished records that are known, and not in memory. Each is in a key's backlog or is a failed record.
    pub(crate) parked: TrackedOffsets,
    /// Records whose dead letters have not been redriven.
    pub(crate) dead: TrackedOffsets,
    /// Records whose dead letters were removed before they were redriven. If such a dead letter turns up again, it can
    /// still be redriven.
    pub(crate) lost_dead_letters: TrackedOffsets,
    /// The seats, by their ids.
    pub(crate) seats: TrackedMap<StoredSeat>,
    /// Where each key's parked records lie, by the key's id.
    pub(crate) backlogs: TrackedMap<Backlog>,
    /// The unfinished records that have failed, by offset.
    pub(crate) failed_records: TrackedMap<FailedRecord>,
    /// The redriven records that have not finished again, by their original offsets.
    pub(crate) redrives: TrackedMap<Redrive>,
    /// Records that are out with a seat, and whose grants were journaled. Grants are journaled only for a while after a
    /// reader and the node have died together, so that the next owner knows the suspects if that happens again.
    pub(crate) journaled_grants: TrackedOffsets,
    /// Records that were with a reader or a worker that died, at least once.
    pub(crate) suspected_once: TrackedOffsets,
    /// Records that were with a reader or a worker that died, at least twice. Each must run alone.
    pub(crate) suspected_twice: TrackedOffsets,
    /// Records that a reader has said it is starting alone, by offset.
    pub(crate) running_alone: TrackedMap<RunningAlone>,
}

impl DeliveryState {
    /// Applies a delta from the journal. Fails if a part of the delta cannot be decoded.
    pub fn apply(&mut self, delta: Delta) -> Result<(), String> {
        if delta.is_whole {
            *self = Self::default();
        }
        if let Some(head) = delta.head {
            self.last_delta_head = Some(head.clone());
            self.head = head;
        }
        self.finished.apply(delta.finished)?;
        self.finished.remove_untracked(..self.head.floor);
        self.parked.apply(delta.parked)?;
        self.dead.apply(delta.dead)?;
        self.lost_dead_letters.apply(delta.lost_dead_letters)?;
        self.journaled_grants.apply(delta.journaled_grants)?;
        self.suspected_once.apply(delta.suspected_once)?;
        self.suspected_twice.apply(delta.suspected_twice)?;
        self.seats.apply(delta.seats)?;
        self.backlogs.apply(delta.backlogs)?;
        self.failed_records.apply(delta.failed_records)?;
        self.redrives.apply(delta.redrives)?;
        self.running_alone.apply(delta.running_alone)
    }

    /// Checks that a replayed state names no offset absurdly far beyond its floor. A dispatcher keeps a set of the
    /// unread offsets before the highest known one, so such an offset would have it fill the memory.
    pub fn check(&self) -> Result<(), String> {
        let top = self.running_alone.ids().fold(self.known_end(), Offset::max);
        let holes = (top - self.head.floor).saturating_sub(self.finished.len() + self.parked.len());
        if holes > MAX_HOLES {
            return Err(format!("it has offset {top}, too far beyond its floor of {}", self.head.floor));
        }
        Ok(())
    }

    /// Returns true if anything has changed since the last delta was taken.
    pub(crate) fn is_changed(&self) -> bool {
        self.is_replaced
            || self.is_head_changed()
            || self.finished.is_changed()
            || self.parked.is_changed()
            || self.dead.is_changed()
            || self.lost_dead_letters.is_changed()
            || self.journaled_grants.is_changed()
            || self.suspected_once.is_changed()
            || self.suspected_twice.is_changed()
            || self.seats.is_changed()
            || self.backlogs.is_changed()
            || self.failed_records.is_changed()
            || self.redrives.is_changed()
            || self.running_alone.is_changed()
    }

    fn is_head_changed(&self) -> bool {
        self.last_delta_head.as_ref() != Some(&self.head)
    }

    /// Takes the changes since the last call, in the form that a journal at `level` stores.
    pub(crate) fn take_delta(&mut self, level: FeatureLevel) -> Delta {
        let is_whole = std::mem::take(&mut self.is_replaced);
        let head = if is_whole || self.is_head_changed() { Some(self.head.clone()) } else { None };
        self.last_delta_head = Some(self.head.clone());
        Delta {
            is_whole,
            head,
            finished: self.finished.take_change(is_whole),
            parked: self.parked.take_change(is_whole),
            dead: self.dead.take_change(is_whole),
            lost_dead_letters: self.lost_dead_letters.take_change(is_whole),
            journaled_grants: self.journaled_grants.take_change(is_whole),
            suspected_once: self.suspected_once.take_change(is_whole),
            suspected_twice: self.suspected_twice.take_change(is_whole),
            seats: self.seats.take_change(is_whole, level),
            backlogs: self.backlogs.take_change(is_whole, level),
            failed_records: self.failed_records.take_change(is_whole, level),
            redrives: self.redrives.take_change(is_whole, level),
            running_alone: self.running_alone.take_change(is_whole, level),
        }
    }

    /// Begins a snapshot. The next delta will have the head and every set of offsets in full. The maps can be large,
    /// so they follow in steps, through [`Self::continue_snapshot`].
    pub(crate) fn begin_snapshot(&mut self) {
        self.last_delta_head = None;
        self.finished.begin_snapshot();
        self.parked.begin_snapshot();
        self.dead.begin_snapshot();
        self.lost_dead_letters.begin_snapshot();
        self.journaled_grants.begin_snapshot();
        self.suspected_once.begin_snapshot();
        self.suspected_twice.begin_snapshot();
        self.seats.begin_snapshot();
        self.backlogs.begin_snapshot();
        self.failed_records.begin_snapshot();
        self.redrives.begin_snapshot();
        self.running_alone.begin_snapshot();
    }

    /// Adds up to `max_rows` more rows of each map to the next delta, stopping at the first map that has rows left.
    /// Returns true once every row has been added.
    pub(crate) fn continue_snapshot(&mut self, max_rows: usize) -> bool {
        self.seats.continue_snapshot(max_rows)
            && self.backlogs.continue_snapshot(max_rows)
            && self.failed_records.continue_snapshot(max_rows)
            && self.redrives.continue_snapshot(max_rows)
            && self.running_alone.continue_snapshot(max_rows)
    }

    /// Returns true if the record became a dead letter and has not been redriven since, so a redrive would take it.
    pub(crate) fn awaits_redrive(&self, offset: Offset) -> bool {
        self.dead.contains(offset) || self.lost_dead_letters.contains(offset)
    }

    /// Returns `None` if the group was deleted, or never began on this partition.
    pub fn group_id(&self) -> Option<GroupId> {
        (self.head.group_id != 0).then_some(GroupId(self.head.group_id))
    }

    /// Returns true if the record is finished. A redriven record stays finished here while it runs again.
    pub fn is_finished(&self, offset: Offset) -> bool {
        offset < self.head.floor || self.finished.contains(offset)
    }

    /// Returns the offset after the highest one that is finished, parked or failed. It is never below the floor.
    pub(crate) fn known_end(&self) -> Offset {
        let waiting = self.backlogs.values().map(|backlog| backlog.last).chain(self.failed_records.ids());
        let last = waiting.chain(self.finished.max()).chain(self.parked.max()).max();
        last.map_or(0, |last| last.saturating_add(1)).max(self.head.floor)
    }

    /// Marks records as finished, and raises the floor as far as it can go.
    ///
    /// The caller must remove any of them from `failed_records`, because it must also unblock their keys.
    pub(crate) fn finish(&mut self, offsets: &Offsets) {
        self.finished.add(offsets);
        // A redriven record can lie below the floor, and `first_absent` needs a set that has nothing there.
        self.finished.remove_untracked(..self.head.floor);
        self.head.floor = offsets::first_absent(&self.finished, self.head.floor);
        self.finished.remove_untracked(..self.head.floor);
        self.parked.remove(offsets);
        self.clear_suspicion(offsets);
        if !self.redrives.is_empty() {
            for offset in offsets {
                self.redrives.remove(offset);
            }
        }
    }

    /// Notes that no reader is running these records any more, so that a later crash is not blamed on them.
    pub(crate) fn mark_not_running(&mut self, offsets: &Offsets) {
        self.journaled_grants.remove(offsets);
        let ended: Vec<_> = self.running_alone.ids().filter(|offset| offsets.contains(*offset)).collect();
        for offset in ended {
            self.running_alone.remove(offset);
        }
    }

    /// Notes that these records have run without crashing their reader, so that they are no longer suspects.
    pub(crate) fn clear_suspicion(&mut self, offsets: &Offsets) {
        self.mark_not_running(offsets);
        self.suspected_once.remove(offsets);
        self.suspected_twice.remove(offsets);
    }

    /// Notes that these records were with a reader or a worker that died.
    pub(crate) fn suspect(&mut self, offsets: &Offsets) {
        let already_suspected = offsets & &*self.suspected_once;
        self.suspected_twice.add(&already_suspected);
        self.suspected_once.add(offsets);
    }

    /// Replaces the state with that of a new group at `floor`, or of no group if `group_id` is `None`. The seats stay,
    /// because their readers may still be running records.
    pub(crate) fn begin(&mut self, group_id: Option<GroupId>, order: Order, floor: Offset) {
        let head = Head { group_id: group_id.map_or(0, |id| id.0), order: order.into(), floor, ..Head::default() };
        let seats = std::mem::take(&mut self.seats);
        *self = Self { head, seats, is_replaced: true, ..Self::default() };
    }

    /// Sets the order, and forgets which records are parked, failed or suspected, so that they are read and run anew.
    /// It keeps the seats, and which records are finished, dead or redriven.
    pub(crate) fn restart_with_order(&mut self, order: Order) {
        let old = std::mem::take(self);
        let head = Head { order: order.into(), in_outage: false, ..old.head };
        let Self { finished, dead, lost_dead_letters, seats, redrives, .. } = old;
        *self = Self { head, finished, dead, lost_dead_letters, seats, redrives, is_replaced: true, ..Self::default() };
    }

    /// Makes every record before `to` finished, and every record from `to` on unfinished.
    pub(crate) fn seek(&mut self, to: Offset) {
        // This makes the next delta a whole one, so the changes below need not be tracked.
        self.restart_with_order(self.head.order());
        self.head.floor = to;
        self.head.shrunk_to = None;
        self.finished.remove_untracked(..);
        // Redriven records become dead letters again, unless they will run again from the stream itself.
        let redriven: Offsets = std::mem::take(&mut self.redrives).ids().collect();
        self.dead.add(&redriven);
        self.dead.remove_untracked(to..);
        self.lost_dead_letters.remove_untracked(to..);
    }
}
