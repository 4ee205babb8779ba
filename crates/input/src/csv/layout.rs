//! Finds a CSV file's delimiter and header from its first rows.

use std::cmp::Reverse;

use csv::ByteRecord;

use super::Table;
use crate::text::Source;
use crate::{Error, Options, key};

const DELIMITERS: [u8; 4] = *b",;\t|";
const SAMPLE_ROWS: usize = 50;
const SAMPLE_BYTES: usize = 1 << 20;

pub struct Layout {
    pub delimiter: u8,
    pub header_line: u64,
}

/// The sample as one delimiter splits it.
struct Split {
    delimiter: u8,
    rows: Vec<(u64, ByteRecord)>,
    /// The commonest number of cells, and how many rows have it.
    width: usize,
    agreeing: usize,
}

/// The cells up to the last that is not blank.
pub fn used_width(row: &ByteRecord) -> usize {
    (0..row.len()).rfind(|index| !row[*index].trim_ascii().is_empty()).map_or(0, |last| last + 1)
}

fn filled(row: &ByteRecord) -> usize {
    row.iter().filter(|cell| !cell.trim_ascii().is_empty()).count()
}

pub fn is_number(cell: &[u8]) -> bool {
    cell.iter().any(u8::is_ascii_digit) && cell.iter().all(|byte| b"0123456789.,-+ ".contains(byte))
}

impl Split {
    fn new(sample: &[u8], is_whole: bool, delimiter: u8) -> Self {
        let whole_lines =
            if is_whole { sample } else { &sample[..memchr::memrchr(b'\n', sample).unwrap_or(sample.len())] };
        let mut table = Table::new(whole_lines, delimiter);
        let rows = std::iter::from_fn(|| table.next().ok()?.map(|(line, row)| (line, row.clone())));
        let rows: Vec<_> = rows.take(SAMPLE_ROWS).collect();
        let count = |width| rows.iter().filter(|(_, row)| row.len() == width).count();
        // Titles can outnumber the rows of a short table, so rows of one cell count only if they end it.
        let is_one_column = rows.last().is_none_or(|(_, row)| row.len() == 1) && 2 * count(1) > rows.len();
        let widths = rows.iter().map(|(_, row)| row.len()).filter(|width| *width > 1 && !is_one_column);
        let (agreeing, width) = widths.map(|width| (count(width), width)).max().unwrap_or((0, 1));
        Self { delimiter, rows, width, agreeing }
    }

    fn line_naming(&self, fields: &[String]) -> Option<u64> {
        let has_fields = |row: &ByteRecord| {
            let names: Vec<_> = row
                .iter()
                .map(|cell| str::from_utf8(cell).map_or_else(|_| encoding_rs::WINDOWS_1252.decode(cell).0, Into::into))
                .collect();
            fields.iter().all(|field| key::find(names.iter().map(|name| &**name), field) != Ok(None))
        };
        let is_header =
            |row: &ByteRecord| !fields.is_empty() && has_fields(row) && (filled(row) > 1 || self.used_width() <= 1);
        self.rows.iter().find(|(_, row)| is_header(row)).map(|(line, _)| *line)
    }

    fn used_width(&self) -> usize {
        self.rows.iter().filter(|(_, row)| row.len() == self.width).map(|(_, row)| used_width(row)).max().unwrap_or(0)
    }

    /// The first row that fills the table's width. Those above it are titles.
    fn guess_header(&self) -> Result<u64, Error> {
        let width = self.used_width();
        let is_title =
            |row: &ByteRecord| width > 1 && (filled(row) <= width / 2 || row.len() < width && filled(row) <= 2);
        let Some((line, row)) = self.rows.iter().find(|(_, row)| !is_title(row)).or(self.rows.first()) else {
            return Ok(1);
        };
        if self.rows.len() > 1 && self.rows.last().is_some_and(|(last, _)| last == line) {
            let cause = "it could be a header with no rows under it, or a row of a one-column file; give --delimiter";
            return Err(Error::at(*line, cause));
        }
        let above = self.rows.iter().take_while(|(other, _)| other < line).last();
        if let Some((title_line, title)) = above
            && (is_number(&row[0])
                || row.iter().any(|cell| cell.starts_with(b" ")) && title_line + 1 == *line
                || 2 * filled(title) > width && title_line + 1 == *line && row.iter().any(is_number))
        {
            let cause = format!(
                "it has more cells than line {title_line}, which could be the header or a title; put quotes around \
                 cells that hold the delimiter, or remove the title, or name a column with --key-field"
            );
            return Err(Error::at(*line, cause));
        }
        if 2 * row.iter().filter(|cell| is_number(cell)).count() > filled(row) && is_number(&row[0]) {
            return Err(Error::at(
                *line,
                "it looks like data, and CSV needs a header; add a row of column names, or give --input lines",
            ));
        }
        Ok(*line)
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
            let mut splits: Vec<_> =
                delimiters.into_iter().map(|delimiter| Split::new(sample, is_whole, delimiter)).collect();
            splits.iter_mut().for_each(|split| split.rows.retain(|(line, _)| stated.is_none() || *line > 1));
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
        let (best, named) = (&splits[0], splits[0].line_naming(&options.key_fields));
        if let Some(rival) = splits.get(1).filter(|rival| {
            named.is_none() && best.width > 1 && (rival.agreeing, rival.width) == (best.agreeing, best.width)
        }) {
            let (one, other) = (best.delimiter as char, rival.delimiter as char);
            return Err(Error::whole(format!(
                "its delimiter could be {one:?} or {other:?}; say which with --delimiter"
            )));
        }
        Ok(Self { delimiter: best.delimiter, header_line: named.map_or_else(|| best.guess_header(), Ok)? })
    }
}

/// Whether nearly all of the sample splits alike, under what could be a header.
pub fn is_table(sample: &[u8], is_whole: bool) -> bool {
    DELIMITERS.into_iter().map(|delimiter| Split::new(sample, is_whole, delimiter)).any(|split| {
        let is_name = |cell: &[u8]| !cell.starts_with(b" ") && !is_number(cell) && cell.len() <= 64;
        let first = split.rows.iter().find(|(_, row)| row.len() == split.width);
        split.agreeing >= 2
            && 4 * split.agreeing >= 3 * split.rows.len()
            && first.is_some_and(|(_, row)| row.iter().all(is_name))
    })
}
