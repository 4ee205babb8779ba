//! The Arrow types that hold a table's columns, and the SQL names of Arrow types.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field, TimeUnit};
use weirgate_formats::columns::{Column, Type, quoted};

/// An Arrow text field has one of these keys in its metadata if its values are JSON, or are UUIDs.
const JSON_METADATA_KEY: &str = "weirgate.json";
const UUID_METADATA_KEY: &str = "weirgate.uuid";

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

/// Returns the Arrow field that holds a column.
pub fn field_of(column: &Column, nesting: Nesting) -> Field {
    field_of_type(&column.name, &column.kind, nesting)
}

/// Returns a nullable Arrow field that holds values of the type `kind`.
pub fn field_of_type(name: &str, kind: &Type, nesting: Nesting) -> Field {
    let data_type = match kind {
        Type::Boolean => DataType::Boolean,
        Type::Integer => DataType::Int32,
        Type::BigInt => DataType::Int64,
        Type::Double => DataType::Float64,
        Type::Decimal(digits, scale) => DataType::Decimal128(*digits, *scale as i8),
        // A UUID is held as its text in lower case, so that SQL can compare it with text.
        Type::Null | Type::Text | Type::Json | Type::Uuid if nesting == Nesting::Nested => DataType::Utf8,
        Type::Null | Type::Text | Type::Json | Type::Uuid => DataType::Utf8View,
        Type::Bytes => DataType::Binary,
        Type::Date => DataType::Date32,
        Type::Time(_) => DataType::Time64(TimeUnit::Nanosecond),
        // Parquet has no unit of whole seconds, so `TIMESTAMP(0)` is held in milliseconds too.
        Type::Timestamp(..=3) => DataType::Timestamp(TimeUnit::Millisecond, Some("UTC".into())),
        Type::Timestamp(..=6) => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
        Type::Timestamp(_) => DataType::Timestamp(TimeUnit::Nanosecond, Some("UTC".into())),
        Type::List(item) => DataType::List(field_of_type("item", item, Nesting::Nested).into()),
        Type::Map(value) => {
            let entry = [Field::new("key", DataType::Utf8, false), field_of_type("value", value, Nesting::Nested)];
            DataType::Map(Field::new_struct("key_value", Vec::from(entry), false).into(), false)
        }
        Type::Struct(columns) => {
            DataType::Struct(columns.iter().map(|column| field_of(column, Nesting::Nested)).collect())
        }
    };
    let mark = match kind {
        Type::Null | Type::Json => Some(JSON_METADATA_KEY),
        Type::Uuid => Some(UUID_METADATA_KEY),
        _ => None,
    };
    Field::new(name, data_type, true).with_metadata(HashMap::from_iter(mark.map(|key| (key.to_owned(), String::new()))))
}

/// Returns true if `field` holds the values of a `UUID` column.
pub fn is_uuid(field: &Field) -> bool {
    field.metadata().contains_key(UUID_METADATA_KEY) && field.data_type().is_string()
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
        _ if is_uuid(field) => "UUID".into(),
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
        Map(entry, _) => match entry.data_type() {
            Struct(parts) if parts.len() == 2 => format!("MAP({}, {})", type_name(&parts[0]), type_name(&parts[1])),
            _ => "MAP".into(),
        },
        Dictionary(_, values) => type_name(&Field::new("", *values.clone(), true)),
        _ => "TEXT".into(),
    }
}
