//! Implements `weirgate stream`, which creates, shows, changes, truncates and deletes streams.

use serde_json::json;
use weirgate_api::text::{count, duration, number, parse_size, printable, size};
use weirgate_api::*;
use weirgate_client::Client;
use weirgate_wording::Named;
use weirgate_wording::json;

use super::call;
use crate::Exit;
use crate::flags::{Format, duration_limit, named};
use crate::output::table;
use crate::terminal::confirm_deletion;

const EXAMPLES: &str = "\
Examples:
  weirgate stream create orders --partitions 4
  weirgate stream set orders --retention interest --max-age 7d
  weirgate stream show orders
  weirgate stream truncate orders --dry-run
  weirgate stream delete orders --yes";

#[derive(clap::Args)]
pub struct Settings {
    /// With `interest`, records also go once every group, cursor and table has finished them [default: limits]
    #[arg(long, value_name = "RULE", value_parser = named::<Retention>())]
    retention: Option<Retention>,
    /// Remove records this long after they were written, finished or not [default: unlimited]
    #[arg(long, value_name = "D|unlimited", value_parser = duration_limit)]
    max_age: Option<u64>,
    /// Remove a partition's oldest records beyond this size, finished or not [default: unlimited]
    #[arg(long, value_name = "SIZE|unlimited", value_parser = size_limit)]
    max_size: Option<u64>,
    /// A partition starts a new file at this size [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    file_size: Option<u64>,
}

/// Parses a limit on size into bytes. Returns 0, the API's "no limit", only for `unlimited`.
fn size_limit(text: &str) -> Result<u64, Error> {
    if text == "unlimited" {
        return Ok(0);
    }
    Ok(parse_size(text)?.max(1))
}

impl From<Settings> for StreamSettings {
    fn from(Settings { retention, max_age: max_age_ms, max_size, file_size }: Settings) -> Self {
        Self { retention: retention.unwrap_or_default().into(), max_age_ms, max_size, file_size }
    }
}

/// Make, inspect, grow, truncate and delete streams
#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Make a stream
    Create {
        stream: String,
        /// One is enough for any number of workers
        #[arg(long, value_name = "N", default_value_t = 1)]
        partitions: u32,
        #[command(flatten)]
        settings: Settings,
    },
    /// List the streams
    List,
    /// Show where each partition starts and ends, and who holds its start back
    Show { stream: String },
    /// Change a stream's settings
    Set {
        stream: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// Remove the records that every group, cursor and table has finished. Where there is none, nothing is removed
    Truncate {
        stream: String,
        /// Only this partition
        #[arg(long, value_name = "P")]
        partition: Option<u32>,
        /// Only show what it would do
        #[arg(long)]
        dry_run: bool,
    },
    /// Add partitions. A key's order does not hold across this
    Grow {
        stream: String,
        /// The new total
        #[arg(long, value_name = "N")]
        partitions: u32,
    },
    /// Delete a stream, with its records, groups and cursors
    Delete {
        stream: String,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
}

pub async fn run(command: Command, client: &Client, format: Format) -> anyhow::Result<Exit> {
    match command {
        Command::Create { stream, partitions, settings } => {
            create(client, format, stream, partitions, settings).await?
        }
        Command::List => list(client, format).await?,
        Command::Show { stream } => show(client, format, stream).await?,
        Command::Set { stream, settings } => set(client, format, stream, settings).await?,
        Command::Truncate { stream, partition, dry_run } => {
            truncate(client, format, TruncateRequest { stream, partition, dry_run }).await?
        }
        Command::Grow { stream, partitions } => grow(client, format, stream, partitions).await?,
        Command::Delete { stream, yes } => delete(client, format, stream, yes).await?,
    }
    Ok(Exit::Done)
}

async fn create(
    client: &Client,
    format: Format,
    stream: String,
    partitions: u32,
    settings: Settings,
) -> anyhow::Result<()> {
    let request = CreateStreamRequest { stream, partitions: Some(partitions), settings: Some(settings.into()) };
    let stream = call!(client.streams().create_stream(request))?;
    print_stream(format, &stream, || format!("made stream {}, with {}", stream.stream, describe_partitions(&stream)))
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let streams = call!(client.streams().list_streams(ListStreamsRequest {}))?.streams;
    let row = |stream: &Stream| {
        [
            stream.stream.clone(),
            stream.partitions.len().to_string(),
            number(records_in(stream)),
            size_if_known(stream.partitions.iter().map(|partition| partition.bytes).sum()),
        ]
    };
    format.print(streams.iter().map(json::stream), || {
        table(["STREAM", ">PARTITIONS", ">RECORDS", ">SIZE"], streams.iter().map(row))
    })?;
    Ok(())
}

async fn show(client: &Client, format: Format, stream: String) -> anyhow::Result<()> {
    let stream = call!(client.streams().get_stream(StreamName { stream }))?;
    print_stream(format, &stream, || describe(&stream))
}

async fn set(client: &Client, format: Format, stream: String, settings: Settings) -> anyhow::Result<()> {
    let settings = StreamSettings::from(settings);
    if settings == StreamSettings::default() {
        return Err(Error::invalid("give a setting to change; `weirgate stream set --help` lists them").into());
    }
    let request = UpdateStreamRequest { stream, settings: Some(settings) };
    let stream = call!(client.streams().update_stream(request))?;
    print_stream(format, &stream, || describe(&stream))
}

async fn truncate(client: &Client, format: Format, request: TruncateRequest) -> anyhow::Result<()> {
    let dry_run = request.dry_run;
    let truncations = call!(client.streams().truncate_stream(request))?.partitions;
    format.print(truncations.iter().map(json::truncation), || describe_truncations(&truncations, dry_run))?;
    Ok(())
}

async fn grow(client: &Client, format: Format, stream: String, partitions: u32) -> anyhow::Result<()> {
    let stream = call!(client.streams().grow_stream(GrowStreamRequest { stream, partitions }))?;
    tracing::warn!("a key may now go to another partition, where its new records can run before its old ones");
    print_stream(format, &stream, || format!("stream {} now has {}", stream.stream, describe_partitions(&stream)))
}

async fn delete(client: &Client, format: Format, stream: String, yes: bool) -> anyhow::Result<()> {
    let found = call!(client.streams().get_stream(StreamName { stream: stream.clone() }))?;
    let records = count(records_in(&found), "record");
    confirm_deletion(yes, &format!("stream {stream}, its {records}, and its groups and cursors"))?;
    call!(client.streams().delete_stream(StreamName { stream: stream.clone() }))?;
    format.print([json!({"stream": stream, "deleted": true})], || format!("deleted stream {stream}"))?;
    Ok(())
}

/// Prints `stream` as JSON, or else prints what `text` returns.
fn print_stream(format: Format, stream: &Stream, text: impl FnOnce() -> String) -> anyhow::Result<()> {
    format.print([json::stream(stream)], text)?;
    Ok(())
}

/// Returns the stream's partition count as text, such as "4 partitions".
fn describe_partitions(stream: &Stream) -> String {
    count(stream.partitions.len() as u64, "partition")
}

/// Counts the offsets between each partition's start and end. Where offsets have gaps, there are fewer records.
fn records_in(stream: &Stream) -> u64 {
    stream.partitions.iter().map(|partition| partition.end.saturating_sub(partition.start)).sum()
}

fn size_if_known(bytes: Option<u64>) -> String {
    bytes.map_or("-".into(), size)
}

fn describe_consumer(consumer: &Consumer) -> String {
    format!("{} {}, at {}", consumer.kind().name(), printable(consumer.name.as_bytes()), consumer.position)
}

/// Returns the text of `stream show`: a summary, the rule of retention, and a table of the partitions.
fn describe(stream: &Stream) -> String {
    let settings = stream.settings.unwrap_or_default();
    format!(
        "stream {}: {} in {}, in files of {}\nA record is kept until {}.\n\n{}",
        stream.stream,
        count(records_in(stream), "record"),
        describe_partitions(stream),
        size(settings.file_size()),
        describe_retention(&settings),
        table([">PARTITION", ">START", ">END", ">SIZE", "START HELD BY"], stream.partitions.iter().map(partition_row))
    )
}

/// Returns the end of the sentence "A record is kept until ...".
fn describe_retention(settings: &StreamSettings) -> String {
    let mut rules: Vec<String> = Vec::new();
    if settings.retention() == Retention::Interest {
        rules.push("every consumer has finished it".into());
    }
    if let Some(max_age_ms) = settings.max_age_ms {
        rules.push(format!("it is {} old", duration(max_age_ms)));
    }
    if let Some(max_bytes) = settings.max_size {
        rules.push(format!("its partition is over {}", size(max_bytes)));
    }
    if rules.is_empty() { "it is truncated".into() } else { rules.join(", or ") }
}

fn partition_row(partition: &Partition) -> [String; 5] {
    // A partition that cannot be used shows its error in place of the consumer that holds its start back.
    let note = match &partition.held_by {
        Some(consumer) if partition.error.is_empty() => describe_consumer(consumer),
        _ => partition.error.clone(),
    };
    [
        partition.partition.to_string(),
        partition.start.to_string(),
        partition.end.to_string(),
        size_if_known(partition.bytes),
        note,
    ]
}

fn describe_truncations(truncations: &[Truncation], dry_run: bool) -> String {
    let row = |truncation: &Truncation| {
        let held_by = match &truncation.held_by {
            Some(consumer) => describe_consumer(consumer),
            None => "no group, cursor or table, so all is kept".into(),
        };
        [truncation.partition.to_string(), number(truncation.removed), truncation.start.to_string(), held_by]
    };
    let mut text = table([">PARTITION", ">REMOVED", ">START", "HELD BY"], truncations.iter().map(row));
    if dry_run {
        text += "Nothing was changed.";
    }
    text
}
