//! Defines the [`Record`] that is read and the [`NewRecord`] that is written.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bytes::Bytes;
use weirgate_api::DecodeError;
use weirgate_api::json::{self, BytesAs};
use weirgate_api::{self as api, NO_KEY_ID, Note, RecordView, Records};
use weirgate_ids::{Offset, SeatId};

/// The records of one partition that arrived in one message. Each [`Record`] is an index into a shared batch.
///
/// A subscription sets only the first four fields. The other fields describe a group's grant.
#[derive(Debug, Default)]
pub struct RecordBatch {
    pub stream: Arc<str>,
    pub partition: u32,
    pub records: Records,
    /// Says why some values could not be decoded, in the order of their records.
    pub decode_errors: Vec<DecodeError>,
    /// If this is not empty, it has each record's key as a person would type it.
    pub key_texts: Vec<String>,
    /// The seat that the records were granted to.
    pub seat: SeatId,
    /// The grant's number among all that the reader has received, counted from 1.
    pub grant_number: u64,
    /// For each record, the id of its key. Neighbouring records with the same id are a run, unless that is `NO_KEY_ID`.
    pub key_ids: Vec<u64>,
    /// The notes on those records that are not simply on their first attempt, sorted by the record's index.
    pub notes: Vec<Note>,
    /// The byte credit that the grant used, divided evenly among its records.
    pub credit_bytes_per_record: i64,
    pub permission: Arc<SeatPermission>,
    /// The records wait in the inbox as if none of them had a lower offset than this. It keeps retried records from
    /// going before the untried records that arrived earlier.
    pub min_rank: Offset,
}

/// Says which of a seat's records may still run. The seat's grants share it, so handlers can read it without a lock.
#[derive(Debug, Default)]
pub struct SeatPermission {
    /// The time on the reader's clock at which work under the seat's lease must stop.
    pub deadline_ms: AtomicU64,
    /// No more records may start of the grants up to and including the one with this number.
    pub last_withdrawn_grant: AtomicU64,
}

impl RecordBatch {
    /// Returns the note on the record at `index`, if it has one.
    pub fn note(&self, index: usize) -> Option<&Note> {
        let position = self.notes.binary_search_by_key(&index, |note| note.index as usize).ok()?;
        Some(&self.notes[position])
    }

    /// Returns true if the record at `index` is the last of its run. A record that is in no order is a run by itself.
    #[inline]
    pub fn ends_run(&self, index: usize) -> bool {
        self.key_ids[index] == NO_KEY_ID || self.key_ids.get(index + 1) != Some(&self.key_ids[index])
    }

    /// Returns the index that follows the last record of the run which `index` is in.
    pub fn run_end(&self, index: usize) -> usize {
        (index..self.records.len()).find(|index| self.ends_run(*index)).map_or(self.records.len(), |last| last + 1)
    }
}

/// A record that was read from a stream, by a [`Group`](crate::Group) or a [`Subscription`](crate::Subscription).
///
/// Cloning a `Record` is cheap, and copies none of its bytes. It shares its memory with the records that arrived in the
/// same message, so keeping one of them keeps them all in memory.
///
/// To write a record, build a [`NewRecord`].
#[derive(Clone)]
pub struct Record {
    pub(crate) batch: Arc<RecordBatch>,
    pub(crate) index: usize,
}

impl Record {
    /// Decodes the record's fields from the batch, without copying them.
    fn stored(&self) -> RecordView<'_> {
        self.batch.records.get(self.index)
    }

    /// Returns the name of the stream that the record is in.
    pub fn stream(&self) -> &str {
        &self.batch.stream
    }

    /// Returns the number of the partition that the record is in, counted from 0.
    pub fn partition(&self) -> u32 {
        self.batch.partition
    }

    /// Returns the record's position in its partition.
    ///
    /// Offsets rise within a partition, but may have gaps, as they do in a compacted Kafka topic.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.batch.records.offset(self.index)
    }

    /// Returns the record's timestamp, in milliseconds since the Unix epoch.
    pub fn timestamp(&self) -> i64 {
        self.stored().timestamp.unwrap_or(0)
    }

    /// Returns the record's key, or `None` if it has no key. An empty key is not the same as no key.
    pub fn key(&self) -> Option<&[u8]> {
        self.stored().key
    }

    /// Returns the record's value, or `None` if the value is null (a tombstone). An empty value is not null.
    pub fn value(&self) -> Option<&[u8]> {
        self.stored().value
    }

    /// Returns the name and value of each header, in the order in which they were written.
    ///
    /// A name may appear more than once. A value is `None` if it is null.
    pub fn headers(&self) -> impl Iterator<Item = (&str, Option<&[u8]>)> {
        self.stored().headers()
    }

    /// Returns `true` if the record was a dead letter, and has been given back to its group to run again.
    ///
    /// Such a record is out of order: later records of its key may have run before it.
    pub fn is_redriven(&self) -> bool {
        self.batch.note(self.index).is_some_and(|note| note.redriven)
    }

    /// Returns the reason why the value could not be decoded, if decoding was asked for and has failed.
    #[doc(hidden)]
    pub fn decode_error(&self) -> Option<&str> {
        let errors = &self.batch.decode_errors;
        let position = errors.binary_search_by_key(&self.index, |error| error.index as usize).ok()?;
        Some(&errors[position].reason)
    }

    /// Returns the key as a person would type it, if the server has sent that.
    #[doc(hidden)]
    pub fn key_text(&self) -> Option<&str> {
        self.batch.key_texts.get(self.index).map(String::as_str)
    }

    /// Returns a number that differs for each time that the record is redriven, or 0 if it has not been redriven.
    #[doc(hidden)]
    pub fn redrive_id(&self) -> u64 {
        self.batch.note(self.index).map_or(0, |note| note.redrive_id)
    }

    /// Returns which attempt at the record this is in its group, counted from 1.
    ///
    /// The count includes attempts that failed during an outage, when many records were failing and none succeeded.
    /// Those do not count against the group's [limit](crate::Group::attempts), so the number can exceed that limit. For
    /// a record from a subscription it is always 1.
    pub fn attempt(&self) -> u32 {
        self.batch.note(self.index).map_or(1, |note| note.attempt)
    }

    /// Appends the record's fields to `out` as JSON, without the braces around them.
    #[doc(hidden)]
    pub fn write_json_fields(&self, out: &mut Vec<u8>, style: BytesAs) {
        json::write_record_fields(out, self.stream(), self.partition(), self.stored(), style);
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{:?}", self.stream(), self.partition(), self.stored())
    }
}

/// A record to write with [`Client::produce`](crate::Client::produce).
///
/// Start with [`NewRecord::new`], and chain the other methods to add a key, headers or a timestamp. For a record whose
/// value is null (a tombstone), start with [`NewRecord::default`].
#[derive(Clone, Debug, Default)]
pub struct NewRecord(pub(crate) api::Record);

impl NewRecord {
    /// Creates a record that has this value, no key and no headers.
    pub fn new(value: impl Into<Bytes>) -> Self {
        Self(api::Record { value: Some(value.into()), ..api::Record::default() })
    }

    /// Sets the record's key.
    ///
    /// Records with the same key go to the same partition, and by default a group runs them in order.
    pub fn key(mut self, key: impl Into<Bytes>) -> Self {
        self.0.key = Some(key.into());
        self
    }

    /// Appends a header. It does not replace an earlier header of the same name.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.0.headers.push(api::Header { name: name.into(), value: Some(value.into()) });
        self
    }

    /// Appends a header whose value is null, which is not the same as an empty value.
    pub fn null_header(mut self, name: impl Into<String>) -> Self {
        self.0.headers.push(api::Header { name: name.into(), value: None });
        self
    }

    /// Sets the record's timestamp, in milliseconds since the Unix epoch.
    ///
    /// The default is the time at which the server receives the record.
    pub fn timestamp(mut self, millis: i64) -> Self {
        self.0.timestamp = Some(millis);
        self
    }
}
