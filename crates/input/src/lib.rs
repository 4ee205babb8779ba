//! Turns files, as people and spreadsheets save them, into records. Start at [`Records`].
//!
//! Two rules hold throughout the crate:
//! - The input is streamed, so memory use is bounded by the largest record.
//! - A guess about the input is reported to the user in a note, and an ambiguous input is an error.

mod csv;
mod exported;
mod json;
mod key;
mod lines;
mod sniff;
mod source;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::Read;

use bytes::Bytes;
use weirgate_api::{Record, limits};
use weirgate_wording::Named;

pub use self::exported::parse_record;
use self::lines::Lines;
use self::source::Source;

/// The size limit of one item: a line, a CSV row or a JSON array element. It is above the limit of a record, because
/// escapes and base64 make an item longer than the record that it becomes.
const MAX_ITEM_BYTES: usize = 8 * limits::RECORD_BYTES;
/// The most fields that a key may be made of. Each level of a nested name such as `a.b` counts as one.
const MAX_KEY_PARTS: usize = 64;
/// While this many notes wait to be taken, further notes are dropped.
const MAX_WAITING_NOTES: usize = 20;

/// How an input is divided into records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Each line is one JSON value.
    JsonLines,
    /// The input is a JSON array, or a series of JSON values that may span lines.
    Json,
    /// Each row under the header becomes a JSON object of strings.
    Csv,
    /// Each line is a record's value, and is not parsed.
    Lines,
    /// Each line is a whole record, as `consume --format json` writes it.
    Records,
}

impl Named for Format {
    const NAMES: &'static [(Self, &'static str)] = &[
        (Self::JsonLines, "jsonl"),
        (Self::Json, "json"),
        (Self::Csv, "csv"),
        (Self::Lines, "lines"),
        (Self::Records, "records"),
    ];
}

/// What a double quote means at the start of a CSV cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quote {
    /// The quote opens a cell that may hold delimiters and line ends.
    Double,
    /// The quote is part of the cell's text.
    None,
}

impl Named for Quote {
    const NAMES: &'static [(Self, &'static str)] = &[(Self::Double, "double"), (Self::None, "none")];
}

/// What to do with a CSV row that sums the rows above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TotalRow {
    Skip,
    Keep,
}

impl Named for TotalRow {
    const NAMES: &'static [(Self, &'static str)] = &[(Self::Skip, "skip"), (Self::Keep, "keep")];
}

/// The user's choices for reading one input. A format or a CSV dialect that is not given is detected from the input.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub format: Option<Format>,
    /// The extension of the file's name, which is a hint for detecting the format.
    pub extension: Option<String>,
    /// The JSON fields or CSV columns whose values make up each record's key.
    pub key_fields: Vec<String>,
    /// A key for every record. It replaces any key that a record would otherwise have.
    pub key: Option<Bytes>,
    pub delimiter: Option<u8>,
    /// The name of the input's encoding, or `binary` to leave its bytes as they are. The default is UTF-8.
    pub encoding: Option<String>,
    pub quote: Option<Quote>,
    /// If this is `None`, a row that looks like a total is an error.
    pub total_row: Option<TotalRow>,
}

impl Options {
    fn is_binary(&self) -> bool {
        self.encoding.as_deref() == Some("binary")
    }
}

/// Messages that tell the user how an input was interpreted.
#[derive(Default)]
struct Notes {
    /// The notes that [`Records::take_notes`] has not returned yet.
    waiting: Vec<String>,
    /// The notes that have been passed to `add_once`, which does not repeat them.
    added_once: Vec<&'static str>,
}

impl Notes {
    fn add(&mut self, note: String) {
        if self.waiting.len() < MAX_WAITING_NOTES {
            self.waiting.push(note);
        }
    }

    fn add_once(&mut self, note: &'static str) {
        if !self.added_once.contains(&note) {
            self.added_once.push(note);
            self.add(note.into());
        }
    }
}

/// Parses the user's choice of a CSV delimiter.
pub fn parse_delimiter(text: &str) -> Result<u8, String> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("a delimiter is one ASCII character, or `tab`".into()),
    }
}

/// Why an input cannot be turned into records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// The line that is at fault, counted from 1. It is `None` if the error is about the input as a whole.
    pub line: Option<u64>,
    pub cause: String,
}

impl Error {
    fn at_line(line: u64, cause: impl fmt::Display) -> Self {
        Self { line: Some(line), cause: cause.to_string() }
    }

    fn without_line(cause: impl fmt::Display) -> Self {
        Self { line: None, cause: cause.to_string() }
    }

    /// Returns the error for an item that starts on `line` and reaches [`MAX_ITEM_BYTES`].
    fn item_too_long(line: u64) -> Self {
        let limit = weirgate_api::text::size(limits::RECORD_BYTES as u64);
        let cause = format!(
            "it is far over the limit of {limit} for a record; check --input, and look for a quote that is not closed"
        );
        Self::at_line(line, cause)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        f.write_str(&weirgate_api::text::printable(self.cause.as_bytes()))
    }
}

impl std::error::Error for Error {}

/// A line or a JSON value that has been cut from the input, and is not yet parsed.
struct RawItem<'a> {
    /// The line on which the item starts, counted from 1.
    line: u64,
    text: &'a [u8],
}

/// An iterator over the records of one input, each with the number of the line on which it starts.
///
/// The caller must stop at the first error.
pub struct Records<'a> {
    reader: FormatReader<'a>,
    options: Options,
    notes: Notes,
}

/// The reader that cuts the input into items. There is a variant for each [`Format`].
enum FormatReader<'a> {
    JsonLines(Lines<Source<'a>>),
    Json(json::ValueReader<Source<'a>>),
    Csv(Box<csv::RecordReader<'a>>),
    Lines(Lines<Source<'a>>),
    Records(Lines<Source<'a>>),
}

impl<'a> Records<'a> {
    /// Opens an input. This blocks until enough has been read to detect the format and, for CSV, the header.
    pub fn new(input: impl Read + 'a, options: Options) -> Result<Self, Error> {
        let key_parts = options.key_fields.iter().flat_map(|field| field.split('.')).count();
        if key_parts > MAX_KEY_PARTS {
            let cause = format!("a key may have {MAX_KEY_PARTS} fields and levels in all; name fewer");
            return Err(Error::without_line(cause));
        }
        let mut source = Source::open(input, &options)?;
        let format = match options.format {
            Some(format) => format,
            None => sniff::detect_format(&mut source, &options)?,
        };
        let mut notes = Notes::default();
        let reader = match format {
            Format::JsonLines => FormatReader::JsonLines(Lines::new(source)),
            Format::Json => FormatReader::Json(json::ValueReader::new(source)),
            Format::Csv => FormatReader::Csv(Box::new(csv::RecordReader::new(source, &options, &mut notes)?)),
            Format::Lines if !options.key_fields.is_empty() => {
                return Err(Error::without_line("plain lines have no fields; give --key, or another --input"));
            }
            Format::Lines => FormatReader::Lines(Lines::new(source)),
            Format::Records => FormatReader::Records(Lines::new(source)),
        };
        Ok(Self { reader, options, notes })
    }

    /// Returns the notes that have been added since the last call. They tell the user what was guessed.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes.waiting)
    }

    /// Returns the next record and its line number, with the user's fixed key applied and its size checked.
    fn next_record(&mut self) -> Result<Option<(u64, Record)>, Error> {
        let Some((line, mut record)) = self.parse_next_item()? else { return Ok(None) };
        if let Some(key) = &self.options.key {
            record.key = Some(key.clone());
        }
        limits::check_record_size(record.size()).map_err(|error| Error::at_line(line, error))?;
        Ok(Some((line, record)))
    }

    /// Returns the line number and the record of the next item, or `None` at the end of the input.
    fn parse_next_item(&mut self) -> Result<Option<(u64, Record)>, Error> {
        let Self { reader, options, notes } = self;
        let (line, parsed) = match reader {
            FormatReader::Csv(rows) => return rows.next_record(notes),
            FormatReader::JsonLines(lines) => {
                let Some(RawItem { line, text }) = lines.next_non_blank_line()? else { return Ok(None) };
                (line, json::to_record(text.trim_ascii(), &options.key_fields, notes))
            }
            FormatReader::Json(values) => {
                let Some(RawItem { line, text }) = values.next_value()? else { return Ok(None) };
                (line, json::to_record(text, &options.key_fields, notes))
            }
            FormatReader::Lines(lines) => {
                let Some(RawItem { line, text }) = lines.next_line()? else { return Ok(None) };
                (line, Ok(lines::to_record(text, options.is_binary())))
            }
            FormatReader::Records(lines) => {
                let Some(RawItem { line, text }) = lines.next_non_blank_line()? else { return Ok(None) };
                (line, exported::to_record(text.trim_ascii_end(), &options.key_fields))
            }
        };
        let record = parsed.map_err(|cause| Error::at_line(line, cause))?;
        Ok(Some((line, record)))
    }
}

impl Iterator for Records<'_> {
    type Item = Result<(u64, Record), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_record().transpose()
    }
}
