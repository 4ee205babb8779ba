//! Tables, on both engines. The table is `t` and its stream `s`, unless a test says otherwise.

mod aliases;
mod budget;
pub mod completeness;
pub mod copies;
mod damage;
mod debezium;
pub mod evolution;
mod files;
pub mod freshness;
mod input;
pub mod queries;
pub mod segments;
pub mod upserts;

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::harness::*;

/// Each record's value is `{"n":NUMBER}`, and its key the number's last three digits.
pub fn write_numbers(site: &Site, flags: &str, numbers: std::ops::Range<u64>) -> String {
    let line = |number: u64| {
        format!("{}\n", json!({"key": (number % 1000).to_string(), "value": json!({"n": number}).to_string()}))
    };
    let output =
        site.feed(&format!("produce s --input records --format json {flags}"), numbers.map(line).collect::<String>());
    output.ok().json_lines()[0]["mark"].as_str().unwrap().into()
}

/// Gives the `WITH` queries `t0` to `t14`. The first is `start`, and each other makes `step` of the column `s` before
/// it.
pub fn with_chain(start: &str, step: &str) -> String {
    let steps = String::from_iter((1..15).map(|at| format!(", t{at} AS (SELECT {step} AS s FROM t{})", at - 1)));
    format!("WITH t0 AS ({start}){steps}")
}

/// Each is a key, a value and a timestamp.
fn write_records(site: &Site, flags: &str, records: &[(&str, Option<&str>, i64)]) {
    let line = |(key, value, timestamp): &(_, _, _)| {
        format!("{}\n", json!({"key": key, "value": value, "timestamp": timestamp}))
    };
    site.feed(&format!("produce s --input records {flags}"), records.iter().map(line).collect::<String>()).ok();
}

fn site_with_table(partitions: u32, flags: &str, columns: &str) -> Site {
    let site = Site::with_server();
    site.run(&format!("stream create s --partitions {partitions}")).ok();
    site.create_table(&format!("t --stream s {flags}"), columns).ok();
    site
}

/// How many rows there are, how many differ, and their sum.
pub fn tally(site: &Site) -> Value {
    site.rows("SELECT count(*), count(DISTINCT n), sum(n) FROM t")[0].take()
}

pub fn tally_of(numbers: impl Iterator<Item = u64> + Clone) -> Value {
    json!([numbers.clone().count(), numbers.clone().count(), numbers.sum::<u64>()])
}

pub fn listed(site: &Site, what: &str, names: &str) -> Value {
    site.run(&format!("table {what} t --format json"))
        .ok()
        .json_lines()
        .iter()
        .map(|line| fields(line, names))
        .collect()
}

/// Gives the freshness of an answer from table `t`.
pub fn freshness(site: &Site) -> Value {
    let (_, body) = site.http("POST /v1/sql", r#"{"sql":"SELECT count(*) FROM t"}"#);
    serde_json::from_str::<Value>(&body).unwrap()["freshness"].take()
}

fn store(site: &Site) -> PathBuf {
    site.path(if site.kafka.is_some() { "store" } else { "data/tables" })
}

pub fn files(site: &Site) -> Vec<PathBuf> {
    let list = |folder| std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    list(store(site)).flat_map(list).collect()
}

/// Before sealing, after kill -9, after sealing, and after kill -9 again.
fn at_every_stage(site: &mut Site, check: impl Fn(&Site)) {
    for _ in 0..2 {
        check(site);
        site.restart_server();
        check(site);
        site.run("table seal t").ok();
    }
}
