//! Writes a record as JSON, and fixes the invalid JSON that some programs write.
//!
//! Scripts and workers read a record's JSON, so fields may be added to it, but none may be renamed or removed.

use std::io::Write;
use std::ops::RangeInclusive;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::RecordView;

/// How keys, values and header values are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BytesAs {
    /// Bytes that are valid UTF-8 are written as a string, and any others as under `Base64`.
    #[default]
    Auto,
    /// All bytes are written as `{"base64":"..."}`.
    Base64,
}

/// JSON allows these characters in a string, but some readers take them for the end of a line. So each is written as
/// the escape beside it.
const LINE_ENDS: [(char, &str); 3] = [('\u{85}', r"\u0085"), ('\u{2028}', r"\u2028"), ('\u{2029}', r"\u2029")];
/// Python writes these words for numbers that JSON does not have.
const NON_FINITE_NUMBERS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
/// The length of an escape such as `\ud83d`.
const UNICODE_ESCAPE_BYTES: usize = 6;
/// In UTF-16, a high surrogate and then a low surrogate make one character. Neither is valid alone.
const HIGH_SURROGATES: RangeInclusive<u16> = 0xd800..=0xdbff;
const LOW_SURROGATES: RangeInclusive<u16> = 0xdc00..=0xdfff;
const CANNOT_FAIL: &str = "writing to memory cannot fail";

/// Writes `text` as a JSON string that every reader takes for one line.
pub fn write_string(out: &mut Vec<u8>, text: &str) {
    let has_line_end = !text.is_ascii() && LINE_ENDS.iter().any(|(line_end, _)| text.contains(*line_end));
    if !has_line_end {
        serde_json::to_writer(out, text).expect(CANNOT_FAIL);
        return;
    }
    let mut json = serde_json::Value::from(text).to_string();
    for (line_end, escape) in LINE_ENDS {
        json = json.replace(line_end, escape);
    }
    out.extend_from_slice(json.as_bytes());
}

/// Writes a key, a value or a header's value. `None` is written as `null`.
pub fn write_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>, style: BytesAs) {
    let Some(bytes) = bytes else {
        out.extend_from_slice(b"null");
        return;
    };
    if style == BytesAs::Auto
        && let Ok(text) = str::from_utf8(bytes)
    {
        write_string(out, text);
    } else {
        write!(out, r#"{{"base64":"{}"}}"#, BASE64_STANDARD.encode(bytes)).expect(CANNOT_FAIL);
    }
}

/// Writes a record's fields without the braces, so that a caller can add its own.
pub fn write_record_fields(out: &mut Vec<u8>, stream: &str, partition: u32, record: RecordView<'_>, style: BytesAs) {
    out.extend_from_slice(br#""stream":"#);
    write_string(out, stream);
    let offset = record.offset;
    let timestamp = record.timestamp.unwrap_or(0);
    write!(out, r#","partition":{partition},"offset":{offset},"timestamp":{timestamp},"key":"#).expect(CANNOT_FAIL);
    write_bytes(out, record.key, style);
    out.extend_from_slice(br#","headers":["#);
    for (index, (name, value)) in record.headers().enumerate() {
        out.extend_from_slice(if index == 0 { b"[" } else { b",[" });
        write_string(out, name);
        out.push(b',');
        write_bytes(out, value, style);
        out.push(b']');
    }
    out.extend_from_slice(br#"],"value":"#);
    write_bytes(out, record.value, style);
}

/// Fixes two faults in JSON that common programs write and strict readers refuse. Returns `None` if `text` has neither.
///
/// - Python's `NaN`, `Infinity` and `-Infinity` become strings.
/// - Half of a surrogate pair, which JavaScript leaves when it cuts a string short, becomes U+FFFD.
pub fn make_valid(text: &str) -> Option<String> {
    let mut valid = String::new();
    let mut rest = text;
    let mut is_in_string = false;
    while let Some(first) = rest.chars().next() {
        let consumed_bytes = if !is_in_string && let Some(word) = leading_non_finite_number(rest) {
            valid.push('"');
            valid.push_str(word);
            valid.push('"');
            word.len()
        } else if starts_with_surrogate_pair(rest) {
            valid.push_str(&rest[..2 * UNICODE_ESCAPE_BYTES]);
            2 * UNICODE_ESCAPE_BYTES
        } else if starts_with_escape_in(rest, HIGH_SURROGATES) || starts_with_escape_in(rest, LOW_SURROGATES) {
            valid.push_str(r"\ufffd");
            UNICODE_ESCAPE_BYTES
        } else if first == '\\' {
            // The escaped character is copied along, so that it can neither end the string nor start another escape.
            let len = 1 + rest[1..].chars().next().map_or(0, char::len_utf8);
            valid.push_str(&rest[..len]);
            len
        } else {
            if first == '"' {
                is_in_string = !is_in_string;
            }
            valid.push(first);
            first.len_utf8()
        };
        rest = &rest[consumed_bytes..];
    }
    (valid != text).then_some(valid)
}

/// Returns the one of [`NON_FINITE_NUMBERS`] with which `text` starts, if any.
fn leading_non_finite_number(text: &str) -> Option<&'static str> {
    NON_FINITE_NUMBERS.into_iter().find(|word| text.starts_with(*word))
}

fn starts_with_surrogate_pair(text: &str) -> bool {
    starts_with_escape_in(text, HIGH_SURROGATES) && starts_with_escape_in(&text[UNICODE_ESCAPE_BYTES..], LOW_SURROGATES)
}

/// Returns true if `text` starts with a `\uXXXX` escape of one of `code_units`.
fn starts_with_escape_in(text: &str, code_units: RangeInclusive<u16>) -> bool {
    let Some(digits) = text.strip_prefix(r"\u").and_then(|rest| rest.get(..4)) else { return false };
    u16::from_str_radix(digits, 16).is_ok_and(|code_unit| code_units.contains(&code_unit))
}

#[test]
fn json_as_python_and_javascript_write_it_is_made_valid() {
    let made = make_valid(r#"{"a":[NaN,-Infinity],"NaN \" NaN":"\ud83d\ude00 \ud83d \ude00 \\ud83d"}"#);
    assert_eq!(made.unwrap(), r#"{"a":["NaN","-Infinity"],"NaN \" NaN":"\ud83d\ude00 \ufffd \ufffd \\ud83d"}"#);
    assert_eq!([make_valid(r#"{"a":"NaN"}"#), make_valid("\\")], [None, None]);
}
