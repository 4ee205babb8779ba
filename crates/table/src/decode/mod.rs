//! Turns records into rows. The same records and schema always give the same rows and the same rejects.

mod builders;
pub mod csv;
mod hints;
mod infer;
pub mod json;
pub mod keys;
mod members;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::*;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use weirgate_api::json::make_valid;
use weirgate_api::text::cut;
use weirgate_record::{Body, RecordRef};

use self::builders::{Context, Fields, tight};
use self::csv::Csv;
pub use self::infer::{Inferred, Sample};
use crate::schema::Schema;
use crate::{Result, unexpected};

const UNKNOWN_NAMES: usize = 32;
pub const BATCH_ROWS: usize = 8192;

/// A record that did not fit. This is stored, so its tags must never be reused.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Reject {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(int64, tag = "2")]
    pub timestamp: i64,
    /// The key, value and headers, as a chunk has them.
    #[prost(bytes = "bytes", tag = "3")]
    pub body: Bytes,
    #[prost(string, tag = "4")]
    pub reason: String,
}

impl Reject {
    pub fn record(&self) -> RecordRef<'_> {
        RecordRef { offset: self.offset, timestamp: self.timestamp, body: Body(&self.body) }
    }
}

/// How often each field that is no column has come. Those past the first few count under `...`.
#[derive(Clone, Default)]
pub struct Unknown(pub BTreeMap<String, u64>);

impl Unknown {
    /// The count of records in which no field is a column is kept under this name.
    pub const ALL_FIELDS: &str = "(every field)";

    pub fn add(&mut self, name: &str, count: u64) {
        let name = Some(cut(name, 100))
            .filter(|name| self.0.len() < UNKNOWN_NAMES || self.0.contains_key(*name) || *name == Self::ALL_FIELDS)
            .unwrap_or("...");
        match self.0.get_mut(name) {
            Some(total) => *total += count,
            None => _ = self.0.insert(name.into(), count),
        }
    }

    pub fn add_all(&mut self, others: &BTreeMap<String, u64>) {
        others.iter().for_each(|(name, count)| self.add(name, *count));
    }
}

pub struct Decoded {
    pub batch: RecordBatch,
    pub rejects: Vec<Reject>,
    pub unknown: Unknown,
}

/// Gathers one batch.
pub struct Decoder<'a> {
    schema: &'a Schema,
    partition: u32,
    fields: Fields<'a>,
    offsets: Vec<i64>,
    timestamps: Vec<i64>,
    keys: StringViewBuilder,
    deleted: Vec<bool>,
    versions: Vec<i64>,
    rejects: Vec<Reject>,
    /// The rows whose records had fields, none of which is a column.
    unmatched: u64,
}

/// A key as `_key` has it. No two keys give one text.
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
            fields: Fields::new(&schema.columns),
            offsets: Vec::new(),
            timestamps: Vec::new(),
            keys: StringViewBuilder::with_capacity(0),
            deleted: Vec::new(),
            versions: Vec::new(),
            rejects: Vec::new(),
            unmatched: 0,
        }
    }

    pub fn push(&mut self, record: RecordRef<'_>) {
        if let Err(reason) = self.try_push(record) {
            let RecordRef { offset, timestamp, body } = record;
            self.rejects.push(Reject { offset, timestamp, body: Bytes::copy_from_slice(body.0), reason });
        }
    }

    /// Adds a record's row, or gives the reason why it does not fit.
    #[inline]
    pub fn try_push(&mut self, record: RecordRef<'_>) -> Result<(), String> {
        let RecordRef { offset, timestamp, body } = record;
        let (key, value, csv) = (body.key(), body.value(), Csv::of(record));
        let Err(reason) = self.push_row(offset, timestamp, key, value, csv) else { return Ok(()) };
        let Some(text) = value.and_then(|value| str::from_utf8(value).ok()) else { return Err(reason) };
        // Kafka Connect, and any serializer that makes JSON of nothing, writes a delete so.
        if text.trim_ascii() == "null" {
            return self.push_row(offset, timestamp, key, None, csv);
        }
        let valid = make_valid(text).ok_or(reason)?;
        self.push_row(offset, timestamp, key, Some(valid.as_bytes()), csv)
    }

    /// Adds the row that would delete `key`, so that its primary key is read as any row's is.
    pub fn push_key(&mut self, key: &[u8]) -> Result<(), String> {
        self.push_row(0, 0, Some(key), None, None)
    }

    fn push_row(
        &mut self,
        offset: u64,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        csv: Option<Csv>,
    ) -> Result<(), String> {
        let (row, mut context) = (self.offsets.len(), Context { csv, nulls: &self.schema.nulls, item_cells: 0 });
        let version = self.push_columns(row, key, value, &mut context).inspect_err(|_| self.fields.truncate(row))?;
        self.offsets.push(offset as i64);
        self.timestamps.push(timestamp);
        self.keys.append_option(key.map(key_text));
        self.deleted.push(value.is_none());
        self.versions.extend(version);
        Ok(())
    }

    /// Gives the row's version, in a table that has them. A delete's is filled in later.
    fn push_columns(
        &mut self,
        row: usize,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        context: &mut Context<'_>,
    ) -> Result<Option<i64>, String> {
        let Schema { is_upsert, primary_key, version, columns, .. } = self.schema;
        match (key, value) {
            (None, _) if *is_upsert && (primary_key.is_empty() || value.is_none()) => {
                return Err("it has no key, which an upsert table needs".into());
            }
            (_, Some(value)) => {
                let object = json::object_in(value)?;
                let has_matched = self.fields.push(row, object, context)?;
                self.unmatched +=
                    u64::from(!has_matched && primary_key.is_empty() && version.is_none() && object.contains(':'));
            }
            (_, None) if !is_upsert => return Err("the value is null".into()),
            (Some(key), None) if !primary_key.is_empty() => {
                let names = Vec::from_iter(primary_key.iter().map(|at| &*columns[*at].name));
                let pushed = keys::as_object(key, &names).and_then(|object| self.fields.push(row, &object, context));
                pushed.map_err(|cause| format!("the key does not give the primary key: {cause}"))?;
            }
            (_, None) => self.fields.fill(row),
        }
        if let Some(missing) = primary_key.iter().find(|at| self.fields.builders[**at].is_last_null()) {
            return Err(format!("{}: the primary key has no value", columns[*missing].name));
        }
        let of = |at: usize| match value {
            Some(_) => self.fields.builders[at]
                .last_whole()
                .ok_or_else(|| format!("{}: the version has no value", columns[at].name)),
            None => Ok(i64::MIN),
        };
        version.map(of).transpose()
    }

    pub fn finish(mut self) -> Result<Decoded> {
        let mut unknown = Unknown::default();
        if self.unmatched > 0 {
            unknown.add(Unknown::ALL_FIELDS, self.unmatched);
        }
        let mut arrays = self.fields.finish("", &mut unknown).map_err(unexpected)?;
        arrays.extend::<[ArrayRef; 6]>([
            Arc::new(Int32Array::from_value(self.partition as i32, self.offsets.len())),
            Arc::new(Int64Array::from(tight(self.offsets))),
            Arc::new(TimestampMillisecondArray::from(tight(self.timestamps)).with_timezone("UTC")),
            Arc::new(self.keys.finish()),
            Arc::new(BooleanArray::from(self.deleted)),
            Arc::new(Int64Array::from(tight(self.versions))),
        ]);
        arrays.truncate(self.schema.arrow.fields().len());
        let batch = RecordBatch::try_new(self.schema.arrow.clone(), arrays).map_err(unexpected)?;
        Ok(Decoded { batch, rejects: self.rejects, unknown })
    }
}
