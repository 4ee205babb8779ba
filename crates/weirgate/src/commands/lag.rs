use std::io::{IsTerminal, Write};
use std::time::Duration;

use console::{Term, truncate_str};
use weirgate_api::text::{duration, number, printable};
use weirgate_api::{Error, GetLagRequest, Lag};
use weirgate_client::Client;
use weirgate_wording::Named;
use weirgate_wording::json;

use super::call;
use crate::Exit;
use crate::flags::Format;
use crate::output::table;
use crate::signals::Signals;

const WATCH_EVERY: Duration = Duration::from_secs(1);
/// A longer report is printed as several tables, so that it is never all in memory.
const TABLE_ROWS: usize = 10_000;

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
    let request = GetLagRequest { stream: stream.unwrap_or_default() };
    let redraws = watch && format == Format::Text && std::io::stdout().is_terminal();
    let watching = async {
        let mut failure = None;
        report(client, &request, format, redraws).await?;
        if !watch {
            return anyhow::Ok(());
        }
        loop {
            tokio::time::sleep(WATCH_EVERY).await;
            format.print([], || if redraws { "" } else { "\n" }.into())?;
            match report(client, &request, format, redraws).await {
                Err(error) if error.downcast_ref().is_some_and(Error::is_transient) => {
                    failure.get_or_insert_with(|| tracing::warn!("{error}. Trying again until it is back"));
                }
                result => failure = result.map(|()| None)?,
            }
        }
    };
    Signals::listen()?.stop.run_until_cancelled(watching).await.transpose()?;
    Ok(Exit::Done)
}

async fn report(client: &Client, request: &GetLagRequest, format: Format, redraws: bool) -> anyhow::Result<()> {
    let (mut responses, mut lags) = (call!(client.streams().get_lag(request.clone()))?, Vec::new());
    let print = |lags: &[Lag]| format.print(lags.iter().map(json::lag), || describe(lags));
    while let Some(response) = responses.message().await.map_err(Error::from)? {
        if lags.len() >= TABLE_ROWS && redraws {
            lags.sort_by_key(|lag: &Lag| std::cmp::Reverse(lag.lag));
            lags.truncate(TABLE_ROWS / 2);
        } else if lags.len() >= TABLE_ROWS {
            print(&std::mem::take(&mut lags))?;
        }
        lags.extend(response.lags);
    }
    Ok(if redraws { redraw(lags) } else { print(&lags) }?)
}

/// What does not fit on the screen is what has the least lag.
fn redraw(mut lags: Vec<Lag>) -> std::io::Result<()> {
    let (height, width) = Term::stdout().size();
    let room = usize::from(height).saturating_sub(3).max(1);
    let mut note = "";
    if lags.len() > room {
        lags.sort_by_key(|lag| std::cmp::Reverse(lag.lag));
        lags.truncate(room);
        note = "(only those with the most lag fit)\n";
    }
    let lines: String =
        describe(&lags).lines().map(|line| truncate_str(line, width.into(), "...").into_owned() + "\n").collect();
    write!(std::io::stdout(), "\x1b[H\x1b[J{lines}{note}")
}

pub fn describe(lags: &[Lag]) -> String {
    if lags.is_empty() {
        return "there are no groups, cursors or tables".into();
    }
    let roughly =
        |millis: Option<u64>| millis.map_or("-".into(), |millis| duration(millis.div_ceil(1000).saturating_mul(1000)));
    let row = |lag: &Lag| {
        let consumer = lag.consumer.clone().unwrap_or_default();
        let reason =
            if lag.reason.is_empty() { String::new() } else { format!(": {}", printable(lag.reason.as_bytes())) };
        [
            lag.stream.clone(),
            format!("{} {}", consumer.kind().name(), printable(consumer.name.as_bytes())),
            lag.partition.to_string(),
            lag.position().map_or("-".into(), |position| position.to_string()),
            if lag.is_known() { number(lag.lag) } else { "-".into() },
            roughly(lag.oldest_age_ms),
            lag.pace.map_or("-".into(), |pace| {
                if pace.rate < 10.0 { format!("{:.1}", pace.rate) } else { number(pace.rate as u64) }
            }),
            roughly(lag.pace.and_then(|pace| pace.catch_up_ms).filter(|_| lag.lag > 0)),
            format!("{}{reason}", lag.status().name()),
        ]
    };
    table(
        ["STREAM", "CONSUMER", ">PARTITION", ">POSITION", ">LAG", ">OLDEST", ">RATE", ">CATCH UP", "STATUS"],
        lags.iter().map(row),
    )
}
