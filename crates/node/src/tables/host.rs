//! Which node hosts the tables: of those that have the cluster's store, the one that has been alive longest.
//! Safety does not depend on the nodes agreeing, since a replica that starts makes all of an earlier one's work void.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;
use weirgate_api::tables_client::TablesClient;
use weirgate_api::{Error, Reason};
use weirgate_log::StreamId;
use weirgate_table::Store;

use super::replica::Replica;
use super::{Caller, blocking, no_such_table};
use crate::catalog::TableDef;
use crate::cluster::{Member, Stage, peers};
use crate::{Config, Core, Result};

const QUERY_MEMORY: u64 = 1 << 30;
const SEGMENTS_WRITTEN_AT_ONCE: usize = 2;
const LOAD_AGAIN_AFTER: Duration = Duration::from_secs(1);
const LOOK_FOR_STORE_EVERY: Duration = Duration::from_secs(2);
/// How long a stop waits for segments to be stored. Their records are read again otherwise.
const STOP_WAIT: Duration = Duration::from_secs(10);

pub struct Host {
    store: Option<Arc<Store>>,
    has_store: AtomicBool,
    /// Once it has been seen to be the cluster's, a store that fails does not take the tables away.
    has_seen_marker: AtomicBool,
    /// A short command on a data folder loads only the tables that it uses.
    loads_all: bool,
    pub(super) query_memory: usize,
    /// By id. `None` once the node has stopped.
    hosted: Mutex<Option<HashMap<u64, Hosted>>>,
    pub(super) decoding_turns: Semaphore,
    pub(super) writing_turns: Semaphore,
}

/// `None` while it loads.
type Loaded = Option<Result<Arc<Replica>>>;

struct Hosted {
    replica: watch::Receiver<Loaded>,
    _task: AbortOnDropHandle<()>,
}

impl Host {
    pub fn new(config: &Config, cluster: StreamId) -> Self {
        let root = config.store.clone().or_else(|| config.folder.as_ref().map(|folder| folder.join("tables")));
        Self {
            store: root.map(|root| Store::new(&root, cluster.to_string())),
            has_store: false.into(),
            has_seen_marker: false.into(),
            loads_all: config.bound.is_some(),
            query_memory: config.query_memory.unwrap_or(QUERY_MEMORY) as usize,
            hosted: Mutex::new(Some(HashMap::default())),
            decoding_turns: Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from)),
            writing_turns: Semaphore::new(SEGMENTS_WRITTEN_AT_ONCE),
        }
    }

    pub fn is_given_a_store(&self) -> bool {
        self.store.is_some()
    }

    pub fn has_store(&self) -> bool {
        self.has_store.load(Relaxed)
    }
}

impl Core {
    pub(crate) async fn check_store(&self) -> Result<Arc<Store>> {
        let missing = || {
            Error::new(
                Reason::NoStore,
                "tables need a folder for their files, and no node has one; start one with --store DIR",
            )
        };
        let store = self.tables.store.clone().ok_or_else(missing)?;
        if !self.tables.has_seen_marker.load(Relaxed) {
            let (checked, is_new) = (store.clone(), self.catalog.tables_where(|_| true).is_empty());
            let result = blocking(move || checked.check(is_new)).await;
            self.tables.has_store.store(result.is_ok(), Relaxed);
            self.tables.has_seen_marker.store(result.is_ok() && !is_new, Relaxed);
            result?;
        }
        Ok(store)
    }

    /// `None` if it is this one, or if there is none.
    fn host_elsewhere(&self) -> Option<Arc<Member>> {
        let roster = self.catalog.roster.borrow();
        let host = roster.alive.iter().find(|member| member.has_store && member.stage() == Stage::Live);
        host.filter(|host| host.id != self.me.id).cloned()
    }

    /// `None` if this node is the host.
    pub(super) async fn other_host(&self, caller: Caller) -> Result<Option<(Arc<Member>, TablesClient<Channel>)>> {
        self.wait_to_join().await;
        match self.host_elsewhere() {
            None => self.check_store().await.map(|_| None),
            Some(_) if caller == Caller::Node => Err(moving()),
            Some(host) => {
                let client =
                    TablesClient::new(self.channel_to(&host.address)?).max_decoding_message_size(peers::MESSAGE_BYTES);
                Ok(Some((host, client)))
            }
        }
    }

    /// Keeps the replicas in line with the catalog and the roster.
    pub(crate) async fn host_tables(self: Arc<Self>) {
        let (mut version, mut roster, mut was_host) =
            (self.catalog.version.subscribe(), self.catalog.roster.subscribe(), false);
        let mut complaint = None;
        loop {
            let store = self.check_store().await;
            let is_host = store.is_ok() && self.host_elsewhere().is_none();
            // Under the lock, so that a table which has just been made and loaded is not taken for a deleted one.
            if let Some(hosted) = &mut *self.tables.hosted.lock() {
                let ids: HashSet<_> = self.catalog.tables_where(|_| is_host).iter().map(|def| def.id).collect();
                hosted.retain(|id, _| ids.contains(id));
            }
            self.catalog.tables_where(|_| is_host && self.tables.loads_all).iter().for_each(|def| _ = self.hosted(def));
            match &store {
                Ok(store) if is_host && !was_host => self.remove_stray_folders(store.clone()).await,
                Err(error) if !self.is_shared() && self.tables.loads_all => {
                    _ = complaint.get_or_insert_with(|| tracing::error!("{error}"))
                }
                _ => {}
            }
            was_host = is_host;
            tokio::select! {
                _ = version.changed() => {}
                _ = roster.changed() => {}
                () = sleep(LOOK_FOR_STORE_EVERY), if store.is_err() && self.tables.is_given_a_store() => {}
            }
        }
    }

    /// A table is in the catalog before it has a folder, and is out of it before that is removed.
    async fn remove_stray_folders(&self, store: Arc<Store>) {
        let Ok(mut folders) =
            blocking(move || Ok(store.check(false).map(|()| store.folders()).unwrap_or_default())).await
        else {
            return;
        };
        if !folders.is_empty() && self.catalog.sync().await.is_ok() {
            folders.retain(|(id, _)| self.catalog.tables_where(|def| def.id == *id).is_empty());
            tokio::task::spawn_blocking(move || folders.iter().for_each(|(_, folder)| folder.remove()));
        }
    }

    fn hosted(self: &Arc<Self>, def: &TableDef) -> Option<watch::Receiver<Loaded>> {
        let start = || {
            let (loaded, replica) = watch::channel(None);
            Hosted {
                replica,
                _task: AbortOnDropHandle::new(tokio::spawn(self.clone().keep_loaded(def.name.clone(), def.id, loaded))),
            }
        };
        Some(self.tables.hosted.lock().as_mut()?.entry(def.id).or_insert_with(start).replica.clone())
    }

    async fn keep_loaded(self: Arc<Self>, name: String, id: u64, loaded: watch::Sender<Loaded>) {
        while let Some(def) = self.catalog.table(&name).filter(|def| def.id == id) {
            let replica = Replica::load(self.clone(), def).await;
            if let (None, Err(error)) = (loaded.send_replace(Some(replica.clone())), &replica) {
                tracing::error!("table {name} cannot be loaded, and is tried again: {error}");
            }
            match replica {
                Ok(replica) => _ = (replica.run().await, loaded.send_replace(None)),
                Err(_) => sleep(LOAD_AGAIN_AFTER).await,
            }
        }
    }

    /// Waits while it loads.
    pub(super) async fn replica(self: &Arc<Self>, def: &TableDef) -> Result<Arc<Replica>> {
        let gone = || if self.catalog.table(&def.name).is_some() { moving() } else { no_such_table(&def.name) };
        if self.host_elsewhere().is_some() {
            return Err(moving());
        }
        let mut replica = self.hosted(def).ok_or_else(crate::stopping)?;
        let is_ready = |now: &Loaded| {
            now.as_ref().is_some_and(|now| !now.as_ref().is_ok_and(|replica| replica.ended.is_cancelled()))
        };
        let ready = replica.wait_for(is_ready).await.ok().and_then(|now| now.clone());
        ready.unwrap_or_else(|| Err(gone()))
    }

    pub(super) fn unload(&self, table: u64) {
        self.tables.hosted.lock().as_mut().and_then(|hosted| hosted.remove(&table));
    }

    pub(crate) async fn stop_tables(&self) {
        let hosted = self.tables.hosted.lock().take().unwrap_or_default();
        let replicas: Vec<_> = hosted.values().filter_map(|hosted| hosted.replica.borrow().clone()?.ok()).collect();
        let _ = timeout(STOP_WAIT, futures::future::join_all(replicas.iter().map(|replica| replica.finish()))).await;
    }
}

fn moving() -> Error {
    Error::new(Reason::Unavailable, "the table is being loaded again, or is moving to another node; try again")
}
