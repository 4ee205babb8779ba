//! Reads and logs what a worker prints, in bounded memory however much that is.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::ChildStderr;
use tokio::task::JoinHandle;
use weirgate_api::text;

use crate::WORKER_LOG;

/// How long the pool waits for the last output of a worker that has ended. The wait needs a limit, because a child that
/// has left the worker's process group can keep the pipe open for ever.
pub const LAST_OUTPUT_WAIT: Duration = Duration::from_secs(1);

/// A longer line is logged in pieces of this size.
const LOG_LINE_BYTES: usize = 16 << 10;
/// An error message quotes this many of the last lines of a worker's standard error.
const QUOTED_LINES: usize = 3;
/// Each line that an error message quotes is cut to this length.
const QUOTE_BYTES: usize = 250;

/// Reads lines of bytes one at a time, into a buffer that it reuses.
pub struct LineReader<R> {
    input: BufReader<R>,
    line: Vec<u8>,
    /// Whether [`Self::advance`] has finished reading `line`. If it was cancelled instead, `line` has the first part of
    /// a line, which the next call must keep.
    is_line_complete: bool,
    max_line_bytes: usize,
}

impl<R: AsyncRead + Unpin> LineReader<R> {
    pub fn new(input: R, max_line_bytes: usize) -> Self {
        Self { input: BufReader::new(input), line: Vec::new(), is_line_complete: false, max_line_bytes }
    }

    /// Reads the next line, which [`Self::line`] then returns. Returns false at the end of the input.
    ///
    /// A line that is longer than the limit is read as several lines. This method is cancel-safe.
    pub async fn advance(&mut self) -> bool {
        if self.is_line_complete {
            self.is_line_complete = false;
            self.line.clear();
            // One huge line must not keep its memory for the rest of the worker's life.
            self.line.shrink_to(LOG_LINE_BYTES);
        }
        let room = (self.max_line_bytes - self.line.len()) as u64;
        // A read error is treated like the end of the input.
        let _ = (&mut self.input).take(room).read_until(b'\n', &mut self.line).await;
        self.is_line_complete = true;
        !self.line.is_empty()
    }

    /// Returns the line that was read last, without its newline or any other white space at its end.
    pub fn line(&self) -> &[u8] {
        self.line.trim_ascii_end()
    }

    /// Returns true if a whole further line is in the buffer, so that [`Self::advance`] would not have to wait.
    pub fn has_buffered_line(&self) -> bool {
        self.input.buffer().contains(&b'\n')
    }
}

/// Logs a line that a worker printed, with its control characters escaped, apart from tabs.
pub fn log(worker_number: usize, line: &[u8]) {
    for piece in line.chunks(LOG_LINE_BYTES) {
        tracing::info!(target: WORKER_LOG, "[worker {worker_number}] {}", text::printable(piece).replace("\\t", "\t"));
    }
}

/// Returns the start of `line` as trimmed text, short enough to be quoted in an error message.
pub fn quote(line: &[u8]) -> String {
    // Only the start is decoded, since the line may be huge. It is longer than the quote, to allow for the trimming.
    let start = &line[..line.len().min(2 * QUOTE_BYTES)];
    text::cut(String::from_utf8_lossy(start).trim(), QUOTE_BYTES).into()
}

/// Copies a worker's standard error to the log, and remembers the last lines for an error message.
pub struct StderrLogger {
    last_lines: Arc<Mutex<VecDeque<String>>>,
    task: JoinHandle<()>,
}

impl StderrLogger {
    /// Starts a Tokio task that logs `stderr` until it closes.
    pub fn start(stderr: ChildStderr, worker_number: usize) -> Self {
        let last_lines = Arc::new(Mutex::new(VecDeque::new()));
        let shared_last_lines = last_lines.clone();
        let mut reader = LineReader::new(stderr, LOG_LINE_BYTES);
        let task = weirgate_tasks::spawn("log a worker's errors", async move {
            while reader.advance().await {
                log(worker_number, reader.line());
                remember_line(&shared_last_lines, reader.line());
            }
        });
        Self { last_lines, task }
    }

    /// Waits for the end of the worker's standard error, and returns its last lines as text to append to a sentence.
    /// The text is empty if the worker printed nothing there.
    ///
    /// Call this only once, after the worker has died.
    pub async fn finish(&mut self) -> String {
        let _ = tokio::time::timeout(LAST_OUTPUT_WAIT, &mut self.task).await;
        self.task.abort();
        match self.last_lines.lock().make_contiguous() {
            [] => String::new(),
            lines => format!(" (it last said: {})", lines.join(" | ")),
        }
    }
}

/// Appends a quote of `line` unless the line is blank, and forgets the oldest line if there are then too many.
fn remember_line(last_lines: &Mutex<VecDeque<String>>, line: &[u8]) {
    let mut last_lines = last_lines.lock();
    let quoted = quote(line);
    if !quoted.is_empty() {
        last_lines.push_back(quoted);
    }
    if last_lines.len() > QUOTED_LINES {
        last_lines.pop_front();
    }
}
