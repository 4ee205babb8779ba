//! Implements [`SharedLog`], the calls that only Kafka has. Most of the work is in `consumer_groups`, `acls` and
//! `journal_topic`.

use std::collections::BTreeMap;
use std::time::Instant;

use async_trait::async_trait;
use weirgate_ids::Offset;
use weirgate_log::{Compaction, Error, PartitionId, Result, SharedLog, StreamInfo};

use super::{Kafka, is_internal};

#[async_trait]
impl SharedLog for Kafka {
    async fn check_journal(&self, name: &str) -> Result<Vec<String>> {
        self.check_journal_topic(name).await
    }

    fn known_end(&self, partition: &PartitionId) -> Option<(Offset, Instant)> {
        self.reading(partition).partition(partition).state.lock().known_end()
    }

    fn compaction(&self, topic: &str) -> Compaction {
        self.topics.compaction_of(topic)
    }

    fn check_may_change(&self, topic: &str) -> Result<()> {
        if self.manages_topics || is_internal(topic) { Ok(()) } else { Err(Error::NotManaged(topic.into())) }
    }

    async fn check_may_trim(&self, stream: &StreamInfo) -> Result<()> {
        self.check_may_change(&stream.name)?;
        self.check_may_delete_records(stream).await
    }

    async fn has_members(&self, group: &str) -> Result<bool> {
        Ok(self.describe_group(group, "Describe").await?.member_count > 0)
    }

    async fn offsets_of(&self, group: &str, stream: &StreamInfo) -> Result<BTreeMap<u32, Offset>> {
        self.committed_offsets(group, stream).await
    }

    async fn all_offsets(&self, stream: &StreamInfo) -> Result<Vec<(String, BTreeMap<u32, Offset>)>> {
        self.positions_of_all_groups(stream).await
    }

    async fn commit_offsets(&self, group: &str, stream: &str, offsets: &BTreeMap<u32, Offset>) -> Result<()> {
        self.set_group_offsets(group, stream, offsets).await
    }

    async fn delete_group(&self, group: &str) -> Result<()> {
        self.delete_group_if_exists(group).await
    }
}
