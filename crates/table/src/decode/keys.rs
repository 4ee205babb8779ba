//! Reads a primary key from a record's key, for a delete or a lookup, neither of which has a value.

use serde_json::Value;
use serde_json::value::RawValue;

use super::json::each_part;

/// Gives the parts of a JSON object or list, each with its name.
fn parts_of(json: &str) -> Option<Vec<(String, &str)>> {
    let mut parts = Vec::new();
    let add = |name: &str, raw| {
        parts.push((name.to_owned(), raw));
        Ok(())
    };
    json.starts_with(['{', '[']).then(|| each_part(json, add).ok())??;
    Some(parts)
}

fn object_of<'a>(names: &[&str], values: impl IntoIterator<Item = &'a str>) -> String {
    let members = names.iter().zip(values).map(|(name, json)| format!("{}:{json}", Value::from(*name)));
    format!("{{{}}}", Vec::from_iter(members).join(","))
}

/// Gives the JSON of a key that is a JSON string, object or list.
fn from_json(json: &str, names: &[&str]) -> Option<String> {
    let Some(parts) = parts_of(json) else { return (names.len() == 1).then(|| object_of(names, [json])) };
    let member = |wanted: &str| parts.iter().find(|(name, _)| name == wanted).map(|(_, raw)| *raw);
    if json.starts_with('[') {
        return (parts.len() == names.len()).then(|| object_of(names, parts.iter().map(|(_, raw)| *raw)));
    }
    match names.iter().map(|name| member(name)).collect::<Option<Vec<_>>>() {
        Some(values) => Some(object_of(names, values)),
        // Kafka Connect can put the key's schema beside it.
        None => from_json(member("schema").and(member("payload"))?, names),
    }
}

fn from_csv_row(text: &str, names: &[&str]) -> Option<String> {
    let cells = match names.len() {
        1 => csv::StringRecord::from(vec![text]),
        _ => csv::ReaderBuilder::new().has_headers(false).from_reader(text.as_bytes()).records().next()?.ok()?,
    };
    let values = Vec::from_iter(cells.iter().map(|cell| Value::from(cell).to_string()));
    (values.len() == names.len()).then(|| object_of(names, values.iter().map(String::as_str)))
}

/// Gives the primary key as a JSON object with these names.
///
/// A key is JSON, or one value, or several as `produce --key-field` joins them. A key in any other form is refused,
/// since taking it for text would delete no row and say nothing.
pub fn as_object(key: &[u8], names: &[&str]) -> Result<String, String> {
    let text = str::from_utf8(key).map_err(|_| "it is not UTF-8 text")?;
    if text.contains(|letter: char| letter.is_control() && !letter.is_whitespace()) {
        return Err("it is binary, and only text and JSON are understood".into());
    }
    let json = serde_json::from_str::<&RawValue>(text)
        .ok()
        .map(RawValue::get)
        .filter(|json| json.starts_with(['"', '{']) || json.starts_with('[') && names.len() > 1);
    let object = match json {
        Some(json) => from_json(json, names),
        // This is how Kafka Connect's StringConverter writes a struct, with no escapes.
        None if text.starts_with("Struct{") => None,
        None => from_csv_row(text, names),
    };
    object.ok_or_else(|| match names {
        [name] => format!("it must be the value of {name}, or a JSON object with that field"),
        _ => format!(
            "it must have the values of {}, with commas between, or be a JSON object with those fields",
            names.join(" and ")
        ),
    })
}

/// Gives the key of a lookup in a form that [`as_object`] takes. For one column it is the value as typed, with any quotes.
pub fn as_typed(key: &[u8], columns: usize) -> Vec<u8> {
    match str::from_utf8(key) {
        Ok(text) if columns == 1 && !text.starts_with('{') => Value::from(text).to_string().into(),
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
    assert_eq!(as_object(&as_typed(br#""Heroes""#, 1), &["id"]).as_deref(), Ok(r#"{"id":"\"Heroes\""}"#));
    assert_eq!(as_object(br#""a,b",7"#, &["x", "y"]).as_deref(), Ok(r#"{"x":"a,b","y":"7"}"#));
}
