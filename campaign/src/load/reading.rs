//! Reads of the stream itself. Each has a cursor, and retention by interest removes what all have passed.

use std::sync::Arc;

use weirgate_client::{Error, Record};

use super::Load;
use crate::history::STREAM;
use crate::history::{Event, now};
use crate::worker::Payment;

/// Their partition, and each one's offset and id. What is no payment has the id 0, which none has.
fn describe(records: &[Record]) -> (usize, Vec<(u64, u64)>) {
    let id = |record: &Record| serde_json::from_slice(record.value()?).ok().map(|Payment { id }| id);
    (records[0].partition() as usize, records.iter().map(|record| (record.offset(), id(record).unwrap_or(0))).collect())
}

impl Load {
    /// One subscription, which must last through every fault.
    pub(super) async fn follow(self: Arc<Self>) {
        let following = async {
            let mut subscription = self.roaming.subscribe(STREAM).cursor("follow").start().await?;
            while let Some(records) = subscription.next().await? {
                let (partition, records) = describe(&records);
                self.state.lock().followed[partition] = records.last().map_or(0, |(offset, _)| offset + 1);
                self.history.note(now(), Event::Followed(partition, records));
            }
            Ok::<_, Error>(())
        };
        self.history.broke(format!("the subscription ended with {:?}", following.await));
    }

    /// Reads all that was written since the last audit.
    pub async fn audit(&self) -> Result<(), Error> {
        let began = now();
        let mut subscription = self.roaming.subscribe(STREAM).cursor("audit").drain().start().await?;
        while let Some(records) = subscription.next().await? {
            let (partition, records) = describe(&records);
            self.history.note(began, Event::Audited(partition, records));
        }
        self.history.note(began, Event::AuditEnded);
        Ok(())
    }
}
