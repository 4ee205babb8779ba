//! Checks that a topic is fit to hold weirgate's journal. An admin may have created it, with settings of their own.

use weirgate_log::{Error, Result};

use super::Kafka;
use super::topics::TopicDescription;

/// The journal's topic must have these settings, or Kafka could drop what weirgate has promised to keep.
const REQUIRED_SETTINGS: [(&str, &str); 4] = [
    ("cleanup.policy", "delete"),
    ("retention.ms", "-1"),
    ("retention.bytes", "-1"),
    ("unclean.leader.election.enable", "false"),
];
/// The topic's `max.message.bytes` must be at least this, so that every record of the journal fits.
const MIN_MESSAGE_BYTES: u64 = 600_000;
/// If `max.message.bytes` is too low, the error suggests this value, which is Kafka's default.
const SUGGESTED_MESSAGE_BYTES: &str = "1048588";
/// The journal needs a partition for the catalog, and at least one for a shard.
const MIN_PARTITIONS: u32 = 2;
/// The topic should have this many replicas, if the cluster has as many brokers.
const WANTED_REPLICAS: usize = 3;

impl Kafka {
    /// Fails if the topic could not be trusted with the journal. Returns a warning for each way that it could be safer.
    pub(super) async fn check_journal_topic(&self, name: &str) -> Result<Vec<String>> {
        // Another node may have created the topic a moment ago, so wait for it to show. Any error will come again
        // below.
        let _ = self.topics.wait_until(name, |_| true).await;
        let missing = self.missing_rights(name, &Self::JOURNAL_RIGHTS).await?;
        if !missing.is_empty() {
            return Err(Error::Denied(missing.iter().map(Error::to_string).collect::<Vec<_>>().join("\n")));
        }
        let topic = self.topics.wait_until(name, |topic| !topic.settings.is_empty()).await?;
        if topic.info.layout.partitions < MIN_PARTITIONS {
            let command = self.cluster.command("topics", &format!("--alter --topic {name} --partitions 17"));
            return Err(Error::Refused(format!(
                "topic {name} needs a partition for each shard, and one more; add them with: {command}"
            )));
        }
        self.check_journal_settings(name, &topic)?;
        let broker_count = self.topics.broker_count().await?;
        Ok(self.replication_warnings(name, &topic, broker_count))
    }

    /// Fails if the topic has settings with which Kafka could drop part of the journal. The error says how to fix them.
    fn check_journal_settings(&self, name: &str, topic: &TopicDescription) -> Result<()> {
        let get = |setting: &str| topic.settings.get(setting).map(String::as_str);
        // Each of these is a setting's name, and the value that it should have.
        let mut fixes: Vec<_> = REQUIRED_SETTINGS
            .into_iter()
            .filter(|(setting, required)| get(setting).is_some_and(|now| now != *required))
            .collect();
        let max_message_bytes = get("max.message.bytes").and_then(|bytes| bytes.parse::<u64>().ok());
        if max_message_bytes.is_some_and(|bytes| bytes < MIN_MESSAGE_BYTES) {
            fixes.push(("max.message.bytes", SUGGESTED_MESSAGE_BYTES));
        }
        if fixes.is_empty() {
            return Ok(());
        }
        let now = fixes.iter().map(|(setting, _)| format!("{setting}={}", get(setting).unwrap_or_default()));
        let now = Vec::from_iter(now).join(",");
        let fixed = Vec::from_iter(fixes.iter().map(|(setting, value)| format!("{setting}={value}"))).join(",");
        let command = self.command_to_set(name, &fixed);
        Err(Error::Refused(format!(
            "topic {name} holds weirgate's state, and with {now} Kafka could drop some; fix it with: {command}"
        )))
    }

    /// Returns a warning if the topic has too few replicas, and one if a single replica is enough for a write.
    fn replication_warnings(&self, name: &str, topic: &TopicDescription, broker_count: usize) -> Vec<String> {
        let mut warnings = Vec::new();
        let replicas = topic.metadata.fewest_replicas;
        // Two replicas always get the warning, because a cluster of three gives two while one of its brokers is down.
        if replicas == 2 || replicas < broker_count.min(WANTED_REPLICAS) {
            warnings.push(format!(
                "topic {name} has only {replicas} of the 3 replicas that it should, perhaps because a broker was down when it was made; add more with kafka-reassign-partitions.sh"
            ));
        }
        if topic.settings.get("min.insync.replicas").is_some_and(|count| count == "1") {
            let command = self.command_to_set(name, "min.insync.replicas=2");
            warnings.push(format!(
                "one replica of topic {name} is enough for a write, so losing that broker can lose progress. With three replicas: {command}"
            ));
        }
        warnings
    }

    /// Returns the command with which an admin gives a topic `settings`, written as `name=value` with commas between.
    fn command_to_set(&self, name: &str, settings: &str) -> String {
        self.cluster.command("configs", &format!("--alter --topic {name} --add-config {settings}"))
    }
}
