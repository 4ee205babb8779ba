//! Proves how fresh a replica is. A *probe* notes the time, and then asks the log where the table's partitions end.
//! Once the replica has read up to those ends, it has every record that the log had at the noted time.
//!
//! A query starts a probe when its bound needs one. On a remote log, [`keep_probing`] also probes in the background.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::task::JoinHandle;
use weirgate_freshness::{Bound, End, Probe};
use weirgate_ids::{Offset, TableId};
use weirgate_log::Freshness;

use super::Replica;
use crate::error::from_log;
use crate::tasks;

/// A table that gets no records is probed this often. On a node with many tables the pause is longer: it is at least
/// [`PAUSE_FOR_EACH_TABLE`] times their number.
const QUIET_PAUSE: Duration = Duration::from_secs(1);
const PAUSE_FOR_EACH_TABLE: Duration = Duration::from_millis(10);
/// A table that records flow into is probed only this often, so that its broker is left free for the reads.
const FLOWING_PAUSE: Duration = Duration::from_secs(5);

#[derive(PartialEq)]
struct PartitionPosition {
    partition: u32,
    position: Offset,
}

/// Holds what [`keep_probing`] remembers of a table from one round to the next.
struct ProbedTable {
    /// The positions in the last round. If they have changed since, records are flowing.
    positions: Vec<PartitionPosition>,
    probed_at: Instant,
}

/// Probes each of `replicas` at intervals, so that it has a recent proof to answer queries by if Kafka goes away.
///
/// [`Replica::learn_ends`] also asks the log for ends, but cannot take the place of this. It only refreshes the ends in
/// the replica's reports, which guide the choice of a replica and prove nothing. A proof needs the time from before the
/// question, the stream's partition count, and checks that the stream has not been replaced and has not gone back.
pub async fn keep_probing(replicas: impl Fn() -> Vec<Arc<Replica>>) {
    let mut tables = HashMap::<TableId, ProbedTable>::default();
    loop {
        // The map is built anew in each round, which forgets the tables that have gone.
        let mut last_round = std::mem::take(&mut tables);
        for replica in replicas() {
            let id = replica.loaded.id();
            let positions = replica.loaded_positions();
            replica.update_proofs(&positions);
            let probed_at = if let Some(last) = last_round.remove(&id)
                && last.positions != positions
                && last.probed_at.elapsed() < FLOWING_PAUSE
            {
                // Records are flowing, so the next probe is not due yet.
                last.probed_at
            } else if positions.is_empty() {
                continue;
            } else {
                replica.begin_probe(&[]).await;
                Instant::now()
            };
            tables.insert(id, ProbedTable { positions, probed_at });
        }
        tokio::time::sleep(QUIET_PAUSE.max(PAUSE_FOR_EACH_TABLE * tables.len() as u32)).await;
    }
}

impl Replica {
    /// Returns the position of each partition that is loaded on this node.
    fn loaded_positions(&self) -> Vec<PartitionPosition> {
        let mut positions = Vec::new();
        for partition in self.partitions().iter() {
            if let Some(position) = self.rows.position(partition.index) {
                positions.push(PartitionPosition { partition: partition.index, position });
            }
        }
        positions
    }

    /// Drops the probes that are no longer needed, because the replica has reached the ends of a later one. An upsert
    /// table also records in each partition's `past_ends` what has been proved.
    fn update_proofs(&self, positions: &[PartitionPosition]) {
        let partitions = self.partitions();
        let mut proofs = self.proofs.lock();
        for &PartitionPosition { partition, position } in positions {
            // This call is also what drops the older probes, so it is made for every kind of table.
            let complete_as_of = proofs.complete_as_of(partition, position);
            if self.loaded.is_upsert
                && let Some(time) = complete_as_of
            {
                partitions[partition as usize].past_ends.lock().note(position, time);
            }
        }
    }

    /// Begins a probe, if the earlier ones are too old to show that `partitions` meet the bound. Returns the probe's
    /// task if this call has left one running.
    pub async fn probe_if_needed(self: &Arc<Self>, bound: &Bound, partitions: &[u32]) -> Option<JoinHandle<()>> {
        let is_needed = self.proofs.lock().wants_probe(bound, partitions, Instant::now());
        if is_needed { self.begin_probe(partitions).await } else { None }
    }

    /// Begins a probe of all the table's partitions on this node. The probe goes on even if its query gives up.
    ///
    /// Returns the probe's task. Returns `None` if the probe has finished at once, if another probe is under way, or if
    /// one of the `needed` partitions is not on this node.
    async fn begin_probe(self: &Arc<Self>, needed: &[u32]) -> Option<JoinHandle<()>> {
        let partitions = self.partitions();
        // A probe leaves out a partition that is not here, so a query that needs one would ask for another at once.
        let is_here = |index: &u32| partitions.get(*index as usize).is_some_and(|partition| partition.is_here());
        if !needed.iter().all(is_here) {
            return None;
        }
        let turn = self.probing.clone().try_lock_owned().ok()?;
        let indexes: Vec<u32> =
            partitions.iter().filter(|partition| partition.is_here()).map(|partition| partition.index).collect();
        let replica = self.clone();
        let mut probing = Box::pin(async move {
            match replica.probe(indexes).await {
                Ok(probe) => replica.proofs.lock().handle_probe(probe),
                Err(cause) => replica.proofs.lock().handle_failure(Instant::now(), cause),
            }
            drop(turn);
            replica.progress.notify_waiters();
        });
        // The embedded log answers at once, and then the probe needs no task.
        if futures::poll!(&mut probing).is_ready() {
            return None;
        }
        Some(tasks::spawn("probe a table's ends", probing))
    }

    /// Notes the time, and then asks the log where these partitions end. The error is the cause to show to the user.
    async fn probe(&self, partitions: Vec<u32>) -> Result<Probe, String> {
        let context = &self.context;
        let def = &self.loaded;
        // The positions are read before the ends, so a position beyond its end shows that the log has gone back.
        let positions: Vec<_> = partitions.iter().map(|index| self.rows.position(*index)).collect();
        let noted_at = Instant::now();
        // If the others took this node for dead, a seek may have finished without waiting for it.
        if context.cluster.has_been_away() {
            context.catalog.sync().await.map_err(|error| error.to_string())?;
        }

        let advise_seek = |cause: String| format!("{cause}; go on with `weirgate table seek {} --to POS`", def.name);
        let stream = context.log.engine.fresh_stream(&def.stream).await.map_err(|error| from_log(error).to_string())?;
        if stream.id != def.stream_id() {
            let cause = format!("stream {} was deleted and made again", def.stream);
            return Err(advise_seek(cause) + ", which drops all its rows");
        }
        context.catalog.note_stream(&stream);

        let usages = context.log.usages(&stream, partitions.clone(), Freshness::End).await;
        let mut ends = Vec::new();
        for ((partition, position), usage) in partitions.into_iter().zip(positions).zip(usages) {
            let usage = usage.map_err(|error| format!("partition {partition} cannot be reached: {error}"))?;
            let handle = &self.partitions()[partition as usize];
            let marked_end = handle.manifest().and_then(|manifest| manifest.went_back_to);
            let is_past_end = position.is_some_and(|position| position > usage.bounds.end);
            if marked_end.is_some() || is_past_end {
                // This wakes the partition's task, whose next read finds out the same.
                handle.note_readable();
                let end = marked_end.unwrap_or(usage.bounds.end);
                return Err(advise_seek(format!("partition {partition} has gone back to offset {end}")));
            }
            ends.push(End { partition, offset: usage.bounds.end, uncommitted: usage.uncommitted });
        }
        Ok(Probe { noted_at, partitions: stream.layout.partitions, ends })
    }
}
