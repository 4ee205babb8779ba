//! Reports on a table.

use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use weirgate_api::{Consumer, ConsumerKind, Lag, LagStatus, ListRejectsResponse, Reject, Table, UnknownField};
use weirgate_dispatch::to_record;
use weirgate_log::{Freshness, Usage};

use super::blocking;
use super::proving::Wishes;
use super::replica::{Lane, Replica, Troubles};
use crate::{Core, Result, lag};

/// A report waits this long to take in what was written just before it.
pub const SETTLE_WAIT: Duration = Duration::from_secs(2);
const RESPONSE_BYTES: usize = 1 << 20;

impl Replica {
    /// Why a partition does not move, if it does not.
    pub(super) fn condition(&self, lane: &Lane) -> (LagStatus, String) {
        let (def, Troubles { reading, sealing, merging }) = (self.def(), lane.troubles.lock().clone());
        match (&self.damage, reading, sealing, merging) {
            (Some(error), ..) => (LagStatus::Stopped, error.to_string()),
            (_, Some(stopped @ (LagStatus::Stopped, _)), ..) => stopped,
            (_, _, Some(cause), _) => (LagStatus::Retrying, format!("a segment cannot be stored: {cause}")),
            _ if def.paused => {
                (LagStatus::Paused, format!("it is paused; `weirgate table resume {}` lets it go on", def.name))
            }
            (_, Some(trouble), ..) => trouble,
            (.., Some(cause)) => (LagStatus::Ok, format!("small segments cannot be merged: {cause}")),
            _ => (LagStatus::Ok, String::new()),
        }
    }

    fn lag(&self, lane: &Lane, (position, lost): (u64, u64), usage: Result<Usage>) -> Lag {
        let (status, reason) = match (self.condition(lane), &usage) {
            ((LagStatus::Ok, _), Err(error)) => (LagStatus::Unknown, error.to_string()),
            (condition, _) => condition,
        };
        let Usage { bounds, unseen, uncommitted, expiring_before, .. } = usage.unwrap_or_default();
        let (end, now) = (bounds.end + unseen, self.core.resources.clock.now());
        let lag = Lag {
            stream: self.loaded.stream.clone(),
            partition: lane.index,
            consumer: Some(Consumer { kind: ConsumerKind::Table.into(), name: self.loaded.name.clone(), position }),
            end,
            lag: end.saturating_sub(position),
            pace: lane.meter.lock().as_ref().and_then(|meter| meter.pace(now, (position, end))),
            lost: lost + bounds.start.saturating_sub(position),
            at_risk: expiring_before.saturating_sub(position.max(bounds.start)),
            ..Lag::default()
        };
        lag::conclude(lag, status, reason, uncommitted)
    }
}

impl Core {
    /// It has read all that was written before the call, unless that would take too long.
    pub(super) async fn settled_replica(self: &Arc<Self>, name: &str, wait: Duration) -> Result<Arc<Replica>> {
        let def = self.find_table(name)?;
        let replica = self.replica(&def).await?;
        let can_move = replica.lanes().iter().all(|lane| replica.condition(lane).0 == LagStatus::Ok);
        let _ = self.fresh_replica(&def, &Wishes::all_so_far(if can_move { wait } else { Duration::ZERO })).await;
        self.replica(&def).await
    }

    pub(super) async fn table_status(self: &Arc<Self>, name: &str) -> Result<Table> {
        let replica = self.settled_replica(name, SETTLE_WAIT).await?;
        let (def, lanes, summary) = (replica.def(), replica.lanes(), replica.rows.summary());
        let usages = self.usages(&def.stream_info(), (0..lanes.len() as u32).collect(), Freshness::Flowing).await;
        let places = lanes.iter().zip(summary.partitions).zip(usages);
        Ok(Table {
            table: def.name.clone(),
            stream: def.stream.clone(),
            columns: replica.rows.schema.described(),
            upsert: def.is_upsert,
            primary_key: def.primary_key.clone(),
            version_column: def.version_column.clone().unwrap_or_default(),
            settings: Some(def.in_effect()),
            paused: def.paused,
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
            partitions: places.map(|((lane, place), usage)| replica.lag(lane, place, usage)).collect(),
            sampled: 0,
        })
    }

    pub(super) async fn rejects_of(
        self: &Arc<Self>,
        name: &str,
    ) -> Result<impl Stream<Item = Result<ListRejectsResponse>> + use<>> {
        let replica = self.settled_replica(name, SETTLE_WAIT).await?;
        let (stream, lists) = (replica.loaded.stream.clone(), replica.rows.rejects());
        Ok(async_stream::try_stream! {
            for list in lists {
                let (partition, mut rest) = (list.partition, blocking(move || list.read()).await?.into_iter().peekable());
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
