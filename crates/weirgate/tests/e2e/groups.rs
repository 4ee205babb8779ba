//! The `group` commands, and the Rust client's handlers.

use std::cell::Cell;

use serde_json::json;
use weirgate_client::{OnFailure, Reason, Record};

use crate::harness::*;

/// Drains group `g`, and gives the offsets that ran. The verdict is in the file `verdict-OFFSET`, if there is one.
fn drain(site: &Site, flags: &str, code: i32) -> String {
    site.write("runs", "");
    let body = r#"printf '%s ' $offset >> runs; [ ! -e verdict-$offset ] || read -r verdict < verdict-$offset"#;
    site.work(&format!("s --group g --workers 1 --drain {flags}"), &worker(body)).wait().exits(code, "");
    let mut offsets: Vec<u64> = site.read("runs").split_whitespace().map(|offset| offset.parse().unwrap()).collect();
    offsets.sort_unstable();
    offsets.iter().map(u64::to_string).collect::<Vec<_>>().join(" ")
}

#[test]
fn held_records_are_retried_skipped_and_redriven_in_every_order() {
    for (order, first, after_skip) in [("key", "0 1 2", "3"), ("partition", "0 1", "2 3"), ("none", "0 1 2 3", "")] {
        let site = Site::any();
        site.produce(["a", "b", "c", "b"]);
        site.write("verdict-1", "hold\n");
        assert_eq!(drain(&site, &format!("--order {order}"), 3), first);
        assert_eq!(
            fields(&site.status()["top_keys"][0], "key offset state attempt error"),
            json!(["b", 1, "held", 1, "it said hold"])
        );
        assert!(site.run("group show s g").ok().stdout.contains("weirgate group retry s g --key KEY"));

        site.run("group retry s g --key a").exits(1, "no such record is held");
        assert_eq!(site.json("group retry s g --key b")["records"], 1);
        assert_eq!(drain(&site, "", 3), "1");
        assert_eq!(site.json("group skip s g --partition 0 --offset 1")["records"], 1);
        assert_eq!(site.status()["dead"], 1);
        assert_eq!(drain(&site, "", 0), after_skip);

        site.write("verdict-1", "reject\n");
        assert_eq!(site.json("group redrive s g --key a")["records"], 0);
        assert_eq!(site.json("group redrive s g --dry-run")["records"], 1);
        assert_eq!(site.json("group redrive s g")["records"], 1);
        assert_eq!(site.json("group redrive s g")["records"], 0);
        assert_eq!(drain(&site, "", 3), "1");

        // It now has two letters, and still runs once.
        site.write("verdict-1", "ack\n");
        site.run("group set s g --dead-letter elsewhere").ok();
        assert_eq!(site.json("group redrive s g")["records"], 1);
        assert_eq!(drain(&site, "", 0), "1");
        assert_eq!(fields(&site.status(), "lag dead held"), json!([0, 0, 0]));
        assert_eq!(site.json("stream show s")["partitions"][0]["end"], 4, "nothing went through the source");
    }
}

#[test]
fn groups_that_share_a_dead_letter_stream_get_only_their_own_back() {
    let site = Site::with_server();
    site.run("stream create s --partitions 3").ok();
    site.produce((0..30).map(|number| format!("k{number}")));
    for group in ["g", "other"] {
        site.work(&format!("s --group {group} --dead-letter dead --drain"), &worker("verdict=reject"))
            .wait()
            .exits(3, "30 new dead letters");
    }
    assert_eq!(site.json("group redrive s g --count 12")["records"], 12);
    assert_eq!(fields(&site.status(), "lag dead"), json!([12, 18]));
    assert_eq!(fields(&site.json("group show s other"), "lag dead"), json!([0, 30]));
}

#[test]
fn a_command_keeps_to_the_key_partition_or_stream_that_it_names() {
    let site = Site::any();
    site.run("stream create s --partitions 2").ok();
    for partition in 0..2 {
        site.feed(&format!("produce s --input lines --partition {partition} --key k{partition}"), "x\ny\n").ok();
    }
    site.work("s --group g --drain", &worker("verdict=hold")).wait().exits(3, "2 keys held");
    site.run("group skip s g --offset 0").exits(2, "needs a partition");
    assert_eq!(site.json("group skip s g --all")["records"], 2);
    assert_eq!(site.json("group redrive s g --key k0")["records"], 1);
    assert_eq!(fields(&site.json("group seek s g --to end --partition 1"), "partition skipped"), json!([1, 1]));
    assert_eq!(fields(&site.status(), "lag dead held"), json!([2, 1, 0]));

    site.run("stream create other").ok();
    site.run("group create other h").ok();
    assert_eq!(fields(&site.json("group list s"), "stream group lag"), json!(["s", "g", 2]));
    let count = |stream: &str| site.run(&format!("group list {stream} --format json")).ok().json_lines().len();
    assert_eq!(["s", ""].map(count), [1, 2]);
}

#[test]
fn settings_have_their_defaults_until_they_are_set() {
    let site = Site::any();
    site.run("stream create s").ok();
    site.run("group create s a.b").exits(2, "is not a group name");
    let settings = |line: &str| {
        let group = site.json(&format!("group {line}"));
        fields(&group["settings"], "order attempts backoff_ms lease_ms on_failure on_loss")
    };
    assert_eq!(settings("create s g"), json!(["key", 5, 1000, 30_000, "hold", "continue"]));
    assert_eq!(
        settings("set s g --order none --attempts unlimited --on-failure hold --on-loss stop"),
        json!(["none", null, 1000, 30_000, "hold", "stop"])
    );
    assert_eq!(settings("set s g --on-loss continue"), json!(["none", null, 1000, 30_000, "hold", "continue"]));
}

#[test]
fn from_counts_only_when_a_group_is_made_and_seek_moves_it() {
    let site = Site::any();
    site.produce(["a"; 5]);
    assert_eq!(drain(&site, "--from end-2", 0), "3 4");
    site.work("s --group g --from start --drain", &worker("exit"))
        .wait()
        .exits(0, "weirgate group seek s g --to start");
    assert_eq!(fields(&site.json("group seek s g --to 1 --dry-run"), "from to skipped repeated"), json!([5, 1, 0, 4]));
    assert_eq!(site.status()["lag"], 0);
    site.run("group seek s g --to 6").exits(1, "give one from 0 to 5");
    site.run("group seek s g --to 1").ok();
    assert_eq!(drain(&site, "", 0), "1 2 3 4");
}

#[test]
fn settings_are_applied_but_another_order_names_group_set() {
    let site = Site::any();
    site.produce(["a", "a"]);
    site.write("verdict-0", "retry\n");
    assert_eq!(drain(&site, "--attempts 2 --backoff 1ms", 3), "0 0");
    site.work("s --group g --order none", "exit").wait().exits(1, "weirgate group set s g --order none");
    site.run("group create s g").exits(1, "already has a group named g");
    let settings = site.json("group set s g --order none")["settings"].clone();
    assert_eq!(
        fields(&settings, "order attempts backoff_ms lease_ms on_failure dead_letter"),
        json!(["none", 2, 1, 30_000, "dead-letter", "s.g.dead"])
    );
    assert_eq!(drain(&site, "", 3), "0 0 1");
    for (flags, error) in
        [("--lease 1ms", "the lease must be from"), ("--dead-letter s", "own stream"), ("", "give a setting")]
    {
        site.run(&format!("group set s g {flags}")).exits(2, error);
    }
}

#[test]
fn a_running_pool_follows_pause_growth_seek_and_deletion() {
    let site = Site::with_server();
    site.run("stream create s").ok();
    site.run("group create s g --from end --lease 1h").ok();
    site.run("group pause s g").ok();
    let work = site.work("s --group g", &worker("echo $offset >> runs"));
    site.run("stream grow s --partitions 4").exits(0, "a key may now go to another partition");
    site.produce((0..20).map(|number| format!("k{number}")));
    wait_until("the pool to say so", || work.stderr().contains("the group is paused"));
    assert_eq!(
        (fields(&site.status(), "lag paused readers"), site.read("runs")),
        (json!([20, true, 1]), String::new())
    );

    site.run("group resume s g").ok();
    site.wait_for_status("the work", |status| status["lag"] == 0);
    site.run("group seek s g --to start").ok();
    site.wait_for_status("the work again", |status| status["lag"] == 0);
    assert_eq!(site.read("runs").lines().count(), 40);

    site.run("group delete s g").exits(2, "add --yes");
    site.run("group delete s g --yes").ok();
    work.wait().exits(1, "was deleted");
    assert_eq!(site.run("group list --format json").ok().stdout, "");
    assert_eq!(drain(&site, "", 0).split(' ').count(), 20);
}

#[test]
fn a_group_made_again_waits_for_the_old_one_s_running_record() {
    let site = Site::with_server();
    site.produce(["k"]);
    let old = site.work(
        "s --group g --lease 1h",
        &worker("echo old >> runs; until [ -e go ]; do sleep 0.02; done; echo done >> runs"),
    );
    wait_until("the record to run", || site.read("runs") == "old\n");
    site.run("group delete s g --yes").ok();
    let new = site.work("s --group g --drain", &worker("echo new >> runs"));
    wait_until("the new pool to wait", || new.stderr().contains("an earlier reader may still be running"));
    site.write("go", "");
    new.wait().ok();
    old.wait().exits(1, "was deleted");
    assert_eq!(site.read("runs"), "old\ndone\nnew\n");
}

#[test]
fn a_handler_s_error_or_panic_is_a_failed_attempt() {
    let site = Site::with_server();
    site.produce(["ok", "error", "panic"]);
    let attempts = Cell::new(0);
    let handler = async |record: Record| {
        attempts.update(|count| count + 1);
        assert!(record.key() != Some(b"panic"), "oh no");
        if record.key() == Some(b"error") { Err("it failed") } else { Ok(()) }
    };
    let drained = block_on(async {
        let missing = site.client().group("missing", "g").work(1, async |_| ()).await;
        assert_eq!(missing.unwrap_err().reason(), Reason::NoSuchStream);
        let group = site.group("g").attempts(2).backoff(std::time::Duration::ZERO).on_failure(OnFailure::Hold);
        group.drain(2, handler).await.unwrap()
    });
    assert_eq!((drained.held, attempts.get()), (2, 5));
    let errors =
        site.status()["top_keys"].as_array().unwrap().iter().map(|key| key["error"].clone()).collect::<Vec<_>>();
    assert_eq!(errors, ["it failed", "the handler panicked: oh no"]);
}

#[test]
fn a_handler_can_run_in_a_spawned_task() {
    let site = Site::with_server();
    site.produce(["a"]);
    let shared = std::sync::Arc::new(tokio::sync::Mutex::new(Vec::new()));
    let seen = shared.clone();
    block_on(async {
        let work = site.group("g").drain(4, async move |record: Record| seen.lock().await.push(record.offset()));
        tokio::spawn(work).await.unwrap().unwrap();
    });
    assert_eq!(*shared.blocking_lock(), [0]);
}
