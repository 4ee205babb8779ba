//! An upsert table's keys. Each partition keeps its own winner of a key, and the greatest of those is shown.
//!
//! Keys are told apart by 96 bits of a hash with a seed of the index's own. A winner is known by its offset, so sealing
//! and merging leave the index alone.

use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{Int64Type, TimestampMillisecondType};
use arrow::row::{RowConverter, SortField};
use foldhash::HashMap;
use hashbrown::HashTable;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::Partition;
use super::part::{Part, locate};
use crate::schema::{Extra, Schema};
use crate::{Result, unexpected};

/// Only one grows at a time, so no write waits long.
const TABLES: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(u64, u32);

impl Key {
    pub fn of(bytes: &[u8], seed: u64) -> Self {
        let hash = xxh3_128_with_seed(bytes, seed);
        Self(hash as u64, (hash >> 64) as u32)
    }

    pub fn of_rows(schema: &Schema, batch: &RecordBatch, seed: u64) -> Result<Vec<Self>> {
        if schema.primary_key.is_empty() {
            let keys = batch.column(schema.at(Extra::Key)).as_string_view().iter();
            return Ok(keys.map(|key| Self::of(key.unwrap_or_default().as_bytes(), seed)).collect());
        }
        let columns: Vec<_> = schema.primary_key.iter().map(|at| batch.column(*at).clone()).collect();
        let converter =
            RowConverter::new(columns.iter().map(|column| SortField::new(column.data_type().clone())).collect());
        let rows = converter.and_then(|converter| converter.convert_columns(&columns)).map_err(unexpected)?;
        Ok(rows.iter().map(|row| Self::of(row.as_ref(), seed)).collect())
    }
}

#[derive(Clone, Copy)]
struct Winner {
    hash: u64,
    check: u32,
    partition: u32,
    offset: u64,
}

/// What decides between rows of one key.
#[derive(Clone, Copy)]
pub struct Facts {
    pub version: i64,
    pub timestamp: i64,
    is_deleted: bool,
}

impl Facts {
    pub fn of(schema: &Schema, batch: &RecordBatch, row: usize) -> Self {
        let column = |extra| batch.column(schema.at(extra));
        Self {
            version: schema.version.map_or(0, |_| column(Extra::Version).as_primitive::<Int64Type>().value(row)),
            timestamp: column(Extra::Timestamp).as_primitive::<TimestampMillisecondType>().value(row),
            is_deleted: column(Extra::Deleted).as_boolean().value(row),
        }
    }

    pub fn at(schema: &Schema, parts: &[Part], offset: u64) -> Self {
        let (part, row) = locate(parts, offset);
        Self::of(schema, &parts[part].batch, row)
    }
}

pub struct Index {
    tables: Vec<HashTable<Winner>>,
    pub rows_shown: u64,
}

impl Default for Index {
    fn default() -> Self {
        Self { tables: (0..TABLES).map(|_| HashTable::new()).collect(), rows_shown: 0 }
    }
}

impl Index {
    pub fn bytes(&self) -> u64 {
        self.tables.iter().map(|table| table.allocation_size() as u64).sum()
    }

    /// Each partition's winner, as the partition and its offset.
    pub fn winners(&self, key: Key) -> impl Iterator<Item = (usize, u64)> {
        let near = self.tables[key.1 as usize % TABLES].iter_hash(key.0);
        near.filter(move |winner| Key(winner.hash, winner.check) == key)
            .map(|winner| (winner.partition as usize, winner.offset))
    }

    pub fn winner_in(&self, partition: usize, key: Key) -> Option<u64> {
        self.winners(key).find(|(other, _)| *other == partition).map(|(_, offset)| offset)
    }

    /// Gives each delete in a batch that is about to be added the version of the row that it deletes.
    pub fn fill_in_versions(
        &self,
        schema: &Schema,
        (partition, parts): (usize, &[Part]),
        batch: RecordBatch,
        keys: &[Key],
    ) -> Result<RecordBatch> {
        if schema.version.is_none() || batch.column(schema.at(Extra::Deleted)).as_boolean().true_count() == 0 {
            return Ok(batch);
        }
        let mut highest = HashMap::default();
        let version = |(row, key): (usize, &Key)| {
            let before =
                || self.winner_in(partition, *key).map_or(i64::MIN, |offset| Facts::at(schema, parts, offset).version);
            let (highest, own) = (highest.entry(*key).or_insert_with(before), Facts::of(schema, &batch, row));
            *highest = own.version.max(*highest);
            if own.is_deleted { *highest } else { own.version }
        };
        let mut columns = batch.columns().to_vec();
        columns[schema.at(Extra::Version)] =
            Arc::new(Int64Array::from_iter_values(keys.iter().enumerate().map(version)));
        RecordBatch::try_new(batch.schema(), columns).map_err(unexpected)
    }

    /// Takes in the rows of a partition's last part, whose keys these are.
    pub fn add(&mut self, schema: &Schema, partitions: &mut [Partition], partition: usize, keys: &[Key]) {
        let newest = partitions[partition].parts.len() - 1;
        let (batch, offsets) =
            (partitions[partition].parts[newest].batch.clone(), partitions[partition].parts[newest].offsets.clone());
        let deleted = batch.column(schema.at(Extra::Deleted)).as_boolean();
        for (row, key) in keys.iter().enumerate() {
            let (parts, table, offset) =
                (&mut partitions[partition].parts, &mut self.tables[key.1 as usize % TABLES], offsets[row] as u64);
            let (mut own, mut is_contested) = (None, false);
            for winner in table.iter_hash_mut(key.0).filter(|winner| Key(winner.hash, winner.check) == *key) {
                if winner.partition as usize == partition { own = Some(winner) } else { is_contested = true }
            }
            match own {
                None => {
                    _ = table.insert_unique(
                        key.0,
                        Winner { hash: key.0, check: key.1, partition: partition as u32, offset },
                        |winner| winner.hash,
                    )
                }
                Some(own)
                    if schema.version.is_some()
                        && Facts::at(schema, parts, own.offset).version > Facts::of(schema, &batch, row).version =>
                {
                    parts[newest].beaten += 1;
                    continue;
                }
                Some(own) => {
                    let (part, row) = locate(parts, std::mem::replace(&mut own.offset, offset));
                    parts[part].beaten += 1;
                    self.show(&mut parts[part], row, false);
                }
            }
            if is_contested {
                self.choose(schema, partitions, *key)
            } else {
                self.show(&mut parts[newest], row, !deleted.value(row))
            }
        }
    }

    fn show(&mut self, part: &mut Part, row: usize, is_shown: bool) {
        self.rows_shown = self.rows_shown + u64::from(is_shown) - u64::from(part.shown.get_bit(row));
        part.shown.set_bit(row, is_shown);
    }

    /// For a key that is in several partitions. A delete hides the others' winners of no later timestamp.
    fn choose(&mut self, schema: &Schema, partitions: &mut [Partition], key: Key) {
        let with_facts = |(partition, offset): (usize, u64)| {
            (partition, offset, Facts::at(schema, &partitions[partition].parts, offset))
        };
        let winners: Vec<_> = self.winners(key).map(with_facts).collect();
        let deleted_at = winners.iter().filter(|(.., facts)| facts.is_deleted).map(|(.., facts)| facts.timestamp).max();
        let standing = winners.iter().filter(|(.., facts)| Some(facts.timestamp) > deleted_at);
        let best = standing
            .map(|(partition, _, facts)| (facts.version, facts.timestamp, *partition))
            .max()
            .map(|(.., partition)| partition);
        for (partition, offset, _) in winners {
            let parts = &mut partitions[partition].parts;
            let (part, row) = locate(parts, offset);
            self.show(&mut parts[part], row, Some(partition) == best);
        }
    }
}
