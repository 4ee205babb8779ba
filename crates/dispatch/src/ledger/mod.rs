//! The part of a dispatcher that is durable.

mod format;
mod tracked;

use weirgate_api::Order;

pub(crate) use self::format::{Backlog, Head, SeatEntry, Started, Trouble, Wait};
pub use self::format::{Delta, Letter};
use self::tracked::{Table, TrackedOffsets};
use crate::offsets::{self, Offsets};

/// Far more unfinished offsets than any owner has had in memory. A set of so many still takes under 100 MiB.
const MOST_HOLES: u64 = 1 << 36;

/// Applying its deltas in order, from any whole one, gives the same ledger again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    pub(crate) head: Head,
    committed_head: Head,
    /// The next delta must be a whole one.
    replaced: bool,
    /// Those above the floor.
    pub(crate) finished: TrackedOffsets,
    /// Unfinished records that are known, and not in memory. Each has a backlog or a trouble.
    pub(crate) parked: TrackedOffsets,
    /// Records whose dead letters have not been redriven.
    pub(crate) dead: TrackedOffsets,
    /// Records that were journaled as they were granted, to learn which ones kill the node.
    pub(crate) watched: TrackedOffsets,
    pub(crate) lost_once: TrackedOffsets,
    pub(crate) lost_twice: TrackedOffsets,
    pub(crate) seats: Table<SeatEntry>,
    /// By key.
    pub(crate) backlogs: Table<Backlog>,
    /// These three are by offset.
    pub(crate) troubles: Table<Trouble>,
    pub(crate) letters: Table<Letter>,
    pub(crate) started: Table<Started>,
}

impl Ledger {
    pub fn apply(&mut self, delta: Delta) -> Result<(), String> {
        if delta.whole {
            *self = Self::default();
        }
        if let Some(head) = delta.head {
            self.committed_head = head.clone();
            self.head = head;
        }
        self.finished.apply(delta.finished)?;
        self.finished.forget(..self.head.floor);
        self.parked.apply(delta.parked)?;
        self.dead.apply(delta.dead)?;
        self.watched.apply(delta.watched)?;
        self.lost_once.apply(delta.lost_once)?;
        self.lost_twice.apply(delta.lost_twice)?;
        self.seats.apply(delta.seats)?;
        self.backlogs.apply(delta.backlogs)?;
        self.troubles.apply(delta.troubles)?;
        self.letters.apply(delta.letters)?;
        self.started.apply(delta.started)
    }

    /// For one that was replayed. A wild offset would have a dispatcher fill the memory with all those before it.
    pub fn check(&self) -> Result<(), String> {
        let top = self.started.keys().fold(self.top(), |top, offset| top.max(*offset));
        match (top - self.head.floor).saturating_sub(self.finished.len() + self.parked.len()) {
            ..=MOST_HOLES => Ok(()),
            _ => Err(format!("it speaks of offset {top}, too far beyond its floor of {}", self.head.floor)),
        }
    }

    pub(crate) fn is_changed(&self) -> bool {
        let sets = [&self.finished, &self.parked, &self.dead, &self.watched, &self.lost_once, &self.lost_twice];
        self.replaced
            || self.head != self.committed_head
            || sets.into_iter().any(TrackedOffsets::is_changed)
            || self.seats.is_changed()
            || self.backlogs.is_changed()
            || self.troubles.is_changed()
            || self.letters.is_changed()
            || self.started.is_changed()
    }

    pub(crate) fn take_delta(&mut self) -> Delta {
        let whole = std::mem::take(&mut self.replaced);
        let head = (whole || self.head != self.committed_head).then(|| self.head.clone());
        self.committed_head = self.head.clone();
        Delta {
            whole,
            head,
            finished: self.finished.take_change(whole),
            parked: self.parked.take_change(whole),
            dead: self.dead.take_change(whole),
            watched: self.watched.take_change(whole),
            lost_once: self.lost_once.take_change(whole),
            lost_twice: self.lost_twice.take_change(whole),
            seats: self.seats.take_change(whole),
            backlogs: self.backlogs.take_change(whole),
            troubles: self.troubles.take_change(whole),
            letters: self.letters.take_change(whole),
            started: self.started.take_change(whole),
        }
    }

    pub(crate) fn restate(&mut self) {
        self.replaced = true;
    }

    /// 0 if the group was deleted, or never began here.
    pub fn group_id(&self) -> u64 {
        self.head.group_id
    }

    pub fn is_finished(&self, offset: u64) -> bool {
        offset < self.head.floor || self.finished.contains(offset)
    }

    /// The offset after the last one that the ledger speaks of.
    pub(crate) fn top(&self) -> u64 {
        let waiting = self.backlogs.values().map(|backlog| backlog.last).chain(self.troubles.keys().copied());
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
        if !self.letters.is_empty() {
            offsets.iter().for_each(|offset| _ = self.letters.remove(offset));
        }
    }

    /// These records are no longer running.
    pub(crate) fn came_back(&mut self, offsets: &Offsets) {
        self.watched.remove(offsets);
        let ended: Vec<_> = self.started.keys().copied().filter(|offset| offsets.contains(*offset)).collect();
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
    pub(crate) fn begin(&mut self, group_id: u64, order: Order, floor: u64) {
        let head = Head { group_id, order: order.into(), floor, ..Head::default() };
        *self = Self { head, seats: std::mem::take(&mut self.seats), replaced: true, ..Self::default() };
    }

    /// Forgets who waits for what, and keeps what is finished, dead or redriven.
    pub(crate) fn reorder(&mut self, order: Order) {
        let old = std::mem::take(self);
        let head = Head { order: order.into(), in_outage: false, ..old.head };
        let (finished, dead, seats, letters) = (old.finished, old.dead, old.seats, old.letters);
        *self = Self { head, finished, dead, seats, letters, replaced: true, ..Self::default() };
    }

    pub(crate) fn seek(&mut self, to: u64) {
        self.reorder(self.head.order());
        (self.head.floor, self.head.shrunk_to) = (to, None);
        self.finished.forget(..);
        // Redriven records become dead letters again, unless they run again from the stream itself.
        self.dead.add(&std::mem::take(&mut self.letters).keys().copied().collect());
        self.dead.forget(to..);
    }
}

#[test]
fn a_wild_offset_is_refused_and_a_long_held_key_is_not() {
    let (mut wild, mut held) = (Ledger::default(), Ledger::default());
    wild.finish(&[2 * MOST_HOLES].into());
    held.finish(&offsets::from_range(1..2 * MOST_HOLES));
    assert_eq!((wild.check().is_ok(), held.check()), (false, Ok(())));
}

#[test]
fn stored_bytes_are_pinned() {
    use prost::Message;

    let mut ledger = Ledger::default();
    ledger.begin(9, Order::Key, 4);
    ledger.finish(&[4, 6].into());
    ledger.seats.insert(1, SeatEntry { reader: 2, lease: 3, applied: 4, revoked: true });
    ledger.backlogs.insert(7, Backlog { from: 5, last: 8, count: 2 });
    let wait = Wait::Held.into();
    let trouble = Trouble { key: 7, attempts: 2, wait, due: Some(9), failed_at: 8, error: "e".into(), released: true };
    ledger.troubles.insert(5, trouble);
    ledger.letters.insert(3, Letter { stream: "d".into(), partition: 1, offset: 2, key_hash: 7 });
    ledger.started.insert(5, Started { key: 7 });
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
    assert_eq!(ledger.take_delta().encode_to_vec(), pinned);
    let mut replayed = Ledger::default();
    replayed.apply(Delta::decode(pinned).unwrap()).unwrap();
    assert_eq!(replayed, ledger);
}
