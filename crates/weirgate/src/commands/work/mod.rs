//! Implements `weirgate work`, which runs records through a pool of workers. The pool itself is in `weirgate-pool`.

mod config;
pub mod flags;
mod opening;
mod probes;
mod summary;
mod watching;

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use tokio::signal::unix::{Signal, SignalKind, signal};
use weirgate_api::{Error, text};
use weirgate_pool::{Controls, Handler, Settings};

use self::config::{ConfigAtStart, PoolConfig};
use self::flags::{PipelineFlags, PoolFlags, SourceFlags};
use self::opening::{open_groups, runnable_records};
use self::summary::Summary;
use self::watching::{show_acked_records, watch_groups};
use crate::connect::{Connection, OnMissingFolder};
use crate::flags::{Format, Target};
use crate::hosting::{NodeFlags, PortCallers};
use crate::signals::Signals;
use crate::{Exit, listen, terminal};

/// With `--kafka` and no `--listen`, the pool's own node listens on any free port of the loopback address.
const DEFAULT_NODE_ADDRESS: &str = "127.0.0.1:0";

const EXAMPLES: &str = r#"A worker reads one record a line, as JSON, and writes one reply a line:
  {"ack":17}   {"retry":17,"error":"why","delay":"5s"}   {"reject":17,"error":"why"}   {"hold":17,"error":"why"}
where 17 is the record's "id". Any other line that it prints is logged.

With --each the value is on standard input, with no newline added, and WEIRGATE_STREAM, _PARTITION, _OFFSET, _KEY and _ATTEMPT are set. Exit status 0 acks, 65 rejects, and any other retries.

Examples:
  weirgate work orders --workers 8 -- python3 worker.py
  weirgate work orders --drain -- jq -c --unbuffered '{ack: .id}'
  weirgate work orders --group mail --order none --each -- ./send-mail.sh
  weirgate work orders --group hooks --workers 32 --url http://127.0.0.1:8080/orders
  weirgate work --config pool.toml
  weirgate work orders --kafka kafka-1:9092 --from end -- python3 worker.py

With --kafka it needs no server: it is a node itself, and shares its group with every other node.

A config file gives several pipelines one pool. Its keys are the flags' names:
  [pool]
  command = ["python3", "worker.py"]
  [[pipeline]]
  stream = "payments"
  priority = 1      # lower runs first; default 10
  weight = 3        # its share of worker time within a priority; default 1
  max-workers = 8

SIGHUP replaces the workers one by one, once a new one works. SIGTERM or Ctrl-C stops cleanly."#;

/// Run streams' records through worker processes, or a URL
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[arg(required_unless_present = "config")]
    stream: Option<String>,

    /// Take the pipelines and the pool's settings from this TOML file; pool settings that are given here win
    #[arg(long, value_name = "FILE", conflicts_with_all = ["stream", "group", "from", "output", "decode", "DecodingFlags", "GroupFlags"])]
    config: Option<PathBuf>,

    /// End when all that the stream holds now is finished, held, or behind a held key
    #[arg(long)]
    pub drain: bool,

    #[command(flatten)]
    source: SourceFlags,

    #[command(flatten)]
    pool: PoolFlags,

    #[command(flatten)]
    node: NodeFlags,
}

pub async fn run(args: Args, target: Target, format: Format) -> anyhow::Result<Exit> {
    let signals = Signals::listen()?;
    let hangups = signal(SignalKind::hangup())?;
    args.node.check_for_pool()?;
    let (config, config_at_start) = match &args.config {
        Some(path) => {
            let (config, at_start) = config::read(path)?;
            (config, Some(at_start))
        }
        None => {
            let only_pipeline = PipelineFlags {
                stream: args.stream.unwrap_or_default(),
                source: args.source,
                tasks: args.pool.tasks,
                ..Default::default()
            };
            (PoolConfig { pool: PoolFlags::default(), pipelines: vec![only_pipeline] }, None)
        }
    };
    let pool = args.pool.or(config.pool);
    let settings = pool.to_settings(&config.pipelines)?;
    let controls = Arc::new(Controls::default());
    let probe_routes = probes::start(settings.pipelines.clone(), controls.clone())?;
    let connection = connect(target, &args.node, &pool, probe_routes).await?;
    let pool_run =
        PoolRun { connection: &connection, controls, signals, hangups, config_at_start, is_drain: args.drain };
    let result = pool_run.run(&config.pipelines, settings, format).await;
    connection.close().await;
    result
}

/// Connects to the pool's server or data folder, or with `--kafka` starts a node in this process.
///
/// It also serves `probe_routes` if there is a port. A node in this process shares its one port with them.
async fn connect(
    target: Target,
    node: &NodeFlags,
    pool: &PoolFlags,
    probe_routes: axum::Router,
) -> anyhow::Result<Connection> {
    let (address, callers) = match pool.listen.as_deref() {
        Some(address) if node.is_on_kafka() => (address, PortCallers::Everyone),
        Some(address) => (address, PortCallers::Probes),
        None if node.is_on_kafka() => (DEFAULT_NODE_ADDRESS, PortCallers::Nodes),
        None => return connect_without_port(target, node),
    };
    let access = node.start_access(address, pool.insecure, &target, callers)?;
    let addresses = listen::resolve(address, pool.insecure, &node.access).await?;
    let listener = listen::bind(address, &addresses).await?;
    let bound = listener.local_addr()?;
    let scheme = access.scheme();
    if !node.is_on_kafka() {
        tracing::info!("probes and metrics are on {scheme}://{bound}");
        let routes = probe_routes.route("/metrics", axum::routing::get(async || weirgate_node::metrics_of_process()));
        weirgate_tasks::spawn("serve probes", weirgate_node::serve_only(routes, listener, access));
        return Connection::open(target, node.given_settings()?, OnMissingFolder::Fail);
    }
    if target.server.is_some() {
        return Err(Error::invalid("give --server or --kafka, not both").into());
    }
    node.make_data_folder_private(&target);
    let own_node = node.start_on_kafka(&target, listener, access, probe_routes).await?;
    tracing::info!("this is a node of cluster {}, on {scheme}://{bound}", node.config().cluster());
    Ok(Connection::to_own_node(own_node))
}

/// Connects a pool that listens on no port, and so refuses the flags that guard one.
fn connect_without_port(target: Target, node: &NodeFlags) -> anyhow::Result<Connection> {
    if node.access.has_keys() {
        let advice = "--tokens and --tls-cert guard the port of --listen; to call a server, give --token or --tls-ca";
        return Err(Error::invalid(advice).into());
    }
    Connection::open(target, node.given_settings()?, OnMissingFolder::Fail)
}

/// Holds what `work` needs while its pool runs.
struct PoolRun<'a> {
    connection: &'a Connection,
    controls: Arc<Controls>,
    signals: Signals,
    /// This receives SIGHUP, which makes the pool replace its workers.
    hangups: Signal,
    /// This is set if the pool was started with `--config`.
    config_at_start: Option<ConfigAtStart>,
    is_drain: bool,
}

impl PoolRun<'_> {
    /// Opens the groups, runs the pool until a drain ends or a signal stops it, and reports what it has done.
    async fn run(self, flags: &[PipelineFlags], mut settings: Settings, format: Format) -> anyhow::Result<Exit> {
        let Self { connection, controls, signals, mut hangups, config_at_start, is_drain } = self;
        let started = Instant::now();
        let groups = open_groups(connection, flags, &mut settings).await?;
        let pipelines = settings.pipelines.clone();
        let is_each = matches!(settings.handler, Handler::Each(_));

        let total_records = is_drain.then(|| groups.iter().map(runnable_records).sum());
        let bar = terminal::records_bar(total_records);
        let until_drained = async {
            let mut showing_acks = pin!(show_acked_records(&bar, &controls));
            let mut watching = pin!(watch_groups(connection, &groups, &pipelines, is_drain, &bar));
            loop {
                tokio::select! {
                    drained = &mut watching => return drained,
                    () = &mut showing_acks => {}
                    _ = hangups.recv() => {
                        if let Some(config) = &config_at_start {
                            config.report_ignored_changes();
                        }
                        controls.reload.notify_one();
                    }
                }
            }
        };
        let result = run_pool_until(connection, settings, &controls, &signals, until_drained).await;
        drop(bar);
        let drained = result?;

        let status = controls.status.lock().clone();
        let elapsed = started.elapsed();
        let summary = Summary { pipelines, groups_at_start: groups, status, elapsed, is_drain, drained, is_each };
        summary.report(connection, format)
    }
}

/// Runs a pool until the future `until` ends, a signal comes, or the pool fails. Then waits for the pool to stop.
///
/// Returns the value of `until`, or `None` if the pool was stopped before `until` ended.
pub async fn run_pool_until<T, E: Into<anyhow::Error>>(
    connection: &Connection,
    mut settings: Settings,
    controls: &Arc<Controls>,
    signals: &Signals,
    until: impl Future<Output = Result<T, E>>,
) -> anyhow::Result<Option<T>> {
    let reader_lock = connection.create_reader_lock()?;
    if let Some(reader_lock) = &reader_lock {
        settings.reader = reader_lock.id;
        settings.inherited = Some(reader_lock.lock.clone());
    }
    let grace = text::duration(text::millis(settings.grace));
    let stopping = async {
        let until_result = tokio::select! {
            result = until => result.map(Some).map_err(Into::into),
            () = controls.stop.cancelled() => Ok(None),
            () = signals.stop.cancelled() => {
                tracing::info!("stopping: running records have {grace} to finish, or until a second signal");
                Ok(None)
            }
        };
        controls.stop.cancel();
        // Wait for a second signal, unless the pool ends first. The pool's end cancels `controls.abort`, below.
        controls.abort.run_until_cancelled(signals.abort.cancelled()).await;
        controls.abort.cancel();
        until_result
    };
    let working = async {
        // These guards cancel both tokens when the pool ends, for whatever reason, so that `stopping` ends too.
        let _cancel_on_drop = [controls.stop.drop_guard_ref(), controls.abort.drop_guard_ref()];
        weirgate_pool::run(connection.client.clone(), settings, controls.clone()).await
    };
    let (until_result, pool_result) = tokio::join!(stopping, working);
    // A pool that has failed may not have left its groups. Its lock file stays, so that the node sees that it is dead.
    pool_result?;
    if let Some(reader_lock) = reader_lock {
        reader_lock.remove();
    }
    until_result
}
