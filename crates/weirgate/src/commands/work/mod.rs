mod config;
pub mod flags;
mod probes;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use indicatif::ProgressBar;
use serde_json::json;
use tokio::signal::unix::{Signal, SignalKind, signal};
use weirgate_api::text::{self, count};
use weirgate_api::{Error, GetGroupRequest, Group, ProduceRequest, Progress, Reason};
use weirgate_client::Drained;
use weirgate_client::internal::Drain;
use weirgate_pool::{Controls, Handler, Pipeline, Settings, Status};

use self::flags::{PipelineFlags, PoolFlags, SourceFlags};
use super::{call, reading};
use crate::cli::{Format, Target};
use crate::connect::Connection;
use crate::hosting::NodeFlags;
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

SIGHUP replaces the workers one by one. SIGTERM or Ctrl-C stops cleanly."#;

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
    drain: bool,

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
    let (from_file, flags) = match &args.config {
        Some(path) => config::read(path)?,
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
    let exit = Run { connection: &connection, controls, signals, hangups, drains: args.drain }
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
    let access = node.start_access(address, pool.insecure, &target, node.is_on_kafka())?;
    let listener = listen::bind(address, &listen::resolve(address, pool.insecure, &node.access).await?).await?;
    let (bound, scheme) = (listener.local_addr()?, access.scheme());
    if !node.is_on_kafka() {
        tracing::info!("probes and metrics are on {scheme}://{bound}");
        let routes = probes.route("/metrics", axum::routing::get(async || weirgate_node::metrics::page(&[])));
        tokio::spawn(weirgate_node::serve_only(routes, listener, access));
        return Connection::open(target, false);
    }
    anyhow::ensure!(target.server.is_none(), Error::invalid("give --server or --kafka, not both"));
    let own = node.start_on_kafka(target.data, (listener, access), probes).await?;
    tracing::info!("this is a node of cluster {}, on {scheme}://{bound}", node.config().cluster());
    Ok(Connection::to_own(own))
}

struct Run<'a> {
    connection: &'a Connection,
    controls: Arc<Controls>,
    signals: Signals,
    hangups: Signal,
    drains: bool,
}

impl Run<'_> {
    async fn until_it_ends(
        self,
        flags: &[PipelineFlags],
        mut settings: Settings,
        format: Format,
    ) -> anyhow::Result<Exit> {
        let (Self { connection, controls, signals, mut hangups, drains }, started) = (self, Instant::now());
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
                    _ = hangups.recv() => controls.reload.notify_one(),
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
        if drains && drained.is_none() {
            tracing::warn!("the drain was stopped before its end; run it again to go on");
        }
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
        let mut exit = Exit::Done;
        for ((group, drained), status) in groups.iter().zip(drained).zip(&status.pipelines) {
            if reading::conclude(connection, group, drained, had_nothing(group, status.acked)) == Exit::LeftSome {
                exit = Exit::LeftSome;
            }
        }
        Ok(exit)
    }
}

fn runnable(group: &Group) -> u64 {
    group.progress.unwrap_or_default().runnable
}

async fn open_groups(
    connection: &Connection,
    flags: &[PipelineFlags],
    settings: &mut Settings,
) -> anyhow::Result<Vec<Group>> {
    let client = &connection.client;
    // First, since one pipeline may read what another writes.
    for stream in settings.pipelines.iter().filter_map(|pipeline| pipeline.output.as_ref()) {
        // This also shows, before any record runs, whether its token may write there.
        let nothing = ProduceRequest { stream: stream.clone(), create: true, ..ProduceRequest::default() };
        let written = call!(client.streams().produce(nothing));
        if written.as_ref().is_ok_and(|written| written.created) {
            tracing::info!("made stream {stream}, with 1 partition");
        } else if let Err(error) = written {
            anyhow::ensure!(error.reason() == Reason::NoSuchStream, error);
            match client.create_stream(stream, 1).await {
                Ok(()) => tracing::info!("made stream {stream}, with 1 partition"),
                Err(error) => anyhow::ensure!(error.reason() == Reason::StreamExists, error),
            }
        }
    }
    // Under interest, a group that starts late would let records go before one that starts early is there.
    let mut order: Vec<_> = (0..flags.len()).collect();
    order.sort_by_key(|index| flags[*index].source.from.as_deref().map(|from| (from != "start", from == "end")));
    let mut groups = vec![Group::default(); flags.len()];
    for index in order {
        groups[index] =
            reading::open_group(connection, flags[index].to_request(), flags[index].source.from.is_some()).await?;
        Arc::make_mut(&mut settings.pipelines[index]).has_backlog =
            runnable(&groups[index]) > 0 && !groups[index].paused;
    }
    if let Some(stream) = stream_in_a_loop(&settings.pipelines) {
        tracing::warn!(
            "the pipelines' outputs go round in a loop, into {stream}; unless the workers end it, it never ends"
        );
    }
    Ok(groups)
}

fn stream_in_a_loop(pipelines: &[Arc<Pipeline>]) -> Option<&str> {
    let mut left: Vec<_> = pipelines.iter().collect();
    while let Some(unfed) =
        left.iter().position(|one| left.iter().all(|other| other.output.as_ref() != Some(&one.stream)))
    {
        left.swap_remove(unfed);
    }
    left.first().map(|pipeline| &*pipeline.stream)
}

/// With `drains`, it returns when all have drained, and so has what they wrote for each other.
async fn watch(
    connection: &Connection,
    groups: &[Group],
    pipelines: &[Arc<Pipeline>],
    drains: bool,
    bar: &ProgressBar,
) -> Result<Vec<Drained>, Error> {
    let (client, latest) = (&connection.client, std::cell::RefCell::new(vec![Progress::default(); groups.len()]));
    let watch_one = async |index: usize, from: &Group| {
        let seen = |status: &Group| {
            latest.borrow_mut()[index] = status.progress.unwrap_or_default();
            show(bar, &latest.borrow());
        };
        reading::watch(connection, from, drains, seen).await
    };
    // One that is stuck fails the drain, once the others have had theirs.
    let to_its_end = async |(index, group)| match watch_one(index, group).await {
        Err(error) if error.reason() != Reason::Stuck => Err(error),
        ending => Ok(ending),
    };
    let endings = try_join_all(groups.iter().enumerate().map(to_its_end)).await?;
    let mut drained = endings.into_iter().collect::<Result<Vec<_>, _>>()?;
    let is_fed =
        |(_, group): &(usize, &Group)| pipelines.iter().any(|other| other.output.as_ref() == Some(&group.stream));
    let fed: Vec<_> = groups.iter().enumerate().filter(is_fed).collect();
    // No chain is longer than this, unless it is a loop.
    for _ in 0..fed.len() {
        for &(index, at_start) in &fed {
            let request =
                GetGroupRequest { stream: at_start.stream.clone(), group: at_start.group.clone(), top_keys: 0 };
            watch_one(index, &call!(client.groups().get_group(request))?).await?;
            drained[index] = Drain::of_all_in(at_start.clone()).wait(client, |_| {}).await?;
        }
    }
    Ok(drained)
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
    allow_open_files();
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

/// Each worker takes a few descriptors, and the usual soft limit is 1024.
fn allow_open_files() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = Some(8 * weirgate_pool::MAX_WORKERS as u64).min(maximum.or(Some(u64::MAX)));
    if current.is_some() && current < wanted {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: wanted, maximum });
    }
}

async fn follow(bar: &ProgressBar, controls: &Controls) {
    while !bar.is_hidden() {
        bar.set_position(controls.status.lock().pipelines.iter().map(|one| one.acked).sum());
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    std::future::pending().await
}

fn show(bar: &ProgressBar, each: &[Progress]) {
    let mut sum = Progress::default();
    each.iter().for_each(|one| sum.add(one));
    let counts = [(sum.delayed, "waiting to retry"), (sum.held, "held"), (sum.dead, "dead")];
    let counts = counts.into_iter().filter(|(count, _)| *count > 0);
    bar.set_message(counts.map(|(count, what)| format!("| {} {what} ", text::number(count))).collect::<String>());
}
