//! What is decided in one step for all of a partition's consumers. So a truncation and a new position cannot pass each other.

use weirgate_api::{Consumer, ConsumerKind, Error, Reason, Seek, Truncation};
use weirgate_dispatch::{Millis, Status};
use weirgate_log::{Bounds, PartitionId, StreamInfo, Usage};

use super::owner::Owner;
use crate::Result;
use crate::catalog::GroupKey;
use crate::streams::position::Place;

/// How far a truncation goes, beyond what is past a limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Limits,
    EarliestConsumer,
    /// The same, but only where there is a cursor.
    EarliestCursor,
}

impl Owner {
    pub fn earliest_consumer(&mut self, now: Millis, stream: &StreamInfo, index: u32) -> Option<Consumer> {
        let consumer =
            |kind: ConsumerKind, name: &str, position| Consumer { kind: kind.into(), name: name.into(), position };
        let cursor = self.partitions.earliest((stream.id, index));
        let mut consumers =
            Vec::from_iter(cursor.map(|(id, cursor)| consumer(ConsumerKind::Cursor, id, cursor.offset)));
        for key in self.home.catalog.groups_of(stream.id) {
            // The catalog may have a group that this shard has not been told of yet.
            let id = self.home.catalog.group(&key).map(|def| def.id);
            if self.peek(&key, index).map(|dispatcher| dispatcher.ledger().group_id()) != id {
                self.reconcile(now, &key, Some(stream));
            }
            let group = self.peek(&key, index).filter(|dispatcher| dispatcher.ledger().group_id() != 0);
            consumers.extend(group.map(|group| consumer(ConsumerKind::Group, &key.name, group.position())));
        }
        consumers.into_iter().min_by_key(|consumer| consumer.position)
    }

    /// Moves the committed start. The caller trims the log once this has counted.
    pub fn truncate(
        &mut self,
        now: Millis,
        stream: &StreamInfo,
        index: u32,
        usage: Usage,
        reach: Reach,
        dry_run: bool,
    ) -> Truncation {
        let (place, held_by) = ((stream.id, index), self.earliest_consumer(now, stream, index));
        let finished = match reach {
            Reach::Limits => None,
            Reach::EarliestCursor if self.partitions.earliest(place).is_none() => None,
            _ => held_by.as_ref().map(|consumer| consumer.position.min(usage.bounds.end)),
        };
        let before = self.partitions.start(place).max(usage.bounds.start);
        let start = before.max(usage.expired_before).max(finished.unwrap_or(0));
        if start > before && !dry_run {
            self.partitions.set_start(place, start);
            for key in self.home.catalog.groups_of(stream.id) {
                let bounds = Bounds { start, end: usage.bounds.end };
                self.dispatcher(&key, index).into_iter().for_each(|group| group.handle_bounds(bounds));
            }
        }
        Truncation { partition: index, start, removed: start - before, held_by }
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

    pub fn group_status(
        &mut self,
        now: Millis,
        key: &GroupKey,
        index: u32,
        usage: Usage,
        top_keys: usize,
    ) -> Option<Status> {
        let slot = self.slot(key, index)?;
        // A dispatcher that has just started may not have heard from the log yet.
        slot.dispatcher.handle_bounds(usage.bounds);
        let mut status = slot.dispatcher.status(now, index, top_keys);
        status.partition.pace = slot.meter.as_ref().and_then(|meter| meter.pace(now, slot.dispatcher.headway()));
        status.partition.progress.get_or_insert_default().at_risk =
            slot.dispatcher.unfinished_before(usage.expiring_before);
        Some(status)
    }
}
