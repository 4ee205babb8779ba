//! Asks where a table's partitions end, which is what proves how fresh a replica is.
//!
//! A query asks when its bound needs it. On a shared log a task also asks unprompted, so that a replica has a recent
//! proof to answer by when Kafka goes away.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::task::JoinHandle;
use weirgate_freshness::{Bound, End, Probe};
use weirgate_ids::TableId;
use weirgate_log::Freshness;

use super::Replica;
use crate::error::from_log;
use crate::tasks;

/// How often a quiet table is probed, unless the node has so many that each adds its share to the pause.
const QUIET_PAUSE: Duration = Duration::from_secs(1);
const PAUSE_FOR_EACH_TABLE: Duration = Duration::from_millis(10);
/// A table that records flow into is probed less often, so that its broker is left to the reads.
const FLOWING_PAUSE: Duration = Duration::from_secs(5);

/// What the task remembers of a table.
struct Seen {
    positions: Vec<(u32, u64)>,
    probed_at: Instant,
}

pub async fn keep_probing(replicas: impl Fn() -> Vec<Arc<Replica>>) {
    let mut seen = HashMap::<TableId, Seen>::default();
    loop {
        let mut earlier = std::mem::take(&mut seen);
        for replica in replicas() {
            let positions = replica.settle_proofs();
            let is_spared = |seen: &Seen| seen.positions != positions && seen.probed_at.elapsed() < FLOWING_PAUSE;
            let probed_at = match earlier.remove(&replica.loaded.id()).filter(is_spared) {
                Some(seen) => seen.probed_at,
                None if positions.is_empty() => continue,
                None => {
                    replica.begin_probe(&[]).await;
                    Instant::now()
                }
            };
            seen.insert(replica.loaded.id(), Seen { positions, probed_at });
        }
        tokio::time::sleep(QUIET_PAUSE.max(PAUSE_FOR_EACH_TABLE * seen.len() as u32)).await;
    }
}

impl Replica {
    /// Lets go of the probes that later ones have made needless, and gives the positions of the partitions that are here.
    fn settle_proofs(&self) -> Vec<(u32, u64)> {
        let partitions = self.partitions();
        let positions = Vec::from_iter(
            partitions.iter().filter_map(|partition| Some((partition.index, self.rows.position(partition.index)?))),
        );
        let mut proofs = self.proofs.lock();
        for (partition, position) in &positions {
            if let Some(time) = proofs.complete_as_of(*partition, *position).filter(|_| self.loaded.is_upsert) {
                partitions[*partition as usize].past_ends.lock().note(*position, time);
            }
        }
        positions
    }

    /// Begins a probe, if the proofs that there are cannot show that `partitions` meet the bound.
    pub async fn probe_if_needed(self: &Arc<Self>, bound: &Bound, partitions: &[u32]) -> Option<JoinHandle<()>> {
        let is_needed = self.proofs.lock().wants_probe(bound, partitions, Instant::now());
        if is_needed { self.begin_probe(partitions).await } else { None }
    }

    /// One at a time, for all its partitions. It goes on if its query gives up. `None` if none is left running by this call.
    pub(super) async fn begin_probe(self: &Arc<Self>, asked: &[u32]) -> Option<JoinHandle<()>> {
        // Ends of partitions that are not here would be of no use, and be asked for again at once.
        let partitions = Some(self.partitions()).filter(|partitions| {
            asked.iter().all(|index| partitions.get(*index as usize).is_some_and(|partition| partition.is_here()))
        })?;
        let turn = self.probing.clone().try_lock_owned().ok()?;
        let replica = self.clone();
        let mut probing = Box::pin(async move {
            match replica
                .ask_for_ends(
                    partitions
                        .iter()
                        .filter(|partition| partition.is_here())
                        .map(|partition| partition.index)
                        .collect(),
                )
                .await
            {
                Ok(probe) => replica.proofs.lock().handle_probe(probe),
                Err(cause) => replica.proofs.lock().handle_failure(Instant::now(), cause),
            }
            drop(turn);
            replica.progress.notify_waiters();
        });
        // The embedded log answers at once.
        futures::poll!(&mut probing).is_pending().then(|| tasks::spawn("probe a table's ends", probing))
    }

    async fn ask_for_ends(&self, partitions: Vec<u32>) -> Result<Probe, String> {
        let context = &self.context;
        let def = &self.loaded;
        let positions: Vec<_> = partitions.iter().map(|index| self.rows.position(*index)).collect();
        let noted_at = Instant::now();
        // A seek may have ended without it.
        if context.cluster.has_been_away() {
            context.catalog.sync().await.map_err(|error| error.to_string())?;
        }
        let seek = |cause: String| format!("{cause}; go on with `weirgate table seek {} --to POS`", def.name);
        let stream = context.log.engine.fresh_stream(&def.stream).await.map_err(|error| from_log(error).to_string())?;
        if stream.id != def.stream_id() {
            return Err(
                seek(format!("stream {} was deleted and made again", def.stream)) + ", which drops all its rows"
            );
        }
        context.catalog.see(&stream);
        let usages = context.log.usages(&stream, partitions.clone(), Freshness::End).await;
        let mut ends = Vec::new();
        for ((partition, position), usage) in partitions.into_iter().zip(positions).zip(usages) {
            let usage = usage.map_err(|error| format!("partition {partition} cannot be reached: {error}"))?;
            let handle = &self.partitions()[partition as usize];
            let marked_end = handle.manifest().and_then(|manifest| manifest.went_back_to);
            if let Some(end) = marked_end.or(Some(usage.bounds.end).filter(|end| position > Some(*end))) {
                handle.note_readable();
                return Err(seek(format!("partition {partition} has gone back to offset {end}")));
            }
            ends.push(End { partition, offset: usage.bounds.end, uncommitted: usage.uncommitted });
        }
        Ok(Probe { noted_at, partitions: stream.layout.partitions, ends })
    }
}
