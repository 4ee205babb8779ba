//! Keeps a shard owned for as long as it falls to this node.
//!
//! After any failed commit, and after a panic, the task drops all that it has in memory, claims the shard again, and
//! replays the journal.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio_util::task::TaskTracker;
use weirgate_api::{Error, Reason};
use weirgate_dispatch::Link;

use super::link::ReaderLink;
use super::owner::{Command, Ending, MAILBOX_SIZE, Owner, OwnerError};
use super::resources::ShardConfig;
use crate::error::interrupted;
use crate::members::Roster;
use crate::tasks;

const CLAIM_AGAIN_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Being fenced mostly means that the shard is another node's now, which the catalog is about to say.
const CLAIM_AGAIN_AFTER_FENCE: Duration = Duration::from_millis(100);
/// Commands wait this long for a claim. After that they are refused, so that a full mailbox holds up no other shard.
const CLAIM_WAIT: Duration = Duration::from_secs(1);

/// This says how one shard stands on this node.
pub enum ShardStatus {
    /// It falls to another node, or to none.
    Elsewhere,
    Claiming,
    Owned,
    /// Its last claim or commit failed, and no claim has succeeded since.
    Failed(Error),
}

/// This is the way to a shard's task.
pub struct ShardHandle {
    pub mailbox: mpsc::Sender<Command>,
    pub status: watch::Receiver<ShardStatus>,
}

/// This is a shard's task.
struct ShardSupervisor {
    config: ShardConfig,
    commands: mpsc::Receiver<Command>,
    roster: watch::Receiver<Arc<Roster>>,
    status: watch::Sender<ShardStatus>,
    /// These readers' credit and messages were lost with the owner's memory, so their calls must start afresh.
    stale_links: BTreeMap<Link, Arc<ReaderLink>>,
    /// These readers attached while the shard seemed to be elsewhere. A reader's call restarts when a shard moves. If
    /// the call saw this one move here before this task did, no move is left to restart it, so this task must.
    /// They are apart from `stale_links`, which are closed at any change of the roster, even one that moves no shard.
    early_links: BTreeMap<Link, Arc<ReaderLink>>,
}

/// This says that the task has been told to stop.
struct Stopped;

/// Starts the task that runs one shard whenever the shard falls to this node.
pub fn start(config: ShardConfig, tracker: &TaskTracker) -> ShardHandle {
    let (mailbox, commands) = mpsc::channel(MAILBOX_SIZE);
    let (status, watched_status) = watch::channel(ShardStatus::Elsewhere);
    let supervisor = ShardSupervisor {
        roster: config.resources.catalog.watch_roster(),
        config,
        commands,
        status,
        stale_links: BTreeMap::new(),
        early_links: BTreeMap::new(),
    };
    tracker.spawn(tasks::essential("supervise a shard", supervisor.run()));
    ShardHandle { mailbox, status: watched_status }
}

impl ShardSupervisor {
    /// Returns the number by which users know the shard, which is that of its journal's partition.
    fn number(&self) -> u32 {
        self.config.journal.index
    }

    async fn run(mut self) {
        while self.step().await.is_ok() {}
    }

    /// Owns the shard until it moves or fails, or else waits for it to fall to this node.
    async fn step(&mut self) -> Result<(), Stopped> {
        let term = self.roster.borrow_and_update().term_of(self.config.node, self.config.index);
        let Some(term) = term else {
            self.status.send_replace(ShardStatus::Elsewhere);
            self.close_stale_links();
            let moving = Error::new(Reason::Unavailable, format!("shard {} is moving to another node", self.number()));
            return self.refuse_commands(&moving, Duration::MAX).await;
        };
        self.stale_links.append(&mut self.early_links);
        let (error, pause) = match self.own(term).await {
            Ok(Ending::Stopped) => return Err(Stopped),
            Ok(Ending::Moved) => return Ok(()),
            Err(OwnerError::Fenced) => (interrupted(), CLAIM_AGAIN_AFTER_FENCE),
            Err(OwnerError::Failed(error)) => {
                self.report_failure(&error);
                (error, CLAIM_AGAIN_AFTER_FAILURE)
            }
        };
        // A command that is refused was not begun, so its caller can safely send it again.
        let refusal = if error.is_transient() { Error::new(Reason::Unavailable, error.to_string()) } else { error };
        self.refuse_commands(&refusal, pause).await?;
        // The roster may be out of date. If it cannot be read, the next claim says why.
        let _ = self.config.resources.catalog.sync().await;
        Ok(())
    }

    fn report_failure(&self, error: &Error) {
        let before = self.status.send_replace(ShardStatus::Failed(error.clone()));
        if !matches!(before, ShardStatus::Failed(_)) {
            tracing::error!("shard {} cannot record progress, and tries again: {error}", self.number());
        }
    }

    /// Claims the shard, and runs it until the roster shows that `term` is over. A term is one unbroken spell in which
    /// the shard is assigned to this node.
    async fn own(&mut self, term: u64) -> Result<Ending, OwnerError> {
        // A shard that has failed stays so until a claim succeeds.
        if matches!(*self.status.borrow(), ShardStatus::Elsewhere | ShardStatus::Owned) {
            self.status.send_replace(ShardStatus::Claiming);
        }
        let ShardConfig { node, index, .. } = self.config;
        let mut roster = self.roster.clone();
        let mut moved = pin!(async move {
            let _ = roster.wait_for(|roster| roster.term_of(node, index) != Some(term)).await;
        });
        let claim = Owner::claim(self.config.clone());
        let mut owner = tokio::select! {
            owner = claim => owner?,
            Stopped = self.refuse_while_claiming() => return Ok(Ending::Stopped),
            () = &mut moved => return Ok(Ending::Moved),
        };
        if let ShardStatus::Failed(_) = self.status.send_replace(ShardStatus::Owned) {
            tracing::info!("shard {} records progress again", self.number());
        }
        self.close_stale_links();
        let ending = tasks::catch_panic("run a shard", owner.run(&mut self.commands, moved)).await;
        self.stale_links = owner.into_links().map(|link| (link.id, link)).collect();
        ending?
    }

    async fn refuse_while_claiming(&mut self) -> Stopped {
        tokio::time::sleep(CLAIM_WAIT).await;
        let slow = Error::new(Reason::Unavailable, format!("shard {} is still being claimed", self.number()));
        while self.refuse_commands(&slow, CLAIM_WAIT).await.is_ok() {}
        Stopped
    }

    fn close_stale_links(&mut self) {
        for link in std::mem::take(&mut self.stale_links).into_values() {
            link.close(Error::new(Reason::Unavailable, "a shard was claimed or has moved"));
        }
    }

    /// Answers every request with `error`, until the time is up or the roster changes. It drops what readers send, and
    /// keeps those that attach, to restart them later.
    async fn refuse_commands(&mut self, error: &Error, time: Duration) -> Result<(), Stopped> {
        let mut time_is_up = pin!(tokio::time::sleep(time));
        loop {
            let command = tokio::select! {
                biased;
                _ = self.roster.changed() => return Ok(()),
                () = &mut time_is_up => return Ok(()),
                command = self.commands.recv() => command,
            };
            match command {
                None | Some(Command::Stop) => return Err(Stopped),
                Some(Command::Run(work)) => {
                    let respond = work(Err(error.clone()), 0);
                    respond();
                }
                Some(Command::Attach(link)) => {
                    let is_elsewhere = matches!(*self.status.borrow(), ShardStatus::Elsewhere);
                    let links = if is_elsewhere { &mut self.early_links } else { &mut self.stale_links };
                    links.insert(link.id, link);
                }
                Some(Command::Detach(link)) => {
                    self.stale_links.remove(&link.id);
                    self.early_links.remove(&link.id);
                }
                Some(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;
    use weirgate_deadline::Deadline;
    use weirgate_ids::NodeId;
    use weirgate_log::{Log, StreamId, StreamLayout};
    use weirgate_log_embedded::Embedded;

    use super::*;
    use crate::catalog::{Catalog, GroupKey};
    use crate::members::{Member, Stage};
    use crate::mirror::Mirror;
    use crate::node_log::NodeLog;
    use crate::partition_key::PartitionKey;
    use crate::retention_queue::RetentionQueue;
    use crate::shard::{ShardResources, Shards};

    const NODE: NodeId = NodeId(7);

    /// This is a cluster of one shard, which no node owns yet.
    struct Rig {
        catalog: Arc<Catalog>,
        shards: Shards,
        stream: StreamId,
        _folder: TempDir,
        _deadline: Deadline,
    }

    impl Rig {
        async fn new() -> Self {
            let deadline = Deadline::after(Duration::from_secs(20));
            let folder = tempfile::tempdir().unwrap();
            let engine = Arc::new(Embedded::open(folder.path()).unwrap());
            let journal = engine.create_stream("journal", StreamLayout::new(2, 1 << 20)).await.unwrap();
            let catalog = Arc::new(Catalog::read(engine.clone(), &journal).await.unwrap());
            catalog.initialize(1).await.unwrap();
            let queue = Arc::new(RetentionQueue::default());
            let log = Arc::new(NodeLog::new(engine, catalog.clone(), queue.clone(), None, "node".into()));
            let mirror = Arc::new(Mirror::new("cluster", NODE, catalog.clone(), log.clone(), Default::default()));
            let shards = Shards::start(ShardResources::new(catalog.clone(), log, mirror, queue), &journal, NODE);
            Self { catalog, shards, stream: journal.id, _folder: folder, _deadline: deadline }
        }

        fn admit_the_node(&self) {
            let member = Member { stored_id: NODE.0, stage: Stage::Live.into(), ..Member::default() };
            self.catalog.change_members(|members| members.admit(0, member));
        }

        async fn attach_a_reader(&self) -> Arc<ReaderLink> {
            let group = GroupKey { stream_id: self.stream, name: "g".into() };
            let (link, _outgoing) = ReaderLink::new(
                Link { reader: weirgate_ids::ReaderId(1), connection: 1 },
                group,
                weirgate_ids::GroupId(1),
            );
            let link = Arc::new(link);
            self.shards.attach(&link).await;
            link
        }
    }

    #[tokio::test]
    async fn a_reader_that_attached_before_the_shard_came_starts_afresh() {
        let rig = Rig::new().await;
        let link = rig.attach_a_reader().await;
        // Commands are handled in order, so this answer also shows that the task has seen the reader.
        assert!(rig.shards.run_on(0, |_, _| ()).await.is_err(), "no node owns the shard yet");

        rig.admit_the_node();
        assert_eq!(link.closed().await.reason(), Reason::Unavailable);
    }

    #[tokio::test]
    async fn a_shard_that_panics_is_replayed_without_its_half_made_change() {
        let rig = Rig::new().await;
        rig.admit_the_node();
        rig.shards.wait_for_claims().await.unwrap();
        let partition = PartitionKey::new(rig.stream, 0);
        rig.shards.run_on(0, move |owner, _| owner.partitions.set_start(partition, 5)).await.unwrap();
        let link = rig.attach_a_reader().await;

        let panic_half_way = move |owner: &mut Owner, _| {
            owner.partitions.set_start(partition, 9);
            panic!("planted");
        };
        assert!(rig.shards.run_on::<()>(0, panic_half_way).await.is_err());

        // The reader is restarted once the shard has been claimed again.
        link.closed().await;
        assert_eq!(rig.shards.run_on(0, move |owner, _| owner.partitions.start(partition)).await, Ok(5));
    }
}
