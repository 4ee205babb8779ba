//! kill -9 of servers, pools and workers while records run, judged by what the workers wrote down.

use std::collections::{BTreeMap, BTreeSet};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

const KEYS: u64 = 40;
const RECORDS: u64 = 4000;
const KILLS: u64 = 20;

/// A worker waits at each offset from `limit` on, so that every kill meets running records.
fn tracing_worker() -> String {
    worker(
        r#"echo "start $offset $$" >> trace
        while read -r limit < limit; [ $offset -ge ${limit:-0} ]; do sleep 0.02; done
        echo "end $offset $$" >> trace"#,
    )
}

fn events(site: &Site) -> Vec<(bool, u64, u32)> {
    let trace = site.read("trace");
    let event = |line: &str| match line.trim_end().split(' ').collect::<Vec<_>>()[..] {
        [what, offset, process] => (what == "start", offset.parse().unwrap(), process.parse().unwrap()),
        _ => panic!("a bad line: {line}"),
    };
    trace.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(event).collect()
}

/// Gives the number of repeats. `floors` holds the trace's length and the durable floor at moments of the run.
fn check(site: &Site, floors: &[(usize, u64)]) -> usize {
    let events = events(site);
    let last_line_of: BTreeMap<_, _> =
        events.iter().enumerate().map(|(line, (.., process))| (*process, line)).collect();
    let (mut running, mut ended, mut starts) = (BTreeMap::new(), BTreeSet::new(), 0);
    for (line, &(is_start, offset, process)) in events.iter().enumerate() {
        if is_start {
            let rival = running.insert(offset % KEYS, process);
            assert!(
                rival.is_none_or(|rival| last_line_of[&rival] < line),
                "line {line}: its key is running in {rival:?}"
            );
            assert!(offset < KEYS || ended.contains(&(offset - KEYS)), "line {line}: {offset} skips a record");
            assert!(
                floors.iter().all(|(since, floor)| line < *since || offset >= *floor),
                "line {line}: {offset} was confirmed"
            );
            starts += 1;
        } else {
            running.remove(&(offset % KEYS));
            ended.insert(offset);
        }
    }
    assert_eq!(ended.len() as u64, RECORDS);
    assert_eq!(fields(&site.status(), "lag dead held"), json!([0, 0, 0]));
    starts - ended.len()
}

#[derive(Clone, Copy)]
enum Victim {
    Server,
    Work,
    Worker,
}

fn run(mut site: Site, lease: &str, victims: &[Victim]) -> usize {
    site.produce((0..RECORDS).map(|offset| format!("k{}", offset % KEYS)));
    let start = |site: &Site| {
        site.work(&format!("s --group g --workers 8 --drain --backoff 10ms --lease {lease}"), &tracing_worker())
    };
    let (mut work, mut floors, mut random) = (start(&site), Vec::new(), fastrand::Rng::with_seed(1));
    for kill in 1..=KILLS {
        let limit = kill * RECORDS / (KILLS + 1);
        site.write("limit", format!("{limit}\n"));
        // Some kills land while records flow, and some once the workers have all come to the limit.
        let mark = limit - random.u64(..100);
        let process = wait_for("records to run", || {
            events(&site)
                .iter()
                .rfind(|(is_start, offset, process)| *is_start && *offset >= mark && is_alive(*process))
                .map(|event| event.2)
        });
        if kill % 2 == 0 {
            let floor = site.status()["partitions"][0]["floor"].as_u64().unwrap();
            floors.push((events(&site).len(), floor));
        }
        match *random.choice(victims).unwrap() {
            Victim::Server => site.restart_server(),
            Victim::Worker => signal(process, Signal::KILL),
            Victim::Work => {
                work.kill();
                work = start(&site);
            }
        }
    }
    site.write("limit", format!("{RECORDS}\n"));
    work.wait().ok();
    check(&site, &floors)
}

#[test]
fn killing_only_the_server_repeats_no_record() {
    assert_eq!(run(Site::with_server(), "60s", &[Victim::Server]), 0);
}

#[test]
fn keys_keep_their_order_whatever_is_killed() {
    assert!(run(Site::with_server(), "1s", &[Victim::Server, Victim::Work, Victim::Worker]) > 0);
}

#[test]
fn with_no_server_a_killed_pool_is_followed_without_waiting_for_its_lease() {
    assert!(run(Site::without_server(), "1h", &[Victim::Work, Victim::Worker]) > 0);
}

#[test]
fn work_stops_before_a_lease_that_cannot_be_renewed_ends() {
    let mut site = Site::with_server();
    site.produce(["k"]);
    let work =
        site.work("s --group g --lease 1s --drain", &worker(r#"echo "$$ $attempt" >> runs; [ -e go ] || sleep 600"#));
    let process = wait_for("the record to run", || site.read("runs").split_once(' ')?.0.parse().ok());
    site.kill_server();
    wait_until("the worker to be stopped", || !is_alive(process));
    site.write("go", "");
    site.start_server();
    work.wait().exits(0, "its lease could not be renewed");
    assert!(site.read("runs").lines().all(|run| run.ends_with(" 1")), "it was charged");
}

#[test]
fn a_record_that_outlasts_many_leases_runs_once() {
    let site = Site::with_server();
    site.produce(["k"]);
    let pools = [(); 2].map(|()| site.work("s --group g --lease 2s --drain", &worker("echo run >> runs; sleep 7")));
    pools.into_iter().for_each(|pool| drop(pool.wait().ok()));
    assert_eq!(site.read("runs"), "run\n");
}

#[test]
fn a_frozen_pool_loses_its_keys_and_its_late_verdict() {
    let site = Site::with_server();
    site.produce(["k", "k"]);
    let frozen = site.work(
        "s --group g --lease 1s --drain",
        &worker("echo frozen $offset >> runs; until [ -e go ]; do sleep 0.02; done; verdict=reject"),
    );
    wait_until("the record to run", || site.read("runs") == "frozen 0\n");
    frozen.signal(Signal::STOP);
    site.work("s --group g --drain", &worker("echo other $offset >> runs")).wait().ok();
    site.write("go", "");
    frozen.signal(Signal::CONT);
    frozen.wait().ok();
    assert_eq!((site.read("runs"), site.status()["dead"].clone()), ("frozen 0\nother 0\nother 1\n".into(), json!(0)));
}
