//! Converts the text of one value to what its column holds. Each function returns `None` if the text does not fit the
//! column's type.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use uuid::Uuid;
use weirgate_formats::cells::{self, Number};
use weirgate_formats::{debezium, json, times};

use crate::schema::{Column, Type};

/// Converts a value for any type that is built as an `i64`: a boolean, an integer, a date, a time or a timestamp.
/// `kind` is the type of `column`, or one inside it.
#[inline]
pub fn to_integer(kind: &Type, column: &Column, text: &str) -> Option<i64> {
    match kind {
        Type::Integer | Type::BigInt => cells::integer(text),
        Type::Timestamp(digits) if column.format.is_none() && column.number_digits.is_none() => {
            times::parse_timestamp(text, *digits)
        }
        Type::Timestamp(digits) => times::nanos_to_timestamp(to_nanos(kind, column, text)?, *digits),
        Type::Date => times::nanos_to_days(to_nanos(kind, column, text)?),
        Type::Time(digits) => times::parse_time_of_day(text, *digits),
        Type::Boolean => cells::boolean(text).or_else(|| cells::yes_or_no(text)).map(i64::from),
        _ => None,
    }
}

/// Converts a value for a date or a timestamp to nanoseconds since 1970, however precise it is.
///
/// A column that has a format accepts ISO 8601 too, so that a user can look up a key as an answer shows it.
pub fn to_nanos(kind: &Type, column: &Column, text: &str) -> Option<i128> {
    match (&column.format, kind) {
        (Some(format), _) => times::parse_formatted(text, format).or_else(|| times::parse_iso(text)),
        (None, Type::Timestamp(digits)) => times::parse_iso(text)
            .or_else(|| times::parse_number_of_units(text, column.number_digits.unwrap_or(*digits))),
        (None, _) => times::parse_iso(text),
    }
}

/// Converts a value for a decimal column, to a count of the column's last decimal place.
pub fn to_decimal(text: &str, scale: u8) -> Option<i128> {
    Number::parse(text)?.scaled(scale)
}

/// Returns a UUID in lower case and with its hyphens.
pub fn to_uuid(text: &str) -> Option<String> {
    Uuid::try_parse(text).ok().map(|id| id.to_string())
}

pub fn to_bytes(text: &str, dialect: Dialect) -> Option<Vec<u8>> {
    if dialect == Dialect::Answer { hex::decode(text).ok() } else { BASE64_STANDARD.decode(text).ok() }
}

/// Rewrites a value that Kafka Connect has written with no schema as the text that a column of the type `kind` takes.
/// Returns `None` if it needs no rewriting, and fails if it could mean two things.
pub fn from_connect(kind: &Type, raw: &str) -> Result<Option<String>, String> {
    Ok(match kind {
        Type::Date => raw.parse().ok().and_then(times::date_of).map(|date| date.to_string()),
        Type::Decimal(_, scale) => {
            let decoded = debezium::read_untyped_decimal(raw, *scale);
            // With `decimal.handling.mode=string`, a decimal that has no places is its digits.
            if decoded.is_some() && *scale == 0 && json::unquoted(raw).bytes().all(|byte| byte.is_ascii_digit()) {
                return Err(format!("{raw} may be digits or base64; have the connector write schemas"));
            }
            decoded
        }
        _ => None,
    })
}

/// Says who wrote some JSON, where that decides what its values mean.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// Bytes are in base64.
    Plain,
    /// Kafka Connect wrote it with no schema. So a decimal is in base64 too, and a date is a number of days.
    Connect,
    /// It is as a query's answer has it, so bytes are in hexadecimal.
    Answer,
}
