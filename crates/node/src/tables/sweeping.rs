//! Deletes the files that nothing uses: those of writers that died, of tables that were deleted, and unneeded copies.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use tokio::time::{sleep, timeout};
use weirgate_table::{Change, Ledger};

use super::questions::{Consult, Proposal};
use super::replica::{Replica, Role};
use crate::{Core, Result};

/// Sweeps are this near after a node has come or gone, and then four times further apart, up to the longest pause.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// A merge or a seek whose file has waited this long to be offered is taken to have died.
const OFFER_TIME: Duration = Duration::from_secs(60);

impl Replica {
    pub(super) async fn keep_sweeping(self: Arc<Self>) {
        let (mut pause, mut undecided) = (SHORTEST_PAUSE, HashMap::default());
        loop {
            let (def, lanes) = (self.def(), self.lanes());
            // A partition that is loading does not hold its copies yet.
            if lanes.iter().all(|lane| !lane.is_here() || self.served_position(lane, &def).is_some()) {
                let folder = self.rows.folder.clone();
                let _ = tokio::task::spawn_blocking(move || folder.drop_unused_copies()).await;
            }
            if lanes.first().is_some_and(|first| first.role() == Role::Lead)
                && let Err(error) = self.sweep(&mut undecided).await
            {
                tracing::debug!("table {} is swept later: {error}", def.name);
            }
            sleep(SHORTEST_PAUSE).await;
            let is_asked = timeout(pause - SHORTEST_PAUSE, self.to_sweep.notified()).await.is_ok();
            pause = if is_asked { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(4 * pause) };
        }
    }

    /// `undecided` has the files that a ledger could still take, and when each was first seen.
    async fn sweep(&self, undecided: &mut HashMap<String, Instant>) -> Result<()> {
        let (def, lanes, mut by_partition) = (self.def(), self.lanes(), BTreeMap::<_, Vec<_>>::new());
        for (name, origin) in self.rows.folder.list().await? {
            by_partition.entry(origin.partition).or_default().push((name, origin));
        }
        let mut seen_at = std::mem::take(undecided);
        for (partition, mut files) in by_partition.into_iter().filter(|(partition, _)| *partition < def.partitions()) {
            let consult = async |known: &Ledger, change| {
                let (proposal, mut ledger) = (Proposal::new(&def, partition, known.basis(), change), known.clone());
                ledger.apply(
                    self.core
                        .ask_one(&def.stream_info(), partition, Consult { id: def.id, columns: 0 }, proposal)
                        .await?,
                );
                Ok::<_, weirgate_api::Error>(ledger)
            };
            let known = lanes.get(partition as usize).and_then(|lane| lane.ledger.lock().clone()).unwrap_or_default();
            let mut keep_unused = |ledger: &Ledger| {
                let used: HashSet<_> = ledger.files().map(|file| &file.name).collect();
                files.retain(|(name, _)| !used.contains(name));
                !files.is_empty()
            };
            if !keep_unused(&known) {
                continue;
            }
            let ledger = consult(&known, None).await?;
            keep_unused(&ledger);
            for (name, origin) in files {
                let since = seen_at.remove(&name).unwrap_or_else(Instant::now);
                if origin.is_barred_by(&ledger) {
                    self.rows.folder.delete(&name).await?;
                } else if origin.rewrites.is_some() && since.elapsed() > OFFER_TIME {
                    consult(&ledger, Some(Change::Bar)).await.map(|_| self.to_sweep.notify_one())?;
                } else {
                    undecided.insert(name, since);
                }
            }
        }
        Ok(())
    }
}

impl Core {
    /// A table is in the catalog before it has a folder, and is out of it before that is removed.
    pub(super) async fn keep_removing_strays(self: Arc<Self>) {
        let (mut version, mut known) = (self.catalog.version.subscribe(), None);
        while self.tables.is_given_a_store() {
            let ids: HashSet<_> = self.catalog.tables_where(|_| true).iter().map(|def| def.id).collect();
            if known.as_ref().is_none_or(|known: &HashSet<_>| !known.is_subset(&ids)) {
                // What was being written to a deleted table has landed by then.
                sleep(if known.is_some() { SHORTEST_PAUSE } else { Duration::ZERO }).await;
                let _ = self.remove_strays().await;
            }
            known = timeout(6 * LONGEST_PAUSE, version.changed()).await.is_ok().then_some(ids);
        }
    }

    async fn remove_strays(&self) -> Result<()> {
        let store = self.check_store().await?;
        store.check(false).await?;
        let is_first = self.hosts(&self.catalog.roster.borrow()).first().is_some_and(|(node, _)| *node == self.me.id);
        let folders = store.folders(is_first).await?;
        self.catalog.sync().await?;
        for (_, folder) in folders.iter().filter(|(id, _)| self.catalog.tables_where(|def| def.id == *id).is_empty()) {
            folder.remove(is_first).await?;
        }
        Ok(())
    }
}
