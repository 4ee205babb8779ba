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

/// A filter that compares a column with a value.
pub struct Test(usize, Operator, i64);

impl Test {
    pub fn of(filter: &Expr, schema: &Schema) -> Option<Self> {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = filter else { return None };
        let (Expr::Column(column), Expr::Literal(value, _)) = (&**left, &**right) else { return None };
        let (at, field) = schema.column_with_name(&column.name)?;
        let is_whole =
            matches!(field.data_type(), DataType::Int32 | DataType::Int64 | DataType::Date32 | DataType::Timestamp(..));
        match Some(value).filter(|value| is_whole && value.data_type() == *field.data_type())?.cast_to(&DataType::Int64)
        {
            Ok(ScalarValue::Int64(Some(value))) => Some(Self(at, *op, value)),
            _ => None,
        }
    }
}

impl Ranges {
    pub fn unknown(batch: &RecordBatch) -> Self {
        Self((0..batch.num_columns()).map(|_| Range::new()).collect())
    }

    /// False only if no row of `batch`, which these are of, can pass.
    pub fn may_pass(&self, batch: &RecordBatch, &Test(at, op, value): &Test) -> bool {
        let measure = || {
            let values = cast(batch.column(at), &DataType::Int64).ok()?;
            min(values.as_primitive::<Int64Type>()).zip(max(values.as_primitive::<Int64Type>()))
        };
        self.0[at].get_or_init(measure).is_none_or(|(least, greatest)| match op {
            Operator::Eq => (least..=greatest).contains(&value),
            Operator::Lt => least < value,
            Operator::LtEq => least <= value,
            Operator::Gt => greatest > value,
            Operator::GtEq => greatest >= value,
            _ => true,
        })
    }
}
