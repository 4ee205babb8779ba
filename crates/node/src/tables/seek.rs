//! Moves a table in some partitions. Each move is one commit, made by one replica, and all then start from it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use weirgate_api::{Error, OffsetRange, Reason, Seek, SeekTableRequest, SeekTableResponse};
use weirgate_log::StreamInfo;
use weirgate_manifest::{Change, Manifest, Segment};
use weirgate_peers::replica_command::Task;
use weirgate_peers::{CommandResult, ReplicaCommand, Target};

use super::errands::STORE_PATIENCE;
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
    pub(super) async fn seek_table(self: Arc<Self>, request: SeekTableRequest) -> Result<SeekTableResponse> {
        let SeekTableRequest { table, to, partition, dry_run } = request;
        position::require(&to)?;
        let def = self.catalog.table(&table)?;
        let stream = self.fresh_stream(&def.stream).await?;
        if stream.id != def.stream_id() {
            let partitions = self.rebuild(&def, &stream, partition, &to, dry_run).await?;
            return Ok(SeekTableResponse { partitions, drops_all_rows: true, unskipped: Vec::new() });
        }
        let places = self.resolve(&stream, partition, &to).await?;
        let target = |place: &position::Place| {
            let (partition, to, start) = (place.partition, place.offset, place.bounds.start);
            Target { partition, to, start, id: fastrand::u64(1..), ..Target::default() }
        };
        let targets = places.iter().map(target).collect();
        let check = ReplicaCommand { targets, tries_store: !dry_run, ..errand(Task::CheckSeek, SETTLE_WAIT) };
        let (mut targets, mut unskipped) = (Vec::new(), Vec::new());
        for done in self.run_on_best(&def, &check).await? {
            targets.extend(done.checked);
            unskipped.extend(done.unskipped);
        }
        unskipped.sort_by_key(|range| (range.partition, range.start));
        targets.sort_by_key(|target| target.partition);
        let seeks = targets.iter().map(|target| describe(target.partition, target.from, target.to)).collect();
        targets.retain(|target| target.from != target.to || target.is_stopped);
        if !dry_run && !targets.is_empty() {
            let moved = self.run_on_best(&def, &ReplicaCommand { targets, ..errand(Task::Seek, Duration::ZERO) }).await;
            // Some partitions may have moved even if others have not.
            self.announce_seek(&def).await?;
            moved?;
        }
        Ok(SeekTableResponse { partitions: seeks, drops_all_rows: false, unskipped })
    }

    /// Returns once each replica that answers has taken it up. Any other has stopped serving, until it does so too.
    async fn announce_seek(self: &Arc<Self>, def: &TableDef) -> Result<()> {
        loop {
            let old = self.def_of(&def.name, def.id)?;
            match self.put_table(Some(&old), &TableDef { seeks: old.seeks + 1, ..TableDef::clone(&old) }).await {
                Err(error) if error == catalog::conflict() => {}
                put => break put?,
            }
        }
        let announced_at = Instant::now();
        let answers = self.errand_on_all(def, &errand(Task::Refresh, Duration::ZERO)).await;
        self.wait_for_leases(announced_at, answers.len()).await;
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

/// Those of `targets` that are among `lanes`.
fn moves<'a>(lanes: &'a [Arc<Lane>], targets: &'a [Target]) -> impl Iterator<Item = (&'a Lane, &'a Target)> {
    let place = |target: &Target| lanes.binary_search_by_key(&target.partition, |lane| lane.index).ok();
    targets.iter().filter_map(move |target| Some((&*lanes[place(target)?], target)))
}

/// Gives the offsets, from a target on, that earlier seeks skipped.
fn skipped_from(manifest: &Manifest, &Target { partition, to, .. }: &Target) -> Vec<OffsetRange> {
    let skipped = manifest.segments.iter().filter(|segment| segment.is_skipped && segment.end > to);
    skipped.map(|segment| OffsetRange { partition, start: segment.start.max(to), end: segment.end }).collect()
}

/// The lanes need not have loaded.
impl Replica {
    /// Gives the targets with where each partition is now, and the skipped offsets that they would go back to read.
    pub(super) async fn check_seeks(&self, lanes: &[Arc<Lane>], errand: &ReplicaCommand) -> Result<CommandResult> {
        if errand.tries_store {
            self.rows.folder.try_store(STORE_PATIENCE).await?;
        }
        let check = async |(lane, target): (&Lane, &Target)| {
            let manifest = self.fetch_manifest(lane).await?;
            let is_of_now = self.rows.manifest(lane.index).generation == manifest.generation;
            let from = self.rows.position(lane.index).filter(|_| is_of_now).unwrap_or(0).max(manifest.position);
            let (generation, is_stopped) = (manifest.generation, manifest.went_back_to.is_some());
            self.check_seek(&manifest, target)?;
            Ok::<_, Error>((Target { from, generation, is_stopped, ..*target }, skipped_from(&manifest, target)))
        };
        let mut done = CommandResult::default();
        for checked in join_all(moves(lanes, &errand.targets).map(check)).await {
            let (target, unskipped) = checked?;
            done.checked.push(target);
            done.unskipped.extend(unskipped);
        }
        Ok(done)
    }

    pub(super) async fn seek(self: &Arc<Self>, lanes: &[Arc<Lane>], targets: &[Target]) -> Result<()> {
        // All are sealed first, since an upsert table stops reading at its first move.
        let seal = |(lane, target): (&Lane, &Target)| {
            let (replica, index, end) = (self.clone(), lane.index as usize, target.from.min(target.to));
            self.core.uninterrupted(move |_| async move { replica.seal_until(&replica.lanes()[index], end).await })
        };
        self.unless_store_stalls(join_all(moves(lanes, targets).map(seal)))
            .await?
            .into_iter()
            .collect::<Result<()>>()?;
        join_all(moves(lanes, targets).map(|(lane, target)| self.commit_seek(lane, target))).await.into_iter().collect()
    }

    async fn commit_seek(&self, lane: &Lane, target: &Target) -> Result<()> {
        let _storing = self.unless_store_stalls(lane.storing.lock()).await?;
        let (index, Target { id, to, .. }) = (lane.index, *target);
        let (mut known, name) = (self.fetch_manifest(lane).await?, &self.loaded.name);
        for _ in 0..TRIES {
            if known.seek == id {
                return Ok(());
            } else if known.generation != target.generation {
                let message = format!(
                    "table {name} was changed by another seek or new columns meanwhile; look at it, and seek again"
                );
                return Err(Error::new(Reason::OffsetOutOfRange, message));
            } else if known.position < target.from.min(to) {
                // The replica that was checked had read further than this one, and those rows must not be skipped.
                return Err(Error::new(
                    Reason::Unavailable,
                    format!("table {name} is moving between nodes; try again"),
                ));
            }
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
                    let (offsets, manifest) = (cut.start..to, known.clone());
                    self.unless_store_stalls(self.rows.check_files(&known, &offsets)).await??;
                    let upload = self.upload(move |rows| rows.draft_start(index, &manifest, offsets));
                    Some(self.unless_store_stalls(upload).await??.segment)
                }
                None => None,
            };
            known = self.commit(lane, &known, Change::Seek { id, to, last }).await?;
            lane.to_store.notify_one();
        }
        Err(Error::new(Reason::Unavailable, format!("table {name} changes too fast for a seek; pause it first")))
    }

    fn check_seek(&self, manifest: &Manifest, Target { partition, to, start, .. }: &Target) -> Result<()> {
        let (covered, name) = (manifest.covered_until, &self.loaded.name);
        let first =
            manifest.segments.iter().find(|segment| !segment.is_skipped).map_or(u64::MAX, |segment| segment.start);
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
