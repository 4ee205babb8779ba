//! Computes aggregates of doubles over a window frame that moves, without rounding errors from rows that have left it.
//!
//! DataFusion subtracts each row that leaves the frame. With doubles that leaves its rounding error behind: after 1e20
//! has left, 1 and 2 add up to 0, and after an infinity every sum is NaN. Here nothing is ever subtracted.

use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{Accumulator, AggregateUDF, WindowFrameUnits};
use datafusion::physical_plan::PhysicalExpr;

/// The names of the aggregates that add doubles up start with one of these.
const ADDING_PREFIXES: [&str; 7] = ["sum", "avg", "var", "stddev", "covar", "corr", "regr_"];
/// DataFusion cannot take a row out of these aggregates at all.
const WITHOUT_RETRACTION: [&str; 4] = ["bool_and", "bool_or", "bit_and", "bit_or"];

/// Returns true if every row's frame is its whole partition. With no `ORDER BY` all rows are peers, and only a `ROWS`
/// frame separates peers.
pub fn covers_whole_partition(window: &WindowFunctionParams) -> bool {
    let frame = &window.window_frame;
    let has_only_peers = window.order_by.is_empty() && frame.units != WindowFrameUnits::Rows;
    let is_unbounded = frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded();
    has_only_peers || is_unbounded
}

/// Returns the accumulator for a frame that moves: [`TwoStacks`] where DataFusion's own would be wrong or missing, and
/// otherwise DataFusion's.
pub fn sliding_accumulator(function: &Arc<AggregateUDF>, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
    let adds = ADDING_PREFIXES.iter().any(|start| function.name().starts_with(start));
    let adds_doubles = adds && arguments.return_type().is_floating();
    let needs_stacks = adds_doubles || WITHOUT_RETRACTION.contains(&function.name());
    if !needs_stacks || arguments.is_distinct {
        return function.create_sliding_accumulator(arguments);
    }
    let factory = AccumulatorFactory {
        function: function.clone(),
        return_field: arguments.return_field.clone(),
        schema: arguments.schema.clone(),
        exprs: arguments.exprs.to_vec(),
        expr_fields: arguments.expr_fields.to_vec(),
    };
    Ok(Box::new(TwoStacks { newer: factory.make()?, factory, newer_rows: Vec::new(), older_states: Vec::new() }))
}

/// Makes empty accumulators of one aggregate.
#[derive(Debug)]
struct AccumulatorFactory {
    function: Arc<AggregateUDF>,
    return_field: FieldRef,
    schema: Schema,
    exprs: Vec<Arc<dyn PhysicalExpr>>,
    expr_fields: Vec<FieldRef>,
}

impl AccumulatorFactory {
    fn make(&self) -> Result<Box<dyn Accumulator>> {
        self.function.accumulator(AccumulatorArgs {
            return_field: self.return_field.clone(),
            schema: &self.schema,
            ignore_nulls: false,
            order_bys: &[],
            is_reversed: false,
            name: self.function.name(),
            is_distinct: false,
            exprs: &self.exprs,
            expr_fields: &self.expr_fields,
        })
    }
}

/// Keeps the rows of a frame in a queue made of two stacks. Rows enter the newer stack and leave from the older one. So
/// each row is added only twice, however long the frame is.
#[derive(Debug)]
struct TwoStacks {
    factory: AccumulatorFactory,
    /// The columns of the batches that have come since the stacks were last turned over.
    newer_rows: Vec<Vec<ArrayRef>>,
    /// The aggregate of `newer_rows`.
    newer: Box<dyn Accumulator>,
    /// Has an entry for each row of the older stack: the aggregate's state for that row and all that follow it in this
    /// stack. The oldest row's entry is last.
    older_states: Vec<Vec<ScalarValue>>,
}

fn as_arrays(state: &[ScalarValue]) -> Result<Vec<ArrayRef>> {
    state.iter().map(ScalarValue::to_array).collect()
}

impl TwoStacks {
    /// Moves all rows from the newer stack to the older one, which must be empty.
    fn turn_over(&mut self) -> Result<()> {
        let mut following = self.factory.make()?;
        for columns in self.newer_rows.drain(..).rev() {
            for row in (0..columns[0].len()).rev() {
                following.update_batch(&Vec::from_iter(columns.iter().map(|column| column.slice(row, 1))))?;
                self.older_states.push(following.state()?);
            }
        }
        self.newer = self.factory.make()?;
        Ok(())
    }

    /// Returns an accumulator that has the rows of both stacks.
    fn whole_frame(&mut self) -> Result<Box<dyn Accumulator>> {
        let mut whole = self.factory.make()?;
        if let Some(older) = self.older_states.last() {
            whole.merge_batch(&as_arrays(older)?)?;
        }
        whole.merge_batch(&as_arrays(&self.newer.state()?)?)?;
        Ok(whole)
    }
}

impl Accumulator for TwoStacks {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.newer_rows.push(values.to_vec());
        self.newer.update_batch(values)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for _ in 0..values[0].len() {
            if self.older_states.is_empty() {
                self.turn_over()?;
            }
            self.older_states.pop();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.whole_frame()?.evaluate()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.whole_frame()?.state()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.newer.merge_batch(states)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.older_states.iter().map(ScalarValue::size_of_vec).sum::<usize>()
    }
}
