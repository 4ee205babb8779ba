use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use indicatif::ProgressBar;
use weirgate_api::json::BytesAs;
use weirgate_api::{CreateGroupRequest, Join, text};
use weirgate_client::internal::Reader;
use weirgate_client::{Client, Record, Subscription, Verdict};

use super::reading;
use crate::connect::Connection;
use crate::flags::{Format, POSITIONS, duration_limit, named, position};
use crate::signals::Signals;
use crate::{Exit, terminal};

/// A cursor moves on each time that this much has been printed.
const CURSOR_STEP_BYTES: usize = 16 << 10;

const EXAMPLES: &str = "\
Examples:
  weirgate consume orders --drain                  all that is there now
  weirgate consume orders --from end-10            the last ten of each partition, then follow
  weirgate consume orders --from @-2h --key c-7 --format json
  weirgate consume orders --cursor audit --drain   what is new since the last time
  weirgate consume orders --group export --ack --drain >> orders.jsonl";

/// Print a stream's values, or with --format json its whole records
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    stream: String,

    #[arg(long, value_name = "POS", value_parser = position, help = format!("{POSITIONS} [default: start]"))]
    from: Option<String>,

    /// Only this partition
    #[arg(long, value_name = "P", conflicts_with = "group")]
    partition: Option<u32>,

    /// Only records with this key
    #[arg(long, conflicts_with = "group")]
    key: Option<OsString>,

    /// Go on from this cursor, and move it past what is printed; where it is missing, it is made at --from
    #[arg(long, value_name = "ID", conflicts_with = "group", value_parser = cursor_id)]
    cursor: Option<String>,

    /// With --cursor: delete it once it has been unused for this long
    #[arg(long, value_name = "D|unlimited", requires = "cursor", value_parser = duration_limit)]
    ttl: Option<u64>,

    /// Read as one of this group's readers; it is made if it is missing
    #[arg(long, requires = "ack")]
    group: Option<String>,

    /// With --group: ack each record once it is printed
    #[arg(long, requires = "group")]
    ack: bool,

    /// End after what the stream holds now, rather than following it
    #[arg(long)]
    drain: bool,

    /// End after this many records
    #[arg(long, value_name = "N")]
    count: Option<u64>,

    /// How --format json writes keys and values; `auto` uses base64 only for what is not UTF-8
    #[arg(long, value_parser = named::<BytesAs>(), default_value = "auto")]
    bytes: BytesAs,
}

fn cursor_id(id: &str) -> Result<String, weirgate_api::Error> {
    weirgate_api::limits::check_cursor_id(id).map(|()| id.into())
}

struct Printer {
    format: Format,
    bytes: BytesAs,
    is_terminal: bool,
    left: u64,
    piece_bytes: usize,
}

impl Printer {
    /// Prints no more once it has `piece_bytes`, and gives how many it printed.
    async fn print(&mut self, records: impl IntoIterator<Item = Record>) -> io::Result<u64> {
        let (mut text, mut printed) = (Vec::new(), 0);
        for record in records.into_iter().take(self.left.try_into().unwrap_or(usize::MAX)) {
            let value = record.value().unwrap_or_default();
            match self.format {
                Format::Json => {
                    text.push(b'{');
                    record.write_json_fields(&mut text, self.bytes);
                    text.push(b'}');
                }
                _ if self.is_terminal => text.extend_from_slice(text::printable(value).as_bytes()),
                _ => text.extend_from_slice(value),
            }
            text.push(b'\n');
            printed += 1;
            if text.len() >= self.piece_bytes {
                break;
            }
        }
        self.left -= printed;
        // On another thread, so that a signal is heard while a pipe is full.
        let write = move || crate::output::write(&text).and_then(|()| io::stdout().flush());
        weirgate_tasks::spawn_blocking("print records", write)
            .await?
            .map(|()| printed)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot write to standard output: {error}")))
    }

    /// On a terminal the records themselves show the progress.
    fn bar(&self, total: Option<u64>) -> ProgressBar {
        if self.is_terminal || total.is_none() { ProgressBar::hidden() } else { terminal::records_bar(total) }
    }
}

pub async fn run(args: Args, connection: &Connection, format: Format) -> anyhow::Result<Exit> {
    let mut printer = Printer {
        format,
        bytes: args.bytes,
        is_terminal: io::stdout().is_terminal(),
        left: args.count.unwrap_or(u64::MAX),
        piece_bytes: if args.cursor.is_some() { CURSOR_STEP_BYTES } else { usize::MAX },
    };
    let signals = Signals::listen()?;
    let Some(group) = args.group.clone() else {
        return read_alone(args, &connection.client, &mut printer, &signals).await;
    };

    let (gave_position, from) = (args.from.is_some(), args.from.unwrap_or("start".into()));
    let request = CreateGroupRequest { stream: args.stream, group, from, ..Default::default() };
    let group = reading::open_group(connection, request, gave_position).await?;
    let bar = printer.bar(args.drain.then(|| group.progress.unwrap_or_default().runnable));
    let mark = connection.mark()?;
    let reader = mark.as_ref().map_or_else(|| fastrand::u64(1..), |mark| mark.id);
    let reader =
        Reader::join(&connection.client, Join { stream: group.stream.clone(), group: group.group.clone(), reader }, 1)
            .await?;
    let ending = tokio::select! {
        printed = print_and_ack(&reader, &mut printer, &bar) => printed.map(|()| None),
        drained = reading::watch(connection, &group, args.drain, |_| {}) => drained.map(Some).map_err(Into::into),
        () = signals.stop.cancelled() => Ok(None),
    };
    drop(bar);
    reader.leave().await?;
    mark.into_iter().for_each(|mark| mark.remove());
    let had_nothing = group.progress.unwrap_or_default().lag == 0;
    Ok(match ending? {
        Some(drained) => reading::conclude(connection, &group, drained, had_nothing),
        None if printer.left == 0 => Exit::Done,
        None => reading::stopped(args.drain),
    })
}

async fn read_alone(args: Args, client: &Client, printer: &mut Printer, signals: &Signals) -> anyhow::Result<Exit> {
    let mut subscribe = client.subscribe(&args.stream).from(&args.from.unwrap_or_default());
    if let Some(partition) = args.partition {
        subscribe = subscribe.partition(partition);
    }
    if let Some(key) = args.key {
        subscribe = subscribe.key(key.into_vec());
    }
    if let Some(ttl) = args.ttl {
        subscribe = subscribe.cursor_ttl(Duration::from_millis(ttl));
    }
    let subscribe = subscribe.cursor(&args.cursor.unwrap_or_default());
    let starting = if args.drain { subscribe.drain() } else { subscribe }.start();
    let Some(mut subscription) = signals.stop.run_until_cancelled(starting).await.transpose()? else {
        return Ok(reading::stopped(args.drain));
    };
    let printed = signals.stop.run_until_cancelled(print_all(&mut subscription, printer, args.drain)).await;
    let saved = subscription.save().await;
    let printed = printed.transpose()?;
    saved?;
    Ok(if printed.is_some() { Exit::Done } else { reading::stopped(args.drain) })
}

async fn print_all(subscription: &mut Subscription, printer: &mut Printer, drains: bool) -> anyhow::Result<()> {
    let total = subscription.remaining();
    let bar = printer.bar(drains.then_some(total));
    while printer.left > 0
        && let Some(records) = subscription.next().await?
    {
        let mut printed = 0;
        while printed < records.len() && printer.left > 0 {
            printed += printer.print(records[printed..].iter().cloned()).await? as usize;
            subscription.finished(&records[printed - 1]);
        }
        bar.set_position(total.saturating_sub(subscription.remaining()));
    }
    Ok(())
}

async fn print_and_ack(reader: &Reader, printer: &mut Printer, bar: &ProgressBar) -> anyhow::Result<()> {
    while printer.left > 0
        && let Some(mut job) = reader.next_job(true).await
    {
        let printed = printer.print(job.records()).await?;
        (0..printed).for_each(|_| job.settle(Verdict::ack()));
        drop(job);
        bar.inc(printed);
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}
