//! Builds columns from values. `json` adds the values of JSON text, and `typed` those that a schema has given types.
//!
//! Unlike Arrow's builders, these can be truncated, so a record that fails half way leaves nothing behind.

mod json;
mod typed;

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use foldhash::HashMap;
use weirgate_formats::json::MemberScanner;

pub use self::json::text_of_cell;
use self::typed::FieldPlan;
use super::UnknownFields;
pub use super::convert::Dialect;
use super::csv::Csv;
use crate::schema::{Column, Nesting, NullMarkers, Type, field_of, renamed_field, widening};

/// The lists of one record may add this many values. Without a limit a small record could use a lot of memory, since
/// each `{}` in a list of structs adds a null to every column of the struct.
const MAX_LIST_VALUES: usize = 2 << 20;

/// What the builders need to know about the record that is being decoded.
pub struct RecordContext<'a> {
    /// This is set if the record came from a CSV file.
    pub csv: Option<Csv>,
    pub nulls: &'a NullMarkers,
    pub dialect: Dialect,
    /// The number of values that the record's lists have added so far.
    pub list_values: usize,
    /// The number of fields with no column that this try at the record has met so far.
    pub unknown_met: usize,
    /// The number of those that an earlier try at the same record has already counted.
    pub unknown_counted: usize,
}

impl<'a> RecordContext<'a> {
    pub fn new(nulls: &'a NullMarkers, dialect: Dialect) -> Self {
        Self { csv: None, nulls, dialect, list_values: 0, unknown_met: 0, unknown_counted: 0 }
    }

    /// Counts the values that one more item of a list or a map adds, and fails if the record has too many.
    #[inline]
    fn count_item(&mut self, values: usize) -> Result<(), String> {
        self.list_values += values;
        if self.list_values > MAX_LIST_VALUES { Err("its lists hold too many values".into()) } else { Ok(()) }
    }
}

/// Builds the columns of a table, or of a struct.
pub struct ObjectBuilder<'a> {
    columns: &'a [Column],
    /// The index of the column for each field's name.
    index_by_name: HashMap<&'a str, usize>,
    /// The text that comes before each column's value, in an object that has the columns in order and has no spaces.
    /// Most objects are like that. The list ends at the first column whose name needs an escape.
    member_prefixes: Vec<String>,
    /// There is one builder for each of `columns`.
    pub builders: Vec<ColumnBuilder<'a>>,
    unknown_fields: UnknownFields,
    /// There is one for each of the writers' records that has been met.
    plans: Vec<FieldPlan>,
}

/// Builds one column, the items of a list, or the values of a map.
pub struct ColumnBuilder<'a> {
    kind: &'a Type,
    /// The column that the values are in, at whatever depth of lists and maps.
    column: &'a Column,
    /// The integers, or the decimals' digits, that the column's type and its guarantee allow.
    allowed: RangeInclusive<i128>,
    /// This has one entry for each row so far, which is false if the row is null.
    is_valid: Vec<bool>,
    values: Values<'a>,
}

/// The values of a column so far. A null row has a placeholder.
enum Values<'a> {
    /// Booleans, dates, times and timestamps are built as integers too.
    Integer(Vec<i64>),
    Double(Vec<f64>),
    Decimal(Vec<i128>),
    /// Bytes and UUIDs are built as text too.
    ///
    /// `bounds` has the index in `bytes` at which each row starts, and then the index at which the last row ends.
    Text {
        bounds: Vec<i32>,
        bytes: Vec<u8>,
    },
    /// `bounds` has the index in `items` at which each row starts, and then the index at which the last row ends.
    List {
        bounds: Vec<i32>,
        items: Box<ColumnBuilder<'a>>,
    },
    /// `bounds` is as in a list. There is a key for each of `values`.
    Map {
        bounds: Vec<i32>,
        keys: Vec<String>,
        values: Box<ColumnBuilder<'a>>,
    },
    Struct(ObjectBuilder<'a>),
}

impl<'a> ObjectBuilder<'a> {
    pub fn new(columns: &'a [Column]) -> Self {
        let names = || columns.iter().map(|column| &*column.name).zip(0..);
        let renamed = names().filter_map(|(name, index)| Some((renamed_field(name)?, index)));
        // A column's own name comes last, so that it overrides a renamed field of the same name.
        let index_by_name = renamed.chain(names()).collect();
        let member_prefixes = names().map_while(|(name, index)| MemberScanner::prefix(name, index)).collect();
        let builders = columns.iter().map(|column| ColumnBuilder::new(&column.kind, column)).collect();
        let unknown_fields = UnknownFields::default();
        Self { columns, index_by_name, member_prefixes, builders, unknown_fields, plans: Vec::new() }
    }

    /// Returns the index of the column that a field of this name is read into.
    pub fn index_of(&self, field: &str) -> Option<usize> {
        self.index_by_name.get(field).copied()
    }

    fn count_unknown(&mut self, field: &str, context: &mut RecordContext<'_>) {
        context.unknown_met += 1;
        if context.unknown_met > context.unknown_counted {
            self.unknown_fields.add(field, 1);
        }
    }

    /// Adds a null to each column that has no value for row number `row`.
    pub fn fill_with_nulls(&mut self, row: usize) {
        for builder in &mut self.builders {
            if builder.is_valid.len() == row {
                builder.push_null();
            }
        }
    }

    /// Keeps only the first `rows` rows of each column.
    pub fn truncate(&mut self, rows: usize) {
        for builder in &mut self.builders {
            builder.truncate(rows);
        }
    }

    /// Returns an array for each column, and adds the fields that matched no column to `unknown_fields`.
    ///
    /// `path` goes before the names of those fields. It is empty for a table, and ends with a dot for a struct.
    pub fn finish(self, path: &str, unknown_fields: &mut UnknownFields) -> Result<Vec<ArrayRef>, ArrowError> {
        for (name, count) in &self.unknown_fields.counts {
            unknown_fields.add(&format!("{path}{name}"), *count);
        }
        let nesting = if path.is_empty() { Nesting::TopLevel } else { Nesting::Nested };
        let mut arrays = Vec::with_capacity(self.columns.len());
        for (builder, column) in self.builders.into_iter().zip(self.columns) {
            let column_path = format!("{path}{}.", column.name);
            arrays.push(builder.finish(field_of(column, nesting).data_type(), &column_path, unknown_fields)?);
        }
        Ok(arrays)
    }
}

impl<'a> ColumnBuilder<'a> {
    /// Makes a builder for values of the type `kind`, which is the type of `column` or one inside it.
    pub fn new(kind: &'a Type, column: &'a Column) -> Self {
        let values = match kind {
            Type::Double => Values::Double(Vec::new()),
            Type::Decimal(..) => Values::Decimal(Vec::new()),
            Type::Null | Type::Text | Type::Json | Type::Bytes | Type::Uuid => {
                Values::Text { bounds: vec![0], bytes: Vec::new() }
            }
            Type::List(item) => Values::List { bounds: vec![0], items: Box::new(Self::new(item, column)) },
            Type::Map(value) => {
                Values::Map { bounds: vec![0], keys: Vec::new(), values: Box::new(Self::new(value, column)) }
            }
            Type::Struct(columns) => Values::Struct(ObjectBuilder::new(columns)),
            Type::Boolean | Type::Integer | Type::BigInt | Type::Date | Type::Time(_) | Type::Timestamp(_) => {
                Values::Integer(Vec::new())
            }
        };
        let allowed = widening::allowed_numbers(kind, column.guarantee);
        Self { kind, column, allowed, is_valid: Vec::new(), values }
    }

    /// Adds a value that is built as an integer, or a decimal's digits. Returns `None` if it is not allowed.
    #[inline(always)]
    fn push_number(&mut self, number: i128) -> Option<()> {
        if !self.allowed.contains(&number) {
            return None;
        }
        match &mut self.values {
            Values::Integer(values) => values.push(number as i64),
            Values::Decimal(values) => values.push(number),
            _ => return None,
        }
        self.is_valid.push(true);
        Some(())
    }

    #[inline(always)]
    fn push_double(&mut self, number: f64) -> Option<()> {
        let Values::Double(values) = &mut self.values else { return None };
        values.push(number);
        self.is_valid.push(true);
        Some(())
    }

    /// Adds a value that is built as text.
    #[inline(always)]
    fn push_bytes(&mut self, value: &[u8]) -> Option<()> {
        let Values::Text { bounds, bytes } = &mut self.values else { return None };
        bytes.extend_from_slice(value);
        bounds.push(bytes.len() as i32);
        self.is_valid.push(true);
        Some(())
    }

    /// Adds valid JSON. An answer has one row on each line, and in JSON a line break can only be spacing, so it goes.
    fn push_json_text(&mut self, json: &str) -> Option<()> {
        let Values::Text { bounds, bytes } = &mut self.values else { return None };
        bytes.extend(json.bytes().filter(|byte| !matches!(byte, b'\n' | b'\r')));
        bounds.push(bytes.len() as i32);
        self.is_valid.push(true);
        Some(())
    }

    /// Ends a list, a map or a struct whose parts have been added. If adding them has failed, it removes them instead.
    fn end_nested(&mut self, added: Result<(), String>) -> Result<(), String> {
        if added.is_err() {
            self.remove_rows_from(self.is_valid.len());
            return added;
        }
        if let Values::List { bounds, items: inner } | Values::Map { bounds, values: inner, .. } = &mut self.values {
            bounds.push(inner.is_valid.len() as i32);
        }
        self.is_valid.push(true);
        Ok(())
    }

    pub fn is_last_null(&self) -> bool {
        self.is_valid.last() == Some(&false)
    }

    /// Returns the last row's value. Returns `None` if that row is null, or if the column is not built as integers.
    pub fn last_integer(&self) -> Option<i64> {
        match &self.values {
            Values::Integer(values) if !self.is_last_null() => values.last().copied(),
            _ => None,
        }
    }

    pub fn push_null(&mut self) {
        match &mut self.values {
            Values::Integer(values) => values.push(0),
            Values::Double(values) => values.push(0.0),
            Values::Decimal(values) => values.push(0),
            Values::Text { bounds, .. } | Values::List { bounds, .. } | Values::Map { bounds, .. } => {
                bounds.push(bounds[bounds.len() - 1]);
            }
            Values::Struct(fields) => fields.fill_with_nulls(self.is_valid.len()),
        }
        self.is_valid.push(false);
    }

    /// Keeps only the first `rows` rows. There is seldom anything to remove, so only the check is inlined.
    #[inline]
    fn truncate(&mut self, rows: usize) {
        if self.is_valid.len() > rows {
            self.remove_rows_from(rows);
        }
    }

    fn remove_rows_from(&mut self, row: usize) {
        self.is_valid.truncate(row);
        match &mut self.values {
            Values::Integer(values) => values.truncate(row),
            Values::Double(values) => values.truncate(row),
            Values::Decimal(values) => values.truncate(row),
            Values::Text { bounds, bytes } => {
                bytes.truncate(bounds[row] as usize);
                bounds.truncate(row + 1);
            }
            Values::List { bounds, items } => {
                items.truncate(bounds[row] as usize);
                bounds.truncate(row + 1);
            }
            Values::Map { bounds, keys, values } => {
                keys.truncate(bounds[row] as usize);
                values.truncate(bounds[row] as usize);
                bounds.truncate(row + 1);
            }
            Values::Struct(fields) => fields.truncate(row),
        }
    }

    /// Returns the column as an array of `data_type`. The other parameters are for [`ObjectBuilder::finish`].
    pub fn finish(
        self,
        data_type: &DataType,
        path: &str,
        unknown_fields: &mut UnknownFields,
    ) -> Result<ArrayRef, ArrowError> {
        let nulls = Some(NullBuffer::from(self.is_valid)).filter(|nulls| nulls.null_count() > 0);
        let offsets = |bounds: Vec<i32>| OffsetBuffer::<i32>::new(shrunk(bounds).into());
        let array: ArrayRef = match (self.values, data_type) {
            (Values::Integer(values), _) => cast(&Int64Array::new(shrunk(values).into(), nulls), data_type)?,
            (Values::Double(values), _) => Arc::new(Float64Array::new(shrunk(values).into(), nulls)),
            (Values::Decimal(values), _) => {
                Arc::new(Decimal128Array::new(shrunk(values).into(), nulls).with_data_type(data_type.clone()))
            }
            (Values::Text { bounds, bytes }, DataType::Binary) => {
                Arc::new(BinaryArray::try_new(offsets(bounds), shrunk(bytes).into(), nulls)?)
            }
            (Values::Text { bounds, bytes }, _) => {
                cast(&StringArray::try_new(offsets(bounds), shrunk(bytes).into(), nulls)?, data_type)?
            }
            (Values::List { bounds, items }, DataType::List(item)) => {
                let items = items.finish(item.data_type(), path, unknown_fields)?;
                Arc::new(ListArray::try_new(item.clone(), offsets(bounds), items, nulls)?)
            }
            (Values::Map { bounds, keys, values }, DataType::Map(entry, _))
                if let DataType::Struct(parts) = entry.data_type() =>
            {
                let values = values.finish(parts[1].data_type(), path, unknown_fields)?;
                let entries =
                    StructArray::try_new(parts.clone(), vec![Arc::new(StringArray::from(keys)), values], None)?;
                Arc::new(MapArray::try_new(entry.clone(), offsets(bounds), entries, nulls, false)?)
            }
            (Values::Struct(fields), DataType::Struct(inner)) => {
                Arc::new(StructArray::try_new(inner.clone(), fields.finish(path, unknown_fields)?, nulls)?)
            }
            _ => return Err(ArrowError::SchemaError(format!("{} is not held as {data_type}", self.kind))),
        };
        Ok(array)
    }
}

/// Frees a vector's spare capacity, which an Arrow array that is made from the vector would otherwise keep.
pub fn shrunk<T>(mut values: Vec<T>) -> Vec<T> {
    values.shrink_to_fit();
    values
}
