//! Accounts for records that retention has *trimmed* from the log before they were finished.
//!
//! Most such records are *written off*: they are counted as lost, and finished. But a key that was waiting behind a
//! failed record must not go on as if nothing were missing. So that record stays unfinished and held, although the log
//! no longer has it, until an operator frees the key.

use weirgate_api::NO_KEY_ID;
use weirgate_ids::Offset;

use super::Dispatcher;
use crate::Set;
use crate::offsets::{self, Offsets};
use crate::state::Wait;

impl Dispatcher {
    /// Returns how many unfinished records have been trimmed, and are not yet written off or held. Records that are in
    /// memory or with a reader do not count, because they can still run.
    pub(super) fn trimmed_count(&self) -> u64 {
        let start = self.bounds.start;
        if start <= self.state.head.floor {
            return 0;
        }
        let parked = self.state.parked.range_cardinality(..start) - self.work.waits.trimmed.len();
        self.work.scan.count_below(start) + parked + self.work.unordered.unread.range_cardinality(..start)
    }

    /// Returns how many offsets the group has lost in this partition, written off or not. Lost dead letters that were
    /// never redriven are counted apart.
    pub(super) fn lost_count(&self) -> u64 {
        self.state.head.lost + self.trimmed_count() + self.work.waits.trimmed.len()
    }

    /// Writes off the records that [`Self::trimmed_count`] counts, except for failed records that have a key and are
    /// not becoming dead letters. Those are held.
    pub(super) fn write_off_trimmed(&mut self) {
        let start = self.bounds.start;
        let unread = offsets::within(&self.work.unordered.unread, 0..start);
        self.work.unordered.unread -= &unread;
        let parked = offsets::within(&self.state.parked, 0..start) - &self.work.waits.trimmed;
        let never_read = self.work.scan.advance_to(start);
        let mut lost = never_read | parked | unread;

        let waits = &self.work.waits;
        let lost_failures = (&waits.delayed | &waits.due | &waits.released | &waits.held) & &lost;
        for offset in lost_failures {
            let is_held = self.hold_trimmed(offset);
            if is_held {
                lost.remove(offset);
            }
        }
        self.state.head.lost += lost.len();
        self.finish_without_running(&lost);
        self.work.keys.advance_backlogs(&mut self.state, 0..start, &Set::default());
    }

    /// Holds the key of a failed record that has been trimmed. Returns false if the record has no key to hold.
    fn hold_trimmed(&mut self, offset: Offset) -> bool {
        let Some(failed) = self.state.failed_records.get(offset).cloned() else { return false };
        if failed.key == NO_KEY_ID {
            return false;
        }
        if !self.state.parked.contains(offset) {
            self.work.keys.park_one(&mut self.state, failed.key, offset);
        }
        // If the key's whole backlog has been trimmed, only this record will be left of it.
        if let Some(backlog) = self.state.backlogs.get_mut(failed.key)
            && backlog.last < self.bounds.start
        {
            backlog.count = 1;
        }
        self.set_failed(offset, failed.waiting_for(Wait::Held, None));
        self.work.waits.trimmed.insert(offset);
        true
    }

    /// Returns true if the record is parked and the log no longer has it, so it can never run or become a dead letter.
    pub(super) fn is_trimmed(&self, offset: Offset) -> bool {
        offset < self.bounds.start && self.state.parked.contains(offset)
    }

    /// Writes off a failed record that has been trimmed, so that its key goes on without it.
    pub(super) fn write_off_failed(&mut self, offset: Offset) {
        self.state.head.lost += 1;
        self.finish_without_running(&Offsets::from([offset]));
    }

    /// Returns the error that the status shows for a key whose failed record, at `offset`, has been trimmed.
    pub(super) fn describe_loss(&self, offset: Offset, error: &str) -> String {
        format!(
            "retention removed this key's records from offset {offset} to before {}, so they are lost; \
             `weirgate group retry` or `skip` lets the key go on without them. Its last error was: {error}",
            self.bounds.start
        )
    }
}
