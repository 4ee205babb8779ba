//! Takes a command, such as to report or to seal, to one replica of each partition or to all replicas.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::Stream;
use futures::future::join_all;
use weirgate_api::{Error, ListRejectsResponse, Reason, text};
use weirgate_freshness::{Ask, Bound, Route, Step};
use weirgate_ids::NodeId;
use weirgate_peers::replica_command::Task;
use weirgate_peers::{CommandResult, ReplicaCommand};

use super::{ReplicaRouter, pause_after_round};
use crate::catalog::TableDef;
use crate::error::Result;
use crate::tables::placement::Hosts;
use crate::tables::store::no_store;

/// A report waits this long for a replica to take in what was written just before it.
pub const SETTLE_WAIT: Duration = Duration::from_secs(2);
/// A seal waits this long to take in what was written before it.
pub const SEAL_WAIT: Duration = Duration::from_secs(10);
const LOAD_WAIT: Duration = Duration::from_secs(600);
/// A command is tried again for this long. That is time for a node to be found dead, and its partitions placed on
/// others.
const RETRY_FOR: Duration = Duration::from_secs(15);

/// This is what one replica made of a command.
pub struct CommandReply {
    pub node: NodeId,
    pub partitions: Vec<u32>,
    pub result: Result<CommandResult>,
}

/// Makes a command that first waits for its partitions to load, and then for up to `settle` to read what is written.
pub fn command(task: Task, settle: Duration) -> ReplicaCommand {
    ReplicaCommand {
        task: task.into(),
        load_ms: text::millis(LOAD_WAIT),
        settle_ms: text::millis(settle),
        ..ReplicaCommand::default()
    }
}

/// Makes a command that a replica carries out at once, on its partitions as they are.
pub fn command_without_loading(task: Task) -> ReplicaCommand {
    ReplicaCommand { task: task.into(), ..ReplicaCommand::default() }
}

impl ReplicaRouter {
    /// Sends a command to one node, for these partitions or else for all that it has.
    pub async fn send_to(
        &self,
        node: NodeId,
        def: &TableDef,
        partitions: &[u32],
        command: &ReplicaCommand,
    ) -> Result<CommandResult> {
        let command = ReplicaCommand { slice: self.slice(def, node, partitions), ..command.clone() };
        if node != self.cluster.me.id() {
            return self.peers.call(node, |peer| peer.run_command(command)).await;
        }
        match self.replicas.run_command(command).await {
            // This node has just found that its store is not the cluster's, and the others have yet to hear so.
            Err(error)
                if error.reason() == Reason::NoStore
                    && self.cluster.can_have_peers()
                    && !self.store.takes_replicas() =>
            {
                Err(Error::new(Reason::Unavailable, error.to_string()))
            }
            result => result,
        }
    }

    /// Has each partition's most caught-up replica carry out a command, and fails if that fails for any partition.
    ///
    /// The command may be carried out twice. If it has targets, the other partitions are left out.
    pub async fn run_on_best(&self, def: &TableDef, command: &ReplicaCommand) -> Result<Vec<CommandResult>> {
        self.try_on_best(def, command, RETRY_FOR).await?.into_iter().map(|reply| reply.result).collect()
    }

    /// Does the same as [`Self::run_on_best`], but tries other replicas only for `retry_for`, and returns every reply.
    pub async fn try_on_best(
        &self,
        def: &TableDef,
        command: &ReplicaCommand,
        retry_for: Duration,
    ) -> Result<Vec<CommandReply>> {
        self.cluster.wait_to_join().await;
        let began = Instant::now();
        let mut route = Route::new(Bound::any(began), began + retry_for, def.is_upsert, self.cluster.me.id());
        let mut replies = Vec::new();
        loop {
            let round_began = Instant::now();
            let asks = match self.next_step(def, &mut route) {
                Step::Ask(asks) => asks,
                Step::Unplaced(_) => return Err(self.why_no_host().await),
                Step::GiveUp => return Ok(replies),
            };
            replies = self.send_round(def, command, asks).await;
            let mut has_failed = false;
            for reply in replies.iter().filter(|reply| reply.result.as_ref().is_err_and(Error::is_transient)) {
                route.avoid(reply.node, self.catalog.partition_count_of(def));
                has_failed = true;
            }
            if !has_failed || self.lifecycle.is_stopping() {
                return Ok(replies);
            }
            self.catalog.table_with_id(&def.name, def.id())?;
            pause_after_round(began, round_began).await;
        }
    }

    async fn send_round(&self, def: &TableDef, command: &ReplicaCommand, mut asks: Vec<Ask>) -> Vec<CommandReply> {
        if !command.targets.is_empty() {
            let is_target =
                |index: &u32| command.targets.binary_search_by_key(index, |target| target.partition).is_ok();
            for ask in &mut asks {
                ask.partitions.retain(is_target);
            }
        }
        asks.retain(|ask| !ask.partitions.is_empty());
        let send = |Ask { node, partitions, .. }| async move {
            let result = self.send_to(node, def, &partitions, command).await;
            CommandReply { node, partitions, result }
        };
        join_all(asks.into_iter().map(send)).await
    }

    /// Returns the error for a table that no node can hold. This node's own problem with the store is the likely cause.
    pub async fn why_no_host(&self) -> Error {
        self.store.checked().await.err().unwrap_or_else(no_store)
    }

    /// Sends a command to each node that may have a replica, and returns the results of those that carried it out.
    pub async fn send_to_all(&self, def: &TableDef, command: &ReplicaCommand) -> Vec<CommandResult> {
        let mut nodes: Vec<_> = self.reports.statuses(def.id()).iter().map(|status| status.node).collect();
        nodes.extend(Hosts::of(&self.cluster, &self.catalog.roster()).ids());
        nodes.sort_unstable();
        nodes.dedup();
        let results = join_all(nodes.into_iter().map(|node| self.send_to(node, def, &[], command))).await;
        results.into_iter().flatten().collect()
    }

    /// Lists a table's rejects in order of partition, each partition's from its most caught-up replica.
    pub async fn list_rejects(
        self: &Arc<Self>,
        def: Arc<TableDef>,
    ) -> Result<impl Stream<Item = Result<ListRejectsResponse>> + use<>> {
        let mut sources = Vec::new();
        for reply in self.try_on_best(&def, &command(Task::Status, SETTLE_WAIT), RETRY_FOR).await? {
            reply.result?;
            sources.extend(reply.partitions.into_iter().map(|partition| (partition, reply.node)));
        }
        sources.sort_unstable();
        let router = self.clone();
        Ok(async_stream::try_stream! {
            for on_one_node in sources.chunk_by(|(_, one), (_, other)| one == other) {
                let (_, node) = on_one_node[0];
                let partitions = Vec::from_iter(on_one_node.iter().map(|(partition, _)| *partition));
                let slice = router.slice(&def, node, &partitions);
                let command = ReplicaCommand { slice, ..command(Task::Unspecified, Duration::ZERO) };
                if node == router.cluster.me.id() {
                    for await response in router.replicas.list_rejects(&command).await? {
                        yield response?;
                    }
                } else {
                    let mut responses = router.peers.call(node, |peer| peer.list_rejects(command)).await?;
                    while let Some(response) = router.peers.next_from(node, &mut responses).await? {
                        yield response;
                    }
                }
            }
        })
    }
}
