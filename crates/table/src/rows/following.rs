//! Brings a partition into line with its manifest. The files that the journal has committed are the truth.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use foldhash::HashSet;
use weirgate_api::{CopySource, Reason};
use weirgate_manifest::{Manifest, Segment, StoredFile};

use super::part::{self, Part, offsets_of};
use super::{Draft, Gaps, Rows};
use crate::store::{Held, formats};
use crate::{Result, unexpected};

/// A stored segment whose files are now on this node.
pub struct Arrival {
    segment: Segment,
    source: CopySource,
    held: Vec<Arc<Held>>,
    /// In an upsert table, a mapped copy of its rows, if they are known to be the replica's own.
    own_rows: Option<Vec<RecordBatch>>,
}

/// An upsert table reads all its rows, and the keys of the rejects that have not been dismissed.
fn is_read_on_arrival(segment: &Segment, file: &StoredFile) -> bool {
    segment.file.as_ref() == Some(file) || segment.dismissed < segment.rejects
}

impl Rows {
    /// Those of `manifest` that have yet to arrive.
    pub fn lacking(&self, partition: u32, manifest: &Manifest) -> Vec<Segment> {
        let known = self.manifest(partition);
        let is_known = |segment: &&Segment| {
            known.segments[known.within(&(segment.start..segment.end))]
                .first()
                .is_some_and(|own| own.has_content_of(segment))
        };
        manifest.segments.iter().filter(|segment| !is_known(segment)).cloned().collect()
    }

    /// `None` unless the draft has the very bytes of the stored segment.
    pub fn arrive_as_drafted(&self, segment: &Segment, draft: Draft, source: CopySource) -> Result<Option<Arrival>> {
        let hashes = |segment: &Segment| [&segment.file, &segment.reject_file].map(|file| Some(file.as_ref()?.hash));
        if hashes(segment) != hashes(&draft.segment) {
            return Ok(None);
        }
        let held = segment.files().zip(&draft.contents).map(|(file, bytes)| self.folder.keep(file, bytes));
        let own_rows = self.schema.is_upsert.then(|| self.mapped(draft.batches));
        Ok(Some(Arrival { segment: segment.clone(), source, held: held.collect::<Result<_>>()?, own_rows }))
    }

    /// From the store, unless this node has copies.
    pub async fn arrive_from_store(&self, segment: Segment) -> Result<Arrival> {
        let (mut held, mut source) = (Vec::new(), CopySource::Kept);
        for file in segment.files() {
            let (local, is_downloaded) = match self.folder.obtain(file).await {
                // The other segments can still be read, and the stream too. A query that needs this file fails.
                Err(error) if error.reason() == Reason::Damaged => (self.folder.hold(&file.name), false),
                obtained => obtained?,
            };
            source = if is_downloaded { CopySource::Downloaded } else { source };
            held.push(local);
        }
        for file in segment.files().filter(|file| self.schema.is_upsert && is_read_on_arrival(&segment, file)) {
            self.folder.check(file).await?;
        }
        Ok(Arrival { segment, source, held, own_rows: None })
    }

    /// Where there is no room for a local copy, the rows stay in memory.
    fn mapped(&self, batches: Vec<RecordBatch>) -> Vec<RecordBatch> {
        let warn = |error: &_| {
            tracing::warn!("a segment of an upsert table is kept in memory, since its local copy failed: {error}")
        };
        match batches.is_empty() {
            true => batches,
            false => formats::mapped(&self.folder, &self.schema.arrow, &batches).inspect_err(warn).unwrap_or(batches),
        }
    }

    /// `manifest` is of the generation that it holds, if it holds one, and `arrivals` are all that it lacks. If the manifest is
    /// past its position, nothing may be read into it meanwhile. Queries see the old segments or the new, never a mix.
    ///
    /// False if an upsert table has shown rows that the stored ones contradict. Then it must be loaded again.
    pub fn follow(&self, partition: u32, manifest: Arc<Manifest>, mut arrivals: Vec<Arrival>) -> Result<bool> {
        let swaps = match self.schema.is_upsert {
            true => self.index_arrivals(partition, &manifest, &mut arrivals)?,
            false => Some(Vec::new()),
        };
        let Some(swaps) = swaps else { return Ok(false) };
        let mut old_parts = Vec::new();
        let retired = self.state.write().change(partition as usize, |own| {
            for end in swaps.iter().map(|(offsets, _)| offsets.end).chain([manifest.position]) {
                part::split_at(&self.schema, &mut own.parts, end)?;
            }
            for (offsets, mut parts) in swaps {
                let places = part::within(&own.parts, &offsets);
                part::carry_over(&own.parts[places.clone()], &mut parts);
                // A merge has dropped all that it could, so its rows must not call for another.
                if let Some(first) = parts.first_mut().filter(|_| offsets.start >= own.manifest.position) {
                    first.beaten = own.parts[places.clone()].iter().map(|part| part.beaten).sum();
                }
                old_parts.extend(own.parts.splice(places, parts));
            }
            if !self.schema.is_upsert {
                old_parts.extend(own.parts.drain(part::within(&own.parts, &(0..manifest.position))));
            }
            for Arrival { segment, source, held, .. } in arrivals {
                own.held.extend(segment.files().map(|file| file.name.clone()).zip(held));
                own.sources.insert(segment.start, source);
                own.newest = own.newest.max(segment.newest);
            }
            own.unsealed.pass(manifest.position);
            own.sources.retain(|start, _| !manifest.within(&(*start..start + 1)).is_empty());
            if manifest.dismissed_until > own.manifest.dismissed_until {
                own.rejected_keys.dismiss_before(manifest.dismissed_until);
            }
            own.stored_gaps = Gaps::of_manifest(&manifest);
            own.is_whole = true;
            own.manifest = manifest;
            let kept: HashSet<_> = own.manifest.files().map(|file| &file.name).collect();
            Ok::<_, crate::Error>(Vec::from_iter(own.held.extract_if(|name, _| !kept.contains(name))))
        })?;
        // Freeing memory and deleting files must hold up no query.
        retired.iter().for_each(|(_, file)| file.retire());
        Ok(true)
    }

    /// Takes in the stored rows that an upsert table has not read. Gives the parts that are to replace those that it has.
    fn index_arrivals(&self, partition: u32, manifest: &Manifest, arrivals: &mut [Arrival]) -> Result<Option<Swaps>> {
        let next = {
            let own = &mut self.state.write().partitions[partition as usize];
            // A merged segment lacks rows that later ones replace, so nothing between here and the end can be shown.
            own.is_whole &= own.position() >= manifest.position;
            own.position().max(own.parts.last().map_or(0, |part| part.last + 1))
        };
        let (mut swaps, mut doubted) = (Vec::new(), Vec::new());
        for Arrival { segment, own_rows, .. } in arrivals {
            let (offsets, is_own) = (segment.start..segment.end, own_rows.is_some());
            let batches = match (own_rows.take(), &segment.file) {
                (None, Some(file)) => self.mapped(formats::read_rows(&self.folder, file, &self.schema.arrow)?),
                (own, _) => own.unwrap_or_default(),
            };
            for batch in &batches {
                let known = offsets_of(&self.schema, batch).partition_point(|offset| (*offset as u64) < next);
                let new = batch.slice(known, batch.num_rows() - known);
                let keys = self.keys_of(&new)?;
                self.state.write().add_part(&self.schema, partition as usize, new, &keys);
            }
            if let Some(file) = segment.reject_file.as_ref().filter(|file| !is_own && is_read_on_arrival(segment, file))
            {
                let mut rejects = formats::read_rejects(&self.folder, file)?;
                rejects.retain(|reject| reject.offset >= manifest.dismissed_until);
                let keys = self.keys_of_rejects(&rejects)?;
                self.state.write().partitions[partition as usize].rejected_keys.add(keys);
            }
            if offsets.start < next {
                doubted.extend((!is_own).then(|| (offsets.clone(), batches.clone())));
                swaps.push((offsets, batches.into_iter().filter_map(|batch| Part::new(&self.schema, batch)).collect()));
            }
        }
        for (offsets, stored) in doubted {
            if !self.agrees(partition, &offsets, &stored)? {
                self.state.write().partitions[partition as usize].is_whole = false;
                return Ok(None);
            }
        }
        Ok(Some(swaps))
    }

    /// Whether the stored rows are the replica's own, less some that have lost.
    fn agrees(&self, partition: u32, offsets: &Range<u64>, stored: &[RecordBatch]) -> Result<bool> {
        let stored = part::join(&self.schema, stored)?;
        let (stored_offsets, mut matched) = (offsets_of(&self.schema, &stored), 0);
        for batch in self.with(partition, |own| part::rows_in(&self.schema, &own.parts, offsets))? {
            let own_offsets = offsets_of(&self.schema, &batch);
            let is_stored: Vec<_> =
                own_offsets.iter().map(|offset| stored_offsets.binary_search(offset).is_ok()).collect();
            let (keys, state) = (self.keys_of(&batch)?, self.state.read());
            let wins =
                |row: usize| state.index.winner_in(partition as usize, keys[row]) == Some(own_offsets[row] as u64);
            if (0..keys.len()).any(|row| !is_stored[row] && wins(row)) {
                return Ok(false);
            }
            drop(state);
            let kept = filter_record_batch(&batch, &BooleanArray::from(is_stored)).map_err(unexpected)?;
            if kept.columns() != stored.slice(matched, kept.num_rows()).columns() {
                return Ok(false);
            }
            matched += kept.num_rows();
        }
        Ok(matched == stored.num_rows())
    }
}

type Swaps = Vec<(Range<u64>, Vec<Part>)>;
