//! A CSV row becomes a JSON object of strings.

mod cells;
mod layout;
mod totals;

use bytes::Bytes;
use weirgate_api::json::write_string;
use weirgate_api::text::{count, cut};
use weirgate_api::{CSV_HEADER, Header, Record};

use self::cells::{Dialect, Reader, Row};
use self::layout::Layout;
pub use self::layout::is_table;
use self::totals::{Likeness, Totals};
use crate::text::{Source, as_text};
use crate::{Error, Notes, Options, TotalRow, key};

const ROW_BYTES_SHOWN: usize = 60;

pub struct Rows<'a> {
    reader: Reader<Source<'a>>,
    dialect: Dialect,
    header: Row,
    row: Row,
    /// What came after `row`, if it had to be known whether that was the last.
    read_ahead: Option<Result<Option<Row>, Error>>,
    /// Each column's `"name":`.
    prefixes: Vec<Vec<u8>>,
    key_columns: Vec<usize>,
    delimiter: Bytes,
    totals: Totals,
    total_row: Option<TotalRow>,
}

fn prefix_of(name: &str) -> Vec<u8> {
    let mut prefix = Vec::new();
    write_string(&mut prefix, name);
    prefix.push(b':');
    prefix
}

impl<'a> Rows<'a> {
    pub fn new(mut source: Source<'a>, options: &Options, notes: &mut Notes) -> Result<Self, Error> {
        let Layout { dialect, header_line } = Layout::find(&mut source, options)?;
        let mut reader = Reader::new(source, dialect);
        let (mut header, mut row, mut has_titles) = (Row::default(), Row::default(), false);
        while reader.read(&mut row)? {
            if row.line >= header_line {
                header = row.clone();
                break;
            }
            has_titles = true;
        }
        let doubts = [
            (has_titles, "and what is above it is left out"),
            (options.key_fields.is_empty() && header.cells().any(layout::is_number), "though it holds numbers"),
            (layout::is_comment(&header), "though it could be a comment"),
        ];
        for (_, doubt) in doubts.iter().filter(|(holds, _)| *holds) {
            notes.add(format!("line {header_line} is taken as the header, {doubt}"));
        }
        if dialect.is_spaced {
            notes.add(
                "a space follows every delimiter of the first row, so the spaces around cells are left out".into(),
            );
        }

        let at_header = |cause| Error::at(header_line, cause);
        let names = column_names(&header).map_err(at_header)?;
        let all = || names.iter().map(String::as_str);
        let column = |field: &String| key::find(all(), field)?.ok_or_else(|| key::missing(all(), field));
        let key_fields = if names.is_empty() { &[][..] } else { &options.key_fields };
        Ok(Self {
            key_columns: key_fields.iter().map(column).collect::<Result<_, _>>().map_err(at_header)?,
            prefixes: all().map(prefix_of).collect(),
            delimiter: vec![dialect.delimiter].into(),
            totals: Totals::new(names.len(), dialect.delimiter),
            total_row: options.total_row,
            read_ahead: None,
            reader,
            dialect,
            header,
            row,
        })
    }

    pub fn next(&mut self, notes: &mut Notes) -> Result<Option<(u64, Record)>, Error> {
        while self.advance()? {
            let line = self.row.line;
            if self.row.has_quoted_cell && self.dialect.delimiter == b'\t' && self.dialect.quote.is_none() {
                notes.add_once("quotes around a cell are left out; --quote none keeps them");
            }
            if self.dialect.quote.is_none() && self.row.may_be_several(self.dialect.delimiter) {
                notes.add(format!(
                    "quotes join line {line} and the next into one row; if they are text, give --quote none"
                ));
            }
            if !self.is_total(notes) {
                let record = self.check_width().and_then(|()| self.record());
                return record.map(|record| Some((line, record))).map_err(|cause| Error::at(line, cause));
            }
            if self.total_row.is_none() {
                let advice = "leave it out with --total-row skip, or write it with --total-row keep";
                return Err(Error::at(
                    line,
                    format!("\"{}\" looks like a total of the rows above; {advice}", self.shown()),
                ));
            }
            notes.add(format!("line {line} is a total, and is left out"));
            self.totals.start_section();
        }
        Ok(None)
    }

    /// Makes `row` the next row. Gives false at the end.
    fn advance(&mut self) -> Result<bool, Error> {
        match self.read_ahead.take().transpose()? {
            None => self.reader.read(&mut self.row),
            Some(None) => Ok(false),
            Some(Some(row)) => {
                self.row = row;
                Ok(true)
            }
        }
    }

    fn is_total(&mut self, notes: &mut Notes) -> bool {
        if self.total_row == Some(TotalRow::Keep) {
            return false;
        }
        let is_total = match self.totals.likeness(&self.row) {
            Likeness::None => false,
            Likeness::Certain => true,
            Likeness::Doubtful => {
                let (line, shown) = (self.row.line, self.shown());
                notes.add(format!("line {line}, \"{shown}\", is taken as a record; remove it if it is a summary"));
                false
            }
            Likeness::IfLast => {
                let mut next = Row::default();
                let ahead = self.reader.read(&mut next).map(|has_row| has_row.then_some(next));
                matches!(self.read_ahead.insert(ahead), Ok(None))
            }
        };
        if !is_total {
            self.totals.add(&self.row);
        }
        is_total
    }

    /// Gives the start of the row, for a message.
    fn shown(&self) -> String {
        let cells = Vec::from_iter(self.row.cells().take(ROW_BYTES_SHOWN)).join(&self.dialect.delimiter);
        cut(&String::from_utf8_lossy(&cells), ROW_BYTES_SHOWN).into()
    }

    fn check_width(&self) -> Result<(), String> {
        let columns = self.prefixes.len();
        let cells = self.row.used_width().max(self.row.len().min(columns));
        if cells != columns {
            let advice = if cells > columns {
                "name every column, and put quotes around a cell that holds the delimiter"
            } else {
                "complete the row or remove it"
            };
            return Err(format!("it has {} and the header has {columns}; {advice}", count(cells as u64, "cell")));
        }
        if columns > 1 && self.row.has_cells_of(&self.header) {
            return Err(
                "it repeats the header, as when files are joined; give the files one by one, or remove it".into()
            );
        }
        Ok(())
    }

    fn record(&self) -> Result<Record, String> {
        let cells = self.row.cells().take(self.prefixes.len()).map(as_text).collect::<Result<Vec<_>, _>>()?;
        let mut value = Vec::with_capacity(2 * self.row.size() + 16 * cells.len());
        for (prefix, cell) in self.prefixes.iter().zip(&cells) {
            value.push(if value.is_empty() { b'{' } else { b',' });
            value.extend_from_slice(prefix);
            write_string(&mut value, cell);
        }
        value.push(b'}');
        let key_cells: Vec<_> = self.key_columns.iter().map(|column| cells[*column]).collect();
        Ok(Record {
            key: (!key_cells.is_empty()).then(|| key::join(&key_cells)),
            value: Some(value.into()),
            headers: vec![Header { name: CSV_HEADER.into(), value: Some(self.delimiter.clone()) }],
            ..Record::default()
        })
    }
}

fn column_names(header: &Row) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    let mut seen = std::collections::HashSet::new();
    for (index, cell) in header.cells().take(header.used_width()).enumerate() {
        let name = match as_text(cell)?.trim() {
            // pandas and R leave the row labels unnamed.
            "" if index == 0 => "column_1".to_owned(),
            "" => {
                return Err(format!(
                    "column {} of the header has no name; name it, or remove any title above the header",
                    index + 1
                ));
            }
            name => name.to_owned(),
        };
        if !seen.insert(name.clone()) {
            return Err(format!("the header has two columns named {name:?}; rename one"));
        }
        names.push(name);
    }
    Ok(names)
}
