//! Turns files, as people and spreadsheets save them, into records. Start at [`Records`].
//!
//! Invariant: input is streamed; memory is bounded by the largest record.
//! Invariant: what is guessed is said in a note, and what is ambiguous is an error.

mod csv;
mod json;
mod key;
mod lines;
mod record;
mod sniff;
#[cfg(test)]
mod tests;
mod text;

use std::fmt;
use std::io::Read;

use bytes::Bytes;
use weirgate_api::{Record, limits};
use weirgate_wording::Named;

use self::lines::Lines;
use self::text::Source;

/// The longest line, row or array element. Escapes and base64 make one longer than its record.
const ITEM_BYTES: usize = 8 * limits::RECORD_BYTES;
const KEY_PARTS: usize = 64;
const MOST_NOTES: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    JsonLines,
    Json,
    Csv,
    Lines,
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

/// What a double quote means at the start of a cell of CSV.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quote {
    /// It opens a cell that may hold delimiters and line ends.
    Double,
    /// It is text.
    None,
}

impl Named for Quote {
    const NAMES: &'static [(Self, &'static str)] = &[(Self::Double, "double"), (Self::None, "none")];
}

/// What to do with a row of CSV that sums the rows above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TotalRow {
    Skip,
    Keep,
}

impl Named for TotalRow {
    const NAMES: &'static [(Self, &'static str)] = &[(Self::Skip, "skip"), (Self::Keep, "keep")];
}

/// What is not given is worked out from the input.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub format: Option<Format>,
    /// The ending of the file's name, as a hint.
    pub extension: Option<String>,
    pub key_fields: Vec<String>,
    pub key: Option<Bytes>,
    pub delimiter: Option<u8>,
    pub encoding: Option<String>,
    pub quote: Option<Quote>,
    pub total_row: Option<TotalRow>,
}

impl Options {
    fn is_binary(&self) -> bool {
        self.encoding.as_deref() == Some("binary")
    }
}

/// What the user should know of how an input was read.
#[derive(Default)]
struct Notes {
    waiting: Vec<String>,
    said_once: Vec<&'static str>,
}

impl Notes {
    fn add(&mut self, note: String) {
        if self.waiting.len() < MOST_NOTES {
            self.waiting.push(note);
        }
    }

    fn add_once(&mut self, note: &'static str) {
        if !self.said_once.contains(&note) {
            self.said_once.push(note);
            self.add(note.into());
        }
    }
}

pub fn parse_delimiter(text: &str) -> Result<u8, String> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("a delimiter is one ASCII character, or `tab`".into()),
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// From 1.
    pub line: Option<u64>,
    pub cause: String,
}

impl Error {
    fn at(line: u64, cause: impl fmt::Display) -> Self {
        Self { line: Some(line), cause: cause.to_string() }
    }

    fn whole(cause: impl fmt::Display) -> Self {
        Self { line: None, cause: cause.to_string() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.line.map_or(Ok(()), |line| write!(f, "line {line}: "))?;
        f.write_str(&weirgate_api::text::printable(self.cause.as_bytes()))
    }
}

impl std::error::Error for Error {}

fn too_long() -> String {
    let limit = weirgate_api::text::size(limits::RECORD_BYTES as u64);
    format!("it is far over the limit of {limit} for a record; check --input, and look for a quote that is not closed")
}

/// The records of one input, each with the line that it starts on. Stop at the first error.
pub struct Records<'a> {
    items: Items<'a>,
    options: Options,
    notes: Notes,
}

enum Items<'a> {
    Lines(Lines<Source<'a>>, Format),
    Json(json::Values<Source<'a>>),
    Csv(Box<csv::Rows<'a>>),
}

impl<'a> Records<'a> {
    pub fn new(input: impl Read + 'a, options: Options) -> Result<Self, Error> {
        if options.key_fields.iter().flat_map(|field| field.split('.')).count() > KEY_PARTS {
            return Err(Error::whole(format!("a key may have {KEY_PARTS} fields and levels in all; name fewer")));
        }
        let (mut source, mut notes) = (Source::open(input, &options)?, Notes::default());
        let format = options.format.map_or_else(|| sniff::format(&mut source, &options), Ok)?;
        let items = match format {
            Format::Csv => Items::Csv(Box::new(csv::Rows::new(source, &options, &mut notes)?)),
            Format::Json => Items::Json(json::Values::new(source)),
            Format::Lines if !options.key_fields.is_empty() => {
                return Err(Error::whole("plain lines have no fields; give --key, or another --input"));
            }
            _ => Items::Lines(Lines::new(source), format),
        };
        Ok(Self { items, options, notes })
    }

    /// What has been guessed since the last call, for the user to see.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes.waiting)
    }

    fn read(&mut self) -> Result<Option<(u64, Record)>, Error> {
        let Self { items, options, notes } = self;
        let (line, record) = match items {
            Items::Csv(rows) => return rows.next(notes),
            Items::Json(values) => match values.next()? {
                Some((line, text)) => (line, json::record(text, &options.key_fields, notes)),
                None => return Ok(None),
            },
            Items::Lines(lines, format) => match lines.next(*format != Format::Lines)? {
                Some((line, text)) if *format == Format::Lines => (line, Ok(lines::record(text, options.is_binary()))),
                Some((line, text)) if *format == Format::Records => {
                    (line, record::parse(text.trim_ascii_end(), &options.key_fields))
                }
                Some((line, text)) => (line, json::record(text.trim_ascii(), &options.key_fields, notes)),
                None => return Ok(None),
            },
        };
        record.map(|record| Some((line, record))).map_err(|cause| Error::at(line, cause))
    }
}

impl Iterator for Records<'_> {
    type Item = Result<(u64, Record), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.read().transpose()?.and_then(|(line, mut record)| {
            record.key = self.options.key.clone().or(record.key);
            limits::check_record_size(record.size()).map_err(|error| Error::at(line, error))?;
            Ok((line, record))
        }))
    }
}
