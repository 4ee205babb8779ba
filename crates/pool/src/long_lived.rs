//! A worker that reads a record a line and writes a reply a line, and is replaced when it dies.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, ChildStdout};
use tokio::time::{sleep, timeout};
use weirgate_api::limits;
use weirgate_client::internal::Job;
use weirgate_client::{Record, Verdict};

use crate::output::{self, Lines};
use crate::process::{Ending, LAST_OUTPUT_WAIT, Process};
use crate::protocol::{self, Line};
use crate::{Cut, Error, Pool};

/// If no worker has ever read a record, this many deaths in a row mean that the command is wrong.
const FALSE_STARTS: u32 = 3;
const FIRST_REPLY_WARNING: Duration = Duration::from_secs(3);
/// How long a worker has to exit once its input is closed.
const EXIT_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Shared {
    last_id: AtomicU64,
    any_has_read: AtomicBool,
    /// Set by the first reply, or by the warning that there has been none.
    needs_no_warning: AtomicBool,
}

struct Worker<'a> {
    pool: &'a Pool,
    number: usize,
    process: Process<'a>,
    input: ChildStdin,
    output: Lines<ChildStdout>,
    has_replied: bool,
    /// The last line that was not a reply to the present record.
    stray_line: Option<String>,
}

enum Answer {
    Reply { verdict: Verdict, retires: bool },
    Broken(String),
    Died { had_read: bool },
    Cut(Cut),
}

/// Why a worker is no more.
enum Exit {
    PoolStopped,
    Replace { has_replied: bool },
    DiedUnused(Ending),
}

pub async fn work(pool: &Pool, number: usize) -> Result<(), Error> {
    let mut deaths = 0;
    loop {
        let (process, input, output) = Process::start(pool, number, &[])?;
        let output = Lines::new(output, limits::MESSAGE_BYTES);
        match (Worker { pool, number, process, input, output, has_replied: false, stray_line: None }).live().await {
            Exit::PoolStopped => return Ok(()),
            Exit::Replace { has_replied: true } => deaths = 0,
            Exit::DiedUnused(ending) if deaths + 1 >= FALSE_STARTS && !pool.long_lived.any_has_read.load(Relaxed) => {
                return Err(Error::NeverReads { ending: ending.describe() });
            }
            Exit::Replace { .. } | Exit::DiedUnused(_) => deaths += 1,
        }
        let pause = Duration::from_millis(if deaths == 0 { 0 } else { 10 << deaths.min(8) });
        tokio::select! {
            biased;
            () = pool.reader.stopping() => return Ok(()),
            () = sleep(pause) => {}
        }
    }
}

impl Worker<'_> {
    async fn live(mut self) -> Exit {
        loop {
            let job = tokio::select! {
                biased;
                () = self.process.exited() => return self.died_idle().await,
                Some(line) = self.output.next() => {
                    output::log(self.number, line);
                    continue;
                }
                job = self.pool.reader.next_job(false) => job,
            };
            let Some(mut job) = job else {
                self.retire().await;
                return Exit::PoolStopped;
            };
            while let Some(record) = job.start_next() {
                match self.ask(&job, &record).await {
                    Answer::Reply { verdict, retires } => {
                        self.pool.settle(&mut job, &record, verdict);
                        if retires {
                            drop(job);
                            self.retire().await;
                            return Exit::Replace { has_replied: true };
                        }
                    }
                    answer => return self.put_down(answer, &mut job, &record).await,
                }
            }
        }
    }

    async fn ask(&mut self, job: &Job, record: &Record) -> Answer {
        let (pool, shared) = (self.pool, &self.pool.long_lived);
        let (id, mut request) = (shared.last_id.fetch_add(1, Relaxed) + 1, Vec::new());
        protocol::write_request(&mut request, id, &pool.settings.group, record, pool.settings.bytes);
        let (mut sent, mut can_send, mut is_alive) = (0, true, true);
        let mut cut = std::pin::pin!(pool.cut_short(job));
        let mut warning = std::pin::pin!(sleep(FIRST_REPLY_WARNING));
        self.stray_line = None;
        loop {
            tokio::select! {
                biased;
                written = self.input.write(&request[sent..]), if can_send && sent < request.len() => match written {
                    Ok(len) => sent += len,
                    Err(_) => can_send = false,
                },
                cut = &mut cut => return Answer::Cut(cut),
                line = self.output.next() => match line.map(|line| (protocol::parse(line), line)) {
                    None => break,
                    Some((Line::Log, line)) => {
                        output::log(self.number, line);
                        self.stray_line = Some(output::quote(line));
                    }
                    Some((Line::Reply { id: answered, verdict, retires }, _)) if answered == id => {
                        self.has_replied = true;
                        shared.any_has_read.store(true, Relaxed);
                        shared.needs_no_warning.store(true, Relaxed);
                        // One that answers before it has read everything would take the rest for a record.
                        return Answer::Reply { verdict, retires: retires || sent < request.len() };
                    }
                    Some((Line::Reply { .. }, line)) => return broken(line, &format!("the record's id is {id}")),
                    Some((Line::Broken(cause), line)) => return broken(line, &cause),
                },
                // Its reply may still be in the pipe, which its children must not keep open.
                () = self.process.exited(), if is_alive => {
                    is_alive = false;
                    self.process.kill();
                }
                () = async { sleep(LAST_OUTPUT_WAIT).await }, if !is_alive => break,
                () = &mut warning, if !shared.needs_no_warning.load(Relaxed) => warn_of_buffering(shared),
            }
        }
        let unread = rustix::io::ioctl_fionread(&self.input).unwrap_or(0);
        Answer::Died { had_read: unread < sent as u64 }
    }

    /// The worker is dead before its record is settled, or given back by dropping the job.
    async fn put_down(mut self, answer: Answer, job: &mut Job, record: &Record) -> Exit {
        if matches!(answer, Answer::Died { .. }) {
            // Its output closes a moment before its exit status is set.
            let _ = timeout(LAST_OUTPUT_WAIT, self.process.exited()).await;
        }
        if matches!(answer, Answer::Died { had_read: false }) {
            return self.died_idle().await;
        }
        self.pool.long_lived.any_has_read.store(true, Relaxed);
        let ending = self.process.end().await;
        let stray =
            self.stray_line.map(|line| format!("; it printed this, which is not a reply: {line}")).unwrap_or_default();
        let verdict = match answer {
            Answer::Broken(error) => Some(Verdict::crash(error)),
            Answer::Died { .. } => Some(Verdict::crash(format_args!("the worker {}{stray}", ending.describe()))),
            Answer::Cut(Cut::TimedOut) => Some(self.pool.timed_out(&(ending.last_words + &stray))),
            Answer::Cut(Cut::Withdrawn) | Answer::Reply { .. } => None,
        };
        verdict.into_iter().for_each(|verdict| self.pool.settle(job, record, verdict));
        Exit::Replace { has_replied: self.has_replied }
    }

    async fn died_idle(mut self) -> Exit {
        self.process.kill();
        let _ = timeout(LAST_OUTPUT_WAIT, log_the_rest(&mut self.output, self.number)).await;
        let ending = self.process.end().await;
        if self.pool.long_lived.any_has_read.load(Relaxed) {
            tracing::warn!("worker {} {} between records, and is replaced", self.number, ending.describe());
        }
        if self.has_replied { Exit::Replace { has_replied: true } } else { Exit::DiedUnused(ending) }
    }

    async fn retire(self) {
        let Self { pool, number, mut process, input, mut output, .. } = self;
        drop(input);
        let exiting = async {
            let _ = pool.abort.run_until_cancelled(timeout(EXIT_WAIT, process.exited())).await;
            process.end().await
        };
        tokio::join!(exiting, timeout(EXIT_WAIT + LAST_OUTPUT_WAIT, log_the_rest(&mut output, number))).1.unwrap_or(());
    }
}

async fn log_the_rest(lines: &mut Lines<ChildStdout>, worker: usize) {
    while let Some(line) = lines.next().await {
        output::log(worker, line);
    }
}

fn broken(line: &[u8], cause: &str) -> Answer {
    Answer::Broken(format!("the worker's reply {} broke the protocol: {cause}", output::quote(line)))
}

fn warn_of_buffering(shared: &Shared) {
    if !shared.needs_no_warning.swap(true, Relaxed) {
        tracing::warn!(
            "no worker has replied yet. Unless records take this long, its output may be buffered: flush after each reply, \
             which must be one line (Python: flush=True; jq: -c --unbuffered). For a command that reads one value and exits, add --each"
        );
    }
}
