//! Lets a query sum a column that has been null so far. DataFusion's `sum` refuses the type `NULL` while the plan is
//! being built, which is before any rule could cast it.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, internal_err};
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Expr, Signature};

use super::operands::Operand;
use super::sums::aggregate_in;

/// An aggregate that has the types of DataFusion's `sum`, and also takes `NULL`. It is only for planning, and
/// [`resolve`] takes it out of the plan.
#[derive(Debug, PartialEq, Eq, Hash)]
struct LenientSum(Arc<AggregateUDF>);

/// Returns the `sum` to plan a query with, if one of its tables has a column that has been null so far.
pub fn lenient_sum() -> Arc<AggregateUDF> {
    Arc::new(LenientSum(sum_udaf()).into())
}

/// Replaces a call of [`LenientSum`] with one of DataFusion's `sum`. In a `sum` or an `avg`, an argument of the
/// type `NULL` becomes a `BIGINT`.
pub fn resolve(expr: &mut Expr, schema: &DFSchema) -> Result<()> {
    let Some((function, arguments)) = aggregate_in(expr) else { return Ok(()) };
    if function.inner().is::<LenientSum>() {
        *function = sum_udaf();
    }
    if !["sum", "avg"].contains(&function.name()) {
        return Ok(());
    }
    for argument in arguments {
        let mut value = Operand::new(argument, schema)?;
        if value.kind.is_null() {
            value.cast(&DataType::Int64)?;
        }
    }
    Ok(())
}

impl AggregateUDFImpl for LenientSum {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        if arguments == [DataType::Null] { Ok(DataType::Int64) } else { self.0.return_type(arguments) }
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        internal_err!("this sum is only for planning")
    }
}
