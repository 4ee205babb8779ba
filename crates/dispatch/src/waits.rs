//! Sorts the failed records by what they wait for, so that nothing has to look at all of them.
//! All of it is derived from the ledger's troubles.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::offsets::{self, Offsets};
use crate::state::{DeliveryState, EarlyTry, FailedRecord, Wait};
use crate::{Millis, Ticket};

/// About what an error takes in memory, beyond its text.
const ERROR_OVERHEAD: usize = 16;

#[derive(Default)]
pub struct Waits {
    /// Every failed record is in one of these four, or is held.
    pub delayed: Offsets,
    pub due: Offsets,
    pub released: Offsets,
    pub for_dead_letter: Offsets,
    /// Those that wait for an operator. One that is tried unaided is also in `due` or `released` meanwhile.
    pub held: Offsets,
    /// Of the held ones, those that retention has removed. They stay only to hold their keys.
    pub gone: Offsets,
    /// Of the delayed ones: those that may be probes, those that are owed a try when the outage ends, and those whose
    /// outage has ended.
    pub may_probe: Offsets,
    owed: Offsets,
    pub early: Offsets,
    /// The order in which dead letters are written, each once its ticket has counted.
    pub dead_letter_writes: std::collections::VecDeque<(Ticket, u64)>,
    /// Times and offsets. An entry is stale unless its record is still due at that time.
    timers: BinaryHeap<Reverse<(Millis, u64)>>,
    pub error_bytes: usize,
}

fn error_cost(failed: &FailedRecord) -> usize {
    if failed.error.is_empty() { 0 } else { failed.error.len() + ERROR_OVERHEAD }
}

impl Waits {
    pub fn add(&mut self, offset: u64, failed: &FailedRecord, ticket: Ticket) {
        self.error_bytes += error_cost(failed);
        if failed.wait == Wait::Held {
            self.held.insert(offset);
        }
        if failed.released {
            self.released.insert(offset);
            return;
        }
        match failed.wait {
            Wait::Held => self.timers.extend(failed.due().map(|due| Reverse((due, offset)))),
            Wait::DeadLetter => {
                self.for_dead_letter.insert(offset);
                self.dead_letter_writes.push_back((ticket, offset));
            }
            Wait::Delayed => {
                self.delayed.insert(offset);
                self.timers.push(Reverse((failed.due().unwrap_or(0), offset)));
                if failed.early_try != EarlyTry::Never {
                    self.may_probe.insert(offset);
                }
                if failed.early_try == EarlyTry::Owed {
                    self.owed.insert(offset);
                }
            }
        }
    }

    pub fn remove(&mut self, offset: u64, failed: &FailedRecord) {
        self.error_bytes -= error_cost(failed);
        self.end_delay(offset);
        for set in [&mut self.due, &mut self.released, &mut self.for_dead_letter, &mut self.held, &mut self.gone] {
            set.remove(offset);
        }
    }

    fn end_delay(&mut self, offset: u64) {
        for set in [&mut self.delayed, &mut self.may_probe, &mut self.owed, &mut self.early] {
            set.remove(offset);
        }
    }

    /// Those that were owed a try when the outage ended may now have it.
    pub fn end_outage(&mut self) {
        self.early |= std::mem::take(&mut self.owed);
    }

    /// Those whose try has not come yet must wait for this outage's end too.
    pub fn begin_outage(&mut self) {
        self.owed |= std::mem::take(&mut self.early);
    }

    pub fn next_timer(&self) -> Option<Millis> {
        self.timers.peek().map(|Reverse((time, _))| *time)
    }

    /// Moves the records whose time has come to `due`.
    pub fn run_timers(&mut self, now: Millis, state: &DeliveryState) {
        let is_current = |Reverse((time, offset)): &Reverse<(Millis, u64)>| {
            state
                .failed_records
                .get(*offset)
                .is_some_and(|failed| !failed.released && failed.due().unwrap_or(0) == *time)
        };
        while let Some(&timer @ Reverse((time, offset))) = self.timers.peek()
            && time <= now
        {
            self.timers.pop();
            if is_current(&timer) && !self.for_dead_letter.contains(offset) {
                self.end_delay(offset);
                self.due.insert(offset);
            }
        }
        if self.timers.len() > state.failed_records.len() / 4 * 5 + 64 || state.failed_records.is_empty() {
            self.timers.retain(is_current);
            self.timers.shrink_to_fit();
        }
    }
}

/// Goes round a set of offsets, so that none waits for ever behind lower ones.
#[derive(Default)]
pub struct Round {
    next: u64,
}

impl Round {
    /// Gives the next few, which lie close together and so take few reads.
    pub fn take(&mut self, offsets: &Offsets, most: u64) -> Vec<u64> {
        let from = if offsets.max() < Some(self.next) { 0 } else { self.next };
        let taken = Vec::from_iter(offsets::starting_at(offsets, from).take(most as usize));
        self.next = taken.last().map_or(self.next, |last| last + 1);
        taken
    }
}
