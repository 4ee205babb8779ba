//! A cluster of an earlier release is upgraded one node at a time. `dev/test-upgrade` runs this.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::process::Signal;
use serde_json::json;

use super::*;

fn earlier(site: &Site, line: &str) -> Command {
    let mut command = Command::new(std::env::var_os("WEIRGATE_EARLIER").expect("dev/test-upgrade runs this test"));
    command.args(line.split(' ')).current_dir(site.path("")).stdin(Stdio::null());
    command.env("WEIRGATE_SERVER", site.address.as_ref().unwrap());
    command
}

/// Writes numbered records of ten keys until it is stopped, and gives the numbers that were acknowledged.
fn keep_writing(site: &Site, stop: &AtomicBool) -> Vec<u32> {
    let mut acknowledged = Vec::new();
    for first in (0..).step_by(10).take_while(|_| !stop.load(SeqCst)) {
        let lines: String =
            (first..first + 10).map(|n| format!("{}\n", json!({"k": format!("k{}", n % 10), "n": n}))).collect();
        site.write("batch.jsonl", lines);
        if Process::start(&mut earlier(site, "produce s batch.jsonl --key-field k")).wait().code == Some(0) {
            acknowledged.extend(first..first + 10);
        }
    }
    acknowledged
}

fn keep_querying(site: &Site, stop: &AtomicBool) {
    let mut least = 0;
    while !stop.load(SeqCst) {
        let rows = site.rows_with("SELECT count(*) FROM every", "--wait 60s")[0][0].as_u64().unwrap();
        assert!(rows >= least, "{rows} rows, after {least}");
        least = rows;
    }
}

#[test]
#[ignore = "needs Kafka, and the binary of an earlier release"]
fn a_cluster_is_upgraded_one_node_at_a_time_under_load_and_loses_nothing() {
    let (mut site, host) = (Site::beside(Kafka::start("--brokers 1")), own_host());
    let address = |node: usize| format!("{host}:{}", 7420 + node);
    site.address = Some([0, 1, 2].map(address).join(","));
    let site = &site;
    let serve = |node| {
        format!(
            "serve {} --manage-topics --store store --node n{node} --data n{node} --listen {}",
            site.flags,
            address(node)
        )
    };
    let wait_for_all = || {
        wait_until("three nodes", || {
            let listed = site.run("nodes --format json").json_lines();
            listed.iter().filter(|node| node["alive"] == true && node["joining"] == false).count() == 3
        });
    };
    let mut nodes = [0, 1, 2].map(|node| Process::start(&mut earlier(site, &serve(node))));
    wait_for_all();
    let table = "--stream s --replicas 2 --segment-rows 100 --columns n\tBIGINT,k\tTEXT";
    for line in [
        "stream create s --partitions 4",
        &format!("table create every {table}"),
        &format!("table create latest --upsert {table}"),
    ] {
        Process::start(&mut earlier(site, line)).wait().ok();
    }
    site.feed(
        "produce s --key-field k",
        r#"{"k":"held","n":-1} {"k":"held","n":-2} {"k":"dead","n":-3}"#.replace(' ', "\n"),
    )
    .ok();
    let script = worker(
        r#"case $line in *held*) verdict=hold;; *dead*) verdict=reject;; *) printf '%s\n' "$line" >> runs;; esac"#,
    );
    let pool = Process::start(earlier(site, "work s --group g --from start --workers 4 -- sh -c").arg(&script));
    site.wait_for_status("a held key and a dead letter", |status| fields(status, "held dead") == json!([1, 1]));

    let stop = &AtomicBool::new(false);
    let acknowledged = std::thread::scope(|scope| {
        let writer = scope.spawn(|| keep_writing(site, stop));
        scope.spawn(|| keep_querying(site, stop));
        let stop_the_load = SetOnDrop(stop);
        let more_work = || {
            let enough = site.read("runs").lines().count() + 500;
            wait_until("more records to run", || site.read("runs").lines().count() >= enough);
        };
        for (index, node) in nodes.iter_mut().enumerate() {
            more_work();
            if index > 0 {
                // The first server runs this code by now.
                site.run("group skip s g --key held --drop").exits(1, "n2");
            }
            node.signal(Signal::TERM);
            wait_until("the node to stop", || node.has_ended());
            *node = site.start(&serve(index));
            node.address();
            wait_for_all();
        }
        wait_until("the level to rise", || site.json("nodes")["cluster_feature_level"] == 2);
        more_work();
        drop(stop_the_load);
        writer.join().unwrap()
    });

    let status = site.wait_for_status("all but the held key to finish", |status| status["lag"] == 2);
    assert_eq!(fields(&status, "held dead lost"), json!([1, 1, 0]));
    assert_eq!(fields(&status["top_keys"][0], "key error"), json!(["held", "it said hold"]));
    drop(pool);
    let stored = site.run("consume s --drain --format json").ok().json_lines();
    let ran = Vec::from_iter(site.read("runs").lines().map(|line| serde_json::from_str(line).unwrap()));
    let (stored_by_key, ran_by_key) = (first_runs_by_key(&stored), first_runs_by_key(&ran));
    assert!(ran_by_key.len() == 10 && ran_by_key.iter().all(|(key, ran)| *ran == stored_by_key[key]));
    assert!(acknowledged.iter().all(|n| stored_by_key[&format!("k{}", n % 10)].contains(&i64::from(*n))));
    assert_eq!(site.rows("SELECT count(*) FROM every"), json!([[stored.len()]]));
    let latest = Vec::from_iter(stored_by_key.iter().map(|(key, numbers)| json!([key, numbers.last()])));
    assert_eq!(site.rows("SELECT k, n FROM latest ORDER BY k"), json!(latest));
    assert_eq!(site.json("group redrive s g")["records"], 1);
    Process::start(&mut earlier(site, &serve(3))).wait().exits(1, "version");
}

/// Gives each key's numbers, in the order in which they first come.
fn first_runs_by_key(records: &[serde_json::Value]) -> BTreeMap<String, Vec<i64>> {
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    for record in records {
        let value: serde_json::Value = serde_json::from_str(record["value"].as_str().unwrap()).unwrap();
        let (numbers, number) =
            (by_key.entry(value["k"].as_str().unwrap().to_owned()).or_default(), value["n"].as_i64().unwrap());
        if !numbers.contains(&number) {
            numbers.push(number);
        }
    }
    by_key
}
