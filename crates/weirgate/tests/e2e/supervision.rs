//! Workers are recycled, reloaded, reaped and given time to recover.

use std::collections::BTreeSet;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn leftover_processes() {
    const AS_PROCESS_ONE: &str = "-rpf --kill-child --mount-proc";
    if !machine_can(&format!("unshare {AS_PROCESS_ONE} true")) {
        return;
    }
    let site = Site::with_server();
    site.fill("s", 12);
    // The last record waits until only its own worker's children are left, dead or alive.
    let body = "[ $offset != 11 ] || until [ $(cat /proc/*/comm 2>/dev/null | grep -c sleep) = 50 ]; do :; done";
    let script = format!("for child in $(seq 50); do sleep 600 & done; {}", worker(body));
    let words = format!(
        "{AS_PROCESS_ONE} {BINARY} work s --from start --workers 1 --max-records 2 --attempts 1 --timeout 60s --drain -- sh -c"
    );
    let mut command = Command::new("unshare");
    command.args(words.split(' ')).arg(script).env("WEIRGATE_SERVER", site.address.as_ref().unwrap());
    Process::start(&mut command).wait().exits(0, "finished 12 records");
}

#[test]
fn leftover_processes_do_not_outlive_work() {
    let site = Site::with_server();
    site.produce(["a", "b"]);
    let children = "for child in 1 2 3; do sleep 600 & echo $! >> processes; done; echo $$ >> processes";
    for (how, flags, script) in [
        (Signal::KILL, "--group a", format!("{children}; sleep 600")),
        (Signal::KILL, "--group b --each", format!("{children}; sleep 600")),
        (Signal::TERM, "--group c", format!("{children}; {}", worker(":"))),
    ] {
        site.write("processes", "");
        let work = site.work(&format!("s --workers 2 {flags}"), &script);
        wait_until("the workers to start", || site.read("processes").matches('\n').count() == 8);
        work.signal(how);
        wait_until("all to be dead", || !site.numbers("processes").into_iter().any(is_alive));
    }
}

#[test]
fn workers_are_recycled_by_records_by_memory_and_at_their_own_wish() {
    let site = Site::with_server();
    site.fill("s", 9);
    let runs_of_each = |flags: &str, body: &str| {
        site.write("runs", "");
        // The worker is a child of the command, as under a script.
        let script = format!("({}); true", worker(&format!("echo $$ >> runs; {body}")));
        site.work(&format!("s --workers 1 --attempts 1 --drain {flags}"), &script).wait().ok();
        site.numbers("runs").chunk_by(|one, other| one == other).map(<[_]>::len).collect::<Vec<_>>()
    };
    assert_eq!(runs_of_each("--group a --max-records 4 --window 3", ":"), [4, 4, 1]);
    let leak = r#"[ $offset != 2 ] || kept=$(head -c 40000000 /dev/zero | tr '\0' x)"#;
    assert_eq!(runs_of_each("--group b --max-memory 30MiB", leak), [3, 6]);
    let retire = r#"[ $offset != 1 ] || { echo "{\"ack\":$id,\"exit\":true}"; continue; }"#;
    assert_eq!(runs_of_each("--group c", retire), [2, 7]);
}

#[test]
fn a_reload_replaces_workers_one_by_one_and_stops_at_broken_code() {
    let site = Site::with_server();
    site.fill("s", 100_000);
    let version = |number: u32| {
        site.write("worker.sh", worker(&format!("echo {number} >> runs; echo $$ >> v{number}; sleep 0.02")))
    };
    let workers_of = |file| site.numbers(file).into_iter().collect::<BTreeSet<_>>();
    version(1);
    let work = site.start("work s --group g --workers 3 -- sh worker.sh");
    wait_until("all to work", || workers_of("v1").len() == 3);

    std::fs::remove_file(site.path("worker.sh")).unwrap();
    work.signal(Signal::HUP);
    wait_until("the pauses to grow", || work.stderr().contains("Trying again in 640ms"));
    assert_eq!(workers_of("v1").into_iter().filter(|process| is_alive(*process)).count(), 3);

    version(2);
    wait_until("the reload to end", || {
        work.stderr().contains("all workers are replaced") && workers_of("v2").len() == 4
    });
    assert!(!workers_of("v1").into_iter().any(is_alive));
    assert_eq!(fields(&site.status(), "held delayed last_error"), json!([0, 0, null]));
}

#[test]
fn probes_follow_the_server_and_the_workers() {
    let mut site = Site::with_server();
    site.fill("s", 1);
    site.work("s --listen 0.0.0.0:0", "cat").wait().exits(2, "add --insecure");
    let mut work = site.work(
        "s --group g --workers 1 --listen 127.0.0.1:0",
        &format!("[ ! -e broken ] || exit 1; echo $$ > process; {}", worker(":")),
    );
    let address = work.address();
    let becomes = |text: &str| wait_until(text, || http(&address, "GET /readyz", "").1.trim() == text);
    site.wait_for_status("the record", |status| status["lag"] == 0);
    becomes("ready");
    site.kill_server();
    becomes("it cannot reach the server");
    assert_eq!(["/healthz", "/readyz"].map(|path| http(&address, &format!("GET {path}"), "").0), [200, 503]);
    site.start_server();
    becomes("ready");
    site.write("broken", "");
    signal(site.numbers("process")[0], Signal::KILL);
    becomes("its workers keep dying");
}

#[test]
fn an_idle_pool_keeps_its_workers_until_a_new_one_has_shown_that_it_works() {
    let site = Site::with_server();
    site.run("stream create s").ok();
    site.write("worker.sh", format!("echo $$ >> old; {}", worker(":")));
    let mut work = site.start("work s --group g --workers 4 -- sh worker.sh");
    wait_until("all to start", || site.read("old").matches('\n').count() == 4);

    site.write("worker.sh", "sleep 0.6; exit 1");
    work.signal(Signal::HUP);
    wait_until("four new ones to die", || work.stderr().matches("the old ones stay, and").count() >= 4);
    assert!(site.numbers("old").into_iter().all(is_alive) && !work.has_ended());
    site.produce(["a"]);
    site.wait_for_status("an old one to work", |status| status["lag"] == 0);

    site.write("worker.sh", format!(r#"echo '{{"ready":true}}'; {}"#, worker(":")));
    wait_until("the reload to end", || work.stderr().contains("all workers are replaced"));
    assert!(!site.numbers("old").into_iter().any(is_alive));
    assert_eq!(site.status()["last_error"], json!(null));
}

#[test]
fn a_change_to_the_pool_s_file_is_refused_by_name() {
    let site = Site::with_server();
    site.produce(["a"]);
    site.write_pool("[pool]\nworkers = 1\n[[pipeline]]\nstream = 's'\ngroup = 'g'");
    let work = site.work("--config pool.toml", &worker(":"));
    site.wait_for_status("the record", |status| status["lag"] == 0);
    site.write_pool("[pool]\nworkers = 2\n[[pipeline]]\nstream = 's'\ngroup = 'g'\n[[pipeline]]\nstream = 't'");
    work.signal(Signal::HUP);
    let refusal = "take a restart: pipeline[2].from, pipeline[2].stream, pool.workers";
    wait_until("the refusal", || work.stderr().contains(refusal));
}

#[test]
fn a_warm_worker_goes_before_one_that_is_starting() {
    let site = Site::with_server();
    site.run("stream create s").ok();
    // The first worker's successor never finishes starting.
    let script = format!(
        r#"[ ! -e replaced ] || {{ touch starting; exec sleep 600; }}; echo '{{"ready":true}}'; echo $$ >> ready; {}"#,
        worker(r#"[ $offset != 0 ] || { touch replaced; echo "{\"ack\":$id,\"exit\":true}"; continue; }"#)
    );
    let _work = site.work("s --group g --workers 2", &script);
    wait_until("both to be ready", || site.read("ready").matches('\n').count() == 2);
    site.produce(["a"]);
    wait_until("the successor", || site.path("starting").exists());
    for _ in 0..3 {
        site.produce(["a"]);
        site.wait_for_status("the record", |status| status["lag"] == 0);
    }
}

#[test]
fn workers_that_die_of_records_are_replaced_with_no_pause() {
    let site = Site::with_server();
    site.produce((0..61).map(|number| format!("k{number}")));
    let _work = site.work("s --group g --workers 1 --backoff 5m", &worker("[ $offset = 60 ] || exit 1; touch good"));
    // Pauses that doubled would add up to four minutes.
    wait_until("the good record", || site.path("good").exists());
}

#[test]
fn a_key_does_not_stick_to_a_slow_worker_or_pool() {
    let site = Site::with_server();
    site.produce((0..600).map(|number| format!("k{}", number % 20)));
    let slowly = "echo $offset >> slow; sleep 1";
    let in_one_pool = worker(&format!("[ $WEIRGATE_WORKER != 1 ] || {{ {slowly}; }}"));
    site.work("s --group one --workers 4 --drain", &in_one_pool).wait().ok();
    // A key has 30 records, so one that stuck would make 30 slow runs.
    assert!((1..25).contains(&site.numbers("slow").len()), "{:?}", site.numbers("slow"));

    site.write("slow", "");
    let slow_pool = site.work("s --group two --workers 1 --drain", &worker(slowly));
    wait_until("it to have a key", || !site.read("slow").is_empty());
    site.work("s --group two --workers 3 --drain", &worker(":")).wait().ok();
    slow_pool.wait().ok();
    assert!(site.numbers("slow").len() < 25, "{:?}", site.numbers("slow"));
}

#[test]
fn new_code_that_hangs_or_fails_every_record_replaces_no_worker_and_stops_no_work() {
    let site = Site::with_server();
    site.fill("s", 100_000);
    site.write("worker.sh", format!("echo $$ > old; {}", worker("echo $offset >> runs; sleep 0.01")));
    let work = site.start("work s --group g --workers 1 --backoff 1ms -- sh worker.sh");
    wait_until("it to work", || site.path("runs").exists());
    for (code, sign) in [("exec sleep 600".into(), "was not reading yet"), (worker("verdict=retry"), "it said retry")] {
        site.write("worker.sh", code);
        work.signal(Signal::HUP);
        wait_until("two trials", || work.stderr().matches(sign).count() >= 2);
        let so_far = site.numbers("runs").len();
        wait_until("the old one to go on", || site.numbers("runs").len() > so_far);
    }
    assert!(is_alive(site.numbers("old")[0]));
}
