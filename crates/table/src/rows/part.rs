//! A *part* is one Arrow batch of a partition's rows. This file has the type, and functions that find and cut rows by
//! offset. Each function that takes several parts needs them in offset order.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanBufferBuilder, RecordBatch};
use arrow::buffer::ScalarBuffer;
use arrow::compute::concat_batches;
use arrow::datatypes::Int64Type;
use weirgate_ids::Offset;

use super::ranges::Ranges;
use crate::schema::{ExtraColumn, Schema};
use crate::{Result, unexpected};

/// Each value in a column of string views takes this much, besides any text that is in a data buffer.
const STRING_VIEW_BYTES: usize = 16;

/// A batch of one partition's rows, in offset order. It is never empty.
pub struct Part {
    pub batch: RecordBatch,
    /// The values of the batch's `_offset` column.
    pub offsets: ScalarBuffer<i64>,
    pub ranges: Ranges,
    pub first_offset: Offset,
    pub last_offset: Offset,
    /// The memory that the rows take, or would take if they were not memory-mapped.
    pub memory_bytes: usize,
    /// In an upsert table this has a bit for each row, which is set if queries see that row. Otherwise it is empty.
    pub shown: BooleanBufferBuilder,
    /// In an upsert table, how many of the rows have lost to another row of their key in the same partition.
    pub superseded_rows: u64,
}

/// Where a row is in a list of parts.
#[derive(Clone, Copy)]
pub struct RowLocation {
    /// The index of the part in the list.
    pub part: usize,
    /// The index of the row in that part.
    pub row: usize,
}

/// Returns the values of a batch's `_offset` column, without copying them.
pub fn offsets_of(schema: &Schema, batch: &RecordBatch) -> ScalarBuffer<i64> {
    batch.column(schema.index_of(ExtraColumn::Offset)).as_primitive::<Int64Type>().values().clone()
}

/// Returns the memory that a batch's rows take, in bytes.
pub fn size_of_rows(batch: &RecordBatch) -> usize {
    let size = |column: &Arc<dyn Array>| match column.as_string_view_opt() {
        Some(texts) => {
            STRING_VIEW_BYTES * texts.len() + texts.data_buffers().iter().map(|buffer| buffer.len()).sum::<usize>()
        }
        None => column.to_data().get_slice_memory_size().unwrap_or_default(),
    };
    batch.columns().iter().map(size).sum()
}

/// Concatenates batches. The text of their string views is copied, so the result keeps no other rows' text alive.
pub fn join<'a>(schema: &Schema, batches: impl IntoIterator<Item = &'a RecordBatch>) -> Result<RecordBatch> {
    let joined = concat_batches(&schema.arrow, batches).map_err(unexpected)?;
    let compact =
        |column: &Arc<dyn Array>| column.as_string_view_opt().map_or(column.clone(), |texts| Arc::new(texts.gc()));
    RecordBatch::try_new(schema.arrow.clone(), joined.columns().iter().map(compact).collect()).map_err(unexpected)
}

impl Part {
    /// Makes a part in which no row is shown yet. Returns `None` if the batch is empty.
    pub fn new(schema: &Schema, batch: RecordBatch) -> Option<Self> {
        let offsets = offsets_of(schema, &batch);
        let first_offset = *offsets.first()? as Offset;
        let last_offset = *offsets.last()? as Offset;
        let mut shown = BooleanBufferBuilder::new(0);
        if schema.is_upsert {
            shown.append_n(offsets.len(), false);
        }
        let ranges = Ranges::unknown(&batch);
        let memory_bytes = size_of_rows(&batch);
        Some(Self { batch, offsets, ranges, first_offset, last_offset, memory_bytes, shown, superseded_rows: 0 })
    }

    /// Returns the number of rows.
    pub fn len(&self) -> usize {
        self.offsets.len()
    }

    /// Returns the indexes of the rows whose offsets are in `offsets`.
    fn row_indexes(&self, offsets: &Range<Offset>) -> Range<usize> {
        let rows_before = |end: Offset| self.offsets.partition_point(|offset| (*offset as Offset) < end);
        rows_before(offsets.start)..rows_before(offsets.end)
    }

    /// Returns the rows at `indexes` as a batch of their own.
    fn slice(&self, schema: &Schema, indexes: Range<usize>) -> Result<RecordBatch> {
        if indexes.len() == self.len() {
            Ok(self.batch.clone())
        } else {
            join(schema, [&self.batch.slice(indexes.start, indexes.len())])
        }
    }

    /// Appends the rows of `next`, which must be the part that follows this one.
    pub fn append(&mut self, schema: &Schema, next: &Self) -> Result<()> {
        self.batch = join(schema, [&self.batch, &next.batch])?;
        self.ranges = Ranges::unknown(&self.batch);
        self.offsets = offsets_of(schema, &self.batch);
        self.last_offset = next.last_offset;
        self.memory_bytes += next.memory_bytes;
        self.superseded_rows += next.superseded_rows;
        self.shown.append_buffer(&next.shown.finish_cloned());
        Ok(())
    }
}

/// Returns the index of the first part that has a row at or after `offset`, or the number of parts if none has.
#[inline]
fn first_reaching(parts: &[Part], offset: Offset) -> usize {
    parts.partition_point(|part| part.last_offset < offset)
}

/// Finds the row at `offset`, which one of `parts` must have.
pub fn locate(parts: &[Part], offset: Offset) -> RowLocation {
    let index = first_reaching(parts, offset);
    let part = &parts[index];
    let has_every_offset = part.last_offset - part.first_offset + 1 == part.len() as u64;
    let row = if has_every_offset {
        (offset - part.first_offset) as usize
    } else {
        part.offsets.partition_point(|other| (*other as Offset) < offset)
    };
    RowLocation { part: index, row }
}

/// Returns the indexes of the parts whose rows are in `offsets`. Neither end of `offsets` may fall inside a part.
pub fn within(parts: &[Part], offsets: &Range<Offset>) -> Range<usize> {
    first_reaching(parts, offsets.start)..first_reaching(parts, offsets.end)
}

/// Returns the parts whose span of offsets overlaps `offsets`.
fn overlapping<'a>(parts: &'a [Part], offsets: &Range<Offset>) -> impl Iterator<Item = &'a Part> {
    let end = offsets.end;
    parts[first_reaching(parts, offsets.start)..].iter().take_while(move |part| part.first_offset < end)
}

/// Returns the rows in `offsets`, whose ends may fall inside parts.
pub fn rows_in(schema: &Schema, parts: &[Part], offsets: &Range<Offset>) -> Result<Vec<RecordBatch>> {
    let mut batches = Vec::new();
    for part in overlapping(parts, offsets) {
        let indexes = part.row_indexes(offsets);
        if !indexes.is_empty() {
            batches.push(part.slice(schema, indexes)?);
        }
    }
    Ok(batches)
}

/// Returns the number of rows in `offsets`, whose ends may fall inside parts.
pub fn count_in(parts: &[Part], offsets: &Range<Offset>) -> u64 {
    overlapping(parts, offsets).map(|part| part.row_indexes(offsets).len() as u64).sum()
}

/// Splits the part that has rows both before `offset` and at or after it, if there is such a part.
pub fn split_at(schema: &Schema, parts: &mut Vec<Part>, offset: Offset) -> Result<()> {
    let index = first_reaching(parts, offset);
    let Some(whole) = parts.get(index).filter(|part| part.first_offset < offset) else { return Ok(()) };
    let before = whole.slice(schema, whole.row_indexes(&(0..offset)))?;
    let after = whole.slice(schema, whole.row_indexes(&(offset..Offset::MAX)))?;
    let mut halves: Vec<_> = [before, after].into_iter().filter_map(|half| Part::new(schema, half)).collect();
    if schema.is_upsert {
        copy_shown(std::slice::from_ref(whole), &mut halves);
        // Only the number of superseded rows is known, so as many as can be are taken to be in the first half.
        halves[0].superseded_rows = whole.superseded_rows.min(halves[0].len() as u64);
        halves[1].superseded_rows = whole.superseded_rows - halves[0].superseded_rows;
    }
    parts.splice(index..=index, halves);
    Ok(())
}

/// Copies the `shown` bits of `old` to `new`, which has some or all of the same rows and is about to replace it.
pub fn copy_shown(old: &[Part], new: &mut [Part]) {
    // Both lists are in offset order, so each search goes on from where the last one stopped.
    let mut old_rows = old
        .iter()
        .flat_map(|part| part.offsets.iter().enumerate().map(|(row, offset)| (*offset, part.shown.get_bit(row))));
    for part in new {
        for (row, offset) in part.offsets.iter().enumerate() {
            let old_row = old_rows.find(|(old_offset, _)| old_offset == offset);
            part.shown.set_bit(row, old_row.is_some_and(|(_, is_shown)| is_shown));
        }
    }
}
