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
use crate::terminal::confirm;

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

fn size_limit(text: &str) -> Result<u64, Error> {
    if text == "unlimited" { Ok(0) } else { parse_size(text).map(|size| size.max(1)) }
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
    let print = |stream: Stream, text: fn(&Stream) -> String| format.print([json::stream(&stream)], || text(&stream));
    match command {
        Command::Create { stream, partitions, settings } => {
            let request = CreateStreamRequest { stream, partitions: Some(partitions), settings: Some(settings.into()) };
            print(call!(client.streams().create_stream(request))?, |stream| {
                format!("made stream {}, with {}", stream.stream, partitions_of(stream))
            })?;
        }
        Command::List => {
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
        }
        Command::Show { stream } => print(call!(client.streams().get_stream(StreamName { stream }))?, describe)?,
        Command::Set { stream, settings } => {
            let settings = Some(settings.into()).filter(|settings| *settings != StreamSettings::default());
            anyhow::ensure!(
                settings.is_some(),
                Error::invalid("give a setting to change; `weirgate stream set --help` lists them")
            );
            print(call!(client.streams().update_stream(UpdateStreamRequest { stream, settings }))?, describe)?;
        }
        Command::Truncate { stream, partition, dry_run } => {
            let cuts =
                call!(client.streams().truncate_stream(TruncateRequest { stream, partition, dry_run }))?.partitions;
            format.print(cuts.iter().map(json::truncation), || describe_cuts(&cuts, dry_run))?;
        }
        Command::Grow { stream, partitions } => {
            let grown = call!(client.streams().grow_stream(GrowStreamRequest { stream, partitions }))?;
            tracing::warn!("a key may now go to another partition, where its new records can run before its old ones");
            print(grown, |stream| format!("stream {} now has {}", stream.stream, partitions_of(stream)))?;
        }
        Command::Delete { stream, yes } => {
            let found = call!(client.streams().get_stream(StreamName { stream: stream.clone() }))?;
            confirm(
                yes,
                &format!("stream {stream}, its {}, and its groups and cursors", count(records_in(&found), "record")),
            )?;
            call!(client.streams().delete_stream(StreamName { stream: stream.clone() }))?;
            format.print([json!({"stream": stream, "deleted": true})], || format!("deleted stream {stream}"))?;
        }
    }
    Ok(Exit::Done)
}

fn partitions_of(stream: &Stream) -> String {
    count(stream.partitions.len() as u64, "partition")
}

fn records_in(stream: &Stream) -> u64 {
    stream.partitions.iter().map(|partition| partition.end.saturating_sub(partition.start)).sum()
}

fn size_if_known(bytes: Option<u64>) -> String {
    bytes.map_or("-".into(), size)
}

fn holder(consumer: &Consumer) -> String {
    format!("{} {}, at {}", consumer.kind().name(), printable(consumer.name.as_bytes()), consumer.position)
}

fn describe(stream: &Stream) -> String {
    let settings = stream.settings.unwrap_or_default();
    let rules = [
        (settings.retention() == Retention::Interest).then(|| "every consumer has finished it".into()),
        settings.max_age_ms.map(|age| format!("it is {} old", duration(age))),
        settings.max_size.map(|limit| format!("its partition is over {}", size(limit))),
    ];
    let rule = rules.into_iter().flatten().reduce(|rules, rule| rules + ", or " + &rule);
    let row = |partition: &Partition| {
        let note =
            partition.held_by.as_ref().filter(|_| partition.error.is_empty()).map_or(partition.error.clone(), holder);
        [
            partition.partition.to_string(),
            partition.start.to_string(),
            partition.end.to_string(),
            size_if_known(partition.bytes),
            note,
        ]
    };
    format!(
        "stream {}: {} in {}, in files of {}\nA record is kept until {}.\n\n{}",
        stream.stream,
        count(records_in(stream), "record"),
        partitions_of(stream),
        size(settings.file_size()),
        rule.unwrap_or_else(|| "it is truncated".into()),
        table([">PARTITION", ">START", ">END", ">SIZE", "START HELD BY"], stream.partitions.iter().map(row))
    )
}

fn describe_cuts(cuts: &[Truncation], dry_run: bool) -> String {
    let row = |cut: &Truncation| {
        let held_by = cut.held_by.as_ref().map_or("no group, cursor or table, so all is kept".into(), holder);
        [cut.partition.to_string(), number(cut.removed), cut.start.to_string(), held_by]
    };
    table([">PARTITION", ">REMOVED", ">START", "HELD BY"], cuts.iter().map(row))
        + if dry_run { "Nothing was changed." } else { "" }
}
