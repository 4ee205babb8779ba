//! Reads the cells of a record that `produce` made from CSV, which are all strings.

use std::borrow::Cow;

use weirgate_api::CSV_HEADER;
use weirgate_record::RecordRef;

const CURRENCIES: [char; 6] = ['$', '£', '€', '¥', '₹', '₩'];

/// Gives an amount such as `£2.50` or `-$3` without its sign of a currency. An accountant's `($3)` and `3-` become `-3`, and
/// `$-` becomes `0`.
pub fn without_currency(cell: &str) -> Cow<'_, str> {
    let in_parentheses = cell.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    if let Some(amount) = cell.strip_prefix(CURRENCIES).or_else(|| cell.strip_suffix(CURRENCIES)) {
        return if amount.trim() == "-" { "0".into() } else { with_sign_first(amount.trim()).into_owned().into() };
    }
    match in_parentheses.or_else(|| cell.strip_prefix('-')).map(|size| (size, size.trim_matches(CURRENCIES))) {
        Some((size, bare)) if bare.len() < size.len() => format!("-{}", bare.trim()).into(),
        _ => with_sign_first(cell),
    }
}

fn with_sign_first(amount: &str) -> Cow<'_, str> {
    let in_parentheses = amount.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    match in_parentheses.or_else(|| amount.strip_suffix('-')) {
        Some(size) if size.starts_with(|digit: char| digit.is_ascii_digit()) => format!("-{size}").into(),
        _ => amount.into(),
    }
}

/// Whether `mark` stands where it could group thousands, and nowhere else.
fn is_one_group(cell: &str, mark: char) -> bool {
    let is_group = |(whole, rest): (&str, &str)| {
        (1..=3).contains(&whole.len())
            && !whole.starts_with('0')
            && rest.len() == 3
            && rest.bytes().all(|digit| digit.is_ascii_digit())
    };
    cell.trim().trim_start_matches('-').split_once(mark).is_some_and(is_group)
}

/// How a record that came from CSV writes its cells.
#[derive(Clone, Copy)]
pub struct Csv {
    pub delimiter: u8,
}

impl Csv {
    pub fn of(record: RecordRef<'_>) -> Option<Self> {
        let (_, delimiter) = record.body.headers().find(|(name, _)| *name == CSV_HEADER.as_bytes())?;
        Some(Self { delimiter: *delimiter?.first()? })
    }

    /// Whether a point may be one that groups thousands, as in `1.234` of a semicolon file.
    pub fn is_ambiguous(self, cell: &str) -> bool {
        self.delimiter == b';' && is_one_group(cell, '.')
    }

    /// Whether that is so of an amount of money, as in `1.000 €`. Few have three places, so it is never taken for a fraction.
    pub fn is_ambiguous_amount(self, cell: &str) -> bool {
        self.delimiter == b';'
            && matches!(without_currency(cell.trim()), Cow::Owned(amount) if self.is_ambiguous(&amount))
    }

    /// Whether a comma may be a list's and not a number's. Such a cell is a number only in a column that is declared as one.
    pub fn has_doubtful_comma(self, cell: &str) -> bool {
        !matches!(self.delimiter, b',' | b';') && cell.contains(',')
    }

    /// Respells `1,5` and `1.234,5` of a semicolon file, and `1,234.5` of a comma file, as JSON would have them. Any other file
    /// may have either, so there `1,234` stays as it is.
    pub fn number(self, cell: &str) -> Cow<'_, str> {
        if let Some(unsigned) = cell.strip_prefix('\u{2212}').filter(|rest| !rest.starts_with('\u{2212}')) {
            return format!("-{}", self.number(unsigned)).into();
        }
        let (group, point) = match self.delimiter {
            _ if cell.contains(['\'', '’']) => (if cell.contains('’') { '’' } else { '\'' }, '.'),
            b';' if let Some(space) = cell.chars().find(|mark| matches!(mark, '\u{a0}' | '\u{202f}')) => (space, ','),
            b';' if cell.contains(',') || cell.matches('.').count() > 1 => ('.', ','),
            b',' if cell.contains(',') => (',', '.'),
            _ if cell.contains(',') && cell.rfind('.') > cell.rfind(',') => (',', '.'),
            _ if cell.contains(',') && !is_one_group(cell, ',') => ('.', ','),
            _ => return cell.into(),
        };
        let (whole, fraction) =
            cell.split_once(point).map_or((cell, None), |(whole, fraction)| (whole, Some(fraction)));
        let mut groups = whole.trim_start_matches('-').split(group);
        let is_first = |first: &str| (1..=3).contains(&first.len()) && !first.starts_with('0');
        if whole.contains(group) && !(groups.next().is_some_and(is_first) && groups.all(|digits| digits.len() == 3)) {
            return cell.into();
        }
        (whole.replace(group, "") + &fraction.map_or(String::new(), |fraction| format!(".{fraction}"))).into()
    }
}

#[test]
fn numbers_are_respelt_as_json_has_them() {
    let respelt = |delimiter, cells: [&'static str; 4]| cells.map(|cell| Csv { delimiter }.number(cell));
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
