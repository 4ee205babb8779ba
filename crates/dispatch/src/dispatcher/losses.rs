//! Records that retention removed before they were finished.
//!
//! A key that was waiting at the loss must not go on as if nothing were missing. So its failed record stays
//! unfinished and held, though it is gone from the log, until an operator frees the key.

use weirgate_api::NO_KEY_ID;

use super::Dispatcher;
use crate::Set;
use crate::offsets::{self, Offsets};
use crate::state::Wait;

impl Dispatcher {
    /// How many unfinished records that are not in memory the log has dropped, and that have not been written off.
    pub(super) fn overtaken(&self) -> u64 {
        let start = self.bounds.start;
        if start <= self.state.head.floor {
            return 0;
        }
        let parked = self.state.parked.range_cardinality(..start) - self.work.waits.gone.len();
        self.work.scan.count_below(start) + parked + self.work.unordered.unread.range_cardinality(..start)
    }

    /// How many offsets the group has lost in this partition, apart from dead letters.
    pub(super) fn lost(&self) -> u64 {
        self.state.head.lost + self.overtaken() + self.work.waits.gone.len()
    }

    pub(super) fn write_off_overtaken(&mut self) {
        let start = self.bounds.start;
        let unread = offsets::within(&self.work.unordered.unread, 0..start);
        self.work.unordered.unread -= &unread;
        let parked = offsets::within(&self.state.parked, 0..start) - &self.work.waits.gone;
        let mut lost = self.work.scan.pass(start) | parked | unread;
        let waits = &self.work.waits;
        for offset in (&waits.delayed | &waits.due | &waits.released | &waits.held) & &lost {
            if self.hold_for_loss(offset) {
                lost.remove(offset);
            }
        }
        self.state.head.lost += lost.len();
        self.finish_waiting(&lost);
        self.work.keys.advance_backlogs(&mut self.state, 0..start, &Set::default());
    }

    /// Holds the key of a failed record that is gone. False if it has no key to hold.
    fn hold_for_loss(&mut self, offset: u64) -> bool {
        let Some(failed) = self.state.failed_records.get(offset).cloned() else { return false };
        if failed.key == NO_KEY_ID {
            return false;
        }
        if !self.state.parked.contains(offset) {
            self.work.keys.park_one(&mut self.state, failed.key, offset);
        }
        if let Some(backlog) = self.state.backlogs.get_mut(failed.key).filter(|it| it.last < self.bounds.start) {
            backlog.count = 1;
        }
        self.set_failed(offset, failed.waiting(Wait::Held, None));
        self.work.waits.gone.insert(offset);
        true
    }

    /// Whether the record can never run or become a dead letter, because the log no longer has it.
    pub(super) fn is_gone(&self, offset: u64) -> bool {
        offset < self.bounds.start && self.state.parked.contains(offset)
    }

    /// Lets a key go on without a record that is gone.
    pub(super) fn give_up(&mut self, offset: u64) {
        self.state.head.lost += 1;
        self.finish_waiting(&Offsets::from([offset]));
    }

    /// Says what the key of a record that is gone has lost.
    pub(super) fn describe_loss(&self, offset: u64, error: &str) -> String {
        format!(
            "retention removed this key's records from offset {offset} to before {}, so they are lost; \
             `weirgate group retry` or `skip` lets the key go on without them. Its last error was: {error}",
            self.bounds.start
        )
    }
}
