//! Finds the type that holds all the numbers of a column.

use std::ops::Range;

use foldhash::HashMap;

use crate::decode::csv::Csv;
use crate::schema::{MAX_DECIMAL_DIGITS, Type};
use weirgate_formats::cells::{self, Number};

/// A number with more significant digits than this would lose some of them as a double.
pub const MAX_DOUBLE_DIGITS: i32 = 17;
/// A number that is too long to parse counts as having this many digits, which is more than any type holds.
const TOO_MANY_DIGITS: i32 = 99;
/// The spellings of this many different values of a column are remembered.
const MAX_SPELLINGS: usize = 2000;
/// A spreadsheet keeps a date as the number of days since 1899-12-30. This range is from about 1950 to 2100.
const SERIAL_DATES: Range<f64> = 18_000.0..73_000.0;

/// Returns true if `text` starts as `007` or `+4420` does, with something that would be lost if it became a number.
pub fn starts_like_a_code(text: &[u8]) -> bool {
    matches!(text, [b'0', b'0'..=b'9', ..] | [b'+', ..])
}

/// Returns true if `text` is more likely an identifier than a quantity, such as `007`, `12E3` or a card's number.
fn is_code(text: &str) -> bool {
    let unsigned = text.strip_prefix('-').unwrap_or(text).as_bytes();
    let has_bare_exponent = text.contains(['e', 'E']) && !text.contains(['.', '+', '-']);
    let is_too_long_for_bigint = unsigned.iter().all(u8::is_ascii_digit) && text.parse::<i64>().is_err();
    starts_like_a_code(unsigned) || has_bare_exponent || is_too_long_for_bigint
}

/// Summarises the numbers that have been seen in one column.
#[derive(Default)]
pub struct Numbers {
    pub count: u64,
    /// This is set if a number was written with a point or an exponent.
    has_fraction: bool,
    /// This is set if a number was not written as an integer that a `BIGINT` holds.
    exceeds_bigint: bool,
    /// This is set if a number would lose digits as a `DOUBLE`.
    exceeds_double: bool,
    max_digits_before_point: i32,
    max_digits_after_point: i32,
    /// The first cell such as `1.234` in a semicolon file. It is a fraction only if other cells show that the file uses
    /// a decimal point, which the next two fields track.
    ambiguous_cell: Option<String>,
    has_decimal_point: bool,
    has_decimal_comma: bool,
    /// The CSV cell in which each value first appeared. The key is the value's digits and exponent.
    first_spellings: HashMap<(i128, i32), String>,
    /// The first two different cells that have the same value, such as `1.10` and `1.1`.
    pub merged_cells: Option<(String, String)>,
    /// How many of the numbers are in the range of a spreadsheet's serial dates.
    pub serial_dates: u64,
}

impl Numbers {
    /// Adds a number that is written as JSON would have it.
    pub fn add(&mut self, text: &str) {
        let (digits, exponent) = match Number::parse(text) {
            Some(number) => (number.significant_digits(), number.exponent),
            None => (TOO_MANY_DIGITS, 0),
        };
        self.count += 1;
        if text.parse().is_ok_and(|days: f64| SERIAL_DATES.contains(&days)) {
            self.serial_dates += 1;
        }
        self.has_fraction |= text.contains(['.', 'e', 'E']);
        self.exceeds_bigint |= text.parse::<i64>().is_err();
        self.exceeds_double |= digits > MAX_DOUBLE_DIGITS || cells::double(text).is_none();
        self.max_digits_before_point = self.max_digits_before_point.max(digits + exponent);
        self.max_digits_after_point = self.max_digits_after_point.max(-exponent);
    }

    /// Adds a CSV cell and returns true, if the cell is a number. A code such as `007` does not count as a number.
    pub fn try_add_cell(&mut self, cell: &str, csv: Csv) -> bool {
        let text = csv.to_json_number(cell);
        if is_code(&text) || csv.has_ambiguous_comma(cell) {
            return false;
        }
        let Some(number) = Number::parse(&text) else { return false };
        self.add(&text);

        let was_rewritten = text != cell;
        self.has_decimal_comma |= csv.delimiter == b';' && was_rewritten;
        if csv.has_ambiguous_point(cell) {
            self.ambiguous_cell.get_or_insert_with(|| cell.into());
        } else {
            self.has_decimal_point |= !was_rewritten && cell.contains('.');
        }
        if self.merged_cells.is_none() {
            self.compare_spelling(cell, &number);
        }
        true
    }

    /// Sets `merged_cells` if an earlier cell spelt the same number differently.
    fn compare_spelling(&mut self, cell: &str, number: &Number) {
        let value = (number.digits, number.exponent);
        match self.first_spellings.get(&value) {
            Some(first) if first != cell => self.merged_cells = Some((first.clone(), cell.into())),
            None if self.first_spellings.len() < MAX_SPELLINGS => {
                self.first_spellings.insert(value, cell.into());
            }
            _ => {}
        }
    }

    /// Returns a cell whose point may group thousands, unless the other cells show that it is a decimal point.
    pub fn unresolved_cell(&self) -> Option<&str> {
        let is_resolved = self.has_decimal_point && !self.has_decimal_comma;
        if is_resolved { None } else { self.ambiguous_cell.as_deref() }
    }

    /// Returns the type that holds all the numbers, or `None` if no number type does.
    pub fn infer_type(&self) -> Option<Type> {
        if !self.exceeds_bigint {
            return Some(Type::BigInt);
        }
        if self.has_fraction && !self.exceeds_double {
            return Some(Type::Double);
        }
        let digits = self.max_digits_before_point + self.max_digits_after_point;
        let fits_decimal = digits <= i32::from(MAX_DECIMAL_DIGITS);
        fits_decimal.then_some(Type::Decimal(MAX_DECIMAL_DIGITS, self.max_digits_after_point as u8))
    }

    /// Returns true if a `DOUBLE` holds all the numbers.
    pub fn fits_double(&self) -> bool {
        !self.exceeds_double
    }
}
