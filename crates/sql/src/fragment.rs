//! Encodes and decodes a *fragment*: the part of a query's plan that is sent to other nodes.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::DataFusionError;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::TaskContext;
use datafusion::execution::context::SessionConfig;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::bytes::{physical_plan_from_bytes, physical_plan_to_bytes};
use prost::Message;
use weirgate_api::Error;
use weirgate_table::RangeFilter;

use crate::Result;
use crate::budget;
use crate::errors::external;

/// A node runs only these operators for another node. None of them can be made to read or write a file of the sender's
/// choice.
const ALLOWED_OPERATORS: [&str; 8] = [
    "EmptyExec",
    "FilterExec",
    "ProjectionExec",
    "AggregateExec",
    "LocalLimitExec",
    "SortExec",
    "SortExec(TopK)",
    "SortPreservingMergeExec",
];

pub type Plan = Arc<dyn ExecutionPlan>;

/// Says which rows a scan may leave out, and which it must. It is sent to other nodes in a [`Fragment`].
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// The scan may leave out rows that fail these filters.
    pub range_filters: Vec<RangeFilter>,
    /// If true, the scan must leave out the rows that an upsert table does not show, because a filter could fail on
    /// one, as by dividing by zero. If false, the query's own filter drops those rows too, which is quicker.
    pub only_shown: bool,
}

/// The part of a plan that each node runs on its own share.
#[derive(Clone, Message)]
pub struct Fragment {
    /// The encoded physical plan. Its leaf is an `EmptyExec`, which stands for the scan and has the columns to be
    /// scanned.
    #[prost(bytes = "bytes", tag = "1")]
    plan: Bytes,
    /// This field and the next are those of the scan's [`Selection`].
    #[prost(message, repeated, tag = "2")]
    pub range_filters: Vec<RangeFilter>,
    #[prost(bool, tag = "3")]
    pub only_shown: bool,
    /// The most rows that a batch may have.
    #[prost(uint64, optional, tag = "4")]
    pub batch_rows: Option<u64>,
    /// True if the bounds that `min`, `max` and `ORDER BY ... LIMIT` find as they run must not be pushed down to the
    /// scan, because their expressions would grow too large.
    #[prost(bool, tag = "5")]
    pub keeps_key_bounds_in_place: bool,
}

impl Fragment {
    pub fn new(plan: Plan, Selection { range_filters, only_shown }: Selection) -> Result<Self, DataFusionError> {
        Ok(Self { plan: physical_plan_to_bytes(plan)?, range_filters, only_shown, ..Self::default() })
    }

    /// Encodes the fragment, with those settings of the query's session that the other node must follow.
    pub fn to_bytes(&self, config: &SessionConfig) -> Bytes {
        let batch_rows = Some(config.batch_size() as u64);
        let keeps_key_bounds_in_place = budget::are_key_bounds_kept_in_place(config);
        Self { batch_rows, keeps_key_bounds_in_place, ..self.clone() }.encode_to_vec().into()
    }

    /// Decodes the plan. Fails if it calls a function that `functions` lacks, or is not a chain of allowed operators.
    pub fn decode_plan(&self, functions: &TaskContext) -> Result<Plan, DataFusionError> {
        let plan = physical_plan_from_bytes(&self.plan, functions)?;
        // An unchecked plan could read or write any file, and whoever can reach the port can send one.
        let is_forbidden =
            |operator: &Plan| Ok(!ALLOWED_OPERATORS.contains(&operator.name()) || operator.children().len() > 1);
        if plan.exists(is_forbidden)? {
            return Err(external(Error::invalid("a node does not run such a plan for another node")));
        }
        Ok(plan)
    }
}

#[tokio::test]
async fn a_fragment_that_would_touch_a_file_is_refused() {
    let session = datafusion::prelude::SessionContext::new();
    let folder = tempfile::tempdir().unwrap();
    let copy = format!("COPY (SELECT 1) TO '{}/out.csv'", folder.path().display());
    let plan = session.sql(&copy).await.unwrap().create_physical_plan().await.unwrap();
    let refusal = Fragment::new(plan, Selection::default()).unwrap().decode_plan(&session.task_ctx()).unwrap_err();
    assert!(refusal.to_string().contains("such a plan"), "{refusal}");
}
