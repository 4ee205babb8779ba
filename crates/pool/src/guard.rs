//! A process that outlives the pool by a moment, to kill its workers' children. The kernel kills
//! the workers themselves when the pool dies, but not what they started.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{BufRead, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::Error;

pub struct Guard(Mutex<Child>);

impl Guard {
    pub fn start(command: &[OsString]) -> Result<Self, Error> {
        let program = command.first().cloned().unwrap_or_default();
        let mut guard = Command::new(&program);
        // In a group of its own, it is spared a Ctrl-C or a kill of the pool's group.
        guard
            .args(command.iter().skip(1))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0);
        guard.spawn().map(|child| Self(child.into())).map_err(|cause| Error::CannotStart { program, cause })
    }

    pub fn watch(&self, group: Pid) {
        self.tell(group.as_raw_nonzero().get());
    }

    pub fn forget(&self, group: Pid) {
        self.tell(-group.as_raw_nonzero().get());
    }

    fn tell(&self, change: i32) {
        if let Some(input) = &mut self.0.lock().stdin {
            let _ = input.write_all(format!("{change}\n").as_bytes());
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        let _ = self.0.get_mut().wait();
    }
}

/// Reads process groups to watch (`N`) and to forget (`-N`). When the input ends, it kills those that are left.
pub fn stand_guard(input: impl BufRead) {
    let mut groups = HashSet::new();
    for change in input.lines().map_while(Result::ok).filter_map(|line| line.parse::<i32>().ok()) {
        if change > 1 {
            groups.insert(change)
        } else {
            groups.remove(&change.wrapping_neg())
        };
    }
    for group in groups.into_iter().filter_map(Pid::from_raw) {
        let _ = kill_process_group(group, Signal::KILL);
    }
}
