//! The services that a transport can call. Each takes a caller and a plain request, and checks that caller's rights.

use std::sync::Arc;

use crate::cluster::Cluster;
use crate::cursors::Cursors;
use crate::groups::{Groups, Readers};
use crate::lag::LagReporter;
use crate::metrics::Metrics;
use crate::readiness::Readiness;
use crate::retention::Retention;
use crate::shard::ShardRouter;
use crate::streams::Streams;
use crate::tables::{Queries, ReplicaManager, Tables};

/// This is only a list of a node's services, with no behaviour of its own. Transports use it, and services never do.
pub struct Services {
    pub streams: Arc<Streams>,
    pub retention: Arc<Retention>,
    pub cursors: Arc<Cursors>,
    pub groups: Arc<Groups>,
    pub readers: Arc<Readers>,
    pub tables: Arc<Tables>,
    pub queries: Arc<Queries>,
    pub lag: Arc<LagReporter>,
    pub metrics: Metrics,
    pub readiness: Arc<Readiness>,
    pub cluster: Arc<Cluster>,
    /// These two answer only other nodes.
    pub shard_router: Arc<ShardRouter>,
    pub replicas: Arc<ReplicaManager>,
}
