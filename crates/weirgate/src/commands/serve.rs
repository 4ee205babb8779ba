use std::time::{Duration, Instant};

use weirgate_api::{Error, Reason};

use crate::cli::Target;
use crate::signals::Signals;
use crate::{Exit, folder};

const DEFAULT_FOLDER: &str = "./weirgate-data";
/// Long enough for a command that has the folder to end, or a killed server to be gone.
const LOCK_WAIT: Duration = Duration::from_secs(1);

const EXAMPLES: &str = "\
The data folder is ./weirgate-data unless --data names another. SIGTERM or Ctrl-C stops it cleanly.

Examples:
  weirgate serve
  weirgate serve --data /var/lib/weirgate --listen 127.0.0.1:8000";

/// Run a server on the embedded log
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// One port serves gRPC and HTTP; port 0 takes any that is free
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7420")]
    listen: String,

    /// How many slices the groups' state has; fixed when the folder is made [default: 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(weirgate_node::MAX_SHARDS)))]
    shards: Option<u32>,

    /// Allow an address beyond this machine. Whoever can reach it can read, write and delete everything
    #[arg(long)]
    insecure: bool,
}

pub async fn run(Args { listen, shards, insecure }: Args, target: Target) -> anyhow::Result<Exit> {
    if target.server.is_some() {
        return Err(Error::invalid("`serve` takes its address from --listen, not --server").into());
    }
    let addresses = crate::listen::resolve(&listen, insecure).await?;
    let signals = Signals::listen()?;
    let (data, started) = (target.data.unwrap_or_else(|| DEFAULT_FOLDER.into()), Instant::now());
    let node = loop {
        match folder::hold(&data, shards).await {
            Err(error) if error.reason() == Reason::Unavailable && started.elapsed() < LOCK_WAIT => {
                tokio::time::sleep(Duration::from_millis(20)).await
            }
            result => break result?,
        }
    };
    let listener = crate::listen::bind(&listen, &addresses).await?;
    tracing::info!("serving {} on http://{}", data.display(), listener.local_addr()?);
    node.serve_tcp(listener);
    node.check_partitions();

    signals.stop.cancelled().await;
    node.stop().await;
    tracing::info!("stopped");
    Ok(Exit::Done)
}
