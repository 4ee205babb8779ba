//! A replica's side of a query across nodes: it runs fragments of the plan on a snapshot, and gives Arrow's stream format.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StructArray, make_array};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::DataFusionError;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::execution::TaskContext;
use datafusion::execution::context::SessionConfig;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::DefaultPhysicalPlanner;
use datafusion_proto::bytes::{physical_plan_from_bytes, physical_plan_to_bytes};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use prost::Message;
use weirgate_api::Error;
use weirgate_table::{RangeFilter, Snapshot, unexpected};

use crate::budget::{self, Budget, unmetered};
use crate::engine::Engine;
use crate::errors::external;
use crate::running::{self, Attempt, Output};
use crate::scan::{self, Selection};
use crate::{Inputs, Result};

/// A fragment stops when its router leaves, which has the query's own timeout. No query may take longer than this.
const LONGEST_TIME: Duration = Duration::from_secs(3600);
const PIECE_BYTES: usize = 256 << 10;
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

type Plan = Arc<dyn ExecutionPlan>;

/// The part of a plan that each node runs on its own share.
#[derive(Clone, Message)]
pub struct Fragment {
    /// Its leaf is empty, and has the columns that are to be scanned.
    #[prost(bytes = "bytes", tag = "1")]
    plan: Bytes,
    /// These two are a [`Selection`].
    #[prost(message, repeated, tag = "2")]
    range_filters: Vec<RangeFilter>,
    #[prost(bool, tag = "3")]
    only_shown: bool,
    /// The most rows in a batch.
    #[prost(uint64, optional, tag = "4")]
    batch_rows: Option<u64>,
    /// The bound of a sort or a total would grow too far if it were pushed down to the scan.
    #[prost(bool, tag = "5")]
    keeps_key_bounds_in_place: bool,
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

/// A snapshot that is kept for one query.
pub struct Pinned {
    pub snapshot: Arc<Snapshot>,
    budget: Arc<Budget>,
}

/// A batch of text that was filtered or sliced still has all the text that it came from.
fn compact(column: &ArrayRef) -> Result<ArrayRef, DataFusionError> {
    Ok(match column.data_type() {
        DataType::Utf8View => Arc::new(column.as_string_view().gc()),
        DataType::Struct(fields) => {
            let columns = column.as_struct().columns().iter().map(compact).collect::<Result<_, _>>()?;
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns, column.nulls().cloned(), column.len())?)
        }
        DataType::List(_) => {
            let items = compact(column.as_list::<i32>().values())?.into_data();
            make_array(column.to_data().into_builder().child_data(vec![items]).build()?)
        }
        _ => column.clone(),
    })
}

impl Pinned {
    pub fn new(snapshot: Snapshot, budget: Arc<Budget>) -> Self {
        Self { snapshot: snapshot.into(), budget }
    }

    /// Runs a fragment. It takes no turn among this node's queries, since those may be waiting for the node that it runs for.
    pub fn run(&self, fragment: &[u8]) -> Result<BoxStream<'static, Result<Bytes>>> {
        let fragment = Fragment::decode(fragment).map_err(unexpected)?;
        running::run(Run { snapshot: self.snapshot.clone(), fragment }, &self.budget, LONGEST_TIME)
    }
}

struct Run {
    snapshot: Arc<Snapshot>,
    fragment: Fragment,
}

async fn send_in_pieces(written: Vec<u8>, output: &mut Output<Bytes>) {
    for piece in written.chunks(PIECE_BYTES) {
        output.send(unmetered(|| Bytes::copy_from_slice(piece)), piece.len()).await;
    }
}

impl Attempt<Bytes> for Run {
    async fn run(&mut self, engine: &'static Engine, output: &mut Output<Bytes>) -> Result<(), DataFusionError> {
        let (account, fragment) = (output.account.clone(), &self.fragment);
        account.limit_batch_rows(fragment.batch_rows.map_or(usize::MAX, |rows| rows as usize));
        let mut session = engine.session(&Inputs::default(), &[], &account)?;
        running::set_batch_rows(&mut session, &account);
        if fragment.keeps_key_bounds_in_place {
            budget::keep_key_bounds_in_place(&mut session);
        }

        let plan = fragment.plan(&session.task_ctx())?;
        let leaf = std::iter::successors(Some(&plan), |step| step.children().first().copied()).last().unwrap_or(&plan);
        let schema = scan::scanned_schema(&self.snapshot.schema);
        // By name, since columns may have been added that the router does not know of yet.
        let columns =
            leaf.schema().fields().iter().map(|field| schema.index_of(field.name())).collect::<Result<_, _>>()?;
        let selection = Selection { range_filters: fragment.range_filters.clone(), only_shown: fragment.only_shown };
        let scan = scan::scan(&self.snapshot, &schema, &session, Some(columns), &selection).await?;
        let with_scan = |step: Plan| {
            Ok(if step.children().is_empty() { Transformed::yes(scan.clone()) } else { Transformed::no(step) })
        };
        let plan = plan.transform_up(with_scan).data()?;
        let plan = DefaultPhysicalPlanner::default().optimize_physical_plan(plan, &session, |_, _| {})?;

        let mut writer = StreamWriter::try_new(Vec::new(), &plan.schema())?;
        let mut batches = running::start(plan, &session, &account, 0)?;
        while let Some(batch) = batches.try_next().await? {
            let columns = batch.columns().iter().map(compact).collect::<Result<_, _>>()?;
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            writer.write(&RecordBatch::try_new_with_options(batch.schema(), columns, &options)?)?;
            send_in_pieces(std::mem::take(writer.get_mut()), output).await;
        }
        // The decoder gives a last batch that has no body only once something follows it.
        send_in_pieces(writer.into_inner()?, output).await;
        Ok(())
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
