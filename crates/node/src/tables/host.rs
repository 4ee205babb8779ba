//! This node's store and replicas. Every node with the store has a [`Replica`] of each table, if only with no partitions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use weirgate_api::{Error, Reason};
use weirgate_freshness::NodeId;
use weirgate_log::StreamId;
use weirgate_sql::{Budget, Pinned};
use weirgate_table::{Location, Store};

use super::lease::Lease;
use super::replica::Replica;
use super::reporting::Gossip;
use super::room::Room;
use super::unsealed::UnsealedBudget;
use crate::catalog::TableDef;
use crate::cluster::{Roster, Stage};
use crate::{Config, Core, Result};

const QUERY_MEMORY: u64 = 1 << 30;
const QUERY_SPILL: u64 = 10 << 30;
const TABLE_MEMORY: u64 = 512 << 20;
const SEGMENTS_WRITTEN_AT_ONCE: usize = 2;
const LOOK_FOR_STORE_EVERY: Duration = Duration::from_secs(2);
/// How long a stop waits for other nodes to serve what only this one does; and then for segments to be stored.
const HAND_OVER_WAIT: Duration = Duration::from_secs(15);
const STOP_WAIT: Duration = Duration::from_secs(10);

pub struct Host {
    store: Option<Arc<Store>>,
    store_is: Mutex<StoreIs>,
    is_leaving: AtomicBool,
    /// A short command on a data folder loads only the tables that it uses.
    loads_all: bool,
    pub(super) query_budget: Arc<Budget>,
    pub(super) unsealed: UnsealedBudget,
    /// By id. `None` once the node has stopped.
    hosted: Mutex<Option<HashMap<u64, Hosted>>>,
    /// Notified when a replica has ended.
    pub(super) to_replace: Notify,
    pub(super) gossip: Gossip,
    pub(crate) lease: Lease,
    /// Snapshots that other nodes' queries read.
    pub(super) pins: Mutex<HashMap<u64, Arc<Pinned>>>,
    pub(super) decoding_turns: Semaphore,
    pub(super) writing_turns: Semaphore,
    pub(super) query_room: Room,
}

#[derive(Clone, Copy, PartialEq)]
enum StoreIs {
    Unusable,
    /// As far as can be told while there are no tables.
    Usable,
    /// Once it has been seen to be the cluster's, a store that fails does not take the tables away.
    Ours,
}

struct Hosted {
    replica: Arc<Replica>,
    _task: AbortOnDropHandle<()>,
}

impl Host {
    pub fn new(config: &Config, cluster: StreamId, is_shared: bool) -> Result<Self> {
        let location = config.store.clone().or_else(|| Location::folder(config.folder.as_ref()?.join("tables")));
        let data = config.folder.as_ref().unwrap_or(&config.data);
        let copies = data.join("copies");
        Ok(Self {
            store: location
                .map(|location| Store::new(&location, cluster.to_string(), copies, is_shared))
                .transpose()?,
            store_is: Mutex::new(StoreIs::Unusable),
            is_leaving: false.into(),
            loads_all: config.bound.is_some(),
            query_budget: Budget::new(
                config.query_memory.unwrap_or(QUERY_MEMORY) as usize,
                data.clone(),
                config.query_spill.unwrap_or(QUERY_SPILL),
            ),
            unsealed: UnsealedBudget::new(config.table_memory.unwrap_or(TABLE_MEMORY)),
            hosted: Mutex::new(Some(HashMap::default())),
            to_replace: Notify::new(),
            gossip: Gossip::default(),
            lease: Lease::default(),
            pins: Mutex::default(),
            decoding_turns: Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from)),
            writing_turns: Semaphore::new(SEGMENTS_WRITTEN_AT_ONCE),
            query_room: Room::default(),
        })
    }

    pub(super) fn is_given_a_store(&self) -> bool {
        self.store.is_some()
    }

    pub fn takes_replicas(&self) -> bool {
        *self.store_is.lock() != StoreIs::Unusable && !self.is_leaving.load(Relaxed)
    }

    pub(super) fn replicas(&self) -> Vec<Arc<Replica>> {
        self.hosted.lock().iter().flat_map(HashMap::values).map(|hosted| hosted.replica.clone()).collect()
    }

    /// Only if it is loaded.
    pub(super) fn replica(&self, table: u64) -> Option<Arc<Replica>> {
        Some(self.hosted.lock().as_ref()?.get(&table)?.replica.clone())
    }
}

pub fn no_store() -> Error {
    let advice = "start one with --store DIR or --store s3://BUCKET, or see its log for why it cannot use its own";
    Error::new(Reason::NoStore, format!("tables need a store for their files, and no node has it; {advice}"))
}

impl Core {
    pub(crate) async fn check_store(&self) -> Result<Arc<Store>> {
        let (store, known) = (self.tables.store.clone().ok_or_else(no_store)?, *self.tables.store_is.lock());
        let best = if known == StoreIs::Ours || self.catalog.has_tables() { StoreIs::Ours } else { StoreIs::Usable };
        if known != best {
            let mut result = store.check(best == StoreIs::Usable).await;
            if best == StoreIs::Ours && result.is_ok() {
                result = store.check_local().await;
            }
            *self.tables.store_is.lock() = if result.is_ok() { best } else { StoreIs::Unusable };
            result?;
        }
        Ok(store)
    }

    /// The nodes that replicas are placed on.
    pub(super) fn hosts<'a>(&self, roster: &'a Roster) -> Vec<(NodeId, &'a str)> {
        let live = roster.alive.iter().filter(|member| member.stage() == Stage::Live);
        live.filter(|member| member.has_store || !self.is_shared()).map(|member| (member.id, &*member.name)).collect()
    }

    pub(crate) fn start_tables(self: &Arc<Self>) {
        self.spawn(self.clone().keep_replicas());
        self.spawn(self.clone().keep_removing_strays());
        if self.is_shared() {
            self.spawn(self.clone().keep_reporting());
            self.spawn(self.clone().keep_listening());
            self.spawn(self.clone().keep_probing());
        }
    }

    async fn keep_replicas(self: Arc<Self>) {
        let (mut version, mut complaint) = (self.catalog.version.subscribe(), None);
        while self.tables.is_given_a_store() {
            // Under the lock, so that a table which has just been made and loaded is not taken for a deleted one.
            if let Some(hosted) = &mut *self.tables.hosted.lock() {
                hosted.retain(|_, Hosted { replica, .. }| self.def_of(&replica.loaded.name, replica.loaded.id).is_ok());
            }
            let mut failure = self.check_store().await.err();
            for def in self.catalog.tables_where(|_| failure.is_none() && self.tables.loads_all) {
                failure = failure.or(self.replica(&def.name, def.id).await.err().filter(|error| !error.is_transient()));
            }
            let is_news = failure.as_ref().map(Error::reason) != complaint.as_ref().map(Error::reason);
            if let Some(error) = failure.as_ref().filter(|_| is_news && self.tables.loads_all) {
                tracing::error!("this node holds no tables for now: {error}");
            }
            complaint = failure;
            tokio::select! {
                _ = version.changed() => {}
                () = self.tables.to_replace.notified() => {}
                () = sleep(LOOK_FOR_STORE_EVERY), if complaint.is_some() => {}
            }
        }
    }

    /// As it is now, unless another table has taken its name.
    pub(super) fn def_of(&self, name: &str, id: u64) -> Result<Arc<TableDef>> {
        let changed = || Error::new(Reason::Unavailable, format!("table {name} has just been made anew; try again"));
        Some(self.catalog.table(name)?).filter(|def| def.id == id).ok_or_else(changed)
    }

    /// It may still be loading.
    pub(super) async fn replica(self: &Arc<Self>, name: &str, id: u64) -> Result<Arc<Replica>> {
        let def = self.def_of(name, id)?;
        if let Some(replica) = self.tables.replica(id).filter(|replica| replica.is_of(&def)) {
            return Ok(replica);
        }
        let folder = self.check_store().await?.folder(&def.name, id).await?;
        let mut guard = self.tables.hosted.lock();
        let (hosted, def) = (guard.as_mut().ok_or_else(crate::stopping)?, self.def_of(name, id)?);
        if !hosted.get(&id).is_some_and(|hosted| hosted.replica.is_of(&def)) {
            let replica = Replica::new(self.clone(), def, folder)?;
            hosted.insert(id, Hosted { _task: AbortOnDropHandle::new(tokio::spawn(replica.clone().run())), replica });
        }
        Ok(hosted[&id].replica.clone())
    }

    /// For a table that has been deleted. What this leaves goes in a later sweep.
    pub(super) async fn remove_files(&self, def: &TableDef) {
        self.tables.hosted.lock().as_mut().and_then(|hosted| hosted.remove(&def.id));
        if let Some(store) = self.tables.store.as_ref().filter(|_| *self.tables.store_is.lock() == StoreIs::Ours)
            && let Ok(folder) = store.folder(&def.name, def.id).await
        {
            let _ = folder.remove(true).await;
        }
    }

    /// For a clean stop. This node goes on serving until others serve all that it does.
    pub(crate) async fn hand_tables_over(&self) {
        let is_needed = || {
            let has_heirs = self.hosts(&self.catalog.roster.borrow()).iter().any(|(node, _)| *node != self.me.id);
            has_heirs
                && !self.has_been_away()
                && self.tables.replicas().iter().any(|replica| !replica.sole_lanes().is_empty())
        };
        if is_needed() {
            tracing::info!("handing its tables over to the other nodes");
            self.tables.is_leaving.store(true, Relaxed);
            let handed_over = async {
                while is_needed() {
                    sleep(Duration::from_millis(50)).await;
                }
            };
            if timeout(HAND_OVER_WAIT, handed_over).await.is_err() {
                tracing::warn!("the other nodes do not serve all its partitions yet, so queries of those will wait");
            }
        }
    }

    pub(crate) async fn stop_tables(&self) {
        let hosted = self.tables.hosted.lock().take().unwrap_or_default();
        let _ = timeout(STOP_WAIT, join_all(hosted.values().map(|hosted| hosted.replica.finish()))).await;
    }
}
