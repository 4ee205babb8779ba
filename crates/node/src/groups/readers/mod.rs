//! Carries each reader's `Groups.Read` call to the shards of its group, on this node and on others.
//!
//! Whenever a shard moves, or the way to one breaks or comes back, the call is ended. The reader then connects again at
//! once, and reports to every owner what it holds. So nothing that was lost on the way matters.

mod decode;
mod local;
mod ranges;
mod read_call;
mod relay_in;
mod relay_out;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedReceiver;
use weirgate_api::{Error, Join, Reason, SeatResponse};
use weirgate_dispatch::Link;
use weirgate_ids::{NodeId, ReaderId};
use weirgate_peers::{Loan, Range};

pub use self::local::LocalReader;
use super::found::{FoundGroup, find_group};
use crate::catalog::{Catalog, GroupKey};
use crate::cluster::Cluster;
use crate::error::{Result, stopping};
use crate::members::Roster;
use crate::node_log::NodeLog;
use crate::shard::{Outgoing, ReaderLink, ShardRouter, Shards};
use crate::tasks::Lifecycle;

const MAX_READERS: usize = 10_000;
/// Replies are joined into one response until it is this large.
const RESPONSE_BYTES: usize = 256 << 10;
/// So many messages may wait for a node that is slow or dead.
const RELAY_QUEUE: usize = 1024;

/// This is the service for the readers that are connected to this node, or relayed to it by another.
pub struct Readers {
    catalog: Arc<Catalog>,
    log: Arc<NodeLog>,
    cluster: Arc<Cluster>,
    shards: Arc<Shards>,
    router: Arc<ShardRouter>,
    lifecycle: Lifecycle,
    /// The data folder, where [`LocalReader`]s keep their locks.
    folder: Option<PathBuf>,
    /// The calls that are under way, by reader id and group.
    calls: Mutex<HashMap<(ReaderId, GroupKey), Arc<ReaderLink>>>,
    /// This numbers the calls, so that a shard can tell a reader's later call from its earlier one.
    calls_begun: AtomicU64,
}

/// This is one reader's call at this node.
struct Session {
    readers: Arc<Readers>,
    found: FoundGroup,
    link: Arc<ReaderLink>,
    /// The roster as it was when the call began.
    roster: Arc<Roster>,
}

/// This is as much of what waits to be sent as fits in one message.
#[derive(Default)]
struct Batch {
    seats: Vec<SeatResponse>,
    ranges: Vec<Range>,
}

fn rerouted() -> Error {
    Error::new(Reason::Unavailable, "shards have moved between nodes")
}

impl Readers {
    pub fn new(
        catalog: Arc<Catalog>,
        log: Arc<NodeLog>,
        cluster: Arc<Cluster>,
        shards: Arc<Shards>,
        router: Arc<ShardRouter>,
        lifecycle: Lifecycle,
        folder: Option<PathBuf>,
    ) -> Self {
        let calls = Mutex::default();
        Self { catalog, log, cluster, shards, router, lifecycle, folder, calls, calls_begun: AtomicU64::new(0) }
    }

    /// Begins a call. It also returns the messages that shards will have for the reader.
    async fn open(self: &Arc<Self>, join: &Join) -> Result<(Arc<Session>, UnboundedReceiver<Outgoing>)> {
        let finding = find_group(&self.catalog, &self.log, &join.stream, &join.group);
        let found = self.log.contact.unless_cut_off(Reason::Unavailable, finding).await?;
        let id = Link { reader: ReaderId(join.reader), connection: self.calls_begun.fetch_add(1, Relaxed) };
        let (link, outgoing) = ReaderLink::new(id, found.key.clone(), found.def.id());
        let session = Session { readers: self.clone(), found, link: Arc::new(link), roster: self.catalog.roster() };
        self.add_call(&session.link)?;
        Ok((Arc::new(session), outgoing))
    }

    fn is_connected(&self, reader: ReaderId) -> bool {
        self.calls.lock().keys().any(|(other, _)| *other == reader)
    }

    fn add_call(&self, link: &Arc<ReaderLink>) -> Result<()> {
        let mut calls = self.calls.lock();
        if calls.len() >= MAX_READERS {
            let message = format!("the server already has {MAX_READERS} readers; use fewer, each with more workers");
            return Err(Error::new(Reason::LimitReached, message));
        }
        if let Some(earlier) = calls.insert((link.id.reader, link.group.clone()), link.clone()) {
            earlier.close(Error::new(Reason::Interrupted, "the reader has connected again"));
        }
        Ok(())
    }

    fn remove_call(&self, link: &ReaderLink) {
        let key = (link.id.reader, link.group.clone());
        let mut calls = self.calls.lock();
        // A later call of the same reader may have taken its place.
        if calls.get(&key).is_some_and(|call| call.id == link.id) {
            calls.remove(&key);
        }
    }
}

impl Session {
    /// Runs `work` with the reader attached to this node's shards, until it ends or the call must end.
    async fn while_attached(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let Readers { catalog, log, shards, lifecycle, .. } = &*self.readers;
        shards.attach(&self.link).await;
        let mut roster = catalog.watch_roster();
        // The reader is detached even after a panic, or the shards would go on granting to it.
        let work = crate::tasks::catch_panic("carry a reader's messages", work);
        let result = tokio::select! {
            result = work => result.flatten(),
            error = self.link.closed() => Err(error),
            _ = roster.wait_for(|roster| roster.owners != self.roster.owners) => Err(rerouted()),
            () = lifecycle.stopping.cancelled() => Err(stopping()),
            error = log.contact.cut_off() => Err(error),
        };
        shards.detach(&self.link).await;
        self.readers.remove_call(&self.link);
        result
    }

    /// Returns the node that owns a partition's shard, unless that is this node or there is none.
    fn other_owner_of(&self, partition: u32) -> Option<NodeId> {
        let shard = self.readers.shards.index_of(self.found.stream.id, partition);
        let owner = self.roster.owner(shard)?.member.id();
        (owner != self.readers.cluster.me.id()).then_some(owner)
    }

    /// Adds to the reader's credit, and wakes those who waited for that.
    async fn add_credit(&self, credit: Loan) {
        let waiters = self.link.add_credit(credit);
        self.readers.shards.wake_for_credit(&self.link.group, waiters).await;
    }

    /// Joins `first` with whatever else waits to be sent.
    async fn take_batch(&self, first: Outgoing, rest: &mut UnboundedReceiver<Outgoing>) -> Batch {
        let mut batch = Batch::default();
        let mut bytes = 0;
        let mut next = Some(first);
        while let Some(outgoing) = next {
            bytes += outgoing.size();
            match outgoing {
                Outgoing::Reply { partition, reply } => batch.seats.push(reply.into_response(partition)),
                Outgoing::Response(response) => batch.seats.push(response),
                Outgoing::Range(range) => batch.ranges.push(range),
            }
            next = if bytes < RESPONSE_BYTES { rest.try_recv().ok() } else { None };
        }
        let waiters = self.link.note_sent(bytes);
        self.readers.shards.wake_for_credit(&self.link.group, waiters).await;
        batch
    }
}
