//! The three kinds of worker: a long-lived process, a command that runs once for each record, and a URL.
//!
//! Each worker is a Tokio task that does only I/O. It takes requests from the scheduler, sends back replies, and at
//! last reports how the worker ended.

mod each;
mod long_lived;
pub mod protocol;
mod url;

use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio_util::sync::CancellationToken;
use weirgate_client::{Record, Verdict};
use weirgate_tasks::spawn;

use self::long_lived::LongLivedWorker;
pub use self::url::Url;
use crate::process::Program;
use crate::{Error, Handler, Pipeline, Settings};

/// Asks a worker to process one record or one batch.
pub struct Request {
    /// Each request of a pool has a higher id than the one before.
    pub id: u64,
    pub pipeline: Arc<Pipeline>,
    pub records: Vec<Record>,
}

/// A worker's answer to the [`Request`] that has the same id.
#[derive(Debug, PartialEq)]
pub struct Reply {
    pub id: u64,
    pub verdict: Verdict,
    /// The worker's results. The list is empty unless the verdict is an ack.
    pub outputs: Vec<Output>,
    /// Whether the worker asks to be replaced, with `"exit":true`.
    pub asks_to_exit: bool,
}

/// One result that a worker returned with an ack.
#[derive(Debug, PartialEq)]
pub struct Output {
    /// The index in the request of the record that the output belongs to, or `None` if it belongs to them all.
    pub record_index: Option<usize>,
    pub content: Content,
}

/// What a worker gave as one [`Output`].
#[derive(Debug, PartialEq)]
pub enum Content {
    /// These bytes are printed, or become the value of a record that has the key of the worker's record.
    Value(Bytes),
    /// This record is written with its own key, headers and timestamp. It is never meant for standard output.
    Record(weirgate_api::Record),
}

/// Says how a worker ended, so that the scheduler can decide what becomes of its unanswered requests.
#[derive(Default)]
pub struct WorkerEnd {
    /// The id of the last unanswered request that the worker had begun to read, or 0 if there is none.
    pub last_read_id: u64,
    /// How the worker ended, as the rest of a sentence whose subject is the worker: "exited with status 1".
    pub ending: String,
    /// The error to give a record that is found to have caused the end.
    pub record_error: String,
    /// What the worker printed last, as text to append to a sentence. It may be empty.
    pub last_output: String,
    /// Whether the worker was on trial, and was ended because it left its first record unread.
    pub was_not_reading: bool,
    /// An HTTP request that the URL had not answered. The future completes when that request ends, and dropping the
    /// future closes the connection.
    pub open_request: Option<BoxFuture<'static, ()>>,
}

/// A message to the scheduler from the worker in `slot`.
pub enum WorkerEvent {
    Replies {
        slot: usize,
        replies: Vec<Reply>,
    },
    /// The worker has said that it has finished starting.
    Ready {
        slot: usize,
    },
    /// The worker and its children use more memory than [`Settings::max_memory`].
    OverMemoryLimit {
        slot: usize,
    },
    /// The worker has ended, and any process group that it had is dead. This is a worker's last event.
    Ended {
        slot: usize,
        end: WorkerEnd,
    },
    /// The worker has met an error that must stop the whole pool.
    Failed(Error),
}

/// A worker's end of its channels to and from the scheduler.
pub struct SchedulerLink {
    /// The index of the worker's slot in the scheduler.
    pub slot: usize,
    /// The scheduler closes this channel to tell the worker to exit.
    pub requests: UnboundedReceiver<Vec<Request>>,
    pub events: UnboundedSender<WorkerEvent>,
    /// The scheduler cancels this token to have the worker killed at once.
    pub kill: CancellationToken,
    /// Whether this is a reload's trial worker, which is ended rather than allowed to keep a record waiting while it
    /// starts.
    pub is_on_trial: bool,
}

impl SchedulerLink {
    /// Returns the number by which users know the worker, counted from 1.
    fn worker_number(&self) -> usize {
        self.slot + 1
    }

    /// Sends an event to the scheduler. If the scheduler has ended, the event is dropped.
    fn send(&self, event: WorkerEvent) {
        let _ = self.events.send(event);
    }

    /// Acts as a worker whose window is one request: calls `process` on each request, until the worker must end.
    async fn answer_one_by_one<F>(mut self, process: impl Fn(Request, CancellationToken) -> F)
    where
        F: Future<Output = Result<Answer, Unanswered>>,
    {
        let end = loop {
            let Some(request) = self.next_single_request().await else { break WorkerEnd::default() };
            let id = request.id;
            match process(request, self.kill.clone()).await {
                Ok(answer) => self.send(WorkerEvent::Replies { slot: self.slot, replies: vec![answer.into_reply(id)] }),
                Err(Unanswered::Killed { last_output }) => {
                    break WorkerEnd { last_read_id: id, last_output, ..WorkerEnd::default() };
                }
                Err(Unanswered::StillOpen(request)) => {
                    break WorkerEnd { last_read_id: id, open_request: Some(request), ..WorkerEnd::default() };
                }
                Err(Unanswered::Failed(error)) => {
                    self.send(WorkerEvent::Failed(error));
                    break WorkerEnd::default();
                }
            }
        };
        self.send(WorkerEvent::Ended { slot: self.slot, end });
    }

    /// Waits for a request, which comes alone if the window is one. Returns `None` if the worker must end instead.
    async fn next_single_request(&mut self) -> Option<Request> {
        let received = self.kill.run_until_cancelled(self.requests.recv()).await;
        let mut requests = received.flatten()?;
        requests.pop()
    }
}

/// What one run of a command, or one POST to a URL, made of a request.
struct Answer {
    verdict: Verdict,
    outputs: Vec<Output>,
}

impl Answer {
    fn without_output(verdict: Verdict) -> Self {
        Self { verdict, outputs: Vec::new() }
    }

    /// Returns an ack with one output for the whole request, or with no output if `value` is empty.
    fn ack_with_value(value: Bytes) -> Self {
        if value.is_empty() {
            return Self::without_output(Verdict::ack());
        }
        Self { verdict: Verdict::ack(), outputs: vec![Output { record_index: None, content: Content::Value(value) }] }
    }

    fn into_reply(self, id: u64) -> Reply {
        Reply { id, verdict: self.verdict, outputs: self.outputs, asks_to_exit: false }
    }
}

/// Says why a command or a URL gave no [`Answer`]. Each of these reasons ends the worker.
enum Unanswered {
    /// The scheduler had the command killed. `last_output` is as in [`WorkerEnd`].
    Killed { last_output: String },
    /// The scheduler gave up on an HTTP request, which this future keeps open.
    StillOpen(BoxFuture<'static, ()>),
    /// The command could not be started.
    Failed(Error),
}

/// Starts workers of the kind that the settings name, and holds what those workers share.
pub enum Launcher {
    LongLived { program: Arc<Program>, settings: Arc<Settings> },
    Each(Arc<Program>),
    Url(Arc<url::Poster>),
}

impl Launcher {
    pub fn new(settings: Arc<Settings>) -> Result<Self, Error> {
        Ok(match &settings.handler {
            Handler::LongLived(command) => Self::LongLived { program: Program::new(command, &settings)?, settings },
            Handler::Each(command) => Self::Each(Program::new(command, &settings)?),
            Handler::Url(url) => Self::Url(Arc::new(url::Poster::new(url.clone(), settings.bytes)?)),
        })
    }

    /// Starts one worker. Returns an error if a long-lived worker's process cannot be started.
    pub fn launch(&self, link: SchedulerLink) -> Result<(), Error> {
        match self {
            Self::LongLived { program, settings } => {
                let worker = LongLivedWorker::start(program, settings, link)?;
                spawn("run a worker", worker.run());
            }
            Self::Each(program) => {
                let program = program.clone();
                let worker_number = link.worker_number();
                spawn(
                    "run a command for each record",
                    link.answer_one_by_one(move |request, kill| {
                        each::run(program.clone(), worker_number, request, kill)
                    }),
                );
            }
            Self::Url(poster) => {
                let poster = poster.clone();
                spawn(
                    "post records to a URL",
                    link.answer_one_by_one(move |request, kill| poster.clone().post(request, kill)),
                );
            }
        }
        Ok(())
    }
}
