//! What Linux says of a process.

use std::ops::{Deref, DerefMut};
use std::process::{Child, Command};

use anyhow::{Context, Result};

/// The unit of CPU times in /proc, on every Linux.
const TICKS_A_SECOND: f64 = 100.0;

/// It is killed when dropped.
pub struct Owned(pub Child);

impl Owned {
    pub fn end(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.end();
    }
}

impl Deref for Owned {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for Owned {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

/// So far, of all of them.
pub fn cpu_seconds(processes: &[u32]) -> Result<f64> {
    let ticks = |process| -> Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{process}/stat"))?;
        let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        Ok(after_name.skip(11).take(2).map(str::parse::<f64>).sum::<Result<_, _>>()?)
    };
    Ok(processes.iter().map(ticks).sum::<Result<f64>>()? / TICKS_A_SECOND)
}

/// The most that it has had resident.
pub fn peak_mib(process: u32) -> Result<f64> {
    status_mib(process, "VmHWM:")
}

pub fn resident_mib(process: u32) -> Result<f64> {
    status_mib(process, "VmRSS:")
}

fn status_mib(process: u32, name: &str) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let kib = status.lines().find_map(|line| line.strip_prefix(name)?.trim().strip_suffix(" kB"));
    Ok(kib.with_context(|| format!("no {name}"))?.parse::<f64>()? / 1024.0)
}

pub fn terminate(process: &Child) -> Result<()> {
    Ok(Command::new("kill").arg(process.id().to_string()).status().map(drop)?)
}

/// So that no system pays for the writing out of what another left in the page cache.
pub fn flush_disks() -> Result<()> {
    Ok(Command::new("sync").status().map(drop)?)
}
