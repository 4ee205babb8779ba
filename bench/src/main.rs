//! Benchmarks that drive a real `weirgate serve` and its peers. Each checks that all the work was done.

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
    /// All benchmarks share one, since Java takes minutes to reach its speed.
    fn broker(&self) -> anyhow::Result<Rc<Broker>> {
        if let Some(broker) = self.broker.get() {
            return Ok(broker.clone());
        }
        let broker = Broker::start()?;
        broker.warm_up(self)?;
        Ok(self.broker.get_or_init(|| broker.into()).clone())
    }

    fn engines(&self) -> impl Iterator<Item = Engine> {
        [Engine::Embedded, Engine::Kafka].into_iter().filter(|engine| self.has(*engine))
    }

    fn has(&self, engine: Engine) -> bool {
        self.engine.is_none_or(|only| only == engine)
    }

    fn count(&self, whole: u64) -> u64 {
        whole.div_ceil(self.shrink)
    }

    fn seconds(&self, whole: u64) -> Duration {
        (Duration::from_secs(whole) / self.shrink as u32).max(Duration::from_millis(500))
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = &Options::parse();
    let report = &mut Report::new(options)?;
    for benchmark in Benchmark::value_variants() {
        match benchmark {
            _ if !options.benchmarks.is_empty() && !options.benchmarks.contains(benchmark) => continue,
            Benchmark::NoOp => groups::no_op::run(options, report).await,
            Benchmark::SlowHandlers => groups::slow_handlers::run(options, report).await,
            Benchmark::HeldKey => groups::held_key::run(options, report).await,
            Benchmark::FailingKeys => groups::failing_keys::run(options, report).await,
            Benchmark::Latency => groups::latency::run(options, report).await,
            Benchmark::Cursors => cursors::run(options, report).await,
            Benchmark::Growth => growth::run(options, report).await,
            Benchmark::TableLookups => tables::lookups::run(options, report).await,
            Benchmark::Failover | Benchmark::Replicas | Benchmark::Costs if !options.has(Engine::Kafka) => continue,
            Benchmark::Failover => groups::failover::run(options, report).await,
            Benchmark::Replicas => tables::replicas::run(options, report).await,
            Benchmark::Costs => costs::run(options, report).await,
            _ if !options.has(Engine::Embedded) => continue,
            Benchmark::SlowWorker => groups::slow_worker::run(options, report).await,
            Benchmark::Pool => groups::pool::run(options, report).await,
            Benchmark::Produce => produce::run(options, report).await,
            Benchmark::TableScans => tables::scans::run(options, report).await,
            Benchmark::TableLatency => tables::latency::run(options, report).await,
            Benchmark::Idle => idle::run(options, report).await,
            Benchmark::Overload => overload::run(options, report).await,
            Benchmark::Soak => soak::run(options, report).await,
        }?;
        report.save(&options.out)?;
        if let Some(broker) = options.broker.get() {
            broker.delete_topics().await?;
        }
    }
    anyhow::ensure!(report.has_figures(), "nothing matched; leave out --engine or --only, or name other benchmarks");
    println!("\n{}\nAll of this is in {}, with a chart.", report.summary(), options.out.join("results.md").display());
    Ok(())
}

/// A name for a stream, a group or a cluster that nothing has had yet.
fn unused_name() -> String {
    static USED: AtomicU64 = AtomicU64::new(0);
    format!("n{}", USED.fetch_add(1, Relaxed))
}
