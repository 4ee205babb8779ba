//! Runs rounds of faults until enough have been injected, or the checker finds a broken promise.
//!
//! The schedule follows from the seed. To add, remove or reorder a random draw here changes what every seed gives.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use fastrand::Rng;

use crate::check::{Violation, check};
use crate::faults::{FaultKind, Round};
use crate::history::{Entry, Event, JobEvent, RunStep, WriteOutcome};
use crate::load::Load;
use crate::world::World;
use crate::{Options, recovery};

const MAX_FAULTS_IN_A_ROUND: usize = 4;
const PAUSE_BEFORE_A_FAULT_MS: Range<u64> = 0..700;
/// Faults that last this long end before a lease runs out or a node is taken over.
const SHORT_FAULTS_MS: Range<u64> = 100..1500;
/// Faults that last this long outlast a lease and a takeover.
const MEDIUM_FAULTS_MS: Range<u64> = 4500..7000;
/// Faults that last this long outlast every timeout of a connection.
const LONG_FAULTS_MS: Range<u64> = 16_000..22_000;

/// Runs the campaign in a world that has started, and prints a summary. Returns the violations that were found.
pub async fn run(options: &Options, world: &World, mut random: Rng) -> Result<Vec<Violation>> {
    let load = Load::start(world, random.fork())?;
    let started = Instant::now();
    let deck = Deck { kinds: allowed_kinds(options, world)?, undealt: Vec::new() };
    let mut scheduler = Scheduler { world, load: &load, random, deck, tally: Tally::default(), started };
    // Healing a round that has no faults waits until everything works for the first time.
    let empty_round = Round::begin(world, scheduler.random.fork())?;
    let mut has_recovered = recovery::heal(empty_round, world, &load).await?;
    let mut checked_bytes = 0;
    loop {
        let faults_left = options.faults.saturating_sub(scheduler.tally.total_faults());
        // A check reads the whole history, so one is normally due only when the history has grown by a fifth.
        let next_check_bytes = checked_bytes + checked_bytes / 5;
        if faults_left == 0 || !has_recovered || world.history.size_bytes()? > next_check_bytes {
            checked_bytes = world.history.size_bytes()?;
            note_panics(world)?;
            let history = world.history.read(0)?;
            let violations = check(&history);
            if faults_left == 0 || !violations.is_empty() {
                scheduler.tally.print(&history, started.elapsed());
                return Ok(violations);
            }
        }
        has_recovered = scheduler.run_round(faults_left).await?;
    }
}

/// Returns the kinds of fault that the options ask for, without those that this world has no victims for.
fn allowed_kinds(options: &Options, world: &World) -> Result<Vec<FaultKind>> {
    let mut kinds = if options.only.is_empty() { FaultKind::value_variants().to_vec() } else { options.only.clone() };
    if world.brokers.is_empty() {
        kinds.retain(|kind| !kind.needs_kafka());
    }
    anyhow::ensure!(!kinds.is_empty(), "the embedded log has no brokers; name other faults");
    Ok(kinds)
}

/// Deals the kinds of fault like cards from a shuffled deck, so that even a short campaign has every kind.
struct Deck {
    kinds: Vec<FaultKind>,
    /// The kinds that are left from the last shuffle. The first is dealt next.
    undealt: Vec<FaultKind>,
}

impl Deck {
    /// Returns the next kind without dealing it. If all have been dealt, it first shuffles them again.
    fn peek(&mut self, random: &mut Rng) -> FaultKind {
        if self.undealt.is_empty() {
            self.undealt.clone_from(&self.kinds);
            random.shuffle(&mut self.undealt);
        }
        self.undealt[0]
    }

    /// Removes the kind that `peek` returned.
    fn advance(&mut self) {
        self.undealt.remove(0);
    }
}

struct Scheduler<'a> {
    world: &'a World,
    load: &'a Load,
    random: Rng,
    deck: Deck,
    tally: Tally,
    started: Instant,
}

impl Scheduler<'_> {
    /// Injects some faults, lets them last for a while, and ends them. Returns true if work then resumed in time.
    async fn run_round(&mut self, faults_left: usize) -> Result<bool> {
        let mut round = Round::begin(self.world, self.random.fork())?;
        let injected = self.inject_faults(&mut round, faults_left).await?;
        let duration_ms = self.pick_duration_ms();
        if let Some(node) = round.lost_node {
            let failover_time = recovery::wait_for_failover(node, self.world, self.load).await;
            self.tally.failover_times.push(failover_time);
        } else {
            round.pause(duration_ms).await;
        }
        let healed = Instant::now();
        let has_recovered = recovery::heal(round, self.world, self.load).await?;
        self.tally.recovery_times.push(healed.elapsed());
        eprintln!("{:5.0?}  {injected:?}: all at work {:.1?} later", self.started.elapsed(), healed.elapsed());
        Ok(has_recovered)
    }

    /// Injects the next few faults from the deck. Returns the kinds of those that found a victim.
    async fn inject_faults(&mut self, round: &mut Round<'_>, faults_left: usize) -> Result<Vec<FaultKind>> {
        let count = self.random.usize(1..=MAX_FAULTS_IN_A_ROUND).min(faults_left);
        let mut injected = Vec::new();
        for _ in 0..count {
            let kind = self.deck.peek(&mut self.random);
            // A lost node gets a round of its own: no fault comes after it, and it comes after no fault.
            let needs_new_round = kind == FaultKind::LostNode && !injected.is_empty();
            if round.lost_node.is_some() || needs_new_round {
                break;
            }
            self.deck.advance();
            round.pause(PAUSE_BEFORE_A_FAULT_MS).await;
            let had_victim = round.inject(kind).await?;
            if had_victim {
                *self.tally.faults.entry(kind).or_default() += 1;
                injected.push(kind);
            }
        }
        Ok(injected)
    }

    /// Picks the range for how long a round's faults last. Of 20 rounds, 1 is long, 9 are medium and 10 are short.
    fn pick_duration_ms(&mut self) -> Range<u64> {
        match self.random.u8(..20) {
            0 => LONG_FAULTS_MS,
            1..10 => MEDIUM_FAULTS_MS,
            _ => SHORT_FAULTS_MS,
        }
    }
}

/// Notes a failure in the history for each host whose log has a panic.
fn note_panics(world: &World) -> Result<()> {
    for host in world.hosts() {
        let log = std::fs::read(&host.log)?;
        if let Some(line) = String::from_utf8_lossy(&log).lines().find(|line| line.contains("panicked at")) {
            world.history.note_failure(format!("{}: {line}", host.name));
        }
    }
    Ok(())
}

/// The figures for a campaign's summary.
#[derive(Default)]
struct Tally {
    /// How many faults of each kind have been injected.
    faults: BTreeMap<FaultKind, usize>,
    /// How long work took to resume after each round.
    recovery_times: Vec<Duration>,
    /// How long calls took to work again after each loss of a node.
    failover_times: Vec<Duration>,
}

impl Tally {
    fn total_faults(&self) -> usize {
        self.faults.values().sum()
    }

    fn print(&mut self, history: &[Entry], time: Duration) {
        let faults = self.total_faults();
        let rounds = self.recovery_times.len();
        let counts = count_work(history);
        println!("{faults} faults in {rounds} rounds and {time:.0?}: {:?}\nchecked: {counts:?}", self.faults);
        if let Some(longest) = self.failover_times.iter().max() {
            println!("all at work without a lost node after: {longest:.1?} at most");
        }
        self.recovery_times.sort();
        if let Some(longest) = self.recovery_times.last() {
            let median = self.recovery_times[rounds / 2];
            println!("all at work again after: {median:.1?} at the median, {longest:.1?} at most");
        }
    }
}

/// Counts each kind of work in the history, under the name that the summary gives it.
fn count_work(history: &[Entry]) -> BTreeMap<&'static str, usize> {
    let mut counts: BTreeMap<&'static str, usize> = BTreeMap::new();
    for entry in history {
        let (name, count) = match &entry.event {
            Event::Wrote(ids, WriteOutcome::Acknowledged(_)) => ("records acknowledged", ids.clone().count()),
            Event::Wrote(ids, WriteOutcome::Refused(_)) => ("records refused", ids.clone().count()),
            Event::Ran(_, RunStep::Start) => ("runs", 1),
            Event::Job(JobEvent::Queued(ids)) => ("jobs", ids.clone().count()),
            Event::Job(JobEvent::Stilled) => ("seeks", 1),
            Event::Job(JobEvent::Drained) => ("drains", 1),
            Event::Probed(ids) => ("probes", ids.clone().count()),
            Event::Cursor { .. } => ("cursor calls", 1),
            Event::Answer(_) => ("answers", 1),
            _ => continue,
        };
        *counts.entry(name).or_default() += count;
    }
    counts
}
