//! `sql` and `get`.

mod printing;
mod shell;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use serde_json::{Number, json};
use weirgate_api::text::{millis, parse_duration, printable};
use weirgate_api::{Bound, Error, LookupRequest, Mark, QueryRequest, Reason};
use weirgate_client::Client;
use weirgate_client::internal::repeating;

use self::printing::Printer;
pub use self::printing::Style;
use super::call;
use crate::Exit;
use crate::flags::{Format, positive_duration, staleness};

const SQL_EXAMPLES: &str = r#"Every table also has _partition, _offset, _timestamp and _key, which SELECT * leaves out. How fresh the answer is goes to standard error. With no QUERY it is a shell, or runs the queries on standard input.

Examples:
  weirgate sql "SELECT customer, sum(total) FROM orders GROUP BY 1 ORDER BY 2 DESC LIMIT 10"
  weirgate sql 'SELECT * FROM orders WHERE customer = $1' --param c-7 --format csv
  weirgate sql "SELECT count(*) FROM orders" --staleness 5s
  weirgate sql"#;

const GET_EXAMPLES: &str = "\
It fails if some key has no row. A primary key of several columns is written with commas between.

Examples:
  weirgate get latest c-7 c-9
  weirgate get storms Katrina,2005 --format json";

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Freshness")]
struct Freshness {
    /// All that was written this long before must be in the answer; low is 1s, medium 10s, high 60s [default: the table's, or 0s]
    #[arg(long, value_name = "D|low|medium|high|any", value_parser = staleness)]
    staleness: Option<String>,
    /// A table may be this many offsets behind. Alone, it sets no bound on time
    #[arg(long, value_name = "N")]
    max_lag: Option<u64>,
    /// These records must be in the answer: a mark from `produce` or from an answer, or STREAM:PARTITION:OFFSET
    #[arg(long, value_name = "MARK")]
    after: Option<Mark>,
    /// How long to wait for that, before it fails with status 4 [default: 10s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    wait: Option<Duration>,
}

impl From<Freshness> for Option<Bound> {
    fn from(Freshness { staleness, max_lag, after, wait }: Freshness) -> Self {
        Some(Bound {
            staleness: staleness.unwrap_or_default(),
            max_lag,
            after: after.unwrap_or_default().to_string(),
            wait_ms: wait.map(millis),
        })
    }
}

#[derive(clap::Args)]
struct Output {
    /// With --format csv, put no ' before text that a spreadsheet would run, such as =1+1 or @amy
    #[arg(long)]
    raw: bool,
}

impl Output {
    fn style(&self, format: Format) -> Result<Style, Error> {
        match (self.raw, format) {
            (true, Format::Text | Format::Json) => Err(Error::invalid("--raw is for CSV; add --format csv")),
            (is_raw, _) => Ok(Style { format, is_raw }),
        }
    }
}

/// Query tables with SQL
#[derive(clap::Args)]
#[command(after_help = SQL_EXAMPLES)]
pub struct Args {
    query: Option<String>,
    /// The value of $1, then of $2 and so on
    #[arg(long = "param", value_name = "VALUE", allow_hyphen_values = true, requires = "query")]
    params: Vec<String>,
    /// How long a query may run [default: 5m]
    #[arg(long, value_name = "D", value_parser = positive_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    freshness: Freshness,
}

/// Look rows of an upsert table up by key
#[derive(clap::Args)]
#[command(after_help = GET_EXAMPLES)]
pub struct GetArgs {
    table: String,
    #[arg(required = true, value_name = "KEY", allow_negative_numbers = true)]
    keys: Vec<OsString>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    freshness: Freshness,
}

pub async fn run(
    Args { query, params, timeout, output, freshness }: Args,
    client: &Client,
    format: Format,
) -> anyhow::Result<Exit> {
    let style = output.style(format)?;
    // Beside a column of text, a number is taken as it was written.
    let as_json = |text: String| {
        if text.trim() == text && text.parse::<Number>().is_ok() { text } else { json!(text).to_string() }
    };
    let request = QueryRequest {
        sql: String::new(),
        params: params.into_iter().map(as_json).collect(),
        bound: freshness.into(),
        timeout_ms: timeout.map(millis),
    };
    match query {
        Some(sql) => ask(client, QueryRequest { sql, ..request }, style).await?,
        None => shell::run(client, request, style).await?,
    }
    Ok(Exit::Done)
}

pub async fn ask(client: &Client, request: QueryRequest, style: Style) -> anyhow::Result<()> {
    let begin = async || {
        let mut responses = call!(client.tables().query(request.clone()))?;
        let first = responses.message().await?.unwrap_or_default();
        Ok((first, responses.message().await?, responses))
    };
    let (first, second, mut responses) = repeating(begin).await?;
    let mut printer = Printer::new(first.columns, style);
    second.map_or(Ok(()), |response| printer.add(response.rows.lines()))?;
    while let Some(response) = responses.message().await.map_err(Error::from)? {
        printer.add(response.rows.lines())?;
    }
    printer.finish(&first.freshness.unwrap_or_default())
}

pub async fn get(
    GetArgs { table, keys, output, freshness }: GetArgs,
    client: &Client,
    format: Format,
) -> anyhow::Result<Exit> {
    let style = output.style(format)?;
    let keys: Vec<_> = keys.into_iter().map(|key| key.into_vec().into()).collect();
    let request = LookupRequest { table: table.clone(), keys: keys.clone(), bound: freshness.into() };
    let found = repeating(async || call!(client.tables().lookup(request.clone()))).await?;
    let mut printer = Printer::new(found.columns, style);
    printer.add(found.rows.iter().filter(|row| !row.is_empty()).map(String::as_str))?;
    printer.finish(&found.freshness.unwrap_or_default())?;
    let missing: Vec<_> = keys
        .iter()
        .zip(&found.rows)
        .filter(|(_, row)| row.is_empty())
        .map(|(key, _)| format!("\"{}\"", printable(key)))
        .collect();
    anyhow::ensure!(
        missing.is_empty(),
        Error::new(Reason::NoSuchRow, format!("table {table} has no row with the key {}", missing.join(" or ")))
    );
    Ok(Exit::Done)
}
