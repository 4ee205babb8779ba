//! Notices a row that sums the rows above it, since as a record it would double every sum.

use super::cells::{Row, is_blank};

const LABELS: [&str; 14] = [
    "total",
    "totals",
    "grand total",
    "subtotal",
    "sub-total",
    "sum",
    "summe",
    "gesamt",
    "totale",
    "totaal",
    "summa",
    "итого",
    "合計",
    "合计",
];
/// Sums are kept for this many rows, which is more than people total by hand. After that only a label counts.
const ROWS_SUMMED: u64 = 100_000;

/// How much a row looks like a total.
#[derive(PartialEq)]
pub enum Likeness {
    None,
    /// It is one if no row follows it.
    IfLast,
    Certain,
}

/// What one column has held in the rows so far.
#[derive(Clone, Default)]
struct Column {
    /// Of all the rows, and of those since the last total.
    sums: [f64; 2],
    numbers: u64,
    has_text: bool,
    has_blank: bool,
}

pub struct Totals {
    columns: Vec<Column>,
    rows: u64,
    delimiter: u8,
}

fn is_label(cell: &[u8]) -> bool {
    let cell = cell.trim_ascii();
    let word = cell.strip_suffix(b":").unwrap_or(cell);
    word.len() <= 12 && str::from_utf8(word).is_ok_and(|word| LABELS.iter().any(|label| is_same_word(word, label)))
}

fn is_same_word(word: &str, lowercase: &str) -> bool {
    word.len() == lowercase.len() && word.chars().flat_map(char::to_lowercase).eq(lowercase.chars())
}

/// Reads a number roughly, with any sign of a currency and marks that group its digits.
fn amount(cell: &[u8], delimiter: u8) -> Option<f64> {
    let text = str::from_utf8(cell).ok()?.trim();
    if let Ok(plain) = text.parse() {
        return Some(plain);
    }
    let has_decimal_comma = text.rfind(',') > text.rfind('.') && delimiter != b',';
    let point = if has_decimal_comma { ',' } else { '.' };
    let kept = text.chars().filter(|mark| mark.is_alphanumeric() || ['-', '/', ':', point].contains(mark));
    kept.map(|mark| if mark == point { '.' } else { mark }).collect::<String>().parse().ok()
}

impl Totals {
    pub fn new(width: usize, delimiter: u8) -> Self {
        Self { columns: vec![Column::default(); width], rows: 0, delimiter }
    }

    pub fn likeness(&self, row: &Row) -> Likeness {
        let has_label = row.cells().find(|cell| !is_blank(cell)).is_some_and(is_label) && row.filled() > 1;
        let is_summed = |row| self.rows <= ROWS_SUMMED && self.has_a_sum(row);
        match has_label {
            true if is_summed(row) => Likeness::Certain,
            true if self.rows > 0 => Likeness::IfLast,
            false if self.rows <= ROWS_SUMMED && self.is_out_of_pattern(row) && is_summed(row) => Likeness::IfLast,
            _ => Likeness::None,
        }
    }

    /// Whether a cell is blank, or no number, where no row above has had that.
    fn is_out_of_pattern(&self, row: &Row) -> bool {
        self.columns.iter().zip(row.cells()).any(|(column, cell)| match is_blank(cell) {
            true => !column.has_blank,
            false => !column.has_text && amount(cell, self.delimiter).is_none(),
        })
    }

    fn has_a_sum(&self, row: &Row) -> bool {
        let summed = self.columns.iter().zip(row.cells()).filter(|(column, _)| !column.has_text && column.numbers > 1);
        summed.into_iter().any(|(column, cell)| {
            let is_sum =
                |value: f64| column.sums.iter().any(|sum| *sum != 0.0 && (value - sum).abs() <= 1e-6 * sum.abs());
            amount(cell, self.delimiter).is_some_and(is_sum)
        })
    }

    /// Takes in a row that is no total.
    pub fn add(&mut self, row: &Row) {
        self.rows += 1;
        for (column, cell) in self.columns.iter_mut().zip(row.cells()).filter(|_| self.rows <= ROWS_SUMMED) {
            if is_blank(cell) {
                column.has_blank = true;
            } else if let Some(value) = (!column.has_text).then(|| amount(cell, self.delimiter)).flatten() {
                column.sums = column.sums.map(|sum| sum + value);
                column.numbers += 1;
            } else {
                column.has_text = true;
            }
        }
    }

    /// Notes that a total has been left out, so that a subtotal after it starts from nothing.
    pub fn start_section(&mut self) {
        self.columns.iter_mut().for_each(|column| column.sums[1] = 0.0);
    }
}
