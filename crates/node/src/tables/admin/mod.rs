//! The calls that make, change and describe tables. The catalog is written first, and replicas follow it.

mod aliases;
mod columns;
mod copy;
mod create;
mod manage;
mod sample;
mod seek;
mod status;

use std::sync::Arc;

use super::lease::SeekLease;
use super::router::ReplicaRouter;
use crate::access::Caller;
use crate::catalog::{Catalog, EditResult, TableDef};
use crate::cluster::Cluster;
use crate::error::Result;
use crate::node_log::NodeLog;

/// This is the service for all calls about tables and aliases, except queries and lookups.
pub struct Tables {
    catalog: Arc<Catalog>,
    log: Arc<NodeLog>,
    cluster: Arc<Cluster>,
    router: Arc<ReplicaRouter>,
    lease: Arc<SeekLease>,
}

impl Tables {
    pub(super) fn new(
        catalog: Arc<Catalog>,
        log: Arc<NodeLog>,
        cluster: Arc<Cluster>,
        router: Arc<ReplicaRouter>,
        lease: Arc<SeekLease>,
    ) -> Self {
        Self { catalog, log, cluster, router, lease }
    }

    /// Checks the right on a table's stream. A call needs it if it shows more of the stream than the table's rows have,
    /// or takes more of it into the table.
    fn check_stream_of(&self, caller: &Caller, table: &str) -> Result<()> {
        caller.check_stream(&self.catalog.table(table)?.stream)
    }

    async fn put(&self, old: Option<&TableDef>, new: &TableDef) -> EditResult<()> {
        self.catalog.put_table(&new.name, old, Some(new)).await?;
        self.cluster.announce_catalog_change().await;
        Ok(())
    }

    /// Applies `change` to a table's definition as it then is.
    async fn amend(&self, table: &TableDef, change: impl Fn(&mut TableDef)) -> Result<()> {
        let change = |def: &mut TableDef| {
            change(def);
            Ok(())
        };
        super::amend(&self.catalog, &self.cluster, table, change).await
    }
}
