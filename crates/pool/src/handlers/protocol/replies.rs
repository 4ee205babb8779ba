//! Decides whether a line that a worker printed is a reply, and parses it if so.
//!
//! Workers print their logs to the same standard output as their replies, so the parser must tell three things apart: a
//! reply, a line of the log that only looks like a reply, and a faulty reply, which must fail at once with a clear
//! error. The best evidence is whether the line names an *awaited* id, which is that of an unanswered request.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Once;

use serde_json::value::RawValue;
use weirgate_api::text;
use weirgate_client::Verdict;

/// A reply has exactly one of these fields, and its value is the request's id.
const VERBS: [&str; 4] = ["ack", "retry", "reject", "hold"];
/// A reply may have any of these fields too.
const OPTIONAL_FIELDS: [&str; 5] = ["error", "delay", "exit", "output", "records"];
/// At most this many opening braces are tried as the start of a reply that follows other text. Each try is a parse.
const MAX_REPLY_STARTS: usize = 16;
/// A reply that follows one of these characters is only being quoted.
const QUOTATION_SEPARATORS: [char; 5] = [' ', '\t', ':', '=', '>'];
/// A warning shows at most this much of an unknown field's name.
const LOGGED_NAME_BYTES: usize = 60;

/// The fields of a JSON object, with their values unparsed.
type Fields<'a> = HashMap<String, &'a RawValue>;

/// The meaning of one line that a worker printed.
#[derive(Debug, PartialEq)]
pub enum WorkerLine {
    /// The line is only part of the worker's log.
    Log,
    /// The line is `{"ready":true}`, by which the worker says that it has finished starting.
    Ready,
    Reply(ParsedReply),
    /// The line has words, a separator, and then a reply. Most likely the worker is logging what it is about to say.
    Quotation {
        request_id: u64,
    },
}

/// A reply as the worker printed it, before it has been matched to a request.
#[derive(Debug, PartialEq)]
pub struct ParsedReply {
    pub id: u64,
    pub verdict: Verdict,
    pub output_json: Option<OutputJson>,
    /// Whether the reply has `"exit":true`.
    pub asks_to_exit: bool,
    /// Whether the reply directly follows other text, which the worker printed without a newline.
    pub follows_text: bool,
}

/// The JSON of the field in which an ack gives its outputs. It is kept as it was written, so that no number is rounded.
#[derive(Debug, PartialEq)]
pub enum OutputJson {
    /// This is the field `output`, which gives only values.
    Values(String),
    /// This is the field `records`, which gives whole records.
    Records(String),
}

/// Parses one line of a worker's standard output. `is_awaited` must return true for the ids of unanswered requests.
///
/// An error says what is wrong with a line that was meant as a reply.
pub fn parse_line(line: &[u8], is_awaited: impl Fn(u64) -> bool) -> Result<WorkerLine, String> {
    if let Some(id) = parse_plain_ack(line) {
        let ack =
            ParsedReply { id, verdict: Verdict::ack(), output_json: None, asks_to_exit: false, follows_text: false };
        return Ok(WorkerLine::Reply(ack));
    }
    let text = String::from_utf8_lossy(line);
    // Some runtimes begin their output with a byte-order mark.
    let json = text.trim_start_matches('\u{feff}').trim_start();
    let parsed = match serde_json::from_str::<Fields<'_>>(json) {
        Ok(fields) => parse_object(&fields, &is_awaited)?,
        Err(json_error) => parse_other_text(json, &json_error, &is_awaited)?,
    };
    // Bytes that are not UTF-8 have been replaced. That is harmless in an error's text, but would corrupt an output.
    let had_invalid_utf8 = matches!(text, Cow::Owned(_));
    if had_invalid_utf8
        && let WorkerLine::Reply(ParsedReply { output_json: Some(output), .. }) = &parsed
        && let OutputJson::Values(json) | OutputJson::Records(json) = output
        && json.contains(char::REPLACEMENT_CHARACTER)
    {
        return Err(r#"its output is not UTF-8; give other bytes as {"base64":"..."}"#.into());
    }
    Ok(parsed)
}

/// Returns the id in a line such as `{"ack":17}`. This fast path spares the commonest reply the JSON parser.
fn parse_plain_ack(line: &[u8]) -> Option<u64> {
    let id = line.strip_prefix(br#"{"ack":"#)?.strip_suffix(b"}")?;
    str::from_utf8(id).ok()?.trim_start().parse().ok()
}

/// Parses a line that is not a JSON object, but may still hold a verdict on an awaited id.
///
/// Text that a worker prints with no newline runs into its next reply, so the line may end in a valid reply. If it does
/// not, and yet begins like an object, it is a faulty reply, and the error quotes `json_error`.
fn parse_other_text(
    line: &str,
    json_error: &serde_json::Error,
    is_awaited: &impl Fn(u64) -> bool,
) -> Result<WorkerLine, String> {
    let Some(verb_at) = find_verb_with_awaited_id(line, is_awaited) else { return Ok(WorkerLine::Log) };
    for (brace_at, _) in line[..verb_at].match_indices('{').take(MAX_REPLY_STARTS) {
        let (text_before, rest) = line.split_at(brace_at);
        let Ok(fields) = serde_json::from_str::<Fields<'_>>(rest) else { continue };
        let WorkerLine::Reply(reply) = parse_object(&fields, is_awaited)? else { return Ok(WorkerLine::Log) };
        if text_before.ends_with(QUOTATION_SEPARATORS) {
            return Ok(WorkerLine::Quotation { request_id: reply.id });
        }
        return Ok(WorkerLine::Reply(ParsedReply { follows_text: true, ..reply }));
    }
    if line.starts_with('{') { Err(format!("it is not JSON: {json_error}")) } else { Ok(WorkerLine::Log) }
}

/// Looks for text such as `ack":17` or `ack': 17` whose id is awaited, and returns the position of its verb.
fn find_verb_with_awaited_id(line: &str, is_awaited: &impl Fn(u64) -> bool) -> Option<usize> {
    for verb in VERBS {
        for (verb_at, _) in line.match_indices(verb) {
            if parse_id_after_verb(&line[verb_at + verb.len()..]).is_some_and(is_awaited) {
                return Some(verb_at);
            }
        }
    }
    None
}

/// Returns the number in text that begins with a closing quote, a colon and digits, such as `": 17}`.
fn parse_id_after_verb(text: &str) -> Option<u64> {
    let after_quote = text.strip_prefix(['"', '\''])?.trim_start();
    let after_colon = after_quote.strip_prefix(':')?.trim_start();
    let digits = after_colon.split(|letter: char| !letter.is_ascii_digit()).next()?;
    digits.parse().ok()
}

/// Parses a line that is a JSON object, which may be a reply or a line of a structured log.
fn parse_object(fields: &Fields<'_>, is_awaited: &impl Fn(u64) -> bool) -> Result<WorkerLine, String> {
    if fields.len() == 1 && field(fields, "ready") == Some("true") {
        return Ok(WorkerLine::Ready);
    }
    if let Some(name) = fields.keys().find(|name| is_misspelt_verb(name) && holds_awaited_id(fields, name, is_awaited))
    {
        return Err(format!("{name} is no verdict; say ack, retry, reject or hold"));
    }

    let mut verbs = VERBS.into_iter().filter(|verb| is_meant_as_verdict(fields, verb, is_awaited));
    let Some(verb) = verbs.next() else { return Ok(WorkerLine::Log) };
    if verbs.next().is_some() {
        return Err("it gives two verdicts".into());
    }
    let id = parse_id(fields, verb).ok_or("its verdict must give the record's id, as a whole number")?;
    if let Some(name) = find_unknown_field(fields) {
        warn_of_unknown_field(name);
    }
    let verdict = parse_verdict(fields, verb)?;
    let output_json = if verb == "ack" { find_output_json(fields)? } else { None };
    let asks_to_exit = field(fields, "exit") == Some("true");
    Ok(WorkerLine::Reply(ParsedReply { id, verdict, output_json, asks_to_exit, follows_text: false }))
}

/// Returns the field that has an ack's outputs, if there is one. Fails if there are two, whose order would be a guess.
fn find_output_json(fields: &Fields<'_>) -> Result<Option<OutputJson>, String> {
    match (field(fields, "output"), field(fields, "records")) {
        (Some(_), Some(_)) => Err("it has both output and records; give only one of them".into()),
        (Some(json), None) => Ok(Some(OutputJson::Values(json.into()))),
        (None, Some(json)) => Ok(Some(OutputJson::Records(json.into()))),
        (None, None) => Ok(None),
    }
}

/// Returns the JSON of a field's value, or `None` if the field is missing or null.
fn field<'a>(fields: &Fields<'a>, name: &str) -> Option<&'a str> {
    let value: &'a RawValue = fields.get(name).copied()?;
    let json = value.get();
    (json != "null").then_some(json)
}

/// Returns a field's value if it is a whole number.
fn parse_id(fields: &Fields<'_>, name: &str) -> Option<u64> {
    field(fields, name)?.parse().ok()
}

fn holds_awaited_id(fields: &Fields<'_>, name: &str, is_awaited: &impl Fn(u64) -> bool) -> bool {
    parse_id(fields, name).is_some_and(is_awaited)
}

/// Returns true for `nack`, and for a verb that is not all in lower case.
fn is_misspelt_verb(name: &str) -> bool {
    let resembles_verb = name.eq_ignore_ascii_case("nack") || VERBS.iter().any(|verb| verb.eq_ignore_ascii_case(name));
    resembles_verb && !VERBS.contains(&name)
}

/// Returns the name of some field that no reply has, and that is not null.
fn find_unknown_field<'a>(fields: &'a Fields<'_>) -> Option<&'a str> {
    let is_known = |name: &str| VERBS.contains(&name) || OPTIONAL_FIELDS.contains(&name);
    fields.keys().map(String::as_str).find(|name| !is_known(name) && field(fields, name).is_some())
}

/// Returns true if the object has the field `verb`, and the worker seems to mean it as a verdict, even a faulty one.
fn is_meant_as_verdict(fields: &Fields<'_>, verb: &str, is_awaited: &impl Fn(u64) -> bool) -> bool {
    let Some(value) = field(fields, verb) else { return false };
    if let Ok(number) = value.trim_matches('"').parse::<f64>() {
        // A log line such as {"level":"info","retry":0} is no verdict. A bare {"ack":0} is one, with a wrong id.
        // A log line such as {"reject":3,"records":100} only counts records.
        let counts_records = field(fields, "records").is_some_and(|json| !json.starts_with('['));
        return is_awaited(number as u64) || (find_unknown_field(fields).is_none() && !counts_records);
    }
    // The value is no number, so only two well-known mistakes count: {"id":17,"ack":true} and {"ack":true}.
    let is_flag_beside_id = value != "false" && fields.len() == 2 && holds_awaited_id(fields, "id", is_awaited);
    let is_lone_ack = verb == "ack" && fields.len() == 1;
    is_flag_beside_id || is_lone_ack
}

/// Warns that a field of a reply is ignored. Only the process's first call does so, since every reply may have it.
fn warn_of_unknown_field(name: &str) {
    static ONCE: Once = Once::new();
    let name = text::cut(name, LOGGED_NAME_BYTES);
    ONCE.call_once(|| {
        tracing::warn!("a reply's field {name:?} is ignored; only error, delay, exit, output and records count");
    });
}

/// Builds the verdict that `verb` names, with the reply's `error` and `delay`. Fails if a retry's delay is invalid.
fn parse_verdict(fields: &Fields<'_>, verb: &str) -> Result<Verdict, String> {
    if verb == "ack" {
        return Ok(Verdict::ack());
    }
    let error = match field(fields, "error") {
        Some(json) => json_to_text(json),
        None => format!("the worker said {verb}, and gave no error"),
    };
    Ok(match (verb, field(fields, "delay")) {
        ("reject", _) => Verdict::reject(error),
        ("hold", _) => Verdict::hold(error),
        (_, None) => Verdict::retry(error),
        (_, Some(delay)) => {
            let delay = text::parse_duration(&json_to_text(delay)).map_err(|cause| cause.to_string())?;
            Verdict::retry_after(delay, error)
        }
    })
}

/// Returns the text of a JSON string, or any other JSON as it was written.
fn json_to_text(json: &str) -> String {
    serde_json::from_str::<String>(json).unwrap_or_else(|_| json.into())
}
