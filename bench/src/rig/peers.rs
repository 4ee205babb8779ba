//! The programs in `bench/peers`, which drive other systems through those systems' own clients.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::Owned;
use super::{Done, Sides, unused_host};

/// It takes a line of JSON and answers with one. It lives through all runs, so that it is warm.
pub struct Peer {
    process: Owned,
    answers: RefCell<BufReader<ChildStdout>>,
    /// Added to each request.
    standing: Value,
    servers: Vec<u32>,
}

impl Peer {
    fn start(line: &str, standing: Value, servers: Vec<u32>) -> Result<Self> {
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap_or_default());
        let process = command.args(words).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = Owned(process.with_context(|| format!("cannot run {line}; use bench/run"))?);
        let answers = BufReader::new(process.stdout.take().context("no output")?).into();
        Ok(Self { process, answers, standing, servers })
    }

    pub fn kafka(address: &str, broker: u32) -> Result<Self> {
        Self::start("kafka-peer", json!({"broker": address}), vec![broker])
    }

    pub fn duckdb() -> Result<Self> {
        Self::start("python3 bench/peers/duck.py", json!({}), Vec::new())
    }

    pub fn sides(&self) -> Sides {
        [self.servers.clone(), vec![self.process.id()]]
    }

    /// For a library, which does a server's work in the driver's process. `client` is what calls it, if anything.
    pub fn sides_as_server(&self, client: Option<u32>) -> Sides {
        [self.sides().concat(), client.into_iter().collect()]
    }

    pub fn ask(&self, mut request: Value) -> Result<Value> {
        self.standing.as_object().into_iter().flatten().for_each(|(name, value)| request[name] = value.clone());
        writeln!(self.process.stdin.as_ref().context("no input")?, "{request}")?;
        let line = (&mut *self.answers.borrow_mut()).lines().next();
        let answer: Value = serde_json::from_str(&line.with_context(|| format!("a peer ended at {request}"))??)?;
        ensure!(answer["error"].is_null(), "a peer could not do {request}: {}", answer["error"]);
        Ok(answer)
    }

    /// Also gives the seconds that the work took, by the peer's own clock.
    pub fn time(&self, request: Value) -> Result<(f64, Value)> {
        let answer = self.ask(request)?;
        Ok((answer["seconds"].as_f64().context("no time")?, answer))
    }

    /// Has it handle the first `records` of a stream, and checks that it did.
    pub fn work(&self, mut request: Value, records: u64) -> Result<Done> {
        (request["records"], request["group"]) = (records.into(), crate::unused_name().into());
        let (seconds, answer) = self.time(request)?;
        Done::if_whole(answer["sum"].as_u64().unwrap_or(0), records, seconds)
    }

    /// So many callers each commit so many offsets. The driver reads them back.
    pub fn commit(&self, topic: &str, callers: usize, each: u64) -> Result<Done> {
        let group = crate::unused_name();
        let request = json!({"do": "commit", "topic": topic, "group": group, "callers": callers, "each": each});
        Ok(Done { count: callers as u64 * each, seconds: self.time(request)?.0 })
    }

    /// With its major and minor version.
    pub fn name(&self, system: &str) -> Result<String> {
        let answer = self.ask(json!({"do": "version"}))?;
        let version = answer["version"].as_str().and_then(|version| version.rsplit_once('.')).context("no version")?;
        Ok(format!("{system} {}", version.0))
    }
}

pub struct JetStream {
    pub driver: Peer,
    _server: Owned,
    _folder: TempDir,
}

impl JetStream {
    pub fn start() -> Result<Self> {
        let (folder, host, mut command) = (tempfile::tempdir()?, unused_host(), Command::new("nats-server"));
        command.args(["--jetstream", "--addr", &host, "--store_dir"]).arg(folder.path()).stderr(Stdio::null());
        let (mut server, address) =
            (Owned(command.spawn().context("no nats-server; use bench/run")?), format!("{host}:4222"));
        while TcpStream::connect(&address).is_err() {
            ensure!(server.try_wait()?.is_none(), "nats-server did not start");
            std::thread::sleep(Duration::from_millis(10));
        }
        let driver = Peer::start("nats-peer", json!({"server": address}), vec![server.id()])?;
        Ok(Self { driver, _server: server, _folder: folder })
    }
}
