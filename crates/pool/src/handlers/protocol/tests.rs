//! Tests which lines of a worker count as replies, and what their outputs become.

use weirgate_api::{Header, Record};
use weirgate_client::Verdict;

use super::{Destination, OutputJson, ParsedReply, WorkerLine, parse_line, parse_outputs, parse_records};
use crate::handlers::{Content, Output};

/// Parses a line from a worker whose only unanswered request has the id 7.
fn parse(line: impl AsRef<[u8]>) -> Result<WorkerLine, String> {
    parse_line(line.as_ref(), |id| id == 7)
}

#[test]
fn a_reply_is_taken_where_its_meaning_is_plain() {
    let reply = |verdict| ParsedReply { id: 7, verdict, output_json: None, asks_to_exit: false, follows_text: false };
    let five_seconds = std::time::Duration::from_secs(5);
    for (line, expected) in [
        (&br#"{"ack": 7}"#[..], reply(Verdict::ack())),
        (br#" {"ack": 7, "exit": true}"#, ParsedReply { asks_to_exit: true, ..reply(Verdict::ack()) }),
        (br#"{"retry":7,"error":"down","delay":"5s"}"#, reply(Verdict::retry_after(five_seconds, "down"))),
        (br#"{"reject":7,"error":{"code":3},"output":"x"}"#, reply(Verdict::reject(r#"{"code":3}"#))),
        (br#"{"reject":7,"error":"no","output":"x","records":[]}"#, reply(Verdict::reject("no"))),
        (
            br#"{"ack":7,"output":null,"records":[]}"#,
            ParsedReply { output_json: Some(OutputJson::Records("[]".into())), ..reply(Verdict::ack()) },
        ),
        (br#"{"hold":7,"ack":null,"error":"who?"}"#, reply(Verdict::hold("who?"))),
        (br#"{"ack":7,"retry":2,"took":0.1}"#, reply(Verdict::ack())),
        (b"\xef\xbb\xbf{\"ack\":7}", reply(Verdict::ack())),
        (br#"saving {a}...{"ack":7}"#, ParsedReply { follows_text: true, ..reply(Verdict::ack()) }),
        (br#"{"reject":7,"error":"cut \ud83d"}"#, reply(Verdict::reject(r#""cut \ud83d""#))),
        (b"{\"reject\":7,\"error\":\"caf\xe9\"}", reply(Verdict::reject("caf\u{fffd}"))),
    ] {
        assert_eq!(parse(line), Ok(WorkerLine::Reply(expected)), "{}", line.escape_ascii());
    }
    assert_eq!(parse(r#"about to say {"ack":7}"#), Ok(WorkerLine::Quotation { request_id: 7 }));
    assert!(
        matches!(parse(r#"{"reject":0,"error":"x"}"#), Ok(WorkerLine::Reply(ParsedReply { id: 0, .. }))),
        "its id is then found wrong"
    );
    assert_eq!(parse(r#"{"ready": true}"#), Ok(WorkerLine::Ready));
}

#[test]
fn a_line_of_the_log_is_no_verdict() {
    for line in [
        r#"will say {"ack":7} if this works"#,
        r#"last time I said {"ack":6}"#,
        r#"{"level":"warn","retry":true}"#,
        r#"{"level":"info","reject":1}"#,
        r#"{"level":"info","ready":true}"#,
        r#"{"reject":3,"records":100}"#,
        "7",
    ] {
        assert_eq!(parse(line), Ok(WorkerLine::Log), "{line}");
    }
}

#[test]
fn a_reply_that_cannot_be_taken_says_why() {
    for (line, cause) in [
        (&br#"{"ack":"7"}"#[..], "whole number"),
        (br#"{"ack":true}"#, "whole number"),
        (br#"{"nack":7}"#, "no verdict"),
        (br#"{"id":7,"ack":true}"#, "whole number"),
        (br#"{"ack":7,"retry":7}"#, "two verdicts"),
        (br#"{"retry":7,"delay":5}"#, "unit"),
        (br#"{"ack":7,"output":NaN}"#, "not JSON"),
        (b"{'ack': 7}", "not JSON"),
        (br#"{"ack":7}done"#, "not JSON"),
        (b"{\"ack\":7,\"output\":\"caf\xe9\"}", "not UTF-8"),
        (b"{\"ack\":7,\"records\":[{\"value\":\"caf\xe9\"}]}", "not UTF-8"),
        (br#"{"ack":7,"output":"x","records":[]}"#, "both output and records"),
    ] {
        assert!(parse(line).is_err_and(|error| error.contains(cause)), "{}", line.escape_ascii());
    }
    assert!(
        parse_outputs(r#""cut \ud83d""#, None, Destination::Stream).is_err_and(|error| error.contains("surrogate"))
    );
}

#[test]
fn outputs_keep_their_bytes() {
    let output = |record_index, value: &'static [u8]| Output { record_index, content: Content::Value(value.into()) };
    let list = r#"["a\n",null,{"base64":"/w=="},{"n":1.10}]"#;
    let expected = vec![output(Some(0), b"a\n"), output(Some(2), b"\xff"), output(Some(3), br#"{"n":1.10}"#)];
    assert_eq!(parse_outputs(list, Some(4), Destination::Stream), Ok(expected));
    assert_eq!(parse_outputs(list, None, Destination::Stream), Ok(vec![output(None, list.as_bytes())]));
    assert!(parse_outputs(list, Some(3), Destination::Stream).is_err());
}

#[test]
fn whole_records_keep_null_apart_from_empty() {
    let list = r#"[{"value":null},{"key":"","value":"","offset":9},
        {"key":{"base64":"/w=="},"value":{"base64":"AP4="},"timestamp":5,"headers":[["h",null],["h",""]]}]"#;
    let expected = [
        Record::default(),
        Record { key: Some("".into()), value: Some("".into()), ..Record::default() },
        Record {
            key: Some(vec![0xff].into()),
            value: Some(vec![0, 0xfe].into()),
            timestamp: Some(5),
            headers: vec![
                Header { name: "h".into(), value: None },
                Header { name: "h".into(), value: Some("".into()) },
            ],
            ..Record::default()
        },
    ];
    let expected = expected.map(|record| Output { record_index: Some(0), content: Content::Record(record) });
    assert_eq!(parse_records(list, None, Destination::Stream), Ok(expected.into()));
}

#[test]
fn each_entry_of_a_batch_s_records_belongs_to_one_record() {
    let list = r#"[{"value":"a"}, null, [], [{"value":"b"}, {"value":null}]]"#;
    let line =
        |index, json: &str| Output { record_index: Some(index), content: Content::Value(format!("{json}\n").into()) };
    let expected = vec![line(0, r#"{"value":"a"}"#), line(3, r#"{"value":"b"}"#), line(3, r#"{"value":null}"#)];
    assert_eq!(parse_records(list, Some(4), Destination::Stdout), Ok(expected));
    assert_eq!(parse_records("[]", Some(4), Destination::Stream), Ok(Vec::new()));
}

#[test]
fn malformed_records_are_refused_with_their_place_and_cause() {
    for (json, batch_len, place, cause) in [
        (r#"{"value":"a"}"#, None, "its records", "must be a list"),
        (r#"[{"value":"a"}]"#, Some(2), "its records", "the batch, which has 2"),
        ("[null]", None, "in records[0],", "must be an object"),
        (r#"[{"value":"a"},{"key":"k"}]"#, None, "in records[1],", "missing field `value`"),
        (r#"[{"value":{"total":1}}]"#, None, "in records[0],", "must be a string, null or"),
        (r#"[null,[{"value":{"base64":"?"}}]]"#, Some(2), "in records[1][0],", "base64 is not valid"),
    ] {
        for destination in [Destination::Stream, Destination::Stdout] {
            let error = parse_records(json, batch_len, destination).unwrap_err();
            assert!(error.starts_with(place) && error.contains(cause), "{json}: {error}");
        }
    }
}
