//! Rewrites a stored segment with those of its rejects that now fit as rows. It needs only the table's own files.

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;
use foldhash::HashMap;
use weirgate_ids::Offset;
use weirgate_manifest::{Manifest, Origin, Segment};

use super::index::DecodedSlice;
use super::index::KeyHash;
use super::part::offsets_of;
use super::unchanged::{Earlier, Placing, RowOf};
use super::{Draft, Rows};
use crate::decode::{BATCH_ROWS, Decoder, Obstacle, Reject};
use crate::schema::Schema;
use crate::store::formats;
use crate::{Result, unexpected};

/// One pass over a partition's segments, in the order of their offsets.
#[derive(Default)]
pub struct Retake {
    /// In a table that follows changes, this has each key's latest reject so far, with its row if it has become one.
    latest: HashMap<KeyHash, Earlier>,
}

pub enum Retaken {
    /// No reject of the segment fits.
    Nothing,
    /// This segment can take the old one's place.
    Draft(Box<Draft>),
    Stopped(Obstacle),
}

/// Returns the rows of `batches` in the order of their offsets.
fn in_offset_order(schema: &Schema, batches: &[RecordBatch]) -> Result<Vec<RecordBatch>> {
    let mut rows = Vec::new();
    for (index, batch) in batches.iter().enumerate() {
        rows.extend(offsets_of(schema, batch).iter().enumerate().map(|(row, offset)| (*offset, (index, row))));
    }
    rows.sort_unstable();
    let batches = Vec::from_iter(batches);
    let gather = |chunk: &[(i64, (usize, usize))]| {
        let gathered = interleave_record_batch(&batches, &Vec::from_iter(chunk.iter().map(|(_, row)| *row)));
        super::part::join(schema, [&gathered.map_err(unexpected)?])
    };
    rows.chunks(BATCH_ROWS).map(gather).collect()
}

impl Rows {
    /// Reads a segment's rejects. Its files must have been [checked](Self::check_files).
    pub fn stored_rejects(&self, segment: &Segment) -> Result<Vec<Reject>> {
        segment.reject_file.as_ref().map_or(Ok(Vec::new()), |file| formats::read_rejects(&self.folder, file))
    }

    /// Decodes again those of a segment's `rejects` that have not been dismissed. An upsert table must be loaded.
    pub fn draft_retaken(
        &self,
        retake: &mut Retake,
        partition: u32,
        manifest: &Manifest,
        segment: &Segment,
        rejects: &[Reject],
    ) -> Result<Retaken> {
        let (dismissed, open) =
            rejects.split_at(rejects.partition_point(|reject| reject.offset < manifest.dismissed_until));
        let mut still_rejected = dismissed.to_vec();
        let mut batches = Vec::new();
        let mut covered_until: Offset = 0;
        for chunk in open.chunks(BATCH_ROWS.min(self.schema.max_batch_rows())) {
            let mut decoder = Decoder::new(&self.schema, &self.source, partition);
            if let Err(obstacle) = chunk.iter().try_for_each(|reject| decoder.push(reject.record())) {
                return Ok(Retaken::Stopped(obstacle));
            }
            let mut slice = self.with_keys(decoder.finish()?)?;
            let filled = self.fill_unchanged(partition, &mut slice, Placing::Among(&retake.latest))?;
            covered_until = covered_until.max(filled.covered_until);
            if self.schema.follows_changes {
                self.note_retaken(retake, &slice)?;
            }
            still_rejected.extend(slice.decoded.rejects);
            batches.push(slice.decoded.batch);
        }
        if still_rejected == rejects {
            return Ok(Retaken::Nothing);
        }

        if let Some(file) = &segment.file {
            batches.extend(formats::read_rows(&self.folder, file, &self.schema)?);
        }
        let offsets = segment.start..segment.end;
        let origin = Origin { partition, offsets, generation: manifest.generation, rewrites: Some(manifest.rewrites) };
        let draft = self.encode(&origin, segment.clone(), in_offset_order(&self.schema, &batches)?, &still_rejected)?;
        Ok(Retaken::Draft(Box::new(Draft { covered_until, ..draft })))
    }

    fn note_retaken(&self, retake: &mut Retake, slice: &DecodedSlice) -> Result<()> {
        let batch = &slice.decoded.batch;
        let offsets = offsets_of(&self.schema, batch);
        let rows = slice.keys.iter().enumerate().map(|(row, key)| {
            (*key, Earlier { offset: offsets[row] as Offset, row: Some(RowOf { batch: batch.clone(), row }) })
        });
        let rejects = self.keys_of_rejects(&slice.decoded.rejects)?.into_iter();
        for (key, earlier) in
            rows.chain(rejects.map(|(key, reject)| (key, Earlier { offset: reject.offset, row: None })))
        {
            if retake.latest.get(&key).is_none_or(|known| known.offset < earlier.offset) {
                retake.latest.insert(key, earlier);
            }
        }
        Ok(())
    }
}
