//! Tells an outage, in which every record fails through no fault of its own, from bad records.
//!
//! A *streak* is the group's failures on this node since its last success. It becomes an outage once a few different
//! records have failed their first attempt. Failures in an outage use up no attempts, and failed records are tried
//! early to see whether it is over. An outage never holds back a record that has not been tried.
//!
//! The streak is the whole group's, and nothing wakes one partition when another has a verdict. So a partition that has
//! a part in the streak checks it every second.

use weirgate_ids::Offset;

use super::Dispatcher;
use crate::Millis;
use crate::group_wide::PROBE_INTERVAL_MS;
use crate::state::{EarlyTry, FailedRecord, Wait};
use crate::waits::RoundRobin;

/// A record gets one early try when an outage ends. It gets another only from an outage that had lasted this long when
/// the record failed. Many bad records make short outages all the time, so those must not earn tries. But a late
/// success can cut a real outage in two, and its long second part must earn the records another try.
const LONG_OUTAGE_MS: Millis = 10_000;

/// One partition's view of the group's streak. It is reset when that streak ends.
#[derive(Default)]
pub(super) struct Outage {
    /// The number of the streak that the other fields describe.
    streak_number: u64,
    /// When the streak became an outage, or `None` if this partition has not seen it become one.
    since: Option<Millis>,
    /// This partition's records that began the streak. They get their attempts back if it becomes an outage.
    first_failures: Vec<Offset>,
    /// How many failures here have used up no attempt in this outage.
    pub free_failures: u64,
    /// The turn to probe that this partition has reserved.
    probe_at: Option<Millis>,
    probe_round_robin: RoundRobin,
}

impl Outage {
    /// Returns true if the partition is in an outage.
    pub fn is_on(&self) -> bool {
        self.since.is_some()
    }

    /// Returns when the partition must next check the group's streak or send a probe, if it has to do either.
    pub fn next_check_at(&self, now: Millis) -> Option<Millis> {
        let has_part_in_streak = self.is_on() || !self.first_failures.is_empty();
        let check_at = has_part_in_streak.then_some(now + PROBE_INTERVAL_MS);
        let probe_at = self.probe_at.filter(|time| *time > now);
        check_at.into_iter().chain(probe_at).min()
    }

    /// Returns the [`EarlyTry`] of a record that has just failed and will wait for its backoff. `before` is the one
    /// that it had until this failure.
    pub fn early_try_after_failure(&self, now: Millis, before: EarlyTry) -> EarlyTry {
        let has_had_early_try = before == EarlyTry::Used;
        match self.since {
            Some(since) if !has_had_early_try || now >= since + LONG_OUTAGE_MS => EarlyTry::Owed,
            _ if has_had_early_try => EarlyTry::Used,
            _ => EarlyTry::NotOwed,
        }
    }
}

impl Dispatcher {
    /// Goes on with the outage that the delivery state records. If it records none, any early tries that are still owed
    /// may go now.
    pub(super) fn restore_outage(&mut self, now: Millis) {
        self.work.outage = Outage { streak_number: self.group_wide.streak().number, ..Outage::default() };
        if self.state.head.in_outage {
            self.group_wide.inherit_outage(now);
        } else {
            self.work.waits.end_outage();
        }
    }

    /// Ends the group's outage with no success, so that failures use up attempts again. A drain does this once every
    /// record has been tried, because it would otherwise wait for ever on bad records.
    pub fn end_outage(&mut self, now: Millis) {
        self.group_wide.abandon_streak();
        self.follow_streak(now);
    }

    /// Returns true if a failure of this record would add to the streak. A record's first failure does. So does that of
    /// a record which has failed only in an outage, if that outage has ended and may still turn out to continue.
    pub(super) fn counts_in_streak(&self, offset: Offset) -> bool {
        let Some(failed) = self.state.failed_records.get(offset) else { return true };
        failed.attempts == 0 && self.group_wide.streak().outage_since.is_none() && self.group_wide.may_continue_outage()
    }

    /// Adds a record that has failed its first attempt to the streak, which may begin an outage.
    pub(super) fn count_first_failure(&mut self, now: Millis, offset: Offset) {
        let has_failed_before = self.state.failed_records.contains(offset);
        self.group_wide.count_first_failure(now, has_failed_before);
        // This failure is not in the delivery state yet, but it is about to be.
        let has_failures = true;
        self.catch_up_with_streak(now, has_failures);
        if !self.work.outage.is_on() {
            self.work.outage.first_failures.push(offset);
        }
    }

    /// Catches up with the group's streak if it can matter here. So a partition with no failures takes no lock.
    pub(super) fn follow_streak(&mut self, now: Millis) {
        let has_failures = !self.state.failed_records.is_empty();
        if has_failures || self.state.head.in_outage {
            self.catch_up_with_streak(now, has_failures);
        }
    }

    /// Ends or begins this partition's outage, to match the group's streak. A partition that has no failed records is
    /// never in an outage.
    fn catch_up_with_streak(&mut self, now: Millis, has_failures: bool) {
        let streak = self.group_wide.streak();
        if streak.number != self.work.outage.streak_number || !has_failures {
            self.work.outage = Outage { streak_number: streak.number, ..Outage::default() };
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

    /// Treats a record that began the streak as if it had failed in the outage that the streak has become. It is too
    /// late for a record that is becoming a dead letter or has been trimmed.
    fn give_attempts_back(&mut self, now: Millis, offset: Offset) {
        let Some(failed) = self.state.failed_records.get(offset) else { return };
        if self.work.waits.trimmed.contains(offset) {
            return;
        }
        let failed = FailedRecord { attempts: 0, ..failed.clone() };
        match failed.wait {
            Wait::DeadLetter => {}
            _ if failed.released => self.update_released(offset, FailedRecord { wait: Wait::Delayed, ..failed }),
            Wait::Delayed if failed.early_try == EarlyTry::Never => self.set_failed(offset, failed),
            Wait::Delayed => self.set_failed(offset, FailedRecord { early_try: EarlyTry::Owed, ..failed }),
            // The record is held because it had run out of attempts, so now it waits for a backoff instead.
            Wait::Held => {
                let backoff_ms = self.settings.backoff_after(1, &mut self.random);
                let owed = FailedRecord { failed_at: now, early_try: EarlyTry::Owed, ..failed };
                self.set_failed(offset, owed.waiting_for(Wait::Delayed, Some(backoff_ms)));
            }
        }
    }

    /// Makes sure that a record is left alone if the streak becomes an outage. Call it for a record that is finished,
    /// or that its worker has rejected or held.
    pub(super) fn take_out_of_streak(&mut self, offset: Offset) {
        self.work.outage.first_failures.retain(|other| *other != offset);
    }

    /// In an outage, returns a failed record to try before its backoff is over, if it is this partition's turn.
    pub(super) fn next_probe(&mut self, now: Millis) -> Option<Offset> {
        let outage = &mut self.work.outage;
        let candidates = &self.work.waits.may_probe;
        if !outage.is_on() || candidates.is_empty() {
            return None;
        }
        let probe_at = *outage.probe_at.get_or_insert_with(|| self.group_wide.take_probe_turn(now));
        if probe_at > now {
            return None;
        }
        outage.probe_at = Some(self.group_wide.take_probe_turn(now));
        outage.probe_round_robin.take(candidates, 1).pop()
    }
}
