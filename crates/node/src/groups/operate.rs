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
use crate::decoding::{KeyHasher, RecordDecoder, schema_headers};
use crate::error::{Result, interrupted};
use crate::node_log::position::{self, ResolvedPosition};
use crate::shard::each;
use bytes::Bytes;
use weirgate_formats::keys::TypedKey;
use weirgate_formats::{SchemaId, Side};

/// A record that is running is looked at again this often.
const LOOK_EVERY: Duration = Duration::from_millis(20);
/// A pause waits this long for records that are running. Readers have heard of it well before then.
const PAUSE_WAIT: Duration = Duration::from_secs(2);
/// If so many failed records of a partition have plain keys, the others are taken to have such keys too.
const KEYS_THAT_SHOW_THEIR_FORM: usize = 1000;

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
            Some(select_records::Selection::Key(key)) => return self.select_key(found, request.partition, &key).await,
            Some(select_records::Selection::All(true)) => Selection::All,
            Some(select_records::Selection::Offset(offset)) => {
                position::require_partition(&found.stream, request.partition, "an offset")?;
                Selection::Offsets(vec![offset])
            }
            _ => return Err(Error::invalid("say which records, with a key, an offset or all")),
        };
        self.ask_for_selection(found, request.partition, selection).await
    }

    async fn ask_for_selection(
        &self,
        found: &FoundGroup,
        partition: Option<u32>,
        selection: Selection,
    ) -> Result<OffsetsByPartition> {
        let partitions = each(position::partitions(&found.stream, partition)?);
        self.router.call(&found.stream, Select(found.key.clone(), selection), partitions).await
    }

    /// Selects the failed records of a key that a user has typed.
    ///
    /// A group in key order finds a key by its hash, if it is typed as the group compares it. Otherwise the failed
    /// records are read.
    async fn select_key(&self, found: &FoundGroup, partition: Option<u32>, key: &[u8]) -> Result<OffsetsByPartition> {
        let typed = TypedKey::new(key);
        let is_in_key_order = found.def.resolved_settings().order == Order::Key;
        if is_in_key_order {
            // The two differ only if the key is typed in base64.
            let mut spellings = vec![key, typed.bytes()];
            spellings.dedup();
            for exact in spellings {
                let ids = || Vec::from_iter(SchemaId::of(Side::Key, exact, None));
                let mut keys = KeyHasher::new(&found.def, &self.log, ids).await?;
                let selection = Selection::Key(Bytes::copy_from_slice(keys.comparable(exact, None)));
                let selected = self.ask_for_selection(found, partition, selection).await?;
                if selected.iter().any(|(_, offsets)| !offsets.is_empty()) {
                    return Ok(selected);
                }
            }
        }
        let mut decoder = RecordDecoder::for_keys(self.log.registry.clone());
        let typed = decoder.read_typed_key(key).await?;
        let mut selected = self.ask_for_selection(found, partition, Selection::All).await?;
        for (partition, offsets) in &mut selected {
            let partition = found.stream.partition(*partition);
            if is_in_key_order && self.are_keys_plain(&partition, offsets).await? {
                offsets.clear();
            }
            for offset in std::mem::take(offsets) {
                if let Some(record) = self.log.record_at(&partition, offset).await?
                    && decoder.has_key(&record, &typed).await?
                {
                    offsets.push(offset);
                }
            }
        }
        Ok(selected)
    }

    /// Returns true if there are many `offsets`, and the keys of the first can each be typed in only one way. That
    /// spares reading a million records for a key that is misspelt.
    async fn are_keys_plain(&self, partition: &PartitionId, offsets: &[Offset]) -> Result<bool> {
        let Some(first_offsets) = offsets.get(..KEYS_THAT_SHOW_THEIR_FORM) else { return Ok(false) };
        for offset in first_offsets {
            let Some(record) = self.log.record_at(partition, *offset).await? else { continue };
            let may_be_encoded =
                record.key.as_ref().is_some_and(|key| matches!(key.first(), Some(0 | 1 | b'{' | b'"')));
            if may_be_encoded || schema_headers(&record).key.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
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
