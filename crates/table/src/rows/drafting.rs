//! Makes a segment's files from a replica's own rows: to offer them, or to see whether they are those that were stored.

use std::ops::Range;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::max;
use arrow::datatypes::TimestampMillisecondType;
use bytes::Bytes;
use weirgate_manifest::{Origin, Segment, StoredFile};
use xxhash_rust::xxh3::xxh3_64;

use super::{Consuming, Rows, part, size_of_rejects};
use crate::schema::Extra;
use crate::store::formats;
use crate::{Reject, Result};

/// A segment whose files are in memory. It counts once they are in the store, and the journal has it.
pub struct Draft {
    pub segment: Segment,
    pub covered_until: u64,
    /// One for each of the segment's files.
    pub(super) contents: Vec<Bytes>,
    pub(super) batches: Vec<RecordBatch>,
}

impl Rows {
    pub fn consuming(&self, partition: u32) -> Option<Consuming> {
        self.with(partition, |own| own.unsealed.consuming())
    }

    /// Gives the consuming segment an end, if it starts before `offset`.
    pub fn close_before(&self, partition: u32, offset: u64) {
        self.state.write().partitions[partition as usize].unsealed.close_before(offset);
    }

    /// Where this replica would end the next segment, if it is due.
    pub fn proposed_end(&self, partition: u32) -> Option<u64> {
        self.with(partition, |own| own.unsealed.runs().next().filter(|(_, is_open)| !is_open).map(|(run, _)| run.end))
    }

    /// Whether retention took unsealed offsets before `end` from this replica.
    pub fn has_lost(&self, partition: u32, end: u64) -> bool {
        self.with(partition, |own| own.unsealed.lost_in(&(0..end)) > 0)
    }

    /// Of offsets that it has read, and that are not stored.
    pub fn draft(&self, partition: u32, offsets: Range<u64>, now: i64) -> Result<Draft> {
        let (origin, segment, batches, rejects) = self.with(partition, |own| {
            let origin =
                Origin { partition, offsets: offsets.clone(), generation: own.manifest.generation, rewrites: None };
            let (unknown_fields, lost) = (own.unsealed.unknown_before(offsets.end).0, own.unsealed.lost_in(&offsets));
            let segment = Segment { unknown_fields, lost, sealed_at: now, ..Segment::default() };
            (
                origin,
                segment,
                part::rows_in(&self.schema, &own.parts, &offsets),
                own.unsealed.rejects_in(&offsets).to_vec(),
            )
        });
        let (batches, at) = (batches?, self.schema.at(Extra::Timestamp));
        let times = batches.iter().filter_map(|batch| max(batch.column(at).as_primitive::<TimestampMillisecondType>()));
        let newest = times.chain(rejects.iter().map(|reject| reject.timestamp)).max();
        self.encode(&origin, Segment { newest, ..segment }, batches, &rejects)
    }

    pub(super) fn encode(
        &self,
        origin: &Origin,
        facts: Segment,
        batches: Vec<RecordBatch>,
        rejects: &[Reject],
    ) -> Result<Draft> {
        let (rows, mut contents) = (batches.iter().map(|batch| batch.num_rows() as u64).sum(), Vec::new());
        let mut add = |kind, bytes: Vec<u8>| {
            let file = StoredFile {
                name: origin.name(kind, fastrand::u64(..)),
                bytes: bytes.len() as u64,
                hash: xxh3_64(&bytes),
            };
            contents.push(bytes.into());
            file
        };
        let parquet = (rows > 0).then(|| formats::encode_rows(&self.schema.arrow, &batches)).transpose()?;
        let segment = Segment {
            start: origin.offsets.start,
            end: origin.offsets.end,
            rows,
            size: (batches.iter().map(part::size_of_rows).sum::<usize>() + size_of_rejects(rejects)) as u64,
            file: parquet.map(|bytes| add("parquet", bytes)),
            rejects: rejects.len() as u64,
            reject_file: (!rejects.is_empty()).then(|| add("rejects", formats::encode_rejects(rejects))),
            ..facts
        };
        Ok(Draft { segment, covered_until: 0, contents, batches })
    }

    /// Once this returns, its files survive a crash.
    pub async fn upload(&self, draft: &Draft) -> Result<()> {
        for (file, bytes) in draft.segment.files().zip(&draft.contents) {
            self.folder.upload(file, bytes.clone()).await?;
        }
        Ok(())
    }
}
