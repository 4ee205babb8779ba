//! What one held key with a huge backlog costs the other keys, the node's memory, and a restart; and where peers stop.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use weirgate_client::{Client, NewRecord, Record, Verdict};

use super::CONCURRENCY;
use crate::report::{Aim, Report, Samples, number};
use crate::rig::process::flush_disks;
use crate::rig::{Done, JetStream, Server};
use crate::unused_name;
use crate::{Options, load};

const BACKLOG: u64 = 10_000_000;
/// Other keys' records with no held one among them: in a stream of their own, and after the backlog.
const UNMIXED: u64 = 4_000_000;
const PEERS_BACKLOG: u64 = 100_000;
const HELD_KEY: &[u8] = b"held-key";

/// Every other record is the held key's.
fn mixed(backlog: u64) -> impl Iterator<Item = NewRecord> {
    load::records(backlog).flat_map(|other| [load::record(HELD_KEY.into()), other])
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    for engine in options.engines() {
        let mut server = Server::start(options, engine)?;
        measure(options, report, &mut server).await?;
        let records = PEERS_BACKLOG;
        report.table(
            &format!("Peers of {}, with a held key's record before each of {records} others", server.name()),
            &["", "others handled", "what stops it"],
        );
        let mut show = |name: String, answer: Value| {
            report.row(&name, [answer["others"].to_string(), answer["why"].as_str().unwrap_or_default().into()]);
        };
        let Some(broker) = &server.broker else {
            let (jetstream, name) = (JetStream::start()?, unused_name());
            let peer = &jetstream.driver;
            peer.ask(json!({"do": "fill", "stream": name, "records": records, "bytes": 100, "held": true}))?;
            for (pending, how) in [(1000, "by default"), (-1, "with no limit on pending acks")] {
                let request =
                    json!({"do": "held", "stream": name, "group": name, "records": records, "pending": pending});
                show(format!("{}, {how}", peer.name("JetStream")?), peer.ask(request)?);
            }
            continue;
        };
        let (peer, topic) = (&broker.driver, load::stream(&server.client()?, mixed(records)).await?);
        for (with, client) in [("plain", "consumer"), ("share", "share group")] {
            let request = json!({"do": "held", "with": with, "topic": topic, "group": with, "records": records});
            show(format!("{} {client}", peer.name("Kafka")?), peer.ask(request)?);
        }
    }
    Ok(())
}

async fn measure(options: &Options, report: &mut Report, server: &mut Server) -> Result<()> {
    let (client, [backlog, unmixed]) = (server.client()?, [BACKLOG, UNMIXED].map(|count| options.count(count)));
    let alone = load::stream(&client, load::records(unmixed)).await?;
    let held = load::stream(&client, mixed(backlog).chain(load::records(unmixed))).await?;
    flush_disks()?;
    server.restart()?;

    let (mut runs, mut group) = (Vec::new(), String::new());
    for _ in 0..options.runs {
        group = unused_name();
        let [_, alone] = work(&client, (&alone, &group), [0, unmixed], &Cell::new(0)).await?;
        let [among, after] = work(&client, (&held, &group), [backlog, unmixed], &Cell::new(0)).await?;
        runs.push([alone.rate(), among.rate(), after.rate()]);
    }
    let swept = release(server, (&held, &group), backlog).await?;
    let (peak, done, group) = (server.peak_mib()?, Cell::new(0), unused_name());
    let working = work(&client, (&held, &group), [backlog, unmixed], &done);
    let (_, restart) = tokio::try_join!(working, kill_at(server, [backlog, backlog + unmixed], &done))?;

    let (name, [alone, among, after], peak) = (server.name(), Samples::of_each(&runs), peak.max(server.peak_mib()?));
    report
        .table(&format!("One held key with {backlog} records behind it: {name}, no-op handlers"), &["", "", "of that"]);
    report.row("other keys, with no key held", [alone.show(" a second"), String::new()]);
    for (when, rate) in [("while every other record is the held key's", among), ("with all of those waiting", after)] {
        let share = rate.over(&alone).times(100.0);
        report.row(when, [rate.show(" a second"), share.show("%")]);
        report.target(&format!("a held key, {name}: other keys' rate {when}"), share, "%", Aim::AtLeast(90.0));
    }
    report.row("the key's own records, once it is released", [number(swept.rate()) + " a second", String::new()]);
    report.row("from a start after kill -9 to the next record", [number(restart.as_secs_f64()) + " s", String::new()]);
    report.row("the node's peak memory", [number(peak) + " MiB", String::new()]);
    report.target(&format!("a held key, {name}: peak memory"), Samples::from(peak), " MiB", Aim::AtMost(256.0));
    Ok(())
}

/// Times the other keys' records that are among the held key's, and then those after, until all are durably done.
async fn work(
    client: &Client,
    (stream, group): (&str, &str),
    [among, after]: [u64; 2],
    done: &Cell<u64>,
) -> Result<[Done; 2]> {
    // When the first record ran, and the last of those among the held key's.
    let [started, passed] = [Instant::now(); 2].map(Cell::new);
    let handler = async |record: Record| {
        if record.key() == Some(HELD_KEY) {
            return Verdict::hold("held for the benchmark");
        }
        done.set(done.get() + 1);
        if done.get() == 1 {
            started.set(Instant::now());
        }
        if done.get() == among.max(1) {
            passed.set(Instant::now());
        }
        Verdict::ack()
    };
    let drained = client.group(stream, group).from("start").drain(CONCURRENCY, handler).await?;
    ensure!(done.get() == among + after, "{} of {} records ran", done.get(), among + after);
    ensure!(drained.held == among.min(1), "{} keys are held", drained.held);
    Ok([Done { count: among, seconds: (passed.get() - started.get()).as_secs_f64() }, Done::since(passed.get(), after)])
}

async fn release(server: &Server, (stream, group): (&str, &str), backlog: u64) -> Result<Done> {
    let (started, next) = (Instant::now(), Cell::new(0));
    server.json(&format!("group retry {stream} {group} --all"), "").context("cannot release the key")?;
    let handler = async |record: Record| next.update(|next| if record.offset() == next { next + 2 } else { next });
    server.client()?.group(stream, group).drain(CONCURRENCY, handler).await?;
    ensure!(next.get() == 2 * backlog, "the key's records did not all run in order");
    Ok(Done::since(started, backlog))
}

/// Kills the server once so many records of all are done. Gives the time from its start until a newly granted record runs.
async fn kill_at(server: &mut Server, [some, all]: [u64; 2], done: &Cell<u64>) -> Result<Duration> {
    let pause = || tokio::time::sleep(Duration::from_millis(1));
    while done.get() < some {
        pause().await;
    }
    server.kill();
    // The reader first works off what it had in hand.
    tokio::time::sleep(Duration::from_millis(100)).await;
    let (before, started) = (done.get(), Instant::now());
    server.start_again()?;
    while done.get() == before && before < all {
        pause().await;
    }
    Ok(started.elapsed())
}
