//! Measures what a node, and its partitions, cost while nothing happens.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::report::{Aim, Report, Samples, format_number};
use crate::rig::{Http, Server};
use crate::{Engine, Options, load};

const PARTITIONS: u64 = 10_000;
/// Before it goes idle, the stream gets this many records for each of its partitions.
const RECORDS_PER_PARTITION: u64 = 10;
const IDLE_SECONDS: u64 = 20;
const CONCURRENCY: usize = 64;

/// What one run measured of a node that has no data.
struct EmptyNode {
    first_start_ms: f64,
    second_start_ms: f64,
    peak_mib: f64,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    report_empty_node(options, report).await?;
    report_idle_partitions(options, report).await
}

async fn report_empty_node(options: &Options, report: &mut Report) -> Result<()> {
    let mut runs = Vec::new();
    for _ in 0..=3 * options.runs {
        runs.push(measure_empty_node(options).await?);
    }
    let after_warm_up = &runs[1..];
    let first_start = Samples::of(after_warm_up, |run| run.first_start_ms);
    let second_start = Samples::of(after_warm_up, |run| run.second_start_ms);
    let memory = Samples::of(after_warm_up, |run| run.peak_mib);
    report.start_table("An idle node", &["", ""]);
    report.add_row("from its start until it is ready, in a new folder", [first_start.show(" ms")]);
    report.add_row("in the same folder again", [second_start.show(" ms")]);
    report.add_row("its peak memory", [memory.show(" MiB")]);
    report.add_aim("an idle node: ready", first_start, " ms", Aim::AtMost(100.0));
    report.add_aim("an idle node: memory", memory, " MiB", Aim::AtMost(30.0));
    Ok(())
}

/// Starts a node in a new folder, kills it, and starts it again in the same folder.
async fn measure_empty_node(options: &Options) -> Result<EmptyNode> {
    let started = Instant::now();
    let mut server = Server::start(options, Engine::Embedded)?;
    let first_start_ms = ms_until_ready(&server, started).await?;
    server.kill();
    let started = Instant::now();
    server.start_again()?;
    let second_start_ms = ms_until_ready(&server, started).await?;
    tokio::time::sleep(options.scaled_seconds(1)).await;
    Ok(EmptyNode { first_start_ms, second_start_ms, peak_mib: server.peak_mib()? })
}

/// Asks the node whether it is ready, and returns the time from `started` until it said so.
async fn ms_until_ready(server: &Server, started: Instant) -> Result<f64> {
    Http::connect(server.address()).await?.call("GET /readyz", "").await?;
    Ok(1e3 * started.elapsed().as_secs_f64())
}

/// Measures a node whose many partitions have retention, a group that has finished them, and a connected reader.
async fn report_idle_partitions(options: &Options, report: &mut Report) -> Result<()> {
    let server = Server::start(options, Engine::Embedded)?;
    let partitions = options.scaled_count(PARTITIONS);
    let time = options.scaled_seconds(IDLE_SECONDS);
    server.run(&format!("stream create s --partitions {partitions} --retention interest --max-age 7d"))?;
    let client = server.client()?;
    let records = (0..RECORDS_PER_PARTITION * partitions).map(|number| load::record(number.to_string().into()));
    client.produce("s", records).await?;
    client.group("s", "g").drain(CONCURRENCY, async |_| {}).await?;

    let cpu_percent = tokio::select! {
        cpu_percent = idle_cpu_percent(&server, time) => cpu_percent?,
        ended = client.group("s", "g").work(CONCURRENCY, async |_| {}) => anyhow::bail!("the reader ended: {ended:?}"),
    };
    let title =
        format!("{partitions} partitions that have been worked, with retention and a reader, idle for {time:.0?}");
    report.start_table(&title, &["", ""]);
    report.add_row("the node's CPU", [format!("{cpu_percent:.2}% of a core")]);
    report.add_row("its open files and sockets", [server.open_files()?.to_string()]);
    report.add_row("its peak memory, while they were worked", [format_number(server.peak_mib()?) + " MiB"]);
    Ok(())
}

/// Lets the node settle, and then returns the percentage of a core that it uses over `time`.
async fn idle_cpu_percent(server: &Server, time: Duration) -> Result<f64> {
    tokio::time::sleep(time * 3 / 2).await;
    let before = server.cpu_seconds()?;
    tokio::time::sleep(time).await;
    Ok(100.0 * (server.cpu_seconds()? - before) / time.as_secs_f64())
}
