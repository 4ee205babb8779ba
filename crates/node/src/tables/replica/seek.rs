//! Moves a table in some partitions. Each move is one commit, made by one replica, and all then start from it.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::join_all;
use weirgate_api::{Error, OffsetRange, Reason};
use weirgate_manifest::{Change, Manifest, Segment};
use weirgate_peers::{CommandResult, ReplicaCommand, Target};

use super::commands::STORE_PATIENCE;
use super::{Lane, Replica};
use crate::clock::time_of_day;
use crate::error::Result;
use crate::tasks;

/// A move is worked out again if a segment is stored or merged meanwhile.
const TRIES: usize = 20;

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
            tasks::spawn_for_call(
                "seal a partition",
                async move { replica.seal_until(&replica.lanes()[index], end).await },
            )
            .map(Result::flatten)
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
