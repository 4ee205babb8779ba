//! A client that fetches. It has one place in each partition, and one fetch in flight to each broker.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use weirgate_log::{Fetch, PartitionId, Result, StreamId};

use super::cluster::{Cluster, Need};
use super::native::{self, Client, Fault};
use super::topics::QUICK_TIMEOUT;

/// Nothing is stored or committed, and nothing moves by itself.
const FIXED: [(&str, &str); 8] = [
    // The user's is meant for writes, and librdkafka would refuse fetches that are smaller.
    ("message.max.bytes", "1000000"),
    ("isolation.level", "read_committed"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("auto.offset.reset", "error"),
    ("enable.partition.eof", "true"),
    ("check.crcs", "true"),
    ("fetch.error.backoff.ms", "100"),
];

type PlaceLock = Arc<tokio::sync::Mutex<()>>;
pub type Place = OwnedMutexGuard<()>;

pub struct Consumer {
    cluster: Arc<Cluster>,
    settings: Vec<(String, String)>,
    places: Mutex<HashMap<(Arc<str>, u32), PlaceLock>>,
    current: Mutex<Current>,
}

/// A client keeps the partitions and leader epochs of a deleted topic, so it is replaced when one is made again.
struct Current {
    client: Arc<Client>,
    /// Each topic's id and number of partitions, as the client last learnt them.
    learnt: HashMap<Arc<str>, (StreamId, u32)>,
}

/// It gives its place back once it has stopped.
pub struct Feed(Option<(native::Feed, Arc<Client>, Place)>);

impl Current {
    fn new(cluster: &Cluster, settings: &[(String, String)]) -> Result<Self> {
        let settings =
            Vec::from_iter(FIXED.into_iter().chain(settings.iter().map(|(name, value)| (&**name, &**value))));
        Ok(Self { client: Arc::new(cluster.client(true, &settings)?), learnt: HashMap::default() })
    }
}

impl Consumer {
    pub fn new(cluster: &Arc<Cluster>, settings: &[(&str, &str)]) -> Result<Arc<Self>> {
        let settings: Vec<_> = settings.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let current = Current::new(cluster, &settings)?.into();
        Ok(Arc::new(Self { cluster: cluster.clone(), settings, places: Mutex::default(), current }))
    }

    pub fn place(&self, partition: &PartitionId) -> PlaceLock {
        let mut places = self.places.lock();
        if places.len() == places.capacity() {
            places.retain(|_, place| Arc::strong_count(place) > 1);
        }
        places.entry((partition.stream.clone(), partition.index)).or_default().clone()
    }

    /// The topic has `partitions` now.
    pub async fn start(&self, place: Place, partition: &PartitionId, partitions: u32, from: u64) -> Result<Feed> {
        let explain = |fault| self.cluster.explain(fault, Need::Topic("Read", &partition.stream));
        let now = (partition.stream_id, partitions);
        let (client, count) = {
            let mut current = self.current.lock();
            if current.learnt.get(&partition.stream).is_some_and(|(id, _)| *id != partition.stream_id) {
                *current = Current::new(&self.cluster, &self.settings)?;
            }
            (current.client.clone(), current.learnt.entry(partition.stream.clone()).or_insert(now).1)
        };
        if partition.index >= count {
            client.refresh(Some(&partition.stream), QUICK_TIMEOUT).await.map_err(explain)?;
            self.set_count(partition, partitions);
        }
        Ok(Feed(Some((client.feed(&partition.stream, partition.index, from).map_err(explain)?, client, place))))
    }

    /// After a fault: its next feed of the topic starts by asking about it.
    pub fn doubt(&self, partition: &PartitionId) {
        self.set_count(partition, 0);
    }

    /// After a fetch that never came. Feeds that have begun keep the old client.
    pub fn replace(&self) {
        if let Ok(new) = Current::new(&self.cluster, &self.settings) {
            *self.current.lock() = new;
        }
    }

    fn set_count(&self, partition: &PartitionId, partitions: u32) {
        let mut current = self.current.lock();
        if let Some((_, count)) = current.learnt.get_mut(&partition.stream).filter(|(id, _)| *id == partition.stream_id)
        {
            *count = partitions;
        }
    }
}

impl Feed {
    fn native(&mut self) -> &mut native::Feed {
        &mut self.0.as_mut().expect("it is taken only when dropped").0
    }

    /// The next records or gap, with the partition's start and high watermark. Safe to cancel.
    pub async fn next(&mut self, max_bytes: usize) -> Result<(Fetch, (u64, u64)), Fault> {
        let (filled, feed) = (self.native().filled(), self.native());
        loop {
            if let Some(fetch) = feed.take(max_bytes)? {
                return Ok((fetch, feed.watermarks()));
            }
            filled.notified().await;
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let feed = self.0.take();
            runtime.spawn_blocking(move || drop(feed));
        }
    }
}
