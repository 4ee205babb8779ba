//! Copies groups' floors to Kafka consumer groups, for dashboards, for autoscalers, and for users who go back to a
//! plain Kafka consumer. Weirgate never takes its own position from them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use weirgate_api::Reason;
use weirgate_ids::{NodeId, Offset};
use weirgate_log::{PartitionId, SharedLog, StreamId};

use crate::catalog::{Catalog, GroupDef, GroupKey};
use crate::error::{Result, from_log};
use crate::node_log::NodeLog;
use crate::partition_key::PartitionKey;
use crate::tasks::Lifecycle;

const PAUSE_BETWEEN_WRITES: Duration = Duration::from_millis(500);
/// After a write has failed, the next write to the same target waits at least this long.
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// At most this many targets are written to at the same time.
const GROUPS_AT_ONCE: usize = 16;

/// A target is what one write goes to: one Kafka group's offsets in one stream.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct MirrorTarget {
    kafka_group: Arc<str>,
    stream: Arc<str>,
    stream_id: StreamId,
}

/// A floor is a group's lowest unfinished offset in one partition.
#[derive(Clone, Copy, PartialEq)]
pub struct Floor {
    pub offset: Offset,
    /// This is false if the floor is only being written again, so that Kafka does not forget it. Such a floor never
    /// lowers the offset of a Kafka group that the user named, because a Kafka consumer may have taken that group over
    /// and moved on.
    pub has_moved: bool,
}

/// These are the floors for one target, keyed by partition.
type Floors = BTreeMap<u32, Floor>;

struct WriteFailure {
    at: Instant,
    cause: String,
}

/// This is the service that writes the floors of this node's shards to Kafka. On the embedded log it does nothing.
pub struct Mirror {
    /// The cluster's name is part of the default names of the Kafka groups.
    cluster: String,
    node: NodeId,
    catalog: Arc<Catalog>,
    log: Arc<NodeLog>,
    lifecycle: Lifecycle,
    /// A floor stays here until it has been written, or until a newer floor replaces it.
    unsent: Mutex<BTreeMap<MirrorTarget, Floors>>,
    /// The last failure of each target is kept until a write to that target succeeds.
    failures: Mutex<BTreeMap<MirrorTarget, WriteFailure>>,
    /// This lock is held through each write, so that an older floor never lands after a newer one.
    writing: tokio::sync::Mutex<()>,
    /// This wakes the task that writes the floors.
    has_unsent: Notify,
}

impl MirrorTarget {
    fn new(kafka_group: &Arc<str>, partition: &PartitionId) -> Self {
        Self { kafka_group: kafka_group.clone(), stream: partition.stream.clone(), stream_id: partition.stream_id }
    }
}

impl Mirror {
    pub fn new(cluster: &str, node: NodeId, catalog: Arc<Catalog>, log: Arc<NodeLog>, lifecycle: Lifecycle) -> Self {
        Self {
            cluster: cluster.into(),
            node,
            catalog,
            log,
            lifecycle,
            unsent: Mutex::default(),
            failures: Mutex::default(),
            writing: Default::default(),
            has_unsent: Notify::new(),
        }
    }

    /// Returns true if the log has consumer groups to mirror to, as Kafka does.
    pub fn is_on(&self) -> bool {
        self.log.engine.shared().is_some()
    }

    /// Returns the Kafka group that a group is mirrored to, if the log has such groups.
    pub fn kafka_group_of(&self, key: &GroupKey, def: &GroupDef) -> Option<String> {
        self.is_on().then(|| def.kafka_group(&self.cluster, &key.name))
    }

    /// Finds the group of a stream that is mirrored to `kafka_group`.
    pub fn group_mirrored_to(&self, stream_id: StreamId, kafka_group: &str) -> Option<(GroupKey, Arc<GroupDef>)> {
        let is_mirrored_there = |key: &GroupKey, def: &GroupDef| {
            key.stream_id == stream_id && def.kafka_group(&self.cluster, &key.name) == kafka_group
        };
        self.catalog.groups_where(is_mirrored_there).pop()
    }

    /// Returns why the last write to a Kafka group for this partition's stream failed, unless one has succeeded since.
    pub fn failure(&self, kafka_group: &Arc<str>, partition: &PartitionId) -> Option<String> {
        self.failures.lock().get(&MirrorTarget::new(kafka_group, partition)).map(|failure| failure.cause.clone())
    }

    /// Queues a floor, in place of any floor that is still unsent for that partition.
    pub fn push(&self, kafka_group: &Arc<str>, partition: &PartitionId, floor: Floor) {
        let mut unsent = self.unsent.lock();
        let floors = unsent.entry(MirrorTarget::new(kafka_group, partition)).or_default();
        let replaces_a_move = floors.get(&partition.index).is_some_and(|earlier| earlier.has_moved);
        floors.insert(partition.index, Floor { offset: floor.offset, has_moved: floor.has_moved || replaces_a_move });
        self.has_unsent.notify_one();
    }

    /// Starts the task that writes the floors.
    pub fn start(self: &Arc<Self>) {
        let mirror = self.clone();
        self.lifecycle.spawn("mirror floors", async move {
            loop {
                mirror.has_unsent.notified().await;
                mirror.flush().await;
                tokio::time::sleep(PAUSE_BETWEEN_WRITES).await;
            }
        });
    }

    /// Tries once to write all floors that are unsent.
    pub async fn flush(&self) {
        let Some(kafka) = self.log.engine.shared() else { return };
        let _one_at_a_time = self.writing.lock().await;
        let unsent = self.unsent.lock().clone();
        let send = |(target, floors)| self.send(kafka, target, floors);
        futures::stream::iter(unsent).for_each_concurrent(GROUPS_AT_ONCE, send).await;
    }

    /// Writes one target's floors, unless its last write has only just failed, and keeps track of what is still unsent.
    /// Of several failures in a row, only the first is logged.
    async fn send(&self, kafka: &dyn SharedLog, target: MirrorTarget, floors: Floors) {
        let has_just_failed = self.failures.lock().get(&target).is_some_and(|last| last.at.elapsed() < RETRY_AFTER);
        if has_just_failed {
            // The floors stay unsent, so the task must look at them again after its pause.
            self.has_unsent.notify_one();
            return;
        }
        match self.write(kafka, &target, &floors).await {
            Err(error) if error.reason() != Reason::NoSuchStream => {
                let failure = WriteFailure { at: Instant::now(), cause: error.to_string() };
                let earlier = self.failures.lock().insert(target.clone(), failure);
                if earlier.is_none() {
                    let group = &target.kafka_group;
                    tracing::warn!("work goes on, but its progress cannot be mirrored to Kafka group {group}: {error}");
                }
                self.has_unsent.notify_one();
            }
            // The floors of a stream that is gone are dropped, as if they had been written.
            _ => {
                self.failures.lock().remove(&target);
                self.forget_sent(target, &floors);
            }
        }
    }

    /// Drops the floors that were sent, and keeps those that have changed meanwhile.
    fn forget_sent(&self, target: MirrorTarget, sent: &Floors) {
        let mut unsent = self.unsent.lock();
        let Some(floors) = unsent.get_mut(&target) else { return };
        floors.retain(|index, floor| sent.get(index) != Some(floor));
        if floors.is_empty() {
            unsent.remove(&target);
        }
    }

    /// Commits these floors as the offsets of the target's Kafka group, leaving out each that must not be written.
    async fn write(&self, kafka: &dyn SharedLog, target: &MirrorTarget, floors: &Floors) -> Result<()> {
        let stream = self.log.stream(&target.stream).await?;
        // The floors mean nothing once another stream has taken the name, or no group is mirrored there any more.
        if stream.id != target.stream_id {
            return Ok(());
        }
        let Some((_, def)) = self.group_mirrored_to(stream.id, &target.kafka_group) else { return Ok(()) };
        let mut committed = BTreeMap::new();
        let is_named_by_user = def.settings.kafka_group.is_some();
        if is_named_by_user && floors.values().any(|floor| !floor.has_moved) {
            committed = kafka.offsets_of(&target.kafka_group, &stream).await.map_err(from_log)?;
        }
        let mut offsets = BTreeMap::new();
        for (index, floor) in floors {
            let would_undo_a_consumer = !floor.has_moved && committed.get(index) > Some(&floor.offset);
            if self.should_write(PartitionKey::new(stream.id, *index)) && !would_undo_a_consumer {
                offsets.insert(*index, floor.offset);
            }
        }
        if offsets.is_empty() {
            return Ok(());
        }
        kafka.commit_offsets(&target.kafka_group, &target.stream, &offsets).await.map_err(from_log)
    }

    /// Returns true if this node should write the floor of `partition`.
    ///
    /// It should not once the partition's shard has moved, because the new owner writes for itself. But a node that is
    /// stopping still writes its last floors.
    fn should_write(&self, partition: PartitionKey) -> bool {
        let shard = partition.shard(self.catalog.shards() as usize);
        self.lifecycle.is_stopping() || self.catalog.roster().is_owner(self.node, shard)
    }

    /// Deletes the Kafka group of a group that has been deleted. If it were left, it would show a growing lag, and hold
    /// truncation back.
    ///
    /// A Kafka group that the user named is theirs, and is kept.
    pub async fn delete_kafka_group(&self, key: &GroupKey, def: &GroupDef) {
        let Some(kafka) = self.log.engine.shared() else { return };
        let is_named_by_user = def.settings.kafka_group.is_some();
        if is_named_by_user {
            return;
        }
        let kafka_group = def.kafka_group(&self.cluster, &key.name);
        let _no_write_under_way = self.writing.lock().await;
        if let Err(error) = kafka.delete_group(&kafka_group).await {
            tracing::warn!("Kafka group {kafka_group} is left until its offsets expire: {error}");
        }
    }
}
