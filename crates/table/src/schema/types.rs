//! The types that a column can have, with their names in SQL and their Arrow types.

use std::collections::HashMap;
use std::fmt;

use arrow::datatypes::{DataType, Field, TimeUnit};

/// An Arrow text field has this key in its metadata if its values are JSON.
const JSON_METADATA_KEY: &str = "weirgate.json";
/// A decimal has at most this many digits, which is the limit of Arrow's `Decimal128`.
pub const MAX_DECIMAL_DIGITS: u8 = 38;

/// A column of a table or of a struct.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub kind: Type,
    /// A `strftime` pattern that the values of a date or timestamp column may follow. ISO 8601 is accepted as well.
    pub format: Option<String>,
}

/// The SQL type of a column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    Boolean,
    Integer,
    BigInt,
    Double,
    /// Holds the total number of digits, and then how many of them follow the point.
    Decimal(u8, u8),
    Text,
    Json,
    Date,
    /// Holds the number of fractional digits of a second: 0, 3, 6 or 9. If a record has a number for the column, the
    /// number counts seconds, milliseconds, microseconds or nanoseconds accordingly.
    Timestamp(u8),
    List(Box<Type>),
    Struct(Vec<Column>),
}

/// Says where a field is, which decides how Arrow holds its text.
///
/// Queries are quickest on string views, but Parquet's reader returns views only for top-level columns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nesting {
    /// The field is a column of the table.
    TopLevel,
    /// The field is inside a list or a struct.
    Nested,
}

impl Column {
    /// Returns the column's type as it is declared, with its `FORMAT` clause if it has one.
    pub fn type_name(&self) -> String {
        match &self.format {
            Some(format) => format!("{} FORMAT '{}'", self.kind, format.replace('\'', "''")),
            None => self.kind.to_string(),
        }
    }

    /// Returns true if this column, or a column inside it, has a format.
    pub fn has_format(&self) -> bool {
        let mut kind = &self.kind;
        while let Type::List(item) = kind {
            kind = item;
        }
        self.format.is_some() || matches!(kind, Type::Struct(columns) if columns.iter().any(Self::has_format))
    }

    /// Returns the Arrow field that holds this column.
    pub(crate) fn field(&self, nesting: Nesting) -> Field {
        self.kind.field(&self.name, nesting)
    }
}

impl Type {
    /// Returns a nullable Arrow field that holds values of this type.
    pub(crate) fn field(&self, name: &str, nesting: Nesting) -> Field {
        let data_type = match self {
            Self::Boolean => DataType::Boolean,
            Self::Integer => DataType::Int32,
            Self::BigInt => DataType::Int64,
            Self::Double => DataType::Float64,
            Self::Decimal(digits, scale) => DataType::Decimal128(*digits, *scale as i8),
            Self::Text | Self::Json if nesting == Nesting::Nested => DataType::Utf8,
            Self::Text | Self::Json => DataType::Utf8View,
            Self::Date => DataType::Date32,
            // Parquet has no unit of whole seconds, so `TIMESTAMP(0)` is held in milliseconds too.
            Self::Timestamp(..=3) => DataType::Timestamp(TimeUnit::Millisecond, Some("UTC".into())),
            Self::Timestamp(..=6) => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Timestamp(_) => DataType::Timestamp(TimeUnit::Nanosecond, Some("UTC".into())),
            Self::List(item) => DataType::List(item.field("item", Nesting::Nested).into()),
            Self::Struct(columns) => {
                DataType::Struct(columns.iter().map(|column| column.field(Nesting::Nested)).collect())
            }
        };
        let mut metadata = HashMap::new();
        if *self == Self::Json {
            metadata.insert(JSON_METADATA_KEY.to_owned(), String::new());
        }
        Field::new(name, data_type, true).with_metadata(metadata)
    }

    /// Returns the number of Parquet columns that this type takes. Only a struct makes it more than one.
    pub fn width(&self) -> usize {
        match self {
            Self::List(item) => item.width(),
            Self::Struct(columns) => columns.iter().map(|column| column.kind.width()).sum(),
            _ => 1,
        }
    }
}

/// Returns true if `field` holds the values of a `JSON` column.
pub fn is_json(field: &Field) -> bool {
    field.metadata().contains_key(JSON_METADATA_KEY) && field.data_type().is_string()
}

/// Names the type of a column in a query's answer. It uses the name of the nearest table type, where there is one.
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
        // Arrow's units are numbered from 0 for seconds, and each has three more digits than the one before it.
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

/// Returns true if `letter` may appear in a name that has no quotes.
pub fn is_name_character(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// Returns `name` as a declaration writes it, which is in double quotes unless it is a plain identifier.
pub fn quoted(name: &str) -> String {
    let is_identifier = name.chars().all(is_name_character) && name.starts_with(|first: char| !first.is_numeric());
    if is_identifier { name.into() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

/// Writes columns as the text that [`super::parse_columns`] reads. The catalog stores a table's columns in this form.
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
