//! Keeps a node that may have missed a seek from serving the rows that the seek took away.
//!
//! A node learns of a seek from the catalog, so it serves only under one of two leases:
//!
//! - It has lately read back a heartbeat of its own, and so has read all of the catalog before that heartbeat.
//! - Every other node with the store has lately reported that it has read the catalog no further than this one. This
//!   covers the case that Kafka is away for everyone, in which no seek can happen.
//!
//! If a node does not answer a seek, the seek returns only when both leases have run out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use weirgate_ids::{NodeId, Offset};

use crate::catalog::Catalog;
use crate::cluster::Cluster;
use crate::node_log::NodeLog;

const HEARTBEAT_LEASE: Duration = Duration::from_secs(3);
/// This lease is shorter, so that the other nodes have time to read the catalog and say so.
const REPORT_LEASE: Duration = Duration::from_millis(1500);

/// This is the lease under which a node serves its replicas.
pub struct SeekLease {
    catalog: Arc<Catalog>,
    log: Arc<NodeLog>,
    cluster: Arc<Cluster>,
    others: Mutex<HashMap<NodeId, CatalogReport>>,
}

/// This is how far another node had read the catalog's content, when it last said so.
struct CatalogReport {
    heard_at: Instant,
    position: Offset,
}

impl SeekLease {
    pub fn new(catalog: Arc<Catalog>, log: Arc<NodeLog>, cluster: Arc<Cluster>) -> Self {
        Self { catalog, log, cluster, others: Mutex::default() }
    }

    /// Notes that another node has read the catalog's content up to `position`.
    pub fn note_report(&self, node: NodeId, position: Offset) {
        let mut others = self.others.lock();
        others.retain(|_, report| report.heard_at.elapsed() < REPORT_LEASE);
        others.insert(node, CatalogReport { heard_at: Instant::now(), position });
    }

    /// Returns true if this node can be sure that it has heard of every seek that has returned.
    pub fn is_held(&self) -> bool {
        let position = self.catalog.position();
        if !self.cluster.can_have_peers() || self.log.contact.has_recent_heartbeat_before(position, HEARTBEAT_LEASE) {
            return true;
        }
        let roster = self.catalog.roster();
        let reports = self.others.lock();
        let has_read_no_further = |node| {
            reports
                .get(&node)
                .is_some_and(|report| report.position <= position && report.heard_at.elapsed() < REPORT_LEASE)
        };
        let mut others = roster.alive.iter().filter(|member| member.has_store && member.id() != self.cluster.me.id());
        others.all(|member| has_read_no_further(member.id()))
    }

    /// Waits for every node's lease to run out, unless as many nodes have answered a seek as could be serving its
    /// table.
    pub async fn wait_out_others(&self, announced_at: Instant, answers: usize) {
        let roster = self.catalog.roster();
        let may_serve = roster.alive.iter().chain(&roster.dead).filter(|member| member.has_store).count();
        if self.cluster.can_have_peers() && may_serve > answers {
            tokio::time::sleep_until((announced_at + HEARTBEAT_LEASE).into()).await;
        }
    }
}
