//! Moves segments between the rows and the store, and asks the shard's owner for manifests.

use std::ops::Range;
use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use futures::{StreamExt, TryStreamExt};
use weirgate_api::{CopySource, Error};
use weirgate_ids::Offset;
use weirgate_manifest::{Change, Manifest, Segment};
use weirgate_replica::{Gathered, Upload, unused_files};
use weirgate_table::{Draft, FileHandle, LocalSegment, Rows, blocking};

use super::{PartitionHandle, Replica};
use crate::clock::time_of_day;
use crate::error::Result;
use crate::shard::ManifestProposal;
use crate::tables::requests::ChangeManifest;

const SEGMENTS_GATHERED_AT_ONCE: usize = 4;

/// This says where the files of a stored segment can come from.
enum Supply {
    /// This replica has just uploaded them.
    Uploaded(Box<Draft>),
    /// It has read all the segment's offsets, so its rows should give the same bytes.
    OwnRows(CopySource),
    Store,
}

impl Replica {
    /// Asks the shard's owner for a partition's manifest, of which `base` is an earlier version. If there is a
    /// `change`, it is first proposed on the grounds of `base`. The manifest is returned whether or not the change was
    /// accepted.
    pub(super) async fn ask_shard(&self, index: u32, base: &Manifest, change: Option<Change>) -> Result<Arc<Manifest>> {
        let def = self.def();
        let request = ChangeManifest { id: def.id(), columns: self.columns_version() };
        let start = def.starts.get(index as usize).copied().unwrap_or(0);
        let proposal = ManifestProposal { start, known: base.version(), change, is_copy: def.is_copy };
        let delta = self.context.shard_router.call_one(&def.stream_info(), index, request, proposal).await?;
        let mut manifest = base.clone();
        manifest.apply(delta);
        Ok(Arc::new(manifest))
    }

    /// Fetches the manifest for a command, and tells the partition's task.
    pub(super) async fn fetch_manifest(&self, partition: &PartitionHandle) -> Result<Arc<Manifest>> {
        let manifest = self.ask_shard(partition.index, &partition.manifest().unwrap_or_default(), None).await?;
        partition.note_manifest(manifest.clone());
        Ok(manifest)
    }

    /// Proposes a command's change, tells the partition's task, and deletes the files that have become needless.
    pub(super) async fn propose(
        &self,
        partition: &PartitionHandle,
        base: &Manifest,
        change: Change,
    ) -> Result<Arc<Manifest>> {
        let answer = self.ask_shard(partition.index, base, Some(change)).await;
        if answer.is_err() {
            // The change may have been committed even so.
            partition.note_manifest_may_have_changed();
        }
        let manifest = answer?;
        partition.note_manifest(manifest.clone());
        self.delete_files(unused_files(base, None, &manifest)).await;
        Ok(manifest)
    }

    /// Makes a segment's files local, and keeps them so for as long as the result is kept.
    pub(super) async fn hold_files(&self, segment: &Segment) -> Result<Vec<Arc<FileHandle>>> {
        try_join_all(segment.files().map(|file| self.rows.folder.check(file))).await
    }

    /// Explains a failure to read a file of `known`, which a merge may have replaced. Returns the latest manifest if
    /// there has been such a rewrite, and otherwise `error`.
    pub(super) async fn manifest_rewritten_since(
        &self,
        index: u32,
        known: &Manifest,
        error: Error,
    ) -> Result<Arc<Manifest>> {
        let latest = self.ask_shard(index, known, None).await?;
        if latest.rewrites > known.rewrites { Ok(latest) } else { Err(error) }
    }

    /// Deletes files from the store. Garbage collection later deletes any that this fails to.
    pub(super) async fn delete_files(&self, names: Vec<String>) {
        join_all(names.iter().map(|name| self.rows.folder.delete(name))).await;
    }

    /// Does [`weirgate_replica::Action::Gather`].
    pub(super) async fn gather(
        &self,
        index: u32,
        manifest: Arc<Manifest>,
        read: Range<Offset>,
        own_source: CopySource,
        mut uploaded: Option<Draft>,
    ) -> Result<(Vec<LocalSegment>, Gathered)> {
        let lacking = self.rows.missing_segments(index, &manifest);
        let mut arrivals = Vec::new();
        for segment in &lacking {
            let supply = match uploaded.take_if(|draft| draft.segment == *segment) {
                Some(draft) => Supply::Uploaded(Box::new(draft)),
                None if read.start <= segment.start && segment.end <= read.end => Supply::OwnRows(own_source),
                None => Supply::Store,
            };
            arrivals.push((segment.clone(), supply));
        }
        let arrivals = futures::stream::iter(arrivals).map(|(segment, supply)| self.get_files(index, segment, supply));
        let arrivals = arrivals.buffered(SEGMENTS_GATHERED_AT_ONCE).try_collect().await?;
        let is_any_damaged = lacking.iter().flat_map(Segment::files).any(|file| self.rows.folder.is_damaged(file));
        Ok((arrivals, if is_any_damaged { Gathered::SomeDamaged } else { Gathered::All }))
    }

    async fn get_files(&self, index: u32, segment: Segment, supply: Supply) -> Result<LocalSegment> {
        let stored = segment.clone();
        let own_copy = match supply {
            Supply::Uploaded(draft) => {
                self.on_rows(move |rows| rows.arrive_as_drafted(&stored, *draft, CopySource::Uploaded)).await?
            }
            Supply::OwnRows(source) => {
                let _turn = self.context.resources.writing_turns.acquire().await;
                self.on_rows(move |rows| {
                    let draft = rows.draft(index, stored.start..stored.end, 0)?;
                    rows.arrive_as_drafted(&stored, draft, source)
                })
                .await?
            }
            Supply::Store => None,
        };
        match own_copy {
            Some(arrival) => Ok(arrival),
            None => self.rows.arrive_from_store(segment).await,
        }
    }

    /// Does [`weirgate_replica::Action::Apply`]. Returns false if the stored rows contradict an upsert table's own.
    pub(super) async fn apply(&self, index: u32, manifest: Arc<Manifest>, arrivals: Vec<LocalSegment>) -> Result<bool> {
        let is_reload_expected = self.rows.has_rejects_taken_back(index, &manifest);
        let do_rows_agree = self.on_rows(move |rows| rows.follow(index, manifest, arrivals)).await?;
        if !do_rows_agree && !is_reload_expected {
            let table = &self.loaded.name;
            tracing::warn!(
                "table {table} is loaded again, since its rows differ from those that another replica stored"
            );
        }
        Ok(do_rows_agree)
    }

    /// Makes a segment's files, and writes them to the store.
    pub(super) async fn upload(&self, partition: &PartitionHandle, upload: Upload) -> Result<Draft> {
        let index = partition.index;
        match upload {
            Upload::Rows(offsets) => {
                let end = offsets.end;
                let mut draft = self.draft_and_upload(move |rows| rows.draft(index, offsets, time_of_day())).await?;
                draft.segment.complete_as_of = partition.past_ends.lock().complete_as_of(end);
                Ok(draft)
            }
            Upload::Merged(offsets) => {
                self.rows.check_files(&self.rows.manifest(index), &offsets).await?;
                self.draft_and_upload(move |rows| rows.draft_merged(index, offsets)).await
            }
            Upload::FirstPart { manifest, offsets } => {
                self.check_knows_columns_of(&manifest)?;
                self.rows.check_files(&manifest, &offsets).await?;
                self.draft_and_upload(move |rows| rows.draft_start(index, &manifest, offsets)).await
            }
        }
    }

    pub(super) async fn draft_and_upload(
        &self,
        draft: impl FnOnce(&Rows) -> Result<Draft> + Send + 'static,
    ) -> Result<Draft> {
        let _turn = self.context.resources.writing_turns.acquire().await;
        let draft = self.on_rows(draft).await?;
        self.rows.upload(&draft).await?;
        Ok(draft)
    }

    /// Runs work on the rows that may block, on a thread for that.
    pub(super) async fn on_rows<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Rows) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let rows = self.rows.clone();
        blocking(move || work(&rows)).await
    }
}
