//! Measures how close many slow handlers on one partition come to the highest rate that key order allows.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use weirgate_client::{Client, Record};

use crate::report::{Aim, Bar, Report, Samples, format_number};
use crate::rig::{Peer, Server};
use crate::{Options, load, unused_name};

const HANDLERS: usize = 256;
const HANDLER_TIME: Duration = Duration::from_millis(10);
/// A plain Kafka consumer gets only this many records, because it runs one at a time, whatever their keys.
const PLAIN_CONSUMER_RECORDS: u64 = 300;

/// One distribution of keys. Each has enough records to take about ten seconds.
struct Case {
    name: &'static str,
    zipf_exponent: f64,
    records: u64,
}

const CASES: [Case; 3] = [
    Case { name: "even", zipf_exponent: 0.0, records: 200_000 },
    Case { name: "Zipf 0.5", zipf_exponent: 0.5, records: 200_000 },
    Case { name: "Zipf 1", zipf_exponent: 1.0, records: 8_000 },
];

/// What the handlers have seen of one key.
#[derive(Clone, Default)]
struct KeyState {
    handled: u64,
    /// The key's next record must have at least this offset.
    next_offset: u64,
    is_running: bool,
    /// True if two of the key's records ever overlapped, or ran in the wrong order.
    was_out_of_order: bool,
}

/// The records a second that one run reached, and the most that key order would have allowed.
struct Rates {
    actual: f64,
    ideal: f64,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let title = format!("{HANDLERS} handlers of {HANDLER_TIME:?}, on one partition");
    let mut bars = Vec::new();
    report.start_table(&title, &["", "records a second", "the ideal", "of the ideal", "node CPU a record"]);
    let handler_seconds = measure_handler_seconds(options).await;
    for engine in options.engines() {
        let server = Server::start(options, engine)?;
        let client = server.client()?;
        for case in CASES {
            bars.push(run_case(options, report, &server, &client, case, handler_seconds).await?);
        }
        if let Some(broker) = &server.broker {
            bars.push(run_plain_consumer(options, report, &client, &broker.driver).await?);
        }
    }
    report.add_panel(&title, "records a second; more is better", bars);
    Ok(())
}

/// Measures weirgate with one distribution of keys, adds the row to the report, and returns its bar for the chart.
async fn run_case(
    options: &Options,
    report: &mut Report,
    server: &Server,
    client: &Client,
    case: Case,
    handler_seconds: f64,
) -> Result<Bar> {
    let records = options.scaled_count(case.records);
    let stream = load::create_stream(client, load::zipf_records(records, case.zipf_exponent)).await?;
    let mut runs = Vec::new();
    let mut cpu_micros_each = Vec::new();
    for _ in 0..options.runs {
        let cpu_before = server.cpu_seconds()?;
        runs.push(drain(client, &stream, records, handler_seconds).await?);
        cpu_micros_each.push(1e6 * (server.cpu_seconds()? - cpu_before) / records as f64);
    }
    let name = format!("{}, {} keys", server.name(), case.name);
    let rate = Samples::of(&runs, |run| run.actual);
    let ideal = Samples::of(&runs, |run| run.ideal);
    let percent = rate.divided_by(&ideal).times(100.0);
    let cpu = format_number(Samples::from_iter(cpu_micros_each).median()) + " µs";
    report.add_row(&name, [rate.show(""), format_number(ideal.median()), percent.show("%"), cpu]);
    report.add_aim(&format!("{HANDLERS} slow handlers, {name}: of the ideal"), percent, "%", Aim::AtLeast(95.0));
    Ok(Bar { name, samples: rate })
}

/// Measures Kafka's own consumer with the same handler, adds the row to the report, and returns its bar for the chart.
async fn run_plain_consumer(options: &Options, report: &mut Report, client: &Client, peer: &Peer) -> Result<Bar> {
    let records = options.scaled_count(PLAIN_CONSUMER_RECORDS);
    let topic = load::create_stream(client, load::records(records)).await?;
    let request = json!({"do": "plain", "topic": topic, "handler_ms": HANDLER_TIME.as_millis()});
    let mut rates = Vec::new();
    for _ in 0..options.runs {
        rates.push(peer.time_work(request.clone(), records)?.rate());
    }
    let rate = Samples::from_iter(rates);
    let name = peer.name_with_version("Kafka")? + " consumer, any keys";
    report.add_row(&name, [rate.show(""), String::new(), String::new(), String::new()]);
    Ok(Bar { name, samples: rate })
}

/// Returns how long a handler's sleep really takes when nothing else is going on. Timers round up, so it is longer
/// than [`HANDLER_TIME`].
async fn measure_handler_seconds(options: &Options) -> f64 {
    let started = Instant::now();
    let rounds = options.scaled_count(200);
    for _ in 0..rounds {
        tokio::time::sleep(HANDLER_TIME).await;
    }
    started.elapsed().as_secs_f64() / rounds as f64
}

/// Times a drain of the stream in a new group, and checks that each key's records ran one at a time and in order.
async fn drain(client: &Client, stream: &str, records: u64, handler_seconds: f64) -> Result<Rates> {
    let keys = RefCell::new(vec![KeyState::default(); load::KEYS]);
    let started = Instant::now();
    let handler = async |record: Record| {
        let number = load::key_number(record.key()).unwrap_or(0);
        let was_running = std::mem::replace(&mut keys.borrow_mut()[number].is_running, true);
        tokio::time::sleep(HANDLER_TIME).await;
        let key = &mut keys.borrow_mut()[number];
        if was_running || record.offset() < key.next_offset {
            key.was_out_of_order = true;
        }
        key.is_running = false;
        key.next_offset = record.offset() + 1;
        key.handled += 1;
    };
    client.group(stream, &unused_name()).from("start").drain(HANDLERS, handler).await?;
    let seconds = started.elapsed().as_secs_f64();
    let keys = keys.into_inner();
    ensure!(!keys.iter().any(|key| key.was_out_of_order), "a key ran out of order");
    ensure!(keys.iter().map(|key| key.handled).sum::<u64>() == records, "some record was missed or repeated");
    // The ideal time is set by the busiest key, or by each handler's even share of the work if that is more.
    let busiest_key_records = keys.iter().map(|key| key.handled).max().unwrap_or(0);
    let even_share = records.div_ceil(HANDLERS as u64);
    let ideal_seconds = handler_seconds * busiest_key_records.max(even_share) as f64;
    Ok(Rates { actual: records as f64 / seconds, ideal: records as f64 / ideal_seconds })
}
