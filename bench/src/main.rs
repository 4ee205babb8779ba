//! Benchmarks that drive a real `weirgate serve` through the Rust client. Each checks that all the work was done.

mod cursors;
mod held_key;
mod http;
mod idle;
mod kafka;
mod load;
mod no_op;
mod pool;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../crates/weirgate/tests/e2e/harness/proxy.rs"]
mod proxy;
mod server;
mod slow_handlers;
mod table_replicas;
mod table_rows;
mod table_scans;

use clap::{Parser, ValueEnum};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    NoOp,
    SlowHandlers,
    HeldKey,
    Cursors,
    Pool,
    Idle,
    TableScans,
    TableLatency,
    TableLookups,
    KafkaNoOp,
    KafkaHeldKey,
    KafkaFailover,
    KafkaReplicas,
}

#[derive(Parser)]
pub struct Options {
    /// All of them, if none is named
    benchmarks: Vec<Benchmark>,
    /// Divide the number of records by this
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=1000))]
    shrink: u64,
    /// Each figure is the median of this many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    runs: u64,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let wants = |benchmark| options.benchmarks.is_empty() || options.benchmarks.contains(&benchmark);
    if wants(Benchmark::NoOp) {
        no_op::run(&options).await?;
    }
    if wants(Benchmark::SlowHandlers) {
        slow_handlers::run(&options).await?;
    }
    if wants(Benchmark::HeldKey) {
        held_key::run(&options).await?;
    }
    if wants(Benchmark::Cursors) {
        cursors::run(&options).await?;
    }
    if wants(Benchmark::Pool) {
        pool::run(&options).await?;
    }
    if wants(Benchmark::Idle) {
        idle::run(&options).await?;
    }
    if wants(Benchmark::TableScans) {
        table_scans::run(&options).await?;
    }
    if wants(Benchmark::TableLatency) {
        table_rows::latency(&options).await?;
    }
    if wants(Benchmark::TableLookups) {
        table_rows::lookups(&options).await?;
    }
    if wants(Benchmark::KafkaNoOp) {
        kafka::no_op(&options).await?;
    }
    if wants(Benchmark::KafkaHeldKey) {
        kafka::held_key(&options).await?;
    }
    if wants(Benchmark::KafkaFailover) {
        kafka::failover(&options).await?;
    }
    if wants(Benchmark::KafkaReplicas) {
        table_replicas::run(&options).await?;
    }
    Ok(())
}

fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    let mut figures: Vec<_> = figures.into_iter().collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// The median, the 99th percentile and the greatest.
fn spread(mut figures: Vec<f64>) -> [f64; 3] {
    figures.sort_by(f64::total_cmp);
    [figures.len() / 2, figures.len() * 99 / 100, figures.len() - 1].map(|at| figures[at])
}
