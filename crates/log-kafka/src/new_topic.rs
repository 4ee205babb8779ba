//! Creates a topic, with as many of the settings that weirgate would choose as the cluster's policy allows.

use rdkafka::bindings::rd_kafka_resp_err_t::*;
use weirgate_log::{Error, Result, StreamLayout};

use super::cluster::{Cluster, NeededRight};
use super::ffi::{ClientResult, CreateMode, Fault};
use super::topic_settings::{NO_LIMIT, settings_for};

/// A topic with this `max.message.bytes` has room for the largest record, even once that has become a dead letter.
const MAX_MESSAGE_BYTES: u64 = 8 << 20;
/// This is the smallest `segment.bytes` that every managed service is known to allow.
const PORTABLE_SEGMENT_BYTES: u64 = 64 << 20;
/// This is the largest `max.message.bytes` that every managed service is known to allow.
const PORTABLE_MESSAGE_BYTES: u64 = 2 << 20;
/// A topic gets this many replicas, or one on each broker if there are fewer brokers.
const WANTED_REPLICAS: u32 = 3;

/// Lists the name and the value of some of a topic's settings.
type Settings = Vec<(&'static str, String)>;

/// Describes a topic that is about to be created.
pub struct NewTopic<'a> {
    cluster: &'a Cluster,
    name: &'a str,
    partitions: u32,
    replicas: u32,
    /// These are the limits of age and size that the user asked for. The topic is not created without them.
    required: Settings,
    /// The topic goes without any of these that the policy refuses. If a name comes twice, the later value is the
    /// second choice.
    wanted: Settings,
}

/// Returns true if Kafka refused the request because of one of its settings.
fn is_refused_setting(fault: &Fault) -> bool {
    matches!(fault.code, RD_KAFKA_RESP_ERR_POLICY_VIOLATION | RD_KAFKA_RESP_ERR_INVALID_CONFIG)
}

fn has_setting(settings: &Settings, name: &str) -> bool {
    settings.iter().any(|(other, _)| *other == name)
}

impl<'a> NewTopic<'a> {
    pub fn new(cluster: &'a Cluster, name: &'a str, layout: StreamLayout, broker_count: usize) -> Self {
        let replicas = broker_count.clamp(1, WANTED_REPLICAS as usize) as u32;
        let is_limit = |(name, value): &(&str, String)| name.starts_with("retention.") && value != NO_LIMIT;
        let (required, mut wanted): (Settings, Settings) = settings_for(layout, None).into_iter().partition(is_limit);
        wanted.extend([
            ("segment.bytes", layout.file_size.max(PORTABLE_SEGMENT_BYTES).to_string()),
            ("cleanup.policy", "delete".into()),
            ("max.message.bytes", MAX_MESSAGE_BYTES.to_string()),
            ("max.message.bytes", PORTABLE_MESSAGE_BYTES.to_string()),
            ("unclean.leader.election.enable", "false".into()),
        ]);
        if replicas == WANTED_REPLICAS {
            wanted.push(("min.insync.replicas", "2".into()));
        }
        if super::is_internal(name) {
            wanted.push(("message.timestamp.type", "LogAppendTime".into()));
        }
        Self { cluster, name, partitions: layout.partitions, replicas, required, wanted }
    }

    /// Creates the topic with the first choice of every setting. If Kafka refuses a setting, this finds out which ones
    /// it allows, creates the topic with those, and warns of the rest.
    pub async fn create(&self, mode: CreateMode) -> Result<()> {
        let mut settings = self.first_choices();
        let refusal = match self.ask(&settings, mode).await {
            Err(fault) if is_refused_setting(&fault) => fault,
            result => return result.map_err(|fault| self.explain(fault)),
        };
        let Some(allowed) = self.find_allowed().await.map_err(|fault| self.explain(fault))? else {
            return Err(self.explain(refusal));
        };
        self.ask(&allowed, mode).await.map_err(|fault| self.explain(fault))?;
        settings.retain(|setting| !allowed.contains(setting));
        let refused = Vec::from_iter(settings.iter().map(|(name, value)| format!("{name}={value}"))).join(", ");
        tracing::warn!("Kafka's policy refuses {refused}, so topic {} goes without", self.name);
        Ok(())
    }

    /// Returns the required settings, and the first choice for each wanted one.
    fn first_choices(&self) -> Settings {
        let mut settings = self.required.clone();
        for (name, value) in &self.wanted {
            if !has_setting(&settings, name) {
                settings.push((*name, value.clone()));
            }
        }
        settings
    }

    /// Sends one request to create the topic with exactly these settings.
    async fn ask(&self, settings: &Settings, mode: CreateMode) -> ClientResult<()> {
        self.cluster.admin.create_topic(self.name, self.partitions, self.replicas, settings, mode).await
    }

    /// Returns true if Kafka would accept these settings. This does not create the topic.
    async fn is_allowed(&self, settings: &Settings) -> ClientResult<bool> {
        match self.ask(settings, CreateMode::ValidateOnly).await {
            Err(fault) if is_refused_setting(&fault) => Ok(false),
            checked => checked.map(|()| true),
        }
    }

    /// Returns the required settings with as many wanted ones as Kafka accepts, or `None` if it accepts no such list.
    ///
    /// The wanted settings are tried one at a time, in two passes. A policy may demand some setting, and until that has
    /// been added, every other one seems to be refused.
    async fn find_allowed(&self) -> ClientResult<Option<Settings>> {
        let mut allowed = self.required.clone();
        for (name, value) in self.wanted.iter().chain(&self.wanted) {
            if has_setting(&allowed, name) {
                continue;
            }
            allowed.push((*name, value.clone()));
            if !self.is_allowed(&allowed).await? {
                allowed.pop();
            }
        }
        Ok(self.is_allowed(&allowed).await?.then_some(allowed))
    }

    /// Turns a fault into an error. If the ACLs or a policy are in the way, the error has a command for an admin to
    /// run.
    fn explain(&self, fault: Fault) -> Error {
        let Self { name, partitions, replicas, .. } = self;
        let is_denied = matches!(
            fault.code,
            RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED
                | RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED
                | RD_KAFKA_RESP_ERR_POLICY_VIOLATION
        );
        if !is_denied {
            return self.cluster.explain(fault, NeededRight::Topic("Create", name));
        }
        // The command has only the settings that keep records safe, because a policy may refuse the others even to an
        // admin.
        let keeps_records =
            |name: &str| name.starts_with("retention.") || ["cleanup.policy", "min.insync.replicas"].contains(&name);
        let settings = self.required.iter().chain(&self.wanted).filter(|(name, _)| keeps_records(name));
        let settings: String = settings.map(|(name, value)| format!(" --config {name}={value}")).collect();
        let arguments =
            format!("--create --topic {name} --partitions {partitions} --replication-factor {replicas}{settings}");
        let command = self.cluster.command("topics", &arguments);
        Error::Denied(format!(
            "Kafka does not allow Create on topic {name} ({}); an admin can make it with: {command}",
            fault.text
        ))
    }
}
