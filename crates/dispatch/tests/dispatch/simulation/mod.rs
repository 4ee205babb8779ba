//! The shipped dispatcher, journal and client inbox, under crashes, freezes, lost and late messages,
//! and two nodes that both try to own the shard. One seed decides everything.
//!
//! `WEIRGATE_SEED=N` replays one seed and prints its story. `WEIRGATE_SEEDS=N` runs that many.

mod checker;
mod journal_log;
mod node;
mod progress;
mod reader;

use std::collections::BTreeMap;
use std::panic::catch_unwind;

use fastrand::Rng;
use weirgate_api::{OnFailure, OnLoss, Order};
use weirgate_deadline::Deadline;
use weirgate_dispatch::{Budget, Millis, Selection, Settings, Verb};
use weirgate_journal::FeatureLevel;

use self::checker::Checker;
use self::journal_log::JournalLog;
use self::node::Node;
use self::reader::{Connection, Reader};
use crate::stream::Stream;

const SEEDS: u64 = 3000;
const PROGRESS_SEEDS: u64 = 200;
const STORMY_STEPS: u32 = 900;
const CALM_STEPS: u32 = 30_000;

/// What nodes and readers share.
pub struct World {
    now: Millis,
    random: Rng,
    is_stormy: bool,
    /// Of every hundred records, so many always fail.
    bad_percent: u64,
    is_told: bool,
    settings: Settings,
    budget: Budget,
    stream: Stream,
    journal: JournalLog,
    connections: Vec<Connection>,
    checker: Checker,
    /// How often each kind of thing happened, to show that the simulation reaches it.
    seen: BTreeMap<&'static str, u64>,
}

impl World {
    /// True about once in `times`, and never once the storm is over.
    fn fault(&mut self, times: u32, name: &'static str) -> bool {
        let strikes = self.is_stormy && self.random.u32(..times) == 0;
        if strikes {
            self.note(name, format_args!(""));
        }
        strikes
    }

    fn note(&mut self, name: &'static str, details: std::fmt::Arguments<'_>) {
        *self.seen.entry(name).or_default() += 1;
        if self.is_told {
            println!("{:>7} {name} {details}", self.now);
        }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }
}

struct Simulation {
    world: World,
    nodes: [Node; 2],
    readers: Vec<Reader>,
    keys: u32,
    seeks: bool,
}

impl Simulation {
    fn new(seed: u64, is_told: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut pick = |count: usize| random.usize(..count);
        let settings = Settings {
            order: [Order::Key, Order::Key, Order::Key, Order::Partition, Order::None][pick(5)],
            attempts: [0, 2, 4][pick(3)],
            backoff: [0, 30, 200][pick(3)],
            lease: [600, 1500, 4000][pick(3)],
            on_failure: [OnFailure::Hold, OnFailure::DeadLetter, OnFailure::Skip][pick(3)],
            on_loss: OnLoss::Continue,
            in_flight: [3, 20, 1000][pick(3)],
            paused: false,
            has_ranges: false,
            level: FeatureLevel::LATEST,
        };
        let budget =
            Budget { records: [300, 1500, 1 << 20][pick(3)], keys: [3000, 1 << 20, 1 << 20][pick(3)], errors: 1000 };
        let stream = Stream { offsets_in_a_read: [1, 7, 40][pick(3)], ..Stream::default() };
        let (keys, readers, seeks) = ([2, 6, 40][pick(3)], 1 + pick(3), pick(6) == 0);
        let mut world = World {
            now: 1000,
            random,
            is_stormy: true,
            bad_percent: 0,
            is_told,
            settings,
            budget,
            stream,
            journal: JournalLog::default(),
            connections: Vec::new(),
            checker: Checker::default(),
            seen: BTreeMap::new(),
        };
        world.note("start", format_args!("{settings:?} {budget:?}"));
        let readers = (0..readers).map(|_| Reader::new(&mut world)).collect();
        Self { world, nodes: [Node::new(0), Node::new(1)], readers, keys, seeks }
    }

    fn step(&mut self) {
        let world = &mut self.world;
        world.now += world.random.u64(..20);
        journal_log::land_some(world);
        self.nodes.iter_mut().for_each(|node| node.step(world));
        let owners: Vec<_> = self.nodes.iter().filter_map(Node::address).collect();
        self.readers.iter_mut().for_each(|reader| reader.step(world, &owners));
    }

    fn storm(&mut self) {
        let world = &mut self.world;
        if world.random.u32(..25) == 0 {
            for _ in 0..world.random.u32(..12) {
                // Key 0 is hot.
                let key = world.random.u32(..2 * self.keys).saturating_sub(self.keys);
                let kind = world.random.u32(..20);
                world.stream.records.push((kind > 0).then(|| (kind > 2).then(|| format!("k{key}"))));
            }
        }
        if world.fault(150, "disk fails") || world.random.u32(..10) == 0 {
            world.stream.failure =
                world.stream.failure.is_none().then(|| "failed".into()).filter(|_| world.fault(10, "reads fail"));
        }
        if world.fault(if world.settings.paused { 30 } else { 400 }, "pause or resume") {
            world.settings.paused = !world.settings.paused;
        }
        if world.fault(600, "outage begins") {
            world.checker.outage_ends_at = world.now + 3000;
        }
        let node = &mut self.nodes[world.random.usize(..2)];
        if world.fault(if node.is_down() { 120 } else { 400 }, "claim") {
            node.claim(world);
        }
        if self.nodes.iter().all(Node::is_down) && world.random.u32(..10) == 0 {
            self.nodes[0].claim(world);
        }
        self.operate();
    }

    fn operate(&mut self) {
        let world = &mut self.world;
        let Some(dispatcher) = self.nodes[world.random.usize(..2)].dispatcher() else { return };
        if world.fault(60, "retry or skip") {
            let mut offsets = dispatcher.select(&Selection::All);
            offsets.retain(|_| world.random.bool());
            dispatcher.intervene(world.pick(&[Verb::Retry, Verb::Skip]), offsets);
        }
        if world.fault(100, "a drain ends an outage") {
            dispatcher.end_outage(world.now);
        }
        if world.fault(100, "redrive") {
            let taken = dispatcher.redrive(world.stream.letters(), world.random.usize(1..9), false).unwrap();
            world.checker.redriven.extend(taken);
        }
        if self.seeks && world.fault(200, "seek") {
            world.checker.has_sought = true;
            let bounds = world.stream.bounds();
            dispatcher.seek(world.now, 0, world.random.u64(..=bounds.end), bounds, false);
        }
        if self.seeks && world.settings.order != Order::None && world.fault(300, "change of order") {
            world.checker.has_sought = true;
            world.settings.order = world.pick(&[Order::Key, Order::Partition]);
        }
    }

    /// With no more faults, all but what is held must finish unaided; and the rest once it is retried.
    fn calm(&mut self) {
        (self.world.is_stormy, self.world.stream.failure) = (false, None);
        self.world.settings.paused = false;
        self.nodes[1].crash(&mut self.world);
        for _ in 0..CALM_STEPS {
            if self.nodes[0].is_down() {
                self.nodes[0].claim(&mut self.world);
            }
            self.step();
            let Some(dispatcher) = self.nodes[0].dispatcher() else { continue };
            let (world, status) = (&mut self.world, dispatcher.status(0, 0, 0).partition);
            let (end, progress) = (world.stream.bounds().end, status.progress.unwrap_or_default());
            if progress.lag == 0 && (0..end).all(|offset| world.checker.durable.is_finished(offset)) {
                assert_eq!((progress.held, progress.delayed, progress.running), (0, 0, 0));
                return;
            }
            // A backoff can be minutes long.
            if progress.runnable == 0 && progress.delayed > 0 {
                world.now += 50;
            }
            if status.drained_to >= end || status.condition() == weirgate_api::Condition::KeyBudget {
                // A dead letter that waits to be written again shows as held, and is not for an operator.
                let awaits_burial = progress.held > dispatcher.select(&Selection::All).len() as u64;
                if status.drained_to >= end && progress.redriving == 0 && !awaits_burial {
                    Checker::drained(world, dispatcher);
                }
                dispatcher.intervene(Verb::Retry, dispatcher.select(&Selection::All));
            }
        }
        let status = self.nodes[0].dispatcher().map(|dispatcher| dispatcher.status(self.world.now, 0, 10));
        panic!("the work never ended: {status:?}");
    }

    fn run(seed: u64, is_told: bool) -> BTreeMap<&'static str, u64> {
        let _deadline = Deadline::start();
        let mut simulation = Self::new(seed, is_told);
        for _ in 0..STORMY_STEPS {
            simulation.storm();
            simulation.step();
        }
        simulation.calm();
        simulation.world.seen
    }
}

fn from_environment(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|number| number.parse().unwrap())
}

/// Runs every seed, and checks that each of `to_reach` happened often.
fn run_seeds(test: &str, seeds: u64, run: fn(u64, bool) -> BTreeMap<&'static str, u64>, to_reach: &[&str]) {
    if let Some(seed) = from_environment("WEIRGATE_SEED") {
        run(seed, true);
        return;
    }
    let mut seen = BTreeMap::<_, u64>::new();
    for seed in 0..from_environment("WEIRGATE_SEEDS").unwrap_or(seeds) {
        let Ok(counts) = catch_unwind(|| run(seed, false)) else {
            panic!(
                "seed {seed} failed. To replay it: WEIRGATE_SEED={seed} cargo test -p weirgate-dispatch {test} -- --nocapture"
            );
        };
        counts.into_iter().for_each(|(name, count)| *seen.entry(name).or_default() += count);
    }
    println!("{seen:#?}");
    for name in to_reach {
        assert!(seen.get(name).is_some_and(|count| *count > 100), "the simulation hardly reaches {name:?}");
    }
}

#[test]
fn the_promise_holds_for_every_seed() {
    let to_reach = [
        "fenced",
        "grant of an old owner",
        "report with claims",
        "run alone",
        "run redriven",
        "journal trimmed",
        "lease ran out",
    ];
    run_seeds("the_promise_holds", SEEDS, Simulation::run, &to_reach);
}

#[test]
fn failures_hold_back_no_untried_record() {
    run_seeds("failures_hold_back", PROGRESS_SEEDS, progress::run, &["outage begins", "bad record"]);
}

#[test]
fn a_seed_replays_exactly() {
    (0..20).for_each(|seed| assert_eq!(Simulation::run(seed, false), Simulation::run(seed, false)));
}
