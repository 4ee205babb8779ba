//! Turns a value as it was written into what its logical type says that it stands for.

use std::borrow::Cow;

use num_bigint::BigInt;
use uuid::Uuid;

use crate::json;
use crate::logical::{Logical, MAX_SCALE};
use crate::times::{self, UnixTime};
use crate::tree::TEXT_BYTES_PER_VALUE;
use crate::value::{Allowance, Value, decimal_text};
use crate::zigzag::split_big_decimal;

/// A decimal may be written in this many bytes, which is more than PostgreSQL's longest needs.
const MAX_DECIMAL_BYTES: usize = 64 << 10;
/// A string of bits is padded to its declared length only up to this. Debezium declares 2^31 - 1 if it has none.
const MAX_PADDED_BITS: u32 = 4096;
/// A default may count as this many values, so that a short schema cannot stand for very long defaults.
const MAX_VALUES_IN_DEFAULT: usize = 16;
/// Debezium writes PostgreSQL's infinities as numbers that are at least this far from zero.
const INFINITE_DAYS: u64 = 2_146_000_000;
const INFINITE_UNITS: u64 = 9_223_372_036_000_000_000;

impl Logical {
    /// Turns a value as it was written into what it stands for.
    ///
    /// A value that is not of the expected form stays as it is, so a column of this type rejects it and can show it.
    #[inline]
    pub fn apply<'a>(self, value: Value<'a>, allowance: &mut Allowance) -> Result<Value<'a>, String> {
        Ok(match (self, value) {
            (Self::Date, Value::Integer(days)) if days.unsigned_abs() >= INFINITE_DAYS => infinity(days),
            (Self::Date, Value::Integer(days)) => Value::Date(days),
            (Self::Timestamp(..=6), Value::Integer(units)) if units.unsigned_abs() >= INFINITE_UNITS => infinity(units),
            (Self::Timestamp(digits), Value::Integer(units)) => Value::Timestamp(UnixTime::from_units(units, digits)),
            (Self::Time(digits), Value::Integer(units)) => {
                let nanos_per_unit = 10i64.pow((times::NANOSECOND_DIGITS - digits).into());
                units.checked_mul(nanos_per_unit).map_or(Value::Integer(units), Value::Time)
            }
            (Self::Decimal { scale, .. }, Value::Bytes(bytes)) => decimal(&bytes, scale.into(), allowance)?,
            (logical, value) => logical.apply_rarer(value, allowance)?,
        })
    }

    fn apply_rarer<'a>(self, value: Value<'a>, allowance: &mut Allowance) -> Result<Value<'a>, String> {
        Ok(match (self, value) {
            (Self::BigDecimal, Value::Bytes(bytes)) => {
                let (unscaled, scale) = split_big_decimal(&bytes)?;
                decimal(unscaled, scale, allowance)?
            }
            (Self::Json, Value::Text(text)) if json::is_valid(&text) => Value::Json(text),
            (Self::Bits(length), Value::Bytes(bytes)) => {
                let text = bits(&bytes, length);
                allowance.spend(text.len() / TEXT_BYTES_PER_VALUE)?;
                Value::Text(text.into())
            }
            (Self::ShortFloat, Value::Double(float)) => {
                Value::Double((float as f32).to_string().parse().unwrap_or(float))
            }
            (Self::Interval, Value::Bytes(bytes)) if bytes.len() == 12 => {
                let counts = bytes.as_chunks().0.iter().map(|count| Value::Integer(u32::from_le_bytes(*count).into()));
                Value::map(["months", "days", "milliseconds"].map(Cow::from).into_iter().zip(counts).collect())
            }
            (Self::Wrapper | Self::Dynamic, Value::Struct(_, fields)) => {
                fields.into_vec().into_iter().find(|field| !field.is_null()).unwrap_or_default()
            }
            (Self::VariableDecimal, value) => {
                match (value.field("value").as_deref(), value.field("scale").as_deref()) {
                    (Some(Value::Bytes(bytes)), Some(Value::Integer(scale))) => decimal(bytes, *scale, allowance)?,
                    _ => value.clone(),
                }
            }
            (logical, value) => logical.convert(&value).unwrap_or(value),
        })
    }

    /// Converts text or a message. Returns `None` if it is not of the expected form.
    fn convert(self, value: &Value<'_>) -> Option<Value<'static>> {
        use Value::Integer;
        Some(match (self, value) {
            (Self::Uuid, Value::Text(text)) => Value::Uuid(Uuid::try_parse(text).ok()?),
            (Self::Uuid, Value::Bytes(bytes)) => Value::Uuid(Uuid::from_slice(bytes).ok()?),
            (Self::TimeText, Value::Text(text)) => Value::Time(times::parse_time_of_day(text, 6)?),
            (Self::TimestampText, Value::Text(text)) => Value::Timestamp(times::parse_iso_time(text)?),
            (Self::DateText, Value::Text(text)) => {
                Value::Date(times::nanos_to_days(times::parse_iso(text.trim_end_matches('Z'))?)?)
            }
            (_, Value::Struct(_, fields)) => match (self, &**fields) {
                (Self::TimestampMessage, &[Integer(seconds), Integer(nanos @ 0..1_000_000_000)]) => {
                    Value::Timestamp(UnixTime { seconds, nanos: nanos as u32 })
                }
                (Self::DurationMessage, &[Integer(seconds), Integer(nanos)]) => {
                    Value::Decimal { digits: i128::from(seconds) * 1_000_000_000 + i128::from(nanos), scale: 9 }
                }
                (Self::DateMessage, &[Integer(year @ 1..), Integer(month), Integer(day)]) => {
                    Value::Date(times::nanos_to_days(times::parse_iso(&format!("{year:04}-{month:02}-{day:02}"))?)?)
                }
                (
                    Self::TimeMessage,
                    &[
                        Integer(hours @ 0..=24),
                        Integer(minutes @ 0..60),
                        Integer(seconds @ 0..60),
                        Integer(nanos @ 0..1_000_000_000),
                    ],
                ) => Value::Time(((hours * 60 + minutes) * 60 + seconds) * 1_000_000_000 + nanos),
                _ => return None,
            },
            _ => return None,
        })
    }
}

fn infinity(sign: i64) -> Value<'static> {
    Value::Text(if sign < 0 { "-infinity" } else { "infinity" }.into())
}

/// Makes a decimal from a big-endian integer in two's complement.
#[inline]
pub(crate) fn decimal(unscaled: &[u8], scale: i64, allowance: &mut Allowance) -> Result<Value<'static>, String> {
    if unscaled.len() > MAX_DECIMAL_BYTES || scale.unsigned_abs() > MAX_SCALE.into() {
        return Err("a decimal has too many digits".into());
    }
    let scale = scale as i32;
    allowance.spend(scale.unsigned_abs() as usize / TEXT_BYTES_PER_VALUE)?;
    if unscaled.len() <= size_of::<i128>() {
        let is_negative = unscaled.first().is_some_and(|first| *first >= 0x80);
        let sign_bits = if is_negative { -1 } else { 0 };
        let digits = unscaled.iter().fold(sign_bits, |digits: i128, byte| digits << 8 | i128::from(*byte));
        return Ok(Value::Decimal { digits, scale });
    }
    let digits = BigInt::from_signed_bytes_be(unscaled);
    Ok(match i128::try_from(&digits) {
        Ok(digits) => Value::Decimal { digits, scale },
        Err(_) => Value::LongDecimal(decimal_text(&digits.to_string(), scale)),
    })
}

/// Writes little-endian bytes as ones and zeros, with the highest bit first.
fn bits(bytes: &[u8], length: u32) -> String {
    let all_bits = String::from_iter(bytes.iter().rev().map(|byte| format!("{byte:08b}")));
    let width = if length <= MAX_PADDED_BITS { length as usize } else { 0 };
    format!("{:0>width$}", all_bits.trim_start_matches('0'))
}

/// Returns the JSON of a field's default, given the default as it was written.
///
/// It returns `None` for the values that Debezium makes up in place of such defaults as `now()`.
pub(crate) fn default_json(logical: Option<Logical>, written: Value<'_>) -> Option<String> {
    let mut allowance = Allowance(MAX_VALUES_IN_DEFAULT);
    let value = match logical {
        Some(logical) => logical.apply(written, &mut allowance).ok()?,
        None => written,
    };
    match value {
        Value::Null | Value::Date(0) | Value::Time(0) | Value::Timestamp(UnixTime { seconds: 0, nanos: 0 }) => None,
        Value::Uuid(id) if id.is_nil() => None,
        value => Some(value.to_json()),
    }
}
