//! Splits the first rows of a CSV file with one possible delimiter, and looks for the header among them.
//!
//! The header need not be the first row. People put comments above it, and *titles*: rows such as a report's name or
//! `Account:,12345678`, which are no part of the table.

use super::cells::{Dialect, Row, RowReader, is_blank, looks_like_number};
use crate::source::Sample;
use crate::{Error, Quote, key};

/// At most this many rows are examined.
pub const SAMPLE_ROWS: usize = 50;
/// A longer cell is unlikely to be the name of a column.
const MAX_LIKELY_NAME_BYTES: usize = 64;

/// The first rows of a file, as one delimiter splits them.
pub struct Candidate {
    pub delimiter: u8,
    rows: Vec<Row>,
    /// The most common number of cells among the rows that have several. It is 1 for a file of one column.
    pub width: usize,
    /// How many rows have `width` cells. It is 0 for a file of one column, so that any real table ranks higher.
    pub rows_of_width: usize,
}

/// Reads up to [`SAMPLE_ROWS`] rows. It stops at an error, which the reader of the whole file reports later.
fn read_rows(text: &[u8], delimiter: u8, quote: Option<Quote>) -> Vec<Row> {
    let mut reader = RowReader::new(text, Dialect { delimiter, quote, trims_cells: false });
    let mut rows = Vec::new();
    let mut row = Row::default();
    while rows.len() < SAMPLE_ROWS && reader.read(&mut row) == Ok(true) {
        rows.push(row.clone());
    }
    rows
}

/// Returns the sample without its last line, if the rest of that line has yet to be read.
fn complete_lines(sample: Sample<'_>) -> &[u8] {
    match memchr::memrchr(b'\n', sample.bytes) {
        Some(last_line_end) if !sample.is_whole => &sample.bytes[..last_line_end],
        _ => sample.bytes,
    }
}

fn looks_like_column_name(cell: &[u8]) -> bool {
    !cell.starts_with(b" ") && !looks_like_number(cell) && cell.len() <= MAX_LIKELY_NAME_BYTES
}

impl Candidate {
    pub fn new(sample: Sample<'_>, delimiter: u8, quote: Option<Quote>) -> Self {
        let text = complete_lines(sample);
        let mut rows = read_rows(text, delimiter, quote);
        if rows.len() <= 1 {
            // A bad quote may have stopped the reader. With quotes as text the layout can still be detected, so that
            // the quote is reported later, at its own row.
            rows = read_rows(text, delimiter, Some(Quote::None));
        }

        let count_rows_of = |width: usize| rows.iter().filter(|row| row.cell_count() == width).count();
        // Titles have one cell too, and can outnumber the rows of a short table. So a majority of one-cell rows means
        // a file of one column only if the last row is among them.
        let ends_with_one_cell = rows.last().is_none_or(|row| row.cell_count() == 1);
        let is_one_column = ends_with_one_cell && 2 * count_rows_of(1) > rows.len();
        let most_common = if is_one_column {
            None
        } else {
            // Of two widths that are equally common, the greater wins.
            let widths = rows.iter().map(Row::cell_count).filter(|width| *width > 1);
            widths.map(|width| (count_rows_of(width), width)).max()
        };
        let (rows_of_width, width) = most_common.unwrap_or((0, 1));
        Self { delimiter, rows, width, rows_of_width }
    }

    /// Keeps the file's first line from being taken for the header or a title.
    pub fn ignore_first_line(&mut self) {
        self.rows.retain(|row| row.line > 1);
    }

    /// Returns true if at least two rows, and three quarters of all rows, have the same width, and the first of those
    /// could be a header.
    pub fn looks_like_table(&self) -> bool {
        let is_regular = self.rows_of_width >= 2 && 4 * self.rows_of_width >= 3 * self.rows.len();
        let first_full_row = self.rows.iter().find(|row| row.cell_count() == self.width);
        is_regular && first_full_row.is_some_and(|row| row.cells().all(looks_like_column_name))
    }

    /// Returns the line of the first row that names all the key fields and could be a header. Returns `None` if no row
    /// does, or if there are no key fields.
    pub fn header_line_with(&self, key_fields: &[String]) -> Option<u64> {
        if key_fields.is_empty() {
            return None;
        }
        let names_all_key_fields = |row: &Row| {
            let names: Vec<_> = row.cells().map(String::from_utf8_lossy).collect();
            // A field that matches several names counts as found. That error is reported when the header is read.
            key_fields.iter().all(|field| key::find_field(names.iter().map(|name| &**name), field) != Ok(None))
        };
        // In a table of several columns, a row with one filled cell is a title, even if that cell names a key field.
        let is_wide_enough =
            |row: &Row| row.filled_cell_count() > 1 || self.used_width() <= 1 || self.lacks_only_first_name(row);
        let header = self
            .rows
            .iter()
            .find(|row| !self.is_comment_above_header(row) && names_all_key_fields(row) && is_wide_enough(row))?;
        Some(header.line)
    }

    /// Returns the line of the first row that is not a title or a comment. Fails if that row may not be the header.
    pub fn guess_header_line(&self) -> Result<u64, Error> {
        let first_table_row = self.rows.iter().find(|row| !self.is_title_or_comment(row));
        let Some(row) = first_table_row.or(self.rows.first()) else { return Ok(1) };

        let is_last_of_several = self.rows.len() > 1 && self.rows_below(row.line).next().is_none();
        if is_last_of_several {
            let cause = "it could be a header with no rows under it, or a row of a one-column file; give --delimiter";
            return Err(Error::at_line(row.line, cause));
        }
        let row_above = self.rows.iter().take_while(|other| other.line < row.line).last();
        if let Some(title) = row_above
            && self.could_title_be_header(title, row)
        {
            let cause = format!(
                "it has more cells than line {}, which could be the header or a title; put quotes around \
                 cells that hold the delimiter, or remove the title, or name a column with --key-field",
                title.line
            );
            return Err(Error::at_line(row.line, cause));
        }
        let number_cells = row.cells().filter(|cell| looks_like_number(cell)).count();
        let is_mostly_numbers = 2 * number_cells > row.filled_cell_count();
        if is_mostly_numbers && looks_like_number(row.cell(0)) {
            let cause = "it looks like data, and CSV needs a header; add a row of column names, or give --input lines";
            return Err(Error::at_line(row.line, cause));
        }
        Ok(row.line)
    }

    /// Returns true if the first row under the header is written like `a, b, c`. That row alone decides, because a slow
    /// pipe may not have delivered any more.
    pub fn has_space_after_delimiters(&self, header_line: u64) -> bool {
        self.rows_below(header_line).next().is_some_and(Row::has_space_after_delimiters)
    }

    /// Returns the number of the table's columns, without any at the right that are blank in every row.
    fn used_width(&self) -> usize {
        self.rows.iter().filter(|row| row.cell_count() == self.width).map(Row::used_width).max().unwrap_or(0)
    }

    fn rows_below(&self, line: u64) -> impl Iterator<Item = &Row> + Clone {
        self.rows.iter().filter(move |row| row.line > line)
    }

    /// Returns true if a row fills every column but the first. pandas and R write such a header over row labels.
    fn lacks_only_first_name(&self, row: &Row) -> bool {
        is_blank(row.cell(0)) && row.filled_cell_count() + 1 == self.used_width()
    }

    /// Returns true if a row is a comment, rather than a header such as `#id,name` that only starts like one. It is a
    /// comment only if a likelier header follows it.
    fn is_comment_above_header(&self, row: &Row) -> bool {
        if !row.looks_like_comment() {
            return false;
        }
        let mut rows_below = self.rows_below(row.line).filter(|other| !other.looks_like_comment());
        let could_next_be_header = rows_below.next().is_some_and(|next| !next.has_number());
        let is_unlike_header = row.cell(0).contains(&b' ') || row.cell_count() != self.width;
        // If numbers come only after the next row, then the data starts there, and the next row is its header.
        could_next_be_header && (is_unlike_header || rows_below.any(Row::has_number))
    }

    /// Returns true if a row seems to be no part of the table.
    fn is_title_or_comment(&self, row: &Row) -> bool {
        if self.is_comment_above_header(row) {
            return true;
        }
        let table_width = self.used_width();
        if table_width <= 1 || self.lacks_only_first_name(row) {
            return false;
        }
        let filled_cells = row.filled_cell_count();
        let is_mostly_blank = filled_cells <= table_width / 2;
        let is_short = row.cell_count() < table_width && filled_cells <= 2;
        let is_label = |index: usize| row.cell(index).ends_with(b":");
        let is_label_and_value = filled_cells == 2 && is_label(0) && !is_label(1);
        is_mostly_blank || is_short || is_label_and_value
    }

    /// Returns true if `title` could be the real header, and `row`, the next row, could be data that is wider only
    /// because its cells hold unquoted delimiters, as `Smith, John` does.
    fn could_title_be_header(&self, title: &Row, row: &Row) -> bool {
        if title.looks_like_comment() {
            return false;
        }
        if looks_like_number(row.cell(0)) {
            return true;
        }
        let is_on_next_line = title.line + 1 == row.line;
        let has_space_after_delimiter = row.cells().any(|cell| cell.starts_with(b" "));
        let title_fills_most_columns = 2 * title.filled_cell_count() > self.used_width();
        is_on_next_line && (has_space_after_delimiter || (title_fills_most_columns && row.has_number()))
    }
}
