//! Reads back a record as `consume --format json` writes it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::Deserialize;
use weirgate_api::{Header, Record};

use crate::json;

#[derive(Deserialize)]
struct Written {
    timestamp: Option<i64>,
    key: Option<Field>,
    #[serde(default)]
    headers: Vec<(String, Option<Field>)>,
    /// It may be null, but not missing.
    #[serde(deserialize_with = "Option::deserialize")]
    value: Option<Field>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = r#"a key, value or header value must be a string, null or {"base64":"..."}"#)]
enum Field {
    Text(String),
    Encoded { base64: String },
}

fn bytes(field: Option<Field>) -> Result<Option<Bytes>, String> {
    let decoded = field.map(|field| match field {
        Field::Text(text) => Ok(text.into()),
        Field::Encoded { base64 } => BASE64_STANDARD
            .decode(base64)
            .map(Bytes::from)
            .map_err(|error| format!("its base64 is not valid ({error})")),
    });
    decoded.transpose()
}

pub fn parse(line: &[u8], key_fields: &[String]) -> Result<Record, String> {
    let Written { timestamp, key, headers, value } = serde_json::from_slice(line).map_err(|error| {
        format!("it is not a record as `consume --format json` writes one: {}", json::describe(&error))
    })?;
    let value = bytes(value)?;
    let key = match key_fields {
        [] => bytes(key)?,
        _ => json::key_of(&String::from_utf8_lossy(value.as_deref().unwrap_or_default()), key_fields)?,
    };
    let headers = headers.into_iter().map(|(name, value)| Ok(Header { name, value: bytes(value)? }));
    Ok(Record { offset: 0, timestamp, key, value, headers: headers.collect::<Result<_, String>>()? })
}
