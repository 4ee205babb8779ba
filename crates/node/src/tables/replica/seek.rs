//! Moves a table in some partitions. Each move is one commit, made by one replica, and all then start from it.
//!
//! The partitions need not have loaded.

use std::sync::Arc;

use futures::future::join_all;
use weirgate_api::OffsetRange;
use weirgate_manifest::Manifest;
use weirgate_peers::{CommandResult, ReplicaCommand, Target};
use weirgate_replica::{Request, SeekTarget, check_seek_uncovers_nothing};

use super::commands::STORE_PATIENCE;
use super::{PartitionHandle, Replica};
use crate::error::Result;

/// Pairs each of `targets` with its partition, if that is among `partitions`.
fn moves<'a>(
    partitions: &'a [Arc<PartitionHandle>],
    targets: &'a [Target],
) -> Vec<(&'a Arc<PartitionHandle>, &'a Target)> {
    let find = |index: u32| partitions.binary_search_by_key(&index, |partition| partition.index).ok();
    targets.iter().filter_map(|target| Some((&partitions[find(target.partition)?], target))).collect()
}

fn to_seek_target(&Target { id, to, start, from, generation, .. }: &Target) -> SeekTarget {
    SeekTarget { id, to, log_start: start, from, generation }
}

/// Returns the offsets, from a target on, that earlier seeks skipped.
fn skipped_from(manifest: &Manifest, &Target { partition, to, .. }: &Target) -> Vec<OffsetRange> {
    let skipped = manifest.segments.iter().filter(|segment| segment.is_skipped && segment.end > to);
    skipped.map(|segment| OffsetRange { partition, start: segment.start.max(to), end: segment.end }).collect()
}

impl Replica {
    /// Returns the targets with where each partition is now, and the skipped offsets that they would go back to read.
    pub(super) async fn check_seeks(
        &self,
        partitions: &[Arc<PartitionHandle>],
        command: &ReplicaCommand,
    ) -> Result<CommandResult> {
        if command.tries_store {
            self.rows.folder.try_store(STORE_PATIENCE).await?;
        }
        let mut checks = Vec::new();
        for (partition, target) in moves(partitions, &command.targets) {
            checks.push(self.check_seek(partition, target));
        }
        let mut result = CommandResult::default();
        for checked in join_all(checks).await {
            let (target, unskipped) = checked?;
            result.checked.push(target);
            result.unskipped.extend(unskipped);
        }
        Ok(result)
    }

    async fn check_seek(&self, partition: &PartitionHandle, target: &Target) -> Result<(Target, Vec<OffsetRange>)> {
        let index = partition.index;
        let manifest = self.fetch_manifest(partition).await?;
        check_seek_uncovers_nothing(&self.loaded.name, index, &manifest, &to_seek_target(target))?;
        let are_rows_current = self.rows.manifest(index).generation == manifest.generation;
        let read_until = if are_rows_current { self.rows.position(index).unwrap_or(0) } else { 0 };
        let checked = Target {
            from: read_until.max(manifest.position),
            generation: manifest.generation,
            is_stopped: manifest.went_back_to.is_some(),
            ..*target
        };
        Ok((checked, skipped_from(&manifest, target)))
    }

    pub(super) async fn seek(self: &Arc<Self>, partitions: &[Arc<PartitionHandle>], targets: &[Target]) -> Result<()> {
        let mut seals = Vec::new();
        let mut seeks = Vec::new();
        for (partition, target) in moves(partitions, targets) {
            seals.push(self.seal_until(partition, target.from.min(target.to)));
            seeks.push(self.request(partition, Request::Seek(to_seek_target(target))));
        }
        // All are sealed before any seek begins, since an upsert table stops reading at its first seek.
        self.unless_store_stalls(join_all(seals)).await?.into_iter().collect::<Result<()>>()?;
        // The seeks are never cancelled. Only a partition's task knows whether its seek can still be given up.
        let mut seeks = join_all(seeks);
        loop {
            tokio::select! {
                results = &mut seeks => return results.into_iter().collect(),
                error = self.store_stalls() => {
                    for partition in partitions {
                        partition.note_store_stalled(error.clone());
                    }
                }
            }
        }
    }
}
