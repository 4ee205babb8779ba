//! Runs a query across nodes, from a replica's side. It runs fragments of the plan on a snapshot, and returns their
//! rows in Arrow's stream format. `gather` is the other side.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StructArray, make_array};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::DataFusionError;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_planner::DefaultPhysicalPlanner;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use prost::Message;
use weirgate_api::{Error, Reason};
use weirgate_table::{Snapshot, unexpected};

use crate::budget::{self, Budget, unmetered};
use crate::engine::Engine;
use crate::errors::external;
use crate::fragment::{Fragment, Plan, Selection};
use crate::running::{self, Attempt, Output};
use crate::scan;
use crate::{Inputs, Result};

/// The node that sent a fragment enforces the query's own timeout, and the fragment stops when that node leaves. So
/// this limit is only the longest that any query may take.
const FRAGMENT_TIME_LIMIT: Duration = Duration::from_secs(3600);
/// The Arrow stream is sent in pieces of at most this size.
const MAX_PIECE_BYTES: usize = 256 << 10;

/// A snapshot that is kept for one query.
pub struct Pinned {
    pub snapshot: Arc<Snapshot>,
    budget: Arc<Budget>,
}

/// Copies a column's text into buffers of its own, at any depth. A column that was filtered or sliced still holds all
/// the text that it came from, and all of that would be sent.
fn compact(column: &ArrayRef) -> Result<ArrayRef, DataFusionError> {
    Ok(match column.data_type() {
        DataType::Utf8View => Arc::new(column.as_string_view().gc()),
        DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
        DataType::Struct(fields) => {
            let columns = column.as_struct().columns().iter().map(compact).collect::<Result<_, _>>()?;
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns, column.nulls().cloned(), column.len())?)
        }
        DataType::List(_) => {
            let items = compact(column.as_list::<i32>().values())?.into_data();
            make_array(column.to_data().into_builder().child_data(vec![items]).build()?)
        }
        DataType::Map(..) => {
            let entries: ArrayRef = Arc::new(column.as_map().entries().clone());
            make_array(column.to_data().into_builder().child_data(vec![compact(&entries)?.into_data()]).build()?)
        }
        _ => column.clone(),
    })
}

impl Pinned {
    pub fn new(snapshot: Snapshot, budget: Arc<Budget>) -> Self {
        Self { snapshot: snapshot.into(), budget }
    }

    /// Runs an encoded fragment, and returns its rows as pieces of an Arrow stream.
    ///
    /// The fragment does not wait for a turn. This node's queries hold the turns, and they may themselves be waiting
    /// for the node that sent the fragment, which would be a deadlock.
    pub fn run(&self, fragment: &[u8]) -> Result<BoxStream<'static, Result<Bytes>>> {
        let fragment = Fragment::decode(fragment).map_err(unexpected)?;
        running::run(FragmentRun { snapshot: self.snapshot.clone(), fragment }, &self.budget, FRAGMENT_TIME_LIMIT)
    }
}

/// A fragment that has been started on a snapshot.
struct FragmentRun {
    snapshot: Arc<Snapshot>,
    fragment: Fragment,
}

/// Returns the operator at the bottom of a fragment's chain, which stands for the scan.
fn leaf_of(plan: &Plan) -> &Plan {
    let mut leaf = plan;
    while let Some(input) = leaf.children().first().copied() {
        leaf = input;
    }
    leaf
}

/// Puts `scan` in place of the leaf of a fragment's plan.
fn replace_leaf(plan: Plan, scan: &Plan) -> Result<Plan, DataFusionError> {
    let replace = |operator: Plan| {
        let is_leaf = operator.children().is_empty();
        Ok(if is_leaf { Transformed::yes(scan.clone()) } else { Transformed::no(operator) })
    };
    plan.transform_up(replace).data()
}

/// Returns the index in `schema` of a column that a fragment scans. It is found by name, since the table may have new
/// columns that the sender does not know of yet.
///
/// Fails unless both nodes have the same type for it, which they do not while one has yet to learn of a change. The
/// fragment's expressions and range filters are right only for the sender's type.
fn find_column(schema: &Schema, wanted: &Field) -> Result<usize, DataFusionError> {
    match schema.fields().find(wanted.name()) {
        Some((index, own)) if own.data_type() == wanted.data_type() && own.metadata() == wanted.metadata() => Ok(index),
        _ => {
            let message = format!("column {} is being changed; run the query again", wanted.name());
            Err(external(Error::new(Reason::Unavailable, message)))
        }
    }
}

async fn send_in_pieces(written: Vec<u8>, output: &mut Output<Bytes>) {
    for piece in written.chunks(MAX_PIECE_BYTES) {
        output.send(unmetered(|| Bytes::copy_from_slice(piece)), piece.len()).await;
    }
}

impl Attempt<Bytes> for FragmentRun {
    async fn run(&mut self, engine: &'static Engine, output: &mut Output<Bytes>) -> Result<(), DataFusionError> {
        let account = output.account.clone();
        let fragment = &self.fragment;
        account.limit_batch_rows(fragment.batch_rows.map_or(usize::MAX, |rows| rows as usize));
        let mut session = engine.session(&Inputs::default(), &[], &account)?;
        running::set_batch_rows(&mut session, &account);
        if fragment.keeps_key_bounds_in_place {
            budget::keep_key_bounds_in_place(&mut session);
        }

        let plan = fragment.decode_plan(&session.task_ctx())?;
        let leaf = leaf_of(&plan);
        let schema = scan::scanned_schema(&self.snapshot.schema);
        let columns =
            leaf.schema().fields().iter().map(|field| find_column(&schema, field)).collect::<Result<_, _>>()?;
        let selection = Selection { range_filters: fragment.range_filters.clone(), only_shown: fragment.only_shown };
        let scan = scan::scan(&self.snapshot, &schema, &session, Some(columns), &selection).await?;
        let plan = replace_leaf(plan, &scan)?;
        let plan = DefaultPhysicalPlanner::default().optimize_physical_plan(plan, &session, |_, _| {})?;

        let mut writer = StreamWriter::try_new(Vec::new(), &plan.schema())?;
        let mut batches = running::start(plan, &session, &account, 0)?;
        while let Some(batch) = batches.try_next().await? {
            let columns = batch.columns().iter().map(compact).collect::<Result<_, _>>()?;
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            writer.write(&RecordBatch::try_new_with_options(batch.schema(), columns, &options)?)?;
            send_in_pieces(std::mem::take(writer.get_mut()), output).await;
        }
        // Send the end-of-stream marker too. The decoder returns a last batch that has no body only once something
        // follows it.
        send_in_pieces(writer.into_inner()?, output).await;
        Ok(())
    }
}
