//! The part of a dispatcher that is durable.

mod failed_record;
mod format;
mod tracked_map;
mod tracked_offsets;

use weirgate_api::Order;
use weirgate_ids::GroupId;
use weirgate_journal::FeatureLevel;

pub(crate) use self::failed_record::FailedRecord;
pub(crate) use self::format::{Backlog, EarlyTry, Head, SeatEntry, Started, Wait};
pub use self::format::{Delta, Redrive};
use self::tracked_map::TrackedMap;
use self::tracked_offsets::TrackedOffsets;
use crate::offsets::{self, Offsets};

/// Far more unfinished offsets than any owner has had in memory. A set of so many still takes under 100 MiB.
const MOST_HOLES: u64 = 1 << 36;

/// Applying its deltas in order, from any whole one or from the start of a finished restatement, gives the same
/// ledger again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeliveryState {
    pub(crate) head: Head,
    /// `None` if the next delta must have the head.
    committed_head: Option<Head>,
    /// The next delta must be a whole one.
    replaced: bool,
    /// Those above the floor.
    pub(crate) finished: TrackedOffsets,
    /// Unfinished records that are known, and not in memory. Each has a backlog or a trouble.
    pub(crate) parked: TrackedOffsets,
    /// Records whose dead letters have not been redriven.
    pub(crate) dead: TrackedOffsets,
    /// Records whose dead letters were removed before they were redriven. One that turns up again can still be.
    pub(crate) lost_dead_letters: TrackedOffsets,
    /// Records that were journaled as they were granted, to learn which ones kill the node.
    pub(crate) watched: TrackedOffsets,
    pub(crate) lost_once: TrackedOffsets,
    pub(crate) lost_twice: TrackedOffsets,
    pub(crate) seats: TrackedMap<SeatEntry>,
    /// By key.
    pub(crate) backlogs: TrackedMap<Backlog>,
    /// These three are by offset.
    pub(crate) failed_records: TrackedMap<FailedRecord>,
    pub(crate) redrives: TrackedMap<Redrive>,
    pub(crate) started: TrackedMap<Started>,
}

impl DeliveryState {
    pub fn apply(&mut self, delta: Delta) -> Result<(), String> {
        if delta.whole {
            *self = Self::default();
        }
        if let Some(head) = delta.head {
            self.committed_head = Some(head.clone());
            self.head = head;
        }
        self.finished.apply(delta.finished)?;
        self.finished.forget(..self.head.floor);
        self.parked.apply(delta.parked)?;
        self.dead.apply(delta.dead)?;
        self.lost_dead_letters.apply(delta.lost_dead_letters)?;
        self.watched.apply(delta.watched)?;
        self.lost_once.apply(delta.lost_once)?;
        self.lost_twice.apply(delta.lost_twice)?;
        self.seats.apply(delta.seats)?;
        self.backlogs.apply(delta.backlogs)?;
        self.failed_records.apply(delta.failed_records)?;
        self.redrives.apply(delta.redrives)?;
        self.started.apply(delta.started)
    }

    /// For one that was replayed. A wild offset would have a dispatcher fill the memory with all those before it.
    pub fn check(&self) -> Result<(), String> {
        let top = self.started.ids().fold(self.top(), u64::max);
        match (top - self.head.floor).saturating_sub(self.finished.len() + self.parked.len()) {
            ..=MOST_HOLES => Ok(()),
            _ => Err(format!("it speaks of offset {top}, too far beyond its floor of {}", self.head.floor)),
        }
    }

    pub(crate) fn is_changed(&self) -> bool {
        let sets = [
            &self.finished,
            &self.parked,
            &self.dead,
            &self.lost_dead_letters,
            &self.watched,
            &self.lost_once,
            &self.lost_twice,
        ];
        self.replaced
            || self.is_head_changed()
            || sets.into_iter().any(TrackedOffsets::is_changed)
            || self.seats.is_changed()
            || self.backlogs.is_changed()
            || self.failed_records.is_changed()
            || self.redrives.is_changed()
            || self.started.is_changed()
    }

    fn is_head_changed(&self) -> bool {
        self.committed_head.as_ref() != Some(&self.head)
    }

    pub(crate) fn take_delta(&mut self, level: FeatureLevel) -> Delta {
        let whole = std::mem::take(&mut self.replaced);
        let head = (whole || self.is_head_changed()).then(|| self.head.clone());
        self.committed_head = Some(self.head.clone());
        Delta {
            whole,
            head,
            finished: self.finished.take_change(whole),
            parked: self.parked.take_change(whole),
            dead: self.dead.take_change(whole),
            lost_dead_letters: self.lost_dead_letters.take_change(whole),
            watched: self.watched.take_change(whole),
            lost_once: self.lost_once.take_change(whole),
            lost_twice: self.lost_twice.take_change(whole),
            seats: self.seats.take_change(whole, level),
            backlogs: self.backlogs.take_change(whole, level),
            failed_records: self.failed_records.take_change(whole, level),
            redrives: self.redrives.take_change(whole, level),
            started: self.started.take_change(whole, level),
        }
    }

    /// Begins to state all of it again, for a snapshot. The tables follow in steps, through [`Self::continue_snapshot`].
    pub(crate) fn begin_snapshot(&mut self) {
        self.committed_head = None;
        let Self { finished, parked, dead, lost_dead_letters, watched, lost_once, lost_twice, .. } = self;
        [finished, parked, dead, lost_dead_letters, watched, lost_once, lost_twice]
            .into_iter()
            .for_each(TrackedOffsets::begin_snapshot);
        self.seats.begin_snapshot();
        self.backlogs.begin_snapshot();
        self.failed_records.begin_snapshot();
        self.redrives.begin_snapshot();
        self.started.begin_snapshot();
    }

    /// Adds up to `rows` more of each table to the next delta. True once all have been added.
    pub(crate) fn continue_snapshot(&mut self, rows: usize) -> bool {
        self.seats.continue_snapshot(rows)
            && self.backlogs.continue_snapshot(rows)
            && self.failed_records.continue_snapshot(rows)
            && self.redrives.continue_snapshot(rows)
            && self.started.continue_snapshot(rows)
    }

    /// Whether a dead letter of this record would be redriven.
    pub(crate) fn awaits_redrive(&self, offset: u64) -> bool {
        self.dead.contains(offset) || self.lost_dead_letters.contains(offset)
    }

    /// Returns `None` if the group was deleted, or never began here.
    pub fn group_id(&self) -> Option<GroupId> {
        (self.head.group_id != 0).then_some(GroupId(self.head.group_id))
    }

    pub fn is_finished(&self, offset: u64) -> bool {
        offset < self.head.floor || self.finished.contains(offset)
    }

    /// The offset after the last one that the ledger speaks of.
    pub(crate) fn top(&self) -> u64 {
        let waiting = self.backlogs.values().map(|backlog| backlog.last).chain(self.failed_records.ids());
        let last = waiting.chain(self.finished.max()).chain(self.parked.max()).max();
        last.map_or(0, |last| last.saturating_add(1)).max(self.head.floor)
    }

    /// Leaves troubles to the caller, since keys wait on those.
    pub(crate) fn finish(&mut self, offsets: &Offsets) {
        self.finished.add(offsets);
        self.finished.forget(..self.head.floor);
        self.head.floor = offsets::first_absent(&self.finished, self.head.floor);
        self.finished.forget(..self.head.floor);
        self.parked.remove(offsets);
        self.clear_suspicion(offsets);
        if !self.redrives.is_empty() {
            offsets.iter().for_each(|offset| _ = self.redrives.remove(offset));
        }
    }

    /// These records are no longer running.
    pub(crate) fn came_back(&mut self, offsets: &Offsets) {
        self.watched.remove(offsets);
        let ended: Vec<_> = self.started.ids().filter(|offset| offsets.contains(*offset)).collect();
        ended.into_iter().for_each(|offset| _ = self.started.remove(offset));
    }

    /// These records ran without killing their reader.
    pub(crate) fn clear_suspicion(&mut self, offsets: &Offsets) {
        self.came_back(offsets);
        self.lost_once.remove(offsets);
        self.lost_twice.remove(offsets);
    }

    /// These records were with a reader or worker that died.
    pub(crate) fn suspect(&mut self, offsets: &Offsets) {
        self.lost_twice.add(&(offsets & &*self.lost_once));
        self.lost_once.add(offsets);
    }

    /// Starts a group at `floor`. Seats stay, since their readers may still be running records.
    pub(crate) fn begin(&mut self, group_id: Option<GroupId>, order: Order, floor: u64) {
        let head = Head { group_id: group_id.map_or(0, |id| id.0), order: order.into(), floor, ..Head::default() };
        *self = Self { head, seats: std::mem::take(&mut self.seats), replaced: true, ..Self::default() };
    }

    /// Forgets who waits for what, and keeps what is finished, dead or redriven.
    pub(crate) fn reorder(&mut self, order: Order) {
        let old = std::mem::take(self);
        let head = Head { order: order.into(), in_outage: false, ..old.head };
        let Self { finished, dead, lost_dead_letters, seats, redrives, .. } = old;
        *self = Self { head, finished, dead, lost_dead_letters, seats, redrives, replaced: true, ..Self::default() };
    }

    pub(crate) fn seek(&mut self, to: u64) {
        self.reorder(self.head.order());
        (self.head.floor, self.head.shrunk_to) = (to, None);
        self.finished.forget(..);
        // Redriven records become dead letters again, unless they run again from the stream itself.
        self.dead.add(&std::mem::take(&mut self.redrives).ids().collect());
        self.dead.forget(to..);
        self.lost_dead_letters.forget(to..);
    }
}

#[test]
fn a_wild_offset_is_refused_and_a_long_held_key_is_not() {
    let (mut wild, mut held) = (DeliveryState::default(), DeliveryState::default());
    wild.finish(&[2 * MOST_HOLES].into());
    held.finish(&offsets::from_range(1..2 * MOST_HOLES));
    assert_eq!((wild.check().is_ok(), held.check()), (false, Ok(())));
}

#[test]
fn stored_bytes_are_pinned() {
    use prost::Message;

    let mut state = DeliveryState::default();
    state.begin(Some(GroupId(9)), Order::Key, 4);
    state.finish(&[4, 6].into());
    state.seats.insert(1, SeatEntry { reader: 2, lease: 3, applied: 4, revoked: true });
    state.backlogs.insert(7, Backlog { from: 5, last: 8, count: 2 });
    let failed = FailedRecord {
        key: 7,
        attempts: 2,
        failures: 2,
        wait: Wait::Held,
        failed_at: 8,
        delay: 1,
        is_timed: true,
        early_try: EarlyTry::Never,
        error: "e".into(),
        released: true,
    };
    state.failed_records.insert(5, failed.clone());
    state.redrives.insert(3, Redrive { stream: "d".into(), partition: 1, offset: 2, key_hash: 7, redrive_id: 0 });
    state.started.insert(5, Started { key: 7 });
    #[rustfmt::skip]
    let pinned: &[u8] = &[
        8, 1,
        18, 13,  9, 9, 0, 0, 0, 0, 0, 0, 0,  16, 1,  24, 5,
        26, 32,  10, 30,  1, 0, 0, 0, 0, 0, 0, 0,  0, 0, 0, 0,  58, 48, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 16, 0, 0, 0, 6, 0,
        74, 19,  8, 1,  18, 15,  9, 2, 0, 0, 0, 0, 0, 0, 0,  16, 3,  24, 4,  32, 1,
        82, 10,  8, 7,  18, 6,  8, 5,  16, 8,  24, 2,
        90, 26,  8, 5,  18, 22,  9, 7, 0, 0, 0, 0, 0, 0, 0,  16, 2,  24, 1,  32, 9,  40, 8,  50, 1, b'e',  56, 1,
        98, 20,  8, 3,  18, 16,  10, 1, b'd',  16, 1,  24, 2,  33, 7, 0, 0, 0, 0, 0, 0, 0,
        106, 13,  8, 5,  18, 9,  9, 7, 0, 0, 0, 0, 0, 0, 0,
    ];
    assert_eq!(state.take_delta(FeatureLevel::FIRST).encode_to_vec(), pinned);
    let mut replayed = DeliveryState::default();
    replayed.apply(Delta::decode(pinned).unwrap()).unwrap();
    assert_eq!(replayed, state);

    let later = FailedRecord { failures: 6, early_try: EarlyTry::Owed, ..failed.clone() };
    let first_form = tracked_map::Stored::to_bytes(&failed, FeatureLevel::FIRST);
    assert_eq!(tracked_map::Stored::to_bytes(&later, FeatureLevel::FIRST), first_form);
    let second_form = [&first_form[..], &[64, 4, 72, 2]].concat();
    assert_eq!(tracked_map::Stored::to_bytes(&later, FeatureLevel::SECOND), second_form);
    assert_eq!(tracked_map::Stored::from_bytes(&second_form), Ok(later));
}
