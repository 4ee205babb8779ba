//! Creates the clients of the user's Kafka, retries their calls, and turns their faults into errors that name the fix.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::bindings::rd_kafka_resp_err_t::*;
use weirgate_log::{Error, Result};
use weirgate_tasks::Backoff;

use super::Settings;
use super::ffi::{Client, ClientKind, ClientResult, Fault};

/// Connecting fails if no broker has answered within this time.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(6);
/// [`retry`] begins no new try after this long.
const RETRY_FOR: Duration = Duration::from_secs(10);
/// These are the pauses between the tries of a call to Kafka.
pub const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250)).growing_by(1.25);
/// Every client has these settings, unless the user's own say otherwise.
const DEFAULT_SETTINGS: [(&str, &str); 6] = [
    ("client.id", "weirgate"),
    ("reconnect.backoff.max.ms", "1000"),
    ("enable.metrics.push", "false"),
    ("socket.keepalive.enable", "true"),
    ("message.max.bytes", "9000000"),
    ("linger.ms", "1"),
];

/// A client that makes admin calls stays connected to every broker. Otherwise a call that waits for a broker which is
/// down would make librdkafka dial that broker without pause.
pub const ADMIN_CLIENT_SETTINGS: &[(&str, &str)] = &[("enable.sparse.connections", "false")];

/// These are settings for one kind of client, which win over the user's.
pub type ClientSettings = Vec<(&'static str, String)>;

/// Says which right a call needs in Kafka's ACLs, so that an error can say how to grant it.
///
/// Each variant starts with the right's name in Kafka's tools, such as `"Read"`.
#[derive(Clone, Copy)]
pub enum NeededRight<'a> {
    /// The call needs this right on the topic of this name.
    Topic(&'static str, &'a str),
    /// The call needs this right on the consumer group of this name.
    Group(&'static str, &'a str),
    /// The call needs this right on the cluster.
    Cluster(&'static str),
}

/// Holds the user's settings for their Kafka cluster, and two clients for admin calls.
pub struct Cluster {
    pub settings: Settings,
    /// This client makes the calls that brokers answer at once.
    pub quick: Client,
    /// This client makes the calls that may take long, which would hold up the quick ones if they shared a client.
    pub admin: Client,
}

/// Creates a client. The user's settings win over the defaults, and `overrides` win over the user's.
fn new_client(user_settings: &Settings, kind: ClientKind, overrides: &[(&str, &str)]) -> Result<Client> {
    let mut settings: Vec<(&str, &str)> = DEFAULT_SETTINGS.to_vec();
    if user_settings.get("ssl.ca.pem").is_none() {
        // The OpenSSL that is built in does not know where this system keeps its certificates, so have librdkafka look.
        settings.push(("ssl.ca.location", "probe"));
    }
    settings.extend(user_settings.all());
    settings.push(("allow.auto.create.topics", "false"));
    settings.extend_from_slice(overrides);
    let client = Client::new(kind, settings.into_iter());
    client.map_err(|cause| Error::Refused(format!("Kafka's client cannot use its settings: {cause}; check -X and -F")))
}

impl Cluster {
    /// Creates the admin clients, and waits until a broker answers. It fails early if the login or TLS fails.
    pub async fn connect(settings: Settings) -> Result<Arc<Self>> {
        // If OpenSSL is initialised by this call, it is not torn down at exit while librdkafka's threads still use it.
        openssl::init();
        let quick = new_client(&settings, ClientKind::Producer, ADMIN_CLIENT_SETTINGS)?;
        let admin = new_client(&settings, ClientKind::Producer, ADMIN_CLIENT_SETTINGS)?;
        let cluster = Self { settings, quick, admin };
        let mut last_fault = cluster.quick.last_fault.clone();
        let is_login_or_tls = |fault: &Option<Fault>| {
            fault
                .as_ref()
                .is_some_and(|fault| matches!(fault.code, RD_KAFKA_RESP_ERR__AUTHENTICATION | RD_KAFKA_RESP_ERR__SSL))
        };
        // Both failures count as a timeout here, because `explain` reports the connection's own fault in place of that.
        let timed_out = Err(Fault::of(RD_KAFKA_RESP_ERR__TIMED_OUT));
        let reached = tokio::select! {
            described = tokio::time::timeout(CONNECT_TIMEOUT, cluster.quick.describe_cluster()) => {
                described.unwrap_or(timed_out)
            }
            _ = last_fault.wait_for(is_login_or_tls) => timed_out,
        };
        reached.map_err(|fault| cluster.explain(fault, NeededRight::Cluster("Describe")))?;
        Ok(Arc::new(cluster))
    }

    /// Creates another client of this cluster. `overrides` win over the user's settings.
    pub fn new_client(&self, kind: ClientKind, overrides: &[(&str, &str)]) -> Result<Client> {
        new_client(&self.settings, kind, overrides)
    }

    /// Returns the command line with which an admin would run `kafka-{tool}.sh` on this cluster, for use in an error.
    pub fn command(&self, tool: &str, arguments: &str) -> String {
        let is_secure =
            self.settings.get("security.protocol").is_some_and(|protocol| !protocol.eq_ignore_ascii_case("plaintext"));
        let login = if is_secure { " --command-config admin.properties" } else { "" };
        format!("kafka-{tool}.sh --bootstrap-server {}{login} {arguments}", self.settings.brokers())
    }

    /// Returns the error which says that a right is missing, with the command that grants it.
    pub fn denied(&self, needed: NeededRight<'_>) -> Error {
        let (right, what, flag) = match needed {
            NeededRight::Topic(right, name) => (right, format!("topic {name}"), format!("--topic {name}")),
            NeededRight::Group(right, name) => (right, format!("group {name}"), format!("--group {name}")),
            NeededRight::Cluster(right) => (right, "the cluster".into(), "--cluster".into()),
        };
        let user = self.settings.get("sasl.username").unwrap_or("NAME");
        let command = self.command("acls", &format!("--add --allow-principal User:{user} --operation {right} {flag}"));
        // Without Describe, Kafka hides the topic before the caller's real request is made. So it is not known here
        // whether that request needs Read or Write, and the error mentions both.
        let also = if matches!(needed, NeededRight::Topic("Describe", _)) {
            " (Read, which a group needs, and Write each include it)"
        } else {
            ""
        };
        Error::Denied(format!(
            "Kafka's ACLs do not allow {right} on {what}{also}; an admin can grant it with: {command}"
        ))
    }

    /// Turns a call's fault into an error for the user. `needed` also says which topic or group the call was about.
    pub fn explain(&self, fault: Fault, needed: NeededRight<'_>) -> Error {
        match (fault.code, needed) {
            (
                RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED
                | RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED
                | RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED,
                _,
            ) => self.denied(needed),
            (
                RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART | RD_KAFKA_RESP_ERR__UNKNOWN_TOPIC,
                NeededRight::Topic(_, name),
            ) => Error::NoSuchStream(name.into()),
            (RD_KAFKA_RESP_ERR_TOPIC_ALREADY_EXISTS, NeededRight::Topic(_, name)) => Error::StreamExists(name.into()),
            (
                RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE | RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE,
                NeededRight::Topic(_, name),
            ) => Error::TooLarge(name.into()),
            (RD_KAFKA_RESP_ERR_INVALID_TIMESTAMP, NeededRight::Topic(_, name)) => Error::BadRecord(format!(
                "a record cannot be written to topic {name}: its timestamp is too far from the broker's clock; check it, and this machine's clock"
            )),
            (
                RD_KAFKA_RESP_ERR_INVALID_RECORD | RD_KAFKA_RESP_ERR__INVALID_DIFFERENT_RECORD,
                NeededRight::Topic(_, name),
            ) => {
                // If a batch has several bad records, librdkafka reports this code no matter what is wrong with them.
                // So the advice has to cover every cause.
                let advice = "check its timestamp, this machine's clock, and what the topic demands of keys and values";
                Error::BadRecord(format!("a record cannot be written to topic {name} ({}); {advice}", fault.text))
            }
            _ if is_transient(&fault) => self.explain_transient(fault),
            _ => Error::Refused(format!("Kafka refused: {}", fault.text)),
        }
    }

    /// Explains a fault that may be temporary, with advice that depends on how far the call got.
    fn explain_transient(&self, fault: Fault) -> Error {
        // A negative code is librdkafka's own, so no broker has answered. The last fault of a connection then says
        // more.
        let is_unanswered = (fault.code as i32) < 0;
        let connection_fault = if is_unanswered { self.quick.last_fault.borrow().clone() } else { None };
        let cause = connection_fault.unwrap_or(fault);
        let brokers = self.settings.brokers();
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
            _ if is_unanswered => {
                "check the address, that the brokers run, that security.protocol is what this port expects, and that their advertised.listeners can be reached from here"
            }
            _ => "it may be electing a leader, or the brokers that have the partition may be down",
        };
        Error::Unreachable(format!("cannot reach Kafka at {brokers} ({}); {advice}", cause.text))
    }
}

/// Returns true if the fault may be temporary, so that the same call may well succeed in a moment.
pub fn is_transient(fault: &Fault) -> bool {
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

/// Repeats a call while it fails with a transient fault, for about ten seconds. The call must be safe to repeat.
pub async fn retry<T, F: Future<Output = ClientResult<T>>>(call: impl Fn() -> F) -> ClientResult<T> {
    let started = std::time::Instant::now();
    let mut backoff = RETRY_BACKOFF;
    loop {
        match call().await {
            Err(fault) if is_transient(&fault) && started.elapsed() < RETRY_FOR => backoff.wait().await,
            result => return result,
        }
    }
}
