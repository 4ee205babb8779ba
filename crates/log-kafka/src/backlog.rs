//! Reads records that are behind a partition's tail.
//!
//! After a read, its feed is kept for a moment and goes on fetching. So a read that starts where another one stopped
//! finds its records already fetched.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR__TIMED_OUT;
use tokio::sync::Semaphore;
use weirgate_ids::Offset;
use weirgate_log::{PartitionId, Result};

use super::cluster::{ClientSettings, Cluster};
use super::consumer::{Consumer, Feed, Fetched};
use super::ffi::{ClientResult, Fault};

/// A consumer can have only one feed of a partition, so one partition can be read at this many offsets at once.
const MAX_CONSUMERS: usize = 4;
/// At most this many feeds are being read, and at most as many again are idle. Each holds up to two fetches in memory.
const MAX_FEEDS: usize = 16;
/// A feed that has been idle for this long is stopped by the next [`Backlog::stop_idle_feeds`].
const IDLE_FEED_LIFETIME: Duration = Duration::from_secs(1);
/// A read fails if its feed brings nothing for this long.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
/// A read that finds every consumer busy with its partition tries again after this long.
const BUSY_RETRY_PAUSE: Duration = Duration::from_millis(1);
/// librdkafka also limits its queue by a count of records. That limit is worked out for records of this size.
const ASSUMED_RECORD_BYTES: usize = 128;

/// A `Backlog` is a pool of consumers that have the same fetch settings, together with their idle feeds.
pub struct Backlog {
    cluster: Arc<Cluster>,
    settings: ClientSettings,
    /// Each consumer is created when it is first needed.
    consumers: Mutex<Vec<Arc<Consumer>>>,
    /// The feed that has been idle for longest comes first.
    idle_feeds: Mutex<Vec<IdleFeed>>,
    /// Each read holds one of these permits, which limits how many feeds are being read.
    read_permits: Semaphore,
}

/// Says what a read of a backlog is to fetch.
#[derive(Clone, Copy)]
pub struct BacklogRead<'a> {
    pub partition: &'a PartitionId,
    /// The partition's topic now has this many partitions.
    pub partition_count: u32,
    /// The read starts at this offset, which must be before `end`.
    pub from: Offset,
    /// The partition is known to have reached this offset.
    pub end: Offset,
    pub max_bytes: usize,
}

/// An idle feed waits for a read of `partition` that starts at the offset `next`.
struct IdleFeed {
    partition: PartitionId,
    next: Offset,
    idle_since: Instant,
    consumer: Arc<Consumer>,
    feed: Feed,
}

impl Backlog {
    /// Makes a pool for reads of about `read_bytes`, in which a broker waits for up to `fetch_wait` to fill a fetch.
    pub fn new(
        cluster: &Arc<Cluster>,
        read_bytes: usize,
        fetch_wait: Duration,
        extra_settings: &ClientSettings,
    ) -> Self {
        let mut settings = vec![
            // A fetch ends with part of a batch, which is sent in vain. The larger the fetch, the less that matters.
            ("max.partition.fetch.bytes", (2 * read_bytes).to_string()),
            ("queued.max.messages.kbytes", (read_bytes / 1024).to_string()),
            ("queued.min.messages", (read_bytes / ASSUMED_RECORD_BYTES).to_string()),
            ("fetch.queue.backoff.ms", "1".into()),
            ("fetch.wait.max.ms", fetch_wait.as_millis().to_string()),
        ];
        settings.extend(extra_settings.iter().cloned());
        Self {
            cluster: cluster.clone(),
            settings,
            consumers: Mutex::default(),
            idle_feeds: Mutex::default(),
            read_permits: Semaphore::new(MAX_FEEDS),
        }
    }

    /// Fetches the next records of a partition.
    ///
    /// The outer error means that no feed could be started. The inner error is Kafka's answer to the fetch, or a
    /// timeout.
    pub async fn read(&self, request: BacklogRead<'_>) -> Result<ClientResult<Fetched>> {
        let _permit = self.read_permits.acquire().await;
        let (consumer, mut feed) = self.find_or_start_feed(request).await?;
        let result = match tokio::time::timeout(READ_TIMEOUT, feed.next(request.max_bytes)).await {
            Ok(result) => result,
            Err(_) => {
                consumer.replace_client();
                Err(Fault::of(RD_KAFKA_RESP_ERR__TIMED_OUT))
            }
        };
        match &result {
            Ok(fetched) if fetched.fetch.next < request.end => {
                let partition = request.partition.clone();
                let next = fetched.fetch.next;
                self.keep_idle(IdleFeed { partition, next, idle_since: Instant::now(), consumer, feed });
            }
            Ok(_) => {}
            Err(_) => consumer.refresh_before_next_feed(request.partition),
        }
        Ok(result)
    }

    /// Returns a feed that is at the read's offset, with its consumer. That is an idle feed if there is one, and
    /// otherwise a new one on the first consumer that has no feed of the partition.
    async fn find_or_start_feed(&self, request: BacklogRead<'_>) -> Result<(Arc<Consumer>, Feed)> {
        let BacklogRead { partition, partition_count, from, .. } = request;
        loop {
            if let Some(idle) = self.take_idle(|idle| idle.partition == *partition && idle.next == from) {
                return Ok((idle.consumer, idle.feed));
            }
            for index in 0..MAX_CONSUMERS {
                let consumer = self.consumer(index)?;
                if let Ok(permit) = consumer.feed_lock(partition).try_lock_owned() {
                    let feed = consumer.start_feed(permit, partition, partition_count, from).await?;
                    return Ok((consumer, feed));
                }
            }
            self.stop_oldest_idle_feed_of(partition);
            tokio::time::sleep(BUSY_RETRY_PAUSE).await;
        }
    }

    /// Keeps a feed for a later read. If that makes too many idle feeds, stops the oldest.
    fn keep_idle(&self, feed: IdleFeed) {
        let mut idle_feeds = self.idle_feeds.lock();
        idle_feeds.push(feed);
        if idle_feeds.len() > MAX_FEEDS {
            idle_feeds.remove(0);
        }
    }

    /// Removes and returns the oldest idle feed that `is_wanted` accepts.
    fn take_idle(&self, is_wanted: impl Fn(&IdleFeed) -> bool) -> Option<IdleFeed> {
        let mut idle_feeds = self.idle_feeds.lock();
        let at = idle_feeds.iter().position(is_wanted)?;
        Some(idle_feeds.remove(at))
    }

    /// Frees a consumer for a new feed of `partition`, if one of them has an idle feed of it.
    ///
    /// The stream's id is not compared, because a feed of an earlier topic of the same name is in the way too.
    fn stop_oldest_idle_feed_of(&self, partition: &PartitionId) {
        let oldest =
            self.take_idle(|idle| idle.partition.stream == partition.stream && idle.partition.index == partition.index);
        drop(oldest);
    }

    /// Returns the consumer at `index`, and creates it if need be. All those before it must exist already.
    fn consumer(&self, index: usize) -> Result<Arc<Consumer>> {
        let mut consumers = self.consumers.lock();
        if index == consumers.len() {
            let settings: Vec<_> = self.settings.iter().map(|(name, value)| (*name, value.as_str())).collect();
            consumers.push(Consumer::new(&self.cluster, &settings)?);
        }
        Ok(consumers[index].clone())
    }

    /// Stops the feeds that no read has wanted for [`IDLE_FEED_LIFETIME`].
    pub fn stop_idle_feeds(&self) {
        self.idle_feeds.lock().retain(|idle| idle.idle_since.elapsed() < IDLE_FEED_LIFETIME);
    }
}
