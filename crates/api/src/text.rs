//! How durations, sizes, counts and settings are written for people.

use std::borrow::Cow;
use std::io::IsTerminal;
use std::sync::LazyLock;
use std::time::Duration;

use crate::{
    Condition, ConsumerKind, CopySource, Error, KeyState, LagStatus, OnFailure, OnLoss, Order, ReplicaState, Retention,
    SegmentState,
};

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

fn can_steer(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Lines that cannot steer a terminal. JSON keeps its meaning.
pub fn defused(lines: &str) -> String {
    let mut text = String::with_capacity(lines.len());
    for character in lines.chars() {
        match can_steer(character) && !matches!(character, '\n' | '\t') {
            true => text += &format!("\\u{:04x}", u32::from(character)),
            false => text.push(character),
        }
    }
    text
}

/// A pipe or a file gets the very bytes, and a terminal none that could steer it.
pub fn for_stdout(bytes: &[u8]) -> Cow<'_, [u8]> {
    static IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| std::io::stdout().is_terminal());
    if *IS_TERMINAL { defused(&String::from_utf8_lossy(bytes)).into_bytes().into() } else { bytes.into() }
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

/// An enum whose values have the names that the command line uses.
pub trait Named: Copy + PartialEq + 'static {
    const NAMES: &'static [(Self, &'static str)];

    fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(value, _)| *value == self).map_or("unknown", |(_, name)| name)
    }
}

impl Named for Order {
    const NAMES: &'static [(Self, &'static str)] =
        &[(Self::Key, "key"), (Self::Partition, "partition"), (Self::None, "none")];
}

impl Named for OnFailure {
    const NAMES: &'static [(Self, &'static str)] =
        &[(Self::Hold, "hold"), (Self::DeadLetter, "dead-letter"), (Self::Skip, "skip")];
}

impl Named for OnLoss {
    const NAMES: &'static [(Self, &'static str)] = &[(Self::Continue, "continue"), (Self::Stop, "stop")];
}

impl Named for KeyState {
    const NAMES: &'static [(Self, &'static str)] =
        &[(Self::Held, "held"), (Self::Delayed, "delayed"), (Self::Running, "running")];
}

impl Named for Condition {
    const NAMES: &'static [(Self, &'static str)] = &[
        (Self::Ok, "ok"),
        (Self::Waiting, "waiting"),
        (Self::Outage, "outage"),
        (Self::KeyBudget, "key-budget"),
        (Self::ReadError, "read-error"),
        (Self::Stopped, "stopped"),
    ];
}

impl Named for Retention {
    const NAMES: &'static [(Self, &'static str)] = &[(Self::Limits, "limits"), (Self::Interest, "interest")];
}

impl Named for ConsumerKind {
    const NAMES: &'static [(Self, &'static str)] =
        &[(Self::Cursor, "cursor"), (Self::Group, "group"), (Self::KafkaGroup, "kafka-group"), (Self::Table, "table")];
}

impl Named for SegmentState {
    const NAMES: &'static [(Self, &'static str)] = &[
        (Self::Consuming, "consuming"),
        (Self::Sealed, "sealed"),
        (Self::Online, "online"),
        (Self::Skipped, "skipped"),
    ];
}

impl Named for CopySource {
    const NAMES: &'static [(Self, &'static str)] = &[
        (Self::Uploaded, "uploaded"),
        (Self::Kept, "kept"),
        (Self::CaughtUp, "caught-up"),
        (Self::Downloaded, "downloaded"),
    ];
}

impl Named for ReplicaState {
    const NAMES: &'static [(Self, &'static str)] =
        &[(Self::Serving, "serving"), (Self::Loading, "loading"), (Self::Leaving, "leaving")];
}

impl Named for LagStatus {
    const NAMES: &'static [(Self, &'static str)] = &[
        (Self::Ok, "ok"),
        (Self::NoReaders, "no-readers"),
        (Self::Paused, "paused"),
        (Self::Held, "held"),
        (Self::Retrying, "retrying"),
        (Self::Outage, "outage"),
        (Self::Stopped, "stopped"),
    ];
}

#[test]
fn spellings() {
    assert_eq!([0, 250, 1500, 90_000, 7_200_000].map(duration), ["0s", "250ms", "1s 500ms", "1m 30s", "2h"]);
    assert_eq!(parse_duration("7d"), Ok(Duration::from_secs(7 * 86_400)));
    assert!(parse_duration("10").is_err());
    assert_eq!((parse_size("64MiB"), size(64 << 20)), (Ok(64 << 20), "64MiB".into()));
    assert_eq!([1, 20_008].map(|number| count(number, "key")), ["1 key", "20,008 keys"]);
    assert_eq!(defused("\u{9b}2J\r\u{202e}\té\n"), "\\u009b2J\\u000d\\u202e\té\n");
    assert_eq!(printable(b"\x1b[2J\xc3\xa9\n\xff"), r"\u{1b}[2Jé\n\xff");
}
