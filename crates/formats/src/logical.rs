//! Logical types, which say what a number, a string or some bytes stand for. Avro, Protobuf, Kafka Connect and Debezium
//! each have their own names for them.

use crate::columns::{MAX_DECIMAL_DIGITS, Type};

/// A decimal's point may be this many places from its last digit, as in PostgreSQL.
pub(crate) const MAX_SCALE: u32 = 16_383;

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
    /// Returns the logical type that Kafka Connect or Debezium calls `name`. `parameter` looks up one of its
    /// parameters.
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
}
