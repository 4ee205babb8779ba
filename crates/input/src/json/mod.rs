//! Turns JSON values into records. A value keeps its original text, so no number is rounded and no field is reordered.

mod value_reader;

use std::borrow::Cow;

use bytes::Bytes;
use serde::Deserialize;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;
use weirgate_api::Record;
use weirgate_api::json::make_valid;

pub use self::value_reader::ValueReader;
use crate::source::as_text;
use crate::{Notes, key};

/// Room for this many fields is reserved before an object is parsed.
const EXPECTED_FIELDS: usize = 16;

/// Makes a record of one JSON value. If the value is invalid in a way that [`make_valid`] can fix, the record has the
/// fixed text, and a note says so.
pub fn to_record(bytes: &[u8], key_fields: &[String], notes: &mut Notes) -> Result<Record, String> {
    let text = as_text(bytes)?;
    let cause = match parse_strictly(text, key_fields) {
        Ok(record) => return Ok(record),
        Err(cause) => cause,
    };
    let Some(fixed_text) = make_valid(text) else { return Err(cause) };
    let record = parse_strictly(&fixed_text, key_fields)?;
    notes.add_once(
        "JSON has no NaN, Infinity or half of a character, so they are written as \"NaN\", \"Infinity\" and U+FFFD",
    );
    Ok(record)
}

/// Makes a record of `text`, and fails if the text is not valid JSON as it stands.
fn parse_strictly(text: &str, key_fields: &[String]) -> Result<Record, String> {
    let key = if key_fields.is_empty() {
        // No key is needed, so the text is parsed only to check its syntax.
        serde_json::from_str::<&RawValue>(text).map_err(error_with_advice)?;
        None
    } else {
        key_of(text, key_fields)?
    };
    Ok(Record { key, value: Some(Bytes::copy_from_slice(text.as_bytes())), ..Record::default() })
}

/// Checks that `bytes` are one JSON value, or would be one after [`make_valid`] has fixed them.
pub fn validate(bytes: &[u8]) -> Result<IgnoredAny, serde_json::Error> {
    serde_json::from_slice(bytes).or_else(|error| match str::from_utf8(bytes).ok().and_then(make_valid) {
        Some(fixed_text) => serde_json::from_str(&fixed_text),
        None => Err(error),
    })
}

/// Returns serde_json's message without its "line 1". serde_json counts lines from the start of the value, not of the
/// input, so that number would mislead the user.
pub fn describe_error(error: &serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column ", " at column ")
}

/// Returns the message for a value that is not JSON, or that is not an object although a key field must be found in it.
fn error_with_advice(error: serde_json::Error) -> String {
    if error.is_data() {
        "it is not a JSON object, so it has no field for --key-field".into()
    } else {
        format!("it is not JSON ({}); fix it, or give --input lines for plain text", describe_error(&error))
    }
}

/// Builds a record's key from the `key_fields` of the JSON object `text`.
///
/// Returns `None` if every key field is null. If only some are, each of those counts as an empty string.
pub fn key_of(text: &str, key_fields: &[String]) -> Result<Option<Bytes>, String> {
    let fields: ObjectFields<'_> = serde_json::from_str(text).map_err(error_with_advice)?;
    let values = key_fields.iter().map(|name| key_text(name, fields.find(name)?)).collect::<Result<Vec<_>, _>>()?;
    if values.iter().all(Option::is_none) {
        return Ok(None);
    }
    let texts: Vec<_> = values.into_iter().map(Option::unwrap_or_default).collect();
    Ok(Some(key::join(&texts)))
}

/// Returns the text that the field `name` adds to a key, or `None` if its value is null. A string is unescaped, and a
/// number or a boolean is taken as it is written.
fn key_text<'a>(name: &str, value: &'a RawValue) -> Result<Option<Cow<'a, str>>, String> {
    match value.get().as_bytes() {
        b"null" => Ok(None),
        [b'"', ..] => serde_json::from_str(value.get()).map(|Text(text)| Some(text)).map_err(error_with_advice),
        [b'{' | b'[', ..] => {
            Err(format!("the key field {name:?} is an object or a list; name a field inside it, as in {name}.id"))
        }
        _ => Ok(Some(value.get().into())),
    }
}

/// A JSON string, which is borrowed from the input unless it has escapes. serde would always copy a bare `Cow`.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// The fields of a JSON object, in their order. This type is also the serde visitor that collects them.
struct ObjectFields<'a> {
    fields: Vec<UnparsedField<'a>>,
}

struct UnparsedField<'a> {
    name: Cow<'a, str>,
    value: &'a RawValue,
}

impl<'a> ObjectFields<'a> {
    /// Returns the value of the field `name`. If there is no such field, a name such as `a.b` is followed as a path
    /// into nested objects.
    fn find(&self, name: &str) -> Result<&'a RawValue, String> {
        let names = || self.fields.iter().map(|field| &*field.name);
        if let Some(index) = key::find_field(names(), name)? {
            return Ok(self.fields[index].value);
        }
        if let Some((outer, inner)) = name.split_once('.')
            && let Some(index) = key::find_field(names(), outer)?
            && let Ok(nested) = serde_json::from_str::<ObjectFields<'a>>(self.fields[index].value.get())
        {
            return nested.find(inner);
        }
        Err(key::describe_missing_field(names(), name))
    }
}

impl<'de> Deserialize<'de> for ObjectFields<'de> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ObjectFields { fields: Vec::with_capacity(EXPECTED_FIELDS) })
    }
}

impl<'de> Visitor<'de> for ObjectFields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Text(name), value)) = map.next_entry::<Text<'de>, &'de RawValue>()? {
            self.fields.push(UnparsedField { name, value });
        }
        Ok(self)
    }
}
