//! Appends, with `acks=all` and idempotence whatever the user's settings say.
//!
//! No record of an append may land after one that did not. Two things see to that:
//!
//! - A producer stops for good when a broker refuses a batch, and is replaced.
//! - Batches that were already on their way are refused by their sequence numbers. A broker checks those only for a
//!   producer that it knows in that partition, so a producer's first record there goes alone.
//!
//! A stop fails all that the producer has on its way. So an append that a broker might refuse goes by a producer of its
//! topic's own. Records that time out stop nothing, but an append's records all time out together.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_resp_err_t::*;
use tokio::sync::oneshot;
use weirgate_log::{Error, PartitionId, Result, StreamId};
use weirgate_record::{Chunk, RecordRef};

use super::cluster::{ClientSettings, Cluster, Need};
use super::native::{Client, Delivery};
use super::topic_limits::{NO_TIMESTAMP, TopicLimits};

/// Callers wait for their appends, which is what bounds the queue.
const FIXED: [(&str, &str); 5] = [
    ("acks", "all"),
    ("enable.idempotence", "true"),
    ("enable.gapless.guarantee", "true"),
    ("queue.buffering.max.messages", "0"),
    ("queue.buffering.max.kbytes", "4194304"),
];
/// A broker is trusted to remember a producer for this long. Its own default is a day.
const KNOWN_FOR: Duration = Duration::from_secs(600);
/// Each has threads and connections of its own. Beyond this many, those of single topics are made anew.
const MOST_PRODUCERS: usize = 64;

pub struct Writing {
    cluster: Arc<Cluster>,
    settings: ClientSettings,
    /// The journal's records have no timestamps, and are known to fit their topic.
    is_for_users: bool,
    producers: Mutex<HashMap<Purpose, Producer>>,
    partitions: Mutex<HashMap<PartitionId, Latest>>,
}

/// This is what a producer is for.
#[derive(PartialEq, Eq, Hash)]
struct Purpose {
    /// librdkafka cannot set this for one topic.
    batch_bytes: usize,
    only_for: Option<Arc<str>>,
}

/// A client is slow to notice that a topic has grown or been made again, so it is then replaced.
struct Producer {
    client: Arc<Client>,
    /// Each topic's id and number of partitions, when it was first written to.
    topics: HashMap<Arc<str>, (StreamId, u32)>,
}

/// This is the latest append to a partition, which the next must not overtake.
struct Latest {
    client: Weak<Client>,
    /// When a record of that client's last landed here.
    landed_at: Arc<Mutex<Option<Instant>>>,
    /// It ends once the client has all the append's records.
    queued: Shared<oneshot::Receiver<()>>,
    delivered: Shared<BoxFuture<'static, Option<Delivery>>>,
}

fn has_ended<F: Future<Output: Clone>>(future: &Shared<F>) -> bool {
    future.clone().now_or_never().is_some()
}

impl Writing {
    pub fn new(cluster: &Arc<Cluster>, more: &ClientSettings, is_for_users: bool) -> Self {
        let timeout = cluster.settings.get("delivery.timeout.ms").is_none().then_some(("delivery.timeout.ms", "30000"));
        let fixed = FIXED.into_iter().chain(timeout).map(|(name, value)| (name, value.to_owned()));
        Self {
            cluster: cluster.clone(),
            settings: fixed.chain(more.iter().cloned()).collect(),
            is_for_users,
            producers: Mutex::default(),
            partitions: Mutex::default(),
        }
    }

    /// The topic has `partitions` now. The records have their place in the partition's order before this returns.
    pub fn append(
        self: &Arc<Self>,
        partition: &PartitionId,
        partitions: u32,
        limits: &TopicLimits,
        chunks: Vec<Chunk>,
    ) -> Result<impl Future<Output = Result<u64>> + use<>> {
        let is_sure = !self.is_for_users || limits.check(&partition.stream, &chunks)?;
        let purpose =
            Purpose { batch_bytes: limits.batch_bytes, only_for: (!is_sure).then(|| partition.stream.clone()) };
        let client = self.client_for(partition, partitions, purpose)?;
        let delivered = self.send_in_order(&client, partition, chunks);
        let (writing, topic, knows_leeway) = (self.clone(), partition.stream.clone(), limits.knows_leeway());
        Ok(async move {
            let Delivery { last_offset, landed, may_have_landed, fault } = delivered.await.ok_or(Error::Closed)?;
            let Some(fault) = fault else { return Ok(last_offset.unwrap_or(0)) };
            // It would remember these, even once they are mended.
            let sticks = matches!(
                fault.code,
                RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION
                    | RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC
                    | RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART
                    | RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED
                    | RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED
            );
            if sticks {
                writing.producers.lock().retain(|_, producer| !Arc::ptr_eq(&producer.client, &client));
            }
            let cause = match fault.code {
                // By this machine's clock the record was good, so it is the clock that must change.
                RD_KAFKA_RESP_ERR_INVALID_TIMESTAMP if knows_leeway => Error::Refused(format!(
                    "Kafka refused a timestamp for topic {topic}, since this machine's clock is far from the broker's; set it right"
                )),
                _ => writing.cluster.explain(fault, Need::Topic("Write", &topic)),
            };
            Err(if may_have_landed { Error::PartWay { landed, cause: cause.into() } } else { cause })
        })
    }

    fn client_for(&self, partition: &PartitionId, partitions: u32, purpose: Purpose) -> Result<Arc<Client>> {
        let mut producers = self.producers.lock();
        let is_outdated = |(id, count): &(StreamId, u32)| *id != partition.stream_id || partition.index >= *count;
        producers
            .retain(|_, old| !old.client.has_failed() && !old.topics.get(&partition.stream).is_some_and(is_outdated));
        if producers.len() >= MOST_PRODUCERS && !producers.contains_key(&purpose) {
            producers.retain(|purpose, _| purpose.only_for.is_none());
        }
        let producer = match producers.entry(purpose) {
            Entry::Occupied(producer) => producer.into_mut(),
            Entry::Vacant(place) => {
                let batch_size = place.key().batch_bytes.to_string();
                let settings = self.settings.iter().map(|(name, value)| (*name, value.as_str()));
                let settings = Vec::from_iter(settings.chain([("batch.size", batch_size.as_str())]));
                place.insert(Producer {
                    client: self.cluster.client(false, &settings)?.into(),
                    topics: HashMap::default(),
                })
            }
        };
        producer.topics.entry(partition.stream.clone()).or_insert((partition.stream_id, partitions));
        Ok(producer.client.clone())
    }

    /// Gives the records to the client at once if that is safe, and otherwise starts a task that waits until it is.
    fn send_in_order(
        &self,
        client: &Arc<Client>,
        partition: &PartitionId,
        chunks: Vec<Chunk>,
    ) -> Shared<BoxFuture<'static, Option<Delivery>>> {
        let (is_queued, queued) = oneshot::channel();
        let mut partitions = self.partitions.lock();
        if partitions.len() == partitions.capacity() {
            partitions.retain(|_, latest| latest.client.strong_count() > 0);
        }
        let (landed_at, earlier) = match partitions.remove(partition) {
            Some(latest) if std::ptr::eq(latest.client.as_ptr(), Arc::as_ptr(client)) => {
                (latest.landed_at, (!has_ended(&latest.queued)).then(|| latest.queued.map(drop).boxed()))
            }
            Some(latest) => {
                (Arc::default(), (!has_ended(&latest.delivered)).then(|| latest.delivered.map(drop).boxed()))
            }
            None => (Arc::default(), None),
        };
        let sending = Sending {
            client: client.clone(),
            partition: partition.clone(),
            chunks,
            keeps_timestamps: self.is_for_users,
            landed_at: Arc::clone(&landed_at),
        };
        let delivered = if earlier.is_none() && sending.may_go_together() {
            let delivered = sending.send(sending.records());
            // The client has copied them.
            drop(is_queued);
            delivered
        } else {
            let task = weirgate_tasks::spawn("write to Kafka in turn", sending.send_after(earlier, is_queued));
            task.map(|delivery| delivery.ok().flatten()).boxed()
        };
        let delivered = delivered.shared();
        let latest =
            Latest { client: Arc::downgrade(client), landed_at, queued: queued.shared(), delivered: delivered.clone() };
        partitions.insert(partition.clone(), latest);
        delivered
    }
}

/// These are the records of one append, on their way to a client.
struct Sending {
    client: Arc<Client>,
    partition: PartitionId,
    chunks: Vec<Chunk>,
    keeps_timestamps: bool,
    landed_at: Arc<Mutex<Option<Instant>>>,
}

impl Sending {
    fn records(&self) -> impl Iterator<Item = RecordRef<'_>> {
        let stamp =
            |record| if self.keeps_timestamps { record } else { RecordRef { timestamp: NO_TIMESTAMP, ..record } };
        self.chunks.iter().flat_map(Chunk::records).map(stamp)
    }

    fn may_go_together(&self) -> bool {
        self.landed_at.lock().is_some_and(|time| time.elapsed() < KNOWN_FOR) || self.records().nth(1).is_none()
    }

    fn send<'a>(&self, records: impl Iterator<Item = RecordRef<'a>>) -> BoxFuture<'static, Option<Delivery>> {
        let sent_at = Instant::now();
        let delivered = self.client.send(&self.partition.stream, self.partition.index, records);
        let landed_at = self.landed_at.clone();
        async move {
            let delivery = delivered.await.ok()?;
            if delivery.landed > 0 {
                *landed_at.lock() = Some(sent_at);
            }
            Some(delivery)
        }
        .boxed()
    }

    async fn send_after(
        self,
        earlier: Option<BoxFuture<'static, ()>>,
        is_queued: oneshot::Sender<()>,
    ) -> Option<Delivery> {
        if let Some(earlier) = earlier {
            earlier.await;
        }
        let sent_alone = usize::from(!self.may_go_together());
        let first = self.send(self.records().take(sent_alone));
        let first = first.await?;
        if first.fault.is_some() {
            return Some(first);
        }
        let rest = self.send(self.records().skip(sent_alone));
        drop((is_queued, self));
        Some(first.followed_by(rest.await?))
    }
}
