//! Brings a partition into line with its manifest. Where the replica's rows differ from the files that the manifest
//! lists, the files are right.
//!
//! The caller asks which segments are [missing](Rows::missing_segments), makes a [`LocalSegment`] for each of them, and
//! then hands those and the manifest to [`Rows::follow`].

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use foldhash::HashSet;
use weirgate_api::{CopySource, Reason};
use weirgate_ids::Offset;
use weirgate_manifest::{Manifest, Segment, StoredFile};

use super::part::{self, Part, offsets_of};
use super::{Draft, Gaps, PartitionRows, Rows};
use crate::store::{FileHandle, formats};
use crate::{Result, Schema, unexpected};

/// A stored segment whose files are now on this node, and which is ready for [`Rows::follow`].
pub struct LocalSegment {
    segment: Segment,
    source: CopySource,
    /// The local file for each of the segment's files, in the order of [`Segment::files`].
    files: Vec<Arc<FileHandle>>,
    /// In an upsert table, this is a memory-mapped copy of the segment's rows, if the replica made the same files
    /// itself.
    own_rows: Option<Vec<RecordBatch>>,
}

/// Stored rows that are to replace the parts which an upsert table has for the same offsets.
struct Replacement {
    offsets: Range<Offset>,
    parts: Vec<Part>,
}

/// Returns true if an upsert table reads `file` when its segment arrives. It always reads the rows. It reads the
/// rejects for their keys, unless they have all been dismissed.
fn is_read_on_arrival(segment: &Segment, file: &StoredFile) -> bool {
    segment.file.as_ref() == Some(file) || segment.dismissed < segment.rejects
}

/// Returns true if two segments have the same rows and the same rejects, going by the hashes of their files.
fn have_same_hashes(one: &Segment, other: &Segment) -> bool {
    let hash = |file: &Option<StoredFile>| file.as_ref().map(|file| file.hash);
    hash(&one.file) == hash(&other.file) && hash(&one.reject_file) == hash(&other.reject_file)
}

impl Rows {
    /// Returns the segments of `manifest` that the partition does not have yet.
    pub fn missing_segments(&self, partition: u32, manifest: &Manifest) -> Vec<Segment> {
        let applied = self.manifest(partition);
        let has_already = |segment: &Segment| {
            let same_offsets = &applied.segments[applied.within(&(segment.start..segment.end))];
            same_offsets.first().is_some_and(|known| known.has_content_of(segment))
        };
        manifest.segments.iter().filter(|segment| !has_already(segment)).cloned().collect()
    }

    /// Returns true if a rewrite has left a segment of `manifest` with fewer rejects than the partition has for the
    /// same offsets. That segment may then have rows which the partition lacks, although no replica has gone wrong.
    pub fn has_rejects_taken_back(&self, partition: u32, manifest: &Manifest) -> bool {
        self.read_partition(partition, |rows| {
            let applied = &rows.manifest;
            let has_fewer_rejects = |segment: &Segment| {
                let offsets = segment.start..segment.end;
                let stored: u64 = applied.segments[applied.within(&offsets)].iter().map(|known| known.rejects).sum();
                segment.rejects < stored + rows.unsealed.rejects_in(&offsets).len() as u64
            };
            manifest.rewrites > applied.rewrites && manifest.segments.iter().any(has_fewer_rejects)
        })
    }

    /// Makes a stored segment local from this replica's own draft of it, with no download. Returns `None` unless the
    /// draft's files have exactly the bytes of the stored ones.
    pub fn arrive_as_drafted(
        &self,
        segment: &Segment,
        draft: Draft,
        source: CopySource,
    ) -> Result<Option<LocalSegment>> {
        if !have_same_hashes(segment, &draft.segment) {
            return Ok(None);
        }
        let own_rows = if self.schema.is_upsert { Some(self.mapped_if_possible(draft.batches)) } else { None };
        let mut files = Vec::new();
        for (file, content) in segment.files().zip(&draft.contents) {
            files.push(self.folder.keep(file, content)?);
        }
        Ok(Some(LocalSegment { segment: segment.clone(), source, files, own_rows }))
    }

    /// Makes a stored segment local by downloading those of its files of which this node has no copy.
    pub async fn arrive_from_store(&self, segment: Segment) -> Result<LocalSegment> {
        let mut files = Vec::new();
        let mut source = CopySource::Kept;
        for file in segment.files() {
            match self.folder.obtain(file).await {
                Ok(obtained) => {
                    if obtained.was_downloaded {
                        source = CopySource::Downloaded;
                    }
                    files.push(obtained.held);
                }
                // The table can still read its other segments and the stream. Only a query that needs this file fails.
                Err(error) if error.reason() == Reason::Damaged => files.push(self.folder.hold(&file.name)),
                Err(error) => return Err(error),
            }
        }
        if self.schema.is_upsert {
            for file in segment.files() {
                if is_read_on_arrival(&segment, file) {
                    self.folder.check(file).await?;
                }
            }
        }
        Ok(LocalSegment { segment, source, files, own_rows: None })
    }

    /// Returns a memory-mapped copy of `batches`. If that fails, as on a full disk, the batches stay in memory.
    fn mapped_if_possible(&self, batches: Vec<RecordBatch>) -> Vec<RecordBatch> {
        if batches.is_empty() {
            return batches;
        }
        match formats::mapped_copy(&self.folder, &self.schema.arrow, &batches) {
            Ok(mapped) => mapped,
            Err(error) => {
                tracing::warn!("a segment of an upsert table is kept in memory, since its local copy failed: {error}");
                batches
            }
        }
    }

    /// Applies `manifest` to a partition. Queries see either the old segments or the new ones, never a mix.
    ///
    /// `arrivals` must be all the segments that the partition [lacks](Self::missing_segments). If the partition already
    /// has a manifest, the new one must be of the same generation. If the new one is past the partition's position, the
    /// caller must not call [`Self::take`] meanwhile.
    ///
    /// Returns false if an upsert table has shown rows that the stored ones contradict. It must then be loaded again.
    pub fn follow(&self, partition: u32, manifest: Arc<Manifest>, mut arrivals: Vec<LocalSegment>) -> Result<bool> {
        let replacements = if self.schema.is_upsert {
            self.index_arrivals(partition, &manifest, &mut arrivals)?
        } else {
            Some(Vec::new())
        };
        let Some(replacements) = replacements else { return Ok(false) };

        let apply = |rows: &mut PartitionRows| -> Result<(Vec<Part>, Vec<Arc<FileHandle>>)> {
            let old_parts = rows.remove_stored_parts(&self.schema, replacements, manifest.position)?;
            rows.add_arrivals(arrivals);
            rows.set_manifest(manifest);
            Ok((old_parts, rows.take_unused_files()))
        };
        // Freeing the old parts and deleting the unused files must hold up no query, so both outlive the lock.
        let (_old_parts, unused_files) = self.state.write().change_partition(partition as usize, apply)?;
        for file in &unused_files {
            file.retire();
        }
        Ok(true)
    }

    /// Adds to an upsert table the stored rows that it has not read from the log, and the keys of the stored rejects.
    ///
    /// For the offsets that it has read, this returns the stored rows that are to replace its own. It returns `None`
    /// if those contradict its own, and the partition is then no longer loaded.
    fn index_arrivals(
        &self,
        partition: u32,
        manifest: &Manifest,
        arrivals: &mut [LocalSegment],
    ) -> Result<Option<Vec<Replacement>>> {
        let first_new_offset = self.state.write().partitions[partition as usize].begin_indexing(manifest);
        let mut replacements = Vec::new();
        let mut to_compare = Vec::new();
        for LocalSegment { segment, own_rows, .. } in arrivals {
            let offsets = segment.start..segment.end;
            let is_from_own_rows = own_rows.is_some();
            let batches = match (own_rows.take(), &segment.file) {
                (Some(batches), _) => batches,
                (None, Some(file)) => self.mapped_if_possible(formats::read_rows(&self.folder, file, &self.schema)?),
                (None, None) => Vec::new(),
            };
            self.add_stored_rows(partition, &batches, first_new_offset)?;
            if !is_from_own_rows {
                self.add_stored_rejects(partition, segment, manifest.dismissed_until)?;
            }
            if offsets.start < first_new_offset {
                if !is_from_own_rows {
                    to_compare.push((offsets.clone(), batches.clone()));
                }
                let parts = batches.into_iter().filter_map(|batch| Part::new(&self.schema, batch)).collect();
                replacements.push(Replacement { offsets, parts });
            }
        }
        // A merge drops rows that later segments supersede, so rows are compared only once all of them are indexed.
        for (offsets, stored) in to_compare {
            if !self.agrees_with_stored(partition, &offsets, &stored)? {
                self.state.write().partitions[partition as usize].is_loaded = false;
                return Ok(None);
            }
        }
        Ok(Some(replacements))
    }

    /// Appends and indexes those rows of `batches` whose offsets are at or after `from`.
    fn add_stored_rows(&self, partition: u32, batches: &[RecordBatch], from: Offset) -> Result<()> {
        for batch in batches {
            let known_rows = offsets_of(&self.schema, batch).partition_point(|offset| (*offset as Offset) < from);
            let new_rows = batch.slice(known_rows, batch.num_rows() - known_rows);
            let keys = self.keys_of(&new_rows)?;
            let state = &mut *self.state.write();
            // A reject that has been taken back may have a higher version than a stored delete of its key was given.
            let parts = &state.partitions[partition as usize].parts;
            let new_rows = state.index.fill_in_versions(&self.schema, partition as usize, parts, new_rows, &keys)?;
            state.add_part(&self.schema, partition as usize, new_rows, &keys);
        }
        Ok(())
    }

    /// Notes the keys of a stored segment's rejects, except for the rejects that have been dismissed.
    fn add_stored_rejects(&self, partition: u32, segment: &Segment, dismissed_until: Offset) -> Result<()> {
        if let Some(file) = &segment.reject_file
            && is_read_on_arrival(segment, file)
        {
            let mut rejects = formats::read_rejects(&self.folder, file)?;
            rejects.retain(|reject| reject.offset >= dismissed_until);
            let keys = self.keys_of_rejects(&rejects)?;
            self.state.write().partitions[partition as usize].rejected_keys.add(keys);
        }
        Ok(())
    }

    /// Returns true if the `stored` rows are the same as the replica's own rows in `offsets`. They may lack rows that
    /// have been superseded, since a merge drops those.
    fn agrees_with_stored(&self, partition: u32, offsets: &Range<Offset>, stored: &[RecordBatch]) -> Result<bool> {
        let stored = part::join(&self.schema, stored)?;
        let stored_offsets = offsets_of(&self.schema, &stored);
        let own_batches = self.read_partition(partition, |rows| part::rows_in(&self.schema, &rows.parts, offsets))?;
        let mut matched_rows = 0;
        for batch in own_batches {
            let own_offsets = offsets_of(&self.schema, &batch);
            let is_stored: Vec<_> =
                own_offsets.iter().map(|offset| stored_offsets.binary_search(offset).is_ok()).collect();
            if self.has_unstored_winner(partition, &batch, &is_stored)? {
                return Ok(false);
            }
            let expected = filter_record_batch(&batch, &BooleanArray::from(is_stored)).map_err(unexpected)?;
            if expected.columns() != stored.slice(matched_rows, expected.num_rows()).columns() {
                return Ok(false);
            }
            matched_rows += expected.num_rows();
        }
        Ok(matched_rows == stored.num_rows())
    }

    /// Returns true if a row of `batch` is its key's winner, although `is_stored` is false for that row.
    fn has_unstored_winner(&self, partition: u32, batch: &RecordBatch, is_stored: &[bool]) -> Result<bool> {
        let offsets = offsets_of(&self.schema, batch);
        let keys = self.keys_of(batch)?;
        let state = self.state.read();
        let is_winner =
            |row: usize| state.index.winner_in(partition as usize, keys[row]) == Some(offsets[row] as Offset);
        Ok((0..keys.len()).any(|row| !is_stored[row] && is_winner(row)))
    }
}

impl PartitionRows {
    /// Prepares an upsert table's partition for the rows of `manifest`. Returns the offset from which those rows are
    /// new to the partition.
    fn begin_indexing(&mut self, manifest: &Manifest) -> Offset {
        // A merged segment lacks rows that later ones supersede, so its rows are right only together with all that
        // follow. A partition that is behind therefore serves nothing until it has the whole manifest.
        if self.position() < manifest.position {
            self.is_loaded = false;
        }
        // An earlier call that failed half way may have added rows past the position.
        let end_of_parts = self.parts.last().map_or(0, |part| part.last_offset + 1);
        self.position().max(end_of_parts)
    }

    /// Removes and returns the parts that stored segments make needless.
    ///
    /// An append table reads its stored rows from their files, so it drops all its parts before `stored_until`. An
    /// upsert table needs its stored rows as parts, so it exchanges its own for `replacements`.
    fn remove_stored_parts(
        &mut self,
        schema: &Schema,
        replacements: Vec<Replacement>,
        stored_until: Offset,
    ) -> Result<Vec<Part>> {
        for replacement in &replacements {
            part::split_at(schema, &mut self.parts, replacement.offsets.end)?;
        }
        part::split_at(schema, &mut self.parts, stored_until)?;

        let mut removed = Vec::new();
        for Replacement { offsets, mut parts } in replacements {
            let indexes = part::within(&self.parts, &offsets);
            let old_parts = &self.parts[indexes.clone()];
            part::copy_shown(old_parts, &mut parts);
            // The count of superseded rows is what calls for a merge. A merge has already dropped all the rows that it
            // could, so only a segment that is stored for the first time keeps its count.
            let is_newly_stored = offsets.start >= self.manifest.position;
            if is_newly_stored && let Some(first) = parts.first_mut() {
                first.superseded_rows = old_parts.iter().map(|part| part.superseded_rows).sum();
            }
            removed.extend(self.parts.splice(indexes, parts));
        }
        if !schema.is_upsert {
            let indexes = part::within(&self.parts, &(0..stored_until));
            removed.extend(self.parts.drain(indexes));
        }
        Ok(removed)
    }

    /// Holds the files of the segments that have arrived, and notes where each segment came from.
    fn add_arrivals(&mut self, arrivals: Vec<LocalSegment>) {
        for LocalSegment { segment, source, files, .. } in arrivals {
            let names = segment.files().map(|file| file.name.clone());
            self.files.extend(names.zip(files));
            self.sources.insert(segment.start, source);
            self.newest_timestamp = self.newest_timestamp.max(segment.newest);
        }
    }

    /// Makes `manifest` the partition's own, and forgets what it has stored, removed or dismissed.
    fn set_manifest(&mut self, manifest: Arc<Manifest>) {
        self.unsealed.drop_before(manifest.position);
        let starts_a_segment = |offset: Offset| !manifest.within(&(offset..offset + 1)).is_empty();
        self.sources.retain(|start, _| starts_a_segment(*start));
        if manifest.dismissed_until > self.manifest.dismissed_until {
            self.rejected_keys.dismiss_before(manifest.dismissed_until);
        }
        self.stored_gaps = Gaps::of_manifest(&manifest);
        self.is_loaded = true;
        self.manifest = manifest;
    }

    /// Removes and returns the files that the manifest no longer lists.
    fn take_unused_files(&mut self) -> Vec<Arc<FileHandle>> {
        let listed: HashSet<_> = self.manifest.files().map(|file| &file.name).collect();
        self.files.extract_if(|name, _| !listed.contains(name)).map(|(_, file)| file).collect()
    }
}
