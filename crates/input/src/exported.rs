//! Parses a record that `consume --format json` has exported, with its key, headers and timestamp.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::Deserialize;
use weirgate_api::{Header, Record};

use crate::json;

/// One line that `consume --format json` has written. Its other fields, such as the offset, are ignored.
#[derive(Deserialize)]
struct Written {
    timestamp: Option<i64>,
    key: Option<JsonBytes>,
    /// Each header is a pair of a name and a value.
    #[serde(default)]
    headers: Vec<(String, Option<JsonBytes>)>,
    /// The value may be null, but the field must be present. `deserialize_with` stops serde from defaulting it.
    #[serde(deserialize_with = "Option::deserialize")]
    value: Option<JsonBytes>,
}

/// The two ways in which a key, a value or a header's value is written in JSON.
#[derive(Deserialize)]
#[serde(untagged, expecting = r#"a key, value or header value must be a string, null or {"base64":"..."}"#)]
enum JsonBytes {
    Text(String),
    Encoded { base64: String },
}

/// Returns the bytes that a field stands for, or `None` if the field is null.
fn decode(field: Option<JsonBytes>) -> Result<Option<Bytes>, String> {
    match field {
        None => Ok(None),
        Some(JsonBytes::Text(text)) => Ok(Some(text.into())),
        Some(JsonBytes::Encoded { base64 }) => {
            let bytes = BASE64_STANDARD.decode(base64).map_err(|error| format!("its base64 is not valid ({error})"))?;
            Ok(Some(bytes.into()))
        }
    }
}

/// Parses the JSON of one record, in the form that `produce --input records` takes. Its size is not checked.
pub fn parse_record(json: &str) -> Result<Record, String> {
    to_record(json.as_bytes(), &[])
}

/// Parses one exported line. If there are `key_fields`, the key is taken from the value, and the line's key is ignored.
pub fn to_record(line: &[u8], key_fields: &[String]) -> Result<Record, String> {
    let Written { timestamp, key, headers, value } = serde_json::from_slice(line).map_err(|error| {
        format!("it is not a record as `consume --format json` writes one: {}", json::describe_error(&error))
    })?;
    let value = decode(value)?;
    let key = if key_fields.is_empty() {
        decode(key)?
    } else {
        let value_text = String::from_utf8_lossy(value.as_deref().unwrap_or_default());
        json::key_of(&value_text, key_fields)?
    };
    let headers = headers.into_iter().map(|(name, value)| Ok(Header { name, value: decode(value)? }));
    Ok(Record { offset: 0, timestamp, key, value, headers: headers.collect::<Result<_, String>>()? })
}
