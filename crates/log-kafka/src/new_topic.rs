//! Makes a topic, with as much of what weirgate would choose as the cluster's policy allows.

use rdkafka::bindings::rd_kafka_resp_err_t::*;
use weirgate_log::{Error, Result, StreamLayout};

use super::cluster::{Cluster, Need};
use super::native::Fault;
use super::topic_settings::settings_for;

/// Room for the largest record, as a dead letter.
const MAX_MESSAGE_BYTES: u64 = 8 << 20;
/// The least size of a segment, and the greatest of a record, that every managed service is known to allow.
const PORTABLE_SEGMENT_BYTES: u64 = 64 << 20;
const PORTABLE_MESSAGE_BYTES: u64 = 2 << 20;

type Settings = Vec<(&'static str, String)>;

pub struct NewTopic<'a> {
    cluster: &'a Cluster,
    name: &'a str,
    partitions: u32,
    replicas: u32,
    /// The limits that the user asked for. The topic is not made without them.
    required: Settings,
    /// The others. Where a name comes twice, the later value is the second choice.
    wanted: Settings,
}

fn is_refused_setting(fault: &Fault) -> bool {
    matches!(fault.code, RD_KAFKA_RESP_ERR_POLICY_VIOLATION | RD_KAFKA_RESP_ERR_INVALID_CONFIG)
}

fn has(settings: &Settings, name: &str) -> bool {
    settings.iter().any(|(other, _)| *other == name)
}

impl<'a> NewTopic<'a> {
    pub fn new(cluster: &'a Cluster, name: &'a str, layout: StreamLayout, brokers: usize) -> Self {
        let replicas = brokers.clamp(1, 3) as u32;
        let is_limit = |(name, value): &(&str, String)| name.starts_with("retention.") && value != "-1";
        let (required, mut wanted): (Settings, Settings) = settings_for(layout, None).into_iter().partition(is_limit);
        wanted.extend([
            ("segment.bytes", layout.file_size.max(PORTABLE_SEGMENT_BYTES).to_string()),
            ("cleanup.policy", "delete".into()),
            ("max.message.bytes", MAX_MESSAGE_BYTES.to_string()),
            ("max.message.bytes", PORTABLE_MESSAGE_BYTES.to_string()),
            ("unclean.leader.election.enable", "false".into()),
        ]);
        wanted.extend((replicas == 3).then(|| ("min.insync.replicas", "2".into())));
        wanted.extend(super::is_own(name).then(|| ("message.timestamp.type", "LogAppendTime".into())));
        Self { cluster, name, partitions: layout.partitions, replicas, required, wanted }
    }

    pub async fn create(&self, only_check: bool) -> Result<()> {
        let mut settings = self.required.clone();
        for setting in &self.wanted {
            if !has(&settings, setting.0) {
                settings.push(setting.clone());
            }
        }
        let refusal = match self.ask(&settings, only_check).await {
            Err(fault) if is_refused_setting(&fault) => fault,
            made => return made.map_err(|fault| self.explain(fault)),
        };
        let Some(allowed) = self.find_allowed().await.map_err(|fault| self.explain(fault))? else {
            return Err(self.explain(refusal));
        };
        self.ask(&allowed, only_check).await.map_err(|fault| self.explain(fault))?;
        settings.retain(|setting| !allowed.contains(setting));
        let refused = Vec::from_iter(settings.iter().map(|(name, value)| format!("{name}={value}"))).join(", ");
        tracing::warn!("Kafka's policy refuses {refused}, so topic {} goes without", self.name);
        Ok(())
    }

    async fn ask(&self, settings: &Settings, only_check: bool) -> Result<(), Fault> {
        self.cluster.admin.create_topic(self.name, [self.partitions, self.replicas], settings, only_check).await
    }

    async fn is_allowed(&self, settings: &Settings) -> Result<bool, Fault> {
        match self.ask(settings, true).await {
            Err(fault) if is_refused_setting(&fault) => Ok(false),
            checked => checked.map(|()| true),
        }
    }

    /// Adds the wanted settings one at a time. A policy may also demand one, so there is a second pass.
    async fn find_allowed(&self) -> Result<Option<Settings>, Fault> {
        let mut allowed = self.required.clone();
        for setting in self.wanted.iter().chain(&self.wanted) {
            if has(&allowed, setting.0) {
                continue;
            }
            allowed.push(setting.clone());
            if !self.is_allowed(&allowed).await? {
                allowed.pop();
            }
        }
        Ok(self.is_allowed(&allowed).await?.then_some(allowed))
    }

    fn explain(&self, fault: Fault) -> Error {
        let Self { name, partitions, replicas, .. } = self;
        let is_denied = matches!(
            fault.code,
            RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED
                | RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED
                | RD_KAFKA_RESP_ERR_POLICY_VIOLATION
        );
        if !is_denied {
            return self.cluster.explain(fault, Need::Topic("Create", name));
        }
        // The command has only what keeps records safe, since a policy may refuse the rest of an admin too.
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
