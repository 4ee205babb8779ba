//! The records of a grant.

use bytes::Bytes;
use weirgate_api::{Grant, Header, NO_KEY_ID, Note, Record, Records, rest};
use weirgate_record::{Chunk, RecordRef};

use crate::KeyId;

/// What a record costs in memory and in credit, beyond its own bytes.
pub const RECORD_OVERHEAD: usize = 64;

#[derive(Debug, Default)]
pub struct GrantBatch {
    /// Runs, one after another.
    pub(crate) keyed: Records,
    pub(crate) key_ids: Vec<KeyId>,
    /// Chunks, still undecoded, each with the offsets that are granted of it, in order.
    pub(crate) unordered: Vec<(Chunk, Vec<u64>)>,
    pub(crate) notes: Vec<Note>,
    pub(crate) runs: u64,
    pub(crate) records: u64,
    pub(crate) bytes: usize,
    pub(crate) more: bool,
}

impl GrantBatch {
    #[inline]
    pub(crate) fn push_keyed(&mut self, key: KeyId, record: RecordRef<'_>) {
        push_record(&mut self.keyed, record);
        self.key_ids.push(key);
        self.records += 1;
        self.bytes += record.body.0.len() + RECORD_OVERHEAD;
    }

    /// In the grant's order.
    pub(crate) fn offsets(&self) -> impl Iterator<Item = u64> {
        self.keyed.offsets(0..self.keyed.len()).chain(self.unordered_offsets())
    }

    pub(crate) fn unordered_offsets(&self) -> impl Iterator<Item = u64> {
        self.unordered.iter().flat_map(|(_, offsets)| offsets).copied()
    }

    /// The first offset and the key of each run.
    pub(crate) fn keyed_runs(&self) -> impl Iterator<Item = (u64, KeyId)> {
        let runs = self.key_ids.chunk_by(|one, other| one == other);
        runs.scan(0, |start, run| Some((self.keyed.offset(std::mem::replace(start, *start + run.len())), run[0])))
    }

    pub(crate) fn into_grant(self) -> Grant {
        let Self { keyed: mut records, mut key_ids, unordered, notes, bytes, more, .. } = self;
        if !unordered.is_empty() {
            records.reserve(bytes.saturating_sub(records.bytes()));
        }
        for (chunk, offsets) in &unordered {
            let mut stored = chunk.records();
            let granted = offsets.iter().map_while(|offset| stored.find(|record| record.offset == *offset));
            granted.for_each(|record| push_record(&mut records, record));
        }
        key_ids.resize(records.len(), NO_KEY_ID);
        Grant { records, rest: rest::Grant { key_ids, notes, bytes: bytes as u64, more } }
    }
}

#[inline]
pub fn push_record(records: &mut Records, RecordRef { offset, timestamp, body }: RecordRef<'_>) {
    let headers = body.headers().map(|(name, value)| (String::from_utf8_lossy(name), value));
    records.push((offset, Some(timestamp)), [body.key(), body.value()], headers);
}

/// The API's form of a record that lies in `bytes`, sharing them.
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
