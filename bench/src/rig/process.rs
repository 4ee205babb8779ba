//! Ends child processes, and reads their CPU time and memory from Linux's `/proc`.

use std::ops::{Deref, DerefMut};
use std::process::{Child, Command};

use anyhow::{Context, Result};

/// `/proc` gives CPU times in ticks, and every Linux has this many in a second.
const TICKS_A_SECOND: f64 = 100.0;
/// In `/proc/PID/stat`, this many fields come between the process's name and its user and system times.
const FIELDS_BEFORE_CPU_TIMES: usize = 11;

/// A child process that is killed when this is dropped.
pub struct KillOnDrop(pub Child);

impl KillOnDrop {
    /// Kills the process with SIGKILL, and waits until it has ended.
    pub fn kill_and_wait(&mut self) {
        if self.0.kill().is_ok() {
            let _ = self.0.wait();
        }
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.kill_and_wait();
    }
}

impl Deref for KillOnDrop {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for KillOnDrop {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

/// Returns the CPU time, user and system, that the processes with these ids have used so far in all.
pub fn cpu_seconds(processes: &[u32]) -> Result<f64> {
    let ticks = |process| -> Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{process}/stat"))?;
        let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        Ok(after_name.skip(FIELDS_BEFORE_CPU_TIMES).take(2).map(str::parse::<f64>).sum::<Result<_, _>>()?)
    };
    Ok(processes.iter().map(ticks).sum::<Result<f64>>()? / TICKS_A_SECOND)
}

/// Returns the most memory that the process has had resident.
pub fn peak_mib(process: u32) -> Result<f64> {
    status_mib(process, "VmHWM:")
}

pub fn resident_mib(process: u32) -> Result<f64> {
    status_mib(process, "VmRSS:")
}

/// Reads the size that the line `name` of the process's status gives.
fn status_mib(process: u32, name: &str) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let kib = status.lines().find_map(|line| line.strip_prefix(name)?.trim().strip_suffix(" kB"));
    Ok(kib.with_context(|| format!("no {name}"))?.parse::<f64>()? / 1024.0)
}

/// Sends the process SIGTERM, and does not wait for it to end.
pub fn terminate(process: &Child) -> Result<()> {
    Command::new("kill").arg(process.id().to_string()).status()?;
    Ok(())
}

/// Writes out the page cache, so that no system pays for writing out what another left there.
pub fn flush_disks() -> Result<()> {
    Command::new("sync").status()?;
    Ok(())
}
