//! A replica's side of the commands that look at a table or look after it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};
use weirgate_api::{Error, LagStatus, Reason};
use weirgate_peers::replica_command::Task;
use weirgate_peers::{CommandResult, ReplicaCommand, ReplicaRead, TableSlice};

use super::replica::{Lane, Replica};
use super::serving::LEAST_WAIT;
use crate::{Core, Result};

const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);
/// A seal that makes no headway for this long fails, if the store has been failing.
const TROUBLE_WAIT: Duration = Duration::from_secs(10);
/// A store that takes no empty file in this time has stalled.
pub const STORE_PATIENCE: Duration = Duration::from_secs(5);

type Lanes = Vec<Arc<Lane>>;

pub fn indexes(lanes: &[Arc<Lane>]) -> Vec<u32> {
    lanes.iter().map(|lane| lane.index).collect()
}

impl Core {
    /// Call it so that it cannot be cut off.
    pub(super) async fn run_errand(self: Arc<Self>, errand: ReplicaCommand) -> Result<CommandResult> {
        let (task, mut done) = (errand.task(), CommandResult::default());
        if task == Task::ClaimStore {
            return self.check_store().await?.claim().await.map(|()| done);
        }
        let (replica, lanes) = self.settled(&errand).await?;
        match task {
            Task::Status => done.status = Some(replica.status(&lanes).await),
            Task::Segments => {
                replica.check_loaded(&lanes)?;
                done.segments = replica.rows.segments(&indexes(&lanes), &self.me.name)
            }
            Task::Seal => {
                replica.check_loaded(&lanes)?;
                replica.seal(&lanes).await?
            }
            Task::Refresh => {
                join_all(lanes.iter().map(|lane| replica.refresh(lane))).await;
                replica.to_sweep.notify_one();
                self.settled(&errand).await.map(drop)?
            }
            Task::CheckSeek => done = replica.check_seeks(&lanes, &errand).await?,
            Task::Seek => replica.seek(&lanes, &errand.targets).await?,
            Task::DismissRejects => {
                replica.check_loaded(&lanes)?;
                let counts = join_all(lanes.iter().map(|lane| replica.dismiss(lane))).await;
                done.dismissed = counts.into_iter().sum::<Result<_>>()?;
            }
            Task::CheckFiles => replica.check_files(&lanes).await?,
            Task::DropDamaged => join_all(lanes.iter().map(|lane| replica.drop_damaged(lane)))
                .await
                .into_iter()
                .collect::<Result<()>>()?,
            Task::Unspecified | Task::ClaimStore => {
                return Err(Error::new(Reason::NoSuchCall, "a node does not know this call; upgrade it"));
            }
        }
        Ok(done)
    }

    /// The errand's partitions, or all that are here if it names none. They have loaded and read all that was written
    /// before the call, unless they cannot, or that would take too long.
    pub(super) async fn settled(self: &Arc<Self>, errand: &ReplicaCommand) -> Result<(Arc<Replica>, Lanes)> {
        let (slice, began) = (errand.slice.clone().unwrap_or_default(), Instant::now());
        let (replica, lanes) = loop {
            let replica = self.replica(&slice.table, slice.id).await?;
            let (progress, all, def) = (replica.progress.notified(), replica.lanes(), replica.def());
            let named =
                if slice.partitions.is_empty() { indexes(&all) } else { replica.with_the_rest(&slice.partitions) };
            let lanes: Lanes = named
                .iter()
                .filter_map(|index| all.get(*index as usize).filter(|lane| lane.is_here()).cloned())
                .collect();
            if lanes.len() == named.len() || slice.partitions.is_empty() {
                let is_loading = |lane: &Arc<Lane>| replica.condition(lane, &def).0 == LagStatus::Unknown;
                if !lanes.iter().any(is_loading) || began.elapsed() >= Duration::from_millis(errand.load_ms) {
                    drop(progress);
                    break (replica, lanes);
                }
            } else if began.elapsed() >= LEAST_WAIT {
                return Err(Error::new(
                    Reason::Unavailable,
                    format!("table {} is moving between nodes; try again", def.name),
                ));
            }
            let _ = timeout(LOOK_AGAIN_AFTER, progress).await;
        };
        let def = replica.def();
        if errand.settle_ms > 0
            && !lanes.is_empty()
            && lanes.iter().all(|lane| replica.condition(lane, &def).0 == LagStatus::Ok)
        {
            let slice = Some(TableSlice { partitions: indexes(&lanes), ..slice });
            let visit = ReplicaRead {
                slice,
                staleness: Some(0),
                wait: errand.settle_ms.saturating_mul(1000),
                ..ReplicaRead::default()
            };
            let _ = self.serve(&visit, |rows, partitions| Ok(rows.extent(partitions).map(|extent| (extent, ())))).await;
        }
        Ok((replica, lanes))
    }
}

impl Replica {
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
            self.core.uninterrupted(|_| async move {
                let end = (lane.reading.lock().await, replica.rows.position(lane.index)).1;
                replica.seal_until(&lane, end.unwrap_or(0)).await
            })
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
