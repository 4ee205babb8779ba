//! A worker's process, in a process group of its own so that its children can be killed with it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, getpid, getppid, kill_process_group, set_parent_process_death_signal};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::guard::Guard;
use crate::lines::ErrorLog;
use crate::{Error, Settings};

/// A command, and what each process of it is started with.
pub struct Program {
    command: Vec<OsString>,
    guard: Guard,
    inherited: Option<Arc<File>>,
}

impl Program {
    pub fn new(command: &[OsString], settings: &Settings) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            command: command.into(),
            guard: Guard::start(&settings.guard)?,
            inherited: settings.inherited.clone(),
        }))
    }
}

pub struct Process {
    program: Arc<Program>,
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

impl Process {
    /// `environment` sets variables or, with `None`, unsets them.
    pub fn start(
        program: &Arc<Program>,
        number: usize,
        environment: &[(&str, Option<OsString>)],
    ) -> Result<(Self, ChildStdin, ChildStdout), Error> {
        let name = program.command.first().cloned().unwrap_or_default();
        let mut command = Command::new(&name);
        command.args(program.command.iter().skip(1)).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // What a worker prints is logged, and it has no need of the pool's token.
        command.env("WEIRGATE_WORKER", number.to_string()).env_remove("WEIRGATE_TOKEN");
        for (name, value) in environment {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        tie_to_this_process(&mut command, program);

        let mut child = command.spawn().map_err(|cause| Error::CannotStart { program: name, cause })?;
        let (Some(input), Some(output), Some(errors)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three were piped");
        };
        let group = child.id().and_then(|id| Pid::from_raw(id as i32));
        Ok((Self { program: program.clone(), child, group, errors: ErrorLog::forward(errors, number) }, input, output))
    }

    pub fn id(&self) -> Option<u32> {
        self.child.id()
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
            self.program.guard.forget(group);
        }
    }

    /// Kills whatever is left of it.
    pub async fn end(mut self) -> Ending {
        self.kill();
        Ending { status: self.child.wait().await.ok(), last_words: self.errors.last_words().await }
    }
}

impl Drop for Process {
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
fn tie_to_this_process(command: &mut Command, program: &Program) {
    let (parent, inherited, introduce) = (getpid(), program.inherited.clone(), program.guard.introduction());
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
