//! What partitions cost while nothing happens to them.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::server::Server;
use crate::{Options, load};

const PARTITIONS: u64 = 10_000;
const SETTLE: Duration = Duration::from_secs(30);
const WATCH: Duration = Duration::from_secs(30);

pub async fn run(options: &Options) -> Result<()> {
    let (server, partitions) = (Server::start()?, PARTITIONS / options.shrink);
    let create = format!("stream create s --partitions {partitions} --retention interest --max-age 7d");
    ensure!(server.command(&create)?.output()?.status.success(), "cannot make the stream");
    let client = server.client()?;
    let records = (0..10 * partitions).map(|number| load::record(number.to_string().into()));
    client.produce("s", records).await?;
    client.group("s", "g").drain(64, async |_| {}).await?;

    let watch = async {
        tokio::time::sleep(SETTLE).await;
        let before = server.cpu_seconds()?[0];
        tokio::time::sleep(WATCH).await;
        anyhow::Ok(100.0 * (server.cpu_seconds()?[0] - before) / WATCH.as_secs_f64())
    };
    let cpu = tokio::select! {
        cpu = watch => cpu?,
        ended = client.group("s", "g").work(64, async |_| {}) => anyhow::bail!("the reader ended: {ended:?}"),
    };
    println!(
        "\n{partitions} partitions that have been worked, with retention, a group and a reader, idle for {WATCH:?}\n"
    );
    println!("| | |\n|---|--:|\n| the node's CPU | {cpu:.2}% of a core |");
    println!(
        "| its open files and sockets | {} |\n| its peak memory | {:.0} MiB |",
        server.open_files()?,
        server.peak_mib()?
    );
    Ok(())
}
