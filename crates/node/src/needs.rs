//! Finds out what a cluster's groups and tables need, so that `weirgate doctor` can check that without running a node.

use std::sync::Arc;

use weirgate_log::Log;
use weirgate_table::Store;

use crate::catalog::{Catalog, GroupDef};
use crate::config::Config;
use crate::error::{Result, from_log};

/// These are the names that one group needs rights on: its stream, its stream for dead letters, and the Kafka group
/// that it is mirrored to.
pub struct GroupNeeds {
    pub stream: String,
    pub name: String,
    pub dead_letters: String,
    pub kafka_group: String,
}

impl GroupNeeds {
    /// Returns what a group with this name would need if it had the default settings.
    pub fn by_default(config: &Config, stream: &str, name: &str) -> Self {
        Self::of(config, name, &GroupDef { stream: stream.into(), ..GroupDef::default() })
    }

    fn of(config: &Config, name: &str, def: &GroupDef) -> Self {
        Self {
            stream: def.stream.clone(),
            name: name.into(),
            dead_letters: def.configured_dead_letter_stream(name),
            kafka_group: def.kafka_group(config.cluster(), name),
        }
    }
}

/// This is what [`needs_of_cluster`] has found out.
pub struct Needs {
    pub groups: Vec<GroupNeeds>,
    /// This is `None` if no store is given. It is an error unless the given store is that of the cluster's tables.
    pub store: Option<Result<()>>,
}

/// Reads a cluster's catalog to find what its groups and tables need. It changes nothing.
pub async fn needs_of_cluster(log: Arc<dyn Log>, config: &Config) -> Result<Needs> {
    let (journal_name, _layout) = config.journal(&*log);
    let journal = log.stream(&journal_name).await.map_err(from_log)?;
    let catalog = Catalog::read(log, &journal).await?;
    let groups =
        catalog.groups_where(|_, _| true).iter().map(|(key, def)| GroupNeeds::of(config, &key.name, def)).collect();
    let Some(location) = &config.store else { return Ok(Needs { groups, store: None }) };
    let is_shared = true;
    let store = Store::new(location, journal.id.to_string(), config.data.clone(), is_shared)?;
    let may_be_new = !catalog.has_tables();
    Ok(Needs { groups, store: Some(store.check(may_be_new).await) })
}
