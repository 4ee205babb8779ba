//! Converts the text of one value to the number that its column holds. Each function returns `None` if the text does
//! not fit the column's type.

use crate::cells::{self, Number};
use crate::schema::Type;
use crate::times;

/// Converts a value for any type that is built as an `i64`: a boolean, an integer, a date or a timestamp.
#[inline]
pub fn to_integer(kind: &Type, text: &str) -> Option<i64> {
    match kind {
        Type::Boolean => cells::boolean(text).or_else(|| cells::yes_or_no(text)).map(i64::from),
        Type::Integer => cells::integer(text).filter(|value| i32::try_from(*value).is_ok()),
        Type::Date => times::parse_iso(text).and_then(times::nanos_to_days),
        Type::Timestamp(digits) => times::parse_timestamp(text, *digits),
        _ => cells::integer(text),
    }
}

/// Converts a value for a date or timestamp column that has a format.
///
/// The column accepts ISO 8601 too, so that a user can look up a key in the form in which an answer shows it.
pub fn to_formatted_time(kind: &Type, text: &str, format: &str) -> Option<i64> {
    let nanos = times::parse_formatted(text, format).or_else(|| times::parse_iso(text))?;
    match kind {
        Type::Timestamp(digits) => times::nanos_to_timestamp(nanos, *digits),
        _ => times::nanos_to_days(nanos),
    }
}

/// Converts a value for a decimal column, to a count of the column's last decimal place.
pub fn to_decimal(kind: &Type, text: &str) -> Option<i128> {
    let &Type::Decimal(digits, scale) = kind else { return None };
    Number::parse(text)?.scaled(scale).filter(|value| value.unsigned_abs() < 10u128.pow(digits.into()))
}
