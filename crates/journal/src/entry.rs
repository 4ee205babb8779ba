//! The value of one journal record. Integers are big-endian.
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

const CLAIM: u8 = 1;
const COMMIT: u8 = 2;
const NOTE: u8 = 3;
const CONTINUES: u8 = 1;
const STARTS_SNAPSHOT: u8 = 2;

/// Keeps a record under 512 KiB, which any Kafka broker takes.
pub const MAX_PAYLOAD: usize = 500 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum JournalRecord<'a> {
    Claim,
    /// Anyone may write one, and it is no part of the state.
    Note(&'a [u8]),
    Commit {
        epoch: Epoch,
        sequence: u64,
        continues: bool,
        starts_snapshot: bool,
        payload: &'a [u8],
    },
}

impl<'a> JournalRecord<'a> {
    pub fn to_chunk(&self, FeatureLevel(version): FeatureLevel) -> Chunk {
        let value = match *self {
            Self::Claim => vec![version, CLAIM],
            Self::Note(payload) => [&[version, NOTE], payload].concat(),
            Self::Commit { epoch, sequence, continues, starts_snapshot, payload } => {
                let flags = (CONTINUES * u8::from(continues)) | (STARTS_SNAPSHOT * u8::from(starts_snapshot));
                [&[version, COMMIT, flags][..], &epoch.0.to_be_bytes(), &sequence.to_be_bytes(), payload].concat()
            }
        };
        let mut builder = ChunkBuilder::default();
        builder.push(0, None, Some(&value), []);
        builder.finish().expect("a record was pushed")
    }

    pub fn decode(record: RecordRef<'a>) -> Result<(FeatureLevel, Self)> {
        let offset = record.offset;
        let unreadable = || Error::Unreadable { offset, cause: "it is no claim, commit or note".into() };
        let (&version, rest) = record.body.value().unwrap_or_default().split_first().ok_or_else(unreadable)?;
        let level = FeatureLevel(version);
        if !(FeatureLevel::FIRST..=FeatureLevel::LATEST).contains(&level) {
            return Err(Error::UnknownVersion { offset, found: version });
        }
        let entry = match rest {
            [CLAIM, ..] => Self::Claim,
            [NOTE, payload @ ..] => Self::Note(payload),
            [COMMIT, flags, rest @ ..] if rest.len() >= 16 => {
                let (mut numbers, payload) = rest.split_at(16);
                Self::Commit {
                    epoch: Epoch(numbers.get_u64()),
                    sequence: numbers.get_u64(),
                    continues: flags & CONTINUES != 0,
                    starts_snapshot: flags & STARTS_SNAPSHOT != 0,
                    payload,
                }
            }
            _ => return Err(unreadable()),
        };
        Ok((level, entry))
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
    for (level, entry, bytes) in pinned {
        let chunk = entry.to_chunk(level);
        let record = chunk.records().next().unwrap();
        assert_eq!(record.body.value(), Some(bytes));
        assert_eq!(JournalRecord::decode(record), Ok((level, entry)));
    }
}
