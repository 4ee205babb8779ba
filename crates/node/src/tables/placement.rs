//! Says which nodes a table's replicas belong on. Every node works that out for itself, from the roster.

use weirgate_freshness::place;
use weirgate_ids::NodeId;

use crate::catalog::TableDef;
use crate::cluster::Cluster;
use crate::members::{Roster, Stage};

/// These are the nodes that replicas can be placed on, with their names, in the order in which they joined.
pub struct Hosts<'a>(Vec<(NodeId, &'a str)>);

impl<'a> Hosts<'a> {
    pub fn of(cluster: &Cluster, roster: &'a Roster) -> Self {
        let hosts =
            roster.alive.iter().filter(|member| member.stage() == Stage::Live && cluster.takes_replicas(member));
        Self(hosts.map(|member| (member.id(), &*member.name)).collect())
    }

    pub fn ids(&self) -> impl Iterator<Item = NodeId> {
        self.0.iter().map(|(node, _)| *node)
    }

    /// Returns the nodes for one partition of a table, its lead first. All partitions of an upsert table go together.
    pub fn for_partition(&self, def: &TableDef, partition: u32) -> Vec<NodeId> {
        let slice = if def.is_upsert { 0 } else { partition };
        place(def.id(), slice, def.replicas(), &self.0)
    }
}
