//! Turns the `records` field of an ack into the whole records that are written.

use serde_json::value::RawValue;

use super::outputs::Destination;
use crate::handlers::{Content, Output};

/// Parses the JSON of a `records` field. `batch_len` is the number of records if the request was a batch.
///
/// For a single record, the field lists the records to write. For a batch, it is empty or has an entry for each record
/// of the batch, so that the origin of every output is known. An error says why the field cannot be used.
pub fn parse_records(json: &str, batch_len: Option<usize>, destination: Destination) -> Result<Vec<Output>, String> {
    let entries = parse_list(json).ok_or("its records must be a list")?;
    if let Some(len) = batch_len
        && !entries.is_empty()
        && entries.len() != len
    {
        return Err(format!(
            "its records must have one entry for each record of the batch, which has {len}; \
             an entry is a record, a list of records or null"
        ));
    }
    let mut outputs = Vec::new();
    for (index, entry) in entries.into_iter().enumerate() {
        let record_index = if batch_len.is_some() { index } else { 0 };
        if batch_len.is_some() && entry.get() == "null" {
            continue;
        }
        if batch_len.is_some()
            && let Some(list) = parse_list(entry.get())
        {
            for (inner_index, record) in list.into_iter().enumerate() {
                let output = parse_record(record, record_index, destination);
                outputs.push(output.map_err(|cause| format!("in records[{index}][{inner_index}], {cause}"))?);
            }
        } else {
            let output = parse_record(entry, record_index, destination);
            outputs.push(output.map_err(|cause| format!("in records[{index}], {cause}"))?);
        }
    }
    Ok(outputs)
}

/// Returns the items of a JSON list, or `None` for any other JSON.
fn parse_list(json: &str) -> Option<Vec<&RawValue>> {
    serde_json::from_str(json).ok()
}

/// Parses one record that the worker made from the request's record at `record_index`.
///
/// For standard output, the record is checked and then kept as it was written, which `produce --input records` reads.
fn parse_record(json: &RawValue, record_index: usize, destination: Destination) -> Result<Output, String> {
    let json = json.get();
    if !json.starts_with('{') {
        return Err(r#"a record must be an object, such as {"key":"7","value":null}"#.into());
    }
    let record = weirgate_input::parse_record(json)?;
    let content = match destination {
        Destination::Stream => Content::Record(record),
        Destination::Stdout => Content::Value(format!("{json}\n").into()),
    };
    Ok(Output { record_index: Some(record_index), content })
}
