//! Says how far a partition is, and what holds it up.

use std::cmp::Reverse;

use weirgate_api::text::{count, duration};
use weirgate_api::{Condition, GroupPartition, KeyState, KeyStatus, NO_KEY_ID, OnLoss, Order, Progress};

use super::Dispatcher;
use crate::KeyId;
use crate::action::IoKind;
use crate::group_wide::OUTAGE_FAILURES;
use crate::offsets::Offsets;
use crate::seats::Phase;
use crate::state::Wait;
use crate::{IoFailure, Millis, Redrive, Set};

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Status {
    pub partition: GroupPartition,
    /// Their keys are not filled in: the node reads those from the log, or from the letter.
    pub top_keys: Vec<(KeyStatus, Option<Redrive>)>,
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
        let (head, state, waits) = (&self.state.head, &self.state, &self.work.waits);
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
            dead: state.dead.len(),
            lost: self.lost() + state.lost_dead_letters.len(),
            dropped: head.dropped,
            dead_total: head.dead_total,
            redriven: state.redrives.len() as u64,
            redriving: free_keys().map(|key| key.redrives()).sum(),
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
            last_error: self.dead_letter_failure().map(|failure| (now, failure)).or_else(|| self.last_error.clone()),
            has_untried: self.has_more_to_scan() || active_runs > waits.released.len(),
            failing: state.failed_records.len() as u64 - held.len(),
            has_revoked_seats: self.seats.any_in(Phase::Revoked),
        }
    }

    /// How many keys, and records with no order, are running or could be.
    fn active_runs(&self) -> u64 {
        let keys = self.work.keys.iter().filter(|(_, key)| key.is_runnable()).count() as u64;
        keys + self.work.unordered.runnable() + self.seats.all().map(|seat| seat.unordered.len()).sum::<u64>()
    }

    /// How many unfinished records are known to be held, delayed, or behind one that is.
    fn stuck(&self) -> u64 {
        let (keys, waits) = (&self.work.keys, &self.work.waits);
        let due = waits.due.difference_len(&waits.held);
        if self.settings.order == Order::Partition {
            let is_stuck =
                !waits.held.is_empty() || self.state.failed_records.len() as u64 > waits.released.len() + due;
            return if is_stuck { self.unfinished() } else { 0 };
        }
        let backlogs = keys.flowing().iter().filter_map(|id| self.state.backlogs.get(*id));
        let parked = self.state.parked.len().saturating_sub(backlogs.map(|backlog| backlog.count).sum());
        let redrives: u64 = keys.iter().filter(|(_, key)| key.is_blocked()).map(|(_, key)| key.redrives()).sum();
        let tried_while_held =
            (&waits.held & &waits.released).into_iter().filter_map(|at| self.state.failed_records.get(at));
        let behind_those: u64 = tried_while_held.map(|failed| 1 + self.behind(failed.key)).sum();
        (parked + redrives + behind_those).saturating_sub(due)
    }

    /// The group needs no record before this.
    pub fn position(&self) -> u64 {
        self.state.head.floor.min(self.state.head.shrunk_to.unwrap_or(u64::MAX))
    }

    /// How many offsets are finished, and how many there are.
    pub fn headway(&self) -> (u64, u64) {
        (self.state.head.floor + self.state.finished.len(), self.end())
    }

    /// How many unfinished records the log still has before `offset`.
    pub fn unfinished_before(&self, offset: u64) -> u64 {
        let from = self.state.head.floor.max(self.bounds.start).min(offset);
        offset - from - self.state.finished.range_cardinality(from..offset)
    }

    fn unfinished(&self) -> u64 {
        self.end().saturating_sub(self.state.head.floor + self.state.finished.len()) + self.state.redrives.len() as u64
    }

    fn grantable_soon(&self) -> u64 {
        let work = &self.work;
        let is_sweeping =
            work.io.failure(IoKind::Sweep).is_none() && (work.keys.needs_sweep() || work.unordered.oldest().is_some());
        // Keys that wait for a commit to count have records in memory, though they are not ready.
        (work.keys.ready() + work.unordered.ready() + self.backlog_for_ranges())
            .max((is_sweeping || self.buffered() > 0).into())
    }

    pub(super) fn dead_letter_failure(&self) -> Option<String> {
        let fault = self.work.io.failure(IoKind::DeadLetters)?;
        Some(format!("a dead letter cannot be written: {}", fault.cause))
    }

    /// The records that show as held. While dead letters cannot be written, those that wait for one do too.
    fn held(&self) -> Offsets {
        let waits = &self.work.waits;
        match self.work.io.failure(IoKind::DeadLetters) {
            Some(_) => &waits.held | &waits.for_dead_letter,
            None => waits.held.clone(),
        }
    }

    /// The keys of held records, apart from dormant ones. A held key is in memory only while it is being tried, or if
    /// it has a redriven record.
    fn held_keys_in_memory(&self, held: &Offsets) -> Set<KeyId> {
        let candidates = if self.state.redrives.is_empty() { held & &self.work.waits.released } else { held.clone() };
        let keys = candidates.into_iter().filter_map(|offset| Some(self.state.failed_records.get(offset)?.key));
        keys.filter(|id| self.work.keys.get(*id).is_some()).collect()
    }

    /// How many records are known to be behind the first of a key.
    fn behind(&self, id: KeyId) -> u64 {
        let parked = self.state.backlogs.get(id).map_or(0, |backlog| backlog.count);
        let known = parked + self.work.keys.get(id).map_or(0, |key| key.in_memory() + key.redrives());
        if self.settings.order == Order::Partition { self.unfinished() } else { known }.saturating_sub(1)
    }

    fn drained_to(&self, held: &Offsets, held_keys: &Set<KeyId>) -> u64 {
        let (work, state) = (&self.work, &self.state);
        if self.settings.order == Order::Partition && !held.is_empty() {
            return self.end();
        }
        let queued = work.keys.iter().filter(|(id, _)| !held_keys.contains(id)).filter_map(|(_, key)| key.first());
        let flowing = work.keys.flowing().iter().filter(|id| !held_keys.contains(id));
        let parked = flowing.filter_map(|id| Some(state.backlogs.get(*id)?.from));
        let is_free = |offset: &u64| {
            !held.contains(*offset) && state.failed_records.get(*offset).is_some_and(|it| !held_keys.contains(&it.key))
        };
        let waits = &work.waits;
        let waiting_offsets = [&waits.delayed, &waits.due, &waits.released, &waits.for_dead_letter];
        let waiting_offsets = waiting_offsets.into_iter().filter_map(|offsets| offsets.iter().find(is_free));
        let unordered = self.seats.all().filter_map(|seat| seat.unordered.min()).chain(work.unordered.oldest());
        queued
            .chain(parked)
            .chain(waiting_offsets)
            .chain(unordered)
            .fold(work.scan.position(), u64::min)
            .max(state.head.floor)
    }

    fn read_failure(&self) -> Option<&IoFailure> {
        let reads = [IoKind::Bounds, IoKind::Scan, IoKind::Sweep, IoKind::Redrives];
        reads.into_iter().find_map(|kind| self.work.io.failure(kind))
    }

    fn condition(&self, now: Millis) -> (Condition, String) {
        let is_at_budget = self.work.at_key_budget && self.work.scan.frontier() < self.end();
        let is_retrying = self.state.failed_records.len() as u64 > self.work.waits.held.len();
        if let Some(end) = self.state.head.shrunk_to {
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
            let waiting = count(self.state.failed_records.len().max(self.state.backlogs.len()) as u64, "key");
            (
                Condition::KeyBudget,
                format!("{waiting} wait, which fills the memory for keys; reading resumes as they go on"),
            )
        } else {
            (Condition::Ok, String::new())
        }
    }

    fn top_keys(&self, now: Millis, partition: u32, limit: usize, held: &Offsets) -> Vec<(KeyStatus, Option<Redrive>)> {
        let status = |offset, id, key_state: KeyState| KeyStatus {
            partition,
            offset,
            state: key_state.into(),
            waiting: if id == NO_KEY_ID { 0 } else { self.behind(id) },
            ..KeyStatus::default()
        };
        let waiting = self.state.failed_records.iter().filter_map(|(offset, failed)| match failed.wait {
            _ if held.contains(offset) => Some(status(offset, failed.key, KeyState::Held)),
            Wait::Delayed if !failed.released => Some(status(offset, failed.key, KeyState::Delayed)),
            _ => None,
        });
        let running = self.work.keys.iter().filter(|(_, key)| key.is_running()).filter_map(|(id, key)| {
            Some(status(key.first().filter(|first| !held.contains(*first))?, id, KeyState::Running))
        });

        let mut keys = Vec::new();
        for key in waiting.chain(running) {
            keys.push(key);
            if keys.len() > 2 * limit + 1000 {
                keys.select_nth_unstable_by_key(limit, Status::rank);
                keys.truncate(limit);
            }
        }
        keys.sort_unstable_by_key(Status::rank);
        let with_redrive = |key: KeyStatus| {
            let redrive = self.state.redrives.get(key.offset).cloned();
            (self.explain(now, key), redrive)
        };
        keys.into_iter().take(limit).map(with_redrive).collect()
    }

    /// Adds what is known of a key's failures.
    fn explain(&self, now: Millis, key: KeyStatus) -> KeyStatus {
        let Some(failed) = self.state.failed_records.get(key.offset) else { return key };
        let error = match self.dead_letter_failure() {
            Some(failure) if failed.wait == Wait::DeadLetter => failure,
            _ if self.work.waits.gone.contains(key.offset) => self.describe_loss(key.offset, &failed.error),
            _ => failed.error.to_string(),
        };
        let retry_in_ms = failed.due().filter(|_| !failed.released).map(|due| due.saturating_sub(now));
        KeyStatus { attempt: failed.attempts, retry_in_ms, error, ..key }
    }
}
