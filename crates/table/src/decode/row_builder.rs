//! Adds opened records to a batch, each as one whole row or as none.

use std::sync::Arc;

use arrow::array::*;
use weirgate_api::json::make_valid;
use weirgate_formats::debezium::Operation;
use weirgate_formats::{Value, json};
use weirgate_ids::Offset;

use super::builders::{ObjectBuilder, RecordContext, shrunk};
use super::evolve::VALUE_COLUMN;
use super::opening::{Content, Key, Opened};
use super::{UnknownFields, keys};
use crate::schema::Schema;
use crate::{Result, unexpected};

/// Says where a record is in its partition.
#[derive(Clone, Copy, Default)]
pub struct Position {
    pub offset: Offset,
    pub timestamp: i64,
}

/// Builds one batch of a partition's rows.
pub struct RowBuilder<'a> {
    schema: &'a Schema,
    partition: u32,
    /// Builds the user's columns. The next five fields build the extra columns.
    pub user_columns: ObjectBuilder<'a>,
    offsets: Vec<i64>,
    timestamps: Vec<i64>,
    keys: StringViewBuilder,
    deleted: Vec<bool>,
    /// This stays empty unless the table has the column `_version`.
    versions: Vec<i64>,
    /// The number of rows whose records had fields, none of which is a column.
    unmatched_rows: u64,
    key_buffer: Vec<u8>,
}

impl<'a> RowBuilder<'a> {
    pub fn new(schema: &'a Schema, partition: u32) -> Self {
        Self {
            schema,
            partition,
            user_columns: ObjectBuilder::new(&schema.columns),
            offsets: Vec::new(),
            timestamps: Vec::new(),
            keys: StringViewBuilder::with_capacity(0),
            deleted: Vec::new(),
            versions: Vec::new(),
            unmatched_rows: 0,
            key_buffer: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.offsets.len()
    }

    /// Adds a whole row, or adds none of it and returns why the record does not fit.
    #[inline]
    pub fn push(
        &mut self,
        position: Position,
        opened: &Opened<'_>,
        context: &mut RecordContext<'_>,
    ) -> Result<(), String> {
        let Err(reason) = self.push_content(position, opened, &opened.content, context) else { return Ok(()) };
        context.unknown_counted = context.unknown_met;
        context.unknown_met = 0;
        context.list_values = 0;

        // The two cases below are looked for only after a failure, so that ordinary records do not pay for them.
        let Content::Plain(value) = opened.content else { return Err(reason) };
        let Ok(text) = str::from_utf8(value) else { return Err(reason) };
        // Kafka Connect writes a delete as the JSON `null`, and so does any serializer that is given no value.
        if text.trim_ascii() == "null" {
            return self.push_content(position, opened, &Content::Delete, context);
        }
        // Common programs write JSON that a strict parser refuses, such as Python's bare `NaN`.
        let valid = make_valid(text).ok_or(reason)?;
        self.push_content(position, opened, &Content::Plain(valid.as_bytes()), context)
    }

    /// Adds the row that a delete of `key` would make. That row has the primary key's columns filled in from `key`, so
    /// the caller can hash it in the same way as any other row.
    pub fn push_key(&mut self, key: Key<'_>, context: &mut RecordContext<'_>) -> Result<(), String> {
        self.push(Position::default(), &Opened::new(Some(key), Content::Delete), context)
    }

    #[inline]
    fn push_content(
        &mut self,
        position: Position,
        opened: &Opened<'_>,
        content: &Content<'_>,
        context: &mut RecordContext<'_>,
    ) -> Result<(), String> {
        let row = self.len();
        match self.push_user_columns(row, opened, content, context) {
            Ok(Some(version)) => self.versions.push(version),
            Ok(None) => {}
            Err(reason) => {
                self.user_columns.truncate(row);
                return Err(reason);
            }
        }
        self.offsets.push(position.offset as i64);
        self.timestamps.push(position.timestamp);
        match (&opened.key, content) {
            // The row of a truncate is a delete with no key, so every other delete gets one.
            (_, Content::Truncate) | (None, Content::Plain(_) | Content::Row(_)) => self.keys.append_null(),
            (Some(key), _) => self.keys.append_value(key.text(&mut self.key_buffer)),
            (None, Content::Delete) => self.keys.append_value(""),
        }
        self.deleted.push(matches!(content, Content::Delete | Content::Truncate));
        Ok(())
    }

    /// Adds row number `row` to the user's columns. Returns the row's `_version`, or `None` if the table has no such
    /// column. After an error the row may be half written, so the caller must truncate the columns.
    #[inline]
    fn push_user_columns(
        &mut self,
        row: usize,
        opened: &Opened<'_>,
        content: &Content<'_>,
        context: &mut RecordContext<'_>,
    ) -> Result<Option<i64>, String> {
        let schema = self.schema;
        if opened.key.is_none() || !schema.is_upsert {
            check_keyless(schema, opened, content)?;
        }
        match content {
            Content::Plain(value) => self.push_object(row, json::object_text(value)?, context)?,
            Content::Row(decoded) => self.push_decoded(row, &decoded.value, context)?,
            Content::Delete => self.push_delete(row, opened, context)?,
            Content::Truncate => {
                self.user_columns.fill_with_nulls(row);
                return Ok(Some(0));
            }
        }

        let builders = &self.user_columns.builders;
        if let Some(missing) = schema.primary_key.iter().find(|column| builders[**column].is_last_null()) {
            return Err(format!("{}: the primary key has no value", schema.columns[*missing].name));
        }
        let is_delete = matches!(content, Content::Delete);
        match schema.version_column {
            None if schema.follows_changes => Ok(Some(opened.log_position.filter(|_| is_delete).unwrap_or(0))),
            None => Ok(None),
            // The key index later replaces this with the version of the row that is deleted.
            Some(_) if is_delete => Ok(Some(i64::MIN)),
            Some(column) => match builders[column].last_integer() {
                Some(version) => Ok(Some(version)),
                None => Err(format!("{}: the version has no value", schema.columns[column].name)),
            },
        }
    }

    /// Fills the user's columns from the text of a JSON object.
    #[inline]
    fn push_object(&mut self, row: usize, object: &str, context: &mut RecordContext<'_>) -> Result<(), String> {
        let has_matched = self.user_columns.push_json(row, object, context)?;
        if !has_matched && object.contains(':') {
            self.count_unmatched();
        }
        Ok(())
    }

    #[inline]
    fn push_decoded(&mut self, row: usize, value: &Value<'_>, context: &mut RecordContext<'_>) -> Result<(), String> {
        match value {
            Value::Struct(record, values) => {
                let has_matched = self.user_columns.push_struct(row, record, values, context)?;
                if !has_matched && !values.is_empty() {
                    self.count_unmatched();
                }
            }
            Value::Untyped(object) => self.push_object(row, json::object_text(object.as_bytes())?, context)?,
            _ => {
                let no_column =
                    || format!("the value is not a struct, and the table has no column named {VALUE_COLUMN}");
                let column = self.user_columns.index_of(VALUE_COLUMN).ok_or_else(no_column)?;
                self.user_columns.builders[column].push_value(value, context)?;
                self.user_columns.fill_with_nulls(row);
            }
        }
        Ok(())
    }

    /// Counts a record of which no field is a column. If the table requires a column, the record is about to be
    /// rejected, and so does not count.
    fn count_unmatched(&mut self) {
        if self.schema.primary_key.is_empty() && self.schema.version_column.is_none() {
            self.unmatched_rows += 1;
        }
    }

    /// Fills the user's columns for a delete. The primary key is read from the record's key, and the rest are null.
    fn push_delete(&mut self, row: usize, opened: &Opened<'_>, context: &mut RecordContext<'_>) -> Result<(), String> {
        if self.schema.primary_key.is_empty() {
            self.user_columns.fill_with_nulls(row);
            return Ok(());
        }
        // A database's table that has no primary key gives its records no key, and logs the whole row instead.
        let key = opened.key.as_ref().map_or_else(|| opened.before.to_json().into_bytes().into(), Key::readable);
        let names = Vec::from_iter(self.schema.key_names());
        let explain = |cause: String| format!("the key does not give the primary key: {cause}");
        let object = keys::as_object(&key, &names).map_err(explain)?;
        self.user_columns.push_json(row, &object, context).map_err(explain)?;
        Ok(())
    }

    /// Returns the batch, and the counts of the fields that matched no column.
    pub fn finish(mut self) -> Result<(RecordBatch, UnknownFields)> {
        let mut unknown_fields = UnknownFields::default();
        if self.unmatched_rows > 0 {
            unknown_fields.add(UnknownFields::ALL_FIELDS, self.unmatched_rows);
        }
        let mut arrays = self.user_columns.finish("", &mut unknown_fields).map_err(unexpected)?;
        arrays.extend::<[ArrayRef; 6]>([
            Arc::new(Int32Array::from_value(self.partition as i32, self.offsets.len())),
            Arc::new(Int64Array::from(shrunk(self.offsets))),
            Arc::new(TimestampMillisecondArray::from(shrunk(self.timestamps)).with_timezone("UTC")),
            Arc::new(self.keys.finish()),
            Arc::new(BooleanArray::from(self.deleted)),
            Arc::new(Int64Array::from(shrunk(self.versions))),
        ]);
        // Not every table has the last two, `_deleted` and `_version`.
        arrays.truncate(self.schema.arrow.fields().len());
        let batch = RecordBatch::try_new(self.schema.arrow.clone(), arrays).map_err(unexpected)?;
        Ok((batch, unknown_fields))
    }
}

/// Fails if a record cannot be applied because it has no key, or because the table has none.
#[inline]
fn check_keyless(schema: &Schema, opened: &Opened<'_>, content: &Content<'_>) -> Result<(), &'static str> {
    let is_change = matches!(opened.operation, Some(Operation::Update | Operation::Delete));
    match content {
        Content::Truncate => Ok(()),
        _ if !schema.is_upsert && is_change => {
            Err("it changes a row, and the table has no key to find that by; make one with --upsert --primary-key")
        }
        Content::Delete if !schema.is_upsert => Err("the value is null"),
        _ if !schema.is_upsert => Ok(()),
        Content::Delete if schema.primary_key.is_empty() || opened.before.is_null() => Err(NO_KEY),
        _ if schema.primary_key.is_empty() => Err(NO_KEY),
        Content::Row(after) if is_change && !opened.before.is_null() => {
            let is_kept = |name: &str| opened.before.field(name) == after.value.field(name);
            if schema.key_names().all(is_kept) { Ok(()) } else { Err(CHANGES_KEY) }
        }
        _ => Ok(()),
    }
}

const NO_KEY: &str = "it has no key, which an upsert table needs";
const CHANGES_KEY: &str = "it changes the primary key, which the source table does not have; give that table one, or set \
    the connector's message.key.columns";
