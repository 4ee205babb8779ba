//! Gives dead letters back to the group, and has their records fetched when their keys are free to run them.

use weirgate_api::{Error, Reason};
use weirgate_ids::Offset;
use weirgate_record::{Chunk, RecordRef};

use super::Dispatcher;
use crate::action::IoKind;
use crate::keys::WantedRedrive;
use crate::offsets::{self, Offsets};
use crate::{Action, Budget, IoFailure, IoToken, Map, Millis, Redrive};

/// The most redriven records in one I/O request.
const MAX_FETCHES_PER_REQUEST: usize = 1024;
/// The most redriven records that may be unfinished in one partition.
const MAX_REDRIVING: usize = 200_000;

impl Dispatcher {
    /// Runs up to `limit` of these dead letters again, and returns the offsets of those that it took. Each is given
    /// with its record's original offset. Those that have been redriven already are passed over.
    ///
    /// With `dry_run`, it changes nothing and returns those that it would take. It fails, and takes none, if the
    /// partition would have too many unfinished redriven records.
    pub fn redrive(
        &mut self,
        dead_letters: Vec<(Offset, Redrive)>,
        limit: usize,
        dry_run: bool,
    ) -> Result<Vec<Offset>, Error> {
        let redrives = self.choose_redrives(dead_letters, limit);
        let taken: Vec<_> = redrives.iter().map(|(offset, _)| *offset).collect();
        if dry_run {
            return Ok(taken);
        }
        if self.state.redrives.len() + redrives.len() > MAX_REDRIVING {
            let message = format!(
                "a partition may have {MAX_REDRIVING} redriven records at a time; let them finish, then redrive the \
                 rest"
            );
            return Err(Error::new(Reason::LimitReached, message));
        }
        let redriven = offsets::from_unsorted(taken.clone());
        self.state.dead.remove(&redriven);
        self.state.lost_dead_letters.remove(&redriven);
        // Each new dead letter raises this count, so a record that dies again gets a new id. If a seek has undone an
        // unfinished redrive, the next one may have the same id.
        let redrive_id = self.state.head.dead_total;
        for (offset, redrive) in redrives {
            let ticket = self.outbox.request_commit();
            self.work.keys.add_redrive(self.state.head.order(), offset, &redrive, ticket);
            self.state.redrives.insert(offset, Redrive { redrive_id, ..redrive });
        }
        Ok(taken)
    }

    /// Returns the first `limit` dead letters whose records await a redrive. A crash can have a record's dead letter
    /// written twice, so only the first of each record is chosen.
    fn choose_redrives(&self, dead_letters: Vec<(Offset, Redrive)>, limit: usize) -> Vec<(Offset, Redrive)> {
        let mut chosen = Vec::new();
        let mut chosen_offsets = Offsets::new();
        for (offset, redrive) in dead_letters {
            if chosen.len() == limit {
                break;
            }
            if self.state.awaits_redrive(offset) && !chosen_offsets.contains(offset) {
                chosen_offsets.insert(offset);
                chosen.push((offset, redrive));
            }
        }
        chosen
    }

    /// Asks the node to fetch the redriven records that keys are waiting for, unless a fetch is under way.
    pub(super) fn start_fetching_redrives(&mut self, now: Millis, budget: Budget) {
        // If nothing is ready, fetch even with no room: the records that fill the memory may be waiting behind these.
        let may_fetch = self.has_room_to_sweep(budget) || self.work.ready_runs() == 0;
        if !self.work.io.can_start(IoKind::Redrives, now) || !may_fetch {
            return;
        }
        let wanted: Vec<_> =
            std::iter::from_fn(|| self.work.keys.next_wanted_redrive()).take(MAX_FETCHES_PER_REQUEST).collect();
        if wanted.is_empty() {
            return;
        }
        let locate = |wanted: &WantedRedrive| Some((wanted.offset, self.state.redrives.get(wanted.offset)?.clone()));
        let redrives = wanted.iter().filter_map(locate).collect();
        let token = self.work.io.start(IoKind::Redrives);
        self.outbox.push(Action::FetchRedrives(token, redrives));
        self.work.io.redrives = wanted;
    }

    /// Takes the result of an [`Action::FetchRedrives`].
    ///
    /// For each original offset, the result has a chunk with just that record as it first was, or `None` if its dead
    /// letter is gone. A record that is gone counts as lost. One that the result leaves out is asked for again.
    pub fn handle_redrives_fetched(
        &mut self,
        now: Millis,
        token: IoToken,
        result: Result<Vec<(Offset, Option<Chunk>)>, IoFailure>,
    ) {
        if !self.work.io.is_current(token) {
            return;
        }
        self.work.io.finish(now, token.kind, result.as_ref().err().cloned());
        let answers: Map<_, _> = result.unwrap_or_default().into_iter().collect();
        let mut gone = Offsets::new();
        for WantedRedrive { key, offset } in std::mem::take(&mut self.work.io.redrives) {
            let answer = answers.get(&offset);
            let fetched = answer.and_then(|chunk| chunk.as_ref()?.records().next());
            let record = fetched.map(|record| RecordRef { offset, ..record });
            self.work.keys.handle_redrive_fetched(key, offset, record);

            let is_gone = answer.is_some() && record.is_none();
            let is_out = self.seats.all().any(|seat| seat.runs.contains_key(&offset));
            if is_gone && !is_out && self.state.redrives.contains(offset) {
                gone.insert(offset);
            }
        }
        self.state.head.lost += gone.len();
        self.finish_without_running(&gone);
    }
}
