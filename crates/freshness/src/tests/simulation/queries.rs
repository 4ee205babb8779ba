//! Makes random queries, takes them through their rounds, and checks each answer against the log's true history.

use std::time::Duration;

use weirgate_ids::{NodeId, Offset};

use super::world::{PARTITION_DISCOVERY_TICKS, TABLE, TICK_MS, World, ticks_to_duration};
use crate::{Ask, Bound, Proven, ReadOutcome, Route, Step};

/// A query's deadline is this long after it is made.
pub const QUERY_WAIT_TICKS: usize = 200;
/// As in a real node, a replica waits at most this long in one round to become fresh enough.
const REPLICA_WAIT_TICKS: usize = 20;
/// As in a real node, a read from a node that does not answer fails after this long.
const SILENT_NODE_WAIT_TICKS: usize = 40;
/// The end against which a lag is measured may be this old, which is one second.
const MAX_END_AGE_TICKS: usize = 20;

pub struct Query {
    /// The node that routes the query.
    router: usize,
    asked_tick: usize,
    route: Route,
    /// The round that is under way, if any.
    round: Option<Round>,
}

struct Round {
    began_tick: usize,
    asks: Vec<Ask>,
    /// The outcome of each ask, or `None` while its node has not answered.
    outcomes: Vec<Option<ReadOutcome>>,
    /// Each partition that has been served in this round, with its position.
    positions: Vec<(u32, Offset)>,
}

/// What a node returns when it serves an ask.
struct ServedRead {
    proven: Proven,
    positions: Vec<(u32, Offset)>,
}

impl World {
    pub fn new_query(&mut self, router: usize) -> Query {
        let bound = self.random_bound();
        let deadline = bound.asked_at + ticks_to_duration(QUERY_WAIT_TICKS);
        let favourite = NodeId(self.random.u64(..8));
        let route = Route::new(bound, deadline, self.is_whole, favourite);
        Query { router, asked_tick: self.tick(), route, round: None }
    }

    /// Returns a bound with any mix of a staleness, a greatest lag, and a mark of a record that was written lately.
    fn random_bound(&mut self) -> Bound {
        let mut bound = Bound::any(self.now());
        let marked_tick = self.tick().saturating_sub(self.random.usize(..5));
        let marked_partition = self.random.usize(..self.log[marked_tick].len());
        if self.random.bool() {
            bound.staleness = Some(Duration::from_millis(TICK_MS * 10 * self.random.u64(..3)));
        }
        if self.random.u8(..3) == 0 {
            bound.max_lag = Some(self.random.u64(10..40));
        }
        if let Some(last_offset) = self.log[marked_tick][marked_partition].checked_sub(1)
            && self.random.bool()
        {
            bound.after.push((marked_partition as u32, last_offset));
        }
        bound
    }

    /// Does one tick of a query's work. Returns false once the query has ended.
    pub fn advance_query(&mut self, query: &mut Query) -> bool {
        if !self.is_running(query.router) {
            // A query waits for a frozen router, and dies with a dead one.
            return !self.nodes[query.router].is_dead;
        }
        let Some(mut round) = query.round.take() else {
            self.begin_round(query);
            return query.round.is_some() || self.now() < query.route.deadline;
        };
        self.collect_outcomes(query, &mut round);
        let Some(outcomes) = round.outcomes.iter().copied().collect::<Option<Vec<_>>>() else {
            query.round = Some(round);
            return true;
        };
        let Ok(proven) = query.route.judge(&round.asks, &outcomes) else { return true };
        self.check_answer(query, proven, round.positions);
        self.query_counts.answered += 1;
        false
    }

    /// Begins a query's next round if its route has nodes to ask, or counts the query as refused if it gives up.
    fn begin_round(&mut self, query: &mut Query) {
        let now = self.now();
        let statuses = self.nodes[query.router].reports.statuses(TABLE, now);
        let step = query.route.next(now, self.known_partitions(), &statuses, |slice| self.placed_on(slice));
        // A query whose router was frozen has not had its full time, so its refusal is not counted.
        let was_router_frozen = self.nodes[query.router].frozen_until > query.asked_tick;
        match step {
            Step::Ask(asks) => {
                let outcomes = vec![None; asks.len()];
                query.round = Some(Round { began_tick: self.tick(), asks, outcomes, positions: Vec::new() });
            }
            Step::Unplaced(_) if now < query.route.deadline => {}
            Step::Unplaced(_) | Step::GiveUp if was_router_frozen => {}
            Step::Unplaced(_) | Step::GiveUp => self.query_counts.refused += 1,
        }
    }

    /// Tries each ask of a round that has no outcome yet, and times it out if it has waited too long.
    fn collect_outcomes(&mut self, query: &Query, round: &mut Round) {
        let waited_ticks = self.tick() - round.began_tick;
        for (ask, outcome) in round.asks.iter().zip(&mut round.outcomes) {
            if outcome.is_some() {
                continue;
            }
            if !self.can_reach(query.router, ask.node.0 as usize) {
                *outcome = (waited_ticks >= SILENT_NODE_WAIT_TICKS).then_some(ReadOutcome::Failed);
            } else if let Some(ServedRead { proven, positions }) = self.serve(ask, &query.route.bound) {
                *outcome = Some(ReadOutcome::Served(proven, positions.len() as u32));
                round.positions.extend(positions);
            } else {
                *outcome = (waited_ticks >= REPLICA_WAIT_TICKS).then_some(ReadOutcome::Refused);
            }
        }
    }

    /// Has the asked node try to serve a read, and begin a probe if it needs one. Returns `None` while the node lacks
    /// one of the partitions or is not fresh enough.
    fn serve(&mut self, ask: &Ask, bound: &Bound) -> Option<ServedRead> {
        let tick = self.tick();
        let now = self.now();
        let node = &mut self.nodes[ask.node.0 as usize];
        let mut positions = Vec::new();
        for &partition in &ask.partitions {
            positions.push((partition, node.position(partition)?));
        }
        if node.proofs.wants_probe(bound, &ask.partitions, now) {
            node.probing_since.get_or_insert(tick);
        }
        let proven = node.proofs.judge(bound, &positions).ok()?;
        Some(ServedRead { proven, positions })
    }

    /// Asserts that an answer has each partition exactly once, meets its bound, and is as fresh as it claims to be.
    fn check_answer(&self, query: &Query, proven: Proven, mut positions: Vec<(u32, Offset)>) {
        let seed = self.seed;
        let bound = &query.route.bound;
        let ticks_before_query = |ticks: usize| query.asked_tick.saturating_sub(ticks);

        positions.sort_unstable();
        assert!(
            (0..).zip(&positions).all(|(expected, (partition, _))| expected == *partition),
            "seed {seed}: a partition is not there once"
        );
        let known_partitions = self.log[ticks_before_query(PARTITION_DISCOVERY_TICKS)].len();
        assert!(positions.len() >= known_partitions, "seed {seed}: it is partial");

        let position_of = |partition: usize| positions.get(partition).map_or(0, |(_, position)| *position);
        let lag_at = |tick: usize| -> u64 {
            self.log[tick].iter().enumerate().map(|(partition, end)| end.saturating_sub(position_of(partition))).sum()
        };
        let to_ticks = |duration: Duration| (duration.as_millis() as u64 / TICK_MS) as usize;
        if let Some(staleness) = bound.staleness {
            assert_eq!(lag_at(ticks_before_query(to_ticks(staleness))), 0, "seed {seed}: stale");
        }
        if let Some(complete_as_of) = proven.complete_as_of {
            assert_eq!(lag_at(to_ticks(complete_as_of - self.start)), 0, "seed {seed}: it lied");
        }
        if let Some(max_lag) = bound.max_lag {
            assert!(lag_at(ticks_before_query(MAX_END_AGE_TICKS)) <= max_lag, "seed {seed}: it lags");
        }
        for &(partition, marked_offset) in &bound.after {
            assert!(position_of(partition as usize) > marked_offset, "seed {seed}: no mark");
        }
    }
}
