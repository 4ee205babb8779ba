//! Accepted connections, with or without TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::time::timeout;
use tonic::transport::server::Connected;
use weirgate_client::internal::Connection;

use crate::access::Access;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// The first byte that a client of TLS sends.
const HANDSHAKE: u8 = 22;

/// How a call came.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Plain,
    Tls,
    /// Through the data folder, or from this process.
    Local,
}

pub struct Accepted(Box<dyn Connection>, Way);

impl Accepted {
    pub fn local(stream: UnixStream) -> Self {
        Self(Box::new(stream), Way::Local)
    }
}

async fn survive<T>(accepted: io::Result<T>) -> Option<T> {
    if let Err(error) = &accepted {
        tracing::warn!("cannot accept a connection: {error}");
        // Most likely there are too many open files, which takes time to pass.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    accepted.ok()
}

pub fn of_unix(listener: UnixListener) -> impl Stream<Item = Accepted> {
    async_stream::stream! {
        loop {
            if let Some((stream, _)) = survive(listener.accept().await).await {
                yield Accepted::local(stream);
            }
        }
    }
}

pub fn of_tcp(listener: TcpListener, access: Arc<Access>) -> impl Stream<Item = Accepted> {
    let streams = async_stream::stream! {
        loop {
            if let Some((stream, _)) = survive(listener.accept().await).await {
                yield timeout(HANDSHAKE_TIME, open(stream, access.clone()));
            }
        }
    };
    // However many handshakes stall, they hold up no other.
    streams.buffer_unordered(usize::MAX).filter_map(async |opened| opened.ok()?.ok())
}

/// A node with TLS takes plain connections too, for probes and to tell callers of their mistake.
async fn open(stream: TcpStream, access: Arc<Access>) -> io::Result<Accepted> {
    stream.set_nodelay(true)?;
    let mut first = [0];
    match &access.keys().tls {
        Some(tls) if stream.peek(&mut first).await? == 1 && first == [HANDSHAKE] => {
            Ok(Accepted(Box::new(tls.acceptor.accept(stream).await?), Way::Tls))
        }
        _ => Ok(Accepted(Box::new(stream), Way::Plain)),
    }
}

impl Connected for Accepted {
    type ConnectInfo = Way;

    fn connect_info(&self) -> Way {
        self.1
    }
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        all: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(context, all)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
