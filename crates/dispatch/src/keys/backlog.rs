//! Parks a key's records as offsets, and queues them again as a sweep reads past them.
//!
//! The delivery state has one set of parked offsets, which does not say whose they are. For each key it has only a
//! *backlog*: the range that the key's parked records lie in. A sweep learns each parked record's key by reading the
//! record again, so one pass over the log serves all the keys whose backlogs start within it.

use std::ops::Range;

use weirgate_ids::Offset;
use weirgate_record::RecordRef;

use super::arena::RecordArena;
use super::{Key, Keys};
use crate::state::Backlog;
use crate::{DeliveryState, KeyId, Map, Set, Ticket, offsets};

impl Key {
    /// Widens the key's backlog to cover `added`. The caller must add the offsets to `state.parked`, which is quicker
    /// to do for many keys at once.
    fn extend_backlog(&mut self, state: &mut DeliveryState, added: Backlog) {
        self.has_backlog = true;
        let backlog = match state.backlogs.get(self.id) {
            Some(known) => Backlog {
                from: known.from.min(added.from),
                last: known.last.max(added.last),
                count: known.count + added.count,
            },
            None => added,
        };
        state.backlogs.insert(self.id, backlog);
    }

    /// Parks all but the first `kept` records of the queue. Their offsets are appended to `parked`, which the caller
    /// must add to `state.parked`.
    fn park_tail(&mut self, state: &mut DeliveryState, arena: &mut RecordArena, kept: usize, parked: &mut Vec<Offset>) {
        let mut offsets = self.queue.truncate(arena, kept);
        // A redriven record is never parked, because it is read from its dead letter and not by a sweep.
        offsets.retain(|offset| !state.redrives.contains(*offset));
        if let (Some(&from), Some(&last)) = (offsets.iter().min(), offsets.iter().max()) {
            self.extend_backlog(state, Backlog { from, last, count: offsets.len() as u64 });
        }
        parked.append(&mut offsets);
    }
}

/// Returns a backlog that has just the record at `offset`.
fn backlog_of_one(offset: Offset) -> Backlog {
    Backlog { from: offset, last: offset, count: 1 }
}

/// The records that one scan has parked so far. They are gathered here, so that each key and the delivery state are
/// changed only once, by [`Keys::end_scan`].
#[derive(Default)]
pub struct ParkedByScan {
    by_key: Map<KeyId, Backlog>,
    offsets: Vec<Offset>,
}

/// One read of parked records. A key takes records from it only if that skips none of the key's earlier ones.
pub struct Sweep {
    /// The offsets whose parked records the sweep may queue.
    range: Range<Offset>,
    /// A key takes no more records once its queue is this large.
    max_bytes_per_key: usize,
    /// The keys that had to leave a record parked, and so may take no later one.
    stopped_keys: Set<KeyId>,
}

/// How the key that a sweep starts at is chosen, among those that wait for one.
#[derive(Clone, Copy)]
pub enum SweepPriority {
    /// Start at the lowest backlog, so that one forward pass serves all keys.
    LowestOffset,
    /// Start at the key that has waited longest, so that a long pass does not starve it.
    LongestWait,
}

impl Keys {
    /// Takes in a record that the scan has read for the first time. The record is parked if its key is blocked or has
    /// earlier records that are parked. Otherwise it is queued.
    #[inline]
    pub fn queue_or_park(
        &mut self,
        state: &DeliveryState,
        parked: &mut ParkedByScan,
        id: KeyId,
        record: RecordRef<'_>,
    ) {
        if let Some(backlog) = parked.by_key.get_mut(&id) {
            backlog.last = record.offset;
            backlog.count += 1;
            parked.offsets.push(record.offset);
            return;
        }
        self.change(id, |key, arena| {
            // After a takeover, the scan also reads records that come before their keys' backlogs.
            let is_not_before = |backlog: &Backlog| record.offset >= backlog.from;
            let must_park = key.is_blocked() || (key.has_backlog && state.backlogs.get(id).is_some_and(is_not_before));
            if must_park {
                parked.by_key.insert(id, backlog_of_one(record.offset));
                parked.offsets.push(record.offset);
            } else {
                key.queue.push(arena, record);
            }
        });
    }

    /// Adds what a scan has parked to the keys' backlogs and to the delivery state.
    pub fn end_scan(&mut self, state: &mut DeliveryState, parked: ParkedByScan) {
        for (id, added) in parked.by_key {
            self.change(id, |key, _| key.extend_backlog(state, added));
        }
        state.parked.add(&offsets::from_unsorted(parked.offsets));
        self.compact_arena();
    }

    /// Takes the record at `offset` and the rest of its run back from their seat, and returns their offsets. Does
    /// nothing if that record is not out.
    ///
    /// The bodies of those records have left memory, so they are parked, and so is all that is queued behind them. The
    /// caller must add `parked` to `state.parked`. No seat may have the key until `ticket` is committed.
    pub fn put_back(
        &mut self,
        state: &mut DeliveryState,
        id: KeyId,
        offset: Offset,
        ticket: Ticket,
        parked: &mut Vec<Offset>,
    ) -> Vec<Offset> {
        self.change(id, |key, arena| {
            let returned: Vec<_> = key.offsets_out().skip_while(|other| *other != offset).collect();
            if !returned.is_empty() {
                let still_out = key.queue.out_count() - returned.len();
                key.park_tail(state, arena, still_out, parked);
                key.wait_for_commit(ticket);
            }
            returned
        })
    }

    /// Parks all the queued records of a key that is not running. The key's first record, at `first`, is parked even
    /// if it has not been read.
    pub fn park_all(&mut self, state: &mut DeliveryState, id: KeyId, first: Offset) {
        let mut parked = Vec::new();
        self.change(id, |key, arena| {
            key.drop_fetched_redrive();
            key.park_tail(state, arena, 0, &mut parked);
            let is_parked = parked.contains(&first) || state.parked.contains(first);
            if !is_parked && !state.redrives.contains(first) {
                key.extend_backlog(state, backlog_of_one(first));
                parked.push(first);
            }
        });
        state.parked.add(&offsets::from_unsorted(parked));
    }

    /// Parks a record that has not been read.
    pub fn park_one(&mut self, state: &mut DeliveryState, id: KeyId, offset: Offset) {
        self.change(id, |key, _| key.extend_backlog(state, backlog_of_one(offset)));
        state.parked.add(&[offset].into());
    }

    /// Takes a record that is about to be finished out of its key's backlog.
    pub fn remove_parked(&mut self, state: &mut DeliveryState, id: KeyId, offset: Offset) {
        let Some(backlog) = state.backlogs.get_mut(id) else { return };
        backlog.count = backlog.count.saturating_sub(1);
        if backlog.from == offset && backlog.last == offset {
            self.end_backlog(state, id);
        }
    }

    /// Removes the backlog of a key that has no parked records left.
    fn end_backlog(&mut self, state: &mut DeliveryState, id: KeyId) {
        state.backlogs.remove(id);
        self.schedule.awaiting_sweep.remove(&id);
        self.change(id, |key, _| key.has_backlog = false);
    }

    /// Parks the tails of the long queues, so that each key has no more than an equal share of `budget_bytes`.
    pub fn park_long_queues(&mut self, state: &mut DeliveryState, budget_bytes: usize) {
        let queued: Vec<_> = self.iter().filter(|(_, key)| key.bytes() > 0).map(|(id, _)| id).collect();
        let share_bytes = budget_bytes / queued.len().max(1);
        let mut parked = Vec::new();
        for id in queued {
            self.change(id, |key, arena| {
                // Each key keeps at least one record. A key that can run would only have it read again at once.
                let kept = key.queue.count_within(arena, share_bytes).max(1);
                if kept < key.queue.len() {
                    key.park_tail(state, arena, kept, &mut parked);
                }
            });
        }
        state.parked.add(&offsets::from_unsorted(parked));
    }

    /// Returns true if some key has run out of queued records and waits for its parked ones.
    pub fn needs_sweep(&self) -> bool {
        !self.schedule.awaiting_sweep.is_empty()
    }

    /// Returns the offset at which the next sweep should start, or `None` if no key waits for one within `readable`.
    ///
    /// A backlog can start at an offset that is no longer parked or no longer in the log. Such a backlog is first moved
    /// on to the next parked offset, so that no read is spent on the offsets between.
    pub fn choose_sweep_start(
        &mut self,
        state: &mut DeliveryState,
        readable: Range<Offset>,
        priority: SweepPriority,
    ) -> Option<Offset> {
        loop {
            let from = self.most_urgent_backlog(state, readable.end, priority)?;
            let next_parked = offsets::starting_at(&state.parked, from.max(readable.start)).next();
            let start = next_parked.unwrap_or(readable.end).min(readable.end);
            if start == from {
                return Some(from);
            }
            self.advance_backlogs(state, from..start, &Set::default());
        }
    }

    /// Returns the start of the backlog that `priority` puts first, among those that wait for a sweep and start before
    /// `end`.
    fn most_urgent_backlog(&self, state: &DeliveryState, end: Offset, priority: SweepPriority) -> Option<Offset> {
        let with_start = |(id, turn): (&KeyId, &u64)| Some((state.backlogs.get(*id)?.from, *turn));
        let reachable = self.schedule.awaiting_sweep.iter().filter_map(with_start).filter(|(from, _)| *from < end);
        let (from, _) = reachable.min_by_key(|(from, turn)| match priority {
            SweepPriority::LowestOffset => *from,
            SweepPriority::LongestWait => *turn,
        })?;
        Some(from)
    }

    /// Begins a sweep over `range`, in which the sweepable keys have equal shares of `budget_bytes`.
    pub fn begin_sweep(&self, range: Range<Offset>, budget_bytes: usize) -> Sweep {
        Sweep { range, max_bytes_per_key: budget_bytes / self.sweepable.len().max(1), stopped_keys: Set::default() }
    }

    /// Queues a parked record that a sweep has read, if its key can take it. Returns true if the record was queued, and
    /// the caller must then remove its offset from `state.parked`.
    #[inline]
    pub fn queue_parked(
        &mut self,
        state: &mut DeliveryState,
        sweep: &mut Sweep,
        id: KeyId,
        record: RecordRef<'_>,
    ) -> bool {
        if self.dormant.contains(&id) {
            return false;
        }
        let Some(backlog) = state.backlogs.get(id) else {
            // A parked record's key has no backlog only if a reader misreported that key. Give it one now, so that the
            // next sweep serves the record.
            sweep.stopped_keys.insert(id);
            self.change(id, |key, _| key.extend_backlog(state, backlog_of_one(record.offset)));
            return false;
        };
        let would_skip_earlier = backlog.from < sweep.range.start || sweep.stopped_keys.contains(&id);
        if would_skip_earlier {
            return false;
        }
        // A key with nothing queued always has room.
        let max_bytes = sweep.max_bytes_per_key.max(1);
        let is_queued = self.change(id, |key, arena| {
            // A fetched redriven record does not count here. If it did, the key could have no room and nothing queued,
            // and would ask for sweeps without end.
            let has_room = !key.is_blocked() && key.queue.bytes() < max_bytes;
            if has_room {
                key.queue.push(arena, record);
            }
            has_room
        });
        if let Some(backlog) = state.backlogs.get_mut(id) {
            backlog.from = record.offset;
            if is_queued {
                backlog.count = backlog.count.saturating_sub(1);
            }
        }
        if !is_queued {
            sweep.stopped_keys.insert(id);
        }
        is_queued
    }

    /// Ends a sweep that has read all offsets before `reached`, and moves on the backlogs that it has passed.
    pub fn end_sweep(&mut self, state: &mut DeliveryState, sweep: Sweep, reached: Offset) {
        let passed = sweep.range.start..reached.min(sweep.range.end);
        self.advance_backlogs(state, passed, &sweep.stopped_keys);
    }

    /// Moves each sweepable key's backlog that starts in `passed` to the end of that range, unless the key is in
    /// `except`. The caller must know that those keys have no parked record left there.
    ///
    /// A backlog that is then empty is removed. A key that still waits for a sweep has had its turn, and goes to the
    /// back of the line.
    pub fn advance_backlogs(&mut self, state: &mut DeliveryState, passed: Range<Offset>, except: &Set<KeyId>) {
        let mut emptied = Vec::new();
        for id in &self.sweepable {
            // This is not journaled. A next owner that has the old start only sweeps those offsets again.
            let Some(backlog) = state.backlogs.get_mut_untracked(*id) else { continue };
            if passed.contains(&backlog.from) && !except.contains(id) {
                backlog.from = passed.end;
                if backlog.from > backlog.last {
                    emptied.push(*id);
                } else if let Some(turn) = self.schedule.awaiting_sweep.get_mut(id) {
                    self.schedule.last_sweep_turn += 1;
                    *turn = self.schedule.last_sweep_turn;
                }
            }
        }
        for id in emptied {
            self.end_backlog(state, id);
        }
    }
}
