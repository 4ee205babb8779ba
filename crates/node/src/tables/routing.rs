//! Takes a query or an errand to a table's replicas. A [`Route`] makes the choices.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::time::sleep;
use weirgate_api::{Error, Reason, text};
use weirgate_freshness::{Ask, Bound, Miss, NodeId, Proven, ReadOutcome, Route, Step, place};
use weirgate_peers::{CommandResult, PartitionOffset, ReadResult, ReplicaCommand, ReplicaRead, TableSlice};

use super::host::no_store;
use super::wishes::Wishes;
use crate::catalog::TableDef;
use crate::{Core, Result};

/// A replica waits this long to meet a bound, and then the choice is made again.
const TURN: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// One table's part in an answer: what each of its replicas gave.
pub struct Answered<T> {
    pub def: Arc<TableDef>,
    pub proven: Proven,
    pub shares: Vec<(NodeId, ReadResult, T)>,
}

#[derive(Clone, Copy)]
pub struct Leanings<'a> {
    /// Whether this node is taken among equals, rather than any.
    pub prefers_here: bool,
    /// Those that have failed the query already.
    pub avoided: &'a [NodeId],
}

fn micros(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

fn outcome_of<T>(sent_at: Instant, result: &Result<(ReadResult, T)>) -> ReadOutcome {
    let served = match result {
        Ok((served, _)) => served,
        Err(error) if error.reason() == Reason::TooStale => return ReadOutcome::Refused,
        Err(_) => return ReadOutcome::Failed,
    };
    // The visit came after it was sent, so this errs only toward staler.
    let complete_as_of = served.complete.and_then(|since| match Duration::from_micros(since.unsigned_abs()) {
        gap if since < 0 => sent_at.checked_sub(gap),
        gap => sent_at.checked_add(gap),
    });
    let proven =
        Proven { complete_as_of, lag: served.lag, uncommitted: served.uncommitted, partitions: served.partitions };
    ReadOutcome::Served(proven, served.positions.len() as u32)
}

/// So that rounds which fail at once do not spin.
async fn pause(began: Instant, round_began: Instant) {
    sleep((began.elapsed() / 4).min(LONGEST_PAUSE).saturating_sub(round_began.elapsed())).await;
}

impl Core {
    /// With those that its stream has gained, and it has yet to take up.
    pub(super) fn partitions_of(&self, def: &TableDef) -> u32 {
        self.catalog.seen(def.stream_id()).map_or(0, |stream| stream.layout.partitions).max(def.partitions())
    }

    fn next_step(&self, def: &TableDef, route: &mut Route) -> Step {
        let roster = self.catalog.roster.borrow().clone();
        let hosts = self.hosts(&roster);
        route.next(Instant::now(), self.partitions_of(def), &self.sights(def.id), |slice| {
            place(def.id, slice, def.replicas(), &hosts)
        })
    }

    pub(super) fn slice(&self, def: &TableDef, node: NodeId, partitions: &[u32]) -> Option<TableSlice> {
        let envelope = Some(self.envelope_of_content(node));
        Some(TableSlice { envelope, table: def.name.clone(), id: def.id, partitions: partitions.to_vec() })
    }

    fn favourite(&self, draw: u64) -> NodeId {
        let alive = &self.catalog.roster.borrow().alive;
        let mut hosts = alive.iter().filter(|member| member.has_store);
        hosts.nth((draw >> 32) as usize % hosts.clone().count().max(1)).map_or(self.me.id, |member| member.id)
    }

    /// Has each partition served by exactly one replica, within the bound. `visit` goes to one.
    pub(super) async fn route<T, F: Future<Output = Result<(ReadResult, T)>>>(
        &self,
        (def, wishes): (&Arc<TableDef>, &Wishes),
        deadline: Instant,
        leanings: Leanings<'_>,
        visit: &impl Fn(NodeId, ReplicaRead) -> F,
    ) -> Result<Answered<T>> {
        let favourite = if leanings.prefers_here { self.me.id } else { self.favourite(wishes.draw) };
        let mut route = Route::new(wishes.bound_of(self, def).await?, deadline, def.is_upsert, favourite);
        leanings.avoided.iter().for_each(|node| route.avoid(*node, self.partitions_of(def)));
        let (began, mut failure) = (Instant::now(), None::<Error>);
        loop {
            let (sent_at, stale) = (Instant::now(), |cause: &str| wishes.too_stale(def, cause));
            let asks = match self.next_step(def, &mut route) {
                Step::Ask(asks) => asks,
                Step::Unplaced(_) if sent_at < deadline => {
                    pause(began, sent_at).await;
                    continue;
                }
                Step::Unplaced(partition) => {
                    let message = format!(
                        "table {} cannot be read: partition {partition} has no replica, as no live node has the store; `weirgate nodes` lists them, and each one's log says why",
                        def.name
                    );
                    return Err(Error::new(Reason::TooStale, message));
                }
                Step::GiveUp => return Err(failure.unwrap_or_else(|| stale("its only replicas have failed"))),
            };
            let visit_for = |Ask { node, partitions, .. }: &Ask| {
                let Bound { asked_at, staleness, max_lag, after } = &route.bound;
                let (waited, wait) =
                    (micros(sent_at - *asked_at), micros(deadline.saturating_duration_since(sent_at).min(TURN)));
                let after = after
                    .iter()
                    .map(|(partition, offset)| PartitionOffset { partition: *partition, offset: *offset })
                    .collect();
                let (slice, staleness) = (self.slice(def, *node, partitions), staleness.map(micros));
                visit(
                    *node,
                    ReplicaRead { slice, staleness, max_lag: *max_lag, after, waited, wait, ..ReplicaRead::default() },
                )
            };
            let mut results = join_all(asks.iter().map(visit_for)).await;
            let missed = match route
                .judge(&asks, &Vec::from_iter(results.iter().map(|result| outcome_of(sent_at, result))))
            {
                Ok(proven) => {
                    let shares = asks
                        .iter()
                        .zip(results.into_iter().flatten())
                        .map(|(ask, (served, taken))| (ask.node, served, taken));
                    return Ok(Answered { def: def.clone(), proven, shares: shares.collect() });
                }
                Err(Miss::Unfound(partition)) => stale(&format!("the table has not found partition {partition}")),
                Err(Miss::Lag(lag)) => {
                    stale(&format!("its partitions are {} behind in all", text::count(lag, "offset")))
                }
                Err(Miss::Ask(at)) => match results.swap_remove(at).err().unwrap_or_else(crate::error::interrupted) {
                    error if error.reason() == Reason::TooStale => stale(&error.to_string()),
                    error if error.is_transient() && self.is_shared() && !self.stopping.is_cancelled() => {
                        stale(&format!("partition {} has no replica that answers ({error})", asks[at].partitions[0]))
                    }
                    error if matches!(error.reason(), Reason::InvalidArgument | Reason::Rejected) => return Err(error),
                    // Waiting will not mend it, but another replica may be well.
                    error => {
                        route.deadline = sent_at;
                        error
                    }
                },
            };
            drop(results);
            failure = failure.filter(|known| known.reason() != Reason::TooStale).or(Some(missed));
            self.def_of(&def.name, def.id)?;
            pause(began, sent_at).await;
        }
    }

    pub(super) async fn errand_on(self: &Arc<Self>, node: NodeId, errand: ReplicaCommand) -> Result<CommandResult> {
        match node == self.me.id {
            true => match self.uninterrupted(|core| core.run_errand(errand)).await {
                // It has just found that its store is not the cluster's, and the others have yet to hear so.
                Err(error)
                    if error.reason() == Reason::NoStore && self.is_shared() && !self.tables.takes_replicas() =>
                {
                    Err(Error::new(Reason::Unavailable, error.to_string()))
                }
                done => done,
            },
            false => self.on_peer(node, async move |mut peer| peer.run_errand(errand).await).await,
        }
    }

    /// Sends it for each partition to the replica that is most caught up, and within `patience` to others if that fails.
    /// It may be carried out twice. If it has targets, other partitions are left out.
    pub(super) async fn errand_on_best(
        self: &Arc<Self>,
        def: &TableDef,
        errand: &ReplicaCommand,
        patience: Duration,
    ) -> Result<Vec<(Ask, Result<CommandResult>)>> {
        self.wait_to_join().await;
        let (began, mut last) = (Instant::now(), Vec::new());
        let mut route = Route::new(Bound::any(began), began + patience, def.is_upsert, self.me.id);
        let is_wanted = |index: &u32| {
            errand.targets.is_empty() || errand.targets.binary_search_by_key(index, |target| target.partition).is_ok()
        };
        loop {
            let (round_began, step) = (Instant::now(), self.next_step(def, &mut route));
            let mut asks = match step {
                Step::Ask(asks) => asks,
                Step::Unplaced(_) => return Err(self.check_store().await.err().unwrap_or_else(no_store)),
                Step::GiveUp => return Ok(last),
            };
            asks.iter_mut().for_each(|ask| ask.partitions.retain(is_wanted));
            asks.retain(|ask| !ask.partitions.is_empty());
            let send = |ask: &Ask| {
                self.errand_on(
                    ask.node,
                    ReplicaCommand { slice: self.slice(def, ask.node, &ask.partitions), ..errand.clone() },
                )
            };
            let results = join_all(asks.iter().map(send)).await;
            last = asks.into_iter().zip(results).collect();
            let failed: Vec<_> =
                last.iter().filter(|(_, result)| result.as_ref().is_err_and(Error::is_transient)).collect();
            if failed.is_empty() || self.stopping.is_cancelled() {
                return Ok(last);
            }
            failed.iter().for_each(|(ask, _)| route.avoid(ask.node, self.partitions_of(def)));
            self.def_of(&def.name, def.id)?;
            pause(began, round_began).await;
        }
    }

    /// To each node that may have a replica, for all that it holds. Those that fail are left out.
    pub(super) async fn errand_on_all(self: &Arc<Self>, def: &TableDef, errand: &ReplicaCommand) -> Vec<CommandResult> {
        let mut nodes: Vec<_> = self.sights(def.id).iter().map(|sight| sight.node).collect();
        nodes.extend(self.hosts(&self.catalog.roster.borrow()).iter().map(|(node, _)| node));
        nodes.sort_unstable();
        nodes.dedup();
        let send = |node| self.errand_on(node, ReplicaCommand { slice: self.slice(def, node, &[]), ..errand.clone() });
        join_all(nodes.into_iter().map(send)).await.into_iter().flatten().collect()
    }
}
