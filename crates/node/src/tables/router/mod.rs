//! Takes a read or a command to a table's replicas, on this node or on others. `weirgate-freshness` makes the choices.

mod commands;
mod reads;

use std::sync::Arc;
use std::time::{Duration, Instant};

use weirgate_freshness::{Route, Step};
use weirgate_ids::NodeId;
use weirgate_peers::TableSlice;

pub use self::commands::{SEAL_WAIT, SETTLE_WAIT, command, command_without_loading};
pub use self::reads::{RoutingHints, TableRead, TableShare};
use super::manager::ReplicaManager;
use super::peers::ReplicaPeers;
use super::placement::Hosts;
use super::reports::HeardReports;
use super::store::TableStore;
use crate::catalog::{Catalog, TableDef};
use crate::cluster::Cluster;
use crate::tasks::Lifecycle;

const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// This is the way to all of a cluster's replicas.
pub struct ReplicaRouter {
    pub catalog: Arc<Catalog>,
    pub cluster: Arc<Cluster>,
    /// These are the replicas on this node.
    pub replicas: Arc<ReplicaManager>,
    /// These are the replicas on other nodes.
    pub peers: Arc<ReplicaPeers>,
    pub reports: Arc<HeardReports>,
    pub store: Arc<TableStore>,
    pub lifecycle: Lifecycle,
}

/// Pauses after a round that has failed, so that rounds which fail at once do not spin.
async fn pause_after_round(first_round_began: Instant, this_round_began: Instant) {
    let round_time = (first_round_began.elapsed() / 4).min(LONGEST_PAUSE);
    tokio::time::sleep(round_time.saturating_sub(this_round_began.elapsed())).await;
}

impl ReplicaRouter {
    /// Has `route` choose the replicas for its next round.
    fn next_step(&self, def: &TableDef, route: &mut Route) -> Step {
        let roster = self.catalog.roster();
        let hosts = Hosts::of(&self.cluster, &roster);
        let statuses = self.reports.statuses(def.id());
        route.next(Instant::now(), self.catalog.partition_count_of(def), &statuses, |slice| {
            hosts.for_partition(def, slice)
        })
    }

    /// Names some partitions of a table, for a call on `node`. With no partitions, it means all that the node has.
    fn slice(&self, def: &TableDef, node: NodeId, partitions: &[u32]) -> Option<TableSlice> {
        let envelope = Some(self.cluster.envelope_without_heartbeats(node));
        Some(TableSlice { envelope, table: def.name.clone(), id: def.id().0, partitions: partitions.to_vec() })
    }
}
