use serde_json::json;
use weirgate_api::text::{count, number, parse_size, size};
use weirgate_api::*;
use weirgate_client::Client;

use super::call;
use crate::Exit;
use crate::cli::Format;
use crate::output::table;
use crate::terminal::confirm;

const EXAMPLES: &str = "\
Examples:
  weirgate stream create orders --partitions 4
  weirgate stream show orders
  weirgate stream delete orders --yes";

/// Make, inspect, grow and delete streams
#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Make a stream
    Create {
        stream: String,
        /// One is enough for any number of workers
        #[arg(long, value_name = "N", default_value_t = 1)]
        partitions: u32,
        /// A partition starts a new file at this size [default: 64MiB]
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        file_size: Option<u64>,
    },
    /// List the streams
    List,
    /// Show where each partition starts and ends
    Show { stream: String },
    /// Change a stream's settings
    Set {
        stream: String,
        /// A partition starts a new file at this size
        #[arg(long, value_name = "SIZE", value_parser = parse_size, required = true)]
        file_size: Option<u64>,
    },
    /// Add partitions. A key's order does not hold across this
    Grow {
        stream: String,
        /// The new total
        #[arg(long, value_name = "N")]
        partitions: u32,
    },
    /// Delete a stream, with its records and groups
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
        Command::Create { stream, partitions, file_size } => {
            let request = CreateStreamRequest {
                stream,
                partitions: Some(partitions),
                settings: Some(StreamSettings { file_size }),
            };
            print(call!(client.streams().create_stream(request))?, |stream| {
                format!("made stream {}, with {}", stream.stream, partitions_of(stream))
            })?;
        }
        Command::List => {
            let streams = call!(client.streams().list_streams(ListStreamsRequest {}))?.streams;
            let row = |stream: &Stream| {
                [stream.stream.clone(), stream.partitions.len().to_string(), number(records_in(stream))]
            };
            format.print(streams.iter().map(json::stream), || {
                table(["STREAM", ">PARTITIONS", ">RECORDS"], streams.iter().map(row))
            })?;
        }
        Command::Show { stream } => print(call!(client.streams().get_stream(StreamName { stream }))?, describe)?,
        Command::Set { stream, file_size } => {
            let request = UpdateStreamRequest { stream, settings: Some(StreamSettings { file_size }) };
            print(call!(client.streams().update_stream(request))?, describe)?;
        }
        Command::Grow { stream, partitions } => {
            let grown = call!(client.streams().grow_stream(GrowStreamRequest { stream, partitions }))?;
            tracing::warn!("a key may now go to another partition, where its new records can run before its old ones");
            print(grown, |stream| format!("stream {} now has {}", stream.stream, partitions_of(stream)))?;
        }
        Command::Delete { stream, yes } => {
            let found = call!(client.streams().get_stream(StreamName { stream: stream.clone() }))?;
            confirm(yes, &format!("stream {stream}, its {} and its groups", count(records_in(&found), "record")))?;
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

fn describe(stream: &Stream) -> String {
    let (records, file_size) =
        (count(records_in(stream), "record"), size(stream.settings.unwrap_or_default().file_size()));
    let row = |partition: &Partition| {
        [
            partition.partition.to_string(),
            partition.start.to_string(),
            partition.end.to_string(),
            partition.error.clone(),
        ]
    };
    let partitions = table([">PARTITION", ">START", ">END", ""], stream.partitions.iter().map(row));
    format!("stream {}: {records} in {}, in files of {file_size}\n\n{partitions}", stream.stream, partitions_of(stream))
}
