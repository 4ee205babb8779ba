//! Runs the command once for each record, as `--each` asks.
//!
//! The command gets the record's value on its standard input, and the record's other fields in environment variables.
//! Its exit status is the verdict.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::pin::pin;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Take};
use tokio::process::{ChildStdin, ChildStdout};
use tokio_util::sync::CancellationToken;
use weirgate_api::text;
use weirgate_client::{Record, Verdict};

use super::{Answer, Request, Unanswered};
use crate::lines::{self, LAST_OUTPUT_WAIT};
use crate::process::{Process, Program};

/// The exit status that rejects a record. It is `EX_DATAERR` in sysexits.h.
const REJECT_STATUS: i32 = 65;
/// A command that prints more than this fails. Its output is kept in memory until it ends, so that the outputs of two
/// commands never mix.
const MAX_OUTPUT_BYTES: usize = 16 << 20;
/// A record with a longer key fails. Linux allows 128 KiB in an environment variable, and the key is passed in base64.
const MAX_KEY_BYTES: usize = 64 << 10;

/// Runs the command on the request's only record, and kills the command if `kill` is cancelled.
pub(super) async fn run(
    program: Arc<Program>,
    worker_number: usize,
    request: Request,
    kill: CancellationToken,
) -> Result<Answer, Unanswered> {
    let record = &request.records[0];
    let key_bytes = record.key().map_or(0, <[u8]>::len);
    if key_bytes > MAX_KEY_BYTES {
        return Ok(Answer::without_output(key_too_long(key_bytes)));
    }
    let started = Process::start(&program, worker_number, &environment(&request.pipeline.group, record));
    let (mut process, stdin, stdout) = started.map_err(Unanswered::Failed)?;
    // One byte more than the limit is read, to show that the limit was passed.
    let mut stdout = stdout.take(MAX_OUTPUT_BYTES as u64 + 1);
    let mut printed = Vec::new();
    let value = record.value().unwrap_or_default();
    let running = feed_and_read(&mut process, stdin, value, &mut stdout, &mut printed);
    let was_killed = kill.run_until_cancelled(running).await.is_none();
    let exit = process.end().await;
    // The end of the output may still be in the pipe.
    let _ = tokio::time::timeout(LAST_OUTPUT_WAIT, stdout.read_to_end(&mut printed)).await;

    if printed.len() > MAX_OUTPUT_BYTES {
        return Ok(Answer::without_output(output_too_long()));
    }
    let exit_code = exit.status.and_then(|status| status.code());
    if !was_killed && exit_code == Some(0) {
        return Ok(Answer::ack_with_value(printed.into()));
    }
    // What a failed attempt printed is not a result, so it goes to the log.
    for line in printed.split(|byte| *byte == b'\n') {
        lines::log(worker_number, line);
    }
    if was_killed {
        return Err(Unanswered::Killed { last_output: exit.last_output });
    }
    let error = format!("the command {}", exit.describe());
    let verdict = match exit_code {
        Some(REJECT_STATUS) => Verdict::reject(error),
        Some(_) => Verdict::retry(error),
        None => Verdict::crash(error),
    };
    Ok(Answer::without_output(verdict))
}

/// Writes `value` to the command while it reads the command's output into `printed`. Returns when the command has
/// exited or has printed too much.
async fn feed_and_read(
    process: &mut Process,
    mut stdin: ChildStdin,
    value: &[u8],
    stdout: &mut Take<ChildStdout>,
    printed: &mut Vec<u8>,
) {
    // This future owns `stdin`, so the pipe closes as soon as the value is written.
    let feed = async move {
        // A command need not read its input, so a failed write is no error.
        let _ = stdin.write_all(value).await;
    };
    let mut feed = pin!(feed.fuse());
    loop {
        tokio::select! {
            () = &mut feed => {}
            Ok(1..) = stdout.read_buf(&mut *printed) => {
                if printed.len() > MAX_OUTPUT_BYTES {
                    break;
                }
            }
            () = process.exited() => break,
        }
    }
}

/// Returns the environment variables that describe `record`. A variable whose value is `None` must be unset.
fn environment(group: &str, record: &Record) -> [(&'static str, Option<OsString>); 9] {
    let text = |value: &dyn ToString| Some(value.to_string().into());
    let key = record.key();
    [
        ("WEIRGATE_STREAM", text(&record.stream())),
        ("WEIRGATE_GROUP", text(&group)),
        ("WEIRGATE_PARTITION", text(&record.partition())),
        ("WEIRGATE_OFFSET", text(&record.offset())),
        ("WEIRGATE_ATTEMPT", text(&record.attempt())),
        // A variable cannot hold a zero byte, so a key that has one is passed only in base64.
        ("WEIRGATE_KEY", key.filter(|key| !key.contains(&0)).map(|key| OsStr::from_bytes(key).into())),
        ("WEIRGATE_KEY_BASE64", key.map(|key| BASE64_STANDARD.encode(key).into())),
        ("WEIRGATE_REDRIVEN", record.is_redriven().then(|| "1".into())),
        ("WEIRGATE_NULL", record.value().is_none().then(|| "1".into())),
    ]
}

fn key_too_long(key_bytes: usize) -> Verdict {
    let size = text::size(key_bytes as u64);
    let limit = text::size(MAX_KEY_BYTES as u64);
    Verdict::retry(format_args!(
        "its key has {size}, and a variable takes only {limit}; use a long-lived worker, without --each"
    ))
}

fn output_too_long() -> Verdict {
    let limit = text::size(MAX_OUTPUT_BYTES as u64);
    Verdict::crash(format_args!("the command printed over {limit}; have it write to a file"))
}
