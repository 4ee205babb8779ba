//! Torn, damaged, full and failing disks, as the server meets them.

use std::fs;

use serde_json::json;

use crate::harness::*;

/// A stopped server whose stream has three chunks of one record each.
fn three_chunks() -> (Site, std::path::PathBuf, Vec<u8>) {
    let mut site = Site::embedded();
    ["first", "second", "third"].iter().for_each(|value| drop(site.feed("produce s", value).ok()));
    site.kill_server();
    let file = site.log_files("s", 0).remove(0);
    let bytes = fs::read(&file).unwrap();
    (site, file, bytes)
}

fn flip(file: &std::path::Path, mut bytes: Vec<u8>, at: usize) -> Vec<u8> {
    bytes[at] ^= 1;
    fs::write(file, &bytes).unwrap();
    bytes
}

#[test]
fn a_torn_tail_is_set_aside() {
    let (mut site, file, bytes) = three_chunks();
    fs::write(&file, &bytes[..bytes.len() - 3]).unwrap();
    site.start_server();
    wait_until("the server to say so", || site.server().stderr().contains("had a torn tail"));
    site.feed("produce s", "fourth").ok();
    assert_eq!(site.run("consume s --drain").ok().stdout, "first\nsecond\nfourth\n");
}

#[test]
fn a_group_stops_when_the_log_has_gone_backwards_under_it() {
    let (mut site, file, bytes) = three_chunks();
    site.start_server();
    site.run("consume s --group g --ack --drain").ok();
    site.kill_server();
    fs::write(&file, &bytes[..bytes.len() - 3]).unwrap();
    site.start_server();
    site.feed("produce s", "fourth").ok();
    site.run("consume s --group g --ack --drain").exits(1, "weirgate group seek");
    site.run("group seek s g --to 2").ok();
    assert_eq!(site.run("consume s --group g --ack --drain").ok().stdout, "fourth\n");
}

#[test]
fn a_last_file_that_is_emptied_or_missing_is_not_taken_for_no_records() {
    let site = Site::without_server();
    site.feed("produce s --data data", "first").ok();
    site.run("group create s g --from start --data data").ok();
    let file = site.log_files("s", 0).remove(0);
    for (spoil, cause) in
        [(&(|| fs::write(&file, "")) as &dyn Fn() -> _, "header"), (&|| fs::remove_file(&file), "missing")]
    {
        spoil().unwrap();
        site.run("consume s --group g --ack --drain --data data").exits(1, cause);
        site.feed("produce s --data data", "second").exits(1, cause);
        let lag = site.run("lag --data data").stdout;
        assert!(lag.contains("retrying") && lag.contains(cause), "{lag}");
    }
    fs::remove_file(file.with_extension("index")).unwrap();
    site.feed("produce s --data data", "second").ok();
}

#[test]
fn a_flipped_byte_is_reported_with_its_file_and_offset_and_nothing_is_deleted() {
    let (mut site, file, bytes) = three_chunks();
    let at = bytes.windows(6).position(|window| window == b"second").unwrap();
    let flipped = flip(&file, bytes, at);
    site.start_server();
    let report = format!("{} is damaged at byte 89, so offsets 1 to 1 cannot be read", file.display());
    wait_until("the server to say so", || site.server().stderr().contains(&report));
    assert_eq!(site.run("consume s --drain").exits(1, &report).stdout, "first\n");
    assert_eq!(site.run("consume s --group g --ack --drain").exits(1, &report).stdout, "first\n");
    site.run("group seek s g --to 2").ok();
    assert_eq!(site.run("consume s --group g --ack --drain").ok().stdout, "third\n");
    assert_eq!(fs::read(&file).unwrap(), flipped);
}

#[test]
fn a_damaged_journal_stops_the_start() {
    let (site, ..) = three_chunks();
    let file = site.log_files("__weirgate", 0).remove(0);
    flip(&file, fs::read(&file).unwrap(), 80);
    site.run("serve --data data --listen 127.0.0.1:0").exits(1, &format!("{} is damaged at byte 16", file.display()));
}

#[test]
fn a_second_server_on_the_folder_is_refused() {
    let site = Site::embedded();
    let holder = format!("in use by another weirgate (process {})", site.server().child.id());
    site.run("serve --data data --listen 127.0.0.1:0").exits(1, &holder);
    site.run("stream create s --data data").ok();
}

#[test]
fn a_full_disk_refuses_appends_while_acks_go_on() {
    if !machine_can("unshare -rm mount -t tmpfs none /tmp") {
        return;
    }
    let mut site = Site::without_server();
    site.start_server_under(&[
        "unshare",
        "-rm",
        "sh",
        "-c",
        r#"mkdir data && mount -t tmpfs -o size=24m none data && exec "$@""#,
        "-",
    ]);
    site.produce((0..20_000).map(|number| format!("k{}", number % 100)));
    let filler = format!("/proc/{}/cwd/data/filler", site.server().child.id());
    assert!(fs::write(&filler, vec![1; 24 << 20]).is_err());

    site.feed("produce s --input lines", "x".repeat(100_000)).exits(1, "is full; free some space");
    site.work("s --group g --drain", &worker("[ $offset != 19999 ] || verdict=reject")).wait().exits(3, "1 key held");
    let status = site.status();
    assert_eq!(fields(&status, "lag held dead"), json!([1, 1, 0]));
    assert!(
        status["top_keys"][0]["error"].as_str().unwrap().contains("a dead letter cannot be written: the disk"),
        "{status}"
    );

    fs::remove_file(filler).unwrap();
    site.wait_for_status("the dead letter", |status| fields(status, "lag held dead") == json!([0, 0, 1]));
    site.feed("produce s", "more").ok();
    assert_eq!(site.run("consume s --from end-2 --drain").ok().stdout, "19999\nmore\n");
}

#[test]
fn after_a_failed_sync_the_partition_takes_no_more_writes() {
    if !machine_can("strace -o /dev/null true") {
        return;
    }
    let (mut site, file, _) = three_chunks();
    site.start_server();
    site.run("stream show s").ok();
    let strace = site.server().inject("fdatasync", "error=EIO", Some(&file));
    site.feed("produce s", "doubtful").exits(1, "takes no more writes, because a sync").exits(1, "may have been");
    strace.signal(rustix::process::Signal::INT);
    strace.wait();

    site.feed("produce s", "refused").exits(1, "takes no more writes");
    assert_eq!(site.run("consume s --drain").ok().stdout, "first\nsecond\nthird\n", "only what is synced can be read");
    site.feed("produce other", "fine").ok();
    site.restart_server();
    site.feed("produce s", "again").ok();
}

#[test]
fn writes_go_on_once_a_disk_that_failed_them_works_again() {
    if !machine_can("strace -o /dev/null true") {
        return;
    }
    let (mut site, file, _) = three_chunks();
    site.start_server();
    site.run("stream show s").ok();
    let strace = site.server().inject("pwrite64,ftruncate", "error=EIO", Some(&file));
    site.feed("produce s", "doubtful").exits(1, "Input/output error").exits(1, "may have been");
    drop(strace);
    // What the failed write might have left.
    fs::write(&file, [fs::read(&file).unwrap(), vec![7; 500]].concat()).unwrap();
    site.feed("produce s", "fourth").ok();
    assert!(!fs::read(&file).unwrap().ends_with(&[7; 100]));

    // The new file is there, though its folder could not be synced.
    site.run("cursor seek s c --to end").ok();
    let strace = site.server().inject("fsync", "error=EIO:when=2", file.parent());
    site.run("stream truncate s").exits(1, "cannot sync");
    drop(strace);
    site.feed("produce s", "fifth").ok();
    site.restart_server();
    assert_eq!(site.run("consume s --drain").ok().stdout, "fifth\n");
}

#[test]
fn workers_wait_out_a_failed_sync_of_the_journal_unless_the_node_is_their_own() {
    if !machine_can("strace -o /dev/null true") {
        return;
    }
    let mut site = Site::embedded();
    site.produce(["a"]);
    let script = worker("echo $offset >>done");
    let pool = site.work("s --group g", &script);
    wait_until("the first record", || site.read("done") == "0\n");
    let strace = site.server().inject("fdatasync", "error=EIO", None);
    wait_until("the pool to wait", || pool.stderr().contains("waiting for the server's disk"));
    drop(strace);
    site.restart_server();
    site.produce(["b"]);
    wait_until("the second record", || site.read("done").contains('1'));
    drop(pool);

    site.kill_server();
    let pool = site.work("s --group h --data data", &worker("echo $offset >>own"));
    wait_until("a record", || !site.read("own").is_empty());
    let _strace = pool.inject("fdatasync", "error=EIO", None);
    pool.wait().exits(1, "takes no more writes");
}

#[test]
fn a_table_file_that_the_disk_fails_to_read_is_not_called_damaged() {
    if !machine_can("strace -o /dev/null true") {
        return;
    }
    let mut site = Site::embedded();
    site.feed("produce s", r#"{"n":7}"#).ok();
    site.run("table create t --stream s").ok();
    site.run("table seal t").ok();
    site.restart_server();
    let file = crate::tables::files(&site).remove(0);
    let fails_at = |call| {
        let _strace = site.server().inject(call, "error=EIO", Some(&file));
        let (_, body) = site.http("POST /v1/sql", r#"{"sql":"SELECT n FROM t"}"#);
        assert!(body.contains("STORAGE_FAILED") && body.contains("Input/output error"), "{call}: {body}");
    };
    // While its hash is checked, and its footer is read.
    ["read", "pread64"].into_iter().for_each(fails_at);
    assert_eq!(site.rows("SELECT n FROM t"), json!([[7]]));
    // While its rows are read.
    fails_at("pread64");
    assert_eq!(site.rows("SELECT n FROM t"), json!([[7]]));
}

fn journal_bytes(site: &Site) -> u64 {
    (0..=8)
        .flat_map(|shard| site.log_files("__weirgate", shard))
        .filter_map(|file| Some(fs::metadata(file).ok()?.len()))
        .sum()
}

#[test]
fn the_journal_is_trimmed_and_still_holds_everything() {
    let mut site = Site::embedded();
    site.produce(["held"].into_iter().chain(["k"; 6000]));
    let flags = "s --group g --workers 1 --partition-in-flight 1 --drain";
    site.work(flags, &worker("[ $offset != 0 ] || verdict=hold")).wait().exits(3, "1 key held");
    let is_trimmed = |shard| !site.log_files("__weirgate", shard)[0].ends_with("00000000000000000000.log");
    assert!((1..=8).any(is_trimmed) && journal_bytes(&site) < 600_000, "{} bytes", journal_bytes(&site));
    site.restart_server();
    assert_eq!(fields(&site.status(), "lag held last_error"), json!([1, 1, "it said hold"]));
}

#[test]
fn a_start_writes_again_what_a_failed_sync_left_only_in_memory() {
    if !machine_can("strace -o /dev/null true") {
        return;
    }
    let (mut site, file, bytes) = three_chunks();
    site.start_server_under(&[
        "strace",
        "-Df",
        "-o",
        "calls",
        "-e",
        "pwrite64,fdatasync",
        "-P",
        file.to_str().unwrap(),
    ]);
    site.run("stream show s").ok();
    let calls = wait_for("the sync", || Some(site.read("calls")).filter(|calls| calls.contains("fdatasync")));
    assert!(calls.contains(", 73, 163)") && calls.find("pwrite64") < calls.find("fdatasync"), "{calls}");
    assert_eq!(fs::read(file).unwrap(), bytes);
}

#[test]
fn a_missing_last_file_is_noticed() {
    let mut site = Site::embedded();
    site.fill("s", 1000);
    site.kill_server();
    std::fs::remove_file(&site.log_files("s", 0)[0]).unwrap();
    site.address = None;
    site.run("consume s --drain").exits(1, ".log");
}

#[test]
fn drains_subscriptions_and_outputs_wait_out_a_fault_of_the_disk() {
    if !machine_can("strace -o /dev/null true") {
        return;
    }
    let mut site = Site::embedded();
    site.fill("s", 3);
    site.restart_server();
    // This opens the partition, and caches no record. A reader that cannot even learn its start fails at once.
    site.run("consume s --from end --drain").ok();
    let reads_fail = site.server().inject("read", "error=EIO", Some(&site.log_files("s", 0)[0]));
    let (drain, alone) = (site.work("s --group g --drain", &worker(":")), site.start("consume s --drain"));
    wait_until("both to wait", || [&drain, &alone].iter().all(|reader| reader.stderr().contains("cannot read")));
    drop(reads_fail);
    drain.wait().exits(0, "finished 3 records");
    assert_eq!(alone.wait().ok().stdout, "0\n1\n2\n");

    site.fill("out", 1);
    let writes_fail = site.server().inject("pwrite64", "error=EIO", Some(&site.log_files("out", 0)[0]));
    let copying = site.work("s --group h --each --output out --drain", "cat");
    wait_until("it to wait", || copying.stderr().contains("output cannot be written"));
    drop(writes_fail);
    copying.wait().ok();
    assert_eq!(site.run("consume out --drain").stdout.lines().count(), 4);
}
