//! Says whether the node can serve, for probes and for the metrics.

use std::sync::Arc;

use crate::cluster::Cluster;
use crate::error::{Result, stopping};
use crate::shard::Shards;
use crate::tasks::Lifecycle;

/// This knows all that a node needs in order to serve.
pub struct Readiness {
    pub cluster: Arc<Cluster>,
    pub shards: Arc<Shards>,
    pub lifecycle: Lifecycle,
}

impl Readiness {
    /// Fails, with the cause, unless the node can serve.
    pub fn check(&self) -> Result<()> {
        if self.lifecycle.is_stopping() {
            return Err(stopping());
        }
        self.cluster.check_membership()?;
        self.shards.check_health()
    }
}
