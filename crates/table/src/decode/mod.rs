//! Turns records into rows. The same records and schema always give the same rows and the same rejects.
//!
//! `opening` takes off a record's frames and envelope, and `row_builder` adds what is left to the `builders`. If the
//! record does not fit, `evolve` works out whether other columns would take it.

pub mod builders;
mod convert;
pub mod csv;
mod evolve;
mod hints;
mod infer;
pub mod keys;
pub mod omissions;
pub mod opening;
pub mod row_builder;
mod survey;
#[cfg(test)]
mod tests;
mod unknown;

use arrow::array::RecordBatch;
use bytes::Bytes;
use weirgate_api::json::make_valid;
use weirgate_formats::{Envelope, Failure, SchemaHeaders, SchemaId, Value, json};
use weirgate_record::{Body, RecordRef};

use self::builders::{Dialect, RecordContext};
use self::evolve::{Evolution, OnConflict};
use self::omissions::{Need, Omission};
use self::opening::{Content, Opened, Opener};
pub use self::opening::{KeyForm, Source};
use self::row_builder::{Position, RowBuilder};
pub use self::survey::{Survey, SurveyRequest, survey};
pub use self::unknown::UnknownFields;
use crate::Result;
use crate::schema::{Column, Schema};

/// The usual number of rows in a full batch.
pub const BATCH_ROWS: usize = 8192;
/// This names no time to start again from, since changes on both sides of a truncate can have the same timestamp.
const REFUSED_TRUNCATE: &str = "the source table was truncated, which only an upsert table of one partition can \
                                follow; make the table again, from a new snapshot in a new topic";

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
    /// In an upsert table, this is the row's key if that had to be decoded, so that reading it again needs no schema.
    /// It is the JSON of the primary key if there is one, and otherwise the text of `_key`.
    #[prost(string, optional, tag = "5")]
    pub decoded_key: Option<String>,
}

impl Reject {
    fn of(record: RecordRef<'_>, reason: String) -> Self {
        let RecordRef { offset, timestamp, body } = record;
        Self { offset, timestamp, body: Bytes::copy_from_slice(body.0), reason, decoded_key: None }
    }

    /// Returns the record as it was in the log.
    pub fn record(&self) -> RecordRef<'_> {
        RecordRef { offset: self.offset, timestamp: self.timestamp, body: Body(&self.body) }
    }
}

/// Says what must be done before a record can become a row or a reject.
#[derive(Debug)]
pub enum Obstacle {
    /// This schema must be added to the known ones.
    NeedsSchema(SchemaId),
    /// The table must be given these columns. Every replica must make the same rows, so they are committed first.
    NeedsColumns(Vec<Column>),
}

/// The output of a [`Decoder`].
pub struct Decoded {
    pub batch: RecordBatch,
    pub rejects: Vec<Reject>,
    pub unknown_fields: UnknownFields,
    /// The rows that still lack values which their records left out, in order.
    pub omissions: Vec<Omission>,
    /// The offsets of the rejects that are truncates. The table would be wrong if it read past one.
    pub refused_truncates: Vec<u64>,
}

/// Decodes records of one partition into one batch of rows, and keeps those that do not fit as rejects.
pub struct Decoder<'a> {
    opener: Opener,
    output: Output<'a>,
}

/// The part of a [`Decoder`] that takes opened records.
struct Output<'a> {
    schema: &'a Schema,
    dialect: Dialect,
    envelope: Envelope,
    follows_truncates: bool,
    rows: RowBuilder<'a>,
    rejects: Vec<Reject>,
    omissions: Vec<Omission>,
    refused_truncates: Vec<u64>,
    /// The ids of the writers' records whose types the columns are known to follow already.
    followed_records: Vec<u64>,
}

impl<'a> Decoder<'a> {
    pub fn new(schema: &'a Schema, source: &Source, partition: u32) -> Self {
        let output = Output {
            schema,
            dialect: source.dialect(),
            envelope: source.envelope(),
            follows_truncates: false,
            rows: RowBuilder::new(schema, partition),
            rejects: Vec::new(),
            omissions: Vec::new(),
            refused_truncates: Vec::new(),
            followed_records: Vec::new(),
        };
        Self { opener: Opener::new(source, schema.is_upsert), output }
    }

    /// Makes a truncate a row that deletes all those before it. That is right only if the table has one partition,
    /// since the truncate comes in just one.
    pub fn follow_truncates(&mut self) {
        self.output.follows_truncates = self.output.schema.follows_changes;
    }

    /// Adds a record as a row if it fits, and as a reject if it does not. After an error, the decoder may only be
    /// dropped.
    #[inline]
    pub fn push(&mut self, record: RecordRef<'_>) -> Result<(), Obstacle> {
        let reason = match self.opener.open(record) {
            Ok(opened) => return self.output.push(record, opened),
            Err(Failure::NeedsSchema(id)) => return Err(Obstacle::NeedsSchema(id)),
            Err(Failure::Invalid(reason)) => reason,
        };
        let header = SchemaHeaders::of(record.body).key;
        let key = record.body.key().and_then(|key| self.opener.open_key(key, header).ok());
        let reject = self.output.reject(record, &Opened::new(key, Content::Delete), reason);
        self.output.rejects.push(reject);
        Ok(())
    }

    pub fn finish(self) -> Result<Decoded> {
        let Output { rows, rejects, omissions, refused_truncates, .. } = self.output;
        let (batch, unknown_fields) = rows.finish()?;
        Ok(Decoded { batch, rejects, unknown_fields, omissions, refused_truncates })
    }
}

impl<'a> Output<'a> {
    #[inline]
    fn push(&mut self, record: RecordRef<'_>, opened: Opened<'_>) -> Result<(), Obstacle> {
        if self.schema.rules.evolves
            && let Content::Row(decoded) = &opened.content
        {
            self.follow_writer(decoded)?;
        }
        if self.envelope == Envelope::None {
            return self.push_row(record, &opened).map(|_is_row| ());
        }

        let mut buffer = String::new();
        let mut opened = opened;
        let need = omissions::take_out(self.schema, &self.rows.user_columns, &mut opened, &mut buffer);
        match (&opened.content, &need) {
            // This tombstone follows the delete from a table that has no key, and says nothing more.
            (Content::Delete, _) if opened.key.is_none() && opened.operation.is_none() => return Ok(()),
            (Content::Truncate, _) if !self.follows_truncates => {
                self.rejects.push(Reject::of(record, REFUSED_TRUNCATE.into()));
                self.refused_truncates.push(record.offset);
                return Ok(());
            }
            (_, Some(Need::Unchanged { columns, .. }))
                if !self.schema.is_upsert
                    && let Some(column) = columns.first() =>
            {
                let reason = omissions::explain_unavailable(&self.schema.columns[*column].name);
                self.rejects.push(Reject::of(record, reason));
                return Ok(());
            }
            _ => {}
        }
        let row = self.rows.len();
        let is_row = self.push_row(record, &opened)?;
        if is_row
            && self.schema.follows_changes
            && let Some(need) = need
        {
            self.omissions.push(Omission { row, need, record: self.reject(record, &opened, String::new()) });
        }
        Ok(())
    }

    fn context_for(&self, opened: &Opened<'_>) -> RecordContext<'a> {
        RecordContext { csv: opened.csv, ..RecordContext::new(&self.schema.rules.nulls, self.dialect) }
    }

    /// Adds a record as a row and returns true, or as a reject and returns false.
    #[inline]
    fn push_row(&mut self, record: RecordRef<'_>, opened: &Opened<'_>) -> Result<bool, Obstacle> {
        let position = Position { offset: record.offset, timestamp: record.timestamp };
        let mut context = self.context_for(opened);
        let pushed = self.rows.push(position, opened, &mut context);
        if self.schema.rules.evolves
            && (pushed.is_err() || context.unknown_met > 0)
            && let Some(columns) = self.columns_that_fit(opened)
        {
            return Err(Obstacle::NeedsColumns(columns));
        }
        let Err(reason) = pushed else { return Ok(true) };
        self.rejects.push(self.reject(record, opened, reason));
        Ok(false)
    }

    /// Fails if the writer's schema has fields or types that the columns should take.
    #[inline]
    fn follow_writer(&mut self, decoded: &weirgate_formats::Decoded<'_>) -> Result<(), Obstacle> {
        let record_id = decoded.record().map(|record| record.id);
        let is_followed = record_id.is_some_and(|id| self.followed_records.contains(&id));
        if is_followed || matches!(decoded.value, Value::Untyped(_)) {
            return Ok(());
        }
        let schema = self.schema;
        let mut columns = schema.columns.clone();
        let mut evolution = Evolution::new(&columns, &RecordContext::new(&schema.rules.nulls, Dialect::Plain));
        evolution.follow_fields(&mut columns, &evolve::columns_of(decoded), 0, OnConflict::Keep);
        keep_key_types(schema, &mut columns);
        if columns != schema.columns && schema.with_columns(columns.clone()).is_ok() {
            return Err(Obstacle::NeedsColumns(columns));
        }
        self.followed_records.extend(record_id);
        Ok(())
    }

    /// Returns other columns that the whole record fits, if there are any. A record that would be rejected even so
    /// changes nothing.
    #[cold]
    fn columns_that_fit(&self, opened: &Opened<'_>) -> Option<Vec<Column>> {
        let mut context = self.context_for(opened);
        let mut columns = self.schema.columns.clone();
        let mut evolution = Evolution::new(&columns, &context);
        match &opened.content {
            Content::Plain(value) => {
                let object = json::object_text(value).ok()?;
                evolution.fit_row(&mut columns, &Value::Untyped(make_valid(object).as_deref().unwrap_or(object)));
            }
            Content::Row(decoded) => evolution.fit_row(&mut columns, &decoded.value),
            // The key of a row that the table never had may need a wider column too.
            Content::Delete => {
                let names = Vec::from_iter(self.schema.key_names());
                let object = keys::as_object(&opened.key.as_ref()?.readable(), &names).ok()?;
                evolution.fit_row(&mut columns, &Value::Untyped(&object));
            }
            Content::Truncate => return None,
        }
        if columns == self.schema.columns {
            return None;
        }
        let schema = self.schema.with_columns(columns).ok()?;
        RowBuilder::new(&schema, 0).push(Position::default(), opened, &mut context).ok()?;
        Some(schema.columns)
    }

    fn reject(&self, record: RecordRef<'_>, opened: &Opened<'_>, reason: String) -> Reject {
        let decoded_key = if self.schema.is_upsert { decoded_key_of(self.schema, opened) } else { None };
        Reject { decoded_key, ..Reject::of(record, reason) }
    }
}

/// Undoes each change to a column of the primary key, or of the version, that would leave it unfit for that.
fn keep_key_types(schema: &Schema, columns: &mut [Column]) {
    for index in schema.primary_key.iter().copied().chain(schema.version_column) {
        let mut only_this_change = schema.columns.clone();
        only_this_change[index] = columns[index].clone();
        if columns[index] != schema.columns[index] && schema.with_columns(only_this_change).is_err() {
            columns[index] = schema.columns[index].clone();
        }
    }
}

/// Works out [`Reject::decoded_key`].
fn decoded_key_of(schema: &Schema, opened: &Opened<'_>) -> Option<String> {
    let key = opened.key.as_ref().filter(|key| key.decoded.is_some());
    if schema.primary_key.is_empty() {
        return Some(key?.text(&mut Vec::new()).into());
    }
    if let Content::Row(row) = &opened.content {
        let json_of = |name: &str| row.value.field(name).filter(|value| !value.is_null()).map(|value| value.to_json());
        if let Some(values) = schema.key_names().map(json_of).collect::<Option<Vec<_>>>() {
            return Some(keys::object_of(&Vec::from_iter(schema.key_names()), values.iter().map(String::as_str)));
        }
    }
    key?.decoded.as_ref().map(Value::to_json)
}

/// Returns the columns that all of `records` need, starting from those of `schema`. It stops early at a record whose
/// writer's schema is not known.
pub fn columns_for(mut schema: Schema, source: &Source, mut records: &[RecordRef<'_>]) -> Result<Vec<Column>> {
    loop {
        let batch = &records[..records.len().min(schema.max_batch_rows())];
        let mut decoder = Decoder::new(&schema, source, 0);
        let stop = batch.iter().enumerate().find_map(|(index, record)| Some((index, decoder.push(*record).err()?)));
        match stop {
            Some((index, Obstacle::NeedsColumns(columns))) => {
                schema = schema.with_columns(columns)?;
                records = &records[index..];
            }
            None if batch.len() < records.len() => records = &records[batch.len()..],
            _ => return Ok(schema.columns),
        }
    }
}
