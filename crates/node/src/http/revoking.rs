//! Ends the answer to a call when its token is revoked.

use axum::body::Body;
use axum::response::Response;
use futures::StreamExt;
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use weirgate_api::{Error, Reason};

/// Wraps a streaming response so that it ends with the error `Interrupted` once `revoked` is cancelled.
///
/// A client makes an interrupted call again. It is then either refused, or goes on with the rights that it has now.
pub fn until_revoked(response: Response, revoked: CancellationToken, is_grpc: bool) -> Response {
    response.map(|body| {
        Body::new(StreamBody::new(async_stream::stream! {
            let mut frames = BodyStream::new(body);
            loop {
                tokio::select! {
                    biased;
                    () = revoked.cancelled() => break,
                    frame = frames.next() => match frame {
                        Some(frame) => yield frame,
                        None => return,
                    },
                }
            }
            drop(frames);
            let error = Error::new(Reason::Interrupted, "the call's token has been changed or removed");
            let mut trailers = http::HeaderMap::new();
            if is_grpc && Status::from(error.clone()).add_header(&mut trailers).is_ok() {
                yield Ok(Frame::trailers(trailers));
            } else {
                // Plain HTTP cannot report an error once the body has begun, so the body is cut off.
                yield Err(axum::Error::new(error));
            }
        }))
    })
}
