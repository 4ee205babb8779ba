//! Measures how long work stops when one of three nodes on Kafka ends.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use weirgate_client::{Client, NewRecord, Order, Record};

use super::CONCURRENCY;
use crate::report::{Report, Samples};
use crate::rig::Server;
use crate::{Options, unused_name};

const PARTITIONS: u32 = 16;
/// Each write has one record for each of this many keys, so that it reaches every partition.
const KEYS: u32 = 200;
const PAUSE_BETWEEN_WRITES: Duration = Duration::from_millis(10);

/// How a node is made to end.
#[derive(Clone, Copy)]
enum Ending {
    Kill,
    Terminate,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let title = format!("One of three nodes ends, while records flow in {PARTITIONS} partitions and its reader lives");
    report.start_table(&title, &["", "the longest that a partition waits"]);
    for (name, ending) in [("kill -9", Ending::Kill), ("SIGTERM", Ending::Terminate)] {
        let mut waits = Vec::new();
        for _ in 0..options.runs {
            waits.push(lose_a_node(options, ending).await?);
        }
        report.add_row(name, [Samples::of(&waits, Duration::as_secs_f64).show(" s")]);
    }
    Ok(())
}

/// Ends one node of a new cluster while records flow. Returns the longest time that any partition then went without a
/// record being handled.
async fn lose_a_node(options: &Options, ending: Ending) -> Result<Duration> {
    // The cluster and its stream have the same name.
    let name = &unused_name();
    let start_node = || Server::start_on_kafka(options.broker()?, name);
    let mut victim = start_node()?;
    let survivor = start_node()?;
    let _third = start_node()?;
    let writer = survivor.client()?;
    // The reader first connects to the node that will end, so it must fail over too.
    let reader = Client::new(&format!("{},{}", victim.address(), survivor.address()))?;
    writer.create_stream(name, PARTITIONS).await?;

    let last_handled = RefCell::new(vec![Instant::now(); PARTITIONS as usize]);
    let longest_wait = Cell::new(Duration::ZERO);
    let handled = Cell::new(0_u64);
    let handler = async |record: Record| {
        let previous = std::mem::replace(&mut last_handled.borrow_mut()[record.partition() as usize], Instant::now());
        let waited = previous.elapsed();
        longest_wait.set(longest_wait.get().max(waited));
        handled.update(|count| count + 1);
    };
    let script = async {
        // The node ends at a random moment between two of its heartbeats, which are a second apart.
        let time_before = options.scaled_seconds(3) + Duration::from_millis(fastrand::u64(..1000));
        let mut written = write_for(&writer, name, time_before).await?;
        longest_wait.set(Duration::ZERO);
        match ending {
            Ending::Terminate => victim.terminate()?,
            Ending::Kill => victim.kill(),
        }
        written += write_for(&writer, name, options.scaled_seconds(6)).await?;
        while handled.get() < written {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        ensure!(handled.get() == written, "{} records were repeated", handled.get() - written);
        Ok(longest_wait.get())
    };
    let working = reader.group(name, "g").from("start").order(Order::Key).work(CONCURRENCY, handler);
    tokio::select! {
        ended = working => Err(ended.err().context("the reader ended")?.into()),
        longest = script => longest,
    }
}

/// Keeps writing to the stream for `time`, and returns how many records it wrote.
async fn write_for(client: &Client, stream: &str, time: Duration) -> Result<u64> {
    let started = Instant::now();
    let mut written = 0;
    while started.elapsed() < time {
        let records = (0..KEYS).map(|key| NewRecord::new("v").key(key.to_string()));
        written += client.produce(stream, records).await?.records;
        tokio::time::sleep(PAUSE_BETWEEN_WRITES).await;
    }
    Ok(written)
}
