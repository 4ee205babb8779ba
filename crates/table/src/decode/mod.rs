//! Turns records into rows. The same records and schema always give the same rows and the same rejects.

mod builders;
pub mod cells;
mod infer;
pub mod json;
mod members;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::*;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use weirgate_api::CSV_HEADER;
use weirgate_api::text::cut;
use weirgate_record::{Body, RecordRef};

use self::builders::{Context, Fields, tight};
use self::cells::Csv;
pub use self::infer::Sample;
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
    pub fn add(&mut self, name: &str, count: u64) {
        let name = Some(cut(name, 100))
            .filter(|name| self.0.len() < UNKNOWN_NAMES || self.0.contains_key(*name))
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
}

fn csv_of(record: RecordRef<'_>) -> Option<Csv> {
    let (_, delimiter) = record.body.headers().find(|(name, _)| *name == CSV_HEADER.as_bytes())?;
    Some(Csv { delimiter: *delimiter?.first()? })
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
        }
    }

    pub fn push(&mut self, record: RecordRef<'_>) {
        let RecordRef { offset, timestamp, body } = record;
        if let Err(reason) = self.push_row(offset, timestamp, body.key(), body.value(), csv_of(record)) {
            self.rejects.push(Reject { offset, timestamp, body: Bytes::copy_from_slice(body.0), reason });
        }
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
        let (row, mut context) = (self.offsets.len(), Context { csv, item_cells: 0 });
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
        context: &mut Context,
    ) -> Result<Option<i64>, String> {
        let Schema { is_upsert, primary_key, version, columns, .. } = self.schema;
        match (key, value) {
            (None, _) if *is_upsert && (primary_key.is_empty() || value.is_none()) => {
                return Err("it has no key, which an upsert table needs".into());
            }
            (_, Some(value)) => self.fields.push(row, json::object_in(value)?, context)?,
            (_, None) if !is_upsert => return Err("the value is null".into()),
            (Some(key), None) if !primary_key.is_empty() => {
                let pushed = self.key_as_object(key).and_then(|object| self.fields.push(row, &object, context));
                pushed.map_err(|cause| format!("the key does not give the primary key: {cause}"))?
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

    /// A key is a JSON object, one value, or several as `produce --key-field` joins them.
    fn key_as_object(&self, key: &[u8]) -> Result<String, String> {
        let (text, columns) = (str::from_utf8(key).map_err(|_| "it is not UTF-8 text")?, &self.schema.primary_key);
        let names = columns.iter().map(|at| &self.schema.columns[*at].name);
        if let Ok(serde_json::Value::Object(members)) = serde_json::from_str(text)
            && names.clone().all(|name| members.contains_key(name))
        {
            return Ok(text.into());
        }
        let row = match columns.len() {
            1 => Some(csv::StringRecord::from(vec![text])),
            _ => csv::ReaderBuilder::new().has_headers(false).from_reader(key).records().next().and_then(Result::ok),
        };
        let wanted = || {
            format!(
                "it must have the values of {}, with commas between",
                names.clone().cloned().collect::<Vec<_>>().join(" and ")
            )
        };
        let row = row.filter(|row| row.len() == columns.len()).ok_or_else(wanted)?;
        Ok(serde_json::Value::Object(names.cloned().zip(row.iter().map(Into::into)).collect()).to_string())
    }

    pub fn finish(mut self) -> Result<Decoded> {
        let mut unknown = Unknown::default();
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
