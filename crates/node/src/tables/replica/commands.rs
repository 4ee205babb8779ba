//! A replica's side of the commands that look at a table or look after it.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, TryStreamExt};
use tokio::time::{sleep, timeout};
use weirgate_api::{Error, Reason};
use weirgate_ids::Offset;
use weirgate_peers::replica_command::Task;
use weirgate_peers::{CommandResult, ReplicaCommand};
use weirgate_replica::Request;

use super::{PartitionHandle, Replica};
use crate::error::{Result, unknown_peer_call};
use crate::tasks;

/// A caller waits at most this long for rows to be stored.
const SEAL_TIME: Duration = Duration::from_secs(120);
/// A seal that makes no progress for this long fails, if the store has been failing.
const NO_PROGRESS_WAIT: Duration = Duration::from_secs(10);
/// The store has stalled if writing an empty file to it takes longer than this.
pub const STORE_PATIENCE: Duration = Duration::from_secs(5);
/// While a command waits, the store is tried this often.
const TRY_STORE_EVERY: Duration = Duration::from_secs(1);

impl Replica {
    /// Carries out a command on these partitions. Not cancel-safe.
    pub async fn run_command(self: &Arc<Self>, command: &ReplicaCommand, indexes: &[u32]) -> Result<CommandResult> {
        let partitions = self.partitions_at(indexes);
        let mut result = CommandResult::default();
        match command.task() {
            Task::Status => result.status = Some(self.status(&partitions).await),
            Task::Segments => {
                self.check_loaded(&partitions)?;
                result.segments = self.rows.segments(indexes, &self.context.cluster.me.name)
            }
            Task::Seal => {
                self.check_loaded(&partitions)?;
                self.seal(&partitions).await?
            }
            Task::Refresh => self.refresh(&partitions).await,
            Task::CheckSeek => result = self.check_seeks(&partitions, command).await?,
            Task::Seek => self.seek(&partitions, &command.targets).await?,
            Task::DismissRejects => {
                self.check_loaded(&partitions)?;
                let counts = join_all(partitions.iter().map(|partition| self.dismiss(partition))).await;
                result.dismissed = counts.into_iter().sum::<Result<_>>()?;
            }
            Task::CheckFiles => self.check_files(&partitions).await?,
            Task::DropDamaged => {
                let results = join_all(partitions.iter().map(|partition| self.drop_damaged(partition))).await;
                results.into_iter().collect::<Result<()>>()?
            }
            Task::CheckColumns => self.check_rows_fit(&partitions, &command.columns).await?,
            Task::RetakeRejects => {
                self.check_loaded(&partitions)?;
                result = self.retake_rejects(&partitions).await?
            }
            Task::Unspecified | Task::ClaimStore | Task::CopySegments => return Err(unknown_peer_call()),
        }
        Ok(result)
    }

    /// Fails if one of these partitions has not loaded, with that partition's own error if it has one.
    pub(super) fn check_loaded(&self, partitions: &[Arc<PartitionHandle>]) -> Result<()> {
        let Some(unloaded) = partitions.iter().find(|partition| self.rows.position(partition.index).is_none()) else {
            return Ok(());
        };
        let loading =
            || Error::new(Reason::Unavailable, format!("table {} is being loaded; try again", self.loaded.name));
        Err(unloaded.status().failure.unwrap_or_else(loading))
    }

    /// Has all the rows stored that have been read by now. The seals go on by themselves if this gives up.
    async fn seal(self: &Arc<Self>, partitions: &[Arc<PartitionHandle>]) -> Result<()> {
        let begin_seal = |partition: &Arc<PartitionHandle>| {
            let replica = self.clone();
            let partition = partition.clone();
            let seal = async move { replica.seal_until(&partition, Offset::MAX).await };
            tasks::spawn_for_call("seal a partition", seal).map(Result::flatten)
        };
        let mut seals = FuturesUnordered::from_iter(partitions.iter().map(begin_seal));
        while !seals.is_empty() {
            match timeout(NO_PROGRESS_WAIT, seals.try_next()).await {
                Ok(sealed) => {
                    sealed?;
                }
                Err(_) => {
                    if let Some(error) = partitions.iter().find_map(|partition| partition.status().failure) {
                        return Err(error);
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns once all that has been read before `until` is stored, by whichever replica.
    pub(super) async fn seal_until(self: &Arc<Self>, partition: &Arc<PartitionHandle>, until: Offset) -> Result<()> {
        timeout(SEAL_TIME, self.request(partition, Request::Seal { until })).await.map_err(|_| {
            let table = &self.loaded.name;
            let message = format!("table {table} is still being sealed; `weirgate table segments` shows how far it is");
            Error::new(Reason::TimedOut, message)
        })?
    }

    /// Brings the partitions in line with their manifests. One that fails shows why in its status, and goes on trying.
    async fn refresh(self: &Arc<Self>, partitions: &[Arc<PartitionHandle>]) {
        let refreshes = partitions.iter().map(|partition| self.request(partition, Request::Refresh));
        let _ = self.unless_store_stalls(join_all(refreshes)).await;
        self.gc_wanted.notify_one();
    }

    /// Stores what a clean stop must not leave unstored: the closed runs of the partitions that no other node serves.
    /// An open run is stored too if the log has lost its records, or has limits that could take them.
    pub async fn finish(self: &Arc<Self>) {
        let log = &self.context.log.engine;
        let has_limits = log.stream(&self.loaded.stream).await.is_ok_and(|stream| stream.layout.has_limits());
        let finish = |partition: Arc<PartitionHandle>| async move {
            let mut until = Offset::MAX;
            if !has_limits && let Some(open_run) = self.rows.consuming(partition.index) {
                let bounds = log.bounds(&self.loaded.stream_info().partition(partition.index)).await;
                let has_lost_records = bounds.is_ok_and(|bounds| bounds.start > open_run.start);
                if !has_lost_records {
                    until = open_run.start;
                }
            }
            self.seal_until(&partition, until).await
        };
        join_all(self.partitions_served_alone().into_iter().map(finish)).await;
    }

    /// Waits for `work`, but fails once the store stops accepting files. `work` must be cancel-safe.
    pub(super) async fn unless_store_stalls<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            done = work => Ok(done),
            error = self.store_stalls() => Err(error),
        }
    }

    /// Writes a test file to the store at intervals, and returns the error of the first write that fails.
    pub(super) async fn store_stalls(&self) -> Error {
        loop {
            sleep(TRY_STORE_EVERY).await;
            if let Err(error) = self.rows.folder.try_store(STORE_PATIENCE).await {
                return error;
            }
        }
    }
}
