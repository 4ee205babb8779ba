//! The `Cursors` service.

mod placing;
mod rules;

use std::ops::Range;
use std::sync::Arc;

use tonic::Request;
use weirgate_api::cursors_server::Cursors;
use weirgate_api::*;
use weirgate_dispatch::Millis;
use weirgate_log::{PartitionId, StreamId};

pub use self::placing::Placing;
use self::rules::{Change, describe};
use crate::shard::{self, Owner, Reach};
use crate::streams::{Answer, check_same, position};
use crate::{Core, Result, from_log};

pub const PAGE: usize = 10_000;

pub struct Service(pub Arc<Core>);

/// A cursor's partition and id, which lists are in the order of.
pub type Key = (u32, String);

impl Core {
    /// Up to `limit` cursors of `partitions` that come after `last`, each as `show` gives it.
    pub(crate) async fn cursor_page<T: Send + 'static>(
        &self,
        stream: StreamId,
        partitions: Range<u32>,
        last: Option<Key>,
        limit: usize,
        show: impl Fn(Millis, u32, &str, &shard::Cursor) -> T + Clone + Send + 'static,
    ) -> Result<Vec<(Key, T)>> {
        let (first, last_id) = last.filter(|(index, _)| *index >= partitions.start).unzip();
        let page = move |owner: &mut Owner, now| {
            let rest = owner.partitions.cursors((stream, first.unwrap_or(partitions.start)), last_id.as_deref());
            let page = rest.take_while(|(index, ..)| *index < partitions.end).take(limit);
            page.map(|(index, id, cursor)| ((index, id.to_owned()), show(now, index, id, cursor))).collect::<Vec<_>>()
        };
        let mut cursors: Vec<_> = self.shards.ask_all(page).await?.into_iter().flatten().collect();
        cursors.sort_by(|(one, _), (other, _)| one.cmp(other));
        cursors.truncate(limit);
        Ok(cursors)
    }

    async fn one_partition(&self, stream: &str, stream_id: &str, only: Option<u32>) -> Result<PartitionId> {
        let stream = self.stream(stream).await?;
        if !stream_id.is_empty() {
            check_same(&stream, stream_id)?;
        }
        position::require_partition(&stream, only, "a cursor")?;
        Ok(stream.partition(position::partitions(&stream, only)?.start))
    }
}

#[tonic::async_trait]
impl Cursors for Service {
    async fn set_cursor(&self, request: Request<SetCursorRequest>) -> Answer<Cursor> {
        let SetCursorRequest { stream, id, partition, offset, ttl_ms: ttl, stream_id } = request.into_inner();
        limits::check_cursor_id(&id)?;
        let partition = self.0.one_partition(&stream, &stream_id, partition).await?;
        let bounds = self.0.log().bounds(&partition).await.map_err(from_log)?;
        let asking = self.0.shards.ask_owner((partition.stream_id, partition.index), move |owner, now| {
            Change { owner, now, partition: &partition, id: &id, ttl }.set(offset, bounds)
        });
        Ok(asking.await??.into())
    }

    async fn get_cursor(&self, request: Request<CursorName>) -> Answer<Cursor> {
        let CursorName { stream, id, partition } = request.into_inner();
        limits::check_cursor_id(&id)?;
        let PartitionId { stream_id, index, .. } = self.0.one_partition(&stream, "", partition).await?;
        let get =
            move |owner: &mut Owner, now| describe(now, index, &id, owner.partitions.cursor((stream_id, index), &id));
        Ok(self.0.shards.ask_owner((stream_id, index), get).await?.into())
    }

    async fn list_cursors(&self, request: Request<ListCursorsRequest>) -> Answer<ListCursorsResponse> {
        let ListCursorsRequest { stream, partition, page_size, page_token } = request.into_inner();
        let stream = self.0.stream(&stream).await?;
        let last = page_token.split_once(':').and_then(|(index, id)| Some((index.parse().ok()?, id.to_owned())));
        if last.is_none() && !page_token.is_empty() {
            return Err(Error::invalid("that is not a page token; give the last page's next_page_token").into());
        }
        let limit = if page_size == 0 { PAGE } else { PAGE.min(page_size as usize) };
        let show = |now, index, id: &str, cursor: &_| describe(now, index, id, Some(cursor));
        let mut page =
            self.0.cursor_page(stream.id, position::partitions(&stream, partition)?, last, limit + 1, show).await?;
        let has_more = page.drain(limit.min(page.len())..).count() > 0;
        let next_page_token = page.last().filter(|_| has_more).map(|((index, id), _)| format!("{index}:{id}"));
        let cursors = page.into_iter().map(|(_, cursor)| cursor).collect();
        Ok(ListCursorsResponse { cursors, next_page_token: next_page_token.unwrap_or_default() }.into())
    }

    async fn delete_cursor(&self, request: Request<CursorName>) -> Answer<DeleteCursorResponse> {
        let CursorName { stream, id, partition } = request.into_inner();
        limits::check_cursor_id(&id)?;
        let stream = self.0.stream(&stream).await?;
        let inputs = position::partitions(&stream, partition)?.map(|index| (index, ()));
        let asking = self.0.shards.ask_owners(stream.id, inputs, move |owner, _, index, ()| {
            u32::from(owner.partitions.put((stream.id, index), &id, None))
        });
        Ok(DeleteCursorResponse { deleted: asking.await?.into_iter().sum() }.into())
    }

    async fn query_earliest_cursor(&self, request: Request<QueryEarliestCursorRequest>) -> Answer<Cursor> {
        let QueryEarliestCursorRequest { stream, partition } = request.into_inner();
        let PartitionId { stream_id, index, .. } = self.0.one_partition(&stream, "", partition).await?;
        let asking = self.0.shards.ask_owner((stream_id, index), move |owner, now| {
            let (id, cursor) = owner.partitions.earliest((stream_id, index)).unzip();
            describe(now, index, id.unwrap_or_default(), cursor)
        });
        Ok(asking.await?.into())
    }

    async fn truncate_from_earliest_cursor(&self, request: Request<TruncateRequest>) -> Answer<TruncateResponse> {
        let truncate = |core: Arc<Core>| core.truncate_on_request(request.into_inner(), Reach::EarliestCursor);
        Ok(self.0.uninterrupted(truncate).await?.into())
    }

    async fn seek_cursor(&self, request: Request<SeekCursorRequest>) -> Answer<SeekCursorResponse> {
        let SeekCursorRequest { stream, id, to, partition, ttl_ms: ttl } = request.into_inner();
        position::require(&to)?;
        let (stream, placing) = (self.0.stream(&stream).await?, Placing { id: id.into(), ttl, only_if_missing: false });
        let seek = async move |core: Arc<Core>| core.place_cursor(&stream, partition, &to, placing).await;
        Ok(SeekCursorResponse { cursors: self.0.uninterrupted(seek).await? }.into())
    }
}
