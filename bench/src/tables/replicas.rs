//! Measures tables on three nodes: how soon the nodes know of each other's progress, what they ask of Kafka, and what
//! they send each other.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::time::{sleep, sleep_until};
use weirgate_client::Client;

use super::lookup_finds_order;
use crate::Options;
use crate::load::{ORDER_COLUMNS, keyed_order};
use crate::report::{Report, format_number, percentiles};
use crate::rig::{Broker, Cluster, Http};

const NODES: usize = 3;
const PARTITIONS: u32 = 12;
// Together, these three make 20,000 records a second for 20 seconds.
const RECORDS_PER_WRITE: u64 = 200;
const WRITE_INTERVAL_MS: u64 = 10;
const WRITES: u64 = 2000;
const CONCURRENT_QUERIES: u64 = 1000;
/// The table whose queries' traffic is counted has this many rows.
const LARGE_TABLE_ROWS: u64 = 5_000_000;
const BYTES_IN_A_MIB: f64 = 1024.0 * 1024.0;

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let broker = options.broker()?;
    measure_report_delay(options, report, &broker).await?;
    measure_shared_end_calls(options, report, &broker).await?;
    measure_lookups_while_sealing(options, report, &broker).await?;
    measure_query_traffic(options, report, &broker).await
}

/// Starts three nodes, and creates `stream` and a table `t` of it. `flags` are extra flags for `table create`.
async fn start_cluster(broker: &Broker, stream: &str, flags: &str) -> Result<Cluster> {
    let cluster = Cluster::start(broker, NODES as u16)?;
    cluster.nodes[0].client()?.create_stream(stream, PARTITIONS).await?;
    cluster.nodes[0].run_with(&format!("table create t --stream {stream} {flags} --columns"), ORDER_COLUMNS)?;
    Ok(cluster)
}

/// Formats the median, the 99th percentile and the longest of these times.
fn format_percentiles(times_ms: Vec<f64>) -> [String; 3] {
    percentiles(times_ms, [50.0, 99.0, 100.0]).map(|time_ms| format_number(time_ms) + " ms")
}

/// A write that the first node does not yet know all the other nodes' replicas to have.
struct PendingWrite {
    acked: Instant,
    mark: Vec<LastOffset>,
}

/// One part of a write's mark: the last offset that the write has in a partition.
struct LastOffset {
    partition: u64,
    offset: u64,
}

impl LastOffset {
    /// Parses `stream:partition:offset`.
    fn parse(part: &str) -> Option<Self> {
        let partition = part.split(':').nth(1)?.parse().ok()?;
        let offset = part.rsplit(':').next()?.parse().ok()?;
        Some(Self { partition, offset })
    }

    /// Returns true if each of the partition's replicas, apart from the first node's, has reported passing the offset.
    fn is_on_other_nodes(&self, replicas: &[Value]) -> bool {
        replicas
            .iter()
            .filter(|replica| replica["node"] != "n0")
            .filter(|replica| replica["partition"].as_u64().unwrap_or(0) == self.partition)
            .all(|replica| replica["lag"].is_u64() && replica["position"].as_u64() > Some(self.offset))
    }
}

/// Measures the time from a write's ack until the first node knows that the other nodes' replicas have the write.
async fn measure_report_delay(options: &Options, report: &mut Report, broker: &Broker) -> Result<()> {
    let cluster = start_cluster(broker, "lag", "--replicas 2").await?;
    let client = cluster.nodes[0].client()?;
    let mut http = Http::connect(cluster.nodes[0].address()).await?;
    let pending = RefCell::new(VecDeque::new());
    let mut waits_ms = Vec::new();
    let end_calls = tokio::select! {
        end_calls = write_steadily(options, &cluster, &client, &pending) => end_calls?,
        failed = watch_replicas(&mut http, &pending, &mut waits_ms) => return failed,
    };
    let [median, p99, worst] = format_percentiles(waits_ms);
    let title = "From a write's ack until a node knows that the other nodes' replicas have it";
    report.start_table(title, &["", "median", "p99", "worst", "calls for the topic's ends"]);
    report.add_row("at 20,000 records a second", [median, p99, worst, end_calls.to_string()]);
    Ok(())
}

/// Writes at a steady rate, adds each write after the warm-up to `pending`, and then waits until none is pending.
/// Returns how many calls for ends the nodes made to Kafka during those writes.
async fn write_steadily(
    options: &Options,
    cluster: &Cluster,
    client: &Client,
    pending: &RefCell<VecDeque<PendingWrite>>,
) -> Result<u64> {
    let started = tokio::time::Instant::now();
    let warm_up_writes = options.scaled_count(300);
    let mut end_calls_in_warm_up = 0;
    for write in 0..warm_up_writes + options.scaled_count(WRITES) {
        sleep_until(started + Duration::from_millis(WRITE_INTERVAL_MS * write)).await;
        let ids = write * RECORDS_PER_WRITE..(write + 1) * RECORDS_PER_WRITE;
        let produced = client.produce("lag", ids.map(keyed_order)).await?;
        if write < warm_up_writes {
            end_calls_in_warm_up = cluster.end_calls();
        } else {
            let acked = Instant::now();
            let mark = produced.mark.split(',').filter_map(LastOffset::parse).collect();
            pending.borrow_mut().push_back(PendingWrite { acked, mark });
        }
    }
    let end_calls = cluster.end_calls() - end_calls_in_warm_up;
    while !pending.borrow().is_empty() {
        sleep(Duration::from_millis(10)).await;
    }
    Ok(end_calls)
}

/// Keeps asking the first node what it knows of the replicas. Removes each write that they all have from `pending`, and
/// adds the time since its ack to `waits_ms`. Returns only if a call fails.
async fn watch_replicas(
    http: &mut Http,
    pending: &RefCell<VecDeque<PendingWrite>>,
    waits_ms: &mut Vec<f64>,
) -> Result<()> {
    loop {
        let body = http.call("POST /weirgate.v1.Tables/ListReplicas", r#"{"table":"t"}"#).await?;
        let answer: Value = serde_json::from_str(body)?;
        let replicas = answer["replicas"].as_array().context("no replicas")?;
        let has_arrived = |write: &mut PendingWrite| write.mark.iter().all(|last| last.is_on_other_nodes(replicas));
        while let Some(write) = pending.borrow_mut().pop_front_if(has_arrived) {
            waits_ms.push(1e3 * write.acked.elapsed().as_secs_f64());
        }
        sleep(Duration::from_millis(5)).await;
    }
}

/// Measures how well concurrent queries that allow no staleness share their calls to Kafka for the partitions' ends.
async fn measure_shared_end_calls(options: &Options, report: &mut Report, broker: &Broker) -> Result<()> {
    const ROWS: u64 = 1000;
    let cluster = start_cluster(broker, "calls", "--replicas 2").await?;
    cluster.nodes[0].client()?.produce("calls", (0..ROWS).map(keyed_order)).await?;
    cluster.nodes[0].run_with("sql", "SELECT count(*) FROM t")?;
    let callers = options.scaled_count(CONCURRENT_QUERIES) as usize;
    let connecting = (0..callers).map(|caller| Http::connect(cluster.nodes[caller % NODES].address()));
    let mut connections = try_join_all(connecting).await?;

    let end_calls_before = cluster.end_calls();
    let started = Instant::now();
    let queries =
        connections.iter_mut().map(|http| http.sql(json!({"sql": "SELECT count(*) FROM t", "staleness": "0s"})));
    let answers = try_join_all(queries).await?;
    ensure!(answers.iter().all(|rows| *rows == [[ROWS]]), "a count is wrong");
    let took = format_number(started.elapsed().as_secs_f64()) + " s";
    let end_calls = cluster.end_calls() - end_calls_before;

    let columns = ["", "took", "calls for ends", "the most in flight from one node"];
    report.start_table("Queries with a staleness of `0s`", &columns);
    let cells = [took, end_calls.to_string(), cluster.most_end_calls_in_flight().to_string()];
    report.add_row(&format!("{} at once", answers.len()), cells);
    Ok(())
}

/// Measures the time from a write's ack until a lookup has its row, first with segments too large to fill, and then
/// with segments that are sealed all the time.
async fn measure_lookups_while_sealing(options: &Options, report: &mut Report, broker: &Broker) -> Result<()> {
    let records_per_write = RECORDS_PER_WRITE / 5;
    let records_a_second = records_per_write * 1000 / WRITE_INTERVAL_MS;
    let warm_up_writes = options.scaled_count(200);
    let title = format!(
        "From a write's ack to its row in a lookup, with three replicas and {records_a_second} records a second"
    );
    report.start_table(&title, &["", "segments", "median", "p99", "worst"]);
    for (name, segment_rows) in [("with no sealing", 1_000_000), ("sealing", options.scaled_count(2000))] {
        let stream = format!("seal{segment_rows}");
        let flags = format!("--upsert --replicas 3 --segment-rows {segment_rows}");
        let cluster = start_cluster(broker, &stream, &flags).await?;
        let client = cluster.nodes[0].client()?;
        let started = tokio::time::Instant::now();
        let mut writes = Vec::new();
        for write in 0..warm_up_writes + options.scaled_count(WRITES) {
            sleep_until(started + Duration::from_millis(WRITE_INTERVAL_MS * write)).await;
            let ids = write * records_per_write..(write + 1) * records_per_write;
            let address = cluster.nodes[write as usize % NODES].address().to_owned();
            // Each write is a task of its own, so that a stall delays no later write, which would hide the stall.
            writes.push(tokio::spawn(write_and_look_up(client.clone(), stream.clone(), ids, address)));
        }
        let counted = try_join_all(writes).await?.into_iter().skip(warm_up_writes as usize);
        let [median, p99, worst] = format_percentiles(counted.collect::<Result<_>>()?);
        let segments = cluster.nodes[0].run("table show t")?[0]["segments"].to_string();
        report.add_row(name, [segments, median, p99, worst]);
    }
    Ok(())
}

/// Writes the orders with these ids, and looks the first of them up on the node at `address`.
/// Returns the milliseconds from the write's ack until the lookup's answer.
async fn write_and_look_up(client: Client, stream: String, ids: Range<u64>, address: String) -> Result<f64> {
    let first_id = ids.start;
    let mut http = Http::connect(&address).await?;
    client.produce(&stream, ids.map(keyed_order)).await?;
    let acked = Instant::now();
    let has_row = lookup_finds_order(&mut http, first_id).await?;
    ensure!(has_row, "a row was missing");
    Ok(1e3 * acked.elapsed().as_secs_f64())
}

/// Counts the bytes that pass between the nodes during queries of a large table that has only one replica.
async fn measure_query_traffic(options: &Options, report: &mut Report, broker: &Broker) -> Result<()> {
    let cluster = start_cluster(broker, "bytes", "--replicas 1").await?;
    let rows = options.scaled_count(LARGE_TABLE_ROWS);
    let first_node = &cluster.nodes[0];
    first_node.client()?.produce("bytes", (0..rows).map(keyed_order)).await?;
    first_node.run_with("sql --wait 10m", "SELECT count(*) FROM t")?;
    let stored_bytes = first_node.run("table seal t")?[0]["bytes"].as_f64().context("no size")?;
    let stored_mib = stored_bytes / BYTES_IN_A_MIB;
    let title =
        format!("All that passes between three nodes during a query of {rows} rows, stored in {stored_mib:.0} MiB");
    report.start_table(&title, &["", "took", "bytes", "of the stored table"]);
    let mut http = Http::connect(first_node.address()).await?;
    let grouped_by = |column: &str| {
        format!("SELECT sum(c), max(s) FROM (SELECT count(*) AS c, sum(price) AS s FROM t GROUP BY {column})")
    };
    for (name, sql) in [
        ("a count", "SELECT count(*) FROM t".to_owned()),
        ("a count with a filter", "SELECT count(*) FROM t WHERE price > 0".to_owned()),
        ("4 groups", grouped_by("status")),
        ("1,000 groups", grouped_by("product")),
        ("100,000 groups", grouped_by("customer")),
    ] {
        let bytes_before = cluster.bytes_between_nodes();
        let started = Instant::now();
        let answer = http.sql(json!({"sql": sql})).await?;
        ensure!(answer[0][0] == rows, "{name}: a count is wrong");
        let took_ms = 1e3 * started.elapsed().as_secs_f64();
        let bytes = (cluster.bytes_between_nodes() - bytes_before) as f64;
        let percent = 100.0 * bytes / stored_bytes;
        report.add_row(name, [format_number(took_ms) + " ms", format_number(bytes), format_number(percent) + "%"]);
    }
    Ok(())
}
