//! Cursors in many partitions at once. One that is made in all of a stream's is also made in those that are added.

use weirgate_api::{self as api, limits};
use weirgate_log::StreamInfo;

use super::questions::{OfCursor, PutCursor, Spread, Unspread};
use crate::cluster::each;
use crate::shard::Cursor;
use crate::streams::position::Place;
use crate::{Core, Result};

impl Core {
    /// `put.covers` is filled in here.
    pub(crate) async fn place_cursor(
        &self,
        stream: &StreamInfo,
        only: Option<u32>,
        position: &str,
        put: PutCursor,
    ) -> Result<Vec<api::Cursor>> {
        limits::check_cursor_id(&put.id)?;
        self.spread_cursors(stream).await?;
        let covers = if only.is_none() { stream.layout.partitions } else { 0 };
        let partitions = crate::streams::position::partitions(stream, only)?;
        // Where a new cursor would have started may be impossible by now, and need not be worked out.
        let is_there = async || {
            Ok::<_, api::Error>(
                self.ask(stream, OfCursor::Get(put.id.clone()), each(partitions))
                    .await?
                    .iter()
                    .all(|cursor| cursor.offset >= 0),
            )
        };
        let position = if put.only_if_missing && !position.is_empty() && is_there().await? { "" } else { position };
        let places = self.resolve_unchecked(stream, only, position).await?;
        let placed = self
            .ask(stream, PutCursor { covers, ..put }, places.into_iter().map(|place| (place.partition, place)))
            .await?;
        // The stream may have grown, and been looked at for such cursors, before this one was there.
        if let Some(grown) =
            self.stream(&stream.name).await.ok().filter(|now| now.layout.partitions > covers && covers > 0)
        {
            self.spread_cursors_now(&grown).await?;
        }
        Ok(placed)
    }

    /// Must come before a truncation: it gives each cursor of the whole stream a place in partitions that are new.
    pub(crate) async fn spread_cursors(&self, stream: &StreamInfo) -> Result<()> {
        if stream.layout.partitions > self.spread_to.lock().get(&stream.id).copied().unwrap_or(1) {
            self.spread_cursors_now(stream).await?;
            self.spread_to.lock().insert(stream.id, stream.layout.partitions);
        }
        Ok(())
    }

    async fn spread_cursors_now(&self, stream: &StreamInfo) -> Result<()> {
        let spread = |(id, cursor): (String, Cursor)| async move {
            let places: Vec<_> = (cursor.covers..stream.layout.partitions)
                .map(|partition| (partition, Place { partition, ..Place::default() }))
                .collect();
            self.ask(
                stream,
                PutCursor { id: id.clone(), ttl: Some(cursor.ttl), only_if_missing: true, covers: 0 },
                places,
            )
            .await?;
            self.ask_one(stream, 0, Spread(id), ()).await
        };
        for some in self.ask_one(stream, 0, Unspread, ()).await?.chunks(256) {
            futures::future::try_join_all(Vec::from_iter(some.iter().cloned().map(&spread))).await?;
        }
        Ok(())
    }
}
