//! Compares systems that do the same work. They take turns, so that a slow spell of the machine affects all of them.

use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::process::{cpu_seconds, flush_disks};
use crate::Options;
use crate::samples::Samples;

/// The ids of the processes whose CPU time counts for one system.
pub struct Sides {
    pub servers: Vec<u32>,
    pub clients: Vec<u32>,
}

/// How many pieces of work were done, and how long they took.
pub struct Timing {
    pub count: u64,
    pub seconds: f64,
}

impl Timing {
    /// Returns the timing of work that began at `started` and ends now.
    pub fn since(started: Instant, count: u64) -> Self {
        Self { count, seconds: started.elapsed().as_secs_f64() }
    }

    /// Returns the timing of a stream's first `count` records, after checking that none was missed or repeated.
    ///
    /// `offset_sum` adds up each handled record's offset plus one, so it must be the sum of 1 to `count`.
    pub fn checked(offset_sum: u64, count: u64, seconds: f64) -> Result<Self> {
        ensure!(offset_sum == count * (count + 1) / 2, "some record was missed or repeated");
        Ok(Self { count, seconds })
    }

    /// Returns the pieces of work done in a second.
    pub fn rate(&self) -> f64 {
        self.count as f64 / self.seconds
    }
}

/// A comparison of several systems at the same work.
#[derive(Default)]
pub struct Race<'a> {
    contenders: Vec<Contender<'a>>,
}

/// One system in a race.
struct Contender<'a> {
    name: String,
    promise: &'static str,
    sides: Sides,
    /// Does the work once, and times it.
    work: Box<dyn Fn() -> LocalBoxFuture<'a, Result<Timing>> + 'a>,
}

/// What one run of one system measured. The CPU times are for one piece of work.
#[derive(Clone)]
struct RunFigures {
    rate: f64,
    server_cpu_seconds: f64,
    client_cpu_seconds: f64,
}

/// One system's results over all the runs that count. The CPU times are for one piece of work.
pub struct Score {
    pub name: String,
    /// What the system guarantees about the work: its durability, order or freshness.
    pub promise: &'static str,
    /// The pieces of work done in a second.
    pub rate: Samples,
    pub server_cpu_seconds: Samples,
    pub client_cpu_seconds: Samples,
}

/// The results of a race, in the order in which the systems entered it.
pub struct Scores {
    pub all: Vec<Score>,
}

impl<'a> Race<'a> {
    /// Enters a system. `promise` says what it guarantees about the work, and `work` does the work once and times it.
    pub fn enter(
        &mut self,
        name: &str,
        promise: &'static str,
        sides: Sides,
        work: impl AsyncFn() -> Result<Timing> + 'a,
    ) {
        // An async closure's future borrows the closure, so each boxed future keeps the closure alive through an `Rc`.
        let work = Rc::new(work);
        let work = Box::new(move || {
            let work = work.clone();
            async move { work().await }.boxed_local()
        });
        self.contenders.push(Contender { name: name.into(), promise, sides, work });
    }

    /// Runs the systems that `--only` selects in turn, `--runs` times. An extra first round warms them up.
    pub async fn run(mut self, options: &Options) -> Result<Scores> {
        self.contenders.retain(|contender| contender.name.contains(&options.only));
        let mut runs_of_each: Vec<Vec<RunFigures>> = vec![Vec::new(); self.contenders.len()];
        for _ in 0..=options.runs {
            for (contender, runs) in self.contenders.iter().zip(&mut runs_of_each) {
                let figures = contender.run_once().await.with_context(|| contender.name.clone())?;
                runs.push(figures);
            }
        }
        let mut all = Vec::new();
        for (contender, runs) in self.contenders.into_iter().zip(runs_of_each) {
            let after_warm_up = &runs[1..];
            all.push(Score {
                name: contender.name,
                promise: contender.promise,
                rate: Samples::of(after_warm_up, |run| run.rate),
                server_cpu_seconds: Samples::of(after_warm_up, |run| run.server_cpu_seconds),
                client_cpu_seconds: Samples::of(after_warm_up, |run| run.client_cpu_seconds),
            });
        }
        Ok(Scores { all })
    }
}

impl Contender<'_> {
    /// Does the work once. The CPU times cover all of `work`, including any setting up that its timing leaves out.
    async fn run_once(&self) -> Result<RunFigures> {
        flush_disks()?;
        let servers_before = cpu_seconds(&self.sides.servers)?;
        let clients_before = cpu_seconds(&self.sides.clients)?;
        let timing = (self.work)().await?;
        let servers_after = cpu_seconds(&self.sides.servers)?;
        let clients_after = cpu_seconds(&self.sides.clients)?;
        Ok(RunFigures {
            rate: timing.rate(),
            server_cpu_seconds: (servers_after - servers_before) / timing.count as f64,
            client_cpu_seconds: (clients_after - clients_before) / timing.count as f64,
        })
    }
}

impl Scores {
    /// Returns the rate of the system named `ours` divided by that of `theirs`, or `None` if either did not run.
    pub fn ratio(&self, ours: &str, theirs: &str) -> Option<Samples> {
        let rate = |name| self.all.iter().find(|score| score.name == name).map(|score| &score.rate);
        Some(rate(ours)?.divided_by(rate(theirs)?))
    }
}
