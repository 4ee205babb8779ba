//! A shard is one journal, with the consumers of the partitions that hash to it. One task on one node runs it.
//!
//! Features reach shards through the [`ShardRouter`]. A reader's messages go straight to this node's [`Shards`].
//! The task is a `ShardSupervisor`, which has an [`Owner`] for as long as the node owns the shard.

mod changes;
mod link;
mod manifests;
mod memory;
mod owner;
mod partitions;
mod replay;
mod request;
mod resources;
mod router;
mod stored;
mod supervisor;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join_all;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::TaskTracker;
use weirgate_api::SeatRequest;
use weirgate_dispatch::Millis;
use weirgate_ids::{NodeId, ReaderId};
use weirgate_log::{StreamId, StreamInfo};
use weirgate_peers::RangeReport;

pub use self::link::{CreditWaiter, Outgoing, ReaderLink};
use self::owner::{Command, Work};
pub use self::owner::{ManifestProposal, Owner};
pub use self::partitions::Cursor;
pub use self::replay::Replayed;
pub use self::request::{ShardContext, ShardRequest, each};
use self::resources::ShardConfig;
pub use self::resources::ShardResources;
pub use self::router::ShardRouter;
use self::supervisor::{ShardHandle, ShardStatus};
use crate::catalog::GroupKey;
use crate::error::{Result, interrupted, stopping};
use crate::partition_key::PartitionKey;

/// These are this node's tasks, one for each shard of the cluster. A task whose shard is elsewhere refuses its
/// commands.
pub struct Shards {
    handles: Vec<ShardHandle>,
    tasks: TaskTracker,
    resources: Arc<ShardResources>,
    node: NodeId,
}

impl Shards {
    /// Starts the tasks. Each claims its shard whenever that falls to `node`.
    pub fn start(resources: ShardResources, journal: &StreamInfo, node: NodeId) -> Self {
        let resources = Arc::new(resources);
        let tasks = TaskTracker::new();
        let start = |index: u32| {
            let journal = journal.partition(1 + index);
            supervisor::start(
                ShardConfig { index: index as usize, node, journal, resources: resources.clone() },
                &tasks,
            )
        };
        let handles = (0..resources.catalog.shards()).map(start).collect();
        Self { handles, tasks, resources, node }
    }

    /// Waits for the first claim of each shard that falls to this node. It fails if a claim fails, unless the cause is
    /// a remote log that is away for now.
    pub async fn wait_for_claims(&self) -> Result<()> {
        let can_wait_out_failures = self.resources.log.capabilities.is_remote;
        for (shard, handle) in self.handles.iter().enumerate() {
            let is_settled = |status: &ShardStatus| {
                matches!(status, ShardStatus::Owned | ShardStatus::Failed(_))
                    || !self.resources.catalog.roster().is_owner(self.node, shard)
            };
            let mut status = handle.status.clone();
            if let Ok(ShardStatus::Failed(error)) = status.wait_for(is_settled).await.as_deref()
                && !(can_wait_out_failures && error.is_transient())
            {
                return Err(error.clone());
            }
        }
        Ok(())
    }

    /// Waits for each shard to make its last commits.
    pub async fn stop(&self) {
        self.send_to_all(|| Command::Stop).await;
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Fails if one of this node's shards cannot commit.
    pub fn check_health(&self) -> Result<()> {
        for handle in &self.handles {
            if let ShardStatus::Failed(error) = &*handle.status.borrow() {
                return Err(error.clone());
            }
        }
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.handles.len()
    }

    /// Returns the index of the shard that has a partition's consumers.
    pub fn index_of(&self, stream: StreamId, partition: u32) -> usize {
        PartitionKey::new(stream, partition).shard(self.count())
    }

    async fn send(&self, shard: usize, command: Command) {
        // A shard that has stopped has no use for the command.
        let _ = self.handles[shard].mailbox.send(command).await;
    }

    async fn send_to_all(&self, command: impl Fn() -> Command) {
        for shard in 0..self.count() {
            self.send(shard, command()).await;
        }
    }

    /// Tells every shard that a reader's call has begun.
    pub async fn attach(&self, link: &Arc<ReaderLink>) {
        self.send_to_all(|| Command::Attach(link.clone())).await;
    }

    /// Tells every shard that a reader's call has ended.
    pub async fn detach(&self, link: &Arc<ReaderLink>) {
        self.send_to_all(|| Command::Detach(link.clone())).await;
    }

    /// Passes a reader's messages to the shards of their partitions, and returns the indexes of those shards.
    pub async fn send_seat_requests(&self, link: &ReaderLink, requests: Vec<SeatRequest>) -> Vec<usize> {
        let mut by_shard = BTreeMap::<usize, Vec<_>>::new();
        for request in requests {
            by_shard.entry(self.index_of(link.group.stream_id, request.partition)).or_default().push(request);
        }
        let shards = by_shard.keys().copied().collect();
        for (shard, requests) in by_shard {
            self.send(shard, Command::SeatRequests(link.group.clone(), link.id, requests)).await;
        }
        shards
    }

    pub async fn send_range_report(&self, link: &ReaderLink, report: RangeReport) {
        let shard = self.index_of(link.group.stream_id, report.partition);
        self.send(shard, Command::RangeReport(link.group.clone(), link.id, report)).await;
    }

    /// Tells those who waited for a reader's credit that it has some now.
    pub async fn wake_for_credit(&self, group: &GroupKey, waiters: Vec<CreditWaiter>) {
        for waiter in waiters {
            match waiter {
                CreditWaiter::Shard(shard) => self.send(shard, Command::Credit(group.clone())).await,
                CreditWaiter::Task(wake) => wake.notify_one(),
            }
        }
    }

    /// Waits until these shards have acted on all that they were sent.
    pub async fn wait_for_mailboxes(&self, shards: impl IntoIterator<Item = usize>) {
        let (barrier, mut all_passed) = mpsc::channel(1);
        for shard in shards {
            self.send(shard, Command::Barrier(barrier.clone())).await;
        }
        // Nothing is ever sent on the channel. It closes once every shard has dropped its sender.
        drop(barrier);
        all_passed.recv().await;
    }

    /// Runs `work` on a shard's task, and returns its result once that is durable. It fails unless this node owns the
    /// shard.
    async fn run_on<T: Send + 'static>(
        &self,
        shard: usize,
        work: impl FnOnce(&mut Owner, Millis) -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = oneshot::channel();
        let work: Work = Box::new(move |owner, now| {
            let result = match owner {
                // The caller has been told that its call failed, and may have gone on to other things.
                Ok(_) if sender.is_closed() => Err(interrupted()),
                Ok(owner) => Ok(work(owner, now)),
                Err(error) => Err(error),
            };
            Box::new(move || {
                // The caller may have left meanwhile.
                let _ = sender.send(result);
            })
        });
        self.handles[shard].mailbox.send(Command::Run(work)).await.map_err(|_| stopping())?;
        receiver.await.unwrap_or_else(|_| Err(interrupted()))
    }

    /// Frees all that a reader holds, because it and its workers are dead. Only a node that has all the shards can do
    /// so.
    pub async fn forget_reader(&self, reader: ReaderId) -> Result<()> {
        let forget = |shard| self.run_on(shard, move |owner, now| owner.forget_reader(now, reader));
        try_join_all((0..self.count()).map(forget)).await?;
        Ok(())
    }
}
