//! Situations in which other systems have failed their users.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use serde_json::{Value, json};
use tokio::sync::{Barrier, oneshot, watch};
use weirgate_api::{self as api, seat_request, seat_response};
use weirgate_client::{NewRecord, Record, Verdict};

use crate::harness::*;

fn keys(count: usize, distinct: usize) -> impl Iterator<Item = String> {
    (0..count).map(move |number| format!("k{}", number % distinct))
}

/// Runs a handler until `done` holds of group `g`'s status, which it gives.
fn work_until(
    site: &Site,
    concurrency: usize,
    handler: impl AsyncFn(Record) -> Verdict,
    done: impl Fn(&Value) -> bool + Send,
) -> Value {
    let (stop, stopped) = oneshot::channel::<()>();
    std::thread::scope(|scope| {
        let status = scope.spawn(move || (site.wait_for_status("the work to settle", done), drop(stop)).0);
        block_on(async {
            site.group("g").until(async { _ = stopped.await }).work(concurrency, handler).await.unwrap()
        });
        status.join().unwrap()
    })
}

#[test]
fn one_bad_key() {
    let site = Site::with_server();
    site.run("stream create s --partitions 3").ok();
    site.produce(keys(10_000, 5));
    site.run("group create s g --attempts unlimited --backoff 20ms").ok();
    let (finished, stuck_at) = (Cell::new(0), Cell::new(None));
    let handler = async |record: Record| {
        if record.key() == Some(b"k3") {
            let place = (record.partition(), record.offset());
            assert_eq!(stuck_at.replace(Some(place)).unwrap_or(place), place);
            return Verdict::retry("always fails");
        }
        finished.set(finished.get() + 1);
        Verdict::ack()
    };
    let has_retried = |key: &Value| key["attempt"].as_u64() > Some(5) && key["state"] == "delayed";
    let status = work_until(&site, 8, handler, |status| status["lag"] == 2000 && has_retried(&status["top_keys"][0]));
    assert_eq!(finished.get(), 8000);
    let (partition, offset) = stuck_at.get().unwrap();
    assert_eq!(
        fields(&status["top_keys"][0], "key partition offset waiting error"),
        json!(["k3", partition, offset, 1999, "always fails"])
    );
    assert_eq!(fields(&status, "runnable delayed held last_error"), json!([0, 1, 0, "always fails"]));
}

#[test]
fn stuck_and_still_fed() {
    let site = Site::with_server();
    site.produce(["stuck"]);
    site.run("group create s g").ok();
    let (release, released) = watch::channel(false);
    let next_of_stuck = Cell::new(0);
    // The key is stuck in a handler, which is harder than being held: nothing says that it will be long.
    let handler = async |record: Record| {
        if record.key() == Some(b"stuck") {
            released.clone().wait_for(|released| *released).await.unwrap();
            assert_eq!(next_of_stuck.replace(record.offset() + 2), record.offset());
        }
        Verdict::ack()
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let key = |number: u32| if number % 2 == 1 { "stuck".into() } else { format!("k{}", number % 1000) };
            site.produce_many((0..1_000_000).map(|number| NewRecord::new(&[b'x'; 1024][..]).key(key(number))));
            let status = site.wait_for_status("the other keys", |status| status["lag"] == 500_001);
            release.send_replace(true);
            assert_eq!(fields(&status["top_keys"][0], "key state waiting"), json!(["stuck", "running", 500_000]));
        });
        work_until(&site, 16, handler, |status| status["partitions"][0]["floor"] == 1_000_001);
    });
    assert_eq!(next_of_stuck.get(), 1_000_002);
    assert!(site.server().peak_mib() < 256, "the server used {} MiB", site.server().peak_mib());
}

#[test]
fn no_key() {
    let site = Site::with_server();
    site.produce((0..100).flat_map(|_| ["-", "k"]));
    let (all_at_once, finished) = (Barrier::new(100), Cell::new(0));
    let handler = async |record: Record| {
        if record.key().is_none() {
            all_at_once.wait().await;
        }
        finished.set(finished.get() + 1);
    };
    block_on(async { site.group("g").drain(128, handler).await.unwrap() });
    assert_eq!(finished.get(), 200);
}

/// Takes every record through the bare protocol, acks the even ones, and returns once all those are confirmed.
async fn ack_every_second(site: &Site, count: u64) {
    let (requests, outgoing) = futures::channel::mpsc::unbounded();
    let send = |seat, message, runs, bytes| {
        let seats = vec![api::SeatRequest { partition: 0, seat, message: Some(message) }];
        requests
            .unbounded_send(api::ReadRequest {
                join: None,
                credit: Some(api::Credit { runs, bytes, run_length: 1 }),
                seats,
            })
            .unwrap();
    };
    let join = Some(api::Join { stream: "s".into(), group: "g".into(), reader: 1, ..Default::default() });
    requests
        .unbounded_send(api::ReadRequest {
            join,
            credit: Some(api::Credit { runs: 50_000, bytes: 4 << 20, run_length: 1 }),
            seats: vec![],
        })
        .unwrap();
    let mut responses = site.client().groups().read(outgoing).await.unwrap().into_inner();
    let (mut sequence, mut received) = (0, 0);
    loop {
        for api::SeatResponse { seat, epoch, message, .. } in responses.next().await.unwrap().unwrap().seats {
            let mut batch = |acks| api::Verdicts { sequence: (sequence += 1, sequence).1, acks, ..Default::default() };
            match message.unwrap() {
                seat_response::Message::Recall(_) => send(
                    seat,
                    seat_request::Message::Report(api::Report { epoch, batches: vec![batch(vec![])], claims: vec![] }),
                    0,
                    0,
                ),
                seat_response::Message::Grant(grant) => {
                    received += grant.records.len() as u64;
                    let even = grant.records.iter().map(|record| record.offset).filter(|offset| offset % 2 == 0);
                    send(
                        seat,
                        seat_request::Message::Verdicts(batch(even.collect())),
                        grant.records.len() as i64,
                        grant.bytes as i64,
                    );
                }
                seat_response::Message::Confirm(confirm) if received == count && confirm.sequence == sequence => return,
                seat_response::Message::Confirm(confirm) => assert!(confirm.refused.is_empty()),
                seat_response::Message::Ended(_) | seat_response::Message::GiveBack(_) => panic!("the seat ended"),
            }
        }
    }
}

#[test]
fn many_holes() {
    for count in [50_000, 8_000_000] {
        let mut site = Site::with_server();
        site.produce_many((0..count).map(|_| NewRecord::new("v")));
        site.run("group create s g --partition-in-flight 8000000 --lease 5s").ok();
        block_on(ack_every_second(&site, count));
        site.restart_server();
        assert_eq!(site.status()["lag"], count / 2);

        let (odd, even) = (Cell::new(0), Cell::new(0));
        let handler =
            async |record: Record| if record.offset() % 2 == 1 { &odd } else { &even }.update(|count| count + 1);
        block_on(async { site.group("g").drain(64, handler).await.unwrap() });
        assert_eq!((odd.get(), even.get()), (count / 2, 0));
    }
}

/// Checks that offset 40 alone ever used up an attempt, and gives the number of its runs.
fn check_killer(site: &Site) -> usize {
    let runs: Vec<_> = site
        .read("runs")
        .lines()
        .map(|line| line.split_once(' ').map(|(a, b)| (a.parse::<u64>().unwrap(), b.to_owned())).unwrap())
        .collect();
    assert_eq!(runs.iter().map(|(offset, _)| *offset).collect::<BTreeSet<_>>().len(), 100);
    assert!(runs.iter().all(|(offset, attempt)| *offset == 40 || attempt == "1"), "{runs:?}");
    assert_eq!(fields(&site.status(), "lag dead held"), json!([0, 1, 0]));
    let letters = site.run("consume s.g.dead --drain --format json").ok().json_lines();
    assert_eq!(letters.iter().map(|letter| &letter["value"]).collect::<Vec<_>>(), ["40"]);
    assert!(letters[0]["headers"].as_array().unwrap().contains(&json!(["weirgate-attempts", "3"])));
    runs.iter().filter(|(offset, _)| *offset == 40).count()
}

const KILLER_GROUP: &str = "s --group g --attempts 3 --on-failure dead-letter --backoff 10ms --workers 4 --drain";

#[test]
fn killer_record_of_a_worker() {
    let mut site = Site::with_server();
    site.produce(keys(100, 10));
    let script = worker(r#"echo "$offset $attempt" >> runs; if [ $offset = 40 ]; then kill -9 $$; fi"#);
    let work = site.work(&KILLER_GROUP.replace("10ms", "1h"), &script);
    for attempt in 1..=2 {
        site.wait_for_status("a failure", |status| {
            fields(&status["top_keys"][0], "attempt state") == json!([attempt, "delayed"])
        });
        if attempt == 2 {
            site.restart_server();
        }
        site.run("group retry s g --offset 40").ok();
    }
    work.wait().exits(3, "1 new dead letter");
    assert_eq!(check_killer(&site), 3);
}

#[test]
fn killer_record_of_a_whole_reader() {
    // With --data the node dies too, and the lease of an hour shows that nothing waits for it.
    for (site, lease, most_runs) in [(Site::with_server(), "1s", 5), (Site::without_server(), "1h", 6)] {
        site.produce(keys(100, 10));
        let script =
            worker(r#"echo "$offset $attempt" >> runs; if [ $offset = 40 ]; then kill -9 $PPID; sleep 60; fi"#);
        let ends = (0..10)
            .map(|_| site.work(&format!("{KILLER_GROUP} --lease {lease}"), &script).wait())
            .find(|end| end.code.is_some());
        assert!(ends.is_some_and(|end| [Some(0), Some(3)].contains(&end.code)));
        assert!((3..=most_runs).contains(&check_killer(&site)));
    }
}

#[test]
fn long_retry_delay() {
    let site = Site::with_server();
    site.produce(keys(110, 110));
    site.run("group create s g --partition-in-flight 10").ok();
    let (running, most) = (Cell::new(0), Cell::new(0));
    let handler = async |record: Record| {
        running.update(|count| count + 1);
        most.update(|most| running.get().max(most));
        tokio::time::sleep(Duration::from_millis(2)).await;
        running.update(|count| count - 1);
        if record.offset() < 10 { Verdict::retry_after(Duration::from_secs(3600), "later") } else { Verdict::ack() }
    };
    let status = work_until(&site, 50, handler, |status| status["lag"] == 10);
    assert_eq!((fields(&status, "delayed running runnable"), most.get()), (json!([10, 0, 0]), 10));
}

#[test]
fn one_at_a_time_per_key() {
    #[derive(Default)]
    struct Seen {
        running: BTreeSet<u64>,
        done: BTreeMap<u64, u64>,
        most_at_once: usize,
        readers: BTreeSet<usize>,
        faults: Vec<String>,
    }
    let site = Site::with_server();
    site.produce(keys(1000, 50));
    site.run("group create s g --backoff 5ms").ok();
    let (seen, (progress, done)) = (Arc::new(Mutex::new(Seen::default())), watch::channel(0));
    let reader = |number: usize, from: u64, until: u64| {
        let (client, seen, progress, mut done) = (site.client(), seen.clone(), progress.clone(), done.clone());
        let handler = async move |record: Record| {
            let (key, place) = (record.offset() % 50, record.offset() / 50);
            {
                let mut seen = seen.lock().unwrap();
                if !seen.running.insert(key) || *seen.done.entry(key).or_default() != place {
                    seen.faults.push(format!("{record:?}"));
                }
                seen.most_at_once = seen.most_at_once.max(seen.running.len());
                seen.readers.insert(number);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
            let mut seen = seen.lock().unwrap();
            seen.running.remove(&key);
            if place % 5 == 4 && record.attempt() == 1 {
                return Verdict::retry("once");
            }
            seen.done.insert(key, place + 1);
            progress.send_modify(|done| *done += 1);
            Verdict::ack()
        };
        async move {
            done.wait_for(|done| *done >= from).await.unwrap();
            let stop = async move { _ = done.wait_for(|done| *done >= until).await };
            client.group("s", "g").until(stop).work(2, handler).await.unwrap();
        }
    };
    let spans = [(0, 1000), (100, 1000), (100, 1000), (100, 600), (100, 600), (100, 600), (100, 600), (100, 600)];
    block_on(async {
        futures::future::join_all(
            spans.into_iter().enumerate().map(|(number, (from, until))| reader(number, from, until)),
        )
        .await
    });
    let seen = seen.lock().unwrap();
    assert_eq!((&seen.faults[..], seen.readers.len()), (&[][..], 8));
    assert!(seen.most_at_once > 4 && seen.done.values().all(|done| *done == 20));
    assert_eq!(site.status()["lag"], 0);
}

/// Writes `records`, and checks that they reach each kind of consumer, and dead letters, as they were.
fn check_they_arrive_unchanged(site: &Site, records: &[Value]) {
    let content =
        |lines: Vec<Value>| lines.iter().map(|record| fields(record, "key headers value")).collect::<Vec<_>>();
    let lines = |text: String| text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let expected = content(records.to_vec());
    site.feed("produce s --input records", records.iter().map(|record| format!("{record}\n")).collect::<String>()).ok();

    let printed = site.run("consume s --drain --format json").ok();
    assert_eq!(content(printed.json_lines()), expected);
    site.feed("produce copy --input records", &printed.stdout).ok();
    assert_eq!(site.run("consume copy --drain --format json").ok().stdout.replace("\"copy\"", "\"s\""), printed.stdout);

    site.work("s --group g --drain", &worker(r#"printf '%s\n' "$line" >> first; verdict=reject"#))
        .wait()
        .exits(3, "dead letter");
    assert_eq!(content(lines(site.read("first"))), expected);
    let mut letters = site.run("consume s.g.dead --drain --format json").ok().json_lines();
    for (offset, letter) in letters.iter_mut().enumerate() {
        let headers = letter["headers"].as_array_mut().unwrap();
        let added = [json!(["weirgate-origin", format!("s:0:{offset}")]), json!(["weirgate-error", "it said reject"])];
        assert!(added.iter().all(|header| headers.contains(header)), "{headers:?}");
        headers.retain(|header| !header[0].as_str().unwrap().starts_with("weirgate-"));
    }
    assert_eq!(content(letters), expected);

    site.run("group redrive s g").ok();
    site.work("s --group g --drain", &worker(r#"printf '%s\n' "$line" >> second"#)).wait().ok();
    assert_eq!(content(lines(site.read("second"))), expected);
}

#[test]
fn null_and_empty() {
    let site = Site::with_server();
    let values = [json!(null), json!(""), json!("\n"), json!({"base64": "//4="})];
    check_they_arrive_unchanged(&site, &values.clone().map(|value| json!({"key": "k", "headers": [], "value": value})));

    let each = site.work("s --group each --each --drain", r#"echo "${WEIRGATE_NULL:-0}:$(od -An -tx1 | tr -d ' ')""#);
    assert_eq!(each.wait().ok().stdout, "1:\n0:\n0:0a\n0:fffe\n");
    let seen = RefCell::new(Vec::new());
    block_on(async {
        site.group("rust")
            .drain(4, async |record| seen.borrow_mut().push(record.value().map(<[u8]>::to_vec)))
            .await
            .unwrap()
    });
    assert_eq!(seen.into_inner(), [None, Some(vec![]), Some(vec![b'\n']), Some(vec![0xff, 0xfe])]);

    let mut records = String::new();
    for (key, value) in ["null", "empty", "newline", "bytes"].into_iter().zip(values) {
        records += &format!("{}\n{}\n", json!({"key": key, "value": "{}"}), json!({"key": key, "value": value}));
    }
    site.feed("produce rows --input records", records).ok();
    site.create_table("t --stream rows --upsert", "n BIGINT").ok();
    assert_eq!(site.rows("SELECT _key FROM t ORDER BY _offset"), json!([["empty"], ["newline"], ["bytes"]]));
}

#[test]
fn repeated_headers() {
    let headers = json!([["a", "1"], ["b", null], ["a", "2"], ["c", ""]]);
    check_they_arrive_unchanged(&Site::with_server(), &[json!({"key": "", "headers": headers, "value": "v"})]);
}
