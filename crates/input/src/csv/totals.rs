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
const AVERAGES: [&str; 3] = ["average", "avg", "mean"];
/// Sums are kept for this many rows, which is more than people total by hand. After that only a label counts.
const ROWS_SUMMED: u64 = 100_000;

/// How much a row looks like a total.
#[derive(PartialEq)]
pub enum Likeness {
    None,
    /// It is one if no row follows it.
    IfLast,
    /// It has the label of a summary, but no sum.
    Doubtful,
    Certain,
}

/// What one column has held in the rows so far.
#[derive(Clone, Default)]
struct Column {
    sum: f64,
    /// That of the rows since the last total.
    section_sum: f64,
    numbers: u64,
    texts: u64,
    has_blank: bool,
}

impl Column {
    /// Whether it is of numbers, apart from a few cells such as `NA`.
    fn may_be_summed(&self) -> bool {
        self.texts <= self.numbers + 2
    }

    fn is_summed_by(&self, value: f64) -> bool {
        let is_near = |sum: &f64| *sum != 0.0 && (value - sum).abs() <= 1e-6 * sum.abs();
        self.may_be_summed() && self.numbers > 1 && [self.sum, self.section_sum].iter().any(is_near)
    }

    /// Whether a value could be its sum by chance, as 3 is after 1 and 2.
    fn is_short_for(&self, value: f64) -> bool {
        self.numbers < 4 && value.fract() == 0.0
    }
}

pub struct Totals {
    columns: Vec<Column>,
    rows: u64,
    delimiter: u8,
}

fn is_label(word: &str) -> bool {
    let is_same =
        |label: &&str| word.len() == label.len() && word.chars().flat_map(char::to_lowercase).eq(label.chars());
    LABELS.iter().any(is_same)
}

/// Reads a number roughly, with any sign of a currency and marks that group its digits.
fn amount(cell: &[u8], delimiter: u8) -> Option<f64> {
    let text = str::from_utf8(cell).ok()?.trim();
    if let Ok(plain) = text.parse() {
        return Some(plain).filter(|number: &f64| number.is_finite());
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
        let first = row.cells().find(|cell| !is_blank(cell)).and_then(|cell| str::from_utf8(cell).ok()).unwrap_or("");
        let label = first.trim().trim_end_matches(':');
        let has_label = is_label(label);
        let outer_words = [label.split(' ').next(), label.rsplit(' ').next()];
        let has_word_of_label = has_label || outer_words.into_iter().flatten().any(is_label);
        let is_summing = self.rows <= ROWS_SUMMED;
        if is_summing && has_word_of_label && self.sums_in(row).next().is_some() {
            Likeness::Certain
        } else if has_label && self.rows > 0 && row.filled() > 1
            || is_summing
                && self.is_out_of_pattern(row)
                && self.sums_in(row).any(|(column, sum)| !column.is_short_for(sum))
        {
            Likeness::IfLast
        } else if has_label || AVERAGES.iter().any(|word| label.eq_ignore_ascii_case(word)) {
            Likeness::Doubtful
        } else {
            Likeness::None
        }
    }

    /// Whether a cell is blank, or no number, where no row above has had that.
    fn is_out_of_pattern(&self, row: &Row) -> bool {
        self.columns.iter().zip(row.cells()).any(|(column, cell)| match is_blank(cell) {
            true => !column.has_blank,
            false => column.texts == 0 && amount(cell, self.delimiter).is_none(),
        })
    }

    /// Gives the row's values that are the sums of their columns.
    fn sums_in(&self, row: &Row) -> impl Iterator<Item = (&Column, f64)> {
        let values = self
            .columns
            .iter()
            .zip(row.cells())
            .filter_map(|(column, cell)| Some((column, amount(cell, self.delimiter)?)));
        values.filter(|(column, value)| column.is_summed_by(*value))
    }

    /// Takes in a row that is no total.
    pub fn add(&mut self, row: &Row) {
        self.rows += 1;
        for (column, cell) in self.columns.iter_mut().zip(row.cells()).filter(|_| self.rows <= ROWS_SUMMED) {
            if is_blank(cell) {
                column.has_blank = true;
            } else if let Some(value) = column.may_be_summed().then(|| amount(cell, self.delimiter)).flatten() {
                column.sum += value;
                column.section_sum += value;
                column.numbers += 1;
            } else {
                column.texts += 1;
            }
        }
    }

    /// Notes that a total has been left out, so that a subtotal after it starts from nothing.
    pub fn start_section(&mut self) {
        self.columns.iter_mut().for_each(|column| column.section_sum = 0.0);
    }
}
