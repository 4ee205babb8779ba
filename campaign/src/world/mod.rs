//! The hosts, disks and clocks of a campaign, and the programs that run on them.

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
use crate::history::STREAM;
use crate::history::{History, PARTITIONS};
use crate::{Engine, Options};

pub const JOBS: &str = "jobs";
pub const JOB_GROUP: &str = "steered";
pub const OUTPUTS: &str = "outputs";
pub const PROBES: &str = "probes";
const POOLS: usize = 3;

/// With these Kafka loses no acknowledged write, and it notices a dead broker in seconds.
const BROKER_SETTINGS: &str = "
min.insync.replicas=2
broker.session.timeout.ms=4000
broker.heartbeat.interval.ms=1000
replica.lag.time.max.ms=4000
";

pub struct Node {
    pub host: Arc<Host>,
    pub disk: Arc<Disk>,
    pub url: String,
}

pub struct World {
    pub folder: PathBuf,
    pub history: Arc<History>,
    pub brokers: Vec<Arc<Host>>,
    pub nodes: Vec<Node>,
    pub pools: Vec<Arc<Host>>,
    pub store: Arc<Disk>,
    weirgate: String,
}

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(String::from).collect()
}

fn text(path: &Path) -> String {
    path.display().to_string()
}

impl World {
    /// Nothing runs yet.
    pub fn new(options: &Options, folder: &Path, random: &mut Rng) -> Result<Self> {
        network::become_router()?;
        let mut made = 0;
        let mut hosts = |role: &str, count: usize| -> Result<Vec<_>> {
            let host = |number| {
                let name = format!("{role}-{number}");
                made += 1;
                Ok(Host::new(name.clone(), network::add_host(&name, made)?, folder.join(name + ".log")))
            };
            (1..=count).map(host).collect()
        };
        let mut disk = |name: &str| Disk::mount(&Path::new("/run").join(name), random.fork()).map(Arc::new);
        let (brokers, nodes) = if options.engine == Engine::Kafka { (3, 3) } else { (0, 1) };
        let node = |host: Arc<Host>| Ok(Node { disk: disk(&host.name)?, url: format!("{}:7420", host.address), host });
        Ok(Self {
            folder: folder.into(),
            history: Arc::new(History::open(folder)?),
            brokers: hosts("broker", brokers)?,
            nodes: hosts("node", nodes)?.into_iter().map(node).collect::<Result<_>>()?,
            pools: hosts("pool", POOLS)?,
            store: disk("store")?,
            weirgate: text(&options.weirgate()?),
        })
    }

    pub fn hosts(&self) -> impl Iterator<Item = &Arc<Host>> {
        self.brokers.iter().chain(self.nodes.iter().map(|node| &node.host)).chain(&self.pools)
    }

    pub fn disks(&self) -> impl Iterator<Item = &Arc<Disk>> {
        self.nodes.iter().map(|node| &node.disk).chain([&self.store])
    }

    /// Of all nodes, starting with another for each `first`.
    pub fn urls(&self, first: usize) -> String {
        let urls = self.nodes.iter().map(|node| node.url.as_str()).cycle().skip(first);
        urls.take(self.nodes.len()).collect::<Vec<_>>().join(",")
    }

    /// How far the host's time of day is from the truth. It shows within a second.
    pub fn set_clock(&self, host: &Host, seconds: i64) -> Result<()> {
        let (draft, file) = (self.folder.join("clock"), self.clock_file(host));
        Ok(fs::write(&draft, format!("{seconds:+}\n")).and_then(|()| fs::rename(&draft, file))?)
    }

    fn clock_file(&self, host: &Host) -> PathBuf {
        self.folder.join(format!("{}.clock", host.name))
    }

    pub async fn start(&self, dev_kafka: &Path) -> Result<()> {
        self.start_brokers(dev_kafka).await?;
        self.start_nodes().await?;
        // Small files and segments, so that every round starts, trims, seals and merges some.
        let table = format!("--stream {STREAM} --replicas 2 --segment-rows 60 --columns id\tBIGINT,account\tBIGINT");
        let group = "--from start --lease 4s --attempts unlimited --backoff 50ms";
        for line in [
            format!("stream create {STREAM} --partitions {PARTITIONS} --retention interest --file-size 32KiB"),
            format!("cursor seek {STREAM} audit --to start"),
            format!("cursor seek {STREAM} follow --to start"),
            format!("group create {STREAM} ordered --order key {group}"),
            format!("group create {STREAM} unordered --order none {group}"),
            format!("stream create {JOBS} --partitions 2"),
            format!("stream create {OUTPUTS}"),
            format!("group create {JOBS} {JOB_GROUP} {group}"),
            format!("stream create {PROBES}"),
            format!("group create {PROBES} default --from start --lease 4s --backoff 5m"),
            format!("table create every {table}"),
            format!("table create latest --upsert {table}"),
        ] {
            network::run(Command::new(&self.weirgate).args(words(&line)).args(["--server", &self.urls(0)]))?;
        }
        self.start_pools()
    }

    fn run(&self, host: &Arc<Host>, program: Program) {
        tokio::spawn(host.clone().keep_running(program, self.history.clone()));
    }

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
            // Java takes seconds of every core to start, and a pool that is starved cannot stop its workers in time.
            let words = ["nice".into(), text(dev_kafka), "broker".into(), text(&folder), number.to_string()].into();
            let variables = vec![("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1".into())];
            self.run(broker, Program { words, variables, greeting: "Kafka Server started" });
        }
        for broker in &self.brokers {
            broker.until(Host::has_started).await;
        }
        Ok(())
    }

    async fn start_nodes(&self) -> Result<()> {
        let brokers = (9092..).zip(&self.brokers).map(|(port, broker)| format!("{}:{port}", broker.address));
        let brokers = brokers.collect::<Vec<_>>().join(",");
        for Node { host, disk, url } in &self.nodes {
            let (data, store) = (text(&disk.path.join("data")), text(&self.store.path.join("store")));
            let mut line = format!("serve --data {data} --store {store} --shards 4 --listen {url} --insecure");
            if !brokers.is_empty() {
                line += &format!(" --kafka {brokers} --manage-topics --node {}", host.name);
            }
            let words = [vec!["nice".into(), "-n5".into(), self.weirgate.clone()], words(&line)].concat();
            self.run(host, Program { words, variables: self.own_clock(host)?, greeting: "serving " });
            host.until(Host::has_started).await;
        }
        Ok(())
    }

    fn start_pools(&self) -> Result<()> {
        let (config, worker) = (self.folder.join("pool.toml"), text(&std::env::current_exe()?));
        let command = serde_json::json!(["env", "-u", "LD_PRELOAD", worker, "worker", text(&self.folder)]);
        let pipelines = format!(
            r#"pipeline = [
                {{ stream = "{STREAM}", group = "ordered" }},
                {{ stream = "{STREAM}", group = "unordered" }},
                {{ stream = "{JOBS}", group = "{JOB_GROUP}", batch = 4, output = "{OUTPUTS}" }},
                {{ stream = "{PROBES}" }},
            ]"#
        );
        fs::write(&config, format!("{pipelines}\n[pool]\ncommand = {command}\nworkers = 6\ngrace = \"2s\"\n"))?;
        for (index, pool) in self.pools.iter().enumerate() {
            // The second pool has windows, and the third a slow worker.
            let window = if index == 1 { "3" } else { "1" };
            let words =
                [&self.weirgate, "work", "--config", &text(&config), "--window", window, "--server", &self.urls(index)];
            let (words, mut variables) = (words.map(String::from).into(), self.own_clock(pool)?);
            variables.extend((index == 2).then(|| (crate::worker::SLOW_VARIABLE, "1".into())));
            self.run(pool, Program { words, variables, greeting: crate::worker::GREETING });
        }
        Ok(())
    }

    /// The variables that give a program the host's time of day.
    fn own_clock(&self, host: &Host) -> Result<Vec<(&'static str, String)>> {
        let places = fs::read_dir("/usr/lib")?.flatten().map(|entry| entry.path()).chain(["/usr/lib64".into()]);
        let library = places.map(|place| place.join("faketime/libfaketimeMT.so.1")).find(|path| path.exists());
        self.set_clock(host, 0)?;
        Ok(vec![
            ("LD_PRELOAD", text(&library.context("clocks are moved by libfaketime; install it")?)),
            ("FAKETIME_TIMESTAMP_FILE", text(&self.clock_file(host))),
            ("FAKETIME_CACHE_DURATION", "0".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
            ("FAKETIME_FORCE_MONOTONIC_FIX", "0".into()),
            ("FAKETIME_DISABLE_SHM", "1".into()),
            ("NO_FAKE_STAT", "1".into()),
        ])
    }
}
