//! Topics and clusters that take less than weirgate would write, or give it slowly.

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;

use super::*;

const SMALL: [(&str, &str); 1] = [("max.message.bytes", "262144")];

fn now() -> i64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

/// Text that does not compress.
fn noise(bytes: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(bytes).collect()
}

#[test]
#[ignore = "needs Kafka"]
fn batches_fit_a_topic_s_limit() {
    let site = Site::beside(Kafka::shared());
    site.kafka().create("__weirgate", 2, &[("retention.ms", "-1"), ("max.message.bytes", "600000")]);
    site.kafka().create("s", 1, &SMALL);
    let site = site.serving();
    site.feed("produce s --input lines", (noise(1000) + "\n").repeat(2000)).ok();
    assert_eq!(site.kafka().ends("s", 0..1), [2000]);
    // So many errors make commits of several records, which are sent together.
    site.write("error", noise(1000));
    let script = worker(r#"echo "{\"hold\":$id,\"error\":\"$id$error\"}"; continue"#);
    let holding = site.work("s --group g --window 2000 --workers 1 --drain", &format!("error=$(cat error); {script}"));
    holding.wait().exits(3, "2,000 keys held");
    assert!(!site.server().stderr().contains("larger than"), "{}", site.server().stderr());
}

#[test]
#[ignore = "needs Kafka"]
fn no_record_lands_after_one_that_the_broker_refused() {
    let mut site = Site::beside(Kafka::shared());
    // Only the broker can then tell that a record is too large.
    site.flags += " -X compression.type=lz4";
    site.kafka().create("s", 1, &[("max.message.bytes", "20000")]);
    site.start_server();
    for (before, end) in [(0, 0), (30, 30), (30, 60)] {
        let lines = [(noise(1000) + "\n").repeat(before), noise(60_000) + "\n", (noise(1000) + "\n").repeat(200)];
        // Batches that were in flight must not be left to time out, which takes 30 seconds.
        with_wait_limit(std::time::Duration::from_secs(20), || {
            site.feed("produce s --input lines", lines.concat()).exits(1, "larger than topic s takes");
        });
        assert_eq!(site.kafka().ends("s", 0..1), [end]);
    }
}

#[test]
#[ignore = "needs Kafka"]
fn a_refused_record_of_a_partial_write_is_not_counted_as_produced() {
    let site = site_with(1, &[("max.message.bytes", "20000")]);
    let record = |value: String| weirgate_api::Record { value: Some(value.into()), ..Default::default() };
    let request = weirgate_api::ProduceRequest {
        records: [record(noise(100)), record(noise(60_000))].iter().collect(),
        rest: weirgate_api::rest::ProduceRequest { stream: "s".into(), partial: true, ..Default::default() },
    };
    let response = block_on(async { site.client().streams().produce(request).await }).unwrap().into_inner();
    assert_eq!((response.records, response.unwritten.len()), (1, 1));
    let (_, metrics) = site.http("GET /metrics", "");
    assert!(metrics.contains("weirgate_produced_bytes_total 100\n"), "{metrics}");
}

#[test]
#[ignore = "needs Kafka"]
fn a_timestamp_is_kept_or_refused() {
    let site = site_with(1, &[("retention.ms", "-1")]);
    let write = |timestamp: i64| {
        site.feed("produce s --input records", json!({"value": "v", "timestamp": timestamp}).to_string())
    };
    for refused in [0, -5, now() + 7_200_000] {
        write(refused).exits(2, "timestamp");
    }
    write(1).ok();
    assert_eq!(site.json("consume s --drain")["timestamp"], 1);
}

#[test]
#[ignore = "needs Kafka"]
fn a_node_whose_clock_is_hours_ahead_keeps_its_state() {
    let mut site = Site::beside(Kafka::shared());
    site.kafka().create("__weirgate", 2, &[("retention.ms", "-1")]);
    site.kafka().create("s", 1, &[]);
    site.kafka().write(0, 0..3);
    start_server_hours_ahead(&mut site, 3);
    assert_eq!(drain(&site, ""), [0, 1, 2]);
}

#[test]
#[ignore = "needs Kafka"]
fn a_dead_letter_that_cannot_land_holds_only_its_own_key() {
    let site = site_with(1, &[("max.message.bytes", "20000000"), ("message.timestamp.after.max.ms", "86400000")]);
    let producer: BaseProducer = site.kafka().client(&[("message.max.bytes", "20000000")]);
    producer.send(BaseRecord::to("s").key("early").payload("v").timestamp(now() + 7_200_000)).unwrap();
    producer.send(BaseRecord::to("s").key("large").payload(&vec![b'x'; 8_500_000])).unwrap();
    producer.flush(TIMEOUT).unwrap();
    site.kafka().write(0, 2..6);
    site.work("s --group g --each --drain", "exit 65").wait().exits(3, "5 new dead letters");
    assert_eq!(site.kafka().ends("s.g.dead", 0..1), [5]);
    assert_eq!(fields(&site.status()["top_keys"][0], "key state"), json!(["large", "held"]));
    site.run("group skip s g --key large").exits(1, "--drop");
    site.run("group skip s g --key large --drop").ok();
    assert_eq!(fields(&site.status(), "lag dead dropped"), json!([0, 5, 1]));
    assert_eq!(site.kafka().ends("s.g.dead", 0..1), [5]);
}

#[test]
#[ignore = "needs Kafka"]
fn an_output_that_its_topic_refuses_fails_only_its_own_record() {
    let site = site_with(1, &[]);
    site.kafka().create("out", 1, &SMALL);
    site.kafka().write(0, 0..2);
    let reply = r#"{ack: .id, output: [.records[] | if .offset == 0 then "x" * 300000 else "small" end]}"#;
    let work = site.work(
        "s --group g --batch 2 --batch-wait 1s --output out --attempts 2 --backoff 10ms --drain",
        &format!("jq -c --unbuffered '{reply}'"),
    );
    work.wait().exits(3, "the output cannot be written: a record is larger than topic out takes");
    assert_eq!(site.run("consume out --drain").ok().stdout, "small\n");
    assert_eq!(fields(&site.status()["top_keys"][0], "offset state"), json!([0, "held"]));
}

#[test]
#[ignore = "needs Kafka"]
fn topics_are_made_with_what_a_policy_allows() {
    let site = Site::beside(Kafka::start("--policy")).serving();
    assert!(site.server().stderr().contains("policy refuses segment.bytes=16777216"), "{}", site.server().stderr());
    site.produce(["a"]);
    site.work("s --group g --drain", &worker("verdict=reject")).wait().exits(3, "1 new dead letter");
    site.run(&format!("doctor {} --listen 127.0.0.1:0 s --group other", site.flags)).ok();
    let refusal = site.run("stream create wide --partitions 99").exits(1, "at most 50 partitions").stderr;
    let command =
        format!("kafka-{}", refusal.split_once(": kafka-").unwrap().1).replace("--partitions 99", "--partitions 9");
    shell(&site, &command).ok();
}

#[test]
#[ignore = "needs Kafka"]
fn a_backlog_is_read_even_if_no_brief_fetch_brings_it() {
    let cluster = Cluster::wired(1, None);
    cluster.site.kafka().create("s", 1, &[]);
    cluster.site.kafka().write(0, 0..3);
    // In a fetch, the client's id is followed by no tags and by its wait, here of 10 ms.
    cluster.wires[0].kafka.hold(Hold::Requests("weirgate\0\0\0\0\x0a"));
    assert_eq!(cluster.site.run("consume s --drain").ok().stdout, "0\n1\n2\n");
    assert!(cluster.wires[0].kafka.state.holding.load(std::sync::atomic::Ordering::Relaxed) > 0);
}

#[test]
#[ignore = "needs Kafka"]
fn a_quota_is_logged_and_spares_the_journal() {
    let (mut site, id) = (Site::beside(Kafka::shared()), format!("limited-{}", fastrand::u32(..)));
    let broker = &site.kafka().address;
    shell(
        &site,
        &format!(
            "kafka-configs.sh --bootstrap-server {broker} --alter --client {id} --add-config producer_byte_rate=1000"
        ),
    )
    .ok();
    site.flags += &format!(" -X client.id={id}");
    site.start_server();
    site.feed("produce s --input lines", noise(500_000)).ok();
    wait_until("the warning", || site.server().stderr().contains(&format!("delays client.id {id} by")));
    // The broker now ignores that client's writes for minutes.
    with_wait_limit(std::time::Duration::from_secs(20), || drop(site.run("cursor set s c 1").ok()));
}
