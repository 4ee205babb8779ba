//! Which nodes hold each *slice* of a table: a partition, or all of a table that is held whole.

use weirgate_ids::{NodeId, TableId};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::reports::of_partition;
use crate::{NEAR, ReplicaStatus};

/// The nodes that hash highest with the slice, from the highest. So a node that comes or goes moves only its own
/// share, a change of `replicas` moves none, and a node that restarts under its name gets back what it had.
pub fn place(table: TableId, slice: u32, replicas: u32, hosts: &[(NodeId, &str)]) -> Vec<NodeId> {
    let seed = xxh3_64_with_seed(&slice.to_le_bytes(), table.0);
    let mut ranked: Vec<_> = hosts.iter().map(|(id, name)| (xxh3_64_with_seed(name.as_bytes(), seed), *id)).collect();
    ranked.sort_unstable_by(|one, other| other.cmp(one));
    ranked.into_iter().take(replicas as usize).map(|(_, id)| id).collect()
}

/// Whether `heir` serves a partition about as well as a replica at `position` does.
pub fn is_replaced(statuses: &[ReplicaStatus], partition: u32, position: Option<u64>, heir: NodeId) -> bool {
    let keeps_up = |status: &ReplicaStatus| {
        status.own_lag().is_some_and(|lag| lag <= NEAR || status.progress.position >= position)
    };
    of_partition(statuses, partition)
        .iter()
        .any(|status| status.node == heir && !status.is_quiet && !status.progress.has_lost && keeps_up(status))
}
