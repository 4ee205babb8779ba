//! The records of a grant, before they are decoded.

use bytes::Bytes;
use weirgate_api::{Grant, Header, NO_KEY_ID, Note, Record};
use weirgate_log::{Body, Chunk, RecordRef};

use crate::keys::{KeyId, Queued};

/// What a record costs in memory and in credit, beyond its own bytes.
pub const RECORD_OVERHEAD: usize = 64;

#[derive(Debug, Default)]
pub struct Parcel {
    /// Runs, one after another.
    pub(crate) keyed: Vec<(KeyId, Queued)>,
    pub(crate) bodies: Vec<u8>,
    /// Chunks, each with the offsets that are granted of it, in order.
    pub(crate) loose: Vec<(Chunk, Vec<u64>)>,
    pub(crate) notes: Vec<Note>,
    pub(crate) runs: u64,
    pub(crate) records: u64,
    pub(crate) bytes: usize,
    pub(crate) more: bool,
}

impl Parcel {
    #[inline]
    pub(crate) fn push_keyed(&mut self, key: KeyId, record: Queued, body: &[u8]) {
        self.keyed.push((key, record));
        self.bodies.extend_from_slice(body);
        self.records += 1;
        self.bytes += body.len() + RECORD_OVERHEAD;
    }

    /// In the grant's order.
    pub(crate) fn offsets(&self) -> impl Iterator<Item = u64> {
        self.keyed.iter().map(|(_, record)| record.offset).chain(self.loose_offsets())
    }

    pub(crate) fn loose_offsets(&self) -> impl Iterator<Item = u64> {
        self.loose.iter().flat_map(|(_, offsets)| offsets).copied()
    }

    pub(crate) fn into_grant(self) -> Grant {
        let mut records = Vec::with_capacity(self.records as usize);
        let mut key_ids = Vec::with_capacity(self.records as usize);
        let bodies = Bytes::from(self.bodies);
        let mut rest = &*bodies;
        for (key, Queued { offset, timestamp, len }) in self.keyed {
            let body = Body(rest.split_off(..len).unwrap_or_default());
            records.push(to_record(&bodies, RecordRef { offset, timestamp, body }));
            key_ids.push(key);
        }
        for (chunk, offsets) in &self.loose {
            let mut stored = chunk.records();
            let granted = offsets.iter().map_while(|offset| stored.find(|record| record.offset == *offset));
            records.extend(granted.map(|record| to_record(chunk.bytes(), record)));
        }
        key_ids.resize(records.len(), NO_KEY_ID);
        Grant { records, key_ids, notes: self.notes, bytes: self.bytes as u64, more: self.more }
    }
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
