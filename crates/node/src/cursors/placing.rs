//! Cursors in many partitions at once. One that is made in all of a stream's is also made in those that are added.

use std::sync::Arc;

use weirgate_api::{self as api, limits};
use weirgate_log::StreamInfo;

use super::rules::Change;
use crate::shard::{Cursor, Owner};
use crate::streams::position::{self, Place};
use crate::{Core, Result};

/// How a cursor is to be placed.
#[derive(Clone)]
pub struct Placing {
    pub id: Arc<str>,
    pub ttl: Option<u64>,
    pub only_if_missing: bool,
}

impl Core {
    pub(crate) async fn place_cursor(
        &self,
        stream: &StreamInfo,
        only: Option<u32>,
        position: &str,
        placing: Placing,
    ) -> Result<Vec<api::Cursor>> {
        limits::check_cursor_id(&placing.id)?;
        self.spread_cursors(stream).await?;
        let places = position::resolve_unchecked(self.log(), stream, only, position).await?;
        let covers = if only.is_none() { stream.layout.partitions } else { 0 };
        let placed = self.put_cursors(stream, places, placing, covers).await?;
        // The stream may have grown, and been looked at for such cursors, before this one was there.
        if let Some(grown) =
            self.stream(&stream.name).await.ok().filter(|now| now.layout.partitions > covers && covers > 0)
        {
            self.spread_cursors_now(&grown).await?;
        }
        Ok(placed)
    }

    async fn put_cursors(
        &self,
        stream: &StreamInfo,
        places: Vec<Place>,
        placing: Placing,
        covers: u32,
    ) -> Result<Vec<api::Cursor>> {
        let (info, inputs) = (stream.clone(), places.into_iter().map(|place| (place.partition, place)));
        let asking = self.shards.ask_owners(stream.id, inputs, move |owner, now, index, place| {
            let change = Change { owner, now, partition: &info.partition(index), id: &placing.id, ttl: placing.ttl };
            change.put(&place, placing.only_if_missing, covers)
        });
        asking.await?.into_iter().collect()
    }

    /// Starts the time to live anew, and gives the shortest.
    pub(crate) async fn renew_cursor(
        &self,
        stream: &StreamInfo,
        partitions: Vec<u32>,
        id: Arc<str>,
    ) -> Result<Option<u64>> {
        let (info, inputs) = (stream.clone(), partitions.into_iter().map(|index| (index, ())));
        let asking = self.shards.ask_owners(stream.id, inputs, move |owner, now, index, ()| {
            Change { owner, now, partition: &info.partition(index), id: &id, ttl: None }.renew().ok()??.ttl_ms
        });
        Ok(asking.await?.into_iter().flatten().min())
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
        let (first, count) = ((stream.id, 0), stream.layout.partitions);
        let find = move |owner: &mut Owner, _| {
            let cursors = owner.partitions.cursors(first, None).take_while(|(index, ..)| *index == 0);
            let short = cursors.filter(|(.., cursor)| (1..count).contains(&cursor.covers));
            short.map(|(_, id, cursor)| (Arc::<str>::from(id), cursor.ttl, cursor.covers)).collect::<Vec<_>>()
        };
        let spread = async |(id, ttl, covers): (Arc<str>, u64, u32)| {
            let places = (covers..count).map(|partition| Place { partition, ..Place::default() }).collect();
            self.put_cursors(stream, places, Placing { id: id.clone(), ttl: Some(ttl), only_if_missing: true }, 0)
                .await?;
            let note = move |owner: &mut Owner, _| {
                let cursor = owner.partitions.cursor(first, &id).cloned();
                owner.partitions.put(
                    first,
                    &id,
                    cursor.map(|cursor| Cursor { covers: cursor.covers.max(count), ..cursor }),
                );
            };
            self.shards.ask_owner(first, note).await
        };
        for some in self.shards.ask_owner(first, find).await?.chunks(256) {
            futures::future::try_join_all(some.iter().cloned().map(&spread)).await?;
        }
        Ok(())
    }
}
