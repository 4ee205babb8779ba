//! Wraps a client that fetches records, and replaces it when it can no longer be trusted.
//!
//! Such a client can have only one feed of each partition, and has one fetch in flight to each broker.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use weirgate_ids::Offset;
use weirgate_log::{Fetch, PartitionId, Result};

use super::cluster::{Cluster, NeededRight};
use super::ffi::{self, Client, ClientKind, ClientResult, Watermarks};
use super::partition::PartitionName;
use super::topics::{QUICK_TIMEOUT, TopicVersion};

/// Every consumer has these settings, whatever the user's say. It stores and commits no position, and if its offset is
/// out of range it reports an error instead of moving to another.
const FIXED_SETTINGS: [(&str, &str); 8] = [
    // The user's value is meant for writes, and librdkafka would refuse a size of fetch that is below it.
    ("message.max.bytes", "1000000"),
    ("isolation.level", "read_committed"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("auto.offset.reset", "error"),
    ("enable.partition.eof", "true"),
    ("check.crcs", "true"),
    ("fetch.error.backoff.ms", "100"),
];

/// A consumer has one of these locks for each partition, so that it never has two feeds of that partition.
type FeedLock = Arc<tokio::sync::Mutex<()>>;
/// Whoever holds this guard of a [`FeedLock`] may have the consumer's one feed of that partition.
pub type FeedPermit = OwnedMutexGuard<()>;

/// A `Consumer` starts feeds of any partitions, on a client that it replaces when need be.
pub struct Consumer {
    cluster: Arc<Cluster>,
    /// These are kept so that the client can be replaced. They win over [`FIXED_SETTINGS`].
    settings: Vec<(String, String)>,
    feed_locks: Mutex<HashMap<PartitionName, FeedLock>>,
    current: Mutex<CurrentClient>,
}

/// Holds the client on which new feeds start.
///
/// A client remembers the partitions and leader epochs of a deleted topic. So it is replaced when a topic that it has
/// read is created again under the same name.
struct CurrentClient {
    client: Arc<Client>,
    /// This has each topic's id and number of partitions as the client last learnt them, by the topic's name.
    known_topics: HashMap<Arc<str>, TopicVersion>,
}

/// A feed fetches one partition from some offset on. Dropping it stops the fetch without blocking the caller.
pub struct Feed {
    /// This is `None` only while the feed is being dropped.
    running: Option<RunningFeed>,
}

/// The order of these fields matters. The fetch must have stopped before the permit lets another one start.
struct RunningFeed {
    feed: ffi::Feed,
    _client: Arc<Client>,
    _permit: FeedPermit,
}

/// Holds what a feed has fetched, and what the broker said of the partition with it.
pub struct Fetched {
    pub fetch: Fetch,
    pub watermarks: Watermarks,
}

impl CurrentClient {
    fn new(cluster: &Cluster, settings: &[(String, String)]) -> Result<Self> {
        let own_settings = settings.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let all_settings = Vec::from_iter(FIXED_SETTINGS.into_iter().chain(own_settings));
        let client = cluster.new_client(ClientKind::Consumer, &all_settings)?;
        Ok(Self { client: Arc::new(client), known_topics: HashMap::default() })
    }
}

impl Consumer {
    pub fn new(cluster: &Arc<Cluster>, settings: &[(&str, &str)]) -> Result<Arc<Self>> {
        let settings: Vec<_> = settings.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let current = Mutex::new(CurrentClient::new(cluster, &settings)?);
        Ok(Arc::new(Self { cluster: cluster.clone(), settings, feed_locks: Mutex::default(), current }))
    }

    /// Returns the lock that must be taken before a feed of `partition` is started on this consumer.
    pub fn feed_lock(&self, partition: &PartitionId) -> FeedLock {
        let mut locks = self.feed_locks.lock();
        // Before the map would have to grow, remove the locks that no one holds or waits for.
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| Arc::strong_count(lock) > 1);
        }
        locks.entry(PartitionName::of(partition)).or_default().clone()
    }

    /// Starts to fetch `partition` from the offset `from`. Its topic now has `partition_count` partitions.
    ///
    /// `permit` must come from [`Self::feed_lock`] for the same partition. It is released once the feed has stopped.
    pub async fn start_feed(
        &self,
        permit: FeedPermit,
        partition: &PartitionId,
        partition_count: u32,
        from: Offset,
    ) -> Result<Feed> {
        let explain = |fault| self.cluster.explain(fault, NeededRight::Topic("Read", &partition.stream));
        let (client, known_count) = self.client_for(partition, partition_count)?;
        if partition.index >= known_count {
            client.refresh_metadata(Some(&partition.stream), QUICK_TIMEOUT).await.map_err(explain)?;
            self.set_known_count(partition, partition_count);
        }
        let feed = client.start_feed(&partition.stream, partition.index, from).map_err(explain)?;
        Ok(Feed { running: Some(RunningFeed { feed, _client: client, _permit: permit }) })
    }

    /// Returns the client for a new feed, and how many of the topic's partitions that client knows of.
    ///
    /// If the client knows an earlier topic of the same name, it is replaced first.
    fn client_for(&self, partition: &PartitionId, partition_count: u32) -> Result<(Arc<Client>, u32)> {
        let mut current = self.current.lock();
        let knows_other_topic =
            current.known_topics.get(&partition.stream).is_some_and(|known| known.id != partition.stream_id);
        if knows_other_topic {
            *current = CurrentClient::new(&self.cluster, &self.settings)?;
        }
        let version = TopicVersion { id: partition.stream_id, partition_count };
        let known_count = current.known_topics.entry(partition.stream.clone()).or_insert(version).partition_count;
        Ok((current.client.clone(), known_count))
    }

    /// Makes the next feed of this partition's topic begin by asking for the topic's metadata. Call it after a fault.
    pub fn refresh_before_next_feed(&self, partition: &PartitionId) {
        // A feed asks for metadata if its partition is beyond the known count, which is true of all at a count of 0.
        self.set_known_count(partition, 0);
    }

    /// Creates a new client for later feeds. Call it after a fetch that was never answered.
    ///
    /// Feeds that have begun keep the old client. If no new client can be created, the old one stays in use.
    pub fn replace_client(&self) {
        if let Ok(new) = CurrentClient::new(&self.cluster, &self.settings) {
            *self.current.lock() = new;
        }
    }

    /// Notes how many partitions the client knows this partition's topic to have, if it knows that very topic.
    fn set_known_count(&self, partition: &PartitionId, partition_count: u32) {
        let mut current = self.current.lock();
        if let Some(known) = current.known_topics.get_mut(&partition.stream)
            && known.id == partition.stream_id
        {
            known.partition_count = partition_count;
        }
    }
}

impl Feed {
    /// Waits for the next records, or for a gap, and returns about `max_bytes` at most. The wait is cancel-safe.
    pub async fn next(&mut self, max_bytes: usize) -> ClientResult<Fetched> {
        let feed = &mut self.running.as_mut().expect("it is taken only when dropped").feed;
        let filled = feed.filled();
        loop {
            if let Some(fetch) = feed.take(max_bytes)? {
                return Ok(Fetched { fetch, watermarks: feed.watermarks() });
            }
            filled.notified().await;
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        // Stopping a fetch blocks for a moment, so it is done on a thread that may block. With no runtime, it is done
        // on this thread, when the field is dropped.
        if tokio::runtime::Handle::try_current().is_ok() {
            let running = self.running.take();
            weirgate_tasks::spawn_blocking("stop a fetch", move || drop(running));
        }
    }
}
