//! The lines that a long-lived worker reads and writes.

use std::collections::HashMap;
use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use weirgate_api::json::{BytesAs, write_string};
use weirgate_api::text;
use weirgate_client::{Record, Verdict};

use super::{Output, Request};

pub fn write_request(line: &mut Vec<u8>, Request { id, pipeline, records }: &Request, bytes: BytesAs) {
    let write_fields = |line: &mut Vec<u8>, record: &Record| {
        let _ = write!(line, r#""attempt":{},"group":"#, record.attempt());
        write_string(line, &pipeline.group);
        line.push(b',');
        record.write_json_fields(line, bytes);
    };
    let _ = write!(line, r#"{{"id":{id},"#);
    if pipeline.batch.is_none() {
        records.iter().for_each(|record| write_fields(line, record));
    } else {
        line.extend_from_slice(br#""records":["#);
        for (index, record) in records.iter().enumerate() {
            line.extend_from_slice(if index == 0 { b"{" } else { b",{" });
            write_fields(line, record);
            line.push(b'}');
        }
        line.push(b']');
    }
    line.extend_from_slice(b"}\n");
}

#[derive(Debug, PartialEq)]
pub struct Heard<'a> {
    pub id: u64,
    pub verdict: Verdict,
    /// As JSON.
    pub output: Option<&'a str>,
    pub retires: bool,
}

/// `None` for a line of the worker's log. An error if it was meant as a reply, and is not one.
pub fn parse(line: &[u8]) -> Result<Option<Heard<'_>>, String> {
    let plain_ack = line.strip_prefix(br#"{"ack":"#).and_then(|rest| str::from_utf8(rest.strip_suffix(b"}")?).ok());
    if let Some(id) = plain_ack.and_then(|id| id.trim_start().parse().ok()) {
        return Ok(Some(Heard { id, verdict: Verdict::ack(), output: None, retires: false }));
    }
    let Ok(fields) = serde_json::from_slice::<Map<String, Value>>(line) else { return Ok(None) };
    // A log line such as {"retry":true} is not mistaken for a reply.
    let looks_like_id =
        |value: &Value| value.is_number() || value.as_str().is_some_and(|text| text.parse::<u64>().is_ok());
    let verbs = ["ack", "retry", "reject", "hold"].into_iter();
    let mut verbs = verbs.filter_map(|verb| {
        Some((verb, fields.get(verb).filter(|id| looks_like_id(id) || verb == "ack" && fields.len() == 1)?))
    });
    match (verbs.next(), verbs.next()) {
        (None, _) => Ok(None),
        (Some((verb, id)), None) => reply(line, verb, id, &fields).map(Some),
        _ => Err("it gives two verdicts".into()),
    }
}

fn reply<'a>(line: &'a [u8], verb: &str, id: &Value, fields: &Map<String, Value>) -> Result<Heard<'a>, String> {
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
    let is_known = |name: &&String| [verb, "error", "delay", "exit", "output"].contains(&name.as_str());
    if let Some((name, _)) = fields.iter().find(|(name, value)| !is_known(name) && !value.is_null()) {
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| {
            tracing::warn!(
                "a reply's field {:?} is ignored; those that count are error, delay, exit and output",
                text::cut(name, 60)
            )
        });
    }
    // As it was written, so that no number is rounded.
    let as_written = |_| Some(serde_json::from_slice::<HashMap<String, &RawValue>>(line).ok()?.get("output")?.get());
    let output = given("output").filter(|_| verb == "ack").and_then(as_written);
    Ok(Heard { id, verdict, output, retires: given("exit") == Some(&Value::Bool(true)) })
}

/// A reply's output. For a batch, a list has one for each record.
pub fn outputs(json: &str, batch: Option<usize>, as_lines: bool) -> Result<Vec<Output>, String> {
    let output = |of, json: &str| {
        let wrapped = serde_json::from_str::<HashMap<String, String>>(json).ok().filter(|fields| fields.len() == 1);
        let mut value = match wrapped.as_ref().and_then(|fields| fields.get("base64")) {
            Some(encoded) => BASE64_STANDARD.decode(encoded).map_err(|_| "its output is not base64")?,
            None => serde_json::from_str::<String>(json).unwrap_or_else(|_| json.into()).into_bytes(),
        };
        value.extend(as_lines.then_some(b'\n'));
        Ok(Output { of, value: value.into() })
    };
    match batch.and_then(|len| Some((len, serde_json::from_str::<Vec<Option<&RawValue>>>(json).ok()?))) {
        None => Ok(vec![output(None, json)?]),
        Some((len, list)) if list.len() != len => {
            Err(format!("its list of outputs must have one, or null, for each of the {len} records"))
        }
        Some((_, list)) => {
            list.iter().enumerate().filter_map(|(of, json)| Some(output(Some(of), (*json)?.get()))).collect()
        }
    }
}

#[test]
fn only_a_whole_reply_is_a_verdict() {
    let reply = |verdict, retires| Some(Heard { id: 7, verdict, output: None, retires });
    let five_seconds = std::time::Duration::from_secs(5);
    for (line, expected) in [
        (r#"{"ack": 7}"#, reply(Verdict::ack(), false)),
        (r#" {"ack": 7, "exit": true}"#, reply(Verdict::ack(), true)),
        (r#"{"retry":7,"error":"down","delay":"5s"}"#, reply(Verdict::retry_after(five_seconds, "down"), false)),
        (r#"{"reject":7,"error":{"code":3},"output":"x"}"#, reply(Verdict::reject(r#"{"code":3}"#), false)),
        (r#"{"hold":7,"ack":null,"error":"who?"}"#, reply(Verdict::hold("who?"), false)),
        (r#"about to say {"ack":7}"#, None),
        (r#"{"level":"warn","retry":true}"#, None),
        ("7", None),
    ] {
        assert_eq!(parse(line.as_bytes()), Ok(expected), "{line}");
    }
    for line in [r#"{"ack":"7"}"#, r#"{"ack":true}"#, r#"{"ack":7,"retry":7}"#, r#"{"retry":7,"delay":5}"#] {
        assert!(parse(line.as_bytes()).is_err(), "{line}");
    }
}

#[test]
fn outputs_keep_their_bytes() {
    let output = |of, value: &'static [u8]| Output { of, value: value.into() };
    let list = r#"["a\n",null,{"base64":"/w=="},{"n":1.10}]"#;
    let expected = vec![output(Some(0), b"a\n"), output(Some(2), b"\xff"), output(Some(3), br#"{"n":1.10}"#)];
    assert_eq!(outputs(list, Some(4), false), Ok(expected));
    assert_eq!(outputs(list, None, false), Ok(vec![output(None, list.as_bytes())]));
    assert!(outputs(list, Some(3), false).is_err());
}
