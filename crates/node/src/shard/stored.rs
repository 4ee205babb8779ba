//! A shard's commits: Protocol Buffers messages, whose tags must never be reused.

use std::collections::BTreeMap;

use prost::Message;
use weirgate_dispatch::{Delta, Ledger};
use weirgate_journal::State;

use crate::catalog::GroupKey;

#[derive(Clone, PartialEq, Message)]
pub struct Commit {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Entry>,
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
pub struct Ledgers(pub BTreeMap<(GroupKey, u32), Ledger>);

impl State for Ledgers {
    fn apply(&mut self, payload: &[u8]) -> Result<(), String> {
        for entry in Commit::decode(payload).map_err(|error| error.to_string())?.entries {
            let key = (GroupKey::decode(&entry.stream_id, &entry.group)?, entry.partition);
            match entry.delta {
                Some(delta) => self.0.entry(key).or_default().apply(delta)?,
                None => _ = self.0.remove(&key),
            }
        }
        Ok(())
    }
}

#[test]
fn stored_bytes_are_pinned() {
    let group = GroupKey { stream_id: weirgate_log::StreamId(7), name: "g".into() };
    let pinned = [10, 25, 10, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7, 16, 3, 26, 1, b'g', 34, 0];
    assert_eq!(Commit { entries: vec![Entry::new(&group, 3, Some(Delta::default()))] }.encode_to_vec(), pinned);
    let mut ledgers = Ledgers::default();
    ledgers.apply(&pinned).unwrap();
    assert_eq!(ledgers.0.into_keys().collect::<Vec<_>>(), [(group, 3)]);
}
