//! A process that outlives the pool by a moment, to kill its workers' children. The kernel kills
//! the workers themselves when the pool dies, but not what they started.
//!
//! It reads 4-byte numbers: a process group to watch, or its negative to forget it.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use rustix::process::{Pid, Signal, getpid, kill_process_group};

use crate::Error;

pub struct Guard {
    process: Child,
    /// A socket, since writing to it raises no SIGPIPE if the guard is dead.
    line: Arc<UnixStream>,
}

fn tell(mut line: &UnixStream, change: i32) {
    let _ = line.write_all(&change.to_ne_bytes());
}

impl Guard {
    pub fn start(command: &[OsString]) -> Result<Self, Error> {
        let program = command.first().cloned().unwrap_or_default();
        let start = || -> io::Result<Self> {
            let (ours, theirs) = UnixStream::pair()?;
            let mut guard = Command::new(&program);
            guard.args(command.iter().skip(1)).stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
            // In a group of its own, it is spared a Ctrl-C or a kill of the pool's group.
            Ok(Self { process: guard.process_group(0).spawn()?, line: Arc::new(ours) })
        };
        start().map_err(|cause| Error::CannotStart { program, cause })
    }

    /// For a worker to call before its command starts, since the pool could die before telling the guard.
    /// It only makes system calls.
    pub fn introduction(&self) -> impl Fn() + Send + Sync + use<> {
        let line = self.line.clone();
        move || tell(&line, getpid().as_raw_nonzero().get())
    }

    pub fn forget(&self, group: Pid) {
        tell(&self.line, -group.as_raw_nonzero().get());
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.line.shutdown(Shutdown::Write).and_then(|()| self.process.wait());
    }
}

/// When the input ends, kills the process groups that it has not been told to forget.
pub fn stand_guard(mut input: impl Read) {
    let (mut groups, mut bytes) = (HashSet::new(), [0; 4]);
    while input.read_exact(&mut bytes).is_ok() {
        match i32::from_ne_bytes(bytes) {
            group @ 2.. => groups.insert(group),
            negative => groups.remove(&negative.wrapping_neg()),
        };
    }
    for group in groups.into_iter().filter_map(Pid::from_raw) {
        let _ = kill_process_group(group, Signal::KILL);
    }
}
