//! The three kinds of worker. Each is a task that takes requests and gives replies, and at last says how it ended.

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

pub use self::url::Url;
use crate::process::Program;
use crate::{Error, Handler, Pipeline, Settings};

pub struct Request {
    pub id: u64,
    pub pipeline: Arc<Pipeline>,
    pub records: Vec<Record>,
}

#[derive(Debug, PartialEq)]
pub struct Reply {
    pub id: u64,
    pub verdict: Verdict,
    /// Only with an ack.
    pub outputs: Vec<Output>,
    pub retires: bool,
}

#[derive(Debug, PartialEq)]
pub struct Output {
    /// The place in the request of the record that it is for; `None` if it is for them all.
    pub of: Option<usize>,
    pub value: Bytes,
}

#[derive(Default)]
pub struct End {
    /// The id of the last request that it had begun to read.
    pub last_read: u64,
    /// How it ended, ready to follow its name; and as the error of a record that it died of.
    pub ending: String,
    pub error: String,
    /// What it last printed, ready to follow a sentence; or nothing.
    pub last_words: String,
    /// It was on trial, and left a record unread.
    pub was_not_reading: bool,
    /// It ends when a request that the URL has not answered does. Dropping it closes the connection.
    pub open_request: Option<BoxFuture<'static, ()>>,
}

/// Each bears the worker's place.
pub enum Event {
    Replies(usize, Vec<Reply>),
    /// It has said that it has finished starting.
    Ready(usize),
    /// It is over the limit on memory.
    Outgrown(usize),
    /// Nothing of it is running any more.
    Ended(usize, End),
    Failed(Error),
}

/// A worker's end of its line to the foreman. When `requests` closes, it is to exit.
pub struct Line {
    pub index: usize,
    pub requests: UnboundedReceiver<Vec<Request>>,
    pub events: UnboundedSender<Event>,
    pub kill: CancellationToken,
    /// If so, it is ended rather than keep a record waiting while it starts.
    pub is_on_trial: bool,
}

impl Line {
    fn tell(&self, event: Event) {
        let _ = self.events.send(event);
    }

    /// For kinds that have a window of one. `answer` gives the worker's end instead, if it was killed.
    async fn answer_each<F>(mut self, answer: impl Fn(Request, CancellationToken) -> F)
    where
        F: Future<Output = Result<(Verdict, Bytes), Unanswered>>,
    {
        let end = loop {
            let next = self.kill.run_until_cancelled(self.requests.recv()).await;
            let Some(request) = next.flatten().and_then(|mut requests| requests.pop()) else { break End::default() };
            let id = request.id;
            match answer(request, self.kill.clone()).await {
                Ok((verdict, value)) => {
                    let outputs = Vec::from_iter((!value.is_empty()).then_some(Output { of: None, value }));
                    self.tell(Event::Replies(self.index, vec![Reply { id, verdict, outputs, retires: false }]));
                }
                Err(Unanswered::Killed { last_words }) => break End { last_read: id, last_words, ..End::default() },
                Err(Unanswered::StillOpen(request)) => {
                    break End { last_read: id, open_request: Some(request), ..End::default() };
                }
                Err(Unanswered::Failed(error)) => {
                    self.tell(Event::Failed(error));
                    break End::default();
                }
            }
        };
        self.tell(Event::Ended(self.index, end));
    }
}

enum Unanswered {
    Killed { last_words: String },
    StillOpen(BoxFuture<'static, ()>),
    Failed(Error),
}

pub enum Launcher {
    LongLived(Arc<Program>, Arc<Settings>),
    Each(Arc<Program>),
    Url(Arc<url::Poster>),
}

impl Launcher {
    pub fn new(settings: Arc<Settings>) -> Result<Self, Error> {
        Ok(match &settings.handler {
            Handler::LongLived(command) => Self::LongLived(Program::new(command, &settings)?, settings),
            Handler::Each(command) => Self::Each(Program::new(command, &settings)?),
            Handler::Url(url) => Self::Url(Arc::new(url::Poster::new(url.clone(), settings.bytes)?)),
        })
    }

    pub fn launch(&self, line: Line) -> Result<(), Error> {
        let number = line.index + 1;
        match self {
            Self::LongLived(program, settings) => {
                spawn("run a worker", long_lived::Worker::start(program, settings, line)?.live());
            }
            Self::Each(program) => {
                let program = program.clone();
                spawn(
                    "run a command for each record",
                    line.answer_each(move |request, kill| each::run(program.clone(), number, request, kill)),
                );
            }
            Self::Url(poster) => {
                let poster = poster.clone();
                spawn(
                    "post records to a URL",
                    line.answer_each(move |request, kill| poster.clone().post(request, kill)),
                );
            }
        }
        Ok(())
    }
}
