//! Indexes the keys by what each needs next: a grant, a commit, a sweep, or the fetch of a redriven record.

use std::collections::VecDeque;

use super::Key;
use super::ready_queue::{ReadyKey, ReadyQueue};
use super::table::Slot;
use crate::{AwaitingCommit, KeyId, Map, Ticket};

/// The queues that keys wait in. They are derived from the keys, by [`KeySchedule::update`].
#[derive(Default)]
pub struct KeySchedule {
    /// The keys that could be granted. An entry stays here when its key changes, so it is stale unless the key in its
    /// slot still has its offset as `ready_offset`.
    pub ready: ReadyQueue,
    /// How many entries of `ready` are not stale.
    pub ready_count: u64,
    /// The keys to look at again once a ticket is committed.
    pub awaiting_commit: VecDeque<AwaitingCommit<Slot>>,
    /// The keys that have run out of queued records and have parked ones. Each has a turn, and the key with the lowest
    /// turn has waited longest.
    pub awaiting_sweep: Map<KeyId, u64>,
    /// The last turn that was handed out for `awaiting_sweep`.
    pub last_sweep_turn: u64,
    /// The keys whose next redriven record must be fetched.
    pub wanting_redrives: VecDeque<KeyId>,
    /// The last ticket that is committed.
    pub committed: Ticket,
}

impl KeySchedule {
    /// Brings the queues in line with a key. It must be called after every change to that key.
    ///
    /// Returns true if the key may be forgotten: it has no records, is not blocked, and waits for no commit.
    #[inline(always)]
    pub fn update(&mut self, slot: Slot, key: &mut Key) -> bool {
        let id = key.id;
        let ready_offset = if key.is_running() || key.is_blocked() {
            None
        } else if let Some(redrives) = &mut key.redrives {
            redrives.fetched_or_request(|| self.wanting_redrives.push_back(id))
        } else {
            key.first()
        };
        if ready_offset != key.ready_offset {
            if let Some(offset) = ready_offset {
                self.ready.push(ReadyKey { offset, slot });
                self.ready_count += 1;
            }
            if key.ready_offset.is_some() {
                // The key's old entry has just become stale.
                self.ready_count -= 1;
            }
            key.ready_offset = ready_offset;
        }
        if key.has_backlog {
            self.update_awaiting_sweep(key);
        }
        // An empty key is kept until its last change is committed, so that a new record of it waits for that too.
        let is_empty = !key.has_records() && !key.is_blocked();
        if is_empty && key.awaited_commit > self.committed {
            self.awaiting_commit.push_back(AwaitingCommit { ticket: key.awaited_commit, item: slot });
        }
        is_empty && key.awaited_commit <= self.committed
    }

    /// Adds a key that has parked records to `awaiting_sweep` if it needs them now, and otherwise removes it.
    fn update_awaiting_sweep(&mut self, key: &Key) {
        let has_nothing_queued = key.queue.len() == key.queue.out_count();
        if !key.is_blocked() && has_nothing_queued {
            self.last_sweep_turn += 1;
            self.awaiting_sweep.entry(key.id).or_insert(self.last_sweep_turn);
        } else if !self.awaiting_sweep.is_empty() {
            self.awaiting_sweep.remove(&key.id);
        }
    }
}
