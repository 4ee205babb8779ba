//! The list of commands.

use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::{consume, cursor, doctor, group, lag, nodes, produce, serve, sql, stream, table, work};
use crate::flags::{DEMO_WORKER, Format, GUARD, Target};
use crate::logging::{Audience, LogFilter, LogFormat};
use crate::settings;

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

    /// What the log has: off, error, warn, info or debug, or a list such as `warn,worker=info`
    #[arg(
        long,
        global = true,
        value_name = "FILTER",
        default_value = "info",
        env = "WEIRGATE_LOG_LEVEL",
        hide_env_values = true,
        help_heading = "Common options"
    )]
    pub log_level: LogFilter,
}

impl Cli {
    /// A server's settings are filled in from its variables and its config file.
    pub fn read() -> (Self, Result<(), weirgate_api::Error>) {
        let (matches, words) = (Self::command().get_matches(), Vec::from_iter(std::env::args_os()));
        let (flags, rest) = words.split_at(words.iter().position(|word| word == "--").unwrap_or(words.len()));
        let more = match matches.subcommand() {
            Some(("serve" | "doctor", given)) => settings::not_given::<serve::ServerFlags>(given),
            _ => Ok(Vec::new()),
        };
        match more {
            Ok(more) if !more.is_empty() => (Self::parse_from([flags, &more, rest].concat()), Ok(())),
            more => (Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()), more.map(drop)),
        }
    }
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

impl Command {
    pub fn audience(&self) -> Audience {
        match self {
            Self::Serve(_) => Audience::Operator,
            Self::Work(args) if !args.drain => Audience::Operator,
            _ => Audience::User,
        }
    }

    /// For the others, a folder that does not exist is most likely a slip.
    pub fn makes_folder(&self) -> bool {
        matches!(self, Self::Produce(_) | Self::Stream(stream::Command::Create { .. }))
    }
}

#[test]
fn flags_do_not_clash() {
    Cli::command().debug_assert();
}
