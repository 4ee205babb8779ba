//! Says why a value does not fit its column, and which type it would fit.

use weirgate_api::text::cut;

use super::csv::Csv;
use super::json::Value;
use crate::cells::{self, Number};
use crate::schema::Type;
use crate::times::{self, SECONDS_FORMAT, USUAL_FORMATS};

/// Most times that are written as numbers lie between these seconds since 1970, in 1973 and 2286.
const LIKELY_SECONDS: std::ops::Range<f64> = 1e8..1e10;

fn time_type_for(text: &str) -> Option<String> {
    let with_digits = |nanos: i128| {
        [3, 6, 9].into_iter().find(|digits| times::timestamp_of(nanos, *digits).is_some()).map(Type::Timestamp)
    };
    if let Some(nanos) = times::instant(text) {
        return with_digits(nanos).map(|kind| kind.to_string());
    }
    if let Some(number) = Number::parse(text) {
        let value = text.parse::<f64>().ok()?;
        let digits =
            [0, 3, 6, 9].into_iter().find(|digits| LIKELY_SECONDS.contains(&(value / 10f64.powi(*digits))))? as u8;
        return match times::timestamp(text, digits) {
            Some(_) => Some(Type::Timestamp(digits).to_string()),
            None if digits == 0 => Some(format!("{} FORMAT '{SECONDS_FORMAT}'", with_digits(number.scaled(9)?)?)),
            None => None,
        };
    }
    let fitting = USUAL_FORMATS.iter().filter_map(|format| {
        let nanos = times::in_format(text, format)?;
        let kind = if format.contains("%M") { with_digits(nanos)? } else { Type::Date };
        Some(format!("{kind} FORMAT '{format}'"))
    });
    fitting.take(2).reduce(|first, second| format!("{first} or {second}"))
}

fn number_type_for(text: &str, kind: &Type) -> Option<String> {
    let fitting = match (Number::parse(text), kind) {
        (None, _) => cells::non_finite(text).map(|_| Type::Double)?,
        (Some(_), Type::Integer) if cells::whole(text).is_some() => Type::BigInt,
        (Some(number), Type::Decimal(..) | Type::Double) => {
            let places = (-number.exponent).max(0);
            let fits = number.significant_digits() + number.exponent + places <= 38 && places <= 38;
            fits.then_some(Type::Decimal(38, places as u8))?
        }
        _ => return None,
    };
    Some(fitting.to_string())
}

/// Gives the reason for a reject whose value, `raw`, does not fit.
pub fn misfit(raw: &str, kind: &Type, format: Option<&str>, csv: Option<Csv>) -> String {
    let text = match Value::of(raw) {
        Ok(Value::Text(text)) => text,
        _ => raw.into(),
    };
    let fitting = match kind {
        Type::Date | Type::Timestamp(_) => time_type_for(text.trim()),
        Type::Integer | Type::BigInt | Type::Double | Type::Decimal(..) => {
            number_type_for(&csv.map_or(text.trim().into(), |csv| csv.number(text.trim())), kind)
        }
        _ => None,
    };
    let format = format.map_or(String::new(), |format| format!(" FORMAT '{format}'"));
    let hint = fitting.map_or(String::new(), |fitting| format!("; it would fit {fitting}"));
    format!("{} does not fit {kind}{format}{hint}", cut(raw, 60))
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
        assert_eq!(misfit(raw, &kind, None, None), format!("{raw} does not fit {kind}; it would fit {fitting}"));
    }
}
