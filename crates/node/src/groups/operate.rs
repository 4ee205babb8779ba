//! What an operator does to a group's records and position: retry, skip and seek.

use std::sync::Arc;
use std::time::Duration;

use weirgate_api::{
    Condition, Error, Order, Reason, RecordCount, Seek, SeekGroupRequest, SeekGroupResponse, SelectRecords,
    select_records,
};
use weirgate_dispatch::{Selection, Status, Verb};
use weirgate_ids::Offset;
use weirgate_journal::FeatureLevel;
use weirgate_log::{Freshness, PartitionId, StreamInfo};

use super::Groups;
use super::found::FoundGroup;
use super::requests::{Intervene, SeekGroup, Select};
use super::status::Detail;
use crate::access::{Caller, Operation};
use crate::catalog::{EditResult, run_edit};
use crate::error::{Result, interrupted};
use crate::node_log::position::{self, ResolvedPosition};
use crate::shard::each;

/// A record that is running is looked at again this often.
const LOOK_EVERY: Duration = Duration::from_millis(20);
/// A pause waits this long for records that are running. Readers have heard of it well before then.
const PAUSE_WAIT: Duration = Duration::from_secs(2);

/// Each pair is a partition, with the offsets of some of its records.
type OffsetsByPartition = Vec<(u32, Vec<Offset>)>;

impl Groups {
    pub async fn retry(&self, caller: &Caller, request: SelectRecords) -> Result<RecordCount> {
        caller.authorize(Operation::RetryRecords, &request)?;
        self.intervene(Verb::Retry, request).await
    }

    pub async fn skip(&self, caller: &Caller, request: SelectRecords) -> Result<RecordCount> {
        caller.authorize(Operation::SkipRecords, &request)?;
        if !request.drop {
            return self.intervene(Verb::Skip, request).await;
        }
        self.cluster.require_level(FeatureLevel::SECOND, "dropping records")?;
        self.intervene(Verb::Drop, request).await
    }

    /// Acts on the selected records. For one that is running it waits, and acts if that record fails again.
    async fn intervene(&self, verb: Verb, request: SelectRecords) -> Result<RecordCount> {
        let found = self.find(&request.stream, &request.group).await?;
        let mut pending = self.select(&found, request).await?;
        pending.retain(|(_, offsets)| !offsets.is_empty());
        let mut records = 0;
        loop {
            let request = Intervene(found.key.clone(), verb);
            for (partition, done) in self.router.call(&found.stream, request, std::mem::take(&mut pending)).await? {
                if let Some(failure) = done.failure {
                    return Err(Error::new(Reason::StorageFailed, failure));
                }
                records += done.count;
                if !done.pending.is_empty() {
                    pending.push((partition, done.pending));
                }
            }
            if pending.is_empty() {
                return Ok(RecordCount { records });
            }
            self.wait_to_look_again().await?;
        }
    }

    async fn select(&self, found: &FoundGroup, request: SelectRecords) -> Result<OffsetsByPartition> {
        let selection = match request.selection {
            Some(select_records::Selection::Key(key)) => Selection::Key(key),
            Some(select_records::Selection::All(true)) => Selection::All,
            Some(select_records::Selection::Offset(offset)) => {
                position::require_partition(&found.stream, request.partition, "an offset")?;
                Selection::Offsets(vec![offset])
            }
            _ => return Err(Error::invalid("say which records, with a key, an offset or all")),
        };
        let partitions = each(position::partitions(&found.stream, request.partition)?);
        let mut selected =
            self.router.call(&found.stream, Select(found.key.clone(), selection.clone()), partitions).await?;
        // Only a group in key order knows its records' keys. Any other has selected all its failed records.
        if let Selection::Key(key) = &selection
            && found.def.resolved_settings().order != Order::Key
        {
            for (partition, offsets) in &mut selected {
                *offsets = self.offsets_with_key(&found.stream.partition(*partition), offsets, key).await?;
            }
        }
        Ok(selected)
    }

    async fn offsets_with_key(&self, partition: &PartitionId, offsets: &[Offset], key: &[u8]) -> Result<Vec<Offset>> {
        let mut matching = Vec::new();
        for offset in offsets {
            let record = self.log.record_at(partition, *offset).await?;
            if record.is_some_and(|record| record.key.as_deref() == Some(key)) {
                matching.push(*offset);
            }
        }
        Ok(matching)
    }

    async fn wait_to_look_again(&self) -> Result<()> {
        self.lifecycle.unless_stopping(tokio::time::sleep(LOOK_EVERY)).await.map_err(|_| interrupted())
    }

    async fn wait_for_partitions(&self, found: &FoundGroup, is_settled: impl Fn(&Status) -> bool) -> Result<()> {
        loop {
            let statuses = self.partition_statuses(found, Detail::LEAST).await?;
            if statuses.partitions.iter().all(&is_settled) {
                return Ok(());
            }
            self.wait_to_look_again().await?;
        }
    }

    /// Waits a short while for a paused group's readers to give back what they had not started.
    pub(super) async fn wait_for_pause(&self, found: &FoundGroup) -> Result<()> {
        let is_idle = |status: &Status| status.partition.progress.unwrap_or_default().running == 0;
        tokio::time::timeout(PAUSE_WAIT, self.wait_for_partitions(found, is_idle)).await.unwrap_or(Ok(()))
    }

    /// Waits until every reader that had records from before a seek has stopped, or its lease has ended.
    async fn wait_for_earlier_readers(&self, found: &FoundGroup) -> Result<()> {
        let is_clear =
            |status: &Status| !status.has_revoked_seats && status.partition.condition() != Condition::Waiting;
        self.wait_for_partitions(found, is_clear).await.map_err(|error| {
            let message = format!("the group was moved, but records from before may still be running: {error}");
            Error::new(Reason::Interrupted, message)
        })
    }

    pub async fn seek(self: &Arc<Self>, caller: &Caller, request: SeekGroupRequest) -> Result<SeekGroupResponse> {
        caller.authorize(Operation::SeekGroup, &request)?;
        position::require(&request.to)?;
        Ok(SeekGroupResponse { partitions: run_edit("seek a group", self, |groups| groups.try_seek(request)).await? })
    }

    async fn try_seek(self: Arc<Self>, request: SeekGroupRequest) -> EditResult<Vec<Seek>> {
        let stream = self.log.fresh_stream(&request.stream).await?;
        let found = match self.find(&stream.name, &request.group).await {
            Ok(found) => found,
            Err(error) if error.reason() == Reason::StreamReplaced && request.partition.is_none() => {
                return self.seek_into_new_stream(&stream, &request).await;
            }
            Err(error) => return Err(error.into()),
        };
        let positions = self.log.resolve(&found.stream, request.partition, &request.to).await?;
        let inputs = positions.into_iter().map(|position| (position.partition, position));
        let seek = SeekGroup { group: found.key.clone(), dry_run: request.dry_run };
        let seeks = self.router.call(&found.stream, seek, inputs).await?;
        if !request.dry_run {
            self.wait_for_earlier_readers(&found).await?;
        }
        Ok(seeks)
    }

    /// Moves a group of a deleted stream into the stream that has taken its name.
    async fn seek_into_new_stream(
        self: &Arc<Self>,
        stream: &StreamInfo,
        request: &SeekGroupRequest,
    ) -> EditResult<Vec<Seek>> {
        let positions = self.log.resolve(stream, None, &request.to).await?;
        if !request.dry_run {
            self.adopt(stream, &request.group, &positions).await?;
            // This returns once every shard has committed the group's new start.
            self.summary(&stream.name, &request.group, Freshness::Flowing).await?;
        }
        let describe = |position: &ResolvedPosition| Seek {
            partition: position.partition,
            from: position.bounds.start,
            to: position.offset,
            skipped: position.offset.saturating_sub(position.bounds.start),
            repeated: 0,
        };
        Ok(positions.iter().map(describe).collect())
    }
}
