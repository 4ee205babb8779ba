//! The requests that are sent to a cursor's shard.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use weirgate_api::{self as api, Error};
use weirgate_dispatch::Millis;
use weirgate_ids::Offset;
use weirgate_log::Freshness;

use super::rules::{CursorChange, describe};
use crate::error::Result;
use crate::node_log::position::ResolvedPosition;
use crate::partition_key::PartitionKey;
use crate::shard::{Cursor, ShardContext, ShardRequest, ShardRouter};

pub fn register(router: &ShardRouter) {
    router.register::<SetCursor>();
    router.register::<PutCursor>();
    router.register::<CursorAction>();
    router.register::<ListPage>();
    router.register::<ListUnextended>();
    router.register::<MarkExtended>();
}

/// This moves a cursor forward, or makes it.
#[derive(Serialize, Deserialize)]
pub struct SetCursor {
    pub id: String,
    pub offset: i64,
    pub ttl: Option<Millis>,
    /// Where its reader last saw the cursor. The request fails if the cursor has been moved back from there.
    #[serde(default)]
    pub last_seen: Option<Offset>,
}

impl ShardRequest for SetCursor {
    const KIND: &'static str = "set-cursor";
    type Input = ();
    type Response = api::Cursor;

    fn needs_usage(&self) -> Option<Freshness> {
        Some(Freshness::Reaching(self.offset.max(0) as u64))
    }

    fn handle(&self, context: ShardContext<'_>, (): ()) -> Result<api::Cursor> {
        let ShardContext { owner, now, partition, usage, .. } = context;
        let change = CursorChange { owner, now, partition, id: &self.id, ttl: self.ttl };
        if let Some(last_seen) = self.last_seen {
            change.check_not_moved_back(last_seen)?;
        }
        change.set(self.offset, usage?.bounds)
    }
}

/// This puts a cursor at a position, which may be before where it is.
#[derive(Serialize, Deserialize)]
pub struct PutCursor {
    pub id: String,
    pub ttl: Option<Millis>,
    pub only_if_missing: bool,
    /// See [`Cursor::covers`].
    pub covers: u32,
}

impl ShardRequest for PutCursor {
    const KIND: &'static str = "put-cursor";
    type Input = ResolvedPosition;
    type Response = api::Cursor;

    fn handle(&self, context: ShardContext<'_>, position: ResolvedPosition) -> Result<api::Cursor> {
        let ShardContext { owner, now, partition, .. } = context;
        let change = CursorChange { owner, now, partition, id: &self.id, ttl: self.ttl };
        change.put(&position, self.only_if_missing, self.covers)
    }
}

/// This is a simple action on the cursor with some id. It responds with the cursor as it was before.
#[derive(Serialize, Deserialize)]
pub enum CursorAction {
    Get(String),
    Delete(String),
    /// This starts the cursor's time to live anew.
    Renew(String),
    /// This fails if the cursor must not be read from.
    Resume(String),
    /// This finds the cursor that is furthest back.
    Earliest,
}

impl ShardRequest for CursorAction {
    const KIND: &'static str = "of-cursor";
    type Input = ();
    type Response = api::Cursor;

    fn handle(&self, context: ShardContext<'_>, (): ()) -> Result<api::Cursor> {
        let key = context.key();
        let ShardContext { owner, now, partition, .. } = context;
        let id = match self {
            Self::Get(id) | Self::Delete(id) | Self::Renew(id) | Self::Resume(id) => id,
            Self::Earliest => owner.partitions.earliest(key).map_or("", |(id, _)| id),
        };
        let before = describe(now, key.index, id, owner.partitions.cursor(key, id));
        match self {
            Self::Delete(id) => {
                owner.partitions.put(key, id, None);
            }
            Self::Renew(id) => CursorChange { owner, now, partition, id, ttl: None }.renew()?,
            Self::Resume(id) => CursorChange { owner, now, partition, id, ttl: None }.check_not_stopped()?,
            Self::Get(_) | Self::Earliest => {}
        }
        Ok(before)
    }
}

/// This tells a cursor from the others of its stream, and lists of cursors are sorted by it. Between nodes it is a
/// pair.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(u32, String)", into = "(u32, String)")]
pub struct CursorKey {
    pub partition: u32,
    pub id: String,
}

impl From<(u32, String)> for CursorKey {
    fn from((partition, id): (u32, String)) -> Self {
        Self { partition, id }
    }
}

impl From<CursorKey> for (u32, String) {
    fn from(key: CursorKey) -> Self {
        (key.partition, key.id)
    }
}

impl CursorKey {
    pub fn to_page_token(&self) -> String {
        format!("{}:{}", self.partition, self.id)
    }

    /// Returns `None` for an empty token, which asks for the first page.
    pub fn from_page_token(token: &str) -> Result<Option<Self>> {
        if token.is_empty() {
            return Ok(None);
        }
        let invalid = || Error::invalid("that is not a page token; give the last page's next_page_token");
        let (partition, id) = token.split_once(':').ok_or_else(invalid)?;
        Ok(Some(Self { partition: partition.parse().map_err(|_| invalid())?, id: id.into() }))
    }
}

/// This is a cursor in a list. Between nodes it is a triple.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "(CursorKey, Millis, Cursor)", into = "(CursorKey, Millis, Cursor)")]
pub struct ListedCursor {
    pub key: CursorKey,
    /// The time on its owner's clock, which the cursor's own times must be compared with.
    pub now: Millis,
    pub cursor: Cursor,
}

impl From<(CursorKey, Millis, Cursor)> for ListedCursor {
    fn from((key, now, cursor): (CursorKey, Millis, Cursor)) -> Self {
        Self { key, now, cursor }
    }
}

impl From<ListedCursor> for (CursorKey, Millis, Cursor) {
    fn from(listed: ListedCursor) -> Self {
        (listed.key, listed.now, listed.cursor)
    }
}

/// This lists a stream's cursors. It is sent for any one partition, and responds for that partition's whole shard.
#[derive(Serialize, Deserialize)]
pub struct ListPage {
    pub partitions: Range<u32>,
    pub after: Option<CursorKey>,
    pub limit: usize,
}

impl ShardRequest for ListPage {
    const KIND: &'static str = "cursor-page";
    type Input = ();
    type Response = Vec<ListedCursor>;

    fn handle(&self, context: ShardContext<'_>, (): ()) -> Result<Self::Response> {
        let after = self.after.as_ref().filter(|after| after.partition >= self.partitions.start);
        let first = PartitionKey::new(context.stream.id, after.map_or(self.partitions.start, |after| after.partition));
        let rest = context.owner.partitions.cursors(first, after.map(|after| after.id.as_str()));
        let page = rest.take_while(|(partition, ..)| *partition < self.partitions.end).take(self.limit);
        let listed = |(partition, id, cursor): (u32, &str, &Cursor)| ListedCursor {
            key: CursorKey { partition, id: id.into() },
            now: context.now,
            cursor: cursor.clone(),
        };
        Ok(page.map(listed).collect())
    }
}

/// This asks partition 0 for the cursors of the whole stream that have not been made in all its partitions.
#[derive(Serialize, Deserialize)]
pub struct ListUnextended;

impl ShardRequest for ListUnextended {
    const KIND: &'static str = "unspread";
    type Input = ();
    /// Each cursor comes with its id.
    type Response = Vec<(String, Cursor)>;

    fn handle(&self, context: ShardContext<'_>, (): ()) -> Result<Self::Response> {
        let cursors = context.owner.partitions.cursors(context.key(), None).take_while(|(index, ..)| *index == 0);
        let unextended = cursors.filter(|(.., cursor)| (1..context.stream.layout.partitions).contains(&cursor.covers));
        Ok(unextended.map(|(_, id, cursor)| (id.into(), cursor.clone())).collect())
    }
}

/// This tells partition 0 that the cursor with this id has now been made in all the stream's partitions.
#[derive(Serialize, Deserialize)]
pub struct MarkExtended(pub String);

impl ShardRequest for MarkExtended {
    const KIND: &'static str = "spread";
    type Input = ();
    type Response = ();

    fn handle(&self, context: ShardContext<'_>, (): ()) -> Result<()> {
        let Self(id) = self;
        let key = context.key();
        if let Some(mut cursor) = context.owner.partitions.cursor(key, id).cloned() {
            cursor.covers = cursor.covers.max(context.stream.layout.partitions);
            context.owner.partitions.put(key, id, Some(cursor));
        }
        Ok(())
    }
}

#[test]
fn a_page_s_bytes_between_nodes_are_pinned() {
    let pinned = r#"[[3,"c"],9,{"offset":5,"ttl":0,"expires":0,"covers":0,"went_back_to":null,"meter":null}]"#;
    let listed: ListedCursor = serde_json::from_str(pinned).unwrap();
    assert_eq!((listed.key.to_page_token(), listed.now, listed.cursor.offset), ("3:c".into(), 9, 5));
    assert_eq!(serde_json::to_string(&listed).unwrap(), pinned);
}
