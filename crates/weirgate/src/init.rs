//! Process 1 inherits every orphan, and must reap them. Doing that beside the workers would steal their exit statuses,
//! so it starts itself again as a child, and does nothing else.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{SignalKind, signal};

pub fn is_process_one() -> bool {
    std::process::id() == 1
}

/// Exits as the child does.
pub async fn reap_for_child() -> std::io::Result<std::convert::Infallible> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (mut hangup, mut deaths) = (signal(SignalKind::hangup())?, signal(SignalKind::child())?);
    // In a group of its own, it gets a Ctrl-C once, from here.
    let child = Command::new(std::env::current_exe()?).args(std::env::args_os().skip(1)).process_group(0).spawn()?;
    let child = Pid::from_child(&child);
    loop {
        tokio::select! {
            _ = terminate.recv() => kill_process(child, Signal::TERM)?,
            _ = interrupt.recv() => kill_process(child, Signal::INT)?,
            _ = hangup.recv() => kill_process(child, Signal::HUP)?,
            _ = deaths.recv() => while let Ok(Some((process, status))) = wait(WaitOptions::NOHANG) {
                if process == child {
                    std::process::exit(status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0)));
                }
            },
        }
    }
}
