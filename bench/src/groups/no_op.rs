//! Measures handlers that do nothing, so that all of the time goes to delivering records and storing their acks.

use std::cell::Cell;
use std::time::Instant;

use anyhow::{Result, ensure};
use rdkafka::Message;
use serde_json::json;
use weirgate_client::{Client, Order};

use super::CONCURRENCY;
use crate::report::{Aim, Report};
use crate::rig::{Broker, JetStream, Race, Server, Sides, Timing};
use crate::{Options, load, unused_name};

#[derive(Clone, Copy)]
struct Case {
    value_bytes: usize,
    records: u64,
}

const CASES: [Case; 2] =
    [Case { value_bytes: 100, records: 3_000_000 }, Case { value_bytes: 1000, records: 1_000_000 }];
const IN_KEY_ORDER: &str = "weirgate, order key";

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    for engine in options.engines() {
        for full_case in CASES {
            let server = Server::start(options, engine)?;
            let case = Case { records: options.scaled_count(full_case.records), ..full_case };
            let records = load::sized_records(case.records, load::KEYS, case.value_bytes);
            let stream = load::create_stream(&server.client()?, records).await?;
            match &server.broker {
                None => compare_with_jetstream(options, report, &server, &stream, case).await?,
                Some(broker) => compare_with_kafka(options, report, &server, broker, &stream, case).await?,
            }
        }
    }
    Ok(())
}

/// Races groups on the embedded log, and a plain read of it, against JetStream.
async fn compare_with_jetstream(
    options: &Options,
    report: &mut Report,
    server: &Server,
    stream: &str,
    case: Case,
) -> Result<()> {
    let Case { value_bytes, records } = case;
    let jetstream = JetStream::start()?;
    let client = &server.client()?;
    let peer = &jetstream.driver;
    let theirs = peer.name_with_version("JetStream")? + ", explicit acks";
    if theirs.contains(&options.only) {
        peer.ask(json!({"do": "fill", "stream": stream, "records": records, "bytes": value_bytes, "held": false}))?;
    }
    let mut race = Race::default();
    for (name, promise, order) in [
        (IN_KEY_ORDER, "key order; acks synced", Order::Key),
        ("weirgate, order partition", "partition order; acks synced", Order::Partition),
        ("weirgate, order none", "acks synced", Order::None),
    ] {
        race.enter(name, promise, server.sides(), async move || time_group(server, stream, order, records).await);
    }
    race.enter("weirgate, plain read", "no acks", server.sides(), async move || {
        time_subscription(client, stream, records).await
    });
    let request = json!({"do": "work", "stream": stream});
    race.enter(&theirs, "no order; acks in memory, and written later", peer.sides(), async move || {
        peer.time_work(request.clone(), records)
    });
    let scores = race.run(options).await?;
    report.add_race(&format!("No-op handlers, embedded, {value_bytes} B"), "record", &scores);
    let work = format!("no-op handlers in key order, {value_bytes} B: times JetStream");
    report.add_aim(&work, scores.ratio(IN_KEY_ORDER, &theirs), "", Aim::AtLeast(5.0));
    Ok(())
}

/// Races groups on Kafka against Kafka's own share groups and plain consumers, all of which read the same topic.
async fn compare_with_kafka(
    options: &Options,
    report: &mut Report,
    server: &Server,
    broker: &Broker,
    topic: &str,
    case: Case,
) -> Result<()> {
    let Case { value_bytes, records } = case;
    let peer = &broker.driver;
    let kafka = peer.name_with_version("Kafka")?;
    let mut race = Race::default();
    for (name, promise, order) in
        [(IN_KEY_ORDER, "key order; acks in Kafka", Order::Key), ("weirgate, order none", "acks in Kafka", Order::None)]
    {
        race.enter(name, promise, server.sides(), async move || time_group(server, topic, order, records).await);
    }
    let share_group_of_1 = format!("{kafka} share group of 1");
    let share_group_of_2 = format!("{kafka} share group of 2");
    let plain_consumer = format!("{kafka} consumer");
    for (name, promise, request) in [
        (&share_group_of_1, "no order; acks in Kafka", json!({"do": "share", "topic": topic, "consumers": 1})),
        (&share_group_of_2, "no order; acks in Kafka", json!({"do": "share", "topic": topic, "consumers": 2})),
        (&plain_consumer, "one handler; one commit", json!({"do": "plain", "topic": topic, "handler_ms": 0})),
    ] {
        race.enter(name, promise, peer.sides(), async move || peer.time_work(request.clone(), records));
    }
    let sides = Sides { servers: vec![broker.pid], clients: vec![std::process::id()] };
    race.enter("librdkafka consumer", "one handler; no commit", sides, async move || {
        time_librdkafka(broker, topic, records)
    });
    let scores = race.run(options).await?;
    report.add_race(&format!("No-op handlers, on Kafka, {value_bytes} B"), "record", &scores);
    // The lower of the two ratios is the one to the faster share group.
    let ratios = [scores.ratio(IN_KEY_ORDER, &share_group_of_1), scores.ratio(IN_KEY_ORDER, &share_group_of_2)];
    let lower_ratio = ratios.into_iter().flatten().min_by(|one, other| one.median().total_cmp(&other.median()));
    let work = format!("the same on Kafka, {value_bytes} B: times the faster share group");
    report.add_aim(&work, lower_ratio, "", Aim::AtLeast(3.0));
    Ok(())
}

/// Times a drain of the stream in a new group, until every ack is durable.
async fn time_group(server: &Server, stream: &str, order: Order, records: u64) -> Result<Timing> {
    let started = Instant::now();
    let name = unused_name();
    let offset_sum = Cell::new(0);
    let group = server.client()?.group(stream, &name).from("start").order(order);
    group.drain(CONCURRENCY, async |record| offset_sum.set(offset_sum.get() + record.offset() + 1)).await?;
    let seconds = started.elapsed().as_secs_f64();
    let shown = server.run_with(&format!("group show {stream}"), &name)?;
    let floor = &shown[0]["partitions"][0]["floor"];
    ensure!(*floor == records, "the node has all done only up to {floor}");
    Timing::checked(offset_sum.get(), records, seconds)
}

/// Times a plain read of the whole stream, with no group and no acks.
async fn time_subscription(client: &Client, stream: &str, records: u64) -> Result<Timing> {
    let started = Instant::now();
    let mut offset_sum = 0;
    let mut subscription = client.subscribe(stream).drain().start().await?;
    while let Some(batch) = subscription.next().await? {
        offset_sum += batch.iter().map(|record| record.offset() + 1).sum::<u64>();
    }
    Timing::checked(offset_sum, records, started.elapsed().as_secs_f64())
}

/// Times a librdkafka consumer that reads the whole topic and commits nothing.
fn time_librdkafka(broker: &Broker, topic: &str, records: u64) -> Result<Timing> {
    let consumer = broker.consumer(topic)?;
    let started = Instant::now();
    let mut offset_sum = 0;
    for message in consumer.iter().take(records as usize) {
        offset_sum += message?.offset() as u64 + 1;
    }
    Timing::checked(offset_sum, records, started.elapsed().as_secs_f64())
}
