//! Keeps the least and greatest values of a batch's integers, dates and times, so that a query can skip the batch.

use std::sync::{Arc, OnceLock};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{cast, max, min};
use arrow::datatypes::{DataType, Int64Type};

/// The least and greatest value in one column of a batch.
#[derive(Clone, Copy, Debug)]
struct ColumnRange {
    least: i64,
    greatest: i64,
}

/// The range of each column of one batch. Each is computed when a query first needs it, and clones share the result.
#[derive(Clone, Debug)]
pub struct Ranges {
    by_column: Arc<[OnceLock<Option<ColumnRange>>]>,
}

/// A filter that passes the rows whose value in `column` is from `least` to `greatest`, both included. It is sent
/// between nodes.
#[derive(Clone, PartialEq, prost::Message)]
pub struct RangeFilter {
    #[prost(string, tag = "1")]
    pub column: String,
    #[prost(int64, tag = "2")]
    pub least: i64,
    #[prost(int64, tag = "3")]
    pub greatest: i64,
}

impl ColumnRange {
    /// Returns `None` if the column cannot be cast to integers, or has only nulls.
    fn compute(batch: &RecordBatch, column: usize) -> Option<Self> {
        let integers = cast(batch.column(column), &DataType::Int64).ok()?;
        let values = integers.as_primitive::<Int64Type>();
        Some(Self { least: min(values)?, greatest: max(values)? })
    }
}

impl Ranges {
    /// Makes the ranges for `batch`, with none computed yet.
    pub fn unknown(batch: &RecordBatch) -> Self {
        Self { by_column: (0..batch.num_columns()).map(|_| OnceLock::new()).collect() }
    }

    /// Returns false only if no row of `batch` can pass `filter`. These must be the ranges of that same batch.
    pub fn may_pass(&self, batch: &RecordBatch, filter: &RangeFilter) -> bool {
        let Some((column, _)) = batch.schema_ref().column_with_name(&filter.column) else { return true };
        let Some(cached) = self.by_column.get(column) else { return true };
        let range = *cached.get_or_init(|| ColumnRange::compute(batch, column));
        range.is_none_or(|range| range.least <= filter.greatest && filter.least <= range.greatest)
    }
}
