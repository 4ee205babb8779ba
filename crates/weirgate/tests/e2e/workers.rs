//! What `work` does with workers that misbehave.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn chatty_worker() {
    let site = Site::with_server();
    site.produce(["a", "b"]);
    let body =
        r#"printf '\033[2Jabout to say {"ack":%s}\n' $id; head -c 10000000 /dev/zero | tr '\0' x >&2; verdict=hold"#;
    let output = site
        .work("s --group g --workers 1 --drain", &format!("echo banner; {}", worker(body)))
        .wait()
        .exits(3, "[worker 1] banner");
    assert!(output.stderr.contains(r#"\u{1b}[2Jabout to say {"ack":1}"#) && output.stderr.len() > 20_000_000);
    assert_eq!(fields(&site.status(), "lag held"), json!([2, 2]));
}

#[test]
fn a_reply_that_breaks_the_protocol_is_quoted() {
    let site = Site::with_server();
    site.produce(["a"]);
    site.work("s --group g --attempts 1 --drain", &worker("id=99"))
        .wait()
        .exits(3, "broke the protocol: the record's id is 1");
    assert!(site.status()["last_error"].as_str().unwrap().contains(r#"{"ack":99"#));
}

#[test]
fn hung_worker() {
    let site = Site::with_server();
    site.produce((0..50).map(|number| format!("k{number}")));
    let body = r#"if [ $offset$attempt = 01 ]; then trap '' TERM; echo $$ > hung; while :; do sleep 1; done; fi; echo $offset >> runs"#;
    site.work("s --group g --workers 2 --timeout 2s --backoff 10ms --drain", &worker(body))
        .wait()
        .exits(0, "no answer within the timeout of 2s");
    assert!(!is_alive(site.numbers("hung")[0]));
    assert_eq!(site.numbers("runs"), (1..50).chain([0]).collect::<Vec<_>>());
}

#[test]
fn no_worker_or_child_outlives_work() {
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
fn a_command_that_cannot_work_is_one_error_and_charges_nothing() {
    let site = Site::with_server();
    site.produce(["a", "b"]);
    for flags in ["", "--each"] {
        site.run(&format!("work s --group g --drain {flags} -- ./missing")).exits(1, "cannot start \"./missing\"");
    }
    site.work("s --group g --drain", "echo 'no module named x' >&2; exit 7")
        .wait()
        .exits(1, "status 7 (it last said: no module named x) before it read");
    assert_eq!(fields(&site.status(), "lag running last_error top_keys"), json!([2, 0, null, []]));
}

#[test]
fn a_worker_that_exits_between_records_is_replaced_and_no_record_is_charged() {
    let site = Site::with_server();
    site.produce(["k"; 10]);
    for (group, reply) in [("a", r#"{\"ack\":$id}"#), ("b", r#"{\"ack\":$id,\"exit\":true}"#)] {
        let script = worker(&format!(r#"echo "{reply}"; exit"#));
        let output = site.work(&format!("s --group {group} --attempts 1 --drain --format json"), &script).wait().ok();
        assert_eq!(fields(&output.json_lines()[0], "acked failed"), json!([10, 0]));
    }
}

#[test]
fn a_worker_that_buffers_gets_a_warning() {
    let site = Site::with_server();
    site.produce(["a"]);
    let work = site.work("s", "cat > /dev/null");
    wait_until("the warning", || work.stderr().contains("flush after each reply"));
}

#[test]
fn each_takes_its_verdict_from_the_exit_status() {
    let site = Site::any();
    site.produce(["ok", "bad", "flaky", "-"]);
    let script = r#"echo "$(cat) $WEIRGATE_STREAM $WEIRGATE_PARTITION $WEIRGATE_OFFSET ${WEIRGATE_KEY-none} $WEIRGATE_ATTEMPT"
        case $WEIRGATE_KEY$WEIRGATE_ATTEMPT in bad1) echo 'no such customer' >&2; exit 65;; flaky1) exit 1;; esac"#;
    let output = site
        .work("s --group g --each --backoff 10ms --drain", script)
        .wait()
        .exits(3, "status 65 (it last said: no such customer)");
    let mut lines: Vec<_> = output.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["0 s 0 0 ok 1", "2 s 0 2 flaky 2", "3 s 0 3 none 1"]);
}

#[test]
fn each_keeps_large_outputs_whole() {
    let site = Site::with_server();
    site.feed("produce s --input lines", ["a", "b", "c", "d"].map(|letter| letter.repeat(1 << 20) + "\n").concat())
        .ok();
    let output = site.work("s --each --workers 4 --drain", "cat; echo").wait().ok();
    assert_eq!(
        output.stdout.lines().map(|line| line.trim_start_matches(&line[..1]).len() + line.len()).collect::<Vec<_>>(),
        [1 << 20; 4]
    );
}

#[test]
fn a_clean_stop_finishes_what_runs_and_gives_back_the_rest() {
    let site = Site::with_server();
    site.produce(["quick", "endless", "quick"]);
    let body = "echo $offset >> runs; until [ -e go$offset ]; do sleep 0.02; done";
    let work = site.work("s --group g --workers 2 --grace 2s --lease 1h", &worker(body));
    wait_until("both to run", || site.read("runs").len() == 4);
    work.signal(Signal::TERM);
    wait_until("the stop to begin", || work.stderr().contains("stopping"));
    site.write("go0", "");
    work.wait().ok();
    assert_eq!(
        (site.read("runs").len(), fields(&site.status(), "lag running readers last_error")),
        (4, json!([2, 0, 0, null]))
    );
}

#[test]
fn an_outage_fails_a_drain_and_uses_up_no_attempts() {
    let mut site = Site::with_server();
    site.produce((0..500).map(|number| format!("k{number}")));
    let flags = "s --group g --attempts 2 --on-failure dead-letter --workers 4 --drain";
    site.work(flags, &worker("verdict=retry")).wait().exits(1, "The last error was: it said retry");
    assert_eq!(site.status()["partitions"][0]["condition"], "outage");
    site.restart_server();
    site.work(flags, &worker("verdict=retry")).wait().exits(1, "no record has succeeded");
    site.work(flags, &worker(":")).wait().ok();
    assert_eq!(fields(&site.status(), "lag dead"), json!([0, 0]));
}

#[test]
fn an_outage_is_seen_across_many_small_partitions() {
    let site = Site::with_server();
    site.run("stream create s --partitions 32").ok();
    site.produce((0..320).map(|number| format!("k{number}")));
    let flags = "s --group g --attempts 1 --on-failure dead-letter --workers 4 --drain";
    site.work(flags, &worker("verdict=retry")).wait().exits(1, "no record has succeeded");
    site.work(flags, &worker(":")).wait();
    let status = site.status();
    assert!(status["lag"] == 0 && status["dead"].as_u64().unwrap() < 50, "{status}");
}

#[test]
fn dropped_records_are_counted() {
    let site = Site::with_server();
    site.produce(["a", "b"]);
    let flags = "s --group g --attempts 1 --on-failure skip --drain";
    site.work(flags, &worker("[ $offset = 0 ] || verdict=retry")).wait().exits(0, "1 record dropped");
    assert_eq!(fields(&site.status(), "lag dead dropped"), json!([0, 0, 1]));
}
