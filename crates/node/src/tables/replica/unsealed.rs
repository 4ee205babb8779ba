//! Bounds the memory of the rows that a node's tables have read and not yet stored, for each table and for all together.
//!
//! At half a limit, the largest consuming segment is sealed. At the limit, reading waits for segments to be stored.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Replica;
use crate::tables::definition::MAX_SEGMENT_BYTES;

/// One table's limit, which leaves room to read on while its largest segment is stored.
const TABLE_BYTES: u64 = 2 * MAX_SEGMENT_BYTES;

pub struct UnsealedBudget {
    limit: u64,
    /// Each table's rows keep this sum up to date.
    pub bytes: Arc<AtomicU64>,
    replicas: Mutex<Vec<Weak<Replica>>>,
}

impl UnsealedBudget {
    pub fn new(limit: u64) -> Self {
        Self { limit, bytes: Arc::default(), replicas: Mutex::default() }
    }

    pub fn add(&self, replica: &Arc<Replica>) {
        let mut replicas = self.replicas.lock();
        replicas.retain(|replica| replica.strong_count() > 0);
        replicas.push(Arc::downgrade(replica));
    }

    fn running_replicas(&self) -> Vec<Arc<Replica>> {
        self.replicas.lock().iter().filter_map(Weak::upgrade).filter(|replica| !replica.ended.is_cancelled()).collect()
    }
}

/// Seals the largest consuming segment of `replicas`, if those segments together have more than `limit` bytes.
fn seal_the_largest(replicas: &[Arc<Replica>], limit: u64) {
    let mut consuming = Vec::new();
    for replica in replicas {
        let partitions = replica.partitions();
        consuming.extend(
            partitions.iter().filter_map(|partition| {
                Some((replica.rows.consuming(partition.index)?.size, replica, partition.clone()))
            }),
        );
    }
    if consuming.iter().map(|(bytes, ..)| bytes).sum::<u64>() > limit
        && let Some((_, replica, partition)) = consuming.into_iter().max_by_key(|(bytes, ..)| *bytes)
    {
        replica.rows.close_before(partition.index, u64::MAX);
        partition.note_host_changed();
    }
}

impl Replica {
    pub(super) fn has_room_to_read(&self) -> bool {
        let budget = &self.context.resources.unsealed;
        self.rows.unsealed_bytes() < TABLE_BYTES && budget.bytes.load(Relaxed) < budget.limit
    }

    pub(super) fn seal_if_over_budget(self: &Arc<Self>) {
        if self.rows.unsealed_bytes() > TABLE_BYTES / 2 {
            seal_the_largest(std::slice::from_ref(self), TABLE_BYTES / 2);
        }
        let budget = &self.context.resources.unsealed;
        if budget.bytes.load(Relaxed) > budget.limit / 2 {
            seal_the_largest(&budget.running_replicas(), budget.limit / 2);
        }
    }
}
