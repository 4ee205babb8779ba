//! Wraps window functions, which work out a whole partition in one step, so that each row passes a checkpoint.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, ExpressionArgs, PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion::logical_expr::window_state::WindowAggState;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, ExprSchemable, PartitionEvaluator, Signature, WindowFrame,
    WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition, WindowUDF, WindowUDFImpl,
};
use datafusion::physical_plan::PhysicalExpr;

use super::metering::check_more;
use super::sizes::{bytes_of_scalar, is_copied_whole, is_unbounded};
use crate::frames::{covers_whole_partition, sliding_accumulator};

/// No partition has this many rows.
const MORE_THAN_ALL_ROWS: u64 = 1 << 60;

/// If `expr` is a window function, wraps it so that each row's result passes a checkpoint. A function that is no
/// aggregate is wrapped only if its results can be of any size.
pub fn with_checkpoints(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    if !matches!(expr, Expr::WindowFunction(_)) {
        return Ok(Transformed::no(expr));
    }
    let kind = expr.get_type(schema)?;
    let Expr::WindowFunction(mut window) = expr else { return Ok(Transformed::no(expr)) };
    window.fun = match window.fun {
        WindowFunctionDefinition::AggregateUDF(function) => {
            if is_copied_whole(&kind) && covers_whole_partition(&window.params) {
                window.params.window_frame = whole_partition_row_by_row();
            }
            WindowFunctionDefinition::AggregateUDF(Arc::new(CheckedAggregate(function).into()))
        }
        WindowFunctionDefinition::WindowUDF(function) if is_unbounded(&kind) => {
            WindowFunctionDefinition::WindowUDF(Arc::new(CheckedFunction(function).into()))
        }
        bounded => bounded,
    };
    Ok(Transformed::yes(Expr::WindowFunction(window)))
}

/// Returns a frame that covers the whole partition, but that DataFusion evaluates row by row. For a frame that is
/// written as unbounded, it would copy one result to every row, with no checkpoint.
fn whole_partition_row_by_row() -> WindowFrame {
    let start = WindowFrameBound::Preceding(ScalarValue::UInt64(None));
    WindowFrame::new_bounds(WindowFrameUnits::Rows, start, WindowFrameBound::Following(MORE_THAN_ALL_ROWS.into()))
}

/// Checks that there is room for one more copy of a row's result. The step ends by copying all its results into an
/// array.
fn check_result(result: Result<ScalarValue>) -> Result<ScalarValue> {
    let value = result?;
    check_more(bytes_of_scalar(&value))?;
    Ok(value)
}

/// An aggregate that is used as a window function, and whose results go through [`check_result`].
#[derive(Debug, PartialEq, Eq, Hash)]
struct CheckedAggregate(Arc<AggregateUDF>);

impl AggregateUDFImpl for CheckedAggregate {
    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(CheckedAccumulator(self.0.accumulator(arguments)?)))
    }

    fn create_sliding_accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(CheckedAccumulator(sliding_accumulator(&self.0, arguments)?)))
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        self.0.coerce_types(arguments)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.0.return_type(arguments)
    }

    fn return_field(&self, arguments: &[FieldRef]) -> Result<FieldRef> {
        self.0.return_field(arguments)
    }

    fn default_value(&self, kind: &DataType) -> Result<ScalarValue> {
        self.0.default_value(kind)
    }
}

#[derive(Debug)]
struct CheckedAccumulator(Box<dyn Accumulator>);

impl Accumulator for CheckedAccumulator {
    fn evaluate(&mut self) -> Result<ScalarValue> {
        check_result(self.0.evaluate())
    }

    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.update_batch(values)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.retract_batch(values)
    }

    fn supports_retract_batch(&self) -> bool {
        self.0.supports_retract_batch()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.0.state()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.merge_batch(states)
    }
}

/// A window function whose results go through [`check_result`].
#[derive(Debug, PartialEq, Eq, Hash)]
struct CheckedFunction(Arc<WindowUDF>);

impl WindowUDFImpl for CheckedFunction {
    fn partition_evaluator(&self, arguments: PartitionEvaluatorArgs) -> Result<Box<dyn PartitionEvaluator>> {
        Ok(Box::new(CheckedEvaluator(self.0.partition_evaluator_factory(arguments)?)))
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn expressions(&self, arguments: ExpressionArgs) -> Vec<Arc<dyn PhysicalExpr>> {
        self.0.expressions(arguments)
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        self.0.coerce_types(arguments)
    }

    fn field(&self, arguments: WindowUDFFieldArgs) -> Result<FieldRef> {
        self.0.field(arguments)
    }
}

#[derive(Debug)]
struct CheckedEvaluator(Box<dyn PartitionEvaluator>);

impl PartitionEvaluator for CheckedEvaluator {
    fn evaluate(&mut self, values: &[ArrayRef], frame: &Range<usize>) -> Result<ScalarValue> {
        check_result(self.0.evaluate(values, frame))
    }

    fn evaluate_all(&mut self, values: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
        self.0.evaluate_all(values, rows)
    }

    fn memoize(&mut self, state: &mut WindowAggState) -> Result<()> {
        self.0.memoize(state)
    }

    fn get_range(&self, row: usize, rows: usize) -> Result<Range<usize>> {
        self.0.get_range(row, rows)
    }

    fn is_causal(&self) -> bool {
        self.0.is_causal()
    }

    fn supports_bounded_execution(&self) -> bool {
        self.0.supports_bounded_execution()
    }

    fn uses_window_frame(&self) -> bool {
        self.0.uses_window_frame()
    }
}
