//! Cursors: named offsets that a client keeps in a partition, and that only a seek moves back. Start at [`Cursors`].

mod placing;
mod requests;
mod rules;

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use weirgate_api::*;
use weirgate_log::{StreamId, StreamInfo};

use self::requests::{CursorAction, ListPage, SetCursor};
pub use self::requests::{CursorKey, ListedCursor};
use crate::access::{Caller, Operation};
use crate::error::Result;
use crate::node_log::{NodeLog, check_same_stream, position};
use crate::shard::{ShardRequest, ShardRouter, each};
use crate::tasks;

/// A page has at most so many cursors.
pub const PAGE_SIZE: usize = 10_000;

/// This is the service for cursors. They are kept in shards, so it has almost no state of its own.
pub struct Cursors {
    log: Arc<NodeLog>,
    router: Arc<ShardRouter>,
    /// The number of partitions that each stream had when this node last extended its cursors to new ones.
    extended_to: Mutex<HashMap<StreamId, u32>>,
}

impl Cursors {
    pub fn new(log: Arc<NodeLog>, router: Arc<ShardRouter>) -> Self {
        requests::register(&router);
        Self { log, router, extended_to: Mutex::default() }
    }

    pub async fn set(&self, caller: &Caller, request: SetCursorRequest) -> Result<Cursor> {
        caller.authorize(Operation::SetCursor, &request)?;
        let SetCursorRequest { stream, id, partition, offset, ttl_ms, stream_id, last_seen } = request;
        limits::check_cursor_id(&id)?;
        let stream = self.log.stream(&stream).await?;
        if !stream_id.is_empty() {
            check_same_stream(&stream, &stream_id)?;
        }
        self.call_in_one_partition(&stream, partition, SetCursor { id, offset, ttl: ttl_ms, last_seen }).await
    }

    pub async fn get(&self, caller: &Caller, request: CursorName) -> Result<Cursor> {
        caller.authorize(Operation::GetCursor, &request)?;
        limits::check_cursor_id(&request.id)?;
        let stream = self.log.stream(&request.stream).await?;
        self.call_in_one_partition(&stream, request.partition, CursorAction::Get(request.id)).await
    }

    pub async fn query_earliest(&self, caller: &Caller, request: QueryEarliestCursorRequest) -> Result<Cursor> {
        caller.authorize(Operation::QueryEarliestCursor, &request)?;
        let stream = self.log.stream(&request.stream).await?;
        self.call_in_one_partition(&stream, request.partition, CursorAction::Earliest).await
    }

    async fn call_in_one_partition(
        &self,
        stream: &StreamInfo,
        partition: Option<u32>,
        request: impl ShardRequest<Input = (), Response = Cursor>,
    ) -> Result<Cursor> {
        position::require_partition(stream, partition, "a cursor")?;
        let partition = position::partitions(stream, partition)?.start;
        self.router.call_one(stream, partition, request, ()).await
    }

    pub async fn list(&self, caller: &Caller, request: ListCursorsRequest) -> Result<ListCursorsResponse> {
        caller.authorize(Operation::ListCursors, &request)?;
        let stream = self.log.stream(&request.stream).await?;
        let after = CursorKey::from_page_token(&request.page_token)?;
        let limit = if request.page_size == 0 { PAGE_SIZE } else { PAGE_SIZE.min(request.page_size as usize) };
        let partitions = position::partitions(&stream, request.partition)?;
        // One cursor more than the limit shows that there is another page.
        let mut page = self.page(&stream, partitions, after, limit + 1).await?;
        let mut next_page_token = String::new();
        if page.len() > limit {
            page.truncate(limit);
            next_page_token = page[limit - 1].key.to_page_token();
        }
        let describe = |listed: &ListedCursor| {
            rules::describe(listed.now, listed.key.partition, &listed.key.id, Some(&listed.cursor))
        };
        Ok(ListCursorsResponse { cursors: page.iter().map(describe).collect(), next_page_token })
    }

    /// Lists the first cursors of these partitions that come after the key `after`, in order.
    pub async fn page(
        &self,
        stream: &StreamInfo,
        partitions: Range<u32>,
        after: Option<CursorKey>,
        limit: usize,
    ) -> Result<Vec<ListedCursor>> {
        // Partitions go round the shards in turn, so the first few name each shard once.
        let one_in_each_shard = each(partitions.clone().take(self.router.shard_count()));
        let pages = self.router.call(stream, ListPage { partitions, after, limit }, one_in_each_shard).await?;
        let mut cursors: Vec<_> = pages.into_iter().flatten().collect();
        cursors.sort_by(|one, other| one.key.cmp(&other.key));
        cursors.truncate(limit);
        Ok(cursors)
    }

    pub async fn delete(&self, caller: &Caller, request: CursorName) -> Result<DeleteCursorResponse> {
        caller.authorize(Operation::DeleteCursor, &request)?;
        limits::check_cursor_id(&request.id)?;
        let stream = self.log.stream(&request.stream).await?;
        let before = self.act(&stream, request.partition, CursorAction::Delete(request.id)).await?;
        Ok(DeleteCursorResponse { deleted: before.iter().filter(|cursor| rules::exists(cursor)).count() as u32 })
    }

    pub async fn seek(self: &Arc<Self>, caller: &Caller, request: SeekCursorRequest) -> Result<SeekCursorResponse> {
        caller.authorize(Operation::SeekCursor, &request)?;
        position::require(&request.to)?;
        let stream = self.log.fresh_stream(&request.stream).await?;
        let service = self.clone();
        let seek = async move {
            let SeekCursorRequest { id, to, partition, ttl_ms, .. } = request;
            service.place(&stream, partition, &to, Placement { id, ttl_ms, only_if_missing: false }).await
        };
        Ok(SeekCursorResponse { cursors: tasks::spawn_for_call("seek a cursor", seek).await?? })
    }

    /// Returns the cursor that is furthest back in each partition, with the offset -1 where there is no cursor.
    pub async fn earliest_in_each_partition(&self, stream: &StreamInfo) -> Result<Vec<Cursor>> {
        self.act(stream, None, CursorAction::Earliest).await
    }

    /// Returns the cursor that a subscription is about to go on reading from, in each partition. It fails if the cursor
    /// needs a seek first.
    pub async fn resume(&self, stream: &StreamInfo, partition: Option<u32>, id: &str) -> Result<Vec<Cursor>> {
        self.act(stream, partition, CursorAction::Resume(id.into())).await
    }

    /// Starts a cursor's time to live anew.
    pub async fn renew(&self, stream: &StreamInfo, partition: Option<u32>, id: &str) -> Result<Vec<Cursor>> {
        self.act(stream, partition, CursorAction::Renew(id.into())).await
    }

    /// Sends `action` to the given partition, or else to each. Returns the cursor in each as it was before.
    async fn act(&self, stream: &StreamInfo, partition: Option<u32>, action: CursorAction) -> Result<Vec<Cursor>> {
        self.router.call(stream, action, each(position::partitions(stream, partition)?)).await
    }
}

/// This says which cursor [`Cursors::place`] puts somewhere, and how.
pub struct Placement {
    pub id: String,
    /// This is the cursor's new time to live. With `None`, the cursor keeps the one that it has.
    pub ttl_ms: Option<u64>,
    /// Whether a cursor that exists stays where it is.
    pub only_if_missing: bool,
}
