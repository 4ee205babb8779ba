//! The key index of an upsert table, which finds the latest row of each key.
//!
//! In each partition, a key's latest row is its *winner*, and the key's other rows there are *superseded*. A key
//! usually has one winner. If it has rows in several partitions, the index chooses which of their winners queries are
//! shown.
//!
//! The index names a winner by its partition and offset, not by its file, so no seal or merge changes the index.

use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{Int64Type, TimestampMillisecondType};
use arrow::row::{RowConverter, SortField};
use foldhash::HashMap;
use hashbrown::HashTable;
use weirgate_ids::Offset;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::PartitionRows;
use super::part::{Part, locate};
use crate::decode::Decoded;
use crate::schema::{ExtraColumn, Schema};
use crate::{Result, unexpected};
use arrow::array::Array;

/// The keys are spread over this many hash tables. Each table grows by itself, so no write waits long for a rehash.
const HASH_TABLES: usize = 256;

/// Holds 96 bits of a key's hash. The index keeps no keys, and takes two keys to be the same if their hashes are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyHash {
    /// These bits find the key within a hash table.
    low: u64,
    /// These bits choose the hash table.
    high: u32,
}

impl KeyHash {
    pub fn of(bytes: &[u8], seed: u64) -> Self {
        let hash = xxh3_128_with_seed(bytes, seed);
        Self { low: hash as u64, high: (hash >> 64) as u32 }
    }

    /// Hashes each row's primary key, or its `_key` if the table has no primary key.
    pub fn of_rows(schema: &Schema, batch: &RecordBatch, seed: u64) -> Result<Vec<Self>> {
        if schema.primary_key.is_empty() {
            let keys = batch.column(schema.index_of(ExtraColumn::Key)).as_string_view().iter();
            return Ok(keys.map(|key| Self::of(key.unwrap_or_default().as_bytes(), seed)).collect());
        }
        // Arrow's row format turns the key's columns into one string of bytes for each row.
        let columns: Vec<_> = schema.primary_key.iter().map(|column| batch.column(*column).clone()).collect();
        let fields = columns.iter().map(|column| SortField::new(column.data_type().clone())).collect();
        let converter = RowConverter::new(fields).map_err(unexpected)?;
        let rows = converter.convert_columns(&columns).map_err(unexpected)?;
        Ok(rows.iter().map(|row| Self::of(row.as_ref(), seed)).collect())
    }

    #[inline]
    fn table_index(self) -> usize {
        self.high as usize % HASH_TABLES
    }
}

/// Names a row by the record that it came from.
#[derive(Clone, Copy)]
pub struct RowId {
    pub partition: usize,
    pub offset: Offset,
}

/// The index's entry for one key in one partition.
///
/// The two halves of the hash are separate fields, because the padding of a [`KeyHash`] would make each entry take 32
/// bytes instead of 24.
#[derive(Clone, Copy)]
struct Winner {
    hash_low: u64,
    hash_high: u32,
    partition: u32,
    offset: Offset,
}

impl Winner {
    #[inline]
    fn has_key(&self, key: KeyHash) -> bool {
        self.hash_low == key.low && self.hash_high == key.high
    }
}

/// The values of a row that decide whether it wins over another row of its key.
#[derive(Clone, Copy)]
pub struct RowRank {
    /// This is 0 in a table that has no version column.
    pub version: i64,
    pub timestamp: i64,
    is_deleted: bool,
}

impl RowRank {
    pub fn of_row(schema: &Schema, batch: &RecordBatch, row: usize) -> Self {
        let column = |extra| batch.column(schema.index_of(extra));
        let has_versions = schema.version_column.is_some();
        Self {
            version: if has_versions { column(ExtraColumn::Version).as_primitive::<Int64Type>().value(row) } else { 0 },
            timestamp: column(ExtraColumn::Timestamp).as_primitive::<TimestampMillisecondType>().value(row),
            is_deleted: column(ExtraColumn::Deleted).as_boolean().value(row),
        }
    }

    /// Returns the rank of the row at `offset`, which one of `parts` must have.
    pub fn at_offset(schema: &Schema, parts: &[Part], offset: Offset) -> Self {
        let location = locate(parts, offset);
        Self::of_row(schema, &parts[location.part].batch, location.row)
    }
}

/// Returns true if a row of an upsert table stands for a truncate of the source table. That is a delete with no key.
#[inline]
pub fn is_truncate(schema: &Schema, batch: &RecordBatch, row: usize) -> bool {
    let column = |extra| batch.column(schema.index_of(extra));
    column(ExtraColumn::Key).is_null(row) && column(ExtraColumn::Deleted).as_boolean().value(row)
}

/// Holds the winners of all keys, and keeps each part's `shown` bits in step with them.
pub struct KeyIndex {
    tables: Vec<HashTable<Winner>>,
    /// The number of rows that queries see, which is one for each key that is not deleted.
    pub rows_shown: u64,
}

impl Default for KeyIndex {
    fn default() -> Self {
        Self { tables: (0..HASH_TABLES).map(|_| HashTable::new()).collect(), rows_shown: 0 }
    }
}

impl KeyIndex {
    pub fn memory_bytes(&self) -> u64 {
        self.tables.iter().map(|table| table.allocation_size() as u64).sum()
    }

    /// Returns the key's winner in each partition that has one.
    pub fn winners(&self, key: KeyHash) -> impl Iterator<Item = RowId> {
        let candidates = self.tables[key.table_index()].iter_hash(key.low);
        candidates
            .filter(move |winner| winner.has_key(key))
            .map(|winner| RowId { partition: winner.partition as usize, offset: winner.offset })
    }

    /// Returns the offset of the key's winner in one partition, or `None` if that partition has no row of the key.
    pub fn winner_in(&self, partition: usize, key: KeyHash) -> Option<Offset> {
        self.winners(key).find(|winner| winner.partition == partition).map(|winner| winner.offset)
    }

    /// Gives each delete in `batch` the version of the row that it deletes, since a delete has no version of its own.
    ///
    /// Call it just before the batch is appended to `parts`, which are the parts of `partition`. `keys` are the keys of
    /// the batch's rows.
    pub fn fill_in_versions(
        &self,
        schema: &Schema,
        partition: usize,
        parts: &[Part],
        batch: RecordBatch,
        keys: &[KeyHash],
    ) -> Result<RecordBatch> {
        if schema.version_column.is_none() {
            return Ok(batch);
        }
        let deletes = batch.column(schema.index_of(ExtraColumn::Deleted)).as_boolean().true_count();
        if deletes == 0 {
            return Ok(batch);
        }
        // The row that a delete removes may be in this same batch, so each key's highest version so far is tracked.
        let mut highest_versions = HashMap::<KeyHash, i64>::default();
        let mut versions = Vec::with_capacity(keys.len());
        for (row, key) in keys.iter().enumerate() {
            let highest = highest_versions.entry(*key).or_insert_with(|| match self.winner_in(partition, *key) {
                Some(offset) => RowRank::at_offset(schema, parts, offset).version,
                None => i64::MIN,
            });
            let rank = RowRank::of_row(schema, &batch, row);
            *highest = rank.version.max(*highest);
            versions.push(if rank.is_deleted { *highest } else { rank.version });
        }
        if versions == **batch.column(schema.index_of(ExtraColumn::Version)).as_primitive::<Int64Type>().values() {
            return Ok(batch);
        }
        let mut columns = batch.columns().to_vec();
        columns[schema.index_of(ExtraColumn::Version)] = Arc::new(Int64Array::from(versions));
        RecordBatch::try_new(batch.schema(), columns).map_err(unexpected)
    }

    /// Indexes the part that has just been appended to `partition`. `keys` are the keys of that part's rows.
    ///
    /// Each row becomes its key's winner in the partition, unless the winner so far has a higher version.
    pub fn add_last_part(
        &mut self,
        schema: &Schema,
        partitions: &mut [PartitionRows],
        partition: usize,
        keys: &[KeyHash],
    ) {
        let new_part = partitions[partition].parts.len() - 1;
        // These clones share their buffers with the part, and leave `partitions` free to be changed.
        let batch = partitions[partition].parts[new_part].batch.clone();
        let offsets = partitions[partition].parts[new_part].offsets.clone();
        let deleted = batch.column(schema.index_of(ExtraColumn::Deleted)).as_boolean();

        for (row, &key) in keys.iter().enumerate() {
            if deleted.value(row) && is_truncate(schema, &batch, row) {
                self.truncate(&mut partitions[partition].parts, partition);
            }
            let parts = &mut partitions[partition].parts;
            let table = &mut self.tables[key.table_index()];
            let offset = offsets[row] as Offset;

            let mut winner_here = None;
            let mut is_in_other_partition = false;
            for winner in table.iter_hash_mut(key.low).filter(|winner| winner.has_key(key)) {
                if winner.partition as usize == partition {
                    winner_here = Some(winner);
                } else {
                    is_in_other_partition = true;
                }
            }

            if let Some(winner) = winner_here {
                let has_lower_version = schema.version_column.is_some()
                    && RowRank::of_row(schema, &batch, row).version
                        < RowRank::at_offset(schema, parts, winner.offset).version;
                if has_lower_version {
                    parts[new_part].superseded_rows += 1;
                    continue;
                }
                let old = locate(parts, winner.offset);
                winner.offset = offset;
                parts[old.part].superseded_rows += 1;
                self.set_shown(&mut parts[old.part], old.row, false);
            } else {
                let winner = Winner { hash_low: key.low, hash_high: key.high, partition: partition as u32, offset };
                table.insert_unique(key.low, winner, |winner| winner.hash_low);
            }

            if is_in_other_partition {
                self.choose_among_partitions(schema, partitions, key);
            } else {
                self.set_shown(&mut parts[new_part], row, !deleted.value(row));
            }
        }
    }

    /// Hides all the rows that a partition has so far, and forgets its winners.
    fn truncate(&mut self, parts: &mut [Part], partition: usize) {
        for table in &mut self.tables {
            table.retain(|winner| winner.partition as usize != partition);
        }
        for part in parts {
            for row in 0..part.len() {
                self.set_shown(part, row, false);
            }
        }
    }

    /// Shows or hides a row, and keeps `rows_shown` up to date.
    fn set_shown(&mut self, part: &mut Part, row: usize, is_shown: bool) {
        let was_shown = part.shown.get_bit(row);
        if is_shown && !was_shown {
            self.rows_shown += 1;
        } else if was_shown && !is_shown {
            self.rows_shown -= 1;
        }
        part.shown.set_bit(row, is_shown);
    }

    /// Shows at most one winner of a key that has rows in several partitions, and hides the others.
    ///
    /// A delete hides every winner whose timestamp is not later than its own. Among the remaining winners, the highest
    /// version is shown. A tie goes to the later timestamp, and then to the higher partition.
    fn choose_among_partitions(&mut self, schema: &Schema, partitions: &mut [PartitionRows], key: KeyHash) {
        let with_rank = |id: RowId| (id, RowRank::at_offset(schema, &partitions[id.partition].parts, id.offset));
        let winners: Vec<_> = self.winners(key).map(with_rank).collect();
        let last_delete = winners.iter().filter(|(_, rank)| rank.is_deleted).map(|(_, rank)| rank.timestamp).max();
        let shown_partition = winners
            .iter()
            .filter(|(_, rank)| last_delete.is_none_or(|deleted_at| rank.timestamp > deleted_at))
            .max_by_key(|(id, rank)| (rank.version, rank.timestamp, id.partition))
            .map(|(id, _)| id.partition);
        for (id, _) in winners {
            let parts = &mut partitions[id.partition].parts;
            let location = locate(parts, id.offset);
            self.set_shown(&mut parts[location.part], location.row, Some(id.partition) == shown_partition);
        }
    }
}

/// The rows and rejects of some consecutive records, with the hash of each row's key if the table is an upsert table.
pub(super) struct DecodedSlice {
    pub decoded: Decoded,
    pub keys: Vec<KeyHash>,
}
