//! Cuts CSV into rows and cells.
//!
//! The `csv` crate drops a quote that is out of place, and says nothing. Here such a quote stays as text, or is an error
//! where it would join rows.

use std::io::{BufRead, Read};

use memchr::memchr;

use crate::text::without_line_end;
use crate::{Error, ITEM_BYTES, Quote, too_long};

/// How a file writes its cells.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    /// If it is not given, quotes open cells, unless a file with tabs leaves that in doubt.
    pub quote: Option<Quote>,
    /// Whether the spaces around a cell are only there for the eye.
    pub is_spaced: bool,
}

#[derive(Clone, Default)]
pub struct Row {
    /// The line that it starts on.
    pub line: u64,
    bytes: Vec<u8>,
    /// Where each cell ends in `bytes`.
    ends: Vec<usize>,
    pub has_quoted_cell: bool,
    /// Whether some delimiter is followed by a space, and whether some is followed at once by a cell with no quotes.
    has_spaced_cell: bool,
    has_tight_cell: bool,
}

impl Row {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn cell(&self, index: usize) -> &[u8] {
        &self.bytes[index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]]
    }

    pub fn cells(&self) -> impl DoubleEndedIterator<Item = &[u8]> + ExactSizeIterator + Clone {
        (0..self.len()).map(|index| self.cell(index))
    }

    /// Counts the cells up to the last that is not blank.
    pub fn used_width(&self) -> usize {
        self.cells().rposition(|cell| !is_blank(cell)).map_or(0, |last| last + 1)
    }

    /// Counts the cells that are not blank.
    pub fn filled(&self) -> usize {
        self.cells().filter(|cell| !is_blank(cell)).count()
    }

    /// Whether a space follows every delimiter.
    pub fn is_spaced(&self) -> bool {
        self.has_spaced_cell && !self.has_tight_cell
    }

    /// Whether it spans lines that would each be a whole row, if its quotes were text.
    pub fn may_be_several(&self, delimiter: u8) -> bool {
        let count = |byte| memchr::memchr_iter(byte, &self.bytes).count();
        self.has_quoted_cell
            && self.len() > 1
            && count(b'\n') > 0
            && count(delimiter) == count(b'\n') * (self.len() - 1)
    }

    pub fn has_cells_of(&self, other: &Self) -> bool {
        self.ends == other.ends && self.bytes == other.bytes
    }
}

pub fn is_blank(cell: &[u8]) -> bool {
    cell.trim_ascii().is_empty()
}

/// Reads the rows that are not blank.
pub struct Reader<R> {
    input: R,
    dialect: Dialect,
    lines_read: u64,
    /// The lines of the row that is being read.
    raw: Vec<u8>,
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R, dialect: Dialect) -> Self {
        Self { input, dialect, lines_read: 0, raw: Vec::new() }
    }

    /// Reads the next row into `row`. Gives false at the end.
    pub fn read(&mut self, row: &mut Row) -> Result<bool, Error> {
        loop {
            self.raw.clear();
            row.line = self.lines_read + 1;
            if !self.read_line(row.line)? {
                return Ok(false);
            }
            self.split(row)?;
            // DOS programs end a file with Ctrl-Z.
            if !matches!(row.bytes.trim_ascii(), b"" | b"\x1a") {
                return Ok(true);
            }
        }
    }

    /// Adds a line to `raw`. Gives false at the end.
    fn read_line(&mut self, first_line: u64) -> Result<bool, Error> {
        let room = ITEM_BYTES - self.raw.len();
        self.lines_read += 1;
        let read = self.input.by_ref().take(room as u64).read_until(b'\n', &mut self.raw);
        match read.map_err(|error| Error::at(self.lines_read, error))? {
            len if len == room => Err(Error::at(first_line, too_long())),
            len => Ok(len > 0),
        }
    }

    /// Gives where the last line that has been read ends, before its `\n` or `\r\n`.
    fn line_end(&self) -> usize {
        without_line_end(&self.raw).len()
    }

    fn split(&mut self, row: &mut Row) -> Result<(), Error> {
        row.bytes.clear();
        row.ends.clear();
        (row.has_quoted_cell, row.has_spaced_cell, row.has_tight_cell) = (false, false, false);
        let mut start = 0;
        loop {
            let quoted_end = self.quoted_cell(start, row)?;
            let end = quoted_end.unwrap_or_else(|| self.plain_cell(start, row));
            if start > 0 && end > start {
                row.has_spaced_cell |= self.raw[start] == b' ';
                row.has_tight_cell |= self.raw[start] != b' ' && quoted_end.is_none();
            }
            row.ends.push(row.bytes.len());
            if end >= self.line_end() {
                return Ok(());
            }
            start = end + 1;
        }
    }

    /// Adds the cell that starts at `start` to the row, and gives where it ends.
    fn plain_cell(&self, start: usize, row: &mut Row) -> usize {
        let rest = &self.raw[start..self.line_end()];
        let cell = &rest[..memchr(self.dialect.delimiter, rest).unwrap_or(rest.len())];
        row.bytes.extend_from_slice(if self.dialect.is_spaced { cell.trim_ascii() } else { cell });
        start + cell.len()
    }

    fn after_spaces(&self, start: usize) -> usize {
        start + self.raw[start..].iter().take_while(|byte| **byte == b' ' && self.dialect.delimiter != b' ').count()
    }

    /// Does the same for a cell in quotes. It gives `None`, and adds nothing, if the cell is not one.
    fn quoted_cell(&mut self, start: usize, row: &mut Row) -> Result<Option<usize>, Error> {
        let opening = self.after_spaces(start);
        if self.raw.get(opening) != Some(&b'"') || self.dialect.quote == Some(Quote::None) {
            return Ok(None);
        }
        let (opening_line, cell_start) = (self.lines_read, row.bytes.len());
        let closing = self.copy_until_closing_quote(opening + 1, row)?;
        let end = closing.map(|closing| self.after_spaces(closing + 1));
        let end = end.filter(|end| *end >= self.line_end() || self.raw[*end] == self.dialect.delimiter);
        let is_doubtful =
            self.dialect.delimiter == b'\t' && self.dialect.quote.is_none() && row.bytes[cell_start..].contains(&b'\t');
        let cause = match (end, self.lines_read > opening_line) {
            (None, false) => {
                row.bytes.truncate(cell_start);
                return Ok(None);
            }
            (None, true) => {
                "a quote that opens here is never closed; close it, or give --quote none if quotes are text"
            }
            (Some(_), _) if is_doubtful => {
                "a quote here could be text, or open a cell with tabs in it; say which with --quote none or --quote double"
            }
            (Some(end), _) => {
                row.has_quoted_cell = true;
                return Ok(Some(end));
            }
        };
        Err(Error::at(opening_line, cause))
    }

    /// Copies a cell's text to the row, with `""` as one quote, and gives the place of its closing quote.
    fn copy_until_closing_quote(&mut self, mut next: usize, row: &mut Row) -> Result<Option<usize>, Error> {
        loop {
            let quote = memchr(b'"', &self.raw[next..]).map(|distance| next + distance);
            row.bytes.extend_from_slice(&self.raw[next..quote.unwrap_or(self.raw.len())]);
            next = match quote {
                Some(quote) if self.raw.get(quote + 1) != Some(&b'"') => return Ok(Some(quote)),
                Some(doubled) => {
                    row.bytes.push(b'"');
                    doubled + 2
                }
                None => self.raw.len(),
            };
            if quote.is_none() && !self.read_line(row.line)? {
                return Ok(None);
            }
        }
    }
}
