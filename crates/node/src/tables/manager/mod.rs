//! This node's replicas. Every node with the store has a [`Replica`] of each table, if only one with no partitions.

mod commands;
mod reporting;
mod serving;
mod strays;

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use weirgate_api::Error;
use weirgate_ids::TableId;
use weirgate_sql::{Budget, Pinned};

use self::reporting::ProgressByTable;
use super::peers::ReplicaPeers;
use super::placement::Hosts;
use super::replica::{self, Replica, ReplicaContext};
use super::store::TableStore;
use crate::catalog::TableDef;
use crate::error::{Result, stopping};
use crate::tasks;

const LOOK_FOR_STORE_EVERY: Duration = Duration::from_secs(2);
/// A stop waits this long for other nodes to serve the partitions that only this one serves.
const HAND_OVER_WAIT: Duration = Duration::from_secs(15);
const LOOK_FOR_HAND_OVER_EVERY: Duration = Duration::from_millis(50);
/// A stop then waits this long for rows to be stored.
const STOP_WAIT: Duration = Duration::from_secs(10);

/// This is the service that loads this node's replicas, and takes reads and commands to them.
pub struct ReplicaManager {
    context: Arc<ReplicaContext>,
    store: Arc<TableStore>,
    peers: Arc<ReplicaPeers>,
    query_budget: Arc<Budget>,
    /// Whether it loads every table at once. Otherwise it loads each when it is first used.
    loads_all: bool,
    /// The replicas by table id. This is `None` once the node has stopped.
    running: Mutex<Option<HashMap<TableId, RunningReplica>>>,
    /// The snapshots that other nodes' queries read, by the id that each was given.
    pins: Mutex<HashMap<u64, Arc<Pinned>>>,
    /// What this node last reported of its replicas.
    own_progress: watch::Sender<ProgressByTable>,
}

struct RunningReplica {
    replica: Arc<Replica>,
    _task: AbortOnDropHandle<()>,
}

impl ReplicaManager {
    pub(super) fn new(
        context: ReplicaContext,
        store: Arc<TableStore>,
        peers: Arc<ReplicaPeers>,
        query_budget: Arc<Budget>,
        loads_all: bool,
    ) -> Self {
        Self {
            context: Arc::new(context),
            store,
            peers,
            query_budget,
            loads_all,
            running: Mutex::new(Some(HashMap::default())),
            pins: Mutex::default(),
            own_progress: watch::Sender::default(),
        }
    }

    /// Checks the store before the node joins, so that its first heartbeat says whether it takes replicas.
    pub async fn check_store(&self) {
        // A failure is logged once the node has joined.
        let _ = self.store.checked().await;
    }

    /// Starts the tasks that look after the replicas. The node must have joined its cluster.
    pub fn start(self: &Arc<Self>) {
        let ReplicaContext { lifecycle, cluster, log, .. } = &*self.context;
        // A node with no store still routes queries, by what it hears of the others.
        if cluster.can_have_peers() {
            lifecycle.spawn("listen to replica reports", self.clone().keep_listening());
        }
        if !self.store.is_configured() {
            return;
        }
        lifecycle.spawn("load replicas", self.clone().keep_replicas_loaded());
        lifecycle.spawn("remove deleted tables' files", self.clone().keep_removing_strays());
        if cluster.can_have_peers() {
            lifecycle.spawn("report on replicas", self.clone().keep_reporting());
        }
        if log.capabilities.is_remote {
            let manager = self.clone();
            lifecycle.spawn("probe tables' ends", replica::keep_probing(move || manager.replicas()));
        }
    }

    fn replicas(&self) -> Vec<Arc<Replica>> {
        self.running.lock().iter().flat_map(HashMap::values).map(|running| running.replica.clone()).collect()
    }

    fn running_replica(&self, table: TableId) -> Option<Arc<Replica>> {
        Some(self.running.lock().as_ref()?.get(&table)?.replica.clone())
    }

    /// Returns this node's replica of a table, and starts one if there is none. It may still be loading.
    async fn replica(&self, name: &str, id: TableId) -> Result<Arc<Replica>> {
        let catalog = &self.context.catalog;
        let def = catalog.table_with_id(name, id)?;
        if let Some(replica) = self.running_replica(id).filter(|replica| replica.is_of(&def)) {
            return Ok(replica);
        }
        let folder = self.store.checked().await?.folder(&def.name, id).await?;
        let mut running = self.running.lock();
        let running = running.as_mut().ok_or_else(stopping)?;
        // The table may have changed meanwhile, or another call may have started its replica.
        let def = catalog.table_with_id(name, id)?;
        if let Some(RunningReplica { replica, .. }) = running.get(&id).filter(|running| running.replica.is_of(&def)) {
            return Ok(replica.clone());
        }
        let replica = Replica::new(self.context.clone(), def, folder)?;
        let task = AbortOnDropHandle::new(tasks::spawn("run a replica", replica.clone().run()));
        running.insert(id, RunningReplica { replica: replica.clone(), _task: task });
        Ok(replica)
    }

    /// Keeps the replicas in line with the catalog, and starts a new one for each that ends.
    async fn keep_replicas_loaded(self: Arc<Self>) {
        let mut catalog_version = self.context.catalog.watch_version();
        let mut last_failure = None;
        loop {
            self.drop_replicas_of_deleted_tables();
            let failure = self.load_replicas().await.err();
            if let Some(error) = &failure
                && Some(error.reason()) != last_failure
                && self.loads_all
            {
                tracing::error!("this node holds no tables for now: {error}");
            }
            last_failure = failure.as_ref().map(Error::reason);
            tokio::select! {
                _ = catalog_version.changed() => {}
                () = self.context.resources.replica_ended.notified() => {}
                () = sleep(LOOK_FOR_STORE_EVERY), if last_failure.is_some() => {}
            }
        }
    }

    fn drop_replicas_of_deleted_tables(&self) {
        // The catalog is read under the lock, so that a table which has just been made and loaded is not taken for a
        // deleted one.
        if let Some(running) = &mut *self.running.lock() {
            running.retain(|id, running| self.context.catalog.table_with_id(&running.replica.loaded.name, *id).is_ok());
        }
    }

    /// Starts a replica of each table that has none. If some cannot be started, it returns the first lasting error.
    async fn load_replicas(&self) -> Result<()> {
        self.store.checked().await?;
        if !self.loads_all {
            return Ok(());
        }
        let mut result = Ok(());
        for def in self.context.catalog.tables_where(|_| true) {
            if let Err(error) = self.replica(&def.name, def.id()).await
                && !error.is_transient()
            {
                result = result.and(Err(error));
            }
        }
        result
    }

    /// Ends the replica of a table that has been deleted, and removes its files. [`strays`] later removes any that are
    /// left.
    pub(super) async fn remove_table(&self, def: &TableDef) {
        if let Some(running) = &mut *self.running.lock() {
            running.remove(&def.id());
        }
        if let Some(store) = self.store.if_ours()
            && let Ok(folder) = store.folder(&def.name, def.id()).await
        {
            let _ = folder.remove(true).await;
        }
    }

    /// Begins a clean stop. This node goes on serving until other nodes serve all that it does.
    pub async fn hand_over(&self) {
        if !self.has_partitions_to_hand_over() {
            return;
        }
        tracing::info!("handing its tables over to the other nodes");
        self.store.begin_leaving();
        let handed_over = async {
            while self.has_partitions_to_hand_over() {
                sleep(LOOK_FOR_HAND_OVER_EVERY).await;
            }
        };
        if timeout(HAND_OVER_WAIT, handed_over).await.is_err() {
            tracing::warn!("the other nodes do not serve all its partitions yet, so queries of those will wait");
        }
    }

    fn has_partitions_to_hand_over(&self) -> bool {
        let ReplicaContext { catalog, cluster, .. } = &*self.context;
        let has_other_hosts = Hosts::of(cluster, &catalog.roster()).ids().any(|node| node != cluster.me.id());
        has_other_hosts && !cluster.has_been_away() && self.replicas().iter().any(|replica| replica.serves_any_alone())
    }

    /// Has each replica store what must not be lost, and ends it.
    pub async fn stop(&self) {
        let running = self.running.lock().take().unwrap_or_default();
        // What is not stored in time is read from the log again at the next start.
        let _ = timeout(STOP_WAIT, join_all(running.values().map(|running| running.replica.finish()))).await;
    }
}
