//! Tests of workers and URLs that reply with whole records.

use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};

use crate::harness::*;

/// These records have each kind of key, value and header that a copy could get wrong.
const RECORDS: &str = r#"{"key":"a","value":"one","timestamp":1769850000000,"headers":[["h","1"],["h","2"]]}
{"key":"a","value":null}
{"key":"a","value":""}
{"key":"","value":"empty key","headers":[["null",null],["empty",""]]}
{"value":"no key\n\u0000\u2028","headers":[["weirgate-origin","earlier:0:0"]]}
{"value":null}
{"key":{"base64":"/wA="},"value":{"base64":"gP4K"},"headers":[["binary",{"base64":"wyg="}]]}
"#;

/// Returns the records of a stream of one partition, each as its key, value, timestamp and headers.
fn records_of(site: &Site, stream: &str) -> Vec<Value> {
    let lines = site.run(&format!("consume {stream} --drain --format json")).ok().json_lines();
    lines.iter().map(|record| fields(record, "key value timestamp headers")).collect()
}

/// Checks that `stream` has the records of `s`, each with its origin. Only the records of one key must be in order.
#[track_caller]
fn assert_is_copy(site: &Site, stream: &str) {
    let mut expected = records_of(site, "s");
    assert_eq!(expected.len(), RECORDS.lines().count());
    for (offset, record) in expected.iter_mut().enumerate() {
        record[3].as_array_mut().unwrap().push(json!(["weirgate-origin", format!("s:0:{offset}")]));
    }
    let mut copies = records_of(site, stream);
    for records in [&mut expected, &mut copies] {
        records.sort_by_key(|record| record[0].to_string());
    }
    assert_eq!(copies, expected);
}

/// Returns a worker that acks with `records`, which is JSON in which the shell expands `$line`.
fn worker_giving(records: &str) -> String {
    worker(&format!(r#"printf '{{"ack":%s,"records":%s}}\n' "$id" "{records}"; continue"#))
}

#[test]
fn a_worker_that_echoes_its_records_copies_the_stream() {
    let site = Site::with_server();
    site.feed("produce s --input records", RECORDS).ok();
    let echo = worker_giving("[$line]");
    site.work("s --group one --workers 1 --output copy --drain", &echo).wait().ok();
    assert_is_copy(&site, "copy");

    let echo_batch = worker(r#"printf '{"ack":%s,%s\n' "$id" "${line#*,}"; continue"#);
    site.work("s --group batch --workers 1 --batch 4 --output batched --drain", &echo_batch).wait().ok();
    assert_is_copy(&site, "batched");

    let printed = site.work("s --group print --workers 1 --drain", &echo).wait().ok();
    site.feed("produce printed --input records", printed.stdout).ok();
    let mut copies = records_of(&site, "printed");
    let mut originals = records_of(&site, "s");
    copies.sort_by_key(Value::to_string);
    originals.sort_by_key(Value::to_string);
    assert_eq!(copies, originals);
}

#[test]
fn a_reply_s_records_are_written_in_order_or_not_at_all() {
    let site = Site::with_server();
    site.produce(["a", "a"]);
    let script = worker(
        r#"case $offset.$attempt in
            0.1) records='[{"value":"unwritten"},{"key":"x"}]' ;;
            0.2) records="[{\"value\":\"unwritten\"},{\"value\":\"$(head -c 4194304 /dev/zero | tr '\0' x)\"}]" ;;
            0.3) records='[{"key":"x","value":"first"},{"key":"x","value":null}]' ;;
            *) records='[]' ;;
        esac
        printf '{"ack":%s,"records":%s}\n' "$id" "$records"; continue"#,
    );
    let work = site.work("s --group g --output out --backoff 1ms --drain", &script).wait().ok();
    for cause in ["in records[1], it is not a record", "missing field `value`", "the output cannot be written"] {
        assert!(work.stderr.contains(cause), "{}", work.stderr);
    }
    let written = site.run("consume out --drain --format json").ok().json_lines();
    let written: Value = written.iter().map(|record| fields(record, "key value headers")).collect();
    let origin = json!([["weirgate-origin", "s:0:0"]]);
    assert_eq!(written, json!([["x", "first", origin], ["x", null, origin]]));
    assert_eq!(site.status()["lag"], 0);
}

#[test]
fn a_url_gives_whole_records_by_its_content_type() {
    let site = Site::with_server();
    site.feed("produce s --input records", RECORDS).ok();
    let address = serve_connections(|connection| {
        let mut input = BufReader::new(&connection);
        head_of(&mut input);
        let record: Value = serde_json::from_str(&input.lines().next().unwrap().unwrap()).unwrap();
        let is_first_request = record["offset"] == 0 && record["attempt"] == 1;
        let body = if is_first_request { json!({"record": record}) } else { json!({"records": [record]}) };
        let content_type = "application/vnd.weirgate.records+json; charset=utf-8";
        let _ =
            write!(&connection, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: {content_type}\r\n\r\n{body}");
    });
    let work = site.run(&format!("work s --url http://{address} --workers 1 --output copy --backoff 1ms --drain")).ok();
    assert!(work.stderr.contains("it has no field named records"), "{}", work.stderr);
    assert_is_copy(&site, "copy");
}
