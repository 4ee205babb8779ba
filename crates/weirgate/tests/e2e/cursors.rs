//! Cursors, by command and through the Rust client.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use weirgate_client::Reason;

use crate::harness::*;

fn offset(site: &Site, line: &str) -> Value {
    site.json(&format!("cursor {line}"))["offset"].take()
}

fn listed(site: &Site) -> Value {
    site.run("cursor list s --format json")
        .ok()
        .json_lines()
        .iter()
        .map(|line| fields(line, "id partition offset"))
        .collect()
}

#[test]
fn never_backwards() {
    let mut site = Site::with_server();
    site.fill("s", 300);
    assert_eq!(offset(&site, "set s c 100"), 100);
    site.restart_server();
    assert_eq!(offset(&site, "set s c 200"), 200);
    site.restart_server();
    assert_eq!(["set s c 150", "set s c -7", "get s c"].map(|line| offset(&site, line)), [200; 3]);
    site.restart_server();
    assert_eq!(["get s c", "seek s c --to 150"].map(|line| offset(&site, line)), [200, 150]);
    site.restart_server();
    assert_eq!(offset(&site, "get s c"), 150);
}

#[test]
fn a_cursor_lies_in_its_partition_and_goes_with_its_stream() {
    let site = Site::with_server();
    site.fill("s", 10);
    assert_eq!(site.json("cursor earliest s"), json!({"id": "", "partition": 0, "offset": -1}));
    assert_eq!((offset(&site, "get s a"), &site.json("stream truncate s")["removed"]), (json!(-1), &json!(0)));
    assert_eq!(["set s a 10", "set s b 4", "earliest s"].map(|line| offset(&site, line)), [10, 4, 4]);
    assert_eq!(fields(&site.json("stream truncate s --dry-run"), "start removed"), json!([4, 4]));
    assert_eq!(site.partition()["start"], 0);
    site.run("stream truncate s").ok();
    for (fields, status, reason) in [
        (r#""stream":"s","id":"new","offset":3"#, 400, "INVALID_CURSOR_OFFSET"),
        (r#""stream":"s","id":"new","offset":-1"#, 400, "INVALID_CURSOR_OFFSET"),
        (r#""stream":"s","id":"a","offset":11"#, 400, "INVALID_CURSOR_OFFSET"),
        (r#""stream":"s","id":"""#, 400, "INVALID_ARGUMENT"),
        (r#""stream":"s","id":"a","partition":1"#, 404, "NO_SUCH_PARTITION"),
        (r#""stream":"s","id":"a","stream_id":"1f""#, 404, "NO_SUCH_STREAM"),
        (r#""stream":"t","id":"a""#, 404, "NO_SUCH_STREAM"),
    ] {
        let answer = site.http("POST /weirgate.v1.Cursors/SetCursor", format!("{{{fields}}}"));
        assert!(answer.0 == status && answer.1.contains(reason), "{fields}: {answer:?}");
    }
    site.run("cursor seek s a --to 3").exits(1, "give one from 4 to 10");
    site.run("stream grow s --partitions 2").ok();
    site.run("cursor set s a 0").exits(2, "needs a partition");
    site.run("cursor delete s b").ok();
    assert_eq!(listed(&site), json!([["a", 0, 10]]));
    site.run("stream delete s --yes").ok();
    site.run("stream create s").ok();
    assert_eq!(listed(&site), json!([]));
}

#[test]
fn racing_writers_never_read_less_than_was_confirmed() {
    let mut site = Site::with_server();
    site.fill("s", 200_000);
    let (address, confirmed, next, is_over) =
        (site.address.clone().unwrap(), AtomicU64::new(0), AtomicU64::new(1), AtomicBool::new(false));
    let race = async |_| {
        let cursor = weirgate_client::Client::new(&address).unwrap().cursor("s", "c");
        while !is_over.load(SeqCst) {
            let (least, wanted) = (confirmed.load(SeqCst), next.fetch_add(1, SeqCst).min(200_000));
            // Some sets are late, and the rest of the calls only read.
            let answer = match wanted % 4 {
                0 => cursor.get().await.map(Option::unwrap_or_default),
                1 => cursor.set(wanted / 2).await,
                _ => cursor.set(wanted).await.inspect(|kept| assert!(*kept >= wanted)),
            };
            match answer {
                Ok(kept) if kept < least => panic!("{kept} came after {least}"),
                Ok(kept) => _ = confirmed.fetch_max(kept, SeqCst),
                Err(error) => assert!(error.is_transient(), "{error}"),
            }
        }
    };
    std::thread::scope(|scope| {
        let writers = scope.spawn(|| block_on(futures::future::join_all((0..16).map(&race))));
        let _however_it_ends = SetOnDrop(&is_over);
        for _ in 0..20 {
            let goal = next.load(SeqCst) + 200;
            wait_until("more sets", || confirmed.load(SeqCst) > goal || writers.is_finished());
            site.restart_server();
        }
    });
    assert!(offset(&site, "get s c").as_u64() >= Some(confirmed.into_inner()));
}

#[test]
fn cursor_outlives_data() {
    let mut site = Site::with_server();
    site.run("stream create s --max-age 2s").ok();
    site.fill("s", 10);
    site.run("cursor set s c 10").ok();
    site.fill("s", 5);
    wait_until("the records to go", || site.partition()["start"] == 15);
    site.restart_server();
    assert_eq!(["get s c", "get s never"].map(|line| offset(&site, line)), [10, -1]);
    site.run("consume s --cursor c --drain")
        .exits(1, "5 offsets were lost; to go on: weirgate cursor seek s c --to start");
    assert_eq!(fields(&site.json("lag s"), "status lost"), json!(["stopped", 5]));
}

/// Until nothing has been written to the journal for some seconds. Heartbeats on Kafka do not count.
fn wait_for_quiet(site: &Site) {
    let written = || match &site.kafka {
        Some(kafka) => kafka.ends("__weirgate", 1..17).iter().sum::<i64>() as u64,
        None => {
            let files = (0..=8).flat_map(|shard| site.log_files("__weirgate", shard));
            files.map(|file| file.metadata().unwrap().len()).sum::<u64>()
        }
    };
    let (mut last, mut since) = (written(), Instant::now());
    wait_until("an idle node to write nothing", || {
        let now = written();
        if now != last {
            (last, since) = (now, Instant::now());
        }
        since.elapsed() > Duration::from_secs(3)
    });
}

#[test]
fn first_set_after_quiet() {
    const CURSORS: u64 = 25_000;
    let mut site = Site::with_server();
    site.fill("s", 100);
    site.run("cursor set s c0 0").ok();
    wait_for_quiet(&site);
    assert_eq!(offset(&site, "set s c0 1"), 1);
    site.restart_server();
    assert_eq!(offset(&site, "get s c0"), 1);

    // A snapshot of so many takes several commits, so sets land in the middle of each.
    let set_all = |site: &Site, offset| {
        block_on(async {
            let client = site.client();
            let set = async |number| client.cursor("s", &format!("c{number}")).set(offset).await.map(drop);
            futures::stream::iter(0..CURSORS).map(set).buffer_unordered(512).try_collect::<()>().await.unwrap();
        });
    };
    for offset in 1..=8 {
        set_all(&site, offset);
        site.restart_server();
        let all = listed(&site);
        assert_eq!(all.as_array().unwrap().iter().filter(|cursor| cursor[2] == offset).count() as u64, CURSORS);
        wait_until("the journal to be trimmed", || site.bytes_on_disk("__weirgate") < CURSORS * 100);
    }
    assert_eq!(site.run("lag s --format json").ok().stdout.lines().count() as u64, CURSORS);
    site.run("stream delete s --yes").ok();
    wait_until("the journal to shrink", || site.bytes_on_disk("__weirgate") < 400_000);
}

#[test]
fn consume_goes_on_after_what_it_printed() {
    let site = Site::any();
    site.fill("s", 5);
    let printed = |flags: &str| site.run(&format!("consume s --cursor c {flags}")).ok().stdout.replace('\n', "");
    assert_eq!(["--from 1 --count 2", "--from end --drain", "--drain"].map(printed), ["12", "34", ""]);
    site.run("stream truncate s").ok();
    assert_eq!(printed("--from 1 --drain"), "", "--from counts only for a new cursor");
    site.fill("s", 2);
    let unwritable = Process::start_with_full_output(&mut site.command("consume s --cursor c --drain")).wait();
    assert_ne!(unwritable.code, Some(0));
    assert_eq!(offset(&site, "get s c"), 5);
}

#[test]
fn a_subscription_saves_only_what_is_finished() {
    let mut site = Site::with_server();
    site.fill("s", 10);
    block_on(async {
        let (client, cursor) = (site.client(), site.client().cursor("s", "c"));
        let mut subscription = client.subscribe("s").cursor("c").start().await.unwrap();
        let records = subscription.next().await.unwrap().unwrap();
        subscription.save().await.unwrap();
        assert_eq!((records.len(), cursor.get().await), (10, Ok(Some(0))));
        site.restart_server();
        subscription.finished(&records[3]);
        subscription.save().await.unwrap();
        drop(subscription);

        let mut subscription = client.subscribe("s").cursor("c").drain().start().await.unwrap();
        assert_eq!(subscription.next().await.unwrap().unwrap()[0].offset(), 4);
        assert!(subscription.next().await.unwrap().is_none());
        assert_eq!(cursor.get().await, Ok(Some(10)));
        assert_eq!(cursor.set(11).await.unwrap_err().reason(), Reason::InvalidCursorOffset);
    });
}

#[test]
fn a_cursor_of_the_whole_stream_holds_partitions_that_are_added() {
    let site = Site::with_server();
    site.run("stream create s").ok();
    site.run("cursor seek s whole --to end").ok();
    site.run("stream grow s --partitions 2").ok();
    site.feed("produce s --partition 1 --input lines", "a\nb\n").ok();
    site.run("cursor set s quick 2 --partition 1").ok();
    assert_eq!(site.json("stream truncate s --partition 1")["held_by"]["name"], "whole");
    assert_eq!(site.run("consume s --cursor whole --drain").ok().stdout, "a\nb\n");

    assert_eq!(offset(&site, "seek s whole --to 1 --partition 1"), 1);
    assert_eq!(site.json("cursor earliest s --partition 1"), json!({"id": "whole", "partition": 1, "offset": 1}));
    assert_eq!(["get s whole --partition 1", "list s --partition 1"].map(|line| offset(&site, line)), [1, 2]);
    site.run("cursor delete s whole --partition 1").ok();
    assert_eq!(listed(&site), json!([["whole", 0, 0], ["quick", 1, 2]]));
}

#[test]
fn a_cursor_that_is_read_from_outlives_its_time_to_live() {
    let site = Site::with_server();
    site.produce_many((0..40_000).map(|_| weirgate_client::NewRecord::new(vec![b'x'; 1000])));
    // Nothing reads the pipe, so it stalls.
    let mut reader =
        site.command("consume s --cursor read --ttl 2s").stdout(std::process::Stdio::piped()).spawn().unwrap();
    wait_until("what fits in the pipe", || offset(&site, "get s read").as_i64() > Some(0));
    site.run("cursor set s left 0 --ttl 3s").ok();
    wait_until("the other to expire", || offset(&site, "get s left") == -1);
    assert!(offset(&site, "get s read").as_i64() > Some(0));
    signal(reader.id(), rustix::process::Signal::TERM);
    assert!(wait_for("the reader to stop", || reader.try_wait().unwrap()).success());
    wait_until("it to expire", || offset(&site, "get s read") == -1);
}

#[test]
fn a_reader_does_not_undo_a_seek_or_a_delete() {
    let site = Site::with_server();
    site.fill("s", 3);
    for (command, cause, left_at) in [("seek s c --to 1", "was moved back", 1), ("delete s c", "was deleted", -1)] {
        let reader = site.start("consume s --cursor c");
        wait_until("it to read all", || offset(&site, "get s c") == site.partition()["end"]);
        site.run(&format!("cursor {command}")).ok();
        site.fill("s", 1);
        reader.wait().exits(1, cause);
        assert_eq!(offset(&site, "get s c"), left_at);
    }
}

#[test]
fn an_expiry_is_logged_with_its_lag_and_a_reader_says_that_it_made_its_cursor() {
    let site = Site::with_server();
    site.fill("s", 10);
    site.run("consume s --cursor c --ttl 1s --count 2").exits(0, "made cursor c");
    wait_until("the expiry", || {
        site.server().stderr().lines().any(|line| line.contains("expired") && line.contains("a lag of 8"))
    });
    site.run("consume s --cursor c --drain").exits(0, "made cursor c");
    assert!(!site.run("consume s --cursor c --drain").ok().stderr.contains("made cursor"));
}

#[test]
fn the_cursor_of_a_slow_drain_lives_after_the_server_has_sent_all() {
    let site = Site::with_server();
    site.fill("s", 3);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _slow = runtime.block_on(async {
        let subscribe = site.client().subscribe("s").cursor("slow").cursor_ttl(std::time::Duration::from_secs(5));
        subscribe.drain().start().await.unwrap()
    });
    site.run("cursor set s left 0 --ttl 10s").ok();
    wait_until("the other to expire", || offset(&site, "get s left") == -1);
    assert_eq!(offset(&site, "get s slow"), 0);
}

#[test]
fn a_reader_follows_a_seek_forward() {
    let site = Site::with_server();
    site.produce_many((0..40_000).map(|_| weirgate_client::NewRecord::new(vec![b'x'; 1000])));
    let given = block_on(async {
        let mut reader = site.client().subscribe("s").cursor("c").drain().start().await.unwrap();
        let first = reader.next().await.unwrap().unwrap();
        site.run("cursor seek s c --to end-1").ok();
        reader.finished(first.last().unwrap());
        reader.save().await.unwrap();
        let next = reader.next().await.unwrap().unwrap();
        (Vec::from_iter(next.iter().map(|record| record.offset())), reader.next().await.unwrap().is_none())
    });
    assert_eq!(given, (vec![39_999], true));
}
