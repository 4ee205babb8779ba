//! What groups need of a shared log, for a check before they run.

use std::sync::Arc;

use weirgate_log::Log;

use crate::catalog::{Catalog, GroupDef};
use crate::{Config, Result, from_log};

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

/// Reads a cluster's catalog, and changes nothing.
pub async fn needs_of_groups(log: Arc<dyn Log>, config: &Config) -> Result<Vec<GroupNeeds>> {
    let journal = log.stream(&config.journal(&*log).0).await.map_err(from_log)?;
    let groups = Catalog::read(log, &journal).await?.groups_where(|_, _| true);
    Ok(groups.iter().map(|(key, def)| GroupNeeds::of(config, &key.name, def)).collect())
}
