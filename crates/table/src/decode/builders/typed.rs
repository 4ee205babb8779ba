//! Adds the values that a schema has given types to the builders.
//!
//! A value of its column's own type is added directly. Any other is written as JSON and added as that, so that every
//! format follows the same rules for what fits.

use weirgate_formats::{Record, Value, times};

use super::{ColumnBuilder, Dialect, ObjectBuilder, RecordContext, Values};
use crate::decode::infer::starts_like_a_code;
use crate::schema::Type;

/// Says which column each field of one of the writers' records is read into.
pub struct FieldPlan {
    record_id: u64,
    /// This has `None` for a field that has no column.
    columns: Vec<Option<usize>>,
    /// Whether some column has no field.
    leaves_gaps: bool,
}

impl ObjectBuilder<'_> {
    /// Adds a struct as row number `row`. Returns true if at least one of its fields is a column.
    ///
    /// After an error the row may be half written, so the caller must call [`Self::truncate`].
    #[inline]
    pub fn push_struct(
        &mut self,
        row: usize,
        record: &Record,
        values: &[Value<'_>],
        context: &mut RecordContext<'_>,
    ) -> Result<bool, String> {
        let plan = self.plan_for(record);
        let mut has_matched = false;
        for (field, value) in values.iter().enumerate() {
            let Some(column) = self.plans[plan].columns[field] else {
                self.count_unknown(&record.fields[field].name, context);
                continue;
            };
            has_matched = true;
            let in_field = |cause| format!("{}: {cause}", record.fields[field].name);
            self.builders[column].push_value(value, context).map_err(in_field)?;
        }
        if self.plans[plan].leaves_gaps {
            self.fill_with_defaults(row, context);
        }
        Ok(has_matched)
    }

    /// Returns the index of a record's plan, which it makes if there is none.
    #[inline]
    fn plan_for(&mut self, record: &Record) -> usize {
        if let Some(index) = self.plans.iter().rposition(|plan| plan.record_id == record.id) {
            return index;
        }
        let mut is_taken = vec![false; self.builders.len()];
        let mut columns = Vec::new();
        for name in record.names() {
            // The fields `_key` and `_key_field` would both be read into one column.
            let column = self.index_of(name).filter(|column| !is_taken[*column]);
            if let Some(column) = column {
                is_taken[column] = true;
            }
            columns.push(column);
        }
        self.plans.push(FieldPlan { record_id: record.id, columns, leaves_gaps: is_taken.contains(&false) });
        self.plans.len() - 1
    }

    /// Gives each column that has no value for row number `row` its default, or else a null.
    fn fill_with_defaults(&mut self, row: usize, context: &RecordContext<'_>) {
        for builder in self.builders.iter_mut().filter(|builder| builder.is_valid.len() == row) {
            builder.push_default(context);
        }
    }
}

impl ColumnBuilder<'_> {
    /// Adds the column's default. It adds a null if there is none, or if the column has since become too narrow for it.
    pub fn push_default(&mut self, context: &RecordContext<'_>) {
        let default = self.column.default.as_deref().unwrap_or("null");
        if self.push_json(default, &mut RecordContext::new(context.nulls, Dialect::Plain)).is_err() {
            self.push_null();
        }
    }

    /// Adds one value, or returns the reason why it does not fit.
    #[inline(always)]
    pub fn push_value(&mut self, value: &Value<'_>, context: &mut RecordContext<'_>) -> Result<(), String> {
        if self.try_push_own_type(value).is_some() { Ok(()) } else { self.push_other_value(value, context) }
    }

    /// Adds a scalar that is of the column's own type, and fits. Otherwise it adds nothing, and returns `None`.
    #[inline(always)]
    fn try_push_own_type(&mut self, value: &Value<'_>) -> Option<()> {
        match (value, self.kind) {
            (Value::Integer(number), Type::Integer | Type::BigInt) => self.push_number((*number).into()),
            (Value::Text(text), Type::Text) => self.push_bytes(text.as_bytes()),
            (Value::Double(number), Type::Double) => {
                // NaN has many bit patterns, and the same rows must have the same bytes.
                self.push_double(if number.is_nan() { f64::NAN } else { *number })
            }
            (Value::Timestamp(time), Type::Timestamp(digits)) => {
                self.push_number(time.in_column_units(*digits)?.into())
            }
            (Value::Boolean(is_true), Type::Boolean) => self.push_number((*is_true).into()),
            (Value::Decimal { digits, scale }, Type::Decimal(_, places)) if *scale == i32::from(*places) => {
                self.push_number(*digits)
            }
            (Value::Date(days), Type::Date) => self.push_number((*days).into()),
            (Value::Time(nanos), Type::Time(_)) if times::is_time_of_day(*nanos) => self.push_number((*nanos).into()),
            (Value::Null, _) => {
                self.push_null();
                Some(())
            }
            _ => None,
        }
    }

    fn push_other_value(&mut self, value: &Value<'_>, context: &mut RecordContext<'_>) -> Result<(), String> {
        let pushed = match (value, self.kind) {
            (Value::Untyped(raw), _) => return self.push_json(raw, context),
            (Value::Struct(..), Type::Struct(_)) | (Value::List(_), Type::List(_)) | (Value::Map(_), Type::Map(_)) => {
                let added = self.push_parts(value, context);
                return self.end_nested(added);
            }
            (Value::Uuid(id), Type::Uuid | Type::Text) => {
                self.push_bytes(id.hyphenated().encode_lower(&mut [0; 36]).as_bytes())
            }
            (Value::Json(text), Type::Json) => self.push_json_text(text),
            (Value::Bytes(bytes), Type::Bytes) => self.push_bytes(bytes),
            // Avro lets a writer change bytes to a string, and back.
            (Value::Text(text) | Value::Json(text), Type::Text | Type::Bytes) => self.push_bytes(text.as_bytes()),
            (Value::Bytes(bytes), Type::Text) => self
                .push_bytes(str::from_utf8(bytes).map_err(|_| "bytes that are not UTF-8 do not fit TEXT")?.as_bytes()),
            // The writer says that this is text, and as a number it would lose its first character.
            (Value::Text(text), Type::Integer | Type::BigInt | Type::Double | Type::Decimal(..))
                if starts_like_a_code(text.as_bytes()) =>
            {
                return Err(format!("{} does not fit {}", weirgate_api::text::cut(&value.to_json(), 60), self.kind));
            }
            _ => None,
        };
        if pushed.is_some() {
            return Ok(());
        }
        let dialect = std::mem::replace(&mut context.dialect, Dialect::Plain);
        let pushed = self.push_json(&value.to_json(), context);
        context.dialect = dialect;
        pushed
    }

    /// Adds the fields of a struct, the items of a list or the entries of a map.
    fn push_parts(&mut self, value: &Value<'_>, context: &mut RecordContext<'_>) -> Result<(), String> {
        let row = self.is_valid.len();
        match (&mut self.values, value) {
            (Values::Struct(fields), Value::Struct(record, values)) => {
                fields.push_struct(row, record, values, context)?;
            }
            (Values::List { items, .. }, Value::List(values)) => {
                context.count_item(values.len() * items.kind.width())?;
                for value in values {
                    items.push_value(value, context)?;
                }
            }
            (Values::Map { keys, values, .. }, Value::Map(entries)) => {
                context.count_item(entries.len() * self.kind.width())?;
                for (key, value) in entries {
                    keys.push(key.to_string());
                    values.push_value(value, context)?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
