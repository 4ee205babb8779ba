//! What all the replicas of one node are handed.

use std::sync::Arc;

use tokio::sync::{Notify, Semaphore};

use super::unsealed::UnsealedBudget;
use crate::catalog::Catalog;
use crate::clock::Clock;
use crate::cluster::Cluster;
use crate::node_log::NodeLog;
use crate::shard::ShardRouter;
use crate::tables::lease::SeekLease;
use crate::tables::reports::HeardReports;
use crate::tasks::Lifecycle;

const SEGMENTS_WRITTEN_AT_ONCE: usize = 2;

/// These are the services that a replica uses.
pub struct ReplicaContext {
    pub catalog: Arc<Catalog>,
    pub log: Arc<NodeLog>,
    pub cluster: Arc<Cluster>,
    pub shard_router: Arc<ShardRouter>,
    pub reports: Arc<HeardReports>,
    pub lease: Arc<SeekLease>,
    pub lifecycle: Lifecycle,
    pub resources: ReplicaResources,
}

/// These are the budgets that a node's replicas share.
pub struct ReplicaResources {
    pub(super) clock: Clock,
    pub(super) unsealed: UnsealedBudget,
    /// A thread holds one of these turns while it decodes a large read. There is one for each core.
    pub(super) decoding_turns: Semaphore,
    /// A partition holds one of these turns while it makes a segment's files.
    pub(super) writing_turns: Semaphore,
    /// This is notified when a replica has ended, so that another can be started.
    pub replica_ended: Notify,
}

impl ReplicaResources {
    /// `unsealed_bytes` bounds the memory of the rows that are not stored yet.
    pub fn new(unsealed_bytes: u64) -> Self {
        Self {
            clock: Clock::new(),
            unsealed: UnsealedBudget::new(unsealed_bytes),
            decoding_turns: Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from)),
            writing_turns: Semaphore::new(SEGMENTS_WRITTEN_AT_ONCE),
            replica_ended: Notify::new(),
        }
    }
}
