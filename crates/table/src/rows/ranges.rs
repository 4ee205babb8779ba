//! The least and greatest values of a batch's integers, dates and times, so that a query can pass it by.

use std::sync::{Arc, OnceLock};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{cast, max, min};
use arrow::datatypes::{DataType, Int64Type};

type Range = OnceLock<Option<(i64, i64)>>;

/// By column. Each is worked out when a query first needs it.
#[derive(Clone, Debug)]
pub struct Ranges(Arc<[Range]>);

/// A filter that keeps a column within two values. It goes between nodes.
#[derive(Clone, PartialEq, prost::Message)]
pub struct RangeFilter {
    #[prost(string, tag = "1")]
    pub column: String,
    #[prost(int64, tag = "2")]
    pub least: i64,
    #[prost(int64, tag = "3")]
    pub greatest: i64,
}

impl Ranges {
    pub fn unknown(batch: &RecordBatch) -> Self {
        Self((0..batch.num_columns()).map(|_| Range::new()).collect())
    }

    /// False only if no row of `batch`, which these are of, can pass.
    pub fn may_pass(&self, batch: &RecordBatch, filter: &RangeFilter) -> bool {
        let Some((at, _)) = batch.schema_ref().column_with_name(&filter.column) else { return true };
        let measure = || {
            let values = cast(batch.column(at), &DataType::Int64).ok()?;
            min(values.as_primitive::<Int64Type>()).zip(max(values.as_primitive::<Int64Type>()))
        };
        let range = self.0.get(at).and_then(|range| *range.get_or_init(measure));
        range.is_none_or(|(least, greatest)| least <= filter.greatest && filter.least <= greatest)
    }
}
