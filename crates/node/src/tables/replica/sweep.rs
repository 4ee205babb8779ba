//! Deletes the files that nothing uses: those of writers that died, and unneeded copies.
//! Each sweep also looks for files that the store has lost.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use futures::StreamExt;
use tokio::time::{sleep, timeout};
use weirgate_freshness::ReplicaStatus;
use weirgate_manifest::{Change, Manifest, Origin};
use weirgate_replica::Role;

use super::{PartitionHandle, Replica};
use crate::error::Result;

/// Sweeps are this near after a node has come or gone, and then four times further apart, up to the longest pause.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// A merge or a seek whose file has waited this long to be offered is taken to have died.
const OFFER_TIME: Duration = Duration::from_secs(60);
const MANIFESTS_AT_ONCE: usize = 64;

#[derive(Default)]
struct Memory {
    /// So that only those which have changed are asked for.
    manifests: HashMap<u32, Arc<Manifest>>,
    /// The files that a manifest could still take, and when each was first seen.
    undecided: HashMap<String, Instant>,
}

type Files = Vec<(String, Origin)>;

fn unused<'a>(files: &'a Files, manifest: &'a Manifest) -> impl Iterator<Item = &'a (String, Origin)> {
    let used: HashSet<_> = manifest.files().map(|file| &file.name).collect();
    files.iter().filter(move |(name, _)| !used.contains(name))
}

impl Replica {
    pub(super) async fn keep_sweeping(&self) {
        let mut pause = SHORTEST_PAUSE;
        let mut memory = Memory::default();
        loop {
            let def = self.def();
            let partitions = self.partitions();
            // A partition that is loading does not hold its copies yet.
            if self.has_roles.load(Relaxed)
                && partitions
                    .iter()
                    .all(|partition| !partition.is_here() || self.served_position(partition, &def).is_some())
            {
                let folder = self.rows.folder.clone();
                let _ =
                    weirgate_tasks::spawn_blocking("remove unused copies", move || folder.drop_unused_copies()).await;
            }
            if partitions.first().is_some_and(|first| first.role() == Role::Lead)
                && let Err(error) = self.sweep(&mut memory).await
            {
                tracing::debug!("table {} is swept later: {error}", def.name);
            }
            let led = Vec::from_iter(partitions.iter().filter(|partition| partition.role() == Role::Lead).cloned());
            if let Err(error) = self.look_for_lost_files(&led).await {
                tracing::debug!("the files of table {} are checked later: {error}", def.name);
            }
            sleep(SHORTEST_PAUSE).await;
            let is_asked = timeout(pause - SHORTEST_PAUSE, self.to_sweep.notified()).await.is_ok();
            pause = if is_asked { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(4 * pause) };
        }
    }

    /// The files are listed first, so a manifest that is fetched afterwards has all of them that it will ever have taken.
    async fn sweep(&self, memory: &mut Memory) -> Result<()> {
        let partitions = self.partitions();
        let mut by_partition = BTreeMap::<u32, Files>::new();
        for (name, origin) in self.rows.folder.list().await? {
            by_partition.entry(origin.partition).or_default().push((name, origin));
        }
        let mut revisions = HashMap::<u32, u64>::default();
        for ReplicaStatus { progress, .. } in self.context.reports.statuses(self.loaded.id()) {
            let highest = revisions.entry(progress.partition).or_default();
            *highest = progress.revision.max(*highest);
        }
        let due = by_partition.into_iter().filter_map(|(index, files)| {
            let partition = partitions.get(index as usize)?.clone();
            let own = partition.manifest();
            let known = own
                .into_iter()
                .chain(memory.manifests.get(&index).cloned())
                .max_by_key(|manifest| manifest.revision)
                .unwrap_or_default();
            let is_due = unused(&files, &known).next().is_some() || revisions.get(&index) > Some(&known.revision);
            is_due.then_some((partition, known, files))
        });
        let fetch = |(partition, known, files): (Arc<PartitionHandle>, Arc<Manifest>, Files)| async move {
            (self.ask_shard(partition.index, &known, None).await, partition, files)
        };
        let fetched = futures::stream::iter(Vec::from_iter(due))
            .map(fetch)
            .buffer_unordered(MANIFESTS_AT_ONCE)
            .collect::<Vec<_>>()
            .await;
        let mut seen_at = std::mem::take(&mut memory.undecided);
        for (manifest, partition, files) in fetched {
            let Ok(manifest) = manifest else { continue };
            for (name, origin) in unused(&files, &manifest) {
                let since = seen_at.remove(name).unwrap_or_else(Instant::now);
                if origin.is_barred_by(&manifest) {
                    self.rows.folder.delete(name).await?;
                } else if origin.rewrites.is_some() && since.elapsed() > OFFER_TIME {
                    self.ask_shard(partition.index, &manifest, Some(Change::Bar)).await?;
                    self.to_sweep.notify_one();
                } else {
                    memory.undecided.insert(name.clone(), since);
                }
            }
            memory.manifests.insert(partition.index, manifest);
        }
        Ok(())
    }
}
