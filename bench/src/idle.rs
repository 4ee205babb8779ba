//! What a node, and its partitions, cost while nothing happens.

use std::time::Instant;

use anyhow::Result;

use crate::report::{Aim, Report, Samples, number};
use crate::rig::{Http, Server};
use crate::{Engine, Options, load};

const PARTITIONS: u64 = 10_000;

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let mut runs = Vec::new();
    for _ in 0..=3 * options.runs {
        let (started, mut server) = (Instant::now(), Server::start(options, Engine::Embedded)?);
        let first = ready(&server, started).await?;
        server.kill();
        let started = Instant::now();
        server.start_again()?;
        let again = ready(&server, started).await?;
        tokio::time::sleep(options.seconds(1)).await;
        runs.push([first, again, server.peak_mib()?]);
    }
    let [first, again, memory] = Samples::of_each(&runs[1..]);
    report.table("An idle node", &["", ""]);
    report.row("from its start until it is ready, in a new folder", [first.show(" ms")]);
    report.row("in the same folder again", [again.show(" ms")]);
    report.row("its peak memory", [memory.show(" MiB")]);
    report.target("an idle node: ready", first, " ms", Aim::AtMost(100.0));
    report.target("an idle node: memory", memory, " MiB", Aim::AtMost(30.0));
    partitions(options, report).await
}

async fn ready(server: &Server, started: Instant) -> Result<f64> {
    Http::connect(server.address()).await?.call("GET /readyz", "").await?;
    Ok(1e3 * started.elapsed().as_secs_f64())
}

async fn partitions(options: &Options, report: &mut Report) -> Result<()> {
    let (server, partitions, time) =
        (Server::start(options, Engine::Embedded)?, options.count(PARTITIONS), options.seconds(20));
    server.json(&format!("stream create s --partitions {partitions} --retention interest --max-age 7d"), "")?;
    let client = server.client()?;
    client.produce("s", (0..10 * partitions).map(|number| load::record(number.to_string().into()))).await?;
    client.group("s", "g").drain(64, async |_| {}).await?;

    let watch = async {
        tokio::time::sleep(time * 3 / 2).await;
        let before = server.cpu_seconds()?;
        tokio::time::sleep(time).await;
        anyhow::Ok(100.0 * (server.cpu_seconds()? - before) / time.as_secs_f64())
    };
    let cpu = tokio::select! {
        cpu = watch => cpu?,
        ended = client.group("s", "g").work(64, async |_| {}) => anyhow::bail!("the reader ended: {ended:?}"),
    };
    let title =
        format!("{partitions} partitions that have been worked, with retention and a reader, idle for {time:.0?}");
    report.table(&title, &["", ""]);
    report.row("the node's CPU", [format!("{cpu:.2}% of a core")]);
    report.row("its open files and sockets", [server.open_files()?.to_string()]);
    report.row("its peak memory, while they were worked", [number(server.peak_mib()?) + " MiB"]);
    Ok(())
}
