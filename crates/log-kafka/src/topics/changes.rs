//! Creates, alters and deletes topics, and waits for such a change to reach the brokers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weirgate_log::{Error, Result, StreamLayout};

use super::{TopicDescription, Topics};
use crate::cluster::NeededRight;
use crate::ffi::{CreateMode, NO_BROKER};
use crate::new_topic::NewTopic;
use crate::topic_settings::settings_for;

/// A change gets this long to reach the broker that is asked about it.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(10);
/// While a change has not reached that broker, it is asked again after this long.
const PROPAGATION_PAUSE: Duration = Duration::from_millis(10);

impl Topics {
    /// Creates a topic, or only checks that it could be created. This does not wait for the brokers to hear of it.
    pub async fn create(&self, name: &str, layout: StreamLayout, mode: CreateMode) -> Result<()> {
        let broker_count = self.broker_count().await?;
        NewTopic::new(&self.cluster, name, layout, broker_count).create(mode).await
    }

    /// Adds partitions to a topic and changes its settings to match `layout`, and waits for that to show.
    pub async fn alter(&self, name: &str, layout: StreamLayout) -> Result<Arc<TopicDescription>> {
        let old = self.refresh(name).await?.info.layout;
        if layout.partitions < old.partitions {
            return Err(Error::CannotShrink { stream: name.into(), count: old.partitions });
        }
        if layout.partitions > old.partitions {
            let grown = self.cluster.admin.grow_topic(name, layout.partitions).await;
            grown.map_err(|fault| self.cluster.explain(fault, NeededRight::Topic("Alter", name)))?;
        }
        let changes = settings_for(layout, Some(old));
        if !changes.is_empty() {
            let set = self.cluster.admin.set_topic_settings(name, &changes).await;
            set.map_err(|fault| self.cluster.explain(fault, NeededRight::Topic("AlterConfigs", name)))?;
        }
        let shows_changes = |now: &TopicDescription| {
            // A setting that cannot be read is taken to have changed.
            let shows = |(name, value): &(&str, String)| now.settings.get(*name).is_none_or(|shown| shown == value);
            now.info.layout.partitions >= layout.partitions && changes.iter().all(shows)
        };
        self.wait_until(name, shows_changes).await
    }

    /// Describes a topic again and again, until it exists, `is_ready` accepts it, and each of its partitions has a
    /// leader.
    ///
    /// After [`PROPAGATION_TIMEOUT`] this returns the latest answer, whatever that is.
    pub async fn wait_until(
        &self,
        name: &str,
        is_ready: impl Fn(&TopicDescription) -> bool,
    ) -> Result<Arc<TopicDescription>> {
        let started = Instant::now();
        loop {
            // Drop the cached description, so that the topic's settings are read again too.
            self.cache.lock().remove(name);
            let result = self.refresh(name).await;
            if started.elapsed() > PROPAGATION_TIMEOUT {
                return result;
            }
            match result {
                Ok(topic) if is_ready(&topic) && !topic.metadata.leaders.contains(&NO_BROKER) => return Ok(topic),
                Ok(_) | Err(Error::NoSuchStream(_)) => tokio::time::sleep(PROPAGATION_PAUSE).await,
                Err(error) => return Err(error),
            }
        }
    }

    /// Deletes a topic, and remembers its id so that a broker which still reports it is not believed.
    pub async fn delete(&self, name: &str) -> Result<()> {
        let id = self.refresh(name).await?.metadata.id;
        let deleted = self.cluster.admin.delete_topic(name).await;
        deleted.map_err(|fault| self.cluster.explain(fault, NeededRight::Topic("Delete", name)))?;
        self.note_deleted(id);
        self.cache.lock().remove(name);
        Ok(())
    }
}
