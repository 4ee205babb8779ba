//! Brings the rows in line with the manifest.
//!
//! For each segment that another replica has stored, this one keeps its own rows, catches up and then keeps them, or
//! downloads the file.

use std::sync::Arc;
use std::time::Duration;

use weirgate_api::CopySource;
use weirgate_ids::Offset;
use weirgate_manifest::Manifest;

use super::{PartitionReplica, Step, Turn, Work, reloading};
use crate::Result;
use crate::host::{Host, Now};
use crate::messages::{Action, Gathered};

/// A replica is a little behind if it lacks at most this many offsets, or a tenth of those that were newly stored.
const LITTLE_BEHIND: u64 = 10_000;
/// A replica that is a little behind gets this long to catch up by reading, before it downloads the segments instead.
const CATCH_UP_TIME: Duration = Duration::from_secs(2);

impl PartitionReplica {
    /// A seek or an added column begins a new generation, and rows that were read for an older one are void.
    pub(super) fn are_rows_of_latest_generation(&self) -> bool {
        let latest = self.fetcher.latest().map(|manifest| manifest.generation);
        self.rows_generation.is_none() || self.rows_generation == latest
    }

    /// Lets the rows be served after a seek, once they are known not to be from before it.
    pub(super) fn take_up_seeks(&mut self) {
        if self.are_rows_of_latest_generation() {
            self.seeks_applied = self.fetcher.seeks_shown;
        }
    }

    pub(super) fn drop_rows_of_old_generation(&mut self, step: &Step<'_, impl Host>, manifest: &Manifest) -> Turn {
        if self.rows_generation.is_none_or(|generation| generation == manifest.generation) {
            return Turn::Free;
        }
        if self.is_upsert {
            self.actions.push_back(Action::Reload);
            return Turn::Taken;
        }
        if self.ingest.is_taking() {
            return Turn::Taken;
        }
        self.release_rows(step);
        Turn::Free
    }

    pub(super) fn is_synced_with(&self, step: &Step<'_, impl Host>, manifest: &Manifest) -> bool {
        step.host.position().is_some() && step.host.applied_manifest().revision >= manifest.revision
    }

    /// Begins to gather the segments that the rows lack, unless it is better to wait for them to catch up.
    pub(super) fn sync(&mut self, step: &Step<'_, impl Host>, manifest: &Arc<Manifest>) -> Turn {
        // The table's columns have changed, and a replica that has the new ones is about to take this one's place.
        if manifest.columns > self.columns {
            self.fail(step.now, reloading());
            // This is called only to set the deadline for the retry.
            self.may_retry(step.now);
            return Turn::Free;
        }
        let stored_before = step.host.applied_manifest().position;
        let position = step.host.position();
        if let Some(position) = position
            && self.could_catch_up(step, position, stored_before, manifest.position)
        {
            let behind_since = *self.behind_since.get_or_insert(step.now.instant);
            if !self.has_come(step.now, behind_since + CATCH_UP_TIME) {
                return Turn::Free;
            }
        }
        self.rows_generation = Some(manifest.generation);
        let read = position.map_or(0..0, |position| stored_before..position);
        let own_source = if self.behind_since.is_some() { CopySource::CaughtUp } else { CopySource::Kept };
        self.begin(Work::Gathering(manifest.clone()), Action::Gather { manifest: manifest.clone(), read, own_source })
    }

    /// Says whether the rows are a little behind what is stored, and are being read.
    fn could_catch_up(
        &self,
        step: &Step<'_, impl Host>,
        position: Offset,
        stored_before: Offset,
        stored_now: Offset,
    ) -> bool {
        let little = LITTLE_BEHIND.max(stored_now.saturating_sub(stored_before) / 10);
        let is_reading = !step.settings.is_paused && self.ingest.trouble.is_none();
        is_reading && position < stored_now && stored_now - position <= little
    }

    pub(super) fn handle_gathered(&mut self, result: Result<Gathered>) {
        let Work::Gathering(manifest) = self.take_work() else { return };
        self.has_offer = false;
        self.work = match result {
            Ok(Gathered::All) => Work::Gathered(manifest),
            result => Work::Rechecking { manifest, fetch: self.fetcher.next_fetch(), failure: result.err() },
        };
    }

    /// Goes on with a sync that has waited for a fetch, or for the rows to stand still.
    pub(super) fn continue_sync(&mut self, step: &Step<'_, impl Host>) {
        if let Work::Rechecking { fetch, .. } = self.work
            && self.fetcher.has_done(fetch)
        {
            self.finish_recheck(step.now);
        }
        let Work::Gathered(manifest) = &self.work else { return };
        let moves_position = step.host.position() < Some(manifest.position);
        if !(moves_position && self.ingest.is_taking()) {
            let manifest = manifest.clone();
            self.begin(Work::Applying { manifest: manifest.clone(), moves_position }, Action::Apply { manifest });
        }
    }

    fn finish_recheck(&mut self, now: Now) {
        let Work::Rechecking { manifest, failure, .. } = self.take_work() else { return };
        let is_rewritten = self.fetcher.latest().is_none_or(|latest| latest.rewrites > manifest.rewrites);
        if is_rewritten {
            // The files may be gone only because they were replaced. The sync begins again, from the new manifest.
            return;
        }
        match failure {
            Some(error) => {
                self.look_for_damage_again(now);
                self.fail(now, error);
            }
            None => self.work = Work::Gathered(manifest),
        }
    }

    pub(super) fn handle_applied(&mut self, now: Now, result: Result<bool>) {
        let Work::Applying { manifest, .. } = self.take_work() else { return };
        match result {
            Ok(true) => {
                self.behind_since = None;
                self.may_merge = true;
                self.ingest.wake();
                self.look_for_damage_again(now);
            }
            Ok(false) => self.actions.push_back(Action::Reload),
            Err(error) => {
                self.work = Work::Rechecking { manifest, fetch: self.fetcher.next_fetch(), failure: Some(error) }
            }
        }
    }
}
