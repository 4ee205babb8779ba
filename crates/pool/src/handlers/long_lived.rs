//! Talks to a long-lived worker: a process that reads one request from each line of its standard input, and prints one
//! line in reply to each. `protocol` has the format of those lines.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, BytesMut};
use futures::future::OptionFuture;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, ChildStdout};
use tokio::time::{sleep, sleep_until};
use weirgate_api::{limits, text};

use super::protocol::{self, Destination, OutputJson, ParsedReply, WorkerLine};
use super::{Reply, Request, SchedulerLink, WorkerEnd, WorkerEvent};
use crate::lines::{self, LAST_OUTPUT_WAIT, LineReader};
use crate::process::{Process, Program};
use crate::{Error, Settings, memory};

/// A worker has this long to exit once its standard input is closed.
const EXIT_WAIT: Duration = Duration::from_secs(5);
/// After a line that quotes a reply, the reply itself must follow within this time. Otherwise the quotation is taken to
/// have been the real reply, spoilt by the text before it.
const QUOTATION_WAIT: Duration = Duration::from_secs(2);
/// A trial worker must begin to read its first request within this time.
const TRIAL_READ_WAIT: Duration = Duration::from_secs(1);
/// A worker's memory is measured after its replies, but no more often than this.
const MIN_MEASURE_INTERVAL: Duration = Duration::from_millis(2);
/// The interval between measurements is also at least this many times as long as the last one took. That limits their
/// cost for a worker that has many threads or children.
const MEASURE_INTERVAL_FACTOR: u32 = 20;

/// One long-lived worker's process, with the state of the conversation with it.
pub struct LongLivedWorker {
    settings: Arc<Settings>,
    link: SchedulerLink,
    process: Process,
    /// The worker's standard input, or `None` once that has been closed to tell the worker to exit.
    stdin: Option<ChildStdin>,
    stdout: LineReader<ChildStdout>,
    /// The bytes of requests that have not yet been written to `stdin`.
    unwritten: BytesMut,
    /// The number of bytes that have ever been written to `stdin`.
    written_bytes: u64,
    /// The requests that have no reply yet, oldest first.
    unanswered: VecDeque<UnansweredRequest>,
    /// A quote of the last line that was not a reply, if there has been one since the last reply. It may have been
    /// meant as a reply, so it goes into the error if the worker dies or times out.
    stray_line: Option<String>,
    /// The time by which a trial worker must have begun to read its first request.
    must_read_by: Option<tokio::time::Instant>,
    /// Whether the worker had read nothing when `must_read_by` came.
    was_not_reading: bool,
    /// The first quotation of a reply that the reply itself has not yet followed.
    quotation: Option<Quotation>,
    /// The id of the last reply that was found at the end of other text. That line may only have been the worker's log,
    /// so a second reply with this id is ignored, and does not break the protocol.
    may_repeat_id: Option<u64>,
    /// The earliest time for the next measurement of memory. It is `None` if there is no limit on memory, and once the
    /// worker has been found to be over the limit.
    measure_at: Option<Instant>,
}

/// What must be remembered of a request until its reply comes.
struct UnansweredRequest {
    id: u64,
    /// The number of bytes that come before the request's line in the worker's input.
    input_position: u64,
    /// The number of records if the request is a batch, and otherwise `None`.
    batch_len: Option<usize>,
    destination: Destination,
}

/// A line that has words and then a reply, such as `about to say {"ack":7}`.
struct Quotation {
    request_id: u64,
    seen_at: tokio::time::Instant,
    /// The start of the line, for an error message.
    line: String,
}

impl LongLivedWorker {
    /// Starts the worker's process. It is sent nothing until [`Self::run`] is called.
    pub fn start(program: &Arc<Program>, settings: &Arc<Settings>, link: SchedulerLink) -> Result<Self, Error> {
        let (process, stdin, stdout) = Process::start(program, link.worker_number(), &[])?;
        Ok(Self {
            settings: settings.clone(),
            link,
            process,
            stdin: Some(stdin),
            stdout: LineReader::new(stdout, limits::MESSAGE_BYTES),
            unwritten: BytesMut::new(),
            written_bytes: 0,
            unanswered: VecDeque::new(),
            stray_line: None,
            must_read_by: None,
            was_not_reading: false,
            quotation: None,
            may_repeat_id: None,
            measure_at: settings.max_memory.is_some().then(Instant::now),
        })
    }

    /// Serves requests until the worker ends, kills whatever is left of it, and then reports the end to the scheduler.
    pub async fn run(mut self) {
        let protocol_error = self.converse().await.err();
        let mut last_read_id = self.last_read_id();
        if last_read_id.is_none() && protocol_error.is_some() {
            // A worker that breaks the protocol without reading must still use up an attempt of its first record, or
            // that record would be tried for ever.
            last_read_id = self.unanswered.front().map(|request| request.id);
        }
        let exit = self.process.end().await;
        let ending = exit.describe();
        let stray_line = match &self.stray_line {
            Some(line) => format!("; it printed this, which is not a reply: {line}"),
            None => String::new(),
        };
        let record_error = protocol_error.unwrap_or_else(|| format!("the worker {ending}{stray_line}"));
        let end = WorkerEnd {
            last_read_id: last_read_id.unwrap_or(0),
            ending,
            record_error,
            last_output: exit.last_output + &stray_line,
            was_not_reading: self.was_not_reading,
            open_request: None,
        };
        self.link.send(WorkerEvent::Ended { slot: self.link.slot, end });
    }

    /// Returns the id of the last unanswered request of which the worker has read at least one byte.
    fn last_read_id(&self) -> Option<u64> {
        let unread_bytes = self.unread_bytes();
        let was_read = |request: &&UnansweredRequest| request.input_position + unread_bytes < self.written_bytes;
        self.unanswered.iter().take_while(was_read).last().map(|request| request.id)
    }

    /// Returns the number of bytes that have been written to the worker and are still in the pipe.
    fn unread_bytes(&self) -> u64 {
        self.stdin.as_ref().and_then(|stdin| rustix::io::ioctl_fionread(stdin).ok()).unwrap_or(0)
    }

    /// Writes requests and reads replies, until the worker has exited and closed its output, or must be killed.
    ///
    /// An error says how the worker broke the protocol.
    async fn converse(&mut self) -> Result<(), String> {
        let kill = self.link.kill.clone();
        let mut killed = pin!(kill.cancelled());
        let mut can_write = true;
        let mut is_alive = true;
        let mut is_stdout_open = true;
        // Once the worker has begun to end in any way, it has until `end_deadline` to finish doing so.
        let mut is_ending = false;
        let mut end_deadline = pin!(sleep(Duration::ZERO));
        while is_alive || is_stdout_open {
            let is_stdin_open = self.stdin.is_some();
            let should_write = can_write && !self.unwritten.is_empty();
            let stdin_to_write = if should_write { self.stdin.as_mut() } else { None };
            let quotation_expired =
                self.quotation.as_ref().map(|quotation| sleep_until(quotation.seen_at + QUOTATION_WAIT));
            // A branch that takes the worker a step towards its end yields the time that it has for the remaining
            // steps. Every other branch continues or leaves the loop.
            let time_to_end = tokio::select! {
                biased;
                () = &mut killed => break,
                () = &mut end_deadline, if is_ending => break,
                Some(written) = OptionFuture::from(stdin_to_write.map(|stdin| stdin.write(&self.unwritten))) => {
                    match written {
                        Ok(bytes) => self.note_written(bytes),
                        Err(_) => can_write = false,
                    }
                    continue;
                }
                requests = self.link.requests.recv(), if is_stdin_open => {
                    if let Some(requests) = requests {
                        self.queue_requests(requests);
                        continue;
                    }
                    // The scheduler wants the worker to exit, and closing its input tells it so.
                    self.stdin = None;
                    EXIT_WAIT
                }
                () = self.process.exited(), if is_alive => {
                    is_alive = false;
                    can_write = false;
                    // Replies may still be in the pipe. Killing the worker's children stops them from keeping it open.
                    self.process.kill();
                    LAST_OUTPUT_WAIT
                }
                has_line = self.stdout.advance(), if is_stdout_open => {
                    if has_line {
                        self.handle_available_lines().await?;
                        continue;
                    }
                    // A worker's output closes a moment before its exit status is set, so it is not killed at once.
                    is_stdout_open = false;
                    if is_stdin_open { LAST_OUTPUT_WAIT } else { EXIT_WAIT }
                }
                Some(()) = OptionFuture::from(self.must_read_by.map(sleep_until)) => {
                    self.must_read_by = None;
                    self.was_not_reading = self.unread_bytes() == self.written_bytes;
                    if self.was_not_reading {
                        break;
                    }
                    continue;
                }
                Some(()) = OptionFuture::from(quotation_expired) => {
                    let line = self.quotation.take().map(|quotation| quotation.line).unwrap_or_default();
                    return Err(format!(
                        "the worker's reply {line} has other text before it; end each line of its log with a newline"
                    ));
                }
            };
            end_deadline.as_mut().reset(tokio::time::Instant::now() + time_to_end);
            is_ending = true;
        }
        Ok(())
    }

    /// Records that the first `bytes` of `unwritten` have gone into the pipe.
    fn note_written(&mut self, bytes: usize) {
        self.unwritten.advance(bytes);
        self.written_bytes += bytes as u64;
    }

    /// Appends the requests' lines to `unwritten`, and remembers each request until it is answered.
    fn queue_requests(&mut self, requests: Vec<Request>) {
        let earlier_bytes = self.written_bytes + self.unwritten.len() as u64;
        if self.link.is_on_trial && earlier_bytes == 0 {
            self.must_read_by = Some(tokio::time::Instant::now() + TRIAL_READ_WAIT);
        }
        if self.unanswered.is_empty() {
            // A line that the worker printed while it had no request cannot have been meant as a reply.
            self.stray_line = None;
        }
        let mut encoded = Vec::<u8>::new();
        for request in requests {
            let is_batch = request.pipeline.batch.is_some();
            self.unanswered.push_back(UnansweredRequest {
                id: request.id,
                input_position: earlier_bytes + encoded.len() as u64,
                batch_len: is_batch.then_some(request.records.len()),
                destination: if request.pipeline.output.is_some() { Destination::Stream } else { Destination::Stdout },
            });
            protocol::write_request(&mut encoded, &request, self.settings.bytes);
        }
        self.unwritten.extend_from_slice(&encoded);
    }

    /// Handles the line that has just been read and all whole lines that came with it, and sends the scheduler their
    /// replies in one event.
    ///
    /// An error says how the worker broke the protocol. The replies before the faulty line are still sent.
    async fn handle_available_lines(&mut self) -> Result<(), String> {
        let mut replies = Vec::new();
        let result = loop {
            match self.handle_line() {
                Ok(Some(reply)) => replies.push(reply),
                Ok(None) => {}
                Err(cause) => {
                    let line = lines::quote(self.stdout.line());
                    break Err(format!("the worker's reply {line} broke the protocol: {cause}"));
                }
            }
            let has_next_line = self.stdout.has_buffered_line() && self.stdout.advance().await;
            if !has_next_line {
                break Ok(());
            }
        };
        if !replies.is_empty() {
            // This comes first, so that the replies do not earn new tasks for a worker that is over the limit.
            self.check_memory();
            self.link.send(WorkerEvent::Replies { slot: self.link.slot, replies });
        }
        result
    }

    /// Handles the line that has just been read. Returns the reply that it holds, or `None` if it is not a reply.
    ///
    /// An error says why a line that was meant as a reply cannot be accepted. A worker that has no unanswered request
    /// cannot mean a line as a reply, so such a line is only logged.
    fn handle_line(&mut self) -> Result<Option<Reply>, String> {
        let is_awaited = |id: u64| self.unanswered.iter().any(|request| request.id == id);
        let parsed = protocol::parse_line(self.stdout.line(), is_awaited);
        let awaits_reply = !self.unanswered.is_empty();
        match parsed {
            Ok(WorkerLine::Reply(reply)) if awaits_reply && self.may_repeat_id != Some(reply.id) => {
                return self.accept_reply(reply).map(Some);
            }
            Err(cause) if awaits_reply => return Err(cause),
            Ok(WorkerLine::Ready) => self.link.send(WorkerEvent::Ready { slot: self.link.slot }),
            Ok(WorkerLine::Quotation { request_id }) => {
                if self.quotation.is_none() {
                    let line = lines::quote(self.stdout.line());
                    self.quotation = Some(Quotation { request_id, seen_at: tokio::time::Instant::now(), line });
                }
                self.log_stray_line();
            }
            Ok(WorkerLine::Log | WorkerLine::Reply(_)) | Err(_) => self.log_stray_line(),
        }
        Ok(None)
    }

    /// Logs the line that has just been read, which is not a reply, and keeps a quote of it.
    fn log_stray_line(&mut self) {
        lines::log(self.link.worker_number(), self.stdout.line());
        self.stray_line = Some(lines::quote(self.stdout.line()));
    }

    /// Matches a reply to its request, and decodes its outputs. An error says what is wrong with its id or its outputs,
    /// and the request then stays unanswered.
    fn accept_reply(&mut self, reply: ParsedReply) -> Result<Reply, String> {
        let ParsedReply { id, verdict, output_json, asks_to_exit, follows_text } = reply;
        if follows_text {
            lines::log(self.link.worker_number(), self.stdout.line());
            self.may_repeat_id = Some(id);
        }
        let Some(index) = self.unanswered.iter().position(|request| request.id == id) else {
            return Err(match self.unanswered.len() {
                1 => format!("the record's id is {}", self.unanswered[0].id),
                _ => "no unanswered line has that id".into(),
            });
        };
        let request = &self.unanswered[index];
        let outputs = match output_json {
            Some(OutputJson::Values(json)) => protocol::parse_outputs(&json, request.batch_len, request.destination)?,
            Some(OutputJson::Records(json)) => protocol::parse_records(&json, request.batch_len, request.destination)?,
            None => Vec::new(),
        };
        self.unanswered.remove(index);
        if self.quotation.as_ref().is_some_and(|quotation| quotation.request_id == id) {
            self.quotation = None;
        }
        self.stray_line = None;
        Ok(Reply { id, verdict, outputs, asks_to_exit })
    }

    /// Measures the worker's memory if that is due, and tells the scheduler if the worker is over the limit.
    fn check_memory(&mut self) {
        let Some(limit_bytes) = self.settings.max_memory else { return };
        let Some(measure_at) = self.measure_at else { return };
        let Some(pid) = self.process.id() else { return };
        let now = Instant::now();
        if now < measure_at {
            return;
        }
        let bytes = memory::resident_bytes_of_tree(pid);
        if bytes <= limit_bytes {
            let interval = MIN_MEASURE_INTERVAL.max(MEASURE_INTERVAL_FACTOR * now.elapsed());
            self.measure_at = Some(now + interval);
        } else {
            self.measure_at = None;
            tracing::info!("worker {} has grown to {}, and is replaced", self.link.worker_number(), text::size(bytes));
            self.link.send(WorkerEvent::OverMemoryLimit { slot: self.link.slot });
        }
    }
}
