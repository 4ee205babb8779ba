//! Moves a table in some partitions. Each move is one commit, made by one replica, and all then start from it.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use weirgate_api::peers::errand::Task;
use weirgate_api::peers::{Errand, Target};
use weirgate_api::{Error, Reason, Seek, SeekTableRequest};
use weirgate_log::StreamInfo;
use weirgate_table::{Change, Ledger, Segment};

use super::replica::{Lane, Replica};
use super::status::{SETTLE_WAIT, errand};
use crate::catalog::{self, TableDef};
use crate::clock::time_of_day;
use crate::streams::position;
use crate::{Core, Result};

/// A move is worked out again if a segment is stored or merged meanwhile.
const TRIES: usize = 20;

fn describe(partition: u32, from: u64, to: u64) -> Seek {
    Seek { partition, from, to, skipped: to.saturating_sub(from), repeated: from.saturating_sub(to) }
}

impl Core {
    pub(super) async fn seek_table(self: Arc<Self>, request: SeekTableRequest) -> Result<Vec<Seek>> {
        let SeekTableRequest { table, to, partition, dry_run } = request;
        position::require(&to)?;
        let def = self.catalog.table(&table)?;
        let stream = self.stream(&def.stream).await?;
        if stream.id != def.stream_id() {
            return self.rebuild(&def, &stream, partition, &to, dry_run).await;
        }
        let places = self.resolve(&stream, partition, &to).await?;
        let targets: Vec<_> = places
            .iter()
            .map(|place| Target { partition: place.partition, to: place.offset, start: place.bounds.start })
            .collect();
        let checked = self
            .run_on_best(&def, &Errand { targets: targets.clone(), ..errand(Task::CheckSeek, SETTLE_WAIT) })
            .await?;
        let mut seeks: Vec<_> = checked.into_iter().flat_map(|done| done.seeks).collect();
        seeks.sort_by_key(|seek| seek.partition);
        if !dry_run && seeks.iter().any(|seek| seek.from != seek.to) {
            let moved = self.run_on_best(&def, &Errand { targets, ..errand(Task::Seek, Duration::ZERO) }).await;
            // Some partitions may have moved even if others have not.
            self.announce_seek(&def).await?;
            moved?;
        }
        Ok(seeks)
    }

    /// Returns once each replica that answers has taken it up. Any other does so before it serves again.
    async fn announce_seek(self: &Arc<Self>, def: &TableDef) -> Result<()> {
        loop {
            let old = self.def_of(&def.name, def.id)?;
            match self.put_table(Some(&old), &TableDef { seeks: old.seeks + 1, ..TableDef::clone(&old) }).await {
                Err(error) if error == catalog::conflict() => {}
                put => break put?,
            }
        }
        self.errand_on_all(def, &errand(Task::Refresh, Duration::ZERO)).await;
        Ok(())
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
            self.put_table(Some(old), &old.clone().begun_at(stream, &places)).await?;
            self.remove_files(old).await;
        }
        Ok(places.iter().map(|place| describe(place.partition, place.bounds.start, place.offset)).collect())
    }
}

impl Replica {
    /// Of those `targets` that are among `lanes`. The lanes need not have loaded.
    pub(super) async fn seek(&self, lanes: &[Arc<Lane>], targets: &[Target], is_dry: bool) -> Result<Vec<Seek>> {
        let lane_of = |target: &Target| {
            lanes.binary_search_by_key(&target.partition, |lane| lane.index).ok().map(|at| &*lanes[at])
        };
        let moves = Vec::from_iter(targets.iter().filter_map(|target| Some((lane_of(target)?, target))));
        let prepare = async |(lane, target): (&Lane, &Target)| {
            let ledger = self.fetch_ledger(lane).await?;
            let is_of_now = self.rows.ledger(lane.index).generation == ledger.generation;
            let from = self.rows.position(lane.index).filter(|_| is_of_now).unwrap_or(0).max(ledger.position);
            self.check_seek(&ledger, target)?;
            if !is_dry && from != target.to && ledger.position < from.min(target.to) {
                self.seal_until(lane, from.min(target.to)).await?;
            }
            Ok(describe(lane.index, from, target.to))
        };
        let seeks = join_all(moves.iter().copied().map(prepare)).await.into_iter().collect::<Result<Vec<_>>>()?;
        let due = moves.into_iter().zip(&seeks).filter(|(_, seek)| !is_dry && seek.from != seek.to);
        join_all(due.map(|((lane, target), _)| self.commit_seek(lane, target)))
            .await
            .into_iter()
            .collect::<Result<()>>()?;
        Ok(seeks)
    }

    async fn commit_seek(&self, lane: &Lane, target: &Target) -> Result<()> {
        let (_storing, index, to) = (lane.storing.lock().await, lane.index, target.to);
        let mut known = self.fetch_ledger(lane).await?;
        for _ in 0..TRIES {
            self.check_seek(&known, target)?;
            let last = match known.segments.iter().find(|segment| segment.start < to && to < segment.end) {
                _ if to > known.position => Some(Segment {
                    start: known.position,
                    end: to,
                    sealed_at: time_of_day(),
                    is_skipped: true,
                    ..Segment::default()
                }),
                Some(cut) => {
                    let (offsets, ledger) = (cut.start..to, known.clone());
                    self.rows.check_files(&known, &offsets).await?;
                    Some(self.upload(move |rows| rows.draft_start(index, &ledger, offsets)).await?.segment)
                }
                None => None,
            };
            let ledger = self.commit(lane, &known, Change::Seek { to, last }).await?;
            lane.to_store.notify_one();
            if ledger.generation > known.generation && ledger.position == to {
                return Ok(());
            }
            known = ledger;
        }
        Err(Error::new(
            Reason::Unavailable,
            format!("table {0} changes too fast for a seek; pause it first", self.loaded.name),
        ))
    }

    fn check_seek(&self, ledger: &Ledger, Target { partition, to, start }: &Target) -> Result<()> {
        let (covered, name) = (ledger.covered_until, &self.loaded.name);
        let first =
            ledger.segments.iter().find(|segment| !segment.is_skipped).map_or(u64::MAX, |segment| segment.start);
        // With no segment left, there is nothing to uncover.
        if *to >= covered || *to <= first {
            return Ok(());
        }
        let rebuild = if *start <= first {
            "or to start"
        } else {
            "or make a new table, which lacks the rows whose records are gone"
        };
        let message = format!(
            "table {name} no longer has the older rows that offset {to} of partition {partition} would uncover; seek to {covered} or later, {rebuild}"
        );
        Err(Error::new(Reason::OffsetOutOfRange, message))
    }
}
