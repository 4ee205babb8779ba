//! What is past a limit of docs/limits.md is refused, clearly, in little memory, and the server goes on.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;

use futures::future::join_all;
use serde_json::{Value, json};
use weirgate_api::{Error, ProduceRequest, Reason, Record};
use weirgate_client::NewRecord;

use crate::harness::*;

/// Runs `script` with a cap on the CPU time and the memory of each of its processes.
fn capped(site: &Site, script: &str) -> Output {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("ulimit -t 60 && ulimit -d 1500000 && {script}")]).current_dir(site.path(""));
    command.env("PATH", path_with_weirgate()).env("WEIRGATE_SERVER", site.address.as_ref().unwrap());
    Process::start(&mut command).wait()
}

/// Of one record, to stream `s`.
fn write_of(bytes: usize) -> ProduceRequest {
    let record = Record { value: Some(vec![b'x'; bytes].into()), ..Record::default() };
    let rest = weirgate_api::rest::ProduceRequest { stream: "s".into(), ..Default::default() };
    ProduceRequest { records: [&record].into_iter().collect(), rest }
}

#[track_caller]
fn assert_unharmed(site: &Site, mib: u64) {
    site.feed("produce afterwards", "fine").ok();
    assert!(site.server().peak_mib() < mib, "{} MiB", site.server().peak_mib());
}

#[test]
fn a_line_that_never_ends() {
    let site = Site::with_server();
    site.run("stream create s").ok();
    for (start, flags) in
        [("", ""), ("{\"a\":\"", ""), ("[\"", "--input json"), ("a\\n\"", "--input csv"), ("", "--input records")]
    {
        let script = format!("(printf '{start}'; tr '\\0' x </dev/zero) | weirgate produce s {flags}");
        capped(&site, &script).exits(1, "over the limit of 4MiB");
    }
    assert_eq!(site.partition()["end"], 0);
    assert_unharmed(&site, 60);
}

#[test]
fn a_huge_record() {
    let site = Site::with_server();
    site.run("stream create s").ok();
    for bytes in [(4 << 20) + 1, 40 << 20] {
        let request = write_of(bytes);
        let refusal = Error::from(block_on(async { site.client().streams().produce(request).await }).unwrap_err());
        assert_eq!(refusal.reason(), Reason::TooLarge, "{refusal}");
        assert!([400, 413].contains(&site.http("POST /v1/streams/s/records?input=lines", "x".repeat(bytes)).0));
    }
    assert_eq!(site.partition()["end"], 0);
    assert_unharmed(&site, 160);
}

#[test]
fn rows_that_grow_as_they_are_parsed() {
    let site = Site::embedded();
    let csv = |rows| format!("{},b\n{}", "a".repeat(100_000), "1,2\n".repeat(rows));
    let write = |rows| site.http("POST /v1/streams/s/records?input=csv", csv(rows));
    let (status, body) = write(2000);
    assert!(status == 413 && body.contains("too many records"), "{body}");
    let address = site.address.as_ref().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..20 {
            scope.spawn(|| {
                let (status, body) = http(address, "POST /v1/streams/s/records?input=csv", csv(2000));
                assert!(status == 413 || body.contains("writes wait for the log"), "{body}");
            });
        }
    });
    assert_eq!(write(10).0, 200);
    assert_unharmed(&site, 500);
}

#[test]
fn deep_json() {
    let site = Site::with_server();
    site.run("stream create s").ok();
    let deep = |open: &str, close: &str| format!(r#"{{"a":{}1{}}}"#, open.repeat(100_000), close.repeat(100_000));
    for value in [deep("[", "]"), deep(r#"{"a":"#, "}")] {
        site.feed("produce s --input lines", &value).ok();
        site.feed("produce s --key-field a.a.a.missing", &value).exits(1, "line 1");
        for call in ["/v1/sql", "/weirgate.v1.Streams/Produce", "/v1/streams/s/records?input=records"] {
            let (status, body) = site.http(&format!("POST {call}"), &value);
            assert!(status == 400 || status == 413, "{call}: {status} {body:.200}");
        }
        site.write("reply", value + "\n");
        let script = worker("cat reply");
        site.work("s --group g --drain", &script).wait().ok();
    }
    site.run("table create t --stream s").ok();
    let rejects = site.json("table show t")["rejects"].as_u64().unwrap();
    assert_eq!(site.rows("SELECT count(*) FROM t"), json!([[2 - rejects]]));
    site.create_table("u --stream s", &format!("a {}", "STRUCT(a ".repeat(10_000))).exits(2, "");
    assert_unharmed(&site, 200);
}

#[test]
fn text_that_a_query_would_multiply() {
    let mut site = Site::without_server();
    site.flags += " --query-memory 64MiB";
    site.start_server();
    let (many, much) = ("repeat('a', 1000000)", "repeat('b', 1000000)");
    for text in [
        "repeat('a', 1000000000000)".into(),
        format!("replace({many}, 'a', {much})"),
        format!("regexp_replace({many}, 'a', {much}, 'g')"),
        format!(r"regexp_replace({many}, '(a+)', repeat('\1', 100000))"),
        r"regexp_replace(repeat('a', 10000000), '(a+)', repeat('\1', 16))".into(),
        format!("list_join(string_to_array(repeat('a,', 100000), ','), {much})"),
    ] {
        site.sql(&format!("SELECT length({text})"), "").exits(1, "narrow it");
    }
    assert_eq!(site.rows(&format!("SELECT length(replace({many} || 'c', 'c', {much}))")), json!([[2_000_000]]));
    assert_eq!(site.rows(r"SELECT regexp_replace('ab ab', '(a)(b)', '\2\1', 'g')"), json!([["ba ba"]]));
    assert_eq!(site.rows("SELECT array_to_string([1, NULL, 3], ', ', '?')"), json!([["1, ?, 3"]]));
    assert_unharmed(&site, 200);
}

#[test]
fn a_compression_bomb_is_never_unpacked() {
    let site = Site::with_server();
    site.run("stream create s").ok();
    capped(&site, "head -c 300M /dev/zero | gzip -1 >bomb.gz").ok();
    capped(&site, "weirgate produce s bomb.gz").exits(1, "unpack it if it is compressed");
    let (bomb, address) = (std::fs::read(site.path("bomb.gz")).unwrap(), site.address.as_ref().unwrap());
    let (status, body) = http_with(address, "POST /v1/streams/s/records", &["Content-Encoding: gzip"], &bomb);
    assert!(status == 400 && body.contains("compressed"), "{body}");
    let message = [&[1][..], &(bomb.len() as u32).to_be_bytes(), &bomb].concat();
    let headers = ["Content-Type: application/grpc", "grpc-encoding: gzip"];
    assert_eq!(http_with(address, "POST /weirgate.v1.Streams/Produce", &headers, message).1, "");
    assert_eq!(site.partition()["end"], 0);
    assert_unharmed(&site, 60);
}

#[test]
fn too_many_names() {
    let site = Site::embedded();
    site.run("stream create s").ok();
    site.create_table("t --stream s", "n BIGINT").ok();
    let alias = |number| {
        let request = json!({"name": format!("a{number}"), "targets": [{"table": "t"}]});
        site.http("POST /weirgate.v1.Tables/SetAlias", request.to_string())
    };
    assert!((0..1000).all(|number| alias(number).0 == 200));
    let (status, body) = alias(1000);
    assert!(status == 429 && body.contains("LIMIT_REACHED"), "{body}");
    let columns = Vec::from_iter((0..=1000).map(|number| format!("c{number} TEXT"))).join(",");
    site.create_table("u --stream s", &columns).exits(2, "may have 1000 columns");
    site.run("stream create wide --partitions 100001").exits(2, "100");
    site.run(&format!("stream create {}", "s".repeat(250))).exits(2, "1 to 249");
    assert_unharmed(&site, 100);
}

#[test]
fn too_many_connections() {
    let mut site = Site::without_server();
    site.start_server_under(&["sh", "-c", r#"ulimit -n 400 && exec "$@""#, "-"]);
    let seated = |_| {
        let mut stream = connect(site.address.as_ref().unwrap());
        stream.write_all(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
        stream.read_exact(&mut [0; 12]).unwrap();
        stream
    };
    let seated = Vec::from_iter((0..200).map(seated));
    site.feed("produce s", "refused").exits(1, "the server has 200 connections");
    assert_eq!(site.http("GET /healthz", "").0, 200);

    // Twice as many as it may have files.
    let flood = Vec::from_iter((0..600).map(|_| TcpStream::connect(site.address.as_ref().unwrap()).unwrap()));
    site.feed("produce s --data data", "the log still has its files").ok();
    for mut stream in flood {
        assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0, "it is closed");
    }
    drop(seated);
    wait_until("a seat to be free", || site.run("stream list").code == Some(0));
    assert_unharmed(&site, 60);
}

#[test]
fn a_client_that_never_reads() {
    let site = Site::embedded();
    let value = bytes::Bytes::from(format!(r#"{{"text":"{}"}}"#, "x".repeat(100_000)));
    site.produce_many((0..2000).map(|number| NewRecord::new(value.clone()).key(number.to_string())));
    site.run("group create s g --order none").ok();
    let join =
        r#"{"join":{"stream":"s","group":"g","reader":1},"credit":{"runs":100000,"bytes":1000000000,"run_length":1}}"#;
    let send = |mut stream: &TcpStream, line: &str| write!(stream, "{:x}\r\n{line}\n\r\n", line.len() + 1).unwrap();
    let call = |name: &str, line: &str| {
        let mut stream = connect(site.address.as_ref().unwrap());
        write!(stream, "POST /weirgate.v1.{name} HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n")
            .unwrap();
        send(&stream, line);
        stream
    };
    let subscribe = |_| {
        let (mut stream, mut status) = (call("Streams/Subscribe", r#"{"stream":"s"}"#), [0; 12]);
        stream.write_all(b"0\r\n\r\n").unwrap();
        stream.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
        stream
    };
    let _deaf = Vec::from_iter((0..4).map(subscribe));
    // A reader is granted nothing until it has taken its seat.
    let reader = call("Groups/Read", join);
    let recall = BufReader::new(&reader).lines().map(Result::unwrap).find(|line| line.contains("recall")).unwrap();
    let seat = &serde_json::from_str::<Value>(&recall).unwrap()["seats"][0];
    send(&reader, &json!({"seats": [{"seat": seat["seat"], "report": {"epoch": seat["epoch"]}}]}).to_string());
    let running = || site.json("group show s g")["running"].as_u64().unwrap();
    wait_until("it to be granted records", || running() > 0);
    // Time enough for all to have been sent to them, if nothing held it back.
    let read = capped(&site, "weirgate consume s --drain | wc -l");
    assert_eq!(read.ok().stdout.trim(), "2000");
    assert!(running() < 500, "{} records of 100 KB wait to be sent", running());
    assert_unharmed(&site, 250);
}

#[test]
fn writes_that_the_disk_cannot_keep_up_with_are_refused() {
    if !machine_can("strace -o /dev/null true") {
        return;
    }
    let site = Site::embedded();
    site.fill("s", 1);
    let strace = site.server().inject("fdatasync", "delay_enter=1000s", Some(&site.log_files("s", 0)[0]));

    let request = write_of(1 << 20);
    let refused = std::cell::Cell::new(0);
    let write = async |_| {
        for _ in 0..10 {
            match site.client().streams().produce(request.clone()).await.map_err(Error::from) {
                Ok(_) => return 1,
                Err(error) => assert!(error.to_string().contains("128MiB of writes wait"), "{error}"),
            }
            refused.set(refused.get() + 1);
            if refused.get() == 500 {
                strace.signal(rustix::process::Signal::KILL);
            }
        }
        0
    };
    let written: u64 = block_on(join_all((0..200).map(write))).into_iter().sum();
    assert_eq!(site.partition()["end"], 1 + written, "a refused write is not made");
    assert_unharmed(&site, 600);
}
