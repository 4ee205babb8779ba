//! How close many slow handlers on one partition come to the best that key order allows.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use weirgate_client::Client;

use crate::report::{Aim, Report, Samples, number};
use crate::rig::Server;
use crate::unused_name;
use crate::{Options, load};

const HANDLERS: usize = 256;
const HANDLER_TIME: Duration = Duration::from_millis(10);
/// A name, a Zipf exponent, and enough records for about ten seconds.
const LOADS: [(&str, f64, u64); 3] = [("even", 0.0, 200_000), ("Zipf 0.5", 0.5, 200_000), ("Zipf 1", 1.0, 8_000)];
/// A plain consumer runs one at a time, whatever their keys.
const PLAIN_RECORDS: u64 = 300;

#[derive(Clone, Default)]
struct Key {
    records: u64,
    next_offset: u64,
    is_running: bool,
    was_out_of_order: bool,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let (title, mut bars) = (format!("{HANDLERS} handlers of {HANDLER_TIME:?}, on one partition"), Vec::new());
    report.table(&title, &["", "records a second", "the ideal", "of the ideal", "node CPU a record"]);
    let handler_time = handler_time(options).await;
    for engine in options.engines() {
        let server = Server::start(options, engine)?;
        let client = server.client()?;
        for (keys, exponent, records) in LOADS {
            let (records, mut runs) = (options.count(records), Vec::new());
            let stream = load::stream(&client, load::zipf(records, exponent)).await?;
            for _ in 0..options.runs {
                let (cpu, [rate, ideal]) =
                    (server.cpu_seconds()?, measure(&client, &stream, records, handler_time).await?);
                runs.push([rate, ideal, 1e6 * (server.cpu_seconds()? - cpu) / records as f64]);
            }
            let (name, [rate, ideal, cpu]) = (format!("{}, {keys} keys", server.name()), Samples::of_each(&runs));
            let share = rate.over(&ideal).times(100.0);
            report.row(&name, [rate.show(""), number(ideal.median()), share.show("%"), number(cpu.median()) + " µs"]);
            report.target(&format!("{HANDLERS} slow handlers, {name}: of the ideal"), share, "%", Aim::AtLeast(95.0));
            bars.push((name, rate));
        }
        let Some(broker) = &server.broker else { continue };
        let (peer, records) = (&broker.driver, options.count(PLAIN_RECORDS));
        let topic = load::stream(&client, load::records(records)).await?;
        let request = json!({"do": "plain", "topic": topic, "handler_ms": HANDLER_TIME.as_millis()});
        let rates = (0..options.runs).map(|_| Ok(peer.work(request.clone(), records)?.rate()));
        let (rate, name) = (rates.collect::<Result<Samples>>()?, peer.name("Kafka")? + " consumer, any keys");
        report.row(&name, [rate.show(""), String::new(), String::new(), String::new()]);
        bars.push((name, rate));
    }
    report.panel(&title, "records a second; more is better", bars);
    Ok(())
}

/// What a handler really takes with nothing else going on, since timers round up.
async fn handler_time(options: &Options) -> f64 {
    let (started, rounds) = (Instant::now(), options.count(200));
    for _ in 0..rounds {
        tokio::time::sleep(HANDLER_TIME).await;
    }
    started.elapsed().as_secs_f64() / rounds as f64
}

/// Gives the rate, and the ideal one. That is set by the busiest key, or else by all the work shared out evenly.
async fn measure(client: &Client, stream: &str, records: u64, handler_time: f64) -> Result<[f64; 2]> {
    let (keys, started) = (RefCell::new(vec![Key::default(); load::KEYS]), Instant::now());
    let handler = async |record: weirgate_client::Record| {
        let number = load::key_number(record.key()).unwrap_or(0);
        let was_running = std::mem::replace(&mut keys.borrow_mut()[number].is_running, true);
        tokio::time::sleep(HANDLER_TIME).await;
        let key = &mut keys.borrow_mut()[number];
        key.was_out_of_order |= was_running || record.offset() < key.next_offset;
        (key.is_running, key.next_offset) = (false, record.offset() + 1);
        key.records += 1;
    };
    client.group(stream, &unused_name()).from("start").drain(HANDLERS, handler).await?;
    let (took, keys) = (started.elapsed().as_secs_f64(), keys.into_inner());
    ensure!(!keys.iter().any(|key| key.was_out_of_order), "a key ran out of order");
    ensure!(keys.iter().map(|key| key.records).sum::<u64>() == records, "some record was missed or repeated");
    let least =
        handler_time * keys.iter().map(|key| key.records).fold(records.div_ceil(HANDLERS as u64), u64::max) as f64;
    Ok([took, least].map(|seconds| records as f64 / seconds))
}
