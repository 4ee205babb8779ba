//! Runs a query across nodes, from the side of the node that received it. `pinned` is the other side.
//!
//! A table that is spread over nodes is planned as one scan with several partitions. The operators right above the scan
//! that work on each partition alone are then cut off, as a *fragment*. Every node runs the fragment on its own share
//! of the table.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::ipc::reader::StreamDecoder;
use datafusion::common::config::ConfigOptions;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PhysicalExpr, PlanProperties, StatisticsArgs,
    displayable,
};
use futures::{StreamExt, TryStreamExt};

use crate::Share;
use crate::budget::unmetered;
use crate::errors::external;
use crate::fragment::{Fragment, Selection};

type Plan = Arc<dyn ExecutionPlan>;

/// A [`GatherExec`] has at least this many partitions, so that DataFusion never takes one partition's rows for all
/// rows.
const MIN_PARTITIONS: usize = 2;

/// An operator that runs a fragment on each share, and has an output partition for each.
pub struct GatherExec {
    shares: Vec<Arc<dyn Share>>,
    selection: Selection,
    /// The fragment's plan. Its leaf is an `EmptyExec`, which stands for the scan.
    operators: Plan,
    encoded: Fragment,
    properties: Arc<PlanProperties>,
}

impl GatherExec {
    /// Builds an operator that only scans the shares. [`Shipping`] may later move more of the plan into it.
    pub fn of_rows(shares: Vec<Arc<dyn Share>>, columns: SchemaRef, selection: Selection) -> Result<Self> {
        let scan: Plan = Arc::new(EmptyExec::new(columns).with_partitions(shares.len().max(MIN_PARTITIONS)));
        Self::new(shares, selection, scan.clone(), &scan)
    }

    /// Builds an operator that runs `operators` on the shares. It takes the place of `replaced` in the plan, and copies
    /// its properties.
    fn new(shares: Vec<Arc<dyn Share>>, selection: Selection, operators: Plan, replaced: &Plan) -> Result<Self> {
        let partitioning = Partitioning::UnknownPartitioning(shares.len().max(MIN_PARTITIONS));
        let properties = Arc::new(PlanProperties::clone(replaced.properties()).with_partitioning(partitioning));
        Ok(Self {
            encoded: Fragment::new(operators.clone(), selection.clone())?,
            shares,
            selection,
            operators,
            properties,
        })
    }

    /// Returns true if the fragment has no operator above its scan.
    fn only_scans(&self) -> bool {
        self.operators.is::<EmptyExec>()
    }
}

/// The last physical optimizer rule. It moves the operators above each spread table's scan into its [`GatherExec`].
#[derive(Debug)]
pub struct Shipping {
    /// The functions that the other nodes know. A fragment may call only these.
    pub remote_functions: Arc<TaskContext>,
}

/// A chain of operators that each node can run on its own share, without seeing the others.
struct Chain<'a> {
    /// The operators, down to the `EmptyExec` that stands for the scan.
    operators: Plan,
    scan: &'a GatherExec,
}

/// Says where an operator is in a [`Chain`].
#[derive(Clone, Copy, PartialEq)]
enum ChainPosition {
    /// Its output leaves the node.
    Top,
    /// Its output goes to another operator of the chain.
    Inner,
}

/// Returns `plan` as a chain that other nodes can run, or `None` if any of its operators must stay on this node.
fn shippable_chain(plan: &Plan, position: ChainPosition) -> Option<Chain<'_>> {
    if let Some(scan) = plan.downcast_ref::<GatherExec>() {
        return scan.only_scans().then(|| Chain { operators: scan.operators.clone(), scan });
    }
    let [input] = plan.children()[..] else { return None };
    // Operators that only schedule work are left out, since each node shares the work among its own cores.
    let is_round_robin = plan.downcast_ref::<RepartitionExec>().is_some_and(|repartition| {
        matches!(repartition.partitioning(), Partitioning::RoundRobinBatch(_)) && !repartition.preserve_order()
    });
    let only_schedules = is_round_robin || plan.is::<CooperativeExec>();
    if only_schedules && position == ChainPosition::Inner {
        return shippable_chain(input, ChainPosition::Inner);
    }
    let top_k = plan.downcast_ref::<SortExec>().filter(|sort| sort.preserve_partitioning() && sort.fetch().is_some());
    let is_partial_aggregate =
        plan.downcast_ref::<AggregateExec>().is_some_and(|aggregate| *aggregate.mode() == AggregateMode::Partial);
    let can_be_top = top_k.is_some() || is_partial_aggregate || plan.is::<LocalLimitExec>();
    let works_row_by_row = plan.is::<FilterExec>() || plan.is::<ProjectionExec>();
    let is_shippable = works_row_by_row || (position == ChainPosition::Top && can_be_top);
    if !is_shippable {
        return None;
    }
    let Chain { operators: below, scan } = shippable_chain(input, ChainPosition::Inner)?;
    let operators: Plan = match top_k {
        // The sort is built anew, to drop the dynamic filter that it shares with this node's scans.
        Some(sort) => {
            let each =
                SortExec::new(sort.expr().clone(), below).with_preserve_partitioning(true).with_fetch(sort.fetch());
            Arc::new(SortPreservingMergeExec::new(sort.expr().clone(), Arc::new(each)).with_fetch(sort.fetch()))
        }
        None => replace_children_if_necessary(plan.clone(), vec![below]).ok()?,
    };
    Some(Chain { operators, scan })
}

impl Shipping {
    /// Returns an operator that runs all of `plan` on the shares, or `None` if they cannot run it.
    fn ship(&self, plan: &Plan) -> Option<GatherExec> {
        let Chain { operators, scan } = shippable_chain(plan, ChainPosition::Top)?;
        let gather = GatherExec::new(scan.shares.clone(), scan.selection.clone(), operators, plan).ok()?;
        // Some fragments cannot be decoded again, such as one that needs a subquery's value.
        let can_be_decoded = gather.encoded.decode_plan(&self.remote_functions).is_ok();
        can_be_decoded.then_some(gather)
    }
}

impl PhysicalOptimizerRule for Shipping {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let ship = |plan: Plan| match self.ship(&plan) {
            Some(gather) => Ok(Transformed::yes(Arc::new(gather) as Plan)),
            // The operators below it are tried next.
            None => Ok(Transformed::no(plan)),
        };
        plan.transform_down(ship).data()
    }

    fn name(&self) -> &str {
        "Shipping"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

impl fmt::Debug for GatherExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for GatherExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = Vec::from_iter(self.shares.iter().map(|share| share.node())).join(", ");
        let operators = displayable(&*self.operators).indent(false).to_string().replace("EmptyExec", "scan");
        write!(f, "GatherExec: on {nodes}: {}", Vec::from_iter(operators.lines().map(str::trim)).join(" <- "))
    }
}

/// Feeds `decoder` the next piece of a share's Arrow stream, and returns the batches that the piece completes.
fn decode_piece(received: Bytes, decoder: &mut StreamDecoder, schema: &SchemaRef) -> Result<Vec<RecordBatch>> {
    // The copy counts as this query's memory. Another task allocated the original, so freeing it must not count.
    let mut piece = Buffer::from_slice_ref(&received);
    unmetered(|| drop(received));
    let mut batches = Vec::new();
    while let Some(batch) = decoder.decode(&mut piece)? {
        let (_, columns, rows) = batch.into_parts();
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        batches.push(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?);
    }
    Ok(batches)
}

impl ExecutionPlan for GatherExec {
    fn name(&self) -> &str {
        "GatherExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    /// Reports the shares' row counts. Where those are exact, DataFusion answers a plain `count(*)` from them, and no
    /// rows are sent.
    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], which: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let shares = self.shares.iter().enumerate().filter(|(at, _)| which.partition().is_none_or(|one| one == *at));
        let rows = shares.map(|(_, share)| share.rows() as usize).sum();
        let returns_all_rows =
            self.only_scans() && self.selection.range_filters.is_empty() && !self.selection.only_shown;
        let rows = if returns_all_rows { Precision::Exact(rows) } else { Precision::Inexact(rows) };
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }

    fn execute(&self, partition: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let fragment = self.encoded.to_bytes(task.session_config());
        let mut pieces = futures::stream::iter(self.shares.get(partition).map(|share| share.run(fragment))).flatten();
        // Another task allocated the pieces, so freeing them must not count for this query.
        let pieces = futures::stream::poll_fn(move |context| unmetered(|| pieces.poll_next_unpin(context)));
        let schema = self.schema();
        let mut decoder = StreamDecoder::new();
        let decode = move |received: Bytes| {
            let batches = decode_piece(received, &mut decoder, &schema);
            futures::future::ready(batches.map(|all| futures::stream::iter(all).map(Ok)))
        };
        let batches = pieces.map_err(external).and_then(decode).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
