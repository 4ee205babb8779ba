//! Tables: a stream's records as rows, which SQL can query with a proof of how fresh they are.
//!
//! Any node takes any call. [`Tables`] (in `admin`) and [`Queries`] are the caller's side. They reach replicas through
//! the `router`, on this node or on others. There the [`ReplicaManager`] has a `replica` of each table.

mod admin;
mod consistency;
mod definition;
mod lease;
mod manager;
mod peers;
mod placement;
mod queries;
mod replica;
mod reports;
mod requests;
mod router;
mod store;

use std::sync::Arc;

use weirgate_log::StreamId;
use weirgate_sql::Budget;

pub use self::admin::Tables;
use self::lease::SeekLease;
pub use self::manager::ReplicaManager;
use self::peers::ReplicaPeers;
pub use self::queries::Queries;
pub use self::queries::SLOW_QUERY_LOG;
use self::replica::ReplicaContext;
use self::reports::HeardReports;
use self::router::ReplicaRouter;
use self::store::TableStore;
use crate::catalog::{Catalog, EditError, TableDef};
use crate::cluster::Cluster;
use crate::config::Config;
use crate::error::Result;
use crate::node_log::NodeLog;
use crate::shard::ShardRouter;
use crate::tasks::Lifecycle;

const DEFAULT_QUERY_MEMORY: u64 = 1 << 30;
const DEFAULT_QUERY_SPILL: u64 = 10 << 30;
const DEFAULT_TABLE_MEMORY: u64 = 512 << 20;

/// These are the services for tables that the rest of the node uses.
pub struct TableServices {
    pub tables: Arc<Tables>,
    pub queries: Arc<Queries>,
    pub replicas: Arc<ReplicaManager>,
}

impl TableServices {
    /// Puts the services together. `journal` is the id of the cluster's state, which its store is marked with.
    pub fn new(
        config: &Config,
        journal: StreamId,
        catalog: Arc<Catalog>,
        log: Arc<NodeLog>,
        cluster: Arc<Cluster>,
        shard_router: Arc<ShardRouter>,
        lifecycle: Lifecycle,
    ) -> Result<Self> {
        requests::register(&shard_router);
        let data = config.folder.as_ref().unwrap_or(&config.data);
        let store = Arc::new(TableStore::new(config, data, journal, catalog.clone(), cluster.clone())?);
        let query_budget = Budget::new(
            config.query_memory.unwrap_or(DEFAULT_QUERY_MEMORY) as usize,
            data.clone(),
            config.query_spill.unwrap_or(DEFAULT_QUERY_SPILL),
        );
        let reports = Arc::new(HeardReports::new(catalog.clone(), cluster.me.id()));
        let lease = Arc::new(SeekLease::new(catalog.clone(), log.clone(), cluster.clone()));
        let peers = Arc::new(ReplicaPeers::new(cluster.clone(), reports.clone()));
        let context = ReplicaContext {
            catalog: catalog.clone(),
            log: log.clone(),
            cluster: cluster.clone(),
            shard_router,
            reports: reports.clone(),
            lease: lease.clone(),
            lifecycle: lifecycle.clone(),
            resources: replica::ReplicaResources::new(config.table_memory.unwrap_or(DEFAULT_TABLE_MEMORY)),
        };
        // A short command on a data folder loads only the tables that it uses.
        let loads_all = config.bound.is_some();
        let replicas =
            Arc::new(ReplicaManager::new(context, store.clone(), peers.clone(), query_budget.clone(), loads_all));
        let router = Arc::new(ReplicaRouter {
            catalog: catalog.clone(),
            cluster: cluster.clone(),
            replicas: replicas.clone(),
            peers,
            reports,
            store,
            lifecycle: lifecycle.clone(),
        });
        let queries =
            Queries::new(catalog.clone(), log.clone(), cluster.clone(), router.clone(), query_budget, lifecycle);
        let tables = Tables::new(catalog, log, cluster, router, lease);
        Ok(Self { tables: Arc::new(tables), queries: Arc::new(queries), replicas })
    }
}

/// Changes a table's definition as it then is, and tells the other nodes. Not cancel-safe.
///
/// `change` is applied again if another change comes between. Nothing is committed if it changes nothing.
async fn amend(
    catalog: &Catalog,
    cluster: &Cluster,
    table: &TableDef,
    change: impl Fn(&mut TableDef) -> Result<()>,
) -> Result<()> {
    loop {
        let old = catalog.table_with_id(&table.name, table.id())?;
        let mut new = TableDef::clone(&old);
        change(&mut new)?;
        if new == *old {
            return Ok(());
        }
        match catalog.put_table(&old.name, Some(&old), Some(&new)).await {
            Ok(()) => break,
            Err(EditError::Conflict) => {}
            Err(EditError::Failed(error)) => return Err(error),
        }
    }
    cluster.announce_catalog_change().await;
    Ok(())
}
