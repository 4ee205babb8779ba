//! A shard's commits: Protocol Buffers messages, whose tags must never be reused.

use std::collections::BTreeMap;

use prost::Message;
use weirgate_dispatch::{Delta, Ledger};
use weirgate_journal::State;
use weirgate_manifest::ManifestDelta;

use super::manifests::Manifests;
use super::partitions::Partitions;
use crate::catalog::{GroupKey, stream_id};

#[derive(Clone, PartialEq, Message)]
pub struct Commit {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Entry>,
    #[prost(message, repeated, tag = "2")]
    pub partitions: Vec<PartitionEntry>,
    #[prost(message, repeated, tag = "3")]
    pub tables: Vec<TableEntry>,
}

/// A change to one table on one partition.
#[derive(Clone, PartialEq, Message)]
pub struct TableEntry {
    #[prost(fixed64, tag = "1")]
    pub table: u64,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    /// None if it is gone for good.
    #[prost(message, optional, tag = "3")]
    pub delta: Option<ManifestDelta>,
}

/// A partition's committed start, and those of its cursors that have changed.
#[derive(Clone, PartialEq, Message)]
pub struct PartitionEntry {
    #[prost(bytes, tag = "1")]
    pub stream_id: Vec<u8>,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    /// None if nothing is kept of the partition.
    #[prost(uint64, optional, tag = "3")]
    pub start: Option<u64>,
    #[prost(message, repeated, tag = "4")]
    pub cursors: Vec<CursorEntry>,
}

#[derive(Clone, PartialEq, Message)]
pub struct CursorEntry {
    #[prost(string, tag = "1")]
    pub id: String,
    /// None if it was deleted.
    #[prost(uint64, optional, tag = "2")]
    pub offset: Option<u64>,
    #[prost(uint64, tag = "3")]
    pub ttl: u64,
    #[prost(uint64, tag = "4")]
    pub expires: u64,
    #[prost(uint32, tag = "5")]
    pub covers: u32,
    #[prost(uint64, optional, tag = "6")]
    pub went_back_to: Option<u64>,
}

/// A change to one group on one partition.
#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(bytes, tag = "1")]
    stream_id: Vec<u8>,
    #[prost(uint32, tag = "2")]
    partition: u32,
    #[prost(string, tag = "3")]
    group: String,
    /// None if it is gone for good.
    #[prost(message, optional, tag = "4")]
    delta: Option<Delta>,
}

impl Entry {
    pub fn new(group: &GroupKey, partition: u32, delta: Option<Delta>) -> Self {
        Self { stream_id: group.stream_id_bytes(), partition, group: group.name.to_string(), delta }
    }
}

#[derive(Default)]
pub struct Replayed {
    pub ledgers: BTreeMap<(GroupKey, u32), Ledger>,
    pub partitions: Partitions,
    pub tables: Manifests,
}

impl State for Replayed {
    fn apply(&mut self, payload: &[u8]) -> Result<(), String> {
        let commit = Commit::decode(payload).map_err(|error| error.to_string())?;
        commit.tables.into_iter().for_each(|entry| self.tables.apply(entry));
        for entry in commit.partitions {
            self.partitions.apply((stream_id(&entry.stream_id)?, entry.partition), entry);
        }
        for entry in commit.entries {
            let key = (GroupKey::decode(&entry.stream_id, &entry.group)?, entry.partition);
            match entry.delta {
                Some(delta) => self.ledgers.entry(key).or_default().apply(delta)?,
                None => _ = self.ledgers.remove(&key),
            }
        }
        Ok(())
    }
}

#[test]
fn stored_bytes_are_pinned() {
    let group = GroupKey { stream_id: weirgate_log::StreamId(7), name: "g".into() };
    #[rustfmt::skip]
    let pinned = [
        10, 25,  10, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7,  16, 3,  26, 1, b'g',  34, 0,
        18, 35,  10, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7,  16, 3,  24, 4,
        34, 11,  10, 1, b'c',  16, 5,  24, 6,  32, 7,  40, 8,
        26, 23,  9, 9, 0, 0, 0, 0, 0, 0, 0,  16, 3,  26, 10,  10, 4, 8, 1, 16, 5,  16, 1,  24, 2,
    ];
    let mut replayed = Replayed::default();
    replayed.apply(&pinned).unwrap();
    assert_eq!(replayed.ledgers.into_keys().collect::<Vec<_>>(), [(group.clone(), 3)]);
    let (place, partitions) = ((group.stream_id, 3), &mut replayed.partitions);
    let cursor = partitions.cursor(place, "c").unwrap();
    assert_eq!((partitions.start(place), cursor.offset, cursor.ttl, cursor.expires, cursor.covers), (4, 5, 6, 7, 8));
    partitions.begin_restating();
    partitions.restate(100);
    let entries = vec![Entry::new(&group, 3, Some(Delta::default()))];
    assert_eq!(replayed.tables.position((9, 3)), Some(5));
    let ledger = weirgate_manifest::Manifest { generation: 1, position: 5, ..Default::default() };
    let tables = vec![TableEntry { table: 9, partition: 3, delta: Some(ledger.delta(1..2)) }];
    assert_eq!(Commit { entries, partitions: partitions.take_entries(), tables }.encode_to_vec(), pinned);
}
