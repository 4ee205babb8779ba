//! Finds partitions that have gone backwards under a cursor or a table, as after a restore from a backup.
//!
//! It must be seen at the claim. Once the log has grown again, nothing shows that its offsets are of other records.

use foldhash::HashMap;
use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::{Owner, Place};

const AT_ONCE: usize = 16;

/// Partitions that end before one of their consumers, each with its end.
pub type Rewinds = BoxStream<'static, (Place, u64)>;

impl Owner {
    pub(super) fn find_rewinds(&self) -> Rewinds {
        let tables = self.home.catalog.tables_where(|_| true);
        let of_tables = tables.iter().flat_map(|def| {
            self.tables.positions(def.id).map(|(partition, position)| ((def.stream_id(), partition), position))
        });
        let reached = Vec::from_iter(self.partitions.furthest().chain(of_tables).filter(|(_, offset)| *offset > 0));
        let log = self.home.resources.log.clone();
        let checks = async move {
            let streams = if reached.is_empty() { Vec::new() } else { log.streams().await.unwrap_or_default() };
            let streams: HashMap<_, _> = streams.into_iter().map(|stream| (stream.id, stream)).collect();
            stream::iter(reached).map(move |(place, offset)| {
                let (log, partition) = (log.clone(), streams.get(&place.0).map(|stream| stream.partition(place.1)));
                async move {
                    let end = log.bounds_for(&partition?, offset).await.ok()?.end;
                    (end < offset).then_some((place, end))
                }
            })
        };
        stream::once(checks).flatten().buffer_unordered(AT_ONCE).filter_map(std::future::ready).fuse().boxed()
    }

    pub(super) fn stop_beyond(&mut self, place: Place, end: u64) {
        self.partitions.stop_beyond(place, end);
        for def in self.home.catalog.tables_where(|def| def.stream_id() == place.0) {
            self.tables.stop_beyond((def.id, place.1), end);
        }
    }
}
