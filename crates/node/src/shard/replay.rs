//! Builds a shard's state from the commits in its journal.

use std::collections::BTreeMap;

use prost::Message;
use weirgate_dispatch::DeliveryState;
use weirgate_journal::State;

use super::manifests::Manifests;
use super::partitions::Partitions;
use super::stored::Commit;
use crate::catalog::{GroupKey, decode_stream_id};
use crate::partition_key::PartitionKey;

/// This is a shard's durable state, as far as its journal has been read.
#[derive(Default)]
pub struct Replayed {
    /// The key of each delivery state is its group and its partition.
    pub groups: BTreeMap<(GroupKey, u32), DeliveryState>,
    pub partitions: Partitions,
    pub manifests: Manifests,
}

impl State for Replayed {
    fn apply(&mut self, payload: &[u8]) -> Result<(), String> {
        let commit = Commit::decode(payload).map_err(|error| error.to_string())?;
        for entry in commit.tables {
            self.manifests.apply(entry);
        }
        for entry in commit.partitions {
            let key = PartitionKey::new(decode_stream_id(&entry.stream_id)?, entry.partition);
            self.partitions.apply(key, entry);
        }
        for entry in commit.groups {
            let key = (GroupKey::decode(&entry.stream_id, &entry.group)?, entry.partition);
            if let Some(delta) = entry.delta {
                self.groups.entry(key).or_default().apply(delta)?;
            } else {
                self.groups.remove(&key);
            }
        }
        Ok(())
    }
}

#[test]
fn stored_bytes_are_pinned() {
    use weirgate_dispatch::Delta;

    use super::stored::{GroupEntry, ManifestEntry};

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
    assert_eq!(replayed.groups.into_keys().collect::<Vec<_>>(), [(group.clone(), 3)]);
    let key = PartitionKey::new(group.stream_id, 3);
    let partitions = &mut replayed.partitions;
    let cursor = partitions.cursor(key, "c").unwrap();
    assert_eq!((partitions.start(key), cursor.offset, cursor.ttl, cursor.expires, cursor.covers), (4, 5, 6, 7, 8));
    partitions.begin_snapshot();
    partitions.continue_snapshot(100);
    let groups = vec![GroupEntry::new(&group, 3, Some(Delta::default()))];
    assert_eq!(
        replayed.manifests.position(super::manifests::ManifestKey { table: weirgate_ids::TableId(9), partition: 3 }),
        Some(5)
    );
    let manifest = weirgate_manifest::Manifest { generation: 1, position: 5, ..Default::default() };
    let tables = vec![ManifestEntry { table: 9, partition: 3, delta: Some(manifest.delta(1..2)) }];
    assert_eq!(Commit { groups, partitions: partitions.take_entries(), tables }.encode_to_vec(), pinned);
}
