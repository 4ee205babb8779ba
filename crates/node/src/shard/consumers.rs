//! What is decided in one step for all of a partition's consumers. So a truncation and a new position cannot pass each other.

use weirgate_api::{Consumer, ConsumerKind, Error, Reason, Seek, text};
use weirgate_dispatch::{Millis, Status};
use weirgate_log::{Bounds, PartitionId, Usage};
use weirgate_manifest::{Change, ManifestDelta};

use super::owner::Owner;
use crate::Result;
use crate::catalog::GroupKey;
use crate::streams::position::{Place, outside};
use crate::tables::questions::{Consult, Proposal};

/// Of the cursors that expire at one moment, so many are logged.
const EXPIRIES_LOGGED: usize = 20;

impl Owner {
    /// Deletes the cursors whose time is up, and logs what each had not read.
    pub(super) fn expire_cursors(&mut self, now: Millis) {
        let mut expired = self.partitions.expire(now);
        if expired.is_empty() {
            return;
        }
        let unlogged = expired.drain(EXPIRIES_LOGGED.min(expired.len())..).count();
        let (catalog, log) = (self.home.catalog.clone(), self.home.resources.log.clone());
        tokio::spawn(async move {
            for ((stream, index), id, offset) in expired {
                let Some(partition) = catalog.seen(stream).map(|stream| stream.partition(index)) else { continue };
                let id = text::printable(id.as_bytes());
                match log.bounds(&partition).await.map(|bounds| bounds.end.saturating_sub(offset)) {
                    Ok(0) => tracing::info!("cursor {id} of {partition} expired at offset {offset}, with a lag of 0"),
                    Ok(lag) => {
                        tracing::warn!("cursor {id} of {partition} expired at offset {offset}, with a lag of {lag}")
                    }
                    Err(_) => tracing::warn!("cursor {id} of {partition} expired at offset {offset}"),
                }
            }
            if unlogged > 0 {
                tracing::warn!("{unlogged} more cursors expired at the same moment");
            }
        });
    }

    pub fn earliest_consumer(&mut self, now: Millis, place: super::Place) -> Option<Consumer> {
        self.follow_catalog(now);
        let consumer =
            |kind: ConsumerKind, name: &str, position| Consumer { kind: kind.into(), name: name.into(), position };
        let cursor =
            self.partitions.earliest(place).map(|(id, cursor)| consumer(ConsumerKind::Cursor, id, cursor.offset));
        let groups = self.home.catalog.groups_of(place.0).into_iter().filter_map(|key| {
            let group = self.peek(&key, place.1).filter(|dispatcher| dispatcher.ledger().group_id() != 0)?;
            Some(consumer(ConsumerKind::Group, &key.name, group.position()))
        });
        let tables = self.home.catalog.tables_where(|def| def.stream_id() == place.0).into_iter().map(|def| {
            let start = def.starts.get(place.1 as usize).copied().unwrap_or(0);
            consumer(ConsumerKind::Table, &def.name, self.tables.needed_from((def.id, place.1)).unwrap_or(start))
        });
        cursor.into_iter().chain(groups).chain(tables).min_by_key(|consumer| consumer.position)
    }

    /// A truncation may have come between the choice of `start` and the catalog's commit.
    /// Gives what the caller lacks of the ledger, whether or not its change was taken.
    pub fn consult_table(
        &mut self,
        table: &Consult,
        partition: &PartitionId,
        proposal: Proposal,
    ) -> Result<ManifestDelta> {
        let (key, place) = ((table.id, partition.index), (partition.stream_id, partition.index));
        let Proposal { start, basis, change } = proposal;
        self.tables.open(key, start.max(self.partitions.start(place)), table.columns);
        let (start, position) = (self.partitions.start(place), self.tables.position(key).unwrap_or(0));
        if let Some(Change::Seek { to, .. }) = &change
            && *to < start.min(position)
        {
            return Err(outside(partition, to, Bounds { start, end: start.max(position) }));
        }
        if change.is_some_and(|change| self.tables.change(key, basis, &change))
            && self.home.catalog.follows_interest(place.0)
        {
            self.home.resources.retention.ask_for(place);
        }
        Ok(self.tables.since(key, basis))
    }

    /// Moves the committed start. The caller trims the log once this has counted.
    pub fn move_start(&mut self, place: super::Place, bounds: Bounds) {
        self.partitions.set_start(place, bounds.start);
        for key in self.home.catalog.groups_of(place.0) {
            self.dispatcher(&key, place.1).into_iter().for_each(|group| group.handle_bounds(bounds));
        }
    }

    /// The offset for a consumer that is put at `place`, which a truncation may have passed since it was found.
    pub fn admit(&self, partition: &PartitionId, place: &Place) -> Result<u64> {
        let start = self.partitions.start((partition.stream_id, partition.index));
        place.check(partition, start).map(|()| place.offset.max(start))
    }

    pub fn seek_group(
        &mut self,
        now: Millis,
        key: &GroupKey,
        partition: &PartitionId,
        place: Place,
        dry_run: bool,
    ) -> Result<Seek> {
        let to = self.admit(partition, &place)?;
        let slot =
            self.slot(key, partition.index).ok_or_else(|| Error::new(Reason::NoSuchGroup, "the group was deleted"))?;
        slot.meter.take_if(|_| !dry_run);
        Ok(slot.dispatcher.seek(
            now,
            partition.index,
            to,
            Bounds { end: place.bounds.end.max(to), ..place.bounds },
            dry_run,
        ))
    }

    /// With the number of its readers.
    pub fn group_status(
        &mut self,
        now: Millis,
        key: &GroupKey,
        index: u32,
        usage: Usage,
        top_keys: usize,
    ) -> Option<(Status, u32)> {
        let (readers, resources) = (self.groups.get(key)?.links.len() as u32, self.home.resources.clone());
        let slot = self.slot(key, index)?;
        // A dispatcher that has just started may not have heard from the log yet.
        slot.dispatcher.handle_bounds(usage.bounds);
        let mut status = slot.dispatcher.status(now, index, top_keys);
        let (partition, (done, _)) = (&mut status.partition, slot.dispatcher.headway());
        let unseen = (usage.bounds.end + usage.unseen).saturating_sub(partition.end);
        (partition.end, partition.uncommitted) = (partition.end + unseen, usage.uncommitted);
        partition.pace = slot.meter.as_ref().and_then(|meter| meter.pace(now, (done, partition.end)));
        partition.mirror_error = slot.mirror_failure(&resources.mirror).unwrap_or_default();
        let progress = partition.progress.get_or_insert_default();
        (progress.lag, progress.runnable) = (progress.lag + unseen, progress.runnable + unseen);
        progress.runnable_keys = progress.runnable_keys.max(unseen.min(1));
        status.has_untried |= unseen > 0;
        progress.at_risk = slot.dispatcher.unfinished_before(usage.expiring_before);
        Some((status, readers))
    }
}
