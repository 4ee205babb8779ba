//! Implements `weirgate consume`, which prints a stream's records: by itself, from a cursor, or as a group's reader.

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
use crate::decoding::DecodeFlags;
use crate::flags::{Format, POSITIONS, duration_limit, named, position};
use crate::signals::Signals;
use crate::{Exit, terminal};

/// With `--cursor`, the cursor is moved forward each time that this many bytes have been printed.
const CURSOR_STEP_BYTES: usize = 16 << 10;
/// Only the first records that cannot be decoded get a warning of their own.
const MAX_DECODE_WARNINGS: u64 = 10;

const EXAMPLES: &str = "\
Examples:
  weirgate consume orders --drain                  all that is there now
  weirgate consume orders --from end-10            the last ten of each partition, then follow
  weirgate consume orders --from @-2h --key c-7 --format json
  weirgate consume orders --decode --key 7         Avro or Protobuf, as JSON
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

    /// Only records with this key: as it is, decoded, as the value of its only field, or as base64:...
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

    #[command(flatten)]
    decode: DecodeFlags,
}

fn cursor_id(id: &str) -> Result<String, weirgate_api::Error> {
    weirgate_api::limits::check_cursor_id(id)?;
    Ok(id.into())
}

/// Writes records to standard output, one on each line, and counts them against `--count`.
struct RecordPrinter {
    format: Format,
    bytes_as: BytesAs,
    is_terminal: bool,
    /// This many more records may be printed.
    records_left: u64,
    /// One call of [`Self::print`] takes no more records once it has gathered this many bytes.
    max_write_bytes: usize,
    /// So many of the printed records could not be decoded.
    undecoded: u64,
}

impl RecordPrinter {
    /// Prints the first of `records`, up to `records_left` and `max_write_bytes`. Returns how many it has printed.
    async fn print(&mut self, records: impl IntoIterator<Item = Record>) -> io::Result<u64> {
        let mut output = Vec::new();
        let mut printed = 0;
        for record in records.into_iter().take(self.records_left.try_into().unwrap_or(usize::MAX)) {
            self.append_line(&mut output, &record);
            self.warn_if_undecoded(&record);
            printed += 1;
            if output.len() >= self.max_write_bytes {
                break;
            }
        }
        self.records_left -= printed;
        write_and_flush(output).await?;
        Ok(printed)
    }

    fn warn_if_undecoded(&mut self, record: &Record) {
        let Some(reason) = record.decode_error() else { return };
        self.undecoded += 1;
        if self.undecoded <= MAX_DECODE_WARNINGS {
            let reason = text::printable(reason.as_bytes());
            tracing::warn!(
                "partition {}, offset {} is printed as it is: {reason}",
                record.partition(),
                record.offset()
            );
        }
    }

    fn append_line(&self, output: &mut Vec<u8>, record: &Record) {
        let value = record.value().unwrap_or_default();
        match self.format {
            Format::Json => {
                output.push(b'{');
                record.write_json_fields(output, self.bytes_as);
                if let Some(reason) = record.decode_error() {
                    output.extend_from_slice(format!(r#","decode_error":{}"#, serde_json::json!(reason)).as_bytes());
                }
                output.push(b'}');
            }
            _ if self.is_terminal => output.extend_from_slice(text::printable(value).as_bytes()),
            _ => output.extend_from_slice(value),
        }
        output.push(b'\n');
    }

    /// Returns a bar that counts up to `total` records. The bar is hidden if there is no total, or if the records go to
    /// a terminal, where they show the progress themselves.
    fn progress_bar(&self, total: Option<u64>) -> ProgressBar {
        if self.is_terminal || total.is_none() { ProgressBar::hidden() } else { terminal::records_bar(total) }
    }
}

/// Writes to standard output on another thread, so that the command can react to a signal while a pipe is full.
async fn write_and_flush(output: Vec<u8>) -> io::Result<()> {
    let write = move || -> io::Result<()> {
        crate::output::write(&output)?;
        io::stdout().flush()
    };
    let written = weirgate_tasks::spawn_blocking("print records", write).await?;
    written.map_err(|error| io::Error::new(error.kind(), format!("cannot write to standard output: {error}")))
}

pub async fn run(args: Args, connection: &Connection, format: Format) -> anyhow::Result<Exit> {
    let mut printer = RecordPrinter {
        format,
        bytes_as: args.bytes,
        is_terminal: io::stdout().is_terminal(),
        records_left: args.count.unwrap_or(u64::MAX),
        max_write_bytes: if args.cursor.is_some() { CURSOR_STEP_BYTES } else { usize::MAX },
        undecoded: 0,
    };
    let signals = Signals::listen()?;
    let exit = match args.group.clone() {
        Some(group) => read_in_group(args, group, connection, &mut printer, &signals).await?,
        None => read_alone(args, &connection.client, &mut printer, &signals).await?,
    };
    if printer.undecoded > 0 {
        tracing::error!("{} could not be decoded", text::count(printer.undecoded, "record"));
        return Ok(Exit::Failed);
    }
    Ok(exit)
}

/// Joins `group` as one reader, and acks each record once it is printed.
async fn read_in_group(
    args: Args,
    group: String,
    connection: &Connection,
    printer: &mut RecordPrinter,
    signals: &Signals,
) -> anyhow::Result<Exit> {
    let decoding = args.decode.load()?;
    let gave_position = args.from.is_some();
    let from = args.from.unwrap_or("start".into());
    let request = CreateGroupRequest { stream: args.stream, group, from, ..Default::default() };
    let group = reading::open_group(connection, request, gave_position).await?;
    let progress_at_start = group.progress.unwrap_or_default();
    let bar = printer.progress_bar(args.drain.then_some(progress_at_start.runnable));

    let reader_lock = connection.create_reader_lock()?;
    let reader_id = match &reader_lock {
        Some(lock) => lock.id,
        None => fastrand::u64(1..),
    };
    let join = Join {
        stream: group.stream.clone(),
        group: group.group.clone(),
        reader: reader_id,
        decoding,
        ..Join::default()
    };
    let concurrency = 1;
    let reader = Reader::join(&connection.client, join, concurrency).await?;
    // The result is `Some` only if a drain has reached its end.
    let drained = tokio::select! {
        printed = print_and_ack(&reader, printer, &bar) => printed.map(|()| None),
        drained = reading::watch_group(connection, &group, args.drain, |_| {}) => drained.map(Some).map_err(Into::into),
        () = signals.stop.cancelled() => Ok(None),
    };
    drop(bar);
    reader.leave().await?;
    if let Some(lock) = reader_lock {
        lock.remove();
    }

    let had_nothing_to_do = progress_at_start.lag == 0;
    Ok(match drained? {
        Some(drained) => reading::report_drain(connection, &group, drained, had_nothing_to_do),
        None if printer.records_left == 0 => Exit::Done,
        None => reading::report_stop(args.drain),
    })
}

/// Reads the stream through a subscription, with no group, and saves the cursor at the end if there is one.
async fn read_alone(
    args: Args,
    client: &Client,
    printer: &mut RecordPrinter,
    signals: &Signals,
) -> anyhow::Result<Exit> {
    let mut subscribe = client.subscribe(&args.stream).from(&args.from.unwrap_or_default());
    if let Some(partition) = args.partition {
        subscribe = subscribe.partition(partition);
    }
    if let Some(key) = args.key {
        subscribe = subscribe.key(key.into_vec());
    }
    if let Some(decoding) = args.decode.load()? {
        subscribe = subscribe.decode(decoding);
    }
    if let Some(ttl_ms) = args.ttl {
        subscribe = subscribe.cursor_ttl(Duration::from_millis(ttl_ms));
    }
    subscribe = subscribe.cursor(&args.cursor.unwrap_or_default());
    if args.drain {
        subscribe = subscribe.drain();
    }
    let Some(started) = signals.stop.run_until_cancelled(subscribe.start()).await else {
        return Ok(reading::report_stop(args.drain));
    };
    let mut subscription = started?;
    let printed = signals.stop.run_until_cancelled(print_all(&mut subscription, printer, args.drain)).await;
    // The cursor is saved even after an error or a signal. If both steps fail, the error of printing is reported.
    let saved = subscription.save().await;
    let was_stopped = printed.transpose()?.is_none();
    saved?;
    Ok(if was_stopped { reading::report_stop(args.drain) } else { Exit::Done })
}

/// Prints records until the subscription ends or `--count` is reached, and moves the cursor past what is printed.
async fn print_all(subscription: &mut Subscription, printer: &mut RecordPrinter, is_drain: bool) -> anyhow::Result<()> {
    let total = subscription.remaining();
    let bar = printer.progress_bar(is_drain.then_some(total));
    while printer.records_left > 0
        && let Some(records) = subscription.next().await?
    {
        let mut printed = 0;
        while printed < records.len() && printer.records_left > 0 {
            printed += printer.print(records[printed..].iter().cloned()).await? as usize;
            subscription.finished(&records[printed - 1]);
        }
        bar.set_position(total.saturating_sub(subscription.remaining()));
    }
    Ok(())
}

/// Prints and acks the reader's records until the reader stops or `--count` is reached.
async fn print_and_ack(reader: &Reader, printer: &mut RecordPrinter, bar: &ProgressBar) -> anyhow::Result<()> {
    let takes_several_runs = true;
    while printer.records_left > 0
        && let Some(mut job) = reader.next_job(takes_several_runs).await
    {
        let printed = printer.print(job.records()).await?;
        for _ in 0..printed {
            job.settle(Verdict::ack());
        }
        // Dropping the job reports its acks, and gives back any records that were not printed.
        drop(job);
        bar.inc(printed);
        // Yield now and then, so that the caller's other futures run even while a job is always ready.
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}
