//! Writes stored segments again: several as one, without the rows that have lost; or the start of one, for a seek.

use std::ops::Range;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use foldhash::HashMap;
use weirgate_manifest::{Manifest, Origin, Segment};

use super::index::Facts;
use super::part::{self, offsets_of};
use super::{Draft, Rows};
use crate::decode::{BATCH_ROWS, Unknown};
use crate::store::formats;
use crate::{Result, unexpected};

/// So many small segments become one, of no more than this size in memory.
const MERGED_AT_ONCE: usize = 8;
const MERGED_BYTES: u64 = 64 << 20;
const MERGED_ROWS: u64 = 1 << 20;
/// A segment is written again by itself if this many of its rows have lost, and half of them.
const WORTH_DROPPING: u64 = 4096;

impl Rows {
    /// The offsets of segments that are worth merging. They were sealed within `longest_span` of each other.
    pub fn next_to_merge(&self, partition: u32, longest_span: Option<u64>) -> Option<Range<u64>> {
        let state = self.state.read();
        let (segments, parts) =
            (&state.partitions[partition as usize].manifest.segments, &state.partitions[partition as usize].parts);
        let beaten = |segment: &Segment| {
            parts[part::within(parts, &(segment.start..segment.end))].iter().map(|part| part.beaten).sum::<u64>()
        };
        if let Some(wasteful) = segments.iter().find(|segment| beaten(segment) >= WORTH_DROPPING.max(segment.rows / 2))
        {
            return Some(wasteful.start..wasteful.end);
        }
        let weigh = |some: &[Segment]| {
            let weights = some.iter().map(|segment| 1 + segment.rows + segment.rejects);
            let (total, span) =
                (weights.clone().sum::<u64>(), some[0].sealed_at.abs_diff(some[some.len() - 1].sealed_at));
            let is_small = total <= MERGED_ROWS && some.iter().map(|segment| segment.size).sum::<u64>() <= MERGED_BYTES;
            // The largest at least doubles, so a row is written only a few times.
            let is_even = weights.max() <= Some(total / 2);
            let may_mix =
                !some.iter().any(|segment| segment.is_skipped) && longest_span.is_none_or(|longest| span <= longest);
            (is_small && is_even && may_mix).then_some((total, some[0].start, some[some.len() - 1].end))
        };
        segments.windows(MERGED_AT_ONCE).filter_map(weigh).min().map(|(_, start, end)| start..end)
    }

    /// Call it before either of the next two, with the offsets that they are to read.
    pub async fn check_files(&self, manifest: &Manifest, offsets: &Range<u64>) -> Result<()> {
        for file in manifest.segments[manifest.within(offsets)].iter().flat_map(Segment::files) {
            self.folder.check(file).await?;
        }
        Ok(())
    }

    pub fn draft_merged(&self, partition: u32, offsets: Range<u64>) -> Result<Draft> {
        self.rewrite(partition, &self.manifest(partition), offsets, self.schema.is_upsert)
    }

    /// `offsets` are the first of a segment of `manifest`, which need not have been followed.
    pub fn draft_start(&self, partition: u32, manifest: &Manifest, offsets: Range<u64>) -> Result<Draft> {
        self.rewrite(partition, manifest, offsets, false)
    }

    fn rewrite(&self, partition: u32, manifest: &Manifest, offsets: Range<u64>, drops_losers: bool) -> Result<Draft> {
        let old = &manifest.segments[manifest.within(&offsets)];
        let (mut batches, mut rejects, mut unknown) = (Vec::new(), Vec::new(), Unknown::default());
        let mut merged = Segment::default();
        for segment in old {
            match &segment.file {
                None => {}
                Some(_) if drops_losers => batches.extend(self.local_rows(partition, segment)),
                Some(file) => batches.extend(formats::read_rows(&self.folder, file, &self.schema.arrow)?),
            }
            if let Some(file) = &segment.reject_file {
                rejects.extend(formats::read_rejects(&self.folder, file)?);
            }
            unknown.add_all(&segment.unknown_fields);
            if segment.end <= offsets.end {
                merged.complete_as_of = merged.complete_as_of.max(segment.complete_as_of);
            }
            (merged.lost, merged.newest) = (merged.lost + segment.lost, merged.newest.max(segment.newest));
            (merged.sealed_at, merged.is_skipped) = (merged.sealed_at.max(segment.sealed_at), segment.is_skipped);
        }
        rejects.retain(|reject| offsets.contains(&reject.offset));
        merged.dismissed = rejects.partition_point(|reject| reject.offset < manifest.dismissed_until) as u64;
        let is_before_end =
            |batch| offsets_of(&self.schema, batch).iter().map(|offset| (*offset as u64) < offsets.end).collect();
        let (kept, covered_until) = if drops_losers {
            self.standing(partition, &batches)?
        } else {
            (batches.iter().map(is_before_end).collect(), 0)
        };
        let (mut joined, mut waiting) = (Vec::new(), Vec::new());
        for (at, (batch, kept)) in batches.iter().zip(kept).enumerate() {
            waiting.push(filter_record_batch(batch, &BooleanArray::from(kept)).map_err(unexpected)?);
            if at + 1 == batches.len() || waiting.iter().map(RecordBatch::num_rows).sum::<usize>() >= BATCH_ROWS {
                joined.push(part::join(&self.schema, &std::mem::take(&mut waiting))?);
            }
        }
        drop(batches);
        let origin = Origin { partition, offsets, generation: manifest.generation, rewrites: Some(manifest.rewrites) };
        let draft = self.encode(&origin, Segment { unknown_fields: unknown.0, ..merged }, joined, &rejects)?;
        Ok(Draft { covered_until, ..draft })
    }

    fn local_rows(&self, partition: u32, segment: &Segment) -> Vec<RecordBatch> {
        let parts = &self.state.read().partitions[partition as usize].parts;
        parts[part::within(parts, &(segment.start..segment.end))].iter().map(|part| part.batch.clone()).collect()
    }

    /// Which rows have not lost to a stored one; one that is not stored could still be lost. Deletes stand like any row.
    /// Also gives the offset after the last row that covers an earlier one that is dropped.
    fn standing(&self, partition: u32, batches: &[RecordBatch]) -> Result<(Vec<Vec<bool>>, u64)> {
        let (index, mut kept, mut covered_until) = (partition as usize, Vec::<Vec<bool>>::new(), 0);
        // For keys whose winner is not stored: the best of these rows so far, as its version and place.
        let mut best = HashMap::<_, (i64, usize, usize)>::default();
        for (at, batch) in batches.iter().enumerate() {
            let (keys, offsets, state) = (self.keys_of(batch)?, offsets_of(&self.schema, batch), self.state.read());
            kept.push(vec![true; keys.len()]);
            for (row, (key, offset)) in keys.into_iter().zip(offsets.iter().map(|offset| *offset as u64)).enumerate() {
                let winner = state.index.winner_in(index, key).unwrap_or(offset);
                if winner < state.partitions[index].manifest.position {
                    kept[at][row] = winner == offset;
                    covered_until = covered_until.max(if winner > offset { winner + 1 } else { 0 });
                    continue;
                }
                let own = (Facts::of(&self.schema, batch, row).version, at, row);
                let Some(earlier) = best.insert(key, own) else { continue };
                let (_, loser_at, loser_row) = own.min(earlier);
                kept[loser_at][loser_row] = false;
                best.insert(key, own.max(earlier));
                covered_until = covered_until.max(if own > earlier { offset + 1 } else { 0 });
            }
        }
        Ok((kept, covered_until))
    }
}
