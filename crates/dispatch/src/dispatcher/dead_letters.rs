//! Dead letters: having them written, and running them again.

use weirgate_api::{Error, Reason};
use weirgate_record::{Chunk, RecordRef};

use super::Dispatcher;
use crate::action::IoKind;
use crate::offsets::{self, Offsets};
use crate::state::{FailedRecord, Wait};
use crate::{Action, Budget, DeadLetterResults, DeadLetterWrite, IoFailure, IoToken, Map, Millis, Redrive};

/// The most records in one errand.
const BATCH: usize = 1024;
/// The most redriven records that may be unfinished in one partition.
const MAX_REDRIVING: usize = 200_000;
const OWN_ERROR_FOLLOWS: &str = ". Its own error was: ";

impl Dispatcher {
    pub(super) fn awaits_dead_letter(&self, offset: u64) -> bool {
        self.work.waits.for_dead_letter.contains(offset)
    }

    pub(super) fn start_writing_dead_letters(&mut self, now: Millis) {
        if !self.work.io.can_start(IoKind::DeadLetters, now) {
            return;
        }
        let mut dead_letter_writes = Vec::new();
        while dead_letter_writes.len() < BATCH
            && let Some((_, offset)) =
                self.work.waits.dead_letter_writes.pop_front_if(|(ticket, _)| *ticket <= self.outbox.committed)
        {
            let failed = self.state.failed_records.get(offset).filter(|_| self.awaits_dead_letter(offset));
            dead_letter_writes.extend(failed.map(|failed| DeadLetterWrite {
                offset,
                attempts: failed.attempts,
                error: failed.error.to_string(),
                redrive: self.state.redrives.get(offset).cloned(),
            }));
        }
        if !dead_letter_writes.is_empty() {
            self.work.io.dead_letter_writes = dead_letter_writes.iter().map(|write| write.offset).collect();
            self.outbox
                .ready
                .push_back(Action::WriteDeadLetters(self.work.io.start(IoKind::DeadLetters), dead_letter_writes));
        }
    }

    pub fn handle_dead_letters_written(
        &mut self,
        now: Millis,
        token: IoToken,
        result: Result<DeadLetterResults, IoFailure>,
    ) {
        if !self.work.io.finish(now, token, result.as_ref().err().cloned()) {
            return;
        }
        let DeadLetterResults { written, gone, refused } = result.unwrap_or_default();
        for (offset, cause) in refused {
            self.hold_after_refusal(offset, &cause);
        }
        let waiting = |offsets: Vec<u64>| {
            offsets.into_iter().filter(|offset| self.awaits_dead_letter(*offset)).collect::<Offsets>()
        };
        let (written, gone) = (waiting(written), waiting(gone));
        self.state.dead.add(&written);
        self.state.head.dead_total += written.len();
        self.state.head.lost += gone.len();
        self.finish_waiting(&(written | gone));
        for offset in std::mem::take(&mut self.work.io.dead_letter_writes).into_iter().rev() {
            if self.awaits_dead_letter(offset) {
                self.work.waits.dead_letter_writes.push_front((0, offset));
            }
        }
    }

    /// Holds a record whose dead letter was refused, so that it keeps no other letter waiting.
    fn hold_after_refusal(&mut self, offset: u64, cause: &str) {
        let Some(failed) = self.state.failed_records.get(offset).filter(|_| self.awaits_dead_letter(offset)) else {
            return;
        };
        let own_error = failed.error.rsplit(OWN_ERROR_FOLLOWS).next().unwrap_or_default();
        let error = format!(
            "its dead letter was refused: {cause}. Fix that and run `weirgate group skip`, or add --drop to go on without it{OWN_ERROR_FOLLOWS}{own_error}"
        );
        self.set_failed(offset, FailedRecord { error: error.into(), ..failed.clone() }.waiting(Wait::Held, None));
    }

    /// Gives those of these records whose dead letters must be kept: they have not been redriven, or are being.
    pub fn needed_dead_letters(&self, mut offsets: Vec<u64>) -> Vec<u64> {
        let state = &self.state;
        offsets.retain(|offset| {
            state.awaits_redrive(*offset) || state.redrives.contains(*offset) || self.awaits_dead_letter(*offset)
        });
        offsets
    }

    /// Gives up to `most` of the records whose dead letters have not been redriven, from the offset `from` on.
    pub fn dead_from(&self, from: u64, most: usize) -> Vec<u64> {
        offsets::starting_at(&self.state.dead, from).take(most).collect()
    }

    /// Counts as lost those of these records whose dead letters had not been redriven, and gives their number.
    pub fn lose_dead_letters(&mut self, offsets: Vec<u64>) -> u64 {
        let lost = offsets::from_unsorted(offsets) & &*self.state.dead;
        self.state.dead.remove(&lost);
        self.state.lost_dead_letters.add(&lost);
        lost.len()
    }

    /// Of these dead letters, by their records' first offsets, takes up to `limit` that have not been
    /// redriven, and gives those offsets. With `dry_run` it only says which it would take.
    pub fn redrive(&mut self, redrives: Vec<(u64, Redrive)>, limit: usize, dry_run: bool) -> Result<Vec<u64>, Error> {
        let mut chosen = Offsets::new();
        let is_new = |(offset, _): &(u64, Redrive)| self.state.awaits_redrive(*offset) && chosen.insert(*offset);
        let redrives: Vec<_> = redrives.into_iter().filter(is_new).take(limit).collect();
        let taken: Vec<_> = redrives.iter().map(|(offset, _)| *offset).collect();
        if dry_run {
            return Ok(taken);
        }
        if self.state.redrives.len() + redrives.len() > MAX_REDRIVING {
            let message = format!(
                "a partition may have {MAX_REDRIVING} redriven records at a time; let them finish, then redrive the rest"
            );
            return Err(Error::new(Reason::LimitReached, message));
        }
        let redriven = offsets::from_unsorted(taken.clone());
        self.state.dead.remove(&redriven);
        self.state.lost_dead_letters.remove(&redriven);
        for (offset, redrive) in redrives {
            self.work.keys.add_redrive(self.state.head.order(), offset, &redrive, self.outbox.ticket());
            self.state.redrives.insert(offset, Redrive { redrive_id: self.state.head.dead_total, ..redrive });
        }
        Ok(taken)
    }

    pub(super) fn start_fetching_redrives(&mut self, now: Millis, budget: Budget) {
        // What fills the memory may be waiting for these very letters.
        let has_room =
            self.buffered() < 2 * budget.records || self.work.keys.ready() + self.work.unordered.ready() == 0;
        if !self.work.io.can_start(IoKind::Redrives, now) || !has_room {
            return;
        }
        let offsets: Vec<_> = std::iter::from_fn(|| self.work.keys.next_wanted_redrive()).take(BATCH).collect();
        if !offsets.is_empty() {
            let redrives =
                offsets.iter().filter_map(|(_, offset)| Some((*offset, self.state.redrives.get(*offset)?.clone())));
            self.outbox
                .ready
                .push_back(Action::FetchRedrives(self.work.io.start(IoKind::Redrives), redrives.collect()));
            self.work.io.redrives = offsets;
        }
    }

    /// Gives each letter's record as it first was, alone in a chunk, or `None` if the letter is gone. One left out is asked for again.
    pub fn handle_redrives_fetched(
        &mut self,
        now: Millis,
        token: IoToken,
        result: Result<Vec<(u64, Option<Chunk>)>, IoFailure>,
    ) {
        if !self.work.io.finish(now, token, result.as_ref().err().cloned()) {
            return;
        }
        let answers: Map<_, _> = result.unwrap_or_default().into_iter().collect();
        let mut gone = Offsets::new();
        for (key, offset) in std::mem::take(&mut self.work.io.redrives) {
            let answer = answers.get(&offset).map(|chunk| chunk.as_ref()?.records().next());
            let record = answer.flatten().map(|record| RecordRef { offset, ..record });
            self.work.keys.redrive_arrived(key, offset, record);
            let is_out = self.seats.all().any(|seat| seat.runs.contains_key(&offset));
            if matches!(answer, Some(None)) && !is_out && self.state.redrives.contains(offset) {
                gone.insert(offset);
            }
        }
        self.state.head.lost += gone.len();
        self.finish_waiting(&gone);
    }
}
