//! Reads dates and times from text, in ISO 8601 or in a column's format. Each gives `None` rather than lose anything.

use std::borrow::Cow;
use std::sync::LazyLock;

use jiff::civil::{Date, DateTime, Time, date};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::{Offset, TimeZone};

use crate::cells::Number;

const EPOCH: Date = date(1970, 1, 1);
/// From the year 1 to the year 9999.
const SECONDS: std::ops::RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;
const SECONDS_A_DAY: i128 = 86_400;
/// The format of a number of seconds since 1970, which may have a fraction.
pub const SECONDS_FORMAT: &str = "%s";
const FORMAT_BYTES: usize = 100;

/// The ways that people and spreadsheets write a date, and what may follow it.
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

/// The formats that inference tries.
pub static USUAL_FORMATS: LazyLock<Vec<String>> =
    LazyLock::new(|| DATE_FORMATS.iter().flat_map(|date| TIME_FORMATS.map(|time| format!("{date}{time}"))).collect());

fn nanos_since_1970(civil: DateTime, offset: Offset) -> i128 {
    civil.duration_since(EPOCH.into()).as_nanos() - i128::from(offset.seconds()) * 1_000_000_000
}

/// Fails unless a format gives back the day of a time that it has written.
pub fn check_format(format: &str) -> Result<(), String> {
    let day = date(2026, 11, 23);
    let written = day.to_zoned_datetime(TimeZone::UTC).and_then(|time| jiff::fmt::strtime::format(format, &time));
    let midnight = nanos_since_1970(day.into(), Offset::UTC);
    match written.ok().filter(|_| format.len() <= FORMAT_BYTES).and_then(|text| in_format(&text, format)) {
        Some(nanos) if nanos == midnight => Ok(()),
        _ => Err("a FORMAT is a pattern of strftime with a year, a month and a day, such as '%d/%m/%Y'".into()),
    }
}

/// Gives the nanoseconds since 1970 of a text in a format. With no offset, it is in UTC.
pub fn in_format(text: &str, format: &str) -> Option<i128> {
    if format == SECONDS_FORMAT {
        return Number::parse(text)?.scaled(9);
    }
    let parts = BrokenDownTime::parse(format, text).ok()?;
    // `%Y` would take `26` for the year 26.
    let day = parts.to_date().ok().filter(|day| day.year() >= 1000)?;
    let civil = DateTime::from_parts(day, parts.to_time().ok()?);
    let offset = parts.offset().or(parts.iana_time_zone().is_none().then_some(Offset::UTC))?;
    Some(nanos_since_1970(civil, offset))
}

/// Respells a zone that follows a space, as in `10:00:00 UTC` and `10:00:00 +0100`.
fn with_plain_zone(text: &str) -> Cow<'_, str> {
    let unnamed = text.strip_suffix(" UTC").or_else(|| text.strip_suffix(" GMT")).unwrap_or(text);
    match unnamed.rsplit_once(' ') {
        Some((time, zone)) if time.contains(':') && zone.starts_with(['+', '-', 'Z']) => format!("{time}{zone}").into(),
        _ => unnamed.into(),
    }
}

/// Nanoseconds since 1970, of a date or a time in ISO 8601. With no offset, it is in UTC.
pub fn instant(text: &str) -> Option<i128> {
    if text.as_bytes().get(4) != Some(&b'-') {
        return None;
    }
    let text = &*with_plain_zone(text);
    let pieces = jiff::fmt::temporal::Pieces::parse(text).ok()?;
    let offset = pieces.to_numeric_offset().or(pieces.time_zone_annotation().is_none().then_some(Offset::UTC))?;
    let civil = DateTime::from_parts(pieces.date(), pieces.time().unwrap_or_default());
    Some(nanos_since_1970(civil, offset))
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
        split_seconds(instant(text).or_else(|| number()?.scaled(9 - digits))?)
    })?;
    in_units(seconds, nanos, digits)
}

fn split_seconds(nanos: i128) -> Option<(i64, u32)> {
    Some((nanos.div_euclid(1_000_000_000).try_into().ok()?, nanos.rem_euclid(1_000_000_000) as u32))
}

/// Does what [`timestamp`] does, for nanoseconds since 1970.
pub fn timestamp_of(nanos: i128, digits: u8) -> Option<i64> {
    split_seconds(nanos).and_then(|(seconds, nanos)| in_units(seconds, nanos, digits))
}

#[inline]
fn in_units(seconds: i64, nanos: u32, digits: u8) -> Option<i64> {
    let [per_second, unit] = [digits.max(3), 9 - digits.max(3)].map(|power| 10u32.pow(power.into()));
    let units = i128::from(seconds) * i128::from(per_second) + i128::from(nanos / unit);
    units.try_into().ok().filter(|_| nanos.is_multiple_of(unit) && SECONDS.contains(&seconds))
}

/// Gives the days since 1970 of a midnight.
pub fn day_of(nanos: i128) -> Option<i64> {
    let day = SECONDS_A_DAY * 1_000_000_000;
    (nanos % day == 0).then_some((nanos / day) as i64)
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
    assert_eq!(times.map(|text| timestamp(text, 3)), [Some(86_400_000); 8]);
    assert_eq!(
        ["1970-01-02T00:00:00.0001Z", "0.5", "1e17", "1970-01-02 00:00:00 EST"].map(|text| timestamp(text, 3)),
        [None; 4]
    );
    let day = |text| instant(text).and_then(day_of);
    assert_eq!([timestamp("1.5", 0), day("1969-12-31"), day("1970-01-01T01:00Z")], [Some(1500), Some(-1), None]);
    let formatted =
        [("2/1/1970", "%d/%m/%Y"), ("1/2/1970 12:00 AM", "%m/%d/%Y %I:%M %p"), ("86400", "%s"), ("2/1/70", "%d/%m/%Y")];
    assert_eq!(
        formatted.map(|(text, format)| in_format(text, format).and_then(day_of)),
        [Some(1), Some(1), Some(1), None]
    );
    assert_eq!(Vec::from_iter(USUAL_FORMATS.iter().filter(|format| check_format(format).is_err())), [""; 0]);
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
