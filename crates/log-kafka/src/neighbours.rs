//! Living beside Kafka's other users: their consumer groups, and the rights and settings that they have chosen.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use rdkafka::bindings::rd_kafka_resp_err_t::*;
use weirgate_log::{Compaction, Error, PartitionId, Result, SharedLog, StreamInfo, StreamLayout};

use super::Kafka;
use super::cluster::{Need, retry};
use super::native::{Group, Right};
use super::topics::QUICK_TIMEOUT;

const GROUPS_AT_ONCE: usize = 32;
/// What a journal's topic must have, or Kafka could drop what weirgate has promised to keep.
const JOURNAL_SETTINGS: [(&str, &str); 4] = [
    ("cleanup.policy", "delete"),
    ("retention.ms", "-1"),
    ("retention.bytes", "-1"),
    ("unclean.leader.election.enable", "false"),
];
const JOURNAL_MESSAGE_BYTES: u64 = 600_000;

/// Kafka's name for each.
fn right(name: &str) -> Right {
    match name {
        "Read" => Right::RD_KAFKA_ACL_OPERATION_READ,
        "Write" => Right::RD_KAFKA_ACL_OPERATION_WRITE,
        "Delete" => Right::RD_KAFKA_ACL_OPERATION_DELETE,
        "Alter" => Right::RD_KAFKA_ACL_OPERATION_ALTER,
        "AlterConfigs" => Right::RD_KAFKA_ACL_OPERATION_ALTER_CONFIGS,
        "DescribeConfigs" => Right::RD_KAFKA_ACL_OPERATION_DESCRIBE_CONFIGS,
        _ => Right::RD_KAFKA_ACL_OPERATION_DESCRIBE,
    }
}

/// Some services that speak Kafka's protocol list no rights at all.
fn allows(rights: &[Right], name: &str) -> bool {
    rights.is_empty() || rights.contains(&right(name))
}

impl Kafka {
    pub const JOURNAL_RIGHTS: [&str; 4] = ["Read", "Write", "Delete", "DescribeConfigs"];

    /// An error for each of `rights` that is missing. They cannot be seen on a topic that does not exist.
    pub async fn missing_rights(&self, topic: &str, rights: &[&'static str]) -> Result<Vec<Error>> {
        let granted = match self.topics.refresh(topic).await {
            Ok(described) => Some(described.topic.rights.clone()),
            Err(Error::Denied(_)) => None,
            Err(error) => return Err(error),
        };
        let missing = rights.iter().filter(|name| !granted.as_ref().is_some_and(|granted| allows(granted, name)));
        Ok(missing.map(|name| self.cluster.denied(Need::Topic(name, topic))).collect())
    }

    pub async fn check_may_create(&self, topic: &str, layout: StreamLayout) -> Result<()> {
        self.topics.create(topic, layout, true).await
    }

    pub async fn check_may_commit(&self, group: &str) -> Result<()> {
        match self.describe_group(group, "Read").await? {
            group if allows(&group.rights, "Read") => Ok(()),
            _ => Err(self.cluster.denied(Need::Group("Read", group))),
        }
    }

    /// Without the right, Kafka would list only some groups, and not say so.
    pub async fn check_may_list_groups(&self) -> Result<()> {
        let (need, quick) = (Need::Cluster("Describe"), &self.cluster.quick);
        let (_, rights) =
            retry(|| quick.describe_cluster()).await.map_err(|fault| self.cluster.explain(fault, need))?;
        if rights.contains(&right("Describe")) { Ok(()) } else { Err(self.cluster.denied(need)) }
    }

    /// A member that has committed nothing in a partition may still need all of it.
    async fn positions_of(&self, group: &str, stream: &StreamInfo) -> Result<BTreeMap<u32, u64>> {
        let mut positions = self.offsets_of(group, stream).await?;
        if positions.len() < stream.layout.partitions as usize {
            let assigned = self.describe_group(group, "Describe").await?.assigned;
            for (_, index) in assigned.into_iter().filter(|(topic, _)| *topic == *stream.name) {
                positions.entry(index).or_insert(0);
            }
        }
        Ok(positions)
    }

    async fn describe_group(&self, group: &str, right: &'static str) -> Result<Group> {
        match self.coordinators.ask(group, |client| async move { client.describe_group(group).await }).await {
            Err(fault) if fault.code == RD_KAFKA_RESP_ERR_GROUP_ID_NOT_FOUND => Ok(Group::default()),
            result => result.map_err(|fault| self.cluster.explain(fault, Need::Group(right, group))),
        }
    }
}

#[async_trait]
impl SharedLog for Kafka {
    async fn check_journal(&self, name: &str) -> Result<Vec<String>> {
        // Another node may have made it a moment ago.
        let _ = self.topics.once(name, |_| true).await;
        let missing = self.missing_rights(name, &Self::JOURNAL_RIGHTS).await?;
        if !missing.is_empty() {
            return Err(Error::Denied(missing.iter().map(Error::to_string).collect::<Vec<_>>().join("\n")));
        }
        let described = self.topics.once(name, |described| !described.settings.is_empty()).await?;
        if described.info.layout.partitions < 2 {
            let command = self.cluster.command("topics", &format!("--alter --topic {name} --partitions 17"));
            return Err(Error::Refused(format!(
                "topic {name} needs a partition for each shard, and one more; add them with: {command}"
            )));
        }
        let get = |setting: &str| described.settings.get(setting).map(String::as_str);
        let mut wrong: Vec<_> = JOURNAL_SETTINGS
            .into_iter()
            .filter(|(setting, value)| get(setting).is_some_and(|now| now != *value))
            .collect();
        let is_small = get("max.message.bytes")
            .and_then(|bytes| bytes.parse().ok())
            .is_some_and(|bytes: u64| bytes < JOURNAL_MESSAGE_BYTES);
        wrong.extend(is_small.then_some(("max.message.bytes", "1048588")));
        let list = |value: &dyn Fn(&str, &str) -> String| {
            wrong
                .iter()
                .map(|(setting, right)| format!("{setting}={}", value(setting, right)))
                .collect::<Vec<_>>()
                .join(",")
        };
        let mend = |settings: &str| {
            self.cluster.command("configs", &format!("--alter --topic {name} --add-config {settings}"))
        };
        if !wrong.is_empty() {
            let (now, command) =
                (list(&|setting, _| get(setting).unwrap_or_default().into()), mend(&list(&|_, right| right.into())));
            return Err(Error::Refused(format!(
                "topic {name} holds weirgate's state, and with {now} Kafka could drop some; mend it with: {command}"
            )));
        }
        let mut warnings = Vec::new();
        let (replicas, brokers) = (described.topic.replicas, self.topics.brokers().await?);
        // Two are what a cluster of three gives while one of its brokers is down.
        if replicas == 2 || replicas < brokers.min(3) {
            warnings.push(format!("topic {name} has only {replicas} of the 3 replicas that it should, perhaps because a broker was down when it was made; add more with kafka-reassign-partitions.sh"));
        }
        if get("min.insync.replicas") == Some("1") {
            warnings.push(format!("one replica of topic {name} is enough for a write, so losing that broker can lose progress. With three replicas: {}", mend("min.insync.replicas=2")));
        }
        Ok(warnings)
    }

    fn known_end(&self, partition: &PartitionId) -> Option<(u64, Instant)> {
        self.reading(partition).partition(partition).state.lock().known_end()
    }

    fn compaction(&self, topic: &str) -> Compaction {
        self.topics.compaction_of(topic)
    }

    fn check_may_change(&self, topic: &str) -> Result<()> {
        if self.manages_topics || super::is_own(topic) { Ok(()) } else { Err(Error::NotManaged(topic.into())) }
    }

    async fn check_may_trim(&self, stream: &StreamInfo) -> Result<()> {
        self.check_may_change(&stream.name)?;
        let described = self.topics.get(&stream.name).await?;
        if described.settings.get("cleanup.policy").is_some_and(|policy| !policy.contains("delete")) {
            return Err(Error::Refused(format!(
                "Kafka cannot truncate topic {}, since its cleanup.policy is only compact",
                stream.name
            )));
        }
        if allows(&described.topic.rights, "Delete") {
            Ok(())
        } else {
            Err(self.cluster.denied(Need::Topic("Delete", &stream.name)))
        }
    }

    async fn has_members(&self, group: &str) -> Result<bool> {
        Ok(self.describe_group(group, "Describe").await?.members > 0)
    }

    async fn offsets_of(&self, group: &str, stream: &StreamInfo) -> Result<BTreeMap<u32, u64>> {
        let partitions = &Vec::from_iter((0..stream.layout.partitions).map(|index| (&*stream.name, index, -1001)));
        let found = self.coordinators.ask(group, |client| async move {
            let all = client.group_offsets(group, partitions).await?;
            all.into_iter().map(|(_, index, offset)| Ok((index, offset?))).collect::<Result<Vec<_>, _>>()
        });
        let found = match found.await {
            Err(fault) if fault.code == RD_KAFKA_RESP_ERR_GROUP_ID_NOT_FOUND => Vec::new(),
            found => found.map_err(|fault| self.cluster.explain(fault, Need::Group("Describe", group)))?,
        };
        Ok(found.into_iter().filter_map(|(index, offset)| Some((index, offset.try_into().ok()?))).collect())
    }

    async fn all_offsets(&self, stream: &StreamInfo) -> Result<Vec<(String, BTreeMap<u32, u64>)>> {
        self.check_may_list_groups().await?;
        let admin = &self.cluster.admin;
        // Every broker is asked, so those that have gone must be forgotten first.
        let list = || async {
            admin.refresh(Some(&stream.name), QUICK_TIMEOUT).await?;
            let consumer_groups = BTreeSet::from_iter(admin.list_groups().await?);
            Ok((consumer_groups, admin.list_groups_of_any_kind(5 * QUICK_TIMEOUT).await?))
        };
        let listed = retry(list).await.map_err(|fault| self.cluster.explain(fault, Need::Cluster("Describe")))?;
        let (mut groups, of_any_kind) = listed;
        let may_share = |(name, is_classic): &&(String, bool)| !is_classic && !groups.contains(name);
        let unknown = Vec::from_iter(of_any_kind.iter().filter(may_share).map(|(name, _)| name.clone()));
        let mut positions = self.share_groups.positions(self, &unknown, stream).await?;
        groups.extend(of_any_kind.into_iter().map(|(name, _)| name));
        let each = |group: String| async move { self.positions_of(&group, stream).await.map(|found| (group, found)) };
        let committed: Vec<_> =
            futures::stream::iter(groups).map(each).buffer_unordered(GROUPS_AT_ONCE).try_collect().await?;
        positions.extend(committed);
        Ok(positions)
    }

    async fn commit_offsets(&self, group: &str, stream: &str, offsets: &BTreeMap<u32, u64>) -> Result<()> {
        let entries = &Vec::from_iter(offsets.iter().map(|(index, offset)| (stream, *index, *offset as i64)));
        let set = self.coordinators.ask(group, |client| async move { client.set_group_offsets(group, entries).await });
        set.await.map_err(|fault| match fault.code {
            RD_KAFKA_RESP_ERR_UNKNOWN_MEMBER_ID | RD_KAFKA_RESP_ERR_REBALANCE_IN_PROGRESS => Error::Refused(format!(
                "Kafka group {group} has members; stop them, or name another with --kafka-group"
            )),
            RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED => self.cluster.denied(Need::Group("Read", group)),
            _ => self.cluster.explain(fault, Need::Topic("Read", stream)),
        })
    }

    async fn delete_group(&self, group: &str) -> Result<()> {
        match self.coordinators.ask(group, |client| async move { client.delete_group(group).await }).await {
            Err(fault) if fault.code != RD_KAFKA_RESP_ERR_GROUP_ID_NOT_FOUND => {
                Err(self.cluster.explain(fault, Need::Group("Delete", group)))
            }
            _ => Ok(()),
        }
    }
}
