//! Implements `weirgate lag`, which shows how far behind each consumer is in each partition.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use console::{Term, truncate_str};
use weirgate_api::text::{number, printable};
use weirgate_api::{Error, GetLagRequest, Lag};
use weirgate_client::Client;
use weirgate_wording::Named;
use weirgate_wording::json;

use super::call;
use crate::Exit;
use crate::flags::Format;
use crate::output::{duration_rounded_up, table};
use crate::signals::Signals;

const WATCH_EVERY: Duration = Duration::from_secs(1);
/// A report of more rows than this is printed as several tables, so that it is never all in memory.
const MAX_TABLE_ROWS: usize = 10_000;
/// A redraw keeps this many lines of the screen free, for the headings, the note below the rows and the cursor.
const RESERVED_SCREEN_LINES: usize = 3;
/// These escape codes move the cursor to the top left corner, and clear the screen from there.
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
/// A rate of fewer records a second than this is shown with one decimal.
const SLOW_RATE: f64 = 10.0;

const EXAMPLES: &str = "\
OLDEST is the age of the oldest unfinished record. RATE is records a second over the last ten seconds or so, and CATCH UP the time that it will take at that rate, as new records keep coming.

Examples:
  weirgate lag
  weirgate lag orders --watch
  weirgate lag --format json | jq 'select(.status != \"ok\")'";

/// Show how far behind each group, cursor and table is, and why
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// All streams, if none is named
    stream: Option<String>,

    /// Show it again every second, until Ctrl-C
    #[arg(long)]
    watch: bool,
}

pub async fn run(Args { stream, watch }: Args, client: &Client, format: Format) -> anyhow::Result<Exit> {
    let reporter = LagReporter {
        client,
        request: GetLagRequest { stream: stream.unwrap_or_default() },
        format,
        redraws: watch && format == Format::Text && std::io::stdout().is_terminal(),
    };
    let signals = Signals::listen()?;
    let reporting = async {
        reporter.report().await?;
        if watch { reporter.keep_reporting().await } else { Ok(()) }
    };
    if let Some(result) = signals.stop.run_until_cancelled(reporting).await {
        result?;
    }
    Ok(Exit::Done)
}

/// Fetches the lag of consumers from the server, and prints it.
struct LagReporter<'a> {
    client: &'a Client,
    request: GetLagRequest,
    format: Format,
    /// If this is set, each report replaces the last one on the terminal's screen.
    redraws: bool,
}

impl LagReporter<'_> {
    /// Prints a report every [`WATCH_EVERY`]. Returns only with an error, and not for one that is transient.
    async fn keep_reporting(&self) -> anyhow::Result<()> {
        let mut has_warned = false;
        loop {
            tokio::time::sleep(WATCH_EVERY).await;
            if !self.redraws {
                // An empty line separates reports in text. In JSON this prints nothing.
                self.format.print([], || "\n".into())?;
            }
            match self.report().await {
                Ok(()) => has_warned = false,
                Err(error) if error.downcast_ref().is_some_and(Error::is_transient) => {
                    if !has_warned {
                        tracing::warn!("{error}. Trying again until the server is back");
                        has_warned = true;
                    }
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn report(&self) -> anyhow::Result<()> {
        let client = self.client;
        let mut responses = call!(client.streams().get_lag(self.request.clone()))?;
        let mut lags: Vec<Lag> = Vec::new();
        while let Some(response) = responses.message().await.map_err(Error::from)? {
            if lags.len() >= MAX_TABLE_ROWS {
                if self.redraws {
                    keep_largest(&mut lags, MAX_TABLE_ROWS / 2);
                } else {
                    self.print(&std::mem::take(&mut lags))?;
                }
            }
            lags.extend(response.lags);
        }
        if self.redraws {
            redraw(lags)?;
        } else {
            self.print(&lags)?;
        }
        Ok(())
    }

    fn print(&self, lags: &[Lag]) -> std::io::Result<()> {
        self.format.print(lags.iter().map(json::lag), || describe(lags))
    }
}

/// Keeps only the `count` rows that have the most lag, with the largest first.
fn keep_largest(lags: &mut Vec<Lag>, count: usize) {
    lags.sort_by_key(|lag| std::cmp::Reverse(lag.lag));
    lags.truncate(count);
}

/// Clears the screen and draws the report. If not all rows fit, those with the least lag are left out.
fn redraw(mut lags: Vec<Lag>) -> std::io::Result<()> {
    let (height, width) = Term::stdout().size();
    let max_rows = usize::from(height).saturating_sub(RESERVED_SCREEN_LINES).max(1);
    let mut note = "";
    if lags.len() > max_rows {
        keep_largest(&mut lags, max_rows);
        note = "(only those with the most lag fit)\n";
    }
    let lines: String =
        describe(&lags).lines().map(|line| truncate_str(line, width.into(), "...").into_owned() + "\n").collect();
    write!(std::io::stdout(), "{CLEAR_SCREEN}{lines}{note}")
}

/// Returns a text table with one row for each consumer in each partition.
pub fn describe(lags: &[Lag]) -> String {
    if lags.is_empty() {
        return "there are no groups, cursors or tables".into();
    }
    table(
        ["STREAM", "CONSUMER", ">PARTITION", ">POSITION", ">LAG", ">OLDEST", ">RATE", ">CATCH UP", "STATUS"],
        lags.iter().map(lag_row),
    )
}

fn lag_row(lag: &Lag) -> [String; 9] {
    let consumer = lag.consumer.clone().unwrap_or_default();
    let catch_up_ms = if lag.lag > 0 { lag.pace.and_then(|pace| pace.catch_up_ms) } else { None };
    let reason = if lag.reason.is_empty() { String::new() } else { format!(": {}", printable(lag.reason.as_bytes())) };
    [
        lag.stream.clone(),
        format!("{} {}", consumer.kind().name(), printable(consumer.name.as_bytes())),
        lag.partition.to_string(),
        lag.position().map_or("-".into(), |position| position.to_string()),
        if lag.is_known() { number(lag.lag) } else { "-".into() },
        lag.oldest_age_ms.map_or("-".into(), duration_rounded_up),
        lag.pace.map_or("-".into(), |pace| describe_rate(pace.rate)),
        catch_up_ms.map_or("-".into(), duration_rounded_up),
        format!("{}{reason}", lag.status().name()),
    ]
}

fn describe_rate(records_per_second: f64) -> String {
    if records_per_second < SLOW_RATE { format!("{records_per_second:.1}") } else { number(records_per_second as u64) }
}
