//! Rebuilds segments whose files are lost or have changed.
//!
//! One that cannot be rebuilt is marked in the manifest. The mark holds truncation back, and has the other replicas
//! look for a good copy.

use std::sync::Arc;
use std::time::Instant;

use weirgate_api::{Error, Reason};
use weirgate_manifest::{Change, Manifest, Segment};

use super::{PartitionReplica, Purpose, RETRY_AFTER, RETRY_DAMAGE_AFTER, Step, Turn, Work};
use crate::Result;
use crate::host::{Host, Now};
use crate::messages::{Action, Offer, Repaired};

#[derive(Default)]
pub struct Repairs {
    /// When to look for damage next. With `None`, it waits for something to change.
    look_at: Option<Instant>,
    /// The segments that were damaged at the last look.
    pub damaged: Vec<Segment>,
    /// Those that it has tried to rebuild, in vain. It does not read their records again.
    beyond_repair: Vec<Segment>,
    /// Whether the look that is under way is the last word on a segment. It is not if rows in memory could yet rebuild
    /// the segment, once they have caught up with the manifest.
    is_last_word: bool,
    /// Whether damage may be marked in the manifest, as the settings said when the look began.
    can_mark: bool,
    pub failure: Option<Error>,
}

impl PartitionReplica {
    /// Notes that something has changed which could have brought damage to light, or put an end to it.
    pub(super) fn look_for_damage_again(&mut self, now: Now) {
        if self.repairs.failure.is_none() {
            self.repairs.look_at = Some(now.instant);
        }
        if let Some(failure) = &mut self.failure
            && failure.error.reason() == Reason::Damaged
        {
            failure.retry_at = now.instant;
        }
    }

    /// Makes the replica look for damage at once, even after a failure, for a caller who waits.
    pub(super) fn repair_now(&mut self, now: Now) {
        self.repairs.look_at = Some(now.instant);
    }

    pub(super) fn repair_if_due(&mut self, step: &Step<'_, impl Host>, manifest: &Arc<Manifest>) -> Turn {
        let is_due = self.repairs.look_at.is_some_and(|time| self.has_come(step.now, time));
        if !is_due {
            self.answer_repairs();
            return Turn::Free;
        }
        self.repairs.look_at = None;
        if manifest.damaged_from.is_none() && !step.host.knows_of_damage(manifest) {
            self.repairs = Repairs::default();
            self.answer_repairs();
            return Turn::Free;
        }
        self.repairs.is_last_word = step.host.position().is_none() || self.is_synced_with(step, manifest);
        self.repairs.can_mark = step.settings.can_mark_damage;
        let repair = Action::Repair { manifest: manifest.clone(), beyond_repair: self.repairs.beyond_repair.clone() };
        self.begin(Work::Repairing(manifest.clone()), repair)
    }

    pub(super) fn handle_repaired(&mut self, now: Now, result: Result<Repaired>) {
        let Work::Repairing(manifest) = self.take_work() else { return };
        self.repairs.failure = None;
        match result {
            Ok(Repaired::Rebuilt(Offer { segment, covered_until })) => {
                self.propose(&manifest, Purpose::Repair, Change::Replace { segment, covered_until });
            }
            Ok(Repaired::StillDamaged(damaged)) => self.note_damage(now, &manifest, damaged),
            Err(error) => self.fail_repair(now, error),
        }
    }

    fn note_damage(&mut self, now: Now, manifest: &Arc<Manifest>, damaged: Vec<Segment>) {
        let first = damaged.first().map(|segment| segment.start);
        let repairs = &mut self.repairs;
        if first.is_some() {
            repairs.look_at.get_or_insert(now.instant + RETRY_DAMAGE_AFTER);
        }
        if repairs.is_last_word {
            repairs.beyond_repair.clone_from(&damaged);
        }
        repairs.damaged = damaged;
        if first != manifest.damaged_from && repairs.can_mark {
            self.propose(manifest, Purpose::Repair, Change::Damaged(first));
        }
    }

    pub(super) fn fail_repair(&mut self, now: Now, error: Error) {
        self.fail_repair_requests(&error);
        self.repairs.look_at = Some(now.instant + RETRY_AFTER);
        self.repairs.failure = Some(error);
    }
}
