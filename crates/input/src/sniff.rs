//! Works out an input's format.

use crate::text::Source;
use crate::{Error, Format, Options, csv, json};

const SAMPLE_BYTES: usize = 1 << 20;

pub fn format(source: &mut Source<'_>, options: &Options) -> Result<Format, Error> {
    let extension = options.extension.as_deref().unwrap_or_default().to_lowercase();
    if options.delimiter.is_some() || ["csv", "tsv"].contains(&&*extension) {
        return Ok(Format::Csv);
    }
    let (sample, is_whole) =
        source.peek(|sample| sample.len() >= SAMPLE_BYTES || sample.trim_ascii_start().contains(&b'\n'));
    let sample = sample.trim_ascii_start();
    let (first_line, rest) = sample.split_at(memchr::memchr(b'\n', sample).unwrap_or(sample.len()));
    let first_value = json::check(first_line);
    let is_cut_short = first_value.as_ref().is_err_and(serde_json::Error::is_eof);
    let is_only_line = rest.trim_ascii().is_empty();
    let is_named_lines = ["jsonl", "ndjson"].contains(&&*extension);
    Ok(match sample {
        [] => Format::JsonLines,
        [b'{', ..] if !is_cut_short => Format::JsonLines,
        [b'[', ..]
            if first_value.is_ok()
                && (!is_only_line || is_named_lines && !first_line[1..].trim_ascii_start().starts_with(b"{")) =>
        {
            Format::JsonLines
        }
        [b'{' | b'[', ..] if first_value.is_ok() || is_cut_short => Format::Json,
        _ if extension == "json" => Format::Json,
        _ if is_named_lines => Format::JsonLines,
        [b'[', ..] if first_line[1..].trim_ascii_start().starts_with(b"{") => Format::Json,
        _ if !options.key_fields.is_empty() => Format::Csv,
        _ if csv::is_table(sample, is_whole) => {
            return Err(Error::whole("it could be CSV or plain lines; say which with --input csv or --input lines"));
        }
        _ => Format::Lines,
    })
}
