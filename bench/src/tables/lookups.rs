//! Compares an upsert table with a Kafka Streams store behind a plain HTTP handler, at loading and at lookups.

use std::cell::RefCell;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::json;
use tempfile::TempDir;

use super::ingest;
use crate::report::{Aim, Report, format_number};
use crate::rig::{Broker, Http, Peer, Race, Server, TimedAnswer, Timing};
use crate::{Options, load, unused_name};

const KEYS: u64 = 2_000_000;
const CONNECTIONS: usize = 32;
/// Each run of lookups lasts this long.
const LOOKUP_SECONDS: u64 = 4;
/// Java is slow to compile its lookups, so Kafka Streams gets this many extra runs that do not count.
const JAVA_WARM_UPS: usize = 7;

/// Kafka Streams, as a peer.
struct KafkaStreams {
    /// The name in the report, with the version.
    name: String,
    /// The store that was loaded last, if any has been.
    store: RefCell<Option<StreamsStore>>,
    driver: Peer,
}

/// A store that Kafka Streams has loaded, and serves over HTTP.
struct StreamsStore {
    address: String,
    _folder: TempDir,
}

impl KafkaStreams {
    /// Starts a Java process apart from the broker's shared one, because the last store runs until its process ends.
    fn start(broker: &Broker) -> Result<Self> {
        let driver = Peer::kafka(&broker.address, broker.pid)?;
        let name = driver.name_with_version("Kafka Streams")?;
        Ok(Self { name, store: RefCell::new(None), driver })
    }

    /// Stops any earlier store, and times loading a topic of `keys` records into a new one.
    fn load_store(&self, topic: &str, keys: u64) -> Result<Timing> {
        // The earlier store is bound to a name, so that its folder is removed only after it has stopped.
        if let Some(_earlier_store) = self.store.take() {
            self.driver.ask(json!({"do": "stop-streams"}))?;
        }
        let folder = tempfile::tempdir()?;
        let group = unused_name();
        let request =
            json!({"do": "streams", "topic": topic, "group": group, "records": keys, "folder": folder.path()});
        let TimedAnswer { seconds, answer } = self.driver.ask_timed(request)?;
        let address = answer["address"].as_str().context("no address")?.to_owned();
        self.store.replace(Some(StreamsStore { address, _folder: folder }));
        Ok(Timing { count: keys, seconds })
    }

    /// Returns the address that the store serves on, or `None` if no store has been loaded.
    fn address(&self) -> Option<String> {
        self.store.borrow().as_ref().map(|store| store.address.clone())
    }
}

/// Says where lookups are sent.
#[derive(Clone, Copy)]
struct Endpoint<'a> {
    address: &'a str,
    table: &'a str,
    /// The URL's query string with its `?`, or nothing.
    query: &'a str,
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let keys = options.scaled_count(KEYS);
    for engine in options.engines() {
        let mut server = Server::start(options, engine)?;
        let stream = load::create_stream(&server.client()?, (0..keys).map(load::keyed_order)).await?;
        let peer = server.broker.as_deref().map(KafkaStreams::start).transpose()?;
        compare_ingest(options, report, &server, peer.as_ref(), &stream, keys).await?;
        compare_lookups(options, report, &server, peer.as_ref(), keys).await?;
        if server.broker.is_none() {
            measure_restart_and_index(report, &mut server, keys)?;
        }
    }
    Ok(())
}

/// Races loading the stream into an upsert table against loading it into a store. The lookups then use both.
async fn compare_ingest(
    options: &Options,
    report: &mut Report,
    server: &Server,
    peer: Option<&KafkaStreams>,
    stream: &str,
    keys: u64,
) -> Result<()> {
    let ours = server.name();
    let mut race = Race::default();
    race.enter(ours, "typed columns; files synced", server.sides(), async move || {
        ingest(server, stream, " --upsert", keys, keys)
    });
    if let Some(peer) = peer {
        let sides = peer.driver.sides_as_server(None);
        race.enter(&peer.name, "values unparsed; store not synced", sides, async move || peer.load_store(stream, keys));
    }
    let scores = race.run(options).await?;
    let times_only_the_peer = peer.is_some_and(|peer| peer.name.contains(&options.only));
    if !ours.contains(&options.only) && !times_only_the_peer {
        // `--only` has left weirgate out of this race, but the later steps still need its table.
        ingest(server, stream, " --upsert", keys, keys)?;
    }
    let engine = if peer.is_some() { "on Kafka" } else { "embedded" };
    report.add_race(&format!("Upsert ingest of {keys} keys, {engine}"), "record", &scores);
    let ratio = peer.and_then(|peer| scores.ratio(ours, &peer.name));
    report.add_aim("upsert ingest: times Kafka Streams", ratio, "", Aim::AtLeast(2.0));
    Ok(())
}

/// Races lookups in the upsert table, under two bounds on staleness, against lookups in the peer's store.
async fn compare_lookups(
    options: &Options,
    report: &mut Report,
    server: &Server,
    peer: Option<&KafkaStreams>,
    keys: u64,
) -> Result<()> {
    let store_address = peer.and_then(KafkaStreams::address);
    let within_a_second = format!("{}, staleness 1s", server.name());
    let exact = format!("{}, staleness 0s", server.name());
    let mut race = Race::default();
    for (name, promise, query) in
        [(&within_a_second, "at most 1 s old", "?staleness=1s"), (&exact, "has every write", "")]
    {
        let endpoint = Endpoint { address: server.address(), table: "orders", query };
        race.enter(name, promise, server.sides(), async move || time_lookups(options, endpoint, keys).await);
    }
    if let Some(peer) = peer
        && let Some(address) = store_address.as_deref()
    {
        let endpoint = Endpoint { address, table: "t", query: "" };
        for _ in 0..JAVA_WARM_UPS {
            time_lookups(options, endpoint, keys).await?;
        }
        let sides = peer.driver.sides_as_server(Some(std::process::id()));
        race.enter(&peer.name, "of unknown age", sides, async move || time_lookups(options, endpoint, keys).await);
    }
    let scores = race.run(options).await?;
    let engine = if peer.is_some() { "on Kafka" } else { "embedded" };
    report.add_race(&format!("Lookups over {CONNECTIONS} HTTP connections, {engine}"), "lookup", &scores);
    let ratio = peer.and_then(|peer| scores.ratio(&within_a_second, &peer.name));
    report.add_aim("lookups over HTTP, at most 1 s old: times Kafka Streams", ratio, "", Aim::AtLeast(2.0));
    Ok(())
}

/// Looks up random keys for a fixed time, with one call at a time on each connection, and checks every answer.
async fn time_lookups(options: &Options, endpoint: Endpoint<'_>, keys: u64) -> Result<Timing> {
    let Endpoint { address, table, query } = endpoint;
    let started = Instant::now();
    let time = options.scaled_seconds(LOOKUP_SECONDS);
    let caller = async |_| {
        let mut http = Http::connect(address).await?;
        let mut calls: u64 = 0;
        while started.elapsed() < time {
            let id = fastrand::u64(..keys);
            let row = http.call(&format!("GET /v1/tables/{table}/rows/order-{id}{query}"), "").await?;
            ensure!(row.starts_with(&format!(r#"{{"row":{{"id":{id},"#)), "an answer was wrong: {row}");
            calls += 1;
        }
        Ok(calls)
    };
    let calls = try_join_all((0..CONNECTIONS).map(caller)).await?;
    Ok(Timing::since(started, calls.into_iter().sum()))
}

/// Reports how long the upsert table takes to answer again after the node is killed, and the size of its index.
fn measure_restart_and_index(report: &mut Report, server: &mut Server, keys: u64) -> Result<()> {
    let index_bytes = server.run("table show orders")?[0]["index_bytes"].as_f64().context("no index")?;
    let killed = Instant::now();
    server.kill();
    server.start_again()?;
    server.run("get orders order-0 --wait 10m")?;
    report.start_table(&format!("An upsert table of {keys} keys"), &["", ""]);
    report.add_row("from kill -9 to the next answer", [format_number(killed.elapsed().as_secs_f64()) + " s"]);
    report.add_row("its index", [format_number(index_bytes / keys as f64) + " bytes a key"]);
    Ok(())
}
