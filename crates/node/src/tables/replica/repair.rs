//! Mends a segment whose files are lost or have changed: from a good copy, from the stream, or from an upsert table's memory.
//!
//! One that cannot be mended is marked in its manifest. The mark holds truncation back, and has the other replicas look
//! for a copy.

use std::sync::Arc;

use weirgate_api::{Error, Reason};
use weirgate_journal::FeatureLevel;
use weirgate_log::READ_BYTES;
use weirgate_manifest::{Change, Manifest, Segment};
use weirgate_table::{Draft, Rebuild};

use super::flush::Waits;
use super::{Lane, Replica};
use crate::error::{Result, from_log};

/// What a partition cannot read, and has not been able to mend.
#[derive(Clone)]
pub struct Damage {
    /// Where the first such segment starts, and one of its files, as the store names it.
    pub start: u64,
    pub file: String,
    /// Those of all such segments.
    pub offsets: u64,
}

impl Replica {
    /// Follows a partition's manifest, and takes one step toward mending it. Gives whether that changed the manifest.
    async fn follow_and_repair(&self, lane: &Lane, waits: &mut Waits) -> Result<bool> {
        let _it_may_fail_for_the_damage = self.follow(lane, waits, None).await;
        self.repair(lane, waits).await
    }

    /// Takes that step alone.
    pub(super) async fn repair(&self, lane: &Lane, waits: &mut Waits) -> Result<bool> {
        let known = lane.manifest.lock().clone();
        let Some(manifest) = known.filter(|manifest| manifest.damaged_from.is_some() || self.rows.folder.has_damage())
        else {
            lane.troubles.lock().damage = None;
            return Ok(false);
        };
        let damaged = self.look_again(&manifest).await?;
        for segment in damaged.iter().filter(|segment| !waits.beyond_repair.contains(segment)) {
            if let Some(change) = self.mend(lane, &manifest, segment).await? {
                let (name, index, first, last) = (&self.loaded.name, lane.index, segment.start, segment.end - 1);
                tracing::warn!(
                    "offsets {first} to {last} of partition {index} of table {name} had a damaged file, and are rebuilt"
                );
                self.commit(lane, &manifest, change).await?;
                return Ok(true);
            }
        }
        let first = damaged.first().map(|segment| segment.start);
        lane.troubles.lock().damage = self.describe_damage(&damaged);
        // Rows in memory may yet mend them, once they have caught up with the manifest.
        if self.rows.position(lane.index).is_none() || self.rows.manifest(lane.index) == manifest {
            waits.beyond_repair = damaged;
        }
        if first == manifest.damaged_from || self.context.catalog.level() < FeatureLevel::SECOND {
            return Ok(false);
        }
        self.consult(lane, &manifest, Some(Change::Damaged(first))).await.map(|_| true)
    }

    /// Gives the change that puts a whole segment in a damaged one's place, if there is one.
    async fn mend(&self, lane: &Lane, manifest: &Arc<Manifest>, damaged: &Segment) -> Result<Option<Change>> {
        let rest = self.rows.without_damaged_files(damaged);
        if rest.lost == damaged.lost && rest.file == damaged.file {
            // Only rejects that have been dismissed were in the file.
            return Ok(Some(Change::Replace { segment: rest, covered_until: 0 }));
        }
        let draft = self.rebuild(lane, manifest, damaged).await?;
        Ok(draft.map(|Draft { segment, covered_until, .. }| Change::Replace { segment, covered_until }))
    }

    /// Gives the segments that are still damaged. A file may have been put back, or this node may have a copy of one
    /// that another has marked.
    async fn look_again(&self, manifest: &Manifest) -> Result<Vec<Segment>> {
        let marked = manifest.segments.iter().filter(|segment| Some(segment.start) == manifest.damaged_from);
        for file in self.rows.damaged(manifest).iter().chain(marked).flat_map(Segment::files) {
            self.rows.folder.restore(file).await?;
        }
        Ok(self.rows.damaged(manifest))
    }

    fn describe_damage(&self, damaged: &[Segment]) -> Option<Damage> {
        let (first, folder) = (damaged.first()?, &self.rows.folder);
        let file = first.files().find(|file| folder.is_damaged(file)).or(first.files().next())?;
        let offsets = damaged.iter().map(|segment| segment.end - segment.start).sum();
        Some(Damage { start: first.start, file: folder.describe(file), offsets })
    }

    /// Gives the damage that this replica has found, or else what the manifest has marked.
    pub(super) fn known_damage(&self, lane: &Lane) -> Option<Damage> {
        let (found, manifest) = (lane.troubles.lock().damage.clone(), lane.manifest.lock().clone()?);
        let marked = manifest.damaged_from.map_or(0..0, |start| manifest.within(&(start..start + 1)));
        found.or_else(|| self.describe_damage(&manifest.segments[marked]))
    }

    /// Uploads new files for a segment, if all its rows can still be had.
    async fn rebuild(&self, lane: &Lane, manifest: &Arc<Manifest>, segment: &Segment) -> Result<Option<Draft>> {
        let (index, offsets) = (lane.index, segment.start..segment.end);
        let _turn = self.context.resources.writing_turns.acquire().await;
        let mut draft = self.draft_from_stream(index, Rebuild::new(index, manifest.clone(), segment.clone())).await?;
        let is_in_memory =
            self.loaded.is_upsert && self.rows.position(index).is_some() && self.rows.manifest(index) == *manifest;
        let has_its_rejects = segment.reject_file.iter().all(|file| !self.rows.folder.is_damaged(file));
        if draft.is_none() && is_in_memory && has_its_rejects {
            draft = Some(self.on_rows(move |rows| rows.draft_merged(index, offsets)).await?);
        }
        if let Some(draft) = &draft {
            self.rows.upload(draft).await?;
        }
        Ok(draft)
    }

    async fn draft_from_stream(&self, index: u32, mut rebuild: Rebuild) -> Result<Option<Draft>> {
        use weirgate_log::Error::{NoSuchStream, PastEnd, Trimmed};
        let partition = self.loaded.stream_info().partition(index);
        while !rebuild.is_done() {
            let fetch = match self.context.log.engine.read(&partition, rebuild.next, READ_BYTES).await {
                Err(Trimmed { .. } | PastEnd { .. } | NoSuchStream(_)) => return Ok(None),
                read => read.map_err(from_log)?,
            };
            if fetch.next <= rebuild.next {
                return Err(Error::new(
                    Reason::Unavailable,
                    "the log does not give the records of a damaged segment yet",
                ));
            }
            rebuild = self.on_rows(move |rows| rows.read_again(&mut rebuild, &fetch).map(|()| rebuild)).await?;
        }
        self.on_rows(move |rows| rows.draft_rebuilt(rebuild)).await
    }

    /// Finds the files that the store has lost, and puts back those of which this node has copies.
    pub(super) async fn look_for_lost_files(&self, lanes: &[Arc<Lane>]) -> Result<()> {
        let manifests = Vec::from_iter(lanes.iter().filter_map(|lane| lane.manifest.lock().clone()));
        let files = Vec::from_iter(manifests.iter().flat_map(|manifest| manifest.files().cloned()));
        for file in self.rows.folder.find_lost(files).await? {
            self.rows.folder.restore(&file).await?;
        }
        Ok(())
    }

    /// Mends all that can be mended before it returns.
    pub(super) async fn check_files(&self, lanes: &[Arc<Lane>]) -> Result<()> {
        self.look_for_lost_files(lanes).await?;
        for lane in lanes {
            let waits = &mut *lane.storing.lock().await;
            while self.follow_and_repair(lane, waits).await? {}
            lane.to_store.notify_one();
        }
        Ok(())
    }

    /// Gives up the files that cannot be mended.
    pub(super) async fn drop_damaged(&self, lane: &Lane) -> Result<()> {
        let waits = &mut *lane.storing.lock().await;
        loop {
            while self.follow_and_repair(lane, waits).await? {}
            let manifest = self.fetch_manifest(lane).await?;
            let Some(segment) =
                self.rows.damaged(&manifest).first().map(|first| self.rows.without_damaged_files(first))
            else {
                break;
            };
            self.commit(lane, &manifest, Change::Replace { segment, covered_until: 0 }).await?;
        }
        lane.to_store.notify_one();
        Ok(())
    }
}
