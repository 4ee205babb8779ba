//! The ways in which a cursor changes. Each runs in the cursor's shard.

use weirgate_api::{self as api, Error, Reason, text};
use weirgate_dispatch::Millis;
use weirgate_ids::Offset;
use weirgate_log::{Bounds, PartitionId};

use crate::error::Result;
use crate::meter::Meter;
use crate::node_log::position::{self, ResolvedPosition, out_of_reach};
use crate::partition_key::PartitionKey;
use crate::shard::{Cursor, Owner};

const MAX_CURSORS_PER_SHARD: usize = 2_000_000;

/// Returns a cursor as the API shows it. One that does not exist has the offset -1.
pub fn describe(now: Millis, partition: u32, id: &str, cursor: Option<&Cursor>) -> api::Cursor {
    let expiring = cursor.filter(|cursor| cursor.ttl > 0);
    api::Cursor {
        id: id.into(),
        partition,
        offset: cursor.map_or(-1, |cursor| cursor.offset as i64),
        ttl_ms: expiring.map(|cursor| cursor.ttl),
        expires_in_ms: expiring.map(|cursor| cursor.expires.saturating_sub(now)),
        created: false,
    }
}

/// Returns true if a cursor that [`describe`] returned exists.
pub fn exists(cursor: &api::Cursor) -> bool {
    cursor.offset >= 0
}

fn invalid_offset(error: Error) -> Error {
    Error::new(Reason::InvalidCursorOffset, error.to_string())
}

/// This is one cursor, which may not exist, with the time to live that a call gives it.
pub struct CursorChange<'a> {
    pub owner: &'a mut Owner,
    pub now: Millis,
    pub partition: &'a PartitionId,
    pub id: &'a str,
    pub ttl: Option<Millis>,
}

impl CursorChange<'_> {
    fn key(&self) -> PartitionKey {
        PartitionKey::of(self.partition)
    }

    fn found(&self) -> Option<Cursor> {
        self.owner.partitions.cursor(self.key(), self.id).cloned()
    }

    /// Fails if the log has gone back behind the cursor. Only a seek moves such a cursor.
    pub fn check_not_stopped(&self) -> Result<()> {
        match self.owner.partitions.cursor(self.key(), self.id) {
            Some(&Cursor { offset, went_back_to: Some(end), .. }) => {
                Err(out_of_reach(self.id, self.partition, offset, Bounds { start: 0, end }))
            }
            _ => Ok(()),
        }
    }

    /// Fails if the cursor is gone, or is before where its reader last saw it.
    pub fn check_not_moved_back(&self, last_seen: Offset) -> Result<()> {
        let what = match self.owner.partitions.cursor(self.key(), self.id) {
            Some(cursor) if cursor.offset >= last_seen => return Ok(()),
            Some(cursor) => format!("was moved back to offset {}", cursor.offset),
            None => "was deleted, or expired,".into(),
        };
        let id = text::printable(self.id.as_bytes());
        let partition = self.partition;
        let message =
            format!("cursor {id} of {partition} {what} while it was read; start the reader again to go on from there");
        Err(Error::new(Reason::CursorMoved, message))
    }

    /// Moves the cursor forward to `offset`, or makes it there. An offset that it has passed changes nothing.
    pub fn set(self, offset: i64, bounds: Bounds) -> Result<api::Cursor> {
        self.check_not_stopped()?;
        let start = bounds.start.max(self.owner.partitions.start(self.key()));
        let mut cursor = match (self.found(), u64::try_from(offset)) {
            (Some(kept), _) if offset <= kept.offset as i64 => kept,
            (kept, Ok(offset)) if (start..=bounds.end).contains(&offset) => {
                Cursor { offset, ..kept.unwrap_or_default() }
            }
            _ => {
                let bounds = Bounds { start, end: bounds.end.max(start) };
                return Err(invalid_offset(position::outside(self.partition, offset, bounds)));
            }
        };
        Meter::note(&mut cursor.meter, self.now, (cursor.offset, bounds.end));
        self.store(cursor)
    }

    /// Puts the cursor at `position`. With `only_if_missing`, one that exists stays where it is.
    pub fn put(self, position: &ResolvedPosition, only_if_missing: bool, covers: u32) -> Result<api::Cursor> {
        let mut cursor = match self.found() {
            Some(existing) if only_if_missing => {
                self.check_not_stopped()?;
                existing
            }
            existing => {
                let offset = self.owner.admit(self.partition, position).map_err(invalid_offset)?;
                Cursor { offset, went_back_to: None, meter: None, ..existing.unwrap_or_default() }
            }
        };
        if self.partition.index == 0 {
            cursor.covers = cursor.covers.max(covers);
        }
        self.store(cursor)
    }

    /// Starts the cursor's time to live anew, if it exists.
    pub fn renew(self) -> Result<()> {
        if let Some(cursor) = self.found() {
            self.store(cursor)?;
        }
        Ok(())
    }

    /// Stores the cursor with its time to live started anew, and returns it as the API shows it.
    fn store(self, mut cursor: Cursor) -> Result<api::Cursor> {
        let key = self.key();
        let partitions = &mut self.owner.partitions;
        if partitions.cursor_count() >= MAX_CURSORS_PER_SHARD && partitions.cursor(key, self.id).is_none() {
            let limit = text::count(MAX_CURSORS_PER_SHARD as u64, "cursor");
            let message =
                format!("the shard of {} already has {limit}; delete some, or give them a --ttl", self.partition);
            return Err(Error::new(Reason::LimitReached, message));
        }
        cursor.ttl = self.ttl.unwrap_or(cursor.ttl);
        cursor.expires = if cursor.ttl > 0 { self.now.saturating_add(cursor.ttl) } else { 0 };
        let described = describe(self.now, key.index, self.id, Some(&cursor));
        let existed = partitions.put(key, self.id, Some(cursor));
        Ok(api::Cursor { created: !existed, ..described })
    }
}
