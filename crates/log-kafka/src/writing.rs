//! Appends, with `acks=all` and idempotence whatever the user's settings say.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_resp_err_t::*;
use weirgate_log::{Error, PartitionId, Result, StreamId};
use weirgate_record::Chunk;

use super::cluster::{Cluster, Need};
use super::native::{Client, Delivery};

/// Callers wait for their appends, which is what bounds the queue.
const FIXED: [(&str, &str); 4] = [
    ("acks", "all"),
    ("enable.idempotence", "true"),
    ("queue.buffering.max.messages", "0"),
    ("queue.buffering.max.kbytes", "4194304"),
];

pub struct Writing {
    cluster: Arc<Cluster>,
    settings: Vec<(&'static str, &'static str)>,
    producer: Mutex<Option<Producer>>,
}

/// A client is slow to notice that a topic has grown or been made again, so it is then replaced.
struct Producer {
    client: Arc<Client>,
    /// Each topic's id and number of partitions, when it was first written to.
    topics: HashMap<Arc<str>, (StreamId, u32)>,
}

impl Writing {
    pub fn new(cluster: &Arc<Cluster>, more: &[(&'static str, &'static str)]) -> Self {
        let timeout = cluster.settings.get("delivery.timeout.ms").is_none().then_some(("delivery.timeout.ms", "30000"));
        let settings = FIXED.into_iter().chain(timeout).chain(more.iter().copied()).collect();
        Self { cluster: cluster.clone(), settings, producer: Mutex::default() }
    }

    /// The topic has `partitions` now. The records are queued before this returns.
    pub fn append(
        self: &Arc<Self>,
        partition: &PartitionId,
        partitions: u32,
        chunks: &[Chunk],
    ) -> Result<impl Future<Output = Result<u64>> + use<>> {
        let mut producer = self.producer.lock();
        let is_outdated = |(id, count): &(StreamId, u32)| *id != partition.stream_id || partition.index >= *count;
        producer.take_if(|old| old.client.has_failed() || old.topics.get(&partition.stream).is_some_and(is_outdated));
        let Producer { client, topics } = match &mut *producer {
            Some(producer) => producer,
            none => none.insert(Producer {
                client: Arc::new(self.cluster.client(false, &self.settings)?),
                topics: HashMap::default(),
            }),
        };
        topics.entry(partition.stream.clone()).or_insert((partition.stream_id, partitions));
        let (delivered, writing, topic) =
            (client.send(&partition.stream, partition.index, chunks), self.clone(), partition.stream.clone());
        Ok(async move {
            let Delivery { last_offset, may_have_landed, fault } = delivered.await.map_err(|_| Error::Closed)?;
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
            writing.producer.lock().take_if(|_| sticks);
            let error = writing.cluster.explain(fault, Need::Topic("Write", &topic));
            Err(if may_have_landed { Error::PartWay(error.into()) } else { error })
        })
    }
}
