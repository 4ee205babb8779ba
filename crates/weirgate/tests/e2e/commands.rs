//! `stream`, `produce`, `consume`, `serve` and `demo`, and sharing a data folder.

use std::io::Write;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::json;
use weirgate_deadline::Deadline;

use crate::harness::*;

#[test]
fn the_demo_checks_itself() {
    let output = Site::without_server().run("demo").ok();
    assert!(
        output.stdout.contains("complete: 1,199 orders done")
            && output.stdout.contains("ok  in order")
            && output.stdout.contains("customer-07      99"),
        "{output:?}"
    );
}

#[test]
fn the_demo_can_stay_for_its_console() {
    let site = Site::without_server();
    let demo = site.start("demo --stay");
    let address =
        wait_for("its address", || Some(demo.stdout().split_once("http://")?.1.split_once('\n')?.0.to_owned()));
    assert!(http(&address, "GET /", "").1.contains("<title>"));
    wait_until("it to stay", || demo.stdout().contains("Ctrl-C ends this"));
    wait_until("a key to be held", || {
        http(&address, "GET /v1/streams/orders/groups/billing", "").1.contains(r#""held":1"#)
    });
    demo.signal(Signal::INT);
    demo.wait().ok();
}

#[test]
fn streams_are_made_changed_and_deleted_with_their_groups() {
    let site = Site::without_server();
    site.run("stream list").exits(1, "is not a data folder");
    site.run("stream create s --partitions 2 --file-size 1MiB").ok();
    site.run("stream create s").exits(1, "already exists");
    for name in ["a/b", "..", "__weirgate", "x".repeat(250).as_str()] {
        site.run(&format!("stream create {name}")).exits(2, "name");
    }
    site.feed("produce s --partition 1", "x\n").ok();
    site.feed("produce s --partition 2", "x\n").exits(1, "its partitions are 0 to 1");
    let stream = site.json("stream set s --file-size 2MiB");
    assert_eq!(
        fields(&stream, "stream file_size partitions"),
        json!(["s", 2 << 20, [{"partition": 0, "start": 0, "end": 0, "bytes": 0}, {"partition": 1, "start": 0, "end": 1, "bytes": 85}]])
    );
    assert_eq!(
        site.run("stream list").ok().stdout,
        "STREAM  PARTITIONS  RECORDS  SIZE\ns                2        1   85B\n"
    );

    site.run("group create s g").ok();
    site.run("stream delete s").exits(2, "add --yes");
    site.run("stream delete s --yes").ok();
    site.run("stream show s").exits(1, "there is no stream named s");
    assert_ne!(site.json("stream create s")["id"], stream["id"]);
    site.run("group show s g").exits(1, "has no group named g");
    assert_eq!(site.json("stream create a.B-9_ --retention interest")["retention"], "interest");
    assert_eq!(site.json("stream set a.B-9_ --retention limits")["retention"], "limits");
}

#[test]
fn a_spreadsheet_s_file_gives_the_records_of_the_clean_one() {
    let site = Site::without_server();
    site.write("clean.csv", "name,zip\nZoë,007\n");
    site.write("saved.csv", b"Customers;\r\n;\r\nname;zip\r\nZo\xeb;007\r\n");
    site.run("produce s clean.csv --key-field name").exits(0, "made stream s, with 1 partition");
    site.run("produce s saved.csv --key-field NAME").exits(1, "line 4: it is not UTF-8").exits(1, "--encoding");
    site.run("produce s saved.csv --key-field NAME --encoding windows-1252").exits(0, "line 3 is taken as the header");
    let records = site.run("consume s --drain --format json").ok().json_lines();
    for (record, delimiter) in records.iter().zip([",", ";"]) {
        assert_eq!(
            fields(record, "key value headers"),
            json!(["Zoë", r#"{"name":"Zoë","zip":"007"}"#, [["weirgate-csv", delimiter]]])
        );
    }
}

#[test]
fn what_produce_is_told_wins_over_what_it_would_guess() {
    let site = Site::without_server();
    site.write("rows.txt", b"name/year\n\xc0\xed\xff/2005\n");
    site.write("list.txt", "[1,2]\n");
    for flags in
        ["rows.txt --delimiter / --encoding windows-1251 --key-field name,year", "list.txt --input jsonl --key k"]
    {
        assert_eq!(site.json(&format!("produce s {flags}"))["records"], 1, "{flags}");
    }
    let records = site.run("consume s --drain --format json").ok().json_lines();
    assert_eq!(
        fields(&records[0], "key value headers"),
        json!(["Аня,2005", r#"{"name":"Аня","year":"2005"}"#, [["weirgate-csv", "/"]]])
    );
    assert_eq!(fields(&records[1], "key value"), json!(["k", "[1,2]"]));
}

#[test]
fn concurrent_appends_share_a_sync() {
    if !machine_can("strace -o /dev/null true") {
        return;
    }
    let site = Site::embedded();
    site.fill("s", 1);
    let strace = site.server().inject("fdatasync", "delay_exit=200000", Some(&site.log_files("s", 0)[0]));
    std::thread::scope(|scope| {
        for _ in 0..40 {
            scope.spawn(|| assert_eq!(site.http("POST /v1/streams/s/records", "{}\n").0, 200));
        }
    });
    strace.signal(Signal::INT);
    let calls = strace.wait().stderr;
    assert!((1..20).contains(&calls.matches("fdatasync(").count()), "{calls}");
}

#[test]
fn a_bad_line_is_reported_with_exactly_what_was_written() {
    let site = Site::with_server();
    site.write("good.jsonl", "{\"id\":1}\n".repeat(50_000));
    site.write("bad.jsonl", "{\"id\":2}\n\n{\"id\":3}\n{\"id\":\n{\"id\":4}\n");
    site.run("produce s good.jsonl missing.jsonl").exits(1, "cannot read missing.jsonl");
    site.run("produce s good.jsonl bad.jsonl")
        .exits(1, "bad.jsonl: line 4: it is not JSON")
        .exits(1, "Nothing was written");
    let output = site
        .feed("produce s good.jsonl - --key-field id --format json", site.read("bad.jsonl"))
        .exits(1, "standard input: line 4: it is not JSON")
        .exits(
            1,
            "Written: 50,002 records, up to and including line 3 of standard input. Nothing after that was written.",
        );
    assert!(output.json_lines()[0]["mark"].as_str().unwrap().ends_with(":0:50001"));
    assert_eq!(site.json("stream show s")["partitions"][0]["end"], 50_002);
    site.feed("produce t --input lines", "x".repeat(5 << 20))
        .exits(1, "over the limit of 4MiB")
        .exits(1, "Nothing was written");
}

#[test]
fn a_large_file_is_streamed() {
    let _deadline = Deadline::start();
    let site = Site::with_server();
    let mut produce = Process::start(site.command("produce s --input json").stdin(Stdio::piped()));
    let (mut input, elements) =
        (produce.child.stdin.take().unwrap(), format!("\"{}\",", "x".repeat(1000)).repeat(1000));
    input.write_all(b"[").unwrap();
    (0..300).for_each(|_| input.write_all(elements.as_bytes()).unwrap());
    assert!(produce.peak_mib() < 100, "it used {} MiB", produce.peak_mib());
    input.write_all(b"1]").unwrap();
    drop(input);
    assert_eq!(produce.wait().ok().stdout, "wrote 300,001 records to s\n");
}

#[test]
fn a_slow_pipe_reaches_a_follower_line_by_line_across_a_restart() {
    let mut site = Site::with_server();
    site.run("stream create s").ok();
    let (consume, mut produce) =
        (site.start("consume s --count 3"), Process::start(site.command("produce s").stdin(Stdio::piped())));
    writeln!(produce.child.stdin.as_ref().unwrap(), "one").unwrap();
    wait_until("the first line", || consume.stdout() == "one\n");
    produce.child.stdin = None;
    produce.wait().ok();
    site.restart_server();
    site.feed("produce s", "two\n").ok();
    site.run("stream grow s --partitions 2").ok();
    site.feed("produce s --partition 1", "three\n").ok();
    assert_eq!(consume.wait().ok().stdout, "one\ntwo\nthree\n");
}

#[test]
fn consume_starts_at_every_kind_of_position() {
    let site = Site::with_server();
    let old =
        "{\"key\":\"a\",\"value\":\"0\",\"timestamp\":1000}\n{\"key\":\"b\",\"value\":\"1\",\"timestamp\":2000}\n";
    site.feed("produce s --input records", format!("{old}{{\"key\":\"a\",\"value\":\"2\"}}\n")).ok();
    for (flags, values) in [
        ("", "012"),
        ("--from end", ""),
        ("--from end-2", "12"),
        ("--from 2", "2"),
        ("--from @1970-01-01T00:00:01.5Z", "12"),
        ("--from @-2h", "2"),
        ("--key a", "02"),
        ("--count 2", "01"),
    ] {
        assert_eq!(site.run(&format!("consume s --drain {flags}")).ok().stdout.replace('\n', ""), values, "{flags}");
    }
    site.run("consume s --from yesterday").exits(2, "is not a position");
    site.run("stream grow s --partitions 2").ok();
    site.run("consume s --from 1").exits(2, "an offset needs a partition");
    assert_eq!(site.run("consume s --from 1 --partition 0 --drain").ok().stdout, "1\n2\n");
}

#[test]
fn consume_in_a_group_acks_only_what_it_printed() {
    let site = Site::any();
    site.produce(["k"; 5000]);
    let first = site.run("consume s --group g --ack --count 3000").ok().stdout;
    assert_eq!(site.status()["lag"], 2000);
    let full = Process::start_with_full_output(&mut site.command("consume s --group g --ack --drain")).wait();
    assert_eq!((full.code, site.status()["lag"].clone()), (Some(1), json!(2000)));
    let rest = site.run("consume s --group g --ack --drain").ok().stdout;
    assert_eq!(first + &rest, (0..5000).map(|number| format!("{number}\n")).collect::<String>());
}

#[test]
fn commands_share_a_folder_and_take_it_over_from_each_other() {
    let site = Site::without_server();
    site.run("stream create s").ok();
    let holder = site.start("consume s");
    wait_until("the first to hold the folder", || site.read("data/lock") == holder.child.id().to_string());
    let work = site.work("s --group g", &worker("echo $offset >> runs"));
    site.wait_for_status("the pool to join", |status| status["readers"] == 1);
    holder.signal(Signal::TERM);
    holder.wait().ok();
    site.produce(["k"]);
    wait_until("the pool to carry on", || site.read("runs") == "0\n");
    work.signal(Signal::INT);
    work.wait().exits(0, "running records have 25s to finish");

    std::thread::scope(|scope| (0..6).for_each(|_| _ = scope.spawn(|| (0..10).for_each(|_| site.produce(["k"])))));
    assert_eq!(site.json("stream show s")["partitions"][0]["end"], 61);
}

#[test]
fn servers_are_found_or_their_absence_is_explained() {
    let (mut gone, site) = (Site::embedded(), Site::embedded());
    gone.server().signal(Signal::TERM);
    gone.server.take().unwrap().wait().exits(0, "stopped");
    gone.run("stream list").exits(1, "start one with `weirgate serve`");
    let [gone, there] = [&gone, &site].map(|site| site.address.clone().unwrap());
    site.run(&format!("stream create s --server http://{gone},http://{there}")).ok();
    site.run("stream show s --data data").ok();
    site.run(&format!("serve --data other --listen {there}")).exits(1, "choose another address");
    site.run("serve --data other --listen 0.0.0.0:0").exits(2, "add --insecure");
    assert!(!site.path("other").exists());
    site.run("stream create s --data other").ok();
    site.run("serve --data other --listen 127.0.0.1:0 --shards 3").exits(2, "has 8 shards");
    site.run("serve --cluster other").exits(2, "add --kafka");
    assert_eq!(fields(&site.json("nodes"), "address shards alive"), json!([there, 8, true]));
    assert!(site.run("doctor --data data").ok().stdout.contains("warning folder data"));
    site.run("doctor --data /dev/null/data").exits(1, "1 thing to fix");
}

/// It has a network of its own, so that it meets no other server and no other machine can reach it.
#[test]
fn a_server_is_on_loopback_unless_it_is_told_otherwise() {
    if !machine_can("unshare -rn ip link set lo up") {
        return;
    }
    let site = Site::without_server();
    let script = r#"ip link set lo up && ip address add 192.0.2.1 dev lo || exit
        for flags in "" "--listen 0.0.0.0:7420 --insecure"; do
            weirgate serve $flags &
            until weirgate stream list; do sleep 0.05; done
            weirgate stream list --server http://192.0.2.1:7420 && echo reached || echo unreached
            kill $! && wait
        done"#;
    let mut command = Command::new("unshare");
    command.args(["-rn", "--pid", "--fork", "--kill-child", "sh", "-c", script]).current_dir(site.path(""));
    let said = Process::start(command.env("PATH", path_with_weirgate())).wait().ok().stdout;
    assert_eq!(Vec::from_iter(said.lines().filter(|line| line.ends_with("reached"))), ["unreached", "reached"]);
}

#[test]
fn on_a_terminal_there_is_progress_and_records_stay_text() {
    if !machine_can("script -qec true /dev/null") {
        return;
    }
    let site = Site::with_server();
    site.feed("produce s --input lines", "\x1b]0;owned\x07\n").ok();
    let on_terminal = |line: &str| {
        let mut script = Command::new("script");
        script
            .args(["-qec", &format!("stty cols 100; {BINARY} {line}"), "/dev/null"])
            .env("TERM", "xterm")
            .stdin(Stdio::null());
        Process::start(script.env("WEIRGATE_SERVER", site.address.as_ref().unwrap())).wait().ok().stdout
    };
    assert_eq!(on_terminal("consume s --drain"), "\\u{1b}]0;owned\\u{7}\r\n");
    assert!(on_terminal("work s --from start --drain --each -- sleep 1").contains("0/1 records"));
}

#[test]
fn a_list_of_servers_passes_over_one_that_is_frozen() {
    let (frozen, well) = (Site::embedded(), Site::embedded());
    well.fill("s", 1);
    frozen.server().signal(rustix::process::Signal::STOP);
    let servers = [&frozen, &well].map(|site| site.address.clone().unwrap()).join(",");
    assert_eq!(well.json(&format!("stream show s --server {servers}"))["stream"], "s");
}
