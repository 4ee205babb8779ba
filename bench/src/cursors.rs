//! `SetCursor` beside Kafka's own commit of an offset, and what many cursors cost.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use weirgate_client::Client;

use crate::report::{Aim, Report, number};
use crate::rig::{Done, Race, Server};
use crate::unused_name;
use crate::{Options, load};

const CALLERS: usize = 64;
const SETS_EACH: u64 = 1000;
const CURSORS: u64 = 300_000;
const ROUNDS: u64 = 6;
const ON_ONE_CLIENT: &str = "weirgate, on one client";
const ON_THEIR_OWN: &str = "weirgate, a connection each";

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    for engine in options.engines() {
        let mut server = Server::start(options, engine)?;
        let stream = load::stream(&server.client()?, load::records(SETS_EACH)).await?;
        race(options, report, &server, &stream).await?;
        if server.broker.is_none() && options.only.is_empty() {
            crowd(options, report, &mut server, &stream).await?;
        }
    }
    Ok(())
}

async fn race(options: &Options, report: &mut Report, server: &Server, stream: &str) -> Result<()> {
    let (each, peer) = (options.count(SETS_EACH), server.broker.as_ref().map(|broker| &broker.driver));
    let channel = &Channel::from_shared(format!("http://{}", server.address()))?.connect().await?;
    let (promise, mut race) = (if peer.is_some() { "in Kafka" } else { "synced" }, Race::default());
    let own = (0..CALLERS).map(|_| server.client()).collect::<Result<Vec<_>>>()?;
    for (name, clients) in [(ON_ONE_CLIENT, vec![server.client()?; CALLERS]), (ON_THEIR_OWN, own)] {
        race.enter(name, promise, server.sides(), async move || {
            let started = Instant::now();
            let callers = clients.iter().map(|client| tokio::spawn(set_in_turn(client.clone(), stream.into(), each)));
            try_join_all(callers).await?.into_iter().collect::<Result<()>>()?;
            Ok(Done::since(started, CALLERS as u64 * each))
        });
    }
    race.enter("weirgate, a gRPC call that does nothing", "", server.sides(), async move || {
        let started = Instant::now();
        let callers = (0..CALLERS).map(|_| tokio::spawn(check_in_turn(HealthClient::new(channel.clone()), each)));
        try_join_all(callers).await?.into_iter().collect::<Result<()>>()?;
        Ok(Done::since(started, CALLERS as u64 * each))
    });
    let theirs = peer.map(|peer| peer.name("Kafka")).transpose()?.unwrap_or_default() + " commitSync";
    if let Some(peer) = peer {
        race.enter(&theirs, promise, peer.sides(), async move || peer.commit(stream, CALLERS, each));
    }
    let (scores, engine) = (race.run(options).await?, if peer.is_some() { "on Kafka" } else { "embedded" });
    report.race(&format!("`SetCursor` from {CALLERS} callers, {engine}"), "call", &scores);
    for (ours, how) in [(ON_ONE_CLIENT, "on one client"), (ON_THEIR_OWN, "with a connection each")] {
        let work = format!("`SetCursor` on Kafka, {CALLERS} callers {how}: times `commitSync`");
        report.target(&work, scores.ratio(ours, &theirs), "", Aim::AtLeast(3.0));
    }
    Ok(())
}

async fn set_in_turn(client: Client, stream: String, sets: u64) -> Result<()> {
    let cursor = client.cursor(&stream, &unused_name());
    for offset in 1..=sets {
        ensure!(cursor.set(offset).await? == offset, "a cursor did not move");
    }
    Ok(())
}

async fn check_in_turn(mut client: HealthClient<Channel>, checks: u64) -> Result<()> {
    for _ in 0..checks {
        client.check(HealthCheckRequest::default()).await?;
    }
    Ok(())
}

/// Sets so many cursors to `offset`, many at once.
pub async fn set_many(client: &Client, stream: &str, cursors: u64, offset: u64) -> Result<()> {
    let set = async |number| {
        ensure!(
            client.cursor(stream, &format!("cursor-{number:07}")).set(offset).await? == offset,
            "a cursor did not move"
        );
        Ok(())
    };
    futures::stream::iter(0..cursors).map(set).buffer_unordered(512).try_collect().await
}

async fn crowd(options: &Options, report: &mut Report, server: &mut Server, stream: &str) -> Result<()> {
    let (client, cursors, mut sizes) = (server.client()?, options.count(CURSORS), Vec::new());
    for round in 1..=ROUNDS {
        set_many(&client, stream, cursors, round).await?;
        sizes.push(format!("{:.0}", server.journal_mib()?));
    }
    let (peak, killed) = (server.peak_mib()?, Instant::now());
    server.kill();
    server.start_again()?;
    let last = server.client()?.cursor(stream, &format!("cursor-{:07}", cursors - 1)).get().await?;
    ensure!(last == Some(ROUNDS), "a set was lost");
    report.table(&format!("{cursors} cursors on one partition, each set {ROUNDS} times"), &["", ""]);
    report.row("from kill -9 to the next answer", [number(killed.elapsed().as_secs_f64()) + " s"]);
    report.row("the journal after each round", [sizes.join(", ") + " MiB"]);
    report.row("the node's peak memory", [number(peak) + " MiB"]);
    Ok(())
}
