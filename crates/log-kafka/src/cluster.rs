//! Makes clients of the user's Kafka, and turns their faults into errors that name the fix.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::bindings::rd_kafka_resp_err_t::*;
use weirgate_log::{Error, Result};
use weirgate_tasks::Backoff;

use super::Settings;
use super::native::{Client, Fault};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(6);
const RETRY_FOR: Duration = Duration::from_secs(10);
/// These are the pauses between the tries of a call to Kafka.
pub const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250));
/// The user's settings win over these.
const DEFAULTS: [(&str, &str); 6] = [
    ("client.id", "weirgate"),
    ("reconnect.backoff.max.ms", "1000"),
    ("enable.metrics.push", "false"),
    ("socket.keepalive.enable", "true"),
    ("message.max.bytes", "9000000"),
    ("linger.ms", "1"),
];

/// Otherwise a call that waits for a broker which is down makes librdkafka dial it without pause.
pub const CALLS: &[(&str, &str)] = &[("enable.sparse.connections", "false")];

/// These are settings for one kind of client, which win over the user's.
pub type ClientSettings = Vec<(&'static str, String)>;

/// What a call needs of Kafka's ACLs.
#[derive(Clone, Copy)]
pub enum Need<'a> {
    Topic(&'static str, &'a str),
    Group(&'static str, &'a str),
    Cluster(&'static str),
}

pub struct Cluster {
    pub settings: Settings,
    /// For calls that brokers answer at once, and for those that may wait. One would hold up the other.
    pub quick: Client,
    pub admin: Client,
}

fn client(settings: &Settings, consumes: bool, fixed: &[(&str, &str)]) -> Result<Client> {
    // The OpenSSL that is built in does not know where this system keeps its certificates.
    let probe = settings.get("ssl.ca.pem").is_none().then_some(("ssl.ca.location", "probe"));
    let all = DEFAULTS.into_iter().chain(probe).chain(settings.all()).chain([("allow.auto.create.topics", "false")]);
    let made = Client::new(consumes, all.chain(fixed.iter().copied()));
    made.map_err(|cause| Error::Refused(format!("Kafka's client cannot use its settings: {cause}; check -X and -F")))
}

impl Cluster {
    pub async fn connect(settings: Settings) -> Result<Arc<Self>> {
        // Started this way, OpenSSL is not torn down at exit, under threads that still use it.
        openssl::init();
        let cluster =
            Self { quick: client(&settings, false, CALLS)?, admin: client(&settings, false, CALLS)?, settings };
        let mut trouble = cluster.quick.trouble.clone();
        let is_final = |fault: &Option<Fault>| {
            fault
                .as_ref()
                .is_some_and(|fault| matches!(fault.code, RD_KAFKA_RESP_ERR__AUTHENTICATION | RD_KAFKA_RESP_ERR__SSL))
        };
        let timed_out = Err(Fault::of(RD_KAFKA_RESP_ERR__TIMED_OUT));
        let reached = tokio::select! {
            described = tokio::time::timeout(CONNECT_TIMEOUT, cluster.quick.describe_cluster()) => described.unwrap_or(timed_out),
            _ = trouble.wait_for(is_final) => timed_out,
        };
        reached.map_err(|fault| cluster.explain(fault, Need::Cluster("Describe")))?;
        Ok(Arc::new(cluster))
    }

    pub fn client(&self, consumes: bool, fixed: &[(&str, &str)]) -> Result<Client> {
        client(&self.settings, consumes, fixed)
    }

    /// One of Kafka's own commands, as an admin would run it here.
    pub fn command(&self, tool: &str, arguments: &str) -> String {
        let secure =
            self.settings.get("security.protocol").is_some_and(|protocol| !protocol.eq_ignore_ascii_case("plaintext"));
        let login = if secure { " --command-config admin.properties" } else { "" };
        format!("kafka-{tool}.sh --bootstrap-server {}{login} {arguments}", self.settings.brokers())
    }

    pub fn denied(&self, need: Need<'_>) -> Error {
        let (right, what, flag) = match need {
            Need::Topic(right, name) => (right, format!("topic {name}"), format!("--topic {name}")),
            Need::Group(right, name) => (right, format!("group {name}"), format!("--group {name}")),
            Need::Cluster(right) => (right, "the cluster".into(), "--cluster".into()),
        };
        let user = self.settings.get("sasl.username").unwrap_or("NAME");
        let command = self.command("acls", &format!("--add --allow-principal User:{user} --operation {right} {flag}"));
        // Kafka hides a topic first, so the right that the call itself needs is not known.
        let also = if matches!(need, Need::Topic("Describe", _)) {
            " (Read, which a group needs, and Write each include it)"
        } else {
            ""
        };
        Error::Denied(format!(
            "Kafka's ACLs do not allow {right} on {what}{also}; an admin can grant it with: {command}"
        ))
    }

    pub fn explain(&self, fault: Fault, need: Need<'_>) -> Error {
        match (fault.code, need) {
            (
                RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED
                | RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED
                | RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED,
                _,
            ) => self.denied(need),
            (RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART | RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC, Need::Topic(_, name)) => {
                Error::NoSuchStream(name.into())
            }
            (RD_KAFKA_RESP_ERR_TOPIC_ALREADY_EXISTS, Need::Topic(_, name)) => Error::StreamExists(name.into()),
            (RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE | RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE, Need::Topic(_, name)) => {
                Error::TooLarge(name.into())
            }
            (RD_KAFKA_RESP_ERR_INVALID_TIMESTAMP, Need::Topic(_, name)) => Error::BadRecord(format!(
                "a record cannot be written to topic {name}: its timestamp is too far from the broker's clock; check it, and this machine's clock"
            )),
            (RD_KAFKA_RESP_ERR_INVALID_RECORD | RD_KAFKA_RESP_ERR__INVALID_DIFFERENT_RECORD, Need::Topic(_, name)) => {
                // Where a batch has several bad records, librdkafka gives this code whatever is wrong with them.
                let advice = "check its timestamp, this machine's clock, and what the topic demands of keys and values";
                Error::BadRecord(format!("a record cannot be written to topic {name} ({}); {advice}", fault.text))
            }
            _ if is_passing(&fault) => self.unreachable(fault),
            _ => Error::Refused(format!("Kafka refused: {}", fault.text)),
        }
    }

    fn unreachable(&self, fault: Fault) -> Error {
        let is_silence = (fault.code as i32) < 0;
        let (cause, brokers) =
            (self.quick.trouble.borrow().clone().filter(|_| is_silence).unwrap_or(fault), self.settings.brokers());
        let advice = match cause.code {
            RD_KAFKA_RESP_ERR__AUTHENTICATION => {
                let user = self.settings.get("sasl.username").unwrap_or_default();
                return Error::Denied(format!(
                    "Kafka refused the login of {user:?} ({}); check the user name, the password and sasl.mechanism",
                    cause.text
                ));
            }
            RD_KAFKA_RESP_ERR__SSL if self.settings.trusts_no_root() => {
                "the truststore has no root certificate. Java accepts an intermediate CA alone, but OpenSSL does not, so add the root that signed it"
            }
            RD_KAFKA_RESP_ERR__SSL => {
                "check that this port speaks TLS, and name its CA's certificate with ssl.ca.location or ssl.truststore.location"
            }
            _ if is_silence => {
                "check the address, that the brokers run, that security.protocol is what this port expects, and that their advertised.listeners can be reached from here"
            }
            _ => "it may be electing a leader, or the brokers that have the partition may be down",
        };
        Error::Unreachable(format!("cannot reach Kafka at {brokers} ({}); {advice}", cause.text))
    }
}

/// Whether the same call may well succeed in a moment.
pub fn is_passing(fault: &Fault) -> bool {
    matches!(
        fault.code,
        RD_KAFKA_RESP_ERR__TIMED_OUT
            | RD_KAFKA_RESP_ERR__TIMED_OUT_QUEUE
            | RD_KAFKA_RESP_ERR__MSG_TIMED_OUT
            | RD_KAFKA_RESP_ERR__TRANSPORT
            | RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN
            | RD_KAFKA_RESP_ERR__DESTROY_BROKER
            | RD_KAFKA_RESP_ERR__QUEUE_FULL
            | RD_KAFKA_RESP_ERR__UNKNOWN_PARTITION
            | RD_KAFKA_RESP_ERR__UNKNOWN_BROKER
            | RD_KAFKA_RESP_ERR__NOENT
            | RD_KAFKA_RESP_ERR__FATAL
            | RD_KAFKA_RESP_ERR__PURGE_QUEUE
            | RD_KAFKA_RESP_ERR__PURGE_INFLIGHT
            | RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER
            | RD_KAFKA_RESP_ERR_DUPLICATE_SEQUENCE_NUMBER
            | RD_KAFKA_RESP_ERR_REQUEST_TIMED_OUT
            | RD_KAFKA_RESP_ERR_LEADER_NOT_AVAILABLE
            | RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION
            | RD_KAFKA_RESP_ERR_OFFSET_NOT_AVAILABLE
            | RD_KAFKA_RESP_ERR_FENCED_LEADER_EPOCH
            | RD_KAFKA_RESP_ERR_UNKNOWN_LEADER_EPOCH
            | RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS
            | RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS_AFTER_APPEND
            | RD_KAFKA_RESP_ERR_NOT_CONTROLLER
            | RD_KAFKA_RESP_ERR_NOT_COORDINATOR
            | RD_KAFKA_RESP_ERR_COORDINATOR_NOT_AVAILABLE
            | RD_KAFKA_RESP_ERR_COORDINATOR_LOAD_IN_PROGRESS
    )
}

/// Repeats a call while it fails in a way that may pass, for about ten seconds. The call must be safe to repeat.
pub async fn retry<T, F: Future<Output = Result<T, Fault>>>(call: impl Fn() -> F) -> Result<T, Fault> {
    let started = std::time::Instant::now();
    let mut backoff = RETRY_BACKOFF;
    loop {
        match call().await {
            Err(fault) if is_passing(&fault) && started.elapsed() < RETRY_FOR => backoff.wait().await,
            result => return result,
        }
    }
}
