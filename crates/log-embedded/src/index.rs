//! Where the chunks of a synced prefix of a log file are. It can always be rebuilt, so it is never synced.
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

const MAGIC: &[u8; 8] = b"WGIDX\0\0\x01";
const MARK_LEN: usize = 24;
const STRIDE: u64 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub offset: u64,
    pub position: u64,
    latest_before: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Index {
    marks: Vec<Mark>,
    pub end: Mark,
}

impl Index {
    pub fn new(offset: u64, position: u64) -> Self {
        let start = Mark { offset, position, latest_before: i64::MIN };
        Self { marks: vec![start], end: start }
    }

    pub fn base(&self) -> u64 {
        self.marks[0].offset
    }

    /// Adds `bytes` that hold `offsets` offsets.
    pub fn push(&mut self, offsets: u64, bytes: usize, max_timestamp: i64) {
        if self.marks.last().is_some_and(|last| self.end.position - last.position >= STRIDE) {
            self.marks.push(self.end);
        }
        self.end.offset += offsets;
        self.end.position += bytes as u64;
        self.end.latest_before = self.end.latest_before.max(max_timestamp);
    }

    /// Goes on from a later chunk, with no word of those between.
    pub fn skip_to(&mut self, offset: u64, position: u64) {
        self.end = Mark { offset, position, ..self.end };
        self.marks.push(self.end);
    }

    /// The first mark at or after a byte, or else the last.
    pub fn mark_from(&self, position: u64) -> Mark {
        self.marks[self.marks.partition_point(|mark| mark.position < position).min(self.marks.len() - 1)]
    }

    /// Whole chunks, about `max_bytes` of them, that include `offset`.
    pub fn span(&self, offset: u64, max_bytes: usize) -> Range<Mark> {
        let after = self.marks.partition_point(|mark| mark.offset <= offset).max(1);
        let (start, later) = (self.marks[after - 1], &self.marks[after..]);
        let enough = later.partition_point(|mark| mark.position - start.position < max_bytes as u64);
        start..later.get(enough).copied().unwrap_or(self.end)
    }

    /// An offset shortly before the first record that is as late as `timestamp`, if there is one.
    pub fn offset_near(&self, timestamp: i64) -> Option<u64> {
        let after = self.marks.partition_point(|mark| mark.latest_before < timestamp).max(1);
        (self.end.latest_before >= timestamp).then_some(self.marks[after - 1].offset)
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        for mark in self.marks.iter().chain([&self.end]) {
            bytes.put_u64(mark.offset);
            bytes.put_u64(mark.position);
            bytes.put_i64(mark.latest_before);
        }
        bytes.put_u32(crc32c::crc32c(&bytes));
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (checked, crc) = bytes.split_last_chunk()?;
        let marks = checked.strip_prefix(MAGIC).filter(|_| crc32c::crc32c(checked).to_be_bytes() == *crc)?;
        let mut marks: Vec<_> = marks
            .chunks_exact(MARK_LEN)
            .map(|mut at| Mark { offset: at.get_u64(), position: at.get_u64(), latest_before: at.get_i64() })
            .collect();
        let rising = marks.is_sorted_by(|a, b| a.offset <= b.offset && a.position <= b.position);
        let end = marks.pop()?;
        (rising && !marks.is_empty()).then_some(Self { marks, end })
    }

    pub fn load(path: &Path) -> Option<Self> {
        Self::decode(&fs::read(path).ok()?)
    }

    /// A failure only costs the next start a longer scan.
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
