//! How close many slow handlers on one partition come to the best that key order allows.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use weirgate_client::Client;

use crate::server::Server;
use crate::{Options, load, median};

const HANDLERS: usize = 256;
const HANDLER_TIME: Duration = Duration::from_millis(10);
/// A name, a Zipf exponent, and enough records for 10 to 20 seconds.
const LOADS: [(&str, f64, u64); 3] = [("even", 0.0, 250_000), ("Zipf 0.5", 0.5, 250_000), ("Zipf 1", 1.0, 15_000)];

#[derive(Clone, Default)]
struct Key {
    busy: Duration,
    records: u64,
    next_offset: u64,
    is_running: bool,
    was_out_of_order: bool,
}

pub async fn run(options: &Options) -> Result<()> {
    let server = Server::start()?;
    let client = server.client()?;
    println!("\n{HANDLERS} handlers of {HANDLER_TIME:?}: {} keys, one partition\n", load::KEYS);
    println!(
        "| keys | records | all work / {HANDLERS} | hottest key | took | of the ideal |\n|---|--:|--:|--:|--:|--:|"
    );
    for (index, (name, exponent, records)) in LOADS.into_iter().enumerate() {
        let (stream, records) = (format!("s{index}"), records / options.shrink);
        client.produce(&stream, load::records(records, exponent)).await?;
        let mut runs = Vec::new();
        for run in 0..options.runs {
            runs.push(measure(&client, &stream, &format!("g{run}"), records).await?);
        }
        let [shared, hottest, took] = [0, 1, 2].map(|column| median(runs.iter().map(|run| run[column])));
        let ratio = 100.0 * median(runs.iter().map(|[shared, hottest, took]| shared.max(*hottest) / took));
        println!("| {name} | {records} | {shared:.2} s | {hottest:.2} s | {took:.2} s | {ratio:.0}% |");
    }
    Ok(())
}

/// Seconds: of all handlers' time shared out evenly, of the busiest key's, and from start to end.
async fn measure(client: &Client, stream: &str, group: &str, records: u64) -> Result<[f64; 3]> {
    let (keys, started) = (RefCell::new(vec![Key::default(); load::KEYS]), Instant::now());
    let handler = async |record: weirgate_client::Record| {
        let (number, began) = (load::key_number(record.key()).unwrap_or(0), Instant::now());
        let was_running = std::mem::replace(&mut keys.borrow_mut()[number].is_running, true);
        tokio::time::sleep(HANDLER_TIME).await;
        let key = &mut keys.borrow_mut()[number];
        key.was_out_of_order |= was_running || record.offset() < key.next_offset;
        (key.is_running, key.next_offset) = (false, record.offset() + 1);
        (key.busy, key.records) = (key.busy + began.elapsed(), key.records + 1);
    };
    client.group(stream, group).drain(HANDLERS, handler).await?;
    let (took, keys) = (started.elapsed().as_secs_f64(), keys.into_inner());
    ensure!(!keys.iter().any(|key| key.was_out_of_order), "a key ran out of order");
    ensure!(keys.iter().map(|key| key.records).sum::<u64>() == records, "some record was missed or repeated");
    let busy = || keys.iter().map(|key| key.busy.as_secs_f64());
    Ok([busy().sum::<f64>() / HANDLERS as f64, busy().fold(0.0, f64::max), took])
}
