//! Implements `weirgate sql`, which queries tables, and `weirgate get`, which looks up rows of an upsert table by key.

mod printing;
mod shell;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use serde_json::{Number, json};
use weirgate_api::text::{millis, parse_duration, printable};
use weirgate_api::{Bound, Error, LookupRequest, Mark, QueryRequest, Reason};
use weirgate_client::Client;
use weirgate_client::internal::retry_if_interrupted;

use self::printing::AnswerPrinter;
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
        if self.raw && format != Format::Csv {
            return Err(Error::invalid("--raw is for CSV; add --format csv"));
        }
        Ok(Style { format, is_raw: self.raw })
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

pub async fn run(args: Args, client: &Client, format: Format) -> anyhow::Result<Exit> {
    let Args { query, params, timeout, output, freshness } = args;
    let style = output.style(format)?;
    let template = QueryRequest {
        sql: String::new(),
        params: params.into_iter().map(param_to_json).collect(),
        bound: freshness.into(),
        timeout_ms: timeout.map(millis),
    };
    match query {
        Some(sql) => run_query(client, QueryRequest { sql, ..template }, style).await?,
        None => shell::run(client, template, style).await?,
    }
    Ok(Exit::Done)
}

/// Returns the value of a `--param` as JSON: a number if it is written as one, and otherwise a string.
///
/// A number keeps its exact spelling, because that spelling is used if the query compares it with a column of text.
fn param_to_json(text: String) -> String {
    let is_number = text.trim() == text && text.parse::<Number>().is_ok();
    if is_number { text } else { json!(text).to_string() }
}

/// Runs one query, and prints its answer as it arrives.
pub async fn run_query(client: &Client, request: QueryRequest, style: Style) -> anyhow::Result<()> {
    // The first response has the columns and the freshness, and the later ones have rows. Nothing is printed until the
    // second has arrived, so up to then the query can be repeated if its connection breaks.
    let begin = async || {
        let mut responses = call!(client.tables().query(request.clone()))?;
        let header = responses.message().await?.unwrap_or_default();
        let first_rows = responses.message().await?;
        Ok((header, first_rows, responses))
    };
    let (header, first_rows, mut responses) = retry_if_interrupted(begin).await?;
    let mut printer = AnswerPrinter::new(header.columns, style);
    if let Some(response) = first_rows {
        printer.add_rows(response.rows.lines())?;
    }
    while let Some(response) = responses.message().await.map_err(Error::from)? {
        printer.add_rows(response.rows.lines())?;
    }
    printer.finish(&header.freshness.unwrap_or_default())
}

/// Runs `weirgate get`. It prints the rows that it finds, and then fails if any key has no row.
pub async fn get(args: GetArgs, client: &Client, format: Format) -> anyhow::Result<Exit> {
    let GetArgs { table, keys, output, freshness } = args;
    let style = output.style(format)?;
    let keys: Vec<_> = keys.into_iter().map(|key| key.into_vec().into()).collect();
    let request = LookupRequest { table: table.clone(), keys: keys.clone(), bound: freshness.into() };
    // The response has one entry in `rows` for each key. The entry is empty if the key has no row.
    let response = retry_if_interrupted(async || call!(client.tables().lookup(request.clone()))).await?;
    let mut printer = AnswerPrinter::new(response.columns, style);
    printer.add_rows(response.rows.iter().filter(|row| !row.is_empty()).map(String::as_str))?;
    printer.finish(&response.freshness.unwrap_or_default())?;
    let missing_keys: Vec<_> = keys
        .iter()
        .zip(&response.rows)
        .filter(|(_, row)| row.is_empty())
        .map(|(key, _)| format!("\"{}\"", printable(key)))
        .collect();
    if !missing_keys.is_empty() {
        let message = format!("table {table} has no row with the key {}", missing_keys.join(" or "));
        return Err(Error::new(Reason::NoSuchRow, message).into());
    }
    Ok(Exit::Done)
}
