//! Detects a row that totals the rows above it. If such a row became a record, it would double every sum in a query.

use super::cells::{Row, is_blank};

/// The words, in lower case, with which people label a row of totals.
const TOTAL_LABELS: [&str; 14] = [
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
const AVERAGE_LABELS: [&str; 3] = ["average", "avg", "mean"];
/// Sums are kept for this many rows, which is more than people total by hand. After that only a label marks a total.
const MAX_ROWS_SUMMED: u64 = 100_000;
/// A column still counts as numeric if it has at most this many more cells of text, such as `NA`, than numbers.
const MAX_EXCESS_TEXT_CELLS: u64 = 2;
/// A value matches a sum if it differs by at most this fraction of the sum.
const SUM_TOLERANCE: f64 = 1e-6;
/// With fewer numbers than this in a column, a whole number may equal their sum by chance.
const MIN_NUMBERS_TO_RULE_OUT_CHANCE: u64 = 4;

/// How much a row looks like a total.
#[derive(PartialEq)]
pub enum TotalLikeness {
    /// The row is ordinary data.
    None,
    /// The row is a total if it is the last one in the input, and otherwise it is data.
    IfLast,
    /// The row has the label of a summary but no sum. It is taken as data, and the user is told.
    Doubtful,
    /// The row has both the label of a total and the sum of a column.
    Certain,
}

/// What one column has held in the rows so far.
#[derive(Clone, Default)]
struct ColumnStats {
    sum: f64,
    /// The sum of the rows since the last total, which is what a subtotal would show.
    section_sum: f64,
    number_cells: u64,
    text_cells: u64,
    has_blank_cell: bool,
}

impl ColumnStats {
    fn is_numeric(&self) -> bool {
        self.text_cells <= self.number_cells + MAX_EXCESS_TEXT_CELLS
    }

    /// Returns true if `value` is the sum of the whole column or of its current section. A sum of zero never matches.
    fn has_sum(&self, value: f64) -> bool {
        let is_near = |sum: f64| sum != 0.0 && (value - sum).abs() <= SUM_TOLERANCE * sum.abs();
        self.is_numeric() && self.number_cells > 1 && (is_near(self.sum) || is_near(self.section_sum))
    }

    /// Returns true if `value` could equal the column's sum by chance, as 3 does after 1 and 2.
    fn could_match_by_chance(&self, value: f64) -> bool {
        self.number_cells < MIN_NUMBERS_TO_RULE_OUT_CHANCE && value.fract() == 0.0
    }
}

/// Keeps a running sum of each column, and compares each new row with those sums.
pub struct TotalDetector {
    columns: Vec<ColumnStats>,
    /// The number of data rows so far.
    row_count: u64,
    delimiter: u8,
}

/// Returns true if `text` is one of [`TOTAL_LABELS`], in any letter case.
fn is_total_label(text: &str) -> bool {
    TOTAL_LABELS
        .iter()
        .any(|label| text.len() == label.len() && text.chars().flat_map(char::to_lowercase).eq(label.chars()))
}

/// Returns true if the first or the last word of `text` labels a total, as in `Total (2 items)` or `East Total`.
fn starts_or_ends_with_total_label(text: &str) -> bool {
    let first_word = text.split(' ').next();
    let last_word = text.rsplit(' ').next();
    first_word.is_some_and(is_total_label) || last_word.is_some_and(is_total_label)
}

/// Returns the row's first cell that is not blank, without surrounding spaces and final colons.
fn label_of(row: &Row) -> &str {
    let first_cell = row.cells().find(|cell| !is_blank(cell));
    let text = first_cell.and_then(|cell| str::from_utf8(cell).ok()).unwrap_or("");
    text.trim().trim_end_matches(':')
}

/// Parses a number leniently, and ignores currency symbols and thousands separators. Returns `None` for other text.
fn parse_amount(cell: &[u8], delimiter: u8) -> Option<f64> {
    let text = str::from_utf8(cell).ok()?.trim();
    if let Ok(number) = text.parse::<f64>() {
        return number.is_finite().then_some(number);
    }
    // A comma is the decimal point if no period follows it, unless the file uses commas as its delimiter.
    let has_decimal_comma = text.rfind(',') > text.rfind('.') && delimiter != b',';
    let point = if has_decimal_comma { ',' } else { '.' };
    // Letters and the separators of dates and times are kept, so that such cells fail to parse.
    let kept =
        text.chars().filter(|character| character.is_alphanumeric() || ['-', '/', ':', point].contains(character));
    let normalized: String = kept.map(|character| if character == point { '.' } else { character }).collect();
    normalized.parse().ok()
}

impl TotalDetector {
    pub fn new(column_count: usize, delimiter: u8) -> Self {
        Self { columns: vec![ColumnStats::default(); column_count], row_count: 0, delimiter }
    }

    /// Judges whether `row` is a total of the rows that have been added so far.
    pub fn likeness(&self, row: &Row) -> TotalLikeness {
        let label = label_of(row);
        let has_total_label = is_total_label(label);
        let mentions_total = has_total_label || starts_or_ends_with_total_label(label);
        if self.is_summing() && mentions_total && self.matching_sums(row).next().is_some() {
            return TotalLikeness::Certain;
        }
        let is_labelled_total = has_total_label && self.row_count > 0 && row.filled_cell_count() > 1;
        if is_labelled_total || self.looks_like_unlabelled_total(row) {
            return TotalLikeness::IfLast;
        }
        if has_total_label || AVERAGE_LABELS.iter().any(|word| label.eq_ignore_ascii_case(word)) {
            return TotalLikeness::Doubtful;
        }
        TotalLikeness::None
    }

    /// Returns true while the sums cover every row so far.
    fn is_summing(&self) -> bool {
        self.row_count <= MAX_ROWS_SUMMED
    }

    /// Returns true if a row is unlike those above it, and holds a column's sum that is unlikely to be chance.
    fn looks_like_unlabelled_total(&self, row: &Row) -> bool {
        self.is_summing()
            && self.breaks_pattern(row)
            && self.matching_sums(row).any(|(column, sum)| !column.could_match_by_chance(sum))
    }

    /// Returns true if a cell is the first blank in its column, or the first text.
    fn breaks_pattern(&self, row: &Row) -> bool {
        self.columns.iter().zip(row.cells()).any(|(column, cell)| {
            if is_blank(cell) {
                !column.has_blank_cell
            } else {
                column.text_cells == 0 && parse_amount(cell, self.delimiter).is_none()
            }
        })
    }

    /// Returns each value in the row that is the sum of its column, together with that column.
    fn matching_sums(&self, row: &Row) -> impl Iterator<Item = (&ColumnStats, f64)> {
        let values = self
            .columns
            .iter()
            .zip(row.cells())
            .filter_map(|(column, cell)| Some((column, parse_amount(cell, self.delimiter)?)));
        values.filter(|(column, value)| column.has_sum(*value))
    }

    /// Adds a data row to the sums.
    pub fn add(&mut self, row: &Row) {
        self.row_count += 1;
        if !self.is_summing() {
            return;
        }
        for (column, cell) in self.columns.iter_mut().zip(row.cells()) {
            if is_blank(cell) {
                column.has_blank_cell = true;
            } else if column.is_numeric()
                && let Some(value) = parse_amount(cell, self.delimiter)
            {
                column.sum += value;
                column.section_sum += value;
                column.number_cells += 1;
            } else {
                column.text_cells += 1;
            }
        }
    }

    /// Starts a new section after a total, so that the next subtotal is compared only with the rows that follow.
    pub fn start_section(&mut self) {
        for column in &mut self.columns {
            column.section_sum = 0.0;
        }
    }
}
