//! The commands, and the flags that they share.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use weirgate_api::text;
use weirgate_wording::Named;

use crate::commands::{consume, cursor, doctor, group, lag, nodes, produce, serve, sql, stream, table, work};
use crate::settings;
use crate::terminal::LogFormat;

const EXAMPLES: &str = "\
Examples:
  weirgate demo
  weirgate produce orders orders.csv --key-field customer --data ./data
  weirgate work orders --workers 8 --drain --data ./data -- python3 worker.py
  weirgate group show orders default --data ./data
  weirgate table create orders --stream orders --data ./data
  weirgate sql 'SELECT customer, sum(total) FROM orders GROUP BY 1' --data ./data
  weirgate lag --watch
  weirgate work orders --kafka kafka-1:9092 --from kafka-group:billing -- python3 worker.py

Exit status: 0 done, 1 failed, 2 wrong usage, 3 a drain ended with held keys or new dead letters, 4 a table was too stale.";

/// Many workers on one stream, each key in order, nothing lost in a crash, and SQL that says how fresh it is.
#[derive(Parser)]
#[command(name = "weirgate", version, after_help = EXAMPLES, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    #[command(flatten)]
    pub target: Target,

    /// `json` prints one object a line; `csv` is for sql and get
    #[arg(long, global = true, value_enum, default_value_t, help_heading = "Common options")]
    pub format: Format,

    /// `json` writes each line of the log as an object
    #[arg(
        long,
        global = true,
        value_enum,
        default_value_t,
        env = "WEIRGATE_LOG_FORMAT",
        hide_env_values = true,
        help_heading = "Common options"
    )]
    pub log_format: LogFormat,
}

impl Cli {
    /// A server's settings are filled in from its variables and its config file.
    pub fn read() -> (Self, Result<(), weirgate_api::Error>) {
        let (matches, words) = (Self::command().get_matches(), Vec::from_iter(std::env::args_os()));
        let (flags, rest) = words.split_at(words.iter().position(|word| word == "--").unwrap_or(words.len()));
        let more = match matches.subcommand() {
            Some(("serve" | "doctor", given)) => settings::not_given(given),
            _ => Ok(Vec::new()),
        };
        match more {
            Ok(more) if !more.is_empty() => (Self::parse_from([flags, &more, rest].concat()), Ok(())),
            more => (Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()), more.map(drop)),
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Target {
    /// The server, or a comma-separated list to fail over among [env: WEIRGATE_SERVER] [default: http://127.0.0.1:7420]
    #[arg(long, global = true, value_name = "URL")]
    pub server: Option<String>,

    /// Use this data folder, with no server needed
    #[arg(long, global = true, value_name = "DIR")]
    pub data: Option<PathBuf>,

    /// For a server that has tokens. Others can see a command line, so prefer the variable [env: WEIRGATE_TOKEN]
    #[arg(long, global = true, allow_hyphen_values = true)]
    pub token: Option<String>,

    /// For https://, trust this authority, in PEM, in place of the system's [env: WEIRGATE_TLS_CA]
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

impl Target {
    pub fn authority(&self) -> Option<PathBuf> {
        self.tls_ca.clone().or_else(|| settings::variable("WEIRGATE_TLS_CA").map(Into::into))
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Csv,
}

#[derive(Subcommand)]
pub enum Command {
    /// Watch real workers handle made-up orders, a bad record and a crash
    Demo {
        /// Then go on, with new orders and a held key, so that there is time to try the console
        #[arg(long)]
        stay: bool,
    },
    /// Run a server, on the embedded log or on Kafka
    #[command(after_help = serve::EXAMPLES)]
    Serve(serve::Args),
    Doctor(doctor::Args),
    #[command(subcommand)]
    Stream(stream::Command),
    Produce(produce::Args),
    Consume(consume::Args),
    Work(Box<work::Args>),
    #[command(subcommand)]
    Group(group::Command),
    #[command(subcommand)]
    Cursor(cursor::Command),
    #[command(subcommand)]
    Table(table::Command),
    Sql(sql::Args),
    Get(sql::GetArgs),
    Lag(lag::Args),
    /// List the nodes, and the shards that each has
    #[command(after_help = nodes::EXAMPLES)]
    Nodes,
    /// Print the script that completes these commands in a shell
    #[command(
        after_help = "Examples:\n  weirgate completions bash > ~/.local/share/bash-completion/completions/weirgate"
    )]
    Completions {
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command into a folder
    #[command(after_help = "Examples:\n  weirgate man ~/.local/share/man/man1")]
    Man {
        folder: PathBuf,
    },
    #[command(hide = true, name = GUARD)]
    Guard,
    #[command(hide = true, name = DEMO_WORKER)]
    DemoWorker {
        trace: PathBuf,
    },
}

/// Commands that weirgate runs for itself. They may change in any release.
pub const GUARD: &str = "__guard";
pub const DEMO_WORKER: &str = "__demo-worker";

impl Command {
    /// For the others, a folder that does not exist is most likely a slip.
    pub fn makes_folder(&self) -> bool {
        matches!(self, Self::Produce(_) | Self::Stream(stream::Command::Create { .. }))
    }
}

pub fn named<T: Named + Send + Sync>() -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(T::NAMES.iter().map(|(_, name)| name))
        .try_map(|name| T::from_name(&name).ok_or("unknown value"))
}

pub fn positive_duration(text: &str) -> Result<Duration, weirgate_api::Error> {
    Some(text::parse_duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| weirgate_api::Error::invalid("it must be more than 0"))
}

/// Gives 0 for `unlimited`, as the API has it.
pub fn duration_limit(text: &str) -> Result<u64, weirgate_api::Error> {
    if text == "unlimited" { Ok(0) } else { positive_duration(text).map(|duration| text::millis(duration).max(1)) }
}

pub fn staleness(text: &str) -> Result<String, weirgate_api::Error> {
    text::parse_staleness(text).map(|_| text.into())
}

pub const POSITIONS: &str = "start, end, end-N, an offset, @2026-01-31T09:00:00Z, @-2h or kafka-group:NAME";

#[derive(clap::Args)]
pub struct SeekFlags {
    #[arg(long, value_name = "POS", value_parser = position, help = POSITIONS)]
    pub to: String,
    /// Only this partition
    #[arg(long, value_name = "P")]
    pub partition: Option<u32>,
    /// Only show what it would do
    #[arg(long)]
    pub dry_run: bool,
}

pub fn position(text: &str) -> Result<String, weirgate_api::Error> {
    text.parse::<weirgate_api::Position>().map(|_| text.into())
}

#[test]
fn flags_do_not_clash() {
    Cli::command().debug_assert();
}
