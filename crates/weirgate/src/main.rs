//! The `weirgate` command.

mod cli;
mod commands;
mod connect;
mod demo;
mod flags;
mod folder;
mod hosting;
mod init;
mod listen;
mod logging;
mod output;
mod reference;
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

/// File reads and syncs run on these. More would only wait for the disk.
const BLOCKING_THREADS: usize = 64;
/// Enough for a node's connections and files, or a few for each worker. The usual soft limit is 1024.
const OPEN_FILES: u64 = 40_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    /// A drain ended with held keys or new dead letters.
    LeftSome = 3,
    TooStale = 4,
}

fn main() {
    let (cli, settings) = Cli::read();
    logging::start(cli.log_format, &cli.log_level, cli.command.audience());
    if let Err(error) = settings {
        std::process::exit(report(&error.into()) as i32);
    }
    allow_open_files();
    let result = match cli.command {
        Command::Completions { shell } => reference::print_completions(shell),
        Command::Man { folder } => reference::write_man_pages(&folder),
        Command::Guard => {
            weirgate_pool::stand_guard(std::io::stdin().lock());
            return;
        }
        Command::DemoWorker { trace } => demo::worker::work(&trace).map(|()| Exit::Done),
        _ => match tokio::runtime::Builder::new_multi_thread()
            .max_blocking_threads(BLOCKING_THREADS)
            .enable_all()
            .build()
        {
            // The runtime is not dropped, since that would wait for a read of standard input.
            Ok(runtime) => Box::leak(Box::new(runtime)).block_on(run(cli)),
            Err(error) => Err(error.into()),
        },
    };
    std::process::exit(result.unwrap_or_else(|error| report(&error)) as i32);
}

fn allow_open_files() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = Some(OPEN_FILES.min(maximum.unwrap_or(u64::MAX)));
    if current.is_some() && current < wanted {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: wanted, maximum });
    }
}

async fn run(Cli { command, target, format, .. }: Cli) -> anyhow::Result<Exit> {
    if format == Format::Csv && !matches!(command, Command::Sql(_) | Command::Get(_)) {
        return Err(weirgate_api::Error::invalid("--format csv is for sql and get; use --format json").into());
    }
    let connection = match command {
        Command::Serve(args) => return commands::serve::run(args, target).await,
        Command::Work(_) if init::is_process_one() => match init::reap_for_child().await? {},
        Command::Work(args) => return commands::work::run(*args, target, format).await,
        Command::Doctor(args) => return commands::doctor::run(args, target, format).await,
        Command::Demo { stay } => return demo::run(stay).await,
        _ => Connection::open(target, command.makes_folder())?,
    };
    let result = match command {
        Command::Stream(command) => commands::stream::run(command, &connection.client, format).await,
        Command::Produce(args) => commands::produce::run(args, &connection.client, format).await,
        Command::Consume(args) => commands::consume::run(args, &connection, format).await,
        Command::Group(command) => commands::group::run(command, &connection.client, format).await,
        Command::Cursor(command) => commands::cursor::run(command, &connection.client, format).await,
        Command::Table(command) => commands::table::run(command, &connection, format).await,
        Command::Sql(args) => commands::sql::run(args, &connection.client, format).await,
        Command::Get(args) => commands::sql::get(args, &connection.client, format).await,
        Command::Lag(args) => commands::lag::run(args, &connection.client, format).await,
        Command::Nodes => commands::nodes::run(&connection.client, format).await,
        _ => unreachable!("the others have returned"),
    };
    connection.close().await;
    result
}

fn report(error: &anyhow::Error) -> Exit {
    // Whoever reads the output has seen enough, as `head` does.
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
