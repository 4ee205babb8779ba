//! A `weirgate serve` of its own for each benchmark, from the folder that this program is in.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use tempfile::TempDir;
use weirgate_client::Client;

/// The unit of CPU times in /proc, on every Linux.
const TICKS_A_SECOND: f64 = 100.0;

pub struct Server {
    process: Child,
    address: String,
    flags: String,
    folder: TempDir,
}

fn program() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("weirgate"))
}

pub fn terminate(process: &Child) -> Result<()> {
    Ok(Command::new("kill").arg(process.id().to_string()).status().map(drop)?)
}

fn spawn(folder: &TempDir, address: &str, flags: &str) -> Result<(Child, String)> {
    let program = program()?;
    let mut command = Command::new(&program);
    command
        .args(["serve", "--listen", address, "--data"])
        .arg(folder.path())
        .args(flags.split_whitespace())
        .stderr(Stdio::piped());
    let mut process = command.spawn().with_context(|| format!("cannot run {}; use bench/run", program.display()))?;
    let mut log = BufReader::new(process.stderr.take().context("no log")?).lines().map_while(Result::ok);
    let address =
        log.find_map(|line| Some(line.split_once("http://")?.1.to_owned())).context("the server did not start")?;
    std::thread::spawn(move || log.for_each(|line| eprintln!("server: {line}")));
    Ok((process, address))
}

impl Server {
    pub fn start() -> Result<Self> {
        Self::start_with("")
    }

    pub fn start_with(flags: &str) -> Result<Self> {
        Self::start_at("127.0.0.1:0", flags)
    }

    pub fn start_at(address: &str, flags: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let (process, address) = spawn(&folder, address, flags)?;
        Ok(Self { process, address, flags: flags.into(), folder })
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn terminate(&self) -> Result<()> {
        terminate(&self.process)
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
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }

    pub fn start_again(&mut self) -> Result<()> {
        self.process = spawn(&self.folder, &self.address, &self.flags)?.0;
        Ok(())
    }

    /// The most that it has had resident.
    pub fn peak_mib(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"))
            .context("no VmHWM")?;
        Ok(peak.parse::<f64>()? / 1024.0)
    }

    /// CPU seconds so far, of the server and of this process.
    pub fn cpu_seconds(&self) -> Result<[f64; 2]> {
        let of = |process: u32| -> Result<f64> {
            let stat = std::fs::read_to_string(format!("/proc/{process}/stat"))?;
            let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
            Ok(after_name.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_A_SECOND)
        };
        Ok([of(self.process.id())?, of(std::process::id())?])
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
