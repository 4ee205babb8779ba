//! Puts a checkpoint on the output of each operator of a physical plan.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, ScalarValue, Statistics, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties, StatisticsArgs,
};
use futures::StreamExt;

use super::metering::{check, check_row_bytes, check_row_bytes_within, check_sorted_row_bytes, is_time_slice_over};
use super::pool::{note_end_of_input, run_operator};
use super::sizes::{bytes_of_batch, bytes_of_largest, is_copied_whole, most_items};
use super::stand_ins::poll_with_stand_in;

type Plan = Arc<dyn ExecutionPlan>;

/// A window function's result for one row takes about this much while it is worked out.
const WINDOW_RESULT_BYTES: usize = 100;
/// A value of a fixed size takes at most this much.
const FIXED_VALUE_BYTES: usize = 16;
/// An aggregate's results are passed on in pieces of this size, so that large ones do not make the query start again.
const RESULT_PIECE_BYTES: usize = 512 << 10;
/// A batch whose buffers are smaller than this is not worth copying out of them.
const MIN_SHARED_BYTES: usize = 256 << 10;
/// A sort with more keys than this can take long over one batch.
const MAX_QUICK_SORT_KEYS: usize = 8;

/// Says what the operator that receives a batch will do with it, which decides how much room the batch needs.
#[derive(Clone, Copy, Debug)]
enum Consumer {
    /// The operator works on the batch, or keeps it. Its expressions take up to `row_bytes` for each row.
    Streaming { row_bytes: usize },
    /// The operator gathers rows and cuts them into new batches. It has received `given_bytes` so far, and its
    /// expressions take up to `row_bytes` for each row.
    Gathering { given_bytes: usize, row_bytes: usize },
    /// The operator is a sort, which keeps all its input, in memory or in files. It has received `given_bytes` so far.
    /// `sorts` is the number of its partitions, which run side by side.
    Sort { sorts: usize, given_bytes: usize },
    /// The operator merges the partial results of an aggregate, which smaller batches would not make smaller.
    Merging,
    /// The operator is a join, which may fill a batch with copies of any one row.
    Join,
    /// The operator copies a row once for each item of the row's lists.
    Unnest,
    /// The operator keeps all its input, and then computes window functions over it in one step. That adds
    /// `added_row_bytes` to each row, and will need `needed_bytes` for the input so far.
    WholeWindow { added_row_bytes: usize, needed_bytes: usize },
}

fn is_final_stage(aggregate: &AggregateExec) -> bool {
    matches!(aggregate.mode(), AggregateMode::Final | AggregateMode::FinalPartitioned)
}

/// Returns true if an aggregate outputs finished results, and not partial states.
fn outputs_results(aggregate: &AggregateExec) -> bool {
    is_final_stage(aggregate) || matches!(aggregate.mode(), AggregateMode::Single | AggregateMode::SinglePartitioned)
}

/// Returns how many of a batch's rows take about [`RESULT_PIECE_BYTES`], and at least one.
fn rows_in_a_piece(batch: &RecordBatch) -> usize {
    let row_bytes = bytes_of_batch(batch) / batch.num_rows();
    (RESULT_PIECE_BYTES / row_bytes.max(1)).max(1)
}

/// Returns the most bytes that a copy of one of a column's values takes.
fn bytes_of_copy(column: &ArrayRef) -> usize {
    if is_copied_whole(column.data_type()) { bytes_of_largest(column) } else { FIXED_VALUE_BYTES }
}

/// Fails unless there is room to unnest the column of `batch` that has the longest list.
fn check_unnest(batch: &RecordBatch, batch_rows: usize) -> Result<()> {
    let widths = Vec::from_iter(batch.columns().iter().map(bytes_of_copy));
    let row_bytes: usize = widths.iter().sum();
    let lists = batch.columns().iter().zip(widths).filter(|(column, _)| column.data_type().is_nested());
    // Each item of a list gets a copy of the row's other columns.
    let copies = lists.map(|(column, own_bytes)| (most_items(column), row_bytes - own_bytes));
    let (items, other_bytes) = copies.max().unwrap_or_default();
    check_row_bytes(other_bytes)?;
    check(items.max(batch_rows).saturating_mul(other_bytes + FIXED_VALUE_BYTES))
}

/// Copies a batch if its buffers mostly hold other batches' rows. An operator that kept the batch would otherwise
/// reserve the whole buffers.
fn without_shared_buffers(batch: RecordBatch) -> Result<RecordBatch> {
    let held_bytes = batch.get_array_memory_size();
    if held_bytes < MIN_SHARED_BYTES || held_bytes < 2 * bytes_of_batch(&batch) {
        return Ok(batch);
    }
    // DataFusion can compact a value at any depth, and a whole batch can be one value.
    let schema = batch.schema();
    let ScalarValue::Struct(copy) = ScalarValue::Struct(Arc::new(batch.into())).compacted() else {
        return internal_err!("a compacted struct is no struct");
    };
    Ok(RecordBatch::try_new(schema, copy.columns().to_vec())?)
}

impl Consumer {
    fn of(operator: &Plan, expression_bytes: usize) -> Self {
        if let Some(window) = operator.downcast_ref::<WindowAggExec>() {
            let added_row_bytes = WINDOW_RESULT_BYTES * window.window_expr().len() + expression_bytes;
            Self::WholeWindow { added_row_bytes, needed_bytes: 0 }
        } else if operator.downcast_ref::<AggregateExec>().is_some_and(is_final_stage) {
            Self::Merging
        } else if operator.is::<SortExec>() && operator.fetch().is_none() {
            Self::Sort { sorts: operator.properties().output_partitioning().partition_count().max(1), given_bytes: 0 }
        } else if operator.is::<SortExec>() || operator.is::<AggregateExec>() {
            Self::Gathering { given_bytes: 0, row_bytes: expression_bytes }
        } else if operator.is::<UnnestExec>() {
            Self::Unnest
        } else if operator.name().contains("Join") {
            Self::Join
        } else {
            Self::Streaming { row_bytes: expression_bytes }
        }
    }

    /// Fails unless there is room for what the operator will do with one more batch. `batch_rows` is the size of a full
    /// batch.
    fn check(&mut self, batch: &RecordBatch, batch_rows: usize) -> Result<()> {
        match self {
            Self::Streaming { row_bytes } => check(row_bytes.saturating_mul(batch.num_rows())),
            Self::Gathering { given_bytes, row_bytes } => {
                let bytes = bytes_of_batch(batch);
                *given_bytes += bytes;
                check_row_bytes_within(bytes / batch.num_rows(), *given_bytes)?;
                check(row_bytes.saturating_mul(batch.num_rows()).max(bytes))
            }
            Self::Sort { sorts, given_bytes } => {
                let bytes = bytes_of_batch(batch);
                *given_bytes += bytes;
                check_row_bytes_within(bytes / batch.num_rows(), *given_bytes)?;
                check_sorted_row_bytes(bytes / batch.num_rows(), *given_bytes, *sorts)?;
                check(bytes)
            }
            Self::Merging => check(bytes_of_batch(batch)),
            Self::Join => {
                let row_bytes: usize = batch.columns().iter().map(bytes_of_copy).sum();
                check_row_bytes(row_bytes)?;
                check(row_bytes.saturating_mul(batch_rows))
            }
            Self::Unnest => check_unnest(batch, batch_rows),
            Self::WholeWindow { added_row_bytes, needed_bytes } => {
                *needed_bytes += bytes_of_batch(batch) + *added_row_bytes * batch.num_rows();
                check(*needed_bytes)
            }
        }
    }

    /// Fails unless there is room for what the operator will do once its input has ended.
    fn check_end(&self) -> Result<()> {
        match self {
            Self::WholeWindow { needed_bytes, .. } => check(*needed_bytes),
            _ => check(0),
        }
    }
}

/// A batch that is being passed on in pieces of up to `piece_rows`.
struct Pieces {
    batch: RecordBatch,
    piece_rows: usize,
    rows_taken: usize,
}

impl Pieces {
    fn has_more(&self) -> bool {
        self.rows_taken < self.batch.num_rows()
    }

    fn take_piece(&mut self) -> RecordBatch {
        let rows = self.piece_rows.min(self.batch.num_rows() - self.rows_taken);
        let piece = self.batch.slice(self.rows_taken, rows);
        self.rows_taken += rows;
        piece
    }
}

/// An operator whose output passes a checkpoint. To everything else, `EXPLAIN` included, it looks like that operator.
#[derive(Debug)]
struct WithCheckpoint {
    operator: Plan,
    consumer: Consumer,
}

/// Returns true for an aggregate that keeps a separate accumulator for each group. Its spill is costly: it first turns
/// each part of each group's state into a value of its own, all in one step.
fn has_accumulator_per_group(operator: &Plan) -> bool {
    operator.downcast_ref::<AggregateExec>().is_some_and(|aggregate| {
        !aggregate.group_expr().is_empty()
            && aggregate.aggr_expr().iter().any(|function| !function.groups_accumulator_supported())
    })
}

/// Wraps every operator of `plan` in a checkpoint. `expression_bytes` is the most that the plan's expressions take for
/// one row.
pub fn with_checkpoints(plan: Plan, expression_bytes: usize) -> Result<Plan> {
    fn wrap(operator: Plan, consumer: Consumer, expression_bytes: usize) -> Result<Plan> {
        let as_consumer = Consumer::of(&operator, expression_bytes);
        let inputs = operator.children().into_iter().map(|input| wrap(input.clone(), as_consumer, expression_bytes));
        let inputs = inputs.collect::<Result<_>>()?;
        Ok(Arc::new(WithCheckpoint { operator: replace_children_if_necessary(operator, inputs)?, consumer }))
    }
    wrap(plan, Consumer::Streaming { row_bytes: 0 }, expression_bytes)
}

fn poll_checkpoint(context: &mut Context<'_>) -> Poll<Result<()>> {
    if is_time_slice_over() {
        context.waker().wake_by_ref();
        return Poll::Pending;
    }
    Poll::Ready(check(0))
}

/// Lets other tasks run if it is time to, and fails if the query must stop.
pub async fn pass_checkpoint() -> Result<()> {
    std::future::poll_fn(poll_checkpoint).await
}

/// Returns true if an operator can work for a long time without asking for input or producing output.
fn can_hold_its_thread(operator: &Plan) -> bool {
    operator.is::<NestedLoopJoinExec>()
        || operator.is::<WindowAggExec>()
        || operator.is::<BoundedWindowAggExec>()
        || operator.downcast_ref::<HashJoinExec>().is_some_and(|join| join.filter().is_some())
        || operator.downcast_ref::<SortExec>().is_some_and(|sort| sort.expr().len() > MAX_QUICK_SORT_KEYS)
}

/// One output partition of an operator. It passes a checkpoint before each batch, and cuts large batches into pieces.
struct CheckedOutput {
    /// The operator's latest batch, if some of its rows have not been passed on yet.
    unfinished: Option<Pieces>,
    batches: SendableRecordBatchStream,
    consumer: Consumer,
    /// The most rows that a batch may have.
    batch_rows: usize,
    can_hold_thread: bool,
    /// True if the operator is an aggregate that outputs finished results.
    outputs_results: bool,
    /// See [`run_operator`].
    spills_early: bool,
}

impl CheckedOutput {
    /// Polls the operator for its next batch, with a stand-in if it may hold the thread.
    fn poll_operator(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<RecordBatch>>> {
        let Self { batches, spills_early, can_hold_thread, .. } = self;
        let mut poll = |context: &mut Context<'_>| run_operator(spills_early, || batches.poll_next_unpin(context));
        if *can_hold_thread { poll_with_stand_in(context, poll)? } else { poll(context) }
    }

    fn cut_into_pieces(&self, batch: RecordBatch) -> Pieces {
        let piece_rows =
            if self.outputs_results { self.batch_rows.min(rows_in_a_piece(&batch)) } else { self.batch_rows };
        Pieces { batch, piece_rows, rows_taken: 0 }
    }

    /// Returns the next piece of output, once it has checked that the consumer has room for it.
    fn poll_piece(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<RecordBatch>>> {
        ready!(poll_checkpoint(context))?;
        let mut current = match self.unfinished.take() {
            Some(unfinished) => unfinished,
            None => {
                let Some(batch) = ready!(self.poll_operator(context)).transpose()? else {
                    note_end_of_input();
                    self.consumer.check_end()?;
                    return Poll::Ready(None);
                };
                // An empty batch is skipped, because some functions panic when they are given a constant and no rows.
                if batch.num_rows() == 0 {
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
                self.cut_into_pieces(batch)
            }
        };
        let mut piece = current.take_piece();
        self.consumer.check(&piece, self.batch_rows)?;
        let has_large_rows = current.piece_rows < self.batch_rows;
        if has_large_rows || matches!(self.consumer, Consumer::Sort { .. }) {
            piece = without_shared_buffers(piece)?;
        }
        if current.has_more() {
            self.unfinished = Some(current);
        }
        Poll::Ready(Some(Ok(piece)))
    }
}

impl WithCheckpoint {
    /// Returns the same checkpoint around another operator.
    fn around(&self, operator: Plan) -> Plan {
        Arc::new(Self { operator, consumer: self.consumer })
    }
}

impl DisplayAs for WithCheckpoint {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.operator.fmt_as(format, f)
    }
}

impl ExecutionPlan for WithCheckpoint {
    fn execute(&self, partition: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batch_rows = task.session_config().batch_size();
        let mut output = CheckedOutput {
            unfinished: None,
            batches: self.operator.execute(partition, task)?,
            consumer: self.consumer,
            batch_rows,
            can_hold_thread: can_hold_its_thread(&self.operator),
            outputs_results: self.operator.downcast_ref::<AggregateExec>().is_some_and(outputs_results),
            spills_early: has_accumulator_per_group(&self.operator),
        };
        let poll = move |context: &mut Context<'_>| output.poll_piece(context);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), futures::stream::poll_fn(poll))))
    }

    fn name(&self) -> &str {
        self.operator.name()
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(&*self.operator)
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.operator.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.operator.children()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.operator.apply_expressions(visit)
    }

    fn dynamic_expressions_produced(&self) -> Vec<Arc<dyn PhysicalExpr>> {
        self.operator.dynamic_expressions_produced()
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> Result<Plan> {
        Ok(self.around(replace_children_if_necessary(self.operator.clone(), inputs)?))
    }

    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        Ok(self.around(self.operator.clone().reset_state()?))
    }

    fn with_new_state(&self, state: Arc<dyn Any + Send + Sync>) -> Option<Plan> {
        Some(self.around(self.operator.with_new_state(state)?))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.operator.metrics()
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.operator.child_stats_requests(partition)
    }

    fn statistics_from_inputs(&self, inputs: &[Arc<Statistics>], which: &StatisticsArgs) -> Result<Arc<Statistics>> {
        self.operator.statistics_from_inputs(inputs, which)
    }
}
