//! From a write to the start of its handler, beside the time that the log itself takes to give it to a plain reader.
//!
//! Writes are due at fixed times and never wait for one another, and a record's time counts from when it was due.
//! So a stall counts against every record that it delays. Both read the same writes, so a stall of the log falls on both.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use rdkafka::Message;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use weirgate_client::{NewRecord, Record};

use super::CONCURRENCY;
use crate::report::{Aim, Report, Samples, percentiles};
use crate::rig::Server;
use crate::rig::process::flush_disks;
use crate::unused_name;
use crate::{Options, load};

/// So many records each millisecond are 10,000 a second.
const WRITE: u64 = 10;
const SECONDS: u64 = 10;
/// These come first, and do not count.
const WARM_UP_SECONDS: u64 = 2;

#[derive(Clone, Copy)]
struct Schedule {
    start: Instant,
    warm_up: u64,
    writes: u64,
}

impl Schedule {
    fn records(&self) -> usize {
        (self.writes * WRITE) as usize
    }

    /// The milliseconds since the record with this value was due, and its number.
    fn arrival(&self, value: Option<&[u8]>) -> (f64, u64) {
        let number = value.and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_le_bytes(*bytes));
        (1e3 * (self.start + Duration::from_millis(number / WRITE)).elapsed().as_secs_f64(), number)
    }

    /// Calls `write` with the keys and values of each write, when it is due. It blocks, as Tokio's timers are too coarse.
    fn keep<T>(&self, mut write: impl FnMut(Vec<(bytes::Bytes, Vec<u8>)>) -> T) -> Vec<T> {
        let mut random = fastrand::Rng::with_seed(1);
        let one = |index| {
            let record = |number: u64| {
                (load::key(random.usize(..load::KEYS)), [&number.to_le_bytes()[..], &[b'x'; 92]].concat())
            };
            let records = (index * WRITE..(index + 1) * WRITE).map(record).collect();
            std::thread::sleep((self.start + Duration::from_millis(index)).saturating_duration_since(Instant::now()));
            write(records)
        };
        (0..self.writes).map(one).collect()
    }
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let (title, mut bars) = ("From a write to its reader, at 10,000 records a second", Vec::new());
    report.table(title, &["", "median", "p99", "p99.9"]);
    for engine in options.engines() {
        let (server, mut runs) = (Server::start(options, engine)?, Vec::new());
        for _ in 0..options.runs {
            runs.push(measure(options, &server).await?);
        }
        let [plain, group] = [0, 1].map(|reader| Samples::of_each(&Vec::from_iter(runs.iter().map(|run| run[reader]))));
        let added = group[1].less(&plain[1]);
        report.target(
            &format!("write to handler, {}: p99 beyond the log's own", server.name()),
            added,
            " ms",
            Aim::AtMost(2.0),
        );
        let own = if server.broker.is_some() { "librdkafka consumer" } else { "weirgate, a plain read" };
        for (name, times) in [(own.into(), plain), (format!("{}, a handler", server.name()), group)] {
            report.row(&name, times.each_ref().map(|time| time.show(" ms")));
            bars.push((name, times[1].clone()));
        }
    }
    report.panel(title, "p99 in ms; less is better", bars);
    Ok(())
}

/// Of a plain reader, and of a handler.
async fn measure(options: &Options, server: &Server) -> Result<[[f64; 3]; 2]> {
    let stream = load::stream(&server.client()?, std::iter::empty()).await?;
    flush_disks()?;
    let [warm_up, counted] = [WARM_UP_SECONDS, SECONDS].map(|seconds| options.seconds(seconds).as_millis() as u64);
    let schedule = Schedule { start: Instant::now() + Duration::from_millis(500), warm_up, writes: warm_up + counted };
    let (read, handled, _writer) = tokio::try_join!(
        read(server, &stream, schedule),
        handle(server, &stream, schedule),
        write(server, &stream, schedule)
    )?;
    Ok([summarise(read, schedule)?, summarise(handled, schedule)?])
}

fn summarise(mut arrivals: Vec<(f64, u64)>, schedule: Schedule) -> Result<[f64; 3]> {
    arrivals.sort_by_key(|(_, number)| *number);
    ensure!(
        arrivals.iter().map(|(_, number)| *number).eq(0..schedule.records() as u64),
        "a record was missed or repeated"
    );
    let counted = arrivals.drain((schedule.warm_up * WRITE) as usize..).map(|(time, _)| time);
    Ok(percentiles(counted.collect(), [50.0, 99.0, 99.9]))
}

/// Gives what must live until the last record has arrived.
async fn write(server: &Server, stream: &str, schedule: Schedule) -> Result<impl Sized + use<>> {
    let (stream, client, runtime) = (stream.to_owned(), server.client()?, Handle::current());
    if let Some(writer) = server.broker.as_ref().map(|broker| broker.writer()).transpose()? {
        let write_all = move || {
            let send = |(key, value): &(bytes::Bytes, Vec<u8>)| writer.send((&stream, 0), key, value);
            let sent = schedule.keep(|records| records.iter().try_for_each(send));
            sent.into_iter().collect::<Result<()>>().map(|()| Some(writer))
        };
        return spawn_blocking(write_all).await?;
    }
    let start = move |records: Vec<(bytes::Bytes, Vec<u8>)>| {
        let (client, stream) = (client.clone(), stream.clone());
        let records = Vec::from_iter(records.into_iter().map(|(key, value)| NewRecord::new(value).key(key)));
        runtime.spawn(async move { client.produce(&stream, records).await })
    };
    for written in try_join_all(spawn_blocking(move || schedule.keep(start)).await?).await? {
        written?;
    }
    Ok(None)
}

async fn read(server: &Server, stream: &str, schedule: Schedule) -> Result<Vec<(f64, u64)>> {
    if let Some(consumer) = server.broker.as_ref().map(|broker| broker.consumer(stream)).transpose()? {
        let read_all = move || {
            consumer.iter().take(schedule.records()).map(|message| Ok(schedule.arrival(message?.payload()))).collect()
        };
        return spawn_blocking(read_all).await?;
    }
    let (mut subscription, mut arrivals) = (server.client()?.subscribe(stream).start().await?, Vec::new());
    while arrivals.len() < schedule.records() {
        let records = subscription.next().await?.context("the read ended")?;
        arrivals.extend(records.iter().map(|record| schedule.arrival(record.value())));
    }
    Ok(arrivals)
}

async fn handle(server: &Server, stream: &str, schedule: Schedule) -> Result<Vec<(f64, u64)>> {
    let (arrivals, has_all) =
        (RefCell::new(Vec::with_capacity(schedule.records())), std::sync::Arc::new(Notify::new()));
    let handler = async |record: Record| {
        arrivals.borrow_mut().push(schedule.arrival(record.value()));
        if arrivals.borrow().len() == schedule.records() {
            has_all.notify_one();
        }
    };
    let group = server.client()?.group(stream, &unused_name()).from("start");
    group.until(has_all.clone().notified_owned()).work(CONCURRENCY, handler).await?;
    Ok(arrivals.into_inner())
}
