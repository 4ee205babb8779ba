//! Keeps a message's list of records in its Protocol Buffers encoding.
//!
//! On both sides of a call, building a struct for each record would cost more than everything else that is done with
//! that record. So [`Records`] stores the encoded bytes, and a [`RecordView`] reads one record from them on demand.

mod view;
mod wire;
mod with_records;

use std::fmt;

use bytes::Buf;
use prost::DecodeError;
use prost::encoding::{WireType, decode_varint};

pub use self::view::RecordView;
use self::wire::{
    HEADER, HEADER_NAME, HEADER_VALUE, KEY, OFFSET, TIMESTAMP, VALUE, field_len, put_bytes, put_key_and_varint,
};
pub use self::with_records::WithRecords;
use crate::Record;

/// In a message, each record is preceded by a field key and a length, which typically take this much.
const TYPICAL_PREFIX_BYTES: usize = 3;
/// While a list is being decoded, a full buffer grows by up to this many times the size that it needs.
const DECODE_GROWTH_FACTOR: usize = 8;

/// A list of encoded records. It stands for a `repeated Record` field of the API.
#[derive(Clone, Default, PartialEq)]
pub struct Records {
    /// Valid `Record` messages, end to end, with no field key or length between them.
    encoded: Vec<u8>,
    /// There is one entry for each record, in order.
    entries: Vec<RecordIndexEntry>,
}

/// What a [`Records`] knows of one record without parsing it.
#[derive(Clone, Copy, PartialEq)]
struct RecordIndexEntry {
    /// The record's offset in its partition.
    offset: u64,
    /// The index in `Records::encoded` at which this record's message ends, and the next one starts.
    encoded_end: usize,
}

impl Records {
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Estimates how many bytes the records take in a message.
    pub fn bytes(&self) -> usize {
        self.encoded.len() + TYPICAL_PREFIX_BYTES * self.len()
    }

    /// Makes room for this many more bytes of encoded records.
    pub fn reserve(&mut self, bytes: usize) {
        self.encoded.reserve(bytes);
    }

    /// Returns the log offset of the record at `index`, without parsing that record.
    #[inline]
    pub fn offset(&self, index: usize) -> u64 {
        self.entries[index].offset
    }

    /// Returns the log offsets of the records at `indexes`, without parsing those records.
    #[inline]
    pub fn offsets(&self, indexes: std::ops::Range<usize>) -> impl Iterator<Item = u64> {
        self.entries[indexes].iter().map(|entry| entry.offset)
    }

    /// Returns the encoded `Record` message at `index`.
    #[inline]
    fn message(&self, index: usize) -> &[u8] {
        let start = if index == 0 { 0 } else { self.entries[index - 1].encoded_end };
        &self.encoded[start..self.entries[index].encoded_end]
    }

    /// Parses the record at `index`. Panics if `index` is out of range.
    #[inline]
    pub fn get(&self, index: usize) -> RecordView<'_> {
        // Only valid messages are stored, so the default is never used.
        RecordView::parse(self.message(index)).unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = RecordView<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// Appends a record that is given as borrowed parts. Each header is a name and a value.
    #[inline]
    pub fn push<'a>(
        &mut self,
        (offset, timestamp): (u64, Option<i64>),
        [key, value]: [Option<&[u8]>; 2],
        headers: impl Iterator<Item = (impl AsRef<str>, Option<&'a [u8]>)>,
    ) {
        let out = &mut self.encoded;
        // Protocol Buffers leaves out a field that has its default value.
        if offset > 0 {
            put_key_and_varint(out, OFFSET, WireType::Varint, offset);
        }
        if let Some(timestamp) = timestamp {
            put_key_and_varint(out, TIMESTAMP, WireType::Varint, timestamp as u64);
        }
        put_bytes(out, KEY, key);
        put_bytes(out, VALUE, value);
        for (name, value) in headers {
            let name = name.as_ref().as_bytes();
            let header_len = field_len(name.len()) + value.map_or(0, |value| field_len(value.len()));
            put_key_and_varint(out, HEADER, WireType::LengthDelimited, header_len as u64);
            put_bytes(out, HEADER_NAME, Some(name));
            put_bytes(out, HEADER_VALUE, value);
        }
        self.entries.push(RecordIndexEntry { offset, encoded_end: out.len() });
    }

    /// Appends a copy of `record`.
    #[inline]
    pub fn add(&mut self, record: &Record) {
        let key_and_value = [record.key.as_deref(), record.value.as_deref()];
        self.push((record.offset, record.timestamp), key_and_value, record.header_views());
    }

    /// Takes one length-prefixed `Record` from `input`, checks that it is valid, and appends it.
    #[inline]
    fn push_from_wire(&mut self, input: &mut impl Buf) -> Result<(), DecodeError> {
        let stated_len = decode_varint(input)?;
        let len = usize::try_from(stated_len).ok().filter(|len| *len <= input.remaining()).ok_or_else(malformed)?;
        let start = self.encoded.len();
        if self.encoded.capacity() - start < len {
            // The rest of the input may belong to other lists, so its length is only an upper bound for this one.
            // Growing in large steps keeps the copying small.
            self.encoded.reserve_exact(input.remaining().min(DECODE_GROWTH_FACTOR * (start + len)));
        }
        // Messages are decoded from one contiguous buffer, so the first chunk holds the whole record.
        let message = input.chunk().get(..len).ok_or_else(malformed)?;
        let offset = RecordView::parse(message).ok_or_else(malformed)?.offset;
        self.encoded.extend_from_slice(message);
        input.advance(len);
        self.entries.push(RecordIndexEntry { offset, encoded_end: self.encoded.len() });
        Ok(())
    }
}

/// Returns the error for a malformed record. `DecodeError::new` is deprecated, so this has prost make its own error
/// for input that ends too soon.
#[cold]
fn malformed() -> DecodeError {
    decode_varint(&mut &[][..]).expect_err("nothing is no number")
}

impl<'a> FromIterator<&'a Record> for Records {
    fn from_iter<T: IntoIterator<Item = &'a Record>>(given: T) -> Self {
        let mut records = Self::default();
        for record in given {
            records.add(record);
        }
        records
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
