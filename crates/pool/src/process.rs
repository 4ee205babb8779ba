//! A worker's process, in a process group of its own so that its children can be killed with it.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, getpid, getppid, kill_process_group, set_parent_process_death_signal};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::output::ErrorLog;
use crate::{Error, Pool};

/// A process that has left the group can keep a pipe open for ever, so the wait for its end is limited.
pub const LAST_OUTPUT_WAIT: Duration = Duration::from_secs(1);

pub struct Process<'a> {
    pool: &'a Pool,
    child: Child,
    /// `None` once it has been killed.
    group: Option<Pid>,
    errors: ErrorLog,
}

pub struct Ending {
    pub status: Option<ExitStatus>,
    /// The end of its standard error, ready to follow a sentence; or nothing.
    pub last_words: String,
}

impl<'a> Process<'a> {
    /// `environment` sets variables or, with `None`, unsets them.
    pub fn start(
        pool: &'a Pool,
        number: usize,
        environment: &[(&str, Option<OsString>)],
    ) -> Result<(Self, ChildStdin, ChildStdout), Error> {
        let program = pool.settings.command.first().cloned().unwrap_or_default();
        let mut command = Command::new(&program);
        command.args(pool.settings.command.iter().skip(1)).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.env("WEIRGATE_WORKER", number.to_string());
        for (name, value) in environment {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        tie_to_this_process(&mut command, pool);

        let mut child = command.spawn().map_err(|cause| Error::CannotStart { program, cause })?;
        let (Some(input), Some(output), Some(errors)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three were piped");
        };
        let group = child.id().and_then(|id| Pid::from_raw(id as i32));
        Ok((Self { pool, child, group, errors: ErrorLog::forward(errors, number) }, input, output))
    }

    /// Safe to cancel.
    pub async fn exited(&mut self) {
        let _ = self.child.wait().await;
    }

    pub fn kill(&mut self) {
        if let Some(group) = self.group.take() {
            let _ = kill_process_group(group, Signal::KILL);
            // In case it has moved to another group.
            let _ = self.child.start_kill();
            self.pool.guard.forget(group);
        }
    }

    /// Kills whatever is left of it.
    pub async fn end(mut self) -> Ending {
        self.kill();
        Ending { status: self.child.wait().await.ok(), last_words: self.errors.last_words().await }
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Ending {
    pub fn describe(&self) -> String {
        let how = match self.status.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => format!("exited with status {code}"),
            Some((_, Some(signal))) => format!("was killed by signal {signal}"),
            _ => "ended".into(),
        };
        how + &self.last_words
    }
}

#[allow(unsafe_code)]
fn tie_to_this_process(command: &mut Command, pool: &Pool) {
    let (parent, inherited, introduce) = (getpid(), pool.settings.inherited.clone(), pool.guard.introduction());
    // The signal comes when the thread that forked ends. The runtime's threads last as long as the process.
    let in_child = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(parent) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        introduce();
        Ok(inherited.as_ref().map_or(Ok(()), |file| fcntl_setfd(file, FdFlags::empty()))?)
    };
    // SAFETY: between fork and exec the closure only makes system calls; it takes no lock and allocates nothing.
    unsafe { command.pre_exec(in_child) };
}
