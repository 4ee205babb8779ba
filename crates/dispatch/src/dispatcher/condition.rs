//! Says what, if anything, holds up a partition as a whole.

use weirgate_api::text::{count, duration};
use weirgate_api::{Condition, OnLoss};

use super::Dispatcher;
use crate::action::IoKind;
use crate::group_wide::OUTAGE_FAILURES;
use crate::seats::SeatPhase;
use crate::{IoFailure, Millis};

impl Dispatcher {
    /// Returns the most serious condition that applies, and its reason in words for an operator.
    pub(super) fn condition(&self, now: Millis) -> (Condition, String) {
        if let Some(reason) = self.reason_for_stop() {
            return (Condition::Stopped, reason);
        }
        if let Some(failure) = self.read_failure() {
            return (Condition::ReadError, failure.cause.clone());
        }
        if self.waits_for_old_seats() {
            let wait = duration(self.old_leases_left_ms(now));
            let reason = format!("an earlier reader may still be running records; its lease ends within {wait}");
            return (Condition::Waiting, reason);
        }
        let is_retrying = self.state.failed_records.len() as u64 > self.work.waits.held.len();
        if self.work.outage.is_on() && is_retrying {
            let reason = format!(
                "{OUTAGE_FAILURES} or more records failed with no success between, so failures use up no attempts \
                 until one succeeds"
            );
            return (Condition::Outage, reason);
        }
        if self.work.is_at_key_budget && self.work.scan.frontier() < self.end() {
            let waiting = count(self.state.failed_records.len().max(self.state.backlogs.len()) as u64, "key");
            let reason = format!("{waiting} wait, which fills the memory for keys; reading resumes as they go on");
            return (Condition::KeyBudget, reason);
        }
        (Condition::Ok, String::new())
    }

    /// Returns why the partition cannot go on without an operator, or `None` if it can.
    fn reason_for_stop(&self) -> Option<String> {
        if let Some(end) = self.state.head.shrunk_to {
            return Some(format!(
                "the log went back to offset {end}, behind records that the group had read; choose where to go on \
                 with `weirgate group seek`"
            ));
        }
        if self.settings.on_loss == OnLoss::Stop && self.trimmed_count() > 0 {
            return Some(format!(
                "{} were removed before they were finished; go on with `weirgate group seek`, or with \
                 `weirgate group set --on-loss continue`",
                count(self.trimmed_count(), "offset")
            ));
        }
        None
    }

    /// Returns how long it is until every inherited or revoked seat has expired, rounded up to a whole second.
    fn old_leases_left_ms(&self, now: Millis) -> Millis {
        let old_seats = self.seats.all().filter(|seat| matches!(seat.phase, SeatPhase::Inherited | SeatPhase::Revoked));
        old_seats.map(|seat| seat.expires_at.saturating_sub(now)).max().unwrap_or(0).next_multiple_of(1000)
    }

    /// Returns why some kind of read is failing, if one is.
    pub(super) fn read_failure(&self) -> Option<&IoFailure> {
        let reads = [IoKind::Bounds, IoKind::Scan, IoKind::Sweep, IoKind::Redrives];
        reads.into_iter().find_map(|kind| self.work.io.failure(kind))
    }

    /// Returns an error for the operator if the last write of dead letters failed.
    pub(super) fn dead_letter_failure(&self) -> Option<String> {
        let failure = self.work.io.failure(IoKind::DeadLetters)?;
        Some(format!("a dead letter cannot be written: {}", failure.cause))
    }
}
