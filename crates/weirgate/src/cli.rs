//! Defines the top level of the command line: the list of commands, and the flags that all of them take.
//!
//! Throughout this crate, a doc comment on a type that derives one of clap's traits, or on its fields or variants, is
//! `--help` text. Notes for programmers on those types are `//` comments.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::{consume, cursor, doctor, group, lag, nodes, produce, serve, sql, stream, table, work};
use crate::connect::OnMissingFolder;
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

    /// Which lines the log shows: off, error, warn, info or debug, or a list such as `warn,worker=info`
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
    /// Parses the command line, and exits if it is invalid. For `serve` and `doctor`, the settings that no flag gives
    /// are filled in from environment variables and the config file.
    ///
    /// An error in those variables or that file is returned beside the parsed flags, because the caller needs the flags
    /// to set up the log before it can report the error.
    pub fn read() -> (Self, Result<(), weirgate_api::Error>) {
        let matches = Self::command().get_matches();
        let extra_args = match matches.subcommand() {
            Some(("serve" | "doctor", given)) => settings::args_from_environment_and_file::<serve::ServerFlags>(given),
            _ => Ok(Vec::new()),
        };
        let as_typed = || Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        match extra_args {
            Ok(extra_args) if extra_args.is_empty() => (as_typed(), Ok(())),
            Ok(extra_args) => (Self::parse_with_extra_args(&extra_args), Ok(())),
            Err(error) => (as_typed(), Err(error)),
        }
    }

    /// Parses the command line again, with `extra_args` inserted before any `--`, so that they count as flags.
    fn parse_with_extra_args(extra_args: &[OsString]) -> Self {
        let args: Vec<OsString> = std::env::args_os().collect();
        let end_of_flags = args.iter().position(|arg| arg == "--").unwrap_or(args.len());
        let (flags, rest) = args.split_at(end_of_flags);
        Self::parse_from([flags, extra_args, rest].concat())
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
    /// Returns who reads this command's log.
    pub fn audience(&self) -> Audience {
        match self {
            Self::Serve(_) => Audience::Operator,
            Self::Work(args) if !args.drain => Audience::Operator,
            _ => Audience::User,
        }
    }

    /// Returns what to do if `--data` names no data folder. Of the client commands, only `produce` and `stream create`
    /// create the folder. For any other, a missing folder is most likely a typing mistake.
    pub fn on_missing_folder(&self) -> OnMissingFolder {
        match self {
            Self::Produce(_) | Self::Stream(stream::Command::Create { .. }) => OnMissingFolder::Create,
            _ => OnMissingFolder::Fail,
        }
    }
}

#[test]
fn flags_do_not_clash() {
    Cli::command().debug_assert();
}
