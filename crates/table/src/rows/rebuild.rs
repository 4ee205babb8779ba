//! Finds the segments whose files are damaged, and makes such a segment again from its records in the log.

use std::sync::Arc;

use arrow::array::RecordBatch;
use weirgate_ids::Offset;
use weirgate_log::Fetch;
use weirgate_manifest::{Manifest, Origin, Segment};

use super::{Draft, Rows};
use crate::decode::BATCH_ROWS;
use crate::{Reject, Result};

/// Gathers the rows and rejects of a damaged segment while its records are read again.
///
/// Pass it to [`Rows::read_again`] until it [is done](Self::is_done), and then to [`Rows::draft_rebuilt`].
pub struct Rebuild {
    partition: u32,
    manifest: Arc<Manifest>,
    /// The damaged segment, as `manifest` has it.
    segment: Segment,
    /// The next offset to read.
    pub next: Offset,
    batches: Vec<RecordBatch>,
    rejects: Vec<Reject>,
    /// This is set if a record has been met whose row the records alone do not give.
    is_hopeless: bool,
}

impl Rebuild {
    pub fn new(partition: u32, manifest: Arc<Manifest>, segment: Segment) -> Self {
        Self {
            partition,
            manifest,
            next: segment.start,
            segment,
            batches: Vec::new(),
            rejects: Vec::new(),
            is_hopeless: false,
        }
    }

    /// Returns true once the log has been read to the segment's end, or there is no use in reading on.
    pub fn is_done(&self) -> bool {
        self.next >= self.segment.end || self.is_hopeless
    }
}

impl Rows {
    /// Returns the segments of `manifest` that this node has found to be damaged.
    pub fn damaged(&self, manifest: &Manifest) -> Vec<Segment> {
        let is_damaged = |segment: &&Segment| segment.files().any(|file| self.folder.is_damaged(file));
        manifest.segments.iter().filter(is_damaged).cloned().collect()
    }

    /// Returns what is left of a damaged segment if its damaged files are given up. What they held counts as lost.
    pub fn without_damaged_files(&self, segment: &Segment) -> Segment {
        let &Segment { start, end, sealed_at, lost, rejects, dismissed, .. } = segment;
        let are_rows_damaged = segment.file.as_ref().is_some_and(|file| self.folder.is_damaged(file));
        if are_rows_damaged {
            Segment { start, end, sealed_at, lost: end - start, ..Segment::default() }
        } else {
            // The damaged file is the one with the rejects. Those that were dismissed are no loss.
            Segment { lost: lost + rejects - dismissed, rejects: 0, dismissed: 0, reject_file: None, ..segment.clone() }
        }
    }

    /// Decodes the segment's records in `fetch`, which must be a read that began at `rebuild.next`. Their
    /// schemas must be among the known ones.
    pub fn read_again(&self, rebuild: &mut Rebuild, fetch: &Fetch) -> Result<()> {
        let end = rebuild.segment.end;
        let records = Vec::from_iter(fetch.records(rebuild.next).take_while(|record| record.offset < end));
        for batch_records in records.chunks(BATCH_ROWS.min(self.schema.max_batch_rows())) {
            let mut decoder = self.decoder(rebuild.partition);
            if batch_records.iter().any(|record| decoder.push(*record).is_err()) {
                rebuild.is_hopeless = true;
                return Ok(());
            }
            let decoded = decoder.finish()?;
            rebuild.is_hopeless |= !decoded.omissions.is_empty();
            rebuild.batches.push(decoded.batch);
            rebuild.rejects.extend(decoded.rejects);
        }
        rebuild.next = fetch.next;
        Ok(())
    }

    /// Makes a segment of the records that were read again. Returns `None` unless that segment is certain to have
    /// everything that the damaged one had.
    pub fn draft_rebuilt(&self, rebuild: Rebuild) -> Result<Option<Draft>> {
        if rebuild.is_hopeless {
            return Ok(None);
        }
        let Rebuild { partition, manifest, segment: old, batches, rejects, .. } = rebuild;
        let origin = Origin {
            partition,
            offsets: old.start..old.end,
            generation: manifest.generation,
            rewrites: Some(manifest.rewrites),
        };
        let dismissed = rejects.partition_point(|reject| reject.offset < manifest.dismissed_until) as u64;
        let draft = self.encode(&origin, Segment { dismissed, ..old.clone() }, batches, &rejects)?;
        // A record that used to be a row may not fit a column that has been added since.
        let has_new_rejects = draft.segment.rejects > old.rejects;
        let is_complete = self.has_all_records(&draft.segment, &old) && !has_new_rejects;
        Ok(is_complete.then_some(draft))
    }

    /// Returns true if `rebuilt` is certain to have been made from all the records that `old` was made from.
    fn has_all_records(&self, rebuilt: &Segment, old: &Segment) -> bool {
        let records = rebuilt.rows + rebuilt.rejects;
        if !self.schema.is_upsert {
            // The log can only have lost records since then, so the same number means the same records.
            return records == old.rows + old.rejects;
        }
        // A merge may have dropped rows from an upsert table's segment, so its count proves nothing. A record at every
        // offset is proof, except in a table with versions. There a delete takes its version from the row that it
        // deleted, which the records alone do not tell.
        let has_every_offset = records == old.end - old.start;
        if has_every_offset && self.schema.version_column.is_none() {
            return true;
        }
        // The only other proof is a file of rows with the very same bytes.
        let hash_of_rows = |segment: &Segment| segment.file.as_ref().map(|file| file.hash);
        hash_of_rows(rebuilt) == hash_of_rows(old)
    }
}
