//! Logical types, which say what a number, a string or some bytes stand for. Avro, Protobuf, Kafka Connect and Debezium
//! each have their own names for them.

use std::borrow::Cow;

use num_bigint::BigInt;
use uuid::Uuid;

use crate::columns::{MAX_DECIMAL_DIGITS, Type};
use crate::json;
use crate::times::{self, UnixTime};
use crate::value::{Allowance, TEXT_BYTES_PER_VALUE, Value, decimal_text};

/// A decimal may be written in this many bytes, which is more than PostgreSQL's longest needs.
const MAX_DECIMAL_BYTES: usize = 64 << 10;
/// A decimal's point may be this many places from its last digit, as in PostgreSQL.
const MAX_SCALE: u32 = 16_383;
/// A string of bits is padded to its declared length only up to this. Debezium declares 2^31 - 1 if it has none.
const MAX_PADDED_BITS: u32 = 4096;
/// A default may count as this many values, so that a short schema cannot stand for very long defaults.
const MAX_VALUES_IN_DEFAULT: usize = 16;
/// Debezium writes PostgreSQL's infinities as numbers that are at least this far from zero.
const INFINITE_DAYS: u64 = 2_146_000_000;
const INFINITE_UNITS: u64 = 9_223_372_036_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Logical {
    /// Bytes that are a big-endian integer, to be divided by ten to the power of `scale`.
    Decimal {
        precision: u32,
        scale: i32,
    },
    /// A struct with such bytes as its `value`, and their `scale`.
    VariableDecimal,
    /// Avro's `big-decimal`, whose bytes hold such bytes and then their scale.
    BigDecimal,
    /// Days since 1970.
    Date,
    /// A time of day, as a count of units. This and the next hold the units' digits of a second.
    Time(u8),
    Timestamp(u8),
    /// A time of day or a timestamp, as text in ISO 8601.
    TimeText,
    TimestampText,
    DateText,
    Uuid,
    Json,
    /// Little-endian bytes that hold this many bits.
    Bits(u32),
    /// A float that stands for its shortest digits, as it does in a database and in Connect's JSON.
    ShortFloat,
    /// Avro's `duration`: three little-endian counts, of months, days and milliseconds.
    Interval,
    /// Protobuf's `uint64`, which is read as a decimal.
    Unsigned,
    /// Protobuf's messages with `seconds` and `nanos`.
    TimestampMessage,
    DurationMessage,
    /// Protobuf's messages with `year`, `month` and `day`, and with `hours`, `minutes`, `seconds` and `nanos`.
    DateMessage,
    TimeMessage,
    /// A message that stands for its only field.
    Wrapper,
    /// A message that holds any JSON, in whichever of its fields is set.
    Dynamic,
}

impl Logical {
    /// Returns the logical type that Kafka Connect or Debezium calls `name`. `parameter` looks up one of its parameters.
    pub fn of_connect(name: &str, parameter: impl Fn(&str) -> Option<i64>) -> Option<Self> {
        let short_name = ["org.apache.kafka.connect.data.", "io.debezium.time.", "io.debezium.data."]
            .into_iter()
            .find_map(|package| name.strip_prefix(package))?;
        Some(match short_name {
            "Decimal" => {
                let precision = parameter("connect.decimal.precision").unwrap_or(MAX_DECIMAL_DIGITS.into());
                Self::decimal(precision, parameter("scale")?)?
            }
            "VariableScaleDecimal" => Self::VariableDecimal,
            "Date" => Self::Date,
            "Time" => Self::Time(3),
            "MicroTime" => Self::Time(6),
            "NanoTime" => Self::Time(9),
            "Timestamp" => Self::Timestamp(3),
            "MicroTimestamp" => Self::Timestamp(6),
            "NanoTimestamp" => Self::Timestamp(9),
            "ZonedTime" | "IsoTime" => Self::TimeText,
            "ZonedTimestamp" | "IsoTimestamp" => Self::TimestampText,
            "IsoDate" => Self::DateText,
            "Uuid" => Self::Uuid,
            "Json" => Self::Json,
            "Bits" => Self::Bits(parameter("length").and_then(|length| length.try_into().ok()).unwrap_or(0)),
            _ => return None,
        })
    }

    /// Returns `None` if no decimal has this precision and scale.
    pub fn decimal(precision: i64, scale: i64) -> Option<Self> {
        let precision = u32::try_from(precision).ok().filter(|precision| *precision > 0)?;
        let scale = i32::try_from(scale).ok().filter(|scale| scale.unsigned_abs() <= MAX_SCALE)?;
        Some(Self::Decimal { precision, scale })
    }

    /// Returns the type of a column for these values, or `None` if the type that they are written as decides.
    pub fn column_type(self) -> Option<Type> {
        Some(match self {
            Self::Decimal { precision, scale } => {
                let places = i64::from(scale.max(0));
                let digits = (i64::from(precision) - i64::from(scale)).max(0) + places;
                // No decimal column is that long, and text loses nothing.
                if digits > MAX_DECIMAL_DIGITS.into() { Type::Text } else { Type::Decimal(digits as u8, places as u8) }
            }
            // The column gains places as its values need them.
            Self::VariableDecimal | Self::BigDecimal => Type::Decimal(MAX_DECIMAL_DIGITS, 0),
            Self::Unsigned => Type::Decimal(20, 0),
            Self::DurationMessage => Type::Decimal(21, 9),
            Self::Date | Self::DateText | Self::DateMessage => Type::Date,
            Self::Time(_) | Self::TimeText | Self::TimeMessage => Type::Time(6),
            Self::Timestamp(digits) => Type::Timestamp(digits),
            // Nanoseconds reach only from 1678 to 2261, so the column takes them only once a value has some.
            Self::TimestampText | Self::TimestampMessage => Type::Timestamp(6),
            Self::Uuid => Type::Uuid,
            Self::Json | Self::Dynamic => Type::Json,
            Self::Bits(_) => Type::Text,
            Self::Interval => Type::Map(Type::BigInt.into()),
            Self::ShortFloat | Self::Wrapper => return None,
        })
    }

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
                let (unscaled, scale) = crate::avro::split_big_decimal(&bytes)?;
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
