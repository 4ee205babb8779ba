//! How long work stops when one of three nodes on Kafka ends.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use weirgate_client::{NewRecord, Order, Record};

use super::CONCURRENCY;
use crate::Options;
use crate::report::{Report, Samples};
use crate::rig::Server;
use crate::unused_name;

const PARTITIONS: u32 = 16;

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let title = format!("One of three nodes ends, while records flow in {PARTITIONS} partitions and its reader lives");
    report.table(&title, &["", "the longest that a partition waits"]);
    for (name, is_clean) in [("kill -9", false), ("SIGTERM", true)] {
        let mut waits = Vec::new();
        for _ in 0..options.runs {
            waits.push(lose_a_node(options, is_clean).await?.as_secs_f64());
        }
        report.row(name, [Samples::from_iter(waits).show(" s")]);
    }
    Ok(())
}

/// Gives the longest time that any partition went without a record, from the signal on.
async fn lose_a_node(options: &Options, is_clean: bool) -> Result<Duration> {
    let name = &unused_name();
    let node = || Server::start_on(options.broker()?, name);
    let [mut victim, home, _third] = [node()?, node()?, node()?];
    // The reader starts at the node that ends, so it must move too.
    let (writer, reader) =
        (home.client()?, weirgate_client::Client::new(&format!("{},{}", victim.address(), home.address()))?);
    writer.create_stream(name, PARTITIONS).await?;
    let (last_seen, longest, handled) =
        (RefCell::new(vec![Instant::now(); PARTITIONS as usize]), Cell::new(Duration::ZERO), Cell::new(0));
    let handler = async |record: Record| {
        let waited =
            std::mem::replace(&mut last_seen.borrow_mut()[record.partition() as usize], Instant::now()).elapsed();
        longest.set(longest.get().max(waited));
        handled.update(|count| count + 1);
    };
    let write_for = async |time: Duration| {
        let (started, mut written) = (Instant::now(), 0);
        while started.elapsed() < time {
            written +=
                writer.produce(name, (0..200).map(|key| NewRecord::new("v").key(key.to_string()))).await?.records;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        anyhow::Ok(written)
    };
    let script = async {
        let mut written = write_for(options.seconds(3) + Duration::from_millis(fastrand::u64(..1000))).await?;
        longest.take();
        if is_clean {
            victim.terminate()?
        } else {
            victim.kill()
        }
        written += write_for(options.seconds(6)).await?;
        while handled.get() < written {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        ensure!(handled.get() == written, "{} records were repeated", handled.get() - written);
        Ok(longest.get())
    };
    tokio::select! {
        ended = reader.group(name, "g").from("start").order(Order::Key).work(CONCURRENCY, handler) => Err(ended.err().context("the reader ended")?.into()),
        longest = script => longest,
    }
}
