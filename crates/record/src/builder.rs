//! Encodes records into a chunk.

use weirgate_ids::Offset;

use crate::{
    BASE_AT, CHECKED_FROM, COUNT_AT, CRC_AT, Chunk, EPOCH_AT, FIRST_TIME_AT, HEADER_LEN, LAST_DELTA_AT, LENGTH_AT,
    MAGIC, MAGIC_AT, MAX_TIME_AT, PRODUCER_AT, RECORD_ATTRIBUTES_LEN, varint,
};

/// A chunk counts as full at this size. Chunks are kept small, because a read cannot return less than a whole one.
const USUAL_CHUNK_BYTES: usize = 32 << 10;
/// A record is assumed to need this many bytes beyond its content, for its lengths, timestamp and offset.
const RECORD_OVERHEAD_BYTES: usize = 32;

/// Builds a chunk whose offsets count from 0. The log gives the chunk its real offsets when it is appended.
pub struct ChunkBuilder {
    /// The bytes start with room for the header, which is filled in when the chunk is finished.
    bytes: Vec<u8>,
    count: u32,
    /// The next record's offset will be this much greater than the chunk's first offset.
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
    /// Makes a builder that has memory for a full chunk. Use it when the chunk is likely to be filled.
    pub fn with_full_capacity() -> Self {
        Self::with_capacity(USUAL_CHUNK_BYTES)
    }

    /// Returns true if a record with `content_bytes` of content should go in another chunk.
    #[inline]
    pub fn is_full_for(&self, content_bytes: usize) -> bool {
        self.size() + content_bytes + RECORD_OVERHEAD_BYTES > USUAL_CHUNK_BYTES
    }

    pub fn with_capacity(capacity_bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(capacity_bytes);
        bytes.resize(HEADER_LEN, 0);
        Self { bytes, count: 0, next_delta: 0, first_time: 0, max_time: i64::MIN }
    }

    /// Returns the chunk's length so far in bytes, including its header.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Puts the next record `delta` offsets after the chunk's first offset. Any offsets that this skips are gaps.
    pub fn skip_to(&mut self, delta: u32) {
        self.next_delta = delta;
    }

    /// Leaves a gap of one offset, as compaction does.
    pub fn skip_offset(&mut self) {
        self.next_delta += 1;
    }

    /// Adds a record at the next offset. Each of `headers` is a name and a value, and `None` stands for null.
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
        let len = RECORD_ATTRIBUTES_LEN
            + varint::len(time_delta)
            + varint::len(self.next_delta.into())
            + varint::bytes_len(key)
            + varint::bytes_len(value)
            + varint::len(header_count)
            + header_bytes;

        let out = &mut self.bytes;
        varint::put(out, len as i64);
        out.push(0); // No attribute is set.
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

    /// Returns the chunk with its first record at offset 0, or `None` if nothing was pushed.
    pub fn finish(self) -> Option<Chunk> {
        self.finish_at(0)
    }

    /// Returns the chunk with its first record at offset `base`, or `None` if nothing was pushed.
    pub fn finish_at(mut self, base: Offset) -> Option<Chunk> {
        if self.count == 0 {
            return None;
        }
        let length = (self.bytes.len() - EPOCH_AT) as u32;
        let mut set = |at: usize, field: &[u8]| self.bytes[at..at + field.len()].copy_from_slice(field);
        set(BASE_AT, &base.to_be_bytes());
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
