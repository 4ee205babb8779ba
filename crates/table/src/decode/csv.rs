//! Reads numbers from the cells of a CSV file.
//!
//! `produce` turns each row of such a file into a JSON object whose values are all strings. It puts the file's
//! delimiter in a header, which is the only clue to how the file writes its numbers.

use std::borrow::Cow;

use weirgate_api::CSV_HEADER;
use weirgate_record::RecordRef;

const CURRENCIES: [char; 6] = ['$', '£', '€', '¥', '₹', '₩'];
/// This is Unicode's minus sign, which is not the ASCII hyphen.
const MINUS_SIGN: char = '\u{2212}';
const NO_BREAK_SPACE: char = '\u{a0}';
const NARROW_NO_BREAK_SPACE: char = '\u{202f}';
/// Each group of thousands has this many digits, except that the first may have fewer.
const GROUP_DIGITS: usize = 3;

/// Removes the currency symbol from an amount such as `£2.50` or `-$3`.
///
/// It also rewrites the forms that accountants use: `($3)` and `3-` become `-3`, and `$-` becomes `0`.
pub fn without_currency(cell: &str) -> Cow<'_, str> {
    if let Some(amount) = cell.strip_prefix(CURRENCIES).or_else(|| cell.strip_suffix(CURRENCIES)) {
        let amount = amount.trim();
        if amount == "-" {
            return "0".into();
        }
        // `Csv::is_ambiguous_amount` takes an owned result as the sign that the cell is an amount.
        return Cow::Owned(with_sign_first(amount).into_owned());
    }
    if let Some(magnitude) = in_parentheses(cell).or_else(|| cell.strip_prefix('-')) {
        let without_symbol = magnitude.trim_matches(CURRENCIES);
        if without_symbol.len() < magnitude.len() {
            return format!("-{}", without_symbol.trim()).into();
        }
    }
    with_sign_first(cell)
}

/// Returns the text inside the parentheses, if they enclose all of `text`.
fn in_parentheses(text: &str) -> Option<&str> {
    text.strip_prefix('(')?.strip_suffix(')')
}

/// Rewrites the negative amounts `(3)` and `3-` as `-3`. Any other text is returned as it is.
fn with_sign_first(amount: &str) -> Cow<'_, str> {
    match in_parentheses(amount).or_else(|| amount.strip_suffix('-')) {
        Some(magnitude) if magnitude.starts_with(|digit: char| digit.is_ascii_digit()) => {
            format!("-{magnitude}").into()
        }
        _ => amount.into(),
    }
}

/// Returns true if `digits` could be what comes before a number's first thousands separator.
fn is_first_group(digits: &str) -> bool {
    (1..=GROUP_DIGITS).contains(&digits.len()) && !digits.starts_with('0')
}

/// Returns true if `separator` appears once in `cell`, at a place where it could group thousands, as in `1,234`.
fn could_group_thousands(cell: &str, separator: char) -> bool {
    let Some((first, rest)) = cell.trim().trim_start_matches('-').split_once(separator) else { return false };
    is_first_group(first) && rest.len() == GROUP_DIGITS && rest.bytes().all(|digit| digit.is_ascii_digit())
}

/// Returns true if `separator` splits the whole part of a number into proper groups of thousands.
fn has_proper_groups(whole: &str, separator: char) -> bool {
    let mut groups = whole.trim_start_matches('-').split(separator);
    groups.next().is_some_and(is_first_group) && groups.all(|digits| digits.len() == GROUP_DIGITS)
}

/// The characters with which a number groups its thousands and starts its fraction.
struct Separators {
    thousands: char,
    decimal: char,
}

/// These are the separators of `1,234.5`.
const DECIMAL_POINT: Separators = Separators { thousands: ',', decimal: '.' };
/// These are the separators of `1.234,5`.
const DECIMAL_COMMA: Separators = Separators { thousands: '.', decimal: ',' };

/// The dialect of the CSV file that a record came from.
#[derive(Clone, Copy)]
pub struct Csv {
    pub delimiter: u8,
}

impl Csv {
    /// Reads the dialect from a record's headers. Returns `None` if the record did not come from a CSV file.
    pub fn of(record: RecordRef<'_>) -> Option<Self> {
        let (_, delimiter) = record.body.headers().find(|(name, _)| *name == CSV_HEADER.as_bytes())?;
        Some(Self { delimiter: *delimiter?.first()? })
    }

    /// Returns true if the point in `cell` may either group thousands or start a fraction. That is so of `1.234` in a
    /// file whose delimiter is a semicolon.
    pub fn has_ambiguous_point(self, cell: &str) -> bool {
        self.delimiter == b';' && could_group_thousands(cell, '.')
    }

    /// Returns true if `cell` is an amount of money with an ambiguous point, such as `1.000 €`. Few currencies have
    /// three decimal places, so that point is never taken to start a fraction.
    pub fn is_ambiguous_amount(self, cell: &str) -> bool {
        self.delimiter == b';'
            && matches!(without_currency(cell.trim()), Cow::Owned(amount) if self.has_ambiguous_point(&amount))
    }

    /// Returns true if a comma in `cell` may separate the items of a list, rather than be part of a number. Such a
    /// cell is read as a number only in a column that is declared as one.
    pub fn has_ambiguous_comma(self, cell: &str) -> bool {
        !matches!(self.delimiter, b',' | b';') && cell.contains(',')
    }

    /// Rewrites a number as JSON would have it, with no thousands separators and with a decimal point.
    ///
    /// A semicolon file may have `1,5` and `1.234,5`, and a comma file may have `1,234.5`. A file with any other
    /// delimiter may use either style, so there `1,234` stays as it is. So does a cell whose groups are irregular.
    pub fn to_json_number(self, cell: &str) -> Cow<'_, str> {
        if let Some(unsigned) = cell.strip_prefix(MINUS_SIGN).filter(|rest| !rest.starts_with(MINUS_SIGN)) {
            return format!("-{}", self.to_json_number(unsigned)).into();
        }
        let Some(Separators { thousands, decimal }) = self.separators_in(cell) else { return cell.into() };
        let (whole, fraction) = match cell.split_once(decimal) {
            Some((whole, fraction)) => (whole, Some(fraction)),
            None => (cell, None),
        };
        if whole.contains(thousands) && !has_proper_groups(whole, thousands) {
            return cell.into();
        }
        let mut number = whole.replace(thousands, "");
        if let Some(fraction) = fraction {
            number.push('.');
            number.push_str(fraction);
        }
        number.into()
    }

    /// Works out which separators a number uses. Returns `None` if it needs no rewriting, or if they are not certain.
    fn separators_in(self, cell: &str) -> Option<Separators> {
        if cell.contains(['\'', '’']) {
            let apostrophe = if cell.contains('’') { '’' } else { '\'' };
            return Some(Separators { thousands: apostrophe, decimal: '.' });
        }
        let has_comma = cell.contains(',');
        if self.delimiter == b';' {
            if let Some(space) = cell.chars().find(|letter| matches!(*letter, NO_BREAK_SPACE | NARROW_NO_BREAK_SPACE)) {
                return Some(Separators { thousands: space, decimal: ',' });
            }
            return (has_comma || cell.matches('.').count() > 1).then_some(DECIMAL_COMMA);
        }
        if !has_comma {
            return None;
        }
        if self.delimiter == b',' {
            return Some(DECIMAL_POINT);
        }
        let has_point_after_comma = cell.rfind('.') > cell.rfind(',');
        if has_point_after_comma {
            Some(DECIMAL_POINT)
        } else if could_group_thousands(cell, ',') {
            None
        } else {
            Some(DECIMAL_COMMA)
        }
    }
}

#[test]
fn numbers_are_respelt_as_json_has_them() {
    let respelt = |delimiter, cells: [&'static str; 4]| cells.map(|cell| Csv { delimiter }.to_json_number(cell));
    assert_eq!(respelt(b';', ["1,5", "-1.234,5", "1.5", "1.2.3"]), ["1.5", "-1234.5", "1.5", "1.2.3"]);
    assert_eq!(
        respelt(b';', ["1\u{a0}234,5", "1\u{202f}200", "\u{2212}1,5", "1 200"]),
        ["1234.5", "1200", "-1.5", "1 200"]
    );
    assert_eq!(respelt(b',', ["1,234.5", "1,5", "0,125", "1'234.5"]), ["1234.5", "1,5", "0,125", "1234.5"]);
    assert_eq!(respelt(b'\t', ["0,75", "1.234,5", "1,234.5", "1,234"]), ["0.75", "1234.5", "1234.5", "1,234"]);
    assert_eq!(
        ["1.000 €", "1.000", "1,50 €"].map(|cell| Csv { delimiter: b';' }.is_ambiguous_amount(cell)),
        [true, false, false]
    );
    assert_eq!(["£2.50", "-$3", "2,50 €", "7"].map(without_currency), ["2.50", "-3", "2,50", "7"]);
    let negatives = ["($4.5)", "(4.5)", "$ (4.5)", "4.5-", "-4.5 €", "-4.5", "(4.5 €)"];
    assert_eq!(negatives.map(without_currency), ["-4.5"; 7]);
    assert_eq!(["$ -", "-", "(none)"].map(without_currency), ["0", "-", "(none)"]);
}
