//! Dead letters: having them written, and running them again.

use weirgate_api::{Error, Reason};
use weirgate_record::{Chunk, RecordRef};

use super::Dispatcher;
use crate::action::Purpose;
use crate::ledger::{Trouble, Wait};
use crate::offsets::{self, Offsets};
use crate::{Action, Budget, Burial, Buried, Errand, Fault, Letter, Map, Millis};

/// The most records in one errand.
const BATCH: usize = 1024;
/// The most redriven records that may be unfinished in one partition.
const MAX_REDRIVING: usize = 200_000;
const OWN_ERROR_FOLLOWS: &str = ". Its own error was: ";

impl Dispatcher {
    pub(super) fn awaits_burial(&self, offset: u64) -> bool {
        self.work.waits.for_burial.contains(offset)
    }

    pub(super) fn start_burials(&mut self, now: Millis) {
        if !self.work.errands.can_start(Purpose::Burial, now) {
            return;
        }
        let mut burials = Vec::new();
        while burials.len() < BATCH
            && let Some((_, offset)) =
                self.work.waits.burials.pop_front_if(|(ticket, _)| *ticket <= self.outbox.counted)
        {
            let trouble = self.ledger.troubles.get(offset).filter(|_| self.awaits_burial(offset));
            burials.extend(trouble.map(|trouble| Burial {
                offset,
                attempts: trouble.attempts,
                error: trouble.error.to_string(),
                letter: self.ledger.letters.get(offset).cloned(),
            }));
        }
        if !burials.is_empty() {
            self.work.errands.burials = burials.iter().map(|burial| burial.offset).collect();
            self.outbox.ready.push_back(Action::Bury(self.work.errands.start(Purpose::Burial), burials));
        }
    }

    pub fn handle_buried(&mut self, now: Millis, errand: Errand, result: Result<Buried, Fault>) {
        if !self.work.errands.finish(now, errand, result.as_ref().err().cloned()) {
            return;
        }
        let Buried { written, gone, refused } = result.unwrap_or_default();
        for (offset, cause) in refused {
            self.hold_unburied(offset, &cause);
        }
        let waiting =
            |offsets: Vec<u64>| offsets.into_iter().filter(|offset| self.awaits_burial(*offset)).collect::<Offsets>();
        let (written, gone) = (waiting(written), waiting(gone));
        self.ledger.dead.add(&written);
        self.ledger.head.dead_total += written.len();
        self.ledger.head.lost += gone.len();
        self.finish_waiting(&(written | gone));
        for offset in std::mem::take(&mut self.work.errands.burials).into_iter().rev() {
            if self.awaits_burial(offset) {
                self.work.waits.burials.push_front((0, offset));
            }
        }
    }

    /// Holds a record whose dead letter was refused, so that it keeps no other letter waiting.
    fn hold_unburied(&mut self, offset: u64, cause: &str) {
        let Some(trouble) = self.ledger.troubles.get(offset).filter(|_| self.awaits_burial(offset)) else { return };
        let own_error = trouble.error.rsplit(OWN_ERROR_FOLLOWS).next().unwrap_or_default();
        let error = format!(
            "its dead letter was refused: {cause}. Fix that and run `weirgate group skip`, or add --drop to go on without it{OWN_ERROR_FOLLOWS}{own_error}"
        );
        self.set_trouble(offset, Trouble { error: error.into(), ..trouble.clone() }.waiting(Wait::Held, None));
    }

    /// Gives those of these records whose dead letters must be kept: they have not been redriven, or are being.
    pub fn needed_letters(&self, mut offsets: Vec<u64>) -> Vec<u64> {
        let ledger = &self.ledger;
        offsets.retain(|offset| {
            ledger.awaits_redrive(*offset) || ledger.letters.contains(*offset) || self.awaits_burial(*offset)
        });
        offsets
    }

    /// Gives up to `most` of the records whose dead letters have not been redriven, from the offset `from` on.
    pub fn dead_from(&self, from: u64, most: usize) -> Vec<u64> {
        offsets::starting_at(&self.ledger.dead, from).take(most).collect()
    }

    /// Counts as lost those of these records whose dead letters had not been redriven, and gives their number.
    pub fn lose_letters(&mut self, offsets: Vec<u64>) -> u64 {
        let lost = offsets::from_unsorted(offsets) & &*self.ledger.dead;
        self.ledger.dead.remove(&lost);
        self.ledger.lost_letters.add(&lost);
        lost.len()
    }

    /// Of these dead letters, by their records' first offsets, takes up to `limit` that have not been
    /// redriven, and gives those offsets. With `dry_run` it only says which it would take.
    pub fn redrive(&mut self, letters: Vec<(u64, Letter)>, limit: usize, dry_run: bool) -> Result<Vec<u64>, Error> {
        let mut chosen = Offsets::new();
        let is_new = |(offset, _): &(u64, Letter)| self.ledger.awaits_redrive(*offset) && chosen.insert(*offset);
        let letters: Vec<_> = letters.into_iter().filter(is_new).take(limit).collect();
        let taken: Vec<_> = letters.iter().map(|(offset, _)| *offset).collect();
        if dry_run {
            return Ok(taken);
        }
        if self.ledger.letters.len() + letters.len() > MAX_REDRIVING {
            let message = format!(
                "a partition may have {MAX_REDRIVING} redriven records at a time; let them finish, then redrive the rest"
            );
            return Err(Error::new(Reason::LimitReached, message));
        }
        let redriven = offsets::from_unsorted(taken.clone());
        self.ledger.dead.remove(&redriven);
        self.ledger.lost_letters.remove(&redriven);
        for (offset, letter) in letters {
            self.work.keys.add_letter(self.ledger.head.order(), offset, &letter, self.outbox.ticket());
            self.ledger.letters.insert(offset, Letter { redrive_id: self.ledger.head.dead_total, ..letter });
        }
        Ok(taken)
    }

    pub(super) fn start_fetching_letters(&mut self, now: Millis, budget: Budget) {
        // What fills the memory may be waiting for these very letters.
        let has_room = self.buffered() < 2 * budget.records || self.work.keys.ready() + self.work.loose.ready() == 0;
        if !self.work.errands.can_start(Purpose::Letters, now) || !has_room {
            return;
        }
        let offsets: Vec<_> = std::iter::from_fn(|| self.work.keys.next_wanted_letter()).take(BATCH).collect();
        if !offsets.is_empty() {
            let letters =
                offsets.iter().filter_map(|(_, offset)| Some((*offset, self.ledger.letters.get(*offset)?.clone())));
            self.outbox
                .ready
                .push_back(Action::FetchLetters(self.work.errands.start(Purpose::Letters), letters.collect()));
            self.work.errands.letters = offsets;
        }
    }

    /// Gives each letter's record as it first was, alone in a chunk, or `None` if the letter is gone. One left out is asked for again.
    pub fn handle_letters(&mut self, now: Millis, errand: Errand, result: Result<Vec<(u64, Option<Chunk>)>, Fault>) {
        if !self.work.errands.finish(now, errand, result.as_ref().err().cloned()) {
            return;
        }
        let answers: Map<_, _> = result.unwrap_or_default().into_iter().collect();
        let mut gone = Offsets::new();
        for (key, offset) in std::mem::take(&mut self.work.errands.letters) {
            let answer = answers.get(&offset).map(|chunk| chunk.as_ref()?.records().next());
            let record = answer.flatten().map(|record| RecordRef { offset, ..record });
            self.work.keys.letter_arrived(key, offset, record);
            let is_out = self.seats.all().any(|seat| seat.runs.contains_key(&offset));
            if matches!(answer, Some(None)) && !is_out && self.ledger.letters.contains(offset) {
                gone.insert(offset);
            }
        }
        self.ledger.head.lost += gone.len();
        self.finish_waiting(&gone);
    }
}
