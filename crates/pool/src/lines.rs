//! Reads what a worker prints, however much that is.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::ChildStderr;
use tokio::task::JoinHandle;
use weirgate_api::text;

use crate::WORKER_LOG;

/// A process that has left the group can keep a pipe open for ever, so the wait for its end is limited.
pub const LAST_OUTPUT_WAIT: Duration = Duration::from_secs(1);

const LOG_LINE_BYTES: usize = 16 << 10;
/// An error quotes this many last lines, each cut to this length.
const LAST_LINES: usize = 3;
pub const QUOTE_BYTES: usize = 250;

pub struct Lines<R> {
    input: BufReader<R>,
    line: Vec<u8>,
    was_given: bool,
    max_bytes: usize,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(input: R, max_bytes: usize) -> Self {
        Self { input: BufReader::new(input), line: Vec::new(), was_given: false, max_bytes }
    }

    /// Moves on to the next line; false at the end. One that is too long comes in pieces. Safe to cancel.
    pub async fn advance(&mut self) -> bool {
        if std::mem::take(&mut self.was_given) {
            self.line.clear();
            self.line.shrink_to(LOG_LINE_BYTES);
        }
        let room = (self.max_bytes - self.line.len()) as u64;
        let _ = (&mut self.input).take(room).read_until(b'\n', &mut self.line).await;
        self.was_given = true;
        !self.line.is_empty()
    }

    pub fn line(&self) -> &[u8] {
        self.line.trim_ascii_end()
    }

    /// Whether [`Self::advance`] would not wait.
    pub fn has_whole_line(&self) -> bool {
        self.input.buffer().contains(&b'\n')
    }
}

pub fn log(worker: usize, line: &[u8]) {
    for piece in line.chunks(LOG_LINE_BYTES) {
        tracing::info!(target: WORKER_LOG, "[worker {worker}] {}", text::printable(piece).replace("\\t", "\t"));
    }
}

pub fn quote(line: &[u8]) -> String {
    text::cut(String::from_utf8_lossy(&line[..line.len().min(2 * QUOTE_BYTES)]).trim(), QUOTE_BYTES).into()
}

/// Passes a worker's standard error on to the log, and remembers its end.
pub struct ErrorLog {
    last_lines: Arc<Mutex<VecDeque<String>>>,
    task: JoinHandle<()>,
}

impl ErrorLog {
    pub fn forward(errors: ChildStderr, worker: usize) -> Self {
        let last_lines = Arc::new(Mutex::new(VecDeque::new()));
        let (mut lines, remembered) = (Lines::new(errors, LOG_LINE_BYTES), last_lines.clone());
        let task = weirgate_tasks::spawn("log a worker's errors", async move {
            while lines.advance().await {
                let line = lines.line();
                log(worker, line);
                let mut remembered = remembered.lock();
                remembered.extend(Some(quote(line)).filter(|line| !line.is_empty()));
                if remembered.len() > LAST_LINES {
                    remembered.pop_front();
                }
            }
        });
        Self { last_lines, task }
    }

    /// Call it once, when the worker is dead.
    pub async fn last_words(&mut self) -> String {
        let _ = tokio::time::timeout(LAST_OUTPUT_WAIT, &mut self.task).await;
        self.task.abort();
        match self.last_lines.lock().make_contiguous() {
            [] => String::new(),
            lines => format!(" (it last said: {})", lines.join(" | ")),
        }
    }
}
