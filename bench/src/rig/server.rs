//! A `weirgate serve` of its own for each benchmark, from the folder that this program is in.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;

use anyhow::{Context, Result};
use tempfile::TempDir;
use weirgate_client::Client;

use super::process::{self, Owned};
use super::{Broker, Sides};
use crate::unused_name;
use crate::{Engine, Options};

pub struct Server {
    process: Owned,
    address: String,
    flags: String,
    folder: TempDir,
    pub broker: Option<Rc<Broker>>,
}

fn program() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("weirgate"))
}

fn spawn(folder: &TempDir, address: &str, flags: &str) -> Result<(Owned, String)> {
    let program = program()?;
    let mut command = Command::new(&program);
    command.args(["serve", "--listen", address]).args(flags.split_whitespace()).stderr(Stdio::piped());
    match (flags.contains("--kafka"), flags.contains("--store")) {
        (false, _) => command.arg("--data").arg(folder.path()),
        (true, false) => command.arg("--store").arg(folder.path()),
        (true, true) => &mut command,
    };
    let mut process =
        Owned(command.spawn().with_context(|| format!("cannot run {}; use bench/run", program.display()))?);
    let mut log = BufReader::new(process.stderr.take().context("no log")?).lines().map_while(Result::ok);
    let address =
        log.find_map(|line| Some(line.split_once("http://")?.1.to_owned())).context("the server did not start")?;
    std::thread::spawn(move || {
        log.filter(|line| !line.contains(" INFO ")).for_each(|line| eprintln!("server: {line}"))
    });
    Ok((process, address))
}

impl Server {
    pub fn start(options: &Options, engine: Engine) -> Result<Self> {
        match engine {
            Engine::Embedded => Self::start_at("127.0.0.1:0", ""),
            Engine::Kafka => Self::start_on(options.broker()?, &unused_name()),
        }
    }

    pub fn start_on(broker: Rc<Broker>, cluster: &str) -> Result<Self> {
        let mut server = Self::start_at("127.0.0.1:0", &format!("--kafka {} --cluster {cluster}", broker.address))?;
        server.broker = Some(broker);
        Ok(server)
    }

    pub fn start_at(address: &str, flags: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let (process, address) = spawn(&folder, address, flags)?;
        Ok(Self { process, address, flags: flags.into(), folder, broker: None })
    }

    pub fn name(&self) -> &'static str {
        if self.flags.contains("--kafka") { "weirgate on Kafka" } else { "weirgate" }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn terminate(&self) -> Result<()> {
        process::terminate(&self.process)
    }

    pub fn client(&self) -> Result<Client> {
        Ok(Client::new(&self.address)?)
    }

    /// A `weirgate` command that talks to it. `line` is split at spaces.
    pub fn command(&self, line: &str) -> Result<Command> {
        let mut command = Command::new(program()?);
        command.args(["--server", &self.address]).args(line.split(' '));
        Ok(command)
    }

    /// Runs a command, with one more argument if `last` is not empty, and gives the lines of its JSON.
    pub fn json(&self, line: &str, last: &str) -> Result<Vec<serde_json::Value>> {
        let output = self
            .command(&format!("--format json {line}"))?
            .args(Some(last).filter(|last| !last.is_empty()))
            .output()?;
        anyhow::ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(str::from_utf8(&output.stdout)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn open_files(&self) -> Result<usize> {
        Ok(std::fs::read_dir(format!("/proc/{}/fd", self.process.id()))?.count())
    }

    /// The disk space that the journal takes.
    pub fn journal_mib(&self) -> Result<f64> {
        let du = Command::new("sh").args(["-c", "du -sk streams/__weirgate-*"]).current_dir(&self.folder).output()?;
        Ok(str::from_utf8(&du.stdout)?.split('\t').next().unwrap_or_default().parse::<f64>()? / 1024.0)
    }

    pub fn kill(&mut self) {
        self.process.end();
    }

    pub fn start_again(&mut self) -> Result<()> {
        self.process = spawn(&self.folder, &self.address, &self.flags)?.0;
        Ok(())
    }

    /// Ends it cleanly and starts it again, so that its peak memory counts from now.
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

    /// With its broker, and this process as the client.
    pub fn sides(&self) -> Sides {
        let servers = [self.process.id()].into_iter().chain(self.broker.as_ref().map(|broker| broker.process));
        [servers.collect(), vec![std::process::id()]]
    }
}
