//! Has dead letters written, and keeps track of those that have not been redriven.
//!
//! A record is finished only after its dead letter has been written. Until then it stays a failed record, and blocks
//! its key.

use weirgate_ids::Offset;

use super::Dispatcher;
use crate::action::IoKind;
use crate::offsets::{self, Offsets};
use crate::state::{FailedRecord, Wait};
use crate::{Action, AwaitingCommit, DeadLetterResults, DeadLetterWrite, IoFailure, IoToken, Millis};

/// The most dead letters in one I/O request.
const MAX_WRITES_PER_REQUEST: usize = 1024;
/// In the error of a record whose dead letter was refused, this comes before the error that the record failed with.
const OWN_ERROR_FOLLOWS: &str = ". Its own error was: ";

impl Dispatcher {
    /// Returns true if the record is waiting for its dead letter to be written.
    pub(super) fn awaits_dead_letter(&self, offset: Offset) -> bool {
        self.work.waits.for_dead_letter.contains(offset)
    }

    /// Asks the node to write the next dead letters whose failures are committed, unless a write is under way.
    pub(super) fn start_writing_dead_letters(&mut self, now: Millis) {
        if !self.work.io.can_start(IoKind::DeadLetters, now) {
            return;
        }
        let committed = self.outbox.committed;
        let mut writes = Vec::new();
        while writes.len() < MAX_WRITES_PER_REQUEST
            && let Some(entry) = self.work.waits.dead_letter_queue.pop_front_if(|entry| entry.ticket <= committed)
        {
            let offset = entry.item;
            if self.awaits_dead_letter(offset)
                && let Some(failed) = self.state.failed_records.get(offset)
            {
                writes.push(DeadLetterWrite {
                    offset,
                    attempts: failed.attempts,
                    error: failed.error.to_string(),
                    redrive: self.state.redrives.get(offset).cloned(),
                });
            }
        }
        if !writes.is_empty() {
            self.work.io.dead_letters = writes.iter().map(|write| write.offset).collect();
            let token = self.work.io.start(IoKind::DeadLetters);
            self.outbox.push(Action::WriteDeadLetters(token, writes));
        }
    }

    /// Takes the result of an [`Action::WriteDeadLetters`]. Records that were written or are gone are finished, those
    /// that were refused are held, and the rest will be asked for again.
    pub fn handle_dead_letters_written(
        &mut self,
        now: Millis,
        token: IoToken,
        result: Result<DeadLetterResults, IoFailure>,
    ) {
        if !self.work.io.is_current(token) {
            return;
        }
        self.work.io.finish(now, token.kind, result.as_ref().err().cloned());
        let DeadLetterResults { written, gone, refused } = result.unwrap_or_default();
        for (offset, cause) in refused {
            self.hold_after_refusal(offset, &cause);
        }
        let written = self.still_awaiting_dead_letters(written);
        let gone = self.still_awaiting_dead_letters(gone);
        self.state.dead.add(&written);
        self.state.head.dead_total += written.len();
        self.state.head.lost += gone.len();
        self.finish_without_running(&(written | gone));

        // The rest go back to the front of the queue, in their order. Their failures are committed already.
        let requested = std::mem::take(&mut self.work.io.dead_letters);
        for offset in requested.into_iter().rev() {
            if self.awaits_dead_letter(offset) {
                self.work.waits.dead_letter_queue.push_front(AwaitingCommit { ticket: 0, item: offset });
            }
        }
    }

    /// Returns those of `offsets` that still wait for their dead letters. Others were finished while the write ran.
    fn still_awaiting_dead_letters(&self, offsets: Vec<Offset>) -> Offsets {
        offsets.into_iter().filter(|offset| self.awaits_dead_letter(*offset)).collect()
    }

    /// Holds a record whose dead letter was refused, so that it keeps no other dead letter waiting.
    fn hold_after_refusal(&mut self, offset: Offset, cause: &str) {
        if !self.awaits_dead_letter(offset) {
            return;
        }
        let Some(failed) = self.state.failed_records.get(offset) else { return };
        // Leave out the text of any earlier refusal, so that the error does not grow with each one.
        let own_error = failed.error.rsplit(OWN_ERROR_FOLLOWS).next().unwrap_or_default();
        let error = format!(
            "its dead letter was refused: {cause}. Fix that and run `weirgate group skip`, or add --drop to go on \
             without it{OWN_ERROR_FOLLOWS}{own_error}"
        );
        let refused = FailedRecord { error: error.into(), ..failed.clone() };
        self.set_failed(offset, refused.waiting_for(Wait::Held, None));
    }

    /// Returns those of these records whose dead letters must be kept: the record has not been redriven, is running
    /// again from its dead letter, or is still having that written.
    pub fn needed_dead_letters(&self, mut offsets: Vec<Offset>) -> Vec<Offset> {
        let state = &self.state;
        offsets.retain(|offset| {
            state.awaits_redrive(*offset) || state.redrives.contains(*offset) || self.awaits_dead_letter(*offset)
        });
        offsets
    }

    /// Returns up to `limit` of the records whose dead letters have not been redriven, from the offset `from` on.
    pub fn dead_from(&self, from: Offset, limit: usize) -> Vec<Offset> {
        offsets::starting_at(&self.state.dead, from).take(limit).collect()
    }

    /// Notes that the dead letters of these records have been removed from their stream. Those that had not been
    /// redriven now count as lost. Returns how many those are.
    pub fn lose_dead_letters(&mut self, offsets: Vec<Offset>) -> u64 {
        let lost = offsets::from_unsorted(offsets) & &*self.state.dead;
        self.state.dead.remove(&lost);
        self.state.lost_dead_letters.add(&lost);
        lost.len()
    }
}
