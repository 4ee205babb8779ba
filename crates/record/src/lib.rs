//! This crate is the format of records. They are stored and read in chunks: start at [`Chunk`].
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

mod varint;

use bytes::Bytes;

/// This is the length of the fixed fields that a chunk starts with.
pub const HEADER_LEN: usize = 61;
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
const MAGIC: u8 = 2;

/// No writer makes a larger chunk, so a larger length in a file is damage.
pub const MAX_CHUNK_BYTES: usize = 8 << 20;

/// A chunk is the least that can be read, so it is kept small.
const USUAL_CHUNK_BYTES: usize = 32 << 10;
/// For a record's lengths, time and offset.
const RECORD_ROOM: usize = 32;

/// The fixed fields at the start of what may be a chunk.
#[derive(Clone, Copy)]
pub struct Header<'a>(&'a [u8; HEADER_LEN]);

impl<'a> Header<'a> {
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        bytes.first_chunk().map(Self)
    }

    fn field<const N: usize>(self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[at + index])
    }

    pub fn base(self) -> u64 {
        u64::from_be_bytes(self.field(0))
    }

    /// The whole chunk's length, if a chunk can be that long.
    pub fn chunk_len(self) -> Option<usize> {
        let len = u32::from_be_bytes(self.field(LENGTH_AT)) as usize + EPOCH_AT;
        (HEADER_LEN..=MAX_CHUNK_BYTES).contains(&len).then_some(len)
    }

    pub fn starts_write(self) -> bool {
        self.field(EPOCH_AT) == [0; 4]
    }

    pub fn span(self) -> u64 {
        u64::from(u32::from_be_bytes(self.field(LAST_DELTA_AT))) + 1
    }

    pub fn count(self) -> u64 {
        u32::from_be_bytes(self.field(COUNT_AT)).into()
    }

    pub fn max_timestamp(self) -> i64 {
        i64::from_be_bytes(self.field(MAX_TIME_AT))
    }

    /// Whether `chunk`, which starts with this header, matches its checksum.
    pub fn checksum_matches(self, chunk: &[u8]) -> bool {
        crc32c::crc32c(&chunk[CHECKED_FROM..]) == u32::from_be_bytes(self.field(CRC_AT))
    }

    /// The header and length of the whole, sound chunk that `bytes` starts with.
    pub fn sound(bytes: &'a [u8]) -> Option<(Self, usize)> {
        let header = Self::of(bytes).filter(|header| header.0[MAGIC_AT] == MAGIC)?;
        let chunk = bytes.get(..header.chunk_len()?)?;
        header.checksum_matches(chunk).then_some((header, chunk.len()))
    }
}

/// Records that are stored and read together. Cloning shares the bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk(Bytes);

impl Chunk {
    /// `bytes` must have passed [`Header::sound`].
    pub fn checked(bytes: Bytes) -> Self {
        Self(bytes)
    }

    fn header(&self) -> Header<'_> {
        Header::of(&self.0).expect("a chunk is checked or built with a whole header")
    }

    pub fn base(&self) -> u64 {
        self.header().base()
    }

    /// The offset after the last record.
    pub fn end(&self) -> u64 {
        self.base() + self.span()
    }

    /// How many offsets it covers.
    pub fn span(&self) -> u64 {
        self.header().span()
    }

    /// Whether some offset in `base..end` has no record.
    pub fn has_gaps(&self) -> bool {
        self.header().count() != self.header().span()
    }

    pub fn max_timestamp(&self) -> i64 {
        self.header().max_timestamp()
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    /// Appends this chunk to `out` as it is stored at offset `base`.
    pub fn write_at(&self, base: u64, starts_write: bool, out: &mut Vec<u8>) {
        out.extend_from_slice(&base.to_be_bytes());
        out.extend_from_slice(&self.0[LENGTH_AT..EPOCH_AT]);
        out.extend_from_slice(&u32::from(!starts_write).to_be_bytes());
        out.extend_from_slice(&self.0[MAGIC_AT..]);
    }

    /// A copy whose first record is at `base`.
    pub fn placed_at(&self, base: u64) -> Self {
        let mut bytes = Vec::with_capacity(self.size());
        self.write_at(base, true, &mut bytes);
        Self(bytes.into())
    }

    #[inline]
    pub fn records(&self) -> impl Iterator<Item = RecordRef<'_>> {
        let base = self.base();
        let first_time = i64::from_be_bytes(self.header().field(FIRST_TIME_AT));
        let mut rest = &self.0[HEADER_LEN..];
        std::iter::from_fn(move || {
            let mut record = varint::take_bytes(&mut rest)?.get(1..)?;
            let timestamp = first_time.wrapping_add(varint::take(&mut record)?);
            let offset = base.checked_add_signed(varint::take(&mut record)?)?;
            Some(RecordRef { offset, timestamp, body: Body(record) })
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RecordRef<'a> {
    pub offset: u64,
    pub timestamp: i64,
    pub body: Body<'a>,
}

/// A record's key, value and headers, still encoded.
#[derive(Clone, Copy, Debug)]
pub struct Body<'a>(pub &'a [u8]);

impl<'a> Body<'a> {
    #[inline]
    pub fn key(mut self) -> Option<&'a [u8]> {
        varint::take_bytes(&mut self.0)
    }

    #[inline]
    pub fn value(mut self) -> Option<&'a [u8]> {
        varint::take_bytes(&mut self.0);
        varint::take_bytes(&mut self.0)
    }

    #[inline]
    pub fn headers(self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> {
        let mut rest = self.0;
        varint::take_bytes(&mut rest);
        varint::take_bytes(&mut rest);
        varint::take(&mut rest);
        std::iter::from_fn(move || Some((varint::take_bytes(&mut rest)?, varint::take_bytes(&mut rest))))
    }
}

/// Builds a chunk whose offsets count from 0. The log places it when it is appended.
pub struct ChunkBuilder {
    bytes: Vec<u8>,
    count: u32,
    next_delta: u32,
    first_time: i64,
    max_time: i64,
}

impl Default for ChunkBuilder {
    fn default() -> Self {
        Self::with_capacity(HEADER_LEN)
    }
}

impl ChunkBuilder {
    /// For when it is likely to be filled.
    pub fn roomy() -> Self {
        Self::with_capacity(USUAL_CHUNK_BYTES)
    }

    /// Whether a record with so much content should go in another chunk.
    #[inline]
    pub fn is_full_for(&self, content: usize) -> bool {
        self.size() + content + RECORD_ROOM > USUAL_CHUNK_BYTES
    }

    pub fn with_capacity(size: usize) -> Self {
        let mut bytes = Vec::with_capacity(size);
        bytes.resize(HEADER_LEN, 0);
        Self { bytes, count: 0, next_delta: 0, first_time: 0, max_time: i64::MIN }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The next record is this far from the first.
    pub fn skip_to(&mut self, delta: u32) {
        self.next_delta = delta;
    }

    /// Leaves a gap of one offset, as compaction does.
    pub fn skip_offset(&mut self) {
        self.next_delta += 1;
    }

    pub fn push<'a>(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl IntoIterator<Item = (&'a [u8], Option<&'a [u8]>), IntoIter: Clone>,
    ) {
        if self.count == 0 {
            self.first_time = timestamp;
        }
        self.max_time = self.max_time.max(timestamp);
        let headers = headers.into_iter();
        let (header_count, header_bytes) = headers.clone().fold((0, 0), |(count, bytes), (name, value)| {
            (count + 1, bytes + varint::bytes_len(Some(name)) + varint::bytes_len(value))
        });
        let time_delta = timestamp.wrapping_sub(self.first_time);
        let len = 1
            + varint::len(time_delta)
            + varint::len(self.next_delta.into())
            + varint::bytes_len(key)
            + varint::bytes_len(value)
            + varint::len(header_count)
            + header_bytes;

        let out = &mut self.bytes;
        varint::put(out, len as i64);
        out.push(0);
        varint::put(out, time_delta);
        varint::put(out, self.next_delta.into());
        varint::put_bytes(out, key);
        varint::put_bytes(out, value);
        varint::put(out, header_count);
        for (name, value) in headers {
            varint::put_bytes(out, Some(name));
            varint::put_bytes(out, value);
        }
        self.count += 1;
        self.next_delta += 1;
    }

    /// The chunk, or `None` if nothing was pushed.
    pub fn finish(self) -> Option<Chunk> {
        self.finish_at(0)
    }

    /// Gives the chunk with its first record at offset `base`, or `None` if nothing was pushed.
    pub fn finish_at(mut self, base: u64) -> Option<Chunk> {
        if self.count == 0 {
            return None;
        }
        let length = (self.bytes.len() - EPOCH_AT) as u32;
        let mut set = |at: usize, field: &[u8]| self.bytes[at..at + field.len()].copy_from_slice(field);
        set(0, &base.to_be_bytes());
        set(LENGTH_AT, &length.to_be_bytes());
        set(MAGIC_AT, &[MAGIC]);
        set(LAST_DELTA_AT, &(self.next_delta - 1).to_be_bytes());
        set(FIRST_TIME_AT, &self.first_time.to_be_bytes());
        set(MAX_TIME_AT, &self.max_time.to_be_bytes());
        set(PRODUCER_AT, &[0xff; COUNT_AT - PRODUCER_AT]);
        set(COUNT_AT, &self.count.to_be_bytes());
        let crc = crc32c::crc32c(&self.bytes[CHECKED_FROM..]);
        self.bytes[CRC_AT..CHECKED_FROM].copy_from_slice(&crc.to_be_bytes());
        Some(Chunk(self.bytes.into()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn bytes_are_as_drawn() {
        let mut builder = ChunkBuilder::default();
        builder.push(1000, Some(b"k"), Some(b"v1"), [(&b"a"[..], None)]);
        builder.push(999, None, Some(b""), []);
        let chunk = builder.finish().unwrap().placed_at(7);
        #[rustfmt::skip]
        let expected: &[u8] = &[
            0, 0, 0, 0, 0, 0, 0, 7,  0, 0, 0, 69,  0, 0, 0, 0,  2,  0x48, 0xe8, 0x6a, 0x8b,  0, 0,  0, 0, 0, 1,
            0, 0, 0, 0, 0, 0, 3, 232,  0, 0, 0, 0, 0, 0, 3, 232,
            255, 255, 255, 255, 255, 255, 255, 255,  255, 255,  255, 255, 255, 255,  0, 0, 0, 2,
            24, 0, 0, 0,  2, b'k',  4, b'v', b'1',  2,  2, b'a', 1,
            12, 0, 1, 2,  1,  0,  0,
        ];
        assert_eq!(chunk.bytes(), expected);
    }

    type Field = Option<Vec<u8>>;

    fn field() -> impl Strategy<Value = Field> {
        proptest::option::of(proptest::collection::vec(any::<u8>(), 0..200))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn records_come_back_as_pushed(
            records in proptest::collection::vec(
                (any::<i64>(), field(), field(), proptest::collection::vec((".{0,9}", field()), 0..4)), 1..20)
        ) {
            let mut builder = ChunkBuilder::default();
            for (time, key, value, headers) in &records {
                let headers = headers.iter().map(|(name, value)| (name.as_bytes(), value.as_deref()));
                builder.push(*time, key.as_deref(), value.as_deref(), headers);
            }
            let chunk = builder.finish().unwrap();
            prop_assert!(Header::sound(chunk.bytes()).is_some());
            let own = |field: Option<&[u8]>| field.map(<[u8]>::to_vec);
            let back: Vec<_> = chunk.records().map(|RecordRef { timestamp, body, .. }| {
                let headers = body.headers()
                    .map(|(name, value)| (String::from_utf8(name.to_vec()).unwrap(), own(value)));
                (timestamp, own(body.key()), own(body.value()), headers.collect::<Vec<_>>())
            }).collect();
            prop_assert_eq!(back, records);
        }

        #[test]
        fn junk_records_never_panic(junk in proptest::collection::vec(any::<u8>(), HEADER_LEN..400)) {
            let size = junk.len();
            for record in Chunk::checked(junk.into()).records() {
                let parts = record.body.key().into_iter().chain(record.body.value());
                let names = record.body.headers().map(|(name, _)| name);
                prop_assert!(parts.chain(names).map(<[u8]>::len).sum::<usize>() < size);
            }
        }
    }
}
