//! Turns each CSV row into a record whose value is a JSON object of strings, with a field for each column.

mod candidate;
mod cells;
mod layout;
mod totals;

use std::collections::HashSet;

use bytes::Bytes;
use weirgate_api::json::write_string;
use weirgate_api::text::{count, cut};
use weirgate_api::{CSV_HEADER, Header, Record};

use self::cells::{Dialect, Row, RowReader};
use self::layout::Layout;
pub use self::layout::looks_like_table;
use self::totals::{TotalDetector, TotalLikeness};
use crate::source::{Source, as_text};
use crate::{Error, Notes, Options, TotalRow, key};

/// A message quotes at most this much of a row.
const ROW_BYTES_SHOWN: usize = 60;
/// An estimate of what a field's name and punctuation take in a record's JSON, for sizing its buffer.
const FIELD_OVERHEAD_BYTES: usize = 16;

/// A reader of the records of one CSV input.
pub struct RecordReader<'a> {
    rows: RowReader<Source<'a>>,
    dialect: Dialect,
    header: Row,
    /// The row that is being turned into a record. Its buffers are reused for the next.
    row: Row,
    /// The result of reading the row after `row`, if that was needed to learn whether `row` is the last.
    /// `Some(Ok(None))` means that it is.
    read_ahead: Option<Result<Option<Row>, Error>>,
    /// The JSON text `"name":` of each column.
    field_prefixes: Vec<Vec<u8>>,
    /// The indexes of the columns that make up the key.
    key_columns: Vec<usize>,
    /// The delimiter, as the value of each record's [`CSV_HEADER`] header.
    delimiter: Bytes,
    totals: TotalDetector,
    total_row: Option<TotalRow>,
}

impl<'a> RecordReader<'a> {
    /// Detects the input's layout, and reads up to the end of its header.
    pub fn new(mut source: Source<'a>, options: &Options, notes: &mut Notes) -> Result<Self, Error> {
        let Layout { dialect, header_line } = Layout::detect(&mut source, options)?;
        let mut rows = RowReader::new(source, dialect);
        let header = read_header(&mut rows, header_line, options, notes)?;
        if dialect.trims_cells {
            notes.add(
                "a space follows every delimiter of the first row, so the spaces around cells are left out".into(),
            );
        }

        let at_header = |cause: String| Error::at_line(header_line, cause);
        let names = column_names(&header).map_err(at_header)?;
        let key_columns = find_key_columns(&names, &options.key_fields).map_err(at_header)?;
        Ok(Self {
            rows,
            dialect,
            header,
            row: Row::default(),
            read_ahead: None,
            field_prefixes: names.iter().map(|name| field_prefix(name)).collect(),
            key_columns,
            delimiter: vec![dialect.delimiter].into(),
            totals: TotalDetector::new(names.len(), dialect.delimiter),
            total_row: options.total_row,
        })
    }

    /// Returns the next row's line number and record, or `None` at the end of the input.
    pub fn next_record(&mut self, notes: &mut Notes) -> Result<Option<(u64, Record)>, Error> {
        while self.advance()? {
            self.note_doubtful_quotes(notes);
            if self.check_for_total(notes) {
                self.skip_total(notes)?;
                continue;
            }
            let line = self.row.line;
            let at_row = |cause: String| Error::at_line(line, cause);
            self.check_row_fits_header().map_err(at_row)?;
            let record = self.build_record().map_err(at_row)?;
            return Ok(Some((line, record)));
        }
        Ok(None)
    }

    /// Puts the next row into `self.row`. Returns false at the end of the input.
    fn advance(&mut self) -> Result<bool, Error> {
        let Some(read_ahead) = self.read_ahead.take() else { return self.rows.read(&mut self.row) };
        let Some(row) = read_ahead? else { return Ok(false) };
        self.row = row;
        Ok(true)
    }

    /// Tells the user if quotes in the current row were interpreted although they may have been meant as text.
    fn note_doubtful_quotes(&self, notes: &mut Notes) {
        if self.dialect.quote.is_some() {
            return;
        }
        if self.row.has_quoted_cell && self.dialect.delimiter == b'\t' {
            notes.add_once("quotes around a cell are left out; --quote none keeps them");
        }
        if self.row.may_be_several_rows(self.dialect.delimiter) {
            let line = self.row.line;
            notes
                .add(format!("quotes join line {line} and the next into one row; if they are text, give --quote none"));
        }
    }

    /// Returns true if the current row is a total of the rows above it. Any other row is added to the running sums.
    ///
    /// Under `--total-row keep` no row counts as a total, and no sums are kept.
    fn check_for_total(&mut self, notes: &mut Notes) -> bool {
        if self.total_row == Some(TotalRow::Keep) {
            return false;
        }
        let is_total = match self.totals.likeness(&self.row) {
            TotalLikeness::None => false,
            TotalLikeness::Certain => true,
            TotalLikeness::Doubtful => {
                let line = self.row.line;
                let shown = self.row_excerpt();
                notes.add(format!("line {line}, \"{shown}\", is taken as a record; remove it if it is a summary"));
                false
            }
            TotalLikeness::IfLast => self.peek_is_last_row(),
        };
        if !is_total {
            self.totals.add(&self.row);
        }
        is_total
    }

    /// Reads one row ahead, and returns true if there is none. The row, or the error, is kept for `advance`.
    fn peek_is_last_row(&mut self) -> bool {
        let mut next_row = Row::default();
        let read_ahead = self.rows.read(&mut next_row).map(|has_row| has_row.then_some(next_row));
        let is_last = matches!(read_ahead, Ok(None));
        self.read_ahead = Some(read_ahead);
        is_last
    }

    /// Leaves out the current row, which is a total. Fails if the user has not said what to do with totals.
    fn skip_total(&mut self, notes: &mut Notes) -> Result<(), Error> {
        let line = self.row.line;
        if self.total_row.is_none() {
            let advice = "leave it out with --total-row skip, or write it with --total-row keep";
            let cause = format!("\"{}\" looks like a total of the rows above; {advice}", self.row_excerpt());
            return Err(Error::at_line(line, cause));
        }
        notes.add(format!("line {line} is a total, and is left out"));
        self.totals.start_section();
        Ok(())
    }

    /// Returns the start of the current row, for a message.
    fn row_excerpt(&self) -> String {
        let cells: Vec<_> = self.row.cells().take(ROW_BYTES_SHOWN).collect();
        let joined = cells.join(&self.dialect.delimiter);
        cut(&String::from_utf8_lossy(&joined), ROW_BYTES_SHOWN).into()
    }

    /// Fails if the current row has more or fewer cells than the header, or is a copy of the header.
    fn check_row_fits_header(&self) -> Result<(), String> {
        let columns = self.field_prefixes.len();
        // Blank cells after the last column are only padding, so they do not count.
        let cells_within_columns = self.row.cell_count().min(columns);
        let cells = self.row.used_width().max(cells_within_columns);
        if cells != columns {
            let advice = if cells > columns {
                "name every column, and put quotes around a cell that holds the delimiter"
            } else {
                "complete the row or remove it"
            };
            return Err(format!("it has {} and the header has {columns}; {advice}", count(cells as u64, "cell")));
        }
        if columns > 1 && self.row.has_same_cells_as(&self.header) {
            return Err(
                "it repeats the header, as when files are joined; give the files one by one, or remove it".into()
            );
        }
        Ok(())
    }

    /// Makes a record of the current row, which must have a cell for every column.
    fn build_record(&self) -> Result<Record, String> {
        let cells = self.row.cells().take(self.field_prefixes.len()).map(as_text).collect::<Result<Vec<_>, _>>()?;
        // The content is doubled to leave room for escapes.
        let mut value = Vec::with_capacity(2 * self.row.content_bytes() + FIELD_OVERHEAD_BYTES * cells.len());
        for (prefix, cell) in self.field_prefixes.iter().zip(&cells) {
            let is_first_field = value.is_empty();
            value.push(if is_first_field { b'{' } else { b',' });
            value.extend_from_slice(prefix);
            write_string(&mut value, cell);
        }
        value.push(b'}');
        let key_cells: Vec<_> = self.key_columns.iter().map(|column| cells[*column]).collect();
        Ok(Record {
            key: if key_cells.is_empty() { None } else { Some(key::join(&key_cells)) },
            value: Some(value.into()),
            headers: vec![Header { name: CSV_HEADER.into(), value: Some(self.delimiter.clone()) }],
            ..Record::default()
        })
    }
}

/// Skips the rows above `header_line` and returns the header, which has no cells if the input has no such row.
///
/// It adds a note for each reason to doubt that this row is the header.
fn read_header(
    rows: &mut RowReader<Source<'_>>,
    header_line: u64,
    options: &Options,
    notes: &mut Notes,
) -> Result<Row, Error> {
    let mut header = Row::default();
    let mut has_skipped_rows = false;
    let mut row = Row::default();
    while rows.read(&mut row)? {
        if row.line >= header_line {
            header = row;
            break;
        }
        has_skipped_rows = true;
    }

    let mut note_doubt = |doubt: &str| notes.add(format!("line {header_line} is taken as the header, {doubt}"));
    if has_skipped_rows {
        note_doubt("and what is above it is left out");
    }
    if options.key_fields.is_empty() && header.has_number() {
        note_doubt("though it holds numbers");
    }
    if header.looks_like_comment() {
        note_doubt("though it could be a comment");
    }
    Ok(header)
}

/// Returns the trimmed names of the header's columns. Fails if a name is repeated, or if any but the first is blank.
fn column_names(header: &Row) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    let mut seen_names = HashSet::new();
    for (index, cell) in header.cells().take(header.used_width()).enumerate() {
        let name = match as_text(cell)?.trim() {
            // pandas and R write a first column of row labels, and leave it unnamed.
            "" if index == 0 => "column_1".to_owned(),
            "" => {
                return Err(format!(
                    "column {} of the header has no name; name it, or remove any title above the header",
                    index + 1
                ));
            }
            name => name.to_owned(),
        };
        let is_new = seen_names.insert(name.clone());
        if !is_new {
            return Err(format!("the header has two columns named {name:?}; rename one"));
        }
        names.push(name);
    }
    Ok(names)
}

/// Returns the index of each key field among the column names.
fn find_key_columns(names: &[String], key_fields: &[String]) -> Result<Vec<usize>, String> {
    // An empty input has no columns, and is not an error.
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let all_names = || names.iter().map(String::as_str);
    let mut columns = Vec::new();
    for field in key_fields {
        match key::find_field(all_names(), field)? {
            Some(column) => columns.push(column),
            None => return Err(key::describe_missing_field(all_names(), field)),
        }
    }
    Ok(columns)
}

/// Returns the JSON text `"name":`.
fn field_prefix(name: &str) -> Vec<u8> {
    let mut prefix = Vec::new();
    write_string(&mut prefix, name);
    prefix.push(b':');
    prefix
}
