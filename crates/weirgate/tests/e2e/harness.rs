use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use weirgate_client::{Client, NewRecord};

pub const BINARY: &str = env!("CARGO_BIN_EXE_weirgate");
/// Only a test that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn project_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(50)));
    }
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(2 * PATIENCE, future).await.expect("the test took too long") })
}

/// Whether `script` works here. A test that needs more than Rust is left out if not, except in CI.
pub fn machine_can(script: &str) -> bool {
    let works = Command::new("sh").args(["-c", script]).output().is_ok_and(|output| output.status.success());
    assert!(works || std::env::var_os("CI").is_none(), "CI must be able to run `{script}`");
    if !works {
        // Not eprintln, which the test runner would hide.
        let _ = writeln!(std::io::stderr(), "left out a test, because `{script}` does not work here");
    }
    works
}

pub fn signal(process: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(process as i32).unwrap(), signal);
}

pub fn is_alive(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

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
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let child = command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap()).spawn().unwrap();
        Self { child, stdout, stderr }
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

    /// The most memory that it has had resident.
    pub fn peak_mib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap() / 1024
    }

    /// Waits until it says where it listens.
    pub fn address(&mut self) -> String {
        wait_for("a process to listen", || {
            assert!(!self.has_ended(), "the process ended");
            Some(self.stderr().split_once("http://")?.1.split_once('\n')?.0.to_owned())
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

/// A temporary folder that commands run in, with or without a server.
pub struct Site {
    pub server: Option<Process>,
    /// `None` if commands use `--data`.
    pub address: Option<String>,
    folder: TempDir,
}

impl Site {
    pub fn without_server() -> Self {
        Self { server: None, address: None, folder: tempfile::tempdir().unwrap() }
    }

    pub fn with_server() -> Self {
        let mut site = Self::without_server();
        site.start_server();
        site
    }

    pub fn start_server(&mut self) {
        self.start_server_under(&[]);
    }

    /// `wrapper` is a command that runs its arguments.
    pub fn start_server_under(&mut self, wrapper: &[&str]) {
        // An address of its own, so that no other test takes its port while it is down.
        let own = || format!("127.{}.{}.{}:0", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
        let address = self.address.clone().unwrap_or_else(own);
        let words = [wrapper, &[BINARY, "serve", "--data", "data", "--listen", &address]].concat();
        let mut server =
            Process::start(Command::new(words[0]).args(&words[1..]).current_dir(&self.folder).stdin(Stdio::null()));
        self.address = Some(server.address());
        self.server = Some(server);
    }

    pub fn server(&self) -> &Process {
        self.server.as_ref().unwrap()
    }

    pub fn kill_server(&mut self) {
        self.server = None;
    }

    pub fn restart_server(&mut self) {
        self.kill_server();
        self.start_server();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// A stream's log files in one partition, in order.
    pub fn log_files(&self, stream: &str, partition: u32) -> Vec<PathBuf> {
        let list = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let is_stream = |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().starts_with(&format!("{stream}-"));
        let folder = list(&self.path("data/streams")).find(is_stream).unwrap().join(partition.to_string());
        let mut files: Vec<_> = list(&folder).filter(|path| path.extension().unwrap() == "log").collect();
        files.sort();
        files
    }

    /// The disk space that a stream's files take.
    pub fn bytes_on_disk(&self, stream: &str) -> u64 {
        let du = Command::new("sh")
            .args(["-c", &format!("du -sk data/streams/{stream}-*")])
            .current_dir(&self.folder)
            .output();
        1024 * String::from_utf8(du.unwrap().stdout).unwrap().split('\t').next().unwrap().parse::<u64>().unwrap()
    }

    /// The numbers in a file, one a line.
    pub fn numbers(&self, file: &str) -> Vec<u32> {
        self.read(file).lines().map(|line| line.parse().unwrap()).collect()
    }

    /// Writes records with no key, whose values are their numbers.
    pub fn fill(&self, stream: &str, records: u32) {
        self.feed(
            &format!("produce {stream} --input lines"),
            (0..records).map(|number| format!("{number}\n")).collect::<String>(),
        )
        .ok();
    }

    /// Partition 0 of stream `s`.
    pub fn partition(&self) -> Value {
        self.json("stream show s")["partitions"][0].take()
    }

    /// `line` is split at spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(BINARY);
        match &self.address {
            Some(address) => command.env("WEIRGATE_SERVER", address),
            None => command.args(["--data", "data"]),
        };
        command.args(line.split_whitespace()).current_dir(&self.folder).stdin(Stdio::null());
        command
    }

    pub fn start(&self, line: &str) -> Process {
        Process::start(&mut self.command(line))
    }

    pub fn run(&self, line: &str) -> Output {
        self.start(line).wait()
    }

    pub fn feed(&self, line: &str, input: impl AsRef<[u8]>) -> Output {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input.as_ref()).and_then(|()| file.rewind()).unwrap();
        Process::start(self.command(line).stdin(file)).wait()
    }

    /// Runs `work` with a shell script as the command.
    pub fn work(&self, line: &str, script: &str) -> Process {
        Process::start(self.command(&format!("work {line} -- sh -c")).arg(script))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        self.run(&format!("{line} --format json")).ok().json_lines().remove(0)
    }

    /// The status of group `g` of stream `s`.
    pub fn status(&self) -> Value {
        self.json("group show s g")
    }

    pub fn wait_for_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || self.run("group show s g --format json").json_lines().pop().filter(&holds))
    }

    /// Writes to stream `s` a record for each key, whose value is its number; `-` is no key.
    pub fn produce<K: AsRef<str>>(&self, keys: impl IntoIterator<Item = K>) {
        let line = |(number, key): (usize, K)| {
            serde_json::json!({"key": Some(key.as_ref()).filter(|key| *key != "-"), "value": number.to_string()})
                .to_string()
                + "\n"
        };
        self.feed("produce s --input records", keys.into_iter().enumerate().map(line).collect::<String>()).ok();
    }

    /// Call it inside a runtime.
    pub fn client(&self) -> Client {
        Client::new(self.address.as_ref().unwrap()).unwrap()
    }

    pub fn produce_many(&self, records: impl Iterator<Item = NewRecord>) {
        block_on(async { self.client().produce("s", records).await.unwrap() });
    }

    pub fn http(&self, method_and_path: &str, body: impl AsRef<[u8]>) -> (u16, String) {
        http(self.address.as_ref().unwrap(), method_and_path, body)
    }
}

/// Gives the status and the body.
pub fn http(address: &str, method_and_path: &str, body: impl AsRef<[u8]>) -> (u16, String) {
    let (mut stream, body) = (std::net::TcpStream::connect(address).unwrap(), body.as_ref());
    write!(stream, "{method_and_path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
    // A refusal can come before the body has all been sent.
    let mut response = Vec::new();
    let _ = (stream.write_all(body), stream.read_to_end(&mut response));
    let response = String::from_utf8(response).unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
}

/// A long-lived worker in shell. `body` sees `$line`, `$id`, `$offset` and `$attempt`, and may set `$verdict`.
pub fn worker(body: &str) -> String {
    format!(
        r#"while read -r line; do
            id=${{line#*:}}; id=${{id%%,*}}; verdict=ack
            offset=${{line#*\"offset\":}}; offset=${{offset%%,*}}
            attempt=${{line#*\"attempt\":}}; attempt=${{attempt%%,*}}
            {body}
            echo "{{\"$verdict\":$id,\"error\":\"it said $verdict\"}}"
        done"#
    )
}

/// The named fields of an object, in that order.
pub fn fields(object: &Value, names: &str) -> Value {
    names.split(' ').map(|name| object[name].clone()).collect()
}
