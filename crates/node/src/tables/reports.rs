//! What this node has heard of every replica, its own included. The `manager` sends and receives the reports.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use weirgate_freshness::{PartitionProgress, ReplicaStatus, Reports};
use weirgate_ids::{NodeId, TableId};

use crate::catalog::Catalog;

/// This has the last report of each node. Reports only guide choices, and no answer's freshness rests on them.
pub struct HeardReports {
    reports: Mutex<Reports>,
    catalog: Arc<Catalog>,
    this_node: NodeId,
}

impl HeardReports {
    pub fn new(catalog: Arc<Catalog>, this_node: NodeId) -> Self {
        Self { reports: Mutex::default(), catalog, this_node }
    }

    /// Takes a node's report on some tables, by id. Its last report on the others stands.
    pub fn hear(&self, node: NodeId, tables: impl IntoIterator<Item = (TableId, Vec<PartitionProgress>)>) {
        self.reports.lock().hear(node, Instant::now(), tables);
    }

    pub fn forget(&self, node: NodeId) {
        self.reports.lock().forget(node);
    }

    pub fn heard_at(&self, node: NodeId) -> Option<Instant> {
        self.reports.lock().heard_at(node)
    }

    /// Returns each replica of each of a table's partitions, in order of partition. A node that is alone makes no
    /// reports.
    pub fn statuses(&self, table: TableId) -> Vec<ReplicaStatus> {
        self.reports.lock().statuses(table, Instant::now())
    }

    /// Returns true if another node may have a replica of a partition.
    ///
    /// Reports alone cannot show that none has: they come late, and a node makes none until it has seen another.
    pub fn may_another_hold(&self, table: TableId, partition: u32) -> bool {
        let has_other_host =
            self.catalog.roster().alive.iter().any(|member| member.id() != self.this_node && member.has_store);
        // A node that is handing its tables over no longer says that it has the store, but it still reports.
        let is_other_holder =
            |status: &ReplicaStatus| status.node != self.this_node && status.progress.partition == partition;
        has_other_host || self.statuses(table).iter().any(is_other_holder)
    }
}
