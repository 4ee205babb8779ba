//! Collects a table's garbage: files in the store that no manifest uses, such as those of a writer that died, and local
//! copies that nothing needs. Each pass also looks for files that the store has lost.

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

/// The pause between passes starts at this, and returns to it whenever a pass is asked for, as when a node comes or
/// goes. Otherwise each pause is [`PAUSE_GROWTH`] times the last, up to [`LONGEST_PAUSE`].
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
const PAUSE_GROWTH: u32 = 4;
/// If the file of a merge or a seek is still not in the manifest after this long, its writer is assumed to have died.
const OFFER_TIME: Duration = Duration::from_secs(60);
const MANIFESTS_FETCHED_AT_ONCE: usize = 64;

/// Holds what one pass leaves for the next.
#[derive(Default)]
struct GcState {
    /// The manifest that was last fetched for each partition, so that one which has not changed is not fetched again.
    manifests: HashMap<u32, Arc<Manifest>>,
    /// The unused files that a later manifest could still accept, each with the time at which it was first seen.
    undecided: HashMap<String, Instant>,
}

/// Describes one segment file that the store has listed.
struct ListedFile {
    name: String,
    origin: Origin,
}

/// Describes a partition that may have garbage, so that its manifest must be fetched.
struct PartitionToCheck {
    index: u32,
    /// The newest manifest of the partition that this node had before the fetch.
    known_manifest: Arc<Manifest>,
    files: Vec<ListedFile>,
}

/// Returns those of `files` that `manifest` does not use.
fn unused<'a>(files: &'a [ListedFile], manifest: &'a Manifest) -> impl Iterator<Item = &'a ListedFile> {
    let used: HashSet<_> = manifest.files().map(|file| &file.name).collect();
    files.iter().filter(move |file| !used.contains(&file.name))
}

impl Replica {
    /// Runs one pass after another, with a pause between them. It never returns.
    pub(super) async fn keep_collecting_garbage(&self) {
        let mut pause = SHORTEST_PAUSE;
        let mut state = GcState::default();
        loop {
            self.run_gc_pass(&mut state).await;
            // The shortest pause is kept even if another pass has been asked for already.
            sleep(SHORTEST_PAUSE).await;
            let is_asked_for = timeout(pause - SHORTEST_PAUSE, self.gc_wanted.notified()).await.is_ok();
            pause = if is_asked_for { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(PAUSE_GROWTH * pause) };
        }
    }

    /// Runs one pass. A step that fails is left for the next pass.
    async fn run_gc_pass(&self, state: &mut GcState) {
        let def = self.def();
        let partitions = self.partitions();

        // A partition that is loading does not hold its local copies yet, so they would look unused.
        let is_loading =
            |partition: &Arc<PartitionHandle>| partition.is_here() && self.served_position(partition, &def).is_none();
        if self.has_roles.load(Relaxed) && !partitions.iter().any(is_loading) {
            let folder = self.rows.folder.clone();
            let _ = weirgate_tasks::spawn_blocking("remove unused copies", move || folder.drop_unused_copies()).await;
        }

        // The lead of the first partition cleans the store for the whole table.
        let leads_first_partition = partitions.first().is_some_and(|first| first.role() == Role::Lead);
        if leads_first_partition && let Err(error) = self.delete_unused_files(state).await {
            tracing::debug!("the unused files of table {} are deleted later: {error}", def.name);
        }

        let led = Vec::from_iter(partitions.iter().filter(|partition| partition.role() == Role::Lead).cloned());
        if let Err(error) = self.look_for_lost_files(&led).await {
            tracing::debug!("the files of table {} are checked later: {error}", def.name);
        }
    }

    /// Deletes the table's files in the store that no manifest uses, and that no later manifest can accept.
    ///
    /// The files are listed before the manifests are fetched, so no manifest is older than the list it is compared
    /// with.
    async fn delete_unused_files(&self, state: &mut GcState) -> Result<()> {
        let to_check = self.list_partitions_to_check(state).await?;
        let fetch_manifest = |partition: PartitionToCheck| async move {
            let manifest = self.ask_shard(partition.index, &partition.known_manifest, None).await;
            (partition, manifest)
        };
        let fetches = futures::stream::iter(to_check).map(fetch_manifest);
        let fetched = fetches.buffer_unordered(MANIFESTS_FETCHED_AT_ONCE).collect::<Vec<_>>().await;

        let mut first_seen = std::mem::take(&mut state.undecided);
        for (partition, manifest) in fetched {
            let Ok(manifest) = manifest else { continue };
            for ListedFile { name, origin } in unused(&partition.files, &manifest) {
                let first_seen_at = first_seen.remove(name).unwrap_or_else(Instant::now);
                let is_of_merge_or_seek = origin.rewrites.is_some();
                if origin.is_barred_by(&manifest) {
                    self.rows.folder.delete(name).await?;
                } else if is_of_merge_or_seek && first_seen_at.elapsed() > OFFER_TIME {
                    // This voids the merges and seeks that are under way, so the next pass can delete the file.
                    self.ask_shard(partition.index, &manifest, Some(Change::Bar)).await?;
                    self.gc_wanted.notify_one();
                } else {
                    state.undecided.insert(name.clone(), first_seen_at);
                }
            }
            state.manifests.insert(partition.index, manifest);
        }
        Ok(())
    }

    /// Lists the table's files in the store, and returns the partitions that may have garbage. Such a partition has a
    /// file that its known manifest does not use, or a replica that has reported a newer manifest.
    async fn list_partitions_to_check(&self, state: &GcState) -> Result<Vec<PartitionToCheck>> {
        let partitions = self.partitions();
        let mut files_by_partition = BTreeMap::<u32, Vec<ListedFile>>::new();
        for (name, origin) in self.rows.folder.list().await? {
            files_by_partition.entry(origin.partition).or_default().push(ListedFile { name, origin });
        }
        let reported_revisions = self.highest_reported_revisions();

        let mut to_check = Vec::new();
        for (index, files) in files_by_partition {
            let Some(partition) = partitions.get(index as usize) else { continue };
            let manifests = [partition.manifest(), state.manifests.get(&index).cloned()];
            let newest = manifests.into_iter().flatten().max_by_key(|manifest| manifest.revision);
            let known_manifest = newest.unwrap_or_default();
            let has_unused_file = unused(&files, &known_manifest).next().is_some();
            let is_outdated =
                reported_revisions.get(&index).is_some_and(|reported| *reported > known_manifest.revision);
            if has_unused_file || is_outdated {
                to_check.push(PartitionToCheck { index, known_manifest, files });
            }
        }
        Ok(to_check)
    }

    /// Returns, for each partition, the highest revision of its manifest that any replica has reported.
    fn highest_reported_revisions(&self) -> HashMap<u32, u64> {
        let mut revisions = HashMap::<u32, u64>::default();
        for ReplicaStatus { progress, .. } in self.context.reports.statuses(self.loaded.id()) {
            let highest = revisions.entry(progress.partition).or_default();
            *highest = progress.revision.max(*highest);
        }
        revisions
    }
}
