//! Writes a request as one line of JSON.

use std::io::Write;

use weirgate_api::json::{BytesAs, write_string};
use weirgate_client::Record;

use crate::handlers::Request;

/// Request ids count up from a random number above this one, so that a small number in a line of a worker's log is
/// never taken for an id.
pub const MIN_REQUEST_ID: u64 = 1_000_000_000;

/// Appends the request's line to `line`, with its newline.
///
/// A single record's fields stand beside the request's `id`. A batch has them in a list that is named `records`.
pub fn write_request(line: &mut Vec<u8>, request: &Request, bytes_as: BytesAs) {
    let Request { id, pipeline, records } = request;
    // Writing to a `Vec` cannot fail.
    let _ = write!(line, r#"{{"id":{id},"#);
    if pipeline.batch.is_none() {
        for record in records {
            write_record_fields(line, record, &pipeline.group, bytes_as);
        }
    } else {
        line.extend_from_slice(br#""records":["#);
        for (index, record) in records.iter().enumerate() {
            if index > 0 {
                line.push(b',');
            }
            line.push(b'{');
            write_record_fields(line, record, &pipeline.group, bytes_as);
            line.push(b'}');
        }
        line.push(b']');
    }
    line.extend_from_slice(b"}\n");
}

/// Appends a record's fields, without the braces around them.
fn write_record_fields(line: &mut Vec<u8>, record: &Record, group: &str, bytes_as: BytesAs) {
    let _ = write!(line, r#""attempt":{},"group":"#, record.attempt());
    write_string(line, group);
    line.push(b',');
    if record.is_redriven() {
        line.extend_from_slice(br#""redriven":true,"#);
    }
    record.write_json_fields(line, bytes_as);
}
