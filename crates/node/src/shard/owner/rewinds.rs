//! Finds partitions that have gone backwards under a cursor or a table, as after a restore from a backup.
//!
//! That must be seen at the claim. Once the log has grown again, nothing shows that its offsets are of other records.

use foldhash::HashMap;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use weirgate_ids::Offset;

use super::Owner;
use crate::partition_key::PartitionKey;
use crate::shard::manifests::{ManifestKey, Manifests};
use crate::shard::partitions::Partitions;
use crate::shard::resources::ShardResources;

const PARTITIONS_AT_ONCE: usize = 16;

/// This is a partition that ends before one of its consumers.
pub struct Rewind {
    partition: PartitionKey,
    end: Offset,
}

pub type Rewinds = BoxStream<'static, Rewind>;

/// Compares the furthest cursor and each table of every partition with that partition's end.
pub fn find(resources: &ShardResources, partitions: &Partitions, manifests: &Manifests) -> Rewinds {
    let mut reached = Vec::from_iter(partitions.furthest());
    for def in resources.catalog.tables_where(|_| true) {
        for (index, position) in manifests.positions(def.id()) {
            reached.push((PartitionKey::new(def.stream_id(), index), position));
        }
    }
    reached.retain(|(_, offset)| *offset > 0);
    if reached.is_empty() {
        return stream::empty().boxed();
    }
    let log = resources.log.engine.clone();
    let checks = async move {
        let streams = log.streams().await.unwrap_or_default();
        let streams: HashMap<_, _> = streams.into_iter().map(|stream| (stream.id, stream)).collect();
        stream::iter(reached).map(move |(key, offset)| {
            let log = log.clone();
            let partition = streams.get(&key.stream_id).map(|stream| stream.partition(key.index));
            async move {
                let end = log.bounds_for(&partition?, offset).await.ok()?.end;
                (end < offset).then_some(Rewind { partition: key, end })
            }
        })
    };
    stream::once(checks).flatten().buffer_unordered(PARTITIONS_AT_ONCE).filter_map(std::future::ready).fuse().boxed()
}

impl Owner {
    /// Marks the cursors and tables that are past the partition's end, so that only a seek moves them again.
    pub(super) fn stop_consumers_beyond(&mut self, Rewind { partition, end }: Rewind) {
        self.partitions.stop_beyond(partition, end);
        for def in self.resources.catalog.tables_where(|def| def.stream_id() == partition.stream_id) {
            self.manifests.stop_beyond(ManifestKey { table: def.id(), partition: partition.index }, end);
        }
    }
}
