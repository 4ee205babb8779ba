//! Appends records, with `acks=all` and idempotence whatever the user's settings say.
//!
//! If one record of an append fails, no later record of it may be written. Two things make sure of that:
//!
//! - A producer stops for good when a broker refuses one of its batches, and is then replaced.
//! - The batches that were already on their way are refused because of their sequence numbers. A broker checks those
//!   only for a producer that it already knows in that partition, so a producer's first record there is sent alone.
//!
//! When a producer stops, everything that it has on its way fails. So an append that a broker might refuse is sent by a
//! producer that serves only its topic. Records that time out do not stop a producer, but all the records of one append
//! time out together.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_resp_err_t::*;
use tokio::sync::oneshot;
use weirgate_ids::Offset;
use weirgate_log::{Error, PartitionId, Result};
use weirgate_record::{Chunk, RecordRef};

use super::cluster::{ClientSettings, Cluster, NeededRight};
use super::ffi::{Client, ClientKind, Delivery, Fault};
use super::topic_limits::{NO_TIMESTAMP, TopicLimits};
use super::topics::TopicVersion;

/// Every producer has these settings, whatever the user's say. They lift librdkafka's limits on its queue, which is
/// bounded anyway because callers wait for their appends.
const FIXED_SETTINGS: [(&str, &str); 5] = [
    ("acks", "all"),
    ("enable.idempotence", "true"),
    ("enable.gapless.guarantee", "true"),
    ("queue.buffering.max.messages", "0"),
    ("queue.buffering.max.kbytes", "4194304"),
];
/// A broker is trusted to remember a producer for this long after its last record. The broker's own default is a day.
const BROKER_REMEMBERS_FOR: Duration = Duration::from_secs(600);
/// Each producer has threads and connections of its own. If more than this many would be needed, all those that serve a
/// single topic are dropped, to be created again when they are next used.
const MAX_PRODUCERS: usize = 64;

/// This future resolves to what became of an append's records, or to `None` if the log shuts down first.
type Delivering = BoxFuture<'static, Option<Delivery>>;
/// The time at which a client last sent records that landed in one partition, or `None` if none has landed.
type LastWriteTime = Arc<Mutex<Option<Instant>>>;

/// Writes to a set of topics, with producers of its own. There is one for the user's topics, and one for the journal.
pub struct Writing {
    cluster: Arc<Cluster>,
    settings: ClientSettings,
    /// This is false for the journal, whose records are sent without timestamps and are known to fit their topic.
    is_for_users: bool,
    producers: Mutex<HashMap<ProducerKey, Producer>>,
    latest_appends: Mutex<HashMap<PartitionId, LatestAppend>>,
}

/// Appends that have the same key share a producer.
#[derive(PartialEq, Eq, Hash)]
struct ProducerKey {
    /// librdkafka has one size of batch for a whole client, so topics that need different sizes need different clients.
    batch_bytes: usize,
    /// If a broker might refuse the append, this names its topic, so that a refusal fails no other topic's appends.
    only_for_topic: Option<Arc<str>>,
}

/// Holds a client that writes. A client is slow to notice that a topic has grown or has been created again, so it is
/// replaced when that happens.
struct Producer {
    client: Arc<Client>,
    /// This has each topic's id and number of partitions as they were when this client first wrote to it, by name.
    known_topics: HashMap<Arc<str>, TopicVersion>,
}

impl Producer {
    /// Returns true if the client knows another topic under this partition's name, or knows too few of its partitions.
    fn is_outdated_for(&self, partition: &PartitionId) -> bool {
        let known = self.known_topics.get(&partition.stream);
        known.is_some_and(|known| known.id != partition.stream_id || partition.index >= known.partition_count)
    }
}

/// Tracks the latest append to a partition, which the next append must not overtake.
struct LatestAppend {
    client: Weak<Client>,
    last_write_at: LastWriteTime,
    /// This resolves once the client has been given all the append's records. Its sender is just dropped then.
    queued: Shared<oneshot::Receiver<()>>,
    delivered: Shared<Delivering>,
}

/// Returns a future that waits for `future`, or `None` if that has ended already and so there is nothing to wait for.
fn wait_unless_ended<F>(future: Shared<F>) -> Option<BoxFuture<'static, ()>>
where
    F: Future + Send + 'static,
    F::Output: Clone + Send + Sync + 'static,
{
    let has_ended = future.clone().now_or_never().is_some();
    if has_ended {
        return None;
    }
    Some(future.map(drop).boxed())
}

impl Writing {
    pub fn for_users(cluster: &Arc<Cluster>) -> Self {
        let mut settings: ClientSettings =
            FIXED_SETTINGS.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        if cluster.settings.get("delivery.timeout.ms").is_none() {
            settings.push(("delivery.timeout.ms", "30000".to_owned()));
        }
        Self {
            cluster: cluster.clone(),
            settings,
            is_for_users: true,
            producers: Mutex::default(),
            latest_appends: Mutex::default(),
        }
    }

    /// Makes the `Writing` for the journal. `extra_settings` win over all others.
    pub fn for_journal(cluster: &Arc<Cluster>, extra_settings: ClientSettings) -> Self {
        let mut writing = Self::for_users(cluster);
        writing.settings.extend(extra_settings);
        writing.is_for_users = false;
        writing
    }

    /// Appends `chunks` to a partition, whose topic now has `partition_count` partitions.
    ///
    /// The records have their place in the partition's order before this returns. The future resolves to the offset of
    /// the last record. An error that comes in place of the future means that nothing was sent.
    pub fn append(
        self: &Arc<Self>,
        partition: &PartitionId,
        partition_count: u32,
        limits: &TopicLimits,
        chunks: Vec<Chunk>,
    ) -> Result<impl Future<Output = Result<Offset>> + use<>> {
        let is_sure_to_fit = if self.is_for_users { limits.check(&partition.stream, &chunks)? } else { true };
        let only_for_topic = if is_sure_to_fit { None } else { Some(partition.stream.clone()) };
        let key = ProducerKey { batch_bytes: limits.batch_bytes, only_for_topic };
        let client = self.client_for(partition, partition_count, key)?;
        let delivered = self.send_in_order(&client, partition, chunks);
        let writing = self.clone();
        let topic = partition.stream.clone();
        let were_timestamps_checked = limits.knows_timestamp_limits();
        Ok(async move {
            let Delivery { last_offset, landed, may_have_landed, fault } = delivered.await.ok_or(Error::Closed)?;
            let Some(fault) = fault else { return Ok(last_offset.unwrap_or(0)) };
            if is_remembered_by_client(&fault) {
                writing.producers.lock().retain(|_, producer| !Arc::ptr_eq(&producer.client, &client));
            }
            let cause = match fault.code {
                // By this machine's clock the timestamp was within the topic's limits, so the clock must be wrong.
                RD_KAFKA_RESP_ERR_INVALID_TIMESTAMP if were_timestamps_checked => Error::Refused(format!(
                    "Kafka refused a timestamp for topic {topic}, since this machine's clock is far from the broker's; set it right"
                )),
                _ => writing.cluster.explain(fault, NeededRight::Topic("Write", &topic)),
            };
            Err(if may_have_landed { Error::PartWay { landed, cause: cause.into() } } else { cause })
        })
    }

    /// Returns the client of the producer for `key`, and creates that producer if need be. It first drops the producers
    /// that have failed, or that are out of date for this partition.
    fn client_for(&self, partition: &PartitionId, partition_count: u32, key: ProducerKey) -> Result<Arc<Client>> {
        let mut producers = self.producers.lock();
        producers.retain(|_, producer| !producer.client.has_failed() && !producer.is_outdated_for(partition));
        if producers.len() >= MAX_PRODUCERS && !producers.contains_key(&key) {
            producers.retain(|other, _| other.only_for_topic.is_none());
        }
        let producer = match producers.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let producer = self.new_producer(entry.key().batch_bytes)?;
                entry.insert(producer)
            }
        };
        let version = TopicVersion { id: partition.stream_id, partition_count };
        producer.known_topics.entry(partition.stream.clone()).or_insert(version);
        Ok(producer.client.clone())
    }

    fn new_producer(&self, batch_bytes: usize) -> Result<Producer> {
        let batch_size = batch_bytes.to_string();
        let settings = self.settings.iter().map(|(name, value)| (*name, value.as_str()));
        let settings = Vec::from_iter(settings.chain([("batch.size", batch_size.as_str())]));
        let client = self.cluster.new_client(ClientKind::Producer, &settings)?;
        Ok(Producer { client: Arc::new(client), known_topics: HashMap::default() })
    }

    /// Gives the records to the client at once if that is safe, and otherwise starts a task that waits until it is.
    fn send_in_order(&self, client: &Arc<Client>, partition: &PartitionId, chunks: Vec<Chunk>) -> Shared<Delivering> {
        let (drop_when_queued, queued) = oneshot::channel();
        let mut latest_appends = self.latest_appends.lock();
        // Before the map would have to grow, remove the entries whose clients are gone.
        if latest_appends.len() == latest_appends.capacity() {
            latest_appends.retain(|_, latest| latest.client.strong_count() > 0);
        }
        let (last_write_at, earlier_append) = match latest_appends.remove(partition) {
            // One client keeps its own records in order, so it need only have been given the earlier ones.
            Some(latest) if std::ptr::eq(latest.client.as_ptr(), Arc::as_ptr(client)) => {
                (latest.last_write_at, wait_unless_ended(latest.queued))
            }
            // Nothing orders the records of two clients, so the earlier append must have ended.
            Some(latest) => (Arc::default(), wait_unless_ended(latest.delivered)),
            None => (Arc::default(), None),
        };
        let append = PendingAppend {
            client: client.clone(),
            partition: partition.clone(),
            chunks,
            keeps_timestamps: self.is_for_users,
            last_write_at: Arc::clone(&last_write_at),
        };
        let delivered = if earlier_append.is_none() && append.may_send_all_at_once() {
            let delivered = append.send(append.records());
            // The client has copied the records, so the next append may follow.
            drop(drop_when_queued);
            delivered
        } else {
            let task =
                weirgate_tasks::spawn("write to Kafka in turn", append.send_after(earlier_append, drop_when_queued));
            task.map(|delivery| delivery.ok().flatten()).boxed()
        };
        let delivered = delivered.shared();
        let latest = LatestAppend {
            client: Arc::downgrade(client),
            last_write_at,
            queued: queued.shared(),
            delivered: delivered.clone(),
        };
        latest_appends.insert(partition.clone(), latest);
        delivered
    }
}

/// Returns true for a fault that a client would go on reporting after its cause was fixed. That client must be
/// replaced.
fn is_remembered_by_client(fault: &Fault) -> bool {
    matches!(
        fault.code,
        RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION
            | RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC
            | RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART
            | RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED
            | RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED
    )
}

/// Holds the records of one append until they have been given to their client.
struct PendingAppend {
    client: Arc<Client>,
    partition: PartitionId,
    chunks: Vec<Chunk>,
    /// If this is false, the records are sent with [`NO_TIMESTAMP`].
    keeps_timestamps: bool,
    last_write_at: LastWriteTime,
}

impl PendingAppend {
    fn records(&self) -> impl Iterator<Item = RecordRef<'_>> {
        let as_sent =
            |record| if self.keeps_timestamps { record } else { RecordRef { timestamp: NO_TIMESTAMP, ..record } };
        self.chunks.iter().flat_map(Chunk::records).map(as_sent)
    }

    /// Returns true if the first record need not be sent alone, because the broker already checks this producer's
    /// sequence numbers or because there is no second record.
    fn may_send_all_at_once(&self) -> bool {
        let is_known_to_broker = self.last_write_at.lock().is_some_and(|time| time.elapsed() < BROKER_REMEMBERS_FOR);
        is_known_to_broker || self.records().nth(1).is_none()
    }

    /// Gives `records` to the client before it returns. The future notes the time if any of them is written.
    fn send<'a>(&self, records: impl Iterator<Item = RecordRef<'a>>) -> Delivering {
        let sent_at = Instant::now();
        let delivered = self.client.send(&self.partition.stream, self.partition.index, records);
        let last_write_at = self.last_write_at.clone();
        async move {
            let delivery = delivered.await.ok()?;
            if delivery.landed > 0 {
                *last_write_at.lock() = Some(sent_at);
            }
            Some(delivery)
        }
        .boxed()
    }

    /// Waits for `earlier_append`, and then sends the records. If the broker may not know the producer, the first
    /// record is sent alone, and the others follow only once it has been written.
    ///
    /// Dropping `drop_when_queued` lets the partition's next append go ahead.
    async fn send_after(
        self,
        earlier_append: Option<BoxFuture<'static, ()>>,
        drop_when_queued: oneshot::Sender<()>,
    ) -> Option<Delivery> {
        if let Some(earlier_append) = earlier_append {
            earlier_append.await;
        }
        let count_sent_alone = if self.may_send_all_at_once() { 0 } else { 1 };
        let first = self.send(self.records().take(count_sent_alone));
        let first = first.await?;
        if first.fault.is_some() {
            return Some(first);
        }
        let rest = self.send(self.records().skip(count_sent_alone));
        // The client has copied the records, so the next append may follow and the chunks can be freed.
        drop(drop_when_queued);
        drop(self);
        Some(first.followed_by(rest.await?))
    }
}
