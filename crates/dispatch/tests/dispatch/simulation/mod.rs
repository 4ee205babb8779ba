//! Simulates the real dispatcher, journal and client inbox under crashes, freezes, lost and late messages, and two
//! nodes that both try to own the shard. One seed decides everything.
//!
//! Each run has a *storm*, in which records arrive and faults strike, and then a *calm*, in which all work must end.
//! `checker.rs` checks the promises all along.
//!
//! `WEIRGATE_SEED=N` replays one seed and prints its events. `WEIRGATE_SEEDS=N` runs that many seeds.

mod checker;
mod journal_log;
mod node;
mod progress;
mod reader;

use std::collections::BTreeMap;
use std::panic::catch_unwind;

use fastrand::Rng;
use weirgate_api::{Condition, OnFailure, OnLoss, Order};
use weirgate_deadline::Deadline;
use weirgate_dispatch::{Budget, Millis, Selection, Settings, Verb};
use weirgate_journal::FeatureLevel;

use self::checker::Checker;
use self::journal_log::JournalLog;
use self::node::Node;
use self::reader::{Connection, Reader};
use crate::stream::{OffsetContent, Stream};

const SEEDS: u64 = 3000;
const PROGRESS_SEEDS: u64 = 200;
const STORMY_STEPS: u32 = 900;
/// A run fails if its work has not ended after this many steps of calm.
const MAX_CALM_STEPS: u32 = 30_000;
/// How long an outage of the readers' handlers lasts.
const OUTAGE_MS: Millis = 3000;
/// Each event that a test is meant to reach must happen more often than this, over all its seeds.
const MIN_EVENT_COUNT: u64 = 100;

/// How often each kind of event has happened. It shows that the simulation reaches the cases that it is meant to.
type EventCounts = BTreeMap<&'static str, u64>;

/// Says whether a run prints its events.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Verbosity {
    Quiet,
    PrintEvents,
}

/// All that the nodes and the readers share: the clock, the source of chance, the logs and the network.
pub struct World {
    now: Millis,
    random: Rng,
    /// Whether faults can strike.
    is_stormy: bool,
    /// Of every hundred records, this many always fail.
    bad_percent: u64,
    verbosity: Verbosity,
    settings: Settings,
    budget: Budget,
    stream: Stream,
    journal: JournalLog,
    connections: Vec<Connection>,
    checker: Checker,
    event_counts: EventCounts,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl World {
    /// Returns true about once in `times` calls.
    fn one_in(&mut self, times: u32) -> bool {
        self.random.u32(..times) == 0
    }

    /// Decides whether the fault `name` strikes now, and notes it if so. It strikes about once in `times` calls, and
    /// never after the storm.
    fn fault(&mut self, times: u32, name: &'static str) -> bool {
        let strikes = self.is_stormy && self.one_in(times);
        if strikes {
            self.note(name);
        }
        strikes
    }

    /// Counts an event, and prints it if the run is being replayed.
    fn note(&mut self, name: &'static str) {
        self.note_with(name, format_args!(""));
    }

    /// Does as [`Self::note`] does, and prints `details` after the name.
    fn note_with(&mut self, name: &'static str, details: std::fmt::Arguments<'_>) {
        *self.event_counts.entry(name).or_default() += 1;
        if self.verbosity == Verbosity::PrintEvents {
            println!("{:>7} {name} {details}", self.now);
        }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        pick(&mut self.random, choices)
    }
}

struct Simulation {
    world: World,
    nodes: [Node; 2],
    readers: Vec<Reader>,
    /// How many different keys the records have.
    key_count: u32,
    /// Whether the operator may seek and change the order in this run. Both switch off some checks.
    may_seek: bool,
}

impl Simulation {
    /// Sets up a run whose settings, budgets and readers are chosen by `seed`. Both nodes are down.
    fn new(seed: u64, verbosity: Verbosity) -> Self {
        let mut random = Rng::with_seed(seed);
        let settings = Settings {
            order: pick(&mut random, &[Order::Key, Order::Key, Order::Key, Order::Partition, Order::None]),
            attempts: pick(&mut random, &[0, 2, 4]),
            backoff: pick(&mut random, &[0, 30, 200]),
            lease: pick(&mut random, &[600, 1500, 4000]),
            on_failure: pick(&mut random, &[OnFailure::Hold, OnFailure::DeadLetter, OnFailure::Skip]),
            on_loss: OnLoss::Continue,
            in_flight: pick(&mut random, &[3, 20, 1000]),
            paused: false,
            has_ranges: false,
            level: FeatureLevel::LATEST,
        };
        let budget = Budget {
            records: pick(&mut random, &[300, 1500, 1 << 20]),
            keys: pick(&mut random, &[3000, 1 << 20, 1 << 20]),
            errors: 1000,
        };
        let stream = Stream { offsets_per_read: pick(&mut random, &[1, 7, 40]), ..Stream::default() };
        let key_count = pick(&mut random, &[2, 6, 40]);
        let reader_count = 1 + random.usize(..3);
        let may_seek = random.usize(..6) == 0;
        let mut world = World {
            now: 1000,
            random,
            is_stormy: true,
            bad_percent: 0,
            verbosity,
            settings,
            budget,
            stream,
            journal: JournalLog::default(),
            connections: Vec::new(),
            checker: Checker::default(),
            event_counts: EventCounts::new(),
        };
        world.note_with("start", format_args!("{settings:?} {budget:?}"));
        let readers = (0..reader_count).map(|_| Reader::new(&mut world)).collect();
        Self { world, nodes: [Node::new(0), Node::new(1)], readers, key_count, may_seek }
    }

    /// Lets a few milliseconds pass, and gives the journal, each node and each reader a turn.
    fn step(&mut self) {
        let world = &mut self.world;
        world.now += world.random.u64(..20);
        journal_log::land_some(world);
        for node in &mut self.nodes {
            node.step(world);
        }
        let owners: Vec<_> = self.nodes.iter().filter_map(Node::address).collect();
        for reader in &mut self.readers {
            reader.step(world, &owners);
        }
    }

    /// Runs the outside events of one step of the storm: new records, faults, claims and an operator's commands.
    fn storm(&mut self) {
        if self.world.one_in(25) {
            self.append_records();
        }
        let world = &mut self.world;
        // Each time that the disk's state is chosen again, a disk that was failing recovers.
        let is_disk_chosen_again = world.fault(150, "disk fails") || world.one_in(10);
        if is_disk_chosen_again {
            let begins_to_fail = world.stream.failure.is_none() && world.fault(10, "reads fail");
            world.stream.failure = begins_to_fail.then(|| "failed".into());
        }
        if world.fault(if world.settings.paused { 30 } else { 400 }, "pause or resume") {
            world.settings.paused = !world.settings.paused;
        }
        if world.fault(600, "outage begins") {
            world.checker.outage_ends_at = world.now + OUTAGE_MS;
        }
        let node = &mut self.nodes[world.random.usize(..2)];
        if world.fault(if node.is_down() { 120 } else { 400 }, "claim") {
            node.claim(world);
        }
        if self.nodes.iter().all(Node::is_down) && world.one_in(10) {
            self.nodes[0].claim(world);
        }
        self.operate();
    }

    /// Appends a few records, among which some have no key and some are gaps.
    fn append_records(&mut self) {
        let world = &mut self.world;
        for _ in 0..world.random.u32(..12) {
            // Key 0 is hot: it gets about half of the keyed records.
            let key = world.random.u32(..2 * self.key_count).saturating_sub(self.key_count);
            let content = match world.random.u32(..20) {
                0 => OffsetContent::Gap,
                1 | 2 => OffsetContent::Keyless,
                _ => OffsetContent::Keyed(format!("k{key}")),
            };
            world.stream.contents.push(content);
        }
    }

    /// Now and then gives an operator's command to a node that owns the shard, or thinks that it does.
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
            let limit = world.random.usize(1..9);
            let taken = dispatcher.redrive(world.stream.dead_letters_to_redrive(), limit, false).unwrap();
            world.checker.redriven.extend(taken);
        }
        if self.may_seek && world.fault(200, "seek") {
            world.checker.has_sought = true;
            let bounds = world.stream.bounds();
            dispatcher.seek(world.now, 0, world.random.u64(..=bounds.end), bounds, false);
        }
        if self.may_seek && world.settings.order != Order::None && world.fault(300, "change of order") {
            world.checker.has_sought = true;
            world.settings.order = world.pick(&[Order::Key, Order::Partition]);
        }
    }

    /// Ends the faults, and runs one node until all records are finished. All but the held records must finish by
    /// themselves, and those must finish once an operator retries them.
    fn calm(&mut self) {
        self.world.is_stormy = false;
        self.world.stream.failure = None;
        self.world.settings.paused = false;
        self.nodes[1].crash(&mut self.world);
        for _ in 0..MAX_CALM_STEPS {
            if self.nodes[0].is_down() {
                self.nodes[0].claim(&mut self.world);
            }
            self.step();
            let Some(dispatcher) = self.nodes[0].dispatcher() else { continue };
            let world = &mut self.world;
            let status = dispatcher.status(0, 0, 0).partition;
            let progress = status.progress.unwrap_or_default();
            let end = world.stream.bounds().end;
            if progress.lag == 0 && (0..end).all(|offset| world.checker.durable.is_finished(offset)) {
                assert_eq!((progress.held, progress.delayed, progress.running), (0, 0, 0));
                return;
            }
            // A backoff can be minutes long, so let time pass faster while there is nothing else to do.
            if progress.runnable == 0 && progress.delayed > 0 {
                world.now += 50;
            }
            let is_drained = status.drained_to >= end;
            if is_drained || status.condition() == Condition::KeyBudget {
                // A record whose dead letter waits to be written again shows as held, but an operator cannot select it.
                let awaits_dead_letter = progress.held > dispatcher.select(&Selection::All).len() as u64;
                if is_drained && progress.redriving == 0 && !awaits_dead_letter {
                    Checker::check_drained(world, dispatcher);
                }
                dispatcher.intervene(Verb::Retry, dispatcher.select(&Selection::All));
            }
        }
        let status = self.nodes[0].dispatcher().map(|dispatcher| dispatcher.status(self.world.now, 0, 10));
        panic!("the work never ended: {status:?}");
    }

    /// Runs one seed through its storm and its calm.
    fn run(seed: u64, verbosity: Verbosity) -> EventCounts {
        let _deadline = Deadline::start();
        let mut simulation = Self::new(seed, verbosity);
        for _ in 0..STORMY_STEPS {
            simulation.storm();
            simulation.step();
        }
        simulation.calm();
        simulation.world.event_counts
    }
}

fn from_environment(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|number| number.parse().unwrap())
}

/// Calls `run` with every seed, and checks that each event in `to_reach` happened often. `test` is the name by which
/// a seed that fails can be replayed.
fn run_seeds(test: &str, seeds: u64, run: fn(u64, Verbosity) -> EventCounts, to_reach: &[&str]) {
    if let Some(seed) = from_environment("WEIRGATE_SEED") {
        run(seed, Verbosity::PrintEvents);
        return;
    }
    let mut totals = EventCounts::new();
    for seed in 0..from_environment("WEIRGATE_SEEDS").unwrap_or(seeds) {
        let Ok(counts) = catch_unwind(|| run(seed, Verbosity::Quiet)) else {
            panic!(
                "seed {seed} failed. To replay it: WEIRGATE_SEED={seed} cargo test -p weirgate-dispatch {test} -- \
                 --nocapture"
            );
        };
        for (name, count) in counts {
            *totals.entry(name).or_default() += count;
        }
    }
    println!("{totals:#?}");
    for name in to_reach {
        let is_reached = totals.get(*name).is_some_and(|count| *count > MIN_EVENT_COUNT);
        assert!(is_reached, "the simulation hardly reaches {name:?}");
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
    for seed in 0..20 {
        assert_eq!(Simulation::run(seed, Verbosity::Quiet), Simulation::run(seed, Verbosity::Quiet));
    }
}
