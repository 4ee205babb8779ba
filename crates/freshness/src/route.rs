//! Chooses a replica for each partition of one query, and chooses again until all have served or the time is up.
//!
//! A query goes in rounds. [`Route::next`] says which nodes to ask, the caller asks them, and [`Route::judge`] says
//! whether their replies make an answer. A node that fails in one round is less likely to be chosen in the next.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use weirgate_ids::NodeId;

use crate::reports::statuses_of_partition;
use crate::{Bound, Proven, ReplicaStatus, greatest_lag_beside, sum_if_known};

/// The state of one query's choice among the replicas of one table.
pub struct Route {
    pub bound: Bound,
    /// After this time, a replica that has already refused or failed this query is not asked again.
    pub deadline: Instant,
    /// Whether the table is held whole, so that one replica must serve all its partitions.
    pub is_whole: bool,
    /// Among equally good nodes, the first from this id on is chosen, wrapping around. Giving each query a different
    /// favourite spreads the load.
    pub favourite: NodeId,
    /// The greatest number of partitions that the table has been seen to have.
    partition_count: u32,
    /// The penalties that each node has earned for each slice, keyed by the slice and the node.
    penalties: BTreeMap<(u32, NodeId), PenaltyCounts>,
}

/// How much a round that made no answer counts against a node.
#[derive(Clone, Copy)]
enum Penalty {
    /// The next round prefers any other replica, even one that is behind.
    Strike,
    /// The next round prefers another replica only if that one is of as good a [`Rank`].
    Refusal,
}

#[derive(Clone, Copy, Default)]
struct PenaltyCounts {
    strikes: u32,
    refusals: u32,
}

/// A request for one node to serve some partitions, in one round.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ask {
    pub node: NodeId,
    pub partitions: Vec<u32>,
    /// Whether the node was chosen for some partition only for want of a replica that keeps up.
    is_last_resort: bool,
}

/// What a query should do next.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Send these requests, and pass their outcomes to [`Route::judge`].
    Ask(Vec<Ask>),
    /// No node can hold this partition. Try again soon.
    Unplaced(u32),
    /// The deadline has passed, and the best replica of some slice has already refused or failed this query.
    GiveUp,
}

/// How a node answered an [`Ask`].
#[derive(Clone, Copy, Debug)]
pub enum ReadOutcome {
    /// The node served the read. This has the freshness that it proved, and the number of partitions that it served.
    Served(Proven, u32),
    /// The node's replica is not fresh enough for the bound.
    Refused,
    /// The read failed in any other way.
    Failed,
}

/// Why a round made no answer.
#[derive(Debug, PartialEq, Eq)]
pub enum RoundFailure {
    /// The [`Ask`] at this index was refused, or failed.
    Ask(usize),
    /// The stream has this partition, or the query's mark names it, but no replica served it.
    Unfound(u32),
    /// Each replica was within the bound on lag, but together they were this many offsets behind.
    Lag(u64),
}

/// How likely a replica is to meet the bound, from the most likely to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    KeepsUp,
    /// The replica is well behind another, may lack rows, or has a lag that is not known.
    Doubtful,
    /// The replica cannot serve queries yet, or has not reported.
    NotServing,
}

/// A node that could serve one slice.
#[derive(Clone, Copy)]
struct Candidate {
    node: NodeId,
    /// The sum of the node's positions in the slice's partitions, or `None` if it does not serve all of them.
    position: Option<u64>,
    /// The sum of the node's lags in the slice's partitions, or `None` if any is unknown or cannot be trusted.
    lag: Option<u64>,
}

/// The order of preference among candidates. The least is chosen, and the fields are compared from top to bottom.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Preference {
    strikes: u32,
    rank: Rank,
    refusals: u32,
    /// The replica that has read furthest comes first.
    position: Reverse<Option<u64>>,
    distance_from_favourite: u64,
    node: NodeId,
}

impl Candidate {
    fn from_status(status: &ReplicaStatus) -> Self {
        let is_lag_trusted = !status.is_quiet && !status.progress.has_lost;
        let lag = if is_lag_trusted { status.lag } else { None };
        Self { node: status.node, position: status.progress.position, lag }
    }

    /// Returns a candidate for a node that has sent no report on a partition.
    fn unreported(node: NodeId) -> Self {
        Self { node, position: None, lag: None }
    }

    /// Adds this node's position and lag in one more partition, whose replicas have these statuses.
    fn add_partition(&mut self, replicas: &[ReplicaStatus]) {
        let added = match replicas.iter().find(|status| status.node == self.node) {
            Some(status) => Self::from_status(status),
            None => Self::unreported(self.node),
        };
        self.position = sum_if_known(self.position, added.position);
        self.lag = sum_if_known(self.lag, added.lag);
    }

    fn rank(&self, allowed_lag: u64) -> Rank {
        if self.position.is_none() {
            Rank::NotServing
        } else if self.lag.is_some_and(|lag| lag <= allowed_lag) {
            Rank::KeepsUp
        } else {
            Rank::Doubtful
        }
    }
}

impl Route {
    /// Starts routing a query. The parameters are described at the fields of the same names.
    pub fn new(bound: Bound, deadline: Instant, is_whole: bool, favourite: NodeId) -> Self {
        Self { bound, deadline, is_whole, favourite, partition_count: 0, penalties: BTreeMap::new() }
    }

    /// Plans the next round, with one [`Ask`] for each node that is chosen for any slice.
    ///
    /// `partitions` is the number of partitions that the caller knows the table to have. `placed` returns the nodes on
    /// which a slice is placed, which may not have reported yet.
    pub fn next(
        &mut self,
        now: Instant,
        partitions: u32,
        statuses: &[ReplicaStatus],
        placed: impl Fn(u32) -> Vec<NodeId>,
    ) -> Step {
        self.partition_count = self.partition_count.max(partitions);
        let slice_count = if self.is_whole { 1 } else { self.partition_count };
        let mut asks = Vec::<Ask>::new();
        for slice in 0..slice_count {
            let candidates = self.candidates(slice, statuses, placed(slice));
            let Some(Preference { node, rank, .. }) = self.choose(slice, &candidates) else {
                return Step::Unplaced(slice);
            };
            if now >= self.deadline && self.penalties.contains_key(&(slice, node)) {
                return Step::GiveUp;
            }
            let slice_partitions = self.partitions_of(slice);
            let is_last_resort = rank != Rank::KeepsUp;
            match asks.iter_mut().find(|ask| ask.node == node) {
                Some(ask) => {
                    ask.partitions.extend(slice_partitions);
                    ask.is_last_resort |= is_last_resort;
                }
                None => asks.push(Ask { node, partitions: slice_partitions.collect(), is_last_resort }),
            }
        }
        Step::Ask(asks)
    }

    fn partitions_of(&self, slice: u32) -> Range<u32> {
        if self.is_whole { 0..self.partition_count } else { slice..slice + 1 }
    }

    /// Returns the nodes that have reported on a slice, and the nodes of `placed` that have not.
    fn candidates(&self, slice: u32, statuses: &[ReplicaStatus], mut placed: Vec<NodeId>) -> Vec<Candidate> {
        let mut candidates: Vec<_> =
            statuses_of_partition(statuses, slice).iter().map(Candidate::from_status).collect();
        if self.is_whole {
            // So far the candidates cover only partition 0.
            for partition in 1..self.partition_count {
                let replicas = statuses_of_partition(statuses, partition);
                for candidate in &mut candidates {
                    candidate.add_partition(replicas);
                }
            }
        }
        placed.retain(|node| candidates.iter().all(|candidate| candidate.node != *node));
        candidates.extend(placed.into_iter().map(Candidate::unreported));
        candidates
    }

    /// Returns the preference of the best candidate for a slice, or `None` if there are no candidates.
    fn choose(&self, slice: u32, candidates: &[Candidate]) -> Option<Preference> {
        let least_lag = candidates.iter().filter_map(|candidate| candidate.lag).min().unwrap_or(0);
        let allowed_lag = greatest_lag_beside(least_lag, self.bound.max_lag);
        let preference_of = |candidate: &Candidate| {
            let penalties = self.penalties.get(&(slice, candidate.node)).copied().unwrap_or_default();
            Preference {
                strikes: penalties.strikes,
                rank: candidate.rank(allowed_lag),
                refusals: penalties.refusals,
                position: Reverse(candidate.position),
                distance_from_favourite: candidate.node.0.wrapping_sub(self.favourite.0),
                node: candidate.node,
            }
        };
        candidates.iter().map(preference_of).min()
    }

    /// Judges a round, given the outcome of each of its `asks`, and returns the freshness of the whole answer.
    ///
    /// An answer is made of all of one round's replies or of none. After an error, the caller starts a new round.
    pub fn judge(&mut self, asks: &[Ask], outcomes: &[ReadOutcome]) -> Result<Proven, RoundFailure> {
        let mut combined: Option<Proven> = None;
        let mut served_partitions = 0;
        let mut first_missed_ask = None;
        for (index, (ask, outcome)) in asks.iter().zip(outcomes).enumerate() {
            let penalty = match *outcome {
                ReadOutcome::Served(proven, partitions) => {
                    combined = Some(combined.map_or(proven, |earlier| earlier.combined_with(proven)));
                    served_partitions += partitions;
                    continue;
                }
                ReadOutcome::Refused if !ask.is_last_resort => Penalty::Refusal,
                ReadOutcome::Refused | ReadOutcome::Failed => Penalty::Strike,
            };
            self.penalize(ask, penalty);
            first_missed_ask.get_or_insert(index);
        }
        if let Some(index) = first_missed_ask {
            return Err(RoundFailure::Ask(index));
        }
        let Some(combined) = combined else { return Err(RoundFailure::Ask(0)) };

        // A replica has seen that the stream has gained partitions, so the next round asks for those too.
        if combined.partitions > self.partition_count.max(served_partitions) {
            self.partition_count = combined.partitions;
            return Err(RoundFailure::Unfound(served_partitions));
        }
        if let Err(miss) = self.check_whole_answer(combined.lag, served_partitions) {
            for ask in asks {
                self.penalize(ask, Penalty::Refusal);
            }
            return Err(miss);
        }
        Ok(combined)
    }

    /// Checks the parts of the bound that no single replica can: that every partition of the mark was served, and that
    /// the sum of the lags is small enough.
    fn check_whole_answer(&self, total_lag: Option<u64>, served_partitions: u32) -> Result<(), RoundFailure> {
        if let Some((partition, _)) = self.bound.after.iter().find(|(partition, _)| *partition >= served_partitions) {
            return Err(RoundFailure::Unfound(*partition));
        }
        match (total_lag, self.bound.max_lag) {
            (Some(lag), Some(max_lag)) if lag > max_lag => Err(RoundFailure::Lag(lag)),
            _ => Ok(()),
        }
    }

    /// Makes later rounds prefer any other node for all the table's `partitions`. This is for a node that has failed
    /// the query in some way that [`Self::judge`] has not seen.
    pub fn avoid(&mut self, node: NodeId, partitions: u32) {
        let all_partitions = Ask { node, partitions: (0..partitions).collect(), is_last_resort: true };
        self.penalize(&all_partitions, Penalty::Strike);
    }

    /// Counts a penalty against the asked node, once for each slice that it was asked for.
    fn penalize(&mut self, ask: &Ask, penalty: Penalty) {
        // A whole table is one slice, which has the number of its first partition.
        let slice_count = if self.is_whole { 1 } else { ask.partitions.len() };
        for slice in ask.partitions.iter().take(slice_count) {
            let counts = self.penalties.entry((*slice, ask.node)).or_default();
            match penalty {
                Penalty::Strike => counts.strikes += 1,
                Penalty::Refusal => counts.refusals += 1,
            }
        }
    }
}
