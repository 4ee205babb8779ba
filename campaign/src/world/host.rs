//! A machine with one program, which is started again whenever it ends, as by a service manager.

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

const LOOK_EVERY: Duration = Duration::from_millis(20);
const AFTER_A_FAILED_START: Duration = Duration::from_millis(300);

/// Numbers the lives of all programs, since process ids come round again.
static LIVES: AtomicU64 = AtomicU64::new(1);

pub struct Program {
    pub words: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
    /// What it prints once it has started. Before that it may fail, and from then on it must not end.
    pub greeting: &'static str,
}

pub struct Host {
    pub name: String,
    pub address: String,
    pub log: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    life: Option<Life>,
    is_kept_down: bool,
}

struct Life {
    number: u64,
    process: Child,
    log_start: usize,
    greeting: &'static str,
    was_told_to_end: bool,
}

impl Host {
    pub fn new(name: String, address: String, log: PathBuf) -> Arc<Self> {
        Arc::new(Self { name, address, log, state: Mutex::default() })
    }

    pub async fn keep_running(self: Arc<Self>, program: Program, history: Arc<History>) {
        loop {
            let pause = self.tend(&program, &history).unwrap_or_else(|error| {
                history.broke(format!("{} cannot be run: {error}", self.name));
                AFTER_A_FAILED_START
            });
            sleep(pause).await;
        }
    }

    /// Gives the time until the next look.
    fn tend(&self, program: &Program, history: &History) -> Result<Duration> {
        let mut state = self.state.lock();
        let Some(life) = &mut state.life else {
            state.life = (!state.is_kept_down).then(|| self.start(program)).transpose()?;
            return Ok(LOOK_EVERY);
        };
        let Some(status) = life.process.try_wait()? else { return Ok(LOOK_EVERY) };
        let said = self.said(life);
        if !is_excused(status, life.was_told_to_end, said.contains(life.greeting)) {
            history.broke(format!("{} ended with {status}: {}", self.name, said.lines().last().unwrap_or_default()));
        }
        let pause = if life.was_told_to_end { LOOK_EVERY } else { AFTER_A_FAILED_START };
        state.life = None;
        Ok(pause)
    }

    fn start(&self, program: &Program) -> Result<Life> {
        let (log, number) = (File::options().create(true).append(true).open(&self.log)?, LIVES.fetch_add(1, Relaxed));
        let log_start = log.metadata()?.len() as usize;
        let mut command = network::on_host(&self.name);
        command.args(&program.words).envs(program.variables.clone()).env(worker::POOL_VARIABLE, number.to_string());
        let process = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;
        Ok(Life { number, process, log_start, greeting: program.greeting, was_told_to_end: false })
    }

    fn said(&self, life: &Life) -> String {
        String::from_utf8_lossy(fs::read(&self.log).unwrap_or_default().get(life.log_start..).unwrap_or_default())
            .into()
    }

    /// The number of the life that it is in, if it runs.
    pub fn life(&self) -> Option<u64> {
        self.state.lock().life.as_ref().map(|life| life.number)
    }

    pub fn has_started(&self) -> bool {
        let state = self.state.lock();
        state.life.as_ref().is_some_and(|life| !life.was_told_to_end && self.said(life).contains(life.greeting))
    }

    /// Gives the life that got it.
    pub fn signal(&self, signal: Signal) -> Option<u64> {
        let mut state = self.state.lock();
        let life = state.life.as_mut()?;
        life.was_told_to_end |= matches!(signal, Signal::SIGKILL | Signal::SIGTERM);
        kill(Pid::from_raw(life.process.id() as i32), signal).ok().map(|()| life.number)
    }

    pub fn kill_and_keep_down(&self) {
        self.state.lock().is_kept_down = true;
        self.signal(Signal::SIGKILL);
    }

    pub fn let_start(&self) {
        self.state.lock().is_kept_down = false;
    }

    pub async fn until(&self, holds: impl Fn(&Self) -> bool) {
        while !holds(self) {
            sleep(LOOK_EVERY).await;
        }
    }

    /// Those of its children that are workers.
    pub fn workers(&self) -> Vec<Pid> {
        let parent = self.state.lock().life.as_ref().map_or(0, |life| life.process.id());
        let is_worker = |process: &i32| {
            let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
            status.starts_with("Name:\tweirgate-camp") && status.contains(&format!("PPid:\t{parent}\n"))
        };
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        processes
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(is_worker)
            .map(Pid::from_raw)
            .collect()
    }
}

fn is_excused(status: ExitStatus, was_told_to_end: bool, had_started: bool) -> bool {
    match (status.code(), status.signal().and_then(|number| Signal::try_from(number).ok())) {
        (Some(0), _) | (_, Some(Signal::SIGKILL | Signal::SIGTERM)) => was_told_to_end,
        (Some(1), _) => was_told_to_end || !had_started,
        _ => false,
    }
}
