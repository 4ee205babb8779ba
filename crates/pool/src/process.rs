//! Starts and kills a worker's process. Each has a process group of its own, so that its children die with it.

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
use crate::lines::StderrLogger;
use crate::{Error, Settings};

/// The workers' command, with what all of its processes share.
pub struct Program {
    /// The program, and then its arguments.
    command: Vec<OsString>,
    guard: Guard,
    /// The file that every process keeps open: see [`Settings::inherited`].
    inherited_file: Option<Arc<File>>,
}

impl Program {
    /// Starts the guard process that will watch this command's processes. The command itself is not started.
    pub fn new(command: &[OsString], settings: &Settings) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            command: command.into(),
            guard: Guard::start(&settings.guard)?,
            inherited_file: settings.inherited.clone(),
        }))
    }
}

/// One running process of a [`Program`]. Dropping it kills the process and its process group.
pub struct Process {
    program: Arc<Program>,
    child: Child,
    /// The process group that the process leads, or `None` once that group has been killed.
    group: Option<Pid>,
    stderr_logger: StderrLogger,
}

/// Says how a process ended.
pub struct ProcessExit {
    /// The exit status, or `None` if waiting for the process failed.
    pub status: Option<ExitStatus>,
    /// The last lines of the process's standard error, as text to append to a sentence. It is empty if there were none.
    pub last_output: String,
}

impl Process {
    /// Starts the program, and returns the process with the pipes to its standard input and output. Its standard error
    /// goes to the log.
    ///
    /// Each entry of `environment` sets a variable, or unsets it if the value is `None`.
    pub fn start(
        program: &Arc<Program>,
        worker_number: usize,
        environment: &[(&str, Option<OsString>)],
    ) -> Result<(Self, ChildStdin, ChildStdout), Error> {
        let name = program.command.first().cloned().unwrap_or_default();
        let mut command = Command::new(&name);
        command.args(program.command.iter().skip(1));
        command.process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.env("WEIRGATE_WORKER", worker_number.to_string());
        // A worker has no need of the pool's token, and if it printed its environment the token would be in the log.
        command.env_remove("WEIRGATE_TOKEN");
        for (variable, value) in environment {
            match value {
                Some(value) => command.env(variable, value),
                None => command.env_remove(variable),
            };
        }
        tie_to_this_process(&mut command, program);

        let mut child = command.spawn().map_err(|cause| Error::CannotStart { program: name, cause })?;
        let (Some(stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three were piped");
        };
        let group = child.id().and_then(|id| Pid::from_raw(id as i32));
        let stderr_logger = StderrLogger::start(stderr, worker_number);
        Ok((Self { program: program.clone(), child, group, stderr_logger }, stdin, stdout))
    }

    /// Returns the process id, or `None` once the process is known to have exited.
    pub fn id(&self) -> Option<u32> {
        self.child.id()
    }

    /// Waits until the process has exited. Its children may still be alive. This method is cancel-safe.
    pub async fn exited(&mut self) {
        let _ = self.child.wait().await;
    }

    /// Sends SIGKILL to the process and its process group, without waiting. A second call does nothing.
    pub fn kill(&mut self) {
        if let Some(group) = self.group.take() {
            let _ = kill_process_group(group, Signal::KILL);
            // The process is also killed by itself, in case it has moved to another group.
            let _ = self.child.start_kill();
            self.program.guard.forget(group);
        }
    }

    /// Kills whatever is left of the process and its group, and waits for the process to exit.
    pub async fn end(mut self) -> ProcessExit {
        self.kill();
        let status = self.child.wait().await.ok();
        let last_output = self.stderr_logger.finish().await;
        ProcessExit { status, last_output }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

impl ProcessExit {
    /// Returns the rest of a sentence whose subject is the process, such as "exited with status 1".
    pub fn describe(&self) -> String {
        let how = if let Some(code) = self.status.and_then(|status| status.code()) {
            format!("exited with status {code}")
        } else if let Some(signal) = self.status.and_then(|status| status.signal()) {
            format!("was killed by signal {signal}")
        } else {
            String::from("ended")
        };
        how + &self.last_output
    }
}

/// Makes sure that neither the process which `command` starts, nor its children, can outlive the pool's process. Also
/// lets that process inherit the program's open file.
#[allow(unsafe_code)]
fn tie_to_this_process(command: &mut Command, program: &Program) {
    let pool_pid = getpid();
    let inherited_file = program.inherited_file.clone();
    let register_with_guard = program.guard.registration_hook();
    let in_child = move || -> io::Result<()> {
        // Linux sends this signal when the thread that forked ends, not the process. That does no harm here, because
        // the runtime's threads last as long as the process.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // If the pool died before the signal was set up, the signal will never come.
        if getppid() != Some(pool_pid) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        register_with_guard();
        if let Some(file) = &inherited_file {
            // Clearing close-on-exec keeps the file open in the worker's program.
            fcntl_setfd(file, FdFlags::empty())?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure only makes system calls; it takes no lock and allocates nothing.
    unsafe { command.pre_exec(in_child) };
}
