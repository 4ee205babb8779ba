//! The settings that a node is started with.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use weirgate_log::{Log, StreamLayout};
use weirgate_registry::Registry;
use weirgate_table::Location;

use crate::access::Access;

pub const MAX_SHARDS: u32 = 256;
const DEFAULT_SHARDS_FOR_ONE_NODE: u32 = 8;
const DEFAULT_SHARDS_FOR_MANY_NODES: u32 = 16;
const JOURNAL_FILE_BYTES: u64 = 256 << 10;

/// These are a node's settings. One that is `None` has its default.
#[derive(Clone, Default)]
pub struct Config {
    /// The number of shards. It is used when the journal is first made, and cannot change afterwards.
    pub shards: Option<u32>,
    /// The data folder, if the node runs on the embedded log.
    pub folder: Option<PathBuf>,
    pub cluster: Option<String>,
    /// The node's name, which must differ from those of the other nodes.
    pub name: Option<String>,
    /// The address that the node listens on. A short command that runs a node in its own process has none.
    pub bound: Option<SocketAddr>,
    /// The address that other nodes are to use, if that is not [`Self::bound`].
    pub advertise: Option<String>,
    /// Where tables' files are stored, if that is not in [`Self::folder`].
    pub store: Option<Location>,
    /// The folder for this node's copies of tables' files and for queries that spill, if there is no [`Self::folder`].
    pub data: PathBuf,
    /// The bytes of memory that all queries may take together.
    pub query_memory: Option<u64>,
    /// The bytes of disk that all queries may take together when they spill.
    pub query_spill: Option<u64>,
    /// The bytes of memory that all tables may take together for rows that they have not stored yet.
    pub table_memory: Option<u64>,
    pub access: Arc<Access>,
    /// The schema registry that has the schemas of framed records.
    pub registry: Option<Arc<Registry>>,
}

impl Config {
    pub fn cluster(&self) -> &str {
        self.cluster.as_deref().unwrap_or("weirgate")
    }

    /// Returns the name of the stream that holds the cluster's state, and the layout that it would be made with.
    ///
    /// Its partition 0 is the catalog, and each other partition is the journal of one shard.
    pub fn journal(&self, log: &dyn Log) -> (String, StreamLayout) {
        let default_shards =
            if log.capabilities().has_many_nodes { DEFAULT_SHARDS_FOR_MANY_NODES } else { DEFAULT_SHARDS_FOR_ONE_NODE };
        let shards = self.shards.unwrap_or(default_shards).clamp(1, MAX_SHARDS);
        let layout = StreamLayout { uses_reserve: true, ..StreamLayout::new(1 + shards, JOURNAL_FILE_BYTES) };
        (format!("__{}", self.cluster()), layout)
    }
}
