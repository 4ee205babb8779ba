//! Living beside Kafka's other users.

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;

use super::*;

#[test]
#[ignore = "needs Kafka"]
fn the_manual_goes_from_a_consumer_group_to_weirgate_and_back() {
    let site = Site::beside(Kafka::shared()).serving();
    assert!(crate::docs::run_page(&site, &project_root().join("docs/kafka.md"), &path_with_kafka_s_tools(), &[]) > 5);
    assert!(site.read("page/after").contains("after the way back"));
}

#[test]
#[ignore = "needs Kafka"]
fn a_group_takes_over_from_a_kafka_group_that_has_stopped() {
    let site = site_with(1, &[]);
    site.kafka().write(0, 0..10);
    site.kafka().commit("old", 4);
    Process::start(&mut site.bare_command("work s --drain -- cat")).wait().exits(2, "--from kafka-group:NAME");
    site.run("group create s g --from kafka-group:typo").exits(1, "has no offsets in topic s");
    let member: BaseConsumer = site.kafka().client(&[("group.id", "old"), ("enable.auto.commit", "false")]);
    member.subscribe(&["s"]).unwrap();
    wait_for("it to join", || member.poll(TIMEOUT)).unwrap();
    site.run("group create s g --from kafka-group:old").exits(1, "still has members");
    let doctor = |from| site.run(&format!("doctor {} --listen 127.0.0.1:0 s --from kafka-group:{from}", site.flags));
    assert!(doctor("old").ok().stdout.contains("it has members"));
    assert!(doctor("typo").exits(1, "to fix").stdout.contains("no offsets in topic s"));
    let after_a_missing_topic = format!("doctor {} --listen 127.0.0.1:0 none s --from kafka-group:typo", site.flags);
    assert!(site.run(&after_a_missing_topic).exits(1, "to fix").stdout.contains("no offsets in topic s"));
    site.run("group create s rash --from start --kafka-group old").exits(2, "a mirror would overwrite");
    site.run("group create s early --from 4 --kafka-group old").ok();
    site.run("group create s second --from 4 --kafka-group old").exits(2, "group early is mirrored to");
    wait_until("the mirror to fail", || {
        site.run("group show s early").ok().stdout.contains("it is behind: Kafka group old has members")
    });
    site.run("group delete s early --yes").exits(0, "its mirror is behind");
    drop(member);

    let work = site.work(
        "s --group g --from kafka-group:old --drain",
        &worker("echo $offset >> runs; [ $offset != 7 ] || verdict=hold"),
    );
    work.wait().exits(3, "1 key held");
    assert_eq!(site.numbers("runs").iter().sum::<u32>(), (4..10).sum::<u32>());
    wait_until("the floor to be mirrored", || site.kafka().committed("weirgate.s.g") == Some(7));
    assert_eq!(site.kafka().committed("old"), Some(4));
    site.run("group seek s g --to 2").ok();
    assert_eq!(site.kafka().committed("weirgate.s.g"), Some(2));
    site.run("group delete s g --yes").ok();
    assert_eq!(site.kafka().committed("weirgate.s.g"), None);
}

#[test]
#[ignore = "needs Kafka"]
fn a_record_larger_than_weirgate_would_write_is_read_or_else_held_by_offset() {
    let site = site_with(1, &[("max.message.bytes", "99000000")]);
    let producer: BaseProducer = site.kafka().client(&[("message.max.bytes", "99000000")]);
    let write = |mib: usize| {
        producer.send(BaseRecord::<(), _>::to("s").payload(&vec![b'x'; mib << 20])).unwrap();
        producer.flush(TIMEOUT).unwrap();
    };
    write(20);
    assert_eq!(site.run("work s --drain --each -- wc -c").ok().stdout.trim(), (20 << 20).to_string());
    write(65);
    site.kafka().write(0, 2..3);
    site.work("s --group g --from 1 --drain", &worker("echo $offset >> runs")).wait().exits(3, "1 key held");
    assert_eq!(site.numbers("runs"), [2]);
    assert!(site.status()["top_keys"][0]["error"].as_str().unwrap().contains("offset 1"));
    site.run("consume s --from 1 --drain").exits(1, "the record at offset 1");
    site.run("group skip s g --offset 1 --drop").ok();
    assert_eq!(site.status()["lag"], 0);
}

#[test]
#[ignore = "needs Kafka"]
fn topics_are_changed_only_if_they_are_managed() {
    let mut site = site_with(1, &[]);
    site.kafka().write(0, 0..100);
    site.run("cursor set s c 80").ok();
    for line in
        ["set s --max-age 1s", "set s --retention interest", "grow s --partitions 2", "truncate s", "delete s --yes"]
    {
        site.run(&format!("stream {line}")).exits(1, "--manage-topics");
    }
    assert_eq!(site.http("POST /weirgate.v1.Cursors/TruncateFromEarliestCursor", r#"{"stream":"s"}"#).0, 403);
    assert_eq!(site.http("POST /v1/streams/typo/records", "x").0, 404);
    assert_eq!(fields(&site.json("stream show s"), "max_age_ms partitions")[1][0]["start"], 0);
    assert!(!site.kafka().topics().contains(&"typo".into()));

    site.flags += " --manage-topics";
    site.restart_server();
    site.kafka().commit("theirs", 30);
    assert_eq!(
        fields(&site.json("stream truncate s"), "start held_by"),
        json!([30, {"kind": "kafka-group", "name": "theirs", "position": 30}])
    );
    site.run("stream set s --retention interest").ok();
    site.kafka().commit("theirs", 100);
    wait_until("interest to follow", || site.partition()["start"] == 80);
}

#[test]
#[ignore = "needs Kafka"]
fn a_topic_that_is_made_again_is_noticed() {
    let site = site_with(1, &[]);
    site.kafka().write(0, 0..10);
    site.run("cursor set s c 10").ok();
    let work = site.work("s --group g --attempts 9", &worker(":"));
    site.wait_for_status("the work", |status| status["lag"] == 0);
    site.kafka().delete("s");
    site.kafka().create("s", 2, &[]);
    site.kafka().write(0, 0..20);
    work.wait().exits(1, "seek");
    site.work("s --group g --drain", "exit").wait().exits(1, "weirgate group seek s g --to start");
    assert_eq!(
        (&site.json("lag s")["status"], &site.json("cursor get s c --partition 0")["offset"]),
        (&json!("stopped"), &json!(-1))
    );
    site.run("group seek s g --to start").ok();
    assert_eq!(drain(&site, "--group g"), Vec::from_iter(0..20));
    assert_eq!(site.status()["settings"]["attempts"], 9);
}

fn start_after_truncation(site: &Site) -> serde_json::Value {
    site.run("stream truncate s").ok();
    site.partition()["start"].take()
}

#[test]
#[ignore = "needs Kafka"]
fn truncation_waits_for_a_member_that_has_committed_nothing() {
    let site = site_with_store(1);
    site.kafka().write(0, 0..10);
    site.run("cursor set s c 10").ok();
    let settings = [("group.id", "quiet"), ("enable.auto.commit", "false"), ("auto.offset.reset", "earliest")];
    let member: BaseConsumer = site.kafka().client(&settings);
    member.subscribe(&["s"]).unwrap();
    wait_for("it to join", || member.poll(TIMEOUT)).unwrap();
    assert_eq!(start_after_truncation(&site), 0);
    drop(member);
    wait_until("it to be forgotten", || start_after_truncation(&site) == 10);
}

#[test]
#[ignore = "needs Kafka"]
fn truncation_stops_at_a_share_group_s_position() {
    let mut site = Site::beside(Kafka::start("--brokers 1"));
    site.flags += " --manage-topics";
    site.start_server();
    site.kafka().create("s", 1, &[]);
    site.kafka().write(0, 0..4);
    let broker = format!("--bootstrap-server {}", site.kafka().address);
    shell(
        &site,
        &format!("kafka-configs.sh {broker} --alter --group shared --add-config share.auto.offset.reset=earliest"),
    )
    .ok();
    let consumer = format!(
        "kafka-run-class.sh org.apache.kafka.tools.consumer.ConsoleShareConsumer {broker} --topic s --group shared"
    );
    // Kafka stores a share group's start only with its next acks.
    shell(&site, &format!("{consumer} --max-messages 4")).ok();
    site.kafka().write(0, 4..6);
    shell(&site, &format!("{consumer} --max-messages 2")).ok();
    site.kafka().write(0, 6..10);
    site.run("cursor set s c 10").ok();
    assert!(site.run("stream truncate s").ok().stdout.contains("shared"));
    assert!((4..=6).contains(&site.partition()["start"].as_u64().unwrap()));
}
