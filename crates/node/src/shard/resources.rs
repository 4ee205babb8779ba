//! What all the shards of one node share.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use weirgate_dispatch::GroupWide;
use weirgate_ids::{GroupId, NodeId};
use weirgate_log::PartitionId;

use super::memory::Memory;
use crate::catalog::Catalog;
use crate::clock::Clock;
use crate::mirror::Mirror;
use crate::node_log::NodeLog;
use crate::retention_queue::RetentionQueue;

/// At most this many I/O requests, such as reads of the log and writes of dead letters, are under way at once for all
/// of a node's dispatchers together.
const IO_AT_ONCE: usize = 32;

/// This says which shard a task runs, and for which node.
#[derive(Clone)]
pub struct ShardConfig {
    pub index: usize,
    pub node: NodeId,
    /// The partition that holds this shard's journal.
    pub journal: PartitionId,
    pub resources: Arc<ShardResources>,
}

/// These are the services and the budgets that a node's shards share.
pub struct ShardResources {
    pub(super) catalog: Arc<Catalog>,
    pub(super) log: Arc<NodeLog>,
    pub(super) mirror: Arc<Mirror>,
    pub(super) retention_queue: Arc<RetentionQueue>,
    pub(super) clock: Clock,
    /// Each I/O request of a dispatcher holds one of these permits while it runs.
    pub(super) io_turns: Semaphore,
    pub(super) memory: Arc<Memory>,
    groups: Mutex<HashMap<GroupId, Weak<GroupWide>>>,
}

impl ShardResources {
    pub fn new(
        catalog: Arc<Catalog>,
        log: Arc<NodeLog>,
        mirror: Arc<Mirror>,
        retention_queue: Arc<RetentionQueue>,
    ) -> Self {
        Self {
            catalog,
            log,
            mirror,
            retention_queue,
            clock: Clock::new(),
            io_turns: Semaphore::new(IO_AT_ONCE),
            memory: Arc::default(),
            groups: Mutex::default(),
        }
    }

    /// Returns the state that the node's dispatchers of one group share.
    pub(super) fn group_wide(&self, group_id: GroupId) -> Arc<GroupWide> {
        let mut groups = self.groups.lock();
        // Dropping the unused ones just before the map would grow costs little on average.
        if groups.len() == groups.capacity() {
            groups.retain(|_, group| group.strong_count() > 0);
        }
        let group = groups.get(&group_id).and_then(Weak::upgrade).unwrap_or_default();
        groups.insert(group_id, Arc::downgrade(&group));
        group
    }
}
