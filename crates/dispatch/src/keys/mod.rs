//! Holds the records that must run in order, in a queue for each key that has unfinished records.
//!
//! A key's unfinished records are, from the oldest to the newest:
//!
//! ```text
//! out with a seat | queued in memory | parked, in the key's backlog | not yet read
//! ```
//!
//! A redriven record goes before all the records of its key that are not out.
//!
//! These words describe a key:
//!
//! - *Running*: some of its records are out with a seat.
//! - *Blocked*: a failed record of it waits, so none of its records may run.
//! - *Ready*: it is neither running nor blocked, and its next record is in memory.
//! - *Sweepable*: it has parked records and is not blocked, so a sweep may queue them.
//! - *Dormant*: it only waits for one failed record, and has no record in memory. Nothing of it is kept here but its
//!   id, so that a million failing keys take little memory.

mod arena;
mod backlog;
mod queue;
mod ready_queue;
mod redrives;
mod schedule;
mod table;
#[cfg(test)]
mod tests;

use weirgate_api::{NO_KEY_ID, Order};
use weirgate_ids::{Offset, SeatId};
use xxhash_rust::xxh3::xxh3_64;

use self::arena::RecordArena;
pub use self::backlog::{ParkedByScan, Sweep, SweepPriority};
use self::queue::Queue;
pub use self::queue::RunStep;
use self::ready_queue::ReadyKey;
use self::redrives::KeyRedrives;
pub use self::redrives::WantedRedrive;
use self::schedule::KeySchedule;
use self::table::{KeyTable, Slot};
use crate::grant_batch::GrantBatch;
use crate::{AwaitingCommit, DeliveryState, KeyId, Set, Ticket};

/// Under `order partition`, every record has this key.
const WHOLE_PARTITION: KeyId = 1;
/// Roughly what a key costs in memory, without its records.
pub const KEY_BYTES: usize = 256;
/// The arena is compacted once it wastes more than this, plus [`TOLERATED_WASTE_BYTES_PER_SLOT`] for each key's slot.
const TOLERATED_WASTE_BYTES: usize = 4096;
const TOLERATED_WASTE_BYTES_PER_SLOT: usize = 16;

/// Hashes a record's key. The result is [`NO_KEY_ID`] only if the record has no key.
///
/// The journal stores these hashes, so this function must never change.
#[inline]
pub fn key_hash(key: Option<&[u8]>) -> u64 {
    key.map_or(NO_KEY_ID, |key| xxh3_64(key).max(1))
}

/// Returns the key under which a record is ordered, or [`NO_KEY_ID`] if it is unordered. `hash` must return the
/// record's [`key_hash`], and is called only if the order needs that.
#[inline]
pub fn key_id(order: Order, hash: impl FnOnce() -> u64) -> KeyId {
    match order {
        Order::Key | Order::Unspecified => hash(),
        Order::Partition => WHOLE_PARTITION,
        Order::None => NO_KEY_ID,
    }
}

/// What is in memory of one key.
#[derive(Default)]
pub struct Key {
    id: KeyId,
    /// False if this is only the filler of a free slot in the [`KeyTable`].
    is_in_use: bool,
    queue: Queue,
    /// The commit with the change that last freed the key, such as an ack. Until it is committed, a crash could undo
    /// that change, so no seat but `exempt_seat` may have the key.
    awaited_commit: Ticket,
    /// The seat that may have the key without waiting for `awaited_commit`, because only its own acks are uncommitted.
    /// After a crash it would send those again, so the key's order is safe with it.
    exempt_seat: Option<SeatId>,
    /// The offset under which the key is in the queue of ready keys, if it is there.
    ready_offset: Option<Offset>,
    /// How many failed records block the key. There can be two: a redriven record goes before a record that was
    /// released, and can fail too.
    blockers: u32,
    /// Whether the key has parked records, and so a backlog in the delivery state.
    has_backlog: bool,
    /// The key's redriven records. They are boxed because few keys have any.
    redrives: Option<Box<KeyRedrives>>,
}

impl Key {
    /// Returns the offset of the key's first record that is out or queued.
    pub fn first(&self) -> Option<Offset> {
        self.queue.first()
    }

    /// Returns true if some of the key's records are out with a seat.
    pub fn is_running(&self) -> bool {
        self.queue.out_count() > 0
    }

    /// Returns the records that are out with a seat, in the order in which they run.
    pub fn offsets_out(&self) -> impl Iterator<Item = Offset> {
        self.queue.offsets_out()
    }

    /// Returns the memory that the key's records take.
    #[inline]
    fn bytes(&self) -> usize {
        self.queue.bytes() + self.redrives.as_ref().map_or(0, |redrives| redrives.bytes())
    }

    /// Returns true if a failed record of the key waits, so that none of its records may run.
    pub fn is_blocked(&self) -> bool {
        self.blockers > 0
    }

    fn is_sweepable(&self) -> bool {
        self.has_backlog && !self.is_blocked()
    }

    /// Returns true if the key has a record that is out, queued, parked or redriven.
    #[inline]
    fn has_records(&self) -> bool {
        self.queue.len() > 0 || self.has_backlog || self.redrives.is_some()
    }

    /// Returns true if the key has a record that is running, or that could be.
    pub fn is_runnable(&self) -> bool {
        !self.is_blocked() && self.has_records()
    }

    /// Returns true if the key could be rebuilt from its id alone. Its `awaited_commit` need not be kept, because
    /// unblocking the key sets that anew.
    fn may_be_dormant(&self) -> bool {
        self.blockers == 1 && self.has_backlog && self.queue.len() == 0 && self.redrives.is_none()
    }

    /// Returns how many of the key's records are out or queued.
    pub fn queue_length(&self) -> u64 {
        self.queue.len() as u64
    }

    /// Keeps the key from every seat until `ticket` is committed.
    fn wait_for_commit(&mut self, ticket: Ticket) {
        self.awaited_commit = ticket;
        self.exempt_seat = None;
    }
}

/// The effect of acks on one key.
pub struct AckedRun {
    /// How many records were acked.
    pub count: usize,
    /// The key's first record that is still out, if any is.
    pub next_out: Option<Offset>,
}

/// All the keys that have unfinished records.
///
/// A key is changed through [`Self::change`] or [`Self::change_at`], which keep the other fields in step with it.
#[derive(Default)]
pub struct Keys {
    /// Every key but the dormant ones.
    table: KeyTable,
    /// The bodies of all queued records.
    arena: RecordArena,
    schedule: KeySchedule,
    /// The memory that all the keys' records take.
    bytes: usize,
    /// The keys that only wait for one failed record, and so have given up their slots in `table`.
    dormant: Set<KeyId>,
    /// The keys that have parked records and are not blocked. Sweeps serve only these.
    sweepable: Set<KeyId>,
}

impl Keys {
    /// Rebuilds the keys that `state` knows of, with no records in memory. `committed` is the last committed ticket.
    pub fn new(state: &DeliveryState, committed: Ticket) -> Self {
        let mut keys = Self::default();
        keys.schedule.committed = committed;
        for failed in state.failed_records.values().filter(|failed| !failed.released && failed.key != NO_KEY_ID) {
            keys.change(failed.key, |key, _| {
                key.blockers += 1;
                key.has_backlog = state.backlogs.contains(failed.key);
            });
        }
        for id in state.backlogs.ids() {
            if !keys.dormant.contains(&id) {
                keys.change(id, |key, _| key.has_backlog = true);
            }
        }
        for (offset, redrive) in state.redrives.iter() {
            keys.add_redrive(state.head.order(), offset, redrive, committed);
        }
        keys
    }

    /// Applies `change` to a key, which is first created if it is new, or rebuilt if it is dormant.
    #[inline]
    fn change<T>(&mut self, id: KeyId, change: impl FnOnce(&mut Key, &mut RecordArena) -> T) -> T {
        let slot = self.table.find_or_add(id);
        // The first test spares each record a second hash lookup, as long as no key is dormant.
        let was_dormant = !self.dormant.is_empty() && self.dormant.remove(&id);
        if was_dormant {
            let key = self.table.at_mut(slot);
            key.blockers = 1;
            key.has_backlog = true;
        }
        self.change_at(slot, change)
    }

    /// Applies `change` to the key in `slot`, and updates all that is derived from that key. The slot is freed if
    /// nothing is left of the key, or if the key has become dormant.
    #[inline]
    fn change_at<T>(&mut self, slot: Slot, change: impl FnOnce(&mut Key, &mut RecordArena) -> T) -> T {
        let key = self.table.at_mut(slot);
        let bytes_before = key.bytes();
        let was_sweepable = key.is_sweepable();

        let result = change(key, &mut self.arena);

        self.bytes = self.bytes + key.bytes() - bytes_before;
        let is_sweepable = key.is_sweepable();
        if is_sweepable && !was_sweepable {
            self.sweepable.insert(key.id);
        } else if was_sweepable && !is_sweepable {
            self.sweepable.remove(&key.id);
        }
        let may_be_forgotten = self.schedule.update(slot, key);
        if may_be_forgotten {
            self.table.remove(slot);
        } else if key.may_be_dormant() {
            self.dormant.insert(key.id);
            self.table.remove(slot);
        }
        result
    }

    /// Returns a key, or `None` if it is unknown or dormant.
    pub fn get(&self, id: KeyId) -> Option<&Key> {
        self.table.get(id)
    }

    /// Returns every key but the dormant ones.
    pub fn iter(&self) -> impl Iterator<Item = (KeyId, &Key)> {
        self.table.iter().map(|key| (key.id, key))
    }

    /// Returns the memory that all the keys' records take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns how many keys are in the queue of ready keys. Some may yet turn out to be waiting for a commit.
    pub fn ready_count(&self) -> u64 {
        self.schedule.ready_count
    }

    /// Returns the keys that have parked records and are not blocked.
    pub fn sweepable(&self) -> &Set<KeyId> {
        &self.sweepable
    }

    /// Returns true if a failed record blocks the key, whether or not the key is dormant.
    pub fn is_blocked(&self, id: KeyId) -> bool {
        self.dormant.contains(&id) || self.get(id).is_some_and(Key::is_blocked)
    }

    /// Under `order partition`, returns true if every new record would have to be parked, because the partition's one
    /// key is blocked or already has parked records.
    pub fn would_park_whole_partition(&self) -> bool {
        self.is_blocked(WHOLE_PARTITION) || self.sweepable.contains(&WHOLE_PARTITION)
    }

    /// Returns the ready key with the oldest record that `seat` could have now.
    ///
    /// A key that waits for a commit may go only to the seat that has just acked it. Pass `None` to make no such
    /// exception. A key that is passed over leaves the queue of ready keys, for every seat, until its commit.
    #[inline]
    pub fn first_ready(&mut self, seat: Option<SeatId>) -> Option<ReadyKey> {
        let schedule = &mut self.schedule;
        loop {
            let ready = schedule.ready.first()?;
            let key = self.table.at_mut(ready.slot);
            let is_current = key.ready_offset == Some(ready.offset);
            if is_current {
                let is_exempt = seat.is_some() && key.exempt_seat == seat;
                if key.awaited_commit <= schedule.committed || is_exempt {
                    return Some(ready);
                }
                key.ready_offset = None;
                schedule.ready_count -= 1;
                schedule.awaiting_commit.push_back(AwaitingCommit { ticket: key.awaited_commit, item: ready.slot });
            }
            schedule.ready.pop();
        }
    }

    /// Moves one run of the ready key in `slot` into `batch`.
    ///
    /// The run has the key's first record, and then each next one for as long as `may_continue` returns true. That is
    /// called with the batch so far. A redriven record is always a run by itself.
    #[inline]
    pub fn take_run(
        &mut self,
        slot: Slot,
        batch: &mut GrantBatch,
        may_continue: impl Fn(&GrantBatch, RunStep) -> bool,
    ) {
        batch.runs += 1;
        self.change_at(slot, |key, arena| {
            if key.redrives.is_some() {
                key.grant_redrive(batch);
            } else {
                key.queue.grant(key.id, arena, batch, may_continue);
            }
        });
    }

    /// Removes from a key those of its records that are out and that `acks` starts with. The rest of `acks` is ignored.
    ///
    /// `seat` has sent the acks, and `ticket` is the commit that will store them.
    #[inline]
    pub fn ack(&mut self, id: KeyId, acks: &[Offset], seat: SeatId, ticket: Ticket) -> AckedRun {
        let committed = self.schedule.committed;
        self.change(id, |key, _| {
            let count = key.queue.ack(acks);
            if key.redrives.is_some() {
                for offset in &acks[..count] {
                    key.remove_redrive(*offset);
                }
            }
            // The seat is not exempt if the key waits for some other change. For example, records that were given back
            // must not go out again, even to the same seat, before that is committed.
            let waits_only_for_acks = key.awaited_commit <= committed || key.exempt_seat == Some(seat);
            key.exempt_seat = waits_only_for_acks.then_some(seat);
            key.awaited_commit = ticket;
            AckedRun { count, next_out: key.offsets_out().next() }
        })
    }

    /// Notes that a record is out with a seat, by a grant of an earlier owner. No record of the key may be queued.
    pub fn adopt(&mut self, state: &mut DeliveryState, id: KeyId, offset: Offset) {
        if state.parked.contains(offset)
            && let Some(backlog) = state.backlogs.get_mut(id)
        {
            backlog.count = backlog.count.saturating_sub(1);
        }
        self.change(id, |key, _| key.queue.push_out(offset));
    }

    /// Blocks a key behind one more failed record. No record of the key may be in memory.
    pub fn block(&mut self, id: KeyId) {
        self.change(id, |key, _| key.blockers += 1);
    }

    /// Undoes one [`Self::block`]. No seat may have the key until `ticket` is committed.
    pub fn unblock(&mut self, id: KeyId, ticket: Ticket) {
        self.change(id, |key, _| {
            key.blockers -= 1;
            key.wait_for_commit(ticket);
        });
    }

    /// Copies the queued records to a new arena if the old one wastes much. This keeps the memory in use within a few
    /// times what [`Self::bytes`] returns. It looks at every slot, so it waits for enough waste to pay for that.
    fn compact_arena(&mut self) {
        let slots = self.table.slots_mut();
        if self.arena.wasted_bytes() > TOLERATED_WASTE_BYTES + TOLERATED_WASTE_BYTES_PER_SLOT * slots.len() {
            let old = std::mem::take(&mut self.arena);
            for key in slots {
                key.queue.move_bodies(&old, &mut self.arena);
            }
        }
    }

    /// Looks again at the keys that waited for `committed`. Each becomes ready, or is forgotten if it has no records.
    pub fn handle_committed(&mut self, committed: Ticket) {
        self.compact_arena();
        self.schedule.committed = committed;
        for _ in 0..self.schedule.awaiting_commit.len() {
            let Some(entry) = self.schedule.awaiting_commit.pop_front_if(|entry| entry.ticket <= committed) else {
                break;
            };
            // An empty change only updates the schedule, which does no harm if the slot has since been freed or reused.
            self.change_at(entry.item, |_, _| {});
        }
        if self.table.is_empty() && self.schedule.awaiting_commit.is_empty() {
            self.free_memory();
        }
    }

    /// Drops all but the ids of the dormant keys, so that an idle partition keeps no memory from its busy times.
    fn free_memory(&mut self) {
        let mut dormant = std::mem::take(&mut self.dormant);
        dormant.shrink_to(2 * dormant.len());
        let schedule = KeySchedule { committed: self.schedule.committed, ..KeySchedule::default() };
        *self = Self { dormant, schedule, ..Self::default() };
    }
}
