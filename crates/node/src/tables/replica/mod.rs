//! One table on this node, with the partitions that are placed here.
//!
//! Each partition has a task (`driver`), in which the crate `weirgate-replica` makes the decisions. `ingest`,
//! `segments` and `repair` do the I/O that it asks for. The rest of the node reaches the task through a `handle`.
//!
//! A replica ends, and another is loaded, when the columns change. An upsert table's also ends whenever rows must be
//! taken back.

mod columns;
mod commands;
mod compaction;
mod condition;
mod context;
mod copy;
mod driver;
mod gc;
mod handle;
mod health;
mod host;
mod ingest;
mod past_ends;
mod probing;
mod progress;
mod rejects;
mod repair;
mod retake;
mod roles;
mod schemas;
mod seek;
mod segments;
mod serving;
mod unsealed;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use weirgate_api::LagStatus;
use weirgate_freshness::{Proofs, is_replaced};
use weirgate_ids::Offset;
use weirgate_table::{Folder, Rows};

pub use self::context::{ReplicaContext, ReplicaResources};
use self::handle::PartitionHandle;
pub use self::probing::keep_probing;
use crate::catalog::TableDef;
use crate::error::Result;

/// This is one table's rows on this node, and what looks after them.
pub struct Replica {
    context: Arc<ReplicaContext>,
    /// The table's definition as it was when this was loaded.
    pub loaded: Arc<TableDef>,
    pub rows: Arc<Rows>,
    /// There is one for each of the table's partitions, whether or not it is placed here.
    partitions: RwLock<Arc<[Arc<PartitionHandle>]>>,
    /// False until the roster shows that this node has the store. Until then no partition is placed on it.
    has_roles: AtomicBool,
    /// What the probes have shown of how fresh the rows are.
    pub proofs: Mutex<Proofs>,
    /// Held while a probe is under way, so that queries share one.
    probing: Arc<tokio::sync::Mutex<()>>,
    /// Held while [`Self::learn_ends`] asks the log, and for a while after a failure, so that its calls do not pile up.
    learning_ends: Arc<tokio::sync::Mutex<()>>,
    /// This is notified when a position has moved, or a probe has ended.
    pub progress: Notify,
    /// Notified to have garbage collected soon.
    gc_wanted: Notify,
    /// Cancelled when this replica must no longer serve, so that another can take its place.
    ended: CancellationToken,
}

impl Replica {
    pub fn new(context: Arc<ReplicaContext>, def: Arc<TableDef>, folder: Folder) -> Result<Arc<Self>> {
        let unsealed_bytes = context.resources.unsealed.used_bytes.clone();
        let replica = Arc::new(Self {
            rows: Arc::new(Rows::new(def.schema()?.into(), def.source()?, folder, unsealed_bytes)),
            context,
            loaded: def,
            partitions: RwLock::default(),
            has_roles: false.into(),
            proofs: Mutex::default(),
            probing: Arc::default(),
            learning_ends: Arc::default(),
            progress: Notify::new(),
            gc_wanted: Notify::new(),
            ended: CancellationToken::new(),
        });
        replica.take_roles();
        replica.context.resources.unsealed.add(&replica);
        Ok(replica)
    }

    /// Returns true if this replica can serve the table as `def` defines it.
    pub fn is_of(&self, def: &Arc<TableDef>) -> bool {
        if self.ended.is_cancelled() {
            return false;
        }
        // An upsert table cannot take rows back, so it is loaded again after a seek.
        let has_missed_seek = def.is_upsert && def.seeks != self.loaded.seeks;
        Arc::ptr_eq(def, &self.loaded) || (def.has_columns_of(&self.loaded) && !has_missed_seek)
    }

    /// Returns the table's definition as it is now, or as it was loaded if the table has been deleted.
    pub fn def(&self) -> Arc<TableDef> {
        self.context.catalog.table_with_id(&self.loaded.name, self.loaded.id()).unwrap_or_else(|_| self.loaded.clone())
    }

    fn partitions(&self) -> Arc<[Arc<PartitionHandle>]> {
        self.partitions.read().clone()
    }

    fn partitions_at(&self, indexes: &[u32]) -> Vec<Arc<PartitionHandle>> {
        let partitions = self.partitions();
        indexes.iter().filter_map(|index| partitions.get(*index as usize).cloned()).collect()
    }

    /// Returns the partitions that this node has, in order.
    pub fn held_partitions(&self) -> Vec<u32> {
        self.partitions().iter().filter(|partition| partition.is_here()).map(|partition| partition.index).collect()
    }

    pub fn lag_status(&self, index: u32) -> LagStatus {
        let status = |partition: &Arc<PartitionHandle>| self.condition(partition, &self.def()).status;
        self.partitions().get(index as usize).map_or(LagStatus::Unknown, status)
    }

    pub fn serves_any_alone(&self) -> bool {
        !self.partitions_served_alone().is_empty()
    }

    /// Returns a partition's position, if queries may read it.
    fn served_position(&self, partition: &PartitionHandle, def: &TableDef) -> Option<Offset> {
        // A seek drops the old rows before it counts as applied, so the position must be read after this check.
        let may_serve = partition.is_here() && partition.has_applied_seeks(def.seeks);
        if may_serve { self.rows.position(partition.index) } else { None }
    }

    /// Returns the partitions that this node serves, and for which no other node could take its place.
    fn partitions_served_alone(&self) -> Vec<Arc<PartitionHandle>> {
        let statuses = self.context.reports.statuses(self.loaded.id());
        let roster = self.context.catalog.roster();
        let others =
            || roster.alive.iter().map(|member| member.id()).filter(|node| *node != self.context.cluster.me.id());
        let is_served_alone = |partition: &&Arc<PartitionHandle>| {
            let position = self.rows.position(partition.index);
            position.is_some() && !others().any(|node| is_replaced(&statuses, partition.index, position, node))
        };
        self.partitions().iter().filter(is_served_alone).cloned().collect()
    }
}
