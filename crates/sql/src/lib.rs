//! This crate runs SQL on snapshots of tables, and is the only one that knows DataFusion. Start at [`Query`].
//! It has threads of its own, at a low priority, so that no query holds up the node.
//!
//! A query can name only the tables that it is given. It cannot make, change or copy anything, so it reaches no file.

mod checks;
mod fragment;
mod functions;
mod gather;
mod names;
mod scan;
mod values;

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use datafusion::catalog::{CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList};
use datafusion::catalog::{MemorySchemaProvider, SchemaProvider};
use datafusion::common::DataFusionError;
use datafusion::common::config::Dialect;
use datafusion::execution::context::{SQLOptions, SessionConfig};
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::physical_plan::execute_stream;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::parser::ParserError;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;
use weirgate_api::{Error, QueryResponse, Reason, text};
use weirgate_table::json_rows::{self, json_names, write_rows};
use weirgate_table::{Schema, Snapshot};

pub use self::fragment::Pinned;

type Result<T, E = Error> = std::result::Result<T, E>;

/// Others wait their turn, within their timeouts.
const QUERIES_AT_ONCE: usize = 16;
/// Enough to parse and drop the deepest SQL that is short enough. Only what is used takes memory.
const STACK_BYTES: usize = 64 << 20;
const NICENESS: i32 = 10;
const FOOTER_CACHE_BYTES: usize = 32 << 20;

struct Engine {
    runtime: Runtime,
    base: SessionState,
    turns: Semaphore,
}

/// Made at the first query, so that a node with no tables pays nothing.
static ENGINE: LazyLock<Result<Engine>> = LazyLock::new(|| Engine::start().map_err(explain));

pub struct Query {
    statement: Statement,
    /// As the query spells them.
    pub tables: Vec<String>,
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

#[derive(Clone, Copy)]
pub struct Allowance {
    pub memory: usize,
    pub time: Duration,
}

impl Engine {
    fn start() -> Result<Self, DataFusionError> {
        let step_back = || _ = rustix::process::nice(NICENESS);
        let mut threads = tokio::runtime::Builder::new_multi_thread();
        threads.thread_name("sql").thread_stack_size(STACK_BYTES).max_blocking_threads(16).on_thread_start(step_back);
        let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
        let options = config.options_mut();
        options.sql_parser.enable_ident_normalization = false;
        options.execution.time_zone = Some("UTC".parse()?);
        let no_spilling = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
        let shared = RuntimeEnvBuilder::new()
            .with_disk_manager_builder(no_spilling)
            .with_metadata_cache_limit(FOOTER_CACHE_BYTES);
        let mut base = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(shared.build_arc()?)
            .with_default_features();
        functions::amend(base.scalar_functions().get_or_insert_default());
        Ok(Self { runtime: threads.enable_all().build()?, base: base.build(), turns: Semaphore::new(QUERIES_AT_ONCE) })
    }

    fn get() -> Result<&'static Self> {
        ENGINE.as_ref().map_err(Error::clone)
    }

    /// It stops if the future is dropped.
    fn spawn<T: Send + 'static, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let task = AbortOnDropHandle::new(self.runtime.spawn(work));
        async {
            task.await.unwrap_or_else(|error| Err(Error::new(Reason::Unknown, format!("the query failed: {error}"))))
        }
    }

    fn session(
        &self,
        tables: &[(String, Source)],
        hidden: &[&str],
        memory: Arc<GreedyMemoryPool>,
    ) -> Result<SessionState, DataFusionError> {
        let (schema, catalog, catalogs) =
            (MemorySchemaProvider::new(), MemoryCatalogProvider::new(), MemoryCatalogProviderList::new());
        for (name, source) in tables {
            schema.register_table(name.clone(), scan::view(name, source, hidden)?)?;
        }
        let defaults = &self.base.config_options().catalog;
        catalog.register_schema(&defaults.default_schema, Arc::new(schema))?;
        catalogs.register_catalog(defaults.default_catalog.clone(), Arc::new(catalog));
        let own = RuntimeEnvBuilder::from_runtime_env(self.base.runtime_env()).with_memory_pool(memory);
        let mut session =
            SessionStateBuilder::new_from_existing(self.base.clone()).with_catalog_list(Arc::new(catalogs));
        if tables.iter().any(|(_, source)| matches!(source, Source::Spread(..))) {
            session = session.with_physical_optimizer_rule(Arc::new(gather::Shipping(self.base.task_ctx())));
        }
        let mut session = session.with_runtime_env(own.build_arc()?).build();
        session.mark_start_execution();
        Ok(session)
    }
}

impl Query {
    pub async fn parse(sql: String) -> Result<Self> {
        checks::check_text(&sql)?;
        let engine = Engine::get()?;
        let parse = async move {
            let mut statement = engine.base.sql_to_statement(&sql, &Dialect::Generic).map_err(explain)?;
            checks::check(&mut statement)?;
            let named = engine.base.resolve_table_references(&statement).map_err(explain)?;
            // The names of functions such as generate_series are among them.
            let tables = named
                .iter()
                .map(|name| name.table().to_owned())
                .filter(|name| !names::is_called(&mut statement, name))
                .collect();
            Ok(Self { statement, tables })
        };
        engine.spawn(parse).await
    }

    /// `tables` has a source for each of [`Self::tables`]. Each parameter is JSON. The first response has the columns.
    pub fn run(
        self,
        tables: Vec<(String, Source)>,
        params: Vec<String>,
        allowance: Allowance,
    ) -> Result<BoxStream<'static, Result<QueryResponse>>> {
        let (engine, (sender, mut responses)) = (Engine::get()?, mpsc::channel(2));
        let work = engine.spawn(async move {
            let _turn = engine.turns.acquire().await;
            self.execute(engine, tables, params, allowance.memory, sender)
                .await
                .map_err(|error| explain_run(error, allowance.memory))
        });
        // On the caller's threads, so that it holds whether the query yields or its caller reads, or neither.
        let timed = AbortOnDropHandle::new(tokio::spawn(tokio::time::timeout(allowance.time, work)));
        let too_long = move || {
            let limit = text::duration(text::millis(allowance.time));
            Error::new(
                Reason::TimedOut,
                format!("the query did not end within {limit}; narrow it, or allow more with --timeout"),
            )
        };
        let ending = futures::stream::once(async move {
            timed.await.ok().and_then(Result::ok).unwrap_or_else(|| Err(too_long())).map(|()| None)
        });
        let responses = futures::stream::poll_fn(move |context| responses.poll_recv(context)).map(Ok);
        Ok(futures::stream::select(responses, ending.try_filter_map(async |none| Ok(none))).boxed())
    }

    async fn execute(
        mut self,
        engine: &Engine,
        tables: Vec<(String, Source)>,
        params: Vec<String>,
        memory: usize,
        responses: mpsc::Sender<QueryResponse>,
    ) -> Result<(), DataFusionError> {
        let hidden = names::rewrite(&mut self.statement, &tables)?;
        let session = engine.session(&tables, &hidden, Arc::new(GreedyMemoryPool::new(memory)))?;
        drop(tables);
        let plan = session.statement_to_plan(self.statement).await?;
        SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false)
            .verify_plan(&plan)?;
        let plan = values::with_exact_comparisons(values::with_params(plan, &params)?)?;
        let plan = session.create_physical_plan(&plan).await?;
        let mut batches = execute_stream(plan.clone(), session.task_ctx())?;
        let columns = json_rows::columns(&plan.schema());
        let names = json_names(columns.iter().map(|column| &*column.name));
        let _ = responses.send(QueryResponse { columns, ..QueryResponse::default() }).await;
        while let Some(batch) = batches.try_next().await? {
            let mut left = 0..batch.num_rows();
            while !left.is_empty() {
                let rows = write_rows(&names, &batch, &mut left).map_err(external)?;
                let _ = responses.send(QueryResponse { rows, ..QueryResponse::default() }).await;
            }
        }
        // The session has the snapshots, which keep their files.
        drop(session);
        Ok(())
    }
}

/// What to do about a message of DataFusion's that has these words.
const ADVICE: [(&str, &str); 7] = [
    ("No field named", "Text goes in single quotes, and a name whose letter case matters in double quotes"),
    ("not found in struct", "`weirgate table show` lists its fields"),
    ("is not Struct", "For part of a JSON column, use json_text(column, 'a.b')"),
    ("Operator ->", "For part of a JSON column, use json_text(column, 'a.b')"),
    ("OuterReferenceColumn", "To list an array's items, put unnest(column) after SELECT"),
    ("representable i64 range", "For milliseconds, use to_timestamp_millis"),
    ("single SQL statement", "Give several on the standard input of `weirgate sql`"),
];

fn explain_run(error: DataFusionError, memory: usize) -> Error {
    let DataFusionError::ResourcesExhausted(_) = error.find_root() else { return explain(error) };
    let (limit, advice) = (text::size(memory as u64), "narrow it, or raise the server's --query-memory");
    Error::new(Reason::LimitReached, format!("the query needs more than its {limit} of memory; {advice}"))
}

fn external(error: Error) -> DataFusionError {
    DataFusionError::External(error.into())
}

/// Of a footer that could not be read, DataFusion keeps only the error's text.
fn os_error_in(message: &str) -> Option<io::Error> {
    Some(io::Error::from_raw_os_error(message.rsplit_once("(os error ")?.1.split_once(')')?.0.parse().ok()?))
}

fn explain(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::External(cause) if let Some(own) = cause.downcast_ref::<Error>() => own.clone(),
        root @ (DataFusionError::ObjectStore(_) | DataFusionError::ParquetError(_) | DataFusionError::IoError(_)) => {
            if let Some(cause) = os_error_in(&root.to_string()).filter(|cause| cause.kind() != io::ErrorKind::NotFound)
            {
                return weirgate_table::storage_error("read", "a file of the table", &cause);
            }
            let advice = "`weirgate table segments` lists them. Restore it from a backup, or read its records again with `weirgate table seek`";
            Error::new(Reason::Damaged, format!("a file of the table cannot be read ({root}); {advice}"))
        }
        DataFusionError::SQL(cause, _) if **cause == ParserError::RecursionLimitExceeded => {
            Error::invalid("the query has parentheses, calls or subqueries about 50 deep; take some apart with WITH")
        }
        DataFusionError::SQL(cause, _) => {
            Error::invalid(cause.to_string().replace("sql parser error", "the query cannot be read"))
        }
        root => {
            // A sentence that names one of DataFusion's settings is of no use here.
            let whole = root.message();
            let message =
                whole.split_inclusive(". ").filter(|sentence| !sentence.contains("datafusion.")).collect::<String>();
            let advice = ADVICE
                .iter()
                .find(|(words, _)| whole.contains(words))
                .map_or(String::new(), |(_, advice)| format!(". {advice}"));
            Error::invalid(format!(
                "{}{advice}",
                text::cut(if message.is_empty() { &whole } else { &message }, 1000).trim_end_matches(['.', ' '])
            ))
        }
    }
}
