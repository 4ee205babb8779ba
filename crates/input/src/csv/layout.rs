//! Finds a CSV file's delimiter and header from its first rows.

use std::cmp::Reverse;

use super::cells::{Dialect, Reader, Row, is_blank};
use crate::text::Source;
use crate::{Error, Options, Quote, key};

const DELIMITERS: [u8; 4] = *b",;\t|";
const SAMPLE_ROWS: usize = 50;
const SAMPLE_BYTES: usize = 1 << 20;

pub struct Layout {
    pub dialect: Dialect,
    pub header_line: u64,
}

/// The sample as one delimiter splits it.
struct Split {
    delimiter: u8,
    rows: Vec<Row>,
    /// The commonest number of cells, and how many rows have it.
    width: usize,
    agreeing: usize,
}

pub fn is_number(cell: &[u8]) -> bool {
    cell.iter().any(u8::is_ascii_digit) && cell.iter().all(|byte| b"0123456789.,-+ ".contains(byte))
}

fn has_number(row: &Row) -> bool {
    row.cells().any(is_number)
}

/// Whether a row starts as a comment does. A lone `#` is the name of a column of row numbers.
pub fn is_comment(row: &Row) -> bool {
    row.cells()
        .next()
        .is_some_and(|first| first.starts_with(b"//") || first.starts_with(b"#") && (first != b"#" || row.len() == 1))
}

/// Reads the sample's first rows. A quote that would be refused is text here, so that the error can come at its row.
fn first_rows(sample: &[u8], delimiter: u8, quote: Option<Quote>) -> Vec<Row> {
    let read = |quote| {
        let (mut reader, mut rows, mut row) =
            (Reader::new(sample, Dialect { delimiter, quote, is_spaced: false }), Vec::new(), Row::default());
        while rows.len() < SAMPLE_ROWS && reader.read(&mut row) == Ok(true) {
            rows.push(row.clone());
        }
        rows
    };
    Some(read(quote)).filter(|rows| rows.len() > 1).unwrap_or_else(|| read(Some(Quote::None)))
}

impl Split {
    fn new(sample: &[u8], is_whole: bool, delimiter: u8, quote: Option<Quote>) -> Self {
        let whole_lines =
            if is_whole { sample } else { &sample[..memchr::memrchr(b'\n', sample).unwrap_or(sample.len())] };
        let rows = first_rows(whole_lines, delimiter, quote);
        let count = |width| rows.iter().filter(|row| row.len() == width).count();
        // Titles can outnumber the rows of a short table, so rows of one cell count only if they end it.
        let is_one_column = rows.last().is_none_or(|row| row.len() == 1) && 2 * count(1) > rows.len();
        let widths = rows.iter().map(Row::len).filter(|width| *width > 1 && !is_one_column);
        let (agreeing, width) = widths.map(|width| (count(width), width)).max().unwrap_or((0, 1));
        Self { delimiter, rows, width, agreeing }
    }

    fn line_naming(&self, fields: &[String]) -> Option<u64> {
        let has_fields = |row: &Row| {
            let names = Vec::from_iter(row.cells().map(String::from_utf8_lossy));
            fields.iter().all(|field| key::find(names.iter().map(|name| &**name), field) != Ok(None))
        };
        let is_header = |row: &&Row| {
            !fields.is_empty()
                && has_fields(row)
                && (row.filled() > 1 || self.used_width() <= 1 || self.lacks_only_first_name(row))
        };
        self.rows.iter().filter(|row| !self.is_comment_above_header(row)).find(is_header).map(|row| row.line)
    }

    fn used_width(&self) -> usize {
        self.rows.iter().filter(|row| row.len() == self.width).map(Row::used_width).max().unwrap_or(0)
    }

    fn rows_below(&self, line: u64) -> impl Iterator<Item = &Row> + Clone {
        self.rows.iter().filter(move |row| row.line > line)
    }

    /// pandas and R write such a header, over a first column of row labels.
    fn lacks_only_first_name(&self, row: &Row) -> bool {
        is_blank(row.cell(0)) && row.filled() + 1 == self.used_width()
    }

    /// A comment is told from a header that starts with `#` by there being a likelier header below it.
    fn is_comment_above_header(&self, row: &Row) -> bool {
        let mut below = self.rows_below(row.line).filter(|row| !is_comment(row));
        is_comment(row)
            && below.next().is_some_and(|next| !has_number(next))
            && (row.cell(0).contains(&b' ') || row.len() != self.width || below.any(has_number))
    }

    fn is_title(&self, row: &Row) -> bool {
        let width = self.used_width();
        let is_sparse = row.filled() <= width / 2 || row.len() < width && row.filled() <= 2;
        let is_label = |at: usize| row.cell(at).ends_with(b":");
        let is_label_and_value = row.filled() == 2 && is_label(0) && !is_label(1);
        self.is_comment_above_header(row)
            || width > 1 && (is_sparse || is_label_and_value) && !self.lacks_only_first_name(row)
    }

    /// The first row that fills the table's width. Those above it are titles.
    fn guess_header(&self) -> Result<u64, Error> {
        let Some(row) = self.rows.iter().find(|row| !self.is_title(row)).or(self.rows.first()) else { return Ok(1) };
        if self.rows.len() > 1 && self.rows_below(row.line).next().is_none() {
            let cause = "it could be a header with no rows under it, or a row of a one-column file; give --delimiter";
            return Err(Error::at(row.line, cause));
        }
        let above = self.rows.iter().take_while(|other| other.line < row.line).last();
        if let Some(title) = above.filter(|title| !is_comment(title))
            && (is_number(row.cell(0))
                || row.cells().any(|cell| cell.starts_with(b" ")) && title.line + 1 == row.line
                || 2 * title.filled() > self.used_width() && title.line + 1 == row.line && has_number(row))
        {
            let cause = format!(
                "it has more cells than line {}, which could be the header or a title; put quotes around \
                 cells that hold the delimiter, or remove the title, or name a column with --key-field",
                title.line
            );
            return Err(Error::at(row.line, cause));
        }
        if 2 * row.cells().filter(|cell| is_number(cell)).count() > row.filled() && is_number(row.cell(0)) {
            let cause = "it looks like data, and CSV needs a header; add a row of column names, or give --input lines";
            return Err(Error::at(row.line, cause));
        }
        Ok(row.line)
    }

    /// The first row decides it, since a slow pipe may have given no more.
    fn is_spaced(&self, header_line: u64) -> bool {
        self.rows_below(header_line).next().is_some_and(Row::is_spaced)
    }
}

impl Layout {
    pub fn find(source: &mut Source<'_>, options: &Options) -> Result<Self, Error> {
        let split_all = |sample: &[u8], is_whole| {
            // Excel reads and writes a first line such as `sep=;`.
            let stated =
                sample.strip_prefix(b"sep=").or(sample.strip_prefix(b"\"sep=")).and_then(<[u8]>::first).copied();
            let stated = stated.filter(u8::is_ascii);
            let delimiters = options.delimiter.or(stated).map_or(DELIMITERS.to_vec(), |only| vec![only]);
            let mut splits: Vec<_> = delimiters
                .into_iter()
                .map(|delimiter| Split::new(sample, is_whole, delimiter, options.quote))
                .collect();
            splits.iter_mut().for_each(|split| split.rows.retain(|row| stated.is_none() || row.line > 1));
            splits.sort_by_key(|split| {
                Reverse((
                    split.line_naming(&options.key_fields).is_some() && split.width > 1,
                    split.agreeing,
                    split.width,
                ))
            });
            splits
        };
        // A slow pipe need not fill the sample once the key fields have shown the header.
        let (sample, is_whole) = source.peek(|sample| {
            let lines = memchr::memchr_iter(b'\n', sample).count();
            let shows_header = || split_all(sample, false)[0].line_naming(&options.key_fields).is_some();
            sample.len() >= SAMPLE_BYTES || lines > SAMPLE_ROWS || lines > 1 && shows_header()
        });
        let splits = split_all(sample, is_whole);
        source.check()?;
        let (best, named) = (&splits[0], splits[0].line_naming(&options.key_fields));
        if let Some(rival) = splits.get(1).filter(|rival| {
            named.is_none() && best.width > 1 && (rival.agreeing, rival.width) == (best.agreeing, best.width)
        }) {
            let (one, other) = (best.delimiter as char, rival.delimiter as char);
            return Err(Error::whole(format!(
                "its delimiter could be {one:?} or {other:?}; say which with --delimiter"
            )));
        }
        let header_line = named.map_or_else(|| best.guess_header(), Ok)?;
        let dialect =
            Dialect { delimiter: best.delimiter, quote: options.quote, is_spaced: best.is_spaced(header_line) };
        Ok(Self { dialect, header_line })
    }
}

/// Whether nearly all of the sample splits alike, under what could be a header.
pub fn is_table(sample: &[u8], is_whole: bool) -> bool {
    DELIMITERS.into_iter().map(|delimiter| Split::new(sample, is_whole, delimiter, None)).any(|split| {
        let is_name = |cell: &[u8]| !cell.starts_with(b" ") && !is_number(cell) && cell.len() <= 64;
        let first = split.rows.iter().find(|row| row.len() == split.width);
        split.agreeing >= 2
            && 4 * split.agreeing >= 3 * split.rows.len()
            && first.is_some_and(|row| row.cells().all(is_name))
    })
}
