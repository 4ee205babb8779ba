//! Finds a group by its stream's name and its own.

use std::sync::Arc;

use weirgate_api::{Error, Reason, limits};
use weirgate_log::StreamInfo;

use crate::catalog::{Catalog, GroupDef, GroupKey};
use crate::error::{Result, stream_replaced};
use crate::node_log::NodeLog;

/// This is a group as it was when it was looked up.
#[derive(Clone)]
pub struct FoundGroup {
    pub stream: StreamInfo,
    pub key: GroupKey,
    pub def: Arc<GroupDef>,
}

pub async fn find_group(catalog: &Catalog, log: &NodeLog, stream: &str, name: &str) -> Result<FoundGroup> {
    limits::check_group_name(name)?;
    let stream = log.stream(stream).await?;
    let key = GroupKey { stream_id: stream.id, name: name.into() };
    // Another node may have made it a moment ago.
    if catalog.group(&key).is_none() {
        catalog.sync().await?;
    }
    if let Some(def) = catalog.group(&key) {
        return Ok(FoundGroup { stream, key, def });
    }
    let stream = &stream.name;
    if find_orphan(catalog, log, stream, name).is_some() {
        return Err(stream_replaced(stream, name));
    }
    let message =
        format!("stream {stream} has no group named {name}; `weirgate group list {stream}` shows those that it has");
    Err(Error::new(Reason::NoSuchGroup, message))
}

/// Finds a group of any stream that has had this name. Such a group is left when another program deletes its stream.
pub fn find_orphan(catalog: &Catalog, log: &NodeLog, stream: &str, name: &str) -> Option<(GroupKey, Arc<GroupDef>)> {
    if !log.capabilities.has_other_clients {
        return None;
    }
    catalog.groups_where(|key, def| &*key.name == name && def.stream == stream).pop()
}
