//! Replaces `sum`, `avg` and `median` of exact numbers, and `array_sum` and `array_avg`. DataFusion's `sum` wraps, and
//! its `avg` and `median` cut a decimal's digits off. The adding itself is in `totals`.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, FieldRef};
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, ColumnarValue, EmitTo, Expr, ExprSchemable, GroupsAccumulator,
    ReversedUDAF, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, WindowFunctionDefinition,
};

use super::arithmetic::quotient_type;
use super::operands::Operand;
use super::totals::{Aggregation, GroupTotals, SingleTotal, TOTAL_TYPE};

/// A sum has this many more digits than its values, as DataFusion's has.
const ADDED_DIGITS: u8 = 10;

/// The aggregate `checked_sum` or `checked_avg`, which returns the true value or an error.
#[derive(Debug, PartialEq, Eq, Hash)]
struct ExactAggregate {
    aggregation: Aggregation,
    signature: Signature,
}

fn function(aggregation: Aggregation) -> Arc<AggregateUDF> {
    Arc::new(ExactAggregate { aggregation, signature: Signature::any(1, Volatility::Immutable) }.into())
}

static SUM: LazyLock<Arc<AggregateUDF>> = LazyLock::new(|| function(Aggregation::Sum));
static AVERAGE: LazyLock<Arc<AggregateUDF>> = LazyLock::new(|| function(Aggregation::Average));

pub fn functions() -> impl Iterator<Item = Arc<AggregateUDF>> {
    [SUM.clone(), AVERAGE.clone()].into_iter()
}

/// Returns the function and the arguments of a call of an aggregate, with or without `OVER`. Returns `None` for any
/// other expression.
pub fn aggregate_in(expr: &mut Expr) -> Option<(&mut Arc<AggregateUDF>, &mut Vec<Expr>)> {
    match expr {
        Expr::AggregateFunction(call) => Some((&mut call.func, &mut call.params.args)),
        Expr::WindowFunction(window) => match &mut window.fun {
            WindowFunctionDefinition::AggregateUDF(function) => Some((function, &mut window.params.args)),
            WindowFunctionDefinition::WindowUDF(_) => None,
        },
        _ => None,
    }
}

/// Replaces an aggregate with one that is exact for its argument.
pub fn make_checked(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let Some((function, arguments)) = aggregate_in(&mut expr) else { return Ok(expr) };
    let Some(first) = arguments.first_mut() else { return Ok(expr) };
    let mut value = Operand::new(first, schema)?;
    match (function.name(), value.kind.clone()) {
        ("sum", DataType::Int64 | DataType::Duration(_) | DataType::Decimal128(..)) => *function = SUM.clone(),
        ("sum", DataType::UInt64) => {
            value.cast(&DataType::Int64)?;
            *function = SUM.clone();
        }
        ("avg", DataType::Duration(_) | DataType::Decimal128(..)) => *function = AVERAGE.clone(),
        ("sum" | "avg", DataType::Decimal256(..)) => return plan_err!("sum and avg take decimals of up to 38 digits"),
        // The middle of two values needs one more place.
        ("median", DataType::Decimal128(digits @ ..37, places)) => {
            value.cast(&DataType::Decimal128(digits + 1, places + 1))?
        }
        ("median", DataType::Decimal128(digits, places)) => {
            value.cast(&DataType::Decimal256(digits + 1, places + 1))?
        }
        _ => {}
    }
    Ok(expr)
}

impl AggregateUDFImpl for ExactAggregate {
    fn name(&self) -> &str {
        match self.aggregation {
            Aggregation::Sum => "checked_sum",
            Aggregation::Average => "checked_avg",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match (self.aggregation, &arguments[0]) {
            (Aggregation::Sum, whole @ DataType::Int64) | (_, whole @ DataType::Duration(_)) => Ok(whole.clone()),
            (Aggregation::Sum, DataType::Decimal128(digits, places)) => {
                Ok(DataType::Decimal128((digits + ADDED_DIGITS).min(DECIMAL128_MAX_PRECISION), *places))
            }
            (Aggregation::Average, DataType::Decimal128(digits, places)) => {
                Ok(quotient_type(*digits as i8 - places, *places))
            }
            _ => plan_err!("{} is not for queries; use sum or avg", self.name()),
        }
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let field = |part, kind| Arc::new(Field::new(format_state_name(arguments.name, part), kind, true));
        if arguments.is_distinct {
            Ok(vec![field("values", DataType::new_list(TOTAL_TYPE, true))])
        } else {
            Ok(vec![field("total", TOTAL_TYPE), field("count", DataType::UInt64)])
        }
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let totals = GroupTotals::new(self.aggregation, arguments.expr_fields[0].data_type(), arguments.return_type());
        Ok(Box::new(SingleTotal::new(totals, arguments.is_distinct)))
    }

    fn groups_accumulator_supported(&self, arguments: AccumulatorArgs) -> bool {
        !arguments.is_distinct
    }

    fn create_groups_accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(GroupTotals::new(self.aggregation, arguments.expr_fields[0].data_type(), arguments.return_type())))
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }
}

/// The function `array_sum` or `array_avg` of exact numbers, which DataFusion would add as doubles.
#[derive(Debug, PartialEq, Eq, Hash)]
struct ExactListFunction {
    /// The aggregate that is applied to the items of each list.
    aggregate: ExactAggregate,
}

fn list_function(aggregation: Aggregation) -> Arc<ScalarUDF> {
    let aggregate = ExactAggregate { aggregation, signature: Signature::any(1, Volatility::Immutable) };
    Arc::new(ExactListFunction { aggregate }.into())
}

pub fn list_functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    [Aggregation::Sum, Aggregation::Average].into_iter().map(list_function)
}

/// Replaces `array_sum` or `array_avg` with a function that returns what `sum` or `avg` of the items would.
pub fn make_list_totals_exact(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let Expr::ScalarFunction(call) = &expr else { return Ok(expr) };
    let (aggregation, list) = match (call.name(), &call.args[..]) {
        ("array_sum", [list]) => (Aggregation::Sum, list),
        ("array_avg", [list]) => (Aggregation::Average, list),
        _ => return Ok(expr),
    };
    let (DataType::List(item) | DataType::FixedSizeList(item, _)) = list.get_type(schema)? else { return Ok(expr) };
    let item_type = match item.data_type() {
        decimal @ DataType::Decimal128(..) => decimal.clone(),
        integer if integer.is_integer() && aggregation == Aggregation::Sum => DataType::Int64,
        _ => return Ok(expr),
    };
    let list = list.clone().cast_to(&DataType::new_list(item_type, true), schema)?;
    Ok(list_function(aggregation).call(vec![list]))
}

impl ScalarUDFImpl for ExactListFunction {
    fn name(&self) -> &str {
        match self.aggregate.aggregation {
            Aggregation::Sum => "checked_array_sum",
            Aggregation::Average => "checked_array_avg",
        }
    }

    fn signature(&self) -> &Signature {
        &self.aggregate.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match &arguments[0] {
            DataType::List(item) => self.aggregate.return_type(std::slice::from_ref(item.data_type())),
            _ => plan_err!("{} is not for queries; use array_sum or array_avg", self.name()),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let lists = call.args[0].to_array(call.number_rows)?;
        let lists = lists.as_list::<i32>();
        let mut totals = GroupTotals::new(self.aggregate.aggregation, &lists.value_type(), call.return_type());
        totals.make_room(lists.len());
        for (row, items) in lists.iter().enumerate() {
            let Some(items) = items else { continue };
            let groups = vec![row; items.len()];
            totals.update_batch(&[items], &groups, None, lists.len())?;
        }
        totals.evaluate(EmitTo::All).map(ColumnarValue::Array)
    }
}
