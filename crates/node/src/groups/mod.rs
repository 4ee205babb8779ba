//! Groups: many workers on one partition, with each key in order.
//!
//! [`Groups`] makes groups, reports on them and acts for an operator. [`Readers`] carries each reader's call to the
//! shards. What a group does with its records is decided in `weirgate-dispatch`.

mod found;
mod kept_letters;
mod manage;
mod operate;
mod readers;
mod redrive;
mod requests;
mod settings;
mod status;

use std::sync::Arc;

use self::found::FoundGroup;
use self::kept_letters::Audits;
pub use self::readers::{LocalReader, Readers};
use crate::catalog::Catalog;
use crate::cluster::Cluster;
use crate::error::Result;
use crate::mirror::Mirror;
use crate::node_log::NodeLog;
use crate::shard::ShardRouter;
use crate::tasks::Lifecycle;

/// This is the service for all calls about groups, except a reader's own.
pub struct Groups {
    catalog: Arc<Catalog>,
    log: Arc<NodeLog>,
    cluster: Arc<Cluster>,
    router: Arc<ShardRouter>,
    mirror: Arc<Mirror>,
    lifecycle: Lifecycle,
    audits: Audits,
}

impl Groups {
    pub fn new(
        catalog: Arc<Catalog>,
        log: Arc<NodeLog>,
        cluster: Arc<Cluster>,
        router: Arc<ShardRouter>,
        mirror: Arc<Mirror>,
        lifecycle: Lifecycle,
    ) -> Self {
        requests::register(&router);
        Self { catalog, log, cluster, router, mirror, lifecycle, audits: Audits::default() }
    }

    async fn find(&self, stream: &str, name: &str) -> Result<FoundGroup> {
        found::find_group(&self.catalog, &self.log, stream, name).await
    }
}
