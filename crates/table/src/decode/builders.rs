//! Builds columns from JSON values.
//!
//! Unlike Arrow's builders, these can be truncated, so a record that fails half way leaves nothing behind. In this
//! file, `raw` is always the JSON text of one value, with the quotes if it is a string.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use foldhash::HashMap;

use super::csv::{Csv, without_currency};
use super::json::{Value, each_part, each_remaining_part};
use super::members::MemberScanner;
use super::{UnknownFields, convert, hints};
use crate::cells;
use crate::schema::{Column, Nesting, NullMarkers, Type, renamed_field};

/// The lists of one record may add this many values. Without a limit a small record could use a lot of memory, since
/// each `{}` in a list of structs adds a null to every column of the struct.
const MAX_LIST_VALUES: usize = 2 << 20;

/// What the builders need to know about the record that is being decoded.
pub struct RecordContext<'a> {
    /// This is set if the record came from a CSV file.
    pub csv: Option<Csv>,
    pub nulls: &'a NullMarkers,
    /// The number of values that the record's lists have added so far.
    pub list_values: usize,
    /// The number of fields with no column that this try at the record has met so far.
    pub unknown_met: usize,
    /// The number of those that an earlier try at the same record has already counted.
    pub unknown_counted: usize,
}

/// Builds the columns of a table, or of a struct, from JSON objects.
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
}

/// Builds one column, or the items of a list.
pub struct ColumnBuilder<'a> {
    kind: &'a Type,
    format: Option<&'a str>,
    /// This has one entry for each row so far, which is false if the row is null.
    is_valid: Vec<bool>,
    values: Values<'a>,
}

/// The values of a column so far. A null row has a placeholder.
enum Values<'a> {
    /// Booleans, dates and timestamps are built as integers too.
    Integer(Vec<i64>),
    Double(Vec<f64>),
    Decimal(Vec<i128>),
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
    Struct(ObjectBuilder<'a>),
}

impl<'a> ObjectBuilder<'a> {
    pub fn new(columns: &'a [Column]) -> Self {
        let names = || columns.iter().map(|column| &*column.name).zip(0..);
        let renamed = names().filter_map(|(name, index)| Some((renamed_field(name)?, index)));
        // A column's own name comes last, so that it overrides a renamed field of the same name.
        let index_by_name = renamed.chain(names()).collect();
        let member_prefixes = names().map_while(|(name, index)| MemberScanner::prefix(name, index)).collect();
        let builders =
            columns.iter().map(|column| ColumnBuilder::new(&column.kind, column.format.as_deref())).collect();
        Self { columns, index_by_name, member_prefixes, builders, unknown_fields: UnknownFields::default() }
    }

    /// Adds a JSON object as row number `row`. Returns true if at least one of the object's fields is a column.
    ///
    /// After an error the row may be half written, so the caller must call [`Self::truncate`].
    pub fn push(&mut self, row: usize, object: &str, context: &mut RecordContext<'_>) -> Result<bool, String> {
        // The fast path takes members for as long as they come in the columns' order and have simple values.
        let mut scanner = MemberScanner::new(object);
        for ((prefix, builder), column) in self.member_prefixes.iter().zip(&mut self.builders).zip(self.columns) {
            let Some(raw) = scanner.next_value_after(prefix) else { break };
            builder.push_simple(raw, context).map_err(|cause| format!("{}: {cause}", column.name))?;
        }

        // Each other member is found by its name. The column after the last match is tried first, to save a lookup.
        let mut next_column = scanner.members_found;
        each_remaining_part(scanner, |name, raw| {
            let is_next_column = self.columns.get(next_column).is_some_and(|column| is_same(&column.name, name));
            let index = if is_next_column { Some(next_column) } else { self.index_by_name.get(name).copied() };
            let Some(index) = index else {
                context.unknown_met += 1;
                if context.unknown_met > context.unknown_counted {
                    self.unknown_fields.add(name, 1);
                }
                return Ok(());
            };
            next_column = index + 1;
            // If two members have the same name, the later one replaces the earlier.
            self.builders[index].truncate(row);
            self.builders[index].push(raw, context).map_err(|cause| format!("{name}: {cause}"))
        })?;
        self.fill_with_nulls(row);
        Ok(next_column > 0)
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
            arrays.push(builder.finish(column.field(nesting).data_type(), &column_path, unknown_fields)?);
        }
        Ok(arrays)
    }
}

impl<'a> ColumnBuilder<'a> {
    pub fn new(kind: &'a Type, format: Option<&'a str>) -> Self {
        let values = match kind {
            Type::Double => Values::Double(Vec::new()),
            Type::Decimal(..) => Values::Decimal(Vec::new()),
            Type::Text | Type::Json => Values::Text { bounds: vec![0], bytes: Vec::new() },
            Type::List(item) => Values::List { bounds: vec![0], items: Box::new(Self::new(item, None)) },
            Type::Struct(columns) => Values::Struct(ObjectBuilder::new(columns)),
            _ => Values::Integer(Vec::new()),
        };
        Self { kind, format, is_valid: Vec::new(), values }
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

    /// Adds one value, or returns the reason why it does not fit.
    #[inline]
    fn push(&mut self, raw: &str, context: &mut RecordContext<'_>) -> Result<(), String> {
        let is_string_or_number = matches!(raw.as_bytes(), [b'"' | b'0'..=b'9' | b'-', ..]);
        if is_string_or_number && !has_backslash(raw) {
            self.push_simple(raw, context)
        } else {
            self.push_any(raw, context)
        }
    }

    /// Adds a value that is known to be a number, or a string with no escape.
    #[inline(always)]
    fn push_simple(&mut self, raw: &str, context: &mut RecordContext<'_>) -> Result<(), String> {
        if context.csv.is_none() && self.try_push_fast(raw).is_some() { Ok(()) } else { self.push_any(raw, context) }
    }

    /// Adds a simple value in the commonest cases. For any other case, and for a value that does not fit, it adds
    /// nothing and returns `None`, which leaves the value to [`Self::push_any`].
    #[inline(always)]
    fn try_push_fast(&mut self, raw: &str) -> Option<()> {
        let text = if raw.starts_with('"') { &raw[1..raw.len() - 1] } else { raw };
        match &mut self.values {
            Values::Text { bounds, bytes } if matches!(self.kind, Type::Text) => {
                bytes.extend_from_slice(text.as_bytes());
                bounds.push(bytes.len() as i32);
            }
            Values::Integer(values) if self.format.is_none() => values.push(convert::to_integer(self.kind, text)?),
            Values::Double(values) => values.push(cells::double(text)?),
            _ => return None,
        }
        self.is_valid.push(true);
        Some(())
    }

    /// Adds any JSON value to a column of any type, or returns the reason why it does not fit.
    fn push_any(&mut self, raw: &str, context: &mut RecordContext<'_>) -> Result<(), String> {
        let value = Value::of(raw)?;
        let kind = self.kind;
        let format = self.format;
        let csv = context.csv;
        let text = match (&value, csv) {
            (Value::Null, _) => None,
            (Value::Text(cell), Some(csv)) => self.text_of_cell(cell, raw, csv, context.nulls)?,
            (Value::Text(text), None) => Some(Cow::from(&**text)),
            _ => Some(Cow::from(raw)),
        };
        let Some(text) = text else {
            self.push_null();
            return Ok(());
        };

        let misfit = || hints::explain_misfit(raw, kind, format, csv);
        match (&mut self.values, &value) {
            (Values::Text { bounds, bytes }, _) if matches!(kind, Type::Json) => {
                // An answer has one row on each line. In JSON a line break can only be spacing, so it is safe to drop.
                bytes.extend(raw.bytes().filter(|byte| !matches!(byte, b'\n' | b'\r')));
                bounds.push(bytes.len() as i32);
            }
            (Values::Struct(fields), Value::Object) => {
                let row = self.is_valid.len();
                if let Err(reason) = fields.push(row, raw, context) {
                    fields.truncate(row);
                    return Err(reason);
                }
            }
            (Values::List { bounds, items }, Value::List) => {
                items.push_items(raw, context)?;
                bounds.push(items.is_valid.len() as i32);
            }
            (Values::Struct(_) | Values::List { .. }, _) | (_, Value::Object | Value::List) => return Err(misfit()),
            (Values::Text { bounds, bytes }, _) => {
                bytes.extend_from_slice(text.as_bytes());
                bounds.push(bytes.len() as i32);
            }
            (Values::Integer(values), _) => {
                let integer = match format {
                    Some(format) => convert::to_formatted_time(kind, &text, format),
                    None => convert::to_integer(kind, &text),
                };
                values.push(integer.ok_or_else(misfit)?);
            }
            (Values::Double(values), _) => values.push(cells::double(&text).ok_or_else(misfit)?),
            (Values::Decimal(values), _) => values.push(convert::to_decimal(kind, &text).ok_or_else(misfit)?),
        }
        self.is_valid.push(true);
        Ok(())
    }

    /// Returns the text to parse for a CSV cell, or `None` if the cell is null. Unless the column is text or has a
    /// format, a number is rewritten as JSON would have it. Fails if the cell could be read as two different numbers.
    #[inline]
    fn text_of_cell<'c>(
        &self,
        cell: &'c str,
        raw: &str,
        csv: Csv,
        nulls: &NullMarkers,
    ) -> Result<Option<Cow<'c, str>>, String> {
        if matches!(self.kind, Type::Text) {
            return Ok(if nulls.is_null_in_text(cell) { None } else { Some(Cow::from(cell)) });
        }
        if nulls.is_null(cell) {
            return Ok(None);
        }
        let is_ambiguous_integer = matches!(self.kind, Type::Integer | Type::BigInt) && csv.has_ambiguous_point(cell);
        if is_ambiguous_integer || csv.is_ambiguous_amount(cell) {
            return Err(format!("the point in {raw} may be a decimal point or not; write it with none"));
        }
        if self.format.is_some() {
            return Ok(Some(Cow::from(cell.trim())));
        }
        Ok(Some(match without_currency(cell.trim()) {
            Cow::Borrowed(number) => csv.to_json_number(number),
            Cow::Owned(amount) => Cow::from(csv.to_json_number(&amount).into_owned()),
        }))
    }

    /// Adds all the items of a JSON list. If one does not fit, it adds none of them and returns the reason.
    fn push_items(&mut self, list: &str, context: &mut RecordContext<'_>) -> Result<(), String> {
        let items_before = self.is_valid.len();
        let values_per_item = self.kind.width();
        let pushed = each_part(list, |_, raw| {
            context.list_values += values_per_item;
            if context.list_values > MAX_LIST_VALUES {
                return Err("its lists hold too many values".into());
            }
            self.push(raw, context)
        });
        if pushed.is_err() {
            self.truncate(items_before);
        }
        pushed
    }

    fn push_null(&mut self) {
        match &mut self.values {
            Values::Integer(values) => values.push(0),
            Values::Double(values) => values.push(0.0),
            Values::Decimal(values) => values.push(0),
            Values::Text { bounds, .. } | Values::List { bounds, .. } => bounds.push(bounds[bounds.len() - 1]),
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
            Values::Struct(fields) => fields.truncate(row),
        }
    }

    /// Returns the column as an array of `data_type`. The other parameters are for [`ObjectBuilder::finish`].
    fn finish(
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
            (Values::Text { bounds, bytes }, _) => {
                cast(&StringArray::try_new(offsets(bounds), shrunk(bytes).into(), nulls)?, data_type)?
            }
            (Values::List { bounds, items }, DataType::List(item)) => {
                let items = items.finish(item.data_type(), path, unknown_fields)?;
                Arc::new(ListArray::try_new(item.clone(), offsets(bounds), items, nulls)?)
            }
            (Values::Struct(fields), DataType::Struct(inner)) => {
                Arc::new(StructArray::try_new(inner.clone(), fields.finish(path, unknown_fields)?, nulls)?)
            }
            _ => return Err(ArrowError::SchemaError(format!("{} is not held as {data_type}", self.kind))),
        };
        Ok(array)
    }
}

/// Returns true if `raw` has a backslash. The loop has no early exit, so the compiler can vectorise it.
#[inline]
fn has_backslash(raw: &str) -> bool {
    raw.bytes().fold(false, |found, byte| found | (byte == b'\\'))
}

/// Compares two names. For short text this is quicker than `==`, which calls the C library.
#[inline]
fn is_same(one: &str, other: &str) -> bool {
    one.len() == other.len() && one.bytes().zip(other.bytes()).all(|(one, other)| one == other)
}

/// Frees a vector's spare capacity, which an Arrow array that is made from the vector would otherwise keep.
pub fn shrunk<T>(mut values: Vec<T>) -> Vec<T> {
    values.shrink_to_fit();
    values
}
