//! Accepted connections, with or without TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{Stream, StreamExt};
use rustix::process::{Resource, getrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tonic::transport::server::Connected;
use weirgate_api::{Error, Reason, text};
use weirgate_client::internal::Connection;

use crate::access::Access;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// The first byte that a client of TLS sends.
const HANDSHAKE: u8 = 22;
/// HTTP/1 has no pings, so only this finds a peer that has vanished.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// Long enough to be told that there are too many.
const SURPLUS_TIME: Duration = Duration::from_secs(2);

/// Half of the files that may be open are kept for the log.
static MAX_CONNECTIONS: LazyLock<u64> =
    LazyLock::new(|| (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2).min(20_000));
static SEATS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*MAX_CONNECTIONS as usize));
static SURPLUS_SEATS: Semaphore = Semaphore::const_new(64);

pub fn too_many() -> Error {
    let most = text::number(*MAX_CONNECTIONS);
    let message = format!("the server has {most} connections, and takes no more; close some, or share one among calls");
    Error::new(Reason::Unavailable, message)
}

/// How a call came.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Plain,
    Tls,
    /// Through the data folder, or from this process.
    Local,
    /// On a connection beyond the limit.
    Surplus,
}

pub struct Accepted {
    stream: Box<dyn Connection>,
    way: Way,
    _seat: Option<SemaphorePermit<'static>>,
}

impl Accepted {
    pub fn local(stream: UnixStream) -> Self {
        Self { stream: Box::new(stream), way: Way::Local, _seat: None }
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
                yield seat(stream, access.clone());
            }
        }
    };
    // However many handshakes stall, they hold up no other.
    streams.buffer_unordered(usize::MAX).filter_map(async |seated| seated)
}

async fn seat(stream: TcpStream, access: Arc<Access>) -> Option<Accepted> {
    if let Ok(seat) = SEATS.try_acquire() {
        let (stream, way) = timeout(HANDSHAKE_TIME, open(stream, access)).await.ok()?.ok()?;
        return Some(Accepted { stream, way, _seat: Some(seat) });
    }
    let seat = SURPLUS_SEATS.try_acquire().ok()?;
    let (mut stream, _) = timeout(SURPLUS_TIME, open(stream, access)).await.ok()?.ok()?;
    let (near, mut far) = tokio::io::duplex(16 << 10);
    let copy = async move { tokio::io::copy_bidirectional(&mut stream, &mut far).await };
    crate::tasks::spawn("refuse a connection", timeout(SURPLUS_TIME, copy));
    Some(Accepted { stream: Box::new(near), way: Way::Surplus, _seat: Some(seat) })
}

/// A node with TLS takes plain connections too, for probes and to tell callers of their mistake.
async fn open(stream: TcpStream, access: Arc<Access>) -> io::Result<(Box<dyn Connection>, Way)> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    let mut first = [0];
    stream.peek(&mut first).await?;
    match &access.keys().tls {
        Some(tls) if first == [HANDSHAKE] => Ok((Box::new(tls.acceptor.accept(stream).await?), Way::Tls)),
        _ => Ok((Box::new(stream), Way::Plain)),
    }
}

impl Connected for Accepted {
    type ConnectInfo = Way;

    fn connect_info(&self) -> Way {
        self.way
    }
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        all: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, all)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
