use std::collections::BTreeSet;
use std::io::{Seek, Write};
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

fn promtool(line: &str, input: &str) {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_bytes()).and_then(|()| file.rewind()).unwrap();
    Process::start(
        Command::new("promtool").args(line.split(' ')).current_dir(project_root().join("monitoring")).stdin(file),
    )
    .wait()
    .ok();
}

fn figure(page: &str, series: &str) -> Option<f64> {
    page.lines().find_map(|line| line.strip_prefix(&format!("weirgate_{series} "))?.parse().ok())
}

/// Those of weirgate's that a text names.
fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let plain =
        words.map(|word| ["_bucket", "_sum", "_count"].iter().fold(word, |word, end| word.trim_end_matches(end)));
    plain.filter(|word| word.starts_with("weirgate_")).collect()
}

#[test]
fn metrics_tell_what_is_stuck_and_agree_with_the_alerts_the_dashboard_and_the_manual() {
    let site = Site::with_server();
    site.run("stream create s --partitions 2").ok();
    let rows = [("a", "1"), ("a", "2"), ("b", "3"), ("c", "\"x\"")];
    site.feed(
        "produce s --key-field k --partition 1",
        rows.map(|(k, n)| format!("{{\"k\":\"{k}\",\"n\":{n}}}\n")).concat(),
    )
    .ok();
    site.create_table("t --stream s", "n BIGINT").ok();
    (0..3).for_each(|id| _ = site.run(&format!("cursor set s c{id} {} --partition 1", id + 1)).ok());
    let mut pool = site.work(
        &format!("s --group g --listen {}:0", own_host()),
        &worker("case $offset in 0) verdict=hold;; 2) verdict=reject;; esac"),
    );
    site.wait_for_status("it to be held", |status| fields(status, "held dead lag") == json!([1, 1, 2]));
    (0..50).for_each(|number| _ = site.http(&format!("GET /v1/{number}"), ""));

    let (status, page) = site.http("GET /metrics", "");
    let (group, table) = (r#"stream="s",kind="group",name="g""#, r#"stream="s",kind="table",name="t""#);
    for (series, expected) in [
        ("ready".into(), 1.0),
        ("scrape_complete".into(), 1.0),
        ("produced_records_total".into(), 4.0),
        (r#"stream_offsets_total{stream="s"}"#.into(), 4.0),
        (r#"calls_total{call="other",outcome="refused"}"#.into(), 50.0),
        (r#"consumer_lag_offsets{stream="s",kind="cursor",name=""}"#.into(), 3.0),
        (format!("consumer_lag_offsets{{{group}}}"), 2.0),
        (format!("consumer_finished_offsets_total{{{group}}}"), 2.0),
        (format!(r#"consumer_partitions{{{group},status="held"}}"#), 1.0),
        (format!("group_held_keys{{{group}}}"), 1.0),
        (format!("group_dead_letters_total{{{group}}}"), 1.0),
        (format!("group_readers{{{group}}}"), 1.0),
        (format!("table_rows{{{table}}}"), 3.0),
        (format!("table_rejected_records{{{table}}}"), 1.0),
    ] {
        assert_eq!((status, figure(&page, &series)), (200, Some(expected)), "{series} in {page}");
    }
    assert!(figure(&page, &format!("consumer_oldest_age_seconds{{{group}}}")) > Some(0.0) && !page.contains("c0"));

    let of_pool = http(&pool.address(), "GET /metrics", "").1;
    let (both, read) = (page.clone() + &of_pool, |name| std::fs::read_to_string(project_root().join(name)).unwrap());
    let mut served = names(&both);
    served.insert("weirgate_stream_size_bytes");
    assert_eq!(names(&read("docs/metrics.md")), served);
    let (alerts, dashboard) = (read("monitoring/alerts.yml"), read("monitoring/dashboard.json"));
    assert!(names(&alerts).is_subset(&served) && names(&dashboard).is_subset(&served));
    if machine_can("promtool --version") {
        [page, of_pool].iter().for_each(|page| promtool("check metrics", page));
        promtool("check rules alerts.yml", "");
        promtool("test rules alerts.test.yml", "");
        let dashboard: Value = serde_json::from_str(&dashboard.replace("$__rate_interval", "1m")).unwrap();
        let targets =
            dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
        let rules = Vec::from_iter(
            targets.zip(0..).map(|(target, at)| json!({"record": format!("r{at}"), "expr": target["expr"]})),
        );
        site.write("panels.json", json!({"groups": [{"name": "panels", "rules": rules}]}).to_string());
        promtool(&format!("check rules {}", site.path("panels.json").display()), "");
    }
}
