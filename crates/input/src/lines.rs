//! Cuts an input into lines.

use std::io::{BufRead, Read};

use bytes::Bytes;
use weirgate_api::Record;

use crate::text::without_line_end;
use crate::{Error, ITEM_BYTES, too_long};

pub struct Lines<R> {
    input: R,
    line: Vec<u8>,
    number: u64,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, line: Vec::new(), number: 0 }
    }

    /// Gives the next line, with its end, and its number.
    pub fn next(&mut self, skips_blanks: bool) -> Result<Option<(u64, &[u8])>, Error> {
        loop {
            self.line.clear();
            self.number += 1;
            let read = self.input.by_ref().take(ITEM_BYTES as u64).read_until(b'\n', &mut self.line);
            match read.map_err(|error| Error::at(self.number, error))? {
                0 => return Ok(None),
                ITEM_BYTES => return Err(Error::at(self.number, too_long())),
                _ if skips_blanks && self.line.trim_ascii().is_empty() => {}
                _ => return Ok(Some((self.number, &self.line))),
            }
        }
    }
}

/// Makes a record of a plain line. In binary input only `\n` ends a line, so every other byte is kept.
pub fn record(line: &[u8], is_binary: bool) -> Record {
    let value = if is_binary { line.strip_suffix(b"\n").unwrap_or(line) } else { without_line_end(line) };
    Record { value: Some(Bytes::copy_from_slice(value)), ..Record::default() }
}
