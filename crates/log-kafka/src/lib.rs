//! The Kafka engine serves the user's own topics as streams. It reads only committed records. Start at [`Kafka`].
//!
//! librdkafka keeps one fetch in flight for each broker, and everything else on that connection waits behind it. So
//! each kind of work has clients of its own: following the ends of partitions (*tails*), reading earlier records
//! (*backlogs*), reading and writing the journal, quick admin calls, and slow ones.

mod acls;
mod backlog;
mod cluster;
mod consumer;
mod consumer_groups;
mod coordinators;
mod ends;
mod ffi;
mod journal_topic;
mod new_topic;
mod partition;
mod reading;
mod settings;
mod share_groups;
mod shared_log;
#[cfg(test)]
mod tests;
mod topic_limits;
mod topic_settings;
mod topics;
mod writing;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use async_trait::async_trait;
use futures::FutureExt;
use rdkafka::bindings::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_OFFSET_OUT_OF_RANGE;
use weirgate_ids::Offset;
use weirgate_log::*;
use weirgate_record::Chunk;

use self::cluster::{ClientSettings, Cluster, NeededRight, retry};
use self::coordinators::Coordinators;
use self::ends::{Ends, Wants};
use self::ffi::{CreateMode, PartitionOffset};
use self::partition::ExpiringBefore;
use self::reading::{Extent, Reading};
pub use self::settings::{GivenSettings, RegistryProperties, Settings, properties};
use self::share_groups::ShareGroups;
use self::topics::{LIST_TIMEOUT, TopicDescription, Topics};
use self::writing::Writing;

/// The journal is read from its leaders and not from a nearby replica, because a node must see its own writes and a
/// replica may not have them yet.
const JOURNAL_READ_SETTINGS: &[(&str, &str)] = &[("client.rack", "")];
/// A commit to the journal is sent at once, without waiting for others to share its batch.
const JOURNAL_WRITE_SETTINGS: &[(&str, &str)] =
    &[("linger.ms", "0"), ("message.max.bytes", "1000000"), ("delivery.timeout.ms", "30000")];
/// The journal's files are larger than on the embedded log, because Kafka keeps each open and is slow to delete them.
const JOURNAL_FILE_BYTES: u64 = 16 << 20;
/// When all streams are listed, one call describes this many topics.
const TOPICS_PER_CALL: usize = 500;
/// The result of [`Kafka::expiring_before`] is used for at most this long.
const MAX_EXPIRING_LIFETIME: Duration = Duration::from_secs(600);

/// Implements [`Log`] and [`SharedLog`] on a Kafka cluster.
pub struct Kafka {
    cluster: Arc<Cluster>,
    topics: Arc<Topics>,
    ends: Arc<Ends>,
    coordinators: Coordinators,
    share_groups: ShareGroups,
    user_reading: Arc<Reading>,
    internal_reading: Arc<Reading>,
    user_writing: Arc<Writing>,
    internal_writing: Arc<Writing>,
    /// If this is false, the user's topics are never changed, truncated or deleted.
    manages_topics: bool,
}

/// Returns true for a topic that is not one of the user's streams, such as weirgate's journal.
fn is_internal(topic: &str) -> bool {
    topic.starts_with("__")
}

/// Returns `settings` with a `client.id` that only the journal's clients use, so that a quota on the user's records
/// does not delay heartbeats.
fn with_journal_client_id(cluster: &Cluster, settings: &[(&'static str, &str)]) -> ClientSettings {
    let id = format!("{}-journal", cluster.settings.get("client.id").unwrap_or("weirgate"));
    settings.iter().map(|(name, value)| (*name, (*value).to_owned())).chain([("client.id", id)]).collect()
}

impl Kafka {
    /// Connects to the cluster, and fails if no broker answers.
    ///
    /// Unless `manages_topics` is true, the log refuses to change, truncate or delete any of the user's topics.
    pub async fn connect(settings: Settings, manages_topics: bool) -> Result<Self> {
        let cluster = Cluster::connect(settings).await?;
        let topics = Arc::new(Topics::new(cluster.clone()));
        let ends = Arc::new(Ends::new(cluster.clone(), topics.clone()));
        let journal_read_settings = with_journal_client_id(&cluster, JOURNAL_READ_SETTINGS);
        let journal_write_settings = with_journal_client_id(&cluster, JOURNAL_WRITE_SETTINGS);
        Ok(Self {
            user_reading: Reading::start(&cluster, &topics, &ends, Vec::new()),
            internal_reading: Reading::start(&cluster, &topics, &ends, journal_read_settings),
            user_writing: Arc::new(Writing::for_users(&cluster)),
            internal_writing: Arc::new(Writing::for_journal(&cluster, journal_write_settings)),
            coordinators: Coordinators::new(cluster.clone()),
            share_groups: ShareGroups::default(),
            cluster,
            topics,
            ends,
            manages_topics,
        })
    }

    fn reading(&self, partition: &PartitionId) -> &Arc<Reading> {
        if is_internal(&partition.stream) { &self.internal_reading } else { &self.user_reading }
    }

    fn writing(&self, partition: &PartitionId) -> &Arc<Writing> {
        if is_internal(&partition.stream) { &self.internal_writing } else { &self.user_writing }
    }

    /// Waits until the leader of each of a stream's partitions answers for it.
    async fn wait_for_leaders(&self, stream: &StreamInfo) -> Result<()> {
        let measure = |partition| async move { self.ends.measure(&partition, Wants::BOUNDS).await };
        futures::future::try_join_all(stream.partitions().map(measure)).await?;
        Ok(())
    }

    /// Returns the offset before which a partition's records are past four fifths of `max_age_ms`, or `end` if all are.
    ///
    /// That offset moves slowly, so an answer is used again for a hundredth of the age limit, or ten minutes at most.
    async fn expiring_before(&self, id: &PartitionId, max_age_ms: u64, end: Offset) -> Result<Offset> {
        let partition = self.reading(id).partition(id);
        let lifetime = Duration::from_millis(max_age_ms / 100).min(MAX_EXPIRING_LIFETIME);
        let cached = partition.state.lock().expiring_before;
        if let Some(cached) = cached
            && cached.asked_at.elapsed() < lifetime
        {
            return Ok(cached.offset);
        }
        let now_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let expiring_age_ms = max_age_ms - max_age_ms / 5;
        let timestamp = now_ms.saturating_sub(expiring_age_ms) as i64;
        let offset = self.ends.offset_at(id, timestamp).await?.unwrap_or(end);
        partition.state.lock().expiring_before = Some(ExpiringBefore { offset, asked_at: Instant::now() });
        Ok(offset)
    }
}

#[async_trait]
impl Log for Kafka {
    async fn create_stream(&self, name: &str, layout: StreamLayout) -> Result<StreamInfo> {
        let file_size = if is_internal(name) { JOURNAL_FILE_BYTES } else { layout.file_size };
        self.topics.create(name, StreamLayout { file_size, ..layout }, CreateMode::Create).await?;
        let has_settings_if_allowed =
            |topic: &TopicDescription| !topic.settings.is_empty() || !topic.may_read_settings();
        let topic = self.topics.wait_until(name, has_settings_if_allowed).await?;
        self.wait_for_leaders(&topic.info).await?;
        Ok(topic.info.clone())
    }

    async fn stream(&self, name: &str) -> Result<StreamInfo> {
        Ok(self.topics.get(name).await?.info.clone())
    }

    async fn fresh_stream(&self, name: &str) -> Result<StreamInfo> {
        Ok(self.topics.refresh(name).await?.info.clone())
    }

    async fn streams(&self) -> Result<Vec<StreamInfo>> {
        let names = retry(|| self.cluster.quick.refresh_metadata(None, LIST_TIMEOUT)).await;
        let mut names = names.map_err(|fault| self.cluster.explain(fault, NeededRight::Cluster("Describe")))?;
        names.sort_unstable();
        let mut streams = Vec::new();
        for batch in names.chunks(TOPICS_PER_CALL) {
            let found = self.topics.refresh_all(&Vec::from_iter(batch.iter().map(String::as_str))).await?;
            // A topic that cannot be described, such as one that was deleted meanwhile, is left out.
            streams.extend(found.into_iter().flatten().map(|topic| topic.info.clone()));
        }
        Ok(streams)
    }

    async fn alter_stream(&self, name: &str, layout: StreamLayout) -> Result<StreamInfo> {
        self.check_may_change(name)?;
        let topic = self.topics.alter(name, layout).await?;
        self.wait_for_leaders(&topic.info).await?;
        Ok(topic.info.clone())
    }

    async fn delete_stream(&self, name: &str) -> Result<()> {
        self.check_may_change(name)?;
        self.topics.delete(name).await
    }

    fn append(&self, id: &PartitionId, chunks: Vec<Chunk>) -> Appending {
        let limits = self.topics.limits_of(&id.stream);
        let queued = match self.topics.partition_count(id) {
            Ok(partition_count) => self.writing(id).append(id, partition_count, &limits, chunks),
            Err(error) => Err(error),
        };
        let partition = self.reading(id).partition(id);
        async move {
            let last_offset = queued?.await?;
            let mut state = partition.state.lock();
            state.appended_end = state.appended_end.max(last_offset + 1);
            Ok(last_offset)
        }
        .boxed()
    }

    async fn read(&self, partition: &PartitionId, from: Offset, max_bytes: usize) -> Result<Fetch> {
        self.reading(partition).read(partition, from, max_bytes).await
    }

    async fn bounds(&self, id: &PartitionId) -> Result<Bounds> {
        self.bounds_for(id, 0).await
    }

    async fn bounds_for(&self, id: &PartitionId, reached: Offset) -> Result<Bounds> {
        let reading = self.reading(id);
        let partition = reading.partition(id);
        Ok(reading.measure_for(&partition, Wants::BOUNDS, reached).await?.bounds)
    }

    async fn usage(&self, partition: &PartitionId, freshness: Freshness) -> Result<Usage> {
        let Extent { bounds, written_end, is_cached } = self.reading(partition).extent(partition, freshness).await?;
        let max_age = self.topics.get_for(partition).await?.info.layout.max_age;
        let wants_expiring = matches!(freshness, Freshness::Exact | Freshness::Flowing);
        let expiring_before = match max_age {
            Some(max_age_ms) if wants_expiring => self.expiring_before(partition, max_age_ms, bounds.end).await?,
            _ => 0,
        };
        let mut usage = Usage { bounds, expiring_before: expiring_before.min(bounds.end), ..Usage::default() };
        // Only a new measurement shows that a transaction holds back what is written past the end. In a cached answer,
        // those offsets may just not have been fetched yet.
        let offsets_past_end = written_end.saturating_sub(bounds.end);
        if is_cached {
            usage.unseen = offsets_past_end;
        } else {
            usage.uncommitted = offsets_past_end;
        }
        Ok(usage)
    }

    async fn offset_at(&self, partition: &PartitionId, timestamp: i64) -> Result<Offset> {
        let Bounds { start, end } = self.bounds(partition).await?;
        Ok(self.ends.offset_at(partition, timestamp).await?.unwrap_or(end).max(start))
    }

    async fn trim(&self, partition: &PartitionId, start: Offset) -> Result<()> {
        let bounds = self.bounds(partition).await?;
        if start <= bounds.start {
            return Ok(());
        }
        self.check_may_change(&partition.stream)?;
        // The request names the topic but not its id, so check that the name still belongs to this stream.
        self.topics.refresh(&partition.stream).await?;
        self.topics.get_for(partition).await?;
        let new_start = PartitionOffset { topic: &partition.stream, partition: partition.index, offset: start as i64 };
        let trimmed = retry(|| self.cluster.admin.delete_records(new_start)).await;
        trimmed.map_err(|fault| match fault.code {
            RD_KAFKA_RESP_ERR_OFFSET_OUT_OF_RANGE => Error::PastEnd { partition: partition.clone(), end: bounds.end },
            _ => self.cluster.explain(fault, NeededRight::Topic("Delete", &partition.stream)),
        })?;
        // Measure again, so that the bounds which are kept for reads have the new start.
        self.bounds(partition).await?;
        Ok(())
    }

    fn watch(&self, partition: &PartitionId, watcher: Weak<dyn Watcher>) -> Result<()> {
        self.reading(partition).watch(partition, watcher);
        Ok(())
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { has_many_nodes: true, has_other_clients: true, applies_limits: true, is_remote: true }
    }

    fn shared(&self) -> Option<&dyn SharedLog> {
        Some(self)
    }
}
