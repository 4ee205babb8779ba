//! Has each of a table's partitions read by exactly one replica that meets the bound.
//!
//! It goes in rounds. Each round asks one replica for every partition, and an answer is made of one round's results
//! only.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use weirgate_api::{Error, Reason, text};
use weirgate_freshness::{Ask, Bound, Proven, ReadOutcome, RoundFailure, Route, Step};
use weirgate_ids::NodeId;
use weirgate_peers::{PartitionOffset, ReadResult, ReplicaRead};

use super::{ReplicaRouter, pause_after_round};
use crate::catalog::TableDef;
use crate::error::{Result, interrupted};
use crate::tables::consistency::ReadConsistency;

/// A replica waits this long to meet a bound, and then the choice is made again.
const WAIT_IN_A_ROUND: Duration = Duration::from_secs(1);

/// This is one table's part in an answer. `T` is what the caller took from each replica, such as a pinned snapshot.
pub struct TableRead<T> {
    pub def: Arc<TableDef>,
    /// How fresh the shares are together.
    pub proven: Proven,
    pub shares: Vec<TableShare<T>>,
}

/// This is one replica's part in the read of a table.
pub struct TableShare<T> {
    pub node: NodeId,
    pub result: ReadResult,
    pub taken: T,
}

/// These influence the choice among replicas.
#[derive(Clone, Copy)]
pub struct RoutingHints<'a> {
    /// Whether this node is chosen among equals. Otherwise any is, to spread the load.
    pub prefers_this_node: bool,
    /// The nodes that have failed the query already.
    pub avoided: &'a [NodeId],
}

fn micros(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

/// Turns a replica's result into what a [`Route`] judges, with its times on this node's clock.
fn outcome_of<T>(sent_at: Instant, result: &Result<(ReadResult, T)>) -> ReadOutcome {
    let result = match result {
        Ok((result, _)) => result,
        Err(error) if error.reason() == Reason::TooStale => return ReadOutcome::Refused,
        Err(_) => return ReadOutcome::Failed,
    };
    // The replica counts from when the read came, which was after it was sent. So this errs only toward staler.
    let complete_as_of = result.complete.and_then(|micros| {
        let gap = Duration::from_micros(micros.unsigned_abs());
        if micros < 0 { sent_at.checked_sub(gap) } else { sent_at.checked_add(gap) }
    });
    let proven =
        Proven { complete_as_of, lag: result.lag, uncommitted: result.uncommitted, partitions: result.partitions };
    ReadOutcome::Served(proven, result.positions.len() as u32)
}

fn unplaced(def: &TableDef, partition: u32) -> Error {
    let message = format!(
        "table {} cannot be read: partition {partition} has no replica, as no live node has the store; \
         `weirgate nodes` lists them, and each one's log says why",
        def.name
    );
    Error::new(Reason::TooStale, message)
}

impl ReplicaRouter {
    /// Reads a table within `bound`, trying until `deadline`. `read_on` does one read on one node.
    pub async fn read<T, F: Future<Output = Result<(ReadResult, T)>>>(
        &self,
        def: &Arc<TableDef>,
        bound: Bound,
        consistency: &ReadConsistency,
        deadline: Instant,
        hints: RoutingHints<'_>,
        read_on: &impl Fn(NodeId, ReplicaRead) -> F,
    ) -> Result<TableRead<T>> {
        let favourite = if hints.prefers_this_node { self.cluster.me.id() } else { self.drawn_host(consistency.draw) };
        let mut route = Route::new(bound, deadline, def.is_upsert, favourite);
        for node in hints.avoided {
            route.avoid(*node, self.catalog.partition_count_of(def));
        }
        let too_stale = |cause: &str| consistency.too_stale(def, cause);
        let began = Instant::now();
        let mut failure = None::<Error>;
        loop {
            let sent_at = Instant::now();
            let asks = match self.next_step(def, &mut route) {
                Step::Ask(asks) => asks,
                Step::Unplaced(partition) if sent_at >= deadline => return Err(unplaced(def, partition)),
                Step::Unplaced(_) => {
                    pause_after_round(began, sent_at).await;
                    continue;
                }
                Step::GiveUp => return Err(failure.unwrap_or_else(|| too_stale("its only replicas have failed"))),
            };
            let send = |ask: &Ask| read_on(ask.node, self.read_for(def, ask, &route.bound, sent_at, deadline));
            let mut results = join_all(asks.iter().map(send)).await;
            let outcomes = Vec::from_iter(results.iter().map(|result| outcome_of(sent_at, result)));
            let error = match route.judge(&asks, &outcomes) {
                Ok(proven) => {
                    let share = |(ask, (result, taken)): (&Ask, _)| TableShare { node: ask.node, result, taken };
                    let shares = asks.iter().zip(results.into_iter().flatten()).map(share).collect();
                    return Ok(TableRead { def: def.clone(), proven, shares });
                }
                Err(RoundFailure::Unfound(partition)) => {
                    too_stale(&format!("the table has not found partition {partition}"))
                }
                Err(RoundFailure::Lag(lag)) => {
                    too_stale(&format!("its partitions are {} behind in all", text::count(lag, "offset")))
                }
                Err(RoundFailure::Ask(index)) => {
                    let error = results.swap_remove(index).err().unwrap_or_else(interrupted);
                    match self.cause_worth_waiting_out(&asks[index], &error) {
                        Some(cause) => too_stale(&cause),
                        // Every replica would say the same.
                        None if matches!(error.reason(), Reason::InvalidArgument | Reason::Rejected) => {
                            return Err(error);
                        }
                        // Waiting will not fix it, but another replica may be well.
                        None => {
                            route.deadline = sent_at;
                            error
                        }
                    }
                }
            };
            // The round's snapshots are freed before the pause.
            drop(results);
            // A replica's own fault tells the user more than that the table was stale.
            if failure.as_ref().is_none_or(|earlier| earlier.reason() == Reason::TooStale) {
                failure = Some(error);
            }
            self.catalog.table_with_id(&def.name, def.id())?;
            pause_after_round(began, sent_at).await;
        }
    }

    /// Picks one of the nodes that have the store, by a call's random number.
    fn drawn_host(&self, draw: u64) -> NodeId {
        let roster = self.catalog.roster();
        let mut hosts = roster.alive.iter().filter(|member| member.has_store);
        // The low bits choose among an alias's tables.
        let index = (draw >> 32) as usize % hosts.clone().count().max(1);
        hosts.nth(index).map_or(self.cluster.me.id(), |member| member.id())
    }

    fn read_for(&self, def: &TableDef, ask: &Ask, bound: &Bound, sent_at: Instant, deadline: Instant) -> ReplicaRead {
        let after =
            bound.after.iter().map(|(partition, offset)| PartitionOffset { partition: *partition, offset: *offset });
        ReplicaRead {
            slice: self.slice(def, ask.node, &ask.partitions),
            staleness: bound.staleness.map(micros),
            max_lag: bound.max_lag,
            after: after.collect(),
            waited: micros(sent_at - bound.asked_at),
            wait: micros(deadline.saturating_duration_since(sent_at).min(WAIT_IN_A_ROUND)),
            ..ReplicaRead::default()
        }
    }

    /// Describes a replica's error as a cause of staleness, if time may put an end to it.
    fn cause_worth_waiting_out(&self, ask: &Ask, error: &Error) -> Option<String> {
        if error.reason() == Reason::TooStale {
            return Some(error.to_string());
        }
        let may_move_elsewhere = error.is_transient() && self.cluster.can_have_peers() && !self.lifecycle.is_stopping();
        may_move_elsewhere.then(|| format!("partition {} has no replica that answers ({error})", ask.partitions[0]))
    }
}
