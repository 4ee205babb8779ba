//! Measures the time from a write to the start of its handler, and compares it with the time that the log itself takes
//! to deliver the record to a plain reader.
//!
//! Writes are due at fixed times and never wait for one another, and a record's latency counts from when it was due.
//! So a stall counts against every record that it delays. The handler and the plain reader read the same writes, so a
//! stall of the log affects both.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::future::try_join_all;
use rdkafka::Message;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use weirgate_client::{Client, NewRecord, Record};

use super::CONCURRENCY;
use crate::report::{Aim, Bar, Report, Samples, percentiles};
use crate::rig::process::flush_disks;
use crate::rig::{Server, Writer};
use crate::{Options, load, unused_name};

/// There is one write each millisecond, so this makes 10,000 records a second.
const RECORDS_PER_WRITE: u64 = 10;
const COUNTED_SECONDS: u64 = 10;
/// The writes of this many seconds come first, and do not count.
const WARM_UP_SECONDS: u64 = 2;
/// The readers get this long to connect before the first write is due.
const START_DELAY: Duration = Duration::from_millis(500);
/// A record's value is its number in eight bytes, followed by this padding.
const PADDING: [u8; load::VALUE_BYTES - 8] = [b'x'; load::VALUE_BYTES - 8];

/// Says when each write is due: write number n is due n milliseconds after the start.
#[derive(Clone, Copy)]
struct Schedule {
    start: Instant,
    warm_up_writes: u64,
    /// The number of all writes, including those of the warm-up.
    writes: u64,
}

struct KeyAndValue {
    key: Bytes,
    value: Vec<u8>,
}

/// The arrival of one record at a reader.
struct Arrival {
    /// The record's number in the schedule.
    number: u64,
    /// The time since the record's write was due.
    latency_ms: f64,
}

/// The percentiles of one reader's latency in one run.
struct Latencies {
    median_ms: f64,
    p99_ms: f64,
    p99_9_ms: f64,
}

impl Schedule {
    fn records(&self) -> usize {
        (self.writes * RECORDS_PER_WRITE) as usize
    }

    fn due_time(&self, write: u64) -> Instant {
        self.start + Duration::from_millis(write)
    }

    /// Returns the arrival, at this moment, of the record with this value.
    fn arrival(&self, value: Option<&[u8]>) -> Arrival {
        let number = value.and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_le_bytes(*bytes));
        let latency_ms = 1e3 * self.due_time(number / RECORDS_PER_WRITE).elapsed().as_secs_f64();
        Arrival { number, latency_ms }
    }

    /// Calls `write` with the records of each write when that write is due, and returns the results of the calls.
    ///
    /// This blocks its thread, because Tokio's timers are too coarse.
    fn run_writes<T>(&self, mut write: impl FnMut(Vec<KeyAndValue>) -> T) -> Vec<T> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut results = Vec::with_capacity(self.writes as usize);
        for index in 0..self.writes {
            let numbers = index * RECORDS_PER_WRITE..(index + 1) * RECORDS_PER_WRITE;
            let records = numbers.map(|number| numbered_record(number, &mut random)).collect();
            std::thread::sleep(self.due_time(index).saturating_duration_since(Instant::now()));
            results.push(write(records));
        }
        results
    }
}

/// Returns a record that has a random key, and whose value starts with `number`.
fn numbered_record(number: u64, random: &mut fastrand::Rng) -> KeyAndValue {
    let key = load::key(random.usize(..load::KEYS));
    let value = [number.to_le_bytes().as_slice(), PADDING.as_slice()].concat();
    KeyAndValue { key, value }
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let title = "From a write to its reader, at 10,000 records a second";
    let mut bars = Vec::new();
    report.start_table(title, &["", "median", "p99", "p99.9"]);
    for engine in options.engines() {
        let server = Server::start(options, engine)?;
        let mut plain_runs = Vec::new();
        let mut handler_runs = Vec::new();
        for _ in 0..options.runs {
            let (plain, handler) = measure(options, &server).await?;
            plain_runs.push(plain);
            handler_runs.push(handler);
        }
        let added_p99 = p99_of(&handler_runs).minus(&p99_of(&plain_runs));
        let work = format!("write to handler, {}: p99 beyond the log's own", server.name());
        report.add_aim(&work, added_p99, " ms", Aim::AtMost(2.0));

        let plain_name = if server.broker.is_some() { "librdkafka consumer" } else { "weirgate, a plain read" };
        let handler_name = format!("{}, a handler", server.name());
        for (name, runs) in [(plain_name.to_owned(), plain_runs), (handler_name, handler_runs)] {
            let median = Samples::of(&runs, |run| run.median_ms);
            let p99 = p99_of(&runs);
            let p99_9 = Samples::of(&runs, |run| run.p99_9_ms);
            report.add_row(&name, [median.show(" ms"), p99.show(" ms"), p99_9.show(" ms")]);
            bars.push(Bar { name, samples: p99 });
        }
    }
    report.add_panel(title, "p99 in ms; less is better", bars);
    Ok(())
}

fn p99_of(runs: &[Latencies]) -> Samples {
    Samples::of(runs, |run| run.p99_ms)
}

/// Runs the schedule once on a new stream. Returns the latencies of the plain reader, and then those of the handler.
async fn measure(options: &Options, server: &Server) -> Result<(Latencies, Latencies)> {
    let stream = load::create_stream(&server.client()?, std::iter::empty()).await?;
    flush_disks()?;
    let warm_up_writes = options.scaled_seconds(WARM_UP_SECONDS).as_millis() as u64;
    let counted_writes = options.scaled_seconds(COUNTED_SECONDS).as_millis() as u64;
    let writes = warm_up_writes + counted_writes;
    let schedule = Schedule { start: Instant::now() + START_DELAY, warm_up_writes, writes };
    let (read, handled, _kafka_writer) = tokio::try_join!(
        read_plainly(server, &stream, schedule),
        read_in_group(server, &stream, schedule),
        write_on_schedule(server, &stream, schedule)
    )?;
    Ok((summarise(read, schedule)?, summarise(handled, schedule)?))
}

/// Checks that every record arrived exactly once, and returns the latencies of those after the warm-up.
fn summarise(mut arrivals: Vec<Arrival>, schedule: Schedule) -> Result<Latencies> {
    arrivals.sort_by_key(|arrival| arrival.number);
    let has_each_once = arrivals.iter().map(|arrival| arrival.number).eq(0..schedule.records() as u64);
    ensure!(has_each_once, "a record was missed or repeated");
    let counted = &arrivals[(schedule.warm_up_writes * RECORDS_PER_WRITE) as usize..];
    let latencies_ms = counted.iter().map(|arrival| arrival.latency_ms).collect();
    let [median_ms, p99_ms, p99_9_ms] = percentiles(latencies_ms, [50.0, 99.0, 99.9]);
    Ok(Latencies { median_ms, p99_ms, p99_9_ms })
}

/// Makes the schedule's writes, straight to Kafka if the node runs on it.
///
/// On Kafka it returns the writer, which may still have records queued. Keep that until the last record has arrived.
async fn write_on_schedule(server: &Server, stream: &str, schedule: Schedule) -> Result<Option<Writer>> {
    let stream = stream.to_owned();
    let client = server.client()?;
    let Some(broker) = &server.broker else {
        write_to_node(client, stream, schedule).await?;
        return Ok(None);
    };
    let writer = broker.writer()?;
    let writer = spawn_blocking(move || write_to_kafka(writer, &stream, schedule)).await??;
    Ok(Some(writer))
}

/// Queues each write in `writer` when it is due, and then gives the writer back. This blocks its thread.
fn write_to_kafka(writer: Writer, topic: &str, schedule: Schedule) -> Result<Writer> {
    let results = schedule.run_writes(|records| {
        for record in &records {
            writer.send(topic, 0, &record.key, &record.value)?;
        }
        anyhow::Ok(())
    });
    for result in results {
        result?;
    }
    Ok(writer)
}

/// Starts a task for each write when it is due, and waits until all of them are acknowledged.
async fn write_to_node(client: Client, stream: String, schedule: Schedule) -> Result<()> {
    let runtime = Handle::current();
    let start_write = move |records: Vec<KeyAndValue>| {
        let client = client.clone();
        let stream = stream.clone();
        let records = Vec::from_iter(records.into_iter().map(|record| NewRecord::new(record.value).key(record.key)));
        runtime.spawn(async move { client.produce(&stream, records).await })
    };
    let writes = spawn_blocking(move || schedule.run_writes(start_write)).await?;
    for written in try_join_all(writes).await? {
        written?;
    }
    Ok(())
}

/// Reads all of the schedule's records with no group: with librdkafka on Kafka, and otherwise with a subscription.
async fn read_plainly(server: &Server, stream: &str, schedule: Schedule) -> Result<Vec<Arrival>> {
    if let Some(broker) = &server.broker {
        let consumer = broker.consumer(stream)?;
        let read_all = move || {
            consumer.iter().take(schedule.records()).map(|message| Ok(schedule.arrival(message?.payload()))).collect()
        };
        return spawn_blocking(read_all).await?;
    }
    let mut subscription = server.client()?.subscribe(stream).start().await?;
    let mut arrivals = Vec::new();
    while arrivals.len() < schedule.records() {
        let records = subscription.next().await?.context("the read ended")?;
        arrivals.extend(records.iter().map(|record| schedule.arrival(record.value())));
    }
    Ok(arrivals)
}

/// Handles all of the schedule's records in a new group.
async fn read_in_group(server: &Server, stream: &str, schedule: Schedule) -> Result<Vec<Arrival>> {
    let arrivals = RefCell::new(Vec::with_capacity(schedule.records()));
    let all_arrived = Arc::new(Notify::new());
    let handler = async |record: Record| {
        arrivals.borrow_mut().push(schedule.arrival(record.value()));
        if arrivals.borrow().len() == schedule.records() {
            all_arrived.notify_one();
        }
    };
    let group = server.client()?.group(stream, &unused_name()).from("start");
    group.until(all_arrived.clone().notified_owned()).work(CONCURRENCY, handler).await?;
    Ok(arrivals.into_inner())
}
