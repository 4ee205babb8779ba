//! Encodes and decodes the value of one journal record. Integers are big-endian.
//!
//! ```text
//! size
//!    1  format version: the feature level, 1 or 2
//!    1  kind: 1 claim, 2 commit, 3 note
//!
//! a note goes on with its payload
//!
//! a commit goes on:
//!    1  flags: 1 the payload goes on in the next commit, 2 a snapshot starts here
//!    8  epoch
//!    8  sequence number, from 0 in each epoch
//!       payload
//! ```

use bytes::Buf;
use weirgate_ids::Epoch;
use weirgate_record::{Chunk, ChunkBuilder, RecordRef};

use crate::{Error, FeatureLevel, Result};

const KIND_CLAIM: u8 = 1;
const KIND_COMMIT: u8 = 2;
const KIND_NOTE: u8 = 3;
const FLAG_CONTINUES: u8 = 1;
const FLAG_STARTS_SNAPSHOT: u8 = 2;
/// The size of a commit's epoch and sequence number together.
const COMMIT_ID_BYTES: usize = 16;

/// The largest payload of one record. It keeps the record under 512 KiB, which any Kafka broker takes.
pub const MAX_PAYLOAD_BYTES: usize = 500 << 10;

/// The number of a commit within its epoch, from 0. Commits are committed in this order.
pub type Sequence = u64;

#[derive(Debug, PartialEq, Eq)]
pub enum JournalRecord<'a> {
    /// Begins a new epoch, whose number is this record's offset.
    Claim,
    /// A message that any node may write without a claim, such as a heartbeat. It is no part of the state.
    Note(&'a [u8]),
    /// A change to the state, or one part of a change that is too large for a record.
    Commit {
        epoch: Epoch,
        sequence: Sequence,
        /// Whether the payload goes on in the next commit.
        continues: bool,
        /// Whether this is the first commit of a snapshot, and so a record that replay may start at.
        starts_snapshot: bool,
        payload: &'a [u8],
    },
}

impl<'a> JournalRecord<'a> {
    /// Encodes the record at a feature level, as a chunk that is ready to be appended.
    pub fn to_chunk(&self, FeatureLevel(version): FeatureLevel) -> Chunk {
        let value = match *self {
            Self::Claim => vec![version, KIND_CLAIM],
            Self::Note(payload) => [&[version, KIND_NOTE], payload].concat(),
            Self::Commit { epoch, sequence, continues, starts_snapshot, payload } => {
                let mut flags = 0u8;
                if continues {
                    flags |= FLAG_CONTINUES;
                }
                if starts_snapshot {
                    flags |= FLAG_STARTS_SNAPSHOT;
                }
                [&[version, KIND_COMMIT, flags][..], &epoch.0.to_be_bytes(), &sequence.to_be_bytes(), payload].concat()
            }
        };
        let mut builder = ChunkBuilder::default();
        builder.push(0, None, Some(&value), []);
        builder.finish().expect("a record was pushed")
    }

    /// Decodes a record of the log, and returns it with the feature level that it was written at.
    pub fn decode(record: RecordRef<'a>) -> Result<(FeatureLevel, Self)> {
        let offset = record.offset;
        let unreadable = || Error::Unreadable { offset, cause: "it is not a claim, a commit or a note".into() };
        let (&version, rest) = record.body.value().unwrap_or_default().split_first().ok_or_else(unreadable)?;
        let level = FeatureLevel(version);
        if !(FeatureLevel::FIRST..=FeatureLevel::LATEST).contains(&level) {
            return Err(Error::UnknownVersion { offset, found: version });
        }
        let decoded = match rest {
            [KIND_CLAIM, ..] => Self::Claim,
            [KIND_NOTE, payload @ ..] => Self::Note(payload),
            [KIND_COMMIT, flags, rest @ ..] if rest.len() >= COMMIT_ID_BYTES => {
                let (mut numbers, payload) = rest.split_at(COMMIT_ID_BYTES);
                Self::Commit {
                    epoch: Epoch(numbers.get_u64()),
                    sequence: numbers.get_u64(),
                    continues: flags & FLAG_CONTINUES != 0,
                    starts_snapshot: flags & FLAG_STARTS_SNAPSHOT != 0,
                    payload,
                }
            }
            _ => return Err(unreadable()),
        };
        Ok((level, decoded))
    }
}

#[test]
fn bytes_are_as_drawn() {
    let commit = JournalRecord::Commit {
        epoch: Epoch(258),
        sequence: 3,
        continues: false,
        starts_snapshot: true,
        payload: b"hi",
    };
    let pinned: [(_, _, &[u8]); 4] = [
        (FeatureLevel::FIRST, JournalRecord::Claim, b"\x01\x01"),
        (FeatureLevel::SECOND, JournalRecord::Claim, b"\x02\x01"),
        (FeatureLevel::FIRST, JournalRecord::Note(b"hi"), b"\x01\x03hi"),
        (FeatureLevel::FIRST, commit, b"\x01\x02\x02\0\0\0\0\0\0\x01\x02\0\0\0\0\0\0\0\x03hi"),
    ];
    for (level, original, bytes) in pinned {
        let chunk = original.to_chunk(level);
        let record = chunk.records().next().unwrap();
        assert_eq!(record.body.value(), Some(bytes));
        assert_eq!(JournalRecord::decode(record), Ok((level, original)));
    }
}
