use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;
use weirgate_client::{Client, NewRecord};

use super::*;

thread_local!(static NODES: std::cell::Cell<usize> = const { std::cell::Cell::new(1) });

/// Runs a test so that [`Site::with_server`] has three nodes, and its tables two replicas.
pub fn on_three_nodes(test: fn()) {
    NODES.set(3);
    test();
    NODES.set(1);
}

/// A temporary folder that commands run in, with or without a server.
pub struct Site {
    pub server: Option<Process>,
    /// More nodes of the same cluster.
    pub others: Vec<Process>,
    /// `None` if commands use `--data`.
    pub address: Option<String>,
    pub kafka: Option<Kafka>,
    /// What `serve` is given, besides its address.
    pub flags: String,
    folder: TempDir,
}

impl Site {
    pub fn without_server() -> Self {
        Self {
            server: None,
            others: Vec::new(),
            address: None,
            kafka: None,
            flags: "--data data".into(),
            folder: tempfile::tempdir().unwrap(),
        }
    }

    pub fn embedded() -> Self {
        Self::without_server().serving()
    }

    /// With no node yet.
    pub fn beside(kafka: Kafka) -> Self {
        Self { flags: format!("--kafka {}", kafka.address), kafka: Some(kafka), ..Self::without_server() }
    }

    /// On the engine that is being tested.
    pub fn with_server() -> Self {
        if !is_on_kafka() {
            return Self::embedded();
        }
        let mut site = Self::beside(Kafka::shared());
        site.flags += " --manage-topics --store store";
        site.start_server();
        (1..NODES.get()).for_each(|_| site.add_node());
        site
    }

    pub fn add_node(&mut self) {
        let mut node = self.start(&format!("serve {} --listen {}:0", self.flags, own_host()));
        node.address();
        self.others.push(node);
    }

    /// The same, but with no server where none is needed.
    pub fn any() -> Self {
        if is_on_kafka() { Self::with_server() } else { Self::without_server() }
    }

    pub fn serving(mut self) -> Self {
        self.start_server();
        self
    }

    pub fn kafka(&self) -> &Kafka {
        self.kafka.as_ref().unwrap()
    }

    pub fn start_server(&mut self) {
        self.start_server_under(&[]);
    }

    /// `wrapper` is a command that runs its arguments.
    pub fn start_server_under(&mut self, wrapper: &[&str]) {
        let line =
            format!("serve {} --listen {}", self.flags, self.address.clone().unwrap_or_else(|| own_host() + ":0"));
        let words = [wrapper, &[BINARY], &Vec::from_iter(line.split(' '))].concat();
        let mut server =
            Process::start(Command::new(words[0]).args(&words[1..]).current_dir(&self.folder).stdin(Stdio::null()));
        self.address = Some(server.address());
        self.server = Some(server);
    }

    pub fn server(&self) -> &Process {
        self.server.as_ref().unwrap()
    }

    pub fn kill_server(&mut self) {
        self.server = None;
    }

    pub fn restart_server(&mut self) {
        self.kill_server();
        self.start_server();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// A stream's log files in one partition, in order.
    pub fn log_files(&self, stream: &str, partition: u32) -> Vec<PathBuf> {
        let list = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let is_stream = |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().starts_with(&format!("{stream}-"));
        let folder = list(&self.path("data/streams")).find(is_stream).unwrap().join(partition.to_string());
        let mut files: Vec<_> = list(&folder).filter(|path| path.extension().unwrap() == "log").collect();
        files.sort();
        files
    }

    /// The disk space that a stream's files take. On Kafka, the size of the values that it still has.
    pub fn bytes_on_disk(&self, stream: &str) -> u64 {
        if let Some(kafka) = &self.kafka {
            let sizes = Process::start(Command::new("kcat").args(["-Cqet", stream, "-f", "%S ", "-b", &kafka.address]));
            return sizes.wait().ok().stdout.split_whitespace().map(|size| size.parse::<u64>().unwrap()).sum();
        }
        let du = Command::new("sh")
            .args(["-c", &format!("du -sk data/streams/{stream}-*")])
            .current_dir(&self.folder)
            .output();
        1024 * String::from_utf8(du.unwrap().stdout).unwrap().split('\t').next().unwrap().parse::<u64>().unwrap()
    }

    /// The numbers in a file, one a line.
    pub fn numbers(&self, file: &str) -> Vec<u32> {
        self.read(file).lines().map(|line| line.parse().unwrap()).collect()
    }

    /// Writes records with no key, whose values are their numbers.
    pub fn fill(&self, stream: &str, records: u32) {
        self.feed(
            &format!("produce {stream} --input lines"),
            (0..records).map(|number| format!("{number}\n")).collect::<String>(),
        )
        .ok();
    }

    /// Partition 0 of stream `s`.
    pub fn partition(&self) -> Value {
        self.json("stream show s")["partitions"][0].take()
    }

    /// `line` is split at spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut words: Vec<_> = line.split_whitespace().collect();
        // On Kafka, these two leave more to the user.
        match words[..] {
            _ if self.kafka.is_none() => {}
            ["produce", stream, ..] => self.make_if_missing(stream),
            ["work", ..] if !line.contains("--from") && !line.contains("--config") => {
                drop(words.splice(1..1, ["--from", "start"]))
            }
            _ => {}
        }
        self.bare_command(&words.join(" "))
    }

    pub fn bare_command(&self, line: &str) -> Command {
        let mut command = Command::new(BINARY);
        match &self.address {
            Some(address) => command.env("WEIRGATE_SERVER", address),
            None => command.args(["--data", "data"]),
        };
        command.args(line.split_whitespace()).current_dir(&self.folder).stdin(Stdio::null());
        command
    }

    fn make_if_missing(&self, stream: &str) {
        self.run(&format!("stream create {stream}"));
    }

    /// Each pipeline starts at the start.
    pub fn write_pool(&self, config: &str) {
        self.write("pool.toml", config.replace("[[pipeline]]", "[[pipeline]]\nfrom = 'start'"));
    }

    pub fn start(&self, line: &str) -> Process {
        Process::start(&mut self.command(line))
    }

    pub fn run(&self, line: &str) -> Output {
        self.start(line).wait()
    }

    pub fn feed(&self, line: &str, input: impl AsRef<[u8]>) -> Output {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input.as_ref()).and_then(|()| file.rewind()).unwrap();
        Process::start(self.command(line).stdin(file)).wait()
    }

    /// Runs `work` with a shell script as the command.
    pub fn work(&self, line: &str, script: &str) -> Process {
        Process::start(self.command(&format!("work {line} -- sh -c")).arg(script))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        self.run(&format!("{line} --format json")).ok().json_lines().remove(0)
    }

    pub fn create_table(&self, line: &str, columns: &str) -> Output {
        let replicas = if self.others.is_empty() || line.contains("--replicas") { "" } else { "--replicas 2" };
        Process::start(self.command(&format!("table create {line} {replicas} --columns")).arg(columns)).wait()
    }

    pub fn sql(&self, query: &str, flags: &str) -> Output {
        Process::start(self.command(&format!("sql {flags}")).arg(query)).wait()
    }

    /// A list of values for each row.
    #[track_caller]
    pub fn rows(&self, query: &str) -> Value {
        self.rows_with(query, "")
    }

    #[track_caller]
    pub fn rows_with(&self, query: &str, flags: &str) -> Value {
        let rows = self.sql(query, &format!("--format json {flags}")).ok().json_lines();
        rows.iter().map(|row| Value::from_iter(row.as_object().unwrap().values().cloned())).collect()
    }

    /// The status of group `g` of stream `s`.
    pub fn status(&self) -> Value {
        self.json("group show s g")
    }

    pub fn wait_for_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || self.run("group show s g --format json").json_lines().pop().filter(&holds))
    }

    /// Writes to stream `s` a record for each key, whose value is its number; `-` is no key.
    pub fn produce<K: AsRef<str>>(&self, keys: impl IntoIterator<Item = K>) {
        let line = |(number, key): (usize, K)| {
            serde_json::json!({"key": Some(key.as_ref()).filter(|key| *key != "-"), "value": number.to_string()})
                .to_string()
                + "\n"
        };
        self.feed("produce s --input records", keys.into_iter().enumerate().map(line).collect::<String>()).ok();
    }

    /// Call it inside a runtime.
    pub fn client(&self) -> Client {
        Client::new(self.address.as_ref().unwrap()).unwrap()
    }

    /// Of stream `s`.
    pub fn group(&self, name: &str) -> weirgate_client::Group {
        self.client().group("s", name).from("start")
    }

    pub fn produce_many(&self, records: impl Iterator<Item = NewRecord>) {
        self.make_if_missing("s");
        block_on(async { self.client().produce("s", records).await.unwrap() });
    }

    pub fn http(&self, method_and_path: &str, body: impl AsRef<[u8]>) -> (u16, String) {
        http(self.address.as_ref().unwrap(), method_and_path, body)
    }
}
