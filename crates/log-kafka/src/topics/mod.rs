//! Caches what is known of each topic, and presents it as a stream. `refresh` asks Kafka, and `changes` creates, alters
//! and deletes topics.

mod changes;
mod refresh;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use weirgate_log::{Compaction, Error, PartitionId, Result, StreamId, StreamInfo};

use self::refresh::RefreshLock;
use super::cluster::{Cluster, NeededRight, retry};
use super::ffi::{Right, TopicMetadata};
use super::topic_limits::TopicLimits;
use super::topic_settings::TopicSettings;

/// A call that a broker should answer at once gets this long.
pub const QUICK_TIMEOUT: Duration = Duration::from_secs(2);
/// A call that lists all of a cluster's topics or groups gets this long.
pub const LIST_TIMEOUT: Duration = Duration::from_secs(10);
/// A topic's description is used for this long before Kafka is asked again.
const DESCRIPTION_LIFETIME: Duration = Duration::from_millis(500);
/// The old description is used if a new one takes longer than this, so that one slow broker holds up nothing else.
const REFRESH_WAIT: Duration = Duration::from_millis(200);
/// A topic's id counts as deleted for this long. That does not last for ever, because the broker which reported that
/// the topic had been replaced may have been the one that was out of date.
const DELETED_FOR: Duration = Duration::from_secs(60);

/// Holds all that Kafka has said of one topic.
pub struct TopicDescription {
    pub info: StreamInfo,
    pub metadata: TopicMetadata,
    /// The settings are empty if they could not be read, as when the ACLs do not allow it.
    pub settings: Arc<TopicSettings>,
    settings_read_at: Instant,
}

impl TopicDescription {
    pub fn may_read_settings(&self) -> bool {
        self.metadata.rights.contains(&Right::RD_KAFKA_ACL_OPERATION_DESCRIBE_CONFIGS)
    }
}

/// Says what a client has learnt of a topic. If the topic is later created again or grown, that client is out of date.
#[derive(Clone, Copy)]
pub struct TopicVersion {
    pub id: StreamId,
    pub partition_count: u32,
}

/// Describes topics, from a cache where it can.
pub struct Topics {
    cluster: Arc<Cluster>,
    /// This has the latest description of each topic, by name. Take this lock before `last_ids` or `deleted`.
    cache: Mutex<HashMap<Arc<str>, CachedDescription>>,
    /// This has the id that each name last had, which shows when a topic has been created again.
    last_ids: Mutex<HashMap<String, u128>>,
    /// This has the ids of deleted topics, and when each deletion was found. A broker that is out of date may still
    /// report such a topic.
    deleted: Mutex<HashMap<u128, Instant>>,
    /// Callers that refresh one topic at the same time share the lock that is here under its name.
    refresh_locks: Mutex<HashMap<String, Weak<RefreshLock>>>,
}

struct CachedDescription {
    description: Arc<TopicDescription>,
    /// The description was stored at this time, or a refresh of it was last begun then.
    asked_at: Instant,
}

/// Says what the cache has for a topic.
enum CacheLookup {
    Missing,
    Usable(Arc<TopicDescription>),
    /// The description is too old, and it falls to this caller to refresh it.
    DueForRefresh(Arc<TopicDescription>),
}

impl Topics {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            cluster,
            cache: Mutex::default(),
            last_ids: Mutex::default(),
            deleted: Mutex::default(),
            refresh_locks: Mutex::default(),
        }
    }

    /// Describes a topic. The description is no more than a moment old, unless Kafka is slow to answer or unreachable.
    pub async fn get(self: &Arc<Self>, name: &str) -> Result<Arc<TopicDescription>> {
        let old = match self.look_up(name) {
            CacheLookup::Missing => return self.refresh(name).await,
            CacheLookup::Usable(description) => return Ok(description),
            CacheLookup::DueForRefresh(description) => description,
        };
        // The refresh has a task of its own, so that it goes on if this caller stops waiting for it.
        let topics = self.clone();
        let name = name.to_owned();
        let refresh = weirgate_tasks::spawn("describe a topic", async move { topics.refresh(&name).await });
        match tokio::time::timeout(REFRESH_WAIT, refresh).await {
            Ok(Ok(result)) if !matches!(result, Err(Error::Unreachable(_))) => result,
            _ => Ok(old),
        }
    }

    /// Looks a topic up in the cache. Only one caller in each [`DESCRIPTION_LIFETIME`] is told to refresh it.
    fn look_up(&self, name: &str) -> CacheLookup {
        let mut cache = self.cache.lock();
        let Some(cached) = cache.get_mut(name) else { return CacheLookup::Missing };
        if cached.asked_at.elapsed() <= DESCRIPTION_LIFETIME {
            return CacheLookup::Usable(cached.description.clone());
        }
        cached.asked_at = Instant::now();
        CacheLookup::DueForRefresh(cached.description.clone())
    }

    /// Describes a partition's topic. Fails if the name now belongs to another topic, or if there is no such partition.
    pub async fn get_for(self: &Arc<Self>, partition: &PartitionId) -> Result<Arc<TopicDescription>> {
        let description = self.get(&partition.stream).await?;
        let Err(error) = check_has_partition(&description, partition) else { return Ok(description) };
        if self.is_deleted(partition.stream_id) {
            return Err(error);
        }
        // The cached description may be from before the topic was created again or grown.
        let description = self.refresh(&partition.stream).await?;
        check_has_partition(&description, partition)?;
        Ok(description)
    }

    /// Returns how many partitions this partition's topic is known to have, without asking Kafka. The count always
    /// includes `partition` itself. Fails if the topic is known to have been deleted.
    pub fn partition_count(&self, partition: &PartitionId) -> Result<u32> {
        let cache = self.cache.lock();
        if self.is_deleted(partition.stream_id) {
            return Err(Error::NoSuchStream(partition.stream.to_string()));
        }
        let cached_count = cache.get(&partition.stream).map_or(0, |cached| cached.description.info.layout.partitions);
        Ok(cached_count.max(partition.index + 1))
    }

    /// Returns a topic's cached description, however old it is.
    fn cached(&self, name: &str) -> Option<Arc<TopicDescription>> {
        self.cache.lock().get(name).map(|cached| cached.description.clone())
    }

    /// Returns a topic's limits on what is written to it, by its cached settings and without asking Kafka.
    pub fn limits_of(&self, name: &str) -> TopicLimits {
        let settings = self.cache.lock().get(name).map(|cached| cached.description.settings.clone());
        TopicLimits::new(&settings.unwrap_or_default(), &self.cluster.settings)
    }

    /// Returns whether a topic is compacted, by its cached settings and without asking Kafka.
    pub fn compaction_of(&self, name: &str) -> Compaction {
        let Some(description) = self.cached(name) else { return Compaction::Unknown };
        let Some(policy) = description.settings.get("cleanup.policy") else { return Compaction::Unknown };
        if !policy.contains("compact") {
            return Compaction::Off;
        }
        let retention_ms = description.settings.get("delete.retention.ms").and_then(|text| text.parse::<u64>().ok());
        match retention_ms {
            Some(retention_ms) => Compaction::On { delete_retention: Duration::from_millis(retention_ms) },
            None => Compaction::Unknown,
        }
    }

    /// Returns true if this process has recently deleted the topic, or has found that another has taken its name.
    pub fn is_deleted(&self, stream: StreamId) -> bool {
        self.deleted.lock().get(&stream.0).is_some_and(|since| since.elapsed() < DELETED_FOR)
    }

    fn note_deleted(&self, id: u128) {
        let mut deleted = self.deleted.lock();
        deleted.retain(|_, since| since.elapsed() < DELETED_FOR);
        deleted.insert(id, Instant::now());
    }

    /// Asks how many brokers are up.
    pub async fn broker_count(&self) -> Result<usize> {
        let cluster = retry(|| self.cluster.quick.describe_cluster()).await;
        let cluster = cluster.map_err(|fault| self.cluster.explain(fault, NeededRight::Cluster("Describe")))?;
        Ok(cluster.broker_count)
    }
}

/// Fails unless `topic` is the very topic that `partition` is of, and has a partition with that index.
fn check_has_partition(topic: &TopicDescription, partition: &PartitionId) -> Result<()> {
    if topic.info.id != partition.stream_id {
        return Err(Error::NoSuchStream(partition.stream.to_string()));
    }
    let count = topic.info.layout.partitions;
    if partition.index >= count {
        return Err(Error::NoSuchPartition { stream: partition.stream.to_string(), index: partition.index, count });
    }
    Ok(())
}
