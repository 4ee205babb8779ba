//! Keeps a connection readable after the server has closed it.
//!
//! A server that stops sends a last frame (`GOAWAY`), which says which calls it did not process, and then closes the
//! connection. If a failed write ended the connection before that frame was read, the client would not learn that a
//! call can safely be made again.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::dial::Connection;

/// Wraps a connection so that only a read can end it. Once the server has closed it, writes are silently discarded.
pub struct HalfClose {
    connection: Box<dyn Connection>,
    /// This future completes when the client has moved to another server. Reads fail from then on.
    hung_up: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl HalfClose {
    /// Wraps `connection`. Cancelling `hang_up` ends it.
    pub fn new(connection: Box<dyn Connection>, hang_up: CancellationToken) -> Self {
        Self { connection, hung_up: Box::pin(hang_up.cancelled_owned()) }
    }
}

/// Passes on the result of a write, unless that says that the server has closed the connection. It then pretends that
/// the write succeeded, with the value that `success` returns.
fn ignore_closed<T>(written: Poll<io::Result<T>>, success: impl FnOnce() -> T) -> Poll<io::Result<T>> {
    written.map(|result| match result {
        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Ok(success()),
        result => result,
    })
}

impl AsyncRead for HalfClose {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.hung_up.as_mut().poll(context).is_ready() {
            let cause = "the client left it because it was not ready, as when it is stopping or cannot reach Kafka";
            return Poll::Ready(Err(io::Error::new(ErrorKind::ConnectionAborted, cause)));
        }
        Pin::new(&mut self.connection).poll_read(context, buffer)
    }
}

impl AsyncWrite for HalfClose {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.connection).poll_write(context, bytes);
        ignore_closed(written, || bytes.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.connection).poll_write_vectored(context, slices);
        ignore_closed(written, || slices.iter().map(|slice| slice.len()).sum())
    }

    fn is_write_vectored(&self) -> bool {
        self.connection.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.connection).poll_flush(context);
        ignore_closed(flushed, || ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_shutdown(context)
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_call_that_a_closed_server_said_it_did_not_take_is_not_in_doubt() {
    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex, join};

    // These are the two HTTP/2 frames that the server sends.
    const SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    const GO_AWAY_WITH_NO_CALL_TAKEN: [u8; 17] = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

    let _deadline = weirgate_deadline::Deadline::after(std::time::Duration::from_secs(20));
    let (incoming, mut to_client) = duplex(1024);
    let (outgoing, mut from_client) = duplex(1024);
    let connection = parking_lot::Mutex::new(Some(Box::new(join(incoming, outgoing)) as Box<dyn Connection>));
    let dial = move || std::future::ready(Ok(connection.lock().take().unwrap())).boxed();
    let client = crate::Client::with_dial(std::sync::Arc::new(dial));
    // The request does not fit in the pipe, so the client is still writing when the server closes.
    let request = weirgate_api::CreateStreamRequest { stream: "s".repeat(10_000), ..Default::default() };
    let server = async move {
        from_client.read_exact(&mut [0; 2000]).await.unwrap();
        drop(from_client);
        // The client gets time to find that its writes fail, before it can read the server's last frame.
        for _ in 0..100 {
            tokio::task::yield_now().await;
        }
        let _ = to_client.write_all(&[&SETTINGS[..], &GO_AWAY_WITH_NO_CALL_TAKEN].concat()).await;
    };
    let mut streams = client.streams();
    let (answer, ()) = tokio::join!(streams.create_stream(request), server);
    assert_eq!(crate::channel::explain(answer.unwrap_err()).reason(), crate::Reason::Unavailable);
}
