//! Bounds the memory of the rows that have been read and not yet stored. One limit applies to each table, and another
//! to all of a node's tables together.
//!
//! Above half a limit, the largest *consuming* segment, which is one that still takes new rows, is sealed. At the
//! limit, reading waits until segments have been stored.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use weirgate_ids::Offset;

use super::{PartitionHandle, Replica};
use crate::tables::definition::MAX_SEGMENT_BYTES;

/// The limit for one table leaves it room to go on reading while a segment of the largest size is being stored.
const TABLE_LIMIT_BYTES: u64 = 2 * MAX_SEGMENT_BYTES;

/// Counts the unsealed rows of all the node's tables against their common limit.
pub struct UnsealedBudget {
    limit_bytes: u64,
    /// The size of all those rows. Each table's `Rows` keeps its own share of this sum up to date.
    pub used_bytes: Arc<AtomicU64>,
    /// The replicas that share the budget. They are `Weak`, because each replica's context owns the budget.
    replicas: Mutex<Vec<Weak<Replica>>>,
}

impl UnsealedBudget {
    pub fn new(limit_bytes: u64) -> Self {
        Self { limit_bytes, used_bytes: Arc::default(), replicas: Mutex::default() }
    }

    /// Adds a replica to those whose segments may be sealed to make room, and forgets any that have been dropped.
    pub fn add(&self, replica: &Arc<Replica>) {
        let mut replicas = self.replicas.lock();
        replicas.retain(|replica| replica.strong_count() > 0);
        replicas.push(Arc::downgrade(replica));
    }

    fn running_replicas(&self) -> Vec<Arc<Replica>> {
        self.replicas.lock().iter().filter_map(Weak::upgrade).filter(|replica| !replica.ended.is_cancelled()).collect()
    }
}

/// Describes the segment of one partition that still takes new rows.
struct ConsumingSegment<'a> {
    replica: &'a Arc<Replica>,
    partition: Arc<PartitionHandle>,
    bytes: u64,
}

/// Begins to seal the largest consuming segment of `replicas`, if those segments together exceed `threshold_bytes`.
/// Segments that are closed already are not counted, because they are about to be stored anyway.
fn seal_the_largest(replicas: &[Arc<Replica>], threshold_bytes: u64) {
    let mut segments = Vec::new();
    for replica in replicas {
        for partition in replica.partitions().iter() {
            if let Some(consuming) = replica.rows.consuming(partition.index) {
                segments.push(ConsumingSegment { replica, partition: partition.clone(), bytes: consuming.size });
            }
        }
    }
    let total_bytes: u64 = segments.iter().map(|segment| segment.bytes).sum();
    if total_bytes > threshold_bytes
        && let Some(largest) = segments.into_iter().max_by_key(|segment| segment.bytes)
    {
        largest.replica.rows.close_before(largest.partition.index, Offset::MAX);
        // This wakes the partition's task, which stores the closed segment.
        largest.partition.note_host_changed();
    }
}

impl Replica {
    /// Returns true if both this table and the node are below their limits.
    pub(super) fn has_room_to_read(&self) -> bool {
        let budget = &self.context.resources.unsealed;
        self.rows.unsealed_bytes() < TABLE_LIMIT_BYTES && budget.used_bytes.load(Relaxed) < budget.limit_bytes
    }

    /// Makes room if this table, or the node, is above half its limit. For the node's limit, the segment that is sealed
    /// may be another table's.
    pub(super) fn seal_if_over_budget(self: &Arc<Self>) {
        let table_threshold_bytes = TABLE_LIMIT_BYTES / 2;
        if self.rows.unsealed_bytes() > table_threshold_bytes {
            seal_the_largest(std::slice::from_ref(self), table_threshold_bytes);
        }
        let budget = &self.context.resources.unsealed;
        let node_threshold_bytes = budget.limit_bytes / 2;
        if budget.used_bytes.load(Relaxed) > node_threshold_bytes {
            seal_the_largest(&budget.running_replicas(), node_threshold_bytes);
        }
    }
}
