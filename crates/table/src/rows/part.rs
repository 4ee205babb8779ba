//! A batch of one partition's rows, found by offset.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanBufferBuilder, RecordBatch};
use arrow::buffer::ScalarBuffer;
use arrow::compute::concat_batches;
use arrow::datatypes::Int64Type;

use super::ranges::Ranges;
use crate::schema::{Extra, Schema};
use crate::{Result, unexpected};

/// Never empty.
pub struct Part {
    pub batch: RecordBatch,
    pub offsets: ScalarBuffer<i64>,
    pub ranges: Ranges,
    pub first: u64,
    pub last: u64,
    /// What it takes in memory, or would if it were not mapped.
    pub size: usize,
    /// These two are for an upsert table: which rows queries see, and how many have lost to another of their partition.
    pub shown: BooleanBufferBuilder,
    pub beaten: u64,
}

pub fn offsets_of(schema: &Schema, batch: &RecordBatch) -> ScalarBuffer<i64> {
    batch.column(schema.at(Extra::Offset)).as_primitive::<Int64Type>().values().clone()
}

pub fn size_of_rows(batch: &RecordBatch) -> usize {
    let size = |column: &Arc<dyn Array>| match column.as_string_view_opt() {
        Some(texts) => 16 * texts.len() + texts.data_buffers().iter().map(|buffer| buffer.len()).sum::<usize>(),
        None => column.to_data().get_slice_memory_size().unwrap_or_default(),
    };
    batch.columns().iter().map(size).sum()
}

/// One batch, which holds on to no text but its own.
pub fn join<'a>(schema: &Schema, batches: impl IntoIterator<Item = &'a RecordBatch>) -> Result<RecordBatch> {
    let joined = concat_batches(&schema.arrow, batches).map_err(unexpected)?;
    let own =
        |column: &Arc<dyn Array>| column.as_string_view_opt().map_or(column.clone(), |texts| Arc::new(texts.gc()));
    RecordBatch::try_new(schema.arrow.clone(), joined.columns().iter().map(own).collect()).map_err(unexpected)
}

impl Part {
    /// None of its rows is shown yet.
    pub fn new(schema: &Schema, batch: RecordBatch) -> Option<Self> {
        let offsets = offsets_of(schema, &batch);
        let mut shown = BooleanBufferBuilder::new(0);
        shown.append_n(if schema.is_upsert { offsets.len() } else { 0 }, false);
        let (first, last) = (*offsets.first()? as u64, *offsets.last()? as u64);
        Some(Self {
            size: size_of_rows(&batch),
            ranges: Ranges::unknown(&batch),
            batch,
            offsets,
            first,
            last,
            shown,
            beaten: 0,
        })
    }

    pub fn len(&self) -> usize {
        self.offsets.len()
    }

    fn places_of(&self, offsets: &Range<u64>) -> Range<usize> {
        let before = |end| self.offsets.partition_point(|offset| (*offset as u64) < end);
        before(offsets.start)..before(offsets.end)
    }

    fn rows(&self, schema: &Schema, places: Range<usize>) -> Result<RecordBatch> {
        if places.len() == self.len() {
            Ok(self.batch.clone())
        } else {
            join(schema, [&self.batch.slice(places.start, places.len())])
        }
    }

    pub fn absorb(&mut self, schema: &Schema, next: &Self) -> Result<()> {
        self.batch = join(schema, [&self.batch, &next.batch])?;
        self.ranges = Ranges::unknown(&self.batch);
        (self.offsets, self.last) = (offsets_of(schema, &self.batch), next.last);
        (self.size, self.beaten) = (self.size + next.size, self.beaten + next.beaten);
        self.shown.append_buffer(&next.shown.finish_cloned());
        Ok(())
    }
}

/// The place of the part that has `offset`, and its row there. Some part must have it.
pub fn locate(parts: &[Part], offset: u64) -> (usize, usize) {
    let at = parts.partition_point(|part| part.last < offset);
    let part = &parts[at];
    match part.last - part.first + 1 == part.len() as u64 {
        true => (at, (offset - part.first) as usize),
        false => (at, part.offsets.partition_point(|other| (*other as u64) < offset)),
    }
}

/// The places of the parts whose rows are in `offsets`, which must not cut one.
pub fn within(parts: &[Part], offsets: &Range<u64>) -> Range<usize> {
    parts.partition_point(|part| part.last < offsets.start)..parts.partition_point(|part| part.last < offsets.end)
}

/// The rows of `offsets`, which may cut parts.
pub fn rows_in(schema: &Schema, parts: &[Part], offsets: &Range<u64>) -> Result<Vec<RecordBatch>> {
    let some = parts[within(parts, offsets).start..].iter().take_while(|part| part.first < offsets.end);
    let some = some.map(|part| (part, part.places_of(offsets))).filter(|(_, places)| !places.is_empty());
    some.map(|(part, places)| part.rows(schema, places)).collect()
}

pub fn count_in(parts: &[Part], offsets: &Range<u64>) -> u64 {
    let some = parts[within(parts, offsets).start..].iter().take_while(|part| part.first < offsets.end);
    some.map(|part| part.places_of(offsets).len() as u64).sum()
}

/// Afterwards no part has rows on both sides of `offset`.
pub fn split_at(schema: &Schema, parts: &mut Vec<Part>, offset: u64) -> Result<()> {
    let at = parts.partition_point(|part| part.last < offset);
    if let Some(whole) = parts.get(at).filter(|part| part.first < offset) {
        let halves = [0..offset, offset..u64::MAX].map(|offsets| whole.rows(schema, whole.places_of(&offsets)));
        let mut halves = Vec::from_iter(
            halves.into_iter().collect::<Result<Vec<_>>>()?.into_iter().filter_map(|half| Part::new(schema, half)),
        );
        if schema.is_upsert {
            carry_over(std::slice::from_ref(whole), &mut halves);
            halves[0].beaten = whole.beaten.min(halves[0].len() as u64);
            halves[1].beaten = whole.beaten - halves[0].beaten;
        }
        parts.splice(at..=at, halves);
    }
    Ok(())
}

/// `new` has some or all of the rows of `old`, and is to take its place.
pub fn carry_over(old: &[Part], new: &mut [Part]) {
    let mut old = old
        .iter()
        .flat_map(|part| part.offsets.iter().enumerate().map(|(row, offset)| (*offset, part.shown.get_bit(row))));
    for part in new {
        for (row, offset) in part.offsets.iter().enumerate() {
            part.shown.set_bit(row, old.find(|(other, _)| other == offset).is_some_and(|(_, is_shown)| is_shown));
        }
    }
}
