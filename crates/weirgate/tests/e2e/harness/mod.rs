mod cluster;
mod endpoint;
mod kafka;
mod process;
mod proxy;
mod s3;
mod site;

use std::cell::Cell;
use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub use self::cluster::*;
pub use self::endpoint::*;
pub use self::kafka::*;
pub use self::process::*;
pub use self::proxy::*;
pub use self::s3::*;
pub use self::site::*;

pub const BINARY: &str = env!("CARGO_BIN_EXE_weirgate");
/// Only a test that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

thread_local!(static WAIT_LIMIT: Cell<Duration> = const { Cell::new(PATIENCE) });

/// Runs steps whose fault would show as a stall, with a shorter limit on this thread's waits for conditions,
/// processes and HTTP answers.
pub fn with_wait_limit(limit: Duration, steps: impl FnOnce()) {
    WAIT_LIMIT.set(limit);
    steps();
    WAIT_LIMIT.set(PATIENCE);
}

/// Sets its flag however its scope ends, so that a thread which watches the flag does not outlast a failed test.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

pub fn project_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < WAIT_LIMIT.get(), "gave up waiting for {what}");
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
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        // Not eprintln, which the test runner would hide.
        let _ = writeln!(std::io::stderr(), "{test} leaves out what needs `{}`, which fails here", script.trim());
    }
    works
}

pub fn signal(process: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(process as i32).unwrap(), signal);
}

pub fn is_alive(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A loopback address for one test alone, so that no other takes its ports while they are free.
pub fn own_host() -> String {
    format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}

/// Opens a connection whose reads and writes fail, rather than wait for ever.
pub fn connect(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(WAIT_LIMIT.get())).unwrap();
    stream.set_write_timeout(Some(WAIT_LIMIT.get())).unwrap();
    stream
}

/// Gives the status and the body.
pub fn http(address: &str, method_and_path: &str, body: impl AsRef<[u8]>) -> (u16, String) {
    http_with(address, method_and_path, &[], body)
}

pub fn http_with(address: &str, method_and_path: &str, headers: &[&str], body: impl AsRef<[u8]>) -> (u16, String) {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let (mut stream, body) = (connect(address), body.as_ref());
    write!(stream, "{method_and_path} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len()).unwrap();
    // A refusal can come before the body has all been sent.
    let mut response = Vec::new();
    let _ = stream.write_all(body);
    let has_timed_out = stream.read_to_end(&mut response).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    assert!(!has_timed_out, "{method_and_path} was not answered in time");
    let response = String::from_utf8(response).unwrap();
    assert!(!response.is_empty(), "{method_and_path} got no answer");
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

pub fn path_with_weirgate() -> String {
    format!("{}:{}", Path::new(BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap())
}
