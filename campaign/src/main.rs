//! The campaign, weirgate's fault-injection test. Start reading at `schedule`.
//!
//! It runs real processes through a schedule of faults that follows from a seed, notes all that clients and workers see
//! in a history, and checks that history against weirgate's promises.

mod check;
mod disk;
mod faults;
mod history;
mod load;
mod recovery;
mod schedule;
mod worker;
mod world;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::check::Violation;
use crate::world::World;

/// This environment variable is set only inside the namespaces, where it has the path of the campaign's folder.
const FOLDER_VARIABLE: &str = "CAMPAIGN_FOLDER";
/// The path of the script that installs and runs Kafka.
const DEV_KAFKA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../dev/kafka");
/// The brokers and nodes must have started within this time.
const START_TIMEOUT: Duration = Duration::from_secs(180);

const EXIT_PASSED: u8 = 0;
const EXIT_ERROR: u8 = 1;
const EXIT_VIOLATED: u8 = 3;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Engine {
    Embedded,
    Kafka,
}

/// Drives real nodes, pools and brokers through faults, and checks all that their clients saw.
/// Exits with 0 if every promise held, and with 3 if one was broken. The history, logs and disks are then kept.
#[derive(Parser)]
#[command(bin_name = "campaign/run")]
struct Options {
    engine: Engine,
    /// How many to inflict
    #[arg(long, default_value_t = 40)]
    faults: usize,
    /// It fixes the faults and their order, though not how processes interleave [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Only these kinds of fault
    #[arg(long, value_delimiter = ',')]
    only: Vec<faults::FaultKind>,
    /// The binary to test [default: the one beside this]
    #[arg(long)]
    weirgate: Option<PathBuf>,
}

impl Options {
    /// Returns the absolute path of the binary to test.
    fn weirgate(&self) -> Result<PathBuf> {
        let path = self.weirgate.clone().unwrap_or(env::current_exe()?.with_file_name("weirgate"));
        path.canonicalize().with_context(|| format!("there is no binary at {}", path.display()))
    }
}

/// The binary runs in one of three roles: as a pool's worker, as the command that the user started, or as the campaign
/// itself, which that command starts inside new namespaces.
fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = env::args().collect();
    if let [_, role, folder] = arguments.as_slice()
        && role == "worker"
    {
        worker::run(folder.as_ref())?;
        return Ok(ExitCode::SUCCESS);
    }
    let options = Options::parse();
    let Some(folder) = env::var_os(FOLDER_VARIABLE) else { return run_in_namespaces(&options) };
    let runtime = tokio::runtime::Runtime::new()?;
    let status = match runtime.block_on(run_campaign(&options, folder.as_ref())) {
        Ok(status) => status,
        Err(error) => {
            eprintln!("error: {error:#}");
            EXIT_ERROR
        }
    };
    // Exit without dropping anything. The kernel then ends all else in the namespaces, which no order of drops would do
    // as reliably.
    std::process::exit(status.into())
}

/// Runs this binary again, with the same arguments, in new namespaces. Returns its exit status.
///
/// There the campaign is root, cannot reach any other network, and leaves no process or mount behind.
fn run_in_namespaces(options: &Options) -> Result<ExitCode> {
    if options.engine == Engine::Kafka {
        world::network::run(Command::new(DEV_KAFKA).arg("tools"))?;
    }
    let folder = tempfile::Builder::new().prefix("weirgate-campaign-").tempdir()?;
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--net", "--mount-proc", "--pid", "--fork", "--kill-child"]);
    // A shell stays as process 1 of the namespace, where it reaps the workers of killed pools.
    unshare.args(["sh", "-c", r#""$@"; exit"#, "sh"]).arg(env::current_exe()?).args(env::args_os().skip(1));
    let status = unshare.env(FOLDER_VARIABLE, folder.path()).status().context("cannot run unshare")?;
    if !status.success() {
        let kept = folder.keep();
        eprintln!("its history, logs and disks are in {}", kept.display());
    }
    Ok(status.code().map_or(EXIT_ERROR, |code| code as u8).into())
}

/// Builds the world, runs the schedule of faults in it, and prints the result. Returns the status to exit with.
async fn run_campaign(options: &Options, folder: &Path) -> Result<u8> {
    let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    // The world is never dropped, because a disk that is in use cannot be unmounted.
    let world = Box::leak(Box::new(World::new(options, folder, &mut random)?));
    tokio::time::timeout(START_TIMEOUT, world.start(DEV_KAFKA.as_ref())).await.context("it did not start")??;
    let violations = schedule::run(options, world, random).await?;
    if violations.is_empty() {
        println!("no violation");
        return Ok(EXIT_PASSED);
    }
    print_first_of_each_kind(&violations);
    save_disks(world, &folder.join("disks"))?;
    Ok(EXIT_VIOLATED)
}

/// Prints the first violation of each kind, and how many there are of that kind.
fn print_first_of_each_kind(violations: &[Violation]) {
    let mut printed_kinds = BTreeSet::new();
    for Violation { kind, at, description } in violations {
        let is_first = printed_kinds.insert(*kind);
        if is_first {
            let count = violations.iter().filter(|other| other.kind == *kind).count();
            println!("VIOLATION, {kind}: {count} times, first at {at}: {description}");
        }
    }
}

/// Copies every disk into the new folder `to`, because the disks are in memory and end with this process.
fn save_disks(world: &World, to: &Path) -> Result<()> {
    fs::create_dir(to)?;
    for disk in world.disks() {
        disk.save(&to.join(disk.path.file_name().unwrap_or_default()))?;
    }
    Ok(())
}
