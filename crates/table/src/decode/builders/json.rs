//! Adds the values of JSON text to the builders. In this file, `raw` is always the JSON text of one value, with the
//! quotes if it is a string.

use std::borrow::Cow;

use weirgate_formats::json::{JsonValue, MemberScanner, each_part, each_remaining_part, parts_of};
use weirgate_formats::{cells, sorted_entries};

use super::{ColumnBuilder, Dialect, ObjectBuilder, RecordContext, Values};
use crate::decode::csv::{Csv, without_currency};
use crate::decode::{convert, hints};
use crate::schema::{Column, NullMarkers, Type};

impl ObjectBuilder<'_> {
    /// Adds a JSON object as row number `row`. Returns true if at least one of the object's fields is a column.
    ///
    /// After an error the row may be half written, so the caller must call [`Self::truncate`].
    pub fn push_json(&mut self, row: usize, object: &str, context: &mut RecordContext<'_>) -> Result<bool, String> {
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
            let index = if is_next_column { Some(next_column) } else { self.index_of(name) };
            let Some(index) = index else {
                self.count_unknown(name, context);
                return Ok(());
            };
            next_column = index + 1;
            // If two members have the same name, the later one replaces the earlier.
            self.builders[index].truncate(row);
            self.builders[index].push_json(raw, context).map_err(|cause| format!("{name}: {cause}"))
        })?;
        self.fill_with_nulls(row);
        Ok(next_column > 0)
    }
}

impl ColumnBuilder<'_> {
    /// Adds one value, or returns the reason why it does not fit.
    #[inline]
    pub fn push_json(&mut self, raw: &str, context: &mut RecordContext<'_>) -> Result<(), String> {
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
        match &self.values {
            Values::Text { .. } if matches!(self.kind, Type::Text) => self.push_bytes(text.as_bytes()),
            Values::Integer(_) => self.push_number(convert::to_integer(self.kind, self.column, text)?.into()),
            Values::Double(_) => self.push_double(cells::double(text)?),
            _ => None,
        }
    }

    /// Adds any JSON value to a column of any type, or returns the reason why it does not fit.
    fn push_any(&mut self, raw: &str, context: &mut RecordContext<'_>) -> Result<(), String> {
        let value = JsonValue::of(raw)?;
        let kind = self.kind;
        let text = match (&value, context.csv) {
            (JsonValue::Null, _) => None,
            (JsonValue::Text(cell), Some(csv)) => text_of_cell(kind, self.column, cell, csv, context.nulls)?,
            (JsonValue::Text(text), None) => Some(Cow::from(&**text)),
            _ => Some(Cow::from(raw)),
        };
        let Some(mut text) = text else {
            self.push_null();
            return Ok(());
        };
        if context.dialect == Dialect::Connect
            && let Some(plain) = convert::from_connect(kind, raw)?
        {
            text = plain.into();
        } else if matches!(value, JsonValue::Object | JsonValue::List) && *kind != Type::Json {
            return self.push_nested(raw, &value, context);
        }

        let pushed = match kind {
            Type::Json => self.push_json_text(raw),
            Type::Text => self.push_bytes(text.as_bytes()),
            Type::Uuid => convert::to_uuid(&text).and_then(|id| self.push_bytes(id.as_bytes())),
            Type::Bytes if raw.starts_with('"') => {
                convert::to_bytes(&text, context.dialect).and_then(|bytes| self.push_bytes(&bytes))
            }
            Type::Double => cells::double(&text).and_then(|number| self.push_double(number)),
            Type::Decimal(_, scale) => convert::to_decimal(&text, *scale).and_then(|digits| self.push_number(digits)),
            _ => convert::to_integer(kind, self.column, &text).and_then(|number| self.push_number(number.into())),
        };
        pushed.ok_or_else(|| self.explain_misfit(raw, context))
    }

    fn explain_misfit(&self, raw: &str, context: &RecordContext<'_>) -> String {
        hints::explain_misfit(raw, self.kind, self.column.format.as_deref(), context.csv)
    }

    /// Adds an object or a list. If one of its parts does not fit, it adds none of them and returns the reason.
    fn push_nested(&mut self, raw: &str, value: &JsonValue<'_>, context: &mut RecordContext<'_>) -> Result<(), String> {
        let row = self.is_valid.len();
        let added = match (&mut self.values, value) {
            (Values::Struct(fields), JsonValue::Object) => fields.push_json(row, raw, context).map(|_has_matched| ()),
            (Values::List { items, .. }, JsonValue::List) => {
                let values_per_item = items.kind.width();
                each_part(raw, |_, item| {
                    context.count_item(values_per_item)?;
                    items.push_json(item, context)
                })
            }
            (Values::Map { keys, values, .. }, JsonValue::Object) => {
                let entries = sorted_entries(parts_of(raw).ok_or("a key has half of a surrogate pair")?);
                let values_per_entry = self.kind.width();
                entries.into_iter().try_for_each(|(key, value)| {
                    context.count_item(values_per_entry)?;
                    keys.push(key);
                    values.push_json(value, context)
                })
            }
            _ => return Err(self.explain_misfit(raw, context)),
        };
        self.end_nested(added)
    }
}

/// Returns the text to parse for a CSV cell, or `None` if the cell is null. For a column of numbers, the cell is
/// rewritten as JSON would have it. Fails if the cell could be read as two different numbers.
#[inline]
pub fn text_of_cell<'c>(
    kind: &Type,
    column: &Column,
    cell: &'c str,
    csv: Csv,
    nulls: &NullMarkers,
) -> Result<Option<Cow<'c, str>>, String> {
    if matches!(kind, Type::Text) {
        return Ok(if nulls.is_null_in_text(cell) { None } else { Some(Cow::from(cell)) });
    }
    if nulls.is_null(cell) {
        return Ok(None);
    }
    let is_ambiguous_integer = matches!(kind, Type::Integer | Type::BigInt) && csv.has_ambiguous_point(cell);
    if is_ambiguous_integer || csv.is_ambiguous_amount(cell) {
        return Err(format!("the point in {cell:?} may be a decimal point or not; write it with none"));
    }
    if column.format.is_some() {
        return Ok(Some(Cow::from(cell.trim())));
    }
    Ok(Some(match without_currency(cell.trim()) {
        Cow::Borrowed(number) => csv.to_json_number(number),
        Cow::Owned(amount) => Cow::from(csv.to_json_number(&amount).into_owned()),
    }))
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
