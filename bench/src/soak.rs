//! Runs writes, a group, cursors and two tables all at once, for long enough that a leak would show.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tokio::time::{Instant, interval, sleep, sleep_until};
use weirgate_client::{Bound, Client, NewRecord, Record, Verdict};

use crate::load::{self, ORDER_COLUMNS};
use crate::report::{Report, format_number, percentiles};
use crate::rig::Server;
use crate::{Engine, Options};

const SOAK_SECONDS: u64 = 20 * 60;
/// This many records in each [`WRITE_INTERVAL`] make 10,000 a second.
const RECORDS_PER_WRITE: u64 = 100;
const WRITE_INTERVAL: Duration = Duration::from_millis(10);
const KEYS: usize = 50_000;
const CONCURRENCY: usize = 64;
/// In each run of this many offsets, the first record is rejected, and the next [`RETRIED_IN_A_CYCLE`] fail once.
const FAILURE_CYCLE: u64 = 10_000;
const RETRIED_IN_A_CYCLE: u64 = 100;
/// The soak is divided into this many parts, each of which gets a row in the report.
const PARTS: u32 = 5;
const SAMPLES_IN_A_PART: u32 = 60;

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let server = Server::start(options, Engine::Embedded)?;
    let time = options.scaled_seconds(SOAK_SECONDS);
    create_streams_and_consumers(&server)?;

    let columns = ["", "records", "memory, MiB", "open files and sockets", "journal, MiB"];
    report.start_table(&format!("A soak of {time:.0?}: the median of each fifth"), &columns);
    let written = Cell::new(0);
    let finished = Cell::new(0);
    let handler = async |record: Record| handle(&record, &finished);
    // Each reader leaves after a second, and a new one joins on a new connection.
    let keep_working = async || -> Result<()> {
        loop {
            server.client()?.group("s", "g").until(sleep(Duration::from_secs(1))).work(CONCURRENCY, &handler).await?;
        }
    };
    let client = server.client()?;
    let load = async { tokio::try_join!(keep_writing(&client, &written), keep_reading(&client), keep_working()) };
    tokio::select! {
        sampled = sample_resources(&server, time, &written, report) => sampled?,
        ended = load => bail!("the load ended: {ended:?}"),
    }
    client.group("s", "g").drain(CONCURRENCY, &handler).await?;
    let status = server.run("group show s g")?.remove(0);
    ensure!(status["lost"] == 0 && finished.get() >= written.get(), "{} records ran: {status}", finished.get());
    Ok(())
}

/// Creates the stream `s`, its group `g` and two tables. Each is bounded, by a size, an age or its number of keys, so a
/// node without leaks stops growing.
fn create_streams_and_consumers(server: &Server) -> Result<()> {
    server.run("stream create s --partitions 4 --max-size 64MiB --file-size 8MiB")?;
    server.run("stream create s.g.dead --max-size 1MiB --file-size 64KiB")?;
    server.run("group create s g --backoff 10ms --on-failure dead-letter")?;
    server.run_with("table create recent --stream s --segment-age 10s --max-age 1m --columns", ORDER_COLUMNS)?;
    server.run_with("table create latest --stream s --segment-age 10s --upsert --columns", ORDER_COLUMNS)?;
    Ok(())
}

/// Returns the verdict for a record, and counts the record in `finished` unless it is to be retried.
fn handle(record: &Record, finished: &Cell<u64>) -> Verdict {
    let place_in_cycle = record.offset() % FAILURE_CYCLE;
    let fails_once = (1..=RETRIED_IN_A_CYCLE).contains(&place_in_cycle);
    if fails_once && record.attempt() == 1 {
        return Verdict::retry("not yet");
    }
    finished.set(finished.get() + 1);
    if place_in_cycle == 0 { Verdict::reject("never") } else { Verdict::ack() }
}

/// Writes orders at a steady rate, and counts them in `written`. Returns only if a call fails.
async fn keep_writing(client: &Client, written: &Cell<u64>) -> Result<()> {
    let order = |id| NewRecord::new(load::order(id)).key(load::key(id as usize % KEYS));
    let mut ticks = interval(WRITE_INTERVAL);
    loop {
        ticks.tick().await;
        let ids = written.get()..written.get() + RECORDS_PER_WRITE;
        client.produce("s", ids.map(order)).await?;
        written.set(written.get() + RECORDS_PER_WRITE);
    }
}

/// Keeps making queries and lookups, reading the stream's tail, and setting new cursors that soon expire.
async fn keep_reading(client: &Client) -> Result<()> {
    for round in 0.. {
        sleep(Duration::from_millis(200)).await;
        let query = format!("SELECT status, count(*) FROM recent WHERE product = {} GROUP BY 1", round % 1000);
        client.sql::<Value>(&query, &[], Bound::default()).await?;
        client.lookup::<Value>("latest", [load::key(round % KEYS)], Bound::default()).await?;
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

/// Samples the node's memory, open files and journal for `time`, and reports their medians for each part of that time.
async fn sample_resources(server: &Server, time: Duration, written: &Cell<u64>, report: &mut Report) -> Result<()> {
    let started = Instant::now();
    for part in 0..PARTS {
        let mut memory_mib = Vec::new();
        let mut open_files = Vec::new();
        let mut journal_mib = Vec::new();
        for step in 1..=SAMPLES_IN_A_PART {
            let sample = part * SAMPLES_IN_A_PART + step;
            sleep_until(started + time * sample / (PARTS * SAMPLES_IN_A_PART)).await;
            memory_mib.push(server.resident_mib()?);
            open_files.push(server.open_files()? as f64);
            journal_mib.push(server.journal_mib()?);
        }
        let name = format!("until {:.0?}", time * (part + 1) / PARTS);
        let records = format_number(written.get() as f64);
        report.add_row(
            &name,
            [records, format_median(memory_mib), format_median(open_files), format_median(journal_mib)],
        );
    }
    Ok(())
}

fn format_median(figures: Vec<f64>) -> String {
    let [median] = percentiles(figures, [50.0]);
    format_number(median)
}
