//! Defines the format of records. They are stored and read in chunks, so start at [`Chunk`].
//!
//! A chunk is an uncompressed Kafka record batch, version 2. Integers are big-endian.
//!
//! ```text
//!  at  size
//!   0     8  offset of the first record
//!   8     4  bytes that follow this field
//!  12     4  leader epoch: 0, or in a file 1 if the chunk shared a sync with the one before
//!  16     1  magic: 2
//!  17     4  CRC-32C of all that follows this field
//!  21     2  attributes: 0
//!  23     4  last offset, less the first
//!  27     8  timestamp of the first record, in ms
//!  35     8  greatest timestamp
//!  43    14  producer id, epoch and sequence: all bits set, for none
//!  57     4  number of records
//!  61        records
//!
//! record:  length | attributes (1 byte) | timestamp delta | offset delta | body
//! body:    key length | key | value length | value | header count | headers
//! header:  name length | name | value length | value
//! ```
//! Lengths, counts and deltas in a record are varints. A length of -1 is null.

mod builder;
#[cfg(test)]
mod tests;
mod varint;

use bytes::Bytes;
use weirgate_ids::Offset;

pub use self::builder::ChunkBuilder;

/// Every chunk starts with this many bytes of fixed fields.
pub const HEADER_LEN: usize = 61;

// These are the byte positions of the header's fields, as drawn above.
const BASE_AT: usize = 0;
const LENGTH_AT: usize = 8;
const EPOCH_AT: usize = 12;
const MAGIC_AT: usize = 16;
const CRC_AT: usize = 17;
const CHECKED_FROM: usize = 21;
const LAST_DELTA_AT: usize = 23;
const FIRST_TIME_AT: usize = 27;
const MAX_TIME_AT: usize = 35;
const PRODUCER_AT: usize = 43;
const COUNT_AT: usize = 57;

/// Kafka calls the version of a batch's format its magic byte.
const MAGIC: u8 = 2;
/// A record's attributes take this many bytes. None of their bits is in use.
const RECORD_ATTRIBUTES_LEN: usize = 1;

/// No writer makes a larger chunk, so a larger length in a file is damage.
pub const MAX_CHUNK_BYTES: usize = 8 << 20;

/// A `Header` is a view of the fixed fields at the start of some bytes, which may or may not be an intact chunk.
#[derive(Clone, Copy)]
pub struct Header<'a>(&'a [u8; HEADER_LEN]);

impl<'a> Header<'a> {
    /// Views the start of `bytes` as a header, without checking any field. Returns `None` if `bytes` is too short.
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        bytes.first_chunk().map(Self)
    }

    /// Copies the `N` bytes that start at byte position `at`.
    fn field<const N: usize>(self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[at + index])
    }

    /// Returns the offset of the chunk's first record.
    pub fn base(self) -> Offset {
        u64::from_be_bytes(self.field(BASE_AT))
    }

    /// Returns the length of the whole chunk in bytes, or `None` if the header gives a length that no chunk can have.
    pub fn chunk_len(self) -> Option<usize> {
        let len = u32::from_be_bytes(self.field(LENGTH_AT)) as usize + EPOCH_AT;
        (HEADER_LEN..=MAX_CHUNK_BYTES).contains(&len).then_some(len)
    }

    /// Returns true if the chunk was the first of a write to a log file, so that it shared no sync with the one before.
    pub fn starts_write(self) -> bool {
        self.field(EPOCH_AT) == [0; 4]
    }

    /// Returns how many offsets the chunk covers, including gaps.
    pub fn span(self) -> u64 {
        u64::from(u32::from_be_bytes(self.field(LAST_DELTA_AT))) + 1
    }

    /// Returns how many records the chunk has.
    pub fn count(self) -> u64 {
        u32::from_be_bytes(self.field(COUNT_AT)).into()
    }

    pub fn max_timestamp(self) -> i64 {
        i64::from_be_bytes(self.field(MAX_TIME_AT))
    }

    /// Returns true if `chunk`, which must start with this header, matches the header's checksum.
    pub fn checksum_matches(self, chunk: &[u8]) -> bool {
        crc32c::crc32c(&chunk[CHECKED_FROM..]) == u32::from_be_bytes(self.field(CRC_AT))
    }

    /// Checks the chunk that `bytes` starts with, and returns its header and its length in bytes.
    ///
    /// Returns `None` if the chunk is cut short, or if its magic byte, length or checksum is wrong.
    pub fn of_intact_chunk(bytes: &'a [u8]) -> Option<(Self, usize)> {
        let header = Self::of(bytes).filter(|header| header.0[MAGIC_AT] == MAGIC)?;
        let chunk = bytes.get(..header.chunk_len()?)?;
        header.checksum_matches(chunk).then_some((header, chunk.len()))
    }
}

/// A chunk holds records that are stored and read together. A clone shares the bytes of the original.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk(Bytes);

impl Chunk {
    /// Wraps bytes that the caller has already checked with [`Header::of_intact_chunk`].
    pub fn checked(bytes: Bytes) -> Self {
        Self(bytes)
    }

    fn header(&self) -> Header<'_> {
        Header::of(&self.0).expect("a chunk is checked or built with a whole header")
    }

    /// Returns the offset of the first record.
    pub fn base(&self) -> Offset {
        self.header().base()
    }

    /// Returns the offset after the last record.
    pub fn end(&self) -> Offset {
        self.base() + self.span()
    }

    /// Returns how many offsets the chunk covers, including gaps.
    pub fn span(&self) -> u64 {
        self.header().span()
    }

    /// Returns true if some offset in `base..end` has no record.
    pub fn has_gaps(&self) -> bool {
        self.header().count() != self.header().span()
    }

    pub fn max_timestamp(&self) -> i64 {
        self.header().max_timestamp()
    }

    /// Returns the chunk's length in bytes, including its header.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    /// Appends this chunk to `out`, in the form in which it is stored with its first record at offset `base`.
    ///
    /// `starts_write` is stored in the leader epoch field, where [`Header::starts_write`] reads it. The checksum covers
    /// neither that field nor the offset, so it stays valid.
    pub fn write_at(&self, base: Offset, starts_write: bool, out: &mut Vec<u8>) {
        let leader_epoch: u32 = if starts_write { 0 } else { 1 };
        out.extend_from_slice(&base.to_be_bytes());
        out.extend_from_slice(&self.0[LENGTH_AT..EPOCH_AT]);
        out.extend_from_slice(&leader_epoch.to_be_bytes());
        out.extend_from_slice(&self.0[MAGIC_AT..]);
    }

    /// Returns a copy whose first record is at offset `base`. The copy shares no memory with this chunk.
    pub fn placed_at(&self, base: Offset) -> Self {
        let mut bytes = Vec::with_capacity(self.size());
        let starts_write = true;
        self.write_at(base, starts_write, &mut bytes);
        Self(bytes.into())
    }

    /// Iterates over the records in order. The iteration ends early at a record that cannot be decoded.
    #[inline]
    pub fn records(&self) -> impl Iterator<Item = RecordRef<'_>> {
        let base = self.base();
        let first_time = i64::from_be_bytes(self.header().field(FIRST_TIME_AT));
        let mut rest = &self.0[HEADER_LEN..];
        std::iter::from_fn(move || {
            let mut record = varint::take_bytes(&mut rest)?.get(RECORD_ATTRIBUTES_LEN..)?;
            let timestamp = first_time.wrapping_add(varint::take(&mut record)?);
            let offset = base.checked_add_signed(varint::take(&mut record)?)?;
            Some(RecordRef { offset, timestamp, body: Body(record) })
        })
    }
}

/// A `RecordRef` is one record, borrowed from its chunk.
#[derive(Clone, Copy, Debug)]
pub struct RecordRef<'a> {
    pub offset: Offset,
    /// The timestamp is in milliseconds since 1970.
    pub timestamp: i64,
    pub body: Body<'a>,
}

/// A body is a record's key, value and headers, still encoded. Each method decodes only as far as it must.
#[derive(Clone, Copy, Debug)]
pub struct Body<'a>(pub &'a [u8]);

impl<'a> Body<'a> {
    /// Returns the key, or `None` if it is null.
    #[inline]
    pub fn key(mut self) -> Option<&'a [u8]> {
        varint::take_bytes(&mut self.0)
    }

    /// Returns the value, or `None` if it is null.
    #[inline]
    pub fn value(mut self) -> Option<&'a [u8]> {
        let _key = varint::take_bytes(&mut self.0);
        varint::take_bytes(&mut self.0)
    }

    /// Iterates over the name and the value of each header. A null value is `None`.
    #[inline]
    pub fn headers(self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> {
        let mut rest = self.0;
        let _key = varint::take_bytes(&mut rest);
        let _value = varint::take_bytes(&mut rest);
        let _header_count = varint::take(&mut rest);
        std::iter::from_fn(move || {
            let name = varint::take_bytes(&mut rest)?;
            let value = varint::take_bytes(&mut rest);
            Some((name, value))
        })
    }
}
