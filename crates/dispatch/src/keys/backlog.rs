//! Parks a key's records as offsets, and queues them again as a sweep reads past them.

use std::ops::Range;

use weirgate_record::RecordRef;

use super::shelf::Shelf;
use super::{Key, Keys, Lists};
use crate::KeyId;
use crate::ledger::Backlog;
use crate::{Ledger, Map, Set, Ticket, offsets};

impl Key {
    /// The caller adds the offsets to the ledger's parked set, in a batch.
    fn park(&mut self, ledger: &mut Ledger, added: Backlog) {
        self.has_backlog = true;
        let merge = |known: &Backlog| Backlog {
            from: known.from.min(added.from),
            last: known.last.max(added.last),
            count: known.count + added.count,
        };
        ledger.backlogs.insert(self.id, ledger.backlogs.get(self.id).map_or(added, merge));
    }

    /// Parks all but the first `kept` records of the queue, and adds their offsets to `parked`.
    fn evict(&mut self, ledger: &mut Ledger, shelf: &mut Shelf, kept: usize, parked: &mut Vec<u64>) {
        let mut offsets = self.queue.cut(shelf, kept);
        offsets.retain(|offset| !ledger.letters.contains(*offset));
        if let (Some(&from), Some(&last)) = (offsets.iter().min(), offsets.iter().max()) {
            self.park(ledger, Backlog { from, last, count: offsets.len() as u64 });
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
    pub(super) fn refresh_hunger(&mut self, key: &Key) {
        if !key.is_blocked() && key.queue.len() == key.queue.out() {
            self.turn += 1;
            self.hungry.entry(key.id).or_insert(self.turn);
        } else if !self.hungry.is_empty() {
            self.hungry.remove(&key.id);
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
    pub fn admit(&mut self, ledger: &Ledger, parking: &mut Parking, id: KeyId, record: RecordRef<'_>) {
        if let Some(backlog) = parking.by_key.get_mut(&id) {
            (backlog.last, backlog.count) = (record.offset, backlog.count + 1);
            return parking.offsets.push(record.offset);
        }
        self.change(id, |key, shelf| {
            let is_behind = |backlog: &Backlog| record.offset >= backlog.from;
            if key.is_blocked() || key.has_backlog && ledger.backlogs.get(id).is_some_and(is_behind) {
                parking.by_key.insert(id, only(record.offset));
                parking.offsets.push(record.offset);
            } else {
                key.queue.push(shelf, record);
            }
        });
    }

    pub fn end_scan(&mut self, ledger: &mut Ledger, parking: Parking) {
        parking.by_key.into_iter().for_each(|(id, added)| self.change(id, |key, _| key.park(ledger, added)));
        ledger.parked.add(&offsets::from_unsorted(parking.offsets));
        self.tidy_shelf();
    }

    /// Takes back `offset` and the rest of its run, which it gives, and parks them with all behind them.
    pub fn put_back(
        &mut self,
        ledger: &mut Ledger,
        id: KeyId,
        offset: u64,
        ticket: Ticket,
        parked: &mut Vec<u64>,
    ) -> Vec<u64> {
        self.change(id, |key, shelf| {
            let returned: Vec<_> = key.offsets_out().skip_while(|other| *other != offset).collect();
            if !returned.is_empty() {
                key.evict(ledger, shelf, key.queue.out() - returned.len(), parked);
                key.close_gate(ticket);
            }
            returned
        })
    }

    /// Parks all that is queued of a key that is not running, and `first` even if it has not been read.
    pub fn park_all(&mut self, ledger: &mut Ledger, id: KeyId, first: u64) {
        let mut parked = Vec::new();
        self.change(id, |key, shelf| {
            key.drop_fetched_letter();
            key.evict(ledger, shelf, 0, &mut parked);
            if !parked.contains(&first) && !ledger.parked.contains(first) && !ledger.letters.contains(first) {
                key.park(ledger, only(first));
                parked.push(first);
            }
        });
        ledger.parked.add(&offsets::from_unsorted(parked));
    }

    /// Parks a record that has not been read.
    pub fn park_one(&mut self, ledger: &mut Ledger, id: KeyId, offset: u64) {
        self.change(id, |key, _| key.park(ledger, only(offset)));
        ledger.parked.add(&[offset].into());
    }

    /// Takes out of a key's backlog a record that is about to be finished.
    pub fn remove_parked(&mut self, ledger: &mut Ledger, id: KeyId, offset: u64) {
        let Some(backlog) = ledger.backlogs.get_mut(id) else { return };
        backlog.count = backlog.count.saturating_sub(1);
        if (backlog.from, backlog.last) == (offset, offset) {
            self.end_backlog(ledger, id);
        }
    }

    fn end_backlog(&mut self, ledger: &mut Ledger, id: KeyId) {
        ledger.backlogs.remove(id);
        self.lists.hungry.remove(&id);
        self.change(id, |key, _| key.has_backlog = false);
    }

    /// Parks the long queues' tails, until all queues together fit in `budget`.
    pub fn make_room(&mut self, ledger: &mut Ledger, budget: usize) {
        let queued: Vec<_> = self.iter().filter(|(_, key)| key.bytes() > 0).map(|(id, _)| id).collect();
        let share = budget / queued.len().max(1);
        let mut parked = Vec::new();
        for id in queued {
            self.change(id, |key, shelf| {
                // A key that can run keeps a record, or it would only have it read again.
                let kept = key.queue.count_within(shelf, share).max(1);
                if kept < key.queue.len() {
                    key.evict(ledger, shelf, kept, &mut parked);
                }
            });
        }
        ledger.parked.add(&offsets::from_unsorted(parked));
    }

    pub fn is_hungry(&self) -> bool {
        !self.lists.hungry.is_empty()
    }

    /// Where the next sweep should read, within `readable`. Going to the lowest offset lets one pass
    /// serve all keys; going to the key that has waited longest keeps a long pass from starving it.
    pub fn sweep_start(&mut self, ledger: &mut Ledger, readable: Range<u64>, lowest: bool) -> Option<u64> {
        let before = readable.end;
        loop {
            let hungry =
                self.lists.hungry.iter().filter_map(|(id, turn)| Some((ledger.backlogs.get(*id)?.from, *turn)));
            let reachable = hungry.filter(|(from, _)| *from < before);
            let (from, _) = reachable.min_by_key(|(from, turn)| if lowest { *from } else { *turn })?;
            let next =
                offsets::starting_at(&ledger.parked, from.max(readable.start)).next().unwrap_or(before).min(before);
            if next == from {
                return Some(from);
            }
            self.advance_backlogs(ledger, from..next, &Set::default());
        }
    }

    pub fn begin_sweep(&self, range: Range<u64>, budget: usize) -> Sweep {
        Sweep { range, share: budget / self.flowing.len().max(1), full: Set::default() }
    }

    /// Queues a parked record, if its key can take it. The caller then unparks the offset.
    #[inline]
    pub fn sweep_up(&mut self, ledger: &mut Ledger, sweep: &mut Sweep, id: KeyId, record: RecordRef<'_>) -> bool {
        if self.dormant.contains(&id) {
            return false;
        }
        let Some(backlog) = ledger.backlogs.get(id) else {
            // Only a reader that misreported a key gets here. The next sweep serves the record.
            sweep.full.insert(id);
            self.change(id, |key, _| key.park(ledger, only(record.offset)));
            return false;
        };
        if backlog.from < sweep.range.start || sweep.full.contains(&id) {
            return false;
        }
        let share = sweep.share;
        let taken = self.change(id, |key, shelf| {
            // A fetched letter does not count: the key would stay hungry, and be swept for without end.
            let has_room = !key.is_blocked() && key.queue.bytes() < share.max(1);
            has_room.then(|| key.queue.push(shelf, record)).is_some()
        });
        if let Some(backlog) = ledger.backlogs.get_mut(id) {
            backlog.from = record.offset;
            backlog.count = backlog.count.saturating_sub(taken.into());
        }
        if !taken {
            sweep.full.insert(id);
        }
        taken
    }

    /// The sweep got as far as `end`.
    pub fn end_sweep(&mut self, ledger: &mut Ledger, sweep: Sweep, end: u64) {
        self.advance_backlogs(ledger, sweep.range.start..end.min(sweep.range.end), &sweep.full);
    }

    /// No flowing key whose backlog starts in `passed` has a parked record there, apart from those `left`.
    pub fn advance_backlogs(&mut self, ledger: &mut Ledger, passed: Range<u64>, left: &Set<KeyId>) {
        let mut ended = Vec::new();
        for id in &self.flowing {
            let Some(backlog) = ledger.backlogs.get_mut_unrecorded(*id) else { continue };
            if passed.contains(&backlog.from) && !left.contains(id) {
                backlog.from = passed.end;
                if backlog.from > backlog.last {
                    ended.push(*id);
                } else if let Some(turn) = self.lists.hungry.get_mut(id) {
                    self.lists.turn += 1;
                    *turn = self.lists.turn;
                }
            }
        }
        ended.into_iter().for_each(|id| self.end_backlog(ledger, id));
    }
}
