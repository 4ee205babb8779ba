//! Turns the `output` field of an ack into the bytes that are written.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde_json::value::RawValue;

use crate::handlers::{Content, Output};

/// Says where a request's outputs are going.
#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    /// Each output becomes a record.
    Stream,
    /// Each output becomes a line of the pool's standard output, so it gets a newline.
    Stdout,
}

/// Parses the JSON of an `output` field. `batch_len` is the number of records if the request was a batch.
///
/// For a batch, a list must have an output or `null` for each record. Any other JSON is one output for the whole
/// request. An error says why the field cannot be used.
pub fn parse_outputs(json: &str, batch_len: Option<usize>, destination: Destination) -> Result<Vec<Output>, String> {
    if let Some(len) = batch_len
        && let Ok(list) = serde_json::from_str::<Vec<Option<&RawValue>>>(json)
    {
        if list.len() != len {
            return Err(format!("its list of outputs must have one, or null, for each of the {len} records"));
        }
        let mut outputs = Vec::new();
        for (index, item) in list.into_iter().enumerate() {
            if let Some(item) = item {
                let value = decode_output(item.get(), destination)?;
                outputs.push(Output { record_index: Some(index), content: Content::Value(value) });
            }
        }
        return Ok(outputs);
    }
    Ok(vec![Output { record_index: None, content: Content::Value(decode_output(json, destination)?) }])
}

/// Returns the bytes of one output: those that `{"base64":"..."}` encodes, a string's text, or other JSON as written.
fn decode_output(json: &str, destination: Destination) -> Result<Bytes, String> {
    let mut value: Vec<u8> = if let Some(encoded) = unwrap_base64(json) {
        BASE64_STANDARD.decode(encoded).map_err(|_| "its output is not base64")?
    } else if json.starts_with('"') {
        let text = serde_json::from_str::<String>(json)
            .map_err(|_| "its output has half of a surrogate pair, as a string that was cut in an emoji has")?;
        text.into_bytes()
    } else {
        json.into()
    };
    if destination == Destination::Stdout {
        value.push(b'\n');
    }
    Ok(value.into())
}

/// Returns the string in `{"base64":"..."}`, or `None` if the JSON has any other shape.
fn unwrap_base64(json: &str) -> Option<String> {
    let mut fields = serde_json::from_str::<HashMap<String, String>>(json).ok()?;
    if fields.len() == 1 { fields.remove("base64") } else { None }
}
