//! Converts stored rows to the columns that a table has now. Files are not rewritten when a column changes, so this is
//! done whenever an older file is read.
//!
//! The usual widenings are Arrow's casts. For any other change, each value is written as an answer would have it, and
//! is read into the new column as a record's value would be. So no value is rounded to fit.

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{CastOptions, cast_with_options, max, min, take};
use arrow::datatypes::{DataType, Field, Int64Type};
use arrow::error::ArrowError;
use weirgate_formats::cells::Number;

use crate::decode::builders::{ColumnBuilder, Dialect, RecordContext};
use crate::json_rows::CellWriter;
use crate::schema::widening::nanos_per_unit;
use crate::schema::{Column, ExtraColumn, Nesting, NullMarkers, Schema, Type, field_of, field_of_type};

/// A double holds every integer up to this exactly.
const MAX_EXACT_DOUBLE: u64 = 1 << 53;

type Result<T> = std::result::Result<T, ArrowError>;

fn cast(array: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    cast_with_options(array, to, &CastOptions { safe: false, ..CastOptions::default() })
}

/// Returns a field with no name that holds values as a column of the type `kind` does.
pub fn field_for(kind: &Type) -> Field {
    field_of_type("", kind, Nesting::TopLevel)
}

/// Returns true if the values of `from` need no conversion to be values of `to`.
pub fn is_held_alike(from: &Type, to: &Type) -> bool {
    match (from, to) {
        (Type::List(from), Type::List(to)) | (Type::Map(from), Type::Map(to)) => is_held_alike(from, to),
        (Type::Struct(from), Type::Struct(to)) => {
            let is_alike = |(from, to): (&Column, &Column)| from.name == to.name && is_held_alike(&from.kind, &to.kind);
            from.len() == to.len() && from.iter().zip(to).all(is_alike)
        }
        _ => from == to,
    }
}

/// Converts the values of one of a table's columns, which were stored with the type `from`.
pub fn recast(array: &ArrayRef, from: &Type, to: &Column) -> Result<ArrayRef> {
    recast_as(array, from, &to.kind, to, field_of(to, Nesting::TopLevel).data_type())
}

/// Returns what a column has in rows that were stored before it was added.
pub fn default_values(column: &Column, rows: usize) -> Result<ArrayRef> {
    default_values_as(column, field_of(column, Nesting::TopLevel).data_type(), rows)
}

/// Does the work of [`default_values`], for a column at any depth that is held as `held_as`.
fn default_values_as(column: &Column, held_as: &DataType, rows: usize) -> Result<ArrayRef> {
    if column.default.is_none() {
        return Ok(new_null_array(held_as, rows));
    }
    let mut builder = ColumnBuilder::new(&column.kind, column);
    builder.push_default(&RecordContext::new(&NullMarkers::Usual, Dialect::Plain));
    let one_value = builder.finish(held_as, "", &mut Default::default())?;
    take(&one_value, &UInt32Array::from_value(0, rows), None)
}

/// Converts values to the type `to`, which is that of `column` or one inside it, and is held as `held_as`.
fn recast_as(array: &ArrayRef, from: &Type, to: &Type, column: &Column, held_as: &DataType) -> Result<ArrayRef> {
    let not_as_stored = || ArrowError::SchemaError(format!("{} is not stored as {from}", column.name));
    Ok(match (from, to, held_as) {
        _ if array.data_type() == held_as && is_held_alike(from, to) => array.clone(),
        (Type::Null, ..) => new_null_array(held_as, array.len()),
        (Type::List(from), Type::List(to), DataType::List(item)) => {
            let lists = array.as_list_opt::<i32>().ok_or_else(not_as_stored)?;
            let items = recast_as(lists.values(), from, to, column, item.data_type())?;
            Arc::new(ListArray::try_new(item.clone(), lists.offsets().clone(), items, lists.nulls().cloned())?)
        }
        (Type::Map(from), Type::Map(to), DataType::Map(entry, _))
            if let DataType::Struct(parts) = entry.data_type() =>
        {
            let maps = array.as_map_opt().ok_or_else(not_as_stored)?;
            let values = recast_as(maps.values(), from, to, column, parts[1].data_type())?;
            let entries = StructArray::try_new(parts.clone(), vec![cast(maps.keys(), &DataType::Utf8)?, values], None)?;
            Arc::new(MapArray::try_new(entry.clone(), maps.offsets().clone(), entries, maps.nulls().cloned(), false)?)
        }
        (Type::Struct(old_fields), Type::Struct(new_fields), DataType::Struct(held_fields)) => {
            let structs = array.as_struct_opt().ok_or_else(not_as_stored)?;
            let mut arrays = Vec::new();
            for (new, held) in new_fields.iter().zip(held_fields) {
                let old = old_fields.iter().find(|old| old.name == new.name);
                arrays.push(match old.zip(structs.column_by_name(&new.name)) {
                    Some((old, values)) => recast_as(values, &old.kind, &new.kind, new, held.data_type())?,
                    None => default_values_as(new, held.data_type(), structs.len())?,
                });
            }
            Arc::new(StructArray::try_new(held_fields.clone(), arrays, structs.nulls().cloned())?)
        }
        _ if is_cast_exact(array, from, to) => cast(array, held_as)?,
        _ => recast_through_json(array, from, to, column, held_as)?,
    })
}

/// Returns true if Arrow's cast either keeps each of these values exactly, or fails.
fn is_cast_exact(array: &ArrayRef, from: &Type, to: &Type) -> bool {
    match (from, to) {
        _ if from == to => true,
        (Type::Integer, Type::BigInt | Type::Double) | (Type::Integer | Type::BigInt, Type::Decimal(..)) => true,
        (Type::Uuid, Type::Text) | (Type::Time(_), Type::Time(_)) | (Type::Date, Type::Timestamp(..=6)) => true,
        (Type::Decimal(_, old_scale), Type::Decimal(_, new_scale)) => old_scale <= new_scale,
        (Type::Timestamp(_), Type::Timestamp(_)) => nanos_per_unit(to) <= nanos_per_unit(from),
        (Type::BigInt, Type::Double) => array.as_primitive_opt::<Int64Type>().is_some_and(|integers| {
            [min(integers), max(integers)].into_iter().flatten().all(|limit| limit.unsigned_abs() <= MAX_EXACT_DOUBLE)
        }),
        _ => false,
    }
}

fn recast_through_json(
    array: &ArrayRef,
    from: &Type,
    to: &Type,
    column: &Column,
    held_as: &DataType,
) -> Result<ArrayRef> {
    // Parquet does not keep the marks that say which text is JSON, so the cast puts them back.
    let field = Arc::new(field_of_type("", from, Nesting::Nested));
    let array = cast(array, field.data_type())?;
    let mut cells = CellWriter::new(&field, &array)?;
    let mut builder = ColumnBuilder::new(to, column);
    for row in 0..array.len() {
        let json = cells.json_of(row);
        let misfit = |cause: String| ArrowError::CastError(format!("{}: {cause}", column.name));
        if matches!((from, to), (Type::Decimal(..), Type::Double)) && !is_kept_by_double(json) {
            return Err(misfit(format!("{json} has more digits than a DOUBLE keeps")));
        }
        builder.push_json(json, &mut RecordContext::new(&NullMarkers::Usual, Dialect::Answer)).map_err(misfit)?;
    }
    let mut unknown_fields = crate::decode::UnknownFields::default();
    let converted = builder.finish(held_as, "", &mut unknown_fields)?;
    match unknown_fields.counts.keys().next() {
        Some(field) => Err(ArrowError::CastError(format!("{}: {to} has no field {field}", column.name))),
        None => Ok(converted),
    }
}

/// Returns true if `json` is null, or is a number that the nearest double is written as.
fn is_kept_by_double(json: &str) -> bool {
    let exact = |text: &str| Number::parse(text).map(|number| (number.digits, number.exponent));
    json.parse::<f64>().ok().is_none_or(|double| exact(&format!("{double:e}")) == exact(json))
}

/// Gives a batch that was stored with the columns `stored` the columns and the Arrow types of `schema`.
///
/// The batch may be that of an append table, and `schema` that of an upsert table.
pub fn conform(batch: &RecordBatch, stored: &[Column], schema: &Schema) -> Result<RecordBatch> {
    let rows = batch.num_rows();
    let stored_as = |column: &Column| stored.iter().find(|old| old.name == column.name);
    let mut arrays = Vec::new();
    for column in &schema.columns {
        arrays.push(match stored_as(column).zip(batch.column_by_name(&column.name)) {
            Some((old, values)) => recast(values, &old.kind, column)?,
            None => default_values(column, rows)?,
        });
    }
    for field in &schema.arrow.fields()[arrays.len()..] {
        let is_version = arrays.len() == schema.index_of(ExtraColumn::Version);
        let version_column = schema.version_column.filter(|_| is_version);
        arrays.push(match (batch.column_by_name(field.name()), version_column) {
            (Some(versions), Some(index)) => {
                let column = &schema.columns[index];
                rescale_versions(versions, &stored_as(column).unwrap_or(column).kind, &column.kind)?
            }
            (Some(values), None) => cast(values, field.data_type())?,
            (None, Some(index)) => cast(&arrays[index], field.data_type())?,
            // No row of an append table is a delete.
            (None, None) => cast(&Int64Array::from_value(0, rows), field.data_type())?,
        });
    }
    RecordBatch::try_new(schema.arrow.clone(), arrays)
}

/// Converts rows' versions to the unit that their column now has. A delete's version is in no other column.
fn rescale_versions(versions: &ArrayRef, from: &Type, to: &Type) -> Result<ArrayRef> {
    let versions = cast(versions, &DataType::Int64)?;
    let is_time = |kind: &Type| matches!(kind, Type::Date | Type::Timestamp(_));
    if !is_time(from) || !is_time(to) || from == to {
        return Ok(versions);
    }
    let rescale = |version: i64| match version {
        i64::MIN => version,
        _ => (i128::from(version) * nanos_per_unit(from) / nanos_per_unit(to)).clamp(i64::MIN.into(), i64::MAX.into())
            as i64,
    };
    Ok(Arc::new(versions.as_primitive::<Int64Type>().unary::<_, Int64Type>(rescale)))
}
