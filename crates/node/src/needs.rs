//! What a cluster's groups and tables need, for a check before a node runs.

use std::sync::Arc;

use weirgate_log::Log;
use weirgate_table::Store;

use crate::catalog::{Catalog, GroupDef};
use crate::config::Config;
use crate::error::{Result, from_log};

pub struct GroupNeeds {
    pub stream: String,
    pub name: String,
    pub dead_letters: String,
    pub kafka_group: String,
}

impl GroupNeeds {
    pub fn by_default(config: &Config, stream: &str, name: &str) -> Self {
        Self::of(config, name, &GroupDef { stream: stream.into(), ..GroupDef::default() })
    }

    fn of(config: &Config, name: &str, def: &GroupDef) -> Self {
        Self {
            stream: def.stream.clone(),
            name: name.into(),
            dead_letters: def.dead_letter(name),
            kafka_group: def.kafka_group(config.cluster(), name),
        }
    }
}

pub struct Needs {
    pub groups: Vec<GroupNeeds>,
    /// Whether the store, if one is given, is that of the cluster's tables.
    pub store: Option<Result<()>>,
}

/// Reads a cluster's catalog, and changes nothing.
pub async fn needs_of_cluster(log: Arc<dyn Log>, config: &Config) -> Result<Needs> {
    let journal = log.stream(&config.journal(&*log).0).await.map_err(from_log)?;
    let catalog = Catalog::read(log, &journal).await?;
    let groups =
        catalog.groups_where(|_, _| true).iter().map(|(key, def)| GroupNeeds::of(config, &key.name, def)).collect();
    let Some(location) = &config.store else { return Ok(Needs { groups, store: None }) };
    let store = Store::new(location, journal.id.to_string(), config.data.clone(), true)?;
    Ok(Needs { groups, store: Some(store.check(!catalog.has_tables()).await) })
}
