//! One table on this node, from one loading to the next. Whenever its ledgers change under it, it ends and is loaded again.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use weirgate_api::{Error, LagStatus};
use weirgate_freshness::Proofs;
use weirgate_log::{StreamInfo, StreamLayout};
use weirgate_table::{Ledger, Rows};

use super::blocking;
use super::questions::OpenTable;
use crate::catalog::TableDef;
use crate::shard::Meter;
use crate::{Core, Result};

/// A damaged file may have been restored.
const DAMAGE_LASTS: Duration = Duration::from_secs(10);
pub const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Replica {
    pub core: Arc<Core>,
    /// As it was when this was loaded.
    pub loaded: Arc<TableDef>,
    pub rows: Arc<Rows>,
    /// With this it serves only reports and a seek.
    pub damage: Option<Error>,
    pub lanes: RwLock<Vec<Arc<Lane>>>,
    pub proofs: Mutex<Proofs>,
    /// Held while the ends are asked for, so that queries share the call.
    pub probing: tokio::sync::Mutex<()>,
    /// Notified when a position has moved.
    pub progress: Notify,
    pub ended: CancellationToken,
}

/// One partition, which has a task that reads and one that stores.
#[derive(Default)]
pub struct Lane {
    pub index: u32,
    /// Each is held through a step of its task, and notified when there may be another.
    pub reading: Arc<tokio::sync::Mutex<()>>,
    pub to_read: Notify,
    pub storing: Arc<tokio::sync::Mutex<()>>,
    pub to_store: Notify,
    pub troubles: Mutex<Troubles>,
    pub meter: Mutex<Option<Box<Meter>>>,
}

#[derive(Clone, Default)]
pub struct Troubles {
    pub reading: Option<(LagStatus, String)>,
    pub sealing: Option<String>,
    pub merging: Option<String>,
}

impl TableDef {
    /// Enough to find its shards by, even if the stream is gone.
    pub fn stream_info(&self) -> StreamInfo {
        StreamInfo {
            name: self.stream.as_str().into(),
            id: self.stream_id(),
            layout: StreamLayout::new(self.starts.len() as u32, 0),
        }
    }
}

impl Core {
    async fn open_ledgers(&self, def: &TableDef, first: usize) -> Result<Vec<Ledger>> {
        let starts: Vec<_> = (0..).zip(def.starts.iter().copied()).skip(first).collect();
        self.ask(&def.stream_info(), OpenTable(def.id), starts).await
    }
}

impl Replica {
    pub async fn load(core: Arc<Core>, def: Arc<TableDef>) -> Result<Arc<Self>> {
        let rows = Arc::new(Rows::new(def.schema()?.into(), core.check_store().await?.folder(&def.name, def.id)));
        let (ledgers, loading) = (core.open_ledgers(&def, 0).await?, rows.clone());
        let load = move || {
            loading.folder.sweep(&ledgers);
            Ok(ledgers.into_iter().map(|ledger| loading.add_partition(ledger).err()).fold(None, Option::or))
        };
        let damage =
            blocking(load).await?.inspect(|error| tracing::error!("table {} cannot be used: {error}", def.name));
        let lanes = (0..def.starts.len() as u32).map(|index| Arc::new(Lane { index, ..Lane::default() })).collect();
        Ok(Arc::new(Self {
            core,
            loaded: def,
            rows,
            damage,
            lanes: RwLock::new(lanes),
            proofs: Mutex::default(),
            probing: Default::default(),
            progress: Notify::new(),
            ended: CancellationToken::new(),
        }))
    }

    /// As it is now.
    pub fn def(&self) -> Arc<TableDef> {
        self.core
            .catalog
            .table(&self.loaded.name)
            .filter(|def| def.id == self.loaded.id)
            .unwrap_or_else(|| self.loaded.clone())
    }

    pub fn lanes(&self) -> Vec<Arc<Lane>> {
        self.lanes.read().clone()
    }

    /// Returns when it has ended.
    pub async fn run(self: &Arc<Self>) {
        let _however_this_ends = self.ended.drop_guard_ref();
        if self.damage.is_some() {
            self.ended.run_until_cancelled(tokio::time::sleep(DAMAGE_LASTS)).await;
            return;
        }
        let (mut version, mut tasks, mut known) = (self.core.catalog.version.subscribe(), JoinSet::new(), None);
        while self.def().columns == self.loaded.columns {
            let has_grown = self.find_partitions().await;
            for lane in self.lanes().into_iter().skip(tasks.len() / 2) {
                tasks.spawn(self.clone().keep_reading(lane.clone()));
                tasks.spawn(self.clone().keep_storing(lane));
            }
            if known.replace(self.def()) != known {
                self.lanes().iter().for_each(|lane| _ = (lane.to_read.notify_one(), lane.to_store.notify_one()));
            }
            tokio::select! {
                _ = version.changed() => {}
                () = tokio::time::sleep(RETRY_AFTER), if has_grown.is_err() => {}
                () = self.ended.cancelled() => return,
                // Only a fault of the code ends one, and its partition must not be left unread.
                Some(_) = tasks.join_next() => return tokio::time::sleep(RETRY_AFTER).await,
            }
        }
    }

    /// A partition that was added is read from its start.
    async fn find_partitions(&self) -> Result<()> {
        let (old, known) = (self.def(), self.lanes.read().len());
        let count = self.core.catalog.seen(old.stream_id()).map_or(0, |stream| stream.layout.partitions as usize);
        if count > old.starts.len() {
            let starts = old.starts.iter().copied().chain(std::iter::repeat(0)).take(count).collect();
            self.core
                .catalog
                .put_table(&old.name, Some(&old), Some(&TableDef { starts, ..TableDef::clone(&old) }))
                .await?;
        }
        for (index, ledger) in (known as u32..).zip(self.core.open_ledgers(&self.def(), known).await?) {
            let rows = self.rows.clone();
            blocking(move || rows.add_partition(ledger)).await.inspect_err(|_| self.ended.cancel())?;
            self.lanes.write().push(Arc::new(Lane { index, ..Lane::default() }));
            self.progress.notify_waiters();
        }
        Ok(())
    }
}
