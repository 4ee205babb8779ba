//! Puts a group's status together from its partitions'.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use weirgate_api::{Group, KeyStatus, Progress, Reason};
use weirgate_dispatch::Status;
use weirgate_log::{Freshness, PartitionId, READ_BYTES, StreamInfo};

use super::questions::GroupStatus;
use super::{Found, dead_letters, settings};
use crate::access::Caller;
use crate::clock::time_of_day;
use crate::cluster::each;
use crate::{Core, Result};

const MAX_TOP_KEYS: u32 = 1000;
/// Of partitions. Those asked for together share their commits.
const STATUSES_AT_ONCE: usize = 256;
const KEY_BYTES_SHOWN: usize = 1 << 10;
/// The oldest record is looked for in this many partitions, those with the most lag.
const PARTITIONS_DATED: usize = 256;

impl Core {
    pub(super) async fn list_groups(&self, stream: &str, caller: &Caller) -> Result<Vec<Group>> {
        let mut groups = Vec::new();
        for stream in self.streams_named(stream, caller).await? {
            groups.extend(self.groups_of(&stream).map(|(_, status)| status).try_collect::<Vec<_>>().await?);
        }
        Ok(groups)
    }

    /// By name.
    pub(crate) fn groups_of<'a>(&'a self, stream: &StreamInfo) -> BoxStream<'a, (Arc<str>, Result<Group>)> {
        let find = |key| Some(Found { stream: stream.clone(), def: self.catalog.group(&key)?, key });
        let found: Vec<_> = self.catalog.groups_of(stream.id).into_iter().filter_map(find).collect();
        let at_once = (STATUSES_AT_ONCE / stream.layout.partitions as usize).max(1);
        if !found.is_empty() {
            self.catalog.see(stream);
        }
        let status = move |found: Found| async move {
            (found.key.name.clone(), self.status_of(&found, 0, Freshness::Flowing).await)
        };
        let is_there = |(_, status): &(_, Result<Group>)| {
            std::future::ready(!status.as_ref().is_err_and(|error| error.reason() == Reason::NoSuchGroup))
        };
        futures::stream::iter(found).map(status).buffered(at_once).filter(is_there).boxed()
    }

    pub(crate) async fn group_status(
        &self,
        stream: &str,
        group: &str,
        top_keys: u32,
        freshness: Freshness,
    ) -> Result<Group> {
        self.status_of(&self.find_group(stream, group).await?, top_keys.min(MAX_TOP_KEYS) as usize, freshness).await
    }

    async fn status_of(&self, found: &Found, top_keys: usize, freshness: Freshness) -> Result<Group> {
        let Found { stream, key, def } = found;
        let statuses = self
            .ask(stream, GroupStatus { group: key.clone(), top_keys, freshness }, each(0..stream.layout.partitions))
            .await?;
        let kafka_group = self.is_shared().then(|| def.kafka_group(&self.resources.cluster, &key.name));
        let mut group = Group {
            stream: stream.name.to_string(),
            group: key.name.to_string(),
            settings: Some(settings::in_effect(def, kafka_group)),
            paused: def.paused,
            readers: statuses.iter().map(|(_, readers)| *readers).max().unwrap_or(0),
            ..Group::default()
        };
        let (mut progress, mut keys, mut last_error) = (Progress::default(), Vec::new(), None);
        for (status, _) in statuses {
            progress.add(&status.partition.progress.unwrap_or_default());
            group.partitions.push(status.partition);
            keys.extend(status.top_keys);
            last_error = last_error.max(status.last_error);
        }
        (group.progress, group.last_error) = (Some(progress), last_error.unwrap_or_default().1);
        keys.sort_unstable_by_key(|(key, _)| Status::rank(key));
        for (status, letter) in keys.into_iter().take(top_keys) {
            let source = found.stream.partition(status.partition);
            let record =
                dead_letters::original(&self.resources, &source, found.def.id, status.offset, letter.as_ref()).await;
            let key = record
                .ok()
                .flatten()
                .and_then(|record| record.key)
                .map(|key| key.slice(..key.len().min(KEY_BYTES_SHOWN)));
            group.top_keys.push(KeyStatus { key, ..status });
        }
        if top_keys > 0 {
            group.oldest_age_ms = self.oldest_age(found, &group).await;
        }
        Ok(group)
    }

    async fn oldest_age(&self, found: &Found, group: &Group) -> Option<u64> {
        let mut behind: Vec<_> = group.partitions.iter().filter(|partition| partition.floor < partition.end).collect();
        behind.sort_unstable_by_key(|partition| std::cmp::Reverse(partition.end - partition.floor));
        let mut oldest = None;
        for partition in behind.into_iter().take(PARTITIONS_DATED) {
            oldest = oldest.max(self.age_at(&found.stream.partition(partition.partition), partition.floor).await);
        }
        oldest
    }

    /// By its timestamp, the age of the first record from `offset` on.
    pub(crate) async fn age_at(&self, partition: &PartitionId, offset: u64) -> Option<u64> {
        let (offset, fetch) = match self.resources.cache.read(partition, offset, READ_BYTES / 16).await {
            Err(weirgate_log::Error::Trimmed { start, .. }) => {
                (start, self.resources.cache.read(partition, start, READ_BYTES / 16).await.ok()?)
            }
            fetch => (offset, fetch.ok()?),
        };
        Some(time_of_day().saturating_sub(fetch.records(offset).next()?.timestamp).max(0) as u64)
    }
}
