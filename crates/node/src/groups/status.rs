//! Puts a group's status together from its partitions'.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use weirgate_api::{Condition, Group, KeyStatus, Progress, Reason};
use weirgate_dispatch::Status;
use weirgate_journal::FeatureLevel;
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
/// A drain gives up in a group that has never had a success, once all has been tried and so many records are failing.
const FAILURES_TO_GIVE_UP: u64 = 16;

/// This says what a status must have.
#[derive(Clone, Copy)]
pub(super) struct Detail {
    pub top_keys: u32,
    pub freshness: Freshness,
    /// As in `GetGroupRequest`.
    pub for_drain: bool,
}

impl Detail {
    pub const LEAST: Self = Self { top_keys: 0, freshness: Freshness::Flowing, for_drain: false };
}

/// This is what a drain must do about an outage. Waiting for a success could take for ever.
#[derive(PartialEq)]
enum DrainStep {
    /// There is no outage, or some record has yet to be tried.
    Wait,
    UseAttempts,
    /// The workers are most likely broken, so no record should pay for that.
    GiveUp,
}

fn drain_step(statuses: &[(Status, u32)]) -> DrainStep {
    let all = || statuses.iter().map(|(status, _)| status);
    let has_succeeded = all().any(|status| status.partition.progress.unwrap_or_default().succeeded);
    if all().any(|status| status.has_untried) || !all().any(|status| status.partition.condition() == Condition::Outage)
    {
        DrainStep::Wait
    } else if has_succeeded || all().map(|status| status.failing).sum::<u64>() < FAILURES_TO_GIVE_UP {
        DrainStep::UseAttempts
    } else {
        DrainStep::GiveUp
    }
}

impl Core {
    pub(super) async fn list_groups(self: &Arc<Self>, stream: &str, caller: &Caller) -> Result<Vec<Group>> {
        let mut groups = Vec::new();
        for stream in self.streams_named(stream, caller).await? {
            groups.extend(self.groups_of(&stream).map(|(_, status)| status).try_collect::<Vec<_>>().await?);
        }
        Ok(groups)
    }

    /// By name.
    pub(crate) fn groups_of<'a>(self: &'a Arc<Self>, stream: &StreamInfo) -> BoxStream<'a, (Arc<str>, Result<Group>)> {
        let find = |key| Some(Found { stream: stream.clone(), def: self.catalog.group(&key)?, key });
        let found: Vec<_> = self.catalog.groups_of(stream.id).into_iter().filter_map(find).collect();
        let at_once = (STATUSES_AT_ONCE / stream.layout.partitions as usize).max(1);
        if !found.is_empty() {
            self.catalog.see(stream);
        }
        let status =
            move |found: Found| async move { (found.key.name.clone(), self.status_of(&found, Detail::LEAST).await) };
        let is_there = |(_, status): &(_, Result<Group>)| {
            std::future::ready(!status.as_ref().is_err_and(|error| error.reason() == Reason::NoSuchGroup))
        };
        futures::stream::iter(found).map(status).buffered(at_once).filter(is_there).boxed()
    }

    pub(crate) async fn group_status(
        self: &Arc<Self>,
        stream: &str,
        group: &str,
        top_keys: u32,
        freshness: Freshness,
    ) -> Result<Group> {
        self.status_of(&self.find_group(stream, group).await?, Detail { top_keys, freshness, for_drain: false }).await
    }

    /// Each partition's status, with its number of readers.
    pub(super) async fn statuses(
        &self,
        found: &Found,
        detail: Detail,
        ends_outage: bool,
    ) -> Result<Vec<(Status, u32)>> {
        let top_keys = detail.top_keys.min(MAX_TOP_KEYS) as usize;
        let question = GroupStatus { group: found.key.clone(), top_keys, freshness: detail.freshness, ends_outage };
        self.ask(&found.stream, question, each(0..found.stream.layout.partitions)).await
    }

    pub(super) async fn status_of(self: &Arc<Self>, found: &Found, detail: Detail) -> Result<Group> {
        let (Found { stream, key, def }, top_keys) = (found, detail.top_keys.min(MAX_TOP_KEYS) as usize);
        let mut statuses = self.statuses(found, detail, false).await?;
        let sum = |figure: fn(Progress) -> u64| {
            statuses.iter().map(|(status, _)| figure(status.partition.progress.unwrap_or_default())).sum::<u64>()
        };
        let has_lost_letters =
            sum(|progress| progress.dead) > 0 && self.audit_letters_if_due(found, sum(|it| it.dead_total)).await;
        let ends_outage = detail.for_drain && !def.paused && drain_step(&statuses) == DrainStep::UseAttempts;
        if has_lost_letters || ends_outage {
            statuses = self.statuses(found, detail, ends_outage).await?;
        }
        // A drain gives up when this count grows. An owner of an earlier release says too little to judge by, so its count stands.
        if drain_step(&statuses) != DrainStep::GiveUp && self.catalog.level() >= FeatureLevel::SECOND {
            statuses.iter_mut().for_each(|(status, _)| status.partition.failed_probes = 0);
        }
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
