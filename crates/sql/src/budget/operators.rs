//! Puts a checkpoint on the output of each operator of a physical plan.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use datafusion::arrow::array::RecordBatch;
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

use super::account::{check, check_row_bytes, check_row_bytes_within, check_sorted_row_bytes, is_time_slice_over};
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
/// Buffers of less than this are not worth a copy.
const LEAST_SHARED_BYTES: usize = 256 << 10;
/// A sort with more keys than this can take long over one batch.
const FEW_SORT_KEYS: usize = 8;

/// What the next operator will do with a batch, which says how much room it needs.
#[derive(Clone, Copy, Debug)]
enum Consumer {
    /// It works on the batch, or keeps it, and its expressions take up to so many bytes for each row.
    Streaming { row_bytes: usize },
    /// It gathers rows and cuts them into new batches. It has been given so many bytes, and its expressions take up to so
    /// many for each row.
    Gathering { given_bytes: usize, row_bytes: usize },
    /// It is one of so many sorts that run side by side, and keeps all its input, in memory or in files.
    Sort { sorts: usize, given_bytes: usize },
    /// It merges the partial results of an aggregate, which smaller batches would not make smaller.
    Merging,
    /// It may fill a batch with copies of any one row.
    Join,
    /// It copies a row for each item of its lists.
    Unnest,
    /// It keeps all its input, and then works on that in one step, which adds so many bytes to each row.
    WholeWindow { added_row_bytes: usize, needed_bytes: usize },
}

fn is_final_stage(aggregate: &AggregateExec) -> bool {
    matches!(aggregate.mode(), AggregateMode::Final | AggregateMode::FinalPartitioned)
}

fn gives_results(aggregate: &AggregateExec) -> bool {
    is_final_stage(aggregate) || matches!(aggregate.mode(), AggregateMode::Single | AggregateMode::SinglePartitioned)
}

/// Gives how many of a batch's rows take about [`RESULT_PIECE_BYTES`], and at least one.
fn rows_in_a_piece(batch: &RecordBatch) -> usize {
    let row_bytes = bytes_of_batch(batch) / batch.num_rows();
    (RESULT_PIECE_BYTES / row_bytes.max(1)).max(1)
}

/// Copies a batch whose buffers are mostly those of other rows. An operator that keeps it would reserve them all.
fn without_shared_buffers(batch: RecordBatch) -> Result<RecordBatch> {
    let held_bytes = batch.get_array_memory_size();
    if held_bytes < LEAST_SHARED_BYTES || held_bytes < 2 * bytes_of_batch(&batch) {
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

    /// Fails unless there is room for what it will do with one more batch.
    fn check(&mut self, batch: &RecordBatch, batch_rows: usize) -> Result<()> {
        let copied_bytes = || {
            let columns = batch.columns().iter();
            columns.map(
                |column| if is_copied_whole(column.data_type()) { bytes_of_largest(column) } else { FIXED_VALUE_BYTES },
            )
        };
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
                let row_bytes = copied_bytes().sum();
                check_row_bytes(row_bytes)?;
                check(row_bytes.saturating_mul(batch_rows))
            }
            Self::Unnest => {
                let widths = Vec::from_iter(copied_bytes());
                let row_bytes: usize = widths.iter().sum();
                let lists = batch.columns().iter().zip(widths).filter(|(column, _)| column.data_type().is_nested());
                let copies = lists.map(|(column, own_bytes)| (most_items(column), row_bytes - own_bytes));
                let (items, other_bytes) = copies.max().unwrap_or_default();
                check_row_bytes(other_bytes)?;
                check(items.max(batch_rows).saturating_mul(other_bytes + FIXED_VALUE_BYTES))
            }
            Self::WholeWindow { added_row_bytes, needed_bytes } => {
                *needed_bytes += bytes_of_batch(batch) + *added_row_bytes * batch.num_rows();
                check(*needed_bytes)
            }
        }
    }

    /// Fails unless there is room for what it will do once its input has ended.
    fn check_end(&self) -> Result<()> {
        match self {
            Self::WholeWindow { needed_bytes, .. } => check(*needed_bytes),
            _ => check(0),
        }
    }
}

/// This is a batch that is being passed on in pieces.
struct Pieces {
    batch: RecordBatch,
    piece_rows: usize,
    rows_taken: usize,
}

impl Pieces {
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

/// Such an aggregate spills by first making each part of each group's state a value of its own, all in one step.
fn keeps_an_accumulator_a_group(operator: &Plan) -> bool {
    operator.downcast_ref::<AggregateExec>().is_some_and(|aggregate| {
        !aggregate.group_expr().is_empty()
            && aggregate.aggr_expr().iter().any(|function| !function.groups_accumulator_supported())
    })
}

/// `expression_bytes` is the most that the plan's expressions take for one row.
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

/// Whether an operator can work for long without asking for input or giving output.
fn can_hold_its_thread(operator: &Plan) -> bool {
    operator.is::<NestedLoopJoinExec>()
        || operator.is::<WindowAggExec>()
        || operator.is::<BoundedWindowAggExec>()
        || operator.downcast_ref::<HashJoinExec>().is_some_and(|join| join.filter().is_some())
        || operator.downcast_ref::<SortExec>().is_some_and(|sort| sort.expr().len() > FEW_SORT_KEYS)
}

impl WithCheckpoint {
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
        let mut consumer = self.consumer;
        let can_hold_thread = can_hold_its_thread(&self.operator);
        let gives_results = self.operator.downcast_ref::<AggregateExec>().is_some_and(gives_results);
        let mut batches = self.operator.execute(partition, task)?;
        let mut spills_early = keeps_an_accumulator_a_group(&self.operator);
        let mut pieces = None::<Pieces>;
        let poll = move |context: &mut Context<'_>| {
            ready!(poll_checkpoint(context))?;
            let mut current = match pieces.take() {
                Some(unfinished) => unfinished,
                None => {
                    let mut poll_operator = |context: &mut Context<'_>| {
                        run_operator(&mut spills_early, || batches.poll_next_unpin(context))
                    };
                    let next = if can_hold_thread {
                        poll_with_stand_in(context, poll_operator)?
                    } else {
                        poll_operator(context)
                    };
                    let Some(batch) = ready!(next).transpose()? else {
                        note_end_of_input();
                        consumer.check_end()?;
                        return Poll::Ready(None);
                    };
                    // Some functions panic when they are given a constant and no rows.
                    if batch.num_rows() == 0 {
                        context.waker().wake_by_ref();
                        return Poll::Pending;
                    }
                    let piece_rows = if gives_results { batch_rows.min(rows_in_a_piece(&batch)) } else { batch_rows };
                    Pieces { batch, piece_rows, rows_taken: 0 }
                }
            };
            let mut piece = current.take_piece();
            consumer.check(&piece, batch_rows)?;
            let has_large_rows = current.piece_rows < batch_rows;
            if has_large_rows || matches!(consumer, Consumer::Sort { .. }) {
                piece = without_shared_buffers(piece)?;
            }
            if current.rows_taken < current.batch.num_rows() {
                pieces = Some(current);
            }
            Poll::Ready(Some(Ok(piece)))
        };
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
