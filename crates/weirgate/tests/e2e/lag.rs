//! `lag` says why a consumer is not moving.

use serde_json::{Value, json};

use crate::harness::*;

fn wait_for_lag(site: &Site, name: &str, status: &str) -> Value {
    let is_it = |lag: &Value| lag["name"] == name && lag["status"] == status;
    wait_for(status, || site.run("lag --format json").ok().json_lines().into_iter().find(is_it))
}

#[test]
fn each_cause_has_its_status() {
    let site = Site::with_server();
    site.feed("produce s --input records", r#"{"key":"old","value":"","timestamp":1000}"#).ok();
    site.produce((1..100).map(|number| format!("k{number}")));
    site.run("cursor seek s c --to 40").ok();
    let lag = wait_for_lag(&site, "c", "no-readers");
    assert_eq!(fields(&lag, "stream partition kind position end lag"), json!(["s", 0, "cursor", 40, 100, 60]));
    site.run("cursor set s c 50").ok();
    wait_for_lag(&site, "c", "ok");

    site.run("group create s g").ok();
    assert!(wait_for_lag(&site, "g", "no-readers")["oldest_age_ms"].as_u64() > Some(50 * 365 * 86_400_000));
    site.run("group pause s g").ok();
    wait_for_lag(&site, "g", "paused");
    for (status, reason, body) in [
        ("held", "1 key held", "[ $offset != 7 ] || verdict=hold"),
        ("retrying", "1 key waiting to retry", "[ $offset != 7 ] || verdict=retry"),
        ("outage", "the last error was: it said retry", "verdict=retry"),
    ] {
        let _work = site.work(&format!("s --group {status} --backoff 1h"), &worker(body));
        wait_until(reason, || wait_for_lag(&site, status, status)["reason"].as_str().unwrap().contains(reason));
    }
}

#[test]
fn watching_shows_the_time_to_catch_up_and_outlasts_a_restart() {
    let mut site = Site::with_server();
    site.fill("s", 100_000);
    let (_work, watch) =
        (site.work("s --group g --workers 1", &worker("sleep 0.02")), site.start("lag s --watch --format json"));
    let latest =
        || watch.stdout().split_inclusive('\n').rev().find_map(|line| serde_json::from_str::<Value>(line).ok());
    let lag =
        wait_for("a rate", || latest().filter(|lag| lag["catch_up_ms"].is_u64() && lag["rate"].as_f64() > Some(1.0)));
    let [left, rate, millis] = ["lag", "rate", "catch_up_ms"].map(|field| lag[field].as_f64().unwrap());
    assert!(rate <= 50.0 && (left / rate / (millis / 1000.0) - 1.0).abs() < 0.01, "{lag}");
    site.restart_server();
    site.fill("s", 1);
    wait_until("the new end", || latest().unwrap()["end"] == 100_001);
}
