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
    let (server, file) = (site.server().child.id().to_string(), file.to_str().unwrap());
    let faults = ["-f", "-e", "trace=fdatasync", "-e", "inject=fdatasync:error=EIO", "-P", file, "-p", &server];
    let strace = Process::start(std::process::Command::new("strace").args(faults));
    wait_until("strace to attach", || strace.stderr().contains("attached"));
    site.feed("produce s", "doubtful").exits(1, "takes no more writes, because a sync").exits(1, "may have been");
    strace.signal(rustix::process::Signal::INT);
    strace.wait();

    site.feed("produce s", "refused").exits(1, "takes no more writes");
    assert_eq!(site.run("consume s --drain").ok().stdout, "first\nsecond\nthird\n", "only what is synced can be read");
    site.feed("produce other", "fine").ok();
    site.restart_server();
    site.feed("produce s", "again").ok();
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
