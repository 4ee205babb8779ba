//! `SetCursor` beside the disk's own sync, and what a million cursors cost.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};

use crate::server::Server;
use crate::{Options, load, median};

const CALLERS: usize = 64;
const SETS_EACH: u64 = 2000;
const SYNCS: usize = 2000;
const CURSORS: u64 = 1_000_000;
const ROUNDS: u64 = 6;

pub async fn run(options: &Options) -> Result<()> {
    let (mut server, sets_each) = (Server::start()?, SETS_EACH / options.shrink);
    server.client()?.produce("s", load::records(SETS_EACH, 0.0)).await?;
    let (mut syncs, mut sets) = (Vec::new(), Vec::new());
    for run in 0..options.runs {
        syncs.push(sync_alone(&server)?);
        let started = Instant::now();
        let callers = (0..CALLERS).map(|caller| set_in_turn(&server, format!("{run}-{caller}"), sets_each));
        sets.push(summarise(try_join_all(callers).await?.concat(), started));
    }
    println!("\nSetCursor from {CALLERS} callers, each with its own connection and cursor, on one partition\n");
    println!("| | a second | median | p99 |\n|---|--:|--:|--:|");
    for (name, runs) in [("append and sync a plain file, one at a time", syncs), ("`SetCursor`", sets)] {
        let [rate, middle, p99] = [0, 1, 2].map(|column| median(runs.iter().map(|run| run[column])));
        println!("| {name} | {rate:.0} | {middle:.2} ms | {p99:.2} ms |");
    }

    let (client, cursors, mut sizes) = (server.client()?, CURSORS / options.shrink, Vec::new());
    for round in 1..=ROUNDS {
        let set = async |number| client.cursor("s", &format!("cursor-{number:07}")).set(round).await.map(drop);
        futures::stream::iter(0..cursors).map(set).buffer_unordered(512).try_collect::<()>().await?;
        sizes.push(format!("{:.0}", server.journal_mib()?));
    }
    let (peak, killed) = (server.peak_mib()?, Instant::now());
    server.kill();
    server.start_again()?;
    ensure!(
        server.client()?.cursor("s", &format!("cursor-{:07}", cursors - 1)).get().await? == Some(ROUNDS),
        "a set was lost"
    );
    println!("\n{cursors} cursors on one partition, each set {ROUNDS} times\n\n| | |\n|---|--:|");
    println!("| the journal after each round | {} MiB |", sizes.join(", "));
    println!("| the node's peak memory | {peak:.0} MiB |");
    println!("| from kill -9 to the next answer | {:.2} s |", killed.elapsed().as_secs_f64());
    Ok(())
}

/// The rate, and the median and p99 in milliseconds.
fn summarise(mut times: Vec<Duration>, started: Instant) -> [f64; 3] {
    let rate = times.len() as f64 / started.elapsed().as_secs_f64();
    times.sort_unstable();
    let at = |percent: usize| 1e3 * times[times.len() * percent / 100].as_secs_f64();
    [rate, at(50), at(99)]
}

fn sync_alone(server: &Server) -> Result<[f64; 3]> {
    let (mut file, started) = (tempfile::tempfile_in(server.folder())?, Instant::now());
    let sync = |_| {
        let began = Instant::now();
        file.write_all(&[b'x'; 100]).and_then(|()| file.sync_data()).map(|()| began.elapsed())
    };
    Ok(summarise((0..SYNCS).map(sync).collect::<Result<_, _>>()?, started))
}

async fn set_in_turn(server: &Server, id: String, sets: u64) -> Result<Vec<Duration>> {
    let (cursor, mut times) = (server.client()?.cursor("s", &id), Vec::new());
    for offset in 1..=sets {
        let began = Instant::now();
        ensure!(cursor.set(offset).await? == offset, "a cursor did not move");
        times.push(began.elapsed());
    }
    Ok(times)
}
