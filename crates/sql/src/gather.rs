//! The router's side of a query across nodes.
//!
//! A table that is spread is planned as one scan with several partitions. The steps right above it that work on each
//! partition alone are then cut off, as a *fragment*, and every node runs that on its own share.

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

/// Runs a fragment on each share. It has a partition for each, and at least two, so that DataFusion never takes the
/// rows of one for all there are.
pub struct GatherExec {
    shares: Vec<Arc<dyn Share>>,
    selection: Selection,
    /// Its leaf is empty, and stands for the scan.
    steps: Plan,
    encoded: Fragment,
    properties: Arc<PlanProperties>,
}

impl GatherExec {
    pub fn of_rows(shares: Vec<Arc<dyn Share>>, columns: SchemaRef, selection: Selection) -> Result<Self> {
        let scan: Plan = Arc::new(EmptyExec::new(columns).with_partitions(shares.len().max(2)));
        Self::new(shares, selection, scan.clone(), &scan)
    }

    /// It takes the place of `like`.
    fn new(shares: Vec<Arc<dyn Share>>, selection: Selection, steps: Plan, like: &Plan) -> Result<Self> {
        let partitioning = Partitioning::UnknownPartitioning(shares.len().max(2));
        let properties = Arc::new(PlanProperties::clone(like.properties()).with_partitioning(partitioning));
        Ok(Self { encoded: Fragment::new(steps.clone(), selection.clone())?, shares, selection, steps, properties })
    }

    fn is_bare(&self) -> bool {
        self.steps.is::<EmptyExec>()
    }
}

/// The last of the optimiser's rules. It has the functions that the other nodes know.
#[derive(Debug)]
pub struct Shipping(pub Arc<TaskContext>);

/// `plan` as a fragment, if it is a chain of steps that need not see other shares.
fn steps_of(plan: &Plan, is_last: bool) -> Option<(Plan, &GatherExec)> {
    if let Some(scan) = plan.downcast_ref::<GatherExec>() {
        return scan.is_bare().then(|| (scan.steps.clone(), scan));
    }
    let [input] = plan.children()[..] else { return None };
    // Each node shares the work among its own cores.
    let shares_out = plan
        .downcast_ref::<RepartitionExec>()
        .is_some_and(|step| matches!(step.partitioning(), Partitioning::RoundRobinBatch(_)) && !step.preserve_order());
    if (shares_out || plan.is::<CooperativeExec>()) && !is_last {
        return steps_of(input, false);
    }
    let top = plan.downcast_ref::<SortExec>().filter(|sort| sort.preserve_partitioning() && sort.fetch().is_some());
    let is_partial = plan.downcast_ref::<AggregateExec>().is_some_and(|step| *step.mode() == AggregateMode::Partial);
    let can_end = top.is_some() || is_partial || plan.is::<LocalLimitExec>();
    if !(plan.is::<FilterExec>() || plan.is::<ProjectionExec>() || is_last && can_end) {
        return None;
    }
    let (below, scan) = steps_of(input, false)?;
    let steps = match top {
        // Made anew, without the filter that it shares with this node's scans.
        Some(sort) => {
            let each =
                SortExec::new(sort.expr().clone(), below).with_preserve_partitioning(true).with_fetch(sort.fetch());
            Arc::new(SortPreservingMergeExec::new(sort.expr().clone(), Arc::new(each)).with_fetch(sort.fetch()))
        }
        None => replace_children_if_necessary(plan.clone(), vec![below]).ok()?,
    };
    Some((steps, scan))
}

impl PhysicalOptimizerRule for Shipping {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let ship = |plan: Plan| {
            let shipped = steps_of(&plan, true)
                .and_then(|(steps, scan)| {
                    GatherExec::new(scan.shares.clone(), scan.selection.clone(), steps, &plan).ok()
                })
                // One that needs a subquery's value, say, cannot be read back. Then the steps below it are tried.
                .filter(|gather| gather.encoded.plan(&self.0).is_ok());
            Ok(shipped.map_or(Transformed::no(plan), |gather| Transformed::yes(Arc::new(gather) as Plan)))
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
        let steps = displayable(&*self.steps).indent(false).to_string().replace("EmptyExec", "scan");
        write!(f, "GatherExec: on {nodes}: {}", Vec::from_iter(steps.lines().map(str::trim)).join(" <- "))
    }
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

    /// With these, a plain count moves nothing at all.
    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], which: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let shares = self.shares.iter().enumerate().filter(|(at, _)| which.partition().is_none_or(|one| one == *at));
        let rows = shares.map(|(_, share)| share.rows() as usize).sum();
        let rows = if self.is_bare() && self.selection.range_filters.is_empty() && !self.selection.only_shown {
            Precision::Exact(rows)
        } else {
            Precision::Inexact(rows)
        };
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }

    fn execute(&self, partition: usize, task: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let fragment = self.encoded.write(task.session_config());
        let mut pieces = futures::stream::iter(self.shares.get(partition).map(|share| share.run(fragment))).flatten();
        // A piece was allocated by another task, so it must not count as freed by this query. Its copy counts.
        let pieces = futures::stream::poll_fn(move |context| unmetered(|| pieces.poll_next_unpin(context)));
        let (schema, mut decoder) = (self.schema(), StreamDecoder::new());
        let decode = move |received: Bytes| {
            let mut piece = Buffer::from_slice_ref(&received);
            unmetered(|| drop(received));
            let batches = std::iter::from_fn(|| decoder.decode(&mut piece).transpose()).map(|batch| {
                let (_, columns, rows) = batch?.into_parts();
                let options = RecordBatchOptions::new().with_row_count(Some(rows));
                Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
            });
            futures::future::ready(batches.collect::<Result<Vec<_>>>().map(|all| futures::stream::iter(all).map(Ok)))
        };
        let batches = pieces.map_err(external).and_then(decode).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
