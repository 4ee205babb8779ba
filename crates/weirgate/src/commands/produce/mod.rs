//! Implements `weirgate produce`, which writes the records of files or standard input to a stream.

mod parsing;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::bail;
use indicatif::ProgressBar;
use serde_json::json;
use tokio::sync::mpsc::Receiver;
use weirgate_api::text::count;
use weirgate_api::{Mark, ProduceRequest, Reason, limits, rest};
use weirgate_client::Client;
use weirgate_input::{Options, Quote, TotalRow, parse_delimiter};

use self::parsing::{Batch, Input};
use super::call;
use crate::flags::{Format, named};
use crate::signals::Signals;
use crate::{Exit, terminal};

/// Batches that are already waiting are merged into one request until it has this many bytes.
const REQUEST_BYTES: usize = 1 << 20;

const EXAMPLES: &str = "\
The format and the delimiter are worked out from the input; where that is ambiguous, it stops and says so.

Examples:
  weirgate produce orders orders.csv --key-field customer
  weirgate produce quakes quakes.jsonl --key-field properties.net
  echo hello | weirgate produce greetings --key en
  weirgate consume orders --drain --format json | weirgate produce copy --input records";

/// Write records from files or standard input
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// It is made, with one partition, if it is missing
    stream: String,

    /// Standard input if there is none, or for `-`
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// The column or JSON field that gives each record's key; `a.b` is a nested field
    #[arg(long, value_name = "FIELD[,FIELD]", value_delimiter = ',', conflicts_with = "key")]
    key_field: Vec<String>,

    /// One key for every record
    #[arg(long)]
    key: Option<OsString>,

    /// Write to this partition, whatever the key
    #[arg(long, value_name = "P")]
    partition: Option<u32>,

    /// `json` is an array; `records` is what `consume --format json` prints
    #[arg(long, value_name = "FORMAT", value_parser = named::<weirgate_input::Format>())]
    input: Option<weirgate_input::Format>,

    /// For CSV: one character, or `tab`
    #[arg(long, value_name = "C", value_parser = parse_delimiter)]
    delimiter: Option<u8>,

    /// Such as utf-16le, windows-1252 or shift_jis; `binary` keeps the bytes of plain lines [default: by its byte-order mark, or utf-8]
    #[arg(long, value_name = "E")]
    encoding: Option<String>,

    /// For CSV: whether quotes go around cells, or are text [default: double, unless tabs leave that in doubt]
    #[arg(long, value_name = "WHAT", value_parser = named::<Quote>())]
    quote: Option<Quote>,

    /// For CSV: what to do with a row that sums those above it [default: stop, and name it]
    #[arg(long, value_name = "WHAT", value_parser = named::<TotalRow>())]
    total_row: Option<TotalRow>,
}

/// Writes batches of records to one stream, and keeps track of what has been written.
struct StreamWriter<'a> {
    client: &'a Client,
    stream: String,
    partition: Option<u32>,
    written_records: u64,
    /// The mark names the last record that was written to each partition.
    mark: Mark,
    /// This says where in the input the last written record is, such as "line 12 of orders.csv".
    last_written_line: String,
    /// A request of this many records has failed in such a way that some of them may have been written.
    uncertain_records: u64,
}

pub async fn run(args: Args, client: &Client, format: Format) -> anyhow::Result<Exit> {
    let Args { stream, files, key_field, key, partition, input, delimiter, encoding, quote, total_row } = args;
    limits::check_stream_name(&stream)?;
    let options = Options {
        format: input,
        extension: None,
        key_fields: key_field,
        key: key.map(|key| key.into_vec().into()),
        delimiter,
        encoding,
        quote,
        total_row,
    };
    let inputs = Input::check_all(files)?;
    let bar = progress_bar(&inputs);
    let mut writer = StreamWriter {
        client,
        stream,
        partition,
        written_records: 0,
        mark: Mark::default(),
        last_written_line: String::new(),
        uncertain_records: 0,
    };
    let batches = parsing::start(inputs, options)?;
    let result = writer.write_all(batches, &bar).await;
    drop(bar);

    let summary = json!({"records": writer.written_records, "mark": writer.mark.to_string()});
    if let Err(error) = result {
        // If the very first call failed and wrote nothing, its error is returned as it is, and decides the exit status.
        let wrote_nothing = writer.written_records == 0 && writer.uncertain_records == 0;
        if wrote_nothing && error.is::<weirgate_api::Error>() {
            return Err(error);
        }
        format.print([summary], String::new)?;
        bail!("{error:#}\n{}", writer.describe_partial_write());
    }
    format.print([summary], || format!("wrote {} to {}", count(writer.written_records, "record"), writer.stream))?;
    Ok(Exit::Done)
}

/// Returns a bar that counts the bytes of input, or a spinner if their total is unknown. If the user types the records,
/// this says how to do that, and returns a hidden bar.
fn progress_bar(inputs: &[Input]) -> ProgressBar {
    if inputs.iter().any(Input::is_stdin) && std::io::stdin().is_terminal() {
        tracing::info!("type one record a line; Ctrl-D ends");
        return ProgressBar::hidden();
    }
    match inputs.iter().map(|input| input.size_bytes).sum::<Option<u64>>() {
        Some(total_bytes) => {
            let bar = terminal::bar("[{bar:30}] {bytes}/{total_bytes}, {eta} left, {msg}");
            bar.set_length(total_bytes);
            bar
        }
        None => terminal::bar("{spinner} {bytes}, {msg}"),
    }
}

impl StreamWriter<'_> {
    /// Writes all of `batches`, up to the first error or signal.
    ///
    /// Only one request is in flight at a time, so that after a failure no later record has been written.
    async fn write_all(&mut self, mut batches: Receiver<Batch>, bar: &ProgressBar) -> anyhow::Result<()> {
        let signals = Signals::listen()?;
        loop {
            let Some(received) = signals.stop.run_until_cancelled(batches.recv()).await else {
                bail!("stopped by a signal");
            };
            let Some(mut batch) = received else { break };
            while batch.record_bytes < REQUEST_BYTES
                && let Ok(next) = batches.try_recv()
            {
                batch.append(next);
            }
            if !batch.records.is_empty() {
                self.write(batch.records).await?;
                self.last_written_line = batch.last_line;
            }
            bar.inc(batch.input_bytes);
            bar.set_message(count(self.written_records, "record"));
            if let Some(error) = batch.error {
                return Err(error);
            }
        }
        // Even empty input sends one request, so that the stream can be created.
        if self.written_records == 0 {
            self.write(Vec::new()).await?;
        }
        Ok(())
    }

    /// Writes `records` in one request. The first request also asks the node to create the stream if it is missing.
    async fn write(&mut self, records: Vec<weirgate_api::Record>) -> anyhow::Result<()> {
        let client = self.client;
        let rest = rest::ProduceRequest {
            stream: self.stream.clone(),
            partition: self.partition,
            create: self.written_records == 0,
            partial: false,
        };
        let request = ProduceRequest { records: records.iter().collect(), rest };
        let response = match call!(client.streams().produce(request)) {
            Ok(response) => response,
            Err(error) => {
                let may_be_written = matches!(error.reason(), Reason::Interrupted | Reason::PartlyWritten);
                self.uncertain_records = if may_be_written { records.len() as u64 } else { 0 };
                return Err(error.into());
            }
        };
        if response.created {
            tracing::info!("made stream {}, with 1 partition", self.stream);
        }
        self.written_records += response.records;
        self.mark.merge(response.mark.parse()?);
        Ok(())
    }

    /// Returns the sentences that tell the user, after a failure, how much of the input has been written.
    fn describe_partial_write(&self) -> String {
        let written = match self.written_records {
            0 if self.uncertain_records == 0 => return "Nothing was written.".into(),
            0 => "No record is known to be written.".into(),
            records => {
                format!("Written: {}, up to and including {}.", count(records, "record"), self.last_written_line)
            }
        };
        match self.uncertain_records {
            0 => format!("{written} Nothing after that was written."),
            uncertain => format!(
                "{written} Some of the next {} may have been; `weirgate consume` shows which.",
                count(uncertain, "record")
            ),
        }
    }
}
