//! How durations, sizes and counts are written and read, in errors and in requests.

use std::time::Duration;

use crate::Error;

pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    humantime::parse_duration(text).map_err(|_| {
        Error::invalid(format!("{:?} is not a duration; give a unit, as in 250ms, 10s, 2h or 7d", cut(text, 60)))
    })
}

/// `None` is `any`.
pub fn parse_staleness(text: &str) -> Result<Option<Duration>, Error> {
    let advice = "give a duration such as 0s or 250ms, or low, medium, high or any";
    Ok(Some(match text {
        "any" => return Ok(None),
        "low" => Duration::from_secs(1),
        "medium" => Duration::from_secs(10),
        "high" => Duration::from_secs(60),
        _ => parse_duration(text)
            .map_err(|_| Error::invalid(format!("{:?} is not a staleness; {advice}", cut(text, 60))))?,
    }))
}

/// Milliseconds since 1970 as `2026-01-31T09:00:00Z`, if the calendar reaches that far.
pub fn time(millis: i64) -> Option<String> {
    jiff::Timestamp::from_millisecond(millis).ok().map(|time| time.to_string())
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// The largest unit and, where it says more, the next: `1m 30s`.
pub fn duration(millis: u64) -> String {
    let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")];
    let first = units.iter().position(|(size, _)| millis >= *size).unwrap_or(3);
    let (size, name) = units[first];
    match units.get(first + 1).map(|(next, next_name)| (millis % size / next, next_name)) {
        Some((rest @ 1.., next_name)) => format!("{}{name} {rest}{next_name}", millis / size),
        _ => format!("{}{name}", millis / size),
    }
}

pub fn parse_size(text: &str) -> Result<u64, Error> {
    let size = text.parse::<bytesize::ByteSize>().map(|size| size.0);
    size.map_err(|_| Error::invalid(format!("{:?} is not a size; write it as 512KiB or 64MiB", cut(text, 60))))
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string().replace(".0 ", "").replace(' ', "")
}

/// `20,778`
pub fn number(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", self::number(number / 1000), number % 1000),
    }
}

/// `1 record`, `20,778 records`
pub fn count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

/// At most `max_bytes` of `text`, in whole characters.
pub fn cut(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// Says whether a character could make a terminal do something other than show it.
pub fn can_steer(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Bytes as one line that cannot steer a terminal.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for part in bytes.utf8_chunks() {
        for character in part.valid().chars() {
            if can_steer(character) {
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
fn spellings() {
    assert_eq!([0, 250, 1500, 90_000, 7_200_000].map(duration), ["0s", "250ms", "1s 500ms", "1m 30s", "2h"]);
    assert_eq!(parse_duration("7d"), Ok(Duration::from_secs(7 * 86_400)));
    assert!(parse_duration("10").is_err());
    assert_eq!((parse_size("64MiB"), size(64 << 20)), (Ok(64 << 20), "64MiB".into()));
    assert_eq!([1, 20_008].map(|number| count(number, "key")), ["1 key", "20,008 keys"]);
    assert_eq!(printable(b"\x1b[2J\xc3\xa9\n\xff"), r"\u{1b}[2Jé\n\xff");
}
