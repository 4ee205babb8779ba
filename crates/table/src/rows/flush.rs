//! Makes a segment's files from a replica's own rows, and uploads them.
//!
//! The replica that writes a segment offers those files to the manifest. The other replicas make the same files to see
//! whether they match the stored ones, in which case they need no download.

use std::ops::Range;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::max;
use arrow::datatypes::TimestampMillisecondType;
use bytes::Bytes;
use weirgate_ids::Offset;
use weirgate_manifest::{Origin, Segment, StoredFile};
use xxhash_rust::xxh3::xxh3_64;

use super::{Rows, RunStats, part, size_of_rejects};
use crate::schema::{ExtraColumn, Schema};
use crate::store::formats;
use crate::{Reject, Result};

/// A segment whose files exist only in memory. It becomes part of the table once the files are in the store, and a
/// manifest that lists it is committed.
pub struct Draft {
    pub segment: Segment,
    /// After a merge that dropped rows, a seek to before this offset would need one of them back. Otherwise this is 0.
    pub covered_until: Offset,
    /// The content of each of the segment's files, in the order of [`Segment::files`].
    pub(super) contents: Vec<Bytes>,
    /// The rows that are in the segment's Parquet file.
    pub(super) batches: Vec<RecordBatch>,
}

/// Gives a new file a name that ends with `extension`, and describes the file for the manifest.
fn new_stored_file(origin: &Origin, extension: &str, content: &[u8]) -> StoredFile {
    StoredFile { name: origin.name(extension, fastrand::u64(..)), bytes: content.len() as u64, hash: xxh3_64(content) }
}

/// Returns the greatest timestamp among some rows and rejects, or `None` if there are none.
fn newest_timestamp(schema: &Schema, batches: &[RecordBatch], rejects: &[Reject]) -> Option<i64> {
    let column = schema.index_of(ExtraColumn::Timestamp);
    let of_rows =
        batches.iter().filter_map(|batch| max(batch.column(column).as_primitive::<TimestampMillisecondType>()));
    of_rows.chain(rejects.iter().map(|reject| reject.timestamp)).max()
}

impl Rows {
    /// Returns the partition's open run, which the manual calls its consuming segment, or `None` if no run is open.
    pub fn consuming(&self, partition: u32) -> Option<RunStats> {
        self.read_partition(partition, |rows| rows.unsealed.open_run())
    }

    /// Closes the partition's open run if it starts before `offset`, so that the run can be stored as a segment.
    pub fn close_before(&self, partition: u32, offset: Offset) {
        self.state.write().partitions[partition as usize].unsealed.close_before(offset);
    }

    /// Returns the offset at which this replica would end the next segment, or `None` if it has closed no run.
    pub fn proposed_end(&self, partition: u32) -> Option<Offset> {
        let first_run = self.read_partition(partition, |rows| rows.unsealed.runs().next())?;
        if first_run.is_open { None } else { Some(first_run.offsets.end) }
    }

    /// Returns true if this replica has lost any offset that is before `end` and is not stored yet.
    pub fn has_lost(&self, partition: u32, end: Offset) -> bool {
        self.read_partition(partition, |rows| rows.unsealed.lost_in(&(0..end)) > 0)
    }

    /// Makes a segment of `offsets`, which this replica must have read, and which must not be stored yet. `now_ms` is
    /// the time of day at which the segment counts as sealed.
    pub fn draft(&self, partition: u32, offsets: Range<Offset>, now_ms: i64) -> Result<Draft> {
        let state = self.state.read();
        let rows = &state.partitions[partition as usize];
        let generation = rows.manifest.generation;
        let unknown_fields = rows.unsealed.unknown_fields_before(offsets.end).counts;
        let lost = rows.unsealed.lost_in(&offsets);
        let batches = part::rows_in(&self.schema, &rows.parts, &offsets)?;
        let rejects = rows.unsealed.rejects_in(&offsets).to_vec();
        // Encoding is slow, so it is done without the lock.
        drop(state);

        let origin = Origin { partition, offsets, generation, rewrites: None };
        let newest = newest_timestamp(&self.schema, &batches, &rejects);
        let metadata = Segment { unknown_fields, lost, newest, sealed_at: now_ms, ..Segment::default() };
        self.encode(&origin, metadata, batches, &rejects)
    }

    /// Encodes rows and rejects as a segment's files. A segment with no rows, or with no rejects, lacks that file.
    ///
    /// This sets the segment's offsets, its files, its size and its numbers of rows and rejects. All its other fields
    /// come from `metadata`.
    pub(super) fn encode(
        &self,
        origin: &Origin,
        metadata: Segment,
        batches: Vec<RecordBatch>,
        rejects: &[Reject],
    ) -> Result<Draft> {
        let memory_bytes = batches.iter().map(part::size_of_rows).sum::<usize>() + size_of_rejects(rejects);
        let mut segment = Segment {
            start: origin.offsets.start,
            end: origin.offsets.end,
            rows: batches.iter().map(|batch| batch.num_rows() as u64).sum(),
            size: memory_bytes as u64,
            file: None,
            rejects: rejects.len() as u64,
            reject_file: None,
            ..metadata
        };
        let mut contents = Vec::new();
        if segment.rows > 0 {
            let content = formats::encode_rows(&self.schema, &batches)?;
            segment.file = Some(new_stored_file(origin, "parquet", &content));
            contents.push(Bytes::from(content));
        }
        if !rejects.is_empty() {
            let content = formats::encode_rejects(rejects);
            segment.reject_file = Some(new_stored_file(origin, "rejects", &content));
            contents.push(Bytes::from(content));
        }
        Ok(Draft { segment, covered_until: 0, contents, batches })
    }

    /// Writes a draft's files to the store. Once this returns, they survive a crash.
    pub async fn upload(&self, draft: &Draft) -> Result<()> {
        for (file, content) in draft.segment.files().zip(&draft.contents) {
            self.folder.upload(file, content.clone()).await?;
        }
        Ok(())
    }
}
