//! Handlers that do nothing, in each order, beside a plain read of the same stream.

use std::cell::Cell;
use std::time::Instant;

use anyhow::{Result, ensure};
use weirgate_client::{Client, Order};

use crate::server::Server;
use crate::{Options, load, median};

const RECORDS: u64 = 10_000_000;
pub const CONCURRENCY: usize = 64;
const ORDERS: [(&str, Order); 3] =
    [("order key", Order::Key), ("order partition", Order::Partition), ("order none", Order::None)];

pub async fn run(options: &Options) -> Result<()> {
    let (server, records) = (Server::start()?, RECORDS / options.shrink);
    let client = server.client()?;
    load::fill(&client, "s", load::records(records, 0.0)).await?;
    compare(options, &server, records, ("plain read", async || read_plainly(&client, "s", records).await)).await
}

/// `plain` reads stream `s` in the way that the others are measured against.
pub async fn compare(
    options: &Options,
    server: &Server,
    records: u64,
    (name, plain): (&str, impl AsyncFn() -> Result<f64>),
) -> Result<()> {
    let (client, names) = (server.client()?, [name, ORDERS[0].0, ORDERS[1].0, ORDERS[2].0]);
    // The ways take turns, so that a slow spell of the machine falls on all of them.
    let mut runs = names.map(|_| Vec::new());
    for run in 0..options.runs {
        for (way, runs) in runs.iter_mut().enumerate() {
            let cpu_before = server.cpu_seconds()?;
            let seconds = match way {
                0 => plain().await?,
                _ => work(&client, &format!("g{run}-{way}"), ORDERS[way - 1].1, records).await?,
            };
            let cpu = server.cpu_seconds()?;
            runs.push([seconds, cpu[0] - cpu_before[0], cpu[1] - cpu_before[1]]);
        }
    }

    println!("\nNo-op handlers: {records} records of 100 bytes, {} keys, one partition\n", load::KEYS);
    println!(
        "| | records a second | of a plain read | server CPU a record | client CPU a record |\n|---|--:|--:|--:|--:|"
    );
    let figure = |way: usize, column: usize| median(runs[way].iter().map(|run| run[column])) / records as f64;
    for (way, name) in names.iter().enumerate() {
        let (rate, ratio) = (1e-6 / figure(way, 0), 100.0 * figure(0, 0) / figure(way, 0));
        println!(
            "| {name} | {rate:.2} million | {ratio:.0}% | {:.0} ns | {:.0} ns |",
            1e9 * figure(way, 1),
            1e9 * figure(way, 2)
        );
    }
    Ok(())
}

/// `sum` is that of each offset plus one.
fn seconds_if_whole(started: Instant, sum: u64, records: u64) -> Result<f64> {
    ensure!(sum == records * (records + 1) / 2, "some record was missed or repeated");
    Ok(started.elapsed().as_secs_f64())
}

/// It returns once every ack is durable.
async fn work(client: &Client, group: &str, order: Order, records: u64) -> Result<f64> {
    let (started, sum) = (Instant::now(), Cell::new(0));
    let group = client.group("s", group).from("start").order(order);
    group.drain(CONCURRENCY, async |record| sum.set(sum.get() + record.offset() + 1)).await?;
    seconds_if_whole(started, sum.get(), records)
}

pub async fn read_plainly(client: &Client, stream: &str, records: u64) -> Result<f64> {
    let (started, mut sum) = (Instant::now(), 0);
    let mut subscription = client.subscribe(stream).drain().start().await?;
    while let Some(records) = subscription.next().await? {
        sum += records.iter().map(|record| record.offset() + 1).sum::<u64>();
    }
    seconds_if_whole(started, sum, records)
}
