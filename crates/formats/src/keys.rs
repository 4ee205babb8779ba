//! Keys as text. One key has other bytes under another schema id, so keys are compared and shown by their text.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use weirgate_api::json::write_string;

use crate::connect::{self, Wrapper};
use crate::framing::{Frame, Side};
use crate::json;
use crate::tree::Field;
use crate::value::{Value, sorted_entries, write_object};

/// A key that is not text is written in base64, after this prefix.
pub const BASE64_PREFIX: &str = "base64:";

/// Returns the text of a key that is not decoded.
///
/// A key that is not UTF-8 is written in base64, after the prefix `base64:`. So is a key that itself begins with that
/// prefix, so that no two keys have the same text.
#[inline]
pub fn text_of_bytes(key: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(key) {
        Ok(text) if !text.starts_with(BASE64_PREFIX) => text.into(),
        _ => in_base64(key).into(),
    }
}

fn in_base64(key: &[u8]) -> String {
    format!("{BASE64_PREFIX}{}", BASE64_STANDARD.encode(key))
}

/// Returns a key that is not decoded in a form that a person can read and type again.
pub fn typeable(key: &[u8]) -> Cow<'_, str> {
    let text = text_of_bytes(unwrapped(key));
    if text.contains(weirgate_api::text::is_terminal_control) { in_base64(key).into() } else { text }
}

/// Returns the payload of a key that Kafka Connect has wrapped with its schema, and any other key as it is.
#[inline]
fn unwrapped(key: &[u8]) -> &[u8] {
    if connect::starts_like_wrapper(key)
        && let Some(wrapper) = Wrapper::of(key)
    {
        wrapper.payload.as_bytes()
    } else {
        key
    }
}

/// Returns a key without its frame or its wrapper. That needs no schema, and leaves the same bytes under two schemas,
/// unless they have other fields.
#[inline]
pub fn without_schema(key: &[u8]) -> &[u8] {
    Frame::of(Side::Key, key, None).map_or_else(|| unwrapped(key), |frame| frame.body)
}

/// Appends the text of a decoded key. Tables store this text and groups store its hash, so it must never change.
///
/// A single value is written with no quotes. A struct is JSON, with its fields sorted by name. It leaves out those that
/// are null, and those that Protobuf does not write when they are zero. So adding such a field to the schema
/// changes no key.
pub fn write_text(key: &Value<'_>, out: &mut Vec<u8>) {
    match key {
        Value::Struct(_, values) if values.len() == 1 => key.write_json(out),
        Value::Struct(record, values) => {
            let is_absent =
                |field: &Field, value: &Value<'_>| value.is_null() || (field.is_zero_if_unwritten && is_zero(value));
            let present = record.fields.iter().zip(values).filter(|(field, value)| !is_absent(field, value));
            let mut fields = Vec::from_iter(present.map(|(field, value)| (&*field.name, value)));
            if fields.is_empty() {
                fields.extend(record.names().zip(values).take(1));
            }
            write_object(out, sorted_entries(fields));
        }
        Value::Untyped(object) if object.starts_with('{') => match fields_of(object) {
            Some(fields) => write_fields(out, &fields),
            None => out.extend_from_slice(object.as_bytes()),
        },
        Value::Bytes(bytes) => out.extend_from_slice(text_of_bytes(bytes).as_bytes()),
        _ => out.extend_from_slice(text_of_bytes(key.to_plain_text().as_bytes()).as_bytes()),
    }
}

pub fn text_of(key: &Value<'_>) -> String {
    let mut out = Vec::new();
    write_text(key, &mut out);
    String::from_utf8(out).expect("only text is written")
}

/// Returns true for what Protobuf gives a field that is not written. An enum's first name is not known to be that.
fn is_zero(value: &Value<'_>) -> bool {
    is_zero_json(&value.to_json())
}

fn is_zero_json(json: &str) -> bool {
    matches!(json, "0" | "0.0" | "false" | r#""""# | "[]" | "{}")
}

/// The name and the JSON of each field of a key.
type Fields<'a> = Vec<(String, &'a str)>;

/// Returns the fields of a JSON object that are not null, sorted by name.
fn fields_of(object: &str) -> Option<Fields<'_>> {
    let mut fields = sorted_entries(json::parts_of(object).filter(|_| object.starts_with('{'))?);
    fields.retain(|(_, raw)| *raw != "null");
    Some(fields)
}

fn write_fields(out: &mut Vec<u8>, fields: &Fields<'_>) {
    let values = Vec::from_iter(fields.iter().map(|(_, raw)| Value::Untyped(raw)));
    write_object(out, fields.iter().map(|(name, _)| &**name).zip(&values));
}

/// A key as a user has typed it: as it is, decoded, as the value of its only field, or as `base64:...`.
#[derive(Clone)]
pub struct TypedKey {
    typed: Vec<u8>,
    /// The bytes that it stands for, if it is in base64.
    exact: Option<Vec<u8>>,
}

impl TypedKey {
    pub fn new(typed: &[u8]) -> Self {
        let encoded = typed.strip_prefix(BASE64_PREFIX.as_bytes());
        Self { typed: typed.into(), exact: encoded.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok()) }
    }

    /// Returns the bytes that the key stands for, if it is not in a decoded form.
    pub fn bytes(&self) -> &[u8] {
        self.exact.as_deref().unwrap_or(&self.typed)
    }

    /// Returns true if this names a key that has these bytes, which need no schema.
    #[inline]
    pub fn matches_bytes(&self, key: &[u8]) -> bool {
        if key == self.typed || self.exact.as_deref() == Some(key) {
            return true;
        }
        matches!(key.first(), Some(b'{' | b'"'))
            && str::from_utf8(unwrapped(key)).is_ok_and(|json| self.matches_json(json))
    }

    /// Returns true if this names a key that has been decoded.
    pub fn matches(&self, key: &Value<'_>) -> bool {
        let text = text_of(key);
        text.as_bytes() == self.typed || self.matches_json(&text) || self.matches_json(&key.to_json())
    }

    /// Returns true if this names a key whose JSON is `json`. The number 7 and the string "7" are not told apart.
    fn matches_json(&self, json: &str) -> bool {
        let Ok(typed) = str::from_utf8(&self.typed) else { return false };
        let is_same = |raw: &str, typed: &str| raw == typed || json::unquoted(raw) == typed;
        let Some(fields) = fields_of(json) else { return is_same(json, typed) };
        match (&fields[..], fields_of(typed)) {
            (_, Some(typed_fields)) => {
                let is_same_field = |((name, raw), (typed_name, typed)): (&(String, &str), &(String, &str))| {
                    name == typed_name && is_same(raw, &json::unquoted(typed))
                };
                fields.len() == typed_fields.len() && fields.iter().zip(&typed_fields).all(is_same_field)
            }
            ([(_, only)], None) => is_same(only, typed),
            _ => false,
        }
    }

    /// Returns the texts that this key may have among keys whose text is like `example`.
    ///
    /// A table finds a key by the hash of its text, so it must know how its keys are spelt. `drops_zeros` says that
    /// they may be Protobuf's.
    pub fn spellings_like(&self, example: &str, drops_zeros: bool) -> Vec<String> {
        let Ok(typed) = str::from_utf8(&self.typed) else { return Vec::new() };
        let Some(parts) = json::parts_of(example).filter(|_| example.starts_with('{')) else {
            let other_spelling = if example.starts_with('"') { quoted(typed) } else { json::unquoted(typed).into() };
            return vec![other_spelling];
        };
        let mut fields = match (fields_of(typed), &parts[..]) {
            (Some(fields), _) => fields,
            (None, [(name, _)]) => vec![(name.clone(), typed)],
            (None, _) => return Vec::new(),
        };
        let mut spellings = Vec::from_iter(with_values(example, &parts, &fields));
        if typed.starts_with('{') {
            spellings.push(fields_to_text(&fields));
            fields.retain(|(_, raw)| !(drops_zeros && is_zero_json(raw)));
            spellings.push(fields_to_text(&fields));
        }
        spellings
    }
}

fn quoted(text: &str) -> String {
    let mut out = Vec::new();
    write_string(&mut out, text);
    String::from_utf8_lossy(&out).into()
}

fn fields_to_text(fields: &Fields<'_>) -> String {
    let mut out = Vec::new();
    write_fields(&mut out, fields);
    String::from_utf8_lossy(&out).into()
}

/// Returns `example` with the values of its `parts` replaced by those of `fields`, which must have the same names.
fn with_values(example: &str, parts: &Fields<'_>, fields: &Fields<'_>) -> Option<String> {
    if parts.len() != fields.len() {
        return None;
    }
    let mut text = String::new();
    let mut copied = 0;
    for (name, old) in parts {
        let (_, new) = fields.iter().find(|(field, _)| field == name)?;
        // Each part is a slice of `example`.
        let start = old.as_ptr().addr() - example.as_ptr().addr();
        text += example.get(copied..start)?;
        let plain = json::unquoted(new);
        text += &if old.starts_with('"') { quoted(&plain) } else { plain.into() };
        copied = start + old.len();
    }
    Some(text + &example[copied..])
}

#[test]
fn a_key_is_found_as_people_type_it() {
    let wrapped = br#"{"schema":{"type":"struct"},"payload":{"id":7}}"#;
    for (key, typed, expected) in [
        (&b"7"[..], "7", true),
        (br#"{"id":7}"#, "7", true),
        (br#"{"id": "7"}"#, r#"{"id":7}"#, true),
        (br#"{"b":2,"a":1}"#, r#"{"a":1, "b":2}"#, true),
        (br#""u1""#, "u1", true),
        (wrapped, "7", true),
        (b"\xff\x01", "base64:/wE=", true),
        (br#"{"id":70}"#, "7", false),
        (br#"{"id":7}"#, r#"{"other":7}"#, false),
        (br#"{"a":1,"b":2}"#, "1", false),
        (br#"{"a":1,"b":2}"#, r#"{"a":1}"#, false),
    ] {
        assert_eq!(TypedKey::new(typed.as_bytes()).matches_bytes(key), expected, "{typed}");
    }
    let first_spelling =
        |typed: &str, example| TypedKey::new(typed.as_bytes()).spellings_like(example, false).remove(0);
    assert_eq!(first_spelling("7", r#"{"id": 12}"#), r#"{"id": 7}"#);
    assert_eq!(first_spelling("7", r#"{"id":"12"}"#), r#"{"id":"7"}"#);
    assert_eq!(first_spelling(r#"{"a":1,"b":"x"}"#, r#"{"b": "y", "a": 2}"#), r#"{"b": "x", "a": 1}"#);
    assert_eq!([typeable(wrapped), typeable(b"\0\0\0\0\x01\x0e")], [r#"{"id":7}"#, "base64:AAAAAAEO"]);
}
