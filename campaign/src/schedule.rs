//! Deals rounds of faults until there have been enough, or a promise is broken.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use fastrand::Rng;

use crate::check::{Violation, check};
use crate::faults::{Kind, Round};
use crate::history::{Entry, Event, Job, Outcome, Step};
use crate::load::Load;
use crate::world::World;
use crate::{Options, recovery};

#[derive(Default)]
pub struct Tally {
    faults: BTreeMap<Kind, usize>,
    recoveries: Vec<Duration>,
    failovers: Vec<Duration>,
}

pub async fn run(options: &Options, world: &World, mut random: Rng) -> Result<Vec<Violation>> {
    let (load, mut tally, started) = (Load::start(world, random.fork())?, Tally::default(), Instant::now());
    let has_victims = |kind: &&Kind| {
        !world.brokers.is_empty() || !matches!(kind, Kind::KillBroker | Kind::FreezeBroker | Kind::LostNode)
    };
    let kinds = if options.only.is_empty() { Kind::value_variants() } else { &options.only };
    let kinds: Vec<_> = kinds.iter().filter(has_victims).copied().collect();
    anyhow::ensure!(!kinds.is_empty(), "the embedded log has no brokers; name other faults");
    let (mut deck, mut checked) = (Vec::new(), 0);
    let mut resumed = recovery::heal(Round::begin(world, random.fork())?, world, &load).await?;
    loop {
        let left = options.faults.saturating_sub(tally.faults.values().sum());
        // A check reads all of the history, so checks grow rarer as it grows.
        if left == 0 || !resumed || world.history.len()? > checked + checked / 5 {
            checked = world.history.len()?;
            note_panics(world)?;
            let history = world.history.read(0)?;
            let violations = check(&history);
            if left == 0 || !violations.is_empty() {
                tally.print(&history, started.elapsed());
                return Ok(violations);
            }
        }
        let (mut round, mut inflicted) = (Round::begin(world, random.fork())?, Vec::new());
        for _ in 0..random.usize(1..=4).min(left) {
            // Dealt from a deck, so that a short campaign has every kind too.
            if deck.is_empty() {
                deck.clone_from(&kinds);
                random.shuffle(&mut deck);
            }
            if round.lost_node.is_some() || deck[0] == Kind::LostNode && !inflicted.is_empty() {
                break;
            }
            let kind = deck.remove(0);
            round.pause(0..700).await;
            if round.inflict(kind).await? {
                *tally.faults.entry(kind).or_default() += 1;
                inflicted.push(kind);
            }
        }
        // Within a lease and a takeover, beyond those, or beyond every timeout of a connection.
        let hold = match random.u8(..20) {
            0 => 16_000..22_000,
            1..10 => 4500..7000,
            _ => 100..1500,
        };
        match round.lost_node {
            Some(node) => tally.failovers.push(recovery::work_without(node, world, &load).await),
            None => round.pause(hold).await,
        }
        let healed = Instant::now();
        resumed = recovery::heal(round, world, &load).await?;
        tally.recoveries.push(healed.elapsed());
        eprintln!("{:5.0?}  {inflicted:?}: all at work {:.1?} later", started.elapsed(), healed.elapsed());
    }
}

fn note_panics(world: &World) -> Result<()> {
    for host in world.hosts() {
        let log = std::fs::read(&host.log)?;
        if let Some(line) = String::from_utf8_lossy(&log).lines().find(|line| line.contains("panicked at")) {
            world.history.broke(format!("{}: {line}", host.name));
        }
    }
    Ok(())
}

impl Tally {
    fn print(mut self, history: &[Entry], time: Duration) {
        let mut counts = BTreeMap::<_, usize>::new();
        for entry in history {
            let (name, count) = match &entry.event {
                Event::Wrote(ids, Outcome::Acknowledged(_)) => ("records acknowledged", ids.clone().count()),
                Event::Wrote(ids, Outcome::Refused(_)) => ("records refused", ids.clone().count()),
                Event::Ran(_, Step::Start) => ("runs", 1),
                Event::Job(Job::Queued(ids)) => ("jobs", ids.clone().count()),
                Event::Job(Job::Stilled) => ("seeks", 1),
                Event::Job(Job::Drained) => ("drains", 1),
                Event::Probed(ids) => ("probes", ids.clone().count()),
                Event::Cursor { .. } => ("cursor calls", 1),
                Event::Answer(_) => ("answers", 1),
                _ => continue,
            };
            *counts.entry(name).or_default() += count;
        }
        let (faults, rounds) = (self.faults.values().sum::<usize>(), self.recoveries.len());
        println!("{faults} faults in {rounds} rounds and {time:.0?}: {:?}\nchecked: {counts:?}", self.faults);
        if let Some(longest) = self.failovers.iter().max() {
            println!("all at work without a lost node after: {longest:.1?} at most");
        }
        self.recoveries.sort();
        if let Some(longest) = self.recoveries.last() {
            println!(
                "all at work again after: {:.1?} at the median, {longest:.1?} at most",
                self.recoveries[rounds / 2]
            );
        }
    }
}
