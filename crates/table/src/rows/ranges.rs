//! The least and greatest values of a batch's integers, dates and times, so that a query can pass it by.

use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::compute::{cast, max, min};
use datafusion::arrow::datatypes::{DataType, Int64Type, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

type Range = OnceLock<Option<(i64, i64)>>;

/// By column. Each is worked out when a query first needs it.
#[derive(Clone, Debug)]
pub struct Ranges(Arc<[Range]>);

/// A filter that keeps a column within two values. It goes between nodes.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Test {
    #[prost(string, tag = "1")]
    column: String,
    #[prost(int64, tag = "2")]
    least: i64,
    #[prost(int64, tag = "3")]
    greatest: i64,
}

impl Test {
    pub fn of(filter: &Expr, schema: &Schema) -> Option<Self> {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = filter else { return None };
        let (Expr::Column(column), Expr::Literal(value, _)) = (&**left, &**right) else { return None };
        let (_, field) = schema.column_with_name(&column.name)?;
        let is_whole =
            matches!(field.data_type(), DataType::Int32 | DataType::Int64 | DataType::Date32 | DataType::Timestamp(..));
        let value = Some(value).filter(|value| is_whole && value.data_type() == *field.data_type())?;
        let Ok(ScalarValue::Int64(Some(value))) = value.cast_to(&DataType::Int64) else { return None };
        let (least, greatest) = match op {
            Operator::Eq => (value, value),
            Operator::Lt => (i64::MIN, value.saturating_sub(1)),
            Operator::LtEq => (i64::MIN, value),
            Operator::Gt => (value.saturating_add(1), i64::MAX),
            Operator::GtEq => (value, i64::MAX),
            _ => return None,
        };
        Some(Self { column: column.name.clone(), least, greatest })
    }
}

impl Ranges {
    pub fn unknown(batch: &RecordBatch) -> Self {
        Self((0..batch.num_columns()).map(|_| Range::new()).collect())
    }

    /// False only if no row of `batch`, which these are of, can pass.
    pub fn may_pass(&self, batch: &RecordBatch, test: &Test) -> bool {
        let Some((at, _)) = batch.schema_ref().column_with_name(&test.column) else { return true };
        let measure = || {
            let values = cast(batch.column(at), &DataType::Int64).ok()?;
            min(values.as_primitive::<Int64Type>()).zip(max(values.as_primitive::<Int64Type>()))
        };
        let range = self.0.get(at).and_then(|range| *range.get_or_init(measure));
        range.is_none_or(|(least, greatest)| least <= test.greatest && test.least <= greatest)
    }
}
