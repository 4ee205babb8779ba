//! What `work` does with workers that misbehave.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn chatty_worker() {
    let site = Site::with_server();
    site.produce(["a", "b"]);
    let body =
        r#"head -c 10000000 /dev/zero | tr '\0' x >&2; printf '\033[2Jabout to say {"ack":%s}\n' $id; verdict=hold"#;
    let output = site
        .work("s --group g --workers 1 --drain", &format!("echo banner; {}", worker(body)))
        .wait()
        .exits(3, "[worker 1] banner");
    assert!(output.stderr.contains(r#"\u{1b}[2Jabout to say {"ack":1"#) && output.stderr.len() > 20_000_000);
    assert_eq!(fields(&site.status(), "lag held"), json!([2, 2]));

    for (group, body, cause, quoted) in [
        ("wrong", "id=99", "broke the protocol: the record's id is 1", r#"{"ack":99"#),
        ("glued", r#"echo "debug{ack:$id}"; exit"#, "which is not a reply", r#"debug{ack:1"#),
    ] {
        site.work(&format!("s --group {group} --from 1 --attempts 1 --drain"), &worker(body)).wait().exits(3, cause);
        let status = site.json(&format!("group show s {group}"));
        assert!(status["last_error"].as_str().unwrap().contains(quoted), "{status}");
    }
}

#[test]
fn a_worker_reads_one_record_at_a_time_as_consume_prints_it() {
    let site = Site::any();
    let record = r#"{"stream":"s","partition":0,"offset":0,"timestamp":1000,"key":"c-7","headers":[["trace","a1"]],"value":"v"}"#;
    let encoded = record
        .replace(r#""c-7""#, r#"{"base64":"Yy03"}"#)
        .replace(r#""a1""#, r#"{"base64":"YTE="}"#)
        .replace(r#""v""#, r#"{"base64":"dg=="}"#);
    site.feed("produce s --input records", [record, r#"{"value":"another"}"#].join("\n")).ok();
    // An empty line follows all that came together.
    let script = r#"while lines=$(dd bs=64k count=1 2>/dev/null) && [ "$lines" ]; do
        printf '%s\n\n' "$lines" >> lines
        printf '%s\n' "$lines" | sed 's/."id":\([0-9]*\).*/{"ack":\1}/'
    done"#;
    for (bytes, record) in [("auto", record), ("base64", encoded.as_str())] {
        let printed = site.run(&format!("consume s --count 1 --format json --bytes {bytes}")).ok().stdout;
        assert_eq!(printed.trim_end(), record);
        site.write("lines", "");
        site.work(&format!("s --group {bytes} --bytes {bytes} --workers 1 --drain"), script).wait().ok();
        let (lines, mut expected) = (site.read("lines"), serde_json::from_str::<Value>(record).unwrap());
        let line: Value = serde_json::from_str(lines.split_once("\n\n").unwrap().0).unwrap();
        assert!((1_000_000_000..1 << 31).contains(&line["id"].as_u64().unwrap()), "{line}");
        (expected["id"], expected["group"], expected["attempt"]) = (line["id"].clone(), json!(bytes), json!(1));
        assert_eq!(line, expected);
    }
}

#[test]
fn a_retry_waits_for_its_delay_or_a_backoff_with_jitter_unless_an_operator_acts() {
    let site = Site::with_server();
    // A success comes between the failures, so that they are no outage.
    site.produce((0..20).map(|number| format!("k{number}")));
    let body = r#"case $offset-$attempt in
        0-1) echo "{\"retry\":$id,\"error\":\"later\",\"delay\":\"2h\"}"; continue;;
        *[02468]-1) verdict=retry;;
    esac"#;
    let work = site.work("s --group g --workers 1 --backoff 4m --drain", &worker(body));
    let status = site.wait_for_status("all to wait", |status| status["delayed"] == 10);
    let keys = status["top_keys"].as_array().unwrap();
    let mut waits: Vec<u64> = keys.iter().map(|key| key["retry_in_ms"].as_u64().unwrap()).collect();
    waits[1..].sort_unstable();
    assert!(waits[0] > 3_600_000 && waits[9] <= 240_000 && waits[9] - waits[1] > 5000, "{status}");
    assert_eq!(site.json("group skip s g --key k2")["records"], 1);
    assert_eq!(site.json("group retry s g --all")["records"], 9);
    work.wait().exits(3, "finished 19 records").exits(3, "1 new dead letter");
}

#[test]
fn hung_worker() {
    let site = Site::with_server();
    site.produce((0..50).map(|number| format!("k{number}")));
    // The retry is a dead letter if the hung worker is still there, and waits for its child's end and its successor.
    let body = r#"case $offset-$attempt in
        0-1) trap '' TERM; sleep 600 & echo $! > child; echo $$ > hung; while :; do sleep 1; done;;
        0-*) ! kill -0 $(cat hung) 2>/dev/null || verdict=reject
            while grep -qs ') [^Z] ' /proc/$(cat child)/stat || [ $(wc -l < started) -lt 3 ]; do sleep 0.02; done;;
    esac
    echo $offset >> runs"#;
    let script = format!("echo $$ >> started; {}", worker(body));
    site.work("s --group g --workers 2 --timeout 2s --backoff 10ms --drain", &script)
        .wait()
        .exits(0, "no answer within the timeout of 2s");
    assert_eq!(site.numbers("started").len(), 3);
    assert_eq!(site.numbers("runs"), (1..50).chain([0]).collect::<Vec<_>>());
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
    site.produce(["$(echo ok)", "bad", "flaky", "-"]);
    let script = r#"echo "$(cat) $WEIRGATE_STREAM $WEIRGATE_PARTITION $WEIRGATE_OFFSET ${WEIRGATE_KEY-none} $WEIRGATE_ATTEMPT"
        case $WEIRGATE_KEY$WEIRGATE_ATTEMPT in bad1) echo 'no such customer' >&2; exit 65;; flaky1) exit 1;; esac"#;
    let output = site
        .work("s --group g --each --backoff 10ms --drain", script)
        .wait()
        .exits(3, "status 65 (it last said: no such customer)");
    let mut lines: Vec<_> = output.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["0 s 0 0 $(echo ok) 1", "2 s 0 2 flaky 2", "3 s 0 3 none 1"]);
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

#[test]
fn a_reply_that_is_nearly_valid_is_taken_or_fails_at_once() {
    let site = Site::with_server();
    site.produce(["marked", "glued", "logged", "cut", "nan", "latin", "spaced"]);
    let body = r#"case $offset in
        0) printf '\357\273\277{"ack":%s}\n' $id; continue;;
        1) printf 'saving...';;
        2) echo '{"level":"info","reject":1}'; echo '{"level":"info","retry":0}';;
        3) printf '{"ack":%s,"output":"cut \\ud83d"}\n' $id; continue;;
        4) printf '{"ack":%s,"output":NaN}\n' $id; continue;;
        5) printf '{"ack":%s,"output":"caf\351"}\n' $id; continue;;
        6) printf 'saving... ';;
    esac"#;
    site.work("s --group g --workers 1 --attempts 1 --drain", &worker(body)).wait().exits(3, "finished 3 records");
    let status = site.status();
    assert_eq!(fields(&status, "held dead"), json!([4, 0]));
    for (key, cause) in
        [("cut", "surrogate"), ("nan", "not JSON"), ("latin", "not UTF-8"), ("spaced", "text before it")]
    {
        let held = status["top_keys"].as_array().unwrap().iter().find(|held| held["key"] == key).unwrap();
        assert!(held["error"].as_str().unwrap().contains(cause), "{held}");
    }
}

#[test]
fn characters_that_some_readers_take_for_a_line_s_end_are_escaped() {
    let site = Site::with_server();
    site.feed("produce s --input lines", "a\u{2028}b\u{2029}c\u{85}\n").ok();
    site.work("s --drain", &worker(r#"printf '%s' "$line" > line"#)).wait().ok();
    assert!(site.read("line").ends_with(r#""value":"a\u2028b\u2029c\u0085"}"#), "{}", site.read("line"));
}

#[test]
fn each_fails_a_key_that_no_variable_can_hold() {
    let site = Site::with_server();
    site.produce(["k".repeat(100_000)]);
    site.work("s --group g --each --attempts 1 --drain", "touch ran").wait().exits(3, "a variable takes only 64KiB");
    assert!(!site.path("ran").exists());
}
