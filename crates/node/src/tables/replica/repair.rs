//! Rebuilds a segment whose files are lost or have changed: from a good copy, from the stream, or from an upsert
//! table's memory.

use std::sync::Arc;

use weirgate_api::{Error, Reason};
use weirgate_ids::Offset;
use weirgate_log::READ_BYTES;
use weirgate_manifest::{Change, Manifest, Segment};
use weirgate_replica::{Offer, Repaired, Request};
use weirgate_table::{Draft, Rebuild};

use super::{PartitionHandle, Replica};
use crate::error::{Result, from_log};

/// This is what a partition cannot read, and has not been able to rebuild.
pub struct Damage {
    /// Where the first damaged segment starts.
    pub start: Offset,
    /// One of that segment's files, as the store names it.
    pub file: String,
    /// How many offsets the damaged segments have together.
    pub offsets: u64,
}

impl Replica {
    /// Does [`weirgate_replica::Action::Repair`].
    pub(super) async fn repair(
        &self,
        index: u32,
        manifest: Arc<Manifest>,
        beyond_repair: Vec<Segment>,
    ) -> Result<Repaired> {
        let damaged = self.restore_copies(&manifest).await?;
        for segment in damaged.iter().filter(|segment| !beyond_repair.contains(segment)) {
            if let Some(offer) = self.replacement_for(index, &manifest, segment).await? {
                tracing::warn!(
                    "offsets {} to {} of partition {index} of table {} had a damaged file, and are rebuilt",
                    segment.start,
                    segment.end - 1,
                    self.loaded.name
                );
                return Ok(Repaired::Rebuilt(offer));
            }
        }
        Ok(Repaired::StillDamaged(damaged))
    }

    /// Returns a whole segment to put in a damaged one's place, if there is one.
    async fn replacement_for(&self, index: u32, manifest: &Arc<Manifest>, damaged: &Segment) -> Result<Option<Offer>> {
        let rest = self.rows.without_damaged_files(damaged);
        if rest.lost == damaged.lost && rest.file == damaged.file {
            // Only rejects that have been dismissed were in the file.
            return Ok(Some(Offer { segment: rest, covered_until: 0 }));
        }
        let draft = self.rebuild(index, manifest, damaged).await?;
        Ok(draft.map(|Draft { segment, covered_until, .. }| Offer { segment, covered_until }))
    }

    /// Tries to restore each damaged file, and returns the segments that are still damaged. Someone may have put a file
    /// back, or this node may have a copy of one that another node has marked as damaged.
    async fn restore_copies(&self, manifest: &Manifest) -> Result<Vec<Segment>> {
        let marked = manifest.segments.iter().filter(|segment| Some(segment.start) == manifest.damaged_from);
        for file in self.rows.damaged(manifest).iter().chain(marked).flat_map(Segment::files) {
            self.rows.folder.restore(file).await?;
        }
        Ok(self.rows.damaged(manifest))
    }

    /// Returns the damage that this replica has found, or else what the manifest has marked.
    pub(super) fn known_damage(&self, partition: &PartitionHandle) -> Option<Damage> {
        let status = partition.status();
        let manifest = status.manifest?;
        let marked = manifest.damaged_from.map_or(0..0, |start| manifest.within(&(start..start + 1)));
        let damaged = if status.damaged.is_empty() { &manifest.segments[marked] } else { &status.damaged[..] };
        let first = damaged.first()?;
        let folder = &self.rows.folder;
        let file = first.files().find(|file| folder.is_damaged(file)).or(first.files().next())?;
        let offsets = damaged.iter().map(|segment| segment.end - segment.start).sum();
        Some(Damage { start: first.start, file: folder.describe(file), offsets })
    }

    /// Uploads new files for a segment, and returns their draft. Returns `None` if some of its rows cannot be had.
    async fn rebuild(&self, index: u32, manifest: &Arc<Manifest>, segment: &Segment) -> Result<Option<Draft>> {
        self.check_knows_columns_of(manifest)?;
        let _turn = self.context.resources.writing_turns.acquire().await;
        let mut draft = self.draft_from_stream(index, Rebuild::new(index, manifest.clone(), segment.clone())).await?;
        let is_in_memory =
            self.loaded.is_upsert && self.rows.position(index).is_some() && self.rows.manifest(index) == *manifest;
        let has_its_rejects = segment.reject_file.iter().all(|file| !self.rows.folder.is_damaged(file));
        if draft.is_none() && is_in_memory && has_its_rejects {
            let offsets = segment.start..segment.end;
            draft = Some(self.on_rows(move |rows| rows.draft_merged(index, offsets)).await?);
        }
        if let Some(draft) = &draft {
            self.rows.upload(draft).await?;
        }
        Ok(draft)
    }

    /// Reads a segment's records from the log again. Returns `None` if the segment cannot be rebuilt from them.
    async fn draft_from_stream(&self, index: u32, mut rebuild: Rebuild) -> Result<Option<Draft>> {
        use weirgate_log::Error::{NoSuchStream, PastEnd, Trimmed};
        let source = self.loaded.stream_info().partition(index);
        while !rebuild.is_done() {
            let fetch = match self.context.log.engine.read(&source, rebuild.next, READ_BYTES).await {
                Err(Trimmed { .. } | PastEnd { .. } | NoSuchStream(_)) => return Ok(None),
                read => read.map_err(from_log)?,
            };
            if fetch.next <= rebuild.next {
                let message = "the log does not give the records of a damaged segment yet";
                return Err(Error::new(Reason::Unavailable, message));
            }
            self.load_schemas(self.missing_schemas(fetch.records(rebuild.next))).await?;
            rebuild = self.on_rows(move |rows| rows.read_again(&mut rebuild, &fetch).map(|()| rebuild)).await?;
        }
        self.on_rows(move |rows| rows.draft_rebuilt(rebuild)).await
    }

    /// Finds the files that the store has lost, and puts back those of which this node has copies.
    pub(super) async fn look_for_lost_files(&self, partitions: &[Arc<PartitionHandle>]) -> Result<()> {
        let manifests = Vec::from_iter(partitions.iter().filter_map(|partition| partition.manifest()));
        let files = Vec::from_iter(manifests.iter().flat_map(|manifest| manifest.files().cloned()));
        for file in self.rows.folder.find_lost(files).await? {
            self.rows.folder.restore(&file).await?;
        }
        Ok(())
    }

    /// Looks for lost files, and returns once every damaged segment that can be rebuilt has been.
    pub(super) async fn check_files(self: &Arc<Self>, partitions: &[Arc<PartitionHandle>]) -> Result<()> {
        self.look_for_lost_files(partitions).await?;
        for partition in partitions {
            self.request(partition, Request::Repair).await?;
        }
        Ok(())
    }

    /// Gives up the files that cannot be rebuilt.
    pub(super) async fn drop_damaged(self: &Arc<Self>, partition: &Arc<PartitionHandle>) -> Result<()> {
        loop {
            self.request(partition, Request::Repair).await?;
            // A file that has been found damaged since is not given up, because nobody has tried to rebuild it.
            let tried = partition.status().damaged;
            let manifest = self.fetch_manifest(partition).await?;
            let damaged = self.rows.damaged(&manifest);
            let Some(first) = damaged.iter().find(|segment| tried.contains(segment)) else { return Ok(()) };
            let segment = self.rows.without_damaged_files(first);
            self.propose(partition, &manifest, Change::Replace { segment, covered_until: 0 }).await?;
        }
    }
}
