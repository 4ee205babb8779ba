//! The flags of a node, which `serve`, `doctor` and `work --kafka` share; and starting one on Kafka.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::net::TcpListener;
use weirgate_api::{Error, limits};
use weirgate_log_kafka::{Kafka, Settings};
use weirgate_node::{Access, Config, Location, MAX_SHARDS, Node, from_log};

use crate::flags::Target;
use crate::settings::access::{AccessFlags, warn_if_open};
use crate::web;

pub const DEFAULT_FOLDER: &str = "./weirgate-data";

#[derive(clap::Args)]
#[command(next_help_heading = "Node settings")]
pub struct NodeFlags {
    /// Run on this Kafka: one or more brokers, as HOST:PORT,...
    #[arg(long, value_name = "BROKERS", alias = "bootstrap-server")]
    kafka: Option<String>,

    /// A Kafka client setting, by its Java or librdkafka name; may be repeated, and wins over -F
    // A plain string, so that no error of the parser can quote a secret.
    #[arg(short = 'X', long = "kafka-setting", value_name = "NAME=VALUE")]
    settings: Vec<String>,

    /// A file of Kafka client settings, such as Java's client.properties
    #[arg(short = 'F', long = "kafka-file", value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Let calls change, truncate and delete Kafka's topics
    #[arg(long)]
    pub manage_topics: bool,

    /// Nodes with one name share their groups and cursors, in the topic __NAME [default: weirgate]
    #[arg(long, value_name = "NAME", value_parser = checked(limits::check_cluster_name))]
    cluster: Option<String>,

    /// How many slices the state has; fixed at the first start [default: 8; on Kafka, 16]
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

fn memory_size(text: &str) -> Result<u64, Error> {
    Some(weirgate_api::text::parse_size(text)?)
        .filter(|size| *size >= 1 << 20)
        .ok_or_else(|| Error::invalid("it must be at least 1MiB"))
}

fn checked(check: fn(&str) -> Result<(), Error>) -> impl Fn(&str) -> Result<String, Error> + Clone {
    move |text| check(text).map(|()| text.into())
}

fn check_address(text: &str) -> Result<(), Error> {
    let has_port = text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok_and(|port| port > 0));
    match has_port && !text.contains([',', '/']) && weirgate_client::internal::Address::parse(text, false).is_ok() {
        true => Ok(()),
        false => Err(Error::invalid("write it as HOST:PORT")),
    }
}

/// Whose calls a port takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Port {
    /// It is a pool's, with no node behind it.
    Probes,
    /// The user did not ask for a port, so it does not lend the node's Kafka login to clients.
    Nodes,
    Everyone,
}

impl NodeFlags {
    pub fn is_on_kafka(&self) -> bool {
        self.kafka.is_some() || !self.files.is_empty() || !self.settings.is_empty()
    }

    /// Off Kafka, refuses the flags that would do nothing. A command that is no node refuses them all.
    pub fn check(&self, is_a_node: bool) -> Result<(), Error> {
        let given = [
            ("--manage-topics", self.manage_topics),
            ("--cluster", self.cluster.is_some()),
            ("--advertise", self.advertise.is_some()),
            ("--shards", self.shards.is_some() && !is_a_node),
            ("--node", self.node.is_some() && !is_a_node),
            ("--store", self.store.is_some() && !is_a_node),
            ("--query-memory", self.query_memory.is_some() && !is_a_node),
            ("--query-spill", self.query_spill.is_some() && !is_a_node),
            ("--table-memory", self.table_memory.is_some() && !is_a_node),
        ];
        match given.into_iter().find(|(_, is_given)| *is_given && !self.is_on_kafka()) {
            Some((flag, _)) => {
                Err(Error::invalid(format!("{flag} is for a node on Kafka; add --kafka, or leave it out")))
            }
            None => Ok(()),
        }
    }

    pub fn has_store(&self) -> bool {
        self.store.is_some()
    }

    pub fn config(&self) -> Config {
        let Self { cluster, shards, node, advertise, store, query_memory, query_spill, table_memory, .. } = self;
        Config {
            shards: *shards,
            cluster: cluster.clone(),
            name: node.clone(),
            advertise: advertise.clone(),
            store: store.clone(),
            query_memory: *query_memory,
            query_spill: *query_spill,
            table_memory: *table_memory,
            ..Config::default()
        }
    }

    pub fn start_access(
        &self,
        listen: &str,
        insecure: bool,
        target: &Target,
        port: Port,
    ) -> anyhow::Result<Arc<Access>> {
        let own_names =
            self.advertise.as_deref().into_iter().chain([listen]).filter_map(|address| address.rsplit_once(':'));
        let hosts = self.access.allow_host.iter().cloned().chain(own_names.map(|(host, _)| host.into())).collect();
        let (authority, is_on_kafka) = (target.authority(), self.is_on_kafka());
        let access =
            Access::new(self.access.read(authority.as_deref(), is_on_kafka)?, hosts, insecure, port == Port::Nodes);
        self.access.read_again_at_sighup(access.clone(), authority, is_on_kafka)?;
        Ok(access)
    }

    /// On a node with tokens, makes the data folder so that only its owner can read it, because its files need no token.
    pub fn make_data_folder_private(&self, target: &Target) {
        let keeps_data = !self.is_on_kafka() || self.has_store();
        if self.access.tokens.is_some() && keeps_data {
            let data = target.data.as_deref().unwrap_or(DEFAULT_FOLDER.as_ref());
            // If it cannot be made, opening it says why.
            let _ = DirBuilder::new().recursive(true).mode(0o700).create(data);
            warn_if_open(data);
        }
    }

    pub fn kafka_settings(&self) -> Result<Settings, Error> {
        Settings::read(self.kafka.as_deref(), &self.files, &self.settings).map_err(Error::invalid)
    }

    /// Returns once the node has its shards. It also serves `probes`, and the console.
    pub async fn start_on_kafka(
        &self,
        data: Option<PathBuf>,
        (listener, access): (TcpListener, Arc<Access>),
        probes: axum::Router,
    ) -> anyhow::Result<Node> {
        let settings = self.kafka_settings()?;
        settings.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let log = Kafka::connect(settings, self.manage_topics).await.map_err(from_log)?;
        let (bound, data) = (Some(listener.local_addr()?), data.unwrap_or_else(|| DEFAULT_FOLDER.into()));
        let node = Node::open(Arc::new(log), Config { bound, data, access, ..self.config() }).await?;
        node.serve_tcp(listener, probes.merge(web::routes()));
        Ok(node.join().await?)
    }
}
