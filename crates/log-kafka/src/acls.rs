//! Checks ahead of time that Kafka's ACLs give weirgate the rights that it will need.

use weirgate_log::{Error, Result, StreamInfo, StreamLayout};

use super::Kafka;
use super::cluster::{NeededRight, retry};
use super::ffi::{CreateMode, Right};

/// Returns the right that Kafka's tools call `name`. Any name that is not listed here is taken as `Describe`.
fn right_named(name: &str) -> Right {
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

/// Returns true if `granted` includes the right `name`. An empty list allows everything, because some services that
/// speak Kafka's protocol list no rights at all.
fn allows(granted: &[Right], name: &str) -> bool {
    granted.is_empty() || granted.contains(&right_named(name))
}

impl Kafka {
    /// A node needs these rights on the journal's topic.
    pub const JOURNAL_RIGHTS: [&str; 4] = ["Read", "Write", "Delete", "DescribeConfigs"];

    /// Returns an error for each of `rights` that is missing on a topic. Each error says how to grant its right.
    ///
    /// If Kafka refuses to describe the topic, all count as missing. The call fails if the topic does not exist,
    /// because its rights cannot be seen then.
    pub async fn missing_rights(&self, topic: &str, rights: &[&'static str]) -> Result<Vec<Error>> {
        let granted = match self.topics.refresh(topic).await {
            Ok(description) => Some(description.metadata.rights.clone()),
            Err(Error::Denied(_)) => None,
            Err(error) => return Err(error),
        };
        let missing = rights.iter().filter(|name| !granted.as_ref().is_some_and(|granted| allows(granted, name)));
        Ok(missing.map(|name| self.cluster.denied(NeededRight::Topic(name, topic))).collect())
    }

    /// Fails if Kafka would refuse to create the topic. This does not create it.
    pub async fn check_may_create(&self, topic: &str, layout: StreamLayout) -> Result<()> {
        self.topics.create(topic, layout, CreateMode::ValidateOnly).await
    }

    /// Fails unless the ACLs allow committing offsets for a consumer group, which takes the right to read the group.
    pub async fn check_may_commit(&self, group: &str) -> Result<()> {
        let description = self.describe_group(group, "Read").await?;
        if !allows(&description.rights, "Read") {
            return Err(self.cluster.denied(NeededRight::Group("Read", group)));
        }
        Ok(())
    }

    /// Fails unless the ACLs allow describing the cluster. Without that right, Kafka would list only some of the
    /// groups, and would not say so.
    pub async fn check_may_list_groups(&self) -> Result<()> {
        let needed = NeededRight::Cluster("Describe");
        let description = retry(|| self.cluster.quick.describe_cluster()).await;
        let description = description.map_err(|fault| self.cluster.explain(fault, needed))?;
        if !description.rights.contains(&right_named("Describe")) {
            return Err(self.cluster.denied(needed));
        }
        Ok(())
    }

    /// Fails if Kafka would refuse to delete a stream's old records, because of its cleanup policy or of the ACLs.
    pub(super) async fn check_may_delete_records(&self, stream: &StreamInfo) -> Result<()> {
        let topic = self.topics.get(&stream.name).await?;
        let is_only_compacted = topic.settings.get("cleanup.policy").is_some_and(|policy| !policy.contains("delete"));
        if is_only_compacted {
            return Err(Error::Refused(format!(
                "Kafka cannot truncate topic {}, since its cleanup.policy is only compact",
                stream.name
            )));
        }
        if !allows(&topic.metadata.rights, "Delete") {
            return Err(self.cluster.denied(NeededRight::Topic("Delete", &stream.name)));
        }
        Ok(())
    }
}
