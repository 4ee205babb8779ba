//! Holds this node's client of the store that has the tables' files, and checks that the store is the cluster's own.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use weirgate_api::{Error, Reason};
use weirgate_log::StreamId;
use weirgate_table::{Location, Store};

use crate::catalog::Catalog;
use crate::cluster::Cluster;
use crate::config::Config;
use crate::error::Result;

/// This checks the store that the node was given, and tells the cluster whether replicas may be placed here.
pub struct TableStore {
    store: Option<Arc<Store>>,
    state: Mutex<StoreState>,
    catalog: Arc<Catalog>,
    cluster: Arc<Cluster>,
}

#[derive(Default)]
struct StoreState {
    trust: Trust,
    /// Whether the node is handing its tables over, before it stops.
    is_leaving: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Trust {
    #[default]
    Unusable,
    /// It can be used, as far as can be told while there are no tables.
    Usable,
    /// It has been seen to be the cluster's. From then on, a failure of the store does not take the tables away.
    Ours,
}

impl StoreState {
    fn takes_replicas(&self) -> bool {
        self.trust != Trust::Unusable && !self.is_leaving
    }
}

pub fn no_store() -> Error {
    let advice = "start one with --store DIR or --store s3://BUCKET, or see its log for why it cannot use its own";
    Error::new(Reason::NoStore, format!("tables need a store for their files, and no node has it; {advice}"))
}

impl TableStore {
    /// The node keeps its copies of the store's files in a folder inside `data`.
    pub fn new(
        config: &Config,
        data: &Path,
        journal: StreamId,
        catalog: Arc<Catalog>,
        cluster: Arc<Cluster>,
    ) -> Result<Self> {
        let in_data_folder = || Location::folder(config.folder.as_ref()?.join("tables"));
        let store = match config.store.clone().or_else(in_data_folder) {
            Some(location) => {
                Some(Store::new(&location, journal.to_string(), data.join("copies"), cluster.can_have_peers())?)
            }
            None => None,
        };
        Ok(Self { store, state: Mutex::default(), catalog, cluster })
    }

    /// Returns true if the node was given a store at all.
    pub fn is_configured(&self) -> bool {
        self.store.is_some()
    }

    pub fn takes_replicas(&self) -> bool {
        self.state.lock().takes_replicas()
    }

    /// Returns the store, if it has been seen to be the cluster's.
    pub fn if_ours(&self) -> Option<Arc<Store>> {
        let store = self.store.clone()?;
        let is_ours = self.state.lock().trust == Trust::Ours;
        is_ours.then_some(store)
    }

    /// Returns the store. It is checked first, unless it is already trusted as far as it can be.
    pub async fn checked(&self) -> Result<Arc<Store>> {
        let store = self.store.clone().ok_or_else(no_store)?;
        let known = self.state.lock().trust;
        let wanted = if known == Trust::Ours || self.catalog.has_tables() { Trust::Ours } else { Trust::Usable };
        if known == wanted {
            return Ok(store);
        }
        let may_be_unclaimed = wanted == Trust::Usable;
        let mut result = store.check(may_be_unclaimed).await;
        if wanted == Trust::Ours && result.is_ok() {
            result = store.check_local().await;
        }
        self.change_state(|state| state.trust = if result.is_ok() { wanted } else { Trust::Unusable });
        result.map(|()| store)
    }

    /// Has the other nodes place no more replicas here.
    pub fn begin_leaving(&self) {
        self.change_state(|state| state.is_leaving = true);
    }

    fn change_state(&self, change: impl FnOnce(&mut StoreState)) {
        let mut state = self.state.lock();
        change(&mut state);
        self.cluster.set_has_store(state.takes_replicas());
    }
}
