//! Puts a cursor in many partitions at once.
//!
//! A cursor that was made in all of a stream's partitions is extended to those that are added later. Its entry in
//! partition 0 says how many partitions it covers so far.

use futures::future::try_join_all;
use weirgate_api::{self as api, limits};
use weirgate_log::{StreamId, StreamInfo};

use super::requests::{CursorAction, ListUnextended, MarkExtended, PutCursor};
use super::{Cursors, Placement, rules};
use crate::error::Result;
use crate::node_log::position::ResolvedPosition;
use crate::shard::Cursor;

const EXTENDED_AT_ONCE: usize = 256;

impl Cursors {
    /// Puts a cursor at `position`, in the partition `only` or else in each.
    pub async fn place(
        &self,
        stream: &StreamInfo,
        only: Option<u32>,
        mut position: &str,
        Placement { id, ttl_ms, only_if_missing }: Placement,
    ) -> Result<Vec<api::Cursor>> {
        limits::check_cursor_id(&id)?;
        self.extend_to_new_partitions(stream).await?;
        // Where a new cursor would have started may be impossible by now, so it is worked out only if it is needed.
        if only_if_missing && !position.is_empty() {
            let existing = self.act(stream, only, CursorAction::Get(id.clone())).await?;
            if existing.iter().all(rules::exists) {
                position = "";
            }
        }
        let positions = self.log.resolve_unchecked(stream, only, position).await?;
        let inputs = positions.into_iter().map(|position| (position.partition, position));
        let covers = if only.is_none() { stream.layout.partitions } else { 0 };
        let placed = self.router.call(stream, PutCursor { id, ttl: ttl_ms, only_if_missing, covers }, inputs).await?;
        // The stream may have grown, and been searched for cursors to extend, before this one was there.
        if let Ok(stream_now) = self.log.stream(&stream.name).await
            && only.is_none()
            && stream_now.layout.partitions > covers
        {
            self.extend_all(&stream_now).await?;
        }
        Ok(placed)
    }

    /// Extends each cursor that was made for the whole stream to the start of every new partition. This must come
    /// before a truncation, which would otherwise not see those cursors there.
    pub async fn extend_to_new_partitions(&self, stream: &StreamInfo) -> Result<()> {
        let extended_to = self.extended_to.lock().get(&stream.id).copied().unwrap_or(1);
        if stream.layout.partitions > extended_to {
            self.extend_all(stream).await?;
            self.extended_to.lock().insert(stream.id, stream.layout.partitions);
        }
        Ok(())
    }

    /// Drops what this node remembers of a stream that is gone.
    pub fn forget_stream(&self, stream: StreamId) {
        self.extended_to.lock().remove(&stream);
    }

    async fn extend_all(&self, stream: &StreamInfo) -> Result<()> {
        let unextended = self.router.call_one(stream, 0, ListUnextended, ()).await?;
        for batch in unextended.chunks(EXTENDED_AT_ONCE) {
            try_join_all(Vec::from_iter(batch.iter().map(|(id, cursor)| self.extend(stream, id, cursor)))).await?;
        }
        Ok(())
    }

    async fn extend(&self, stream: &StreamInfo, id: &str, cursor: &Cursor) -> Result<()> {
        let at_start = |partition| (partition, ResolvedPosition { partition, ..ResolvedPosition::default() });
        let inputs = Vec::from_iter((cursor.covers..stream.layout.partitions).map(at_start));
        let put = PutCursor { id: id.into(), ttl: Some(cursor.ttl), only_if_missing: true, covers: 0 };
        self.router.call(stream, put, inputs).await?;
        self.router.call_one(stream, 0, MarkExtended(id.into()), ()).await
    }
}
