//! A shard is one task that owns a journal and the consumers of the partitions that hash to it.

mod consumers;
mod errands;
mod granting;
mod link;
mod manifests;
mod memory;
mod meter;
mod owner;
mod partitions;
mod rewinds;
mod slots;
mod stored;
mod task;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::task::TaskTracker;
use weirgate_api::{Error, SeatRequest};
use weirgate_dispatch::{GroupWide, Link, Millis};
use weirgate_log::{Log, ReadCache, StreamId, StreamInfo};
use weirgate_peers::RangeReport;

pub use self::link::{Outgoing, ReaderLink, Taker};
use self::memory::Memory;
pub use self::meter::Meter;
pub use self::owner::Owner;
pub use self::partitions::{Cursor, Place};
pub use self::stored::Replayed;
use self::task::Standing;
use crate::Result;
use crate::catalog::{Catalog, GroupKey};
use crate::clock::Clock;
use crate::error::interrupted;
use crate::mirror::Mirror;
use crate::retention::Agenda;

const CACHE_BYTES: usize = 32 << 20;
/// Reads and dead-letter writes that may be under way at once.
const ERRANDS: usize = 32;
const MAILBOX: usize = 1024;

/// What all of a node's shards share.
pub struct Resources {
    pub log: Arc<dyn Log>,
    pub cache: Arc<ReadCache>,
    pub clock: Clock,
    pub retention: Arc<Agenda>,
    pub mirror: Mirror,
    pub cluster: String,
    errands: Semaphore,
    memory: Arc<Memory>,
    /// By group id.
    groups: Mutex<HashMap<u64, Weak<GroupWide>>>,
}

impl Resources {
    pub fn new(log: Arc<dyn Log>, cluster: &str) -> Self {
        Self {
            mirror: Mirror::default(),
            cluster: cluster.into(),
            cache: Arc::new(ReadCache::new(log.clone(), CACHE_BYTES)),
            log,
            clock: Clock::new(),
            retention: Arc::default(),
            errands: Semaphore::new(ERRANDS),
            memory: Arc::default(),
            groups: Mutex::default(),
        }
    }

    /// What the node's dispatchers of one group share.
    pub fn group_wide(&self, group_id: u64) -> Arc<GroupWide> {
        let mut groups = self.groups.lock();
        if groups.len() == groups.capacity() {
            groups.retain(|_, group| group.strong_count() > 0);
        }
        let group = groups.get(&group_id).and_then(Weak::upgrade).unwrap_or_default();
        groups.insert(group_id, Arc::downgrade(&group));
        group
    }
}

/// Sent once a commit issued after the answer was worked out has counted.
type Answer = Box<dyn FnOnce() + Send>;
type Question = Box<dyn FnOnce(Result<&mut Owner>, Millis) -> Answer + Send>;

enum Command {
    Attach(Arc<ReaderLink>),
    Detach(Arc<ReaderLink>),
    Requests(GroupKey, Link, Vec<SeatRequest>),
    /// A reader that had no credit has some.
    Credit(GroupKey),
    Report(GroupKey, Link, RangeReport),
    /// It is dropped once the shard has acted on all that came before.
    Barrier(mpsc::Sender<()>),
    Ask(Question),
    Stop,
}

struct Handle {
    mailbox: mpsc::Sender<Command>,
    standing: watch::Receiver<Standing>,
}

pub struct Shards {
    handles: Vec<Handle>,
    tasks: TaskTracker,
    catalog: Arc<Catalog>,
    node: u64,
}

/// Stored state depends on this, so it must never change. A stream's partitions go round the shards in turn.
fn shard_of(stream_id: StreamId, partition: u32, shards: usize) -> usize {
    ((stream_id.0 % shards as u128) as usize + partition as usize) % shards
}

impl Shards {
    /// Each is claimed whenever it falls to `node`.
    pub fn start(resources: &Arc<Resources>, catalog: &Arc<Catalog>, journal: &StreamInfo, node: u64) -> Self {
        let tasks = TaskTracker::new();
        let start = |index: u32| {
            let (resources, catalog) = (resources.clone(), catalog.clone());
            task::start(
                owner::Home {
                    index: index as usize,
                    node,
                    partition: journal.partition(1 + index),
                    resources,
                    catalog,
                },
                &tasks,
            )
        };
        Self { handles: (0..catalog.shards()).map(start).collect(), tasks, catalog: catalog.clone(), node }
    }

    /// Waits for the first claim of each shard that is this node's. With `may_wait`, a passing failure is none.
    pub async fn claimed(&self, may_wait: bool) -> Result<()> {
        for (shard, handle) in self.handles.iter().enumerate() {
            let is_mine = || self.catalog.roster.borrow().term_of(self.node, shard).is_some();
            let mut standing = handle.standing.clone();
            match standing
                .wait_for(|now| matches!(now, Standing::Owned | Standing::Failed(_)) || !is_mine())
                .await
                .as_deref()
            {
                Ok(Standing::Failed(error)) if !(may_wait && error.is_transient()) => return Err(error.clone()),
                _ => {}
            }
        }
        Ok(())
    }

    pub async fn stop(&self) {
        self.tell_all(|| Command::Stop).await;
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub fn failure(&self) -> Option<Error> {
        self.handles.iter().find_map(|handle| {
            if let Standing::Failed(error) = &*handle.standing.borrow() { Some(error.clone()) } else { None }
        })
    }

    pub fn count(&self) -> usize {
        self.handles.len()
    }

    pub fn index_of(&self, stream: StreamId, partition: u32) -> usize {
        shard_of(stream, partition, self.handles.len())
    }

    async fn tell(&self, shard: usize, command: Command) {
        // A shard that has stopped drops the command, which fails any question in it.
        let _ = self.handles[shard].mailbox.send(command).await;
    }

    async fn tell_all(&self, command: impl Fn() -> Command) {
        for shard in 0..self.handles.len() {
            self.tell(shard, command()).await;
        }
    }

    pub async fn attach(&self, link: &Arc<ReaderLink>) {
        self.tell_all(|| Command::Attach(link.clone())).await;
    }

    pub async fn detach(&self, link: &Arc<ReaderLink>) {
        self.tell_all(|| Command::Detach(link.clone())).await;
    }

    /// Gives the shards that were told.
    pub async fn route(&self, link: &ReaderLink, requests: Vec<SeatRequest>) -> Vec<usize> {
        let mut by_shard = BTreeMap::<_, Vec<_>>::new();
        requests.into_iter().for_each(|request| {
            by_shard.entry(self.index_of(link.group.stream_id, request.partition)).or_default().push(request)
        });
        let told = by_shard.keys().copied().collect();
        for (shard, requests) in by_shard {
            self.tell(shard, Command::Requests(link.group.clone(), link.id, requests)).await;
        }
        told
    }

    pub async fn report(&self, link: &ReaderLink, report: RangeReport) {
        self.tell(
            self.index_of(link.group.stream_id, report.partition),
            Command::Report(link.group.clone(), link.id, report),
        )
        .await;
    }

    pub async fn offer_credit(&self, group: &GroupKey, takers: Vec<Taker>) {
        for taker in takers {
            match taker {
                Taker::Shard(shard) => self.tell(shard, Command::Credit(group.clone())).await,
                Taker::Task(wake) => wake.notify_one(),
            }
        }
    }

    /// Waits until these shards have acted on all that they were told.
    pub async fn catch_up(&self, shards: impl IntoIterator<Item = usize>) {
        let (barrier, mut passed) = mpsc::channel(1);
        for shard in shards {
            self.tell(shard, Command::Barrier(barrier.clone())).await;
        }
        drop(barrier);
        passed.recv().await;
    }

    /// Gives the answer once it is durable. It fails if this node does not own the shard.
    pub async fn ask<T: Send + 'static>(
        &self,
        shard: usize,
        ask: impl FnOnce(&mut Owner, Millis) -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let question: Question = Box::new(move |owner, now| {
            // Its caller has been told that it failed, and may have gone on to other things.
            let result =
                owner.and_then(|owner| if reply.is_closed() { Err(interrupted()) } else { Ok(ask(owner, now)) });
            Box::new(move || _ = reply.send(result))
        });
        self.handles[shard].mailbox.send(Command::Ask(question)).await.map_err(|_| crate::stopping())?;
        answer.await.unwrap_or_else(|_| Err(interrupted()))
    }

    /// The reader and its workers are dead. Only a node that has all the shards can know that.
    pub async fn forget_reader(&self, reader: u64) -> Result<Vec<()>> {
        try_join_all(
            (0..self.handles.len()).map(|shard| self.ask(shard, move |owner, now| owner.forget_reader(now, reader))),
        )
        .await
    }
}

#[test]
fn placement_is_pinned() {
    assert_eq!([0, 1, 5, u32::MAX].map(|partition| shard_of(StreamId(u128::MAX - 4), partition, 8)), [3, 4, 0, 2]);
}
