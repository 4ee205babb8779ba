//! This crate runs SQL on snapshots of tables, and is the only one that knows DataFusion. Start at [`Query`].
//!
//! A query goes through `syntax`, which checks its text; `exact`, which makes its plan give true values or errors; and
//! `running`, which holds it to the node's `budget`. It runs on threads of their own, at a low priority.
//!
//! A query can name only the tables that it is given. It cannot make, change or copy anything, so it reaches no file.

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
mod parameters;
mod pinned;
mod running;
mod scan;
mod syntax;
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

/// A query of no more than this is quick to plan, whatever it says.
const SHORT_QUERY_BYTES: usize = 256;

/// A query that has been read and checked.
pub struct Query {
    parsed: Parsed,
    is_long: bool,
    /// The tables that it names, as it spells them.
    pub tables: Vec<String>,
    /// Whether it names `information_schema`.
    pub reads_catalog: bool,
}

/// What a query runs on.
#[derive(Default)]
pub struct Inputs {
    /// A source for each of [`Query::tables`].
    pub tables: Vec<(String, Source)>,
    /// The values of `$1`, `$2` and so on, each as JSON.
    pub params: Vec<String>,
    /// What `information_schema` lists, if the query reads it.
    pub catalog: Option<Vec<ListedTable>>,
    /// Whether a share may be on a node of release 0.1.0, which lacks the functions that have been added since.
    pub has_earlier_nodes: bool,
}

/// Where a query finds a table's rows.
#[derive(Clone)]
pub enum Source {
    Here(Arc<Snapshot>),
    Spread(Arc<Schema>, Vec<Arc<dyn Share>>),
}

/// Some of a table's partitions, as one node has [`Pinned`] them.
pub trait Share: Send + Sync {
    fn node(&self) -> &str;

    fn rows(&self) -> u64;

    /// As [`Pinned::run`].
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

fn is_in_catalog(name: &TableReference) -> bool {
    name.schema().is_some_and(|schema| schema.eq_ignore_ascii_case(catalog::INFORMATION_SCHEMA))
}

/// Runs a part of planning. Planning never yields its thread, so a long query first waits for a stand-in.
async fn planning<T>(
    is_long: bool,
    work: impl Future<Output = Result<T, DataFusionError>>,
) -> Result<T, DataFusionError> {
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|context| match is_long {
        true => budget::poll_with_stand_in(context, |context| work.as_mut().poll(context))?,
        false => work.as_mut().poll(context),
    })
    .await
}

impl Query {
    /// Reads and checks a query, within the time that it may take.
    pub async fn parse(sql: String, time_limit: Duration) -> Result<Self> {
        let engine = Engine::get()?;
        let parse = async move {
            let is_long = sql.len() > SHORT_QUERY_BYTES;
            let reading = async { syntax::parse(&sql, &engine.base).map_err(errors::external) };
            let mut parsed = planning(is_long, reading).await.map_err(explain)?;
            let named = engine.base.resolve_table_references(&parsed.statement).map_err(explain)?;
            let (views, tables): (Vec<_>, Vec<_>) = named.iter().partition(|name| is_in_catalog(name));
            if !views.iter().all(|view| catalog::is_view(view.table())) {
                return Err(Error::invalid("information_schema has only `tables` and `columns`"));
            }
            // The names of functions such as generate_series are among them.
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
        let run = Run { parsed, is_long, inputs, encoder, has_turn: false, has_sent_columns: false };
        running::run(run, budget, time_limit)
    }
}

/// A query that has been started. Its inputs have the snapshots, which keep their files.
struct Run<E> {
    parsed: Parsed,
    is_long: bool,
    inputs: Inputs,
    encoder: E,
    has_turn: bool,
    has_sent_columns: bool,
}

impl<E> Run<E> {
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

impl<E: AnswerEncoder> Attempt<E::Message> for Run<E> {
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
        let plan = planning(self.is_long, self.optimized_plan(statement, &mut session)).await?;
        let (batch_rows, expression_bytes) = budget::batch_rows_for(&plan, &account.budget)?;
        account.limit_batch_rows(batch_rows);
        running::set_batch_rows(&mut session, &account);
        let plan = planning(self.is_long, session.query_planner().create_physical_plan(&plan, &session)).await?;
        account.set_planning(false);

        let first_message = self.encoder.begin(&plan.schema());
        let mut batches = running::start(plan, &session, &account, expression_bytes)?;
        if !self.has_sent_columns {
            output.send(first_message, 0).await;
            self.has_sent_columns = true;
        }
        while let Some(batch) = batches.try_next().await? {
            batch.columns().iter().try_for_each(exact::check_in_calendar)?;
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
    let mut left = 0..batch.num_rows();
    while !left.is_empty() {
        budget::pass_checkpoint().await?;
        budget::check(step_bytes)?;
        let written = budget::run_step(step_bytes, || encoder.encode(batch, &mut left))?.map_err(external)?;
        let message = unmetered(|| written.clone());
        drop(written);
        let bytes = E::size_of(&message);
        output.send(message, bytes).await;
    }
    Ok(())
}
