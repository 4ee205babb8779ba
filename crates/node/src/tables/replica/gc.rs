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
use weirgate_manifest::{Change, Manifest};
use weirgate_table::Origin;

use super::{Lane, Replica, Role};
use crate::error::Result;

/// Sweeps are this near after a node has come or gone, and then four times further apart, up to the longest pause.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// A merge or a seek whose file has waited this long to be offered is taken to have died.
const OFFER_TIME: Duration = Duration::from_secs(60);
const LEDGERS_AT_ONCE: usize = 64;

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
    pub(super) async fn keep_sweeping(self: Arc<Self>) {
        let (mut pause, mut memory) = (SHORTEST_PAUSE, Memory::default());
        loop {
            let (def, lanes) = (self.def(), self.lanes());
            // A partition that is loading does not hold its copies yet.
            if self.has_roles.load(Relaxed)
                && lanes.iter().all(|lane| !lane.is_here() || self.served_position(lane, &def).is_some())
            {
                let folder = self.rows.folder.clone();
                let _ = tokio::task::spawn_blocking(move || folder.drop_unused_copies()).await;
            }
            if lanes.first().is_some_and(|first| first.role() == Role::Lead)
                && let Err(error) = self.sweep(&mut memory).await
            {
                tracing::debug!("table {} is swept later: {error}", def.name);
            }
            let led = Vec::from_iter(lanes.iter().filter(|lane| lane.role() == Role::Lead).cloned());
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
        let (lanes, mut by_partition, mut revisions) =
            (self.lanes(), BTreeMap::<_, Files>::new(), HashMap::<_, u64>::default());
        for (name, origin) in self.rows.folder.list().await? {
            by_partition.entry(origin.partition).or_default().push((name, origin));
        }
        for ReplicaStatus { progress: standing, .. } in self.context.reports.statuses(self.loaded.id) {
            revisions
                .entry(standing.partition)
                .and_modify(|most| *most = standing.revision.max(*most))
                .or_insert(standing.revision);
        }
        let due = by_partition.into_iter().filter_map(|(partition, files)| {
            let lane = lanes.get(partition as usize)?.clone();
            let own = lane.manifest.lock().clone();
            let known = own
                .into_iter()
                .chain(memory.manifests.get(&partition).cloned())
                .max_by_key(|manifest| manifest.revision)
                .unwrap_or_default();
            let is_due = unused(&files, &known).next().is_some() || revisions.get(&partition) > Some(&known.revision);
            is_due.then_some((lane, known, files))
        });
        let fetch = |(lane, known, files): (Arc<Lane>, Arc<Manifest>, Files)| async move {
            (self.ask_shard(lane.index, &known, None).await, lane, files)
        };
        let fetched = futures::stream::iter(Vec::from_iter(due))
            .map(fetch)
            .buffer_unordered(LEDGERS_AT_ONCE)
            .collect::<Vec<_>>()
            .await;
        let mut seen_at = std::mem::take(&mut memory.undecided);
        for (manifest, lane, files) in fetched {
            let Ok(manifest) = manifest else { continue };
            for (name, origin) in unused(&files, &manifest) {
                let since = seen_at.remove(name).unwrap_or_else(Instant::now);
                if origin.is_barred_by(&manifest) {
                    self.rows.folder.delete(name).await?;
                } else if origin.rewrites.is_some() && since.elapsed() > OFFER_TIME {
                    self.ask_shard(lane.index, &manifest, Some(Change::Bar))
                        .await
                        .map(|_| self.to_sweep.notify_one())?;
                } else {
                    memory.undecided.insert(name.clone(), since);
                }
            }
            memory.manifests.insert(lane.index, manifest.into());
        }
        Ok(())
    }
}
