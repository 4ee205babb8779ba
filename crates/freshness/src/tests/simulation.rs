//! Nodes place, read, report, prove and route, while they are added, removed, killed, frozen and cut off. A checker that
//! knows the log at every moment judges each answer.

use std::collections::BTreeMap;

use fastrand::Rng;
use weirgate_ids::{NodeId, TableId};

use super::*;

const TICK: u64 = 50;
const TICKS: usize = 700;
const WAIT: usize = 200;
/// As in a real node: a replica's longest wait in one round, and how long a silent node is waited for or counts as alive.
const TURN: usize = 20;
const SILENCE: usize = 40;
const DEATH: usize = 80;
const TABLE: TableId = TableId(7);

/// A partition's position and last known end, once it has loaded.
type Lane = Option<(u64, (u64, Instant))>;

#[derive(Default)]
struct Node {
    name: String,
    is_dead: bool,
    is_leaving: bool,
    frozen_until: usize,
    no_log_until: usize,
    no_peers_until: usize,
    last_beat: usize,
    lanes: BTreeMap<u32, Lane>,
    probing_since: Option<usize>,
    proofs: Proofs,
    reports: Reports,
}

struct Query {
    router: usize,
    asked: usize,
    route: Route,
    round: Option<Round>,
}

struct Round {
    began: usize,
    asks: Vec<Ask>,
    outcomes: Vec<Option<ReadOutcome>>,
    positions: Vec<(u32, u64)>,
}

struct World {
    seed: u64,
    random: Rng,
    start: Instant,
    /// The partitions' ends at each tick so far.
    log: Vec<Vec<u64>>,
    nodes: Vec<Node>,
    replicas: u32,
    is_whole: bool,
    answered: usize,
    refused: usize,
}

impl World {
    fn tick(&self) -> usize {
        self.log.len() - 1
    }

    fn at(&self, tick: usize) -> Instant {
        self.start + ms(TICK * tick as u64)
    }

    /// Nodes find a new partition a while after it is made.
    fn known_partitions(&self) -> u32 {
        self.log[self.tick().saturating_sub(10)].len() as u32
    }

    fn runs(&self, node: usize) -> bool {
        !self.nodes[node].is_dead && self.nodes[node].frozen_until <= self.tick()
    }

    fn has_log(&self, node: usize) -> bool {
        self.runs(node) && self.nodes[node].no_log_until <= self.tick()
    }

    fn reaches(&self, from: usize, to: usize) -> bool {
        self.runs(to) && (from == to || [from, to].iter().all(|node| self.nodes[*node].no_peers_until <= self.tick()))
    }

    fn placed(&self, slice: u32) -> Vec<NodeId> {
        let is_host = |(_, node): &(NodeId, &Node)| node.last_beat + DEATH > self.tick() && !node.is_leaving;
        let hosts: Vec<_> =
            (0..).map(NodeId).zip(&self.nodes).filter(is_host).map(|(id, node)| (id, &*node.name)).collect();
        place(TABLE, if self.is_whole { 0 } else { slice }, self.replicas, &hosts)
    }

    fn add_node(&mut self) {
        self.nodes.push(Node { name: format!("n{}", self.random.u64(..)), last_beat: self.tick(), ..Node::default() });
    }

    fn write(&mut self, may_grow: bool) {
        let mut ends = self.log[self.tick()].clone();
        ends.extend((may_grow && self.random.u16(..400) == 0).then_some(0));
        ends.iter_mut().for_each(|end| *end += self.random.u64(..4));
        self.log.push(ends);
    }

    fn strike(&mut self) {
        let (until, at) = (self.tick() + self.random.usize(10..150), self.random.usize(..self.nodes.len()));
        match self.random.u8(..8) {
            0 | 1 => self.add_node(),
            2 => self.nodes[at].is_leaving = true,
            3 => self.nodes[at].is_dead = true,
            4 => self.nodes[at].frozen_until = until,
            5 => self.nodes[at].no_log_until = until,
            6 => self.nodes[at].no_peers_until = until,
            _ => self.replicas = self.random.u32(1..4),
        }
    }

    fn keep_replicas(&mut self, at: usize) {
        let (tick, now) = (self.tick(), self.at(self.tick()));
        let statuses = self.nodes[at].reports.statuses(TABLE, now);
        let mut replaced = Vec::new();
        for partition in 0..self.known_partitions() {
            let (placed, lanes) = (self.placed(partition), &mut self.nodes[at].lanes);
            let position = lanes.get(&partition).copied().flatten().map(|(position, _)| position);
            if placed.contains(&NodeId(at as u64)) {
                lanes.entry(partition).or_default();
            } else if !placed.is_empty() && placed.iter().all(|heir| is_replaced(&statuses, partition, position, *heir))
            {
                replaced.push(partition);
            }
        }
        let (has_log, node) = (self.has_log(at), &mut self.nodes[at]);
        if !self.is_whole || node.lanes.keys().all(|partition| replaced.contains(partition)) {
            node.lanes.retain(|partition, _| !replaced.contains(partition));
        }
        node.is_dead |= node.is_leaving && node.lanes.is_empty();
        if !has_log {
            return;
        }
        node.last_beat = tick;
        for (partition, lane) in &mut node.lanes {
            let end = self.log[tick][*partition as usize];
            match lane {
                Some((position, _)) if self.random.u8(..4) > 0 => *lane = Some((end.min(*position + 60), (end, now))),
                None if self.random.u8(..10) == 0 => *lane = Some((self.random.u64(..=end), (end, now))),
                _ => {}
            }
            node.proofs.handle_end(*partition, end);
        }
        if let Some(noted) = node.probing_since.take_if(|noted| *noted < tick && self.random.bool()) {
            // The reply is of any moment after the call, and the count may be of an earlier one than the ends.
            let [count, ends] = [noted + 1, self.random.usize(noted + 1..=tick)].map(|tick| &self.log[tick]);
            let end = |partition: &u32| {
                Some(End { partition: *partition, offset: *ends.get(*partition as usize)?, uncommitted: 0 })
            };
            let (noted_at, ends) = (self.start + ms(TICK * noted as u64), node.lanes.keys().filter_map(end).collect());
            node.proofs.handle_probe(Probe { noted_at, partitions: count.len() as u32, ends });
        }
    }

    fn report(&mut self, from: usize) {
        let progress = |(partition, lane): (&u32, &Lane)| PartitionProgress {
            partition: *partition,
            position: lane.map(|(position, _)| position),
            end: lane.map(|(_, end)| end),
            ..PartitionProgress::default()
        };
        let (partitions, now) = (Vec::from_iter(self.nodes[from].lanes.iter().map(progress)), self.at(self.tick()));
        for to in 0..self.nodes.len() {
            if self.nodes[from].last_beat + DEATH <= self.tick() {
                self.nodes[to].reports.forget(NodeId(from as u64));
            } else if self.runs(from) && self.reaches(from, to) && self.random.bool() {
                self.nodes[to].reports.hear(NodeId(from as u64), now, [(TABLE, partitions.clone())]);
            }
        }
    }

    fn new_query(&mut self, router: usize) -> Query {
        let (asked, random) = (self.tick(), &mut self.random);
        let marked = &self.log[asked.saturating_sub(random.usize(..5))];
        let partition = random.usize(..marked.len());
        let bound = Bound {
            asked_at: self.start + ms(TICK * asked as u64),
            staleness: random.bool().then(|| ms(TICK * 10 * random.u64(..3))),
            max_lag: (random.u8(..3) == 0).then(|| random.u64(10..40)),
            after: Vec::from_iter(
                marked[partition].checked_sub(1).filter(|_| random.bool()).map(|at| (partition as u32, at)),
            ),
        };
        let deadline = bound.asked_at + ms(TICK * WAIT as u64);
        Query { router, asked, route: Route::new(bound, deadline, self.is_whole, NodeId(random.u64(..8))), round: None }
    }

    /// `None` while it is not fresh enough.
    fn serve(&mut self, ask: &Ask, bound: &Bound) -> Option<(Proven, Vec<(u32, u64)>)> {
        let (tick, now) = (self.tick(), self.at(self.tick()));
        let node = &mut self.nodes[ask.node.0 as usize];
        let position = |partition: &u32| Some((*partition, (*node.lanes.get(partition)?)?.0));
        let positions = ask.partitions.iter().map(position).collect::<Option<Vec<_>>>()?;
        if node.proofs.wants_probe(bound, &ask.partitions, now) {
            node.probing_since.get_or_insert(tick);
        }
        Some((node.proofs.judge(bound, &positions).ok()?, positions))
    }

    /// False once it has ended.
    fn go_on(&mut self, query: &mut Query) -> bool {
        let (tick, now) = (self.tick(), self.at(self.tick()));
        if !self.runs(query.router) {
            return !self.nodes[query.router].is_dead;
        }
        let Some(round) = &mut query.round else {
            let statuses = self.nodes[query.router].reports.statuses(TABLE, now);
            match query.route.next(now, self.known_partitions(), &statuses, |slice| self.placed(slice)) {
                Step::Ask(asks) => {
                    query.round =
                        Some(Round { began: tick, outcomes: vec![None; asks.len()], asks, positions: Vec::new() })
                }
                Step::Unplaced(_) if now < query.route.deadline => {}
                // One whose router was frozen has had no time.
                _ => self.refused += usize::from(self.nodes[query.router].frozen_until <= query.asked),
            }
            return query.round.is_some() || now < query.route.deadline;
        };
        for (ask, outcome) in round.asks.iter().zip(&mut round.outcomes).filter(|(_, outcome)| outcome.is_none()) {
            if !self.reaches(query.router, ask.node.0 as usize) {
                *outcome = (tick >= round.began + SILENCE).then_some(ReadOutcome::Failed);
            } else if let Some((proven, positions)) = self.serve(ask, &query.route.bound) {
                *outcome = Some(ReadOutcome::Served(proven, positions.len() as u32));
                round.positions.extend(positions);
            } else {
                *outcome = (tick >= round.began + TURN).then_some(ReadOutcome::Refused);
            }
        }
        let Some(outcomes) = round.outcomes.iter().copied().collect::<Option<Vec<_>>>() else { return true };
        let (verdict, positions) = (query.route.judge(&round.asks, &outcomes), std::mem::take(&mut round.positions));
        query.round = None;
        verdict.map(|proven| self.check(query, proven, positions)).is_err()
    }

    fn check(&mut self, query: &Query, proven: Proven, mut positions: Vec<(u32, u64)>) {
        let (seed, bound) = (self.seed, &query.route.bound);
        positions.sort_unstable();
        assert!(
            (0..).zip(&positions).all(|(at, (partition, _))| at == *partition),
            "seed {seed}: a partition is not there once"
        );
        assert!(positions.len() >= self.log[query.asked.saturating_sub(10)].len(), "seed {seed}: it is partial");
        let at = |partition: usize| positions.get(partition).map_or(0, |(_, position)| *position);
        let lag_at = |tick: usize| -> u64 {
            self.log[tick].iter().enumerate().map(|(partition, end)| end.saturating_sub(at(partition))).sum()
        };
        let ticks = |time: Duration| (time.as_millis() as u64 / TICK) as usize;
        assert!(
            bound.staleness.is_none_or(|age| lag_at(query.asked.saturating_sub(ticks(age))) == 0),
            "seed {seed}: stale"
        );
        assert!(proven.complete_as_of.is_none_or(|time| lag_at(ticks(time - self.start)) == 0), "seed {seed}: it lied");
        // An end may be a second old.
        assert!(
            bound.max_lag.is_none_or(|most| lag_at(query.asked.saturating_sub(20)) <= most),
            "seed {seed}: it lags"
        );
        assert!(
            bound.after.iter().all(|(partition, offset)| at(*partition as usize) > *offset),
            "seed {seed}: no mark"
        );
        self.answered += 1;
    }
}

/// Gives how many queries were answered, and how many refused.
fn run(seed: u64, replicas: u32, may_grow: bool, mut upset: impl FnMut(&mut World)) -> (usize, usize) {
    let mut random = Rng::with_seed(seed);
    let (log, is_whole, start) = (vec![vec![0; random.usize(1..5)]], random.bool(), Instant::now());
    let mut world = World { seed, random, start, log, nodes: Vec::new(), replicas, is_whole, answered: 0, refused: 0 };
    (0..3).for_each(|_| world.add_node());
    let mut queries = Vec::new();
    while world.tick() < TICKS || !queries.is_empty() {
        world.write(may_grow);
        for node in 0..world.nodes.len() {
            if world.runs(node) {
                world.keep_replicas(node);
            }
            world.report(node);
        }
        if (100..TICKS).contains(&world.tick()) {
            upset(&mut world);
            let router = world.random.usize(..world.nodes.len());
            queries.extend(world.runs(router).then(|| world.new_query(router)));
        }
        queries.retain_mut(|query| world.go_on(query));
        assert!(world.tick() < TICKS + 10 * WAIT, "seed {seed}: a query never ends");
    }
    (world.answered, world.refused)
}

fn seeds() -> std::ops::Range<u64> {
    let number = |name| std::env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    number("WEIRGATE_SEED").map_or(0..number("WEIRGATE_SEEDS").unwrap_or(100), |seed| seed..seed + 1)
}

#[test]
fn under_any_faults_no_answer_is_stale_or_partial() {
    let upset = |world: &mut World| {
        if world.random.u8(..50) == 0 {
            world.strike();
        }
    };
    let counts = seeds().map(|seed| run(seed, 1 + seed as u32 % 3, true, upset));
    let (answered, refused) = counts.fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1));
    assert!(answered > 10 * refused, "{answered} were answered, and {refused} refused");
}

#[test]
fn with_two_replicas_the_loss_of_one_node_fails_no_query() {
    for seed in seeds() {
        let upset = |world: &mut World| match (world.tick(), seed % 3) {
            (200, 0) => world.nodes[0].is_dead = true,
            (200, 1) => world.nodes[0].frozen_until = 450,
            (200, _) => world.nodes[0].no_log_until = 450,
            _ => {}
        };
        let (answered, refused) = run(seed, 2, true, upset);
        assert!(answered > 300 && refused == 0, "seed {seed}: {refused} were refused");
    }
}

#[test]
fn while_nodes_come_and_go_some_replica_always_serves() {
    for seed in seeds() {
        let upset = |world: &mut World| {
            let served =
                |partition| world.nodes.iter().any(|node| node.lanes.get(&partition).is_some_and(Option::is_some));
            assert!((0..world.known_partitions()).all(served) || world.tick() < 200, "seed {seed}");
            match world.tick() {
                200 | 400 => world.add_node(),
                300 | 500 => world.nodes[seed as usize % 3].is_leaving = true,
                _ => {}
            }
        };
        assert_eq!(run(seed, 1, false, upset).1, 0, "seed {seed}");
    }
}
