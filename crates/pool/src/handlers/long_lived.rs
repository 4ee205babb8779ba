//! A worker that reads a request a line, and writes a reply a line.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, BytesMut};
use futures::future::OptionFuture;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, ChildStdout};
use tokio::time::{sleep, sleep_until};
use weirgate_api::{limits, text};

use super::protocol::{self, Heard};
use super::{End, Event, Line, Reply, Request};
use crate::lines::LAST_OUTPUT_WAIT;
use crate::lines::{self, Lines};
use crate::process::{Process, Program};
use crate::{Error, Settings, memory};

/// How long a worker has to exit once its input is closed.
const EXIT_WAIT: Duration = Duration::from_secs(5);
/// A line that quotes a reply is taken for a spoilt one, if the reply itself does not follow within this.
const QUOTATION_WAIT: Duration = Duration::from_secs(2);
const READ_WITHIN: Duration = Duration::from_secs(1);
/// Memory is measured after replies, and no more often than this.
const MEASURE_EVERY: Duration = Duration::from_millis(2);

pub struct Worker {
    settings: Arc<Settings>,
    line: Line,
    process: Process,
    input: Option<ChildStdin>,
    output: Lines<ChildStdout>,
    unwritten: BytesMut,
    written: u64,
    unanswered: VecDeque<Sent>,
    /// The last line that was not a reply, since the last that was.
    stray_line: Option<String>,
    /// For a worker on trial, when it must have begun to read its first line; and whether it had not.
    must_read_by: Option<tokio::time::Instant>,
    was_not_reading: bool,
    /// A line that ended in a reply to this id, which has had no other yet; and when it came.
    quoted: Option<(u64, tokio::time::Instant, String)>,
    /// The id of the last reply that was found at the end of other text.
    may_come_again: Option<u64>,
    /// `None` once it is known to be too large, or if there is no limit.
    measure_at: Option<Instant>,
}

struct Sent {
    id: u64,
    /// Where its line begins in the worker's input.
    position: u64,
    /// Its size, if it is a batch.
    batch: Option<usize>,
    is_printed: bool,
}

impl Worker {
    pub fn start(program: &Arc<Program>, settings: &Arc<Settings>, line: Line) -> Result<Self, Error> {
        let (process, input, output) = Process::start(program, line.index + 1, &[])?;
        Ok(Self {
            settings: settings.clone(),
            line,
            process,
            input: Some(input),
            output: Lines::new(output, limits::MESSAGE_BYTES),
            unwritten: BytesMut::new(),
            written: 0,
            unanswered: VecDeque::new(),
            stray_line: None,
            must_read_by: None,
            was_not_reading: false,
            quoted: None,
            may_come_again: None,
            measure_at: settings.max_memory.map(|_| Instant::now()),
        })
    }

    pub async fn live(mut self) {
        let broken = self.converse().await.err();
        let (unread, was_not_reading) = (self.unread_bytes(), self.was_not_reading);
        let read = self.unanswered.iter().take_while(|sent| sent.position + unread < self.written).last();
        // One that talks nonsense without reading must still cost an attempt, or it would never end.
        let last_read = read.or(self.unanswered.front().filter(|_| broken.is_some())).map_or(0, |sent| sent.id);
        let ending = self.process.end().await;
        let stray =
            self.stray_line.map(|line| format!("; it printed this, which is not a reply: {line}")).unwrap_or_default();
        let error = broken.unwrap_or_else(|| format!("the worker {}{stray}", ending.describe()));
        let end = End {
            last_read,
            ending: ending.describe(),
            error,
            last_words: ending.last_words + &stray,
            was_not_reading,
            open_request: None,
        };
        self.line.tell(Event::Ended(self.line.index, end));
    }

    fn unread_bytes(&self) -> u64 {
        self.input.as_ref().and_then(|input| rustix::io::ioctl_fionread(input).ok()).unwrap_or(0)
    }

    /// Ends when the worker has, or must be killed. The error is how it broke the protocol.
    async fn converse(&mut self) -> Result<(), String> {
        let (kill, mut can_write, mut is_alive, mut is_talking) = (self.line.kill.clone(), true, true, true);
        let mut killed = std::pin::pin!(kill.cancelled());
        let (mut last_moment, mut is_ending) = (std::pin::pin!(sleep(Duration::ZERO)), false);
        while is_alive || is_talking {
            let has_input = self.input.is_some();
            let writing = self.input.as_mut().filter(|_| can_write && !self.unwritten.is_empty());
            let quotation_over = self.quoted.as_ref().map(|(_, at, _)| sleep_until(*at + QUOTATION_WAIT));
            let time_left = tokio::select! {
                biased;
                () = &mut killed => break,
                () = &mut last_moment, if is_ending => break,
                Some(written) = OptionFuture::from(writing.map(|input| input.write(&self.unwritten))) => {
                    can_write = written.is_ok();
                    let len = written.unwrap_or(0);
                    self.unwritten.advance(len);
                    self.written += len as u64;
                    continue;
                }
                requests = self.line.requests.recv(), if has_input => match requests {
                    Some(requests) => {
                        self.queue(requests);
                        continue;
                    }
                    None => {
                        self.input = None;
                        EXIT_WAIT
                    }
                },
                // Its replies may still be in the pipe, which its children must not keep open.
                () = self.process.exited(), if is_alive => {
                    (is_alive, can_write) = (false, false);
                    self.process.kill();
                    LAST_OUTPUT_WAIT
                }
                has_line = self.output.advance(), if is_talking => match has_line {
                    true => {
                        self.listen().await?;
                        continue;
                    }
                    // Its output closes a moment before its exit status is set.
                    false => {
                        is_talking = false;
                        if has_input { LAST_OUTPUT_WAIT } else { EXIT_WAIT }
                    }
                },
                Some(()) = OptionFuture::from(self.must_read_by.map(sleep_until)) => {
                    self.must_read_by = None;
                    self.was_not_reading = self.unread_bytes() == self.written;
                    if self.was_not_reading { break } else { continue }
                }
                Some(()) = OptionFuture::from(quotation_over) => {
                    let line = self.quoted.take().map(|(.., line)| line).unwrap_or_default();
                    return Err(format!("the worker's reply {line} has other text before it; end each line of its log with a newline"));
                }
            };
            last_moment.as_mut().reset(tokio::time::Instant::now() + time_left);
            is_ending = true;
        }
        Ok(())
    }

    fn queue(&mut self, requests: Vec<Request>) {
        let (mut text, position) = (Vec::new(), self.written + self.unwritten.len() as u64);
        if self.line.is_on_trial && position == 0 {
            self.must_read_by = Some(tokio::time::Instant::now() + READ_WITHIN);
        }
        self.stray_line.take_if(|_| self.unanswered.is_empty());
        for request in requests {
            let (batch, is_printed) =
                (request.pipeline.batch.map(|_| request.records.len()), request.pipeline.output.is_none());
            self.unanswered.push_back(Sent {
                id: request.id,
                position: position + text.len() as u64,
                batch,
                is_printed,
            });
            protocol::write_request(&mut text, &request, self.settings.bytes);
        }
        self.unwritten.extend_from_slice(&text);
    }

    /// Takes the present line, and all that have come with it.
    async fn listen(&mut self) -> Result<(), String> {
        let mut replies = Vec::new();
        let result = loop {
            match self.hear() {
                Ok(reply) => replies.extend(reply),
                Err(cause) => {
                    break Err(format!(
                        "the worker's reply {} broke the protocol: {cause}",
                        lines::quote(self.output.line())
                    ));
                }
            }
            if !self.output.has_whole_line() || !self.output.advance().await {
                break Ok(());
            }
        };
        if !replies.is_empty() {
            self.measure();
            self.line.tell(Event::Replies(self.line.index, replies));
        }
        result
    }

    fn hear(&mut self) -> Result<Option<Reply>, String> {
        let line = self.output.line();
        let is_awaited = |id| self.unanswered.iter().any(|sent| sent.id == id);
        let Heard { id, verdict, output, retires, follows_text } = match protocol::parse(line, is_awaited) {
            Ok(protocol::Line::Ready) => {
                self.line.tell(Event::Ready(self.line.index));
                return Ok(None);
            }
            Ok(protocol::Line::Reply(heard))
                if !self.unanswered.is_empty() && self.may_come_again != Some(heard.id) =>
            {
                heard
            }
            Err(cause) if !self.unanswered.is_empty() => return Err(cause),
            other => {
                if let Ok(protocol::Line::Quotation(id)) = other {
                    self.quoted.get_or_insert((id, tokio::time::Instant::now(), lines::quote(line)));
                }
                lines::log(self.line.index + 1, line);
                self.stray_line = Some(lines::quote(line));
                return Ok(None);
            }
        };
        if follows_text {
            lines::log(self.line.index + 1, line);
            self.may_come_again = Some(id);
        }
        let place =
            self.unanswered.iter().position(|sent| sent.id == id).ok_or_else(|| match self.unanswered.len() {
                1 => format!("the record's id is {}", self.unanswered[0].id),
                _ => "no unanswered line has that id".into(),
            })?;
        let Sent { batch, is_printed, .. } = self.unanswered[place];
        let outputs =
            output.map(|output| protocol::outputs(&output, batch, is_printed)).transpose()?.unwrap_or_default();
        self.unanswered.remove(place);
        self.quoted.take_if(|(quoted, ..)| *quoted == id);
        self.stray_line = None;
        Ok(Some(Reply { id, verdict, outputs, retires }))
    }

    fn measure(&mut self) {
        let (Some(limit), Some(due), Some(process)) = (self.settings.max_memory, self.measure_at, self.process.id())
        else {
            return;
        };
        let started = Instant::now();
        if started < due {
            return;
        }
        let bytes = memory::of_tree(process);
        // A worker with many threads or children takes longer to measure.
        self.measure_at = (bytes <= limit).then(|| started + MEASURE_EVERY.max(20 * started.elapsed()));
        if bytes > limit {
            tracing::info!("worker {} has grown to {}, and is replaced", self.line.index + 1, text::size(bytes));
            self.line.tell(Event::Outgrown(self.line.index));
        }
    }
}
