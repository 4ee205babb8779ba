//! What one held key with a huge backlog costs the other keys, the node's memory, and a restart.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use weirgate_client::{Client, Verdict};

use crate::no_op::{CONCURRENCY, read_plainly};
use crate::server::Server;
use crate::{Options, load, median};

const RECORDS: u64 = 10_000_000;
const HELD_KEY: &[u8] = b"held-key";

pub async fn run(options: &Options) -> Result<()> {
    measure(options, Server::start()?, read_plainly).await
}

/// `plain` gives the seconds that a plain read of so many of a stream's offsets takes.
pub async fn measure(
    options: &Options,
    mut server: Server,
    plain: impl AsyncFn(&Client, &str, u64) -> Result<f64>,
) -> Result<()> {
    let (client, records) = (server.client()?, RECORDS / options.shrink);
    load::fill(&client, "alone", load::records(records, 0.0)).await?;
    load::fill(&client, "mixed", load::records(records, 0.0).flat_map(|other| [load::record(HELD_KEY.into()), other]))
        .await?;

    let (mut alone, mut mixed, mut read, mut swept) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for group in (0..options.runs).map(|run| format!("g{run}")) {
        alone.push(work(&client, "alone", &group, records, &Cell::new(0)).await?);
        mixed.push(work(&client, "mixed", &group, records, &Cell::new(0)).await?);
        read.push(plain(&client, "mixed", 2 * records).await?);
        swept.push(release(&server, &group, records).await?);
    }
    let peak_before = server.peak_mib()?;
    let done = Cell::new(0);
    let (_, restart) =
        tokio::try_join!(work(&client, "mixed", "killed", records, &done), kill_late(&mut server, records, &done))?;

    let ratio = 100.0 * median(alone.iter().zip(&mixed).map(|(alone, mixed)| alone / mixed));
    let [alone, mixed] = [alone, mixed].map(|seconds| 1e-6 * records as f64 / median(seconds));
    println!("\nOne held key with {records} records behind it, mixed with as many of other keys; no-op handlers\n");
    println!("| | |\n|---|--:|");
    println!("| other keys, alone | {alone:.2} million a second |");
    println!("| other keys, beside the held one | {mixed:.2} million a second ({ratio:.0}%) |");
    let ratio = 100.0 * median(read.iter().zip(&swept).map(|(read, swept)| read / swept));
    let [read, swept] = [read, swept].map(|seconds| 2e-6 * records as f64 / median(seconds));
    println!("| a plain read | {read:.2} million offsets a second |");
    println!("| the sweep, once the key is released | {swept:.2} million offsets a second ({ratio:.0}%) |");
    println!("| the node's peak memory | {:.0} MiB |", peak_before.max(server.peak_mib()?));
    println!("| from kill -9 to the next record | {:.2} s |", restart.as_secs_f64());
    Ok(())
}

/// Gives the seconds until the other keys' records are all durably done.
async fn work(client: &Client, stream: &str, group: &str, records: u64, done: &Cell<u64>) -> Result<f64> {
    let started = Instant::now();
    let handler = async |record: weirgate_client::Record| {
        if record.key() == Some(HELD_KEY) {
            return Verdict::hold("held for the benchmark");
        }
        done.set(done.get() + 1);
        Verdict::ack()
    };
    let drained = client.group(stream, group).from("start").drain(CONCURRENCY, handler).await?;
    ensure!(done.get() == records, "{} of {records} records ran", done.get());
    ensure!(drained.held == u64::from(stream == "mixed"), "{} keys are held", drained.held);
    Ok(started.elapsed().as_secs_f64())
}

/// Gives the seconds until the held key's records are all durably done.
async fn release(server: &Server, group: &str, records: u64) -> Result<f64> {
    let (started, next) = (Instant::now(), Cell::new(0));
    ensure!(
        server.command(&format!("group retry mixed {group} --all"))?.output()?.status.success(),
        "cannot release the key"
    );
    let handler = async |record: weirgate_client::Record| {
        next.update(|next| if record.offset() == next { next + 2 } else { next })
    };
    server.client()?.group("mixed", group).drain(CONCURRENCY, handler).await?;
    ensure!(next.get() == 2 * records, "the key's records did not all run in order");
    Ok(started.elapsed().as_secs_f64())
}

/// Kills the server when most of the backlog is parked. Gives the time until a newly granted record runs.
async fn kill_late(server: &mut Server, records: u64, done: &Cell<u64>) -> Result<Duration> {
    let pause = || tokio::time::sleep(Duration::from_millis(1));
    while done.get() < records / 100 * 95 {
        pause().await;
    }
    let killed = Instant::now();
    server.kill();
    // The reader first works off what it had in hand. That counts against the restart.
    tokio::time::sleep(Duration::from_millis(100)).await;
    let before = done.get();
    server.start_again()?;
    while done.get() == before && before < records {
        pause().await;
    }
    Ok(killed.elapsed())
}
