//! A replica's side of a query across nodes: it runs fragments of the plan on a snapshot, and gives Arrow's stream format.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StructArray, make_array};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::DataFusionError;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_planner::DefaultPhysicalPlanner;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use prost::Message;
use weirgate_table::{Snapshot, unexpected};

use crate::budget::{self, Budget, unmetered};
use crate::engine::Engine;
use crate::fragment::{Fragment, Plan, Selection};
use crate::running::{self, Attempt, Output};
use crate::scan;
use crate::{Inputs, Result};

/// A fragment stops when its router leaves, which has the query's own timeout. No query may take longer than this.
const LONGEST_TIME: Duration = Duration::from_secs(3600);
const PIECE_BYTES: usize = 256 << 10;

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
