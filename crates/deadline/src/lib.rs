//! This crate makes a test fail that would otherwise hang. Start at [`Deadline`].

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, process, thread};

/// The limit of [`Deadline::start`]. Only a test that has failed takes this long.
const USUAL_LIMIT: Duration = Duration::from_secs(120);
/// The test runner exits with this status when a test fails.
const TEST_FAILED: i32 = 101;

/// A deadline ends the whole test program, and names the test, unless it is dropped in time.
///
/// A thread cannot be stopped from outside, so ending the program is the only limit that also holds for a test that
/// spins, or is blocked in C. That leaves the test's child processes running. So where a wait can have a timeout of its
/// own, prefer the timeout.
#[must_use = "the deadline is lifted when this is dropped"]
pub struct Deadline {
    /// Nothing is sent on this channel. Dropping the sender wakes the thread that watches the time, which then ends.
    _cancel: Sender<()>,
}

impl Deadline {
    /// Starts a deadline of two minutes.
    pub fn start() -> Self {
        Self::after(USUAL_LIMIT)
    }

    /// Starts a deadline that expires after `limit`.
    pub fn after(limit: Duration) -> Self {
        let test_name = thread::current().name().unwrap_or("a test").to_owned();
        let (cancel, cancelled) = mpsc::channel();
        thread::spawn(move || {
            if cancelled.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                // This writes to stderr directly, because the test runner would capture and hide `eprintln!`.
                let _ = writeln!(io::stderr(), "{test_name} did not end within {limit:?}");
                process::exit(TEST_FAILED);
            }
        });
        Self { _cancel: cancel }
    }
}

/// The test runs itself in a child process, where it drops one deadline in time and then outlasts another.
#[test]
fn only_a_test_that_outlasts_its_deadline_is_ended() {
    const IS_CHILD: &str = "WEIRGATE_DEADLINE_CHILD";
    const NAME: &str = "only_a_test_that_outlasts_its_deadline_is_ended";
    if std::env::var_os(IS_CHILD).is_some() {
        drop(Deadline::after(Duration::from_secs(1)));
        let _deadline = Deadline::after(Duration::from_secs(2));
        thread::sleep(USUAL_LIMIT);
        return;
    }
    let mut this_test = process::Command::new(std::env::current_exe().unwrap());
    let output = this_test.args([NAME, "--test-threads", "2"]).env(IS_CHILD, "1").output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), format!("{NAME} did not end within 2s\n"));
    assert_eq!(output.status.code(), Some(TEST_FAILED));
}
