//! Cuts an input into lines, and turns a plain line into a record.

use std::io::{BufRead, Read};

use bytes::Bytes;
use weirgate_api::Record;

use crate::source::without_line_end;
use crate::{Error, MAX_ITEM_BYTES, RawItem};

/// A reader of numbered lines, which refuses a line that reaches [`MAX_ITEM_BYTES`].
pub struct Lines<R> {
    input: R,
    /// The line that was read last, with its line end.
    line: Vec<u8>,
    line_number: u64,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, line: Vec::new(), line_number: 0 }
    }

    /// Returns the next line, including its line end, or `None` at the end of the input.
    pub fn next_line(&mut self) -> Result<Option<RawItem<'_>>, Error> {
        if !self.advance()? {
            return Ok(None);
        }
        Ok(Some(RawItem { line: self.line_number, text: &self.line }))
    }

    /// Does the same as [`Self::next_line`], but skips lines that hold only whitespace.
    pub fn next_non_blank_line(&mut self) -> Result<Option<RawItem<'_>>, Error> {
        while self.advance()? {
            if !self.line.trim_ascii().is_empty() {
                return Ok(Some(RawItem { line: self.line_number, text: &self.line }));
            }
        }
        Ok(None)
    }

    /// Reads the next line into `self.line`. Returns false at the end of the input.
    fn advance(&mut self) -> Result<bool, Error> {
        self.line.clear();
        self.line_number += 1;
        let result = self.input.by_ref().take(MAX_ITEM_BYTES as u64).read_until(b'\n', &mut self.line);
        let len = result.map_err(|error| Error::at_line(self.line_number, error))?;
        if len == MAX_ITEM_BYTES {
            return Err(Error::item_too_long(self.line_number));
        }
        Ok(len > 0)
    }
}

/// Makes a record whose value is a plain line. In binary input only `\n` ends a line, so a `\r` before it is kept.
pub fn to_record(line: &[u8], is_binary: bool) -> Record {
    let value = if is_binary { line.strip_suffix(b"\n").unwrap_or(line) } else { without_line_end(line) };
    Record { value: Some(Bytes::copy_from_slice(value)), ..Record::default() }
}
