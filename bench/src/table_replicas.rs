//! Tables on three nodes. Each node reaches the broker, and is reached by the others, through a proxy that counts.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{sleep, sleep_until};

use crate::http::Http;
use crate::kafka::Broker;
use crate::load::ORDER_COLUMNS;
use crate::proxy::Proxy;
use crate::server::Server;
use crate::table_rows::keyed_order;
use crate::{Options, spread};

const PARTITIONS: u32 = 12;
/// So many records every 10 ms, for this many writes, is 20,000 a second for 30 s.
const WRITE: u64 = 200;
const WRITES: u64 = 3000;
const QUERIES: usize = 1000;
const ROWS: u64 = 5_000_000;

struct Trio {
    nodes: Vec<(Server, Proxy, Proxy)>,
    _store: TempDir,
}

impl Trio {
    /// With the stream `name`, and a table `t` of it.
    async fn start(broker: &Broker, name: &str, flags: &str) -> Result<Self> {
        let (store, host) = (tempfile::tempdir()?, format!("127.{}.{}.2", fastrand::u8(1..), fastrand::u8(..)));
        let node = |number: u16| {
            let address = format!("{host}:{}", 7420 + number);
            let (kafka, peers) = (Proxy::to_kafka(&broker.address), Proxy::to(&address));
            let flags =
                format!("--kafka {} --advertise {} --store {}", kafka.address, peers.address, store.path().display());
            Ok((Server::start_at(&address, &format!("{flags} --cluster {name} --node n{number}"))?, kafka, peers))
        };
        let trio = Self { nodes: (0..3).map(node).collect::<Result<_>>()?, _store: store };
        trio.first().client()?.create_stream(name, PARTITIONS).await?;
        trio.first().json(&format!("table create t --stream {name} {flags} --columns"), ORDER_COLUMNS)?;
        Ok(trio)
    }

    fn first(&self) -> &Server {
        &self.nodes[0].0
    }

    fn end_calls(&self) -> u64 {
        self.nodes.iter().map(|(_, kafka, _)| kafka.state.end_calls.load(Relaxed)).sum()
    }

    fn bytes_between_nodes(&self) -> u64 {
        self.nodes.iter().map(|(.., peers)| peers.state.bytes.load(Relaxed)).sum()
    }
}

pub async fn run(options: &Options) -> Result<()> {
    let broker = Broker::start()?;
    live_lag(&broker, options).await?;
    shared_calls(&broker).await?;
    sealing(&broker, options).await?;
    bytes_moved(&broker, options).await
}

async fn live_lag(broker: &Broker, options: &Options) -> Result<()> {
    let trio = Trio::start(broker, "lag", "--replicas 2").await?;
    let (client, mut http) = (trio.first().client()?, Http::connect(trio.first().address()).await?);
    // Each write that some other node's replica is not yet known to have seen: when it was acked, and its mark.
    let (unseen, waits, mut calls_before) = (RefCell::new(VecDeque::new()), RefCell::new(Vec::new()), 0);
    let writing = async {
        let (started, warm_up) = (tokio::time::Instant::now(), 300);
        for write in 0..warm_up + WRITES / options.shrink {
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
    let [median, p99, worst] = spread(waits.take());
    println!(
        "\nFrom a write's ack until a node knows that all the other nodes' replicas have it, at 20,000 records a second\n"
    );
    println!("| median | p99 | worst | calls for the topic's ends |\n|--:|--:|--:|--:|");
    println!("| {median:.0} ms | {p99:.0} ms | {worst:.0} ms | {calls} |");
    Ok(())
}

async fn shared_calls(broker: &Broker) -> Result<()> {
    let trio = Trio::start(broker, "calls", "--replicas 2").await?;
    trio.first().client()?.produce("calls", (0..1000).map(keyed_order)).await?;
    trio.first().json("sql", "SELECT count(*) FROM t")?;
    let mut callers =
        try_join_all((0..QUERIES).map(|caller| Http::connect(trio.nodes[caller % 3].0.address()))).await?;
    let (before, started) = (trio.end_calls(), Instant::now());
    let answers = try_join_all(
        callers.iter_mut().map(|http| http.sql(json!({"sql": "SELECT count(*) FROM t", "staleness": "0s"}))),
    )
    .await?;
    ensure!(answers.iter().all(|rows| *rows == [[1000]]), "a count is wrong");
    let most = trio.nodes.iter().map(|(_, kafka, _)| kafka.state.most_in_flight.load(Relaxed)).max().unwrap_or(0);
    println!("\n{QUERIES} queries at once, with a staleness of 0s\n");
    println!("| took | calls for ends | the most in flight from one node |\n|--:|--:|--:|");
    println!("| {:.2} s | {} | {most} |", started.elapsed().as_secs_f64(), trio.end_calls() - before);
    Ok(())
}

async fn sealing(broker: &Broker, options: &Options) -> Result<()> {
    let size = WRITE.div_ceil(options.shrink);
    println!("\nFrom a write's ack to its row in a lookup, at {} records a second, with three replicas\n", 100 * size);
    println!("| | segments | median | p99 | worst |\n|---|--:|--:|--:|--:|");
    for (name, rows) in [("with no sealing", 1_000_000), ("sealing", 10_000 / options.shrink)] {
        let stream = format!("seal{rows}");
        let trio = Trio::start(broker, &stream, &format!("--upsert --replicas 3 --segment-rows {rows}")).await?;
        let (client, started, mut writes) = (trio.first().client()?, tokio::time::Instant::now(), Vec::new());
        for write in 0..100 + WRITES {
            sleep_until(started + Duration::from_millis(10 * write)).await;
            let (client, stream, id) = (client.clone(), stream.clone(), write * size);
            let address = trio.nodes[write as usize % 3].0.address().to_owned();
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
        let [median, p99, worst] = spread(try_join_all(writes).await?.into_iter().skip(100).collect::<Result<_>>()?);
        let segments = &trio.first().json("table show t", "")?[0]["segments"];
        println!("| {name} | {segments} | {median:.1} ms | {p99:.1} ms | {worst:.1} ms |");
    }
    Ok(())
}

async fn bytes_moved(broker: &Broker, options: &Options) -> Result<()> {
    let (trio, rows) = (Trio::start(broker, "bytes", "--replicas 1").await?, ROWS / options.shrink);
    trio.first().client()?.produce("bytes", (0..rows).map(keyed_order)).await?;
    trio.first().json("sql --wait 10m", "SELECT count(*) FROM t")?;
    let stored = trio.first().json("table seal t", "")?[0]["bytes"].as_f64().context("no size")?;
    println!(
        "\nAll that passes between three nodes during a query of {rows} rows, stored in {:.0} MiB\n",
        stored / 1048576.0
    );
    println!("| | took | bytes | of the stored table |\n|---|--:|--:|--:|");
    let mut http = Http::connect(trio.first().address()).await?;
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
        let moved = trio.bytes_between_nodes() - before;
        println!(
            "| {name} | {:.0} ms | {moved} | {:.3}% |",
            1e3 * started.elapsed().as_secs_f64(),
            100.0 * moved as f64 / stored
        );
    }
    Ok(())
}
