//! Bounds the memory of writes that have come in and have not yet landed.
//!
//! One that does not fit is refused. Were it to wait, its bytes would fill its connection's window, and stop the
//! writes that it waits for.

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
/// What a call and a frame take, beyond their content.
const CALL_BYTES: usize = 8 << 10;
const FRAME_BYTES: usize = 64;
const GROWTH_BYTES: usize = 64 << 10;
const GRPC_PREFIX_BYTES: usize = 5;
/// A sender that stalls must not keep its share for ever.
const BODY_TIME: Duration = Duration::from_secs(120);

static ROOM: Semaphore = Semaphore::const_new(BUDGET_BYTES);

fn take(bytes: usize) -> Option<SemaphorePermit<'static>> {
    ROOM.try_acquire_many(bytes.try_into().ok()?).ok()
}

fn refusal() -> Error {
    let waiting = text::size(BUDGET_BYTES as u64);
    let message = format!("{waiting} of writes wait for the log, so this one was not made; send fewer at once");
    Error::new(Reason::Unavailable, message)
}

/// For records that take more once they are parsed than they did on the wire.
#[derive(Default)]
pub struct Growth(Vec<SemaphorePermit<'static>>);

impl Growth {
    pub fn reach(&mut self, bytes: usize) -> Result<()> {
        while self.0.len() < bytes / GROWTH_BYTES {
            self.0.push(take(GROWTH_BYTES).ok_or_else(refusal)?);
        }
        Ok(())
    }
}

pub async fn within_budget<F>(request: Request, next: impl Fn(Request) -> F) -> Result<Response>
where
    F: Future<Output = Response> + Send + 'static,
{
    let (head, body) = request.into_parts();
    let stalled = |_| Error::new(Reason::Unavailable, "the request took over 2 minutes to arrive; send smaller ones");
    let (body, share) = timeout(BODY_TIME, receive(body)).await.map_err(stalled)??;
    let call = next(Request::from_parts(head, body));
    // The log keeps the records until they land, even if their caller leaves.
    let landing = async move {
        let _share = share;
        call.await
    };
    tasks::spawn_for_call("produce", landing).await
}

/// A body that is refused is still read, so that its sender hears why. One that is too large is left to its route.
async fn receive(body: Body) -> Result<(Body, SemaphorePermit<'static>)> {
    let (mut frames, mut kept, mut bytes) = (body.into_data_stream(), Some(Vec::new()).zip(take(CALL_BYTES)), 0);
    while bytes <= limits::MESSAGE_BYTES + GRPC_PREFIX_BYTES
        && let Some(frame) = frames.next().await
    {
        let frame = frame.map_err(|_| super::cut_short())?;
        bytes += frame.len();
        kept = kept.and_then(|(mut frames, mut share)| {
            share.merge(take(frame.len() + FRAME_BYTES)?);
            frames.push(Ok::<_, Infallible>(frame));
            Some((frames, share))
        });
    }
    let (frames, share) = kept.ok_or_else(refusal)?;
    Ok((Body::from_stream(futures::stream::iter(frames)), share))
}
