//! Sealing, merging, seeking and retention.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use weirgate_deadline::Deadline;

use super::*;

#[test]
fn segments_are_sealed_by_rows_bytes_and_age_and_a_restart_reads_only_the_rest() {
    let mut site = site_with_table(1, "--segment-rows 100", "n BIGINT");
    write_numbers(&site, "", 0..250);
    let expected = json!([[0, 100, "online", 100], [100, 200, "online", 100], [200, 250, "consuming", 50]]);
    wait_until("two segments", || listed(&site, "segments", "start end state rows") == expected);
    let file = fs::read(listed(&site, "segments", "file")[0][0].as_str().unwrap()).unwrap();
    assert!(file.starts_with(b"PAR1") && file.ends_with(b"PAR1"));
    assert_eq!(
        fields(&site.json("stream truncate s"), "start held_by"),
        json!([200, {"kind": "table", "name": "t", "position": 200}])
    );
    site.restart_server();
    assert_eq!((tally(&site), site.json("table show t")["lost"].take()), (tally_of(0..250), json!(0)));

    site.run("table set t --segment-rows 1000000 --segment-size 8KiB").ok();
    write_numbers(&site, "", 250..1000);
    wait_until("a full segment", || listed(&site, "segments", "state")[2][0] == "online");
    site.run("table set t --segment-size 1MiB --segment-age 50ms").ok();
    site.run("stream set s --retention interest").ok();
    write_numbers(&site, "", 1000..1001);
    wait_until("the stream to be emptied", || site.partition()["start"] == 1001);
    assert_eq!(tally(&site), tally_of(0..1001));
    site.run("table seek t --to 5").exits(1, "whose records before 1001 were removed");

    site.run("table set t --max-age 100ms").ok();
    wait_until("its files to go", || files(&site).is_empty());
    assert_eq!(site.rows("SELECT count(*) FROM t"), json!([[0]]));
}

#[test]
pub fn tiny_files() {
    let mut site = site_with_table(1, "--segment-rows 5", "n BIGINT");
    let record = |n: i64| {
        weirgate_client::NewRecord::new(json!({"n": n}).to_string()).timestamp(1 + n * 7919 % 5000 * 6_307_200)
    };
    site.produce_many((0..5000).map(record));
    let is_stored_until = |site: &Site, end| {
        listed(site, "segments", "end state")
            .as_array()
            .unwrap()
            .iter()
            .any(|segment| segment[0].as_u64() >= Some(end) && segment[1] == "online")
    };
    for end in [500, 1500, 2500, 5000] {
        wait_until("sealing to go on", || {
            assert_eq!(tally(&site), tally_of(0..5000));
            is_stored_until(&site, end)
        });
        site.restart_server();
    }
    wait_until("them to be merged", || listed(&site, "segments", "file").as_array().unwrap().len() < 25);
    wait_until("only those files to be left", || {
        files(&site).len() == listed(&site, "segments", "file").as_array().unwrap().len()
    });
    assert_eq!(tally(&site), tally_of(0..5000));
    site.run("table delete t").exits(2, "--yes");
    site.run("table delete t --yes").ok();
    wait_until("its folder to go", || fs::read_dir(store(&site)).unwrap().count() == 1);
}

#[test]
pub fn seal_fails() {
    let mut site = site_with_table(1, "--segment-rows 100 --replicas 1", "n BIGINT");
    let (store, away) = (store(&site), site.path("away"));
    // Permissions would not stop root.
    fs::rename(&store, &away).and_then(|()| fs::write(&store, "")).unwrap();
    write_numbers(&site, "", 0..250);
    let lag = wait_for("the error", || Some(site.json("lag s")).filter(|lag| lag["status"] == "retrying"));
    assert!(lag["reason"].as_str().unwrap().contains("a segment cannot be stored: cannot write"), "{lag}");
    site.run("table seal t").exits(1, "check the store");
    write_numbers(&site, "", 250..350);
    assert_eq!((tally(&site), listed(&site, "segments", "state")[0].take()), (tally_of(0..350), json!(["sealed"])));
    fs::remove_file(&store).and_then(|()| fs::rename(&away, &store)).unwrap();
    wait_until("sealing to resume", || listed(&site, "segments", "state") == json!(vec![["online"]; 4]));
    site.restart_server();
    assert_eq!((tally(&site), site.json("lag s")["status"].take()), (tally_of(0..350), json!("ok")));
}

#[test]
pub fn skipping_a_bad_stretch() {
    let mut site = site_with_table(2, "", "n BIGINT");
    write_numbers(&site, "--partition 1", 0..120);
    site.run("table pause t").ok();
    write_numbers(&site, "--partition 1", 120..5010);
    site.restart_server();
    let seek = "table seek t --to 5001 --partition 1";
    assert_eq!(fields(&site.json(&format!("{seek} --dry-run")), "from skipped"), json!([120, 4881]));
    site.run(seek).ok();
    site.run("table resume t").ok();
    at_every_stage(&mut site, |site| {
        // Queries are spread among the replicas.
        (0..=2 * site.others.len()).for_each(|_| assert_eq!(tally(site), tally_of((0..120).chain(5001..5010))));
        assert_eq!(site.json("table show t")["skipped"], 4881);
        assert_eq!(listed(site, "segments", "partition start end state")[1], json!([1, 120, 5001, "skipped"]));
    });
    assert_eq!(fields(&freshness(&site), "complete missing"), json!([false, 4881]));
    for (to, last) in [(5000, 5000), (60, 4999)] {
        let (seek, first) = (format!("table seek t --to {to} --partition 1"), to.max(120));
        let plan = site.json(&format!("{seek} --dry-run"));
        assert_eq!(plan["unskipped"], json!([{"start": first, "end": last + 1}]));
        site.run(&seek).exits(0, &format!("offsets {first} to {last} of partition 1, which a seek had skipped"));
        assert_eq!(tally(&site), tally_of((0..120.min(to)).chain(to..5010)));
    }
}

#[test]
fn a_table_and_a_cursor_stop_when_the_log_has_gone_backwards_under_them() {
    let mut site = Site::embedded();
    write_numbers(&site, "", 0..10);
    write_numbers(&site, "", 10..11);
    for table in ["t", "paused"] {
        site.run(&format!("table create {table} --stream s")).ok();
        site.run(&format!("table seal {table}")).ok();
    }
    for line in ["table pause paused", "cursor set s c 11"] {
        site.run(line).ok();
    }
    site.kill_server();
    let file = site.log_files("s", 0).remove(0);
    let bytes = fs::read(&file).unwrap();
    fs::write(&file, &bytes[..bytes.len() - 3]).unwrap();
    site.start_server();
    site.run("consume s --cursor c --drain").exits(1, "gone back to offset 10").exits(1, "weirgate cursor seek");
    wait_until("both to be stopped", || {
        let lags = site.run("lag s --format json").ok().json_lines();
        lags.iter().filter(|lag| lag["status"] == "stopped").count() >= 2
    });
    write_numbers(&site, "", 10..13);
    site.run("table resume paused").ok();
    site.sql("SELECT * FROM paused", "--wait 300ms").exits(4, "gone back");
    site.run("table seek paused --to 11").ok();
    assert_eq!(site.rows("SELECT count(*) FROM paused"), json!([[13]]), "a seek to where it is lets it go on");
    site.run("cursor set s c 12").exits(1, "gone back to offset 10");
    let stream_id = site.http("POST /weirgate.v1.Streams/GetStream", r#"{"stream":"s"}"#).1;
    let stream_id = serde_json::from_str::<serde_json::Value>(&stream_id).unwrap()["id"].clone();
    let resume = json!({"stream": "s", "cursor": "c", "stream_id": stream_id, "resume": [{"next": 11}], "drain": true});
    assert!(site.http("POST /weirgate.v1.Streams/Subscribe", resume.to_string()).1.contains("gone back"));
    for _ in 0..2 {
        site.sql("SELECT * FROM t", "--wait 300ms").exits(4, "gone back").exits(4, "weirgate table seek t");
        site.run("consume s --cursor c --drain").exits(1, "gone back to offset 10");
        site.restart_server();
    }
    site.run("table seek t --to 10").ok();
    assert_eq!(tally(&site), tally_of(0..13));
    site.run("cursor seek s c --to 10").ok();
    assert_eq!(site.run("consume s --cursor c --drain").ok().stdout.lines().count(), 3);
}

#[test]
fn tables_work_with_no_server_and_another_store_is_refused() {
    let mut site = Site::without_server();
    write_numbers(&site, "", 0..300);
    site.run("table create t --stream s --segment-rows 100").ok();
    write_numbers(&site, "", 300..350);
    assert_eq!((tally(&site), files(&site).len()), (tally_of(0..350), 3));
    site.flags += " --store elsewhere";
    site.start_server();
    site.sql("SELECT * FROM t", "").exits(1, "is not the store that has the tables' files");
    fs::rename(site.path("data/tables"), site.path("elsewhere")).unwrap();
    assert_eq!(tally(&site), tally_of(0..350));
}

#[test]
fn the_log_says_when_the_store_is_away_and_back() {
    let site = site_with_table(1, "", "n BIGINT");
    write_numbers(&site, "", 0..10);
    assert_eq!(tally(&site), tally_of(0..10));
    fs::rename(store(&site), site.path("unmounted")).unwrap();
    site.run("table seal t").exits(1, "cannot be stored");
    wait_until("it to say so", || site.server().stderr().contains("ERROR the store is away: cannot write"));
    fs::rename(site.path("unmounted"), store(&site)).unwrap();
    wait_until("it to say so", || site.server().stderr().contains("INFO the store is back"));
    site.run("table seal t").ok();
}

#[test]
fn a_query_that_runs_keeps_its_files() {
    let _deadline = Deadline::start();
    let site = site_with_table(1, "--segment-rows 50000", "n BIGINT");
    write_numbers(&site, "", 0..200_000);
    site.run("table seal t").ok();
    // It stalls in its first file, since its output is not read.
    let mut query = site.command("sql --format csv");
    let mut query =
        query.arg("SELECT n, repeat('x', 500) FROM t").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(query.stdout.take().unwrap()).lines();
    lines.next();
    site.run("table delete t --yes").ok();
    let sum: u64 = lines.map(|line| line.unwrap().split_once(',').unwrap().0.parse::<u64>().unwrap()).sum();
    assert_eq!((sum, query.wait().unwrap().code()), ((0..200_000).sum(), Some(0)));
    wait_until("its files to go", || files(&site).is_empty());
}
