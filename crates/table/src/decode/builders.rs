//! Gathers columns. Unlike Arrow's builders these can go back, so a record that fails half way leaves nothing.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use foldhash::HashMap;

use super::csv::{Csv, without_currency};
use super::json::{Value, each_part, each_part_left};
use super::members::Members;
use super::{Unknown, hints};
use crate::cells::{self, Number};
use crate::schema::NullMarkers;
use crate::schema::{Column, Type, renamed_field};
use crate::times;

/// A list of empty objects takes far more memory than text.
const ITEM_CELLS: usize = 2 << 20;

/// What holds for one record.
pub struct Context<'a> {
    pub csv: Option<Csv>,
    pub nulls: &'a NullMarkers,
    /// The values that its lists have added.
    pub item_cells: usize,
}

pub struct Builder<'a> {
    kind: &'a Type,
    format: Option<&'a str>,
    is_valid: Vec<bool>,
    values: Values<'a>,
}

enum Values<'a> {
    /// Also booleans, dates and timestamps.
    Whole(Vec<i64>),
    Double(Vec<f64>),
    Decimal(Vec<i128>),
    /// These two have where each row starts, and where the last ends.
    Text(Vec<i32>, Vec<u8>),
    List(Vec<i32>, Box<Builder<'a>>),
    Struct(Fields<'a>),
}

/// The columns of a table, or of a struct.
pub struct Fields<'a> {
    columns: &'a [Column],
    by_name: HashMap<&'a str, usize>,
    /// How the first columns begin, in an object that has them in order and has no spaces. Most do.
    heads: Vec<String>,
    pub builders: Vec<Builder<'a>>,
    unknown: Unknown,
}

impl<'a> Fields<'a> {
    pub fn new(columns: &'a [Column]) -> Self {
        let names = || columns.iter().map(|column| &*column.name).zip(0..);
        let renamed = names().filter_map(|(name, at)| Some((renamed_field(name)?, at)));
        let by_name = renamed.chain(names()).collect();
        let builders = columns.iter().map(|column| Builder::new(&column.kind, column.format.as_deref())).collect();
        let heads = columns.iter().enumerate().map_while(|(at, column)| Members::head(&column.name, at == 0)).collect();
        Self { columns, by_name, heads, builders, unknown: Unknown::default() }
    }

    /// Makes an object row number `row`, and gives whether any of its fields is a column. After an error, call
    /// [`Self::truncate`].
    pub fn push(&mut self, row: usize, object: &str, context: &mut Context<'_>) -> Result<bool, String> {
        let mut members = Members::new(object);
        for ((head, builder), column) in self.heads.iter().zip(&mut self.builders).zip(self.columns) {
            let Some(raw) = members.next_after(head) else { break };
            builder.push_scalar(raw, context).map_err(|cause| format!("{}: {cause}", column.name))?;
        }
        let mut next = members.found;
        each_part_left(members, |name, raw| {
            let guess = self.columns.get(next).filter(|column| is_same(&column.name, name)).map(|_| next);
            let Some(at) = guess.or_else(|| self.by_name.get(name).copied()) else {
                self.unknown.add(name, 1);
                return Ok(());
            };
            next = at + 1;
            // Of two members with one name, the last counts.
            self.builders[at].truncate(row);
            self.builders[at].push(raw, context).map_err(|cause| format!("{name}: {cause}"))
        })?;
        self.fill(row);
        Ok(next > 0)
    }

    /// With nulls, where row number `row` has no value.
    pub fn fill(&mut self, row: usize) {
        self.builders.iter_mut().filter(|builder| builder.is_valid.len() == row).for_each(Builder::push_null);
    }

    pub fn truncate(&mut self, rows: usize) {
        self.builders.iter_mut().for_each(|builder| builder.truncate(rows));
    }

    /// `path` ends with a dot, unless these are the table's own.
    pub fn finish(self, path: &str, unknown: &mut Unknown) -> Result<Vec<ArrayRef>, ArrowError> {
        self.unknown.0.iter().for_each(|(name, count)| unknown.add(&format!("{path}{name}"), *count));
        let finish = |(builder, column): (Builder<'_>, &Column)| {
            builder.finish(column.field(!path.is_empty()).data_type(), &format!("{path}{}.", column.name), unknown)
        };
        self.builders.into_iter().zip(self.columns).map(finish).collect()
    }
}

impl<'a> Builder<'a> {
    pub fn new(kind: &'a Type, format: Option<&'a str>) -> Self {
        let values = match kind {
            Type::Double => Values::Double(Vec::new()),
            Type::Decimal(..) => Values::Decimal(Vec::new()),
            Type::Text | Type::Json => Values::Text(vec![0], Vec::new()),
            Type::List(item) => Values::List(vec![0], Self::new(item, None).into()),
            Type::Struct(columns) => Values::Struct(Fields::new(columns)),
            _ => Values::Whole(Vec::new()),
        };
        Self { kind, format, is_valid: Vec::new(), values }
    }

    pub fn is_last_null(&self) -> bool {
        self.is_valid.last() == Some(&false)
    }

    pub fn last_whole(&self) -> Option<i64> {
        if let Values::Whole(values) = &self.values {
            values.last().copied().filter(|_| !self.is_last_null())
        } else {
            None
        }
    }

    #[inline]
    fn push(&mut self, raw: &str, context: &mut Context<'_>) -> Result<(), String> {
        let is_plain = matches!(raw.as_bytes(), [b'"' | b'0'..=b'9' | b'-', ..])
            && !raw.bytes().fold(false, |found, byte| found | (byte == b'\\'));
        if is_plain { self.push_scalar(raw, context) } else { self.push_any(raw, context) }
    }

    /// `raw` is a number, or text with no escape.
    #[inline(always)]
    fn push_scalar(&mut self, raw: &str, context: &mut Context<'_>) -> Result<(), String> {
        if context.csv.is_none() && self.push_plain(raw).is_some() { Ok(()) } else { self.push_any(raw, context) }
    }

    /// The commonest cases of [`Self::push_any`].
    #[inline(always)]
    fn push_plain(&mut self, raw: &str) -> Option<()> {
        let text = if raw.starts_with('"') { &raw[1..raw.len() - 1] } else { raw };
        match &mut self.values {
            Values::Text(ends, bytes) if matches!(self.kind, Type::Text) => {
                bytes.extend_from_slice(text.as_bytes());
                ends.push(bytes.len() as i32);
            }
            Values::Whole(values) if self.format.is_none() => values.push(whole(self.kind, text)?),
            Values::Double(values) => values.push(cells::double(text)?),
            _ => return None,
        }
        self.is_valid.push(true);
        Some(())
    }

    fn push_any(&mut self, raw: &str, context: &mut Context<'_>) -> Result<(), String> {
        let (value, kind) = (Value::of(raw)?, self.kind);
        let (format, csv) = (self.format, context.csv);
        let misfit = || hints::misfit(raw, kind, format, csv);
        let is_text = matches!(kind, Type::Text);
        let text = match (&value, csv) {
            (Value::Null, _) => None,
            (Value::Text(cell), Some(_)) if context.nulls.is_null(cell, is_text) => None,
            (Value::Text(text), _) if is_text => Some(Cow::from(&**text)),
            (Value::Text(cell), Some(csv))
                if matches!(kind, Type::Integer | Type::BigInt) && csv.is_ambiguous(cell)
                    || csv.is_ambiguous_amount(cell) =>
            {
                return Err(format!("the point in {raw} may be a decimal point or not; write it with none"));
            }
            (Value::Text(cell), Some(_)) if format.is_some() => Some(cell.trim().into()),
            (Value::Text(cell), Some(csv)) => Some(match without_currency(cell.trim()) {
                Cow::Borrowed(number) => csv.number(number),
                Cow::Owned(amount) => csv.number(&amount).into_owned().into(),
            }),
            (Value::Text(text), None) => Some(Cow::from(&**text)),
            _ => Some(raw.into()),
        };
        let Some(text) = text else {
            self.push_null();
            return Ok(());
        };
        match (&mut self.values, &value) {
            (Values::Text(ends, bytes), _) if matches!(kind, Type::Json) => {
                // Outside strings these are only spacing, and an answer has a row a line.
                bytes.extend(raw.bytes().filter(|byte| !matches!(byte, b'\n' | b'\r')));
                ends.push(bytes.len() as i32);
            }
            (Values::Struct(fields), Value::Object) => {
                let row = self.is_valid.len();
                fields.push(row, raw, context).inspect_err(|_| fields.truncate(row))?;
            }
            (Values::List(ends, items), Value::List) => {
                let (before, width) = (items.is_valid.len(), items.kind.width());
                let push = |_: &str, raw| {
                    context.item_cells += width;
                    if context.item_cells > ITEM_CELLS {
                        Err("its lists hold too many values".into())
                    } else {
                        items.push(raw, context)
                    }
                };
                each_part(raw, push).inspect_err(|_| items.truncate(before))?;
                ends.push(items.is_valid.len() as i32);
            }
            (Values::Struct(_) | Values::List(..), _) | (_, Value::Object | Value::List) => return Err(misfit()),
            (Values::Text(ends, bytes), _) => {
                bytes.extend_from_slice(text.as_bytes());
                ends.push(bytes.len() as i32);
            }
            (Values::Whole(values), _) => {
                let value = format.map_or_else(|| whole(kind, &text), |format| formatted_time(kind, &text, format));
                values.push(value.ok_or_else(misfit)?)
            }
            (Values::Double(values), _) => values.push(cells::double(&text).ok_or_else(misfit)?),
            (Values::Decimal(values), _) => values.push(decimal(kind, &text).ok_or_else(misfit)?),
        }
        self.is_valid.push(true);
        Ok(())
    }

    fn push_null(&mut self) {
        match &mut self.values {
            Values::Whole(values) => values.push(0),
            Values::Double(values) => values.push(0.0),
            Values::Decimal(values) => values.push(0),
            Values::Text(ends, _) | Values::List(ends, _) => ends.push(ends[ends.len() - 1]),
            Values::Struct(fields) => fields.fill(self.is_valid.len()),
        }
        self.is_valid.push(false);
    }

    #[inline]
    fn truncate(&mut self, rows: usize) {
        if self.is_valid.len() > rows {
            self.cut(rows);
        }
    }

    fn cut(&mut self, rows: usize) {
        self.is_valid.truncate(rows);
        match &mut self.values {
            Values::Whole(values) => values.truncate(rows),
            Values::Double(values) => values.truncate(rows),
            Values::Decimal(values) => values.truncate(rows),
            Values::Text(ends, bytes) => _ = (bytes.truncate(ends[rows] as usize), ends.truncate(rows + 1)),
            Values::List(ends, items) => _ = (items.truncate(ends[rows] as usize), ends.truncate(rows + 1)),
            Values::Struct(fields) => fields.truncate(rows),
        }
    }

    fn finish(self, held_as: &DataType, path: &str, unknown: &mut Unknown) -> Result<ArrayRef, ArrowError> {
        let nulls = Some(NullBuffer::from(self.is_valid)).filter(|nulls| nulls.null_count() > 0);
        let offsets = |ends| OffsetBuffer::new(tight(ends).into());
        Ok(match (self.values, held_as) {
            (Values::Whole(values), _) => cast(&Int64Array::new(tight(values).into(), nulls), held_as)?,
            (Values::Double(values), _) => Arc::new(Float64Array::new(tight(values).into(), nulls)),
            (Values::Decimal(values), _) => {
                Arc::new(Decimal128Array::new(tight(values).into(), nulls).with_data_type(held_as.clone()))
            }
            (Values::Text(ends, bytes), _) => {
                cast(&StringArray::try_new(offsets(ends), tight(bytes).into(), nulls)?, held_as)?
            }
            (Values::List(ends, items), DataType::List(item)) => Arc::new(ListArray::try_new(
                item.clone(),
                offsets(ends),
                items.finish(item.data_type(), path, unknown)?,
                nulls,
            )?),
            (Values::Struct(fields), DataType::Struct(inner)) => {
                Arc::new(StructArray::try_new(inner.clone(), fields.finish(path, unknown)?, nulls)?)
            }
            _ => return Err(ArrowError::SchemaError(format!("{} is not held as {held_as}", self.kind))),
        })
    }
}

/// For short text this is quicker than `==`, which calls the C library.
#[inline]
fn is_same(one: &str, other: &str) -> bool {
    one.len() == other.len() && one.bytes().zip(other.bytes()).all(|(one, other)| one == other)
}

pub fn tight<T>(mut values: Vec<T>) -> Vec<T> {
    values.shrink_to_fit();
    values
}

#[inline]
fn whole(kind: &Type, text: &str) -> Option<i64> {
    match kind {
        Type::Boolean => cells::boolean(text).or_else(|| cells::yes_or_no(text)).map(i64::from),
        Type::Integer => cells::whole(text).filter(|value| i32::try_from(*value).is_ok()),
        Type::Date => times::instant(text).and_then(times::day_of),
        Type::Timestamp(digits) => times::timestamp(text, *digits),
        _ => cells::whole(text),
    }
}

/// A column with a format takes ISO 8601 too, so that its keys can be given as answers show them.
fn formatted_time(kind: &Type, text: &str, format: &str) -> Option<i64> {
    let nanos = times::in_format(text, format).or_else(|| times::instant(text))?;
    match kind {
        Type::Timestamp(digits) => times::timestamp_of(nanos, *digits),
        _ => times::day_of(nanos),
    }
}

fn decimal(kind: &Type, text: &str) -> Option<i128> {
    let &Type::Decimal(digits, scale) = kind else { return None };
    Number::parse(text)?.scaled(scale).filter(|value| value.unsigned_abs() < 10u128.pow(digits.into()))
}
