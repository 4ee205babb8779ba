//! Explains why a value does not fit its column, and suggests a type that it would fit.

use std::ops::Range;

use weirgate_api::text::cut;

use super::csv::Csv;
use crate::schema::{MAX_DECIMAL_DIGITS, Type};
use weirgate_formats::cells::{self, Number};
use weirgate_formats::json::JsonValue;
use weirgate_formats::times::{self, NANOSECOND_DIGITS, SECONDS_FORMAT, USUAL_FORMATS};

/// Most times that are written as numbers lie in this range of seconds since 1970, which is from 1973 to 2286.
const LIKELY_SECONDS: Range<f64> = 1e8..1e10;
/// A reason quotes at most this much of the value.
const MAX_QUOTED_BYTES: usize = 60;
const MAX_SUGGESTED_FORMATS: usize = 2;

/// Returns the least precise timestamp type that holds a time exactly.
pub fn timestamp_type_for(nanos: i128) -> Option<Type> {
    [3, 6, 9].into_iter().find(|digits| times::nanos_to_timestamp(nanos, *digits).is_some()).map(Type::Timestamp)
}

/// Suggests a date or timestamp type that `text` would fit, written as a declaration.
fn suggest_time_type(text: &str) -> Option<String> {
    if let Some(nanos) = times::parse_iso(text) {
        return timestamp_type_for(nanos).map(|kind| kind.to_string());
    }
    match Number::parse(text) {
        Some(number) => suggest_time_unit(text, &number),
        None => suggest_time_formats(text),
    }
}

/// Suggests the timestamp type in whose unit a number is a likely time. `number` is the parsed form of `text`.
fn suggest_time_unit(text: &str, number: &Number) -> Option<String> {
    let value = text.parse::<f64>().ok()?;
    let is_likely = |digits: &u8| LIKELY_SECONDS.contains(&(value / 10f64.powi(i32::from(*digits))));
    let digits = [0, 3, 6, 9].into_iter().find(is_likely)?;
    if times::parse_timestamp(text, digits).is_some() {
        Some(Type::Timestamp(digits).to_string())
    } else if digits == 0 {
        // The number counts seconds, and its fraction is finer than the milliseconds that a `TIMESTAMP(0)` holds.
        let kind = timestamp_type_for(number.scaled(NANOSECOND_DIGITS)?)?;
        Some(format!("{kind} FORMAT '{SECONDS_FORMAT}'"))
    } else {
        None
    }
}

/// Suggests the first of the usual formats that `text` fits, each with its type.
fn suggest_time_formats(text: &str) -> Option<String> {
    let fitting = USUAL_FORMATS.iter().filter_map(|format| {
        let nanos = times::parse_formatted(text, format)?;
        let has_time_of_day = format.contains("%M");
        let kind = if has_time_of_day { timestamp_type_for(nanos)? } else { Type::Date };
        Some(format!("{kind} FORMAT '{format}'"))
    });
    fitting.take(MAX_SUGGESTED_FORMATS).reduce(|first, second| format!("{first} or {second}"))
}

/// Suggests a number type that `text` would fit, given that it does not fit `kind`.
fn suggest_number_type(text: &str, kind: &Type) -> Option<Type> {
    let Some(number) = Number::parse(text) else { return cells::non_finite(text).map(|_| Type::Double) };
    match kind {
        Type::Integer if cells::integer(text).is_some() => Some(Type::BigInt),
        Type::Decimal(..) | Type::Double => {
            let max_digits = i32::from(MAX_DECIMAL_DIGITS);
            let places = (-number.exponent).max(0);
            let digits = number.significant_digits() + number.exponent + places;
            let fits = digits <= max_digits && places <= max_digits;
            fits.then_some(Type::Decimal(MAX_DECIMAL_DIGITS, places as u8))
        }
        _ => None,
    }
}

/// Returns the reason for a reject, one of whose values does not fit a column of type `kind`. `raw` is the JSON of that
/// value.
pub fn explain_misfit(raw: &str, kind: &Type, format: Option<&str>, csv: Option<Csv>) -> String {
    let text = match JsonValue::of(raw) {
        Ok(JsonValue::Text(text)) => text,
        _ => raw.into(),
    };
    let text = text.trim();
    let suggestion = match kind {
        Type::Date | Type::Timestamp(_) if text.ends_with("infinity") => Some(Type::Text.to_string()),
        Type::Date | Type::Timestamp(_) => suggest_time_type(text),
        Type::Integer | Type::BigInt | Type::Double | Type::Decimal(..) => {
            let number = csv.map_or(text.into(), |csv| csv.to_json_number(text));
            suggest_number_type(&number, kind).map(|fitting| fitting.to_string())
        }
        _ => None,
    };
    let format = format.map_or(String::new(), |format| format!(" FORMAT '{format}'"));
    let hint = suggestion.map_or(String::new(), |fitting| format!("; it would fit {fitting}"));
    format!("{} does not fit {kind}{format}{hint}", cut(raw, MAX_QUOTED_BYTES))
}

#[test]
fn a_reason_names_the_type_that_fits() {
    for (raw, kind, fitting) in [
        ("1772359200403862", Type::Timestamp(3), "TIMESTAMP(6)"),
        (r#""2026-03-01T10:00:00.403862Z""#, Type::Timestamp(3), "TIMESTAMP(6)"),
        ("1772359200.403862", Type::Timestamp(3), "TIMESTAMP(6) FORMAT '%s'"),
        (r#""2026-03-01 10:00""#, Type::Date, "TIMESTAMP"),
        (r#""31 Jan 2026""#, Type::Date, "DATE FORMAT '%d %b %Y'"),
        (r#""1/2/2026""#, Type::Date, "DATE FORMAT '%d/%m/%Y' or DATE FORMAT '%m/%d/%Y'"),
        ("3000000000", Type::Integer, "BIGINT"),
        ("0.125", Type::Decimal(12, 2), "DECIMAL(38,3)"),
    ] {
        assert_eq!(
            explain_misfit(raw, &kind, None, None),
            format!("{raw} does not fit {kind}; it would fit {fitting}")
        );
    }
}
