//! Chooses a replica for each partition of one query, and chooses again until all have served or time is up.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use weirgate_ids::NodeId;

use crate::reports::of_partition;
use crate::{Bound, Proven, ReplicaStatus, greatest_lag_beside};

pub struct Route {
    pub bound: Bound,
    /// After this, only replicas that have not let the query down are tried.
    pub deadline: Instant,
    /// Whether one replica must give all partitions.
    pub is_whole: bool,
    /// Among equals, the node that comes first from this id on. One that differs for each query spreads the load.
    pub favourite: NodeId,
    partitions: u32,
    /// By slice and node.
    letdowns: BTreeMap<(u32, NodeId), Letdowns>,
}

#[derive(Clone, Copy, Default)]
struct Letdowns {
    /// A strike sends the query to any other replica, and a refusal only to another that keeps up.
    strikes: u32,
    refusals: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ask {
    pub node: NodeId,
    pub partitions: Vec<u32>,
    /// It is asked only for want of a better one.
    is_last_resort: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Ask(Vec<Ask>),
    /// No node can hold this partition. Try again soon.
    Unplaced(u32),
    GiveUp,
}

#[derive(Clone, Copy, Debug)]
pub enum ReadOutcome {
    /// With the number of partitions that it gave.
    Served(Proven, u32),
    /// It is not fresh enough.
    Refused,
    Failed,
}

/// Why a round gave no answer.
#[derive(Debug, PartialEq, Eq)]
pub enum Miss {
    /// The ask at this place was refused, or failed.
    Ask(usize),
    /// The stream has this partition, or the mark names it, and no replica gave it.
    Unfound(u32),
    /// Each replica was near enough, and all together were this far behind.
    Lag(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    KeepsUp,
    /// It is behind another, lacks rows, or has a lag that is not known.
    Doubtful,
    NotServing,
}

#[derive(Clone, Copy)]
struct Candidate {
    node: NodeId,
    /// The sums over the slice.
    position: Option<u64>,
    lag: Option<u64>,
}

impl Candidate {
    fn of(status: &ReplicaStatus) -> Self {
        Self {
            node: status.node,
            position: status.progress.position,
            lag: status.lag.filter(|_| !status.is_quiet && !status.progress.has_lost),
        }
    }
}

impl Route {
    pub fn new(bound: Bound, deadline: Instant, is_whole: bool, favourite: NodeId) -> Self {
        Self { bound, deadline, is_whole, favourite, partitions: 0, letdowns: BTreeMap::new() }
    }

    /// The table is known to have `partitions`. `placed` gives a slice's nodes, which may not have reported yet.
    pub fn next(
        &mut self,
        now: Instant,
        partitions: u32,
        statuses: &[ReplicaStatus],
        placed: impl Fn(u32) -> Vec<NodeId>,
    ) -> Step {
        self.partitions = self.partitions.max(partitions);
        let mut asks = Vec::<Ask>::new();
        for slice in 0..if self.is_whole { 1 } else { self.partitions } {
            let Some((node, rank)) = self.choose(slice, self.candidates(slice, statuses), placed(slice)) else {
                return Step::Unplaced(slice);
            };
            if now >= self.deadline && self.letdowns.contains_key(&(slice, node)) {
                return Step::GiveUp;
            }
            let at = asks.iter().position(|ask| ask.node == node).unwrap_or(asks.len());
            asks.extend((at == asks.len()).then(|| Ask { node, partitions: Vec::new(), is_last_resort: false }));
            asks[at].partitions.extend(slice..if self.is_whole { self.partitions } else { slice + 1 });
            asks[at].is_last_resort |= rank != Rank::KeepsUp;
        }
        Step::Ask(asks)
    }

    fn candidates(&self, slice: u32, statuses: &[ReplicaStatus]) -> Vec<Candidate> {
        let add = |sum: Option<u64>, more: Option<u64>| Some(sum? + more?);
        let mut all: Vec<_> = of_partition(statuses, slice).iter().map(Candidate::of).collect();
        for rivals in
            (1..self.partitions).take_while(|_| self.is_whole).map(|partition| of_partition(statuses, partition))
        {
            for sum in &mut all {
                let more = rivals.iter().find(|status| status.node == sum.node).map(Candidate::of);
                sum.position = add(sum.position, more.and_then(|more| more.position));
                sum.lag = add(sum.lag, more.and_then(|more| more.lag));
            }
        }
        all
    }

    fn choose(&self, slice: u32, mut all: Vec<Candidate>, mut placed: Vec<NodeId>) -> Option<(NodeId, Rank)> {
        placed.retain(|node| all.iter().all(|known| known.node != *node));
        all.extend(placed.into_iter().map(|node| Candidate { node, position: None, lag: None }));
        let least = all.iter().filter_map(|candidate| candidate.lag).min().unwrap_or(0);
        let allowed = greatest_lag_beside(least, self.bound.max_lag);
        let order = |Candidate { node, position, lag }: Candidate| {
            let rank = match (position, lag) {
                (None, _) => Rank::NotServing,
                (_, Some(lag)) if lag <= allowed => Rank::KeepsUp,
                _ => Rank::Doubtful,
            };
            let Letdowns { strikes, refusals } = self.letdowns.get(&(slice, node)).copied().unwrap_or_default();
            (strikes, rank, refusals, Reverse(position), node.0.wrapping_sub(self.favourite.0), node)
        };
        all.into_iter().map(order).min().map(|(_, rank, .., node)| (node, rank))
    }

    /// Takes what came of each of `asks`. The answer is made of all of them, or of none.
    pub fn judge(&mut self, asks: &[Ask], outcomes: &[ReadOutcome]) -> Result<Proven, Miss> {
        let (mut all, mut given, mut missed) = (None::<Proven>, 0, None);
        for (at, (ask, outcome)) in asks.iter().zip(outcomes).enumerate() {
            match outcome {
                ReadOutcome::Served(proven, count) => {
                    (all, given) = (Some(all.map_or(*proven, |all| all.and(*proven))), given + count)
                }
                ReadOutcome::Refused => _ = (self.note(ask, ask.is_last_resort), missed.get_or_insert(at)),
                ReadOutcome::Failed => _ = (self.note(ask, true), missed.get_or_insert(at)),
            }
        }
        let (None, Some(all)) = (missed, all) else { return Err(Miss::Ask(missed.unwrap_or(0))) };
        if all.partitions > self.partitions.max(given) {
            self.partitions = all.partitions;
            return Err(Miss::Unfound(given));
        }
        let miss = match (self.bound.after.iter().find(|(partition, _)| *partition >= given), all.lag) {
            (Some((partition, _)), _) => Miss::Unfound(*partition),
            (_, Some(lag)) if self.bound.max_lag.is_some_and(|most| lag > most) => Miss::Lag(lag),
            _ => return Ok(all),
        };
        asks.iter().for_each(|ask| self.note(ask, false));
        Err(miss)
    }

    /// For a node that has failed this query in some other way.
    pub fn avoid(&mut self, node: NodeId, partitions: u32) {
        self.note(&Ask { node, partitions: (0..partitions).collect(), is_last_resort: true }, true);
    }

    fn note(&mut self, ask: &Ask, is_strike: bool) {
        for slice in ask.partitions.iter().take(if self.is_whole { 1 } else { usize::MAX }) {
            let letdowns = self.letdowns.entry((*slice, ask.node)).or_default();
            *if is_strike { &mut letdowns.strikes } else { &mut letdowns.refusals } += 1;
        }
    }
}
