//! Data folders and clusters that earlier versions wrote, with `tests/fixtures/make`. Each must open, whole.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;
use crate::tables::evolution::columns_of;

fn each(site: &Site, line: &str, names: &str) -> Value {
    site.run(&format!("{line} --format json")).ok().json_lines().iter().map(|line| fields(line, names)).collect()
}

/// Gives a site for each fixture of one engine, with that unpacked in its folder.
fn unpacked(is_of_kafka: bool) -> Vec<Site> {
    let all = std::fs::read_dir(project_root().join("crates/weirgate/tests/fixtures")).unwrap().map(Result::unwrap);
    let is_wanted = |name: &str| name.ends_with(".tar.gz") && name.starts_with("kafka-") == is_of_kafka;
    let unpack = |packed: std::fs::DirEntry| {
        let site = Site::without_server();
        Process::start(Command::new("tar").arg("-xzf").arg(packed.path()).current_dir(site.path(""))).wait().ok();
        site
    };
    let sites = Vec::from_iter(all.filter(|entry| is_wanted(&entry.file_name().to_string_lossy())).map(unpack));
    assert!(!sites.is_empty());
    sites
}

fn open_whole(mut site: Site) {
    site.start_server();
    check(&site);
    site.restart_server();
    check(&site);
    go_on(&site);
}

#[test]
fn what_every_earlier_version_stored_opens_whole() {
    unpacked(false).into_iter().for_each(open_whole);
}

#[test]
#[ignore = "needs Kafka"]
fn what_every_earlier_version_stored_on_kafka_opens_whole() {
    for mut site in unpacked(true) {
        let kafka = Kafka::start_from(&site.path("kafka/1"));
        site.flags = format!("--kafka {} --manage-topics --store store --node first", kafka.address);
        site.kafka = Some(kafka);
        open_whole(site);
    }
}

fn check(site: &Site) {
    let kept: String = (700..1500).map(|number| format!("{number}\n")).collect();
    assert_eq!(site.run("consume trimmed --drain").ok().stdout, kept);
    assert_eq!(each(site, "cursor list trimmed", "id offset"), json!([["reader", 700]]));
    let odd = each(site, "consume jobs --from 8 --drain", "key value headers timestamp");
    assert_eq!(odd, json!([[null, {"base64": "/wA="}, [["h", null]], 7]]));

    let group = site.json("group show jobs g");
    assert_eq!(fields(&group, "lag held dead"), json!([4, 1, 1]));
    assert_eq!(fields(&group["settings"], "attempts on_failure"), json!([9, "dead-letter"]));
    assert_eq!(fields(&group["top_keys"][0], "key offset state error"), json!(["a", 0, "held", "ask"]));
    assert_eq!(fields(&site.json("group show jobs paused"), "lag paused"), json!([6, true]));

    assert_eq!(site.rows("SELECT count(*), sum(n) FROM numbers"), json!([[103, 5259]]));
    let latest = site.rows("SELECT n FROM latest ORDER BY k");
    assert_eq!(latest, json!([[90], [102], [103], [104], [95], [96], [97], [98], [99]]));
    assert_eq!(site.json("get latest k5"), json!({"n": 95, "k": "k5"}));
    assert_eq!(each(site, "table rejects latest", "value"), json!([["not JSON"]]));
    let table = site.json("table show latest");
    assert_eq!(table["settings"]["on_loss"], "continue");
    assert_eq!(table["settings"]["null"], json!(["NA", "N/A", "n/a", "#N/A", "NULL", "\\N"]));
}

fn go_on(site: &Site) {
    site.run("group retry jobs g --all").ok();
    site.run("group redrive jobs g").ok();
    let mut keys =
        Vec::from_iter(site.run("consume jobs --group g --ack --drain").ok().stdout.lines().map(String::from));
    keys.sort();
    assert_eq!(keys, ["a", "a", "b", "b", "c"].map(|key| format!(r#"{{"k":"{key}"}}"#)));
    site.feed("produce s --key-field k", r#"{"n":1000,"k":"k1"}"#).ok();
    site.run("table seal latest").ok();
    assert_eq!(site.rows("SELECT count(*), max(n) FROM latest"), json!([[10, 1000]]));
    site.feed("produce s --key-field n", "n,k\n1001,NA\n").ok();
    assert_eq!(site.rows("SELECT k FROM latest WHERE n = 1001"), json!([[null]]), "it keeps its markers, in text too");
    assert_eq!(site.json("table rejects latest --dismiss")["dismissed"], 1);
    evolve_once_told(site);
}

fn evolve_once_told(site: &Site) {
    site.feed("produce s --key-field k", r#"{"n":0.5,"k":"k2","new":true}"#).ok();
    assert_eq!(each(site, "table rejects latest", "key"), json!([["k2"]]));
    assert_eq!(columns_of(site, "latest"), "n BIGINT, k TEXT");
    site.run("table set latest --evolve true").ok();
    assert_eq!(columns_of(site, "latest"), "n DECIMAL(38,1), k TEXT, new BOOLEAN");
    let rows = site.rows("SELECT n, new FROM latest WHERE n < 96 ORDER BY n");
    assert_eq!(rows, json!([[0.5, true], [90.0, null], [95.0, null]]));
}
