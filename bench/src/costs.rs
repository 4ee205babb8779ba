//! The costs on Kafka that grow with a cluster rather than with its records. The manual works out a large cluster from them.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::groups::CONCURRENCY;
use crate::load::ORDER_COLUMNS;
use crate::report::{Report, number};
use crate::rig::process::cpu_seconds;
use crate::rig::{Broker, Cluster, Server};
use crate::unused_name;
use crate::{Engine, Options, load};

const COMMITS: u64 = 10_000;
const PARTITIONS: u64 = 1000;
const SECONDS: u64 = 10;

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let (broker, partitions) = (&options.broker()?, options.count(PARTITIONS) as u32);
    report.table("Costs on Kafka", &["", "nodes' CPU", "broker's CPU", "also"]);
    let mut show = |name: &str, cpu: [f64; 2], also: String| {
        let [nodes, broker] = cpu.map(|seconds| number(1e6 * seconds) + " µs");
        report.row(name, [nodes, broker, also]);
    };
    show("a commit that nothing shares, with its call", commit(options, broker).await?, String::new());
    let (cpu, kib) = trickle(options, broker, partitions).await?;
    let name = format!("a second of one of {partitions} partitions, whose group gets a record a second");
    show(&name, cpu, number(kib) + " KiB of memory");
    for nodes in [2, 4] {
        broker.delete_topics().await?;
        let (cpu, bytes) = reports(options, broker, nodes, partitions).await?;
        let name = format!("a second of one of an idle table's {partitions} partitions, on {nodes} nodes");
        show(&name, cpu, number(bytes) + " bytes of reports");
    }
    Ok(())
}

/// The share of a core that the broker takes with nothing to do. It grows with its partitions.
async fn idling(options: &Options, broker: &Broker) -> Result<f64> {
    let time = options.seconds(SECONDS) / 2;
    tokio::time::sleep(time).await;
    let before = cpu_seconds(&[broker.process])?;
    tokio::time::sleep(time).await;
    Ok((cpu_seconds(&[broker.process])? - before) / time.as_secs_f64())
}

/// The seconds of the nodes, and of the broker beyond its `idling`, for each of `pieces`.
async fn cpu_of(
    (nodes, broker, idling): (&[Server], &Broker, f64),
    pieces: f64,
    work: impl Future<Output = Result<()>>,
) -> Result<[f64; 2]> {
    let started = Instant::now();
    let now = || {
        let broker = cpu_seconds(&[broker.process])? - idling * started.elapsed().as_secs_f64();
        anyhow::Ok([nodes.iter().map(Server::cpu_seconds).sum::<Result<f64>>()?, broker])
    };
    let before = now()?;
    work.await?;
    now().map(|after| [0, 1].map(|side| (after[side] - before[side]) / pieces))
}

async fn commit(options: &Options, broker: &Broker) -> Result<[f64; 2]> {
    let (node, commits) = ([Server::start(options, Engine::Kafka)?], options.count(COMMITS));
    let client = node[0].client()?;
    let cursor = client.cursor(&load::stream(&client, load::records(2 * commits)).await?, "c");
    let set_in_turn = async |offsets: std::ops::Range<u64>| {
        for offset in offsets {
            ensure!(cursor.set(offset).await? == offset, "a cursor did not move");
        }
        Ok(())
    };
    let idling = idling(options, broker).await?;
    set_in_turn(0..commits).await?;
    cpu_of((&node, broker, idling), commits as f64, set_in_turn(commits..2 * commits)).await
}

/// Each record is fetched, granted, acked and committed by itself, which is the dearest that a record can be.
async fn trickle(options: &Options, broker: &Broker, partitions: u32) -> Result<([f64; 2], f64)> {
    let (node, stream, handled) = ([Server::start(options, Engine::Kafka)?], unused_name(), Cell::new(0));
    let (client, writer, rounds) = (node[0].client()?, broker.writer()?, options.count(SECONDS) as u32);
    client.create_stream(&stream, partitions).await?;
    let (idling, before) = (idling(options, broker).await?, node[0].peak_mib()?);
    let write = async || {
        let (started, wanted) = (Instant::now(), handled.get() + rounds * partitions);
        for number in 0..rounds * partitions {
            tokio::time::sleep_until((started + Duration::from_secs(number.into()) / partitions).into()).await;
            writer.send((&stream, number % partitions), b"key", &[b'x'; 100])?;
        }
        while handled.get() < wanted {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    };
    let measure = async {
        write().await?;
        cpu_of((&node, broker, idling), (rounds * partitions).into(), write()).await
    };
    let working = client.group(&stream, "g").from("start").work(CONCURRENCY, async |_| handled.set(handled.get() + 1));
    let cpu = tokio::select! {
        cpu = measure => cpu?,
        ended = working => return Err(ended.err().context("the reader ended")?.into()),
    };
    Ok((cpu, 1024.0 * (node[0].peak_mib()? - before) / f64::from(partitions)))
}

/// A replica asks for the ends that no read has brought, and tells every other node.
async fn reports(options: &Options, broker: &Broker, nodes: u16, partitions: u32) -> Result<([f64; 2], f64)> {
    let (cluster, stream, time) = (Cluster::start(broker, nodes)?, unused_name(), options.seconds(SECONDS));
    cluster.nodes[0].client()?.create_stream(&stream, partitions).await?;
    let idling = idling(options, broker).await?;
    cluster.nodes[0].json(&format!("table create t --stream {stream} --columns"), ORDER_COLUMNS)?;
    cluster.nodes[0].json("sql --wait 5m", "SELECT count(*) FROM t")?;
    tokio::time::sleep(time / 2).await;
    let (pieces, before) = (f64::from(partitions) * time.as_secs_f64(), cluster.bytes_between_nodes());
    let wait = async {
        tokio::time::sleep(time).await;
        Ok(())
    };
    let cpu = cpu_of((&cluster.nodes, broker, idling), pieces, wait).await?;
    Ok((cpu, (cluster.bytes_between_nodes() - before) as f64 / pieces))
}
