use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};

use rustix::process::Signal;
use serde_json::Value;

use super::{signal, wait_for, wait_until};

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0, "")
    }

    #[track_caller]
    pub fn exits(self, code: i32, saying: &str) -> Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(saying),
            "expected status {code} and {saying:?}: {:.3000}",
            format!("{self:?}")
        );
        self
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// A process that is killed when it is dropped.
pub struct Process {
    pub child: Child,
    stdout: File,
    stderr: File,
}

fn text_of(file: &File) -> String {
    // Opened anew, so that the process's own place in the file does not move.
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file));
    String::from_utf8_lossy(&fs::read(path).unwrap()).into()
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let stdout = tempfile::tempfile().unwrap();
        Self::spawn(command.stdout(stdout.try_clone().unwrap()), stdout)
    }

    /// Starts a process whose standard output fails every write, as a full disk does.
    pub fn start_with_full_output(command: &mut Command) -> Self {
        Self::spawn(command.stdout(File::create("/dev/full").unwrap()), tempfile::tempfile().unwrap())
    }

    fn spawn(command: &mut Command, stdout: File) -> Self {
        let stderr = tempfile::tempfile().unwrap();
        let child = command.stderr(stderr.try_clone().unwrap()).spawn().unwrap();
        Self { child, stdout, stderr }
    }

    /// Until the process that it gives ends, `fault` strikes these system calls; with `only`, on that file alone.
    pub fn inject(&self, calls: &str, fault: &str, only: Option<&Path>) -> Self {
        let mut strace = Command::new("strace");
        strace.args(["-f", "-e", &format!("trace={calls}"), "-e", &format!("inject={calls}:{fault}")]);
        strace.args(["-p", &self.child.id().to_string()]).args(only.iter().flat_map(|file| [Path::new("-P"), file]));
        let strace = Self::start(&mut strace);
        wait_until("strace to attach", || strace.stderr().contains("attached"));
        strace
    }

    pub fn stdout(&self) -> String {
        text_of(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        text_of(&self.stderr)
    }

    pub fn signal(&self, which: Signal) {
        signal(self.child.id(), which);
    }

    /// The most memory that it has had resident, less the pages of its own program.
    pub fn peak_mib(&self) -> u64 {
        self.status_kib("VmHWM:").saturating_sub(self.status_kib("RssFile:")) / 1024
    }

    /// Gives its memory as `ulimit -d` counts it.
    pub fn data_mib(&self) -> u64 {
        self.status_kib("VmData:") / 1024
    }

    fn status_kib(&self, label: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split_once(label).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Waits until it says where it listens.
    pub fn address(&mut self) -> String {
        wait_for("a process to listen", || {
            assert!(!self.has_ended(), "the process ended");
            let url = self.stderr().split_once(" on http")?.1.split_once('\n')?.0.to_owned();
            Some(url.strip_prefix("://").map_or(format!("http{url}"), String::from))
        })
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }

    pub fn wait(mut self) -> Output {
        let status = wait_for("a process to end", || self.child.try_wait().unwrap());
        Output { code: status.code(), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.stderr();
            eprintln!(
                "process {} last said:\n{}",
                self.child.id(),
                &log[log.ceil_char_boundary(log.len().saturating_sub(2000))..]
            );
        }
    }
}
