//! Runs a `weirgate serve` for one benchmark. It uses the `weirgate` binary that is in the same folder as this program.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;
use weirgate_client::Client;

use super::process::{self, KillOnDrop};
use super::{Broker, Sides};
use crate::{Engine, Options, unused_name};

/// A server that is told to listen here chooses a free port.
const ANY_PORT: &str = "127.0.0.1:0";

/// A running node, which is killed when this is dropped.
pub struct Server {
    process: KillOnDrop,
    address: String,
    /// The extra flags of `weirgate serve`, which a restart uses again.
    flags: String,
    /// The data folder on the embedded log. On Kafka it is the store, unless the flags name another.
    folder: TempDir,
    /// The broker that the node runs on. It is `None` on the embedded log, and for the nodes of a `Cluster`.
    pub broker: Option<Rc<Broker>>,
}

fn weirgate_binary() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("weirgate"))
}

/// Starts `weirgate serve`, and waits until it listens. Returns the process, and the address that it listens on.
fn spawn(folder: &TempDir, address: &str, flags: &str) -> Result<(KillOnDrop, String)> {
    let binary = weirgate_binary()?;
    let mut command = Command::new(&binary);
    command.args(["serve", "--listen", address]).args(flags.split_whitespace()).stderr(Stdio::piped());
    if !flags.contains("--kafka") {
        command.arg("--data").arg(folder.path());
    } else if !flags.contains("--store") {
        command.arg("--store").arg(folder.path());
    }
    let child = command.spawn().with_context(|| format!("cannot run {}; use bench/run", binary.display()))?;
    let mut process = KillOnDrop(child);
    let mut log = BufReader::new(process.stderr.take().context("no log")?).lines().map_while(Result::ok);
    let address = log.find_map(|line| address_in(&line)).context("the server did not start")?;
    std::thread::spawn(move || {
        for line in log {
            if !line.contains(" INFO ") {
                eprintln!("server: {line}");
            }
        }
    });
    Ok((process, address))
}

/// Returns the address that a line of the server's log announces, if it has one.
fn address_in(line: &str) -> Option<String> {
    let (_, address) = line.split_once("http://")?;
    Some(address.to_owned())
}

/// Runs a command to its end, and parses each line that it printed as JSON. `line` names the command in an error.
fn json_output(command: &mut Command, line: &str) -> Result<Vec<Value>> {
    let output = command.output()?;
    anyhow::ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(str::from_utf8(&output.stdout)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

impl Server {
    /// Starts a node that is in no cluster with any other.
    pub fn start(options: &Options, engine: Engine) -> Result<Self> {
        match engine {
            Engine::Embedded => Self::start_at(ANY_PORT, ""),
            Engine::Kafka => Self::start_on_kafka(options.broker()?, &unused_name()),
        }
    }

    /// Starts a node of the cluster with this name.
    pub fn start_on_kafka(broker: Rc<Broker>, cluster: &str) -> Result<Self> {
        let mut server = Self::start_at(ANY_PORT, &format!("--kafka {} --cluster {cluster}", broker.address))?;
        server.broker = Some(broker);
        Ok(server)
    }

    /// Starts a node in a new folder, with extra flags for `weirgate serve`.
    pub fn start_at(address: &str, flags: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let (process, address) = spawn(&folder, address, flags)?;
        Ok(Self { process, address, flags: flags.into(), folder, broker: None })
    }

    /// Returns the name that the report gives this system.
    pub fn name(&self) -> &'static str {
        if self.flags.contains("--kafka") { "weirgate on Kafka" } else { "weirgate" }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Returns a new client, which has a connection of its own.
    pub fn client(&self) -> Result<Client> {
        Ok(Client::new(&self.address)?)
    }

    /// Builds a `weirgate` command that talks to this server. Its arguments are `line`, split at spaces.
    pub fn command(&self, line: &str) -> Result<Command> {
        let mut command = Command::new(weirgate_binary()?);
        command.args(["--server", &self.address]).args(line.split(' '));
        Ok(command)
    }

    /// Runs a `weirgate` command with `--format json`, and returns the values that it printed, one for each line.
    pub fn run(&self, line: &str) -> Result<Vec<Value>> {
        let mut command = self.command(&format!("--format json {line}"))?;
        json_output(&mut command, line)
    }

    /// Does the same as [`Self::run`], with one more argument, which may contain spaces.
    pub fn run_with(&self, line: &str, last_argument: &str) -> Result<Vec<Value>> {
        let mut command = self.command(&format!("--format json {line}"))?;
        json_output(command.arg(last_argument), line)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Returns how many files and sockets the node has open.
    pub fn open_files(&self) -> Result<usize> {
        Ok(std::fs::read_dir(format!("/proc/{}/fd", self.process.id()))?.count())
    }

    /// Returns the disk space that the journal takes on the embedded log.
    pub fn journal_mib(&self) -> Result<f64> {
        let du = Command::new("sh").args(["-c", "du -sk streams/__weirgate-*"]).current_dir(&self.folder).output()?;
        let kib = str::from_utf8(&du.stdout)?.split('\t').next().unwrap_or_default();
        Ok(kib.parse::<f64>()? / 1024.0)
    }

    /// Sends the node SIGTERM, and does not wait for it to end.
    pub fn terminate(&self) -> Result<()> {
        process::terminate(&self.process)
    }

    /// Kills the node with SIGKILL, and waits until it has ended.
    pub fn kill(&mut self) {
        self.process.kill_and_wait();
    }

    /// Starts a node that has ended again, with the same folder, address and flags.
    pub fn start_again(&mut self) -> Result<()> {
        let (process, _same_address) = spawn(&self.folder, &self.address, &self.flags)?;
        self.process = process;
        Ok(())
    }

    /// Stops the node cleanly and starts it again, so that its peak memory counts from now.
    pub fn restart(&mut self) -> Result<()> {
        self.terminate()?;
        self.process.wait()?;
        self.start_again()
    }

    pub fn peak_mib(&self) -> Result<f64> {
        process::peak_mib(self.process.id())
    }

    pub fn resident_mib(&self) -> Result<f64> {
        process::resident_mib(self.process.id())
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        process::cpu_seconds(&[self.process.id()])
    }

    /// Returns the processes to measure: the node and any broker as the servers, and this process as the client.
    pub fn sides(&self) -> Sides {
        let mut servers = vec![self.process.id()];
        if let Some(broker) = &self.broker {
            servers.push(broker.pid);
        }
        Sides { servers, clients: vec![std::process::id()] }
    }
}
