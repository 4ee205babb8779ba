//! Detects an input's format from its first bytes, its file extension and the user's other options.

use crate::source::Source;
use crate::{Error, Format, Options, csv, json};

/// Detection stops waiting for the end of the first line once it has read this much.
const SAMPLE_BYTES: usize = 1 << 20;

/// Returns the input's format, without consuming any input. Fails if the input could be either CSV or plain lines.
pub fn detect_format(source: &mut Source<'_>, options: &Options) -> Result<Format, Error> {
    let extension = options.extension.as_deref().unwrap_or_default().to_lowercase();
    if options.delimiter.is_some() || matches!(extension.as_str(), "csv" | "tsv") {
        return Ok(Format::Csv);
    }
    let mut sample = source.peek(|bytes| bytes.len() >= SAMPLE_BYTES || bytes.trim_ascii_start().contains(&b'\n'));
    sample.bytes = sample.bytes.trim_ascii_start();
    if sample.bytes.is_empty() {
        return Ok(Format::JsonLines);
    }
    if let Some(format) = detect_json_format(sample.bytes, &extension) {
        return Ok(format);
    }
    // Plain lines have no fields, so an input with key fields that is not JSON must be CSV.
    if !options.key_fields.is_empty() {
        return Ok(Format::Csv);
    }
    if csv::looks_like_table(sample) {
        let cause = "it could be CSV or plain lines; say which with --input csv or --input lines";
        return Err(Error::without_line(cause));
    }
    Ok(Format::Lines)
}

/// Returns [`Format::Json`] or [`Format::JsonLines`], or `None` if the input does not seem to be JSON.
///
/// `sample` must not start with whitespace.
fn detect_json_format(sample: &[u8], extension: &str) -> Option<Format> {
    let first_line_end = memchr::memchr(b'\n', sample).unwrap_or(sample.len());
    let (first_line, rest) = sample.split_at(first_line_end);
    let has_more_lines = !rest.trim_ascii().is_empty();
    let has_lines_extension = matches!(extension, "jsonl" | "ndjson");

    let parsed = json::validate(first_line);
    let is_complete_value = parsed.is_ok();
    let is_unfinished_value = parsed.as_ref().is_err_and(serde_json::Error::is_eof);
    let opens_object = first_line.starts_with(b"{");
    let opens_array = first_line.starts_with(b"[");
    let opens_array_of_objects = opens_array && first_line[1..].trim_ascii_start().starts_with(b"{");

    if opens_object {
        return Some(if is_unfinished_value { Format::Json } else { Format::JsonLines });
    }
    if opens_array && is_complete_value {
        // The array is either one record of many, or a list of all the records.
        let is_one_record = has_more_lines || (has_lines_extension && !opens_array_of_objects);
        return Some(if is_one_record { Format::JsonLines } else { Format::Json });
    }
    if (opens_array && is_unfinished_value) || extension == "json" {
        return Some(Format::Json);
    }
    if has_lines_extension {
        return Some(Format::JsonLines);
    }
    // A line that starts with `[{` is malformed JSON, whereas one such as `[info] started` is plain text.
    opens_array_of_objects.then_some(Format::Json)
}
