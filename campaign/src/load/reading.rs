//! Reads the main stream directly: one subscription follows it, and an audit reads it again after each round.
//!
//! Each of the two has a cursor. The stream's retention is by interest, so it removes what all consumers have passed.

use std::sync::Arc;

use weirgate_client::{Error, Record};

use super::Load;
use crate::history::{Event, STREAM, now};
use crate::worker::RecordValue;

/// Returns the offset and the id of each record. A record that cannot be parsed gets the id 0, which no payment has.
fn offsets_and_ids(records: &[Record]) -> Vec<(u64, u64)> {
    records.iter().map(|record| (record.offset(), id_of(record).unwrap_or(0))).collect()
}

fn id_of(record: &Record) -> Option<u64> {
    let value: RecordValue = serde_json::from_slice(record.value()?).ok()?;
    Some(value.id)
}

impl Load {
    /// Follows the stream with a single subscription, which must last through every fault. Its end is a violation.
    pub(super) async fn follow(self: Arc<Self>) {
        let result = self.follow_until_end().await;
        self.history.note_failure(format!("the subscription ended with {result:?}"));
    }

    async fn follow_until_end(&self) -> Result<(), Error> {
        let mut subscription = self.any_node.subscribe(STREAM).cursor("follow").start().await?;
        while let Some(records) = subscription.next().await? {
            let partition = records[0].partition() as usize;
            let read = offsets_and_ids(&records);
            self.state.lock().followed[partition] = read.last().map_or(0, |(offset, _)| offset + 1);
            self.history.note(now(), Event::Followed(partition, read));
        }
        Ok(())
    }

    /// Reads all that was written since the last audit, and notes it in the history.
    pub async fn audit(&self) -> Result<(), Error> {
        let began = now();
        let mut subscription = self.any_node.subscribe(STREAM).cursor("audit").drain().start().await?;
        while let Some(records) = subscription.next().await? {
            let partition = records[0].partition() as usize;
            self.history.note(began, Event::Audited(partition, offsets_and_ids(&records)));
        }
        self.history.note(began, Event::AuditEnded);
        Ok(())
    }
}
