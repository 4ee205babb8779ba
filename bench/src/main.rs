//! Benchmarks that drive a real `weirgate serve`, and its *peers*, which are other systems that do the same work.
//!
//! Each benchmark is a module with a `run` function, and checks that all of its work was really done.

mod costs;
mod cursors;
mod groups;
mod growth;
mod idle;
mod load;
mod overload;
mod produce;
mod report;
mod rig;
mod samples;
mod soak;
mod tables;

use std::cell::OnceCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use clap::{Parser, ValueEnum};

use self::report::Report;
use self::rig::Broker;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SHORTEST_SCALED_TIME: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    NoOp,
    SlowHandlers,
    HeldKey,
    FailingKeys,
    SlowWorker,
    Latency,
    Pool,
    Cursors,
    Produce,
    TableScans,
    TableFormats,
    TableLookups,
    TableLatency,
    Idle,
    Failover,
    Replicas,
    Growth,
    Costs,
    Overload,
    Soak,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Engine {
    Embedded,
    Kafka,
}

#[derive(Parser)]
pub struct Options {
    /// All of them, if none is named
    benchmarks: Vec<Benchmark>,
    /// Leave out what runs on the other engine
    #[arg(long)]
    engine: Option<Engine>,
    /// Where systems take turns, run only those whose names have this text
    #[arg(long, default_value = "")]
    only: String,
    /// Divide the amount of work by this, up to 1000. Small runs mostly time their own start, and miss their aims
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=1000))]
    shrink: u64,
    /// Each figure is the median of this many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    runs: u64,
    /// The folder for results.md and chart.svg
    #[arg(long)]
    out: PathBuf,
    #[arg(skip)]
    broker: OnceCell<Rc<Broker>>,
}

impl Options {
    /// Returns the Kafka broker, which is started and warmed up at the first call.
    ///
    /// All benchmarks share one broker, because Java takes minutes to reach its full speed.
    fn broker(&self) -> anyhow::Result<Rc<Broker>> {
        if let Some(broker) = self.broker.get() {
            return Ok(broker.clone());
        }
        let broker = Broker::start()?;
        broker.warm_up(self)?;
        Ok(self.broker.get_or_init(|| broker.into()).clone())
    }

    /// Returns the engines that `--engine` allows.
    fn engines(&self) -> impl Iterator<Item = Engine> {
        [Engine::Embedded, Engine::Kafka].into_iter().filter(|engine| self.allows_engine(*engine))
    }

    fn allows_engine(&self, engine: Engine) -> bool {
        self.engine.is_none_or(|only| only == engine)
    }

    /// Returns true if the benchmark was asked for, and can run on an engine that `--engine` allows.
    fn selects(&self, benchmark: Benchmark) -> bool {
        let is_asked_for = self.benchmarks.is_empty() || self.benchmarks.contains(&benchmark);
        is_asked_for && benchmark.required_engine().is_none_or(|engine| self.allows_engine(engine))
    }

    /// Divides an amount of work by `--shrink`, rounding up.
    fn scaled_count(&self, full_count: u64) -> u64 {
        full_count.div_ceil(self.shrink)
    }

    /// Divides a time by `--shrink`, but never to less than [`SHORTEST_SCALED_TIME`].
    fn scaled_seconds(&self, full_seconds: u64) -> Duration {
        (Duration::from_secs(full_seconds) / self.shrink as u32).max(SHORTEST_SCALED_TIME)
    }
}

impl Benchmark {
    /// Returns the only engine that this benchmark runs on, or `None` if it runs on both.
    fn required_engine(self) -> Option<Engine> {
        match self {
            Self::NoOp
            | Self::SlowHandlers
            | Self::HeldKey
            | Self::FailingKeys
            | Self::Latency
            | Self::Cursors
            | Self::Growth
            | Self::TableLookups => None,
            Self::Failover | Self::Replicas | Self::Costs => Some(Engine::Kafka),
            Self::SlowWorker
            | Self::Pool
            | Self::Produce
            | Self::TableScans
            | Self::TableFormats
            | Self::TableLatency
            | Self::Idle
            | Self::Overload
            | Self::Soak => Some(Engine::Embedded),
        }
    }

    async fn run(self, options: &Options, report: &mut Report) -> anyhow::Result<()> {
        match self {
            Self::NoOp => groups::no_op::run(options, report).await,
            Self::SlowHandlers => groups::slow_handlers::run(options, report).await,
            Self::HeldKey => groups::held_key::run(options, report).await,
            Self::FailingKeys => groups::failing_keys::run(options, report).await,
            Self::SlowWorker => groups::slow_worker::run(options, report).await,
            Self::Latency => groups::latency::run(options, report).await,
            Self::Pool => groups::pool::run(options, report).await,
            Self::Cursors => cursors::run(options, report).await,
            Self::Produce => produce::run(options, report).await,
            Self::TableScans => tables::scans::run(options, report).await,
            Self::TableFormats => tables::formats::run(options, report).await,
            Self::TableLookups => tables::lookups::run(options, report).await,
            Self::TableLatency => tables::latency::run(options, report).await,
            Self::Idle => idle::run(options, report).await,
            Self::Failover => groups::failover::run(options, report).await,
            Self::Replicas => tables::replicas::run(options, report).await,
            Self::Growth => growth::run(options, report).await,
            Self::Costs => costs::run(options, report).await,
            Self::Overload => overload::run(options, report).await,
            Self::Soak => soak::run(options, report).await,
        }
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let mut report = Report::new(&options)?;
    for &benchmark in Benchmark::value_variants() {
        if !options.selects(benchmark) {
            continue;
        }
        benchmark.run(&options, &mut report).await?;
        report.save(&options.out)?;
        if let Some(broker) = options.broker.get() {
            broker.delete_topics().await?;
        }
    }
    anyhow::ensure!(report.has_figures(), "nothing matched; leave out --engine or --only, or name other benchmarks");
    println!("\n{}\nAll of this is in {}, with a chart.", report.summary(), options.out.join("results.md").display());
    Ok(())
}

/// Returns a name for a stream, a group or a cluster that this process has not used yet.
fn unused_name() -> String {
    static NAMES_USED: AtomicU64 = AtomicU64::new(0);
    format!("n{}", NAMES_USED.fetch_add(1, Relaxed))
}
