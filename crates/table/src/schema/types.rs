//! The types that a column can have, as they are written and as Arrow holds them.

use std::collections::HashMap;
use std::fmt;

use arrow::datatypes::{DataType, Field, TimeUnit};

/// Marks a text field as holding JSON.
const JSON_MARK: &str = "weirgate.json";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub kind: Type,
    /// For a date or a timestamp, a pattern of `strftime` that its values may have, besides ISO 8601.
    pub format: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    Boolean,
    Integer,
    BigInt,
    Double,
    /// Digits in all, and after the point.
    Decimal(u8, u8),
    Text,
    Json,
    Date,
    /// Digits of a second: 0, 3, 6 or 9. A number counts in that unit.
    Timestamp(u8),
    List(Box<Type>),
    Struct(Vec<Column>),
}

impl Column {
    pub fn type_name(&self) -> String {
        match &self.format {
            Some(format) => format!("{} FORMAT '{}'", self.kind, format.replace('\'', "''")),
            None => self.kind.to_string(),
        }
    }

    /// Whether it, or a column inside it, has a format.
    pub fn has_format(&self) -> bool {
        let mut kind = &self.kind;
        while let Type::List(item) = kind {
            kind = item;
        }
        self.format.is_some() || matches!(kind, Type::Struct(columns) if columns.iter().any(Self::has_format))
    }

    /// Text is held as views, which queries are quickest on. Parquet's reader gives those only at the top level.
    pub(crate) fn field(&self, is_nested: bool) -> Field {
        self.kind.field(&self.name, is_nested)
    }
}

impl Type {
    pub fn field(&self, name: &str, is_nested: bool) -> Field {
        let held_as = match self {
            Self::Boolean => DataType::Boolean,
            Self::Integer => DataType::Int32,
            Self::BigInt => DataType::Int64,
            Self::Double => DataType::Float64,
            Self::Decimal(digits, scale) => DataType::Decimal128(*digits, *scale as i8),
            Self::Text | Self::Json if is_nested => DataType::Utf8,
            Self::Text | Self::Json => DataType::Utf8View,
            Self::Date => DataType::Date32,
            // Parquet has no unit of a second.
            Self::Timestamp(..=3) => DataType::Timestamp(TimeUnit::Millisecond, Some("UTC".into())),
            Self::Timestamp(..=6) => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Timestamp(_) => DataType::Timestamp(TimeUnit::Nanosecond, Some("UTC".into())),
            Self::List(item) => DataType::List(item.field("item", true).into()),
            Self::Struct(columns) => DataType::Struct(columns.iter().map(|column| column.field(true)).collect()),
        };
        let marks = (*self == Self::Json).then(|| (JSON_MARK.to_owned(), String::new()));
        Field::new(name, held_as, true).with_metadata(HashMap::from_iter(marks))
    }

    /// The columns that it takes in a file.
    pub fn width(&self) -> usize {
        match self {
            Self::List(item) => item.width(),
            Self::Struct(columns) => columns.iter().map(|column| column.kind.width()).sum(),
            _ => 1,
        }
    }
}

pub fn is_json(field: &Field) -> bool {
    field.metadata().contains_key(JSON_MARK) && field.data_type().is_string()
}

/// The type of an answer's column, as near as the types of a table say it.
pub fn type_name(field: &Field) -> String {
    use DataType::*;
    match field.data_type() {
        _ if is_json(field) => "JSON".into(),
        Null => "NULL".into(),
        Boolean => "BOOLEAN".into(),
        Int8 | Int16 | Int32 | UInt8 | UInt16 => "INTEGER".into(),
        Int64 | UInt32 | UInt64 => "BIGINT".into(),
        Float16 | Float32 | Float64 => "DOUBLE".into(),
        Decimal32(digits, scale) | Decimal64(digits, scale) | Decimal128(digits, scale) | Decimal256(digits, scale) => {
            format!("DECIMAL({digits},{scale})")
        }
        Date32 | Date64 => "DATE".into(),
        Time32(_) | Time64(_) => "TIME".into(),
        Timestamp(unit, _) => Type::Timestamp(3 * *unit as u8).to_string(),
        Interval(_) | Duration(_) => "INTERVAL".into(),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "BYTES".into(),
        List(item) | LargeList(item) | ListView(item) | FixedSizeList(item, _) => format!("{}[]", type_name(item)),
        Struct(fields) => {
            let fields = fields.iter().map(|field| format!("{} {}", quoted(field.name()), type_name(field)));
            format!("STRUCT({})", fields.collect::<Vec<_>>().join(", "))
        }
        Map(..) => "MAP".into(),
        Dictionary(_, values) => type_name(&Field::new("", *values.clone(), true)),
        _ => "TEXT".into(),
    }
}

pub fn is_plain(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

pub fn quoted(name: &str) -> String {
    match name.chars().all(is_plain) && name.starts_with(|first: char| !first.is_numeric()) {
        true => name.into(),
        false => format!("\"{}\"", name.replace('"', "\"\"")),
    }
}

/// As [`super::parse_columns`] takes them. This is also how they are stored.
pub fn write_columns(columns: &[Column]) -> String {
    columns
        .iter()
        .map(|column| format!("{} {}", quoted(&column.name), column.type_name()))
        .collect::<Vec<_>>()
        .join(", ")
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Boolean => f.write_str("BOOLEAN"),
            Self::Integer => f.write_str("INTEGER"),
            Self::BigInt => f.write_str("BIGINT"),
            Self::Double => f.write_str("DOUBLE"),
            Self::Decimal(digits, scale) => write!(f, "DECIMAL({digits},{scale})"),
            Self::Text => f.write_str("TEXT"),
            Self::Json => f.write_str("JSON"),
            Self::Date => f.write_str("DATE"),
            Self::Timestamp(3) => f.write_str("TIMESTAMP"),
            Self::Timestamp(digits) => write!(f, "TIMESTAMP({digits})"),
            Self::List(item) => write!(f, "{item}[]"),
            Self::Struct(columns) => write!(f, "STRUCT({})", write_columns(columns)),
        }
    }
}
