//! A replica's side of the commands that look at a table or look after it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::stream::FuturesUnordered;
use futures::{Stream, TryStreamExt};
use tokio::time::{sleep, timeout};
use weirgate_api::{
    Consumer, ConsumerKind, Error, Lag, LagStatus, ListRejectsResponse, Reason, Reject, Table, UnknownField,
};
use weirgate_dispatch::to_record;
use weirgate_log::{Freshness, Usage};
use weirgate_peers::errand::Task;
use weirgate_peers::{Done, Errand, Slice, Visit};

use super::replica::{Lane, Replica};
use super::serving::LEAST_WAIT;
use crate::catalog::TableDef;
use crate::{Core, Result, lag};

const RESPONSE_BYTES: usize = 1 << 20;
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);
const ENDS_WAIT: Duration = Duration::from_secs(5);
/// A seal that makes no headway for this long fails, if the store has been failing.
const TROUBLE_WAIT: Duration = Duration::from_secs(10);

type Lanes = Vec<Arc<Lane>>;

fn indexes(lanes: &[Arc<Lane>]) -> Vec<u32> {
    lanes.iter().map(|lane| lane.index).collect()
}

impl Core {
    /// Call it so that it cannot be cut off.
    pub(super) async fn run_errand(self: Arc<Self>, errand: Errand) -> Result<Done> {
        let (task, mut done) = (errand.task(), Done::default());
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
            Task::CheckSeek => done.checked = replica.check_seeks(&lanes, &errand.targets).await?,
            Task::Seek => replica.seek(&lanes, &errand.targets).await?,
            Task::Unspecified | Task::ClaimStore => {
                return Err(Error::new(Reason::NoSuchCall, "a node does not know this call; upgrade it"));
            }
        }
        Ok(done)
    }

    /// The errand's partitions, or all that are here if it names none. They have loaded and read all that was written
    /// before the call, unless they cannot, or that would take too long.
    async fn settled(self: &Arc<Self>, errand: &Errand) -> Result<(Arc<Replica>, Lanes)> {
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
            let slice = Some(Slice { partitions: indexes(&lanes), ..slice });
            let visit =
                Visit { slice, staleness: Some(0), wait: errand.settle_ms.saturating_mul(1000), ..Visit::default() };
            let _ = self.serve(&visit, |rows, partitions| Ok(rows.extent(partitions).map(|extent| (extent, ())))).await;
        }
        Ok((replica, lanes))
    }

    pub(super) async fn rejects_here(
        self: &Arc<Self>,
        errand: &Errand,
    ) -> Result<impl Stream<Item = Result<ListRejectsResponse>> + use<>> {
        let (replica, lanes) = self.settled(errand).await?;
        replica.check_loaded(&lanes)?;
        let (stream, lists) = (replica.loaded.stream.clone(), replica.rows.rejects(&indexes(&lanes)));
        Ok(async_stream::try_stream! {
            for list in lists {
                let (partition, mut rest) = (list.partition, list.read().await?.into_iter().peekable());
                while rest.peek().is_some() {
                    let (mut rejects, mut bytes) = (Vec::new(), 0);
                    while let Some(reject) = rest.next_if(|_| bytes < RESPONSE_BYTES) {
                        bytes += reject.body.len() + reject.reason.len();
                        rejects.push(Reject { partition, record: Some(to_record(&reject.body, reject.record())), reason: reject.reason });
                    }
                    yield ListRejectsResponse { stream: stream.clone(), rejects };
                }
            }
        })
    }
}

impl Replica {
    fn check_loaded(&self, lanes: &[Arc<Lane>]) -> Result<()> {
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
        lane.is_outdated.store(true, Relaxed);
        loop {
            let followed = self.follow(lane, &mut *lane.storing.lock().await, None).await;
            if !matches!(followed, Ok(Some(_))) {
                lane.troubles.lock().storing = followed.err().filter(|_| !self.ended.is_cancelled());
                return lane.wake();
            }
            sleep(LOOK_AGAIN_AFTER).await;
        }
    }

    async fn status(&self, lanes: &[Arc<Lane>]) -> Table {
        let (def, summary) = (self.def(), self.rows.summary(&indexes(lanes)));
        let silence = || vec![Err(Error::new(Reason::Unavailable, "Kafka does not say where it ends")); lanes.len()];
        let usages = timeout(ENDS_WAIT, self.core.usages(&def.stream_info(), indexes(lanes), Freshness::Flowing)).await;
        let places = lanes.iter().zip(summary.partitions).zip(usages.unwrap_or_else(|_| silence()));
        Table {
            rows: summary.rows,
            rejects: summary.rejects,
            skipped: summary.skipped,
            segments: summary.segments,
            bytes: summary.bytes,
            index_bytes: summary.index_bytes,
            unknown_fields: summary
                .unknown_fields
                .into_iter()
                .map(|(name, records)| UnknownField { name, records })
                .collect(),
            partitions: places.map(|((lane, place), usage)| self.lag(lane, &def, place, usage)).collect(),
            ..Table::default()
        }
    }

    fn lag(&self, lane: &Lane, def: &TableDef, (position, lost): (u64, u64), usage: Result<Usage>) -> Lag {
        let (status, reason) = match (self.condition(lane, def), &usage) {
            ((LagStatus::Ok, _), Err(error)) => (LagStatus::Unknown, error.to_string()),
            (condition, _) => condition,
        };
        // One that has not loaded has lost nothing of what is stored.
        let position = position.max(lane.ledger.lock().as_ref().map_or(0, |ledger| ledger.position));
        let consumer = Consumer { kind: ConsumerKind::Table.into(), name: def.name.clone(), position };
        let (usage, now) = (usage.unwrap_or_default(), self.core.resources.clock.now());
        let lag = lag::of_position(now, (&def.stream, lane.index), consumer, lane.meter.lock().as_deref(), usage);
        lag::conclude(Lag { lost: lost + lag.lost, ..lag }, status, reason, usage.uncommitted)
    }
}
