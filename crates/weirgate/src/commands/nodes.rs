//! Implements `weirgate nodes`, which lists the nodes of a cluster.

use weirgate_api::text::printable;
use weirgate_api::{ListNodesRequest, ListNodesResponse, Node};
use weirgate_client::Client;
use weirgate_wording::json;

use super::call;
use crate::Exit;
use crate::flags::Format;
use crate::output::table;

pub const EXAMPLES: &str = "\
A node that died is listed for ten minutes, or until one of its name is back.

Examples:
  weirgate nodes
  weirgate nodes --server node-1:7420,node-2:7420 --format json";

pub async fn run(client: &Client, format: Format) -> anyhow::Result<Exit> {
    let ListNodesResponse { nodes, feature_level } = call!(client.nodes().list_nodes(ListNodesRequest {}))?;
    format.print(nodes.iter().map(|node| json::node(node, feature_level)), || {
        table(["NODE", "ADDRESS", "STATE", "STORE", ">LEVEL", ">SHARDS", "WHICH"], nodes.iter().map(node_row))
    })?;
    if nodes.iter().any(|node| node.alive && node.feature_level > feature_level) {
        tracing::info!("the cluster runs at feature level {feature_level} until every node is upgraded");
    }
    Ok(Exit::Done)
}

fn node_row(node: &Node) -> [String; 7] {
    let state = if !node.alive {
        "dead"
    } else if node.joining {
        "joining"
    } else {
        "alive"
    };
    let shards: Vec<String> = node.shards.iter().map(u32::to_string).collect();
    [
        printable(node.node.as_bytes()),
        printable(node.address.as_bytes()),
        state.into(),
        if node.has_store { "yes" } else { "no" }.into(),
        node.feature_level.to_string(),
        shards.len().to_string(),
        shards.join(","),
    ]
}
