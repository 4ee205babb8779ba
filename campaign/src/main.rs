//! Drives real processes through a seeded schedule of faults, notes all that clients see, and checks it by the promises.
//! Start at `schedule`.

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

use crate::world::World;

/// Set, to the run's folder, for the process that is inside the namespaces.
const FOLDER_VARIABLE: &str = "CAMPAIGN_FOLDER";
const DEV_KAFKA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../dev/kafka");
const START_TIME: Duration = Duration::from_secs(180);
const VIOLATED: u8 = 3;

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
    only: Vec<faults::Kind>,
    /// The binary to test [default: the one beside this]
    #[arg(long)]
    weirgate: Option<PathBuf>,
}

impl Options {
    fn weirgate(&self) -> Result<PathBuf> {
        let path = self.weirgate.clone().unwrap_or(env::current_exe()?.with_file_name("weirgate"));
        path.canonicalize().with_context(|| format!("there is no binary at {}", path.display()))
    }
}

fn main() -> Result<ExitCode> {
    if let [_, role, folder] = &env::args().collect::<Vec<_>>()[..]
        && role == "worker"
    {
        return worker::run(folder.as_ref()).map(|()| ExitCode::SUCCESS);
    }
    let options = Options::parse();
    let Some(folder) = env::var_os(FOLDER_VARIABLE) else { return run_in_namespaces(&options) };
    let status = tokio::runtime::Runtime::new()?.block_on(async {
        let status = campaign(&options, folder.as_ref()).await.unwrap_or_else(|error| {
            eprintln!("error: {error:#}");
            1
        });
        // The kernel ends all else in the namespaces, which no order of dropping would do as well.
        std::process::exit(status.into())
    });
    Ok(status)
}

/// There it is root, has no way to any other network, and leaves no process or mount behind.
fn run_in_namespaces(options: &Options) -> Result<ExitCode> {
    if options.engine == Engine::Kafka {
        world::network::run(Command::new(DEV_KAFKA).arg("tools"))?;
    }
    let folder = tempfile::Builder::new().prefix("weirgate-campaign-").tempdir()?;
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--net", "--mount-proc", "--pid", "--fork", "--kill-child"]);
    // As process 1, the shell reaps the workers of killed pools.
    unshare.args(["sh", "-c", r#""$@"; exit"#, "sh"]).arg(env::current_exe()?).args(env::args_os().skip(1));
    let status = unshare.env(FOLDER_VARIABLE, folder.path()).status().context("cannot run unshare")?;
    if !status.success() {
        eprintln!("its history, logs and disks are in {}", folder.keep().display());
    }
    Ok(status.code().map_or(1, |code| code as u8).into())
}

async fn campaign(options: &Options, folder: &Path) -> Result<u8> {
    let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    // Never dropped, since a disk that is in use cannot be unmounted.
    let world = Box::leak(Box::new(World::new(options, folder, &mut random)?));
    tokio::time::timeout(START_TIME, world.start(DEV_KAFKA.as_ref())).await.context("it did not start")??;
    let violations = schedule::run(options, world, random).await?;
    let mut kinds = BTreeSet::new();
    for first in violations.iter().filter(|violation| kinds.insert(violation.kind)) {
        let count = violations.iter().filter(|other| other.kind == first.kind).count();
        println!("VIOLATION, {}: {count} times, first at {}: {}", first.kind, first.at, first.what);
    }
    if violations.is_empty() {
        println!("no violation");
        return Ok(0);
    }
    fs::create_dir(folder.join("disks"))?;
    for disk in world.disks() {
        disk.save(&folder.join("disks").join(disk.path.file_name().unwrap_or_default()))?;
    }
    Ok(VIOLATED)
}
