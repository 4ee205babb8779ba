//! Finds the positions of Kafka's share groups. librdkafka has no call for them, so they are read from the internal
//! topic in which Kafka keeps them.
//!
//! Kafka's `ShareSnapshotKey.json` and the files beside it define the records. All numbers are big-endian.
//!
//! ```text
//! key:   kind i16 (0: snapshot, 1: update) | group's length i16 | group | topic id u128 | partition i32
//! value: version i16 (0) | epochs: three i32 in a snapshot, two in an update | start offset i64 | ...
//! ```

use std::collections::BTreeMap;

use bytes::Buf;
use futures::future::try_join_all;
use tokio::sync::Mutex;
use weirgate_ids::Offset;
use weirgate_log::{Error, Log, PartitionId, READ_BYTES, Result, StreamId, StreamInfo};
use weirgate_record::Body;

const STATE_TOPIC: &str = "__share_group_state";
// A record's key starts with one of these two kinds.
const SNAPSHOT_KIND: u16 = 0;
const UPDATE_KIND: u16 = 1;
/// A record's value starts with its version, and only version 0 is understood.
const VALUE_VERSION: &[u8] = &[0, 0];

/// Names one partition as one share group reads it. The order of the fields sorts a group's partitions of a topic
/// together.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SharePartition {
    topic: StreamId,
    group: String,
    index: u32,
}

/// Follows Kafka's state topic for share groups. Each call reads only the records that are new since the last.
#[derive(Default)]
pub struct ShareGroups {
    state: Mutex<ShareState>,
}

#[derive(Default)]
struct ShareState {
    /// Each partition of the state topic has been read up to this offset.
    read_to: foldhash::HashMap<PartitionId, Offset>,
    /// This has the first offset that each share group has not finished, in each partition that it reads.
    starts: BTreeMap<SharePartition, Offset>,
}

impl ShareGroups {
    /// Returns the name of each of `candidates`, with its positions in `stream` by partition. A candidate that is not a
    /// share group of that stream has no positions.
    pub async fn positions(
        &self,
        log: &dyn Log,
        candidates: &[String],
        stream: &StreamInfo,
    ) -> Result<Vec<(String, BTreeMap<u32, Offset>)>> {
        if candidates.is_empty() {
            return Ok(Vec::new());
        }
        let mut state = self.state.lock().await;
        match state.catch_up(log).await {
            // A cluster that has never had a share group has no state topic.
            Ok(()) | Err(Error::NoSuchStream(_)) => {}
            Err(error) if error.may_pass() => return Err(error),
            Err(error) => {
                let names = candidates.join(", ");
                return Err(Error::Refused(format!(
                    "nothing is removed from topic {}, since these may be share groups that still need it: {names}. Their positions cannot be read: {error}",
                    stream.name
                )));
            }
        }
        Ok(candidates.iter().map(|group| (group.clone(), state.starts_of(group, stream.id))).collect())
    }
}

impl ShareState {
    /// Returns one group's start offsets in one topic, by partition.
    fn starts_of(&self, group: &str, topic: StreamId) -> BTreeMap<u32, Offset> {
        let first = SharePartition { topic, group: group.to_owned(), index: 0 };
        let last = SharePartition { topic, group: group.to_owned(), index: u32::MAX };
        self.starts.range(first..=last).map(|(partition, start)| (partition.index, *start)).collect()
    }

    /// Reads and applies the records that the state topic has gained since the last call.
    async fn catch_up(&mut self, log: &dyn Log) -> Result<()> {
        let partitions = Vec::from_iter(log.stream(STATE_TOPIC).await?.partitions());
        let all_bounds = try_join_all(partitions.iter().map(|partition| log.bounds(partition))).await?;
        for (partition, bounds) in partitions.into_iter().zip(all_bounds) {
            let mut next = self.read_to.get(&partition).map_or(bounds.start, |read| bounds.start.max(*read));
            while next < bounds.end {
                let fetch = log.read(&partition, next, READ_BYTES).await?;
                for record in fetch.records(next) {
                    let unknown = || Error::Refused(format!("topic {STATE_TOPIC} has a record of an unknown format"));
                    self.apply(record.body).ok_or_else(unknown)?;
                }
                next = fetch.next;
                self.read_to.insert(partition.clone(), next);
            }
        }
        Ok(())
    }

    /// Applies one record of the state topic. Returns `None` if the record's format is not understood.
    fn apply(&mut self, record: Body<'_>) -> Option<()> {
        let key = &mut record.key()?;
        let is_snapshot = match key.try_get_u16().ok()? {
            SNAPSHOT_KIND => true,
            UPDATE_KIND => false,
            _ => return None,
        };
        let group_length = key.try_get_u16().ok()?;
        let group = String::from_utf8_lossy(key.split_off(..usize::from(group_length))?).into_owned();
        let topic = StreamId(key.try_get_u128().ok()?);
        let index = key.try_get_u32().ok()?;
        let partition = SharePartition { topic, group, index };
        let Some(value) = record.value() else {
            // A record with no value deletes the group's state for that partition.
            self.starts.remove(&partition);
            return Some(());
        };
        let epoch_count = if is_snapshot { 3 } else { 2 };
        let mut after_epochs = value.strip_prefix(VALUE_VERSION)?.get(epoch_count * size_of::<i32>()..)?;
        let start = after_epochs.try_get_i64().ok()?;
        // A negative start means "as before" in an update. In a snapshot it means that the group has finished nothing.
        if is_snapshot || start >= 0 {
            self.starts.insert(partition, start.max(0) as u64);
        }
        Some(())
    }
}
