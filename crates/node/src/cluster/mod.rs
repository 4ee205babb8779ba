//! This node's place among the others. Start at [`Cluster`]. One node on the embedded log is a cluster of one.

mod calls;
mod heartbeats;
mod roster_log;
mod upgrade;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use weirgate_api::{ListNodesResponse, Node, Reason};
use weirgate_ids::NodeId;
use weirgate_journal::FeatureLevel;

use crate::access::{Caller, Operation};
use crate::catalog::Catalog;
use crate::config::Config;
use crate::error::Result;
use crate::members::{Member, Stage};
use crate::node_log::NodeLog;
use crate::peer_client::PeerClients;
use crate::tasks::Lifecycle;

/// This is the service that joins the cluster, writes the node's heartbeats, and makes calls on other nodes.
pub struct Cluster {
    /// This node, as its heartbeats describe it.
    pub me: Member,
    name: String,
    /// Whether the heartbeats say that replicas of tables may be placed here.
    has_store: AtomicBool,
    catalog: Arc<Catalog>,
    log: Arc<NodeLog>,
    peers: PeerClients,
    lifecycle: Lifecycle,
}

/// Makes a number that cannot be guessed, and is not 0.
///
/// A node's id is such a number, and only the node's heartbeats reveal it. Each call between nodes must name the id of
/// the node that it is for, which proves that the caller can read the cluster's state.
pub fn secret_id() -> u64 {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new()).expect("the kernel has random numbers");
    u64::from_be_bytes(bytes.expose()).max(1)
}

fn read_kernel_value(path: &str) -> Option<String> {
    std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// Returns the address at which other nodes can reach one that listens on `bound`.
fn reachable_address(bound: SocketAddr) -> String {
    match read_kernel_value("/proc/sys/kernel/hostname") {
        Some(host) if bound.ip().is_unspecified() => format!("{host}:{}", bound.port()),
        _ => bound.to_string(),
    }
}

/// Returns a number that stands for this machine, its network namespace, and the port that the node has bound.
fn socket_identity(bound: SocketAddr) -> Option<u64> {
    let boot = read_kernel_value("/proc/sys/kernel/random/boot_id")?;
    let network = std::fs::read_link("/proc/self/ns/net").ok()?;
    Some(xxhash_rust::xxh3::xxh3_64(format!("{boot} {network:?} {bound}").as_bytes()))
}

/// Describes this run of this node, with a new id.
pub fn this_node(config: &Config) -> Member {
    let address = config.advertise.clone().or(config.bound.map(reachable_address)).unwrap_or_default();
    let default_name = if address.is_empty() { "local".into() } else { address.clone() };
    Member {
        stored_id: secret_id(),
        name: config.name.clone().unwrap_or(default_name),
        address,
        stage: Stage::Live.into(),
        socket: config.bound.and_then(socket_identity).unwrap_or(0),
        has_store: false,
        level: Some(FeatureLevel::LATEST.0.into()),
    }
}

impl Cluster {
    pub fn new(config: &Config, me: Member, catalog: Arc<Catalog>, log: Arc<NodeLog>, lifecycle: Lifecycle) -> Self {
        Self {
            me,
            name: config.cluster().into(),
            has_store: false.into(),
            catalog,
            log,
            peers: PeerClients::new(config.access.clone()),
            lifecycle,
        }
    }

    /// Returns true if the log lets other nodes join. If it does not, there are no heartbeats, and nothing ever moves.
    pub fn can_have_peers(&self) -> bool {
        self.log.capabilities.has_many_nodes
    }

    /// Returns true if no other node is alive now.
    pub fn is_alone(&self) -> bool {
        self.catalog.roster().alive.iter().all(|member| member.id() == self.me.id())
    }

    /// Sets whether the next heartbeats offer this node for replicas of tables.
    pub fn set_has_store(&self, has_store: bool) {
        self.has_store.store(has_store, Relaxed);
    }

    /// Returns true if replicas of tables may be placed on a node.
    pub fn takes_replicas(&self, member: &Member) -> bool {
        member.has_store || !self.can_have_peers()
    }

    /// Finds a node that is alive, or has died lately.
    pub fn member(&self, node: NodeId) -> Option<Arc<Member>> {
        let roster = self.catalog.roster();
        roster.alive.iter().chain(&roster.dead).find(|member| member.id() == node).cloned()
    }

    pub fn name_of(&self, node: NodeId) -> String {
        if node == self.me.id() {
            return self.me.name.clone();
        }
        self.member(node).map_or_else(|| "(gone)".into(), |member| member.name.clone())
    }

    pub async fn list_nodes(&self, caller: &Caller) -> Result<ListNodesResponse> {
        caller.check_operation(Operation::ListNodes)?;
        self.log.contact.unless_cut_off(Reason::Unavailable, self.catalog.sync()).await?;
        let roster = self.catalog.roster();
        let describe = |member: &Member, alive| {
            let owned = (0..roster.owners.len()).filter(|shard| roster.is_owner(member.id(), *shard));
            Node {
                node: member.name.clone(),
                address: member.address.clone(),
                // Users know a shard by its partition of the journal, where the catalog is 0.
                shards: owned.map(|shard| shard as u32 + 1).collect(),
                alive,
                joining: alive && member.stage() == Stage::Joining,
                has_store: alive && self.takes_replicas(member),
                feature_level: member.feature_level().0.into(),
            }
        };
        let mut nodes: Vec<_> = roster.alive.iter().map(|member| describe(member, true)).collect();
        nodes.extend(roster.dead.iter().map(|member| describe(member, false)));
        nodes.sort_by(|one, other| one.node.cmp(&other.node));
        Ok(ListNodesResponse { nodes, feature_level: roster.level.0.into() })
    }
}
