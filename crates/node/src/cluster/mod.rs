//! The nodes of a cluster, and the `Nodes` service. One node on the embedded log is a cluster of one.

mod asking;
mod heartbeats;
mod members;
pub mod peers;
mod upgrade;

use std::net::SocketAddr;
use std::sync::Arc;

use tonic::Request;
use weirgate_api::{ListNodesRequest, ListNodesResponse, Node, Reason, nodes_server};
use weirgate_journal::FeatureLevel;

pub use self::asking::{At, Question, each};
pub use self::members::{Member, Members, Roster, Stage};
use crate::streams::Answer;
use crate::{Config, Core};

/// Makes a number that cannot be guessed, and is not 0.
///
/// A node's id is one, and is told only in its heartbeats. Each call between nodes must name it, which shows that the
/// caller can read the cluster's state.
pub fn secret_id() -> u64 {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new()).expect("the kernel has random numbers");
    u64::from_be_bytes(bytes.expose()).max(1)
}

pub fn this_node(config: &Config) -> Member {
    let read = |path| std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
    let reachable = |bound: SocketAddr| match read("/proc/sys/kernel/hostname").filter(|_| bound.ip().is_unspecified())
    {
        Some(host) => format!("{host}:{}", bound.port()),
        None => bound.to_string(),
    };
    let address = config.advertise.clone().or(config.bound.map(reachable)).unwrap_or_default();
    let socket = || {
        Some(format!(
            "{} {:?} {}",
            read("/proc/sys/kernel/random/boot_id")?,
            std::fs::read_link("/proc/self/ns/net").ok()?,
            config.bound?
        ))
    };
    Member {
        id: secret_id(),
        name: config.name.clone().unwrap_or_else(|| if address.is_empty() { "local".into() } else { address.clone() }),
        address,
        stage: Stage::Live.into(),
        socket: socket().map_or(0, |socket| xxhash_rust::xxh3::xxh3_64(socket.as_bytes())),
        has_store: false,
        level: Some(FeatureLevel::LATEST.0.into()),
    }
}

pub struct Service(pub Arc<Core>);

#[tonic::async_trait]
impl nodes_server::Nodes for Service {
    async fn list_nodes(&self, _: Request<ListNodesRequest>) -> Answer<ListNodesResponse> {
        self.0.unless_cut_off(Reason::Unavailable, self.0.catalog.sync()).await?;
        let roster = self.0.catalog.roster.borrow().clone();
        let describe = |member: &Member, alive| Node {
            node: member.name.clone(),
            address: member.address.clone(),
            shards: (0..roster.owners.len())
                .filter(|shard| roster.term_of(member.id, *shard).is_some())
                .map(|shard| shard as u32 + 1)
                .collect(),
            alive,
            joining: alive && member.stage() == Stage::Joining,
            has_store: alive && (member.has_store || !self.0.is_shared()),
            feature_level: member.feature_level().0.into(),
        };
        let mut nodes: Vec<_> = roster.alive.iter().map(|member| describe(member, true)).collect();
        nodes.extend(roster.dead.iter().map(|member| describe(member, false)));
        nodes.sort_by(|one, other| one.node.cmp(&other.node));
        Ok(ListNodesResponse { nodes, feature_level: roster.level.0.into() }.into())
    }
}
