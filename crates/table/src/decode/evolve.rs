//! Works out the columns that a record needs, in a table that follows its data.
//!
//! A new field becomes a column, and a column widens by the rules of `schema::widening`. A value of another kind, such
//! as a word among numbers, changes nothing.

use weirgate_formats::cells::{self, Number};
use weirgate_formats::columns::is_usable_name;
use weirgate_formats::json::{self, JsonValue};
use weirgate_formats::{Decoded, Value};

use super::builders::{ColumnBuilder, Dialect, RecordContext, text_of_cell};
use super::convert;
use super::csv::Csv;
use super::infer::{MAX_DOUBLE_DIGITS, MAX_STRUCT_FIELDS, infer_column};
use crate::schema::widening::{self, Widened};
use crate::schema::{Column, MAX_COLUMNS, MAX_DEPTH, NullMarkers, Type, column_for_field, total_width};

/// A value that is not a struct goes in a column of this name.
pub const VALUE_COLUMN: &str = "value";
/// A default whose JSON is longer than this is not kept.
const MAX_DEFAULT_BYTES: usize = 256;

/// Says what becomes of a column whose writers give it types of different kinds.
#[derive(Clone, Copy, PartialEq)]
pub enum OnConflict {
    /// It stays as it is, since it may have values.
    Keep,
    /// It becomes text or JSON, which is for a table that is being made.
    Loosen,
}

/// Changes one table's columns.
pub struct Evolution<'a> {
    /// This many more columns may be added.
    room: usize,
    csv: Option<Csv>,
    nulls: &'a NullMarkers,
    dialect: Dialect,
}

/// Returns the columns that a writer's schema gives a decoded value.
pub fn columns_of(decoded: &Decoded<'_>) -> Vec<Column> {
    match decoded.own_type() {
        Some(kind) if decoded.record().is_none() => vec![Column::new(VALUE_COLUMN, kind)],
        _ => decoded.columns(),
    }
}

/// Returns the index of the column for a field. `depth` is 0 for a field of the whole record.
fn find(columns: &[Column], field: &str, depth: usize) -> Option<usize> {
    let name = if depth == 0 { column_for_field(field) } else { field.into() };
    columns.iter().position(|column| column.name == name)
}

/// Calls `change` with a column's type, and with the column itself for all but its type.
fn with_type(column: &mut Column, change: impl FnOnce(&mut Type, &mut Column)) {
    let mut kind = std::mem::replace(&mut column.kind, Type::Null);
    change(&mut kind, column);
    column.kind = kind;
}

fn apply(widened: Widened, kind: &mut Type, column: &mut Column) {
    if let (Type::Timestamp(old), Type::Timestamp(new)) = (&*kind, &widened.kind)
        && old != new
    {
        column.number_digits.get_or_insert(*old);
    }
    *kind = widened.kind;
    column.guarantee = widened.guarantee;
}

impl<'a> Evolution<'a> {
    pub fn new(columns: &[Column], context: &RecordContext<'a>) -> Self {
        let room = MAX_COLUMNS.saturating_sub(total_width(columns));
        Self { room, csv: context.csv, nulls: context.nulls, dialect: context.dialect }
    }

    /// Adds a column for a new field, and returns its index. Returns `None` if there is no room, or if no column can
    /// have the field's name.
    fn add(&mut self, columns: &mut Vec<Column>, field: &str, depth: usize) -> Option<usize> {
        let name = if depth == 0 { column_for_field(field) } else { field.into() };
        if !is_usable_name(&name) {
            return None;
        }
        self.room = self.room.checked_sub(1)?;
        columns.push(Column::new(name, Type::Null));
        Some(columns.len() - 1)
    }

    /// Gives a column that was always null its type. It becomes JSON if that type is too wide or too deep.
    fn settle(&mut self, kind: &mut Type, column: &mut Column, mut settled: Column, depth: usize) {
        match self.room.checked_sub(settled.kind.width() - 1) {
            Some(room) if depth + settled.kind.depth() <= MAX_DEPTH => self.room = room,
            _ => settled.kind = Type::Json,
        }
        widening::begin_to_evolve(&mut settled);
        column.guarantee = settled.guarantee;
        *kind = settled.kind;
    }

    /// Adds and widens columns, so that they hold the fields that a writer's schema has.
    pub fn follow_fields(
        &mut self,
        columns: &mut Vec<Column>,
        wanted: &[Column],
        depth: usize,
        on_conflict: OnConflict,
    ) {
        for field in wanted {
            let known = find(columns, &field.name, depth);
            let Some(index) = known.or_else(|| self.add(columns, &field.name, depth)) else { continue };
            let column = &mut columns[index];
            with_type(column, |kind, column| self.follow(kind, column, &field.kind, depth, on_conflict));
            if known.is_none() {
                column.format.clone_from(&field.format);
                if let Some(default) = field.default.as_ref().filter(|json| json.len() <= MAX_DEFAULT_BYTES) {
                    column.default = Some(default.clone());
                    with_type(column, |kind, column| self.fit(kind, column, &Value::Untyped(default), depth));
                }
            }
        }
    }

    fn follow(&mut self, kind: &mut Type, column: &mut Column, wanted: &Type, depth: usize, on_conflict: OnConflict) {
        match (&mut *kind, wanted) {
            (_, Type::Null) | (Type::Json, _) => {}
            (Type::Null, _) => self.settle(kind, column, Column::new("", wanted.clone()), depth),
            (Type::Struct(columns), Type::Struct(fields)) => {
                self.follow_fields(columns, fields, depth + 1, on_conflict)
            }
            (Type::List(inner), Type::List(wanted)) | (Type::Map(inner), Type::Map(wanted)) => {
                self.follow(inner, column, wanted, depth + 1, on_conflict);
            }
            _ => {
                if let Some(widened) = widening::for_type(wanted, kind, column.guarantee) {
                    apply(widened, kind, column);
                } else if on_conflict == OnConflict::Loosen && !can_hold(kind, wanted) {
                    let is_nested = kind.depth() + wanted.depth() > 0 || *wanted == Type::Json;
                    *kind = if is_nested { Type::Json } else { Type::Text };
                    column.guarantee = None;
                    column.format = None;
                }
            }
        }
    }

    /// Adds and widens columns, so that they hold a row's values.
    pub fn fit_row(&mut self, columns: &mut Vec<Column>, row: &Value<'_>) {
        match row {
            Value::Struct(..) | Value::Untyped(_) => self.fit_fields(columns, row, 0),
            _ => self.fit_field(columns, VALUE_COLUMN, row, 0),
        }
    }

    fn fit_fields(&mut self, columns: &mut Vec<Column>, value: &Value<'_>, depth: usize) {
        match value {
            Value::Struct(record, values) => {
                for (name, value) in record.names().zip(values) {
                    self.fit_field(columns, name, value, depth);
                }
            }
            Value::Untyped(object) if object.starts_with('{') => {
                for (name, raw) in json::parts_of(object).unwrap_or_default() {
                    self.fit_field(columns, &name, &Value::Untyped(raw), depth);
                }
            }
            _ => {}
        }
    }

    fn fit_field(&mut self, columns: &mut Vec<Column>, field: &str, value: &Value<'_>, depth: usize) {
        // An object with so many names is really a map, and would use up all the table's columns.
        let may_add = matches!(value, Value::Untyped(_)) && (depth == 0 || columns.len() < MAX_STRUCT_FIELDS);
        let index = match find(columns, field, depth) {
            None if may_add => self.add(columns, field, depth),
            found => found,
        };
        if let Some(index) = index {
            with_type(&mut columns[index], |kind, column| self.fit(kind, column, value, depth));
        }
    }

    fn fit(&mut self, kind: &mut Type, column: &mut Column, value: &Value<'_>, depth: usize) {
        if value.is_null() {
            return;
        }
        if *kind == Type::Null {
            self.settle_by_value(kind, column, value, depth);
        }
        match (&mut *kind, value) {
            (Type::Struct(columns), _) => self.fit_fields(columns, value, depth + 1),
            (Type::List(inner), Value::List(items)) => {
                for item in items {
                    self.fit(inner, column, item, depth + 1);
                }
            }
            (Type::Map(inner), Value::Map(entries)) => {
                for (_, value) in entries {
                    self.fit(inner, column, value, depth + 1);
                }
            }
            (Type::List(inner) | Type::Map(inner), Value::Untyped(parts)) => {
                for (_, raw) in json::parts_of(parts).unwrap_or_default() {
                    self.fit(inner, column, &Value::Untyped(raw), depth + 1);
                }
            }
            (Type::Integer | Type::BigInt | Type::Decimal(..) | Type::Date | Type::Timestamp(_), _) => {
                if let Some(widened) = self.widen_for(kind, column, value) {
                    apply(widened, kind, column);
                }
            }
            _ => {}
        }
    }

    fn settle_by_value(&mut self, kind: &mut Type, column: &mut Column, value: &Value<'_>, depth: usize) {
        let mut inferred = infer_column(&column.name, &value.to_json(), depth, self.csv, self.nulls);
        // Only a column's own type can have a format. Within a list, `column` still has the list.
        if inferred.format.is_some() && depth > 0 {
            inferred.kind = Type::Text;
        } else {
            column.format = inferred.format.take();
        }
        self.settle(kind, column, inferred, depth);
    }

    /// Returns a wider type for a value that a column of numbers or times does not hold. Returns `None` if the value
    /// fits, or is of another kind.
    fn widen_for(&self, kind: &Type, column: &Column, value: &Value<'_>) -> Option<Widened> {
        let mut context = RecordContext { csv: self.csv, ..RecordContext::new(self.nulls, self.dialect) };
        if ColumnBuilder::new(kind, column).push_value(value, &mut context).is_ok() {
            return None;
        }
        let text = self.text_to_parse(kind, column, value)?;
        if matches!(kind, Type::Date | Type::Timestamp(_)) {
            return widening::for_time(convert::to_nanos(kind, column, &text)?, kind, column.guarantee);
        }
        let Some(number) = Number::parse(&text) else {
            return cells::non_finite(&text).and_then(|_| widening::for_non_finite(kind, column.guarantee));
        };
        let is_decimal = matches!(value, Value::Decimal { .. } | Value::LongDecimal(_));
        let may_be_double =
            !is_decimal && number.significant_digits() <= MAX_DOUBLE_DIGITS && cells::double(&text).is_some();
        widening::for_number(&number, may_be_double, kind, column.guarantee)
    }

    /// Returns the text that a column of the type `kind` would read a value from.
    fn text_to_parse(&self, kind: &Type, column: &Column, value: &Value<'_>) -> Option<String> {
        let Value::Untyped(raw) = value else { return Some(value.to_plain_text().into()) };
        if self.dialect == Dialect::Connect
            && let Some(text) = convert::from_connect(kind, raw).ok()?
        {
            return Some(text);
        }
        match (JsonValue::of(raw).ok()?, self.csv) {
            (JsonValue::Text(cell), Some(csv)) => {
                Some(text_of_cell(kind, column, &cell, csv, self.nulls).ok()??.into())
            }
            _ => Some(json::unquoted(raw).into()),
        }
    }
}

/// Returns true if a column that has no values yet takes those of the type `other`, or will widen when it meets them.
fn can_hold(kind: &Type, other: &Type) -> bool {
    let is_number = |kind: &Type| matches!(kind, Type::Integer | Type::BigInt | Type::Double | Type::Decimal(..));
    let is_time = |kind: &Type| matches!(kind, Type::Date | Type::Timestamp(_));
    let is_scalar = other.depth() == 0 && *other != Type::Json;
    match kind {
        Type::Text => is_scalar,
        Type::Bytes => matches!(other, Type::Bytes | Type::Text),
        Type::Time(_) => matches!(other, Type::Time(_)),
        _ => kind == other || (is_number(kind) && is_number(other)) || (is_time(kind) && is_time(other)),
    }
}
