//! An upsert table beside a Kafka Streams store behind a plain HTTP handler.

use std::cell::RefCell;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::json;

use super::ingest;
use crate::report::{Aim, Report, number};
use crate::rig::{Broker, Done, Http, Peer, Race, Server};
use crate::unused_name;
use crate::{Options, load};

const KEYS: u64 = 2_000_000;
const CONNECTIONS: usize = 32;
const SECONDS: u64 = 4;
/// Java compiles this path slowly, so it gets so many more rounds that do not count.
const JAVA_WARM_UPS: usize = 7;

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let keys = options.count(KEYS);
    for engine in options.engines() {
        let mut server = Server::start(options, engine)?;
        let stream = load::stream(&server.client()?, (0..keys).map(load::keyed_order)).await?;
        race(options, report, &server, (&stream, keys)).await?;
        if server.broker.is_none() {
            let index = server.json("table show orders", "")?[0]["index_bytes"].as_f64().context("no index")?;
            let killed = Instant::now();
            server.kill();
            server.start_again()?;
            server.json("get orders order-0 --wait 10m", "")?;
            report.table(&format!("An upsert table of {keys} keys"), &["", ""]);
            report.row("from kill -9 to the next answer", [number(killed.elapsed().as_secs_f64()) + " s"]);
            report.row("its index", [number(index / keys as f64) + " bytes a key"]);
        }
    }
    Ok(())
}

/// Its store runs until the process ends.
fn own_driver(broker: &Broker) -> Result<Peer> {
    Peer::kafka(&broker.address, broker.process)
}

async fn race(options: &Options, report: &mut Report, server: &Server, (stream, keys): (&str, u64)) -> Result<()> {
    let (peer, ours) = (server.broker.as_deref().map(own_driver).transpose()?, server.name());
    let theirs = peer.as_ref().map(|peer| peer.name("Kafka Streams")).transpose()?.unwrap_or_default();
    // Its store's address and folder.
    let store = RefCell::new(None);
    let mut race = Race::default();
    race.enter(ours, "typed columns; files synced", server.sides(), async || {
        ingest(server, stream, " --upsert", [keys; 2])
    });
    if let Some(peer) = &peer {
        race.enter(&theirs, "values unparsed; store not synced", peer.sides_as_server(None), async || {
            if let Some(_folder) = store.take() {
                peer.ask(json!({"do": "stop-streams"}))?;
            }
            let (folder, group) = (tempfile::tempdir()?, unused_name());
            let request =
                json!({"do": "streams", "topic": stream, "group": group, "records": keys, "folder": folder.path()});
            let (seconds, answer) = peer.time(request)?;
            store.replace(Some((answer["address"].as_str().context("no address")?.to_owned(), folder)));
            Ok(Done { count: keys, seconds })
        });
    }
    let (scores, engine) = (race.run(options).await?, if peer.is_some() { "on Kafka" } else { "embedded" });
    report.race(&format!("Upsert ingest of {keys} keys, {engine}"), "record", &scores);
    report.target("upsert ingest: times Kafka Streams", scores.ratio(ours, &theirs), "", Aim::AtLeast(2.0));

    let (store, mut race) = (store.take(), Race::default());
    let [within_a_second, exact] = ["1s", "0s"].map(|staleness| format!("{ours}, staleness {staleness}"));
    for (name, promise, query) in
        [(&within_a_second, "at most 1 s old", "?staleness=1s"), (&exact, "has every write", "")]
    {
        race.enter(name, promise, server.sides(), async move || {
            look_up(options, server.address(), ["orders", query], keys).await
        });
    }
    if let Some((peer, (address, _))) = peer.as_ref().zip(store.as_ref()) {
        for _ in 0..JAVA_WARM_UPS {
            look_up(options, address, ["t", ""], keys).await?;
        }
        let sides = peer.sides_as_server(Some(std::process::id()));
        race.enter(&theirs, "of unknown age", sides, async move || look_up(options, address, ["t", ""], keys).await);
    }
    let scores = race.run(options).await?;
    report.race(&format!("Lookups over {CONNECTIONS} HTTP connections, {engine}"), "lookup", &scores);
    let ratio = scores.ratio(&within_a_second, &theirs);
    report.target("lookups over HTTP, at most 1 s old: times Kafka Streams", ratio, "", Aim::AtLeast(2.0));
    Ok(())
}

async fn look_up(options: &Options, address: &str, [table, query]: [&str; 2], keys: u64) -> Result<Done> {
    let (started, time) = (Instant::now(), options.seconds(SECONDS));
    let caller = async |_| {
        let (mut http, mut calls) = (Http::connect(address).await?, 0);
        while started.elapsed() < time {
            let id = fastrand::u64(..keys);
            let row = http.call(&format!("GET /v1/tables/{table}/rows/order-{id}{query}"), "").await?;
            ensure!(row.starts_with(&format!(r#"{{"row":{{"id":{id},"#)), "an answer was wrong: {row}");
            calls += 1;
        }
        Ok(calls)
    };
    let calls = try_join_all((0..CONNECTIONS).map(caller)).await?;
    Ok(Done::since(started, calls.into_iter().sum()))
}
