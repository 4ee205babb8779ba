//! Carries messages between an inbox and the server, and connects again whenever the call breaks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::StreamExt;
use tokio::sync::mpsc;
use tonic::Streaming;
use weirgate_api::seat_response::Message;
use weirgate_api::{Join, ReadRequest, ReadResponse, SeatResponse};

use crate::channel::{ended_early, explain};
use crate::dial::{PAUSES_BEFORE_WARNING, RETRY_BACKOFF};
use crate::inbox::Millis;
use crate::reader_state::ReaderState;
use crate::subscription::check_decodes;
use crate::{Client, Result};

/// While handlers are quick and have enough work, their verdicts are gathered for this long after each request.
const GATHER_MS: Millis = 3;
/// At most this many requests wait to be sent. Further verdicts stay in the inbox, and go out together later.
const REQUEST_QUEUE_LEN: usize = 2;

/// Does all of one reader's I/O. It runs as a task in the background.
pub struct Driver {
    pub client: Client,
    pub join: Join,
    pub shared: Arc<ReaderState>,
}

/// One `Groups.Read` call, on which the reader has joined its group.
pub struct ReadCall {
    requests: mpsc::Sender<ReadRequest>,
    responses: Streaming<ReadResponse>,
}

/// Says what the driver must wait for, apart from a response, after it has sent what it can.
struct Wait {
    /// The driver must poll the inbox again at this time, if nothing wakes it before.
    deadline: Option<Millis>,
    /// Whether verdicts are being gathered until `deadline`, so that a new verdict need not wake the driver.
    is_gathering: bool,
    /// Whether the queue of requests is full, so that the driver must wake when it has room again.
    is_queue_full: bool,
}

impl Driver {
    /// Begins a call, and waits for its first response, which says that the reader has joined the group.
    pub async fn connect(&self) -> Result<ReadCall> {
        let (requests, mut queue) = mpsc::channel(REQUEST_QUEUE_LEN);
        let join = ReadRequest { join: Some(self.join.clone()), ..ReadRequest::default() };
        let outgoing =
            futures::stream::iter([join]).chain(futures::stream::poll_fn(move |context| queue.poll_recv(context)));
        let mut responses = self.client.groups().read(outgoing).await.map_err(explain)?.into_inner();
        let first = responses.message().await.map_err(explain)?.ok_or_else(ended_early)?;
        check_decodes(self.join.decoding.as_ref(), first.decodes)?;
        Ok(ReadCall { requests, responses })
    }

    /// Keeps the reader connected, starting from `call`, which is the result of the first [`Self::connect`].
    ///
    /// Returns when the reader has left its group, or when it is stopping and has nothing to tell a server that is
    /// away. Fails on an error that will not pass by itself.
    pub async fn run(&self, mut call: Result<ReadCall>) -> Result<()> {
        let mut backoff = RETRY_BACKOFF;
        let mut is_held_up = false;
        loop {
            let result = match call {
                Ok(call) => {
                    let has_warned = backoff.pauses_taken() > PAUSES_BEFORE_WARNING;
                    if has_warned {
                        tracing::info!("the server is back");
                    }
                    backoff.reset();
                    self.set_connected(true);
                    let result = self.exchange_messages(call, &mut is_held_up).await;
                    if result.is_err() {
                        self.set_connected(false);
                    }
                    result
                }
                Err(error) => Err(error),
            };
            let Err(error) = result else { return Ok(()) };
            if !error.may_pass() {
                return Err(error);
            }
            if backoff.pauses_taken() == PAUSES_BEFORE_WARNING {
                tracing::warn!("{error}. Trying again until the server is back");
            }
            // A reader that is stopping still tries to connect once more, so that it can leave its seats.
            let has_tried_again = backoff.pauses_taken() > 0;
            if has_tried_again && self.is_stopping_and_settled() {
                return Ok(());
            }
            backoff.wait_with_jitter().await;
            call = self.connect().await;
        }
    }

    fn is_stopping_and_settled(&self) -> bool {
        self.shared.is_stopping.load(Relaxed) && self.shared.inbox.lock().is_settled()
    }

    /// Records whether the reader is connected, and wakes a pool so that it can report that.
    fn set_connected(&self, is_connected: bool) {
        self.shared.is_connected.store(is_connected, Relaxed);
        self.shared.wake_handler.notify_one();
    }

    /// Sends the inbox's requests and passes it the responses, until the reader has left or the call breaks.
    ///
    /// `is_held_up` says whether the user has been told that records cannot be decoded for now.
    async fn exchange_messages(&self, call: ReadCall, is_held_up: &mut bool) -> Result<()> {
        let ReadCall { requests, mut responses } = call;
        let shared = &self.shared;
        shared.inbox.lock().handle_connected();
        let mut last_sent_at = 0;
        while let Some(wait) = self.send_due_requests(&requests, &mut last_sent_at) {
            tokio::select! {
                response = responses.message() => {
                    let response = response.map_err(explain)?.ok_or_else(ended_early)?;
                    self.report_wait(&response, is_held_up);
                    self.handle_response(response);
                }
                () = shared.wake_driver.notified(), if !wait.is_gathering => {}
                Ok(_) = requests.reserve(), if wait.is_queue_full => {}
                () = shared.sleep_until(wait.deadline.unwrap_or(0)), if wait.deadline.is_some() => {}
            }
        }
        // Closing the stream of requests makes the server end the call, once it has taken in all that was sent.
        drop(requests);
        while let Ok(Some(_)) = responses.message().await {}
        Ok(())
    }

    /// Moves the requests that are due from the inbox to the call's queue, and updates `last_sent_at`.
    ///
    /// Returns what to wait for next, or `None` if the reader has left its group.
    fn send_due_requests(&self, requests: &mpsc::Sender<ReadRequest>, last_sent_at: &mut Millis) -> Option<Wait> {
        let shared = &self.shared;
        // The inbox counts a request as sent once it has returned it, so room in the queue is reserved before polling.
        let mut permit = requests.try_reserve().ok();
        let mut inbox = shared.inbox.lock();
        let is_due = !inbox.can_gather() || shared.now() >= *last_sent_at + GATHER_MS;
        while is_due
            && permit.is_some()
            && let Some(request) = inbox.poll_request(shared.now())
        {
            if let Some(reserved) = permit.take() {
                reserved.send(request);
            }
            permit = requests.try_reserve().ok();
            *last_sent_at = shared.now();
        }
        if inbox.has_left() {
            return None;
        }
        let gather_until = *last_sent_at + GATHER_MS;
        let is_gathering = !is_due || (inbox.can_gather() && shared.now() < gather_until);
        let is_queue_full = permit.is_none();
        let deadline = if is_gathering {
            Some(gather_until)
        } else if is_queue_full {
            None
        } else {
            inbox.poll_deadline()
        };
        Some(Wait { deadline, is_gathering, is_queue_full })
    }

    /// Tells the user when records begin to wait for a schema, and when they come again.
    fn report_wait(&self, response: &ReadResponse, is_held_up: &mut bool) {
        let has_records = || response.seats.iter().any(|seat| matches!(seat.message, Some(Message::Grant(_))));
        if !*is_held_up && !response.waits_because.is_empty() {
            tracing::warn!("the records of stream {} wait: {}", self.join.stream, response.waits_because);
            *is_held_up = true;
        } else if *is_held_up && has_records() {
            tracing::info!("the records of stream {} come again", self.join.stream);
            *is_held_up = false;
        }
    }

    /// Passes a response to the inbox, and wakes a handler if the response concerns it.
    fn handle_response(&self, response: ReadResponse) {
        let mut inbox = self.shared.inbox.lock();
        let now = self.shared.now();
        // A pool must hear of a withdrawal too, because it may have taken records that it has not started.
        let has_withdrawal = response.seats.iter().any(withdraws_records);
        for seat_response in response.seats {
            inbox.handle_response(now, seat_response);
        }
        if inbox.has_work() || has_withdrawal {
            self.shared.wake_handler.notify_one();
        }
    }
}

/// Returns true if the response takes back those of its seat's records that have not started.
fn withdraws_records(response: &SeatResponse) -> bool {
    matches!(response.message, Some(Message::Ended(_) | Message::GiveBack(_)))
}
