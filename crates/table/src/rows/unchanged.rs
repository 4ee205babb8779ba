//! Fills in the values that a database's changes have left out, from each key's earlier row. A record whose values
//! cannot be had for certain becomes a reject.
//!
//! A change of key is a delete of the old key, and an insert of the new one that may leave values out too. So that
//! delete keeps the old row's values, and the change's position in the database's log. The insert finds it by those.
//! If the table does not have the old row, the delete keeps that position negated.

use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, Int64Array, RecordBatch};
use arrow::compute::{filter_record_batch, interleave};
use arrow::datatypes::Int64Type;
use foldhash::HashMap;
use weirgate_ids::Offset;

use super::index::DecodedSlice;
use super::index::{KeyHash, RowRank, is_truncate};
use super::part::{self, locate, offsets_of};
use super::{Rows, RowsState};
use crate::decode::omissions::{Need, OldKey, Omission, explain_doubtful, explain_unavailable};
use crate::schema::{ExtraColumn, Schema};
use crate::{Result, unexpected};

/// PostgreSQL may keep a list of this many items apart from its row, and so leave it out of a change.
const LARGE_LIST_ITEMS: i32 = 64;

/// One row of some batch.
#[derive(Clone)]
pub struct RowOf {
    pub batch: RecordBatch,
    pub row: usize,
}

/// A key's latest record before some offset.
#[derive(Clone)]
pub struct Earlier {
    pub offset: Offset,
    /// This is `None` if the record was rejected.
    pub row: Option<RowOf>,
}

/// Says how a batch relates to the rows that a partition has.
pub enum Placing<'a> {
    /// It comes after them all. With `may_wait`, filling stops at a row whose old key may yet come in another
    /// partition.
    AtEnd { may_wait: bool },
    /// It is of rejects that are being taken back. This has the latest of those that came before it, for each key.
    Among(&'a HashMap<KeyHash, Earlier>),
}

/// Holds what filling has found, besides the rows.
#[derive(Default)]
pub struct Filled {
    /// The offset of a record that waits for another partition, with the sum of the positions of those that it may be.
    pub waits: Option<(Offset, u64)>,
    /// The offset after the last row that replaces one whose values could not be filled in, or 0.
    pub covered_until: Offset,
}

/// Names a cell's row by the index of its batch among [`Filler::batches`], and its index in that batch.
type Cell = (usize, usize);

/// Says what became of one row.
enum Verdict {
    Filled,
    /// A value cannot be had, for this reason.
    Rejected(String),
    /// Holds the second part of [`Filled::waits`].
    Waits(u64),
}

struct Filler<'a> {
    rows: &'a Rows,
    state: &'a RowsState,
    partition: usize,
    placing: Placing<'a>,
    /// The first is the batch that is being filled, and the others have earlier rows.
    batches: Vec<RecordBatch>,
    /// For each column, this says where each row that has been filled in gets its value.
    sources: HashMap<usize, HashMap<usize, Cell>>,
    /// Each key's latest record in the batch so far: its offset, and its row unless it was rejected.
    latest: HashMap<KeyHash, (Offset, Option<usize>)>,
    /// This is set once the batch has had a truncate, after which no row from before the batch counts.
    is_truncated: bool,
    covered_until: Offset,
}

impl Rows {
    /// Fills in the omissions of a slice, and moves the rows that cannot be filled to its rejects. If the result
    /// `waits`, the slice is of no use.
    pub(super) fn fill_unchanged(
        &self,
        partition: u32,
        slice: &mut DecodedSlice,
        placing: Placing<'_>,
    ) -> Result<Filled> {
        let omissions = std::mem::take(&mut slice.decoded.omissions);
        if omissions.is_empty() {
            return Ok(Filled::default());
        }
        let schema = &*self.schema;
        let batch = slice.decoded.batch.clone();
        let offsets = offsets_of(schema, &batch);
        let mut rejected = self.keys_of_rejects(&slice.decoded.rejects)?.into_iter().peekable();
        let mut omissions = omissions.into_iter().peekable();
        let mut is_kept = vec![true; batch.num_rows()];

        let state = self.state.read();
        let mut filler = Filler {
            rows: self,
            state: &state,
            partition: partition as usize,
            placing,
            batches: vec![batch.clone()],
            sources: HashMap::default(),
            latest: HashMap::default(),
            is_truncated: false,
            covered_until: 0,
        };
        for (row, key) in slice.keys.iter().copied().enumerate() {
            let offset = offsets[row] as Offset;
            while let Some((key, reject)) = rejected.next_if(|(_, reject)| reject.offset < offset) {
                filler.latest.insert(key, (reject.offset, None));
            }
            if is_truncate(schema, &batch, row) {
                filler.latest.clear();
                filler.is_truncated = true;
            }
            if let Some(mut omission) = omissions.next_if(|omission| omission.row == row) {
                match filler.fill(key, &omission)? {
                    Verdict::Filled => {}
                    Verdict::Waits(positions) => {
                        return Ok(Filled { waits: Some((offset, positions)), covered_until: 0 });
                    }
                    Verdict::Rejected(reason) => {
                        omission.record.reason = reason;
                        slice.decoded.rejects.push(omission.record);
                        is_kept[row] = false;
                    }
                }
            }
            filler.latest.insert(key, (offset, is_kept[row].then_some(row)));
        }
        let Filler { batches, sources, covered_until, .. } = filler;
        drop(state);

        slice.decoded.rejects.sort_by_key(|reject| reject.offset);
        slice.keys = slice.keys.iter().zip(&is_kept).filter(|(_, is_kept)| **is_kept).map(|(key, _)| *key).collect();
        let filled = gather_cells(schema, &batches, sources)?;
        let kept = filter_record_batch(&filled, &BooleanArray::from(is_kept)).map_err(unexpected)?;
        slice.decoded.batch = part::join(schema, [&kept])?;
        Ok(Filled { waits: None, covered_until })
    }
}

/// Returns the first of `batches`, with the cells that `sources` names taken from where it says.
fn gather_cells(
    schema: &Schema,
    batches: &[RecordBatch],
    sources: HashMap<usize, HashMap<usize, Cell>>,
) -> Result<RecordBatch> {
    let mut columns = batches[0].columns().to_vec();
    for (column, by_row) in sources {
        let arrays = Vec::from_iter(batches.iter().map(|batch| batch.column(column).as_ref()));
        let cells = (0..batches[0].num_rows()).map(|row| by_row.get(&row).copied().unwrap_or((0, row)));
        columns[column] = interleave(&arrays, &Vec::from_iter(cells)).map_err(unexpected)?;
    }
    RecordBatch::try_new(schema.arrow.clone(), columns).map_err(unexpected)
}

impl Filler<'_> {
    fn schema(&self) -> &Schema {
        &self.rows.schema
    }

    fn fill(&mut self, key: KeyHash, omission: &Omission) -> Result<Verdict> {
        let row = omission.row;
        if let Some(later) =
            self.state.index.winner_in(self.partition, key).filter(|winner| *winner > omission.record.offset)
        {
            // No query will see this row, unless a seek goes back to before the one that replaces it.
            self.covered_until = self.covered_until.max(later + 1);
            return Ok(Verdict::Filled);
        }
        let Need::Unchanged { columns, doubtful_columns, moved_from } = &omission.need else {
            self.keep_old_row(key, row)?;
            return Ok(Verdict::Filled);
        };
        let earlier = match moved_from {
            Some(old_key) => self.moved_row(old_key),
            None => self.latest_row(key).filter(|earlier| !self.is_delete(*earlier)),
        };
        if earlier.is_none()
            && let Some(old_key) = moved_from
            && let Some(positions) = self.positions_to_wait_for(old_key, omission.record.timestamp)
        {
            return Ok(Verdict::Waits(positions));
        }
        let Some(earlier) = earlier.filter(|earlier| self.log_position(*earlier) >= 0) else {
            // On a compacted topic most keys begin with an update. To doubt its nulls would reject most of the table.
            let is_first_of_key = moved_from.is_none() && !self.has_had_record(key);
            return Ok(self.verdict(columns.first(), doubtful_columns.first().filter(|_| !is_first_of_key)));
        };
        // A value that was left out is never null.
        let unknown = columns.iter().find(|column| self.read(earlier, **column, |values, row| values.is_null(row)));
        let doubtful = doubtful_columns.iter().find(|column| self.read(earlier, **column, is_large_list));
        let verdict = self.verdict(unknown, doubtful);
        if matches!(verdict, Verdict::Filled) {
            for column in columns {
                self.copy(earlier, row, *column);
            }
        }
        Ok(verdict)
    }

    /// Rejects a row if it has a column whose value is `unknown`, or one whose null is `doubtful`.
    fn verdict(&self, unknown: Option<&usize>, doubtful: Option<&usize>) -> Verdict {
        let columns = &self.schema().columns;
        match (unknown, doubtful) {
            (Some(column), _) => Verdict::Rejected(explain_unavailable(&columns[*column].name)),
            (None, Some(column)) => Verdict::Rejected(explain_doubtful(&columns[*column].name)),
            (None, None) => Verdict::Filled,
        }
    }

    /// Returns true if the table knows of an earlier record of this key, be it a row or a reject.
    fn has_had_record(&self, key: KeyHash) -> bool {
        let is_known = || self.latest_before_batch(key).is_some() || self.state.index.winners(key).next().is_some();
        self.latest.contains_key(&key) || (!self.is_truncated && is_known())
    }

    /// Gives the delete of a key that is being changed the values of the row that it deletes. The tombstone that
    /// follows it, and a delete that is written again, get them from that delete.
    fn keep_old_row(&mut self, key: KeyHash, row: usize) -> Result<()> {
        let schema = &*self.rows.schema;
        let own_position = self.log_position((0, row));
        let earlier = self.latest_row(key).filter(|earlier| {
            !self.is_delete(*earlier) || own_position == 0 || own_position == self.log_position(*earlier)
        });
        let Some(earlier) = earlier else { return self.negate_log_position(row) };
        for column in 0..schema.columns.len() {
            self.copy(earlier, row, column);
        }
        if self.is_delete(earlier) && schema.version_column.is_none() {
            self.copy(earlier, row, schema.index_of(ExtraColumn::Version));
        }
        Ok(())
    }

    /// Marks the delete of a key that is being changed as one that lacks the old row's values.
    fn negate_log_position(&mut self, row: usize) -> Result<()> {
        let position = self.log_position((0, row));
        if position <= 0 {
            return Ok(());
        }
        let column = self.schema().index_of(ExtraColumn::Version);
        let mut arrays = self.batches[0].slice(row, 1).columns().to_vec();
        arrays[column] = Arc::new(Int64Array::from(vec![-position]));
        let batch = RecordBatch::try_new(self.schema().arrow.clone(), arrays).map_err(unexpected)?;
        let marked = self.add_batch(RowOf { batch, row: 0 });
        self.copy(marked, row, column);
        Ok(())
    }

    /// Returns where a row has its value of `column`, which for a row of this batch may be another row.
    fn source(&self, (batch, row): Cell, column: usize) -> Cell {
        let filled_from = self.sources.get(&column).and_then(|by_row| by_row.get(&row)).filter(|_| batch == 0);
        filled_from.copied().unwrap_or((batch, row))
    }

    fn read<T>(&self, cell: Cell, column: usize, read: impl FnOnce(&dyn Array, usize) -> T) -> T {
        let (batch, row) = self.source(cell, column);
        read(self.batches[batch].column(column), row)
    }

    fn copy(&mut self, from: Cell, to_row: usize, column: usize) {
        let source = self.source(from, column);
        self.sources.entry(column).or_default().insert(to_row, source);
    }

    fn is_delete(&self, cell: Cell) -> bool {
        self.read(cell, self.schema().index_of(ExtraColumn::Deleted), |deleted, row| deleted.as_boolean().value(row))
    }

    /// Returns the position in the database's log of a delete that changes a key, or 0 if that is not known.
    fn log_position(&self, cell: Cell) -> i64 {
        let value_at = |versions: &dyn Array, row| versions.as_primitive::<Int64Type>().value(row);
        let has_positions = self.schema().version_column.is_none();
        if has_positions { self.read(cell, self.schema().index_of(ExtraColumn::Version), value_at) } else { 0 }
    }

    fn add_batch(&mut self, RowOf { batch, row }: RowOf) -> Cell {
        let offset_column = self.schema().index_of(ExtraColumn::Offset);
        let is_same = |known: &RecordBatch| Arc::ptr_eq(known.column(offset_column), batch.column(offset_column));
        let index = self.batches.iter().rposition(is_same).unwrap_or_else(|| {
            self.batches.push(batch.clone());
            self.batches.len() - 1
        });
        (index, row)
    }

    /// Returns a key's latest row in this partition, unless the key has had a record since that is not a row here.
    fn latest_row(&mut self, key: KeyHash) -> Option<Cell> {
        let in_batch = self.latest.get(&key).copied();
        let before_batch = if self.is_truncated { None } else { self.latest_before_batch(key) };
        match (in_batch, before_batch) {
            (Some((offset, row)), before) if before.as_ref().is_none_or(|before| before.offset < offset) => {
                Some((0, row?))
            }
            (_, before) => Some(self.add_batch(before?.row?)),
        }
    }

    fn latest_before_batch(&self, key: KeyHash) -> Option<Earlier> {
        let rows = &self.state.partitions[self.partition];
        let winner = self.state.index.winner_in(self.partition, key).map(|offset| {
            let timestamp = RowRank::at_offset(self.schema(), &rows.parts, offset).timestamp;
            // After its stream has grown, a key's newer rows may be in another partition.
            let is_newer = |other: super::index::RowId| {
                let parts = &self.state.partitions[other.partition].parts;
                other.partition != self.partition
                    && RowRank::at_offset(self.schema(), parts, other.offset).timestamp >= timestamp
            };
            let location = locate(&rows.parts, offset);
            let row = RowOf { batch: rows.parts[location.part].batch.clone(), row: location.row };
            Earlier { offset, row: (!self.state.index.winners(key).any(is_newer)).then_some(row) }
        });
        let rejected = match &self.placing {
            Placing::AtEnd { .. } => rows.rejected_keys.last_offset(key).map(|offset| Earlier { offset, row: None }),
            Placing::Among(taken_back) => taken_back.get(&key).cloned(),
        };
        winner.into_iter().chain(rejected).max_by_key(|earlier| earlier.offset)
    }

    /// Finds the delete that has the values of a row whose key has been changed.
    fn moved_row(&mut self, old_key: &OldKey) -> Option<Cell> {
        let key = self.rows.hash_of_record_key(&old_key.key)?;
        let position = old_key.log_position.filter(|_| self.schema().version_column.is_none());
        if let Some(own) = self.latest_row(key)
            && self.is_delete(own)
            && position.is_none_or(|position| is_at(self.log_position(own), position))
        {
            return Some(own);
        }
        let found = self.find_delete(key, position?)?;
        Some(self.add_batch(found))
    }

    /// Searches the partitions that have rows of `key` for its delete at this position in the database's log. That is
    /// usually the key's latest row, so the search goes backwards from there.
    fn find_delete(&self, key: KeyHash, position: i64) -> Option<RowOf> {
        let schema = self.schema();
        for winner in self.state.index.winners(key) {
            let parts = &self.state.partitions[winner.partition].parts;
            let latest = locate(parts, winner.offset);
            for part in parts[..=latest.part].iter().rev() {
                let positions = part.batch.column(schema.index_of(ExtraColumn::Version)).as_primitive::<Int64Type>();
                let at_position = positions.values().iter().enumerate().filter(|(_, other)| is_at(**other, position));
                for (row, _) in at_position.rev() {
                    if self.rows.keys_of(&part.batch.slice(row, 1)).is_ok_and(|keys| keys == [key]) {
                        return Some(RowOf { batch: part.batch.clone(), row });
                    }
                }
            }
        }
        None
    }

    /// Returns the sum of the positions of the other partitions that may not have read the delete of an old key yet.
    /// Returns `None` if there is none, or no use in waiting. `timestamp` is that of the insert, which came later.
    fn positions_to_wait_for(&self, old_key: &OldKey, timestamp: i64) -> Option<u64> {
        let may_wait = matches!(self.placing, Placing::AtEnd { may_wait: true });
        if !may_wait || old_key.log_position.is_none() || self.schema().version_column.is_some() {
            return None;
        }
        let others = self.state.partitions.iter().enumerate().filter(|(index, _)| *index != self.partition);
        let behind = others
            .filter(|(_, rows)| !rows.is_loaded || rows.newest_timestamp.is_none_or(|newest| newest <= timestamp));
        behind.map(|(_, rows)| rows.position()).reduce(u64::wrapping_add)
    }
}

/// Returns true if a row is the delete of a key that was changed, and has the old row's values.
pub(super) fn has_old_row(schema: &Schema, batch: &RecordBatch, row: usize) -> bool {
    let position = || batch.column(schema.index_of(ExtraColumn::Version)).as_primitive::<Int64Type>().value(row);
    schema.follows_changes && schema.version_column.is_none() && position() > 0
}

/// Returns true if the position that a delete keeps is this one, whether or not it is negated.
fn is_at(kept: i64, position: i64) -> bool {
    kept.unsigned_abs() == position.unsigned_abs()
}

fn is_large_list(lists: &dyn Array, row: usize) -> bool {
    lists.as_list_opt::<i32>().is_some_and(|lists| lists.is_valid(row) && lists.value_length(row) >= LARGE_LIST_ITEMS)
}
