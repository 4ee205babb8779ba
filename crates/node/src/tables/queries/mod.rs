//! Answers queries and lookups, from replicas on this node and on others. Start at [`Queries::query`].

mod admission;
mod choosing;
mod freshness;
mod lookup;
mod pinning;
mod slow_log;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use tokio::sync::OwnedSemaphorePermit;
use weirgate_api::{Error, Freshness, QueryRequest, QueryResponse};
use weirgate_ids::NodeId;
use weirgate_journal::FeatureLevel;
use weirgate_sql::{Budget, Inputs, JsonEncoder, ListedTable, Query};

use self::admission::{QueryAdmission, Responses};
use self::pinning::{FailedNodes, PinnedTables, is_one_replica_s_fault};
use self::slow_log::QueryTimer;
pub use self::slow_log::SLOW_QUERY_LOG;
use super::consistency::ReadConsistency;
use super::router::ReplicaRouter;
use crate::access::{Caller, Operation, Scope};
use crate::catalog::{Catalog, TableDef};
use crate::cluster::Cluster;
use crate::error::Result;
use crate::node_log::NodeLog;
use crate::tasks::Lifecycle;

const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(300);
const LONGEST_TIME_LIMIT: Duration = Duration::from_secs(3600);
/// A query is begun again, on other replicas, when a node fails it. It gets so many tries in all.
const MAX_TRIES: usize = 4;

/// This is the service for SQL queries and for lookups by key.
pub struct Queries {
    catalog: Arc<Catalog>,
    log: Arc<NodeLog>,
    cluster: Arc<Cluster>,
    router: Arc<ReplicaRouter>,
    budget: Arc<Budget>,
    admission: QueryAdmission,
    lifecycle: Lifecycle,
}

/// This is one query, through all its tries.
struct QueryCall<'a> {
    queries: &'a Queries,
    caller: &'a Caller,
    request: QueryRequest,
    consistency: ReadConsistency,
    time_limit: Duration,
    /// The time that its earlier tries have run for.
    time_spent: Duration,
    /// The nodes that have failed it, which later tries avoid.
    failed_nodes: FailedNodes,
    timer: QueryTimer,
}

/// This is a try whose first responses have come.
struct Answer {
    freshness: Freshness,
    responses: Responses,
}

/// This says why a try gave no answer.
enum TryError {
    /// The query is wrong, or cannot be begun.
    Refused(Error),
    /// Its tables could not be pinned.
    Unpinned(Error),
    /// It failed while it ran. `alias_note` says which tables its aliases chose.
    Failed { error: Error, alias_note: String },
}

impl Queries {
    pub(super) fn new(
        catalog: Arc<Catalog>,
        log: Arc<NodeLog>,
        cluster: Arc<Cluster>,
        router: Arc<ReplicaRouter>,
        budget: Arc<Budget>,
        lifecycle: Lifecycle,
    ) -> Self {
        Self { catalog, log, cluster, router, budget, admission: QueryAdmission::default(), lifecycle }
    }

    /// Runs a query. The first response has the columns and the freshness, and the others have rows.
    pub async fn query(&self, caller: &Caller, mut request: QueryRequest) -> Result<Responses> {
        caller.check_operation(Operation::Query)?;
        let time_limit = request.timeout_ms.map_or(DEFAULT_TIME_LIMIT, Duration::from_millis);
        if time_limit > LONGEST_TIME_LIMIT {
            return Err(Error::invalid("a query's timeout may be at most 1h"));
        }
        let permit = self.admission.admit()?;
        let consistency = ReadConsistency::new(request.bound.take())?;
        self.cluster.wait_to_join().await;
        let mut call = QueryCall {
            timer: QueryTimer::start(&request.sql),
            queries: self,
            caller,
            request,
            consistency,
            time_limit,
            time_spent: Duration::ZERO,
            failed_nodes: FailedNodes::default(),
        };
        let answer = call.run().await?;
        Ok(answer.into_responses(permit, call.timer))
    }

    /// Lists the tables and aliases that `caller` may query. An alias has the columns of its first table.
    fn listed_tables(&self, caller: &Caller) -> Result<Vec<ListedTable>> {
        let listed = |name: &str, def: &TableDef, is_alias| -> Result<_> {
            let columns = def.schema()?.described();
            Ok(ListedTable { name: name.into(), is_alias, stream: def.stream.clone(), columns })
        };
        let mut all = Vec::new();
        for def in self.catalog.tables_where(|def| caller.check_table(&def.name).is_ok()) {
            let is_hidden_by_alias = self.catalog.alias(&def.name).is_some();
            if !is_hidden_by_alias {
                all.push(listed(&def.name, &def, false)?);
            }
        }
        for alias in self.catalog.aliases().iter().filter(|alias| alias.check_names(caller).is_ok()) {
            if let Some(def) = alias.targets.first().and_then(|first| self.catalog.table(&first.table).ok()) {
                all.push(listed(&alias.name, &def, true)?);
            }
        }
        Ok(all)
    }
}

impl QueryCall<'_> {
    /// Tries the query until it has an answer, or until another try could do no better.
    async fn run(&mut self) -> Result<Answer> {
        // If a replica is damaged and no other can take its place, the damage is what the user needs to hear of.
        let mut lasting_fault = None;
        let mut tries = 0;
        loop {
            tries += 1;
            let avoided = self.failed_nodes.list();
            match self.try_once(&avoided).await {
                Ok(answer) => return Ok(answer),
                Err(TryError::Refused(error)) => return Err(error),
                Err(TryError::Unpinned(error)) => return Err(lasting_fault.unwrap_or(error)),
                Err(TryError::Failed { error, alias_note }) => {
                    let has_node_to_avoid = self.blame_a_node(&avoided, &error);
                    if !has_node_to_avoid || tries == MAX_TRIES || self.queries.lifecycle.is_stopping() {
                        return Err(Error::new(error.reason(), format!("{error}{alias_note}")));
                    }
                    lasting_fault = (!error.is_transient()).then_some(error);
                    self.consistency.wait_again();
                }
            }
        }
    }

    /// Parses the query, pins a snapshot of each of its tables, and runs it until its first responses have come.
    async fn try_once(&mut self, avoided: &[NodeId]) -> Result<Answer, TryError> {
        let queries = self.queries;
        let query = Query::parse(self.request.sql.clone(), self.time_limit).await.map_err(TryError::Refused)?;
        self.timer.tables = query.tables.iter().map(ToString::to_string).collect();
        let keep_for = self.consistency.wait + self.time_limit;
        let pinning = queries.pin_tables(self.caller, &query.tables, &self.consistency, avoided, keep_for);
        let pinned = pinning.await.map_err(TryError::Unpinned)?;

        let freshness = queries.describe_freshness(&self.consistency, &pinned.reads);
        let alias_note = pinned.describe_aliases(&queries.catalog);
        let spans_nodes = pinned.spans_nodes();
        let began = Instant::now();
        let responses = self.start(query, pinned).map_err(TryError::Refused)?;
        match queries.admission.hold_back(responses, spans_nodes).await {
            Ok(responses) => Ok(Answer { freshness, responses }),
            Err(error) => {
                self.time_spent += began.elapsed();
                Err(TryError::Failed { error, alias_note })
            }
        }
    }

    fn start(&self, query: Query, pinned: PinnedTables) -> Result<Responses> {
        let queries = self.queries;
        let inputs = Inputs {
            tables: pinned.into_sources(&queries.router, &self.failed_nodes)?.into_iter().collect(),
            params: self.request.params.clone(),
            catalog: if query.reads_catalog { Some(queries.listed_tables(self.caller)?) } else { None },
            has_earlier_nodes: queries.catalog.level() < FeatureLevel::SECOND,
        };
        let time_left = self.time_limit.saturating_sub(self.time_spent);
        let responses = query.run(inputs, JsonEncoder::default(), &queries.budget, time_left)?;
        Ok(queries.lifecycle.fail_on_stop(responses))
    }

    /// Returns true if a node that the try did not avoid already made it fail. That node is avoided from now on.
    fn blame_a_node(&self, avoided: &[NodeId], error: &Error) -> bool {
        // A share that fails adds its own node.
        if self.failed_nodes.list().len() > avoided.len() {
            return true;
        }
        // No share has failed, so the error came from a table that is read on this node alone.
        let cluster = &self.queries.cluster;
        let may_go_elsewhere =
            is_one_replica_s_fault(error) && cluster.can_have_peers() && !avoided.contains(&cluster.me.id());
        if may_go_elsewhere {
            self.failed_nodes.add(cluster.me.id());
        }
        may_go_elsewhere
    }
}

impl Answer {
    /// Puts the freshness into the first response. The query keeps its `permit` and its `timer` until the responses are
    /// dropped.
    fn into_responses(self, permit: OwnedSemaphorePermit, timer: QueryTimer) -> Responses {
        let mut freshness = Some(self.freshness);
        let add_freshness = move |response| {
            let _kept_by_this_closure = (&permit, &timer);
            QueryResponse { freshness: freshness.take(), ..response }
        };
        self.responses.map_ok(add_freshness).boxed()
    }
}
