//! Reads away from the end. A read that goes on where another stopped finds its records already fetched.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR__TIMED_OUT;
use tokio::sync::Semaphore;
use weirgate_log::{Fetch, PartitionId, Result};

use super::cluster::{ClientSettings, Cluster};
use super::consumer::{Consumer, Feed};
use super::native::Fault;

/// So many places in one partition can be read at once.
const CLIENTS: usize = 4;
/// At most this many feeds are being read, and as many wait for their next read. Each holds up to two fetches.
const FEEDS: usize = 16;
const KEPT_FOR: Duration = Duration::from_secs(1);
const READ_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Backlog {
    cluster: Arc<Cluster>,
    settings: ClientSettings,
    /// Made when first needed.
    clients: Mutex<Vec<Arc<Consumer>>>,
    /// From the one that has waited longest.
    parked: Mutex<Vec<Parked>>,
    turns: Semaphore,
}

struct Parked {
    partition: PartitionId,
    next: u64,
    since: Instant,
    consumer: Arc<Consumer>,
    feed: Feed,
}

impl Backlog {
    pub fn new(cluster: &Arc<Cluster>, read_bytes: usize, fetch_wait: Duration, more: &ClientSettings) -> Self {
        let mut settings = vec![
            // A fetch ends with part of a batch, which is sent in vain. The larger the fetch, the less that matters.
            ("max.partition.fetch.bytes", (2 * read_bytes).to_string()),
            ("queued.max.messages.kbytes", (read_bytes >> 10).to_string()),
            ("queued.min.messages", (read_bytes >> 7).to_string()),
            ("fetch.queue.backoff.ms", "1".into()),
            ("fetch.wait.max.ms", fetch_wait.as_millis().to_string()),
        ];
        settings.extend(more.iter().cloned());
        Self {
            cluster: cluster.clone(),
            settings,
            clients: Mutex::default(),
            parked: Mutex::default(),
            turns: Semaphore::new(FEEDS),
        }
    }

    /// `from` must be before `end`, which the partition is known to have reached. The inner error is Kafka's answer.
    pub async fn read(
        &self,
        partition: &PartitionId,
        partitions: u32,
        [from, end]: [u64; 2],
        max_bytes: usize,
    ) -> Result<Result<(Fetch, (u64, u64)), Fault>> {
        let _turn = self.turns.acquire().await;
        let (consumer, mut feed) = self.feed(partition, partitions, from).await?;
        let fetched =
            tokio::time::timeout(READ_TIMEOUT, feed.next(max_bytes)).await.inspect_err(|_| consumer.replace());
        let fetched =
            fetched.unwrap_or(Err(Fault::of(RD_KAFKA_RESP_ERR__TIMED_OUT))).inspect_err(|_| consumer.doubt(partition));
        if let Some(next) = fetched.as_ref().ok().map(|(fetch, _)| fetch.next).filter(|next| *next < end) {
            let mut parked = self.parked.lock();
            parked.push(Parked { partition: partition.clone(), next, since: Instant::now(), consumer, feed });
            if parked.len() > FEEDS {
                parked.remove(0);
            }
        }
        Ok(fetched)
    }

    async fn feed(&self, partition: &PartitionId, partitions: u32, from: u64) -> Result<(Arc<Consumer>, Feed)> {
        loop {
            if let Some(parked) = self.unpark(|parked| parked.partition == *partition && parked.next == from) {
                return Ok((parked.consumer, parked.feed));
            }
            for index in 0..CLIENTS {
                let consumer = self.client(index)?;
                if let Ok(place) = consumer.place(partition).try_lock_owned() {
                    return consumer.start(place, partition, partitions, from).await.map(|feed| (consumer, feed));
                }
            }
            drop(self.unpark(|parked| {
                (&parked.partition.stream, parked.partition.index) == (&partition.stream, partition.index)
            }));
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    fn unpark(&self, is_wanted: impl Fn(&Parked) -> bool) -> Option<Parked> {
        let mut parked = self.parked.lock();
        parked.iter().position(is_wanted).map(|at| parked.remove(at))
    }

    fn client(&self, index: usize) -> Result<Arc<Consumer>> {
        let mut clients = self.clients.lock();
        if index == clients.len() {
            let settings: Vec<_> = self.settings.iter().map(|(name, value)| (*name, value.as_str())).collect();
            clients.push(Consumer::new(&self.cluster, &settings)?);
        }
        Ok(clients[index].clone())
    }

    pub fn stop_idle_feeds(&self) {
        self.parked.lock().retain(|parked| parked.since.elapsed() < KEPT_FOR);
    }
}
