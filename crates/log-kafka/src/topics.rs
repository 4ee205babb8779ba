//! Topics as streams: what is known of them, and changes to them.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use weirgate_log::{Compaction, Error, PartitionId, Result, StreamId, StreamInfo, StreamLayout};

use super::cluster::{Cluster, Need, retry};
use super::native::{Fault, Right, Topic};
use super::new_topic::NewTopic;
use super::topic_limits::TopicLimits;
use super::topic_settings::{TopicSettings, layout, settings_for};

const DESCRIPTION_LASTS: Duration = Duration::from_millis(500);
const SETTINGS_LAST: Duration = Duration::from_secs(5);
/// An old description is used if a new one takes longer than this, so that one slow broker holds up nothing else.
const REFRESH_WAIT: Duration = Duration::from_millis(200);
pub const QUICK_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a change may take to reach the broker that is asked.
const SPREAD_TIME: Duration = Duration::from_secs(10);
/// Not for ever, since it may be the broker that told of the replacement that was behind.
const RETIRED_FOR: Duration = Duration::from_secs(60);

pub struct Described {
    pub info: StreamInfo,
    pub topic: Topic,
    /// Empty if they may not be read.
    pub settings: Arc<TopicSettings>,
    settings_at: Instant,
}

impl Described {
    pub fn may_read_settings(&self) -> bool {
        self.topic.rights.contains(&Right::RD_KAFKA_ACL_OPERATION_DESCRIBE_CONFIGS)
    }
}

pub struct Topics {
    cluster: Arc<Cluster>,
    known: Mutex<HashMap<Arc<str>, Known>>,
    /// The id that each name last had.
    last_ids: Mutex<HashMap<String, u128>>,
    /// Topics that were deleted, and when that was found. A broker that is behind may still tell of them.
    retired: Mutex<HashMap<u128, Instant>>,
    rounds: Mutex<HashMap<String, Weak<Round>>>,
}

/// With the time when it was last asked for.
type Known = (Arc<Described>, Instant);
/// The last answer about one topic, with the time when it was asked for. It is locked while a call is under way.
type Round = tokio::sync::Mutex<Option<(Instant, Result<Arc<Described>>)>>;

impl Topics {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            cluster,
            known: Mutex::default(),
            last_ids: Mutex::default(),
            retired: Mutex::default(),
            rounds: Mutex::default(),
        }
    }

    /// No more than a moment old, unless Kafka is slow to answer.
    pub async fn get(self: &Arc<Self>, name: &str) -> Result<Arc<Described>> {
        let known = self.known.lock().get_mut(name).map(|(known, asked_at)| {
            let is_due = asked_at.elapsed() > DESCRIPTION_LASTS;
            *asked_at = if is_due { Instant::now() } else { *asked_at };
            (known.clone(), is_due)
        });
        match known {
            None => self.refresh(name).await,
            Some((known, false)) => Ok(known),
            Some((known, true)) => {
                let (topics, name) = (self.clone(), name.to_owned());
                let refresh = weirgate_tasks::spawn("describe a topic", async move { topics.refresh(&name).await });
                match tokio::time::timeout(REFRESH_WAIT, refresh).await {
                    Ok(Ok(result)) if !matches!(result, Err(Error::Unreachable(_))) => result,
                    _ => Ok(known),
                }
            }
        }
    }

    pub async fn of(self: &Arc<Self>, partition: &PartitionId) -> Result<Arc<Described>> {
        let check = |described: Arc<Described>| match described.info.layout.partitions {
            _ if described.info.id != partition.stream_id => Err(Error::NoSuchStream(partition.stream.to_string())),
            count if partition.index >= count => {
                Err(Error::NoSuchPartition { stream: partition.stream.to_string(), index: partition.index, count })
            }
            _ => Ok(described),
        };
        match check(self.get(&partition.stream).await?) {
            Err(_) if !self.is_retired(partition.stream_id) => check(self.refresh(&partition.stream).await?),
            result => result,
        }
    }

    /// The number of its stream's partitions, without asking.
    pub fn partitions_of(&self, partition: &PartitionId) -> Result<u32> {
        match self.known.lock().get(&partition.stream) {
            _ if self.is_retired(partition.stream_id) => Err(Error::NoSuchStream(partition.stream.to_string())),
            known => Ok(known.map_or(0, |(known, _)| known.info.layout.partitions).max(partition.index + 1)),
        }
    }

    /// As last heard, without asking.
    pub fn limits_of(&self, name: &str) -> TopicLimits {
        let settings = self.known.lock().get(name).map(|(known, _)| known.settings.clone());
        TopicLimits::new(&settings.unwrap_or_default(), &self.cluster.settings)
    }

    /// As last heard, without asking.
    pub fn compaction_of(&self, name: &str) -> Compaction {
        let Some(settings) = self.known.lock().get(name).map(|(known, _)| known.settings.clone()) else {
            return Compaction::Unknown;
        };
        let deletes_last = || settings.get("delete.retention.ms")?.parse().ok().map(Duration::from_millis);
        match settings.get("cleanup.policy") {
            Some(policy) if !policy.contains("compact") => Compaction::Off,
            Some(_) => deletes_last().map_or(Compaction::Unknown, |deletes_last| Compaction::On { deletes_last }),
            None => Compaction::Unknown,
        }
    }

    pub fn is_retired(&self, stream: StreamId) -> bool {
        self.retired.lock().get(&stream.0).is_some_and(|since| since.elapsed() < RETIRED_FOR)
    }

    fn retire(&self, id: u128) {
        let mut retired = self.retired.lock();
        retired.retain(|_, since| since.elapsed() < RETIRED_FOR);
        retired.insert(id, Instant::now());
    }

    /// As of some moment after this call began. Callers share calls.
    pub async fn refresh(&self, name: &str) -> Result<Arc<Described>> {
        let (called_at, round) = {
            let mut rounds = self.rounds.lock();
            if rounds.len() == rounds.capacity() {
                rounds.retain(|_, round| round.strong_count() > 0);
            }
            let round = rounds.get(name).and_then(Weak::upgrade).unwrap_or_default();
            rounds.insert(name.into(), Arc::downgrade(&round));
            (Instant::now(), round)
        };
        let mut last = round.lock().await;
        if let Some((_, answer)) = last.as_ref().filter(|(asked_at, _)| *asked_at > called_at) {
            return answer.clone();
        }
        let (asked_at, found) = (Instant::now(), self.refresh_all(&[name]).await);
        let answer = found.and_then(|mut found| found.pop().unwrap_or_else(|| Err(Error::NoSuchStream(name.into()))));
        last.insert((asked_at, answer)).1.clone()
    }

    pub async fn refresh_all(&self, names: &[&str]) -> Result<Vec<Result<Arc<Described>>>> {
        let explain = |fault, name: &str| self.cluster.explain(fault, Need::Topic("Describe", name));
        let found = retry(|| self.cluster.quick.describe_topics(names, QUICK_TIMEOUT)).await;
        let found = found.map_err(|fault| explain(fault, names.first().unwrap_or(&"")))?;
        let kept_settings = |name: &str, topic: &Topic| {
            let known = self.known.lock().get(name)?.0.clone();
            (known.topic.id == topic.id && known.settings_at.elapsed() < SETTINGS_LAST)
                .then(|| (known.settings.clone(), known.settings_at))
        };
        let lacks_settings = |(name, topic): &(&String, &Result<Topic, Fault>)| {
            topic.as_ref().is_ok_and(|topic| kept_settings(name, topic).is_none())
        };
        let lacking: Vec<_> = found.iter().filter(lacks_settings).map(|(name, _)| name.as_str()).collect();
        let mut settings = match lacking.is_empty() {
            true => BTreeMap::new(),
            false => retry(|| self.cluster.quick.topic_settings(&lacking, QUICK_TIMEOUT))
                .await
                .map_err(|fault| explain(fault, lacking[0]))?,
        };
        let describe = |(name, topic): (String, Result<Topic, Fault>)| {
            let is_outdated = topic.as_ref().is_ok_and(|topic| self.is_retired(StreamId(topic.id)));
            if let Some((known, _)) = self.known.lock().get(&*name).filter(|_| is_outdated) {
                return Ok(known.clone());
            }
            let topic = topic.map_err(|fault| explain(fault, &name)).and_then(|topic| match topic.id {
                0 => Err(Error::Refused(
                    "this Kafka gives its topics no ids; weirgate needs version 2.8 or later".into(),
                )),
                _ if topic.leaders.is_empty() || is_outdated => Err(Error::NoSuchStream(name.clone())),
                _ => Ok(topic),
            });
            let mut topic = topic.inspect_err(|_| _ = self.known.lock().remove(&*name))?;
            let fresh = || (Arc::new(settings.remove(&name).and_then(Result::ok).unwrap_or_default()), Instant::now());
            let (settings, settings_at) = kept_settings(&name, &topic).unwrap_or_else(fresh);
            let mut known = self.known.lock();
            match (self.last_ids.lock().insert(name.clone(), topic.id), known.get(&*name)) {
                (Some(old), _) if old != topic.id => self.retire(old),
                (_, Some((old, _))) if old.topic.leaders.len() > topic.leaders.len() => {
                    topic.leaders = old.topic.leaders.clone()
                }
                _ => {}
            }
            let info = StreamInfo {
                name: name.into(),
                id: StreamId(topic.id),
                layout: layout(topic.leaders.len(), &settings),
            };
            let described = Arc::new(Described { info, topic, settings, settings_at });
            known.insert(described.info.name.clone(), (described.clone(), Instant::now()));
            Ok(described)
        };
        Ok(found.into_iter().map(describe).collect())
    }

    /// How many brokers are up.
    pub async fn brokers(&self) -> Result<usize> {
        let described = retry(|| self.cluster.quick.describe_cluster()).await;
        Ok(described.map_err(|fault| self.cluster.explain(fault, Need::Cluster("Describe")))?.0)
    }

    pub async fn create(&self, name: &str, layout: StreamLayout, only_check: bool) -> Result<()> {
        NewTopic::new(&self.cluster, name, layout, self.brokers().await?).create(only_check).await
    }

    pub async fn alter(&self, name: &str, layout: StreamLayout) -> Result<Arc<Described>> {
        let (old, admin) = (self.refresh(name).await?.info.layout, &self.cluster.admin);
        let explain = |right| move |fault| self.cluster.explain(fault, Need::Topic(right, name));
        if layout.partitions < old.partitions {
            return Err(Error::CannotShrink { stream: name.into(), count: old.partitions });
        }
        if layout.partitions > old.partitions {
            admin.grow_topic(name, layout.partitions).await.map_err(explain("Alter"))?;
        }
        let changes = settings_for(layout, Some(old));
        if !changes.is_empty() {
            admin.set_topic_settings(name, &changes).await.map_err(explain("AlterConfigs"))?;
        }
        let has_changed = |now: &Described| {
            let shows = |(name, value): &(&str, String)| now.settings.get(*name).is_none_or(|shown| shown == value);
            now.info.layout.partitions >= layout.partitions && changes.iter().all(shows)
        };
        self.once(name, has_changed).await
    }

    /// Waits for a change to show.
    pub async fn once(&self, name: &str, shows: impl Fn(&Described) -> bool) -> Result<Arc<Described>> {
        let started = Instant::now();
        loop {
            self.known.lock().remove(name);
            match self.refresh(name).await {
                result if started.elapsed() > SPREAD_TIME => return result,
                Ok(described) if shows(&described) && !described.topic.leaders.contains(&-1) => return Ok(described),
                Ok(_) | Err(Error::NoSuchStream(_)) => tokio::time::sleep(Duration::from_millis(10)).await,
                Err(error) => return Err(error),
            }
        }
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        let id = self.refresh(name).await?.topic.id;
        self.cluster
            .admin
            .delete_topic(name)
            .await
            .map_err(|fault| self.cluster.explain(fault, Need::Topic("Delete", name)))?;
        self.retire(id);
        self.known.lock().remove(name);
        Ok(())
    }
}
