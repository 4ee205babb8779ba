//! Indexes the failed records by what they wait for, so that nothing has to look at all of them.
//!
//! None of this is stored. It is derived from the delivery state's failed records.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use weirgate_ids::Offset;

use crate::offsets::{self, Offsets};
use crate::state::{DeliveryState, EarlyTry, FailedRecord, Wait};
use crate::{AwaitingCommit, Millis, Ticket};

/// Roughly the bytes that an error takes in memory, beyond its text.
const ERROR_OVERHEAD_BYTES: usize = 16;
/// This many stale timers are never worth a pass over the heap to remove them.
const SPARE_TIMERS: usize = 64;

/// The offsets of the failed records. Each is in `delayed`, `due`, `released`, `for_dead_letter` or `held`.
///
/// A retry normally moves from `delayed` to `due` when its timer fires, and from there to `released` on its turn.
#[derive(Default)]
pub struct Waits {
    /// Records whose backoff, or the delay that their worker chose, is not over.
    pub delayed: Offsets,
    /// Records whose time has come, and that wait for their turn to be released.
    pub due: Offsets,
    /// Records that may run again, or are running again.
    pub released: Offsets,
    /// Records that wait for their dead letters to be written.
    pub for_dead_letter: Offsets,
    /// Records that wait for an operator. While one is retried automatically, it is also in `due` or `released`.
    pub held: Offsets,
    /// Held records that retention has removed from the log. They stay only to block their keys.
    pub trimmed: Offsets,
    /// Delayed records that may be tried early as an outage's probe.
    pub may_probe: Offsets,
    /// Delayed records that are owed an early try when the outage ends.
    owed_early_try: Offsets,
    /// Delayed records whose outage has ended, so that they may have their early try now.
    pub may_try_early: Offsets,
    /// The order in which dead letters are written. Each waits until the failure that caused it is committed. An entry
    /// is stale if its record has left `for_dead_letter`.
    pub dead_letter_queue: VecDeque<AwaitingCommit<Offset>>,
    /// The earliest timer is on top. A timer is not removed when its record changes, so some are stale.
    timers: BinaryHeap<Reverse<Timer>>,
    /// The memory that all the failed records' errors take.
    pub error_bytes: usize,
}

/// The time at which a failed record becomes due. Timers are ordered by that time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Timer {
    due_at: Millis,
    offset: Offset,
}

impl Timer {
    /// Returns true if the timer's record still waits, and for the same time. Otherwise the timer is stale.
    fn is_current(&self, state: &DeliveryState) -> bool {
        let failed = state.failed_records.get(self.offset);
        failed.is_some_and(|failed| !failed.released && failed.due_at().unwrap_or(0) == self.due_at)
    }
}

fn error_bytes(failed: &FailedRecord) -> usize {
    if failed.error.is_empty() { 0 } else { failed.error.len() + ERROR_OVERHEAD_BYTES }
}

impl Waits {
    /// Indexes a failed record. `ticket` is the commit that stores it, which its dead letter would have to wait for.
    pub fn add(&mut self, offset: Offset, failed: &FailedRecord, ticket: Ticket) {
        self.error_bytes += error_bytes(failed);
        if failed.wait == Wait::Held {
            self.held.insert(offset);
        }
        if failed.released {
            self.released.insert(offset);
            return;
        }
        match failed.wait {
            Wait::Held => {
                if let Some(due_at) = failed.due_at() {
                    self.timers.push(Reverse(Timer { due_at, offset }));
                }
            }
            Wait::DeadLetter => {
                self.for_dead_letter.insert(offset);
                self.dead_letter_queue.push_back(AwaitingCommit { ticket, item: offset });
            }
            Wait::Delayed => {
                self.delayed.insert(offset);
                self.timers.push(Reverse(Timer { due_at: failed.due_at().unwrap_or(0), offset }));
                if failed.early_try != EarlyTry::Never {
                    self.may_probe.insert(offset);
                }
                if failed.early_try == EarlyTry::Owed {
                    self.owed_early_try.insert(offset);
                }
            }
        }
    }

    /// Removes a record from every set. Its timer and its entry in the queue of dead letters are left to go stale.
    pub fn remove(&mut self, offset: Offset, failed: &FailedRecord) {
        self.error_bytes -= error_bytes(failed);
        self.end_delay(offset);
        for set in [&mut self.due, &mut self.released, &mut self.for_dead_letter, &mut self.held, &mut self.trimmed] {
            set.remove(offset);
        }
    }

    /// Removes a record from `delayed` and from its subsets.
    fn end_delay(&mut self, offset: Offset) {
        for set in [&mut self.delayed, &mut self.may_probe, &mut self.owed_early_try, &mut self.may_try_early] {
            set.remove(offset);
        }
    }

    /// Lets the records that were owed an early try at the end of the outage have it.
    pub fn end_outage(&mut self) {
        self.may_try_early |= std::mem::take(&mut self.owed_early_try);
    }

    /// Makes the records that have not yet had their early try from the last outage wait for the end of this one.
    pub fn begin_outage(&mut self) {
        self.owed_early_try |= std::mem::take(&mut self.may_try_early);
    }

    /// Returns the time of the earliest timer, which may be stale.
    pub fn next_timer(&self) -> Option<Millis> {
        self.timers.peek().map(|Reverse(timer)| timer.due_at)
    }

    /// Moves the records whose time has come to `due`.
    pub fn run_timers(&mut self, now: Millis, state: &DeliveryState) {
        while let Some(&Reverse(timer)) = self.timers.peek()
            && timer.due_at <= now
        {
            self.timers.pop();
            if timer.is_current(state) && !self.for_dead_letter.contains(timer.offset) {
                self.end_delay(timer.offset);
                self.due.insert(timer.offset);
            }
        }
        self.drop_stale_timers(state);
    }

    /// Frees the memory of stale timers, once there are a quarter more timers than failed records, or no such records.
    fn drop_stale_timers(&mut self, state: &DeliveryState) {
        let max_timers = state.failed_records.len() / 4 * 5 + SPARE_TIMERS;
        if self.timers.len() > max_timers || state.failed_records.is_empty() {
            self.timers.retain(|Reverse(timer)| timer.is_current(state));
            self.timers.shrink_to_fit();
        }
    }
}

/// A position that goes round and round a set of offsets, so that no offset waits for ever behind lower ones.
#[derive(Default)]
pub struct RoundRobin {
    next: Offset,
}

impl RoundRobin {
    /// Returns up to `limit` offsets that follow the last ones taken, or the lowest ones if none follows. They are
    /// neighbours in the set, so they take few reads.
    pub fn take(&mut self, offsets: &Offsets, limit: u64) -> Vec<Offset> {
        let has_more = offsets.max().is_some_and(|highest| highest >= self.next);
        let from = if has_more { self.next } else { 0 };
        let taken = Vec::from_iter(offsets::starting_at(offsets, from).take(limit as usize));
        if let Some(last) = taken.last() {
            self.next = last + 1;
        }
        taken
    }
}
