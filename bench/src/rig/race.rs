//! Systems that do the same work take turns, so that a slow spell of the machine falls on all of them.

use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::process::{cpu_seconds, flush_disks};
use crate::Options;
use crate::samples::Samples;

/// The processes that serve, and those that call them.
pub type Sides = [Vec<u32>; 2];

pub struct Done {
    pub count: u64,
    pub seconds: f64,
}

impl Done {
    pub fn since(started: Instant, count: u64) -> Self {
        Self { count, seconds: started.elapsed().as_secs_f64() }
    }

    /// `sum` is that of each handled record's offset plus one.
    pub fn if_whole(sum: u64, count: u64, seconds: f64) -> Result<Self> {
        ensure!(sum == count * (count + 1) / 2, "some record was missed or repeated");
        Ok(Self { count, seconds })
    }

    pub fn rate(&self) -> f64 {
        self.count as f64 / self.seconds
    }
}

struct Runner<'a> {
    name: String,
    promise: &'static str,
    sides: Sides,
    work: Box<dyn Fn() -> LocalBoxFuture<'a, Result<Done>> + 'a>,
}

#[derive(Default)]
pub struct Race<'a>(Vec<Runner<'a>>);

pub struct Score {
    pub name: String,
    /// What it guarantees of the work: its durability, order or freshness.
    pub promise: &'static str,
    pub rate: Samples,
    /// Seconds for each piece of work, on each side.
    pub cpu: [Samples; 2],
}

pub struct Scores(pub Vec<Score>);

impl<'a> Race<'a> {
    pub fn enter(
        &mut self,
        name: &str,
        promise: &'static str,
        sides: Sides,
        work: impl AsyncFn() -> Result<Done> + 'a,
    ) {
        let work = Rc::new(work);
        let work = Box::new(move || {
            let work = work.clone();
            async move { work().await }.boxed_local()
        });
        self.0.push(Runner { name: name.into(), promise, sides, work });
    }

    /// A first round warms them up, and does not count.
    pub async fn run(mut self, options: &Options) -> Result<Scores> {
        self.0.retain(|runner| runner.name.contains(&options.only));
        let mut runs = vec![Vec::new(); self.0.len()];
        for _ in 0..=options.runs {
            for (runner, runs) in self.0.iter().zip(&mut runs) {
                runs.push(runner.run().await.with_context(|| runner.name.clone())?);
            }
        }
        let score = |(Runner { name, promise, .. }, runs): (Runner<'_>, Vec<_>)| {
            let [rate, servers, client] = Samples::of_each(&runs[1..]);
            Score { name, promise, rate, cpu: [servers, client] }
        };
        Ok(Scores(self.0.into_iter().zip(runs).map(score).collect()))
    }
}

impl Runner<'_> {
    async fn run(&self) -> Result<[f64; 3]> {
        flush_disks()?;
        let [servers, client] = &self.sides;
        let (before, done) = ([cpu_seconds(servers)?, cpu_seconds(client)?], (self.work)().await?);
        let each = |seconds| seconds / done.count as f64;
        Ok([done.rate(), each(cpu_seconds(servers)? - before[0]), each(cpu_seconds(client)? - before[1])])
    }
}

impl Scores {
    /// The first one's rate over the second's, if both ran.
    pub fn ratio(&self, ours: &str, theirs: &str) -> Option<Samples> {
        let rate = |name| self.0.iter().find(|score| score.name == name).map(|score| &score.rate);
        Some(rate(ours)?.over(rate(theirs)?))
    }
}
