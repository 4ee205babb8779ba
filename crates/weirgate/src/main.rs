//! The `weirgate` binary: parses the command line, runs the command, and turns its result into an exit status.

mod cli;
mod commands;
mod connect;
mod decoding;
mod demo;
mod flags;
mod folder;
mod hosting;
mod init;
mod listen;
mod logging;
mod output;
mod reference;
mod registry;
mod settings;
mod signals;
mod terminal;
#[cfg(has_clockwait)]
mod timed_wait;
mod web;

use std::io::ErrorKind;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weirgate_api::Reason;
use weirgate_node::CountingAllocator;

use self::cli::{Cli, Command};
use self::connect::Connection;
use self::flags::Format;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// At most this many threads run blocking file reads and syncs. More threads would only wait for the disk.
const BLOCKING_THREADS: usize = 64;
/// The process asks for this limit on open files, in place of the usual soft limit of 1024. It is enough for a node's
/// connections and files, or for a few descriptors for each worker.
const OPEN_FILES: u64 = 40_000;

/// Says how a command ended. Each variant's number is the exit status of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    /// The user gave an invalid flag, setting or argument.
    Usage = 2,
    /// A drain ended with held keys or new dead letters.
    DrainIncomplete = 3,
    /// A table did not become as fresh as a query required.
    TooStale = 4,
}

fn main() {
    let (cli, settings_result) = Cli::read();
    logging::start(cli.log_format, &cli.log_level, cli.command.audience());
    if let Err(error) = settings_result {
        let exit = report_error(&error.into());
        std::process::exit(exit as i32);
    }
    raise_open_file_limit();
    let result = match cli.command {
        Command::Completions { shell } => reference::print_completions(shell),
        Command::Man { folder } => reference::write_man_pages(&folder),
        Command::Guard => {
            weirgate_pool::run_guard(std::io::stdin().lock());
            return;
        }
        Command::DemoWorker { trace } => demo::worker::run(&trace).map(|()| Exit::Done),
        _ => run_on_new_runtime(cli),
    };
    let exit = match result {
        Ok(exit) => exit,
        Err(error) => report_error(&error),
    };
    std::process::exit(exit as i32);
}

/// Raises the soft limit on open files to [`OPEN_FILES`], or as far as the hard limit allows.
fn raise_open_file_limit() {
    // In an `Rlimit`, `None` means unlimited.
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = OPEN_FILES.min(maximum.unwrap_or(u64::MAX));
    if current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

fn run_on_new_runtime(cli: Cli) -> anyhow::Result<Exit> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().max_blocking_threads(BLOCKING_THREADS).enable_all().build()?;
    // The runtime is leaked, because dropping it would wait for any blocked read of standard input.
    let runtime = Box::leak(Box::new(runtime));
    runtime.block_on(run(cli))
}

/// Runs any command that needs the async runtime.
async fn run(Cli { command, target, format, .. }: Cli) -> anyhow::Result<Exit> {
    if format == Format::Csv && !matches!(command, Command::Sql(_) | Command::Get(_)) {
        return Err(weirgate_api::Error::invalid("--format csv is for sql and get; use --format json").into());
    }
    match command {
        Command::Serve(args) => commands::serve::run(args, target).await,
        // `run_as_init` returns only with an error, so its success type has no values to match.
        Command::Work(_) if init::is_process_one() => match init::run_as_init().await? {},
        Command::Work(args) => commands::work::run(*args, target, format).await,
        Command::Doctor(args) => commands::doctor::run(args, target, format).await,
        Command::Demo { stay } => demo::run(stay).await,
        _ => {
            let connection = Connection::open(target, None, command.on_missing_folder())?;
            let result = run_client_command(command, &connection, format).await;
            connection.close().await;
            result
        }
    }
}

/// Runs a command that only makes calls on `connection`.
async fn run_client_command(command: Command, connection: &Connection, format: Format) -> anyhow::Result<Exit> {
    let client = &connection.client;
    match command {
        Command::Stream(command) => commands::stream::run(command, client, format).await,
        Command::Produce(args) => commands::produce::run(args, client, format).await,
        Command::Consume(args) => commands::consume::run(args, connection, format).await,
        Command::Group(command) => commands::group::run(command, client, format).await,
        Command::Cursor(command) => commands::cursor::run(command, client, format).await,
        Command::Table(command) => commands::table::run(command, connection, format).await,
        Command::Sql(args) => commands::sql::run(args, client, format).await,
        Command::Get(args) => commands::sql::get(args, client, format).await,
        Command::Lag(args) => commands::lag::run(args, client, format).await,
        Command::Nodes => commands::nodes::run(client, format).await,
        _ => unreachable!("the others have returned"),
    }
}

/// Logs the error that ended a command, and returns the exit status for it.
fn report_error(error: &anyhow::Error) -> Exit {
    // A broken pipe is no failure: the program that reads the output, such as `head`, has all that it wants.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return Exit::Done;
    }
    tracing::error!("{error:#}");
    match error.downcast_ref::<weirgate_api::Error>().map(weirgate_api::Error::reason) {
        Some(Reason::InvalidArgument) => Exit::Usage,
        Some(Reason::TooStale) => Exit::TooStale,
        _ => Exit::Failed,
    }
}
