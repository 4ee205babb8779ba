//! A replica's side of a query or a lookup. It checks the bound itself, whatever its router has heard of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{timeout, timeout_at};
use weirgate_api::{Error, Reason, text};
use weirgate_freshness::{Bound, PROBE_AGAIN_AFTER, Proven, Shortfall};
use weirgate_peers::{PartitionOffset, ReadResult, ReplicaRead};
use weirgate_sql::Pinned;
use weirgate_table::{Extent, Rows};

use super::replica::Replica;
use crate::catalog::TableDef;
use crate::{Core, Result};

/// However short the wait, a partition gets this long to load, and the log to say where it ends.
pub const LEAST_WAIT: Duration = Duration::from_secs(1);
/// The log gets only this long if the ends are just for the answer's report.
const REPORT_TIME: Duration = Duration::from_millis(100);

enum Obstacle {
    /// It is not here, or not loaded.
    Unserved(u32),
    Short(Shortfall),
    /// The node may have missed a seek.
    CutOff,
}

impl Core {
    pub(super) async fn pin(self: &Arc<Self>, visit: &ReplicaRead) -> Result<(ReadResult, Arc<Pinned>)> {
        let take = |rows: &Rows, partitions: &[u32]| {
            Ok(rows.snapshot(partitions).map(|snapshot| (snapshot.extent.clone(), snapshot)))
        };
        let (served, snapshot) = self.serve(visit, take).await?;
        Ok((
            ReadResult { rows: snapshot.rows(), ..served },
            Arc::new(Pinned::new(snapshot, self.tables.query_budget.clone())),
        ))
    }

    pub(super) async fn look_up(self: &Arc<Self>, visit: &ReplicaRead) -> Result<ReadResult> {
        let table = visit.slice.as_ref().map_or("", |slice| &slice.table);
        let take = |rows: &Rows, partitions: &[u32]| {
            let columns = if visit.wants_columns { rows.schema.described() } else { Vec::new() };
            Ok(rows.lookup(table, partitions, &visit.keys)?.map(|(found, extent)| (extent, (found, columns))))
        };
        self.serve(visit, take).await.map(|(served, (found, columns))| ReadResult { found, columns, ..served })
    }

    /// Waits until the bound is met, and gives what `take` takes of the rows then. A refusal's text is its cause alone.
    pub(super) async fn serve<T>(
        self: &Arc<Self>,
        visit: &ReplicaRead,
        take: impl Fn(&Rows, &[u32]) -> Result<Option<(Extent, T)>>,
    ) -> Result<(ReadResult, T)> {
        let (came_at, micros) = (Instant::now(), Duration::from_micros);
        let slice = visit.slice.as_ref().ok_or_else(|| Error::invalid("no table is named"))?;
        let bound = Bound {
            asked_at: came_at.checked_sub(micros(visit.waited)).unwrap_or(came_at),
            staleness: visit.staleness.map(micros),
            max_lag: visit.max_lag,
            after: visit.after.iter().map(|place| (place.partition, place.offset)).collect(),
        };
        loop {
            let replica = self.replica(&slice.table, slice.id).await?;
            let (progress, partitions) = (replica.progress.notified(), replica.with_the_rest(&slice.partitions));
            let wants_probe = replica.proofs.lock().wants_probe(&bound, &partitions, Instant::now());
            if wants_probe
                && let Some(probing) = replica.begin_probe(&partitions).await
                && !bound.needs_ends()
            {
                let _ = timeout(REPORT_TIME, probing).await;
            }
            let (def, judge) =
                (replica.def(), |extent: &Extent| replica.proofs.lock().judge(&bound, &extent.positions));
            let obstacle =
                match replica.extent(&partitions, &def).and_then(|extent| judge(&extent).map_err(Obstacle::Short)) {
                    Err(obstacle) => obstacle,
                    // What is taken is judged again, since a seek may have come between.
                    Ok(_) => {
                        match take(&replica.rows, &partitions)?.map(|(extent, taken)| (judge(&extent), extent, taken)) {
                            Some((Ok(proven), extent, taken)) => return Ok((served(came_at, proven, extent), taken)),
                            _ => continue,
                        }
                    }
                };
            let is_soon_over =
                matches!(obstacle, Obstacle::Unserved(_) | Obstacle::Short(Shortfall::EndsUnknown(None)));
            let deadline = came_at + micros(visit.wait).max(if is_soon_over { LEAST_WAIT } else { Duration::ZERO });
            if let Some(damage) = replica.damage(&obstacle) {
                return Err(damage);
            } else if Instant::now() >= deadline {
                return Err(Error::new(Reason::TooStale, replica.explain(obstacle, &def)));
            }
            let _ = timeout_at(deadline.min(Instant::now() + PROBE_AGAIN_AFTER).into(), progress).await;
        }
    }
}

fn served(came_at: Instant, proven: Proven, Extent { positions, newest, gaps }: Extent) -> ReadResult {
    let since = |time: Instant| match time.checked_duration_since(came_at) {
        Some(later) => later.as_micros() as i64,
        None => -((came_at - time).as_nanos().div_ceil(1000) as i64),
    };
    let Proven { complete_as_of, lag, uncommitted, partitions } = proven;
    let positions = positions.into_iter().map(|(partition, offset)| PartitionOffset { partition, offset }).collect();
    ReadResult {
        positions,
        complete: complete_as_of.map(since),
        lag,
        uncommitted,
        partitions,
        newest,
        missing: gaps.missing(),
        rejected: Some(gaps.rejected),
        ..ReadResult::default()
    }
}

impl Replica {
    /// An upsert table is read whole, with any partitions that the router does not know of yet.
    pub(super) fn with_the_rest(&self, partitions: &[u32]) -> Vec<u32> {
        match self.loaded.is_upsert {
            true => (0..self.lanes().len().max(partitions.len()) as u32).collect(),
            false => partitions.to_vec(),
        }
    }

    fn extent(&self, partitions: &[u32], def: &Arc<TableDef>) -> Result<Extent, Obstacle> {
        if !self.core.knows_of_every_seek() {
            return Err(Obstacle::CutOff);
        }
        let lanes = self.lanes();
        let is_served =
            |index: &&u32| lanes.get(**index as usize).is_some_and(|lane| self.served_position(lane, def).is_some());
        let unserved = partitions.iter().find(|index| !is_served(index));
        let extent = (unserved.is_none() && self.is_of(def)).then(|| self.rows.extent(partitions)).flatten();
        extent.ok_or_else(|| Obstacle::Unserved(unserved.or(partitions.first()).copied().unwrap_or(0)))
    }

    fn damage(&self, obstacle: &Obstacle) -> Option<Error> {
        let Obstacle::Unserved(partition) = obstacle else { return None };
        let trouble = self.lanes().get(*partition as usize)?.troubles.lock().storing.clone();
        trouble.filter(|error| error.reason() == Reason::Damaged)
    }

    fn explain(&self, obstacle: Obstacle, def: &TableDef) -> String {
        let node = if self.core.is_shared() { format!(" on node {}", self.core.me.name) } else { String::new() };
        let lanes = self.lanes();
        let reason = |index: u32| Some(self.condition(lanes.get(index as usize).filter(|lane| lane.is_here())?, def).1);
        match obstacle {
            Obstacle::CutOff => format!("node {} cannot reach Kafka, and may have missed a seek", self.core.me.name),
            Obstacle::Unserved(partition) => {
                let cause = reason(partition).filter(|reason| !reason.is_empty());
                format!(
                    "partition {partition} has no replica yet ({}{node})",
                    cause.as_deref().unwrap_or("it is being placed")
                )
            }
            Obstacle::Short(Shortfall::EndsUnknown(cause)) => {
                cause.unwrap_or_else(|| format!("Kafka has not said where its partitions end{node}"))
            }
            Obstacle::Short(Shortfall::Behind { partition, position, wanted }) => {
                let cause = match reason(partition).filter(|reason| !reason.is_empty()) {
                    _ if self.proofs.lock().end_of(partition).is_some_and(|end| end < wanted) => {
                        "the mark is past its end".into()
                    }
                    None => format!("it is catching up{node}"),
                    Some(reason) => reason,
                };
                format!(
                    "partition {partition} is {} behind, at {position} ({cause})",
                    text::count(wanted - position, "offset")
                )
            }
        }
    }
}
