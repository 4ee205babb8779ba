//! Bounds the memory of the writes that have come in and have not yet landed in the log.
//!
//! A write that does not fit is refused, and does not wait for room. If it waited, its bytes would fill its
//! connection's HTTP/2 window, and so stop the very writes that it was waiting for.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use futures::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use weirgate_api::{Error, Reason, limits, text};

use crate::error::Result;
use crate::tasks;

const BUDGET_BYTES: usize = 128 << 20;
/// Each call, and each frame of its body, is taken to need this much memory beyond its content.
const CALL_OVERHEAD_BYTES: usize = 8 << 10;
const FRAME_OVERHEAD_BYTES: usize = 64;
/// Memory for parsed records is reserved in steps of this size.
const PARSING_STEP_BYTES: usize = 64 << 10;
/// gRPC puts a flag and a length before each message.
const GRPC_PREFIX_BYTES: usize = 5;
/// A body must arrive within this time, so that a sender which stalls does not keep its reservation for ever.
const BODY_TIMEOUT: Duration = Duration::from_secs(120);

/// There is one permit for each byte of the budget.
static BUDGET: Semaphore = Semaphore::const_new(BUDGET_BYTES);

/// A reservation is a part of the budget, which is freed when the reservation is dropped.
type Reservation = SemaphorePermit<'static>;

/// Reserves `bytes` of the budget, or returns `None` if that much is not free.
fn try_reserve(bytes: usize) -> Option<Reservation> {
    BUDGET.try_acquire_many(bytes.try_into().ok()?).ok()
}

fn budget_is_full() -> Error {
    let waiting = text::size(BUDGET_BYTES as u64);
    let message = format!("{waiting} of writes wait for the log, so this one was not made; send fewer at once");
    Error::new(Reason::Unavailable, message)
}

/// This reserves memory for a request's parsed records, which can take more than the request's body did.
#[derive(Default)]
pub struct ParsingReservation {
    steps: Vec<Reservation>,
}

impl ParsingReservation {
    /// Grows the reservation to `bytes`, rounded down to whole steps. It fails if the budget has no room for that.
    pub fn grow_to(&mut self, bytes: usize) -> Result<()> {
        while self.steps.len() < bytes / PARSING_STEP_BYTES {
            self.steps.push(try_reserve(PARSING_STEP_BYTES).ok_or_else(budget_is_full)?);
        }
        Ok(())
    }
}

/// Receives the whole body of a write, and then passes the write to `next`. The body's memory stays reserved until
/// `next` has answered.
pub async fn within_budget<F>(request: Request, next: impl Fn(Request) -> F) -> Result<Response>
where
    F: Future<Output = Response> + Send + 'static,
{
    let (head, body) = request.into_parts();
    let stalled = |_| Error::new(Reason::Unavailable, "the request took over 2 minutes to arrive; send smaller ones");
    let (body, reservation) = timeout(BODY_TIMEOUT, receive(body)).await.map_err(stalled)??;
    let call = next(Request::from_parts(head, body));
    // The log keeps the records in memory until they land, even if their caller leaves. So a task of its own holds the
    // reservation.
    let landing = async move {
        let _reservation = reservation;
        call.await
    };
    tasks::spawn_for_call("produce", landing).await
}

/// Reads a body into memory, and returns it with the reservation for that memory.
///
/// A body that does not fit the budget is still read, and thrown away, so that its sender gets to hear why. Of a body
/// that is over the limit for a message, this reads only enough for the route to refuse it.
async fn receive(body: Body) -> Result<(Body, Reservation)> {
    let mut incoming = body.into_data_stream();
    // This becomes `None` once the budget has had no room.
    let mut reservation = try_reserve(CALL_OVERHEAD_BYTES);
    let mut frames = Vec::new();
    let mut received_bytes = 0;
    while received_bytes <= limits::MESSAGE_BYTES + GRPC_PREFIX_BYTES
        && let Some(frame) = incoming.next().await
    {
        let frame = frame.map_err(|_| super::cut_short())?;
        received_bytes += frame.len();
        let Some(reserved) = &mut reservation else { continue };
        if let Some(more) = try_reserve(frame.len() + FRAME_OVERHEAD_BYTES) {
            reserved.merge(more);
            frames.push(Ok::<_, Infallible>(frame));
        } else {
            // The write will be refused, so its memory is freed at once for other writes.
            reservation = None;
            frames = Vec::new();
        }
    }
    let reservation = reservation.ok_or_else(budget_is_full)?;
    Ok((Body::from_stream(futures::stream::iter(frames)), reservation))
}
