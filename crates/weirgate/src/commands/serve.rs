//! Implements `weirgate serve`, which runs a node until a signal stops it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use weirgate_api::{Error, Reason};
use weirgate_node::Config;

use crate::flags::Target;
use crate::hosting::{DEFAULT_FOLDER, NodeFlags, PortCallers};
use crate::logging::{LogFilter, LogFormat};
use crate::signals::Signals;
use crate::{Exit, folder, listen, registry, settings, web};

/// A server waits this long for its port or its data folder to come free. That is long enough for a command that holds
/// the folder to end, or for a killed server to be gone.
const RELEASE_WAIT: Duration = Duration::from_secs(1);
const RELEASE_RETRY_PAUSE: Duration = Duration::from_millis(20);

pub const EXAMPLES: &str = "\
The data folder is ./weirgate-data unless --data names another. On Kafka tables need --store, and the data
folder has only copies of their files.
The console is at its address. SIGTERM or Ctrl-C stops it cleanly.

A setting that no flag gives comes from a variable such as WEIRGATE_LISTEN, or else from --config.

Examples:
  weirgate serve
  weirgate serve --data /var/lib/weirgate --listen 127.0.0.1:8000
  weirgate serve --kafka kafka-1:9092,kafka-2:9092 -F client.properties --store s3://bucket/weirgate
  weirgate serve --kafka kafka-1:9092 --schema-registry http://registry:8081
  weirgate serve --listen 0.0.0.0:7420 --tokens tokens.toml --tls-cert cert.pem --tls-key key.pem
  weirgate serve --config /etc/weirgate/weirgate.toml";

#[derive(clap::Args)]
pub struct Args {
    /// One port serves gRPC and HTTP; port 0 takes any that is free
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7420")]
    pub listen: String,

    /// Take settings from this TOML file, whose keys are the flags' names
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Allow an address beyond this machine with no tokens. Whoever can reach it can read, write and delete everything
    #[arg(long)]
    pub insecure: bool,

    #[command(flatten)]
    pub node: NodeFlags,
}

impl Args {
    /// Refuses the flags that a server cannot use, warns of likely mistakes, and returns the path of the data folder.
    pub fn check(&self, target: &Target) -> Result<PathBuf, Error> {
        self.node.check_for_server()?;
        settings::warn_of_misspelt_variables::<ServerFlags>();
        if self.node.is_on_kafka() && target.data.is_some() && !self.node.has_store() {
            tracing::warn!("--data is not used, since a node on Kafka keeps its state there");
        }
        if target.server.is_some() {
            return Err(Error::invalid("a node takes its address from --listen, not --server"));
        }
        if target.token.is_some() {
            return Err(Error::invalid("a node takes its tokens from --tokens FILE, not --token"));
        }
        Ok(target.data.clone().unwrap_or_else(|| DEFAULT_FOLDER.into()))
    }
}

pub async fn run(args: Args, target: Target) -> anyhow::Result<Exit> {
    let data = args.check(&target)?;
    let signals = Signals::listen()?;
    let access = args.node.start_access(&args.listen, args.insecure, &target, PortCallers::Everyone)?;
    args.node.make_data_folder_private(&target);
    let addresses = listen::resolve(&args.listen, args.insecure, &args.node.access).await?;
    let listener = retry_while_in_use(async || listen::bind(&args.listen, &addresses).await).await?;
    let address = listener.local_addr()?;
    let scheme = access.scheme();
    let config = args.node.config();
    let node = if args.node.is_on_kafka() {
        let node = args.node.start_on_kafka(&target, listener, access, axum::Router::new()).await?;
        tracing::info!("serving cluster {} on {scheme}://{address}", config.cluster());
        node
    } else {
        let registry = registry::open(&target, args.node.given_settings()?)?;
        let config = Config { bound: Some(address), access, registry, ..config };
        let node = retry_while_in_use(async || folder::hold(&data, config.clone()).await).await?;
        tracing::info!("serving {} on {scheme}://{address}", data.display());
        node.serve_tcp(listener, web::routes());
        node.check_partitions();
        node
    };
    signals.stop.cancelled().await;
    node.stop().await;
    tracing::info!("stopped");
    Ok(Exit::Done)
}

/// Calls `acquire`, and calls it again for up to [`RELEASE_WAIT`] while it fails with [`Reason::Unavailable`].
async fn retry_while_in_use<T>(acquire: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
    let started = Instant::now();
    loop {
        match acquire().await {
            Err(error) if error.reason() == Reason::Unavailable && started.elapsed() < RELEASE_WAIT => {
                tokio::time::sleep(RELEASE_RETRY_PAUSE).await;
            }
            result => return result,
        }
    }
}

/// These are all the flags that a server's variables and config file can give: its own, and some that all commands have.
#[derive(clap::Args)]
#[allow(dead_code, reason = "only its flags are looked at")]
pub struct ServerFlags {
    #[arg(long)]
    data: Option<PathBuf>,
    #[arg(long)]
    tls_ca: Option<PathBuf>,
    #[arg(long)]
    schema_registry: Option<String>,
    #[arg(long, value_enum)]
    log_format: Option<LogFormat>,
    #[arg(long)]
    log_level: Option<LogFilter>,
    #[command(flatten)]
    serve: Args,
}
