//! A server that stops says last which calls it did not take, and closes. A write that then fails would end the
//! connection before that is read, and leave in doubt a call that could safely be made again.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::dial::Connection;

/// Drops what is written once the server has closed, so that only a read ends the connection.
pub struct HalfClose {
    connection: Box<dyn Connection>,
    /// The client has left this server, so reads fail.
    hung_up: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl HalfClose {
    pub fn new(connection: Box<dyn Connection>, hang_up: CancellationToken) -> Self {
        Self { connection, hung_up: Box::pin(hang_up.cancelled_owned()) }
    }
}

fn unless_closed<T>(written: Poll<io::Result<T>>, all: impl FnOnce() -> T) -> Poll<io::Result<T>> {
    written.map(|result| match result {
        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Ok(all()),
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
        unless_closed(Pin::new(&mut self.connection).poll_write(context, bytes), || bytes.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        all: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.connection).poll_write_vectored(context, all);
        unless_closed(written, || all.iter().map(|bytes| bytes.len()).sum())
    }

    fn is_write_vectored(&self) -> bool {
        self.connection.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        unless_closed(Pin::new(&mut self.connection).poll_flush(context), || ())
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

    const SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    const GO_AWAY_WITH_NO_CALL_TAKEN: [u8; 17] = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

    let _deadline = weirgate_deadline::Deadline::after(std::time::Duration::from_secs(20));
    let ((incoming, mut to_client), (outgoing, mut from_client)) = (duplex(1024), duplex(1024));
    let connection = parking_lot::Mutex::new(Some(Box::new(join(incoming, outgoing)) as Box<dyn Connection>));
    let dial = move || std::future::ready(Ok(connection.lock().take().unwrap())).boxed();
    let client = crate::Client::with_dial(std::sync::Arc::new(dial));
    // It does not fit in the pipe, so the client is still writing when the server closes.
    let request = weirgate_api::CreateStreamRequest { stream: "s".repeat(10_000), ..Default::default() };
    let server = async move {
        from_client.read_exact(&mut [0; 2000]).await.unwrap();
        drop(from_client);
        for _ in 0..100 {
            tokio::task::yield_now().await;
        }
        let _ = to_client.write_all(&[&SETTINGS[..], &GO_AWAY_WITH_NO_CALL_TAKEN].concat()).await;
    };
    let mut streams = client.streams();
    let (answer, ()) = tokio::join!(streams.create_stream(request), server);
    assert_eq!(crate::channel::explain(answer.unwrap_err()).reason(), crate::Reason::Unavailable);
}
