//! Parks a key's records as offsets, and queues them again as a sweep reads past them.

use std::ops::Range;

use weirgate_record::RecordRef;

use super::arena::RecordArena;
use super::{Key, Keys, Lists};
use crate::KeyId;
use crate::state::Backlog;
use crate::{DeliveryState, Map, Set, Ticket, offsets};

impl Key {
    /// The caller adds the offsets to the ledger's parked set, in a batch.
    fn park(&mut self, state: &mut DeliveryState, added: Backlog) {
        self.has_backlog = true;
        let merge = |known: &Backlog| Backlog {
            from: known.from.min(added.from),
            last: known.last.max(added.last),
            count: known.count + added.count,
        };
        state.backlogs.insert(self.id, state.backlogs.get(self.id).map_or(added, merge));
    }

    /// Parks all but the first `kept` records of the queue, and adds their offsets to `parked`.
    fn evict(&mut self, state: &mut DeliveryState, arena: &mut RecordArena, kept: usize, parked: &mut Vec<u64>) {
        let mut offsets = self.queue.cut(arena, kept);
        offsets.retain(|offset| !state.redrives.contains(*offset));
        if let (Some(&from), Some(&last)) = (offsets.iter().min(), offsets.iter().max()) {
            self.park(state, Backlog { from, last, count: offsets.len() as u64 });
        }
        parked.append(&mut offsets);
    }
}

fn only(offset: u64) -> Backlog {
    Backlog { from: offset, last: offset, count: 1 }
}

/// What one scan has parked so far. It reaches the keys and the ledger once, at the end.
#[derive(Default)]
pub struct Parking {
    by_key: Map<KeyId, Backlog>,
    offsets: Vec<u64>,
}

impl Lists {
    pub(super) fn refresh_sweep_need(&mut self, key: &Key) {
        if !key.is_blocked() && key.queue.len() == key.queue.out() {
            self.turn += 1;
            self.awaiting_sweep.entry(key.id).or_insert(self.turn);
        } else if !self.awaiting_sweep.is_empty() {
            self.awaiting_sweep.remove(&key.id);
        }
    }
}

/// One read of parked records. A key takes from it only if that skips none of its own.
pub struct Sweep {
    range: Range<u64>,
    /// What one key may have queued.
    share: usize,
    /// Keys that had to leave a record, and so can take no later one.
    full: Set<KeyId>,
}

impl Keys {
    /// Queues or parks a record that is read for the first time.
    #[inline]
    pub fn admit(&mut self, state: &DeliveryState, parking: &mut Parking, id: KeyId, record: RecordRef<'_>) {
        if let Some(backlog) = parking.by_key.get_mut(&id) {
            (backlog.last, backlog.count) = (record.offset, backlog.count + 1);
            return parking.offsets.push(record.offset);
        }
        self.change(id, |key, arena| {
            let is_behind = |backlog: &Backlog| record.offset >= backlog.from;
            if key.is_blocked() || key.has_backlog && state.backlogs.get(id).is_some_and(is_behind) {
                parking.by_key.insert(id, only(record.offset));
                parking.offsets.push(record.offset);
            } else {
                key.queue.push(arena, record);
            }
        });
    }

    pub fn end_scan(&mut self, state: &mut DeliveryState, parking: Parking) {
        parking.by_key.into_iter().for_each(|(id, added)| self.change(id, |key, _| key.park(state, added)));
        state.parked.add(&offsets::from_unsorted(parking.offsets));
        self.compact_arena();
    }

    /// Takes back `offset` and the rest of its run, which it gives, and parks them with all behind them.
    pub fn put_back(
        &mut self,
        state: &mut DeliveryState,
        id: KeyId,
        offset: u64,
        ticket: Ticket,
        parked: &mut Vec<u64>,
    ) -> Vec<u64> {
        self.change(id, |key, arena| {
            let returned: Vec<_> = key.offsets_out().skip_while(|other| *other != offset).collect();
            if !returned.is_empty() {
                key.evict(state, arena, key.queue.out() - returned.len(), parked);
                key.close_gate(ticket);
            }
            returned
        })
    }

    /// Parks all that is queued of a key that is not running, and `first` even if it has not been read.
    pub fn park_all(&mut self, state: &mut DeliveryState, id: KeyId, first: u64) {
        let mut parked = Vec::new();
        self.change(id, |key, arena| {
            key.drop_fetched_redrive();
            key.evict(state, arena, 0, &mut parked);
            if !parked.contains(&first) && !state.parked.contains(first) && !state.redrives.contains(first) {
                key.park(state, only(first));
                parked.push(first);
            }
        });
        state.parked.add(&offsets::from_unsorted(parked));
    }

    /// Parks a record that has not been read.
    pub fn park_one(&mut self, state: &mut DeliveryState, id: KeyId, offset: u64) {
        self.change(id, |key, _| key.park(state, only(offset)));
        state.parked.add(&[offset].into());
    }

    /// Takes out of a key's backlog a record that is about to be finished.
    pub fn remove_parked(&mut self, state: &mut DeliveryState, id: KeyId, offset: u64) {
        let Some(backlog) = state.backlogs.get_mut(id) else { return };
        backlog.count = backlog.count.saturating_sub(1);
        if (backlog.from, backlog.last) == (offset, offset) {
            self.end_backlog(state, id);
        }
    }

    fn end_backlog(&mut self, state: &mut DeliveryState, id: KeyId) {
        state.backlogs.remove(id);
        self.lists.awaiting_sweep.remove(&id);
        self.change(id, |key, _| key.has_backlog = false);
    }

    /// Parks the long queues' tails, until all queues together fit in `budget`.
    pub fn make_room(&mut self, state: &mut DeliveryState, budget: usize) {
        let queued: Vec<_> = self.iter().filter(|(_, key)| key.bytes() > 0).map(|(id, _)| id).collect();
        let share = budget / queued.len().max(1);
        let mut parked = Vec::new();
        for id in queued {
            self.change(id, |key, arena| {
                // A key that can run keeps a record, or it would only have it read again.
                let kept = key.queue.count_within(arena, share).max(1);
                if kept < key.queue.len() {
                    key.evict(state, arena, kept, &mut parked);
                }
            });
        }
        state.parked.add(&offsets::from_unsorted(parked));
    }

    pub fn needs_sweep(&self) -> bool {
        !self.lists.awaiting_sweep.is_empty()
    }

    /// Where the next sweep should read, within `readable`. Going to the lowest offset lets one pass
    /// serve all keys; going to the key that has waited longest keeps a long pass from starving it.
    pub fn sweep_start(&mut self, state: &mut DeliveryState, readable: Range<u64>, lowest: bool) -> Option<u64> {
        let before = readable.end;
        loop {
            let awaiting_sweep =
                self.lists.awaiting_sweep.iter().filter_map(|(id, turn)| Some((state.backlogs.get(*id)?.from, *turn)));
            let reachable = awaiting_sweep.filter(|(from, _)| *from < before);
            let (from, _) = reachable.min_by_key(|(from, turn)| if lowest { *from } else { *turn })?;
            let next =
                offsets::starting_at(&state.parked, from.max(readable.start)).next().unwrap_or(before).min(before);
            if next == from {
                return Some(from);
            }
            self.advance_backlogs(state, from..next, &Set::default());
        }
    }

    pub fn begin_sweep(&self, range: Range<u64>, budget: usize) -> Sweep {
        Sweep { range, share: budget / self.flowing.len().max(1), full: Set::default() }
    }

    /// Queues a parked record, if its key can take it. The caller then unparks the offset.
    #[inline]
    pub fn sweep_up(&mut self, state: &mut DeliveryState, sweep: &mut Sweep, id: KeyId, record: RecordRef<'_>) -> bool {
        if self.dormant.contains(&id) {
            return false;
        }
        let Some(backlog) = state.backlogs.get(id) else {
            // Only a reader that misreported a key gets here. The next sweep serves the record.
            sweep.full.insert(id);
            self.change(id, |key, _| key.park(state, only(record.offset)));
            return false;
        };
        if backlog.from < sweep.range.start || sweep.full.contains(&id) {
            return false;
        }
        let share = sweep.share;
        let taken = self.change(id, |key, arena| {
            // A fetched letter does not count: the key would stay hungry, and be swept for without end.
            let has_room = !key.is_blocked() && key.queue.bytes() < share.max(1);
            has_room.then(|| key.queue.push(arena, record)).is_some()
        });
        if let Some(backlog) = state.backlogs.get_mut(id) {
            backlog.from = record.offset;
            backlog.count = backlog.count.saturating_sub(taken.into());
        }
        if !taken {
            sweep.full.insert(id);
        }
        taken
    }

    /// The sweep got as far as `end`.
    pub fn end_sweep(&mut self, state: &mut DeliveryState, sweep: Sweep, end: u64) {
        self.advance_backlogs(state, sweep.range.start..end.min(sweep.range.end), &sweep.full);
    }

    /// No flowing key whose backlog starts in `passed` has a parked record there, apart from those `left`.
    pub fn advance_backlogs(&mut self, state: &mut DeliveryState, passed: Range<u64>, left: &Set<KeyId>) {
        let mut ended = Vec::new();
        for id in &self.flowing {
            let Some(backlog) = state.backlogs.get_mut_unrecorded(*id) else { continue };
            if passed.contains(&backlog.from) && !left.contains(id) {
                backlog.from = passed.end;
                if backlog.from > backlog.last {
                    ended.push(*id);
                } else if let Some(turn) = self.lists.awaiting_sweep.get_mut(id) {
                    self.lists.turn += 1;
                    *turn = self.lists.turn;
                }
            }
        }
        ended.into_iter().for_each(|id| self.end_backlog(state, id));
    }
}
