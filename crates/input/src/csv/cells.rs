//! Cuts CSV into rows and cells.
//!
//! The `csv` crate is not used, because it silently drops a quote that is out of place. Here such a quote is kept as
//! text, or is an error if it would join several rows into one.

use std::io::{BufRead, Read};

use memchr::memchr;

use crate::source::without_line_end;
use crate::{Error, MAX_ITEM_BYTES, Quote};

/// DOS programs end a file with this character, Ctrl-Z.
const DOS_END_OF_FILE: &[u8] = b"\x1a";

/// How a file writes its cells.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    /// The user's choice of what quotes mean. With `None`, a quote opens a cell as under [`Quote::Double`], except that
    /// in a tab-separated file a quoted cell that holds a tab is refused as ambiguous.
    pub quote: Option<Quote>,
    /// Whether the spaces around an unquoted cell are only padding, and are removed.
    pub trims_cells: bool,
}

/// The cells of one row, without their quotes and delimiters. A row that has been read has at least one cell.
#[derive(Clone, Default)]
pub struct Row {
    /// The line on which the row starts, counted from 1.
    pub line: u64,
    /// The contents of all the cells, end to end.
    bytes: Vec<u8>,
    /// The index in `bytes` at which each cell ends.
    cell_ends: Vec<usize>,
    pub has_quoted_cell: bool,
    /// Whether some delimiter is followed by a space.
    has_padded_cell: bool,
    /// Whether some delimiter is followed directly by the text of an unquoted cell.
    has_unpadded_cell: bool,
}

impl Row {
    pub fn cell_count(&self) -> usize {
        self.cell_ends.len()
    }

    /// Returns the total length of the cells.
    pub fn content_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn cell(&self, index: usize) -> &[u8] {
        let start = if index == 0 { 0 } else { self.cell_ends[index - 1] };
        &self.bytes[start..self.cell_ends[index]]
    }

    pub fn cells(&self) -> impl DoubleEndedIterator<Item = &[u8]> + ExactSizeIterator + Clone {
        (0..self.cell_count()).map(|index| self.cell(index))
    }

    /// Counts the cells up to and including the last one that is not blank.
    pub fn used_width(&self) -> usize {
        self.cells().rposition(|cell| !is_blank(cell)).map_or(0, |last| last + 1)
    }

    /// Counts the cells that are not blank.
    pub fn filled_cell_count(&self) -> usize {
        self.cells().filter(|cell| !is_blank(cell)).count()
    }

    /// Returns true if the row is written like `a, b, c`. Some delimiter must be followed by a space, and so must every
    /// delimiter that comes before an unquoted cell with any text.
    pub fn has_space_after_delimiters(&self) -> bool {
        self.has_padded_cell && !self.has_unpadded_cell
    }

    /// Returns true if quotes make the row span several lines, and those lines have just enough delimiters to be whole
    /// rows themselves. The quotes may then have been meant as text.
    pub fn may_be_several_rows(&self, delimiter: u8) -> bool {
        if !self.has_quoted_cell || self.cell_count() <= 1 {
            return false;
        }
        let count_in_cells = |byte: u8| memchr::memchr_iter(byte, &self.bytes).count();
        let extra_lines = count_in_cells(b'\n');
        let delimiters_per_row = self.cell_count() - 1;
        extra_lines > 0 && count_in_cells(delimiter) == extra_lines * delimiters_per_row
    }

    pub fn has_same_cells_as(&self, other: &Self) -> bool {
        self.cell_ends == other.cell_ends && self.bytes == other.bytes
    }

    /// Returns true if any cell looks like a number.
    pub fn has_number(&self) -> bool {
        self.cells().any(looks_like_number)
    }

    /// Returns true if the row starts with `//` or `#`. A lone `#` with other cells after it does not count, because it
    /// is the usual name of a column of row numbers.
    pub fn looks_like_comment(&self) -> bool {
        let Some(first_cell) = self.cells().next() else { return false };
        let names_row_numbers = first_cell == b"#" && self.cell_count() > 1;
        first_cell.starts_with(b"//") || (first_cell.starts_with(b"#") && !names_row_numbers)
    }

    /// Removes all cells, but keeps the line number and the buffers' capacity.
    fn clear_cells(&mut self) {
        self.bytes.clear();
        self.cell_ends.clear();
        self.has_quoted_cell = false;
        self.has_padded_cell = false;
        self.has_unpadded_cell = false;
    }
}

pub fn is_blank(cell: &[u8]) -> bool {
    cell.trim_ascii().is_empty()
}

/// Returns true if a cell has a digit, and otherwise only signs, spaces, points and commas.
pub fn looks_like_number(cell: &[u8]) -> bool {
    cell.iter().any(u8::is_ascii_digit) && cell.iter().all(|byte| b"0123456789.,-+ ".contains(byte))
}

/// A reader of CSV rows, which skips rows whose cells are all blank.
pub struct RowReader<R> {
    input: R,
    dialect: Dialect,
    lines_read: u64,
    /// The unparsed lines of the row that is being read. Every `start` and `end` below is an index into this.
    raw: Vec<u8>,
}

impl<R: BufRead> RowReader<R> {
    pub fn new(input: R, dialect: Dialect) -> Self {
        Self { input, dialect, lines_read: 0, raw: Vec::new() }
    }

    /// Reads the next row into `row`. Returns false at the end of the input.
    pub fn read(&mut self, row: &mut Row) -> Result<bool, Error> {
        loop {
            self.raw.clear();
            row.line = self.lines_read + 1;
            if !self.read_line(row.line)? {
                return Ok(false);
            }
            self.split_into_cells(row)?;
            let content = row.bytes.trim_ascii();
            if !content.is_empty() && content != DOS_END_OF_FILE {
                return Ok(true);
            }
        }
    }

    /// Appends a line to `self.raw`, for the row that starts on `first_line`. Returns false at the end of the input.
    fn read_line(&mut self, first_line: u64) -> Result<bool, Error> {
        let room_bytes = MAX_ITEM_BYTES - self.raw.len();
        self.lines_read += 1;
        let result = self.input.by_ref().take(room_bytes as u64).read_until(b'\n', &mut self.raw);
        let len = result.map_err(|error| Error::at_line(self.lines_read, error))?;
        if len == room_bytes {
            return Err(Error::item_too_long(first_line));
        }
        Ok(len > 0)
    }

    /// Returns the index at which the last line in `self.raw` ends, before its `\n` or `\r\n`.
    fn line_end(&self) -> usize {
        without_line_end(&self.raw).len()
    }

    /// Fills `row` with the cells of `self.raw`. More lines are read if a quoted cell goes on past the first.
    fn split_into_cells(&mut self, row: &mut Row) -> Result<(), Error> {
        row.clear_cells();
        let mut start = 0;
        loop {
            let quoted_end = self.copy_quoted_cell(start, row)?;
            let end = match quoted_end {
                Some(end) => end,
                None => self.copy_unquoted_cell(start, row),
            };
            let follows_delimiter = start > 0;
            if follows_delimiter && end > start {
                if self.raw[start] == b' ' {
                    row.has_padded_cell = true;
                } else if quoted_end.is_none() {
                    row.has_unpadded_cell = true;
                }
            }
            row.cell_ends.push(row.bytes.len());
            if end >= self.line_end() {
                return Ok(());
            }
            start = end + 1;
        }
    }

    /// Copies the cell at `start` into the row, and returns the index of the delimiter or line end that follows it.
    fn copy_unquoted_cell(&self, start: usize, row: &mut Row) -> usize {
        let rest = &self.raw[start..self.line_end()];
        let len = memchr(self.dialect.delimiter, rest).unwrap_or(rest.len());
        let cell = &rest[..len];
        row.bytes.extend_from_slice(if self.dialect.trims_cells { cell.trim_ascii() } else { cell });
        start + len
    }

    /// Returns the index of the first byte from `start` on that is not a space. A space that is the delimiter is not
    /// skipped.
    fn skip_spaces(&self, start: usize) -> usize {
        if self.dialect.delimiter == b' ' {
            return start;
        }
        start + self.raw[start..].iter().take_while(|byte| **byte == b' ').count()
    }

    /// Copies the quoted cell at `start` into the row, and returns the index of the delimiter or line end after it.
    ///
    /// Returns `None`, and leaves the row unchanged, if the cell is not quoted. That includes a cell such as
    /// `"Open" now`, whose quotes are text because more follows the closing one.
    fn copy_quoted_cell(&mut self, start: usize, row: &mut Row) -> Result<Option<usize>, Error> {
        let opening_quote = self.skip_spaces(start);
        if self.raw.get(opening_quote) != Some(&b'"') || self.dialect.quote == Some(Quote::None) {
            return Ok(None);
        }
        let opening_line = self.lines_read;
        let content_start = row.bytes.len();
        let closing_quote = self.copy_until_closing_quote(opening_quote + 1, row)?;
        let Some(end) = closing_quote.and_then(|closing_quote| self.cell_end_after(closing_quote)) else {
            if self.lines_read > opening_line {
                let cause =
                    "a quote that opens here is never closed; close it, or give --quote none if quotes are text";
                return Err(Error::at_line(opening_line, cause));
            }
            row.bytes.truncate(content_start);
            return Ok(None);
        };
        // Many programs that write tab-separated files never quote a cell, so a quote there may well be text.
        let may_quotes_be_text = self.dialect.delimiter == b'\t' && self.dialect.quote.is_none();
        if may_quotes_be_text && row.bytes[content_start..].contains(&b'\t') {
            let cause = "a quote here could be text, or open a cell with tabs in it; \
                         say which with --quote none or --quote double";
            return Err(Error::at_line(opening_line, cause));
        }
        row.has_quoted_cell = true;
        Ok(Some(end))
    }

    /// Returns the index of the delimiter or line end that follows a closing quote, or `None` if anything but spaces
    /// lies between the two.
    fn cell_end_after(&self, closing_quote: usize) -> Option<usize> {
        let end = self.skip_spaces(closing_quote + 1);
        let ends_cell = end >= self.line_end() || self.raw[end] == self.dialect.delimiter;
        ends_cell.then_some(end)
    }

    /// Copies a quoted cell's text from index `next` into the row, and turns each `""` into one quote.
    ///
    /// Returns the index of the closing quote, or `None` if the input ends before there is one.
    fn copy_until_closing_quote(&mut self, mut next: usize, row: &mut Row) -> Result<Option<usize>, Error> {
        loop {
            let Some(distance) = memchr(b'"', &self.raw[next..]) else {
                // The cell goes on in the next line.
                row.bytes.extend_from_slice(&self.raw[next..]);
                next = self.raw.len();
                if !self.read_line(row.line)? {
                    return Ok(None);
                }
                continue;
            };
            let quote = next + distance;
            row.bytes.extend_from_slice(&self.raw[next..quote]);
            let is_doubled = self.raw.get(quote + 1) == Some(&b'"');
            if !is_doubled {
                return Ok(Some(quote));
            }
            row.bytes.push(b'"');
            next = quote + 2;
        }
    }
}
