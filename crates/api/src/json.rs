//! This is the JSON of a record, which scripts and workers read. Fields may be added, but none is renamed or removed.

use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::RecordView;

/// How keys, values and header values are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BytesAs {
    /// As strings, unless they are not UTF-8.
    #[default]
    Auto,
    Base64,
}

/// JSON allows these in a string, but some readers take them for the end of a line.
const LINE_ENDS: [(char, &str); 3] = [('\u{85}', r"\u0085"), ('\u{2028}', r"\u2028"), ('\u{2029}', r"\u2029")];

pub fn write_string(out: &mut Vec<u8>, text: &str) {
    if text.is_ascii() || !LINE_ENDS.iter().any(|(end, _)| text.contains(*end)) {
        return serde_json::to_writer(out, text).expect("writing to memory cannot fail");
    }
    let json = serde_json::Value::from(text).to_string();
    out.extend_from_slice(LINE_ENDS.iter().fold(json, |json, (end, escape)| json.replace(*end, escape)).as_bytes());
}

/// Writes a key, a value or a header's value, which may be null.
pub fn write_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>, style: BytesAs) {
    match bytes.map(|bytes| (bytes, str::from_utf8(bytes), style)) {
        None => out.extend_from_slice(b"null"),
        Some((_, Ok(text), BytesAs::Auto)) => write_string(out, text),
        Some((bytes, ..)) => drop(write!(out, r#"{{"base64":"{}"}}"#, BASE64_STANDARD.encode(bytes))),
    }
}

/// Writes a record's fields without the braces, so that a caller can add its own.
pub fn write_record_fields(out: &mut Vec<u8>, stream: &str, partition: u32, record: RecordView<'_>, style: BytesAs) {
    out.extend_from_slice(br#""stream":"#);
    write_string(out, stream);
    let (offset, timestamp) = (record.offset, record.timestamp.unwrap_or(0));
    let _ = write!(out, r#","partition":{partition},"offset":{offset},"timestamp":{timestamp},"key":"#);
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

/// Makes valid the JSON that common programs write and strict readers refuse. Python's `NaN`, `Infinity` and `-Infinity`
/// become strings, and the half of a surrogate pair that JavaScript leaves when it cuts a string becomes U+FFFD.
///
/// It gives `None` if the text has neither.
pub fn make_valid(text: &str) -> Option<String> {
    let code_unit = |escape: &str| u16::from_str_radix(escape.strip_prefix(r"\u")?.get(..4)?, 16).ok();
    let (mut valid, mut rest, mut is_in_string) = (String::new(), text, false);
    while let Some(first) = rest.chars().next() {
        let non_finite =
            ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !is_in_string && rest.starts_with(word));
        let (length, replacement) = match (non_finite, code_unit(rest)) {
            (Some(word), _) => (word.len(), Some(format!("\"{word}\""))),
            (_, Some(0xd800..=0xdbff)) if matches!(code_unit(&rest[6..]), Some(0xdc00..=0xdfff)) => (12, None),
            (_, Some(0xd800..=0xdfff)) => (6, Some(r"\ufffd".into())),
            _ if first == '\\' => (1 + rest[1..].chars().next().map_or(0, char::len_utf8), None),
            _ => (first.len_utf8(), None),
        };
        is_in_string ^= first == '"';
        valid.push_str(replacement.as_deref().unwrap_or(&rest[..length]));
        rest = &rest[length..];
    }
    (valid != text).then_some(valid)
}

#[test]
fn json_as_python_and_javascript_write_it_is_made_valid() {
    let made = make_valid(r#"{"a":[NaN,-Infinity],"NaN \" NaN":"\ud83d\ude00 \ud83d \ude00 \\ud83d"}"#);
    assert_eq!(made.unwrap(), r#"{"a":["NaN","-Infinity"],"NaN \" NaN":"\ud83d\ude00 \ufffd \ufffd \\ud83d"}"#);
    assert_eq!([make_valid(r#"{"a":"NaN"}"#), make_valid("\\")], [None, None]);
}
