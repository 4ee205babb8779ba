//! Puts a group's status together from those of its partitions.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use weirgate_api::{
    Condition, GetGroupRequest, Group, GroupPartition, KeyStatus, ListGroupsRequest, ListGroupsResponse, Progress,
    Reason,
};
use weirgate_dispatch::{Redrive, Status};
use weirgate_journal::FeatureLevel;
use weirgate_log::{Freshness, StreamInfo};

use super::found::FoundGroup;
use super::requests::GroupStatus;
use super::{Groups, settings};
use crate::access::{Caller, Operation};
use crate::dead_letters;
use crate::decoding::RecordDecoder;
use crate::error::Result;
use crate::node_log::Backlog;
use crate::shard::each;
use weirgate_api::{Records, text};
use weirgate_formats::keys;

const MAX_TOP_KEYS: u32 = 1000;
/// The statuses of so many partitions are asked for together, so that they share their commits.
const PARTITIONS_AT_ONCE: usize = 256;
const KEY_BYTES_SHOWN: usize = 1 << 10;
/// The oldest record is looked for in only this many partitions, those with the most lag.
const PARTITIONS_DATED: usize = 256;
/// A drain gives up in a group that has never had a success, once all has been tried and so many records are failing.
const FAILURES_TO_GIVE_UP: u64 = 16;

/// This says what a status must have.
#[derive(Clone, Copy)]
pub struct Detail {
    /// How many keys to name, of those that hold back the most records.
    top_keys: usize,
    freshness: Freshness,
    /// Whether the caller waits for the group to finish, so that an outage must not last for ever.
    for_drain: bool,
}

impl Detail {
    pub const LEAST: Self = Self { top_keys: 0, freshness: Freshness::Flowing, for_drain: false };

    /// Makes a request for this much detail, which changes nothing in the group.
    fn request_for(self, found: &FoundGroup) -> GroupStatus {
        GroupStatus { group: found.key.clone(), top_keys: self.top_keys, freshness: self.freshness, ends_outage: false }
    }
}

/// This is what all of a group's dispatchers have said.
pub struct PartitionStatuses {
    pub partitions: Vec<Status>,
    readers: u32,
}

/// This is what a drain must do about an outage. Waiting for a success could take for ever.
#[derive(PartialEq)]
enum DrainStep {
    /// There is no outage, or some record has yet to be tried.
    Wait,
    /// The outage is ended, so that failures use up attempts again and the drain can finish.
    UseAttempts,
    /// The workers are most likely broken, so no record should use up its attempts.
    GiveUp,
}

impl PartitionStatuses {
    fn progress(&self) -> Progress {
        let mut sum = Progress::default();
        for status in &self.partitions {
            sum.add(&status.partition.progress.unwrap_or_default());
        }
        sum
    }

    fn drain_step(&self) -> DrainStep {
        let all = || self.partitions.iter();
        let has_outage = all().any(|status| status.partition.condition() == Condition::Outage);
        if !has_outage || all().any(|status| status.has_untried) {
            return DrainStep::Wait;
        }
        let has_succeeded = all().any(|status| status.partition.progress.unwrap_or_default().succeeded);
        let failing: u64 = all().map(|status| status.failing).sum();
        if has_succeeded || failing < FAILURES_TO_GIVE_UP { DrainStep::UseAttempts } else { DrainStep::GiveUp }
    }
}

impl Groups {
    pub async fn get(self: &Arc<Self>, caller: &Caller, request: GetGroupRequest) -> Result<Group> {
        caller.authorize(Operation::GetGroup, &request)?;
        let found = self.find(&request.stream, &request.group).await?;
        let top_keys = request.top_keys.min(MAX_TOP_KEYS) as usize;
        self.status(&found, Detail { top_keys, freshness: Freshness::Flowing, for_drain: request.for_drain }).await
    }

    pub async fn list(self: &Arc<Self>, caller: &Caller, request: ListGroupsRequest) -> Result<ListGroupsResponse> {
        caller.authorize(Operation::ListGroups, &request)?;
        let mut groups = Vec::new();
        for stream in self.log.one_or_all_streams(&request.stream).await? {
            if caller.check_stream(&stream.name).is_ok() {
                let statuses = self.statuses_in(&stream).map(|(_, status)| status);
                groups.extend(statuses.try_collect::<Vec<_>>().await?);
            }
        }
        Ok(ListGroupsResponse { groups })
    }

    /// Returns the name and the status of each of a stream's groups, in order of name.
    pub fn statuses_in<'a>(self: &'a Arc<Self>, stream: &StreamInfo) -> BoxStream<'a, (Arc<str>, Result<Group>)> {
        let find = |key| Some(FoundGroup { stream: stream.clone(), def: self.catalog.group(&key)?, key });
        let groups: Vec<_> = self.catalog.groups_of(stream.id).into_iter().filter_map(find).collect();
        if !groups.is_empty() {
            self.catalog.note_stream(stream);
        }
        let status_unless_deleted = move |found: FoundGroup| async move {
            match self.status(&found, Detail::LEAST).await {
                Err(error) if error.reason() == Reason::NoSuchGroup => None,
                status => Some((found.key.name, status)),
            }
        };
        let at_once = (PARTITIONS_AT_ONCE / stream.layout.partitions as usize).max(1);
        futures::stream::iter(groups)
            .map(status_unless_deleted)
            .buffered(at_once)
            .filter_map(std::future::ready)
            .boxed()
    }

    /// Returns a group's status with no keys in it.
    pub(super) async fn summary(self: &Arc<Self>, stream: &str, name: &str, freshness: Freshness) -> Result<Group> {
        let found = self.find(stream, name).await?;
        self.status(&found, Detail { freshness, ..Detail::LEAST }).await
    }

    pub(super) async fn partition_statuses(&self, found: &FoundGroup, detail: Detail) -> Result<PartitionStatuses> {
        self.ask_every_partition(found, detail.request_for(found)).await
    }

    async fn ask_every_partition(&self, found: &FoundGroup, request: GroupStatus) -> Result<PartitionStatuses> {
        let responses = self.router.call(&found.stream, request, each(0..found.stream.layout.partitions)).await?;
        let readers = responses.iter().map(|(_, readers)| *readers).max().unwrap_or(0);
        Ok(PartitionStatuses { partitions: responses.into_iter().map(|(status, _)| status).collect(), readers })
    }

    /// Asks for the partitions' statuses. If they show lost letters, or an outage that a drain must end, it acts on
    /// that and asks again.
    async fn settled_statuses(self: &Arc<Self>, found: &FoundGroup, detail: Detail) -> Result<PartitionStatuses> {
        let mut statuses = self.partition_statuses(found, detail).await?;
        let progress = statuses.progress();
        let has_lost_letters = progress.dead > 0 && self.audit_letters_if_due(found, progress.dead_total).await;
        let ends_outage = detail.for_drain && !found.def.paused && statuses.drain_step() == DrainStep::UseAttempts;
        if has_lost_letters || ends_outage {
            let request = GroupStatus { ends_outage, ..detail.request_for(found) };
            statuses = self.ask_every_partition(found, request).await?;
        }
        // A drain gives up when `failed_probes` grows, so the count is shown only if the drain should give up. An owner
        // of an earlier release says too little to judge that by, so below feature level 2 its count stands.
        if statuses.drain_step() != DrainStep::GiveUp && self.catalog.level() >= FeatureLevel::SECOND {
            for status in &mut statuses.partitions {
                status.partition.failed_probes = 0;
            }
        }
        Ok(statuses)
    }

    async fn status(self: &Arc<Self>, found: &FoundGroup, detail: Detail) -> Result<Group> {
        let FoundGroup { stream, key, def } = found;
        let statuses = self.settled_statuses(found, detail).await?;
        let mut group = Group {
            stream: stream.name.to_string(),
            group: key.name.to_string(),
            settings: Some(settings::in_effect(def, self.mirror.kafka_group_of(key, def))),
            paused: def.paused,
            readers: statuses.readers,
            progress: Some(statuses.progress()),
            ..Group::default()
        };
        let mut keys = Vec::new();
        let mut last_error = None;
        for status in statuses.partitions {
            group.partitions.push(status.partition);
            keys.extend(status.top_keys);
            last_error = last_error.max(status.last_error);
        }
        if let Some((_time, error)) = last_error {
            group.last_error = error;
        }
        if detail.top_keys > 0 {
            let mut decoder = RecordDecoder::for_keys(self.log.registry.clone());
            keys.sort_unstable_by_key(|(key, _)| Status::rank(key));
            for (status, redrive) in keys.into_iter().take(detail.top_keys) {
                group.top_keys.push(self.with_key(found, status, redrive, &mut decoder).await);
            }
            let backlog = |status: &GroupPartition| Backlog {
                partition: status.partition,
                position: status.floor,
                lag: status.end.saturating_sub(status.floor),
            };
            let backlogs = group.partitions.iter().map(backlog).collect();
            group.oldest_age_ms = self.log.oldest_age(stream, backlogs, PARTITIONS_DATED).await;
        }
        Ok(group)
    }

    /// Fills in the key of `status` by reading its record, because a dispatcher knows a key only by its hash. The key
    /// stays empty if the record cannot be read.
    async fn with_key(
        &self,
        found: &FoundGroup,
        status: KeyStatus,
        redrive: Option<Redrive>,
        decoder: &mut RecordDecoder,
    ) -> KeyStatus {
        let source = found.stream.partition(status.partition);
        let record = dead_letters::original(&self.log, &source, found.def.id(), status.offset, redrive.as_ref()).await;
        let Ok(Some(record)) = record else { return status };
        let Some(key) = &record.key else { return status };
        let decoded = decoder.key_texts(&Records::from_iter([&record])).await.pop();
        let key_text = decoded.unwrap_or_else(|| keys::typeable(key).into());
        KeyStatus {
            key: Some(key.slice(..key.len().min(KEY_BYTES_SHOWN))),
            key_text: Some(text::cut(&key_text, KEY_BYTES_SHOWN).into()),
            ..status
        }
    }
}
