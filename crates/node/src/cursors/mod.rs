//! The `Cursors` service.

mod placing;
pub mod questions;
mod rules;

use std::sync::Arc;

use tonic::Request;
use weirgate_api::cursors_server::Cursors;
use weirgate_api::*;
use weirgate_log::StreamInfo;

use self::questions::{CursorPage, OfCursor, PutCursor, SetCursor};
use crate::access::{admit, admit_with_caller};
use crate::cluster::{Question, each};
use crate::retention::questions::Reach;
use crate::streams::{Answer, check_same, position};
use crate::{Core, Result};

pub const PAGE: usize = 10_000;

pub struct Service(pub Arc<Core>);

impl Core {
    pub(crate) async fn cursor_page(
        &self,
        stream: &StreamInfo,
        page: CursorPage,
    ) -> Result<<CursorPage as Question>::Answer> {
        // Partitions go round the shards in turn, so the first few name each shard once.
        let (one_of_each_shard, limit) = (each(page.partitions.clone().take(self.shards.count())), page.limit);
        let mut cursors: Vec<_> = self.ask(stream, page, one_of_each_shard).await?.into_iter().flatten().collect();
        cursors.sort_by(|one, other| one.0.cmp(&other.0));
        cursors.truncate(limit);
        Ok(cursors)
    }

    async fn ask_of_one<Q: Question<Input = (), Answer = Cursor>>(
        &self,
        stream: StreamInfo,
        only: Option<u32>,
        question: Q,
    ) -> Answer<Cursor> {
        position::require_partition(&stream, only, "a cursor")?;
        Ok(self.ask_one(&stream, position::partitions(&stream, only)?.start, question, ()).await?.into())
    }
}

#[tonic::async_trait]
impl Cursors for Service {
    async fn set_cursor(&self, request: Request<SetCursorRequest>) -> Answer<Cursor> {
        let SetCursorRequest { stream, id, partition, offset, ttl_ms: ttl, stream_id, last_seen } = admit(request)?;
        limits::check_cursor_id(&id)?;
        let stream = self.0.stream(&stream).await?;
        if !stream_id.is_empty() {
            check_same(&stream, &stream_id)?;
        }
        self.0.ask_of_one(stream, partition, SetCursor { id, offset, ttl, last_seen }).await
    }

    async fn get_cursor(&self, request: Request<CursorName>) -> Answer<Cursor> {
        let CursorName { stream, id, partition } = admit(request)?;
        limits::check_cursor_id(&id)?;
        self.0.ask_of_one(self.0.stream(&stream).await?, partition, OfCursor::Get(id)).await
    }

    async fn list_cursors(&self, request: Request<ListCursorsRequest>) -> Answer<ListCursorsResponse> {
        let ListCursorsRequest { stream, partition, page_size, page_token } = admit(request)?;
        let stream = self.0.stream(&stream).await?;
        let after = page_token.split_once(':').and_then(|(index, id)| Some((index.parse().ok()?, id.to_owned())));
        if after.is_none() && !page_token.is_empty() {
            return Err(Error::invalid("that is not a page token; give the last page's next_page_token").into());
        }
        let limit = if page_size == 0 { PAGE } else { PAGE.min(page_size as usize) };
        let page = CursorPage { partitions: position::partitions(&stream, partition)?, after, limit: limit + 1 };
        let mut page = self.0.cursor_page(&stream, page).await?;
        let has_more = page.drain(limit.min(page.len())..).count() > 0;
        let next_page_token = page.last().filter(|_| has_more).map(|((index, id), ..)| format!("{index}:{id}"));
        let cursors =
            page.iter().map(|((index, id), now, cursor)| rules::describe(*now, *index, id, Some(cursor))).collect();
        Ok(ListCursorsResponse { cursors, next_page_token: next_page_token.unwrap_or_default() }.into())
    }

    async fn delete_cursor(&self, request: Request<CursorName>) -> Answer<DeleteCursorResponse> {
        let CursorName { stream, id, partition } = admit(request)?;
        limits::check_cursor_id(&id)?;
        let stream = self.0.stream(&stream).await?;
        let were = self.0.ask(&stream, OfCursor::Delete(id), each(position::partitions(&stream, partition)?)).await?;
        Ok(DeleteCursorResponse { deleted: were.iter().filter(|cursor| cursor.offset >= 0).count() as u32 }.into())
    }

    async fn query_earliest_cursor(&self, request: Request<QueryEarliestCursorRequest>) -> Answer<Cursor> {
        let QueryEarliestCursorRequest { stream, partition } = admit(request)?;
        self.0.ask_of_one(self.0.stream(&stream).await?, partition, OfCursor::Earliest).await
    }

    async fn truncate_from_earliest_cursor(&self, request: Request<TruncateRequest>) -> Answer<TruncateResponse> {
        let (request, caller) = admit_with_caller(request)?;
        Ok(self.0.uninterrupted(|core| core.truncate_on_request(request, Reach::EarliestCursor, caller)).await?.into())
    }

    async fn seek_cursor(&self, request: Request<SeekCursorRequest>) -> Answer<SeekCursorResponse> {
        let SeekCursorRequest { stream, id, to, partition, ttl_ms: ttl } = admit(request)?;
        position::require(&to)?;
        let stream = self.0.fresh_stream(&stream).await?;
        let seek = move |core: Arc<Core>| async move {
            core.place_cursor(&stream, partition, &to, PutCursor { id, ttl, only_if_missing: false, covers: 0 }).await
        };
        Ok(SeekCursorResponse { cursors: self.0.uninterrupted(seek).await? }.into())
    }
}
