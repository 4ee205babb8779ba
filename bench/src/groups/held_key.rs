//! Measures what one held key with a huge backlog costs the other keys, the node's memory and a restart.
//!
//! It also shows how far the peers get with a held key before they stop.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use weirgate_client::{Client, NewRecord, Record, Verdict};

use super::CONCURRENCY;
use crate::report::{Aim, Report, Samples, format_number};
use crate::rig::process::flush_disks;
use crate::rig::{Broker, JetStream, Server, Timing};
use crate::{Options, load, unused_name};

/// The held key has this many records, and as many records of other keys are mixed in with them.
const BACKLOG: u64 = 10_000_000;
/// This many records of other keys follow the backlog. A second stream has just as many, and no held key.
const UNMIXED: u64 = 4_000_000;
/// The peers get a backlog of this size.
const PEERS_BACKLOG: u64 = 100_000;
const HELD_KEY: &[u8] = b"held-key";

/// A stream, and how many records of keys other than the held one are in each of its two parts.
struct Stream {
    name: String,
    /// In the first part, each of these records follows one of the held key's. So this is also the key's backlog.
    mixed: u64,
    /// The second part has only these records.
    unmixed: u64,
}

/// How long the other keys' records took in each part of a [`Stream`].
struct PartTimings {
    mixed: Timing,
    unmixed: Timing,
}

/// Returns `backlog` records of the held key, each followed by a record of another key.
fn mixed_records(backlog: u64) -> impl Iterator<Item = NewRecord> {
    load::records(backlog).flat_map(|other| [load::record(HELD_KEY.into()), other])
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    for engine in options.engines() {
        let mut server = Server::start(options, engine)?;
        measure_weirgate(options, report, &mut server).await?;
        report.start_table(
            &format!("Peers of {}, with a held key's record before each of {PEERS_BACKLOG} others", server.name()),
            &["", "others handled", "what stops it"],
        );
        match &server.broker {
            None => try_jetstream(report)?,
            Some(broker) => try_kafka_clients(report, &server, broker).await?,
        }
    }
    Ok(())
}

fn try_jetstream(report: &mut Report) -> Result<()> {
    let jetstream = JetStream::start()?;
    let name = unused_name();
    let peer = &jetstream.driver;
    let records = PEERS_BACKLOG;
    peer.ask(json!({"do": "fill", "stream": name, "records": records, "bytes": load::VALUE_BYTES, "held": true}))?;
    for (max_pending, how) in [(1000, "by default"), (-1, "with no limit on pending acks")] {
        let request = json!({"do": "held", "stream": name, "group": name, "records": records, "pending": max_pending});
        let system = peer.name_with_version("JetStream")?;
        add_peer_row(report, &format!("{system}, {how}"), &peer.ask(request)?);
    }
    Ok(())
}

async fn try_kafka_clients(report: &mut Report, server: &Server, broker: &Broker) -> Result<()> {
    let peer = &broker.driver;
    let topic = load::create_stream(&server.client()?, mixed_records(PEERS_BACKLOG)).await?;
    for (kind, client) in [("plain", "consumer"), ("share", "share group")] {
        let request = json!({"do": "held", "with": kind, "topic": topic, "group": kind, "records": PEERS_BACKLOG});
        let system = peer.name_with_version("Kafka")?;
        add_peer_row(report, &format!("{system} {client}"), &peer.ask(request)?);
    }
    Ok(())
}

/// Reports how many records of other keys a peer handled, and what stopped it.
fn add_peer_row(report: &mut Report, name: &str, answer: &Value) {
    report.add_row(name, [answer["others"].to_string(), answer["why"].as_str().unwrap_or_default().into()]);
}

/// All that is measured of weirgate. The three rates are of the other keys' records.
struct Figures {
    backlog: u64,
    rate_with_no_key_held: Samples,
    rate_when_mixed: Samples,
    rate_after_backlog: Samples,
    /// The timing of the held key's own records, once it is released.
    release: Timing,
    restart_time: Duration,
    peak_mib: f64,
}

async fn measure_weirgate(options: &Options, report: &mut Report, server: &mut Server) -> Result<()> {
    let client = server.client()?;
    let backlog = options.scaled_count(BACKLOG);
    let unmixed = options.scaled_count(UNMIXED);
    let name = load::create_stream(&client, load::records(unmixed)).await?;
    let plain_stream = Stream { name, mixed: 0, unmixed };
    let name = load::create_stream(&client, mixed_records(backlog).chain(load::records(unmixed))).await?;
    let held_stream = Stream { name, mixed: backlog, unmixed };
    flush_disks()?;
    server.restart()?;

    let mut plain_runs = Vec::new();
    let mut held_runs = Vec::new();
    let mut last_group = String::new();
    for _ in 0..options.runs {
        last_group = unused_name();
        plain_runs.push(drain_other_keys(&client, &plain_stream, &last_group, &Cell::new(0)).await?);
        held_runs.push(drain_other_keys(&client, &held_stream, &last_group, &Cell::new(0)).await?);
    }
    let release = release_held_key(server, &held_stream, &last_group).await?;
    let peak_mib_before_kill = server.peak_mib()?;

    let handled = Cell::new(0);
    let group = unused_name();
    let draining = drain_other_keys(&client, &held_stream, &group, &handled);
    let (_, restart_time) = tokio::try_join!(draining, kill_after_backlog(server, &held_stream, &handled))?;

    let figures = Figures {
        backlog,
        rate_with_no_key_held: Samples::of(&plain_runs, |run| run.unmixed.rate()),
        rate_when_mixed: Samples::of(&held_runs, |run| run.mixed.rate()),
        rate_after_backlog: Samples::of(&held_runs, |run| run.unmixed.rate()),
        release,
        restart_time,
        peak_mib: peak_mib_before_kill.max(server.peak_mib()?),
    };
    report_figures(report, server.name(), &figures);
    Ok(())
}

fn report_figures(report: &mut Report, system: &str, figures: &Figures) {
    let title = format!("One held key with {} records behind it: {system}, no-op handlers", figures.backlog);
    report.start_table(&title, &["", "", "of that"]);
    report.add_row("other keys, with no key held", [figures.rate_with_no_key_held.show(" a second"), String::new()]);
    for (when, rate) in [
        ("while every other record is the held key's", &figures.rate_when_mixed),
        ("with all of those waiting", &figures.rate_after_backlog),
    ] {
        let percent = rate.divided_by(&figures.rate_with_no_key_held).times(100.0);
        report.add_row(when, [rate.show(" a second"), percent.show("%")]);
        report.add_aim(&format!("a held key, {system}: other keys' rate {when}"), percent, "%", Aim::AtLeast(90.0));
    }
    let release_rate = format_number(figures.release.rate()) + " a second";
    report.add_row("the key's own records, once it is released", [release_rate, String::new()]);
    let restart_time = format_number(figures.restart_time.as_secs_f64()) + " s";
    report.add_row("from a start after kill -9 to the next record", [restart_time, String::new()]);
    report.add_row("the node's peak memory", [format_number(figures.peak_mib) + " MiB", String::new()]);
    let peak_mib = Samples::from(figures.peak_mib);
    report.add_aim(&format!("a held key, {system}: peak memory"), peak_mib, " MiB", Aim::AtMost(256.0));
}

/// Drains the stream while holding the held key, and counts the other keys' records in `handled`.
///
/// The mixed part is timed from its first handled record to its last. The unmixed part is timed from then until every
/// ack is durable.
async fn drain_other_keys(client: &Client, stream: &Stream, group: &str, handled: &Cell<u64>) -> Result<PartTimings> {
    let mixed = stream.mixed;
    let unmixed = stream.unmixed;
    let first_ran_at = Cell::new(Instant::now());
    let last_mixed_ran_at = Cell::new(first_ran_at.get());
    let handler = async |record: Record| {
        if record.key() == Some(HELD_KEY) {
            return Verdict::hold("held for the benchmark");
        }
        handled.set(handled.get() + 1);
        if handled.get() == 1 {
            first_ran_at.set(Instant::now());
        }
        // If the stream has no mixed part, the unmixed part is timed from its own first record.
        if handled.get() == mixed.max(1) {
            last_mixed_ran_at.set(Instant::now());
        }
        Verdict::ack()
    };
    let drained = client.group(&stream.name, group).from("start").drain(CONCURRENCY, handler).await?;
    ensure!(handled.get() == mixed + unmixed, "{} of {} records ran", handled.get(), mixed + unmixed);
    let expected_held_keys = if mixed > 0 { 1 } else { 0 };
    ensure!(drained.held == expected_held_keys, "{} keys are held", drained.held);
    let mixed_seconds = (last_mixed_ran_at.get() - first_ran_at.get()).as_secs_f64();
    Ok(PartTimings {
        mixed: Timing { count: mixed, seconds: mixed_seconds },
        unmixed: Timing::since(last_mixed_ran_at.get(), unmixed),
    })
}

/// Releases the held key in `group`, and times its backlog. Checks that the key's records all run in order.
async fn release_held_key(server: &Server, stream: &Stream, group: &str) -> Result<Timing> {
    let backlog = stream.mixed;
    let started = Instant::now();
    let next_offset = Cell::new(0);
    server.run(&format!("group retry {} {group} --all", stream.name)).context("cannot release the key")?;
    let handler = async |record: Record| {
        // The held key's records are at the even offsets.
        if record.offset() == next_offset.get() {
            next_offset.set(record.offset() + 2);
        }
    };
    server.client()?.group(&stream.name, group).drain(CONCURRENCY, handler).await?;
    ensure!(next_offset.get() == 2 * backlog, "the key's records did not all run in order");
    Ok(Timing::since(started, backlog))
}

/// Kills the node once `handled` shows that the stream's mixed part is done, and starts it again.
/// Returns the time from that start until a newly granted record runs.
async fn kill_after_backlog(server: &mut Server, stream: &Stream, handled: &Cell<u64>) -> Result<Duration> {
    let pause = || tokio::time::sleep(Duration::from_millis(1));
    while handled.get() < stream.mixed {
        pause().await;
    }
    server.kill();
    // The reader first gets time to finish the records that it had been granted before the kill.
    tokio::time::sleep(Duration::from_millis(100)).await;
    let handled_before = handled.get();
    let has_records_left = handled_before < stream.mixed + stream.unmixed;
    let started = Instant::now();
    server.start_again()?;
    while has_records_left && handled.get() == handled_before {
        pause().await;
    }
    Ok(started.elapsed())
}
