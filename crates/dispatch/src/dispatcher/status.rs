//! Says how far a partition is, and what holds it up.

use std::cmp::Reverse;

use weirgate_api::text::{count, duration};
use weirgate_api::{Condition, GroupPartition, KeyState, KeyStatus, NO_KEY_ID, OnLoss, Order, Progress};

use super::Dispatcher;
use crate::KeyId;
use crate::action::Purpose;
use crate::group_wide::OUTAGE_FAILURES;
use crate::ledger::Wait;
use crate::offsets::Offsets;
use crate::seats::Phase;
use crate::{Fault, Letter, Millis, Set};

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Status {
    pub partition: GroupPartition,
    /// Their keys are not filled in: the node reads those from the log, or from the letter.
    pub top_keys: Vec<(KeyStatus, Option<Letter>)>,
    pub last_error: Option<(Millis, String)>,
    /// Whether some record that can run has yet to end its first attempt.
    pub has_untried: bool,
    /// The unfinished records that have failed, and are not held.
    pub failing: u64,
    /// Whether a reader may still be running records from before a seek.
    pub has_revoked_seats: bool,
}

impl Status {
    /// Held keys first, then delayed ones, and among equals those with the most behind them.
    pub fn rank(key: &KeyStatus) -> impl Ord + use<> {
        (key.state, Reverse(key.waiting), key.partition, key.offset)
    }
}

impl Dispatcher {
    /// Unless `top_keys` are asked for, the time that this takes does not grow with the keys that wait.
    pub fn status(&self, now: Millis, partition: u32, top_keys: usize) -> Status {
        let (head, ledger, waits) = (&self.ledger.head, &self.ledger, &self.work.waits);
        let held = self.held();
        let held_keys = self.held_keys_in_memory(&held);
        let free_keys = || self.work.keys.iter().filter(|(id, _)| !held_keys.contains(id)).map(|(_, key)| key);
        let (lag, active_runs) = (self.unfinished(), self.active_runs());
        let runnable = lag.saturating_sub(self.stuck());
        let progress = Progress {
            lag,
            runnable,
            runnable_keys: match self.settings.order {
                Order::None => runnable,
                _ => (active_runs + waits.due.len()).max(1).min(runnable),
            },
            running: self.seats.all().map(|seat| seat.held()).sum(),
            delayed: waits.delayed.len(),
            held: held.len(),
            dead: ledger.dead.len(),
            lost: self.lost() + ledger.lost_letters.len(),
            dropped: head.dropped,
            dead_total: head.dead_total,
            redriven: ledger.letters.len() as u64,
            redriving: free_keys().map(|key| key.letters()).sum(),
            succeeded: head.succeeded,
            at_risk: 0,
        };
        let (condition, reason) = self.condition(now);
        Status {
            partition: GroupPartition {
                partition,
                floor: head.floor,
                end: self.end(),
                drained_to: self.drained_to(&held, &held_keys),
                progress: Some(progress),
                condition: condition.into(),
                reason,
                may_pass: self.read_failure().is_some_and(|fault| fault.may_pass),
                failed_probes: self.work.outage.free_failures,
                grantable: self.grantable_soon(),
                ..GroupPartition::default()
            },
            top_keys: if top_keys > 0 { self.top_keys(now, partition, top_keys, &held) } else { Vec::new() },
            last_error: self.burial_failure().map(|failure| (now, failure)).or_else(|| self.last_error.clone()),
            has_untried: self.has_more_to_scan() || active_runs > waits.released.len(),
            failing: ledger.troubles.len() as u64 - held.len(),
            has_revoked_seats: self.seats.any_in(Phase::Revoked),
        }
    }

    /// How many keys, and records with no order, are running or could be.
    fn active_runs(&self) -> u64 {
        let keys = self.work.keys.iter().filter(|(_, key)| key.is_runnable()).count() as u64;
        keys + self.work.loose.runnable() + self.seats.all().map(|seat| seat.loose.len()).sum::<u64>()
    }

    /// How many unfinished records are known to be held, delayed, or behind one that is.
    fn stuck(&self) -> u64 {
        let (keys, waits) = (&self.work.keys, &self.work.waits);
        let due = waits.due.difference_len(&waits.held);
        if self.settings.order == Order::Partition {
            let is_stuck = !waits.held.is_empty() || self.ledger.troubles.len() as u64 > waits.released.len() + due;
            return if is_stuck { self.unfinished() } else { 0 };
        }
        let backlogs = keys.flowing().iter().filter_map(|id| self.ledger.backlogs.get(*id));
        let parked = self.ledger.parked.len().saturating_sub(backlogs.map(|backlog| backlog.count).sum());
        let letters: u64 = keys.iter().filter(|(_, key)| key.is_blocked()).map(|(_, key)| key.letters()).sum();
        let tried_while_held =
            (&waits.held & &waits.released).into_iter().filter_map(|at| self.ledger.troubles.get(at));
        let behind_those: u64 = tried_while_held.map(|trouble| 1 + self.behind(trouble.key)).sum();
        (parked + letters + behind_those).saturating_sub(due)
    }

    /// The group needs no record before this.
    pub fn position(&self) -> u64 {
        self.ledger.head.floor.min(self.ledger.head.shrunk_to.unwrap_or(u64::MAX))
    }

    /// How many offsets are finished, and how many there are.
    pub fn headway(&self) -> (u64, u64) {
        (self.ledger.head.floor + self.ledger.finished.len(), self.end())
    }

    /// How many unfinished records the log still has before `offset`.
    pub fn unfinished_before(&self, offset: u64) -> u64 {
        let from = self.ledger.head.floor.max(self.bounds.start).min(offset);
        offset - from - self.ledger.finished.range_cardinality(from..offset)
    }

    fn unfinished(&self) -> u64 {
        self.end().saturating_sub(self.ledger.head.floor + self.ledger.finished.len())
            + self.ledger.letters.len() as u64
    }

    fn grantable_soon(&self) -> u64 {
        let work = &self.work;
        let is_sweeping =
            work.errands.failure(Purpose::Sweep).is_none() && (work.keys.is_hungry() || work.loose.oldest().is_some());
        // Keys that wait for a commit to count have records in memory, though they are not ready.
        (work.keys.ready() + work.loose.ready() + self.backlog_for_ranges())
            .max((is_sweeping || self.buffered() > 0).into())
    }

    pub(super) fn burial_failure(&self) -> Option<String> {
        let fault = self.work.errands.failure(Purpose::Burial)?;
        Some(format!("a dead letter cannot be written: {}", fault.cause))
    }

    /// The records that show as held. While dead letters cannot be written, those that wait for one do too.
    fn held(&self) -> Offsets {
        let waits = &self.work.waits;
        match self.work.errands.failure(Purpose::Burial) {
            Some(_) => &waits.held | &waits.for_burial,
            None => waits.held.clone(),
        }
    }

    /// The keys of held records, apart from dormant ones. A held key is in memory only while it is being tried, or if
    /// it has a redriven record.
    fn held_keys_in_memory(&self, held: &Offsets) -> Set<KeyId> {
        let candidates = if self.ledger.letters.is_empty() { held & &self.work.waits.released } else { held.clone() };
        let keys = candidates.into_iter().filter_map(|offset| Some(self.ledger.troubles.get(offset)?.key));
        keys.filter(|id| self.work.keys.get(*id).is_some()).collect()
    }

    /// How many records are known to be behind the first of a key.
    fn behind(&self, id: KeyId) -> u64 {
        let parked = self.ledger.backlogs.get(id).map_or(0, |backlog| backlog.count);
        let known = parked + self.work.keys.get(id).map_or(0, |key| key.in_memory() + key.letters());
        if self.settings.order == Order::Partition { self.unfinished() } else { known }.saturating_sub(1)
    }

    fn drained_to(&self, held: &Offsets, held_keys: &Set<KeyId>) -> u64 {
        let (work, ledger) = (&self.work, &self.ledger);
        if self.settings.order == Order::Partition && !held.is_empty() {
            return self.end();
        }
        let queued = work.keys.iter().filter(|(id, _)| !held_keys.contains(id)).filter_map(|(_, key)| key.first());
        let flowing = work.keys.flowing().iter().filter(|id| !held_keys.contains(id));
        let parked = flowing.filter_map(|id| Some(ledger.backlogs.get(*id)?.from));
        let is_free = |offset: &u64| {
            !held.contains(*offset) && ledger.troubles.get(*offset).is_some_and(|it| !held_keys.contains(&it.key))
        };
        let waits = &work.waits;
        let failed = [&waits.delayed, &waits.due, &waits.released, &waits.for_burial];
        let failed = failed.into_iter().filter_map(|offsets| offsets.iter().find(is_free));
        let loose = self.seats.all().filter_map(|seat| seat.loose.min()).chain(work.loose.oldest());
        queued.chain(parked).chain(failed).chain(loose).fold(work.scan.position(), u64::min).max(ledger.head.floor)
    }

    fn read_failure(&self) -> Option<&Fault> {
        let reads = [Purpose::Bounds, Purpose::Scan, Purpose::Sweep, Purpose::Letters];
        reads.into_iter().find_map(|purpose| self.work.errands.failure(purpose))
    }

    fn condition(&self, now: Millis) -> (Condition, String) {
        let is_at_budget = self.work.at_key_budget && self.work.scan.frontier() < self.end();
        let is_retrying = self.ledger.troubles.len() as u64 > self.work.waits.held.len();
        if let Some(end) = self.ledger.head.shrunk_to {
            let reason = format!(
                "the log went back to offset {end}, behind records that the group had read; choose where to go on with `weirgate group seek`"
            );
            (Condition::Stopped, reason)
        } else if self.settings.on_loss == OnLoss::Stop && self.overtaken() > 0 {
            let reason = format!(
                "{} were removed before they were finished; go on with `weirgate group seek`, or with `weirgate group set --on-loss continue`",
                count(self.overtaken(), "offset")
            );
            (Condition::Stopped, reason)
        } else if let Some(fault) = self.read_failure() {
            (Condition::ReadError, fault.cause.clone())
        } else if self.waits_for_old_seats() {
            let old = self.seats.all().filter(|seat| matches!(seat.phase, Phase::Inherited | Phase::Revoked));
            let left = old.map(|seat| seat.expires.saturating_sub(now)).max().unwrap_or(0).next_multiple_of(1000);
            (
                Condition::Waiting,
                format!("an earlier reader may still be running records; its lease ends within {}", duration(left)),
            )
        } else if self.work.outage.is_on() && is_retrying {
            let reason = format!(
                "{OUTAGE_FAILURES} or more records failed with no success between, so failures use up no attempts until one succeeds"
            );
            (Condition::Outage, reason)
        } else if is_at_budget {
            let waiting = count(self.ledger.troubles.len().max(self.ledger.backlogs.len()) as u64, "key");
            (
                Condition::KeyBudget,
                format!("{waiting} wait, which fills the memory for keys; reading resumes as they go on"),
            )
        } else {
            (Condition::Ok, String::new())
        }
    }

    fn top_keys(&self, now: Millis, partition: u32, limit: usize, held: &Offsets) -> Vec<(KeyStatus, Option<Letter>)> {
        let status = |offset, id, state: KeyState| KeyStatus {
            partition,
            offset,
            state: state.into(),
            waiting: if id == NO_KEY_ID { 0 } else { self.behind(id) },
            ..KeyStatus::default()
        };
        let failed = self.ledger.troubles.iter().filter_map(|(offset, trouble)| match trouble.wait {
            _ if held.contains(offset) => Some(status(offset, trouble.key, KeyState::Held)),
            Wait::Delayed if !trouble.released => Some(status(offset, trouble.key, KeyState::Delayed)),
            _ => None,
        });
        let running = self.work.keys.iter().filter(|(_, key)| key.is_running()).filter_map(|(id, key)| {
            Some(status(key.first().filter(|first| !held.contains(*first))?, id, KeyState::Running))
        });

        let mut keys = Vec::new();
        for key in failed.chain(running) {
            keys.push(key);
            if keys.len() > 2 * limit + 1000 {
                keys.select_nth_unstable_by_key(limit, Status::rank);
                keys.truncate(limit);
            }
        }
        keys.sort_unstable_by_key(Status::rank);
        let with_letter = |key: KeyStatus| {
            let letter = self.ledger.letters.get(key.offset).cloned();
            (self.explain(now, key), letter)
        };
        keys.into_iter().take(limit).map(with_letter).collect()
    }

    /// Adds what is known of a key's failures.
    fn explain(&self, now: Millis, key: KeyStatus) -> KeyStatus {
        let Some(trouble) = self.ledger.troubles.get(key.offset) else { return key };
        let error = match self.burial_failure() {
            Some(failure) if trouble.wait == Wait::Burial => failure,
            _ if self.work.waits.gone.contains(key.offset) => self.describe_loss(key.offset, &trouble.error),
            _ => trouble.error.to_string(),
        };
        let retry_in_ms = trouble.due().filter(|_| !trouble.released).map(|due| due.saturating_sub(now));
        KeyStatus { attempt: trouble.attempts, retry_in_ms, error, ..key }
    }
}
