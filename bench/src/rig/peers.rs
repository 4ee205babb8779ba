//! Runs the programs in `bench/peers`, which drive other systems through those systems' own clients.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::KillOnDrop;
use super::{Sides, Timing, unused_host};
use crate::unused_name;

/// A running program that drives another system. It reads each request as a line of JSON, and answers with one.
///
/// The same process serves all runs, so that it is warm.
pub struct Peer {
    process: KillOnDrop,
    answers: RefCell<BufReader<ChildStdout>>,
    /// A JSON object whose fields are added to every request, such as the server's address.
    common_fields: Value,
    /// The process ids of the servers that the program calls.
    server_pids: Vec<u32>,
}

/// A peer's answer to a request that it has timed.
pub struct TimedAnswer {
    /// The time that the work took, by the peer's own clock.
    pub seconds: f64,
    pub answer: Value,
}

impl Peer {
    /// Starts the command `line`, which is split at spaces.
    fn start(line: &str, common_fields: Value, server_pids: Vec<u32>) -> Result<Self> {
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap_or_default());
        let process = command.args(words).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = KillOnDrop(process.with_context(|| format!("cannot run {line}; use bench/run"))?);
        let answers = BufReader::new(process.stdout.take().context("no output")?).into();
        Ok(Self { process, answers, common_fields, server_pids })
    }

    pub fn kafka(broker_address: &str, broker_pid: u32) -> Result<Self> {
        Self::start("kafka-peer", json!({"broker": broker_address}), vec![broker_pid])
    }

    pub fn duckdb() -> Result<Self> {
        Self::start("python3 bench/peers/duck.py", json!({}), Vec::new())
    }

    /// Starts ClickHouse, as the library `chdb`.
    pub fn clickhouse() -> Result<Self> {
        Self::start("python3 bench/peers/clickhouse.py", json!({}), Vec::new())
    }

    /// Returns the processes to measure when this program is the client of its servers.
    pub fn sides(&self) -> Sides {
        Sides { servers: self.server_pids.clone(), clients: vec![self.process.id()] }
    }

    /// Returns the processes to measure when the other system is a library, which does a server's work inside this
    /// program. `client_pid` is the process that calls it, if any does.
    pub fn sides_as_server(&self, client_pid: Option<u32>) -> Sides {
        let mut servers = self.server_pids.clone();
        servers.push(self.process.id());
        Sides { servers, clients: client_pid.into_iter().collect() }
    }

    /// Sends a request, and blocks until it is answered. Fails if the answer is an error.
    pub fn ask(&self, mut request: Value) -> Result<Value> {
        if let Some(fields) = self.common_fields.as_object() {
            for (name, value) in fields {
                request[name] = value.clone();
            }
        }
        writeln!(self.process.stdin.as_ref().context("no input")?, "{request}")?;
        let line = (&mut *self.answers.borrow_mut()).lines().next();
        let answer: Value = serde_json::from_str(&line.with_context(|| format!("a peer ended at {request}"))??)?;
        ensure!(answer["error"].is_null(), "a peer could not do {request}: {}", answer["error"]);
        Ok(answer)
    }

    /// Sends a request whose answer says how long the work took.
    pub fn ask_timed(&self, request: Value) -> Result<TimedAnswer> {
        let answer = self.ask(request)?;
        let seconds = answer["seconds"].as_f64().context("no time")?;
        Ok(TimedAnswer { seconds, answer })
    }

    /// Has the peer handle the first `records` of a stream in a new group, and checks that it handled each once.
    pub fn time_work(&self, mut request: Value, records: u64) -> Result<Timing> {
        request["records"] = records.into();
        request["group"] = unused_name().into();
        let TimedAnswer { seconds, answer } = self.ask_timed(request)?;
        Timing::checked(answer["sum"].as_u64().unwrap_or(0), records, seconds)
    }

    /// Has each of `callers` commit this many offsets. The peer checks the commits by reading them back.
    pub fn time_commits(&self, topic: &str, callers: usize, commits_each: u64) -> Result<Timing> {
        let group = unused_name();
        let request = json!({"do": "commit", "topic": topic, "group": group, "callers": callers, "each": commits_each});
        let seconds = self.ask_timed(request)?.seconds;
        Ok(Timing { count: callers as u64 * commits_each, seconds })
    }

    /// Returns the name `system`, followed by the major and minor version that the peer reports.
    pub fn name_with_version(&self, system: &str) -> Result<String> {
        let answer = self.ask(json!({"do": "version"}))?;
        let version = answer["version"].as_str().and_then(|version| version.rsplit_once('.'));
        let (major_and_minor, _patch) = version.context("no version")?;
        Ok(format!("{system} {major_and_minor}"))
    }
}

/// A NATS server with JetStream, and the program that drives it. Both are killed when this is dropped.
pub struct JetStream {
    pub driver: Peer,
    _server: KillOnDrop,
    _folder: TempDir,
}

impl JetStream {
    pub fn start() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let host = unused_host();
        let mut command = Command::new("nats-server");
        command.args(["--jetstream", "--addr", &host, "--store_dir"]).arg(folder.path()).stderr(Stdio::null());
        let mut server = KillOnDrop(command.spawn().context("no nats-server; use bench/run")?);
        let address = format!("{host}:4222");
        while TcpStream::connect(&address).is_err() {
            ensure!(server.try_wait()?.is_none(), "nats-server did not start");
            std::thread::sleep(Duration::from_millis(10));
        }
        let driver = Peer::start("nats-peer", json!({"server": address}), vec![server.id()])?;
        Ok(Self { driver, _server: server, _folder: folder })
    }
}
