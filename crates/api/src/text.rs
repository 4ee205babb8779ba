//! Formats and parses durations, sizes and counts as they appear in requests and messages, and makes text safe to
//! print.

use std::time::Duration;

use crate::Error;

/// An error message quotes at most this much of the text that it refuses.
pub(crate) const MAX_QUOTED_BYTES: usize = 60;

/// The units in which a duration is printed, from the largest to the smallest.
const TIME_UNITS: [TimeUnit; 5] = [
    TimeUnit { length_ms: 86_400_000, symbol: "d" },
    TimeUnit { length_ms: 3_600_000, symbol: "h" },
    TimeUnit { length_ms: 60_000, symbol: "m" },
    TimeUnit { length_ms: 1000, symbol: "s" },
    TimeUnit { length_ms: 1, symbol: "ms" },
];

struct TimeUnit {
    length_ms: u64,
    symbol: &'static str,
}

/// Parses a duration such as `250ms` or `7d`.
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    humantime::parse_duration(text).map_err(|_| {
        let shown = cut(text, MAX_QUOTED_BYTES);
        Error::invalid(format!("{shown:?} is not a duration; give a unit, as in 250ms, 10s, 2h or 7d"))
    })
}

/// Parses a bound on staleness, which is a duration or a named level. Returns `None` for `any`, which sets no bound.
pub fn parse_staleness(text: &str) -> Result<Option<Duration>, Error> {
    match text {
        "any" => Ok(None),
        "low" => Ok(Some(Duration::from_secs(1))),
        "medium" => Ok(Some(Duration::from_secs(10))),
        "high" => Ok(Some(Duration::from_secs(60))),
        _ => parse_duration(text).map(Some).map_err(|_| {
            let advice = "give a duration such as 0s or 250ms, or low, medium, high or any";
            Error::invalid(format!("{:?} is not a staleness; {advice}", cut(text, MAX_QUOTED_BYTES)))
        }),
    }
}

/// Formats milliseconds since 1970 like `2026-01-31T09:00:00Z`. Returns `None` if the time is beyond the calendar.
pub fn time(millis: i64) -> Option<String> {
    jiff::Timestamp::from_millisecond(millis).ok().map(|time| time.to_string())
}

/// Converts a duration to whole milliseconds, saturating at `u64::MAX`.
pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Formats milliseconds in the largest unit that fits, followed by the next unit unless its count is zero: `1m 30s`.
pub fn duration(millis: u64) -> String {
    let Some(index) = TIME_UNITS.iter().position(|unit| millis >= unit.length_ms) else { return "0s".into() };
    let unit = &TIME_UNITS[index];
    let whole_units = millis / unit.length_ms;
    if let Some(next_unit) = TIME_UNITS.get(index + 1) {
        let remainder = millis % unit.length_ms / next_unit.length_ms;
        if remainder > 0 {
            return format!("{whole_units}{} {remainder}{}", unit.symbol, next_unit.symbol);
        }
    }
    format!("{whole_units}{}", unit.symbol)
}

/// Parses a size such as `512KiB` into a number of bytes.
pub fn parse_size(text: &str) -> Result<u64, Error> {
    let bytes = text.parse::<bytesize::ByteSize>().map(|size| size.0);
    bytes.map_err(|_| {
        Error::invalid(format!("{:?} is not a size; write it as 512KiB or 64MiB", cut(text, MAX_QUOTED_BYTES)))
    })
}

/// Formats a number of bytes like `64MiB` or `1.5KiB`.
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string().replace(".0 ", "").replace(' ', "")
}

/// Formats a number with a comma between its thousands: `20,778`.
pub fn number(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", self::number(number / 1000), number % 1000),
    }
}

/// Formats a count with its noun, which gets an `s` unless the count is one: `1 record`, `20,778 records`.
pub fn count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

/// Returns the longest prefix of `text` that has at most `max_bytes` and does not split a character.
pub fn cut(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// Returns true if a terminal might act on a character instead of showing it. That goes for control characters, and for
/// those that change the direction of the text.
pub fn is_terminal_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Turns any bytes into one line that is safe to print on a terminal, by escaping invalid UTF-8 and each character for
/// which [`is_terminal_control`] is true.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for part in bytes.utf8_chunks() {
        for character in part.valid().chars() {
            if is_terminal_control(character) {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        text.extend(part.invalid().escape_ascii().map(char::from));
    }
    text
}

#[test]
fn durations_sizes_and_counts_are_formatted_and_parsed() {
    assert_eq!([0, 250, 1500, 90_000, 7_200_000].map(duration), ["0s", "250ms", "1s 500ms", "1m 30s", "2h"]);
    assert_eq!(parse_duration("7d"), Ok(Duration::from_secs(7 * 86_400)));
    assert!(parse_duration("10").is_err());
    assert_eq!((parse_size("64MiB"), size(64 << 20)), (Ok(64 << 20), "64MiB".into()));
    assert_eq!([1, 20_008].map(|number| count(number, "key")), ["1 key", "20,008 keys"]);
    assert_eq!(printable(b"\x1b[2J\xc3\xa9\n\xff"), r"\u{1b}[2Jé\n\xff");
}
