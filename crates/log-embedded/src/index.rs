//! An index says where the chunks are in a prefix of a log file that has been synced. An index can always be rebuilt
//! from its log file, so it is never synced itself.
//!
//! ```text
//! size
//!    8  "WGIDX" 0, then the format version as 2 bytes
//!   24  a mark, for the first chunk and then for one about every 32 KiB
//!   24  a mark for the end of the prefix
//!    4  CRC-32C of all before it
//!
//! mark:  offset (8) | byte position (8) | greatest timestamp before it in the file (8)
//! ```
//! Integers are big-endian.

use std::fs;
use std::ops::Range;
use std::path::Path;

use bytes::{Buf, BufMut};
use weirgate_ids::Offset;

const MAGIC: &[u8; 8] = b"WGIDX\0\0\x01";
const MARK_LEN: usize = 24;
/// A chunk gets a mark if it starts at least this far after the previous mark.
const MARK_SPACING_BYTES: u64 = 32 << 10;

/// A mark is a boundary between chunks in a log file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// The chunk after the mark starts at this offset.
    pub offset: Offset,
    /// The mark is this many bytes from the start of the file.
    pub position: u64,
    /// No indexed record before the mark in this file has a greater timestamp.
    max_timestamp_before: i64,
}

/// A sparse index maps offsets and timestamps to byte positions in one log file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Index {
    /// The marks are in the order of the file. There is always at least one, for the first chunk.
    marks: Vec<Mark>,
    /// The indexed part of the file ends at this mark.
    pub end: Mark,
}

impl Index {
    /// Makes an empty index, for a file whose first chunk will have this offset and byte position.
    pub fn new(offset: Offset, position: u64) -> Self {
        let start = Mark { offset, position, max_timestamp_before: i64::MIN };
        Self { marks: vec![start], end: start }
    }

    /// Returns the file's first offset.
    pub fn base(&self) -> Offset {
        self.marks[0].offset
    }

    /// Extends the index by one chunk, or one damaged range, which covers `offset_count` offsets and takes `bytes`.
    pub fn push(&mut self, offset_count: u64, bytes: usize, max_timestamp: i64) {
        if self.marks.last().is_some_and(|last| self.end.position - last.position >= MARK_SPACING_BYTES) {
            self.marks.push(self.end);
        }
        self.end.offset += offset_count;
        self.end.position += bytes as u64;
        self.end.max_timestamp_before = self.end.max_timestamp_before.max(max_timestamp);
    }

    /// Moves the end forward to a later chunk, and leaves the chunks in between out of the index.
    pub fn skip_to(&mut self, offset: Offset, position: u64) {
        self.end = Mark { offset, position, ..self.end };
        self.marks.push(self.end);
    }

    /// Returns the first mark at or after the byte `position`, or the last mark if all are before it.
    pub fn mark_from(&self, position: u64) -> Mark {
        let marks_before = self.marks.partition_point(|mark| mark.position < position);
        self.marks[marks_before.min(self.marks.len() - 1)]
    }

    /// Returns the part of the file to read for `offset`: about `max_bytes` of whole chunks, from the last mark at or
    /// before that offset.
    pub fn span(&self, offset: Offset, max_bytes: usize) -> Range<Mark> {
        let after = self.marks.partition_point(|mark| mark.offset <= offset).max(1);
        let start = self.marks[after - 1];
        let later = &self.marks[after..];
        let first_far_enough = later.partition_point(|mark| mark.position - start.position < max_bytes as u64);
        let end = later.get(first_far_enough).copied().unwrap_or(self.end);
        start..end
    }

    /// Returns an offset at or shortly before the first record whose timestamp is at least `timestamp`, or `None` if
    /// the file has no such record.
    pub fn offset_near(&self, timestamp: i64) -> Option<Offset> {
        let after = self.marks.partition_point(|mark| mark.max_timestamp_before < timestamp).max(1);
        (self.end.max_timestamp_before >= timestamp).then_some(self.marks[after - 1].offset)
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        for mark in self.marks.iter().chain([&self.end]) {
            bytes.put_u64(mark.offset);
            bytes.put_u64(mark.position);
            bytes.put_i64(mark.max_timestamp_before);
        }
        bytes.put_u32(crc32c::crc32c(&bytes));
        bytes
    }

    /// Returns `None` if the bytes are damaged, or are of another format version.
    fn decode(bytes: &[u8]) -> Option<Self> {
        let (checked, crc) = bytes.split_last_chunk()?;
        let encoded_marks = checked.strip_prefix(MAGIC)?;
        if crc32c::crc32c(checked).to_be_bytes() != *crc {
            return None;
        }
        let mut marks: Vec<_> = encoded_marks
            .chunks_exact(MARK_LEN)
            .map(|mut at| Mark { offset: at.get_u64(), position: at.get_u64(), max_timestamp_before: at.get_i64() })
            .collect();
        let is_in_order = marks.is_sorted_by(|a, b| a.offset <= b.offset && a.position <= b.position);
        let end = marks.pop()?;
        (is_in_order && !marks.is_empty()).then_some(Self { marks, end })
    }

    /// Reads a saved index. Returns `None` if it is missing, damaged or of another version, and so must be rebuilt.
    pub fn load(path: &Path) -> Option<Self> {
        Self::decode(&fs::read(path).ok()?)
    }

    /// Writes the index to `path`. A failure is ignored, because it only means that the next start scans more of the
    /// log.
    pub fn save(&self, path: &Path) {
        let _ = fs::write(path, self.encode());
    }
}

#[test]
fn bytes_are_as_drawn() {
    let mut index = Index::new(7, 16);
    index.push(2, 81, 1000);
    #[rustfmt::skip]
    let expected = [
        b'W', b'G', b'I', b'D', b'X', 0, 0, 1,
        0, 0, 0, 0, 0, 0, 0, 7,  0, 0, 0, 0, 0, 0, 0, 16,  128, 0, 0, 0, 0, 0, 0, 0,
        0, 0, 0, 0, 0, 0, 0, 9,  0, 0, 0, 0, 0, 0, 0, 97,  0, 0, 0, 0, 0, 0, 3, 232,
        21, 120, 90, 31,
    ];
    assert_eq!(index.encode(), expected);
    assert_eq!(Index::decode(&expected), Some(index));
}
