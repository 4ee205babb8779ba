//! Handlers that do nothing, in each order, beside a plain read of the same stream.

use std::cell::Cell;
use std::time::Instant;

use anyhow::{Result, ensure};
use weirgate_client::{Client, Order};

use crate::server::Server;
use crate::{Options, load, median};

const RECORDS: u64 = 10_000_000;
pub const CONCURRENCY: usize = 64;
const WAYS: [(&str, Option<Order>); 4] = [
    ("plain read", None),
    ("order key", Some(Order::Key)),
    ("order partition", Some(Order::Partition)),
    ("order none", Some(Order::None)),
];

pub async fn run(options: &Options) -> Result<()> {
    let (server, records) = (Server::start()?, RECORDS / options.shrink);
    let client = server.client()?;
    client.produce("s", load::records(records, 0.0)).await?;

    // The ways take turns, so that a slow spell of the machine falls on all of them.
    let mut runs = WAYS.map(|_| Vec::new());
    for run in 0..options.runs {
        for (way, (_, order)) in WAYS.iter().enumerate() {
            let (started, cpu_before) = (Instant::now(), server.cpu_seconds()?);
            let sum = read_all(&client, &format!("g{run}-{way}"), *order).await?;
            let (seconds, cpu) = (started.elapsed().as_secs_f64(), server.cpu_seconds()?);
            ensure!(sum == records * (records + 1) / 2, "some record was missed or repeated");
            runs[way].push([seconds, cpu[0] - cpu_before[0], cpu[1] - cpu_before[1]]);
        }
    }

    println!("\nNo-op handlers: {records} records of 100 bytes, {} keys, one partition\n", load::KEYS);
    println!(
        "| | records a second | of a plain read | server CPU a record | client CPU a record |\n|---|--:|--:|--:|--:|"
    );
    let figure = |way: usize, column: usize| median(runs[way].iter().map(|run| run[column])) / records as f64;
    for (way, (name, _)) in WAYS.iter().enumerate() {
        let (rate, ratio) = (1e-6 / figure(way, 0), 100.0 * figure(0, 0) / figure(way, 0));
        println!(
            "| {name} | {rate:.2} million | {ratio:.0}% | {:.0} ns | {:.0} ns |",
            1e9 * figure(way, 1),
            1e9 * figure(way, 2)
        );
    }
    Ok(())
}

/// Gives the sum of each offset plus one. In a group, it returns once every ack is durable.
async fn read_all(client: &Client, group: &str, order: Option<Order>) -> Result<u64> {
    let sum = Cell::new(0);
    if let Some(order) = order {
        client
            .group("s", group)
            .order(order)
            .drain(CONCURRENCY, async |record| sum.set(sum.get() + record.offset() + 1))
            .await?;
    } else {
        let mut subscription = client.subscribe("s").drain().start().await?;
        while let Some(records) = subscription.next().await? {
            sum.set(sum.get() + records.iter().map(|record| record.offset() + 1).sum::<u64>());
        }
    }
    Ok(sum.get())
}
