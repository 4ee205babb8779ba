//! A replica's side of the commands that look at a table or look after it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, TryStreamExt};
use tokio::time::{sleep, timeout};
use weirgate_api::{Error, Reason};
use weirgate_peers::replica_command::Task;
use weirgate_peers::{CommandResult, ReplicaCommand};

use super::{Lane, Replica};
use crate::error::{Result, unknown_peer_call};
use crate::tasks;

const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);
/// A seal that makes no headway for this long fails, if the store has been failing.
const TROUBLE_WAIT: Duration = Duration::from_secs(10);
/// A store that takes no empty file in this time has stalled.
pub const STORE_PATIENCE: Duration = Duration::from_secs(5);

pub fn indexes(lanes: &[Arc<Lane>]) -> Vec<u32> {
    lanes.iter().map(|lane| lane.index).collect()
}

impl Replica {
    /// Carries out a command on these partitions. It is not safe to cancel.
    pub async fn run_command(self: &Arc<Self>, command: &ReplicaCommand, partitions: &[u32]) -> Result<CommandResult> {
        let lanes = self.lanes_of(partitions);
        let mut result = CommandResult::default();
        match command.task() {
            Task::Status => result.status = Some(self.status(&lanes).await),
            Task::Segments => {
                self.check_loaded(&lanes)?;
                result.segments = self.rows.segments(partitions, &self.context.cluster.me.name)
            }
            Task::Seal => {
                self.check_loaded(&lanes)?;
                self.seal(&lanes).await?
            }
            Task::Refresh => {
                join_all(lanes.iter().map(|lane| self.refresh(lane))).await;
                self.to_sweep.notify_one();
            }
            Task::CheckSeek => result = self.check_seeks(&lanes, command).await?,
            Task::Seek => self.seek(&lanes, &command.targets).await?,
            Task::DismissRejects => {
                self.check_loaded(&lanes)?;
                let counts = join_all(lanes.iter().map(|lane| self.dismiss(lane))).await;
                result.dismissed = counts.into_iter().sum::<Result<_>>()?;
            }
            Task::CheckFiles => self.check_files(&lanes).await?,
            Task::DropDamaged => {
                join_all(lanes.iter().map(|lane| self.drop_damaged(lane))).await.into_iter().collect::<Result<()>>()?
            }
            Task::Unspecified | Task::ClaimStore => return Err(unknown_peer_call()),
        }
        Ok(result)
    }

    pub(super) fn check_loaded(&self, lanes: &[Arc<Lane>]) -> Result<()> {
        let Some(lane) = lanes.iter().find(|lane| self.rows.position(lane.index).is_none()) else { return Ok(()) };
        let loading =
            || Error::new(Reason::Unavailable, format!("table {} is being loaded; try again", self.loaded.name));
        Err(lane.troubles.lock().storing.clone().unwrap_or_else(loading))
    }

    /// The seals go on by themselves if this gives up.
    async fn seal(self: &Arc<Self>, lanes: &[Arc<Lane>]) -> Result<()> {
        let seal = |lane: &Arc<Lane>| {
            let (replica, lane) = (self.clone(), lane.clone());
            tasks::spawn_for_call("seal a partition", async move {
                let end = (lane.reading.lock().await, replica.rows.position(lane.index)).1;
                replica.seal_until(&lane, end.unwrap_or(0)).await
            })
            .map(Result::flatten)
        };
        let mut seals = FuturesUnordered::from_iter(lanes.iter().map(seal));
        loop {
            match timeout(TROUBLE_WAIT, seals.try_next()).await {
                Ok(Ok(Some(()))) => {}
                Ok(ended) => return ended.map(drop),
                Err(_) => lanes.iter().find_map(|lane| lane.troubles.lock().storing.clone()).map_or(Ok(()), Err)?,
            }
        }
    }

    async fn refresh(&self, lane: &Lane) {
        self.serve_on_if_unmoved(lane).await;
        lane.is_outdated.store(true, Relaxed);
        while let Ok(mut waits) = self.unless_store_stalls(lane.storing.lock()).await {
            let followed = self.follow(lane, &mut waits, None).await;
            if !matches!(followed, Ok(Some(_))) {
                lane.troubles.lock().storing = followed.err().filter(|_| !self.ended.is_cancelled());
                break;
            }
            drop(waits);
            sleep(LOOK_AGAIN_AFTER).await;
        }
        lane.wake();
    }

    /// Lets a partition that no seek has moved be served again, without waiting for an upload that may have stalled.
    async fn serve_on_if_unmoved(&self, lane: &Lane) {
        let seeks = self.def().seeks;
        if lane.seeks.load(Relaxed) < seeks
            && self.rows.position(lane.index).is_some()
            && self
                .fetch_manifest(lane)
                .await
                .is_ok_and(|manifest| manifest.generation == self.rows.manifest(lane.index).generation)
        {
            lane.seeks.fetch_max(seeks, Relaxed);
            self.progress.notify_waiters();
        }
    }

    /// Waits for `work` for as long as the store takes files. It must be safe to drop `work` half way.
    pub(super) async fn unless_store_stalls<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let stall = async {
            loop {
                sleep(STORE_PATIENCE / 5).await;
                if let Err(error) = self.rows.folder.try_store(STORE_PATIENCE).await {
                    return error;
                }
            }
        };
        tokio::select! {
            done = work => Ok(done),
            error = stall => Err(error),
        }
    }
}
