//! A shard is one task that owns a journal and the consumers of the partitions that hash to it.

mod consumers;
mod errands;
mod granting;
mod link;
mod meter;
mod owner;
mod partitions;
mod slots;
mod stored;
mod task;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::task::TaskTracker;
use weirgate_api::{Error, SeatRequest};
use weirgate_dispatch::{Budget, Dispatcher, Link, Millis, Streak};
use weirgate_log::{Log, ReadCache, StreamId, StreamInfo};

pub use self::consumers::Reach;
pub use self::link::ReaderLink;
pub use self::meter::Meter;
pub use self::owner::Owner;
pub use self::partitions::{Cursor, Place};
use crate::Result;
use crate::catalog::{Catalog, GroupKey};
use crate::clock::Clock;
use crate::error::interrupted;
use crate::retention::Agenda;

const CACHE_BYTES: usize = 32 << 20;
/// Shared among the node's busy partitions, each of which gets a part within these bounds.
const RECORD_BYTES: usize = 64 << 20;
const RECORD_BYTES_EACH: (usize, usize) = (16 << 10, 8 << 20);
const KEY_BYTES: usize = 64 << 20;
const KEY_BYTES_EACH: (usize, usize) = (64 << 10, KEY_BYTES);
/// Reads and dead-letter writes that may be under way at once.
const ERRANDS: usize = 32;
const MAILBOX: usize = 1024;

/// What all of a node's shards share.
pub struct Resources {
    pub log: Arc<dyn Log>,
    pub cache: Arc<ReadCache>,
    pub clock: Clock,
    pub retention: Arc<Agenda>,
    errands: Semaphore,
    busy_partitions: AtomicUsize,
    /// By group id.
    streaks: Mutex<HashMap<u64, Weak<Streak>>>,
}

impl Resources {
    pub fn new(log: Arc<dyn Log>) -> Self {
        Self {
            cache: Arc::new(ReadCache::new(log.clone(), CACHE_BYTES)),
            log,
            clock: Clock::new(),
            retention: Arc::default(),
            errands: Semaphore::new(ERRANDS),
            busy_partitions: AtomicUsize::new(0),
            streaks: Mutex::default(),
        }
    }

    fn streak_of(&self, group_id: u64) -> Arc<Streak> {
        let mut streaks = self.streaks.lock();
        if streaks.len() == streaks.capacity() {
            streaks.retain(|_, streak| streak.strong_count() > 0);
        }
        let streak = streaks.get(&group_id).and_then(Weak::upgrade).unwrap_or_default();
        streaks.insert(group_id, Arc::downgrade(&streak));
        streak
    }

    fn budget(&self) -> Budget {
        let share =
            |total: usize, (least, most)| (total / self.busy_partitions.load(Relaxed).max(1)).clamp(least, most);
        Budget { records: share(RECORD_BYTES, RECORD_BYTES_EACH), keys: share(KEY_BYTES, KEY_BYTES_EACH) }
    }
}

/// Sent once a commit issued after the answer was worked out has counted.
type Answer = Box<dyn FnOnce() + Send>;
type Question = Box<dyn FnOnce(Result<&mut Owner>, Millis) -> Answer + Send>;

enum Command {
    /// Bring the group's dispatchers in line with the catalog.
    Reconcile(GroupKey, StreamInfo),
    Attach(Arc<ReaderLink>),
    Detach(Arc<ReaderLink>),
    Requests(GroupKey, Link, Vec<SeatRequest>),
    /// A reader that had no credit has some.
    Credit(GroupKey),
    Ask(Question),
    Stop,
}

struct Handle {
    mailbox: mpsc::Sender<Command>,
    /// Why it has no owner just now.
    failure: Arc<Mutex<Option<Error>>>,
}

pub struct Shards {
    handles: Vec<Handle>,
    tasks: TaskTracker,
}

/// Stored state depends on this, so it must never change. A stream's partitions go round the shards in turn.
fn shard_of(stream_id: StreamId, partition: u32, shards: usize) -> usize {
    ((stream_id.0 % shards as u128) as usize + partition as usize) % shards
}

impl Shards {
    pub async fn start(resources: &Arc<Resources>, catalog: &Arc<Catalog>, journal: &StreamInfo) -> Result<Self> {
        let tasks = TaskTracker::new();
        let start = |index: u32| {
            let home = owner::Home {
                index: index as usize,
                partition: journal.partition(1 + index),
                resources: resources.clone(),
                catalog: catalog.clone(),
            };
            task::start(home, &tasks)
        };
        Ok(Self { handles: try_join_all((0..catalog.shards()).map(start)).await?, tasks })
    }

    pub async fn stop(&self) {
        self.tell_all(|| Command::Stop).await;
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub fn failure(&self) -> Option<Error> {
        self.handles.iter().find_map(|handle| handle.failure.lock().clone())
    }

    fn index_of(&self, stream: StreamId, partition: u32) -> usize {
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

    pub async fn reconcile(&self, group: &GroupKey, stream: &StreamInfo) {
        self.tell_all(|| Command::Reconcile(group.clone(), stream.clone())).await;
    }

    pub async fn attach(&self, link: &Arc<ReaderLink>) {
        self.tell_all(|| Command::Attach(link.clone())).await;
    }

    pub async fn detach(&self, link: &Arc<ReaderLink>) {
        self.tell_all(|| Command::Detach(link.clone())).await;
    }

    pub async fn route(&self, link: &ReaderLink, requests: Vec<SeatRequest>) {
        let mut by_shard = BTreeMap::<_, Vec<_>>::new();
        requests.into_iter().for_each(|request| {
            by_shard.entry(self.index_of(link.group.stream_id, request.partition)).or_default().push(request)
        });
        for (shard, requests) in by_shard {
            self.tell(shard, Command::Requests(link.group.clone(), link.id, requests)).await;
        }
    }

    pub async fn offer_credit(&self, group: &GroupKey, shards: Vec<usize>) {
        for shard in shards {
            self.tell(shard, Command::Credit(group.clone())).await;
        }
    }

    async fn ask_shard<T: Send + 'static>(
        &self,
        shard: usize,
        ask: impl FnOnce(&mut Owner, Millis) -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let question: Question = Box::new(move |owner, now| {
            let result = owner.map(|owner| ask(owner, now));
            Box::new(move || _ = reply.send(result))
        });
        self.tell(shard, Command::Ask(question)).await;
        answer.await.unwrap_or_else(|_| Err(interrupted()))
    }

    /// Runs `ask` on the owner of each of `inputs`' partitions, and gives the answers, in order of partition,
    /// once they are durable.
    pub async fn ask_owners<I: Send + 'static, T: Send + 'static>(
        &self,
        stream: StreamId,
        inputs: impl IntoIterator<Item = (u32, I)>,
        ask: impl Fn(&mut Owner, Millis, u32, I) -> T + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        let mut by_shard = BTreeMap::<_, Vec<_>>::new();
        inputs.into_iter().for_each(|input| by_shard.entry(self.index_of(stream, input.0)).or_default().push(input));
        let asking = by_shard.into_iter().map(|(shard, inputs)| {
            let ask = ask.clone();
            self.ask_shard(shard, move |owner, now| {
                inputs.into_iter().map(|(index, input)| (index, ask(owner, now, index, input))).collect::<Vec<_>>()
            })
        });
        let mut answers: Vec<_> = try_join_all(asking).await?.into_iter().flatten().collect();
        answers.sort_by_key(|(partition, _)| *partition);
        Ok(answers.into_iter().map(|(_, answer)| answer).collect())
    }

    pub async fn ask_owner<T: Send + 'static>(
        &self,
        (stream, partition): Place,
        ask: impl FnOnce(&mut Owner, Millis) -> T + Send + 'static,
    ) -> Result<T> {
        self.ask_shard(self.index_of(stream, partition), ask).await
    }

    pub async fn ask_all<T: Send + 'static>(
        &self,
        ask: impl FnOnce(&mut Owner, Millis) -> T + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        try_join_all((0..self.handles.len()).map(|shard| self.ask_shard(shard, ask.clone()))).await
    }

    /// As [`Self::ask_owners`], of a group's dispatchers. A partition that has none gives no answer.
    pub async fn ask<I: Send + 'static, T: Send + 'static>(
        &self,
        group: &GroupKey,
        inputs: impl IntoIterator<Item = (u32, I)>,
        ask: impl Fn(&mut Dispatcher, Millis, u32, I) -> T + Clone + Send + 'static,
    ) -> Result<Vec<(u32, T)>> {
        let key = group.clone();
        let asking = self.ask_owners(group.stream_id, inputs, move |owner, now, partition, input| {
            Some((partition, ask(owner.dispatcher(&key, partition)?, now, partition, input)))
        });
        Ok(asking.await?.into_iter().flatten().collect())
    }
}

#[test]
fn placement_is_pinned() {
    assert_eq!([0, 1, 5, u32::MAX].map(|partition| shard_of(StreamId(u128::MAX - 4), partition, 8)), [3, 4, 0, 2]);
}
