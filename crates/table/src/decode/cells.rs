//! Reads numbers and times from text. Each gives `None` rather than lose anything.

use std::borrow::Cow;

use jiff::civil::{Date, DateTime, Time, date};
use jiff::tz::Offset;

const EPOCH: Date = date(1970, 1, 1);
/// From the year 1 to the year 9999.
const SECONDS: std::ops::RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;
const SECONDS_A_DAY: i128 = 86_400;

/// `digits` times ten to the power of `exponent`, with no zero at the end of `digits`.
pub struct Number {
    pub digits: i128,
    pub exponent: i32,
}

impl Number {
    /// `None` if it is no number, or has over 38 digits that matter.
    pub fn parse(text: &str) -> Option<Self> {
        let (body, exponent) = match text.split_once(['e', 'E']) {
            Some((body, exponent)) => (body, i32::from(exponent.parse::<i16>().ok()?)),
            None => (text, 0),
        };
        let unsigned = body.strip_prefix(['-', '+']).unwrap_or(body);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let (mut digits, mut zeros) = (0i128, 0u32);
        for digit in whole.chars().chain(fraction.chars()).map(|digit| digit.to_digit(10)) {
            match digit? {
                0 => zeros += u32::from(digits != 0),
                digit => {
                    let shift = 10i128.checked_pow(std::mem::take(&mut zeros) + 1)?;
                    digits = digits.checked_mul(shift)?.checked_add(digit.into())?;
                }
            }
        }
        let exponent = if digits == 0 { 0 } else { exponent + zeros as i32 - fraction.len() as i32 };
        (whole.len() + fraction.len() > 0)
            .then_some(Self { digits: if body.starts_with('-') { -digits } else { digits }, exponent })
    }

    /// In units of so many places after the point.
    pub fn scaled(&self, places: u8) -> Option<i128> {
        self.digits.checked_mul(10i128.checked_pow((self.exponent + i32::from(places)).try_into().ok()?)?)
    }

    pub fn significant_digits(&self) -> i32 {
        self.digits.unsigned_abs().checked_ilog10().map_or(0, |log| log as i32 + 1)
    }
}

#[inline]
pub fn whole(text: &str) -> Option<i64> {
    text.parse().ok().or_else(|| Number::parse(text)?.scaled(0)?.try_into().ok())
}

/// A fraction becomes the nearest double, as it would for any reader of JSON. An integer must be held exactly.
pub fn double(text: &str) -> Option<f64> {
    let value = text.parse::<f64>().ok().filter(|value| value.is_finite())?;
    let is_rounded = || !text.contains(['.', 'e', 'E']) && text.parse::<i128>().ok() != Some(value as i128);
    (value.abs() < 9e15 || !is_rounded()).then_some(value)
}

pub fn boolean(text: &str) -> Option<bool> {
    [("false", "0"), ("true", "1")]
        .iter()
        .position(|(word, digit)| text.eq_ignore_ascii_case(word) || text == *digit)
        .map(|at| at == 1)
}

/// Nanoseconds since 1970, of a date or a time in ISO 8601. With no offset, it is in UTC.
pub fn instant(text: &str) -> Option<i128> {
    if text.as_bytes().get(4) != Some(&b'-') {
        return None;
    }
    let pieces = jiff::fmt::temporal::Pieces::parse(text).ok()?;
    let offset = pieces.to_numeric_offset().or(pieces.time_zone_annotation().is_none().then_some(Offset::UTC))?;
    let civil = DateTime::from_parts(pieces.date(), pieces.time().unwrap_or_default());
    Some(civil.duration_since(EPOCH.into()).as_nanos() - i128::from(offset.seconds()) * 1_000_000_000)
}

/// As [`instant`], in seconds and nanoseconds, and only for the commonest form: `2026-01-31T23:59:59.5Z`.
fn instant_in_utc(text: &str) -> Option<(i64, u32)> {
    let (head, tail) = text.as_bytes().strip_suffix(b"Z")?.split_first_chunk::<19>()?;
    let fraction = match tail {
        [] => tail,
        [b'.', digits @ ..] if (1..=9).contains(&digits.len()) => digits,
        _ => return None,
    };
    let number =
        |digits: &[u8]| digits.iter().try_fold(0, |sum, digit| Some(10 * sum + char::from(*digit).to_digit(10)?));
    let part =
        |at: usize, after: u8| number(&head[at..at + 2]).filter(|_| head[at - 1] == after).map(|part| part as i8);
    let date = Date::new(number(&head[..4])? as i16, part(5, b'-')?, part(8, b'-')?).ok()?;
    let time = Time::new(part(11, b'T')?, part(14, b':')?, part(17, b':')?, 0).ok()?;
    let seconds = DateTime::from_parts(date, time).duration_since(EPOCH.into()).as_secs();
    Some((seconds, number(fraction)? * 10u32.pow(9 - fraction.len() as u32)))
}

/// A number counts in units with `digits` digits of a second. The result has at least three.
pub fn timestamp(text: &str, digits: u8) -> Option<i64> {
    let (seconds, nanos) = instant_in_utc(text).or_else(|| {
        let number = || text.parse().ok().map(|digits| Number { digits, exponent: 0 }).or_else(|| Number::parse(text));
        let nanos = instant(text).or_else(|| number()?.scaled(9 - digits))?;
        Some((nanos.div_euclid(1_000_000_000).try_into().ok()?, nanos.rem_euclid(1_000_000_000) as u32))
    })?;
    let [per_second, unit] = [digits.max(3), 9 - digits.max(3)].map(|power| 10u32.pow(power.into()));
    let units = i128::from(seconds) * i128::from(per_second) + i128::from(nanos / unit);
    units.try_into().ok().filter(|_| nanos % unit == 0 && SECONDS.contains(&seconds))
}

/// Days since 1970.
pub fn day(text: &str) -> Option<i64> {
    let (nanos, day) = (instant(text)?, SECONDS_A_DAY * 1_000_000_000);
    (nanos % day == 0).then_some((nanos / day) as i64)
}

/// How a record that came from CSV writes its cells.
#[derive(Clone, Copy)]
pub struct Csv {
    pub delimiter: u8,
}

impl Csv {
    pub fn is_null(cell: &str) -> bool {
        matches!(cell.trim(), "" | "NA" | "N/A" | "n/a" | "#N/A" | "NULL" | "\\N")
    }

    /// Whether a point may be one that groups thousands, as in `1.234` of a semicolon file.
    pub fn is_ambiguous(self, cell: &str) -> bool {
        let is_group = |(whole, rest): (&str, &str)| {
            (1..=3).contains(&whole.len())
                && !whole.starts_with('0')
                && rest.len() == 3
                && rest.bytes().all(|digit| digit.is_ascii_digit())
        };
        self.delimiter == b';' && cell.trim().trim_start_matches('-').split_once('.').is_some_and(is_group)
    }

    /// Respells `1,5` and `1.234,5` of a semicolon file, and `1,234.5` of a comma file, as JSON would have them.
    pub fn number(self, cell: &str) -> Cow<'_, str> {
        if let Some(unsigned) = cell.strip_prefix('\u{2212}').filter(|rest| !rest.starts_with('\u{2212}')) {
            return format!("-{}", self.number(unsigned)).into();
        }
        let (group, point) = match self.delimiter {
            b';' if let Some(space) = cell.chars().find(|mark| matches!(mark, '\u{a0}' | '\u{202f}')) => (space, ','),
            b';' if cell.contains(',') || cell.matches('.').count() > 1 => ('.', ','),
            b',' if cell.contains(',') => (',', '.'),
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
fn nothing_is_rounded_or_wrapped() {
    let wholes =
        ["2", "2.0", "1e3", "-0", "9223372036854775807", "3.5", "9223372036854775808", "1e-1", "1e99", "", "-", "."];
    assert_eq!(wholes.map(whole)[..5], [2, 2, 1000, 0, i64::MAX].map(Some));
    assert_eq!(wholes.map(whole)[5..], [None; 7]);
    assert_eq!(
        ["0.1", "9007199254740992", "9007199254740993", "1e999", "nan"].map(double),
        [Some(0.1), Some(9007199254740992.0), None, None, None]
    );
    assert_eq!(
        ["12.50", "-.5", "0.125"].map(|text| Number::parse(text).unwrap().scaled(2)),
        [Some(1250), Some(-50), None]
    );
    let times = ["1970-01-02", "86400000", "1970-01-02T02:00:00+02:00", "1970-01-02 00:00:00", "1970-01-02T00:00Z"];
    assert_eq!(times.map(|text| timestamp(text, 3)), [Some(86_400_000); 5]);
    assert_eq!(["1970-01-02T00:00:00.0001Z", "0.5", "1e17"].map(|text| timestamp(text, 3)), [None; 3]);
    assert_eq!([timestamp("1.5", 0), day("1969-12-31"), day("1970-01-01T01:00Z")], [Some(1500), Some(-1), None]);
    let respelt = |delimiter, cells: [&'static str; 4]| cells.map(|cell| Csv { delimiter }.number(cell));
    assert_eq!(respelt(b';', ["1,5", "-1.234,5", "1.5", "1.2.3"]), ["1.5", "-1234.5", "1.5", "1.2.3"]);
    assert_eq!(
        respelt(b';', ["1\u{a0}234,5", "1\u{202f}200", "\u{2212}1,5", "1 200"]),
        ["1234.5", "1200", "-1.5", "1 200"]
    );
    assert_eq!(respelt(b',', ["1,234.5", "1,5", "0,125", "7"]), ["1234.5", "1,5", "0,125", "7"]);
}

#[test]
fn the_quick_way_reads_a_time_as_the_general_one_does() {
    let (mut random, mut read) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..20_000 {
        let [year, month, day, hour, minute, second] = [10_000, 14, 33, 25, 61, 62].map(|limit| random.u32(..limit));
        let fraction = &".0123456789"[..random.usize(..=11)];
        let mut text = format!("{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}{fraction}Z");
        if let Some(at) = Some(random.usize(..4 * text.len())).filter(|at| *at < text.len()) {
            text.replace_range(at..=at, ["-", ":", "+", " ", "a"][random.usize(..5)]);
        }
        if let Some((seconds, nanos)) = instant_in_utc(&text) {
            assert_eq!(instant(&text), Some(i128::from(seconds) * 1_000_000_000 + i128::from(nanos)), "{text}");
            read += 1;
        }
    }
    assert!(read > 5000, "{read}");
}
