//! The lines that a long-lived worker reads and writes.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::value::RawValue;
use weirgate_api::json::{BytesAs, write_string};
use weirgate_api::text;
use weirgate_client::{Record, Verdict};

use super::{Output, Request};

pub fn write_request(line: &mut Vec<u8>, Request { id, pipeline, records }: &Request, bytes: BytesAs) {
    let write_fields = |line: &mut Vec<u8>, record: &Record| {
        let _ = write!(line, r#""attempt":{},"group":"#, record.attempt());
        write_string(line, &pipeline.group);
        line.extend_from_slice(if record.is_redriven() { br#","redriven":true,"# } else { b"," });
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

/// Ids count up from somewhere after this. So a small number in a line of a worker's log is not taken for one.
pub const LEAST_ID: u64 = 1_000_000_000;

const VERBS: [&str; 4] = ["ack", "retry", "reject", "hold"];
const OTHER_FIELDS: [&str; 4] = ["error", "delay", "exit", "output"];

type Fields<'a> = HashMap<String, &'a RawValue>;

/// This is what one line from a worker means.
#[derive(Debug, PartialEq)]
pub enum Line {
    Log,
    /// It has finished starting.
    Ready,
    Reply(Heard),
    /// It ends in a reply to this id, after words. Most likely the worker logs what it is about to say.
    Quotation(u64),
}

#[derive(Debug, PartialEq)]
pub struct Heard {
    pub id: u64,
    pub verdict: Verdict,
    /// As JSON.
    pub output: Option<String>,
    pub retires: bool,
    /// Text that had no newline ran into it.
    pub follows_text: bool,
}

/// The error says why a line that was meant as a reply is not one.
pub fn parse(line: &[u8], is_awaited: impl Fn(u64) -> bool) -> Result<Line, String> {
    let plain_ack = line.strip_prefix(br#"{"ack":"#).and_then(|rest| str::from_utf8(rest.strip_suffix(b"}")?).ok());
    if let Some(id) = plain_ack.and_then(|id| id.trim_start().parse().ok()) {
        return Ok(Line::Reply(Heard {
            id,
            verdict: Verdict::ack(),
            output: None,
            retires: false,
            follows_text: false,
        }));
    }
    let text = String::from_utf8_lossy(line);
    let json = text.trim_start_matches('\u{feff}').trim_start();
    let heard = match serde_json::from_str::<Fields<'_>>(json) {
        Ok(fields) => parse_fields(&fields, &is_awaited)?,
        Err(cause) => parse_damaged(json, &cause, &is_awaited)?,
    };
    let was_replaced = |output: &str| matches!(text, Cow::Owned(_)) && output.contains(char::REPLACEMENT_CHARACTER);
    match &heard {
        Line::Reply(Heard { output: Some(output), .. }) if was_replaced(output) => {
            Err(r#"its output is not UTF-8; give other bytes as {"base64":"..."}"#.into())
        }
        _ => Ok(heard),
    }
}

/// Looks in a line that is not a JSON object for a verdict on an awaited id.
fn parse_damaged(line: &str, cause: &serde_json::Error, is_awaited: &impl Fn(u64) -> bool) -> Result<Line, String> {
    let gives_verdict = |(at, verb): (usize, &str)| {
        let rest = line[at + verb.len()..].strip_prefix(['"', '\''])?.trim_start().strip_prefix(':')?.trim_start();
        let id = rest.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()?;
        is_awaited(id).then_some(at)
    };
    let Some(verdict_at) = VERBS.iter().flat_map(|verb| line.match_indices(verb)).find_map(gives_verdict) else {
        return Ok(Line::Log);
    };
    // Text that was printed with no newline runs into the reply.
    let starts = line[..verdict_at].match_indices('{').map(|(at, _)| at).take(16);
    match starts.filter_map(|at| Some((&line[..at], serde_json::from_str::<Fields<'_>>(&line[at..]).ok()?))).next() {
        Some((before, fields)) => match parse_fields(&fields, is_awaited)? {
            Line::Reply(heard) if before.ends_with([' ', '\t', ':', '=', '>']) => Ok(Line::Quotation(heard.id)),
            Line::Reply(heard) => Ok(Line::Reply(Heard { follows_text: true, ..heard })),
            _ => Ok(Line::Log),
        },
        None if line.starts_with('{') => Err(format!("it is not JSON: {cause}")),
        None => Ok(Line::Log),
    }
}

fn parse_fields(fields: &Fields<'_>, is_awaited: &impl Fn(u64) -> bool) -> Result<Line, String> {
    let given = |name: &str| fields.get(name).map(|value| value.get()).filter(|value| *value != "null");
    if fields.len() == 1 && given("ready") == Some("true") {
        return Ok(Line::Ready);
    }
    let is_misspelt = |name: &str| {
        !VERBS.contains(&name) && VERBS.iter().chain(&["nack"]).any(|verb| verb.eq_ignore_ascii_case(name))
    };
    if let Some(name) = fields
        .keys()
        .find(|name| is_misspelt(name) && given(name).and_then(|id| id.parse().ok()).is_some_and(is_awaited))
    {
        return Err(format!("{name} is no verdict; say ack, retry, reject or hold"));
    }
    let unknown = fields.keys().find(|name| {
        !VERBS.contains(&name.as_str()) && !OTHER_FIELDS.contains(&name.as_str()) && given(name).is_some()
    });
    let has_awaited_id = given("id").and_then(|id| id.parse().ok()).is_some_and(is_awaited) && fields.len() == 2;
    // A log line such as {"level":"info","retry":0} is no verdict. A bare {"ack":0} is a wrong one.
    let is_verdict = |verb: &str, value: &str| match value.trim_matches('"').parse::<f64>() {
        Ok(id) if is_awaited(id as u64) => true,
        Ok(_) => unknown.is_none(),
        Err(_) => value != "false" && has_awaited_id || verb == "ack" && fields.len() == 1,
    };
    let mut verdicts =
        VERBS.into_iter().filter_map(|verb| Some((verb, given(verb).filter(|id| is_verdict(verb, id))?)));
    let Some((verb, id)) = verdicts.next() else { return Ok(Line::Log) };
    if verdicts.next().is_some() {
        return Err("it gives two verdicts".into());
    }
    let id = id.parse().map_err(|_| "its verdict must give the record's id, as a whole number")?;
    if let Some(name) = unknown {
        static ONCE: std::sync::Once = std::sync::Once::new();
        let name = text::cut(name, 60);
        ONCE.call_once(|| {
            tracing::warn!("a reply's field {name:?} is ignored; those that count are error, delay, exit and output")
        });
    }
    let as_text = |json: &str| serde_json::from_str::<String>(json).unwrap_or_else(|_| json.into());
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
    // As it was written, so that no number is rounded.
    let output = given("output").filter(|_| verb == "ack").map(String::from);
    Ok(Line::Reply(Heard { id, verdict, output, retires: given("exit") == Some("true"), follows_text: false }))
}

/// A reply's output. For a batch, a list has one for each record.
pub fn outputs(json: &str, batch: Option<usize>, as_lines: bool) -> Result<Vec<Output>, String> {
    let output = |of, json: &str| {
        let wrapped = serde_json::from_str::<HashMap<String, String>>(json).ok().filter(|fields| fields.len() == 1);
        let mut value = match wrapped.as_ref().and_then(|fields| fields.get("base64")) {
            Some(encoded) => BASE64_STANDARD.decode(encoded).map_err(|_| "its output is not base64")?,
            None if json.starts_with('"') => {
                let text = serde_json::from_str::<String>(json);
                text.map_err(|_| "its output has half of a surrogate pair, as a string that was cut in an emoji has")?
                    .into_bytes()
            }
            None => json.into(),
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

#[cfg(test)]
fn hear(line: impl AsRef<[u8]>) -> Result<Line, String> {
    parse(line.as_ref(), |id| id == 7)
}

#[test]
fn a_reply_is_taken_where_its_meaning_is_plain() {
    let heard = |verdict| Heard { id: 7, verdict, output: None, retires: false, follows_text: false };
    let five_seconds = std::time::Duration::from_secs(5);
    for (line, expected) in [
        (&br#"{"ack": 7}"#[..], heard(Verdict::ack())),
        (br#" {"ack": 7, "exit": true}"#, Heard { retires: true, ..heard(Verdict::ack()) }),
        (br#"{"retry":7,"error":"down","delay":"5s"}"#, heard(Verdict::retry_after(five_seconds, "down"))),
        (br#"{"reject":7,"error":{"code":3},"output":"x"}"#, heard(Verdict::reject(r#"{"code":3}"#))),
        (br#"{"hold":7,"ack":null,"error":"who?"}"#, heard(Verdict::hold("who?"))),
        (br#"{"ack":7,"retry":2,"took":0.1}"#, heard(Verdict::ack())),
        (b"\xef\xbb\xbf{\"ack\":7}", heard(Verdict::ack())),
        (br#"saving {a}...{"ack":7}"#, Heard { follows_text: true, ..heard(Verdict::ack()) }),
        (br#"{"reject":7,"error":"cut \ud83d"}"#, heard(Verdict::reject(r#""cut \ud83d""#))),
        (b"{\"reject\":7,\"error\":\"caf\xe9\"}", heard(Verdict::reject("caf\u{fffd}"))),
    ] {
        assert_eq!(hear(line), Ok(Line::Reply(expected)), "{}", line.escape_ascii());
    }
    assert_eq!(hear(r#"about to say {"ack":7}"#), Ok(Line::Quotation(7)));
    assert!(
        matches!(hear(r#"{"reject":0,"error":"x"}"#), Ok(Line::Reply(Heard { id: 0, .. }))),
        "its id is then found wrong"
    );
    assert_eq!(hear(r#"{"ready": true}"#), Ok(Line::Ready));
}

#[test]
fn a_line_of_the_log_is_no_verdict() {
    for line in [
        r#"will say {"ack":7} if this works"#,
        r#"last time I said {"ack":6}"#,
        r#"{"level":"warn","retry":true}"#,
        r#"{"level":"info","reject":1}"#,
        r#"{"level":"info","ready":true}"#,
        "7",
    ] {
        assert_eq!(hear(line), Ok(Line::Log), "{line}");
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
    ] {
        assert!(hear(line).is_err_and(|error| error.contains(cause)), "{}", line.escape_ascii());
    }
    assert!(outputs(r#""cut \ud83d""#, None, false).is_err_and(|error| error.contains("surrogate")));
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
