//! Puts a group's status together from its partitions'.

use weirgate_api::{Group, KeyStatus, Progress};
use weirgate_dispatch::Status;
use weirgate_log::READ_BYTES;

use super::{Found, dead_letters, settings};
use crate::clock::time_of_day;
use crate::{Core, Result};

const MAX_TOP_KEYS: u32 = 1000;
const KEY_BYTES_SHOWN: usize = 1 << 10;
/// The oldest record is looked for in this many partitions, those with the most lag.
const PARTITIONS_DATED: usize = 256;

impl Core {
    pub(super) async fn list_groups(&self, stream: &str) -> Result<Vec<Group>> {
        let streams = if stream.is_empty() { self.user_streams().await? } else { vec![self.stream(stream).await?] };
        let mut groups = Vec::new();
        for stream in streams {
            for key in self.catalog.groups_of(stream.id) {
                let Some(def) = self.catalog.group(&key) else { continue };
                groups.push(self.status_of(&Found { stream: stream.clone(), key, def }, 0).await?);
            }
        }
        Ok(groups)
    }

    pub(crate) async fn group_status(&self, stream: &str, group: &str, top_keys: u32) -> Result<Group> {
        self.status_of(&self.find_group(stream, group).await?, top_keys.min(MAX_TOP_KEYS) as usize).await
    }

    async fn status_of(&self, found: &Found, top_keys: usize) -> Result<Group> {
        // A dispatcher that has just started may not have heard from the log yet.
        let mut inputs = Vec::new();
        for partition in found.stream.partitions() {
            inputs.push((partition.index, self.log().bounds(&partition).await.unwrap_or_default()));
        }
        let asking = self.shards.ask(&found.key, inputs, move |dispatcher, now, partition, bounds| {
            dispatcher.handle_bounds(bounds);
            dispatcher.status(now, partition, top_keys)
        });
        let mut group = Group {
            stream: found.stream.name.to_string(),
            group: found.key.name.to_string(),
            settings: Some(settings::in_effect(&found.def)),
            paused: found.def.paused,
            readers: self.readers.count(&found.key),
            ..Group::default()
        };
        let (mut progress, mut keys, mut last_error) = (Progress::default(), Vec::new(), None);
        for (_, status) in asking.await? {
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
            group.oldest_age_ms =
                self.oldest_timestamp(found, &group).await.map(|time| time_of_day().saturating_sub(time).max(0) as u64);
        }
        Ok(group)
    }

    async fn oldest_timestamp(&self, found: &Found, group: &Group) -> Option<i64> {
        let mut behind: Vec<_> = group.partitions.iter().filter(|partition| partition.floor < partition.end).collect();
        behind.sort_unstable_by_key(|partition| std::cmp::Reverse(partition.end - partition.floor));
        let mut times = Vec::new();
        for partition in behind.into_iter().take(PARTITIONS_DATED) {
            let fetch = self
                .resources
                .cache
                .read(&found.stream.partition(partition.partition), partition.floor, READ_BYTES / 16)
                .await;
            times.extend(fetch.ok().and_then(|fetch| Some(fetch.records(partition.floor).next()?.timestamp)));
        }
        times.into_iter().min()
    }
}
