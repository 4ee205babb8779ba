//! This crate runs SQL on snapshots of tables, and is the only one that knows DataFusion. Start at [`Query`].
//!
//! A query goes through three modules. `syntax` checks its text. `exact` rewrites its plan to return true values or
//! errors, never wrapped or wrongly rounded ones. `running` runs the plan within the node's `budget`. Queries run on
//! threads of their own, at a low priority.
//!
//! A query can name only the tables that it is given. It cannot create, change or copy anything, so it reaches no file.

mod budget;
mod catalog;
mod encoding;
mod engine;
mod errors;
mod exact;
mod files;
mod fragment;
mod frames;
mod functions;
mod gather;
mod older_files;
mod parameters;
mod pinned;
mod running;
mod scan;
mod syntax;
#[cfg(test)]
mod tests;
mod wrapping;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, TableReference};
use datafusion::execution::SessionState;
use datafusion::execution::context::SQLOptions;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::Statement;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use weirgate_api::Error;
use weirgate_table::{Schema, Snapshot};

use self::budget::unmetered;
pub use self::budget::{Budget, CountingAllocator};
pub use self::catalog::ListedTable;
pub use self::encoding::{AnswerEncoder, JsonEncoder};
use self::engine::Engine;
use self::errors::{explain, external};
pub use self::pinned::Pinned;
use self::running::{Attempt, Output};
use self::syntax::{Parsed, names};

type Result<T, E = Error> = std::result::Result<T, E>;

/// A query whose text is no longer than this is quick to plan, whatever it says.
const MAX_SHORT_QUERY_BYTES: usize = 256;

/// A query that has been parsed and checked, and is ready to run.
pub struct Query {
    parsed: Parsed,
    /// True if the text is longer than [`MAX_SHORT_QUERY_BYTES`], so that planning it may be slow.
    is_long: bool,
    /// The tables that the query names, as it spells them.
    pub tables: Vec<String>,
    /// True if the query names `information_schema`.
    pub reads_catalog: bool,
}

/// The tables and values that a query runs on.
#[derive(Default)]
pub struct Inputs {
    /// A source for each of [`Query::tables`].
    pub tables: Vec<(String, Source)>,
    /// The values of `$1`, `$2` and so on, each as JSON.
    pub params: Vec<String>,
    /// The tables that `information_schema` lists. It is `None` unless the query reads that schema.
    pub catalog: Option<Vec<ListedTable>>,
    /// True if a [`Share`] may be on a node of release 0.1.0, which lacks the functions that have been added since.
    pub has_earlier_nodes: bool,
}

/// Says where a query finds a table's rows.
#[derive(Clone)]
pub enum Source {
    /// All the rows are in one snapshot on this node.
    Here(Arc<Snapshot>),
    /// The rows are spread over nodes, each of which has a share of the partitions.
    Spread(Arc<Schema>, Vec<Arc<dyn Share>>),
}

/// Some of a table's partitions, which one node keeps for this query as a [`Pinned`] snapshot.
pub trait Share: Send + Sync {
    /// Returns the node's name, which `EXPLAIN` shows.
    fn node(&self) -> &str;

    /// Returns the number of rows in the share.
    fn rows(&self) -> u64;

    /// Runs an encoded fragment of the plan on the share, as [`Pinned::run`] does.
    fn run(&self, fragment: Bytes) -> BoxStream<'static, Result<Bytes>>;
}

impl Source {
    fn schema(&self) -> &Arc<Schema> {
        match self {
            Self::Here(snapshot) => &snapshot.schema,
            Self::Spread(schema, _) => schema,
        }
    }
}

/// Returns true if `name` is in `information_schema`.
fn is_in_catalog(name: &TableReference) -> bool {
    name.schema().is_some_and(|schema| schema.eq_ignore_ascii_case(catalog::INFORMATION_SCHEMA))
}

/// Runs one part of parsing or planning. Such work never yields its thread. So if the query `is_long`, it first waits
/// for a stand-in, which is a spare thread that runs this thread's other tasks meanwhile.
async fn run_planning<T>(
    is_long: bool,
    work: impl Future<Output = Result<T, DataFusionError>>,
) -> Result<T, DataFusionError> {
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|context| {
        if is_long {
            budget::poll_with_stand_in(context, |context| work.as_mut().poll(context))?
        } else {
            work.as_mut().poll(context)
        }
    })
    .await
}

impl Query {
    /// Parses and checks a query on the engine's threads. Fails if that takes longer than `time_limit`.
    pub async fn parse(sql: String, time_limit: Duration) -> Result<Self> {
        let engine = Engine::get()?;
        let parse = async move {
            let is_long = sql.len() > MAX_SHORT_QUERY_BYTES;
            let reading = async { syntax::parse(&sql, &engine.base).map_err(errors::external) };
            let mut parsed = run_planning(is_long, reading).await.map_err(explain)?;
            let named = engine.base.resolve_table_references(&parsed.statement).map_err(explain)?;
            let (views, tables): (Vec<_>, Vec<_>) = named.iter().partition(|name| is_in_catalog(name));
            if !views.iter().all(|view| catalog::is_view(view.table())) {
                return Err(Error::invalid("information_schema has only `tables` and `columns`"));
            }
            // DataFusion also lists table functions, such as `generate_series`, as tables. Leave those out.
            let tables = tables.into_iter().map(|name| name.table().to_owned());
            let tables = tables.filter(|name| !names::is_called(&mut parsed.statement, name)).collect();
            Ok(Self { parsed, is_long, tables, reads_catalog: !views.is_empty() })
        };
        tokio::time::timeout(time_limit, engine.spawn(parse)).await.map_err(|_| running::too_long(time_limit))?
    }

    /// Starts the query, and returns its answer as `encoder` writes it.
    pub fn run<E: AnswerEncoder>(
        self,
        inputs: Inputs,
        encoder: E,
        budget: &Arc<Budget>,
        time_limit: Duration,
    ) -> Result<BoxStream<'static, Result<E::Message>>> {
        let Self { parsed, is_long, .. } = self;
        let run = QueryRun { parsed, is_long, inputs, encoder, has_turn: false, has_sent_columns: false };
        running::run(run, budget, time_limit)
    }
}

/// A query that has been started. It lives across all attempts, and so do the snapshots in `inputs`, which keep their
/// files from being deleted.
struct QueryRun<E> {
    parsed: Parsed,
    is_long: bool,
    inputs: Inputs,
    encoder: E,
    /// True once the query has been given its turn. A later attempt does not wait for another.
    has_turn: bool,
    /// True once the first message, which has the columns, has been sent. A later attempt must not send it again.
    has_sent_columns: bool,
}

impl<E> QueryRun<E> {
    /// Builds and optimizes the logical plan. It may change `session`, to turn off rules that would cost too much.
    async fn optimized_plan(
        &self,
        statement: Statement,
        session: &mut SessionState,
    ) -> Result<LogicalPlan, DataFusionError> {
        let plan = session.statement_to_plan(statement).await?;
        SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false)
            .verify_plan(&plan)?;
        let plan = parameters::with_params(plan, &self.inputs.params)?;
        budget::bound_planning_cost(&plan, session)?;
        let plan = session.optimize(&plan)?;
        if self.parsed.is_described {
            catalog::describe(plan.schema().as_arrow())
        } else {
            budget::add_checkpoints(exact::guard_conditions(plan)?)
        }
    }
}

impl<E: AnswerEncoder> Attempt<E::Message> for QueryRun<E> {
    async fn run(&mut self, engine: &'static Engine, output: &mut Output<E::Message>) -> Result<(), DataFusionError> {
        let account = output.account.clone();
        if !self.has_turn {
            output.turn = Some(account.budget.wait_for_turn().await);
            self.has_turn = true;
        }
        let mut statement = self.parsed.statement.clone();
        let hidden = names::rewrite(&mut statement, &self.inputs.tables, self.inputs.catalog.is_some())?;
        let mut session = engine.session(&self.inputs, &hidden, &account)?;
        account.set_planning(true);
        let plan = run_planning(self.is_long, self.optimized_plan(statement, &mut session)).await?;
        let batch_size = budget::estimate_batch_size(&plan, &account.budget)?;
        account.limit_batch_rows(batch_size.max_rows);
        running::set_batch_rows(&mut session, &account);
        let plan = run_planning(self.is_long, session.query_planner().create_physical_plan(&plan, &session)).await?;
        account.set_planning(false);

        let first_message = self.encoder.begin(&plan.schema());
        let mut batches = running::start(plan, &session, &account, batch_size.expression_bytes)?;
        if !self.has_sent_columns {
            output.send(first_message, 0).await;
            self.has_sent_columns = true;
        }
        while let Some(batch) = batches.try_next().await? {
            for column in batch.columns() {
                exact::check_in_calendar(column)?;
            }
            send_rows(&self.encoder, &batch, output).await?;
        }
        Ok(())
    }
}

/// Sends a batch in as many messages as it takes, with a checkpoint before each message.
async fn send_rows<E: AnswerEncoder>(
    encoder: &E,
    batch: &RecordBatch,
    output: &mut Output<E::Message>,
) -> Result<(), DataFusionError> {
    let step_bytes = budget::bytes_of_largest_row(batch).saturating_mul(E::MAX_GROWTH);
    let mut unsent_rows = 0..batch.num_rows();
    while !unsent_rows.is_empty() {
        budget::pass_checkpoint().await?;
        budget::check(step_bytes)?;
        let written = budget::run_step(step_bytes, || encoder.encode(batch, &mut unsent_rows))?.map_err(external)?;
        // The caller frees the message outside this query's account, so it gets a copy that was allocated outside too.
        let message = unmetered(|| written.clone());
        drop(written);
        let bytes = E::size_of(&message);
        output.send(message, bytes).await;
    }
    Ok(())
}
