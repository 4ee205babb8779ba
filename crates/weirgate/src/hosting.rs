//! Defines the flags of a node, which `serve`, `doctor` and `work --kafka` share, and starts a node on Kafka from them.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use tokio::net::TcpListener;
use weirgate_api::{Error, limits};
use weirgate_log_kafka::{GivenSettings, Kafka, Settings};
use weirgate_node::{Access, Config, Location, MAX_SHARDS, Node, from_log};

use crate::flags::Target;
use crate::settings::access::{AccessFlags, warn_if_world_readable};
use crate::{registry, web};

/// A node that is started without `--data` uses this data folder.
pub const DEFAULT_FOLDER: &str = "./weirgate-data";
/// `--query-memory` and `--table-memory` must be at least this large.
const MIN_MEMORY_BYTES: u64 = 1 << 20;
/// With these permissions, only its owner can use a folder.
const OWNER_ONLY_MODE: u32 = 0o700;

#[derive(clap::Args)]
#[command(next_help_heading = "Node settings")]
pub struct NodeFlags {
    /// Run on this Kafka: one or more brokers, as HOST:PORT,...
    #[arg(long, value_name = "BROKERS", alias = "bootstrap-server")]
    kafka: Option<String>,

    /// A client setting for Kafka or the schema registry, by its Java or librdkafka name; may be repeated, and wins over -F
    // This is parsed later and not by clap, because clap's error would quote the value, which may be a secret.
    #[arg(short = 'X', long = "kafka-setting", value_name = "NAME=VALUE")]
    settings: Vec<String>,

    /// A file of client settings for Kafka or the schema registry, such as Java's client.properties
    #[arg(short = 'F', long = "kafka-file", value_name = "FILE")]
    files: Vec<PathBuf>,

    // The files are read only once, because one may be a pipe.
    #[arg(skip)]
    given: OnceLock<Result<GivenSettings, String>>,

    /// Let calls change, truncate and delete Kafka's topics
    #[arg(long)]
    pub manage_topics: bool,

    /// Nodes with one name share their groups and cursors, in the topic __NAME [default: weirgate]
    #[arg(long, value_name = "NAME", value_parser = checked(limits::check_cluster_name))]
    cluster: Option<String>,

    /// How many shards the state is split into; fixed at the first start [default: 8; on Kafka, 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_SHARDS)))]
    shards: Option<u32>,

    /// This node's name [default: its address]
    #[arg(long, value_name = "NAME", value_parser = checked(limits::check_node_name))]
    node: Option<String>,

    /// Where other nodes reach this one [default: as --listen]
    #[arg(long, value_name = "HOST:PORT", value_parser = checked(check_address))]
    advertise: Option<String>,

    /// Where tables' files are kept. S3 takes its keys, region and endpoint from the AWS_ variables [default: tables, in the data folder; on Kafka, none]
    #[arg(long, value_name = "DIR|s3://BUCKET/PREFIX")]
    store: Option<Location>,

    /// The memory that all queries share [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = memory_size)]
    query_memory: Option<u64>,

    /// The disk space in the data folder that sorts and groups may spill to, together [default: 10GiB]
    #[arg(long, value_name = "SIZE", value_parser = weirgate_api::text::parse_size)]
    query_spill: Option<u64>,

    /// The memory for the rows that all tables have read and not yet stored [default: 512MiB]
    #[arg(long, value_name = "SIZE", value_parser = memory_size)]
    table_memory: Option<u64>,

    #[command(flatten)]
    pub access: AccessFlags,
}

/// Parses a memory budget into bytes.
fn memory_size(text: &str) -> Result<u64, Error> {
    let bytes = weirgate_api::text::parse_size(text)?;
    if bytes < MIN_MEMORY_BYTES {
        return Err(Error::invalid("it must be at least 1MiB"));
    }
    Ok(bytes)
}

/// Returns a parser that accepts, unchanged, any text that passes `check`.
fn checked(check: fn(&str) -> Result<(), Error>) -> impl Fn(&str) -> Result<String, Error> + Clone {
    move |text| check(text).map(|()| text.into())
}

/// Checks that `text` is a single `HOST:PORT`, with no scheme or path.
fn check_address(text: &str) -> Result<(), Error> {
    let has_port = text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok_and(|port| port > 0));
    let is_list_or_url = text.contains([',', '/']);
    if has_port && !is_list_or_url && weirgate_client::internal::Address::parse(text, false).is_ok() {
        Ok(())
    } else {
        Err(Error::invalid("write it as HOST:PORT"))
    }
}

/// Says who may call the port that a process listens on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PortCallers {
    /// The port serves only a pool's probes and metrics. There is no node behind it.
    Probes,
    /// The port serves other nodes and probes, and refuses clients. The user did not ask for a port, so clients must
    /// not be able to use the node's Kafka login through it.
    Nodes,
    /// The port serves clients too.
    Everyone,
}

impl NodeFlags {
    /// Returns true if Kafka is named, or there are client settings that are not only for a schema registry.
    pub fn is_on_kafka(&self) -> bool {
        match self.given_settings() {
            Ok(given) => given.is_some_and(|given| !given.is_only_for_registry()),
            // The error is reported when Kafka's settings are asked for.
            Err(_) => true,
        }
    }

    /// Returns what `--kafka`, `-F` and `-X` give, or `None` if none of them is used.
    pub fn given_settings(&self) -> Result<Option<&GivenSettings>, Error> {
        let is_any_used = self.kafka.is_some() || !self.files.is_empty() || !self.settings.is_empty();
        is_any_used.then(|| self.read_settings()).transpose()
    }

    fn read_settings(&self) -> Result<&GivenSettings, Error> {
        let given = self.given.get_or_init(|| GivenSettings::read(self.kafka.as_deref(), &self.files, &self.settings));
        given.as_ref().map_err(Error::invalid)
    }

    /// Refuses the flags that only work on Kafka, if the server is to run on the embedded log.
    pub fn check_for_server(&self) -> Result<(), Error> {
        self.require_kafka_for("--manage-topics", self.manage_topics)?;
        self.require_kafka_for("--cluster", self.cluster.is_some())?;
        self.require_kafka_for("--advertise", self.advertise.is_some())
    }

    /// Refuses the flags that would have no effect on `work`. Without Kafka it is only a client, so it takes none of a
    /// node's settings.
    pub fn check_for_pool(&self) -> Result<(), Error> {
        self.check_for_server()?;
        self.require_kafka_for("--shards", self.shards.is_some())?;
        self.require_kafka_for("--node", self.node.is_some())?;
        self.require_kafka_for("--store", self.store.is_some())?;
        self.require_kafka_for("--query-memory", self.query_memory.is_some())?;
        self.require_kafka_for("--query-spill", self.query_spill.is_some())?;
        self.require_kafka_for("--table-memory", self.table_memory.is_some())
    }

    fn require_kafka_for(&self, flag: &str, is_given: bool) -> Result<(), Error> {
        if is_given && !self.is_on_kafka() {
            return Err(Error::invalid(format!("{flag} is for a node on Kafka; add --kafka, or leave it out")));
        }
        Ok(())
    }

    pub fn has_store(&self) -> bool {
        self.store.is_some()
    }

    /// Returns the node's configuration as far as these flags give it. The caller adds the address, folder, access
    /// and registry.
    pub fn config(&self) -> Config {
        Config {
            shards: self.shards,
            cluster: self.cluster.clone(),
            name: self.node.clone(),
            advertise: self.advertise.clone(),
            store: self.store.clone(),
            query_memory: self.query_memory,
            query_spill: self.query_spill,
            table_memory: self.table_memory,
            ..Config::default()
        }
    }

    /// Reads the tokens and certificates that guard the port at `listen`, and starts to reload them on SIGHUP.
    pub fn start_access(
        &self,
        listen: &str,
        insecure: bool,
        target: &Target,
        callers: PortCallers,
    ) -> anyhow::Result<Arc<Access>> {
        let tls_ca = target.tls_ca_file();
        let is_on_kafka = self.is_on_kafka();
        let keys = self.access.read_keys(tls_ca.as_deref(), is_on_kafka)?;
        let refuses_clients = callers == PortCallers::Nodes;
        let access = Access::new(keys, self.allowed_hosts(listen), insecure, refuses_clients);
        self.access.reload_on_sighup(access.clone(), tls_ca, is_on_kafka)?;
        Ok(access)
    }

    /// Returns the host names that HTTP clients may use: those of `--allow-host`, `--advertise` and `listen`.
    fn allowed_hosts(&self, listen: &str) -> Vec<String> {
        let mut hosts = self.access.allow_host.clone();
        for address in self.advertise.as_deref().into_iter().chain([listen]) {
            if let Some((host, _port)) = address.rsplit_once(':') {
                hosts.push(host.into());
            }
        }
        hosts
    }

    /// If the node has tokens, creates its data folder so that only the owner can read it, because reading the files
    /// needs no token. A folder that exists is left as it is, with a warning if every user can read it.
    pub fn make_data_folder_private(&self, target: &Target) {
        let keeps_data = !self.is_on_kafka() || self.has_store();
        if self.access.tokens.is_some() && keeps_data {
            let data = target.data.as_deref().unwrap_or(DEFAULT_FOLDER.as_ref());
            // If the folder cannot be created, the node reports why when it opens the folder.
            let _ = DirBuilder::new().recursive(true).mode(OWNER_ONLY_MODE).create(data);
            warn_if_world_readable(data);
        }
    }

    /// Reads the Kafka client's settings from `--kafka`, `-F` and `-X`.
    pub fn kafka_settings(&self) -> Result<Settings, Error> {
        self.read_settings()?.for_kafka().map_err(Error::invalid)
    }

    /// Starts a node on Kafka, and returns once it has claimed its shards. Besides the API, the node serves the routes
    /// of `probes` and the console on `listener`.
    pub async fn start_on_kafka(
        &self,
        target: &Target,
        listener: TcpListener,
        access: Arc<Access>,
        probes: axum::Router,
    ) -> anyhow::Result<Node> {
        let settings = self.kafka_settings()?;
        for warning in &settings.warnings {
            tracing::warn!("{warning}");
        }
        let registry = registry::open(target, self.given_settings()?)?;
        let log = Kafka::connect(settings, self.manage_topics).await.map_err(from_log)?;
        let bound = Some(listener.local_addr()?);
        let data = target.data.clone().unwrap_or_else(|| DEFAULT_FOLDER.into());
        let node = Node::open(Arc::new(log), Config { bound, data, access, registry, ..self.config() }).await?;
        node.serve_tcp(listener, probes.merge(web::routes()));
        Ok(node.join().await?)
    }
}
