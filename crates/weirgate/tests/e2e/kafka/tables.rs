//! Tables where Kafka is not a plain log.

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;

use super::*;

pub const COUNT: &str = "SELECT count(*), sum(n) FROM t";

pub fn site_with_table() -> Site {
    let site = site_with_store(1);
    site.create_table("t --stream s", "n BIGINT").ok();
    site
}

pub fn send_rows(producer: &BaseProducer, partition: i32, numbers: std::ops::Range<u32>) {
    for row in numbers.map(|n| json!({"n": n}).to_string()) {
        producer.send(BaseRecord::to("s").partition(partition).key(&row[5..]).payload(&row)).unwrap();
    }
    producer.flush(TIMEOUT).unwrap();
}

#[test]
#[ignore = "needs Kafka"]
fn a_producer_s_own_offset_is_a_mark_and_transactions_are_respected() {
    let mut site = site_with_table();
    let plain = site.kafka().client(&[]);
    for offset in 0..20 {
        send_rows(&plain, 0, 1..2);
        assert_eq!(site.rows_with(COUNT, &format!("--staleness any --after s:0:{offset}"))[0][0], offset + 1);
    }
    let producer = site.kafka().transaction();
    send_rows(&producer, 0, 0..50_000);
    producer.abort_transaction(TIMEOUT).and_then(|()| producer.begin_transaction()).unwrap();
    send_rows(&producer, 0, 100..105);
    wait_until("the abort to show", || site.sql(COUNT, "").stderr.contains("an open transaction holds back 5 offsets"));
    assert_eq!(site.rows(COUNT), json!([[20, 20]]));
    let waiting = Process::start(site.command("sql --format csv --wait 2m --after s:0:50025").arg(COUNT));
    producer.commit_transaction(TIMEOUT).unwrap();
    assert!(waiting.wait().ok().stdout.ends_with("25,530\n"));
    site.restart_server();
    assert_eq!(site.rows_with(COUNT, "--staleness 1s"), json!([[25, 530]]));
    assert_eq!(fields(&site.json("lag s"), "position lag"), json!([50_027, 0]));
}

#[test]
#[ignore = "needs Kafka"]
fn growth_loss_and_replacement_by_others_are_noticed() {
    let mut site = site_with_table();
    site.kafka().grow("s", 2);
    send_rows(&site.kafka().client(&[]), 1, 0..10);
    assert_eq!(site.rows(COUNT), json!([[10, 45]]));
    site.run("table set t --on-loss continue").ok();
    site.run("table pause t").ok();
    send_rows(&site.kafka().client(&[]), 0, 0..10);
    site.kafka().delete_records(9);
    site.restart_server();
    site.run("table resume t").ok();
    assert_eq!((site.rows(COUNT), site.json("table show t")["lost"].take()), (json!([[11, 54]]), json!(9)));

    site.kafka().delete("s");
    site.kafka().create("s", 1, &[]);
    send_rows(&site.kafka().client(&[]), 0, 0..3);
    // For a moment, the cause may still be that there was no topic.
    wait_until("the new topic to be the cause", || {
        let refused = site.sql(COUNT, "--wait 0s");
        assert_eq!(refused.code, Some(4), "{refused:?}");
        refused.stderr.contains("made again; go on with `weirgate table seek t --to")
    });
    site.sql(COUNT, "--staleness any --after s:0:2").exits(4, "made again");
    assert_eq!(site.rows_with(COUNT, "--staleness any"), json!([[11, 54]]));
    site.run("table seek t --to start").exits(0, "all its rows are dropped");
    assert_eq!(site.rows(COUNT), json!([[3, 3]]));
}

#[test]
#[ignore = "needs Kafka"]
fn a_topic_made_again_with_more_or_fewer_partitions_is_read_at_once() {
    let site = site_with_table();
    for partitions in [3, 5, 2, 4, 1, 5] {
        site.kafka().delete("s");
        site.kafka().create("s", partitions, &[]);
        let producer = site.kafka().client(&[]);
        (0..partitions).for_each(|partition| send_rows(&producer, partition, 0..10));
        site.run("table seek t --to start").ok();
        assert_eq!(site.rows(COUNT), json!([[10 * partitions, 45 * partitions]]));
        assert_eq!(site.run("consume s --drain").ok().stdout.lines().count(), 10 * partitions as usize);
    }
}
