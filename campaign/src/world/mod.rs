//! Sets up the hosts, disks and clocks of a campaign, and starts the programs that run on them.

mod host;
pub mod network;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use fastrand::Rng;

pub use self::host::Host;
use self::host::Program;
use crate::disk::Disk;
use crate::history::{History, PARTITIONS, STREAM};
use crate::{Engine, Options, worker};

pub const JOB_STREAM: &str = "jobs";
/// The group in which the pools run jobs, and which the simulated operator pauses, seeks and redrives.
pub const JOB_GROUP: &str = "steered";
/// The stream to which the pools write the outputs of jobs.
pub const OUTPUT_STREAM: &str = "outputs";
pub const PROBE_STREAM: &str = "probes";

const POOLS: usize = 3;
/// The index of the one pool whose workers each have several records at once.
const POOL_WITH_WINDOWS: usize = 1;
/// The index of the one pool that has a slow worker.
const POOL_WITH_SLOW_WORKER: usize = 2;
const NODE_PORT: u16 = 7420;
/// `dev/kafka` gives the first broker this port, and each further broker the next one.
const FIRST_BROKER_PORT: u16 = 9092;

/// With these settings, Kafka loses no acknowledged write, and notices a dead broker within seconds.
const BROKER_SETTINGS: &str = "
min.insync.replicas=2
broker.session.timeout.ms=4000
broker.heartbeat.interval.ms=1000
replica.lag.time.max.ms=4000
";

/// A host that runs `weirgate serve`, and the disk that holds its data folder.
pub struct Node {
    pub host: Arc<Host>,
    pub disk: Arc<Disk>,
    pub url: String,
}

/// Everything that a campaign runs, and can inject faults into.
pub struct World {
    /// The folder for the history, the hosts' logs, and the files that control clocks and workers.
    pub folder: PathBuf,
    pub history: Arc<History>,
    /// The Kafka brokers. There are none on the embedded log.
    pub brokers: Vec<Arc<Host>>,
    pub nodes: Vec<Node>,
    pub pools: Vec<Arc<Host>>,
    /// The disk that all nodes share as the store for their tables' segments.
    pub store: Arc<Disk>,
    /// The path of the binary that is tested.
    weirgate: String,
}

/// Creates hosts, and gives each a subnet of its own.
struct HostFactory<'a> {
    log_folder: &'a Path,
    last_subnet: usize,
}

impl HostFactory<'_> {
    /// Creates `count` hosts, which are named by their role and a number from 1.
    fn create(&mut self, role: &str, count: usize) -> Result<Vec<Arc<Host>>> {
        let mut hosts = Vec::new();
        for number in 1..=count {
            let name = format!("{role}-{number}");
            self.last_subnet += 1;
            let address = network::add_host(&name, self.last_subnet)?;
            let log = self.log_folder.join(format!("{name}.log"));
            hosts.push(Host::new(name, address, log));
        }
        Ok(hosts)
    }
}

fn mount_disk(name: &str, random: Rng) -> Result<Arc<Disk>> {
    Disk::mount(&Path::new("/run").join(name), random).map(Arc::new)
}

/// Splits a command line at spaces only, so that a tab stays inside its argument.
fn split_arguments(line: &str) -> Vec<String> {
    line.split(' ').map(String::from).collect()
}

fn path_text(path: &Path) -> String {
    path.display().to_string()
}

impl World {
    /// Creates the network, the hosts and the disks. No program runs until `start` is called.
    pub fn new(options: &Options, folder: &Path, random: &mut Rng) -> Result<Self> {
        network::become_router()?;
        let (broker_count, node_count) = match options.engine {
            Engine::Kafka => (3, 3),
            Engine::Embedded => (0, 1),
        };
        let history = Arc::new(History::open(folder)?);
        let mut factory = HostFactory { log_folder: folder, last_subnet: 0 };
        let brokers = factory.create("broker", broker_count)?;
        let mut nodes = Vec::new();
        for host in factory.create("node", node_count)? {
            let disk = mount_disk(&host.name, random.fork())?;
            let url = format!("{}:{NODE_PORT}", host.address);
            nodes.push(Node { host, disk, url });
        }
        let pools = factory.create("pool", POOLS)?;
        let store = mount_disk("store", random.fork())?;
        let weirgate = path_text(&options.weirgate()?);
        Ok(Self { folder: folder.into(), history, brokers, nodes, pools, store, weirgate })
    }

    /// Returns the brokers, then the nodes' hosts, and then the pools.
    pub fn hosts(&self) -> impl Iterator<Item = &Arc<Host>> {
        self.brokers.iter().chain(self.nodes.iter().map(|node| &node.host)).chain(&self.pools)
    }

    /// Returns the nodes' disks, and then the store.
    pub fn disks(&self) -> impl Iterator<Item = &Arc<Disk>> {
        self.nodes.iter().map(|node| &node.disk).chain([&self.store])
    }

    /// Returns the URLs of all nodes as a client's list of servers, rotated to start with the node at index `first`.
    pub fn urls(&self, first: usize) -> String {
        let urls = self.nodes.iter().map(|node| node.url.as_str()).cycle().skip(first);
        urls.take(self.nodes.len()).collect::<Vec<_>>().join(",")
    }

    /// Sets how far the host's time of day is ahead of the true time. Its program sees the change within a second.
    pub fn set_clock(&self, host: &Host, skew_seconds: i64) -> Result<()> {
        // The file is replaced by a rename, so that the program never reads half of it.
        let draft = self.folder.join("clock");
        fs::write(&draft, format!("{skew_seconds:+}\n"))?;
        fs::rename(&draft, self.clock_file(host))?;
        Ok(())
    }

    /// Returns the path of the file from which libfaketime reads the host's skew.
    fn clock_file(&self, host: &Host) -> PathBuf {
        self.folder.join(format!("{}.clock", host.name))
    }

    /// Starts all the programs, and creates what they work on. `dev_kafka` is the path of the script `dev/kafka`.
    pub async fn start(&self, dev_kafka: &Path) -> Result<()> {
        self.start_brokers(dev_kafka).await?;
        self.start_nodes().await?;
        self.create_streams_and_consumers()?;
        self.start_pools()
    }

    fn create_streams_and_consumers(&self) -> Result<()> {
        // Log files and segments are small, so that every round starts, trims, seals and merges some.
        let table = format!("--stream {STREAM} --replicas 2 --segment-rows 60 --columns id\tBIGINT,account\tBIGINT");
        let group = "--from start --lease 4s --attempts unlimited --backoff 50ms";
        for line in [
            format!("stream create {STREAM} --partitions {PARTITIONS} --retention interest --file-size 32KiB"),
            format!("cursor seek {STREAM} audit --to start"),
            format!("cursor seek {STREAM} follow --to start"),
            format!("group create {STREAM} ordered --order key {group}"),
            format!("group create {STREAM} unordered --order none {group}"),
            format!("stream create {JOB_STREAM} --partitions 2"),
            format!("stream create {OUTPUT_STREAM}"),
            format!("group create {JOB_STREAM} {JOB_GROUP} {group}"),
            format!("stream create {PROBE_STREAM}"),
            format!("group create {PROBE_STREAM} default --from start --lease 4s --backoff 5m"),
            format!("table create every {table}"),
            format!("table create latest --upsert {table}"),
        ] {
            network::run(Command::new(&self.weirgate).args(split_arguments(&line)).args(["--server", &self.urls(0)]))?;
        }
        Ok(())
    }

    /// Starts a task that keeps `program` running on `host`.
    fn launch(&self, host: &Arc<Host>, program: Program) {
        tokio::spawn(host.clone().keep_running(program, self.history.clone()));
    }

    /// Starts the brokers, if there are any, and waits until all have started.
    async fn start_brokers(&self, dev_kafka: &Path) -> Result<()> {
        let folder = self.folder.join("kafka");
        if !self.brokers.is_empty() {
            let addresses = self.brokers.iter().map(|broker| &broker.address);
            network::run(Command::new(dev_kafka).arg("format").arg(&folder).args(addresses))?;
        }
        for (number, broker) in (1..).zip(&self.brokers) {
            let mut settings = File::options().append(true).open(folder.join(format!("{number}.properties")))?;
            settings.write_all(BROKER_SETTINGS.as_bytes())?;
            std::os::unix::fs::symlink(&broker.log, folder.join(format!("{number}.log")))?;
            // Brokers get a low priority, because Java takes seconds of every core to start, and a pool that is starved
            // of CPU cannot stop its workers in time.
            let command_line =
                vec!["nice".into(), path_text(dev_kafka), "broker".into(), path_text(&folder), number.to_string()];
            let environment = vec![("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1".into())];
            self.launch(broker, Program { command_line, environment, ready_text: "Kafka Server started" });
        }
        for broker in &self.brokers {
            broker.wait_until(Host::has_started).await;
        }
        Ok(())
    }

    /// Starts each node, and waits until it has started before going on to the next.
    async fn start_nodes(&self) -> Result<()> {
        let brokers =
            (FIRST_BROKER_PORT..).zip(&self.brokers).map(|(port, broker)| format!("{}:{port}", broker.address));
        let brokers = brokers.collect::<Vec<_>>().join(",");
        for Node { host, disk, url } in &self.nodes {
            let data = path_text(&disk.path.join("data"));
            let store = path_text(&self.store.path.join("store"));
            let mut line = format!("serve --data {data} --store {store} --shards 4 --listen {url} --insecure");
            if !brokers.is_empty() {
                line += &format!(" --kafka {brokers} --manage-topics --node {}", host.name);
            }
            let mut command_line = vec!["nice".into(), "-n5".into(), self.weirgate.clone()];
            command_line.extend(split_arguments(&line));
            let environment = self.set_up_clock(host)?;
            self.launch(host, Program { command_line, environment, ready_text: "serving " });
            host.wait_until(Host::has_started).await;
        }
        Ok(())
    }

    /// Starts the pools, and does not wait for them.
    fn start_pools(&self) -> Result<()> {
        let config = path_text(&self.write_pool_config()?);
        for (index, pool) in self.pools.iter().enumerate() {
            let window = if index == POOL_WITH_WINDOWS { "3" } else { "1" };
            let servers = self.urls(index);
            let arguments: [&str; 8] =
                [&self.weirgate, "work", "--config", &config, "--window", window, "--server", &servers];
            let command_line = arguments.map(String::from).into();
            let mut environment = self.set_up_clock(pool)?;
            if index == POOL_WITH_SLOW_WORKER {
                environment.push((worker::SLOW_WORKER_VARIABLE, "1".into()));
            }
            self.launch(pool, Program { command_line, environment, ready_text: worker::READY_TEXT });
        }
        Ok(())
    }

    /// Writes the config file that all pools share, and returns its path. Their worker is the campaign's own binary.
    fn write_pool_config(&self) -> Result<PathBuf> {
        let path = self.folder.join("pool.toml");
        let this_binary = path_text(&std::env::current_exe()?);
        let command = serde_json::json!(["env", "-u", "LD_PRELOAD", this_binary, "worker", path_text(&self.folder)]);
        let pipelines = format!(
            r#"pipeline = [
                {{ stream = "{STREAM}", group = "ordered" }},
                {{ stream = "{STREAM}", group = "unordered" }},
                {{ stream = "{JOB_STREAM}", group = "{JOB_GROUP}", batch = 4, output = "{OUTPUT_STREAM}" }},
                {{ stream = "{PROBE_STREAM}" }},
            ]"#
        );
        fs::write(&path, format!("{pipelines}\n[pool]\ncommand = {command}\nworkers = 6\ngrace = \"2s\"\n"))?;
        Ok(path)
    }

    /// Sets the host's clock to the true time. Returns the environment variables that make a program use that clock.
    fn set_up_clock(&self, host: &Host) -> Result<Vec<(&'static str, String)>> {
        let folders = fs::read_dir("/usr/lib")?.flatten().map(|entry| entry.path()).chain(["/usr/lib64".into()]);
        let library = folders.map(|folder| folder.join("faketime/libfaketimeMT.so.1")).find(|path| path.exists());
        self.set_clock(host, 0)?;
        Ok(vec![
            ("LD_PRELOAD", path_text(&library.context("clocks are moved by libfaketime; install it")?)),
            ("FAKETIME_TIMESTAMP_FILE", path_text(&self.clock_file(host))),
            ("FAKETIME_CACHE_DURATION", "0".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
            ("FAKETIME_FORCE_MONOTONIC_FIX", "0".into()),
            ("FAKETIME_DISABLE_SHM", "1".into()),
            ("NO_FAKE_STAT", "1".into()),
        ])
    }
}
