//! Collects the records of a grant, and converts stored records to their form in the API.

use bytes::Bytes;
use weirgate_api::{Grant, Header, NO_KEY_ID, Note, Record, Records, rest};
use weirgate_ids::Offset;
use weirgate_record::{Chunk, RecordRef};

use crate::KeyId;

/// The bytes that a record costs in memory and in credit, beyond its own.
pub const RECORD_OVERHEAD: usize = 64;

/// The records of one grant, as the dispatcher gathers them.
///
/// Keyed records are encoded as they are added. Unordered records stay in their chunks until the batch becomes a
/// [`Grant`], so that the dispatcher's thread does not have to decode them.
#[derive(Debug, Default)]
pub struct GrantBatch {
    /// The keyed records, one run after another.
    pub(crate) keyed: Records,
    /// The key of each record in `keyed`.
    pub(crate) key_ids: Vec<KeyId>,
    pub(crate) unordered: Vec<GrantedChunk>,
    /// A note for each record that is a retry, is redriven or must run alone.
    pub(crate) notes: Vec<Note>,
    /// The number of runs, where each unordered record counts as one.
    pub(crate) runs: u64,
    /// The number of records, keyed and unordered.
    pub(crate) records: u64,
    /// The credit in bytes that the records use.
    pub(crate) bytes: usize,
    /// A hint to the reader that the partition has more records, which may follow soon.
    pub(crate) has_more: bool,
}

/// An undecoded chunk, some of whose records are in a grant.
#[derive(Debug)]
pub(crate) struct GrantedChunk {
    pub chunk: Chunk,
    /// The granted offsets, in ascending order.
    pub offsets: Vec<Offset>,
}

impl GrantBatch {
    /// Adds a keyed record. The caller counts its run.
    #[inline]
    pub(crate) fn push_keyed(&mut self, key: KeyId, record: RecordRef<'_>) {
        push_record(&mut self.keyed, record);
        self.key_ids.push(key);
        self.records += 1;
        self.bytes += record.body.0.len() + RECORD_OVERHEAD;
    }

    /// Returns all the offsets in the order that the grant will have: first the keyed records, then the unordered.
    pub(crate) fn offsets(&self) -> impl Iterator<Item = Offset> {
        self.keyed.offsets(0..self.keyed.len()).chain(self.unordered_offsets())
    }

    pub(crate) fn unordered_offsets(&self) -> impl Iterator<Item = Offset> {
        self.unordered.iter().flat_map(|granted| &granted.offsets).copied()
    }

    /// Returns the first offset and the key of each run of keyed records.
    pub(crate) fn keyed_runs(&self) -> impl Iterator<Item = (Offset, KeyId)> {
        let runs = self.key_ids.chunk_by(|one, other| one == other);
        runs.scan(0, |run_start: &mut usize, run| {
            let first_offset = self.keyed.offset(*run_start);
            *run_start += run.len();
            Some((first_offset, run[0]))
        })
    }

    /// Decodes the unordered records, and returns the message for the reader.
    pub(crate) fn into_grant(self) -> Grant {
        let Self { keyed: mut records, mut key_ids, unordered, notes, bytes, has_more, .. } = self;
        if !unordered.is_empty() {
            records.reserve(bytes.saturating_sub(records.bytes()));
        }
        for GrantedChunk { chunk, offsets } in &unordered {
            // The offsets ascend, so one pass over the chunk finds them all.
            let mut stored = chunk.records();
            for offset in offsets {
                let Some(record) = stored.find(|record| record.offset == *offset) else { break };
                push_record(&mut records, record);
            }
        }
        key_ids.resize(records.len(), NO_KEY_ID);
        let rest = rest::Grant { key_ids, notes, bytes: bytes as u64, more: has_more, ..Default::default() };
        Grant { records, rest }
    }
}

/// Encodes a stored record, and appends it to a message's list of records.
#[inline]
pub fn push_record(records: &mut Records, RecordRef { offset, timestamp, body }: RecordRef<'_>) {
    let headers = body.headers().map(|(name, value)| (String::from_utf8_lossy(name), value));
    records.push((offset, Some(timestamp)), [body.key(), body.value()], headers);
}

/// Converts a stored record to its form in the API. The record must lie within `bytes`, which the result shares.
pub fn to_record(bytes: &Bytes, RecordRef { offset, timestamp, body }: RecordRef<'_>) -> Record {
    let share = |field: Option<&[u8]>| field.map(|field| bytes.slice_ref(field));
    let header = |(name, value)| Header { name: String::from_utf8_lossy(name).into(), value: share(value) };
    Record {
        offset,
        timestamp: Some(timestamp),
        key: share(body.key()),
        value: share(body.value()),
        headers: body.headers().map(header).collect(),
    }
}
