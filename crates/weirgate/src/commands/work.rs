use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use serde_json::json;
use weirgate_api::json::BytesAs;
use weirgate_api::text::{self, count};
use weirgate_api::{CreateGroupRequest, Group};
use weirgate_client::Drained;
use weirgate_pool::{Settings, Tally};

use super::group::GroupFlags;
use super::reading;
use crate::cli::{Format, GUARD, named, position, positive_duration};
use crate::connect::Connection;
use crate::signals::Signals;
use crate::{Exit, terminal};

const EXAMPLES: &str = r#"A worker reads one record a line, as JSON, and writes one reply a line:
  {"ack":17}   {"retry":17,"error":"why","delay":"5s"}   {"reject":17,"error":"why"}   {"hold":17,"error":"why"}
where 17 is the record's "id". Any other line that it prints is logged.

With --each the value is on standard input, with no newline added, and WEIRGATE_STREAM, _PARTITION, _OFFSET, _KEY and _ATTEMPT are set. Exit status 0 acks, 65 rejects, and any other retries.

Examples:
  weirgate work orders --workers 8 -- python3 worker.py
  weirgate work orders --drain -- jq -c --unbuffered '{ack: .id}'
  weirgate work orders --group mail --order none --each -- ./send-mail.sh"#;

/// Run a stream's records through worker processes
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    stream: String,

    /// It is made if it is missing. Every `work` of one group shares its records
    #[arg(long, default_value = "default")]
    group: String,

    /// Where a new group starts: start, end, end-N, an offset, @2026-01-31T09:00:00Z or @-2h [default: start]
    #[arg(long, value_name = "POS", value_parser = position)]
    from: Option<String>,

    /// End when all that the stream holds now is finished, held, or behind a held key
    #[arg(long)]
    drain: bool,

    /// Run the command once for each record
    #[arg(long)]
    each: bool,

    /// How many run at once [default: the number of cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=weirgate_pool::MAX_WORKERS as i64))]
    workers: Option<u32>,

    /// A worker that takes longer over a record is killed, and the attempt fails
    #[arg(long, value_name = "D", value_parser = positive_duration, default_value = "5m")]
    timeout: Duration,

    /// How long running records get to finish after SIGTERM or Ctrl-C
    #[arg(long, value_name = "D", value_parser = text::parse_duration, default_value = "25s")]
    grace: Duration,

    /// How keys and values are written; `auto` uses base64 only for what is not UTF-8
    #[arg(long, value_parser = named::<BytesAs>(), default_value = "auto")]
    bytes: BytesAs,

    /// The worker, with its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    settings: GroupFlags,
}

pub async fn run(args: Args, connection: &Connection, format: Format) -> anyhow::Result<Exit> {
    let (signals, started) = (Signals::listen()?, Instant::now());
    let settings = Some(args.settings.to_settings());
    let request = CreateGroupRequest {
        stream: args.stream,
        group: args.group,
        settings,
        from: args.from.unwrap_or_default(),
        or_update: true,
    };
    let group = reading::open_group(connection, request).await?;
    let workers = args
        .workers
        .map_or_else(|| std::thread::available_parallelism().map_or(1, usize::from), |workers| workers as usize);
    let settings = Settings {
        each: args.each,
        timeout: args.timeout,
        bytes: args.bytes,
        ..pool_settings(&group, args.command, workers)?
    };

    let (tally, bar) = (
        Arc::new(Tally::default()),
        terminal::records_bar(args.drain.then(|| group.progress.unwrap_or_default().runnable)),
    );
    let watch = async {
        tokio::select! {
            drained = reading::watch(connection, &group, args.drain, |status| show(&bar, status)) => drained,
            never = follow(&bar, &tally) => match never {},
        }
    };
    let drained = work(connection, &group, settings, &tally, (&signals, args.grace), watch).await;
    drop(bar);

    let drained = drained?;
    let (acked, failed, took) =
        (tally.acked.load(Relaxed), tally.failed.load(Relaxed), text::millis(started.elapsed()));
    let failures = if failed > 0 { format!(", with {}", count(failed, "failed attempt")) } else { String::new() };
    tracing::info!("finished {} in {}{failures}", count(acked, "record"), text::duration(took));
    if args.drain && drained.is_none() {
        tracing::warn!("the drain was stopped before its end; run it again to go on");
    }
    let Drained { held, dead_letters, .. } = drained.unwrap_or_default();
    // With --each, standard output is the commands'.
    if !args.each {
        format.print(
            [json!({"acked": acked, "failed": failed, "held": held, "dead_letters": dead_letters})],
            String::new,
        )?;
    }
    Ok(drained.map_or(Exit::Done, |drained| reading::conclude(connection, &group, drained)))
}

pub fn pool_settings(group: &Group, command: Vec<OsString>, workers: usize) -> std::io::Result<Settings> {
    let guard = vec![std::env::current_exe()?.into(), GUARD.into()];
    Ok(Settings {
        group: group.group.clone(),
        command,
        each: false,
        workers,
        timeout: Duration::MAX,
        bytes: BytesAs::Auto,
        guard,
        inherited: None,
    })
}

/// Runs workers until `until` ends, which gives `Some`, or a signal comes.
pub async fn work<T, E: Into<anyhow::Error>>(
    connection: &Connection,
    group: &Group,
    settings: Settings,
    tally: &Arc<Tally>,
    (signals, grace): (&Signals, Duration),
    until: impl Future<Output = Result<T, E>>,
) -> anyhow::Result<Option<T>> {
    allow_open_files();
    let (reader, mark) = connection.join(group, settings.workers).await?;
    let settings = Settings { inherited: mark.as_ref().map(|mark| mark.lock.clone()), ..settings };
    let abort = signals.abort.child_token();
    let mut pool = std::pin::pin!(weirgate_pool::run(reader.clone(), settings, tally.clone(), abort.clone()));
    let (ending, worked) = tokio::select! {
        ending = until => (ending.map(Some).map_err(Into::into), None),
        worked = &mut pool => (Ok(None), Some(worked)),
        () = signals.stop.cancelled() => {
            tracing::info!("stopping: running records have {} to finish, or until a second signal", text::duration(text::millis(grace)));
            (Ok(None), None)
        }
    };
    reader.stop();
    let worked = match worked {
        Some(worked) => worked,
        None => match tokio::time::timeout(grace, &mut pool).await {
            Ok(worked) => worked,
            Err(_) => {
                abort.cancel();
                pool.await
            }
        },
    };
    let left = reader.leave().await;
    mark.filter(|_| left.is_ok()).into_iter().for_each(|mark| mark.remove());
    worked?;
    left?;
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

async fn follow(bar: &ProgressBar, tally: &Tally) -> std::convert::Infallible {
    while !bar.is_hidden() {
        bar.set_position(tally.acked.load(Relaxed));
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    std::future::pending().await
}

fn show(bar: &ProgressBar, group: &Group) {
    let progress = group.progress.unwrap_or_default();
    let counts = [(progress.delayed, "waiting to retry"), (progress.held, "held"), (progress.dead, "dead")];
    bar.set_message(
        counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("| {} {what} ", text::number(*count)))
            .collect::<String>(),
    );
}
