//! Parses dates and times, in ISO 8601 or in a column's format. Each parser returns `None` rather than round a value.

use std::borrow::Cow;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, Time, date};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::{Offset, TimeZone};

use crate::cells::Number;

const UNIX_EPOCH: Date = date(1970, 1, 1);
/// The seconds since 1970 that a timestamp may have. They run from the year 1 to the year 9999.
const VALID_SECONDS: RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;
const NANOS_PER_SECOND: i128 = 1_000_000_000;
pub const NANOS_PER_DAY: i128 = 86_400 * NANOS_PER_SECOND;
/// A time in nanoseconds has this many fractional digits of a second.
pub const NANOSECOND_DIGITS: u8 = 9;
/// A timestamp is held with at least this many fractional digits, because Parquet has no unit of whole seconds.
const MIN_STORED_DIGITS: u8 = 3;
/// The format of a number of seconds since 1970, which may have a fraction.
pub const SECONDS_FORMAT: &str = "%s";
const MAX_FORMAT_BYTES: usize = 100;
/// A formatted date with an earlier year is refused, because `%Y` would take `26` for the year 26.
const MIN_FORMATTED_YEAR: i16 = 1000;

/// The ways in which people and spreadsheets write a date.
const DATE_FORMATS: [&str; 23] = [
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%Y/%m/%d",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%Y-%m-%d",
    "%d.%m.%Y",
    "%Y.%m.%d",
    "%d/%m/%y",
    "%m/%d/%y",
    "%d.%m.%y",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%a, %d %b %Y",
    "%A, %B %d, %Y",
    "%A, %d %B %Y",
    "%Y年%m月%d日",
];
/// The ways in which a time of day may follow a date. The first stands for a date alone.
const TIME_FORMATS: [&str; 9] = [
    "",
    " %H:%M",
    " %H:%M:%S%.f",
    " %I:%M %p",
    " %I:%M:%S %p",
    ", %H:%M:%S",
    ", %I:%M:%S %p",
    " %H:%M:%S %z",
    " %H:%M:%S GMT",
];

/// The formats that inference tries: each date format, followed by each time format.
pub static USUAL_FORMATS: LazyLock<Vec<String>> =
    LazyLock::new(|| DATE_FORMATS.iter().flat_map(|date| TIME_FORMATS.map(|time| format!("{date}{time}"))).collect());

/// A time as whole seconds since 1970, and the nanoseconds that follow them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnixTime {
    pub seconds: i64,
    pub nanos: u32,
}

impl UnixTime {
    /// Splits nanoseconds since 1970. Returns `None` if the seconds overflow.
    pub fn from_nanos(nanos: i128) -> Option<Self> {
        let seconds = i64::try_from(nanos.div_euclid(NANOS_PER_SECOND)).ok()?;
        Some(Self { seconds, nanos: nanos.rem_euclid(NANOS_PER_SECOND) as u32 })
    }

    /// Splits a count of units since 1970, where a second has ten to the power of `digits` units.
    #[inline]
    pub fn from_units(units: i64, digits: u8) -> Self {
        // Each arm divides by a constant, which is several times quicker than dividing by a variable.
        let split = |units_per_second: i64| Self {
            seconds: units.div_euclid(units_per_second),
            nanos: (units.rem_euclid(units_per_second) * (1_000_000_000 / units_per_second)) as u32,
        };
        match digits {
            0 => split(1),
            3 => split(1_000),
            6 => split(1_000_000),
            _ => split(1_000_000_000),
        }
    }

    pub fn to_nanos(self) -> i128 {
        i128::from(self.seconds) * NANOS_PER_SECOND + i128::from(self.nanos)
    }

    /// Converts the time to the unit in which a `TIMESTAMP(digits)` column is held. Returns `None` if the time is out
    /// of range, or is more precise than that unit.
    #[inline]
    pub fn in_column_units(self, digits: u8) -> Option<i64> {
        if !VALID_SECONDS.contains(&self.seconds) {
            return None;
        }
        let join = |units_per_second: u32| {
            let nanos_per_unit = 1_000_000_000 / units_per_second;
            let units =
                i128::from(self.seconds) * i128::from(units_per_second) + i128::from(self.nanos / nanos_per_unit);
            if self.nanos.is_multiple_of(nanos_per_unit) { i64::try_from(units).ok() } else { None }
        };
        match digits.max(MIN_STORED_DIGITS) {
            3 => join(1_000),
            6 => join(1_000_000),
            _ => join(1_000_000_000),
        }
    }
}

/// Writes the time in ISO 8601. One that is beyond the calendar is written as its seconds, which no parser here
/// accepts.
impl fmt::Display for UnixTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DateTime::from(UNIX_EPOCH).checked_add(SignedDuration::new(self.seconds, self.nanos as i32)) {
            Ok(civil) => write!(f, "{civil}Z"),
            Err(_) => write!(f, "{} seconds from 1970", self.seconds),
        }
    }
}

/// Returns the date that is `days` after 1970-01-01, or `None` if its year would have more than four digits.
pub fn date_of(days: i64) -> Option<Date> {
    UNIX_EPOCH.checked_add(SignedDuration::from_secs(days.checked_mul(86_400)?)).ok()
}

/// Returns true if `nanos` is a time of day. That includes 24:00:00, as it does in PostgreSQL.
pub fn is_time_of_day(nanos: i64) -> bool {
    (0..=NANOS_PER_DAY).contains(&nanos.into())
}

/// Writes nanoseconds since midnight as `09:30:00`, with three, six or nine digits of a second if it has a fraction.
pub fn write_time_of_day(nanos: i64) -> String {
    let sign = if nanos < 0 { "-" } else { "" };
    let seconds = nanos.unsigned_abs() / 1_000_000_000;
    let fraction = format!(".{:09}", nanos.unsigned_abs() % 1_000_000_000);
    let fraction = fraction.trim_end_matches("000").trim_end_matches('.');
    format!("{sign}{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// Parses a value for a `TIME(digits)` column, and returns nanoseconds since midnight. The text is such as `09:30:00`,
/// with an optional `Z`, or is a number of the column's units.
pub fn parse_time_of_day(text: &str, digits: u8) -> Option<i64> {
    let nanos = match text.strip_suffix('Z').unwrap_or(text) {
        "24:00:00" | "24:00" => NANOS_PER_DAY,
        // The parser would drop a date or an offset, and would read a leap second as the second before it.
        clock if clock.contains(':') => {
            let is_plain =
                clock.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b':' | b'.')) && !clock.contains(":60");
            clock.parse::<Time>().ok().filter(|_| is_plain)?.duration_since(Time::midnight()).as_nanos()
        }
        _ => parse_number_of_units(text, digits)?,
    };
    i64::try_from(nanos).ok().filter(|nanos| is_time_of_day(*nanos))
}

fn nanos_since_1970(civil: DateTime, offset: Offset) -> i128 {
    civil.duration_since(UNIX_EPOCH.into()).as_nanos() - i128::from(offset.seconds()) * NANOS_PER_SECOND
}

/// Fails unless `format` is usable for a column. It is usable if a date that is written in it parses to the same date.
pub fn check_format(format: &str) -> Result<(), String> {
    let day = date(2026, 11, 23);
    let midnight = nanos_since_1970(day.into(), Offset::UTC);
    let written = day.to_zoned_datetime(TimeZone::UTC).and_then(|time| jiff::fmt::strtime::format(format, &time));
    if format.len() <= MAX_FORMAT_BYTES && written.is_ok_and(|text| parse_formatted(&text, format) == Some(midnight)) {
        Ok(())
    } else {
        Err("a FORMAT is a pattern of strftime with a year, a month and a day, such as '%d/%m/%Y'".into())
    }
}

/// Parses `text` by a `strftime` pattern, and returns nanoseconds since 1970.
///
/// A time with no offset is in UTC, unless it names a time zone. Then it is refused.
pub fn parse_formatted(text: &str, format: &str) -> Option<i128> {
    if format == SECONDS_FORMAT {
        return Number::parse(text)?.scaled(NANOSECOND_DIGITS);
    }
    let parts = BrokenDownTime::parse(format, text).ok()?;
    let day = parts.to_date().ok().filter(|day| day.year() >= MIN_FORMATTED_YEAR)?;
    let civil = DateTime::from_parts(day, parts.to_time().ok()?);
    let offset = match parts.offset() {
        Some(offset) => offset,
        None if parts.iana_time_zone().is_none() => Offset::UTC,
        None => return None,
    };
    Some(nanos_since_1970(civil, offset))
}

/// Rewrites a zone that follows a space, as in `10:00:00 UTC` and `10:00:00 +0100`, in the way that ISO 8601 needs.
fn with_iso_zone(text: &str) -> Cow<'_, str> {
    let unnamed = text.strip_suffix(" UTC").or_else(|| text.strip_suffix(" GMT")).unwrap_or(text);
    match unnamed.rsplit_once(' ') {
        Some((time, zone)) if time.contains(':') && zone.starts_with(['+', '-', 'Z']) => format!("{time}{zone}").into(),
        _ => unnamed.into(),
    }
}

/// Parses a date or a time in ISO 8601, and returns nanoseconds since 1970.
///
/// A time with no offset is in UTC, unless it names a time zone. Then it is refused.
pub fn parse_iso(text: &str) -> Option<i128> {
    let has_dash_after_year = text.as_bytes().get(4) == Some(&b'-');
    if !has_dash_after_year {
        return None;
    }
    let text = &*with_iso_zone(text);
    let pieces = jiff::fmt::temporal::Pieces::parse(text).ok()?;
    let offset = match pieces.to_numeric_offset() {
        Some(offset) => offset,
        None if pieces.time_zone_annotation().is_none() => Offset::UTC,
        None => return None,
    };
    let civil = DateTime::from_parts(pieces.date(), pieces.time().unwrap_or_default());
    Some(nanos_since_1970(civil, offset))
}

/// Parses the commonest form of ISO 8601, `2026-01-31T23:59:59.5Z`, more quickly than [`parse_iso`] does. Returns
/// `None` for any other form.
fn parse_iso_utc(text: &str) -> Option<UnixTime> {
    const BYTES_BEFORE_FRACTION: usize = "2026-01-31T23:59:59".len();
    let (head, tail) = text.as_bytes().strip_suffix(b"Z")?.split_first_chunk::<BYTES_BEFORE_FRACTION>()?;
    let fraction = match tail {
        [] => tail,
        [b'.', digits @ ..] if (1..=usize::from(NANOSECOND_DIGITS)).contains(&digits.len()) => digits,
        _ => return None,
    };
    let number =
        |digits: &[u8]| digits.iter().try_fold(0, |sum, digit| Some(10 * sum + char::from(*digit).to_digit(10)?));
    // Parses the two digits that begin at `start`, which must come just after `separator`.
    let two_digits = |start: usize, separator: u8| {
        if head[start - 1] != separator {
            return None;
        }
        number(&head[start..start + 2]).map(|value| value as i8)
    };
    let date = Date::new(number(&head[..4])? as i16, two_digits(5, b'-')?, two_digits(8, b'-')?).ok()?;
    let time = Time::new(two_digits(11, b'T')?, two_digits(14, b':')?, two_digits(17, b':')?, 0).ok()?;
    let seconds = DateTime::from_parts(date, time).duration_since(UNIX_EPOCH.into()).as_secs();
    let missing_digits = u32::from(NANOSECOND_DIGITS) - fraction.len() as u32;
    Some(UnixTime { seconds, nanos: number(fraction)? * 10u32.pow(missing_digits) })
}

/// Parses a timestamp in ISO 8601.
pub fn parse_iso_time(text: &str) -> Option<UnixTime> {
    parse_iso_utc(text).or_else(|| UnixTime::from_nanos(parse_iso(text)?))
}

/// Parses a number of units since 1970, where a second has ten to the power of `digits` units. Returns nanoseconds.
pub fn parse_number_of_units(text: &str, digits: u8) -> Option<i128> {
    let number = match text.parse::<i128>() {
        Ok(integer) => Number { digits: integer, exponent: 0 },
        Err(_) => Number::parse(text)?,
    };
    number.scaled(NANOSECOND_DIGITS - digits)
}

/// Parses a value for a `TIMESTAMP(digits)` column. The text is ISO 8601, or a number of the column's units since 1970.
///
/// The result is in the unit in which the column is held, so it is in milliseconds for a `TIMESTAMP(0)`.
pub fn parse_timestamp(text: &str, digits: u8) -> Option<i64> {
    if let Some(time) = parse_iso_utc(text) {
        return time.in_column_units(digits);
    }
    let nanos = parse_iso(text).or_else(|| parse_number_of_units(text, digits))?;
    nanos_to_timestamp(nanos, digits)
}

/// Converts nanoseconds since 1970 to the unit in which a `TIMESTAMP(digits)` column is held. Returns `None` if the
/// time is out of range, or is more precise than that unit.
pub fn nanos_to_timestamp(nanos: i128, digits: u8) -> Option<i64> {
    UnixTime::from_nanos(nanos)?.in_column_units(digits)
}

/// Converts nanoseconds since 1970 to days since 1970. Returns `None` unless the time is midnight in UTC.
pub fn nanos_to_days(nanos: i128) -> Option<i64> {
    (nanos % NANOS_PER_DAY == 0).then_some((nanos / NANOS_PER_DAY) as i64)
}

#[test]
fn a_time_is_read_in_each_spelling_and_never_rounded() {
    let times = [
        "1970-01-02",
        "86400000",
        "1970-01-02T02:00:00+02:00",
        "1970-01-02 00:00:00",
        "1970-01-02T00:00Z",
        "1970-01-02 00:00:00 UTC",
        "1970-01-02 01:00:00 +0100",
        "1970-01-02 00:00:00 +0000 UTC",
    ];
    assert_eq!(times.map(|text| parse_timestamp(text, 3)), [Some(86_400_000); 8]);
    assert_eq!(
        ["1970-01-02T00:00:00.0001Z", "0.5", "1e17", "1970-01-02 00:00:00 EST"].map(|text| parse_timestamp(text, 3)),
        [None; 4]
    );
    let day = |text| parse_iso(text).and_then(nanos_to_days);
    assert_eq!([parse_timestamp("1.5", 0), day("1969-12-31"), day("1970-01-01T01:00Z")], [Some(1500), Some(-1), None]);
    let formatted =
        [("2/1/1970", "%d/%m/%Y"), ("1/2/1970 12:00 AM", "%m/%d/%Y %I:%M %p"), ("86400", "%s"), ("2/1/70", "%d/%m/%Y")];
    assert_eq!(
        formatted.map(|(text, format)| parse_formatted(text, format).and_then(nanos_to_days)),
        [Some(1), Some(1), Some(1), None]
    );
    assert_eq!(Vec::from_iter(USUAL_FORMATS.iter().filter(|format| check_format(format).is_err())), [""; 0]);
}

#[test]
fn the_fast_path_reads_a_time_as_the_general_parser_does() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut read = 0;
    for _ in 0..20_000 {
        let [year, month, day, hour, minute, second] = [10_000, 14, 33, 25, 61, 62].map(|limit| random.u32(..limit));
        let fraction = &".0123456789"[..random.usize(..=11)];
        let mut text = format!("{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}{fraction}Z");
        // One text in four has a character replaced.
        let at = random.usize(..4 * text.len());
        if at < text.len() {
            text.replace_range(at..=at, ["-", ":", "+", " ", "a"][random.usize(..5)]);
        }
        if let Some(UnixTime { seconds, nanos }) = parse_iso_utc(&text) {
            assert_eq!(parse_iso(&text), Some(i128::from(seconds) * 1_000_000_000 + i128::from(nanos)), "{text}");
            read += 1;
        }
    }
    assert!(read > 5000, "{read}");
}

#[test]
fn a_time_of_day_is_read_and_written_exactly() {
    for text in ["00:00:00", "09:30:00.500", "23:59:59.000001", "23:59:59.999999999", "24:00:00"] {
        assert_eq!(write_time_of_day(parse_time_of_day(text, 6).unwrap()), text);
    }
    assert_eq!([parse_time_of_day("1500", 3), parse_time_of_day("00:00:01.5Z", 6)], [Some(1_500_000_000); 2]);
    assert_eq!(["09:30+02:00", "2026-01-31T09:30", "25:00", "-1"].map(|text| parse_time_of_day(text, 6)), [None; 4]);
}
