//! Runs the command once for each record.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::sync::CancellationToken;
use weirgate_api::text;
use weirgate_client::{Record, Verdict};

use super::{Request, Unanswered};
use crate::lines;
use crate::lines::LAST_OUTPUT_WAIT;
use crate::process::{Process, Program};

/// EX_DATAERR of sysexits.h.
const REJECT_STATUS: i32 = 65;
/// Output is kept until the command ends, so that two commands' outputs never mix.
const OUTPUT_BYTES: usize = 16 << 20;
/// Linux allows 128 KiB in a variable.
const KEY_BYTES: usize = 64 << 10;

fn environment(group: &str, record: &Record) -> [(&'static str, Option<OsString>); 9] {
    let text = |value: &dyn ToString| Some(value.to_string().into());
    let key = record.key();
    [
        ("WEIRGATE_STREAM", text(&record.stream())),
        ("WEIRGATE_GROUP", text(&group)),
        ("WEIRGATE_PARTITION", text(&record.partition())),
        ("WEIRGATE_OFFSET", text(&record.offset())),
        ("WEIRGATE_ATTEMPT", text(&record.attempt())),
        // A variable cannot hold a zero byte.
        ("WEIRGATE_KEY", key.filter(|key| !key.contains(&0)).map(|key| OsStr::from_bytes(key).into())),
        ("WEIRGATE_KEY_BASE64", key.map(|key| BASE64_STANDARD.encode(key).into())),
        ("WEIRGATE_REDRIVEN", record.is_redriven().then(|| "1".into())),
        ("WEIRGATE_NULL", record.value().is_none().then(|| "1".into())),
    ]
}

pub async fn run(
    program: Arc<Program>,
    number: usize,
    request: Request,
    kill: CancellationToken,
) -> Result<(Verdict, Bytes), Unanswered> {
    let record = &request.records[0];
    if let Some(key) = record.key().filter(|key| key.len() > KEY_BYTES) {
        let [size, limit] = [key.len(), KEY_BYTES].map(|bytes| text::size(bytes as u64));
        let error =
            format!("its key has {size}, and a variable takes only {limit}; use a long-lived worker, without --each");
        return Ok((Verdict::retry(error), Bytes::new()));
    }
    let started = Process::start(&program, number, &environment(&request.pipeline.group, record));
    let (mut process, mut input, output) = started.map_err(Unanswered::Failed)?;
    let (mut output, mut printed) = (output.take(OUTPUT_BYTES as u64 + 1), Vec::new());
    let talk = async {
        // A command need not read its input.
        let feed = async move { _ = input.write_all(record.value().unwrap_or_default()).await };
        let mut feed = std::pin::pin!(futures::FutureExt::fuse(feed));
        loop {
            tokio::select! {
                () = &mut feed => {}
                Ok(1..) = output.read_buf(&mut printed) => if printed.len() > OUTPUT_BYTES { break },
                () = process.exited() => break,
            }
        }
    };
    let was_killed = kill.run_until_cancelled(talk).await.is_none();
    let ending = process.end().await;
    let _ = tokio::time::timeout(LAST_OUTPUT_WAIT, output.read_to_end(&mut printed)).await;
    if printed.len() > OUTPUT_BYTES {
        let limit = text::size(OUTPUT_BYTES as u64);
        return Ok((
            Verdict::crash(format_args!("the command printed over {limit}; have it write to a file")),
            Bytes::new(),
        ));
    }
    let failure = format!("the command {}", ending.describe());
    let verdict = match ending.status.and_then(|status| status.code()) {
        _ if was_killed => Err(Unanswered::Killed { last_words: ending.last_words }),
        Some(0) => return Ok((Verdict::ack(), printed.into())),
        Some(REJECT_STATUS) => Ok(Verdict::reject(failure)),
        Some(_) => Ok(Verdict::retry(failure)),
        None => Ok(Verdict::crash(failure)),
    };
    // A failed attempt's output is no result.
    printed.split(|byte| *byte == b'\n').for_each(|line| lines::log(number, line));
    Ok((verdict?, Bytes::new()))
}
