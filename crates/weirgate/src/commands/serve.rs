use std::path::PathBuf;
use std::time::{Duration, Instant};

use axum::Router;
use weirgate_api::{Error, Reason};
use weirgate_node::Config;

use crate::cli::Target;
use crate::hosting::{DEFAULT_FOLDER, NodeFlags};
use crate::signals::Signals;
use crate::{Exit, folder, listen};

/// Long enough for a command that has the folder to end, or a killed server to be gone.
const RELEASE_WAIT: Duration = Duration::from_secs(1);

pub const EXAMPLES: &str = "\
The data folder is ./weirgate-data unless --data names another. On Kafka tables need --store, and the data
folder has only copies of their files.
SIGTERM or Ctrl-C stops it cleanly.

Examples:
  weirgate serve
  weirgate serve --data /var/lib/weirgate --listen 127.0.0.1:8000
  weirgate serve --kafka kafka-1:9092,kafka-2:9092 -F client.properties --store s3://bucket/weirgate
  weirgate serve --kafka kafka-1:9092 --listen 0.0.0.0:7420 --advertise node-2:7420 --insecure";

#[derive(clap::Args)]
pub struct Args {
    /// One port serves gRPC and HTTP; port 0 takes any that is free
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7420")]
    pub listen: String,

    /// Allow an address beyond this machine. Whoever can reach it can read, write and delete everything
    #[arg(long)]
    pub insecure: bool,

    #[command(flatten)]
    pub node: NodeFlags,
}

impl Args {
    /// Gives the data folder.
    pub fn check(&self, target: Target) -> Result<PathBuf, Error> {
        self.node.check(true)?;
        if self.node.is_on_kafka() && target.data.is_some() && !self.node.has_store() {
            tracing::warn!("--data is not used, since a node on Kafka keeps its state there");
        }
        match target.server {
            Some(_) => Err(Error::invalid("a node takes its address from --listen, not --server")),
            None => Ok(target.data.unwrap_or_else(|| DEFAULT_FOLDER.into())),
        }
    }
}

pub async fn run(args: Args, target: Target) -> anyhow::Result<Exit> {
    let (data, signals) = (args.check(target)?, Signals::listen()?);
    let addresses = listen::resolve(&args.listen, args.insecure).await?;
    let (listener, config) =
        (patiently(async || listen::bind(&args.listen, &addresses).await).await?, args.node.config());
    let address = listener.local_addr()?;
    let node = if args.node.is_on_kafka() {
        let node = args.node.start_on_kafka(Some(data), listener, Router::new()).await?;
        tracing::info!("serving cluster {} on http://{address}", config.cluster());
        node
    } else {
        let node =
            patiently(async || folder::hold(&data, Config { bound: Some(address), ..config.clone() }).await).await?;
        tracing::info!("serving {} on http://{address}", data.display());
        node.serve_tcp(listener, Router::new());
        node.check_partitions();
        node
    };
    signals.stop.cancelled().await;
    node.stop().await;
    tracing::info!("stopped");
    Ok(Exit::Done)
}

async fn patiently<T>(take: impl AsyncFn() -> Result<T, Error>) -> Result<T, Error> {
    let started = Instant::now();
    loop {
        match take().await {
            Err(error) if error.reason() == Reason::Unavailable && started.elapsed() < RELEASE_WAIT => {
                tokio::time::sleep(Duration::from_millis(20)).await
            }
            result => return result,
        }
    }
}
