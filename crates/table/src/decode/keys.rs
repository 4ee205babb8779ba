//! Reads a primary key from a record's key. Deletes and lookups need that, because neither has a value to read it from.
//!
//! The key is rewritten as a JSON object, which the decoder then reads as it would any value. In this file, `names`
//! are the names of the primary key's columns.

use serde_json::Value;
use serde_json::value::RawValue;

use weirgate_formats::json::parts_of;

/// Writes a JSON object that pairs each name with a value. The values are already JSON.
pub fn object_of<'a>(names: &[&str], values: impl IntoIterator<Item = &'a str>) -> String {
    let members = names.iter().zip(values).map(|(name, json)| format!("{}:{json}", Value::from(*name)));
    format!("{{{}}}", Vec::from_iter(members).join(","))
}

/// Makes the object for a key that is JSON: a single value, a list with a value for each column, or an object with a
/// member for each column. Returns `None` if the key does not match the columns.
fn from_json(json: &str, names: &[&str]) -> Option<String> {
    let Some(parts) = parts_of(json) else { return (names.len() == 1).then(|| object_of(names, [json])) };
    if json.starts_with('[') {
        return (parts.len() == names.len()).then(|| object_of(names, parts.iter().map(|(_, raw)| *raw)));
    }
    let member = |wanted: &str| parts.iter().find(|(name, _)| name == wanted).map(|(_, raw)| *raw);
    if let Some(values) = names.iter().map(|name| member(name)).collect::<Option<Vec<_>>>() {
        return Some(object_of(names, values));
    }
    // Kafka Connect can wrap a key as `{"schema": ..., "payload": KEY}`.
    match (member("schema"), member("payload")) {
        (Some(_), Some(payload)) => from_json(payload, names),
        _ => None,
    }
}

/// Makes the object for a key that is plain text. For one column the whole text is the value, and for several it is a
/// row of CSV. Returns `None` if the row has the wrong number of cells.
fn from_csv_row(text: &str, names: &[&str]) -> Option<String> {
    let cells = match names.len() {
        1 => csv::StringRecord::from(vec![text]),
        _ => csv::ReaderBuilder::new().has_headers(false).from_reader(text.as_bytes()).records().next()?.ok()?,
    };
    let values = Vec::from_iter(cells.iter().map(|cell| Value::from(cell).to_string()));
    (values.len() == names.len()).then(|| object_of(names, values.iter().map(String::as_str)))
}

/// Returns the primary key as a JSON object with a member for each of `names`, or the reason why `key` cannot be read.
///
/// A key is JSON, or one value, or several values as `produce --key-field` joins them. A key in any other form is
/// refused, since a delete that took it for text would remove no row and report nothing.
pub fn as_object(key: &[u8], names: &[&str]) -> Result<String, String> {
    let text = str::from_utf8(key).map_err(|_| "it is not UTF-8 text")?;
    if text.contains(|letter: char| letter.is_control() && !letter.is_whitespace()) {
        return Err("it is binary, and only text and JSON are understood".into());
    }
    let json = serde_json::from_str::<&RawValue>(text).ok().map(RawValue::get);
    let object = match json {
        Some(json) if json.starts_with(['"', '{']) => from_json(json, names),
        // For a primary key of one column, a key such as `[1]` is plain text.
        Some(json) if json.starts_with('[') && names.len() > 1 => from_json(json, names),
        // Kafka Connect's StringConverter writes a struct so. It uses no escapes, so the text cannot be split safely.
        _ if text.starts_with("Struct{") => None,
        _ => from_csv_row(text, names),
    };
    object.ok_or_else(|| match names {
        [name] => format!("it must be the value of {name}, or a JSON object with that field"),
        _ => format!(
            "it must have the values of {}, with commas between, or be a JSON object with those fields",
            names.join(" and ")
        ),
    })
}

/// Converts a key that a user gave for a lookup to a form that [`as_object`] reads.
///
/// If the primary key has one column, the key is its value exactly as it was typed, with any quotes. So the key is
/// written as a JSON string, unless it begins as a JSON object does.
pub fn from_lookup(key: &[u8], key_columns: usize) -> Vec<u8> {
    match str::from_utf8(key) {
        Ok(text) if key_columns == 1 && !text.starts_with('{') => Value::from(text).to_string().into(),
        _ => key.into(),
    }
}

#[test]
fn a_key_is_understood_in_each_form_or_refused() {
    for key in [
        "u1",
        r#""u1""#,
        r#"{"id":"u1","x":1}"#,
        r#"{"schema":{},"payload":{"id":"u1"}}"#,
        r#"{"schema":{},"payload":"u1"}"#,
    ] {
        assert_eq!(as_object(key.as_bytes(), &["id"]).as_deref(), Ok(r#"{"id":"u1"}"#), "{key}");
    }
    for key in [r#"{"ID":"u1"}"#, "\0\0\0\0\x01\x04u1", "Struct{id=u1}"] {
        assert!(as_object(key.as_bytes(), &["id"]).is_err(), "{key}");
    }
    assert_eq!(as_object(b"[1]", &["id"]).as_deref(), Ok(r#"{"id":"[1]"}"#));
    assert_eq!(as_object(&from_lookup(br#""Heroes""#, 1), &["id"]).as_deref(), Ok(r#"{"id":"\"Heroes\""}"#));
    assert_eq!(as_object(br#""a,b",7"#, &["x", "y"]).as_deref(), Ok(r#"{"x":"a,b","y":"7"}"#));
}
