//! Turns records into rows. The same records and schema always give the same rows and the same rejects.

mod builders;
mod convert;
pub mod csv;
mod hints;
mod infer;
pub mod json;
pub mod keys;
mod members;
mod unknown;

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::*;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use weirgate_api::json::make_valid;
use weirgate_ids::Offset;
use weirgate_record::{Body, RecordRef};

use self::builders::{ObjectBuilder, RecordContext, shrunk};
use self::csv::Csv;
pub use self::infer::{Inferred, Sample};
pub use self::unknown::UnknownFields;
use crate::schema::Schema;
use crate::{Result, unexpected};

/// The usual number of rows in a full batch.
pub const BATCH_ROWS: usize = 8192;

/// A record that did not fit the table's columns. This message is stored, so its tags must never be reused.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Reject {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(int64, tag = "2")]
    pub timestamp: i64,
    /// The record's key, value and headers, encoded as they are in a chunk.
    #[prost(bytes = "bytes", tag = "3")]
    pub body: Bytes,
    /// Why the record did not fit, in words for the user.
    #[prost(string, tag = "4")]
    pub reason: String,
}

impl Reject {
    /// Returns the record as it was in the log.
    pub fn record(&self) -> RecordRef<'_> {
        RecordRef { offset: self.offset, timestamp: self.timestamp, body: Body(&self.body) }
    }
}

/// The output of a [`Decoder`].
pub struct Decoded {
    pub batch: RecordBatch,
    pub rejects: Vec<Reject>,
    pub unknown_fields: UnknownFields,
}

/// Decodes records of one partition into one batch of rows, and keeps those that do not fit as rejects.
pub struct Decoder<'a> {
    schema: &'a Schema,
    partition: u32,
    /// Builds the user's columns. The next five fields build the extra columns.
    user_columns: ObjectBuilder<'a>,
    offsets: Vec<i64>,
    timestamps: Vec<i64>,
    keys: StringViewBuilder,
    deleted: Vec<bool>,
    /// This stays empty unless the table has a version column.
    versions: Vec<i64>,
    rejects: Vec<Reject>,
    /// The number of rows whose records had fields, none of which is a column.
    unmatched_rows: u64,
}

/// Returns a record's key as the text that the `_key` column holds.
///
/// A key that is not UTF-8 is written in base64, after the prefix `base64:`. So is a key that itself begins with that
/// prefix, so that no two keys have the same text.
pub fn key_text(key: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(key) {
        Ok(text) if !text.starts_with("base64:") => text.into(),
        _ => format!("base64:{}", BASE64_STANDARD.encode(key)).into(),
    }
}

impl<'a> Decoder<'a> {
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
            rejects: Vec::new(),
            unmatched_rows: 0,
        }
    }

    /// Adds a record as a row if it fits, and as a reject if it does not.
    pub fn push(&mut self, record: RecordRef<'_>) {
        if let Err(reason) = self.try_push(record) {
            let RecordRef { offset, timestamp, body } = record;
            self.rejects.push(Reject { offset, timestamp, body: Bytes::copy_from_slice(body.0), reason });
        }
    }

    /// Adds a record as a row, or returns the reason why it does not fit.
    #[inline]
    pub fn try_push(&mut self, record: RecordRef<'_>) -> Result<(), String> {
        let RecordRef { offset, timestamp, body } = record;
        let key = body.key();
        let value = body.value();
        let mut context = self.new_context(Csv::of(record));
        let Err(reason) = self.push_row(offset, timestamp, key, value, &mut context) else { return Ok(()) };
        let mut context = RecordContext { unknown_counted: context.unknown_met, ..self.new_context(context.csv) };

        // The two cases below are looked for only after a failure, so that ordinary records do not pay for them.
        let Some(text) = value.and_then(|value| str::from_utf8(value).ok()) else { return Err(reason) };
        // Kafka Connect writes a delete as the JSON `null`, and so does any serializer that is given no value.
        if text.trim_ascii() == "null" {
            return self.push_row(offset, timestamp, key, None, &mut context);
        }
        // Common programs write JSON that a strict parser refuses, such as Python's bare `NaN`.
        let valid = make_valid(text).ok_or(reason)?;
        self.push_row(offset, timestamp, key, Some(valid.as_bytes()), &mut context)
    }

    /// Adds the row that a delete of `key` would make. That row has the primary key's columns filled in from `key`, so
    /// the caller can hash it in the same way as any other row.
    pub fn push_key(&mut self, key: &[u8]) -> Result<(), String> {
        self.push_row(0, 0, Some(key), None, &mut self.new_context(None))
    }

    fn new_context(&self, csv: Option<Csv>) -> RecordContext<'a> {
        RecordContext { csv, nulls: &self.schema.nulls, list_values: 0, unknown_met: 0, unknown_counted: 0 }
    }

    /// Adds a whole row, or adds none of it and returns why the record does not fit. A `value` of `None` is a delete.
    fn push_row(
        &mut self,
        offset: Offset,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        context: &mut RecordContext<'_>,
    ) -> Result<(), String> {
        let row = self.offsets.len();
        match self.push_user_columns(row, key, value, context) {
            Ok(Some(version)) => self.versions.push(version),
            Ok(None) => {}
            Err(reason) => {
                self.user_columns.truncate(row);
                return Err(reason);
            }
        }
        self.offsets.push(offset as i64);
        self.timestamps.push(timestamp);
        self.keys.append_option(key.map(key_text));
        self.deleted.push(value.is_none());
        Ok(())
    }

    /// Adds row number `row` to the user's columns. Returns the row's version, or `None` if the table has no version
    /// column. After an error the row may be half written, so the caller must truncate the columns.
    fn push_user_columns(
        &mut self,
        row: usize,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        context: &mut RecordContext<'_>,
    ) -> Result<Option<i64>, String> {
        let schema = self.schema;
        let needs_record_key = schema.is_upsert && (schema.primary_key.is_empty() || value.is_none());
        if needs_record_key && key.is_none() {
            return Err("it has no key, which an upsert table needs".into());
        }
        match value {
            Some(value) => self.push_value(row, value, context)?,
            None if schema.is_upsert => self.push_delete(row, key, context)?,
            None => return Err("the value is null".into()),
        }

        let builders = &self.user_columns.builders;
        if let Some(missing) = schema.primary_key.iter().find(|column| builders[**column].is_last_null()) {
            return Err(format!("{}: the primary key has no value", schema.columns[*missing].name));
        }
        let Some(column) = schema.version_column else { return Ok(None) };
        if value.is_none() {
            // The key index later replaces this with the version of the row that is deleted.
            return Ok(Some(i64::MIN));
        }
        match builders[column].last_integer() {
            Some(version) => Ok(Some(version)),
            None => Err(format!("{}: the version has no value", schema.columns[column].name)),
        }
    }

    /// Fills the user's columns from a record's value, which must be a JSON object.
    #[inline]
    fn push_value(&mut self, row: usize, value: &[u8], context: &mut RecordContext<'_>) -> Result<(), String> {
        let object = json::object_text(value)?;
        let has_matched = self.user_columns.push(row, object, context)?;
        if !has_matched {
            // If the table requires a column, this record is about to be rejected, and so does not count as a row.
            let requires_column = !self.schema.primary_key.is_empty() || self.schema.version_column.is_some();
            let has_fields = object.contains(':');
            if has_fields && !requires_column {
                self.unmatched_rows += 1;
            }
        }
        Ok(())
    }

    /// Fills the user's columns for a delete. The primary key is read from the record's key, and the rest are null.
    fn push_delete(&mut self, row: usize, key: Option<&[u8]>, context: &mut RecordContext<'_>) -> Result<(), String> {
        let schema = self.schema;
        if let Some(key) = key
            && !schema.primary_key.is_empty()
        {
            let names = Vec::from_iter(schema.primary_key.iter().map(|column| &*schema.columns[*column].name));
            let explain = |cause: String| format!("the key does not give the primary key: {cause}");
            let object = keys::as_object(key, &names).map_err(explain)?;
            self.user_columns.push(row, &object, context).map_err(explain)?;
        } else {
            self.user_columns.fill_with_nulls(row);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Decoded> {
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
        Ok(Decoded { batch, rejects: self.rejects, unknown_fields })
    }
}

#[test]
fn a_field_with_no_column_is_counted_once_in_a_record_that_takes_two_tries() {
    let columns = crate::schema::parse_columns("a DOUBLE").unwrap();
    let schema = Schema::new(columns, None, Default::default()).unwrap();
    let mut chunk = weirgate_record::ChunkBuilder::default();
    chunk.push(0, None, Some(br#"{"x":1,"a":NaN,"y":2}"#), []);
    let chunk = chunk.finish().unwrap();
    let mut decoder = Decoder::new(&schema, 0);
    decoder.try_push(chunk.records().next().unwrap()).unwrap();
    assert_eq!(decoder.finish().unwrap().unknown_fields.counts, [("x".into(), 1), ("y".into(), 1)].into());
}
