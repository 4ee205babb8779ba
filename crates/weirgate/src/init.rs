//! Acts as a minimal `init` when `weirgate work` is process 1, as it is in a container.
//!
//! Process 1 inherits every orphaned process, and must reap them. If the pool's own process did that, it would also
//! take the exit statuses of the pool's workers. So process 1 runs the same command again as its child, and itself only
//! forwards signals and reaps.

use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{SignalKind, signal};

/// By the shells' convention, a process that a signal has killed has this exit status plus the signal's number.
const KILLED_BY_SIGNAL_STATUS: i32 = 128;

pub fn is_process_one() -> bool {
    std::process::id() == 1
}

/// Runs this process's command line in a child, forwards signals to the child, and exits with the child's status.
pub async fn run_as_init() -> std::io::Result<Infallible> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut child_exited = signal(SignalKind::child())?;
    // The child has its own process group. Otherwise it would get each Ctrl-C twice: from the terminal, and from here.
    let child = Command::new(std::env::current_exe()?).args(std::env::args_os().skip(1)).process_group(0).spawn()?;
    let child = Pid::from_child(&child);
    loop {
        tokio::select! {
            _ = terminate.recv() => kill_process(child, Signal::TERM)?,
            _ = interrupt.recv() => kill_process(child, Signal::INT)?,
            _ = hangup.recv() => kill_process(child, Signal::HUP)?,
            _ = child_exited.recv() => reap_processes(child),
        }
    }
}

/// Reaps the processes that have ended. If `child` is among them, this process exits with the same status.
fn reap_processes(child: Pid) {
    while let Ok(Some((process, status))) = wait(WaitOptions::NOHANG) {
        if process == child {
            let status_if_killed = KILLED_BY_SIGNAL_STATUS + status.terminating_signal().unwrap_or(0);
            std::process::exit(status.exit_status().unwrap_or(status_if_killed));
        }
    }
}
