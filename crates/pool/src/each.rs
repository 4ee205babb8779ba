//! Runs the command once for each record.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use weirgate_api::text;
use weirgate_client::internal::Job;
use weirgate_client::{Record, Verdict};

use crate::process::{LAST_OUTPUT_WAIT, Process};
use crate::{Cut, Error, Pool, output};

/// EX_DATAERR of sysexits.h.
const REJECT_STATUS: i32 = 65;
/// Output is kept until the command ends, so that two commands' outputs never mix.
const OUTPUT_BYTES: usize = 16 << 20;
/// Linux allows 128 KiB in a variable.
const KEY_BYTES: usize = 64 << 10;

pub async fn work(pool: &Pool, number: usize) -> Result<(), Error> {
    while let Some(mut job) = pool.reader.next_job(false).await {
        while let Some(record) = job.start_next() {
            let Some(verdict) = run(pool, number, &job, &record).await? else { break };
            pool.settle(&mut job, &record, verdict);
        }
    }
    Ok(())
}

fn environment(pool: &Pool, record: &Record) -> [(&'static str, Option<OsString>); 8] {
    let text = |value: &dyn ToString| Some(value.to_string().into());
    let key = record.key().filter(|key| key.len() <= KEY_BYTES);
    [
        ("WEIRGATE_STREAM", text(&record.stream())),
        ("WEIRGATE_GROUP", text(&pool.settings.group)),
        ("WEIRGATE_PARTITION", text(&record.partition())),
        ("WEIRGATE_OFFSET", text(&record.offset())),
        ("WEIRGATE_ATTEMPT", text(&record.attempt())),
        // A variable cannot hold a zero byte.
        ("WEIRGATE_KEY", key.filter(|key| !key.contains(&0)).map(|key| OsStr::from_bytes(key).into())),
        ("WEIRGATE_KEY_BASE64", key.map(|key| BASE64_STANDARD.encode(key).into())),
        ("WEIRGATE_NULL", record.value().is_none().then(|| "1".into())),
    ]
}

/// `None` if the record is to be given back.
async fn run(pool: &Pool, number: usize, job: &Job, record: &Record) -> Result<Option<Verdict>, Error> {
    let (mut process, mut input, output) = Process::start(pool, number, &environment(pool, record))?;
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
    let cut = tokio::select! {
        () = talk => None,
        cut = pool.cut_short(job) => Some(cut),
    };
    let ending = process.end().await;
    let _ = tokio::time::timeout(LAST_OUTPUT_WAIT, output.read_to_end(&mut printed)).await;

    let failure = format!("the command {}", ending.describe());
    let verdict = match (cut, ending.status.and_then(|status| status.code())) {
        (Some(Cut::Withdrawn), _) => return Ok(None),
        (Some(Cut::TimedOut), _) => pool.timed_out(&ending.last_words),
        _ if printed.len() > OUTPUT_BYTES => {
            return Ok(Some(Verdict::crash(format_args!(
                "the command printed over {}; have it write to a file",
                text::size(OUTPUT_BYTES as u64)
            ))));
        }
        (_, Some(0)) => return print(printed).await.map(|()| Some(Verdict::ack())),
        (_, Some(REJECT_STATUS)) => Verdict::reject(failure),
        (_, Some(_)) => Verdict::retry(failure),
        (_, None) => Verdict::crash(failure),
    };
    // A failed attempt's output is no result.
    printed.split(|byte| *byte == b'\n').for_each(|line| output::log(number, line));
    Ok(Some(verdict))
}

async fn print(printed: Vec<u8>) -> Result<(), Error> {
    if printed.is_empty() {
        return Ok(());
    }
    let write = move || {
        let mut out = std::io::stdout().lock();
        out.write_all(&printed).and_then(|()| out.flush())
    };
    tokio::task::spawn_blocking(write).await.unwrap_or_else(|error| Err(error.into())).map_err(Error::Output)
}
