//! A simulated machine. It runs one program, and restarts it whenever it ends, as a service manager would.
//!
//! Each start of a program is an *incarnation*, with a number that no other incarnation on any host has.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::network;
use crate::history::History;
use crate::worker;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A program that could not be run, or that ended by itself, is started again after this long.
const RESTART_DELAY_AFTER_FAILURE: Duration = Duration::from_millis(300);

/// Incarnations are numbered from this counter, because the system reuses process ids.
static NEXT_INCARNATION: AtomicU64 = AtomicU64::new(1);

/// Describes how to run a host's program.
pub struct Program {
    /// The executable, followed by its arguments.
    pub command_line: Vec<String>,
    pub environment: Vec<(&'static str, String)>,
    /// The text that the program prints once it has started. It may fail before that, but must not end afterwards.
    pub ready_text: &'static str,
}

pub struct Host {
    /// The host's role and number, such as `node-1`. Its network namespace has the same name.
    pub name: String,
    /// The host's IP address.
    pub address: String,
    /// The file to which every incarnation appends its output.
    pub log: PathBuf,
    state: Mutex<HostState>,
}

#[derive(Default)]
struct HostState {
    running: Option<Incarnation>,
    /// While this is set, the program is not started again.
    is_kept_down: bool,
}

/// One process of a host's program.
struct Incarnation {
    number: u64,
    process: Child,
    /// The byte of the host's log at which this incarnation's output begins.
    log_start: usize,
    ready_text: &'static str,
    /// True once the campaign has sent the process SIGKILL or SIGTERM.
    was_told_to_end: bool,
}

impl Host {
    pub fn new(name: String, address: String, log: PathBuf) -> Arc<Self> {
        Arc::new(Self { name, address, log, state: Mutex::default() })
    }

    pub fn is_node(&self) -> bool {
        self.name.starts_with("node")
    }

    pub fn is_broker(&self) -> bool {
        self.name.starts_with("broker")
    }

    /// Runs `program` again and again, and notes a failure in the history whenever it ends without good reason.
    pub async fn keep_running(self: Arc<Self>, program: Program, history: Arc<History>) {
        loop {
            let pause = match self.supervise(&program, &history) {
                Ok(pause) => pause,
                Err(error) => {
                    history.note_failure(format!("{} cannot be run: {error}", self.name));
                    RESTART_DELAY_AFTER_FAILURE
                }
            };
            sleep(pause).await;
        }
    }

    /// Starts the program if it should be running, or reaps it if it has ended. Returns the time until the next call.
    fn supervise(&self, program: &Program, history: &History) -> Result<Duration> {
        let mut state = self.state.lock();
        let Some(running) = &mut state.running else {
            if !state.is_kept_down {
                state.running = Some(self.start(program)?);
            }
            return Ok(POLL_INTERVAL);
        };
        let Some(status) = running.process.try_wait()? else { return Ok(POLL_INTERVAL) };
        let output = self.output_of(running);
        if !running.is_expected_exit(status, &output) {
            let last_line = output.lines().last().unwrap_or_default();
            history.note_failure(format!("{} ended with {status}: {last_line}", self.name));
        }
        let pause = if running.was_told_to_end { POLL_INTERVAL } else { RESTART_DELAY_AFTER_FAILURE };
        state.running = None;
        Ok(pause)
    }

    fn start(&self, program: &Program) -> Result<Incarnation> {
        let log = File::options().create(true).append(true).open(&self.log)?;
        let number = NEXT_INCARNATION.fetch_add(1, Relaxed);
        let log_start = log.metadata()?.len() as usize;
        let mut command = network::command_on_host(&self.name);
        command.args(&program.command_line);
        command.envs(program.environment.clone()).env(worker::INCARNATION_VARIABLE, number.to_string());
        let process = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;
        Ok(Incarnation { number, process, log_start, ready_text: program.ready_text, was_told_to_end: false })
    }

    /// Returns all that an incarnation has printed so far.
    fn output_of(&self, incarnation: &Incarnation) -> String {
        let log = fs::read(&self.log).unwrap_or_default();
        let output = log.get(incarnation.log_start..).unwrap_or_default();
        String::from_utf8_lossy(output).into_owned()
    }

    /// Returns the number of the current incarnation, or `None` if the program is not running.
    pub fn incarnation(&self) -> Option<u64> {
        self.state.lock().running.as_ref().map(|running| running.number)
    }

    /// Returns true if the current incarnation has printed its ready text, and has not been told to end.
    pub fn has_started(&self) -> bool {
        let state = self.state.lock();
        let Some(running) = &state.running else { return false };
        !running.was_told_to_end && self.output_of(running).contains(running.ready_text)
    }

    /// Sends a signal to the program. Returns the number of the incarnation that got it, or `None` if none did.
    pub fn signal(&self, signal: Signal) -> Option<u64> {
        let mut state = self.state.lock();
        let running = state.running.as_mut()?;
        if matches!(signal, Signal::SIGKILL | Signal::SIGTERM) {
            running.was_told_to_end = true;
        }
        kill(Pid::from_raw(running.process.id() as i32), signal).ok()?;
        Some(running.number)
    }

    /// Kills the program, and does not restart it until `allow_start` is called.
    pub fn kill_and_keep_down(&self) {
        self.state.lock().is_kept_down = true;
        self.signal(Signal::SIGKILL);
    }

    pub fn allow_start(&self) {
        self.state.lock().is_kept_down = false;
    }

    pub async fn wait_until(&self, condition: impl Fn(&Self) -> bool) {
        while !condition(self) {
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns the process ids of those children of the program that are workers.
    pub fn workers(&self) -> Vec<Pid> {
        let parent = self.state.lock().running.as_ref().map_or(0, |running| running.process.id());
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok())
            .filter(|process| is_worker_of(*process, parent))
            .map(Pid::from_raw)
            .collect()
    }
}

impl Incarnation {
    /// Returns true if this way of ending is no violation, given all that the process has printed.
    ///
    /// A process that was told to end may exit with 0 or 1, or die of SIGKILL or SIGTERM. Any other may only exit with
    /// 1, and only before it has started.
    fn is_expected_exit(&self, status: ExitStatus, output: &str) -> bool {
        let had_started = output.contains(self.ready_text);
        let signal = status.signal().and_then(|number| Signal::try_from(number).ok());
        match (status.code(), signal) {
            (Some(0), _) | (_, Some(Signal::SIGKILL | Signal::SIGTERM)) => self.was_told_to_end,
            (Some(1), _) => self.was_told_to_end || !had_started,
            _ => false,
        }
    }
}

/// Returns true if `process` is a child of `parent` that runs the campaign's own binary, as workers do.
fn is_worker_of(process: i32, parent: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    // Linux cuts the name of a process to 15 bytes.
    status.starts_with("Name:\tweirgate-camp") && status.contains(&format!("PPid:\t{parent}\n"))
}
