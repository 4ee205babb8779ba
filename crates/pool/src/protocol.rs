//! The lines that a long-lived worker reads and writes.

use std::io::Write;

use serde_json::{Map, Value};
use weirgate_api::json::{BytesAs, write_string};
use weirgate_api::text;
use weirgate_client::{Record, Verdict};

pub fn write_request(line: &mut Vec<u8>, id: u64, group: &str, record: &Record, bytes: BytesAs) {
    let _ = write!(line, r#"{{"id":{id},"attempt":{},"group":"#, record.attempt());
    write_string(line, group);
    line.push(b',');
    record.write_json_fields(line, bytes);
    line.extend_from_slice(b"}\n");
}

#[derive(Debug, PartialEq)]
pub enum Line {
    Reply {
        id: u64,
        verdict: Verdict,
        retires: bool,
    },
    /// It was meant as a reply, and is not one, for this reason.
    Broken(String),
    Log,
}

pub fn parse(line: &[u8]) -> Line {
    let Ok(fields) = serde_json::from_slice::<Map<String, Value>>(line) else { return Line::Log };
    // A log line such as {"retry":true} is not mistaken for a reply.
    let looks_like_id =
        |value: &Value| value.is_number() || value.as_str().is_some_and(|text| text.parse::<u64>().is_ok());
    let verbs = ["ack", "retry", "reject", "hold"].into_iter();
    let mut verbs = verbs.filter_map(|verb| {
        Some((verb, fields.get(verb).filter(|id| looks_like_id(id) || verb == "ack" && fields.len() == 1)?))
    });
    match (verbs.next(), verbs.next()) {
        (None, _) => Line::Log,
        (Some((verb, id)), None) => reply(verb, id, &fields).unwrap_or_else(Line::Broken),
        _ => Line::Broken("it gives two verdicts".into()),
    }
}

fn reply(verb: &str, id: &Value, fields: &Map<String, Value>) -> Result<Line, String> {
    let id = id.as_u64().ok_or("its verdict must give the record's id, as a number")?;
    let given = |name| fields.get(name).filter(|value| !value.is_null());
    let as_text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let error = given("error").map_or_else(|| format!("the worker said {verb}, and gave no error"), as_text);
    let verdict = match (verb, given("delay")) {
        ("ack", _) => Verdict::ack(),
        ("reject", _) => Verdict::reject(error),
        ("hold", _) => Verdict::hold(error),
        (_, None) => Verdict::retry(error),
        (_, Some(delay)) => {
            Verdict::retry_after(text::parse_duration(&as_text(delay)).map_err(|error| error.to_string())?, error)
        }
    };
    Ok(Line::Reply { id, verdict, retires: given("exit") == Some(&Value::Bool(true)) })
}

#[test]
fn only_a_whole_reply_is_a_verdict() {
    let reply = |verdict, retires| Line::Reply { id: 7, verdict, retires };
    let five_seconds = std::time::Duration::from_secs(5);
    for (line, expected) in [
        (r#" {"ack": 7, "exit": true}"#, reply(Verdict::ack(), true)),
        (r#"{"retry":7,"error":"down","delay":"5s"}"#, reply(Verdict::retry_after(five_seconds, "down"), false)),
        (r#"{"reject":7,"error":{"code":3}}"#, reply(Verdict::reject(r#"{"code":3}"#), false)),
        (r#"{"hold":7,"ack":null,"error":"who?"}"#, reply(Verdict::hold("who?"), false)),
        (r#"about to say {"ack":7}"#, Line::Log),
        (r#"{"level":"warn","retry":true}"#, Line::Log),
        ("7", Line::Log),
    ] {
        assert_eq!(parse(line.as_bytes()), expected, "{line}");
    }
    for line in [r#"{"ack":"7"}"#, r#"{"ack":true}"#, r#"{"ack":7,"retry":7}"#, r#"{"retry":7,"delay":5}"#] {
        assert!(matches!(parse(line.as_bytes()), Line::Broken(_)), "{line}");
    }
}
