//! A CSV row becomes a JSON object of strings.

mod layout;

use std::io::{self, Read};

use bytes::Bytes;
use csv::ByteRecord;
use weirgate_api::json::write_string;
use weirgate_api::{CSV_HEADER, Header, Record};

use self::layout::Layout;
pub use self::layout::is_table;
use crate::text::{Decoder, Source};
use crate::{Error, ITEM_BYTES, Options, key, too_long};

/// Added as a last row. The csv crate lets a quote stay open at the end, and this row then joins its cell.
/// Its bytes are no delimiter, and no text in UTF-8 or Windows-1252.
const LAST_ROW: &[u8] = b"\n\x81\x8d\x8f\x90\x9d\n";

/// Fails once a row has taken more than its share of memory.
struct Limited<R> {
    input: R,
    left: usize,
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(out)?;
        self.left = self.left.checked_sub(len).ok_or_else(|| io::Error::other(too_long()))?;
        Ok(len)
    }
}

/// Rows that are not blank, with their line numbers.
struct Table<R> {
    reader: csv::Reader<Limited<io::Chain<R, &'static [u8]>>>,
    row: ByteRecord,
}

impl<R: Read> Table<R> {
    fn new(input: R, delimiter: u8) -> Self {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(delimiter).has_headers(false).flexible(true).terminator(csv::Terminator::Any(b'\n'));
        Self { reader: builder.from_reader(Limited { input: input.chain(LAST_ROW), left: 0 }), row: ByteRecord::new() }
    }

    fn next(&mut self) -> Result<Option<(u64, &ByteRecord)>, Error> {
        loop {
            self.reader.get_mut().left = ITEM_BYTES;
            let line_before = self.reader.position().line();
            let has_row = self.reader.read_byte_record(&mut self.row).map_err(|error| Error::at(line_before, error))?;
            let bytes = self.row.as_slice();
            let next_line = self.reader.position().line() - memchr::memchr_iter(b'\n', bytes).count() as u64;
            if !has_row || bytes == LAST_ROW.trim_ascii() {
                return Ok(None);
            }
            if bytes.ends_with(LAST_ROW) {
                return Err(Error::at(
                    next_line,
                    "a quote that opens here is never closed; close it, or double it if it is text",
                ));
            }
            // DOS programs end a file with Ctrl-Z.
            if !matches!(bytes.trim_ascii(), b"" | b"\x1a") {
                return Ok(Some((next_line - 1, &self.row)));
            }
        }
    }
}

pub struct Rows<'a> {
    table: Table<Source<'a>>,
    header: ByteRecord,
    /// Each column's `"name":`.
    prefixes: Vec<Vec<u8>>,
    key_columns: Vec<usize>,
    delimiter: Bytes,
}

impl<'a> Rows<'a> {
    pub fn new(mut source: Source<'a>, options: &Options, decoder: &mut Decoder) -> Result<Self, Error> {
        let Layout { delimiter, header_line } = Layout::find(&mut source, options)?;
        let mut table = Table::new(source, delimiter);
        let (mut header, mut titles) = (ByteRecord::new(), 0);
        while let Some((line, row)) = table.next()? {
            if line >= header_line {
                header = row.clone();
                break;
            }
            titles += 1;
        }
        if titles > 0 {
            decoder.notes.push(format!("line {header_line} is taken as the header, and what is above it is left out"));
        }

        if options.key_fields.is_empty() && header.iter().any(layout::is_number) {
            decoder.notes.push(format!("line {header_line} is taken as the header, though it holds numbers"));
        }

        let at_header = |cause| Error::at(header_line, cause);
        let names = column_names(&header, decoder).map_err(at_header)?;
        let all = || names.iter().map(String::as_str);
        let column = |field: &String| key::find(all(), field)?.ok_or_else(|| key::missing(all(), field));
        let key_fields = if header.is_empty() { &[][..] } else { &options.key_fields };
        let key_columns = key_fields.iter().map(column).collect::<Result<_, _>>().map_err(at_header)?;
        let prefix = |name: &String| {
            let mut prefix = Vec::new();
            write_string(&mut prefix, name);
            prefix.push(b':');
            prefix
        };
        Ok(Self {
            table,
            header,
            prefixes: names.iter().map(prefix).collect(),
            key_columns,
            delimiter: vec![delimiter].into(),
        })
    }

    pub fn next(&mut self, decoder: &mut Decoder) -> Result<Option<(u64, Record)>, Error> {
        let Some((line, row)) = self.table.next()? else { return Ok(None) };
        let (columns, cells) = (self.prefixes.len(), layout::used_width(row).max(row.len().min(self.prefixes.len())));
        if cells != columns {
            let advice = if cells > columns {
                "name every column, and put quotes around a cell that holds the delimiter"
            } else {
                "complete the row or remove it"
            };
            return Err(Error::at(
                line,
                format!(
                    "it has {} and the header has {columns}; {advice}",
                    weirgate_api::text::count(cells as u64, "cell")
                ),
            ));
        }
        if *row == self.header && columns > 1 {
            return Err(Error::at(
                line,
                "it repeats the header, as when files are joined; give the files one by one, or remove it",
            ));
        }
        let cells = row.iter().take(columns).map(|cell| decoder.decode(cell)).collect::<Result<Vec<_>, _>>();
        let cells = cells.map_err(|cause| Error::at(line, cause))?;
        let mut value = Vec::with_capacity(2 * row.as_slice().len() + 16 * columns);
        for (prefix, cell) in self.prefixes.iter().zip(&cells) {
            value.push(if value.is_empty() { b'{' } else { b',' });
            value.extend_from_slice(prefix);
            write_string(&mut value, cell);
        }
        value.push(b'}');
        let key_cells: Vec<_> = self.key_columns.iter().map(|column| &cells[*column]).collect();
        let record = Record {
            key: (!key_cells.is_empty()).then(|| key::join(&key_cells)),
            value: Some(value.into()),
            headers: vec![Header { name: CSV_HEADER.into(), value: Some(self.delimiter.clone()) }],
            ..Record::default()
        };
        Ok(Some((line, record)))
    }
}

fn column_names(header: &ByteRecord, decoder: &mut Decoder) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    let mut seen = std::collections::HashSet::new();
    for (index, cell) in header.iter().take(layout::used_width(header)).enumerate() {
        let name = match decoder.decode(cell)?.trim() {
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
