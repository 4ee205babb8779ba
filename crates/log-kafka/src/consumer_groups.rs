//! Reads and changes Kafka's own consumer groups, in which other programs keep their positions.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt};
use rdkafka::bindings::rd_kafka_resp_err_t::*;
use weirgate_ids::Offset;
use weirgate_log::{Error, Result, StreamInfo};

use super::Kafka;
use super::cluster::{NeededRight, retry};
use super::ffi::{ClientResult, GroupDescription, PartitionOffset};
use super::topics::{LIST_TIMEOUT, QUICK_TIMEOUT};

/// The positions of this many groups are asked for at the same time.
const GROUPS_AT_ONCE: usize = 32;

/// Holds the names of a cluster's groups.
struct GroupNames {
    /// These are the groups of every kind.
    all: BTreeSet<String>,
    /// These are among `all`, but are neither consumer groups nor use the classic protocol. So they may be share
    /// groups.
    maybe_share_groups: Vec<String>,
}

impl Kafka {
    /// Describes a group. One that does not exist has no members and lists no rights.
    ///
    /// If the ACLs refuse the call, the error asks for `needed_right` on the group.
    pub(super) async fn describe_group(&self, group: &str, needed_right: &'static str) -> Result<GroupDescription> {
        match self.coordinators.ask(group, |client| async move { client.describe_group(group).await }).await {
            Err(fault) if fault.code == RD_KAFKA_RESP_ERR_GROUP_ID_NOT_FOUND => Ok(GroupDescription::default()),
            result => result.map_err(|fault| self.cluster.explain(fault, NeededRight::Group(needed_right, group))),
        }
    }

    /// Returns a group's committed offsets in a stream, by partition. A partition where it has none is left out.
    pub(super) async fn committed_offsets(&self, group: &str, stream: &StreamInfo) -> Result<BTreeMap<u32, Offset>> {
        let partitions = &Vec::from_iter((0..stream.layout.partitions).map(|partition| PartitionOffset {
            topic: &stream.name,
            partition,
            offset: PartitionOffset::UNSET,
        }));
        let committed = self.coordinators.ask(group, |client| async move {
            let mut committed = BTreeMap::new();
            for answer in client.group_offsets(group, partitions).await? {
                // The offset is negative if the group has committed none in this partition.
                if let Ok(offset) = Offset::try_from(answer.offset?) {
                    committed.insert(answer.partition, offset);
                }
            }
            ClientResult::Ok(committed)
        });
        match committed.await {
            Err(fault) if fault.code == RD_KAFKA_RESP_ERR_GROUP_ID_NOT_FOUND => Ok(BTreeMap::new()),
            result => result.map_err(|fault| self.cluster.explain(fault, NeededRight::Group("Describe", group))),
        }
    }

    /// Returns the first offset that a group still needs in each partition of a stream.
    ///
    /// That is the committed offset. But where a member is reading a partition and has committed nothing, it is 0,
    /// because that member may still need all of the partition.
    async fn positions_of(&self, group: &str, stream: &StreamInfo) -> Result<BTreeMap<u32, Offset>> {
        let mut positions = self.committed_offsets(group, stream).await?;
        if positions.len() < stream.layout.partitions as usize {
            let description = self.describe_group(group, "Describe").await?;
            for assigned in description.assigned {
                if *assigned.topic == *stream.name {
                    positions.entry(assigned.partition).or_insert(0);
                }
            }
        }
        Ok(positions)
    }

    /// Returns each group's name, with the first offset that the group still needs in each partition of a stream.
    ///
    /// A group that may be a share group comes twice: with its positions as a share group, and with its committed
    /// offsets.
    pub(super) async fn positions_of_all_groups(
        &self,
        stream: &StreamInfo,
    ) -> Result<Vec<(String, BTreeMap<u32, Offset>)>> {
        self.check_may_list_groups().await?;
        let names = retry(|| self.list_groups(&stream.name)).await;
        let names = names.map_err(|fault| self.cluster.explain(fault, NeededRight::Cluster("Describe")))?;
        let mut positions = self.share_groups.positions(self, &names.maybe_share_groups, stream).await?;
        let with_positions =
            |group: String| async move { self.positions_of(&group, stream).await.map(|found| (group, found)) };
        let committed: Vec<_> =
            futures::stream::iter(names.all).map(with_positions).buffer_unordered(GROUPS_AT_ONCE).try_collect().await?;
        positions.extend(committed);
        Ok(positions)
    }

    /// Lists all of the cluster's groups. `topic` is only used to keep a request for metadata small.
    async fn list_groups(&self, topic: &str) -> ClientResult<GroupNames> {
        let admin = &self.cluster.admin;
        // The client asks every broker that it knows, so it must first forget those that have gone.
        admin.refresh_metadata(Some(topic), QUICK_TIMEOUT).await?;
        let mut all = BTreeSet::from_iter(admin.list_consumer_groups().await?);
        let of_any_kind = admin.list_groups_of_any_kind(LIST_TIMEOUT).await?;
        let maybe_share_groups = of_any_kind
            .iter()
            .filter(|group| !group.is_classic && !all.contains(&group.name))
            .map(|group| group.name.clone())
            .collect();
        all.extend(of_any_kind.into_iter().map(|group| group.name));
        Ok(GroupNames { all, maybe_share_groups })
    }

    /// Commits a group's offsets in a topic, by partition. Kafka refuses this while the group has members.
    pub(super) async fn set_group_offsets(
        &self,
        group: &str,
        topic: &str,
        offsets: &BTreeMap<u32, Offset>,
    ) -> Result<()> {
        let offsets = &Vec::from_iter(offsets.iter().map(|(partition, offset)| PartitionOffset {
            topic,
            partition: *partition,
            offset: *offset as i64,
        }));
        let set = self.coordinators.ask(group, |client| async move { client.set_group_offsets(group, offsets).await });
        set.await.map_err(|fault| match fault.code {
            RD_KAFKA_RESP_ERR_UNKNOWN_MEMBER_ID | RD_KAFKA_RESP_ERR_REBALANCE_IN_PROGRESS => Error::Refused(format!(
                "Kafka group {group} has members; stop them, or name another with --kafka-group"
            )),
            RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED => self.cluster.denied(NeededRight::Group("Read", group)),
            _ => self.cluster.explain(fault, NeededRight::Topic("Read", topic)),
        })
    }

    pub(super) async fn delete_group_if_exists(&self, group: &str) -> Result<()> {
        match self.coordinators.ask(group, |client| async move { client.delete_group(group).await }).await {
            Err(fault) if fault.code != RD_KAFKA_RESP_ERR_GROUP_ID_NOT_FOUND => {
                Err(self.cluster.explain(fault, NeededRight::Group("Delete", group)))
            }
            _ => Ok(()),
        }
    }
}
