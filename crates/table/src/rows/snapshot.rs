//! Takes a snapshot of a replica's rows and files for a query. It shows all its partitions as they were at one moment,
//! and no later seal or merge changes it.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use weirgate_ids::Offset;
use weirgate_manifest::StoredFile;

use super::ranges::Ranges;
use super::{Gaps, Rows, RowsState};
use crate::Schema;
use crate::store::{FileHandle, Folder};

/// How far into the stream an answer reaches.
#[derive(Clone)]
pub struct Extent {
    /// Each partition's number, with the next offset that it will read.
    pub positions: Vec<(u32, Offset)>,
    /// The greatest timestamp of any record that those partitions have read.
    pub newest: Option<i64>,
    pub gaps: Gaps,
}

/// What one query sees of a table. It keeps its local files from being deleted.
pub struct Snapshot {
    pub schema: Arc<Schema>,
    pub folder: Folder,
    /// An append table's Parquet files, each with its number of rows. An upsert table has all its rows in `batches`.
    pub files: Vec<(Arc<FileHandle>, StoredFile, u64)>,
    /// The rows that are not read from Parquet. In an upsert table, each batch has a mask of the rows that are shown.
    pub batches: Vec<(RecordBatch, Option<BooleanArray>, Ranges)>,
    pub extent: Extent,
}

impl Snapshot {
    /// Returns the number of rows. In an upsert table, that includes the rows that are not shown.
    pub fn rows(&self) -> u64 {
        let in_files: u64 = self.files.iter().map(|(.., rows)| *rows).sum();
        let in_batches: u64 = self.batches.iter().map(|(batch, ..)| batch.num_rows() as u64).sum();
        in_files + in_batches
    }
}

impl RowsState {
    /// Does the work of [`Rows::extent`], for a caller that holds the lock.
    pub(super) fn extent(&self, schema: &Schema, partitions: &[u32]) -> Option<Extent> {
        // Which of an upsert table's rows are shown depends on all its partitions.
        if schema.is_upsert && partitions.len() != self.partitions.len() {
            return None;
        }
        let mut extent =
            Extent { positions: Vec::with_capacity(partitions.len()), newest: None, gaps: Gaps::default() };
        for &partition in partitions {
            let rows = self.partitions.get(partition as usize).filter(|rows| rows.is_loaded)?;
            extent.positions.push((partition, rows.position()));
            extent.newest = extent.newest.max(rows.newest_timestamp);
            extent.gaps = extent.gaps.plus(rows.gaps());
        }
        Some(extent)
    }
}

impl Rows {
    /// Returns how far `partitions` have read.
    ///
    /// Returns `None` if they cannot be served. That is so if any of them is not loaded, or if the table is an upsert
    /// table and they are not all its partitions.
    pub fn extent(&self, partitions: &[u32]) -> Option<Extent> {
        self.state.read().extent(&self.schema, partitions)
    }

    /// Takes a snapshot of `partitions`. Returns `None` if they cannot be served, as [`Self::extent`] explains.
    pub fn snapshot(&self, partitions: &[u32]) -> Option<Snapshot> {
        let is_upsert = self.schema.is_upsert;
        let state = self.state.read();
        let extent = state.extent(&self.schema, partitions)?;
        let mut files = Vec::new();
        let mut batches = Vec::new();
        for (_, rows) in state.select(partitions) {
            if !is_upsert {
                for segment in &rows.manifest.segments {
                    if let Some(file) = &segment.file {
                        files.push((rows.files[&file.name].clone(), file.clone(), segment.rows));
                    }
                }
            }
            for part in &rows.parts {
                let shown = is_upsert.then(|| BooleanArray::from(part.shown.finish_cloned()));
                batches.push((part.batch.clone(), shown, part.ranges.clone()));
            }
        }
        Some(Snapshot { schema: self.schema.clone(), folder: self.folder.clone(), files, batches, extent })
    }
}
