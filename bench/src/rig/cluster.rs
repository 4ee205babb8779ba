//! Several nodes on Kafka. Each reaches the broker, and is reached by the others, through a proxy that counts.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use tempfile::TempDir;

use super::proxy::Proxy;
use super::{Broker, Server, unused_host};
use crate::unused_name;

pub struct Cluster {
    pub nodes: Vec<Server>,
    to_kafka: Vec<Proxy>,
    from_peers: Vec<Proxy>,
    store: TempDir,
}

impl Cluster {
    /// Its nodes are named `n0`, `n1` and so on.
    pub fn start(broker: &Broker, nodes: u16) -> Result<Self> {
        let (host, name, store) = (unused_host(), unused_name(), tempfile::tempdir()?);
        let mut cluster = Self { nodes: Vec::new(), to_kafka: Vec::new(), from_peers: Vec::new(), store };
        for number in 0..nodes {
            let address = format!("{host}:{}", 7420 + number);
            let (kafka, peers) = (Proxy::to_kafka(&broker.address), Proxy::to(&address));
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

    pub fn end_calls(&self) -> u64 {
        self.to_kafka.iter().map(|proxy| proxy.state.end_calls.load(Relaxed)).sum()
    }

    /// From any one node.
    pub fn most_end_calls_in_flight(&self) -> u64 {
        self.to_kafka.iter().map(|proxy| proxy.state.most_in_flight.load(Relaxed)).max().unwrap_or(0)
    }

    pub fn bytes_between_nodes(&self) -> u64 {
        self.from_peers.iter().map(|proxy| proxy.state.bytes.load(Relaxed)).sum()
    }
}
