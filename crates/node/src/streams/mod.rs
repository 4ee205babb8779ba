//! Streams: making and changing them, writing to them, and reading them in order. Start at [`Streams`].

mod manage;
mod produce;
mod subscribe;

use std::sync::Arc;

pub use self::produce::register_metrics;
use crate::catalog::Catalog;
use crate::cluster::Cluster;
use crate::cursors::Cursors;
use crate::groups::Groups;
use crate::node_log::NodeLog;
use crate::retention::Retention;
use crate::retention_queue::RetentionQueue;
use crate::tasks::Lifecycle;

/// This is the service for streams. The log has the streams themselves, so it has no state of its own.
pub struct Streams {
    pub catalog: Arc<Catalog>,
    pub log: Arc<NodeLog>,
    pub cluster: Arc<Cluster>,
    pub cursors: Arc<Cursors>,
    pub groups: Arc<Groups>,
    pub retention: Arc<Retention>,
    pub retention_queue: Arc<RetentionQueue>,
    pub lifecycle: Lifecycle,
}
