//! Keeps a node that may have missed a seek from serving the rows that the seek took away.
//!
//! A node learns of a seek from the catalog. It serves while it has lately read back a heartbeat of its own, and so all
//! that came before that. If it cannot, Kafka may be away for everyone, and then no seek can happen: so it also serves
//! while every other node with the store says that it has read no further. A seek that a node has not answered returns
//! only when both kinds of lease have run out.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use weirgate_freshness::NodeId;

use crate::Core;

const HEARTBEAT_LEASE: Duration = Duration::from_secs(3);
/// It is shorter, so that the others have time to read the catalog and say so.
const REPORT_LEASE: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct Lease {
    /// When each of this node's latest heartbeats was sent, and its offset in the catalog.
    heartbeats: Mutex<VecDeque<(Instant, u64)>>,
    /// When each other node last reported, and how far it had read the catalog's content.
    others: Mutex<HashMap<NodeId, (Instant, u64)>>,
}

impl Lease {
    pub fn note_heartbeat(&self, sent_at: Instant, offset: u64) {
        let mut heartbeats = self.heartbeats.lock();
        heartbeats.retain(|(time, _)| time.elapsed() < HEARTBEAT_LEASE);
        heartbeats.push_back((sent_at, offset));
    }

    pub fn note_report(&self, node: NodeId, catalog_position: u64) {
        let mut others = self.others.lock();
        others.retain(|_, (time, _)| time.elapsed() < REPORT_LEASE);
        others.insert(node, (Instant::now(), catalog_position));
    }

    fn is_held_by_heartbeat(&self, position: u64) -> bool {
        self.heartbeats.lock().iter().any(|(time, offset)| *offset < position && time.elapsed() < HEARTBEAT_LEASE)
    }

    fn has_read_as_far_as(&self, node: NodeId, position: u64) -> bool {
        self.others.lock().get(&node).is_some_and(|(time, theirs)| *theirs <= position && time.elapsed() < REPORT_LEASE)
    }
}

impl Core {
    /// Whether this node can be sure that it has heard of every seek that has returned.
    pub(super) fn knows_of_every_seek(&self) -> bool {
        let (lease, position) = (&self.tables.lease, self.catalog.position());
        if !self.is_shared() || lease.is_held_by_heartbeat(position) {
            return true;
        }
        let roster = self.catalog.roster.borrow();
        let mut others = roster.alive.iter().filter(|member| member.has_store && member.id != self.me.id);
        others.all(|member| lease.has_read_as_far_as(member.id, position))
    }

    /// Waits for every lease to run out, unless as many nodes have answered a seek as could be serving its table.
    pub(super) async fn wait_for_leases(&self, announced_at: Instant, answers: usize) {
        let roster = self.catalog.roster.borrow().clone();
        let may_serve = roster.alive.iter().chain(&roster.dead).filter(|member| member.has_store);
        if self.is_shared() && may_serve.count() > answers {
            tokio::time::sleep_until((announced_at + HEARTBEAT_LEASE).into()).await;
        }
    }
}
