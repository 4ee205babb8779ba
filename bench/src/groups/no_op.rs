//! Handlers that do nothing, so that all the time goes on handing records out and keeping their acks.

use std::cell::Cell;
use std::time::Instant;

use anyhow::{Result, ensure};
use rdkafka::Message;
use serde_json::json;
use weirgate_client::{Client, Order};

use super::CONCURRENCY;
use crate::report::{Aim, Report};
use crate::rig::{Broker, Done, JetStream, Race, Server};
use crate::unused_name;
use crate::{Options, load};

/// Bytes in a value, and how many records.
const LOADS: [(usize, u64); 2] = [(100, 3_000_000), (1000, 1_000_000)];
const IN_KEY_ORDER: &str = "weirgate, order key";

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    for engine in options.engines() {
        for (bytes, records) in LOADS {
            let (server, records) = (Server::start(options, engine)?, options.count(records));
            let stream = load::stream(&server.client()?, load::sized(records, load::KEYS, bytes)).await?;
            match &server.broker {
                None => beside_jetstream(options, report, &server, (&stream, records, bytes)).await?,
                Some(broker) => beside_kafka(options, report, (&server, broker), (&stream, records, bytes)).await?,
            }
        }
    }
    Ok(())
}

async fn beside_jetstream(
    options: &Options,
    report: &mut Report,
    server: &Server,
    (stream, records, bytes): (&str, u64, usize),
) -> Result<()> {
    let (jetstream, client, mut race) = (JetStream::start()?, server.client()?, Race::default());
    let (peer, theirs) = (&jetstream.driver, jetstream.driver.name("JetStream")? + ", explicit acks");
    if theirs.contains(&options.only) {
        peer.ask(json!({"do": "fill", "stream": stream, "records": records, "bytes": bytes, "held": false}))?;
    }
    let orders = [
        (IN_KEY_ORDER, "key order; acks synced", Order::Key),
        ("weirgate, order partition", "partition order; acks synced", Order::Partition),
        ("weirgate, order none", "acks synced", Order::None),
    ];
    let client = &client;
    for (name, promise, order) in orders {
        race.enter(name, promise, server.sides(), async move || work(server, stream, order, records).await);
    }
    race.enter("weirgate, plain read", "no acks", server.sides(), async || read(client, stream, records).await);
    let request = json!({"do": "work", "stream": stream});
    race.enter(&theirs, "no order; acks in memory, and written later", peer.sides(), async move || {
        peer.work(request.clone(), records)
    });
    let scores = race.run(options).await?;
    report.race(&format!("No-op handlers, embedded, {bytes} B"), "record", &scores);
    let work = format!("no-op handlers in key order, {bytes} B: times JetStream");
    report.target(&work, scores.ratio(IN_KEY_ORDER, &theirs), "", Aim::AtLeast(5.0));
    Ok(())
}

async fn beside_kafka(
    options: &Options,
    report: &mut Report,
    (server, broker): (&Server, &Broker),
    (topic, records, bytes): (&str, u64, usize),
) -> Result<()> {
    let peer = &broker.driver;
    let (kafka, mut race) = (peer.name("Kafka")?, Race::default());
    for (name, promise, order) in
        [(IN_KEY_ORDER, "key order; acks in Kafka", Order::Key), ("weirgate, order none", "acks in Kafka", Order::None)]
    {
        race.enter(name, promise, server.sides(), async move || work(server, topic, order, records).await);
    }
    let [one, two, plain] =
        ["share group of 1", "share group of 2", "consumer"].map(|client| format!("{kafka} {client}"));
    for (name, promise, request) in [
        (&one, "no order; acks in Kafka", json!({"do": "share", "topic": topic, "consumers": 1})),
        (&two, "no order; acks in Kafka", json!({"do": "share", "topic": topic, "consumers": 2})),
        (&plain, "one handler; one commit", json!({"do": "plain", "topic": topic, "handler_ms": 0})),
    ] {
        race.enter(name, promise, peer.sides(), async move || peer.work(request.clone(), records));
    }
    let sides = [vec![broker.process], vec![std::process::id()]];
    race.enter("librdkafka consumer", "one handler; no commit", sides, async || read_kafka(broker, topic, records));
    let scores = race.run(options).await?;
    report.race(&format!("No-op handlers, on Kafka, {bytes} B"), "record", &scores);
    let work = format!("the same on Kafka, {bytes} B: times the faster share group");
    let ratios = [one, two].map(|group| scores.ratio(IN_KEY_ORDER, &group)).into_iter().flatten();
    report.target(&work, ratios.min_by(|one, other| one.median().total_cmp(&other.median())), "", Aim::AtLeast(3.0));
    Ok(())
}

/// The time runs until every ack is durable.
async fn work(server: &Server, stream: &str, order: Order, records: u64) -> Result<Done> {
    let (started, name, sum) = (Instant::now(), unused_name(), Cell::new(0));
    let group = server.client()?.group(stream, &name).from("start").order(order);
    group.drain(CONCURRENCY, async |record| sum.set(sum.get() + record.offset() + 1)).await?;
    let (seconds, shown) = (started.elapsed().as_secs_f64(), server.json(&format!("group show {stream}"), &name)?);
    let floor = &shown[0]["partitions"][0]["floor"];
    ensure!(*floor == records, "the node has all done only up to {floor}");
    Done::if_whole(sum.get(), records, seconds)
}

async fn read(client: &Client, stream: &str, records: u64) -> Result<Done> {
    let (started, mut sum) = (Instant::now(), 0);
    let mut subscription = client.subscribe(stream).drain().start().await?;
    while let Some(records) = subscription.next().await? {
        sum += records.iter().map(|record| record.offset() + 1).sum::<u64>();
    }
    Done::if_whole(sum, records, started.elapsed().as_secs_f64())
}

fn read_kafka(broker: &Broker, topic: &str, records: u64) -> Result<Done> {
    let (consumer, started, mut sum) = (broker.consumer(topic)?, Instant::now(), 0);
    for message in consumer.iter().take(records as usize) {
        sum += message?.offset() as u64 + 1;
    }
    Done::if_whole(sum, records, started.elapsed().as_secs_f64())
}
