//! A replica's side of a query across nodes: it runs fragments of the plan on a snapshot, and gives Arrow's stream format.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StructArray, make_array};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::DataFusionError;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::physical_planner::DefaultPhysicalPlanner;
use datafusion_proto::bytes::{physical_plan_from_bytes, physical_plan_to_bytes};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use prost::Message;
use tokio::sync::mpsc;
use weirgate_api::Error;
use weirgate_table::{RangeFilter, Snapshot, unexpected};

use super::{Engine, explain_run, external, scan};
use crate::Result;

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

#[derive(Message)]
pub struct Fragment {
    /// Its leaf is empty, and has the columns that are to be scanned.
    #[prost(bytes = "bytes", tag = "1")]
    plan: Bytes,
    #[prost(message, repeated, tag = "2")]
    range_filters: Vec<RangeFilter>,
}

impl Fragment {
    pub fn write(plan: Plan, range_filters: Vec<RangeFilter>) -> Result<Bytes, DataFusionError> {
        Ok(Self { plan: physical_plan_to_bytes(plan)?, range_filters }.encode_to_vec().into())
    }

    pub fn read(bytes: &Bytes, functions: &TaskContext) -> Result<(Plan, Vec<RangeFilter>), DataFusionError> {
        let Self { plan, range_filters } = Self::decode(bytes.clone()).map_err(|error| external(unexpected(error)))?;
        let plan = physical_plan_from_bytes(&plan, functions)?;
        // A plan could read or write any file, and whoever can reach the port can send one.
        match plan.exists(|step| Ok(!STEPS.contains(&step.name()) || step.children().len() > 1))? {
            true => Err(external(Error::invalid("a node runs no such plan for another"))),
            false => Ok((plan, range_filters)),
        }
    }
}

/// A snapshot that is kept for one query, with the memory that its fragments may take together.
pub struct Pinned {
    pub snapshot: Arc<Snapshot>,
    memory: usize,
    pool: Arc<GreedyMemoryPool>,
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
    pub fn new(snapshot: Snapshot, memory: usize) -> Self {
        Self { snapshot: snapshot.into(), memory, pool: Arc::new(GreedyMemoryPool::new(memory)) }
    }

    /// It takes no turn among this node's queries, since those may be waiting for the node that it runs for.
    pub fn run(self: Arc<Self>, fragment: Bytes) -> BoxStream<'static, Result<Bytes>> {
        let (sender, mut pieces) = mpsc::channel(2);
        let work = async move {
            let (engine, memory) = (Engine::get()?, self.memory);
            engine
                .spawn(async move {
                    self.execute(engine, fragment, sender).await.map_err(|error| explain_run(error, memory))
                })
                .await
        };
        let ending = work.into_stream().try_filter_map(async |()| Ok(None));
        futures::stream::select(futures::stream::poll_fn(move |context| pieces.poll_recv(context)).map(Ok), ending)
            .boxed()
    }

    async fn execute(
        &self,
        engine: &Engine,
        fragment: Bytes,
        pieces: mpsc::Sender<Bytes>,
    ) -> Result<(), DataFusionError> {
        let (session, schema) =
            (engine.session(&[], &[], self.pool.clone())?, scan::scanned_schema(&self.snapshot.schema));
        let (plan, range_filters) = Fragment::read(&fragment, &session.task_ctx())?;
        let leaf = std::iter::successors(Some(&plan), |step| step.children().first().copied()).last().unwrap_or(&plan);
        // By name, since columns may have been added that the router does not know of yet.
        let columns =
            leaf.schema().fields().iter().map(|field| schema.index_of(field.name())).collect::<Result<_, _>>()?;
        let scan = scan::scan(&self.snapshot, &schema, &session, Some(columns), &range_filters).await?;
        let with_scan = |step: Plan| {
            Ok(if step.children().is_empty() { Transformed::yes(scan.clone()) } else { Transformed::no(step) })
        };
        let plan = DefaultPhysicalPlanner::default().optimize_physical_plan(
            plan.transform_up(with_scan).data()?,
            &session,
            |_, _| {},
        )?;
        let (mut writer, mut batches) =
            (StreamWriter::try_new(Vec::new(), &plan.schema())?, execute_stream(plan, session.task_ctx())?);
        while let Some(batch) = batches.try_next().await? {
            let columns = batch.columns().iter().map(compact).collect::<Result<_, _>>()?;
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            writer.write(&RecordBatch::try_new_with_options(batch.schema(), columns, &options)?)?;
            let mut written = Bytes::from(std::mem::take(writer.get_mut()));
            while !written.is_empty() {
                let _ = pieces.send(written.split_to(written.len().min(PIECE_BYTES))).await;
            }
        }
        // The decoder gives a last batch that has no body only once something follows it.
        let _ = pieces.send(writer.into_inner()?.into()).await;
        Ok(())
    }
}

#[tokio::test]
async fn a_fragment_that_would_touch_a_file_is_refused() {
    let (session, folder) = (datafusion::prelude::SessionContext::new(), tempfile::tempdir().unwrap());
    let copy = format!("COPY (SELECT 1) TO '{}/out.csv'", folder.path().display());
    let plan = session.sql(&copy).await.unwrap().create_physical_plan().await.unwrap();
    let refusal = Fragment::read(&Fragment::write(plan, Vec::new()).unwrap(), &session.task_ctx()).unwrap_err();
    assert!(refusal.to_string().contains("no such plan"), "{refusal}");
}
