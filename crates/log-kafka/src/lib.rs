//! The Kafka engine: streams are the user's own topics, read committed.
//!
//! librdkafka keeps one fetch in flight for each broker, and all else on that connection waits behind it. So tails,
//! reads of backlogs, the journal's reads and writes, and quick and slow calls each have clients of their own.

mod backlog;
mod cluster;
mod consumer;
mod coordinators;
mod ends;
mod native;
mod neighbours;
mod new_topic;
mod partition;
mod reading;
mod settings;
mod share_groups;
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
use weirgate_log::*;
use weirgate_record::Chunk;

use self::cluster::{ClientSettings, Cluster, Need, retry};
use self::coordinators::Coordinators;
use self::ends::{Ends, Wants};
use self::reading::Reading;
pub use self::settings::{Settings, properties};
use self::share_groups::ShareGroups;
use self::topics::Topics;
use self::writing::Writing;

/// The journal must see its own writes, which a replica may not have yet; and a commit waits for no other.
const JOURNAL_READS: &[(&str, &str)] = &[("client.rack", "")];
const JOURNAL_WRITES: &[(&str, &str)] =
    &[("linger.ms", "0"), ("message.max.bytes", "1000000"), ("delivery.timeout.ms", "30000")];

pub struct Kafka {
    cluster: Arc<Cluster>,
    topics: Arc<Topics>,
    ends: Arc<Ends>,
    coordinators: Coordinators,
    share_groups: ShareGroups,
    /// For the user's topics, and for weirgate's own.
    reading: [Arc<Reading>; 2],
    writing: [Arc<Writing>; 2],
    manages_topics: bool,
}

fn is_own(topic: &str) -> bool {
    topic.starts_with("__")
}

/// The journal's clients have an id of their own, so that a quota on the user's records does not delay heartbeats.
fn for_journal(cluster: &Cluster, settings: &[(&'static str, &str)]) -> ClientSettings {
    let id = format!("{}-journal", cluster.settings.get("client.id").unwrap_or("weirgate"));
    settings.iter().map(|(name, value)| (*name, (*value).to_owned())).chain([("client.id", id)]).collect()
}

impl Kafka {
    /// Unless it `manages_topics`, it changes, truncates and deletes none of the user's.
    pub async fn connect(settings: Settings, manages_topics: bool) -> Result<Self> {
        let cluster = Cluster::connect(settings).await?;
        let topics = Arc::new(Topics::new(cluster.clone()));
        let ends = Arc::new(Ends::new(cluster.clone(), topics.clone()));
        let reading = [Vec::new(), for_journal(&cluster, JOURNAL_READS)]
            .map(|settings| Reading::start(&cluster, &topics, &ends, settings));
        let writing = [
            Writing::new(&cluster, &Vec::new(), true),
            Writing::new(&cluster, &for_journal(&cluster, JOURNAL_WRITES), false),
        ]
        .map(Arc::new);
        Ok(Self {
            coordinators: Coordinators::new(cluster.clone()),
            share_groups: ShareGroups::default(),
            cluster,
            topics,
            ends,
            reading,
            writing,
            manages_topics,
        })
    }

    fn reading(&self, partition: &PartitionId) -> &Arc<Reading> {
        &self.reading[usize::from(is_own(&partition.stream))]
    }

    /// Waits until each partition's leader answers for it.
    async fn ready(&self, stream: &StreamInfo) -> Result<StreamInfo> {
        let measure = |partition| async move { self.ends.measure(&partition, Wants::BOUNDS).await };
        futures::future::try_join_all(stream.partitions().map(measure)).await.map(|_| stream.clone())
    }

    /// It changes slowly, so it is seldom asked for.
    async fn expiring_before(&self, id: &PartitionId, max_age: u64, end: u64) -> Result<u64> {
        let (partition, lasts) =
            (self.reading(id).partition(id), Duration::from_millis(max_age / 100).min(Duration::from_secs(600)));
        if let Some((offset, _)) = partition.state.lock().expiring.filter(|(_, asked_at)| asked_at.elapsed() < lasts) {
            return Ok(offset);
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let offset = self.ends.offset_at(id, now.saturating_sub(max_age - max_age / 5) as i64).await?.unwrap_or(end);
        partition.state.lock().expiring = Some((offset, Instant::now()));
        Ok(offset)
    }
}

#[async_trait]
impl Log for Kafka {
    async fn create_stream(&self, name: &str, layout: StreamLayout) -> Result<StreamInfo> {
        // The journal's files are larger here: Kafka keeps each open, and is slow to delete them.
        let file_size = if is_own(name) { 16 << 20 } else { layout.file_size };
        self.topics.create(name, StreamLayout { file_size, ..layout }, false).await?;
        self.ready(&self.topics.once(name, |made| !made.settings.is_empty() || !made.may_read_settings()).await?.info)
            .await
    }

    async fn stream(&self, name: &str) -> Result<StreamInfo> {
        Ok(self.topics.get(name).await?.info.clone())
    }

    async fn fresh_stream(&self, name: &str) -> Result<StreamInfo> {
        Ok(self.topics.refresh(name).await?.info.clone())
    }

    async fn streams(&self) -> Result<Vec<StreamInfo>> {
        let names = retry(|| self.cluster.quick.refresh(None, 5 * topics::QUICK_TIMEOUT)).await;
        let mut names = names.map_err(|fault| self.cluster.explain(fault, Need::Cluster("Describe")))?;
        names.sort_unstable();
        let mut streams = Vec::new();
        for some in names.chunks(500) {
            let found = self.topics.refresh_all(&Vec::from_iter(some.iter().map(String::as_str))).await?;
            streams.extend(found.into_iter().flatten().map(|described| described.info.clone()));
        }
        Ok(streams)
    }

    async fn alter_stream(&self, name: &str, layout: StreamLayout) -> Result<StreamInfo> {
        self.check_may_change(name)?;
        self.ready(&self.topics.alter(name, layout).await?.info).await
    }

    async fn delete_stream(&self, name: &str) -> Result<()> {
        self.check_may_change(name)?;
        self.topics.delete(name).await
    }

    fn append(&self, id: &PartitionId, chunks: Vec<Chunk>) -> Appending {
        let writing = &self.writing[usize::from(is_own(&id.stream))];
        let limits = self.topics.limits_of(&id.stream);
        let queued =
            self.topics.partitions_of(id).and_then(|partitions| writing.append(id, partitions, &limits, chunks));
        let partition = self.reading(id).partition(id);
        async move {
            let last = queued?.await?;
            let mut state = partition.state.lock();
            state.appended = state.appended.max(last + 1);
            Ok(last)
        }
        .boxed()
    }

    async fn read(&self, partition: &PartitionId, from: u64, max_bytes: usize) -> Result<Fetch> {
        self.reading(partition).read(partition, from, max_bytes).await
    }

    async fn bounds(&self, id: &PartitionId) -> Result<Bounds> {
        self.bounds_for(id, 0).await
    }

    async fn bounds_for(&self, id: &PartitionId, reached: u64) -> Result<Bounds> {
        Ok(self.reading(id).measure_for(&self.reading(id).partition(id), Wants::BOUNDS, reached).await?.0)
    }

    async fn usage(&self, partition: &PartitionId, freshness: Freshness) -> Result<Usage> {
        let (bounds, written, is_flowing) = self.reading(partition).usage(partition, freshness).await?;
        let expiring_before = match self.topics.of(partition).await?.info.layout.max_age {
            Some(age) if matches!(freshness, Freshness::Exact | Freshness::Flowing) => {
                self.expiring_before(partition, age, bounds.end).await?
            }
            _ => 0,
        };
        let beyond = written.saturating_sub(bounds.end);
        let (unseen, uncommitted) = if is_flowing { (beyond, 0) } else { (0, beyond) };
        Ok(Usage { bounds, unseen, uncommitted, expiring_before: expiring_before.min(bounds.end), ..Usage::default() })
    }

    async fn offset_at(&self, partition: &PartitionId, timestamp: i64) -> Result<u64> {
        let Bounds { start, end } = self.bounds(partition).await?;
        Ok(self.ends.offset_at(partition, timestamp).await?.unwrap_or(end).max(start))
    }

    async fn trim(&self, partition: &PartitionId, start: u64) -> Result<()> {
        let bounds = self.bounds(partition).await?;
        if start <= bounds.start {
            return Ok(());
        }
        self.check_may_change(&partition.stream)?;
        // The request goes by name, so the name must still be this stream's.
        self.topics.refresh(&partition.stream).await?;
        self.topics.of(partition).await?;
        let trimmed =
            retry(|| self.cluster.admin.delete_records((&partition.stream, partition.index, start as i64))).await;
        trimmed.map_err(|fault| match fault.code {
            RD_KAFKA_RESP_ERR_OFFSET_OUT_OF_RANGE => Error::PastEnd { partition: partition.clone(), end: bounds.end },
            _ => self.cluster.explain(fault, Need::Topic("Delete", &partition.stream)),
        })?;
        self.bounds(partition).await.map(drop)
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
