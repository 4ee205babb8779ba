//! Decides which nodes hold each slice of a table, and when a node may give up a slice that has moved.

use weirgate_ids::{NodeId, Offset, TableId};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::reports::statuses_of_partition;
use crate::{KEEP_UP_OFFSETS, ReplicaStatus};

/// Chooses up to `replicas` nodes for one slice of a table, from `hosts`, which has each node's id and name.
///
/// This is rendezvous hashing: it returns the nodes whose names hash highest with the slice, highest first. So a node
/// that joins or leaves moves only its own share, a change of `replicas` moves no replica that remains, and a node that
/// restarts under the same name gets back what it had.
pub fn place(table: TableId, slice: u32, replicas: u32, hosts: &[(NodeId, &str)]) -> Vec<NodeId> {
    let seed = xxh3_64_with_seed(&slice.to_le_bytes(), table.0);
    let mut ranked: Vec<_> = hosts.iter().map(|(id, name)| (xxh3_64_with_seed(name.as_bytes(), seed), *id)).collect();
    ranked.sort_unstable_by(|one, other| other.cmp(one));
    ranked.into_iter().take(replicas as usize).map(|(_, id)| id).collect()
}

/// Returns true if the node `successor` serves a partition about as well as a replica at `position` does, so that it
/// can take that replica's place. `statuses` must be sorted by partition.
pub fn is_replaced(statuses: &[ReplicaStatus], partition: u32, position: Option<Offset>, successor: NodeId) -> bool {
    let is_healthy = |status: &ReplicaStatus| !status.is_quiet && !status.progress.has_lost;
    let keeps_up = |status: &ReplicaStatus| {
        status.own_lag().is_some_and(|lag| lag <= KEEP_UP_OFFSETS || status.progress.position >= position)
    };
    statuses_of_partition(statuses, partition)
        .iter()
        .any(|status| status.node == successor && is_healthy(status) && keeps_up(status))
}
