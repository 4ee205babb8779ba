//! Upsert tables on compacted topics, where a delete does not last for ever.

use std::ops::Range;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;

use super::*;

const COUNT: &str = "SELECT count(*) FROM t";
/// Records this old are past any limit. A file is closed when one comes that is much newer than its first.
const LONG_AGO: i64 = 1_000_000;

/// Its topic has rows for the keys 0 to 99, which table `t` has read.
fn site_with_rows() -> Site {
    let mut site = Site::beside(Kafka::shared());
    let settings = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "1000"),
        ("min.cleanable.dirty.ratio", "0"),
        ("delete.retention.ms", "100"),
    ];
    site.kafka().create("s", 1, &settings);
    site.flags += " --store store";
    site.start_server();
    write(&site, 0..100, Some(r#"{"n":1}"#), LONG_AGO);
    site.run("table create t --stream s --upsert").ok();
    assert_eq!(site.rows(COUNT), json!([[100]]));
    site
}

fn write(site: &Site, keys: Range<u32>, value: Option<&str>, timestamp: i64) {
    let producer: BaseProducer = site.kafka().client(&[]);
    for key in keys.map(|key| key.to_string()) {
        producer.send(BaseRecord { payload: value, ..BaseRecord::to("s").key(&key).timestamp(timestamp) }).unwrap();
    }
    producer.flush(TIMEOUT).unwrap();
}

/// Deletes half the keys, adds the key 100, and waits until the topic has neither those rows nor their deletes.
fn delete_half_without_trace(site: &Site) {
    write(site, 0..50, None, LONG_AGO);
    let mut timestamp = LONG_AGO;
    wait_until("compaction", || {
        timestamp += 10_000;
        write(site, 100..101, Some(r#"{"n":1}"#), timestamp);
        let mut kcat = std::process::Command::new("kcat");
        let keys = Process::start(kcat.args(["-Cqet", "s", "-f", "%k\n", "-b", &site.kafka().address])).wait().stdout;
        keys.lines().all(|key| key.parse::<u32>().unwrap() >= 50)
    });
}

#[test]
#[ignore = "needs Kafka"]
fn cached_records_do_not_bring_deleted_keys_back() {
    let site = site_with_rows();
    site.run("table delete t --yes").ok();
    delete_half_without_trace(&site);
    site.run("table create t --stream s --upsert").ok();
    assert_eq!(site.rows(COUNT), json!([[51]]));
}

#[test]
#[ignore = "needs Kafka"]
fn deletes_that_expire_unread_are_a_loss() {
    let mut site = site_with_rows();
    site.run("table create lax --stream s --upsert --on-loss continue").ok();
    ["t", "lax"].iter().for_each(|table| drop(site.run(&format!("table seal {table}")).ok()));
    site.kill_server();
    delete_half_without_trace(&site);
    site.start_server();
    site.sql("SELECT count(*) FROM lax", "").exits(0, "INCOMPLETE");
    wait_until("the loss to be named", || {
        site.sql(COUNT, "--wait 2s").exits(4, "").stderr.contains("longer than its topic keeps deletes")
    });
    site.run("table seek t --to start").ok();
    site.sql(COUNT, "").exits(0, "; complete as of");
    assert_eq!(site.rows(COUNT), json!([[51]]));
}

#[test]
#[ignore = "needs Kafka"]
fn a_short_absence_is_no_loss_though_the_records_are_old_and_have_gaps() {
    let mut site = Site::beside(Kafka::shared());
    site.kafka().create("s", 1, &[("cleanup.policy", "compact")]);
    site.flags += " --store store";
    site.start_server();
    write(&site, 0..100, Some(r#"{"n":1}"#), LONG_AGO);
    site.run("table create t --stream s --upsert").ok();
    // Nothing shows when the table has next probed unprompted, and taken note of that.
    std::thread::sleep(std::time::Duration::from_secs(10));
    site.run("table seal t").ok();
    site.kill_server();
    let producer = site.kafka().transaction();
    super::tables::send_rows(&producer, 0, 0..5);
    producer.abort_transaction(TIMEOUT).unwrap();
    write(&site, 100..101, Some(r#"{"n":1}"#), LONG_AGO);
    site.start_server();
    assert_eq!(site.rows(COUNT), json!([[101]]));
}
