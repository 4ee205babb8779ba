//! Asks Kafka to describe topics, and updates the cache with its answers.
//!
//! Any broker may answer, and one that is out of date can report a topic that was deleted, or too few partitions. Such
//! an answer does not replace what is already known.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use weirgate_log::{Error, Result, StreamId, StreamInfo};

use super::{CachedDescription, QUICK_TIMEOUT, TopicDescription, Topics};
use crate::cluster::{NeededRight, retry};
use crate::ffi::{ClientResult, Fault, TopicMetadata};
use crate::topic_settings::{TopicSettings, layout_from};

/// A topic's settings cost a call of their own, so they are read again only once they are this old.
const SETTINGS_LIFETIME: Duration = Duration::from_secs(5);

/// This lock is held while Kafka is asked about one topic. It keeps the last answer for the callers that wait for it.
pub type RefreshLock = tokio::sync::Mutex<Option<LastRefresh>>;

pub struct LastRefresh {
    /// The call to Kafka began at this time.
    asked_at: Instant,
    answer: Result<Arc<TopicDescription>>,
}

/// A topic's settings, with the time at which Kafka was asked for them.
struct DatedSettings {
    settings: Arc<TopicSettings>,
    read_at: Instant,
}

impl Topics {
    /// Describes a topic as of some moment after this call began. Callers that wait at the same time share one answer.
    pub async fn refresh(&self, name: &str) -> Result<Arc<TopicDescription>> {
        let lock = self.refresh_lock(name);
        let called_at = Instant::now();
        let mut last_refresh = lock.lock().await;
        if let Some(last) = &*last_refresh
            && last.asked_at > called_at
        {
            return last.answer.clone();
        }
        let asked_at = Instant::now();
        let answer = match self.refresh_all(&[name]).await {
            Ok(mut answers) => answers.pop().unwrap_or_else(|| Err(Error::NoSuchStream(name.into()))),
            Err(error) => Err(error),
        };
        *last_refresh = Some(LastRefresh { asked_at, answer: answer.clone() });
        answer
    }

    /// Returns the lock that the callers who are refreshing a topic share, or a new one if there are no such callers.
    fn refresh_lock(&self, name: &str) -> Arc<RefreshLock> {
        let mut locks = self.refresh_locks.lock();
        // Before the map would have to grow, remove the locks that no caller has any more.
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let lock = locks.get(name).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(name.into(), Arc::downgrade(&lock));
        lock
    }

    /// Describes several topics together, and returns a result for each, in the order of their names.
    ///
    /// The outer error means that a call to Kafka failed as a whole.
    pub async fn refresh_all(&self, names: &[&str]) -> Result<Vec<Result<Arc<TopicDescription>>>> {
        let found = retry(|| self.cluster.quick.describe_topics(names, QUICK_TIMEOUT)).await;
        let found = found.map_err(|fault| self.explain(fault, names.first().copied().unwrap_or("")))?;
        let mut settings = self.settings_of(&found).await?;
        let mut descriptions = Vec::with_capacity(found.len());
        for (name, metadata) in found {
            let topic_settings = settings.remove(&name);
            descriptions.push(self.handle_answer(name, metadata, topic_settings));
        }
        Ok(descriptions)
    }

    fn explain(&self, fault: Fault, name: &str) -> Error {
        self.cluster.explain(fault, NeededRight::Topic("Describe", name))
    }

    /// Returns the settings of the topics that Kafka has described, and asks Kafka for those that are not cached. A
    /// topic whose settings Kafka refuses is left out.
    ///
    /// The cache is looked at only once for each topic, because an entry can expire while Kafka is being asked.
    async fn settings_of(
        &self,
        found: &BTreeMap<String, ClientResult<TopicMetadata>>,
    ) -> Result<BTreeMap<String, DatedSettings>> {
        let mut by_name = BTreeMap::new();
        let mut missing = Vec::new();
        for (name, metadata) in found {
            let Ok(metadata) = metadata else { continue };
            if let Some(cached) = self.cached_with_recent_settings(name, metadata.id) {
                let dated = DatedSettings { settings: cached.settings.clone(), read_at: cached.settings_read_at };
                by_name.insert(name.clone(), dated);
            } else {
                missing.push(name.as_str());
            }
        }
        let Some(first_missing) = missing.first() else { return Ok(by_name) };
        let read_at = Instant::now();
        let answers = retry(|| self.cluster.quick.topic_settings(&missing, QUICK_TIMEOUT)).await;
        for (name, answer) in answers.map_err(|fault| self.explain(fault, first_missing))? {
            if let Ok(settings) = answer {
                by_name.insert(name, DatedSettings { settings: Arc::new(settings), read_at });
            }
        }
        Ok(by_name)
    }

    /// Returns the cached description of `name`, if that is of the topic `id` and its settings are recent enough to
    /// keep.
    fn cached_with_recent_settings(&self, name: &str, id: u128) -> Option<Arc<TopicDescription>> {
        self.cached(name)
            .filter(|cached| cached.metadata.id == id && cached.settings_read_at.elapsed() < SETTINGS_LIFETIME)
    }

    /// Updates the cache with Kafka's answer about one topic, and returns the description that callers should use.
    fn handle_answer(
        &self,
        name: String,
        answer: ClientResult<TopicMetadata>,
        settings: Option<DatedSettings>,
    ) -> Result<Arc<TopicDescription>> {
        // A broker that reports a deleted topic is out of date, so any cached description is better than its answer.
        let is_outdated = answer.as_ref().is_ok_and(|metadata| self.is_deleted(StreamId(metadata.id)));
        if is_outdated && let Some(cached) = self.cached(&name) {
            return Ok(cached);
        }
        let checked = match answer {
            Err(fault) => Err(self.explain(fault, &name)),
            Ok(metadata) if metadata.id == 0 => {
                Err(Error::Refused("this Kafka gives its topics no ids; weirgate needs version 2.8 or later".into()))
            }
            Ok(metadata) if metadata.leaders.is_empty() || is_outdated => Err(Error::NoSuchStream(name.clone())),
            Ok(metadata) => Ok(metadata),
        };
        let metadata = match checked {
            Ok(metadata) => metadata,
            Err(error) => {
                self.cache.lock().remove(name.as_str());
                return Err(error);
            }
        };
        let settings = settings.unwrap_or_else(|| DatedSettings { settings: Arc::default(), read_at: Instant::now() });
        Ok(self.store(name, metadata, settings))
    }

    /// Makes a topic's new description, and puts it in the cache.
    fn store(
        &self,
        name: String,
        mut metadata: TopicMetadata,
        DatedSettings { mut settings, read_at: mut settings_read_at }: DatedSettings,
    ) -> Arc<TopicDescription> {
        let mut cache = self.cache.lock();
        let previous_id = self.last_ids.lock().insert(name.clone(), metadata.id);
        if let Some(previous_id) = previous_id
            && previous_id != metadata.id
        {
            // The name has a new id, so the topic that had it before has been deleted.
            self.note_deleted(previous_id);
        } else if let Some(cached) = cache.get(name.as_str())
            && cached.description.metadata.leaders.len() > metadata.leaders.len()
        {
            // A topic never loses partitions, so this answer is from a broker that has not heard of the latest ones.
            metadata.leaders = cached.description.metadata.leaders.clone();
        }
        // Another caller may have stored newer settings while this one waited for Kafka.
        if let Some(CachedDescription { description: cached, .. }) = cache.get(name.as_str())
            && cached.metadata.id == metadata.id
            && cached.settings_read_at > settings_read_at
        {
            settings = cached.settings.clone();
            settings_read_at = cached.settings_read_at;
        }
        let layout = layout_from(metadata.leaders.len(), &settings);
        let info = StreamInfo { name: name.into(), id: StreamId(metadata.id), layout };
        let description = Arc::new(TopicDescription { info, metadata, settings, settings_read_at });
        let cached = CachedDescription { description: description.clone(), asked_at: Instant::now() };
        cache.insert(description.info.name.clone(), cached);
        description
    }
}
