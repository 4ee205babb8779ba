//! Parses the text with which a user names a position in a partition, such as `end-10` or `@-2h`.

use std::str::FromStr;
use std::time::Duration;

use crate::{Error, text};

/// A way to name the next offset to read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Position {
    /// The first offset that the partition still has.
    Start,
    /// This many offsets before the partition's end, or its start if it has fewer.
    BeforeEnd(u64),
    Offset(u64),
    /// The first record whose timestamp is at or after this time, in milliseconds since 1970.
    Time(i64),
    /// The first record that is no older than this, by the server's clock.
    Ago(Duration),
    /// The offset that the Kafka consumer group of this name has committed.
    KafkaGroup(String),
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let position = match text {
            "" | "start" => Some(Self::Start),
            "end" => Some(Self::BeforeEnd(0)),
            _ if let Some(count) = text.strip_prefix("end-") => count.parse().ok().map(Self::BeforeEnd),
            _ if let Some(name) = text.strip_prefix("kafka-group:") => {
                crate::limits::check_kafka_group(name).ok().map(|()| Self::KafkaGroup(name.into()))
            }
            _ if let Some(age) = text.strip_prefix("@-") => text::parse_duration(age).ok().map(Self::Ago),
            _ if let Some(time) = text.strip_prefix('@') => {
                time.parse().ok().map(|time: jiff::Timestamp| Self::Time(time.as_millisecond()))
            }
            _ => text.parse().ok().map(Self::Offset),
        };
        position.ok_or_else(|| {
            Error::invalid(format!(
                "{:?} is not a position; give start, end, end-N, an offset, \
                 a time with its zone such as @2026-01-31T09:00:00Z, an age such as @-2h, or kafka-group:NAME",
                text::cut(text, text::MAX_QUOTED_BYTES)
            ))
        })
    }
}

#[test]
fn every_form_of_position_is_parsed() {
    for (text, position) in [
        ("start", Position::Start),
        ("end", Position::BeforeEnd(0)),
        ("end-20", Position::BeforeEnd(20)),
        ("kafka-group:a:b", Position::KafkaGroup("a:b".into())),
        ("41", Position::Offset(41)),
        ("@2026-01-31T09:00:00Z", Position::Time(1_769_850_000_000)),
        ("@2026-01-31 11:00:00+02:00", Position::Time(1_769_850_000_000)),
        ("@-2h", Position::Ago(Duration::from_secs(7200))),
    ] {
        assert_eq!(text.parse(), Ok(position));
    }
    for text in ["-1", "end-", "@", "@-2", "@2026-01-31T09:00:00", "latest", "99999999999999999999"] {
        assert!(text.parse::<Position>().is_err(), "{text}");
    }
}
