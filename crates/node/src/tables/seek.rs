//! Moves a table in some partitions. Each move is one commit, after which the replica is loaded again.

use std::sync::Arc;

use weirgate_api::{Error, Reason, Seek, SeekTableRequest};
use weirgate_log::StreamInfo;
use weirgate_table::{Change, Segment};

use super::replica::Replica;
use super::status::SETTLE_WAIT;
use crate::catalog::TableDef;
use crate::clock::time_of_day;
use crate::streams::position::{self, Place};
use crate::{Core, Result};

fn describe(place: &Place, from: u64) -> Seek {
    let to = place.offset;
    Seek { partition: place.partition, from, to, skipped: to.saturating_sub(from), repeated: from.saturating_sub(to) }
}

impl Core {
    pub(super) async fn seek_table(self: Arc<Self>, request: SeekTableRequest) -> Result<Vec<Seek>> {
        let SeekTableRequest { table, to, partition, dry_run } = request;
        position::require(&to)?;
        let def = self.find_table(&table)?;
        let stream = self.stream(&def.stream).await?;
        if stream.id != def.stream_id() {
            return self.rebuild(&def, &stream, partition, &to, dry_run).await;
        }
        let replica = self.settled_replica(&table, SETTLE_WAIT).await?;
        let held = replica.hold_still().await;
        let places = self.resolve(&stream, partition, &to).await?;
        if replica.ended.is_cancelled() || places.iter().any(|place| place.partition as usize >= held.len() / 2) {
            return Err(Error::new(Reason::Unavailable, "the table has just changed; try again"));
        }
        let seeks: Vec<_> =
            places.iter().map(|place| describe(place, replica.rows.position(place.partition))).collect();
        places.iter().try_for_each(|place| replica.check_seek(place))?;
        if dry_run || seeks.iter().all(|seek| seek.from == seek.to) {
            return Ok(seeks);
        }
        replica.store_all(&held, true).await?;
        let mut changes = Vec::new();
        for &Seek { partition, from, to, .. } in seeks.iter().filter(|seek| seek.from != seek.to) {
            let skipped =
                Segment { start: from, end: to, sealed_at: time_of_day(), is_skipped: true, ..Segment::default() };
            let last = if to > from {
                Some(skipped)
            } else {
                replica.write(move |rows| rows.write_until(partition, to)).await?
            };
            changes.push((partition, Change::Seek { to, last }));
        }
        let committed =
            futures::future::join_all(changes.into_iter().map(|(index, change)| replica.commit(index, change))).await;
        replica.ended.cancel();
        drop((held, replica));
        committed.into_iter().collect::<Result<()>>()?;
        self.replica(&def).await.map(|_| seeks)
    }

    /// The offsets of a stream that was deleted mean nothing in the one that has its name, so all the rows go.
    async fn rebuild(
        self: &Arc<Self>,
        old: &TableDef,
        stream: &StreamInfo,
        partition: Option<u32>,
        to: &str,
        dry_run: bool,
    ) -> Result<Vec<Seek>> {
        if partition.is_some() {
            let message = format!(
                "stream {} was deleted and made again; a seek of all partitions drops the table's rows, and reads the new one",
                stream.name
            );
            return Err(Error::new(Reason::StreamReplaced, message));
        }
        let places = self.resolve(stream, None, to).await?;
        if !dry_run {
            let def = old.clone().begun_at(stream, &places);
            self.put_table(Some(old), &def).await?;
            self.remove_files(old).await;
            self.replica(&def).await?;
        }
        Ok(places.iter().map(|place| describe(place, place.bounds.start)).collect())
    }
}

impl Replica {
    fn check_seek(&self, place: &Place) -> Result<()> {
        let (Place { partition, offset, bounds, .. }, name) = (place, &self.loaded.name);
        let (covered, first) = self.rows.with_ledger(*partition, |ledger| {
            (
                ledger.covered_until,
                ledger.segments.iter().find(|segment| !segment.is_skipped).map_or(u64::MAX, |segment| segment.start),
            )
        });
        // With no segment left, there is nothing to uncover.
        if *offset >= covered || *offset <= first {
            return Ok(());
        }
        let rebuild = if bounds.start <= first {
            "or to start"
        } else {
            "or make a new table, which lacks the rows whose records are gone"
        };
        let message = format!(
            "table {name} no longer has the older rows that offset {offset} of partition {partition} would uncover; seek to {covered} or later, {rebuild}"
        );
        Err(Error::new(Reason::OffsetOutOfRange, message))
    }
}
