use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bytes::Bytes;
use weirgate_api::json::{self, BytesAs};
use weirgate_api::{self as api, NO_KEY_ID, Note, RecordView, Records};

/// Records that arrived together. All but the first three fields are for grants alone.
#[derive(Debug, Default)]
pub struct Batch {
    pub stream: Arc<str>,
    pub partition: u32,
    pub records: Records,
    pub seat: u64,
    /// Numbers the grants that a reader has had.
    pub number: u64,
    pub key_ids: Vec<u64>,
    /// By index.
    pub notes: Vec<Note>,
    /// The byte credit that each record used.
    pub record_cost: i64,
    pub permission: Arc<Permission>,
    /// Its records wait as if none had a lower offset than this.
    pub least_rank: u64,
}

/// This is what a seat may still do. Its grants share it, so that handlers can look without a lock.
#[derive(Debug, Default)]
pub struct Permission {
    /// When work under the seat's lease must stop, on the reader's clock.
    pub deadline: AtomicU64,
    /// No record may start of the grants up to this number.
    pub withdrawn_to: AtomicU64,
}

impl Batch {
    pub fn note(&self, index: usize) -> Option<&Note> {
        self.notes.binary_search_by_key(&index, |note| note.index as usize).ok().map(|at| &self.notes[at])
    }

    #[inline]
    pub fn ends_run(&self, index: usize) -> bool {
        self.key_ids[index] == NO_KEY_ID || self.key_ids.get(index + 1) != Some(&self.key_ids[index])
    }

    /// The index after the run that `index` is in.
    pub fn run_end(&self, index: usize) -> usize {
        (index..self.records.len()).find(|index| self.ends_run(*index)).map_or(self.records.len(), |last| last + 1)
    }
}

/// A record that was read. Cloning it copies none of its bytes.
#[derive(Clone)]
pub struct Record {
    pub(crate) batch: Arc<Batch>,
    pub(crate) index: usize,
}

impl Record {
    fn stored(&self) -> RecordView<'_> {
        self.batch.records.get(self.index)
    }

    /// The stream that it is in.
    pub fn stream(&self) -> &str {
        &self.batch.stream
    }

    /// The partition that it is in.
    pub fn partition(&self) -> u32 {
        self.batch.partition
    }

    /// Its place in its partition.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.batch.records.offset(self.index)
    }

    /// Milliseconds since 1970.
    pub fn timestamp(&self) -> i64 {
        self.stored().timestamp.unwrap_or(0)
    }

    /// `None` is no key, which differs from an empty one.
    pub fn key(&self) -> Option<&[u8]> {
        self.stored().key
    }

    /// `None` is a null value, which differs from an empty one.
    pub fn value(&self) -> Option<&[u8]> {
        self.stored().value
    }

    /// Names and values, in the order written. A name may repeat.
    pub fn headers(&self) -> impl Iterator<Item = (&str, Option<&[u8]>)> {
        self.stored().headers()
    }

    /// Whether it was a dead letter and has been redriven. Later records of its key may then have run before it.
    pub fn is_redriven(&self) -> bool {
        self.batch.note(self.index).is_some_and(|note| note.redriven)
    }

    /// It differs for each time that a record is redriven, and is otherwise 0.
    #[doc(hidden)]
    pub fn redrive_id(&self) -> u64 {
        self.batch.note(self.index).map_or(0, |note| note.redrive_id)
    }

    /// Which attempt this is in its group, from 1. It also counts those in an outage, which are free.
    pub fn attempt(&self) -> u32 {
        self.batch.note(self.index).map_or(1, |note| note.attempt)
    }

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

/// A record to write. The default has no key and a null value.
#[derive(Clone, Debug, Default)]
pub struct NewRecord(pub(crate) api::Record);

impl NewRecord {
    /// A record with this value.
    pub fn new(value: impl Into<Bytes>) -> Self {
        Self(api::Record { value: Some(value.into()), ..api::Record::default() })
    }

    /// Records with one key go to one partition, and run in order.
    pub fn key(mut self, key: impl Into<Bytes>) -> Self {
        self.0.key = Some(key.into());
        self
    }

    /// Adds a header after those that it has.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.0.headers.push(api::Header { name: name.into(), value: Some(value.into()) });
        self
    }

    /// Adds a header whose value is null, which differs from empty.
    pub fn null_header(mut self, name: impl Into<String>) -> Self {
        self.0.headers.push(api::Header { name: name.into(), value: None });
        self
    }

    /// Milliseconds since 1970. The default is the time when the server takes it.
    pub fn timestamp(mut self, millis: i64) -> Self {
        self.0.timestamp = Some(millis);
        self
    }
}
