//! Records that are in order: a queue for each key that has unfinished records.
//!
//! A key's unfinished records are, in order: those that are out with a seat, those queued in
//! memory, those parked in its backlog, and those not yet read. Redriven records go before all that wait.
//!
//! A key that only waits for a failed record is *dormant*: it has no slot, and nothing of it is here but its id.

mod arena;
mod backlog;
mod queue;
mod ready_queue;
mod redrives;
mod table;

use std::collections::VecDeque;

use weirgate_api::{NO_KEY_ID, Order};
use weirgate_ids::SeatId;
use xxhash_rust::xxh3::xxh3_64;

use self::arena::RecordArena;
pub use self::backlog::Parking;
use self::queue::Queue;
use self::ready_queue::ReadyQueue;
use self::redrives::KeyRedrives;
use self::table::{KeyTable, Slot};
use crate::KeyId;
use crate::grant_batch::GrantBatch;
use crate::{DeliveryState, Map, Set, Ticket};

const WHOLE_PARTITION: KeyId = 1;
/// About what a key costs in memory, without its records.
pub const KEY_BYTES: usize = 256;

/// The journal stores these, so the function must never change.
#[inline]
pub fn key_hash(key: Option<&[u8]>) -> u64 {
    key.map_or(NO_KEY_ID, |key| xxh3_64(key).max(1))
}

#[inline]
pub fn key_id(order: Order, hash: impl FnOnce() -> u64) -> KeyId {
    match order {
        Order::Key | Order::Unspecified => hash(),
        Order::Partition => WHOLE_PARTITION,
        Order::None => NO_KEY_ID,
    }
}

#[derive(Default)]
pub struct Key {
    id: KeyId,
    has_slot: bool,
    queue: Queue,
    /// Until this has counted, only the favoured seat may have the key.
    gate: Ticket,
    favoured: Option<SeatId>,
    /// The offset under which it is in the line of ready keys.
    listed: Option<u64>,
    /// Its failed records that wait. There can be two, since a redriven record goes before one that was let go.
    blockers: u32,
    has_backlog: bool,
    redrives: Option<Box<KeyRedrives>>,
}

impl Key {
    pub fn first(&self) -> Option<u64> {
        self.queue.first()
    }

    pub fn is_running(&self) -> bool {
        self.queue.out() > 0
    }

    pub fn offsets_out(&self) -> impl Iterator<Item = u64> {
        self.queue.offsets_out()
    }

    #[inline]
    fn bytes(&self) -> usize {
        self.queue.bytes() + self.redrives.as_ref().map_or(0, |redrives| redrives.bytes())
    }

    pub fn is_blocked(&self) -> bool {
        self.blockers > 0
    }

    fn is_flowing(&self) -> bool {
        self.has_backlog && !self.is_blocked()
    }

    /// Whether it has a record that is running, or could be.
    pub fn is_runnable(&self) -> bool {
        !self.is_blocked() && (self.queue.len() > 0 || self.has_backlog || self.redrives.is_some())
    }

    /// Its gate need not be kept, since freeing it closes the gate anew.
    fn may_be_dormant(&self) -> bool {
        self.blockers == 1 && self.has_backlog && self.queue.len() == 0 && self.redrives.is_none()
    }

    pub fn in_memory(&self) -> u64 {
        self.queue.len() as u64
    }

    fn close_gate(&mut self, ticket: Ticket) {
        (self.gate, self.favoured) = (ticket, None);
    }
}

#[derive(Default)]
pub struct Keys {
    keys: KeyTable,
    arena: RecordArena,
    lists: Lists,
    bytes: usize,
    dormant: Set<KeyId>,
    /// The keys that have parked records and are not blocked. Sweeps serve only these.
    flowing: Set<KeyId>,
}

/// Which keys want what. All is derived from the keys, by [`Lists::refresh`].
#[derive(Default)]
struct Lists {
    /// An entry is stale unless its slot's key is `listed` under its offset.
    ready: ReadyQueue,
    ready_count: u64,
    /// Keys to look at again once a ticket has counted.
    awaiting_commit: VecDeque<(Ticket, Slot)>,
    /// Keys that have run out of queued records and have parked ones, each with its place in line.
    awaiting_sweep: Map<KeyId, u64>,
    turn: u64,
    /// Keys whose next redriven record must be fetched.
    wanting_redrives: VecDeque<KeyId>,
    committed: Ticket,
}

impl Lists {
    /// Must follow every change to a key. True if nothing is left of the key.
    #[inline(always)]
    fn refresh(&mut self, slot: Slot, key: &mut Key) -> bool {
        let id = key.id;
        let next = match &mut key.redrives {
            _ if key.queue.out() > 0 || key.blockers > 0 => None,
            Some(redrives) => redrives.next_or_ask(|| self.wanting_redrives.push_back(id)),
            None => key.first(),
        };
        if next != key.listed {
            self.ready_count = self.ready_count + u64::from(next.is_some()) - u64::from(key.listed.is_some());
            next.into_iter().for_each(|offset| self.ready.push(offset, slot));
            key.listed = next;
        }
        if key.has_backlog {
            self.refresh_sweep_need(key);
        }
        let is_empty = key.queue.len() == 0 && !key.has_backlog && !key.is_blocked() && key.redrives.is_none();
        if is_empty && key.gate > self.committed {
            self.awaiting_commit.push_back((key.gate, slot));
        }
        is_empty && key.gate <= self.committed
    }
}

impl Keys {
    /// The keys that a ledger knows, with nothing in memory.
    pub fn new(state: &DeliveryState, committed: Ticket) -> Self {
        let mut keys = Self::default();
        keys.lists.committed = committed;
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

    #[inline]
    fn change<T>(&mut self, id: KeyId, change: impl FnOnce(&mut Key, &mut RecordArena) -> T) -> T {
        let slot = self.keys.find_or_add(id);
        if !self.dormant.is_empty() && self.dormant.remove(&id) {
            let key = &mut self.keys.slots()[slot as usize];
            key.blockers = 1;
            key.has_backlog = true;
        }
        self.change_at(slot, change)
    }

    #[inline]
    fn change_at<T>(&mut self, slot: Slot, change: impl FnOnce(&mut Key, &mut RecordArena) -> T) -> T {
        let key = &mut self.keys.slots()[slot as usize];
        let (bytes_before, was_flowing) = (key.bytes(), key.is_flowing());
        let result = change(key, &mut self.arena);
        self.bytes = self.bytes + key.bytes() - bytes_before;
        match (was_flowing, key.is_flowing()) {
            (false, true) => _ = self.flowing.insert(key.id),
            (true, false) => _ = self.flowing.remove(&key.id),
            _ => {}
        }
        if self.lists.refresh(slot, key) {
            self.keys.remove(slot);
        } else if key.may_be_dormant() {
            self.dormant.insert(key.id);
            self.keys.remove(slot);
        }
        result
    }

    /// `None` for a dormant key too.
    pub fn get(&self, id: KeyId) -> Option<&Key> {
        self.keys.get(id)
    }

    /// All but the dormant keys.
    pub fn iter(&self) -> impl Iterator<Item = (KeyId, &Key)> {
        self.keys.iter().map(|key| (key.id, key))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn ready(&self) -> u64 {
        self.lists.ready_count
    }

    pub fn flowing(&self) -> &Set<KeyId> {
        &self.flowing
    }

    pub fn is_blocked(&self, id: KeyId) -> bool {
        self.dormant.contains(&id) || self.get(id).is_some_and(Key::is_blocked)
    }

    /// Whether no new record of the partition could be queued, under `order partition`.
    pub fn partition_is_behind(&self) -> bool {
        self.is_blocked(WHOLE_PARTITION) || self.flowing.contains(&WHOLE_PARTITION)
    }

    /// The oldest record that `seat` could have now, and where its key is. With no seat, the oldest that any could.
    #[inline]
    pub fn first_ready(&mut self, seat: Option<SeatId>) -> Option<(u64, Slot)> {
        let lists = &mut self.lists;
        loop {
            let (offset, slot) = lists.ready.first()?;
            let key = &mut self.keys.slots()[slot as usize];
            if key.listed == Some(offset) {
                if key.gate <= lists.committed || seat.is_some() && key.favoured == seat {
                    return Some((offset, slot));
                }
                key.listed = None;
                lists.ready_count -= 1;
                lists.awaiting_commit.push_back((key.gate, slot));
            }
            lists.ready.pop();
        }
    }

    /// Moves a run of a ready key into `batch`: its first record, and more while `goes_on` says so.
    /// `goes_on` is given the parcel so far, the length of the run, and the offsets of the last and next records.
    #[inline]
    pub fn take_run(
        &mut self,
        slot: Slot,
        batch: &mut GrantBatch,
        goes_on: impl Fn(&GrantBatch, usize, [u64; 2]) -> bool,
    ) {
        batch.runs += 1;
        self.change_at(slot, |key, arena| {
            if !key.grant_redrive(batch) {
                key.queue.grant((key.id, arena), batch, goes_on);
            }
        });
    }

    /// Takes off a key those of its records that `acks` starts with. Gives their number, and the next that is out.
    #[inline]
    pub fn ack(&mut self, id: KeyId, acks: &[u64], seat: SeatId, ticket: Ticket) -> (usize, Option<u64>) {
        let committed = self.lists.committed;
        self.change(id, |key, _| {
            let count = key.queue.ack(acks);
            if key.redrives.is_some() {
                acks[..count].iter().for_each(|offset| key.remove_redrive(*offset));
            }
            // What was given back must not return, even to the same seat, before that has counted.
            key.favoured = (key.gate <= committed || key.favoured == Some(seat)).then_some(seat);
            key.gate = ticket;
            (count, key.offsets_out().next())
        })
    }

    /// Notes that a seat has `offset`, from an earlier owner. Nothing of the key may be queued.
    pub fn adopt(&mut self, state: &mut DeliveryState, id: KeyId, offset: u64) {
        if state.parked.contains(offset)
            && let Some(backlog) = state.backlogs.get_mut(id)
        {
            backlog.count = backlog.count.saturating_sub(1);
        }
        self.change(id, |key, _| key.queue.push_out(offset));
    }

    /// Nothing of the key may be in memory.
    pub fn block(&mut self, id: KeyId) {
        self.change(id, |key, _| key.blockers += 1);
    }

    pub fn unblock(&mut self, id: KeyId, ticket: Ticket) {
        self.change(id, |key, _| {
            key.blockers -= 1;
            key.close_gate(ticket);
        });
    }

    /// Keeps the memory that is used within a few times what [`Self::bytes`] says. It looks at every key, so it waits
    /// for enough waste to pay for that.
    fn compact_arena(&mut self) {
        if self.arena.waste() > 4096 + 16 * self.keys.slots().len() {
            let old = std::mem::take(&mut self.arena);
            self.keys.slots().iter_mut().for_each(|key| key.queue.move_bodies(&old, &mut self.arena));
        }
    }

    pub fn handle_committed(&mut self, committed: Ticket) {
        self.compact_arena();
        self.lists.committed = committed;
        for _ in 0..self.lists.awaiting_commit.len() {
            let Some((_, slot)) = self.lists.awaiting_commit.pop_front_if(|(gate, _)| *gate <= committed) else {
                break;
            };
            self.change_at(slot, |_, _| {});
        }
        if self.keys.is_empty() && self.lists.awaiting_commit.is_empty() {
            // An idle partition keeps no memory from its busy times.
            let mut dormant = std::mem::take(&mut self.dormant);
            dormant.shrink_to(2 * dormant.len());
            *self = Self { dormant, lists: Lists { committed, ..Lists::default() }, ..Self::default() };
        }
    }
}

#[test]
fn key_hashes_are_pinned() {
    assert_eq!([key_hash(None), key_hash(Some(b""))], [0, 0x2d06_8005_38d3_94c2]);
}

#[test]
fn a_slow_key_s_records_do_not_keep_the_memory_of_those_that_have_gone() {
    use weirgate_record::ChunkBuilder;

    const SLOW: KeyId = 1;
    let (mut keys, state, mut chunk) = (Keys::default(), DeliveryState::default(), ChunkBuilder::default());
    let value = |offset: u64| format!("{offset:0100}").into_bytes();
    (0..20_000).for_each(|offset| chunk.push(offset as i64, None, Some(&value(offset)), []));
    for record in chunk.finish().unwrap().records() {
        keys.admit(&state, &mut Parking::default(), if record.offset % 100 == 0 { SLOW } else { 2 }, record);
    }
    let take_all = |keys: &mut Keys, id| {
        let (mut batch, slot) = (GrantBatch::default(), keys.keys.find_or_add(id));
        keys.take_run(slot, &mut batch, |_, _, _| true);
        let is_whole = |record: weirgate_api::RecordView<'_>| {
            (record.timestamp, record.value) == (Some(record.offset as i64), Some(&value(record.offset)[..]))
        };
        batch.keyed.iter().filter(|record| is_whole(*record)).count()
    };
    assert_eq!(take_all(&mut keys, 2), 19_800);
    assert!(keys.arena.waste() > 2_000_000);
    keys.handle_committed(1);
    assert_eq!((keys.arena.waste(), take_all(&mut keys, SLOW), keys.bytes()), (0, 200, 0));
}
