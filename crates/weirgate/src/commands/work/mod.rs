mod config;
pub mod flags;
mod opening;
mod probes;
mod watching;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::signal::unix::{Signal, SignalKind, signal};
use weirgate_api::text::{self, count};
use weirgate_api::{Error, Group};
use weirgate_client::Drained;
use weirgate_pool::{Controls, Handler, Pipeline, Settings, Status};

use self::flags::{PipelineFlags, PoolFlags, SourceFlags};
use self::opening::{open_groups, runnable};
use self::watching::{follow, watch};
use super::reading;
use crate::connect::Connection;
use crate::flags::{Format, Target};
use crate::hosting::{NodeFlags, Port};
use crate::signals::Signals;
use crate::{Exit, listen, terminal};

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
    #[arg(long, value_name = "FILE", conflicts_with_all = ["stream", "group", "from", "output", "GroupFlags"])]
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
    let (signals, hangups) = (Signals::listen()?, signal(SignalKind::hangup())?);
    args.node.check(false)?;
    let (read, config_file) = args.config.as_deref().map(config::read).transpose()?.unzip();
    let (from_file, flags) = match read {
        Some(read) => read,
        None => {
            let only = PipelineFlags {
                stream: args.stream.unwrap_or_default(),
                source: args.source,
                tasks: args.pool.tasks,
                ..Default::default()
            };
            (PoolFlags::default(), vec![only])
        }
    };
    let pool = args.pool.or(from_file);
    let (settings, controls) = (pool.to_settings(&flags)?, Arc::new(Controls::default()));
    let connection =
        connect(target, &args.node, &pool, probes::start(settings.pipelines.clone(), controls.clone())?).await?;
    let exit = Run { connection: &connection, controls, signals, hangups, config_file, drains: args.drain }
        .until_it_ends(&flags, settings, format)
        .await;
    connection.close().await;
    exit
}

/// A node of its own shares one port with the probes.
async fn connect(
    target: Target,
    node: &NodeFlags,
    pool: &PoolFlags,
    probes: axum::Router,
) -> anyhow::Result<Connection> {
    let Some(address) = pool.listen.as_deref().or(node.is_on_kafka().then_some("127.0.0.1:0")) else {
        let advice = "--tokens and --tls-cert guard the port of --listen; to call a server, give --token or --tls-ca";
        anyhow::ensure!(!node.access.has_keys(), Error::invalid(advice));
        return Connection::open(target, false);
    };
    let port = match (&pool.listen, node.is_on_kafka()) {
        (_, false) => Port::Probes,
        (None, true) => Port::Nodes,
        (Some(_), true) => Port::Everyone,
    };
    let access = node.start_access(address, pool.insecure, &target, port)?;
    let listener = listen::bind(address, &listen::resolve(address, pool.insecure, &node.access).await?).await?;
    let (bound, scheme) = (listener.local_addr()?, access.scheme());
    if !node.is_on_kafka() {
        tracing::info!("probes and metrics are on {scheme}://{bound}");
        let routes = probes.route("/metrics", axum::routing::get(async || weirgate_node::metrics_of_process()));
        weirgate_tasks::spawn("serve probes", weirgate_node::serve_only(routes, listener, access));
        return Connection::open(target, false);
    }
    anyhow::ensure!(target.server.is_none(), Error::invalid("give --server or --kafka, not both"));
    node.make_data_folder_private(&target);
    let own = node.start_on_kafka(target.data, (listener, access), probes).await?;
    tracing::info!("this is a node of cluster {}, on {scheme}://{bound}", node.config().cluster());
    Ok(Connection::to_own(own))
}

struct Run<'a> {
    connection: &'a Connection,
    controls: Arc<Controls>,
    signals: Signals,
    hangups: Signal,
    config_file: Option<config::AsStarted>,
    drains: bool,
}

impl Run<'_> {
    async fn until_it_ends(
        self,
        flags: &[PipelineFlags],
        mut settings: Settings,
        format: Format,
    ) -> anyhow::Result<Exit> {
        let (Self { connection, controls, signals, mut hangups, config_file, drains }, started) =
            (self, Instant::now());
        let groups = open_groups(connection, flags, &mut settings).await?;
        let (pipelines, is_each) = (settings.pipelines.clone(), matches!(settings.handler, Handler::Each(_)));

        let bar = terminal::records_bar(drains.then(|| groups.iter().map(runnable).sum()));
        let watching = async {
            let mut following = std::pin::pin!(follow(&bar, &controls));
            let mut watching = std::pin::pin!(watch(connection, &groups, &pipelines, drains, &bar));
            loop {
                tokio::select! {
                    drained = &mut watching => return drained,
                    () = &mut following => {}
                    _ = hangups.recv() => {
                        config_file.iter().for_each(config::AsStarted::refuse_changes);
                        controls.reload.notify_one();
                    }
                }
            }
        };
        let drained = work(connection, settings, &controls, &signals, watching).await;
        drop(bar);

        let (drained, status) = (drained?, controls.status.lock().clone());
        let (acked, failed) =
            status.pipelines.iter().fold((0, 0), |sums, one| (sums.0 + one.acked, sums.1 + one.failed));
        let failures = if failed > 0 { format!(", with {}", count(failed, "failure")) } else { String::new() };
        tracing::info!(
            "finished {} in {}{failures}",
            count(acked, "record"),
            text::duration(text::millis(started.elapsed()))
        );
        tell_of_shares(&status, &pipelines);
        let mut exit = if drained.is_some() { Exit::Done } else { reading::stopped(drains) };
        let drained = drained.unwrap_or_default();
        // Standard output is the workers', if they use it.
        if !status.has_printed && (!is_each || pipelines.iter().all(|pipeline| pipeline.output.is_some())) {
            let sum = |figure: fn(&Drained) -> u64| drained.iter().map(figure).sum::<u64>();
            let (held, dead_letters, each) =
                (sum(|one| one.held), sum(|one| one.dead_letters), probes::describe_pipelines(&status, &pipelines));
            format.print(
            [json!({"acked": acked, "failed": failed, "held": held, "dead_letters": dead_letters, "pipelines": each})],
            String::new,
        )?;
        }
        let had_nothing = |group: &Group, acked| group.progress.unwrap_or_default().lag == 0 && acked == 0;
        for ((group, drained), status) in groups.iter().zip(drained).zip(&status.pipelines) {
            let ending = reading::conclude(connection, group, drained, had_nothing(group, status.acked));
            if exit != Exit::Failed && ending != Exit::Done {
                exit = ending;
            }
        }
        Ok(exit)
    }
}

fn tell_of_shares(status: &Status, pipelines: &[Arc<Pipeline>]) {
    let total: Duration = status.pipelines.iter().map(|one| one.worker_time).sum();
    for (pipeline, one) in pipelines.iter().zip(&status.pipelines).filter(|_| pipelines.len() > 1 && !total.is_zero()) {
        let (share, waited) =
            (100.0 * one.worker_time.div_duration_f64(total), text::duration(text::millis(one.longest_wait())));
        let (stream, group, records) = (&pipeline.stream, &pipeline.group, count(one.acked, "record"));
        tracing::info!("  {stream} {group}: {records}, {share:.0}% of worker time, longest wait {waited}");
    }
}

/// Runs workers until `until` ends, which gives `Some`, or a signal comes.
pub async fn work<T, E: Into<anyhow::Error>>(
    connection: &Connection,
    mut settings: Settings,
    controls: &Arc<Controls>,
    signals: &Signals,
    until: impl Future<Output = Result<T, E>>,
) -> anyhow::Result<Option<T>> {
    let (mark, grace) = (connection.mark()?, text::duration(text::millis(settings.grace)));
    if let Some(mark) = &mark {
        (settings.reader, settings.inherited) = (mark.id, Some(mark.lock.clone()));
    }
    let steering = async {
        let ending = tokio::select! {
            ending = until => ending.map(Some).map_err(Into::into),
            () = controls.stop.cancelled() => Ok(None),
            () = signals.stop.cancelled() => {
                tracing::info!("stopping: running records have {grace} to finish, or until a second signal");
                Ok(None)
            }
        };
        controls.stop.cancel();
        controls.abort.run_until_cancelled(signals.abort.cancelled()).await;
        controls.abort.cancel();
        ending
    };
    let working = async {
        let _when_it_ends = [&controls.stop, &controls.abort].map(|token| token.drop_guard_ref());
        weirgate_pool::run(connection.client.clone(), settings, controls.clone()).await
    };
    let (ending, worked) = tokio::join!(steering, working);
    mark.filter(|_| worked.is_ok()).into_iter().for_each(|mark| mark.remove());
    worked?;
    ending
}
