//! Compares `SetCursor` with Kafka's own commit of an offset, and measures what a great many cursors cost.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use weirgate_client::Client;

use crate::report::{Aim, Report, format_number};
use crate::rig::{Race, Server, Timing};
use crate::{Options, load, unused_name};

const CALLERS: usize = 64;
const CALLS_EACH: u64 = 1000;
const ON_ONE_CLIENT: &str = "weirgate, on one client";
const ON_OWN_CONNECTIONS: &str = "weirgate, a connection each";

const MANY_CURSORS: u64 = 300_000;
/// Each of the many cursors is set this many times.
const ROUNDS: u64 = 6;
const SETS_IN_FLIGHT: usize = 512;

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    for engine in options.engines() {
        let mut server = Server::start(options, engine)?;
        let stream = load::create_stream(&server.client()?, load::records(CALLS_EACH)).await?;
        compare_call_rates(options, report, &server, &stream).await?;
        if server.broker.is_none() && options.only.is_empty() {
            measure_many_cursors(options, report, &mut server, &stream).await?;
        }
    }
    Ok(())
}

/// Races `SetCursor` against a gRPC call that does nothing, and on Kafka against the Java consumer's `commitSync`.
async fn compare_call_rates(options: &Options, report: &mut Report, server: &Server, stream: &str) -> Result<()> {
    let calls_each = options.scaled_count(CALLS_EACH);
    let peer = server.broker.as_ref().map(|broker| &broker.driver);
    let channel = &Channel::from_shared(format!("http://{}", server.address()))?.connect().await?;
    let promise = if peer.is_some() { "in Kafka" } else { "synced" };
    let mut race = Race::default();
    let separate_clients = (0..CALLERS).map(|_| server.client()).collect::<Result<Vec<_>>>()?;
    let clones_of_one_client = vec![server.client()?; CALLERS];
    for (name, clients) in [(ON_ONE_CLIENT, clones_of_one_client), (ON_OWN_CONNECTIONS, separate_clients)] {
        race.enter(name, promise, server.sides(), async move || time_sets(&clients, stream, calls_each).await);
    }
    race.enter("weirgate, a gRPC call that does nothing", "", server.sides(), async move || {
        time_health_checks(channel, calls_each).await
    });
    let theirs = peer.map(|peer| peer.name_with_version("Kafka")).transpose()?.unwrap_or_default() + " commitSync";
    if let Some(peer) = peer {
        race.enter(&theirs, promise, peer.sides(), async move || peer.time_commits(stream, CALLERS, calls_each));
    }
    let scores = race.run(options).await?;
    let engine = if peer.is_some() { "on Kafka" } else { "embedded" };
    report.add_race(&format!("`SetCursor` from {CALLERS} callers, {engine}"), "call", &scores);
    for (ours, how) in [(ON_ONE_CLIENT, "on one client"), (ON_OWN_CONNECTIONS, "with a connection each")] {
        let work = format!("`SetCursor` on Kafka, {CALLERS} callers {how}: times `commitSync`");
        report.add_aim(&work, scores.ratio(ours, &theirs), "", Aim::AtLeast(3.0));
    }
    Ok(())
}

/// Times one task for each client, each of which sets a cursor of its own again and again.
async fn time_sets(clients: &[Client], stream: &str, calls_each: u64) -> Result<Timing> {
    let started = Instant::now();
    let callers = clients.iter().map(|client| tokio::spawn(set_in_turn(client.clone(), stream.into(), calls_each)));
    for result in try_join_all(callers).await? {
        result?;
    }
    Ok(Timing::since(started, CALLERS as u64 * calls_each))
}

/// Sets a new cursor to each offset from 1 to `sets`, with one call at a time.
async fn set_in_turn(client: Client, stream: String, sets: u64) -> Result<()> {
    let cursor = client.cursor(&stream, &unused_name());
    for offset in 1..=sets {
        ensure!(cursor.set(offset).await? == offset, "a cursor did not move");
    }
    Ok(())
}

/// Times as many health checks as [`time_sets`] makes calls, all on one connection. This shows the cost of gRPC alone.
async fn time_health_checks(channel: &Channel, calls_each: u64) -> Result<Timing> {
    let started = Instant::now();
    let callers = (0..CALLERS).map(|_| tokio::spawn(check_in_turn(HealthClient::new(channel.clone()), calls_each)));
    for result in try_join_all(callers).await? {
        result?;
    }
    Ok(Timing::since(started, CALLERS as u64 * calls_each))
}

async fn check_in_turn(mut client: HealthClient<Channel>, checks: u64) -> Result<()> {
    for _ in 0..checks {
        client.check(HealthCheckRequest::default()).await?;
    }
    Ok(())
}

fn cursor_name(number: u64) -> String {
    format!("cursor-{number:07}")
}

/// Sets this many different cursors to `offset`, with many calls in flight.
pub async fn set_many(client: &Client, stream: &str, cursors: u64, offset: u64) -> Result<()> {
    let set = async |number| {
        let cursor = client.cursor(stream, &cursor_name(number));
        ensure!(cursor.set(offset).await? == offset, "a cursor did not move");
        Ok(())
    };
    futures::stream::iter(0..cursors).map(set).buffer_unordered(SETS_IN_FLIGHT).try_collect().await
}

/// Measures the journal's size, the node's memory, and the time of a restart, with a great many cursors.
async fn measure_many_cursors(options: &Options, report: &mut Report, server: &mut Server, stream: &str) -> Result<()> {
    let client = server.client()?;
    let cursors = options.scaled_count(MANY_CURSORS);
    let mut journal_sizes = Vec::new();
    for round in 1..=ROUNDS {
        set_many(&client, stream, cursors, round).await?;
        journal_sizes.push(format!("{:.0}", server.journal_mib()?));
    }
    let peak_mib = server.peak_mib()?;
    let killed = Instant::now();
    server.kill();
    server.start_again()?;
    let last = server.client()?.cursor(stream, &cursor_name(cursors - 1)).get().await?;
    ensure!(last == Some(ROUNDS), "a set was lost");
    report.start_table(&format!("{cursors} cursors on one partition, each set {ROUNDS} times"), &["", ""]);
    report.add_row("from kill -9 to the next answer", [format_number(killed.elapsed().as_secs_f64()) + " s"]);
    report.add_row("the journal after each round", [journal_sizes.join(", ") + " MiB"]);
    report.add_row("the node's peak memory", [format_number(peak_mib) + " MiB"]);
    Ok(())
}
