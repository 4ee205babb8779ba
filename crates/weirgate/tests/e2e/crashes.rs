//! kill -9 of servers, pools and workers while records run, judged by what the workers wrote down.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;
use crate::trial::Trial;

const KILLS: u64 = 20;

#[derive(Clone, Copy)]
enum Victim {
    Server,
    Work,
    Worker,
}

/// Gives the number of repeats.
fn run(mut site: Site, lease: &str, victims: &[Victim]) -> usize {
    let mut trial = Trial::new(&site, 1, KILLS);
    let start = |site: &Site| Trial::start_pool(site, &format!("--lease {lease}"));
    let mut work = start(&site);
    while let Some(worker) = trial.run_to_next_fault(&site) {
        match *trial.random.choice(victims).unwrap() {
            Victim::Server => site.restart_server(),
            Victim::Worker => signal(worker, Signal::KILL),
            Victim::Work => {
                work.kill();
                work = start(&site);
            }
        }
    }
    work.wait().ok();
    trial.check(&site)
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
    assert!(site.read("runs").lines().all(|run| run.ends_with(" 1")), "it used up an attempt");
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
