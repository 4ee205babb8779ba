//! One table's rows on one node. For each partition that the node holds, they are the stored segments and the records
//! that it has read since.
//!
//! Each submodule adds the methods of [`Rows`] for one job. A record enters through `ingest`, `flush` makes a segment's
//! files from it, and `sync` applies the manifest in which that segment is committed. Queries read through `snapshot`.
//!
//! This module starts no task, and most of its calls may block. For each partition, the caller may make only one call
//! to [`Rows::take`] at a time, and only one to [`Rows::follow`].

mod copy;
mod flush;
mod gaps;
mod given_keys;
mod index;
mod ingest;
mod lookup;
mod merge;
mod part;
mod ranges;
mod rebuild;
mod rejected_keys;
mod rejects;
mod retake;
mod snapshot;
mod summary;
mod sync;
#[cfg(test)]
mod tests;
mod unchanged;
mod unsealed;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::array::RecordBatch;
use foldhash::HashMap;
use parking_lot::RwLock;
use weirgate_api::CopySource;
use weirgate_ids::Offset;
use weirgate_manifest::Manifest;

pub use self::copy::OldTable;
pub use self::flush::Draft;
pub use self::gaps::Gaps;
use self::index::{KeyHash, KeyIndex};
pub use self::ingest::{Limits, Stop, TakeRules};
use self::part::Part;
pub use self::ranges::{RangeFilter, Ranges};
pub use self::rebuild::Rebuild;
use self::rejected_keys::RejectedKeys;
pub use self::rejects::Rejects;
pub use self::retake::{Retake, Retaken};
pub use self::snapshot::{Extent, Snapshot};
pub use self::summary::{PartitionSummary, Summary};
pub use self::sync::LocalSegment;
pub use self::unsealed::RunStats;
use self::unsealed::Unsealed;
use crate::decode::Source;
use crate::json_rows::json_names;
use crate::store::{FileHandle, Folder};
use crate::{Reject, Result, Schema};

/// The memory that a reject takes, besides its body and its reason.
const REJECT_OVERHEAD_BYTES: usize = 100;

/// The rows of one table's replica.
pub struct Rows {
    pub schema: Arc<Schema>,
    pub source: Source,
    pub folder: Folder,
    /// Each column's name, encoded for the JSON that a lookup returns.
    json_names: Vec<Vec<u8>>,
    /// The seed of the keys' hashes. It is random, so those hashes mean nothing outside this replica.
    key_seed: u64,
    /// One lock guards all the partitions, so that a query sees them all at one moment.
    state: RwLock<RowsState>,
}

/// The part of [`Rows`] that changes.
struct RowsState {
    /// This has an entry for each of the table's partitions, including those that this node does not hold.
    partitions: Vec<PartitionRows>,
    /// This stays empty in an append table.
    index: KeyIndex,
    /// The memory that this table's rows and rejects take, for those that are not stored yet.
    unsealed_bytes: u64,
    /// The sum of `unsealed_bytes` over all the tables of a node.
    all_unsealed_bytes: Arc<AtomicU64>,
}

impl Drop for RowsState {
    fn drop(&mut self) {
        self.all_unsealed_bytes.fetch_sub(self.unsealed_bytes, Relaxed);
    }
}

/// What a replica has of one partition.
#[derive(Default)]
struct PartitionRows {
    /// This is true if the partition has all the rows before its position, and none after it. Otherwise it may neither
    /// take records nor serve queries.
    is_loaded: bool,
    /// The last manifest that was applied.
    manifest: Arc<Manifest>,
    /// The local file for each file name in `manifest`.
    files: HashMap<String, Arc<FileHandle>>,
    /// How each segment of `manifest` came to this node. The key is the segment's first offset.
    sources: HashMap<Offset, CopySource>,
    /// The rows that are not stored yet, in offset order. In an upsert table, a memory-mapped copy of the stored rows
    /// comes before them.
    parts: Vec<Part>,
    unsealed: Unsealed,
    /// The greatest timestamp of any record so far.
    newest_timestamp: Option<i64>,
    /// The gaps in the segments of `manifest`, which are summed when it is applied.
    stored_gaps: Gaps,
    rejected_keys: RejectedKeys,
}

/// Returns the memory that `rejects` take.
fn size_of_rejects(rejects: &[Reject]) -> usize {
    rejects.iter().map(|reject| REJECT_OVERHEAD_BYTES + reject.body.len() + reject.reason.len()).sum()
}

impl PartitionRows {
    /// Returns the next offset to read.
    fn position(&self) -> Offset {
        self.unsealed.end().unwrap_or(self.manifest.position)
    }
}

impl RowsState {
    /// Runs `change` on a partition, and then brings the table's and the node's counts of unsealed bytes up to date.
    fn change_partition<T>(&mut self, partition: usize, change: impl FnOnce(&mut PartitionRows) -> T) -> T {
        let rows = &mut self.partitions[partition];
        let bytes_before = rows.unsealed.memory_bytes;
        let result = change(rows);
        let bytes_after = rows.unsealed.memory_bytes;
        self.unsealed_bytes = self.unsealed_bytes + bytes_after - bytes_before;
        // If the partition has shrunk, the difference wraps, and so does the addition, which then subtracts.
        self.all_unsealed_bytes.fetch_add(bytes_after.wrapping_sub(bytes_before), Relaxed);
        result
    }

    /// Appends a batch to a partition, and in an upsert table indexes its rows by `keys`. Returns the memory that the
    /// batch takes, in bytes.
    fn add_part(&mut self, schema: &Schema, partition: usize, batch: RecordBatch, keys: &[KeyHash]) -> usize {
        let Some(part) = Part::new(schema, batch) else { return 0 };
        let memory_bytes = part.memory_bytes;
        self.partitions[partition].parts.push(part);
        if schema.is_upsert {
            self.index.add_last_part(schema, &mut self.partitions, partition, keys);
        }
        memory_bytes
    }

    /// Returns each of `partitions` with its number. It leaves out any that the replica has not grown to include.
    fn select<'a>(&'a self, partitions: &'a [u32]) -> impl Iterator<Item = (u32, &'a PartitionRows)> {
        partitions.iter().filter_map(|partition| Some((*partition, self.partitions.get(*partition as usize)?)))
    }
}

impl Rows {
    /// Makes a replica with no partitions. It adds the memory of its unsealed rows to `all_unsealed_bytes`, which all
    /// the tables of a node share.
    pub fn new(schema: Arc<Schema>, source: Source, folder: Folder, all_unsealed_bytes: Arc<AtomicU64>) -> Self {
        let state =
            RowsState { partitions: Vec::new(), index: KeyIndex::default(), unsealed_bytes: 0, all_unsealed_bytes };
        let json_names = json_names(schema.columns.iter().map(|column| &*column.name));
        Self { schema, source, folder, json_names, key_seed: fastrand::u64(..), state: RwLock::new(state) }
    }

    /// Makes room for at least `count` partitions. A new partition is not loaded until [`Self::follow`] gives it a
    /// manifest.
    pub fn grow(&self, count: usize) {
        let partitions = &mut self.state.write().partitions;
        partitions.resize_with(count.max(partitions.len()), PartitionRows::default);
    }

    /// Drops a partition's rows, and its hold on their files. Only an append table may do this, because an upsert
    /// table's index would still point to the rows.
    pub fn release(&self, partition: u32) {
        let _freed_after_the_lock = self.state.write().change_partition(partition as usize, std::mem::take);
    }

    /// Runs `read` on a partition, under the read lock.
    fn read_partition<T>(&self, partition: u32, read: impl FnOnce(&PartitionRows) -> T) -> T {
        read(&self.state.read().partitions[partition as usize])
    }

    /// Returns the hash of each row's key. An append table has no keys, so there it returns none.
    fn keys_of(&self, batch: &RecordBatch) -> Result<Vec<KeyHash>> {
        if self.schema.is_upsert { KeyHash::of_rows(&self.schema, batch, self.key_seed) } else { Ok(Vec::new()) }
    }

    /// Returns the next offset to read, or `None` if the partition is not loaded.
    pub fn position(&self, partition: u32) -> Option<Offset> {
        let state = self.state.read();
        state.partitions.get(partition as usize).filter(|rows| rows.is_loaded).map(PartitionRows::position)
    }

    /// Returns the last manifest that [`Self::follow`] applied to a partition.
    pub fn manifest(&self, partition: u32) -> Arc<Manifest> {
        self.read_partition(partition, |rows| rows.manifest.clone())
    }

    /// Returns the memory that this table's rows and rejects take, for those that are not stored yet.
    pub fn unsealed_bytes(&self) -> u64 {
        self.state.read().unsealed_bytes
    }

    /// Returns the greatest timestamp that a partition has read, or `None` if it has read no record.
    pub fn newest(&self, partition: u32) -> Option<i64> {
        self.read_partition(partition, |rows| rows.newest_timestamp)
    }
}
