//! Tables on three nodes: what they know of each other, and what they ask of Kafka and send each other.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::time::{sleep, sleep_until};

use crate::Options;
use crate::load::{ORDER_COLUMNS, keyed_order};
use crate::report::{Report, number, percentiles};
use crate::rig::{Broker, Cluster, Http};

const PARTITIONS: u32 = 12;
/// So many records every 10 ms, for this many writes, is 20,000 a second for 20 s.
const WRITE: u64 = 200;
const WRITES: u64 = 2000;
const QUERIES: u64 = 1000;
const ROWS: u64 = 5_000_000;

/// With the stream `name`, and a table `t` of it.
async fn start_three(broker: &Broker, name: &str, flags: &str) -> Result<Cluster> {
    let trio = Cluster::start(broker, 3)?;
    trio.nodes[0].client()?.create_stream(name, PARTITIONS).await?;
    trio.nodes[0].json(&format!("table create t --stream {name} {flags} --columns"), ORDER_COLUMNS)?;
    Ok(trio)
}

fn in_millis(times: Vec<f64>) -> [String; 3] {
    percentiles(times, [50.0, 99.0, 100.0]).map(|time| number(time) + " ms")
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let broker = options.broker()?;
    live_lag(options, report, &broker).await?;
    shared_calls(options, report, &broker).await?;
    sealing(options, report, &broker).await?;
    bytes_moved(options, report, &broker).await
}

async fn live_lag(options: &Options, report: &mut Report, broker: &Broker) -> Result<()> {
    let trio = start_three(broker, "lag", "--replicas 2").await?;
    let (client, mut http) = (trio.nodes[0].client()?, Http::connect(trio.nodes[0].address()).await?);
    // Each write that some other node's replica is not yet known to have seen: when it was acked, and its mark.
    let (unseen, waits, mut calls_before) = (RefCell::new(VecDeque::new()), RefCell::new(Vec::new()), 0);
    let writing = async {
        let (started, warm_up) = (tokio::time::Instant::now(), options.count(300));
        for write in 0..warm_up + options.count(WRITES) {
            sleep_until(started + Duration::from_millis(10 * write)).await;
            let mark =
                client.produce("lag", (write * WRITE..(write + 1) * WRITE).map(keyed_order)).await?.mark.to_string();
            let place = |part: &str| {
                Some((part.split(':').nth(1)?.parse::<u64>().ok()?, part.rsplit(':').next()?.parse::<u64>().ok()?))
            };
            match write < warm_up {
                true => calls_before = trio.end_calls(),
                false => {
                    unseen.borrow_mut().push_back((Instant::now(), Vec::from_iter(mark.split(',').filter_map(place))))
                }
            }
        }
        let calls = trio.end_calls() - calls_before;
        while !unseen.borrow().is_empty() {
            sleep(Duration::from_millis(10)).await;
        }
        anyhow::Ok(calls)
    };
    let watching = async {
        loop {
            let heard: Value =
                serde_json::from_str(http.call("POST /weirgate.v1.Tables/ListReplicas", r#"{"table":"t"}"#).await?)?;
            let others =
                heard["replicas"].as_array().context("no replicas")?.iter().filter(|replica| replica["node"] != "n0");
            let is_known = |(partition, offset): &(u64, u64)| {
                let mut replicas =
                    others.clone().filter(|replica| replica["partition"].as_u64().unwrap_or(0) == *partition);
                replicas.all(|replica| replica["lag"].is_u64() && replica["position"].as_u64() > Some(*offset))
            };
            while let Some((acked, _)) = unseen.borrow_mut().pop_front_if(|(_, mark)| mark.iter().all(is_known)) {
                waits.borrow_mut().push(1e3 * acked.elapsed().as_secs_f64());
            }
            sleep(Duration::from_millis(5)).await;
        }
    };
    let calls = tokio::select! { calls = writing => calls?, failed = watching => return failed };
    let [median, p99, worst] = in_millis(waits.take());
    let title = "From a write's ack until a node knows that the other nodes' replicas have it";
    report.table(title, &["", "median", "p99", "worst", "calls for the topic's ends"]);
    report.row("at 20,000 records a second", [median, p99, worst, calls.to_string()]);
    Ok(())
}

async fn shared_calls(options: &Options, report: &mut Report, broker: &Broker) -> Result<()> {
    let trio = start_three(broker, "calls", "--replicas 2").await?;
    trio.nodes[0].client()?.produce("calls", (0..1000).map(keyed_order)).await?;
    trio.nodes[0].json("sql", "SELECT count(*) FROM t")?;
    let mut callers = try_join_all(
        (0..options.count(QUERIES) as usize).map(|caller| Http::connect(trio.nodes[caller % 3].address())),
    )
    .await?;
    let (before, started) = (trio.end_calls(), Instant::now());
    let answers = try_join_all(
        callers.iter_mut().map(|http| http.sql(json!({"sql": "SELECT count(*) FROM t", "staleness": "0s"}))),
    )
    .await?;
    ensure!(answers.iter().all(|rows| *rows == [[1000]]), "a count is wrong");
    let (took, calls) = (number(started.elapsed().as_secs_f64()) + " s", trio.end_calls() - before);
    report
        .table("Queries with a staleness of `0s`", &["", "took", "calls for ends", "the most in flight from one node"]);
    report.row(
        &format!("{} at once", answers.len()),
        [took, calls.to_string(), trio.most_end_calls_in_flight().to_string()],
    );
    Ok(())
}

async fn sealing(options: &Options, report: &mut Report, broker: &Broker) -> Result<()> {
    let (size, warm_up) = (WRITE / 5, options.count(200));
    let title =
        format!("From a write's ack to its row in a lookup, with three replicas and {} records a second", 100 * size);
    report.table(&title, &["", "segments", "median", "p99", "worst"]);
    for (name, rows) in [("with no sealing", 1_000_000), ("sealing", options.count(2000))] {
        let stream = format!("seal{rows}");
        let trio = start_three(broker, &stream, &format!("--upsert --replicas 3 --segment-rows {rows}")).await?;
        let (client, started, mut writes) = (trio.nodes[0].client()?, tokio::time::Instant::now(), Vec::new());
        for write in 0..warm_up + options.count(WRITES) {
            sleep_until(started + Duration::from_millis(10 * write)).await;
            let (client, stream, id) = (client.clone(), stream.clone(), write * size);
            let address = trio.nodes[write as usize % 3].address().to_owned();
            // Each is a task of its own, so that a stall delays no later write and is not hidden.
            writes.push(tokio::spawn(async move {
                let mut http = Http::connect(&address).await?;
                client.produce(&stream, (id..id + size).map(keyed_order)).await?;
                let acked = Instant::now();
                ensure!(
                    http.call(&format!("GET /v1/tables/t/rows/order-{id}"), "").await?.contains(&format!(":{id},")),
                    "a row was missing"
                );
                Ok(1e3 * acked.elapsed().as_secs_f64())
            }));
        }
        let counted = try_join_all(writes).await?.into_iter().skip(warm_up as usize);
        let [median, p99, worst] = in_millis(counted.collect::<Result<_>>()?);
        report.row(name, [trio.nodes[0].json("table show t", "")?[0]["segments"].to_string(), median, p99, worst]);
    }
    Ok(())
}

async fn bytes_moved(options: &Options, report: &mut Report, broker: &Broker) -> Result<()> {
    let (trio, rows) = (start_three(broker, "bytes", "--replicas 1").await?, options.count(ROWS));
    trio.nodes[0].client()?.produce("bytes", (0..rows).map(keyed_order)).await?;
    trio.nodes[0].json("sql --wait 10m", "SELECT count(*) FROM t")?;
    let stored = trio.nodes[0].json("table seal t", "")?[0]["bytes"].as_f64().context("no size")?;
    let title = format!(
        "All that passes between three nodes during a query of {rows} rows, stored in {:.0} MiB",
        stored / 1048576.0
    );
    report.table(&title, &["", "took", "bytes", "of the stored table"]);
    let mut http = Http::connect(trio.nodes[0].address()).await?;
    let groups_by =
        |key| format!("SELECT sum(c), max(s) FROM (SELECT count(*) AS c, sum(price) AS s FROM t GROUP BY {key})");
    for (name, sql) in [
        ("a count", "SELECT count(*) FROM t"),
        ("a count with a filter", "SELECT count(*) FROM t WHERE price > 0"),
        ("4 groups", &*groups_by("status")),
        ("1,000 groups", &*groups_by("product")),
        ("100,000 groups", &*groups_by("customer")),
    ] {
        let (before, started) = (trio.bytes_between_nodes(), Instant::now());
        let counted = http.sql(json!({"sql": sql})).await?;
        ensure!(counted[0][0] == rows, "{name}: a count is wrong");
        let (took, moved) = (started.elapsed().as_secs_f64(), (trio.bytes_between_nodes() - before) as f64);
        report.row(name, [number(1e3 * took) + " ms", number(moved), number(100.0 * moved / stored) + "%"]);
    }
    Ok(())
}
