//! The decisions that concern all of a partition's consumers at once. One task makes them all, so a truncation and a
//! consumer's new position can never pass each other.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirgate_api::{Consumer, ConsumerKind, Error, Reason, Seek, text};
use weirgate_dispatch::{Millis, Status};
use weirgate_ids::{Offset, TableId};
use weirgate_log::{Bounds, PartitionId, Usage};
use weirgate_manifest::{Change, ManifestDelta, ManifestVersion};

use super::Owner;
use super::slots::has_begun;
use crate::catalog::GroupKey;
use crate::error::Result;
use crate::node_log::position::{ResolvedPosition, outside};
use crate::partition_key::PartitionKey;
use crate::shard::manifests::ManifestKey;
use crate::shard::partitions::ExpiredCursor;
use crate::shard::resources::ShardResources;
use crate::tasks;

/// Of the cursors that expire at one moment, only this many are logged by name.
const EXPIRIES_LOGGED: usize = 20;

/// This is what a table's replica sends to the shard that has its manifest in one partition.
#[derive(Clone, Serialize, Deserialize)]
pub struct ManifestProposal {
    /// Where the table starts, if it is new to the partition.
    pub start: Offset,
    /// The version of the manifest that the replica knows.
    #[serde(rename = "basis")]
    pub known: ManifestVersion,
    /// With no change, the replica only asks what is new.
    pub change: Option<Change>,
    /// Whether the table begins with another's rows, so that `start` holds even if the stream now starts later.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_copy: bool,
}

/// Logs how much each of these cursors had not read.
async fn log_expiries(resources: Arc<ShardResources>, expired: Vec<ExpiredCursor>) {
    for ExpiredCursor { partition, id, offset } in expired.iter().take(EXPIRIES_LOGGED) {
        let Some(stream) = resources.catalog.seen_stream(partition.stream_id) else { continue };
        let partition = stream.partition(partition.index);
        let id = text::printable(id.as_bytes());
        match resources.log.engine.bounds(&partition).await.map(|bounds| bounds.end.saturating_sub(*offset)) {
            Ok(0) => tracing::info!("cursor {id} of {partition} expired at offset {offset}, with a lag of 0"),
            Ok(lag) => tracing::warn!("cursor {id} of {partition} expired at offset {offset}, with a lag of {lag}"),
            Err(_) => tracing::warn!("cursor {id} of {partition} expired at offset {offset}"),
        }
    }
    if expired.len() > EXPIRIES_LOGGED {
        tracing::warn!("{} more cursors expired at the same moment", expired.len() - EXPIRIES_LOGGED);
    }
}

impl Owner {
    /// Deletes the cursors whose time is up.
    pub(super) fn expire_cursors(&mut self, now: Millis) {
        let expired = self.partitions.expire(now);
        if !expired.is_empty() {
            tasks::spawn("log expired cursors", log_expiries(self.resources.clone(), expired));
        }
    }

    /// Has retention look at a partition in which a consumer has moved, if the stream is kept by its consumers.
    pub(super) fn note_consumer_moved(&self, partition: PartitionKey) {
        if self.resources.catalog.follows_interest(partition.stream_id) {
            self.resources.retention_queue.push(partition);
        }
    }

    /// Returns the cursor, group or table that is furthest back in a partition.
    pub fn earliest_consumer(&mut self, now: Millis, partition: PartitionKey) -> Option<Consumer> {
        self.follow_catalog(now);
        let catalog = &self.resources.catalog;
        let mut earliest = None::<Consumer>;
        let mut consider = |kind: ConsumerKind, name: &str, position| {
            if earliest.as_ref().is_none_or(|known| position < known.position) {
                earliest = Some(Consumer { kind: kind.into(), name: name.into(), position });
            }
        };
        if let Some((id, cursor)) = self.partitions.earliest(partition) {
            consider(ConsumerKind::Cursor, id, cursor.offset);
        }
        for key in catalog.groups_of(partition.stream_id) {
            if let Some(dispatcher) = self.peek_dispatcher(&key, partition.index)
                && has_begun(dispatcher)
            {
                consider(ConsumerKind::Group, &key.name, dispatcher.position());
            }
        }
        for def in catalog.tables_where(|def| def.stream_id() == partition.stream_id) {
            let start = def.starts.get(partition.index as usize).copied().unwrap_or(0);
            let needed_from = self.manifests.needed_from(ManifestKey { table: def.id(), partition: partition.index });
            consider(ConsumerKind::Table, &def.name, needed_from.unwrap_or(start));
        }
        earliest
    }

    /// Takes a replica's change to a table's manifest, unless it comes too late. Either way it returns what the replica
    /// lacks of the manifest. `columns` is the version of those that the replica reads records into.
    pub fn change_manifest(
        &mut self,
        table: TableId,
        columns: u32,
        partition: &PartitionId,
        proposal: ManifestProposal,
    ) -> Result<ManifestDelta> {
        let key = ManifestKey { table, partition: partition.index };
        let start = self.partitions.start(PartitionKey::of(partition));
        // A truncation may have come between the choice of the table's start and the catalog's commit.
        let first_offset = if proposal.is_copy { proposal.start } else { proposal.start.max(start) };
        self.manifests.open(key, first_offset, columns);
        let position = self.manifests.position(key).unwrap_or(0);
        if let Some(change) = &proposal.change {
            if let Change::Seek { to, .. } = change
                && *to < start.min(position)
            {
                return Err(outside(partition, to, Bounds { start, end: start.max(position) }));
            }
            if self.manifests.change(key, proposal.known, change) {
                self.note_consumer_moved(PartitionKey::of(partition));
            }
        }
        Ok(self.manifests.since(key, proposal.known))
    }

    /// Moves a partition's committed start to that of `bounds`. The caller trims the log once this is durable.
    pub fn move_start(&mut self, partition: PartitionKey, bounds: Bounds) {
        self.partitions.set_start(partition, bounds.start);
        for key in self.resources.catalog.groups_of(partition.stream_id) {
            if let Some(dispatcher) = self.dispatcher(&key, partition.index) {
                dispatcher.handle_bounds(bounds);
            }
        }
    }

    /// Returns the offset for a consumer that is put at `position`, which a truncation may have passed since it was
    /// found.
    pub fn admit(&self, partition: &PartitionId, position: &ResolvedPosition) -> Result<Offset> {
        let start = self.partitions.start(PartitionKey::of(partition));
        position.check(partition, start)?;
        Ok(position.offset.max(start))
    }

    /// Moves a group to `position` in one partition, and returns what that skips or repeats. With `dry_run`, it only
    /// works that out.
    pub fn seek_group(
        &mut self,
        now: Millis,
        key: &GroupKey,
        partition: &PartitionId,
        position: ResolvedPosition,
        dry_run: bool,
    ) -> Result<Seek> {
        let to = self.admit(partition, &position)?;
        let Some(slot) = self.slot_mut(key, partition.index) else {
            return Err(Error::new(Reason::NoSuchGroup, "the group was deleted"));
        };
        if !dry_run {
            slot.meter = None;
        }
        let bounds = Bounds { end: position.bounds.end.max(to), ..position.bounds };
        Ok(slot.dispatcher.seek(now, partition.index, to, bounds, dry_run))
    }

    /// Returns a group's status in one partition, and the number of its readers. It returns `None` if the group has
    /// been deleted.
    pub fn group_status(
        &mut self,
        now: Millis,
        key: &GroupKey,
        index: u32,
        usage: Usage,
        top_keys: usize,
    ) -> Option<(Status, u32)> {
        let readers = self.groups.get(key)?.links.len() as u32;
        let mirror = self.resources.mirror.clone();
        let slot = self.slot_mut(key, index)?;
        // A dispatcher that has just started may not have heard from the log yet.
        slot.dispatcher.handle_bounds(usage.bounds);
        let mut status = slot.dispatcher.status(now, index, top_keys);
        let partition = &mut status.partition;

        // The log may know of records that it cannot give to the dispatcher yet.
        let unseen = (usage.bounds.end + usage.unseen).saturating_sub(partition.end);
        partition.end += unseen;
        let progress = partition.progress.get_or_insert_default();
        progress.lag += unseen;
        progress.runnable += unseen;
        if unseen > 0 {
            progress.runnable_keys = progress.runnable_keys.max(1);
            status.has_untried = true;
        }

        progress.at_risk = slot.dispatcher.unfinished_before(usage.expiring_before);
        partition.uncommitted = usage.uncommitted;
        let (finished, _) = slot.dispatcher.headway();
        partition.pace = slot.meter.as_ref().and_then(|meter| meter.pace(now, (finished, partition.end)));
        partition.mirror_error = slot.mirror_failure(&mirror).unwrap_or_default();
        Some((status, readers))
    }
}
