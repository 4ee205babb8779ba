//! Starts a cluster of nodes on Kafka.
//!
//! Each node reaches the broker, and is reached by the other nodes, through proxies that count the traffic.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use tempfile::TempDir;

use super::proxy::Proxy;
use super::{Broker, Server, unused_host};
use crate::unused_name;

/// The first node listens on this port, and each further node on the next one.
const FIRST_PORT: u16 = 7420;

pub struct Cluster {
    pub nodes: Vec<Server>,
    /// For each node, the proxy through which it reaches the broker.
    to_kafka: Vec<Proxy>,
    /// For each node, the proxy through which the other nodes reach it.
    from_peers: Vec<Proxy>,
    /// The folder that the nodes share as their store.
    store: TempDir,
}

impl Cluster {
    /// Starts this many nodes, which are named `n0`, `n1` and so on.
    pub fn start(broker: &Broker, nodes: u16) -> Result<Self> {
        let host = unused_host();
        let name = unused_name();
        let store = tempfile::tempdir()?;
        let mut cluster = Self { nodes: Vec::new(), to_kafka: Vec::new(), from_peers: Vec::new(), store };
        for number in 0..nodes {
            let address = format!("{host}:{}", FIRST_PORT + number);
            let kafka = Proxy::to_kafka(&broker.address);
            let peers = Proxy::to(&address);
            let flags = format!(
                "--kafka {} --advertise {} --store {} --cluster {name} --node n{number}",
                kafka.address,
                peers.address,
                cluster.store.path().display()
            );
            cluster.nodes.push(Server::start_at(&address, &flags)?);
            cluster.to_kafka.push(kafka);
            cluster.from_peers.push(peers);
        }
        Ok(cluster)
    }

    /// Returns how many calls the nodes have made so far to ask Kafka where the partitions of users' topics end.
    pub fn end_calls(&self) -> u64 {
        self.to_kafka.iter().map(|proxy| proxy.state.end_calls.load(Relaxed)).sum()
    }

    /// Returns the most calls for ends, of any topic, that any one node has had in flight at once.
    pub fn most_end_calls_in_flight(&self) -> u64 {
        self.to_kafka.iter().map(|proxy| proxy.state.most_in_flight.load(Relaxed)).max().unwrap_or(0)
    }

    pub fn bytes_between_nodes(&self) -> u64 {
        self.from_peers.iter().map(|proxy| proxy.state.bytes.load(Relaxed)).sum()
    }
}
