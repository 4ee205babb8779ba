//! The key by which a node's maps know a partition.

use weirgate_log::{PartitionId, StreamId};

/// This names a partition. Unlike a [`PartitionId`] it lacks the stream's name, so it is cheap to copy and compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PartitionKey {
    pub stream_id: StreamId,
    pub index: u32,
}

impl PartitionKey {
    pub fn new(stream_id: StreamId, index: u32) -> Self {
        Self { stream_id, index }
    }

    pub fn of(partition: &PartitionId) -> Self {
        Self::new(partition.stream_id, partition.index)
    }

    /// Returns the shard that has this partition's consumers. A stream's partitions go round the shards in turn.
    ///
    /// Stored state depends on this function, so it must never change.
    pub fn shard(self, shard_count: usize) -> usize {
        let shard_of_first_partition = (self.stream_id.0 % shard_count as u128) as usize;
        (shard_of_first_partition + self.index as usize) % shard_count
    }
}

#[test]
fn placement_is_pinned() {
    let shard_of = |index| PartitionKey::new(StreamId(u128::MAX - 4), index).shard(8);
    assert_eq!([0, 1, 5, u32::MAX].map(shard_of), [3, 4, 0, 2]);
}
