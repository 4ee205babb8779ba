//! The positions of share groups. librdkafka has no call for them, so they are read from the topic that Kafka keeps them in.
//!
//! Kafka's `ShareSnapshotKey.json` and its neighbours define the records. All numbers are big-endian.
//!
//! ```text
//! key:   kind i16 (0: snapshot, 1: update) | group's length i16 | group | topic id u128 | partition i32
//! value: version i16 (0) | epochs: three i32 in a snapshot, two in an update | start offset i64 | ...
//! ```

use std::collections::BTreeMap;

use bytes::Buf;
use futures::future::try_join_all;
use tokio::sync::Mutex;
use weirgate_log::{Error, Log, PartitionId, READ_BYTES, Result, StreamId, StreamInfo};
use weirgate_record::Body;

const STATE_TOPIC: &str = "__share_group_state";

/// This is a topic, a share group, and one of the topic's partitions.
type SharePartition = (u128, String, u32);

#[derive(Default)]
pub struct ShareGroups(Mutex<State>);

#[derive(Default)]
struct State {
    /// How far each partition of the state topic has been read.
    read_to: foldhash::HashMap<PartitionId, u64>,
    starts: BTreeMap<SharePartition, u64>,
}

impl ShareGroups {
    /// Gives the positions in `stream` of those `candidates` that are share groups, by partition.
    pub async fn positions(
        &self,
        log: &dyn Log,
        candidates: &[String],
        stream: &StreamInfo,
    ) -> Result<Vec<(String, BTreeMap<u32, u64>)>> {
        if candidates.is_empty() {
            return Ok(Vec::new());
        }
        let mut state = self.0.lock().await;
        match state.catch_up(log).await {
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

impl State {
    fn starts_of(&self, group: &str, topic: StreamId) -> BTreeMap<u32, u64> {
        let partitions = (topic.0, group.to_owned(), 0)..=(topic.0, group.to_owned(), u32::MAX);
        self.starts.range(partitions).map(|((.., index), start)| (*index, *start)).collect()
    }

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

    fn apply(&mut self, record: Body<'_>) -> Option<()> {
        let key = &mut record.key()?;
        let is_snapshot = key.try_get_u16().ok().filter(|kind| *kind <= 1)? == 0;
        let group_length = key.try_get_u16().ok()?;
        let group = String::from_utf8_lossy(key.split_off(..usize::from(group_length))?).into_owned();
        let partition = (key.try_get_u128().ok()?, group, key.try_get_u32().ok()?);
        let Some(value) = record.value() else {
            self.starts.remove(&partition);
            return Some(());
        };
        let epochs = if is_snapshot { 3 } else { 2 };
        let start = value.strip_prefix(&[0, 0])?.get(4 * epochs..)?.try_get_i64().ok()?;
        // A negative start means "as before" in an update. In a snapshot it means that the group has finished nothing.
        if is_snapshot || start >= 0 {
            self.starts.insert(partition, start.max(0) as u64);
        }
        Some(())
    }
}
