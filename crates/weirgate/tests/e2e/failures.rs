//! One key's trouble delays no other, an outage costs no attempts, and what stops work says so.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

fn keys(count: u32) -> impl Iterator<Item = String> {
    (0..count).map(|number| format!("k{number}"))
}

#[test]
fn a_good_record_runs_once_the_failing_ones_before_it_have_had_one_try() {
    let site = Site::with_server();
    site.produce(keys(1000));
    for (group, delay) in [("backoff", ""), ("hour", r#",\"delay\":\"1h\""#)] {
        let body = format!(r#"[ $offset = 800 ] || {{ echo "{{\"retry\":$id{delay}}}"; continue; }}; touch {group}"#);
        let _work = site.work(&format!("s --group {group} --workers 2"), &worker(&body));
        // At one record a second, this would take 13 minutes.
        wait_until("the good record", || site.path(group).exists());
    }
}

#[test]
fn an_outage_uses_up_no_attempts_and_its_end_is_found_by_a_probe() {
    let site = Site::with_server();
    site.produce(keys(10));
    for (flags, failure) in
        [("--order key", "verdict=retry"), ("--order none", "exit 1"), ("--timeout 2s", "sleep 600")]
    {
        site.write("down", "");
        site.write("runs", "");
        let settings = format!("s --group g --workers 4 --attempts 2 --backoff 5m --on-failure dead-letter {flags}");
        let work = site.work(&settings, &worker(&format!("echo $offset >> runs; [ ! -e down ] || {failure}")));
        wait_until("some records to fail again", || site.read("runs").lines().count() >= 13);
        assert_eq!(site.status()["partitions"][0]["condition"], "outage");
        std::fs::remove_file(site.path("down")).unwrap();
        let status = site.wait_for_status("all to finish", |status| status["lag"] == 0);
        assert_eq!(status["dead"], 0);
        work.signal(Signal::TERM);
        work.wait().ok();
        site.run("group delete s g --yes").ok();
    }
}

#[test]
fn an_operator_s_retry_in_an_outage_runs_only_that_record() {
    let site = Site::with_server();
    site.produce(keys(40));
    let body = r#"echo $offset >> runs; echo "{\"retry\":$id,\"delay\":\"1h\"}"; continue"#;
    let _work = site.work("s --group g --workers 1", &worker(body));
    site.wait_for_status("all to wait", |status| status["delayed"] == 40);
    for (key, runs) in [("k7", 41), ("k9", 42)] {
        site.run(&format!("group retry s g --key {key}")).ok();
        site.wait_for_status("it to fail again", |status| {
            status["delayed"] == 40 && site.numbers("runs").len() >= runs
        });
    }
    assert_eq!(site.numbers("runs")[40..], [7, 9]);
    assert_eq!(site.status()["partitions"][0]["condition"], "outage");
}

#[test]
fn nothing_starts_after_a_seek_or_a_pause_has_returned() {
    let site = Site::with_server();
    site.produce(keys(2000));
    for (group, command) in [("sought", "seek s sought --to end"), ("paused", "pause s paused")] {
        // Every batch fails, so there are always halves to run.
        let script = worker(&format!("echo $offset >> {group}; sleep 0.05; verdict=reject"));
        let work = site.work(&format!("s --group {group} --workers 2 --batch 64"), &script);
        wait_until("some halves to run", || site.read(group).lines().count() > 6);
        site.run(&format!("group {command}")).ok();
        let started = site.numbers(group).len();
        wait_until("the pool to hold nothing", || site.json(&format!("group show s {group}"))["running"] == 0);
        work.signal(Signal::TERM);
        work.wait().ok();
        assert_eq!(site.numbers(group).len(), started, "{group}");
    }
}

#[test]
fn runnable_keys_counts_the_workers_that_could_be_busy() {
    let site = Site::with_server();
    site.produce((0..500).map(|number| if number == 7 { "other" } else { "busy" }));
    let _work = site.work("s --group g --workers 1", &worker("touch started; sleep 600"));
    wait_until("a record to run", || site.path("started").exists());
    let status = site.wait_for_status("the rest to be read", |status| status["runnable_keys"].as_u64() <= Some(2));
    assert!(status["runnable"].as_u64() > Some(400) && status["runnable_keys"].as_u64() > Some(0), "{status}");
}

#[test]
fn a_drain_that_a_signal_stops_fails() {
    let site = Site::with_server();
    site.produce(["a"]);
    site.run("group create s g --from start").ok();
    site.run("group pause s g").ok();
    for drain in [site.work("s --group g --drain", &worker(":")), site.start("consume s --group g --ack --drain")] {
        wait_until("it to wait", || drain.stderr().contains("paused"));
        drain.signal(Signal::TERM);
        drain.wait().exits(1, "stopped before its end");
    }
    site.produce_many((0..2000).map(|_| weirgate_client::NewRecord::new(vec![b'x'; 1000])));
    // Nothing reads the pipe, so it stalls.
    let mut alone =
        site.command("consume s --cursor c --drain").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("it to read", || site.json("cursor get s c")["offset"].as_i64() > Some(0));
    signal(alone.id(), Signal::TERM);
    assert_eq!(wait_for("it to stop", || alone.try_wait().unwrap()).code(), Some(1));
}

/// Has retention remove all of stream `s`.
fn expire_all(site: &Site) {
    let end = site.partition()["end"].clone();
    match &site.kafka {
        Some(kafka) => kafka.delete_records(end.as_i64().unwrap()),
        None => drop(site.run("stream set s --max-age 1s").ok()),
    }
    wait_until("the records to go", || site.partition()["start"] == end);
    if site.kafka.is_none() {
        site.run("stream set s --max-age unlimited").ok();
    }
}

#[test]
fn a_drain_that_retention_overtakes_fails() {
    let site = Site::with_server();
    site.produce(["a", "b"]);
    site.run("group create s g --from start").ok();
    site.run("group pause s g").ok();
    let drain = site.work("s --group g --drain", &worker(":"));
    wait_until("it to wait", || drain.stderr().contains("paused"));
    expire_all(&site);
    site.run("group resume s g").ok();
    drain.wait().exits(1, "retention removed 2 offsets");
}

#[test]
fn a_held_key_stays_held_when_its_records_are_lost() {
    let site = Site::with_server();
    site.produce(["account", "account"]);
    let _work = site.work("s --group g", &worker("echo $offset >> runs; [ $offset != 0 ] || verdict=hold"));
    site.wait_for_status("the hold", |status| status["held"] == 1);
    expire_all(&site);
    site.wait_for_status("the loss", |status| status["lost"] == 2);
    site.produce(["account", "other"]);
    wait_until("the other key", || site.numbers("runs").contains(&3));
    let status = site.wait_for_status("its ack", |status| status["running"] == 0);
    assert_eq!((site.numbers("runs"), &status["held"]), (vec![0, 3], &json!(1)));
    assert!(status["top_keys"][0]["error"].as_str().unwrap().contains("retention"), "{status}");
    site.run("group retry s g --key account").ok();
    wait_until("the key to go on", || site.numbers("runs") == [0, 3, 2]);
}

#[test]
fn a_late_success_does_not_end_an_outage_for_good() {
    let site = Site::with_server();
    site.produce(keys(41));
    let body = "if [ $offset = 0 ]; then until [ -e answer ]; do sleep 0.02; done; else echo $offset >> runs; verdict=retry; fi";
    let _work = site.work("s --group g --order none --workers 4 --attempts 2 --backoff 50ms", &worker(body));
    let fail_more = || {
        let enough = site.read("runs").lines().count() + 200;
        site.wait_for_status("more failures", |status| {
            status["dead"] != 0 || site.read("runs").lines().count() > enough
        })
    };
    fail_more();
    site.write("answer", "");
    site.wait_for_status("the late ack", |status| status["lag"] != 41);
    assert_eq!(fields(&fail_more(), "lag dead"), json!([40, 0]));
}

#[test]
fn records_that_an_operator_retries_give_way_to_untried_ones() {
    let site = Site::with_server();
    site.produce(keys(200));
    site.work("s --group g --drain", &worker("verdict=hold")).wait().exits(3, "200 keys held");
    site.run("group retry s g --all").ok();
    site.produce(["healthy"]);
    site.work("s --group g --workers 1 --drain", &worker("echo $offset >> runs; sleep 0.01; verdict=hold")).wait();
    assert!(site.numbers("runs")[..150].contains(&200), "{:?}", site.numbers("runs"));
}
