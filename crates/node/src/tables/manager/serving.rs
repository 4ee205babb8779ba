//! A replica's side of a query or a lookup. It checks the bound itself, whatever its router has heard of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use tokio::time::{sleep, timeout, timeout_at};
use weirgate_api::{Error, Reason};
use weirgate_formats::keys::BASE64_PREFIX;
use weirgate_formats::{SchemaId, Side};
use weirgate_freshness::{Bound, PROBE_AGAIN_AFTER, Proven};
use weirgate_ids::TableId;
use weirgate_peers::{Fragment, FragmentBatch, PartitionOffset, ReadResult, ReplicaRead, TableSlice};
use weirgate_sql::Pinned;
use weirgate_table::{Extent, Rows};

use super::ReplicaManager;
use crate::cluster::secret_id;
use crate::error::Result;
use crate::peer_client::Messages;

/// However short a read's wait, a partition gets this long to load, and the log to say where it ends.
pub const LEAST_WAIT: Duration = Duration::from_secs(1);
/// The log gets only this long to say where it ends, if that is needed only for the answer's report.
const ENDS_FOR_REPORT_WAIT: Duration = Duration::from_millis(100);
/// Another node's call waits this long for this one to have read the catalog as far.
const CATALOG_WAIT: Duration = Duration::from_secs(1);

/// This keeps a snapshot for another node's query, until it is dropped.
struct PeerPin {
    manager: Arc<ReplicaManager>,
    id: u64,
}

impl Drop for PeerPin {
    fn drop(&mut self) {
        let snapshot = self.manager.pins.lock().remove(&self.id);
        // Freeing a snapshot can take long, so it is done after the lock.
        drop(snapshot);
    }
}

impl ReplicaManager {
    /// Takes a snapshot of some partitions, once they meet the read's bound.
    pub(in crate::tables) async fn pin(&self, read: &ReplicaRead) -> Result<(ReadResult, Arc<Pinned>)> {
        let take = |rows: &Rows, partitions: &[u32]| {
            Ok(rows.snapshot(partitions).map(|snapshot| (snapshot.extent.clone(), snapshot)))
        };
        let (mut result, snapshot) = self.read_when_fresh(read, take).await?;
        result.rows = snapshot.rows();
        Ok((result, Arc::new(Pinned::new(snapshot, self.query_budget.clone()))))
    }

    /// Looks up the read's keys, once the table meets its bound.
    pub(in crate::tables) async fn look_up(&self, read: &ReplicaRead) -> Result<ReadResult> {
        let table = read.slice.as_ref().map_or("", |slice| &slice.table);
        if let Some(slice) = &read.slice
            && read.keys.iter().any(|key| may_be_framed(key))
        {
            // This future is large, and is seldom needed.
            let load = async { self.replica(table, TableId(slice.id)).await?.load_schemas_of_keys(&read.keys).await };
            Box::pin(load).await?;
        }
        let take = |rows: &Rows, partitions: &[u32]| {
            let columns = if read.wants_columns { rows.schema.described() } else { Vec::new() };
            Ok(rows.lookup(table, partitions, &read.keys)?.map(|(found, extent)| (extent, (found, columns))))
        };
        let (result, (found, columns)) = self.read_when_fresh(read, take).await?;
        Ok(ReadResult { found, columns, ..result })
    }

    /// Waits until the read's bound is met, and then returns what `take` reads from the rows.
    ///
    /// If the bound is not met in time, the error's text is only the cause. The router makes a sentence of it.
    pub(super) async fn read_when_fresh<T>(
        &self,
        read: &ReplicaRead,
        take: impl Fn(&Rows, &[u32]) -> Result<Option<(Extent, T)>>,
    ) -> Result<(ReadResult, T)> {
        let came_at = Instant::now();
        let slice = read.slice.as_ref().ok_or_else(|| Error::invalid("no table is named"))?;
        let bound = bound_of(read, came_at);
        loop {
            let replica = self.replica(&slice.table, TableId(slice.id)).await?;
            let progress = replica.progress.notified();
            let partitions = replica.partitions_to_read(&slice.partitions);
            if let Some(probe) = replica.probe_if_needed(&bound, &partitions).await
                && !bound.needs_ends()
            {
                let _ = timeout(ENDS_FOR_REPORT_WAIT, probe).await;
            }
            let Err(obstacle) = replica.check_can_serve(&bound, &partitions) else {
                // What is taken is judged again, since a seek may have come between the check and the taking.
                if let Some((extent, taken)) = take(&replica.rows, &partitions)?
                    && let Ok(proven) = replica.judge(&bound, &extent)
                {
                    let column_changes = replica.loaded.column_changes;
                    return Ok((ReadResult { column_changes, ..read_result(came_at, proven, extent) }, taken));
                }
                continue;
            };
            if let Some(damage) = replica.damage_causing(&obstacle) {
                return Err(damage);
            }
            let least_wait = if obstacle.is_likely_brief() { LEAST_WAIT } else { Duration::ZERO };
            let deadline = came_at + Duration::from_micros(read.wait).max(least_wait);
            if Instant::now() >= deadline {
                return Err(Error::new(Reason::TooStale, replica.explain(obstacle)));
            }
            let _ = timeout_at(deadline.min(Instant::now() + PROBE_AGAIN_AFTER).into(), progress).await;
        }
    }

    /// Checks that another node's call is meant for this one, and catches up with that node's catalog.
    pub(super) async fn accept_from_peer(&self, slice: &Option<TableSlice>) -> Result<()> {
        let opening = self.context.cluster.open_envelope(slice.as_ref().and_then(|slice| slice.envelope));
        let opened = timeout(CATALOG_WAIT, opening).await;
        opened.unwrap_or_else(|_| Err(Error::new(Reason::Unavailable, "it cannot read the catalog")))
    }

    /// Pins a snapshot for another node. It responds once, and keeps the snapshot until the call ends or its time is
    /// up.
    pub async fn pin_for_peer(self: &Arc<Self>, read: ReplicaRead) -> Result<Messages<ReadResult>> {
        self.accept_from_peer(&read.slice).await?;
        let (result, pinned) = self.pin(&read).await?;
        let pin = PeerPin { manager: self.clone(), id: secret_id() };
        self.pins.lock().insert(pin.id, pinned);
        Ok(self.context.lifecycle.fail_on_stop(async_stream::stream! {
            let pin = pin;
            yield Ok(ReadResult { pin: pin.id, ..result });
            sleep(Duration::from_micros(read.keep)).await;
        }))
    }

    /// Runs a fragment of another node's query, on a snapshot that that node has pinned.
    pub fn run_fragment_for_peer(&self, Fragment { pin, plan }: Fragment) -> Result<Messages<FragmentBatch>> {
        let pinned = self.pins.lock().get(&pin).cloned();
        let pinned = pinned.ok_or_else(|| Error::new(Reason::Unavailable, "it no longer has the query's rows"))?;
        Ok(self.context.lifecycle.fail_on_stop(pinned.run(&plan)?.map_ok(|arrow| FragmentBatch { arrow })))
    }

    pub async fn look_up_for_peer(&self, read: ReplicaRead) -> Result<ReadResult> {
        self.accept_from_peer(&read.slice).await?;
        self.look_up(&read).await
    }
}

/// Returns true if a key that a user has given may have a registry's frame, as it is or in base64.
fn may_be_framed(key: &[u8]) -> bool {
    key.starts_with(BASE64_PREFIX.as_bytes()) || SchemaId::of(Side::Key, key, None).is_some()
}

/// Returns a read's bound, with its times on this node's clock.
fn bound_of(read: &ReplicaRead, came_at: Instant) -> Bound {
    Bound {
        asked_at: came_at.checked_sub(Duration::from_micros(read.waited)).unwrap_or(came_at),
        staleness: read.staleness.map(Duration::from_micros),
        max_lag: read.max_lag,
        after: read.after.iter().map(|mark| (mark.partition, mark.offset)).collect(),
    }
}

fn read_result(came_at: Instant, proven: Proven, Extent { positions, newest, gaps }: Extent) -> ReadResult {
    // Both directions round toward the earlier time, so that the answer never claims to be fresher than it is.
    let micros_since_read_came = |time: Instant| match time.checked_duration_since(came_at) {
        Some(later) => later.as_micros() as i64,
        None => -((came_at - time).as_nanos().div_ceil(1000) as i64),
    };
    let Proven { complete_as_of, lag, uncommitted, partitions } = proven;
    ReadResult {
        positions: positions.into_iter().map(|(partition, offset)| PartitionOffset { partition, offset }).collect(),
        complete: complete_as_of.map(micros_since_read_came),
        lag,
        uncommitted,
        partitions,
        newest,
        missing: gaps.missing(),
        rejected: Some(gaps.rejected),
        ..ReadResult::default()
    }
}
