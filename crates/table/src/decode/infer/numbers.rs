//! Finds the type that holds all the numbers of a column.

use foldhash::HashMap;

use crate::cells::{self, Number};
use crate::decode::csv::Csv;
use crate::schema::Type;

/// The digits that survive a trip through a double.
const DOUBLE_DIGITS: i32 = 17;
/// So many different values of a column are compared by their spelling.
const SPELLINGS_KEPT: usize = 2000;
/// A spreadsheet keeps a date as the days since 1899-12-30. These are from about 1950 to 2100.
const SERIAL_DATES: std::ops::Range<f64> = 18_000.0..73_000.0;

/// Whether text starts as `007` or `+4420` does, with something that a number would lose.
pub fn starts_like_a_code(text: &[u8]) -> bool {
    matches!(text, [b'0', b'0'..=b'9', ..] | [b'+', ..])
}

#[derive(Default)]
pub struct Numbers {
    pub count: u64,
    has_fraction: bool,
    exceeds_bigint: bool,
    exceeds_double: bool,
    /// The most digits before the point, and after it.
    whole_digits: i32,
    scale: i32,
    /// In a semicolon file, `1.234` is a fraction only if other cells show that a point is a decimal point.
    ambiguous_cell: Option<String>,
    has_decimal_point: bool,
    has_decimal_comma: bool,
    /// How each value was first spelt in CSV, by its digits and exponent.
    spellings: HashMap<(i128, i32), String>,
    /// Two cells that are one value.
    pub merged_cells: Option<(String, String)>,
    /// How many are in the range of a spreadsheet's serial dates.
    pub serial_dates: u64,
}

impl Numbers {
    /// Adds a number as JSON writes it.
    pub fn add(&mut self, text: &str) {
        let (digits, exponent) =
            Number::parse(text).map_or((99, 0), |number| (number.significant_digits(), number.exponent));
        self.count += 1;
        self.serial_dates += u64::from(text.parse().is_ok_and(|days: f64| SERIAL_DATES.contains(&days)));
        self.has_fraction |= text.contains(['.', 'e', 'E']);
        self.exceeds_bigint |= text.parse::<i64>().is_err();
        self.exceeds_double |= digits > DOUBLE_DIGITS || cells::double(text).is_none();
        self.whole_digits = self.whole_digits.max(digits + exponent);
        self.scale = self.scale.max(-exponent);
    }

    /// Adds a cell of CSV, unless it is no number, or is a code such as 007, +4420, 12E3 or a card's number.
    pub fn add_cell(&mut self, cell: &str, csv: Csv) -> bool {
        let text = csv.number(cell);
        let digits = text.strip_prefix('-').unwrap_or(&text).as_bytes();
        let is_code = starts_like_a_code(digits)
            || text.contains(['e', 'E']) && !text.contains(['.', '+', '-'])
            || digits.iter().all(u8::is_ascii_digit) && text.parse::<i64>().is_err();
        let Some(number) = Number::parse(&text).filter(|_| !is_code && !csv.has_doubtful_comma(cell)) else {
            return false;
        };
        self.add(&text);
        self.has_decimal_comma |= csv.delimiter == b';' && text != cell;
        if csv.is_ambiguous(cell) {
            self.ambiguous_cell.get_or_insert_with(|| cell.into());
        } else {
            self.has_decimal_point |= text == cell && cell.contains('.');
        }
        if self.merged_cells.is_none() {
            match self.spellings.get(&(number.digits, number.exponent)) {
                Some(first) if first != cell => self.merged_cells = Some((first.clone(), cell.into())),
                None if self.spellings.len() < SPELLINGS_KEPT => {
                    _ = self.spellings.insert((number.digits, number.exponent), cell.into())
                }
                _ => {}
            }
        }
        true
    }

    /// Gives a cell whose point may group thousands, if no other cell settles that.
    pub fn doubtful_cell(&self) -> Option<&str> {
        self.ambiguous_cell.as_deref().filter(|_| self.has_decimal_comma || !self.has_decimal_point)
    }

    /// Gives `None` if no type of number holds them all.
    pub fn kind(&self, has_non_finite: bool) -> Option<Type> {
        match self {
            _ if has_non_finite => (!self.exceeds_double).then_some(Type::Double),
            Self { exceeds_bigint: false, .. } => Some(Type::BigInt),
            Self { has_fraction: true, exceeds_double: false, .. } => Some(Type::Double),
            _ => (self.whole_digits + self.scale <= 38).then_some(Type::Decimal(38, self.scale as u8)),
        }
    }
}
