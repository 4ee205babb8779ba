//! The guard is a process that outlives the pool by a moment, in order to kill the workers' children. When the pool
//! dies, the kernel kills the workers themselves, but not the processes that they started.
//!
//! The guard's standard input is a socket, which closes when the pool ends for any reason. Each message on it is a
//! 4-byte integer in native byte order: the id of a process group to watch, or the negative of an id to forget.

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

/// The guard never watches a group with a lower id. To `kill(2)`, group 0 means the caller's own group, and group 1
/// means every process.
const MIN_GROUP_ID: i32 = 2;

/// The pool's handle to its guard process. Dropping it ends the guard, and waits for the guard to exit.
pub struct Guard {
    process: Child,
    /// This is a socket and not a pipe, so that writing to it raises no SIGPIPE if the guard is dead.
    socket: Arc<UnixStream>,
}

/// Sends one message to the guard. A failure is ignored, since the pool can work without its guard.
fn send(mut socket: &UnixStream, message: i32) {
    let _ = socket.write_all(&message.to_ne_bytes());
}

impl Guard {
    /// Starts the guard. `command` is a program and its arguments, and must end up calling [`run_guard`].
    pub fn start(command: &[OsString]) -> Result<Self, Error> {
        let program = command.first().cloned().unwrap_or_default();
        let start = || -> io::Result<Self> {
            let (our_socket, guard_socket) = UnixStream::pair()?;
            let mut guard = Command::new(&program);
            guard.args(command.iter().skip(1));
            guard.stdin(OwnedFd::from(guard_socket)).stdout(Stdio::null()).stderr(Stdio::null());
            // In a process group of its own, the guard survives a Ctrl-C, and a kill of the pool's group.
            guard.process_group(0);
            Ok(Self { process: guard.spawn()?, socket: Arc::new(our_socket) })
        };
        start().map_err(|cause| Error::CannotStart { program, cause })
    }

    /// Returns a function that tells the guard to watch the process group which the calling process leads.
    ///
    /// A worker's process calls it between fork and exec, because the pool could die before it had told the guard
    /// itself. That is safe, since the function only makes system calls.
    pub fn registration_hook(&self) -> impl Fn() + Send + Sync + use<> {
        let socket = self.socket.clone();
        move || send(&socket, getpid().as_raw_nonzero().get())
    }

    /// Tells the guard not to kill this process group, which the pool has killed already.
    pub fn forget(&self, group: Pid) {
        send(&self.socket, -group.as_raw_nonzero().get());
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.socket.shutdown(Shutdown::Write).is_ok() {
            let _ = self.process.wait();
        }
    }
}

/// Does the guard process's work: reads messages until `input` ends, and then kills every process group that it has
/// been told to watch and not told to forget.
pub fn run_guard(mut input: impl Read) {
    let mut groups = HashSet::new();
    let mut bytes = [0; 4];
    while input.read_exact(&mut bytes).is_ok() {
        let message = i32::from_ne_bytes(bytes);
        if message >= MIN_GROUP_ID {
            groups.insert(message);
        } else {
            groups.remove(&message.wrapping_neg());
        }
    }
    for group in groups.into_iter().filter_map(Pid::from_raw) {
        let _ = kill_process_group(group, Signal::KILL);
    }
}
