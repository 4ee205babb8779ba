//! Finds the segments whose files are damaged, and makes one again from its records.

use std::sync::Arc;

use arrow::array::RecordBatch;
use weirgate_log::Fetch;
use weirgate_manifest::{Manifest, Origin, Segment};

use super::{Draft, Rows};
use crate::decode::{BATCH_ROWS, Decoder};
use crate::{Reject, Result};

/// The rows and rejects of a segment whose records are being read again.
pub struct Rebuild {
    partition: u32,
    manifest: Arc<Manifest>,
    segment: Segment,
    /// The next offset to read.
    pub next: u64,
    batches: Vec<RecordBatch>,
    rejects: Vec<Reject>,
}

impl Rebuild {
    pub fn new(partition: u32, manifest: Arc<Manifest>, segment: Segment) -> Self {
        Self { partition, manifest, next: segment.start, segment, batches: Vec::new(), rejects: Vec::new() }
    }

    pub fn is_done(&self) -> bool {
        self.next >= self.segment.end
    }
}

impl Rows {
    /// Gives the segments of `manifest` that this node has found to be damaged.
    pub fn damaged(&self, manifest: &Manifest) -> Vec<Segment> {
        let is_damaged = |segment: &&Segment| segment.files().any(|file| self.folder.is_damaged(file));
        manifest.segments.iter().filter(is_damaged).cloned().collect()
    }

    /// Gives what is left of a segment without its damaged files. What they held counts as lost.
    pub fn without_damaged_files(&self, segment: &Segment) -> Segment {
        let has_its_rows = segment.file.iter().all(|file| !self.folder.is_damaged(file));
        let &Segment { start, end, sealed_at, lost, rejects, dismissed, .. } = segment;
        match has_its_rows {
            true => Segment {
                lost: lost + rejects - dismissed,
                rejects: 0,
                dismissed: 0,
                reject_file: None,
                ..segment.clone()
            },
            false => Segment { start, end, sealed_at, lost: end - start, ..Segment::default() },
        }
    }

    /// Takes in a read that began at `rebuild.next`.
    pub fn read_again(&self, rebuild: &mut Rebuild, fetch: &Fetch) -> Result<()> {
        let records =
            Vec::from_iter(fetch.records(rebuild.next).take_while(|record| record.offset < rebuild.segment.end));
        for some in records.chunks(BATCH_ROWS.min(self.schema.batch_rows())) {
            let mut decoder = Decoder::new(&self.schema, rebuild.partition);
            some.iter().for_each(|record| decoder.push(*record));
            let decoded = decoder.finish()?;
            rebuild.batches.push(decoded.batch);
            rebuild.rejects.extend(decoded.rejects);
        }
        rebuild.next = fetch.next;
        Ok(())
    }

    /// Gives `None` unless the records that were read again are all that the segment had.
    ///
    /// The log can only have lost records since, so in an append table their number proves that. An upsert table's
    /// segment may have lost rows to a merge, so there it takes a record at every offset, or else the very same bytes.
    pub fn draft_rebuilt(
        &self,
        Rebuild { partition, manifest, segment: old, batches, rejects, .. }: Rebuild,
    ) -> Result<Option<Draft>> {
        let origin = Origin {
            partition,
            offsets: old.start..old.end,
            generation: manifest.generation,
            rewrites: Some(manifest.rewrites),
        };
        let dismissed = rejects.partition_point(|reject| reject.offset < manifest.dismissed_until) as u64;
        let draft = self.encode(&origin, Segment { dismissed, ..old.clone() }, batches, &rejects)?;
        let hash = |segment: &Segment| segment.file.as_ref().map(|file| file.hash);
        let new = &draft.segment;
        let has_all_records = match self.schema.is_upsert {
            false => new.rows + new.rejects == old.rows + old.rejects,
            // A delete's version comes from the row that it deleted, which the records alone do not give.
            true if self.schema.version.is_none() && new.rows + new.rejects == old.end - old.start => true,
            true => hash(new) == hash(&old),
        };
        // A column that was added since may not fit a record that was a row.
        let is_whole = has_all_records && new.rejects <= old.rejects;
        Ok(is_whole.then_some(draft))
    }
}
