//! Starts the threads that queries run on, and builds the DataFusion session that each query gets.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use datafusion::catalog::{CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList};
use datafusion::catalog::{MemorySchemaProvider, SchemaProvider};
use datafusion::common::DataFusionError;
use datafusion::execution::context::SessionConfig;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder, TaskContext};
use datafusion::optimizer::{Analyzer, AnalyzerRule};
use tokio::runtime::Runtime;
use tokio_util::task::AbortOnDropHandle;
use weirgate_api::{Error, Reason};
use weirgate_table::Type;

use crate::budget::{self, Account};
use crate::errors::explain;
use crate::{Inputs, Result, Source, catalog, exact, functions, gather, scan};

/// The engine's threads run at this `nice` value, so that the rest of the node gets the processor first.
const NICENESS: i32 = 10;
/// The engine has this many more threads than cores, so that a few long steps, such as sorts, keep no other query
/// waiting.
const SPARE_THREADS: usize = 2;
/// A stand-in thread ends after this short idle time, since its whole stack counts against `ulimit -d`.
const STAND_IN_IDLE_TIME: Duration = Duration::from_secs(1);
/// The size of the cache of Parquet footers, which all queries share.
const FOOTER_CACHE_BYTES: usize = 32 << 20;
/// The partitions of a sort together keep back the budget divided by this, for merging what they have spilled. None
/// keeps more than DataFusion's own default.
const MERGE_BUDGET_DIVISOR: usize = 16;

/// The threads and the DataFusion state that all of this process's queries share.
pub struct Engine {
    runtime: Runtime,
    /// The session that each query's own is copied from. It has all the rules and functions, but no tables.
    pub base: SessionState,
    /// The functions that a node of this release has.
    functions: Arc<TaskContext>,
    /// Only DataFusion's own functions, which a node of release 0.1.0 has too.
    earlier_functions: Arc<TaskContext>,
}

/// The engine starts at the first query, so that a node with no tables pays nothing for it.
static ENGINE: LazyLock<Result<Engine>> = LazyLock::new(|| Engine::start().map_err(explain));

fn base_config() -> Result<SessionConfig, DataFusionError> {
    let mut config = SessionConfig::new().with_create_default_catalog_and_schema(false);
    let options = config.options_mut();
    options.catalog.default_catalog = catalog::CATALOG.into();
    options.sql_parser.enable_ident_normalization = false;
    options.sql_parser.parse_float_as_decimal = true;
    options.sql_parser.enable_subquery_sort_elimination = false;
    options.execution.time_zone = Some("UTC".parse()?);
    Ok(config)
}

/// Builds a session with weirgate's analyzer and optimizer rules, and only DataFusion's own functions.
fn session_with_own_rules() -> Result<SessionState, DataFusionError> {
    let no_spilling = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    let shared =
        RuntimeEnvBuilder::new().with_disk_manager_builder(no_spilling).with_metadata_cache_limit(FOOTER_CACHE_BYTES);
    let exactness: Arc<dyn AnalyzerRule + Send + Sync> = Arc::new(exact::Exactness);
    Ok(SessionStateBuilder::new()
        .with_config(base_config()?)
        .with_runtime_env(shared.build_arc()?)
        .with_default_features()
        .with_type_planner(Arc::new(exact::TableTypes))
        .with_analyzer_rules([exactness].into_iter().chain(Analyzer::new().rules).collect())
        .with_optimizer_rules(exact::optimizer_rules())
        .with_physical_optimizer_rule(Arc::new(exact::SkippingByDoubles))
        .build())
}

/// Adds weirgate's functions to a session, and wraps those of DataFusion's that need a fix or a bound.
fn with_own_functions(session: SessionState) -> SessionState {
    let mut builder = SessionStateBuilder::new_from_existing(session);
    let scalars = builder.scalar_functions().get_or_insert_default();
    functions::amend(scalars);
    exact::extend_date_trunc(scalars);
    budget::bound_functions(scalars);
    scalars.extend(exact::scalar_functions());
    builder.aggregate_functions().get_or_insert_default().extend(exact::aggregate_functions());
    builder.build()
}

fn lower_thread_priority() {
    // If this fails, queries still run, at the usual priority.
    let _ = rustix::process::setpriority_process(None, NICENESS);
}

fn start_runtime(cores: usize) -> std::io::Result<Runtime> {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores + SPARE_THREADS)
        .max_blocking_threads(budget::stand_in_threads())
        .thread_keep_alive(STAND_IN_IDLE_TIME)
        // New queries come through the global queue, and a burst of another query's tasks overflows into it. Tokio's
        // own interval suits polls of microseconds, and would leave them there for seconds.
        .global_queue_interval(1)
        .thread_name("sql")
        .thread_stack_size(budget::STACK_BYTES)
        .on_thread_start(lower_thread_priority)
        .enable_all()
        .build()
}

impl Engine {
    fn start() -> Result<Self, DataFusionError> {
        budget::meter_spawned_tasks()?;
        let with_own_rules = session_with_own_rules()?;
        let earlier_functions = with_own_rules.task_ctx();
        let base = with_own_functions(with_own_rules);
        let runtime = start_runtime(base.config().target_partitions())?;
        Ok(Self { runtime, functions: base.task_ctx(), earlier_functions, base })
    }

    /// Returns the process's engine, and starts it at the first call.
    pub fn get() -> Result<&'static Self> {
        ENGINE.as_ref().map_err(Error::clone)
    }

    /// Runs `work` on the engine's threads. Dropping the returned future aborts the work.
    pub fn spawn<T: Send + 'static, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let task = AbortOnDropHandle::new(self.runtime.spawn(work));
        async {
            task.await.unwrap_or_else(|error| Err(Error::new(Reason::Unknown, format!("the query failed: {error}"))))
        }
    }

    /// Builds the session for one query. It has only the tables of `inputs`, each with the `hidden` columns beside its
    /// own, and it reserves its memory from `account`.
    pub fn session(
        &self,
        inputs: &Inputs,
        hidden: &[&str],
        account: &Arc<Account>,
    ) -> Result<SessionState, DataFusionError> {
        let tables = MemorySchemaProvider::new();
        for (name, source) in &inputs.tables {
            tables.register_table(name.clone(), scan::view(name, source, hidden)?)?;
        }
        let schemas = MemoryCatalogProvider::new();
        schemas.register_schema(&self.base.config_options().catalog.default_schema, Arc::new(tables))?;
        if let Some(listed) = &inputs.catalog {
            schemas.register_schema(catalog::INFORMATION_SCHEMA, catalog::information_schema(listed)?)?;
        }
        let catalogs = MemoryCatalogProviderList::new();
        catalogs.register_catalog(catalog::CATALOG.into(), Arc::new(schemas));

        let mut session = SessionStateBuilder::new_from_existing(self.base.clone())
            .with_catalog_list(Arc::new(catalogs))
            .with_runtime_env(account.environment(self.base.runtime_env())?);
        if inputs.tables.iter().any(|(_, source)| matches!(source, Source::Spread(..))) {
            let functions = if inputs.has_earlier_nodes { &self.earlier_functions } else { &self.functions };
            let shipping = gather::Shipping { remote_functions: functions.clone() };
            session = session.with_physical_optimizer_rule(Arc::new(shipping));
        }
        let mut session = session.build();
        let mut columns = inputs.tables.iter().flat_map(|(_, source)| &source.schema().columns);
        if columns.any(|column| column.kind == Type::Null) {
            session.register_udaf(exact::lenient_sum())?;
        }
        let execution = &mut session.config_mut().options_mut().execution;
        let merge_bytes = account.budget.memory_bytes() / MERGE_BUDGET_DIVISOR / execution.target_partitions;
        execution.sort_spill_reservation_bytes = execution.sort_spill_reservation_bytes.min(merge_bytes);
        session.mark_start_execution();
        Ok(session)
    }
}
