//! Measures the costs on Kafka that grow with the size of a cluster, rather than with its records.
//!
//! The manual uses them to estimate what a large cluster would cost.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::groups::CONCURRENCY;
use crate::load::ORDER_COLUMNS;
use crate::report::{Report, format_number};
use crate::rig::process::cpu_seconds;
use crate::rig::{Broker, Cluster, Server};
use crate::{Engine, Options, load, unused_name};

const COMMITS: u64 = 10_000;
const PARTITIONS: u64 = 1000;
/// A steady state is measured for this long.
const MEASURED_SECONDS: u64 = 10;

/// The CPU time of all the nodes together, and of the broker beyond what it uses when idle.
struct CpuSeconds {
    nodes: f64,
    broker: f64,
}

/// The cost of one partition whose group gets a record a second.
struct TrickleCost {
    cpu_each_second: CpuSeconds,
    memory_kib: f64,
}

/// The cost of one partition of an idle table, for one second.
struct IdleTableCost {
    cpu: CpuSeconds,
    bytes_between_nodes: f64,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let broker = &options.broker()?;
    let partitions = options.scaled_count(PARTITIONS) as u32;
    report.start_table("Costs on Kafka", &["", "nodes' CPU", "broker's CPU", "also"]);

    let commit = measure_commit(options, broker).await?;
    add_cost(report, "a commit that nothing shares, with its call", &commit, String::new());

    let trickle = measure_trickle(options, broker, partitions).await?;
    let name = format!("a second of one of {partitions} partitions, whose group gets a record a second");
    add_cost(report, &name, &trickle.cpu_each_second, format_number(trickle.memory_kib) + " KiB of memory");

    for nodes in [2, 4] {
        broker.delete_topics().await?;
        let table = measure_idle_table(options, broker, nodes, partitions).await?;
        let name = format!("a second of one of an idle table's {partitions} partitions, on {nodes} nodes");
        add_cost(report, &name, &table.cpu, format_number(table.bytes_between_nodes) + " bytes of reports");
    }
    Ok(())
}

fn add_cost(report: &mut Report, name: &str, cpu: &CpuSeconds, other_cost: String) {
    let as_micros = |seconds: f64| format_number(1e6 * seconds) + " µs";
    report.add_row(name, [as_micros(cpu.nodes), as_micros(cpu.broker), other_cost]);
}

/// Measures the CPU time that some nodes and their broker spend on a piece of work.
struct CpuMeter<'a> {
    nodes: &'a [Server],
    broker: &'a Broker,
    /// The share of a core that the broker uses when it has nothing to do. It is left out of every measurement.
    broker_idle_share: f64,
}

impl<'a> CpuMeter<'a> {
    /// Lets the broker settle, and measures what it uses when idle. That grows with the number of its partitions, so
    /// call this after creating the stream.
    async fn calibrate(options: &Options, nodes: &'a [Server], broker: &'a Broker) -> Result<Self> {
        let time = options.scaled_seconds(MEASURED_SECONDS) / 2;
        tokio::time::sleep(time).await;
        let before = cpu_seconds(&[broker.pid])?;
        tokio::time::sleep(time).await;
        let broker_idle_share = (cpu_seconds(&[broker.pid])? - before) / time.as_secs_f64();
        Ok(Self { nodes, broker, broker_idle_share })
    }

    /// Runs `work`, which consists of this many pieces, and returns the CPU time for one piece.
    async fn measure(&self, pieces: f64, work: impl Future<Output = Result<()>>) -> Result<CpuSeconds> {
        let started = Instant::now();
        let before = self.read(started)?;
        work.await?;
        let after = self.read(started)?;
        Ok(CpuSeconds { nodes: (after.nodes - before.nodes) / pieces, broker: (after.broker - before.broker) / pieces })
    }

    /// Returns the CPU time used so far, less what the broker would have used by idling since `started`.
    fn read(&self, started: Instant) -> Result<CpuSeconds> {
        let broker = cpu_seconds(&[self.broker.pid])? - self.broker_idle_share * started.elapsed().as_secs_f64();
        let nodes = self.nodes.iter().map(Server::cpu_seconds).sum::<Result<f64>>()?;
        Ok(CpuSeconds { nodes, broker })
    }
}

/// Measures one commit that no other call shares, by setting a cursor with one call at a time.
async fn measure_commit(options: &Options, broker: &Broker) -> Result<CpuSeconds> {
    let node = Server::start(options, Engine::Kafka)?;
    let commits = options.scaled_count(COMMITS);
    let client = node.client()?;
    let stream = load::create_stream(&client, load::records(2 * commits)).await?;
    let cursor = client.cursor(&stream, "c");
    let set_in_turn = async |offsets: std::ops::Range<u64>| {
        for offset in offsets {
            ensure!(cursor.set(offset).await? == offset, "a cursor did not move");
        }
        anyhow::Ok(())
    };
    let meter = CpuMeter::calibrate(options, std::slice::from_ref(&node), broker).await?;
    // The first half of the commits is a warm-up.
    set_in_turn(0..commits).await?;
    meter.measure(commits as f64, set_in_turn(commits..2 * commits)).await
}

/// Measures a group whose partitions each get one record a second.
///
/// Each record is then fetched, granted, acked and committed by itself, which is the most that a record can cost.
async fn measure_trickle(options: &Options, broker: &Broker, partitions: u32) -> Result<TrickleCost> {
    let node = Server::start(options, Engine::Kafka)?;
    let stream = unused_name();
    let handled = Cell::new(0_u32);
    let client = node.client()?;
    let writer = broker.writer()?;
    let seconds = options.scaled_count(MEASURED_SECONDS) as u32;
    let records = seconds * partitions;
    client.create_stream(&stream, partitions).await?;
    let meter = CpuMeter::calibrate(options, std::slice::from_ref(&node), broker).await?;
    let peak_mib_before = node.peak_mib()?;
    let write_and_await_handlers = async || {
        let started = Instant::now();
        let wanted = handled.get() + records;
        for number in 0..records {
            let due = started + Duration::from_secs(number.into()) / partitions;
            tokio::time::sleep_until(due.into()).await;
            writer.send(&stream, number % partitions, b"key", &[b'x'; load::VALUE_BYTES])?;
        }
        while handled.get() < wanted {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        anyhow::Ok(())
    };
    let measuring = async {
        // The first pass is a warm-up.
        write_and_await_handlers().await?;
        meter.measure(records.into(), write_and_await_handlers()).await
    };
    let working = client.group(&stream, "g").from("start").work(CONCURRENCY, async |_| handled.set(handled.get() + 1));
    let cpu_each_second = tokio::select! {
        cpu = measuring => cpu?,
        ended = working => return Err(ended.err().context("the reader ended")?.into()),
    };
    let memory_kib = 1024.0 * (node.peak_mib()? - peak_mib_before) / f64::from(partitions);
    Ok(TrickleCost { cpu_each_second, memory_kib })
}

/// Measures a table that gets no records.
///
/// No read brings the partitions' ends then, so each replica asks Kafka for them, and reports to every other node.
async fn measure_idle_table(options: &Options, broker: &Broker, nodes: u16, partitions: u32) -> Result<IdleTableCost> {
    let cluster = Cluster::start(broker, nodes)?;
    let stream = unused_name();
    let time = options.scaled_seconds(MEASURED_SECONDS);
    cluster.nodes[0].client()?.create_stream(&stream, partitions).await?;
    let meter = CpuMeter::calibrate(options, &cluster.nodes, broker).await?;
    cluster.nodes[0].run_with(&format!("table create t --stream {stream} --columns"), ORDER_COLUMNS)?;
    cluster.nodes[0].run_with("sql --wait 5m", "SELECT count(*) FROM t")?;
    tokio::time::sleep(time / 2).await;
    let partition_seconds = f64::from(partitions) * time.as_secs_f64();
    let bytes_before = cluster.bytes_between_nodes();
    let wait = async {
        tokio::time::sleep(time).await;
        Ok(())
    };
    let cpu = meter.measure(partition_seconds, wait).await?;
    let bytes_between_nodes = (cluster.bytes_between_nodes() - bytes_before) as f64 / partition_seconds;
    Ok(IdleTableCost { cpu, bytes_between_nodes })
}
