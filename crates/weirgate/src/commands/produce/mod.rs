mod parsing;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{anyhow, bail};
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

struct Writer<'a> {
    client: &'a Client,
    stream: String,
    partition: Option<u32>,
    records: u64,
    mark: Mark,
    /// Names the last record written.
    reached: String,
    /// Records that may or may not have been written.
    doubtful: u64,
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
    let bar = match inputs.iter().map(|input| input.size).sum::<Option<u64>>() {
        _ if inputs.iter().any(Input::is_stdin) && std::io::stdin().is_terminal() => {
            tracing::info!("type one record a line; Ctrl-D ends");
            ProgressBar::hidden()
        }
        Some(total) => {
            let bar = terminal::bar("[{bar:30}] {bytes}/{total_bytes}, {eta} left, {msg}");
            bar.set_length(total);
            bar
        }
        None => terminal::bar("{spinner} {bytes}, {msg}"),
    };
    let mut writer =
        Writer { client, stream, partition, records: 0, mark: Mark::default(), reached: String::new(), doubtful: 0 };
    let result = writer.write_all(parsing::start(inputs, options)?, &bar).await;
    drop(bar);

    let summary = json!({"records": writer.records, "mark": writer.mark.to_string()});
    match result {
        Ok(()) => {
            format.print([summary], || format!("wrote {} to {}", count(writer.records, "record"), writer.stream))?
        }
        Err(error) if writer.records + writer.doubtful == 0 && error.is::<weirgate_api::Error>() => return Err(error),
        Err(error) => {
            format.print([summary], String::new)?;
            bail!("{error:#}\n{}", writer.account());
        }
    }
    Ok(Exit::Done)
}

impl Writer<'_> {
    /// One request at a time, so that after a failure nothing later has been written.
    async fn write_all(&mut self, mut batches: Receiver<Batch>, bar: &ProgressBar) -> anyhow::Result<()> {
        let signals = Signals::listen()?;
        while let Some(mut batch) =
            signals.stop.run_until_cancelled(batches.recv()).await.ok_or_else(|| anyhow!("stopped by a signal"))?
        {
            while batch.bytes < REQUEST_BYTES
                && let Ok(next) = batches.try_recv()
            {
                batch.append(next);
            }
            if !batch.records.is_empty() {
                self.write(batch.records).await?;
                self.reached = batch.reached;
            }
            bar.inc(batch.input_bytes);
            bar.set_message(count(self.records, "record"));
            batch.error.map_or(Ok(()), Err)?;
        }
        // Even empty input makes the stream.
        if self.records == 0 { self.write(Vec::new()).await } else { Ok(()) }
    }

    async fn write(&mut self, records: Vec<weirgate_api::Record>) -> anyhow::Result<()> {
        let (client, sent) = (self.client, records.len() as u64);
        let rest = rest::ProduceRequest {
            stream: self.stream.clone(),
            partition: self.partition,
            create: self.records == 0,
            partial: false,
        };
        let request = ProduceRequest { records: records.iter().collect(), rest };
        let response = call!(client.streams().produce(request)).inspect_err(|error| {
            self.doubtful =
                if matches!(error.reason(), Reason::Interrupted | Reason::PartlyWritten) { sent } else { 0 };
        })?;
        if response.created {
            tracing::info!("made stream {}, with 1 partition", self.stream);
        }
        self.records += response.records;
        self.mark.merge(response.mark.parse()?);
        Ok(())
    }

    fn account(&self) -> String {
        let written = match self.records {
            0 if self.doubtful == 0 => return "Nothing was written.".into(),
            0 => "No record is known to be written.".into(),
            records => format!("Written: {}, up to and including {}.", count(records, "record"), self.reached),
        };
        match self.doubtful {
            0 => format!("{written} Nothing after that was written."),
            doubtful => format!(
                "{written} Some of the next {} may have been; `weirgate consume` shows which.",
                count(doubtful, "record")
            ),
        }
    }
}
