//! Removes *strays*, the folders of tables that have been deleted, from the store and from this node's copies.
//!
//! A table is in the catalog before it has a folder, and is out of the catalog before that is removed.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use tokio::time::{sleep, timeout};
use weirgate_ids::TableId;

use super::ReplicaManager;
use crate::error::Result;
use crate::tables::placement::Hosts;
use crate::tables::replica::ReplicaContext;

/// What was being written to a table when it was deleted has landed after this long.
const WAIT_AFTER_DELETE: Duration = Duration::from_secs(1);
const LOOK_AT_LEAST_EVERY: Duration = Duration::from_secs(3600);

impl ReplicaManager {
    /// Removes strays at the start, after each deletion of a table, and once in a long while.
    pub(super) async fn keep_removing_strays(self: Arc<Self>) {
        let mut catalog_version = self.context.catalog.watch_version();
        let mut known = self.table_ids();
        loop {
            // Strays only take space, so after a failure they are left for the next time.
            let _ = self.remove_strays().await;
            while timeout(LOOK_AT_LEAST_EVERY, catalog_version.changed()).await.is_ok() {
                let before = std::mem::replace(&mut known, self.table_ids());
                if !before.is_subset(&known) {
                    sleep(WAIT_AFTER_DELETE).await;
                    break;
                }
            }
        }
    }

    fn table_ids(&self) -> HashSet<TableId> {
        self.context.catalog.tables_where(|_| true).iter().map(|def| def.id()).collect()
    }

    async fn remove_strays(&self) -> Result<()> {
        let ReplicaContext { catalog, cluster, .. } = &*self.context;
        let store = self.store.checked().await?;
        store.check(false).await?;
        // Each node removes its own copies, and only the first host removes from the store.
        let is_first_host = Hosts::of(cluster, &catalog.roster()).ids().next() == Some(cluster.me.id());
        let folders = store.folders(is_first_host).await?;
        // The catalog is read after the folders were listed, so it has every table that they could be of.
        catalog.sync().await?;
        let tables = self.table_ids();
        for (_, folder) in folders.iter().filter(|(table, _)| !tables.contains(table)) {
            folder.remove(is_first_host).await?;
        }
        Ok(())
    }
}
