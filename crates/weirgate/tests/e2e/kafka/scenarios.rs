//! Ways in which Kafka is not a plain log.

use std::time::Duration;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::tables::{COUNT, send_rows, site_with_table};
use super::*;

const ORDERS: [&str; 3] = ["key", "partition", "none"];

fn floor_lag_lost(site: &Site, group: &str) -> Value {
    let status = site.json(&format!("group show s {group}"));
    json!([status["partitions"][0]["floor"], status["lag"], status["lost"]])
}

#[test]
#[ignore = "needs Kafka"]
fn gaps() {
    let site =
        site_with(1, &[("cleanup.policy", "compact"), ("segment.ms", "60000"), ("min.cleanable.dirty.ratio", "0")]);
    let producer: BaseProducer = site.kafka().client(&[]);
    for offset in 0..=20 {
        let key = if [0, 5, 6].contains(&offset) { offset.to_string() } else { "again".into() };
        producer.send(BaseRecord::to("s").key(&key).payload("v").timestamp(1000)).unwrap();
    }
    producer.flush(TIMEOUT).unwrap();
    site.run("group create s early").ok();
    // Only a later record closes their file, so that it can be compacted.
    site.kafka().write(0, 21..22);
    wait_until("compaction", || {
        let mut kcat = std::process::Command::new("kcat");
        Process::start(kcat.args(["-Cqet", "s", "-b", &site.kafka().address])).wait().stdout.lines().count() == 5
    });
    for group in ["key --order key", "none --order none", "early"] {
        assert_eq!(drain(&site, &format!("--group {group}")), [0, 5, 6, 20, 21]);
        assert_eq!(floor_lag_lost(&site, group.split(' ').next().unwrap()), json!([22, 0, 0]));
    }
}

#[test]
#[ignore = "needs Kafka"]
fn lag_stuck_at_one() {
    let site = site_with(1, &[]);
    let _work = site.work("s --group g", &worker("echo $offset >> runs"));
    let (_consume, producer) = (site.start("consume s --cursor c"), site.kafka().transaction());
    send(&producer, 0, 0..10);
    producer.commit_transaction(TIMEOUT).unwrap();
    let lags = || {
        Value::from_iter(
            site.run("lag s --format json").ok().json_lines().iter().map(|lag| fields(lag, "position end lag")),
        )
    };
    wait_until("both to pass the marker", || lags() == json!([[11, 11, 0], [11, 11, 0]]));
    assert_eq!(site.numbers("runs").len(), 10);
    wait_until("the mirror", || site.kafka().committed("weirgate.s.g") == Some(11));
}

#[test]
#[ignore = "needs Kafka"]
fn aborted_run() {
    let site = site_with_table();
    let (_work, producer) = (site.work("s --group g", &worker("echo $offset >> followed")), site.kafka().transaction());
    (0..2).for_each(|half| send_rows(&producer, 0, half * 50_000..(half + 1) * 50_000));
    producer.abort_transaction(TIMEOUT).and_then(|()| producer.begin_transaction()).unwrap();
    send_rows(&producer, 0, 7..8);
    producer.commit_transaction(TIMEOUT).unwrap();
    site.wait_for_status("the follower", |status| status["partitions"][0]["floor"] == 100_003);
    assert_eq!(site.numbers("followed"), [100_001]);
    for order in ORDERS {
        assert_eq!(drain(&site, &format!("--group {order} --order {order}")), [100_001]);
        assert_eq!(floor_lag_lost(&site, order), json!([100_003, 0, 0]));
    }
    assert_eq!(site.run("consume s --drain").ok().stdout, "{\"n\":7}\n");
    assert_eq!(site.rows(COUNT), json!([[1, 7]]));
}

#[test]
#[ignore = "needs Kafka"]
fn open_transaction() {
    let site = site_with_store(1);
    send_rows(&site.kafka().client(&[("enable.idempotence", "true")]), 0, 0..200);
    let producer = site.kafka().transaction();
    send_rows(&producer, 0, 200..250);
    assert_eq!(drain(&site, "--group g"), Vec::from_iter(0..200));
    assert_eq!(site.run("consume s --drain").ok().stdout.lines().count(), 200);
    let lag = wait_for("records to stop flowing", || Some(site.json("lag s")).filter(|lag| lag["lag"] == 0));
    assert_eq!(fields(&lag, "end reason"), json!([200, "an open transaction holds back 50 offsets"]));
    assert!(site.run("group show s g").ok().stdout.contains("50 offsets, by an open transaction"));
    site.create_table("t --stream s", "n BIGINT").ok();
    let answer = site.sql(COUNT, "--format csv").exits(0, "an open transaction holds back 50 offsets");
    assert!(answer.stdout.ends_with("\n200,19900\n"), "{answer:?}");
    producer.commit_transaction(TIMEOUT).unwrap();
    wait_until("the commit to show", || site.partition()["end"] == 251);
    assert_eq!(drain(&site, "--group g"), Vec::from_iter(200..250));
    assert_eq!(site.rows(COUNT), json!([[250, 31_125]]));
}

#[test]
#[ignore = "needs Kafka"]
fn new_partitions() {
    let site = site_with_store(2);
    send_rows(&site.kafka().client(&[]), 0, 0..5);
    site.create_table("t --stream s --from end", "n BIGINT").ok();
    let _work = site.work("s --group g --from end", &worker("echo $offset >> runs"));
    site.wait_for_status("the pool", |status| status["readers"] == 1);
    site.server().signal(Signal::STOP);
    site.kafka().grow("s", 4);
    [2, 3].into_iter().for_each(|partition| send_rows(&site.kafka().client(&[]), partition, 0..5));
    site.server().signal(Signal::CONT);
    wait_until("all ten", || site.read("runs").lines().count() == 10);
    assert_eq!(site.numbers("runs").iter().sum::<u32>(), 20);
    assert_eq!(site.rows(COUNT), json!([[10, 20]]));
}

#[test]
#[ignore = "needs Kafka"]
fn position_expired() {
    let site = site_with(1, &[]);
    site.kafka().write(0, 0..1000);
    for line in ["group create s g --from 100", "group create s strict --from 100 --on-loss stop", "cursor set s c 100"]
    {
        site.run(line).ok();
    }
    site.kafka().delete_records(500);
    assert_eq!(drain(&site, "--group g"), Vec::from_iter(500..1000));
    assert_eq!(floor_lag_lost(&site, "g"), json!([1000, 0, 400]));
    site.work("s --group strict --drain", "exit").wait().exits(1, "seek");
    assert_eq!(floor_lag_lost(&site, "strict"), json!([100, 900, 400]));
    site.run("consume s --cursor c --drain").exits(1, "400 offsets were lost");
}

#[test]
#[ignore = "needs Kafka"]
fn fetched_is_not_done() {
    let site = Site::beside(Kafka::shared());
    site.kafka().create("s", 1, &[]);
    site.kafka().write(0, 0..100);
    for (cluster, how) in [("killed", Signal::KILL), ("stopped", Signal::TERM)] {
        let flags = format!("{} --cluster {cluster} --order partition --lease 1s --grace 0s", site.flags);
        let work = site.work(&format!("s {flags}"), &worker("[ $offset -lt 10 ] || sleep 600"));
        wait_until("ten acks", || site.kafka().committed(&format!("{cluster}.s.default")) == Some(10));
        // Twice the time after which a client would commit by itself.
        std::thread::sleep(Duration::from_secs(10));
        work.signal(how);
        work.wait();
        assert_eq!(site.kafka().committed(&format!("{cluster}.s.default")), Some(10));
        assert_eq!(drain(&site, &flags), Vec::from_iter(10..100));
    }
    let mut groups = site.kafka().groups();
    groups.retain(|group| site.kafka().committed(group).is_some());
    groups.sort();
    assert_eq!(groups, ["killed.s.default", "stopped.s.default"]);
}

#[test]
#[ignore = "needs Kafka"]
fn other_clients_records_arrive_unchanged() {
    let (site, value) = (site_with(1, &[]), "é\u{1}".repeat(500));
    let (broker, mut expected) = (&site.kafka().address, Vec::new());
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        site.write("kcat", [format!("{codec}:{value}").as_bytes(), b"\xff\n", codec.as_bytes(), b":\n"].concat());
        site.write("java", format!("a:1,b:NULL,a:2,c:\t{codec}\t{value}\na:1,b:NULL,a:2,c:\t{codec}\tNULL\n"));
        let java =
            "--reader-property parse.headers=true --reader-property parse.key=true --reader-property null.marker=NULL";
        let script = format!(
            "kcat -PZ -b {broker} -t s -K: -H a=1 -H b -H a=2 -H c= -z {codec} -l kcat
            kafka-console-producer.sh --bootstrap-server {broker} --topic s --compression-codec {codec} {java} < java"
        );
        shell(&site, &script).ok();
        let binary = json!({"base64": "w6kB".repeat(500) + "/w=="});
        let headers = json!([["a", "1"], ["b", null], ["a", "2"], ["c", ""]]);
        expected.extend([binary, Value::Null, json!(value), Value::Null].map(|value| json!([codec, headers, value])));
    }
    site.work("s --order partition --drain", &worker(r#"printf '%s\n' "$line" >> lines"#)).wait().ok();
    let seen: Vec<_> = site
        .read("lines")
        .lines()
        .map(|line| fields(&serde_json::from_str(line).unwrap(), "key headers value"))
        .collect();
    assert_eq!(seen, expected);
}

#[test]
#[ignore = "needs Kafka"]
fn while_records_flow_lag_costs_no_call() {
    let mut site = Site::beside(Kafka::shared());
    site.flags += " -X debug=protocol";
    let site = site.serving();
    site.kafka().create("s", 1, &[]);
    let (_work, producer) = (site.work("s --group g", &worker(":")), site.kafka().client(&[]));
    site.wait_for_status("the pool", |status| status["readers"] == 1);
    let calls = || site.server().stderr().matches("Sent ListOffsetsRequest").count();
    let mut costs = Vec::new();
    for round in 0..50 {
        send(&producer, 0, round..round + 1);
        let before = calls();
        let status: Value = serde_json::from_str(&site.http("GET /v1/streams/s/groups/g", "").1).unwrap();
        assert!(status["partitions"][0]["end"].as_u64() >= Some(u64::from(round).saturating_sub(5)), "{status}");
        costs.push(calls() - before);
    }
    assert!(calls() > 0 && costs.iter().filter(|cost| **cost > 0).count() < 10, "{costs:?}");
}

#[test]
#[ignore = "needs Kafka"]
fn lag_warns_before_kafka_s_retention_takes_unfinished_records() {
    let (site, now) =
        (site_with(1, &[("retention.ms", "3600000")]), std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64);
    site.produce_many(
        [55, 50, 40, 0]
            .into_iter()
            .map(|minutes| weirgate_client::NewRecord::new("v").timestamp(now - minutes * 60_000)),
    );
    site.run("group create s g").ok();
    assert_eq!(fields(&site.json("lag s"), "lag at_risk"), json!([4, 2]));
}
