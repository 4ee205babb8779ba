//! Carries an inbox's messages, across any number of connections.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::StreamExt;
use tokio::sync::mpsc;
use tonic::Streaming;
use weirgate_api::seat_response::Message;
use weirgate_api::{Join, ReadRequest, ReadResponse, SeatResponse};

use crate::channel::{ended_early, explain};
use crate::dial::RETRY_BACKOFF;
use crate::reader_state::ReaderState;
use crate::{Client, Result};

/// How many milliseconds the verdicts of quick handlers are gathered for.
const GATHER_FOR: u64 = 3;

pub struct Driver {
    pub client: Client,
    pub join: Join,
    pub shared: Arc<ReaderState>,
}

pub struct Call {
    requests: mpsc::Sender<ReadRequest>,
    responses: Streaming<ReadResponse>,
}

impl Driver {
    pub async fn connect(&self) -> Result<Call> {
        let (requests, mut queue) = mpsc::channel(2);
        let join = ReadRequest { join: Some(self.join.clone()), ..ReadRequest::default() };
        let outgoing =
            futures::stream::iter([join]).chain(futures::stream::poll_fn(move |context| queue.poll_recv(context)));
        let mut responses = self.client.groups().read(outgoing).await.map_err(explain)?.into_inner();
        responses.message().await.map_err(explain)?.ok_or_else(ended_early)?;
        Ok(Call { requests, responses })
    }

    /// Ends when the reader has left, or on an error that will not pass.
    pub async fn run(&self, mut call: Result<Call>) -> Result<()> {
        let mut backoff = RETRY_BACKOFF;
        loop {
            let result = match call {
                Ok(call) => {
                    let failed_tries = backoff.pauses_taken();
                    backoff.reset();
                    if failed_tries > 3 {
                        tracing::info!("the server is back");
                    }
                    self.set_connected(true);
                    self.converse(call).await.inspect_err(|_| self.set_connected(false))
                }
                Err(error) => Err(error),
            };
            match result {
                Err(error) if error.may_pass() && backoff.pauses_taken() == 3 => {
                    tracing::warn!("{error}. Trying again until it is back")
                }
                Err(error) if error.may_pass() => {}
                result => return result,
            }
            if backoff.pauses_taken() > 0
                && self.shared.is_stopping.load(Relaxed)
                && self.shared.inbox.lock().is_settled()
            {
                return Ok(());
            }
            backoff.wait_with_jitter().await;
            call = self.connect().await;
        }
    }

    fn set_connected(&self, is_connected: bool) {
        self.shared.is_connected.store(is_connected, Relaxed);
        self.shared.work.notify_one();
    }

    async fn converse(&self, Call { requests, mut responses }: Call) -> Result<()> {
        let shared = &self.shared;
        shared.inbox.lock().handle_connected();
        let mut sent_at = 0;
        loop {
            let mut room = requests.try_reserve().ok();
            let (deadline, is_gathering) = {
                let mut inbox = shared.inbox.lock();
                let is_due = !inbox.can_gather() || shared.now() >= sent_at + GATHER_FOR;
                while room.is_some()
                    && is_due
                    && let Some(request) = inbox.poll_request(shared.now())
                {
                    room.take().into_iter().zip([request]).for_each(|(room, request)| room.send(request));
                    (room, sent_at) = (requests.try_reserve().ok(), shared.now());
                }
                if inbox.has_left() {
                    break;
                }
                let is_gathering = !is_due || inbox.can_gather() && shared.now() < sent_at + GATHER_FOR;
                (
                    if is_gathering {
                        Some(sent_at + GATHER_FOR)
                    } else {
                        inbox.poll_deadline().filter(|_| room.is_some())
                    },
                    is_gathering,
                )
            };
            tokio::select! {
                response = responses.message() => {
                    let response = response.map_err(explain)?.ok_or_else(ended_early)?;
                    let (mut inbox, now) = (shared.inbox.lock(), shared.now());
                    let withdraws = |seat: &SeatResponse| matches!(seat.message, Some(Message::Ended(_) | Message::GiveBack(_)));
                    // A pool may have taken records that it has not started.
                    let has_withdrawn = response.seats.iter().any(withdraws);
                    response.seats.into_iter().for_each(|response| inbox.handle_response(now, response));
                    if inbox.has_work() || has_withdrawn {
                        shared.work.notify_one();
                    }
                }
                () = shared.news.notified(), if !is_gathering => {}
                Ok(_) = requests.reserve(), if room.is_none() => {}
                () = shared.sleep_until(deadline.unwrap_or(0)), if deadline.is_some() => {}
            }
        }
        // The server ends the call once it has taken in all that was sent.
        drop(requests);
        while let Ok(Some(_)) = responses.message().await {}
        Ok(())
    }
}
