//! What is asked of a cursor's shard.

use serde::{Deserialize, Serialize};
use weirgate_api as api;
use weirgate_dispatch::Millis;
use weirgate_log::Freshness;

use super::rules::{Change, describe};
use crate::Result;
use crate::cluster::{At, Question};
use crate::shard::Cursor;
use crate::streams::position::Place;

#[derive(Serialize, Deserialize)]
pub struct SetCursor {
    pub id: String,
    pub offset: i64,
    pub ttl: Option<Millis>,
    #[serde(default)]
    pub last_seen: Option<u64>,
}

impl Question for SetCursor {
    const KIND: &'static str = "set-cursor";
    type Input = ();
    type Answer = api::Cursor;

    fn needs(&self) -> Option<Freshness> {
        Some(Freshness::Reaching(self.offset.max(0) as u64))
    }

    fn answer(&self, At { owner, now, partition, usage, .. }: At<'_>, (): ()) -> Result<api::Cursor> {
        let change = Change { owner, now, partition, id: &self.id, ttl: self.ttl };
        if let Some(last_seen) = self.last_seen {
            change.check_not_moved_back(last_seen)?;
        }
        change.set(self.offset, usage?.bounds)
    }
}

#[derive(Serialize, Deserialize)]
pub struct PutCursor {
    pub id: String,
    pub ttl: Option<Millis>,
    pub only_if_missing: bool,
    /// As in [`Cursor`].
    pub covers: u32,
}

impl Question for PutCursor {
    const KIND: &'static str = "put-cursor";
    type Input = Place;
    type Answer = api::Cursor;

    fn answer(&self, At { owner, now, partition, .. }: At<'_>, place: Place) -> Result<api::Cursor> {
        Change { owner, now, partition, id: &self.id, ttl: self.ttl }.put(&place, self.only_if_missing, self.covers)
    }
}

/// Each gives the cursor as it was, or as missing.
#[derive(Serialize, Deserialize)]
pub enum OfCursor {
    Get(String),
    Delete(String),
    /// Starts its time to live anew.
    Renew(String),
    /// Fails if it must not be read from.
    Resume(String),
    Earliest,
}

impl Question for OfCursor {
    const KIND: &'static str = "of-cursor";
    type Input = ();
    type Answer = api::Cursor;

    fn answer(&self, at: At<'_>, (): ()) -> Result<api::Cursor> {
        let (place, At { owner, now, partition, .. }) = (at.place(), at);
        let id = match self {
            Self::Get(id) | Self::Delete(id) | Self::Renew(id) | Self::Resume(id) => id,
            Self::Earliest => owner.partitions.earliest(place).map_or("", |(id, _)| id),
        };
        let found = describe(now, place.1, id, owner.partitions.cursor(place, id));
        match self {
            Self::Delete(id) => _ = owner.partitions.put(place, id, None),
            Self::Renew(id) => _ = Change { owner, now, partition, id, ttl: None }.renew()?,
            Self::Resume(id) => Change { owner, now, partition, id, ttl: None }.check_not_stopped()?,
            Self::Get(_) | Self::Earliest => {}
        }
        Ok(found)
    }
}

/// A cursor's partition and id, which lists are in the order of.
pub type Key = (u32, String);

/// Asked of any one partition, it gives its whole shard's.
#[derive(Serialize, Deserialize)]
pub struct CursorPage {
    pub partitions: std::ops::Range<u32>,
    pub after: Option<Key>,
    pub limit: usize,
}

impl Question for CursorPage {
    const KIND: &'static str = "cursor-page";
    type Input = ();
    /// Each with the time on its owner's clock.
    type Answer = Vec<(Key, Millis, Cursor)>;

    fn answer(&self, at: At<'_>, (): ()) -> Result<Self::Answer> {
        let (first, last_id) = self
            .after
            .as_ref()
            .filter(|(index, _)| *index >= self.partitions.start)
            .map(|(index, id)| (*index, id.as_str()))
            .unzip();
        let rest = at.owner.partitions.cursors((at.stream.id, first.unwrap_or(self.partitions.start)), last_id);
        let page = rest.take_while(|(index, ..)| *index < self.partitions.end).take(self.limit);
        Ok(page.map(|(index, id, cursor)| ((index, id.into()), at.now, cursor.clone())).collect())
    }
}

/// Of partition 0: the cursors of the whole stream that have not been made in all its partitions.
#[derive(Serialize, Deserialize)]
pub struct Unspread;

impl Question for Unspread {
    const KIND: &'static str = "unspread";
    type Input = ();
    type Answer = Vec<(String, Cursor)>;

    fn answer(&self, at: At<'_>, (): ()) -> Result<Self::Answer> {
        let cursors = at.owner.partitions.cursors(at.place(), None).take_while(|(index, ..)| *index == 0);
        let short = cursors.filter(|(.., cursor)| (1..at.stream.layout.partitions).contains(&cursor.covers));
        Ok(short.map(|(_, id, cursor)| (id.into(), cursor.clone())).collect())
    }
}

/// Tells partition 0 that this one now has been.
#[derive(Serialize, Deserialize)]
pub struct Spread(pub String);

impl Question for Spread {
    const KIND: &'static str = "spread";
    type Input = ();
    type Answer = ();

    fn answer(&self, at: At<'_>, (): ()) -> Result<()> {
        let (place, count) = (at.place(), at.stream.layout.partitions);
        let cursor = at.owner.partitions.cursor(place, &self.0).cloned();
        at.owner.partitions.put(
            place,
            &self.0,
            cursor.map(|cursor| Cursor { covers: cursor.covers.max(count), ..cursor }),
        );
        Ok(())
    }
}
