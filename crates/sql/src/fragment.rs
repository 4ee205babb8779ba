//! The part of a query's plan that goes to other nodes.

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

const STEPS: [&str; 8] = [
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

/// What a scan may leave out, and what it must. It goes between nodes.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// It may leave out rows that fail these.
    pub range_filters: Vec<RangeFilter>,
    /// It must leave out the rows of an upsert table that are not shown, since a filter could fail on one, as by
    /// dividing by zero. Otherwise they are dropped by the same step as the rows that the filters drop, which is quicker.
    pub only_shown: bool,
}

/// The part of a plan that each node runs on its own share.
#[derive(Clone, Message)]
pub struct Fragment {
    /// Its leaf is empty, and has the columns that are to be scanned.
    #[prost(bytes = "bytes", tag = "1")]
    plan: Bytes,
    /// These two are a [`Selection`].
    #[prost(message, repeated, tag = "2")]
    pub range_filters: Vec<RangeFilter>,
    #[prost(bool, tag = "3")]
    pub only_shown: bool,
    /// The most rows in a batch.
    #[prost(uint64, optional, tag = "4")]
    pub batch_rows: Option<u64>,
    /// The bound of a sort or a total would grow too far if it were pushed down to the scan.
    #[prost(bool, tag = "5")]
    pub keeps_key_bounds_in_place: bool,
}

impl Fragment {
    pub fn new(plan: Plan, Selection { range_filters, only_shown }: Selection) -> Result<Self, DataFusionError> {
        Ok(Self { plan: physical_plan_to_bytes(plan)?, range_filters, only_shown, ..Self::default() })
    }

    /// Encodes it, with the settings of the router's query that the other node must follow.
    pub fn write(&self, config: &SessionConfig) -> Bytes {
        let batch_rows = Some(config.batch_size() as u64);
        let keeps_key_bounds_in_place = budget::are_key_bounds_kept_in_place(config);
        Self { batch_rows, keeps_key_bounds_in_place, ..self.clone() }.encode_to_vec().into()
    }

    pub fn plan(&self, functions: &TaskContext) -> Result<Plan, DataFusionError> {
        let plan = physical_plan_from_bytes(&self.plan, functions)?;
        // A plan could read or write any file, and whoever can reach the port can send one.
        match plan.exists(|step| Ok(!STEPS.contains(&step.name()) || step.children().len() > 1))? {
            true => Err(external(Error::invalid("a node runs no such plan for another"))),
            false => Ok(plan),
        }
    }
}

#[tokio::test]
async fn a_fragment_that_would_touch_a_file_is_refused() {
    let (session, folder) = (datafusion::prelude::SessionContext::new(), tempfile::tempdir().unwrap());
    let copy = format!("COPY (SELECT 1) TO '{}/out.csv'", folder.path().display());
    let plan = session.sql(&copy).await.unwrap().create_physical_plan().await.unwrap();
    let refusal = Fragment::new(plan, Selection::default()).unwrap().plan(&session.task_ctx()).unwrap_err();
    assert!(refusal.to_string().contains("no such plan"), "{refusal}");
}
