//! Says how far a partition is, and what holds it up.

use std::cmp::Reverse;

use weirgate_api::text::{count, duration};
use weirgate_api::{Condition, GroupPartition, KeyState, KeyStatus, NO_KEY_ID, OnLoss, Order, Progress};

use super::Dispatcher;
use crate::action::Purpose;
use crate::keys::KeyId;
use crate::ledger::{Trouble, Wait};
use crate::seats::Phase;
use crate::{Letter, Millis, Set, outage};

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Status {
    pub partition: GroupPartition,
    /// Their keys are not filled in: the node reads those from the log, or from the letter.
    pub top_keys: Vec<(KeyStatus, Option<Letter>)>,
    pub last_error: Option<(Millis, String)>,
}

impl Status {
    /// Held keys first, then delayed ones, and among equals those with the most behind them.
    pub fn rank(key: &KeyStatus) -> impl Ord + use<> {
        (key.state, Reverse(key.waiting), key.partition, key.offset)
    }
}

impl Dispatcher {
    pub fn status(&self, now: Millis, partition: u32, top_keys: usize) -> Status {
        let (head, ledger) = (&self.ledger.head, &self.ledger);
        let held_keys: Set<KeyId> =
            ledger.troubles.values().filter(|trouble| self.is_held(trouble)).map(|trouble| trouble.key).collect();
        let mut progress = Progress {
            lag: self.unfinished(),
            running: self.seats.all().map(|seat| seat.held()).sum(),
            dead: ledger.dead.len(),
            lost: head.lost + self.overtaken(),
            dropped: head.dropped,
            dead_total: head.dead_total,
            redriving: self
                .work
                .keys
                .iter()
                .filter(|(id, _)| !held_keys.contains(id))
                .map(|(_, key)| key.letters())
                .sum(),
            succeeded: head.succeeded,
            ..Progress::default()
        };
        let mut stuck = 0;
        for trouble in ledger.troubles.values().filter(|trouble| self.is_held(trouble) || !trouble.released) {
            progress.held += u64::from(self.is_held(trouble));
            progress.delayed += u64::from(trouble.wait() == Wait::Delayed);
            stuck += self.behind(trouble.key) + 1;
        }
        progress.runnable = progress.lag.saturating_sub(stuck);
        let (condition, reason) = self.condition(now);
        Status {
            partition: GroupPartition {
                partition,
                floor: head.floor,
                end: self.end(),
                drained_to: self.drained_to(&held_keys),
                progress: Some(progress),
                condition: condition.into(),
                reason,
                failed_probes: self.work.outage.failed_probes,
                grantable: self.grantable_soon(),
                ..GroupPartition::default()
            },
            top_keys: if top_keys > 0 { self.top_keys(now, partition, top_keys) } else { Vec::new() },
            last_error: self.burial_failure().map(|failure| (now, failure)).or_else(|| self.last_error.clone()),
        }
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
        self.work.errands.failure(Purpose::Burial).map(|cause| format!("a dead letter cannot be written: {cause}"))
    }

    fn is_held(&self, trouble: &Trouble) -> bool {
        trouble.wait() == Wait::Held
            || trouble.wait() == Wait::Burial && self.work.errands.failure(Purpose::Burial).is_some()
    }

    /// How many records are known to be behind the first of a key.
    fn behind(&self, id: KeyId) -> u64 {
        let parked = self.ledger.backlogs.get(&id).map_or(0, |backlog| backlog.count);
        let known = self.work.keys.get(id).map_or(0, |key| key.in_memory() + key.letters() + parked);
        if self.settings.order == Order::Partition { self.unfinished() } else { known }.saturating_sub(1)
    }

    fn drained_to(&self, held_keys: &Set<KeyId>) -> u64 {
        let (work, ledger) = (&self.work, &self.ledger);
        if self.settings.order == Order::Partition && !held_keys.is_empty() {
            return self.end();
        }
        let queued = work.keys.iter().filter(|(id, _)| !held_keys.contains(id)).filter_map(|(_, key)| key.first());
        let parked = ledger.backlogs.iter().filter(|(id, _)| !held_keys.contains(id)).map(|(_, backlog)| backlog.from);
        let is_behind_held = |trouble: &Trouble| trouble.key != NO_KEY_ID && held_keys.contains(&trouble.key);
        let failed = ledger.troubles.iter().filter(|(_, trouble)| !self.is_held(trouble) && !is_behind_held(trouble));
        let failed = failed.map(|(offset, _)| *offset);
        let loose = self.seats.all().filter_map(|seat| seat.loose.min()).chain(work.loose.oldest());
        queued.chain(parked).chain(failed).chain(loose).fold(work.scan.position(), u64::min).max(ledger.head.floor)
    }

    fn condition(&self, now: Millis) -> (Condition, String) {
        let read_failure = [Purpose::Bounds, Purpose::Scan, Purpose::Sweep, Purpose::Letters]
            .into_iter()
            .find_map(|purpose| self.work.errands.failure(purpose));
        let is_at_budget = self.work.at_key_budget && self.work.scan.frontier() < self.end();
        let has_probes = !self.work.retries.is_empty() || self.grantable_soon() > 0;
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
        } else if let Some(failure) = read_failure {
            (Condition::ReadError, failure.into())
        } else if self.waits_for_old_seats() {
            let old = self.seats.all().filter(|seat| matches!(seat.phase, Phase::Inherited | Phase::Revoked));
            let left = old.map(|seat| seat.expires.saturating_sub(now)).max().unwrap_or(0).next_multiple_of(1000);
            (
                Condition::Waiting,
                format!("an earlier reader may still be running records; its lease ends within {}", duration(left)),
            )
        } else if self.work.outage.is_on() && self.unfinished() > 0 && (!is_at_budget || has_probes) {
            let reason = format!(
                "{} or more records failed in a row, so one at a time is tried until one succeeds",
                outage::FAILURES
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

    fn top_keys(&self, now: Millis, partition: u32, limit: usize) -> Vec<(KeyStatus, Option<Letter>)> {
        let status = |offset, id, state: KeyState| KeyStatus {
            partition,
            offset,
            state: state.into(),
            waiting: if id == NO_KEY_ID { 0 } else { self.behind(id) },
            ..KeyStatus::default()
        };
        let failed = self.ledger.troubles.iter().filter_map(|(offset, trouble)| match trouble.wait() {
            _ if self.is_held(trouble) => Some(status(*offset, trouble.key, KeyState::Held)),
            Wait::Delayed if !trouble.released => Some(status(*offset, trouble.key, KeyState::Delayed)),
            _ => None,
        });
        let is_held = |offset| self.ledger.troubles.get(&offset).is_some_and(|trouble| self.is_held(trouble));
        let running = self.work.keys.iter().filter(|(_, key)| key.is_running());
        let running = running
            .filter_map(|(id, key)| Some(status(key.first().filter(|first| !is_held(*first))?, id, KeyState::Running)));

        let mut keys: Vec<_> = failed.chain(running).collect();
        keys.sort_unstable_by_key(Status::rank);
        let explain = |mut key: KeyStatus| {
            if let Some(trouble) = self.ledger.troubles.get(&key.offset) {
                key.attempt = trouble.attempts;
                key.retry_in_ms = trouble.due.filter(|_| !trouble.released).map(|due| due.saturating_sub(now));
                key.error = self
                    .burial_failure()
                    .filter(|_| trouble.wait() == Wait::Burial)
                    .unwrap_or_else(|| trouble.error.clone());
            }
            let letter = self.ledger.letters.get(&key.offset).cloned();
            (key, letter)
        };
        keys.into_iter().take(limit).map(explain).collect()
    }
}
