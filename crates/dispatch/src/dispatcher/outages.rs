//! Tells an outage from bad records. An outage decides only whether failures use up attempts.
//!
//! The streak of failures is the whole group's, and nothing tells one partition of another's verdicts. So a partition
//! that has a part in the streak looks at it every second.

use super::Dispatcher;
use crate::Millis;
use crate::group_wide::PROBE_EVERY;
use crate::state::{EarlyTry, FailedRecord, Wait};
use crate::waits::Round;

/// A record gets one try when an outage ends. It gets another only from an outage that had lasted this long when it
/// failed: many bad records make short outages all the time, and a late success can cut a real one in two.
const LONG_OUTAGE: Millis = 10_000;

#[derive(Default)]
pub(super) struct Outage {
    /// The number of the group's streak that the rest is of.
    streak: u64,
    since: Option<Millis>,
    /// This partition's records that began the streak. They get their attempts back if it becomes an outage.
    first_failures: Vec<u64>,
    pub free_failures: u64,
    probe_at: Option<Millis>,
    probes: Round,
}

impl Outage {
    pub fn is_on(&self) -> bool {
        self.since.is_some()
    }

    pub fn next_look_at(&self, now: Millis) -> Option<Millis> {
        let look_at = (self.is_on() || !self.first_failures.is_empty()).then_some(now + PROBE_EVERY);
        look_at.into_iter().chain(self.probe_at.filter(|time| *time > now)).min()
    }

    /// What a record that has just failed, and now waits for its backoff, is owed.
    pub fn early_try(&self, now: Millis, before: EarlyTry) -> EarlyTry {
        match self.since {
            Some(since) if before != EarlyTry::Used || now >= since + LONG_OUTAGE => EarlyTry::Owed,
            _ if before == EarlyTry::Used => EarlyTry::Used,
            _ => EarlyTry::NotOwed,
        }
    }
}

impl Dispatcher {
    /// Takes up the outage that the ledger speaks of, if any.
    pub(super) fn restore_outage(&mut self, now: Millis) {
        self.work.outage = Outage { streak: self.group.streak().number, ..Outage::default() };
        if self.state.head.in_outage {
            self.group.resume_outage(now);
        } else {
            self.work.waits.end_outage();
        }
    }

    /// Ends an outage with no success, so that failures use up attempts again.
    pub fn end_outage(&mut self, now: Millis) {
        self.group.end_streak(0);
        self.follow_streak(now);
    }

    /// Whether a failure of this record counts in the streak: it is its first, or its first since an outage that may go on.
    pub(super) fn counts_in_streak(&self, offset: u64) -> bool {
        self.state.failed_records.get(offset).is_none_or(|failed| {
            failed.attempts == 0 && self.group.streak().outage_since.is_none() && self.group.may_relapse()
        })
    }

    pub(super) fn count_first_failure(&mut self, now: Millis, offset: u64) {
        self.group.count_first_failure(now, self.state.failed_records.contains(offset));
        self.catch_up_with_streak(now, true);
        if !self.work.outage.is_on() {
            self.work.outage.first_failures.push(offset);
        }
    }

    pub(super) fn follow_streak(&mut self, now: Millis) {
        if !self.state.failed_records.is_empty() || self.state.head.in_outage {
            self.catch_up_with_streak(now, !self.state.failed_records.is_empty());
        }
    }

    fn catch_up_with_streak(&mut self, now: Millis, has_failures: bool) {
        let streak = self.group.streak();
        if streak.number != self.work.outage.streak || !has_failures {
            self.work.outage = Outage { streak: streak.number, ..Outage::default() };
            self.work.waits.end_outage();
        }
        if has_failures && streak.outage_since.is_some() && !self.work.outage.is_on() {
            self.work.outage.since = streak.outage_since;
            self.work.waits.begin_outage();
            for offset in std::mem::take(&mut self.work.outage.first_failures) {
                self.give_attempts_back(now, offset);
            }
        }
        self.state.head.in_outage = self.work.outage.is_on();
    }

    fn give_attempts_back(&mut self, now: Millis, offset: u64) {
        let Some(failed) = self.state.failed_records.get(offset) else { return };
        let given_back = FailedRecord { attempts: 0, ..failed.clone() };
        match failed.wait {
            Wait::DeadLetter => {}
            _ if self.work.waits.gone.contains(offset) => {}
            _ if failed.released => self.change_released(offset, FailedRecord { wait: Wait::Delayed, ..given_back }),
            Wait::Delayed if failed.early_try == EarlyTry::Never => self.set_failed(offset, given_back),
            Wait::Delayed => self.set_failed(offset, FailedRecord { early_try: EarlyTry::Owed, ..given_back }),
            Wait::Held => {
                let backoff = self.settings.wait_after(1, &mut self.random);
                let owed = FailedRecord { failed_at: now, early_try: EarlyTry::Owed, ..given_back };
                self.set_failed(offset, owed.waiting(Wait::Delayed, Some(backoff)));
            }
        }
    }

    /// For a record that is finished, or held on purpose, and stays so whatever the streak becomes.
    pub(super) fn take_out_of_streak(&mut self, offset: u64) {
        self.work.outage.first_failures.retain(|other| *other != offset);
    }

    /// In an outage, gives a failed record to try before its time, if it is this partition's turn.
    pub(super) fn next_probe(&mut self, now: Millis) -> Option<u64> {
        let (outage, candidates) = (&mut self.work.outage, &self.work.waits.may_probe);
        if !outage.is_on() || candidates.is_empty() {
            return None;
        }
        if *outage.probe_at.get_or_insert_with(|| self.group.take_probe_turn(now)) > now {
            return None;
        }
        outage.probe_at = Some(self.group.take_probe_turn(now));
        outage.probes.take(candidates, 1).pop()
    }
}
