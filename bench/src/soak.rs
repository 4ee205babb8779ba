//! Everything at once, for long enough that a leak would show.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tokio::time::{Instant, interval, sleep, sleep_until};
use weirgate_client::{Bound, Client, NewRecord, Record, Verdict};

use crate::load::{self, ORDER_COLUMNS};
use crate::report::{Report, number, percentiles};
use crate::rig::Server;
use crate::{Engine, Options};

/// So many records at each tick is 10,000 a second.
const WRITE: u64 = 100;
const TICK: Duration = Duration::from_millis(10);
const PARTS: u32 = 5;
const SAMPLES_IN_A_PART: u32 = 60;

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let (server, time) = (Server::start(options, Engine::Embedded)?, options.seconds(20 * 60));
    server.json("stream create s --partitions 4 --max-size 64MiB --file-size 8MiB", "")?;
    server.json("stream create s.g.dead --max-size 1MiB --file-size 64KiB", "")?;
    server.json("group create s g --backoff 10ms --on-failure dead-letter", "")?;
    server.json("table create recent --stream s --segment-age 10s --max-age 1m --columns", ORDER_COLUMNS)?;
    server.json("table create latest --stream s --segment-age 10s --upsert --columns", ORDER_COLUMNS)?;

    let columns = ["", "records", "memory, MiB", "open files and sockets", "journal, MiB"];
    report.table(&format!("A soak of {time:.0?}: the median of each fifth"), &columns);
    let (written, finished) = (Cell::new(0), Cell::new(0));
    let handle = async |record: Record| match (record.offset() % 10_000, record.attempt()) {
        (1..=100, 1) => Verdict::retry("not yet"),
        (number, _) => {
            finished.set(finished.get() + 1);
            if number == 0 { Verdict::reject("never") } else { Verdict::ack() }
        }
    };
    // Each reader, with its connection, leaves after a second.
    let work = async || -> Result<()> {
        loop {
            server.client()?.group("s", "g").until(sleep(Duration::from_secs(1))).work(64, &handle).await?;
        }
    };
    let client = server.client()?;
    let load = async { tokio::try_join!(write(&client, &written), ask(&client), work()) };
    tokio::select! {
        sampled = sample(&server, time, &written, report) => sampled?,
        ended = load => bail!("the load ended: {ended:?}"),
    }
    client.group("s", "g").drain(64, &handle).await?;
    let status = server.json("group show s g", "")?.remove(0);
    ensure!(status["lost"] == 0 && finished.get() >= written.get(), "{} records ran: {status}", finished.get());
    Ok(())
}

async fn write(client: &Client, written: &Cell<u64>) -> Result<()> {
    let (order, mut ticks) =
        (|id| NewRecord::new(load::order(id)).key(load::key(id as usize % 50_000)), interval(TICK));
    loop {
        ticks.tick().await;
        client.produce("s", (written.get()..written.get() + WRITE).map(order)).await?;
        written.set(written.get() + WRITE);
    }
}

/// Queries, lookups, and cursors that expire.
async fn ask(client: &Client) -> Result<()> {
    for round in 0.. {
        sleep(Duration::from_millis(200)).await;
        let query = format!("SELECT status, count(*) FROM recent WHERE product = {} GROUP BY 1", round % 1000);
        client.sql::<Value>(&query, &[], Bound::default()).await?;
        client.lookup::<Value>("latest", [load::key(round % 50_000)], Bound::default()).await?;
        let mut tail = client.subscribe("s").from("end-10").drain().start().await?;
        while let Some(records) = tail.next().await? {
            for record in records {
                let cursor = client.cursor("s", &format!("c{round}")).partition(record.partition());
                cursor.ttl(Duration::from_secs(5)).set(record.offset()).await?;
            }
        }
    }
    Ok(())
}

async fn sample(server: &Server, time: Duration, written: &Cell<u64>, report: &mut Report) -> Result<()> {
    let started = Instant::now();
    for part in 0..PARTS {
        let mut samples = Vec::new();
        for step in 1..=SAMPLES_IN_A_PART {
            sleep_until(started + time * (part * SAMPLES_IN_A_PART + step) / (PARTS * SAMPLES_IN_A_PART)).await;
            samples.push([server.resident_mib()?, server.open_files()? as f64, server.journal_mib()?]);
        }
        let median = |at: usize| number(percentiles(samples.iter().map(|sample| sample[at]).collect(), [50.0])[0]);
        let until = format!("until {:.0?}", time * (part + 1) / PARTS);
        report.row(&until, [number(written.get() as f64), median(0), median(1), median(2)]);
    }
    Ok(())
}
