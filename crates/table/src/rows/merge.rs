//! Rewrites stored segments.
//!
//! A merge writes several segments as one, and in an upsert table drops their superseded rows. A seek into the middle
//! of a segment writes the start of that segment as a segment of its own.

use std::ops::Range;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use foldhash::HashMap;
use weirgate_ids::Offset;
use weirgate_manifest::{Manifest, Origin, Segment};

use super::index::{KeyHash, RowRank};
use super::part::{self, Part, offsets_of};
use super::unchanged::has_old_row;
use super::{Draft, Rows};
use crate::decode::{BATCH_ROWS, UnknownFields};
use crate::store::formats;
use crate::{Result, Schema, unexpected};

/// A merge of small segments combines this many of them.
const SEGMENTS_PER_MERGE: usize = 8;
/// The rows and rejects of a merged segment may take this much memory.
const MAX_MERGED_BYTES: u64 = 64 << 20;
/// The segments of one merge may have this much [`weight`] together.
const MAX_MERGED_WEIGHT: u64 = 1 << 20;
/// A segment is rewritten by itself once at least this many of its rows are superseded, and at least half of them.
const MIN_SUPERSEDED_ROWS: u64 = 4096;
/// A merge keeps at most this many deletes of changed keys that it would otherwise drop. That is fewer than
/// [`MIN_SUPERSEDED_ROWS`], so they never make a segment worth rewriting again.
const MAX_KEPT_OLD_KEYS: usize = 1024;

/// Says what a rewrite does with the superseded rows of an upsert table.
#[derive(Clone, Copy)]
enum SupersededRows {
    Keep,
    Drop,
}

/// Consecutive segments that could be merged. The derived order puts the lightest first, and then the earliest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MergeCandidate {
    weight: u64,
    start: Offset,
    end: Offset,
}

/// The rows that a rewrite keeps.
struct KeptRows {
    /// For each batch, this says of each row whether it is kept.
    masks: Vec<Vec<bool>>,
    /// The offset after the last row that supersedes an earlier row which is dropped, or 0 if there is no such row. A
    /// seek to before this offset would need a dropped row back.
    covered_until: Offset,
}

/// One of the rows that are being merged. Of two rows of a key, the greater in the derived order is the one that wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Contender {
    version: i64,
    batch: usize,
    row: usize,
}

/// Measures the work of merging a segment. It is the number of its records plus one, so an empty segment counts too.
fn weight(segment: &Segment) -> u64 {
    1 + segment.rows + segment.rejects
}

/// Returns true if a segment has so many superseded rows that it is worth rewriting by itself.
fn is_mostly_superseded(segment: &Segment, parts: &[Part]) -> bool {
    let own_parts = &parts[part::within(parts, &(segment.start..segment.end))];
    let superseded_rows: u64 = own_parts.iter().map(|part| part.superseded_rows).sum();
    superseded_rows >= MIN_SUPERSEDED_ROWS.max(segment.rows / 2)
}

impl MergeCandidate {
    /// Returns `None` unless `segments` may be merged, and are worth merging.
    fn of(segments: &[Segment], max_span_ms: Option<u64>) -> Option<Self> {
        let first = segments.first()?;
        let last = segments.last()?;
        let total_weight: u64 = segments.iter().map(weight).sum();
        let total_bytes: u64 = segments.iter().map(|segment| segment.size).sum();
        let is_small = total_weight <= MAX_MERGED_WEIGHT && total_bytes <= MAX_MERGED_BYTES;
        // Even the largest segment must at least double, so that each row is rewritten only a few times.
        let is_even = segments.iter().all(|segment| weight(segment) <= total_weight / 2);
        let has_skipped = segments.iter().any(|segment| segment.is_skipped);
        let is_within_span = max_span_ms.is_none_or(|limit| first.sealed_at.abs_diff(last.sealed_at) <= limit);
        let is_worthwhile = is_small && is_even && !has_skipped && is_within_span;
        is_worthwhile.then_some(Self { weight: total_weight, start: first.start, end: last.end })
    }
}

/// Combines the fields of `segments` that do not come from their files, for a new segment that ends at `end`.
fn combine_metadata(segments: &[Segment], end: Offset) -> Segment {
    let mut combined = Segment::default();
    let mut unknown_fields = UnknownFields::default();
    for segment in segments {
        unknown_fields.add_all(&segment.unknown_fields);
        // `complete_as_of` is a claim about a segment's end, so it does not hold for a segment that is cut short.
        if segment.end <= end {
            combined.complete_as_of = combined.complete_as_of.max(segment.complete_as_of);
        }
        combined.lost += segment.lost;
        combined.newest = combined.newest.max(segment.newest);
        combined.sealed_at = combined.sealed_at.max(segment.sealed_at);
        combined.is_skipped = segment.is_skipped;
    }
    Segment { unknown_fields: unknown_fields.counts, ..combined }
}

/// Chooses the rows of `batches` whose offsets are before `end`.
fn keep_rows_before(schema: &Schema, batches: &[RecordBatch], end: Offset) -> KeptRows {
    let mask = |batch: &RecordBatch| -> Vec<bool> {
        offsets_of(schema, batch).iter().map(|offset| (*offset as Offset) < end).collect()
    };
    KeptRows { masks: batches.iter().map(mask).collect(), covered_until: 0 }
}

/// Keeps the latest deletes of changed keys, even if they are superseded. The new key's insert takes its large values
/// from such a delete, and its partition may not have stored that insert yet.
fn keep_old_keys(schema: &Schema, batches: &[RecordBatch], masks: &mut [Vec<bool>]) {
    let rows = batches.iter().zip(masks).flat_map(|(batch, mask)| {
        mask.iter_mut().enumerate().filter(move |(row, is_kept)| !**is_kept && has_old_row(schema, batch, *row))
    });
    for (_, is_kept) in rows.rev().take(MAX_KEPT_OLD_KEYS) {
        *is_kept = true;
    }
}

/// Filters each batch by its mask, and joins what is left into batches that have at least [`BATCH_ROWS`] rows each,
/// except for the last. It takes `batches` by value, so that they are freed before the result is encoded.
fn filter_and_join(schema: &Schema, batches: Vec<RecordBatch>, masks: Vec<Vec<bool>>) -> Result<Vec<RecordBatch>> {
    let mut joined = Vec::new();
    let mut waiting = Vec::new();
    for (batch, mask) in batches.iter().zip(masks) {
        waiting.push(filter_record_batch(batch, &BooleanArray::from(mask)).map_err(unexpected)?);
        if waiting.iter().map(RecordBatch::num_rows).sum::<usize>() >= BATCH_ROWS {
            joined.push(part::join(schema, &waiting)?);
            waiting.clear();
        }
    }
    if !waiting.is_empty() {
        joined.push(part::join(schema, &waiting)?);
    }
    Ok(joined)
}

impl Rows {
    /// Returns the offsets of the next segments to merge, or `None` if no merge is worthwhile.
    ///
    /// Segments are merged only if the first and the last were sealed within `max_span_ms` of each other.
    pub fn next_to_merge(&self, partition: u32, max_span_ms: Option<u64>) -> Option<Range<Offset>> {
        let state = self.state.read();
        let rows = &state.partitions[partition as usize];
        let segments = &rows.manifest.segments;
        if let Some(segment) = segments.iter().find(|segment| is_mostly_superseded(segment, &rows.parts)) {
            return Some(segment.start..segment.end);
        }
        let windows = segments.windows(SEGMENTS_PER_MERGE);
        let lightest = windows.filter_map(|window| MergeCandidate::of(window, max_span_ms)).min()?;
        Some(lightest.start..lightest.end)
    }

    /// Makes the files of the segments in `offsets` local, and checks them. Call it before [`Self::draft_merged`] or
    /// [`Self::draft_start`], because those cannot download.
    pub async fn check_files(&self, manifest: &Manifest, offsets: &Range<Offset>) -> Result<()> {
        for file in manifest.segments[manifest.within(offsets)].iter().flat_map(Segment::files) {
            self.folder.check(file).await?;
        }
        Ok(())
    }

    /// Makes one segment of the stored segments in `offsets`. An upsert table drops their superseded rows.
    pub fn draft_merged(&self, partition: u32, offsets: Range<Offset>) -> Result<Draft> {
        let superseded = if self.schema.is_upsert { SupersededRows::Drop } else { SupersededRows::Keep };
        self.rewrite(partition, &self.manifest(partition), offsets, superseded)
    }

    /// Makes a segment of `offsets`, which are the start of one segment of `manifest`. It reads only that segment's
    /// files, so `manifest` need not have been applied to the partition.
    pub fn draft_start(&self, partition: u32, manifest: &Manifest, offsets: Range<Offset>) -> Result<Draft> {
        self.rewrite(partition, manifest, offsets, SupersededRows::Keep)
    }

    /// Makes one segment of the rows and rejects that `manifest` has in `offsets`.
    fn rewrite(
        &self,
        partition: u32,
        manifest: &Manifest,
        offsets: Range<Offset>,
        superseded: SupersededRows,
    ) -> Result<Draft> {
        let old_segments = &manifest.segments[manifest.within(&offsets)];
        let mut batches = Vec::new();
        let mut rejects = Vec::new();
        for segment in old_segments {
            if let Some(file) = &segment.file {
                batches.extend(match superseded {
                    SupersededRows::Drop => self.indexed_rows(partition, segment),
                    SupersededRows::Keep => formats::read_rows(&self.folder, file, &self.schema)?,
                });
            }
            if let Some(file) = &segment.reject_file {
                rejects.extend(formats::read_rejects(&self.folder, file)?);
            }
        }
        rejects.retain(|reject| offsets.contains(&reject.offset));

        let KeptRows { masks, covered_until } = match superseded {
            SupersededRows::Drop => self.keep_unsuperseded_rows(partition as usize, &batches)?,
            SupersededRows::Keep => keep_rows_before(&self.schema, &batches, offsets.end),
        };
        let batches = filter_and_join(&self.schema, batches, masks)?;

        let dismissed = rejects.partition_point(|reject| reject.offset < manifest.dismissed_until) as u64;
        let mut metadata = Segment { dismissed, ..combine_metadata(old_segments, offsets.end) };
        // A segment does not say which of its offsets were lost. So one that is cut short keeps the whole count, up to
        // the number of its offsets that have no row or reject.
        let records = batches.iter().map(RecordBatch::num_rows).sum::<usize>() + rejects.len();
        metadata.lost = metadata.lost.min((offsets.end - offsets.start).saturating_sub(records as u64));
        let origin = Origin { partition, offsets, generation: manifest.generation, rewrites: Some(manifest.rewrites) };
        let draft = self.encode(&origin, metadata, batches, &rejects)?;
        Ok(Draft { covered_until, ..draft })
    }

    /// Returns a stored segment's rows from an upsert table's parts, without reading the segment's file.
    fn indexed_rows(&self, partition: u32, segment: &Segment) -> Vec<RecordBatch> {
        let parts = &self.state.read().partitions[partition as usize].parts;
        parts[part::within(parts, &(segment.start..segment.end))].iter().map(|part| part.batch.clone()).collect()
    }

    /// Chooses the rows of `batches` that no *stored* row supersedes. A delete is kept or dropped like any other row.
    ///
    /// A winner that is not stored does not count, because it could still be lost.
    fn keep_unsuperseded_rows(&self, partition: usize, batches: &[RecordBatch]) -> Result<KeptRows> {
        let mut masks = Vec::<Vec<bool>>::new();
        let mut covered_until: Offset = 0;
        // For each key whose winner is not stored, this has the best of its rows in `batches` so far.
        let mut best_rows = HashMap::<KeyHash, Contender>::default();
        for (batch_index, batch) in batches.iter().enumerate() {
            let keys = self.keys_of(batch)?;
            let offsets = offsets_of(&self.schema, batch);
            masks.push(vec![true; keys.len()]);
            let state = self.state.read();
            let stored_until = state.partitions[partition].manifest.position;
            for (row, key) in keys.into_iter().enumerate() {
                let offset = offsets[row] as Offset;
                let winner = state.index.winner_in(partition, key).unwrap_or(offset);
                if winner < stored_until {
                    masks[batch_index][row] = winner == offset;
                    if winner > offset {
                        covered_until = covered_until.max(winner + 1);
                    }
                    continue;
                }

                let version = RowRank::of_row(&self.schema, batch, row).version;
                let contender = Contender { version, batch: batch_index, row };
                let Some(earlier) = best_rows.insert(key, contender) else { continue };
                if contender > earlier {
                    masks[earlier.batch][earlier.row] = false;
                    covered_until = covered_until.max(offset + 1);
                } else {
                    masks[batch_index][row] = false;
                    best_rows.insert(key, earlier);
                }
            }
        }
        if self.state.read().partitions.len() > 1 {
            keep_old_keys(&self.schema, batches, &mut masks);
        }
        Ok(KeptRows { masks, covered_until })
    }
}
