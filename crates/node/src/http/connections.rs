//! Accepts connections, does their TLS handshakes, and limits how many are open at once.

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

/// A new connection must send its first byte, and finish any TLS handshake, within this time.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A TLS client always sends this byte first.
const TLS_FIRST_BYTE: u8 = 22;
/// TCP begins to probe a connection that has been idle this long. HTTP/1 has no pings, so nothing else would find a
/// peer that has vanished.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);
/// After `accept` has failed, the next try waits this long. Most likely too many files are open, and that takes time
/// to pass.
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);
/// A connection that is over the limit gets this long for its handshake, and this long again to hear the refusal.
const OVER_LIMIT_TIMEOUT: Duration = Duration::from_secs(2);
const OVER_LIMIT_PIPE_BYTES: usize = 16 << 10;
/// The limit on connections is never higher than this, however many files the process may open.
const HIGHEST_CONNECTION_LIMIT: u64 = 20_000;

/// Connections may use half of the files that the process may have open. The other half is kept for the log.
static MAX_CONNECTIONS: LazyLock<u64> = LazyLock::new(|| {
    let max_open_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (max_open_files / 2).min(HIGHEST_CONNECTION_LIMIT)
});
static CONNECTION_PERMITS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*MAX_CONNECTIONS as usize));
/// A few more connections are accepted for a moment, to tell their callers of the limit. Any others are just closed.
static OVER_LIMIT_PERMITS: Semaphore = Semaphore::const_new(64);

/// Returns the error for a call on a connection that is over the limit.
pub fn too_many() -> Error {
    let most = text::number(*MAX_CONNECTIONS);
    let message = format!("the server has {most} connections, and takes no more; close some, or share one among calls");
    Error::new(Reason::Unavailable, message)
}

/// The server puts this among the extensions of each request, so that the guard knows how the request came.
#[derive(Clone, Copy, PartialEq)]
pub enum ConnectionKind {
    /// The connection is TCP without TLS.
    Plain,
    Tls,
    /// The connection came through the socket in the data folder, or from this process.
    Local,
    /// The server had too many connections already, so this one is about to be closed.
    OverLimit,
}

/// This connection is ready to be served. Its TLS handshake, if it has one, is done.
pub struct Accepted {
    stream: Box<dyn Connection>,
    kind: ConnectionKind,
    /// The connection counts against the limit until this is dropped. A local connection does not count.
    _permit: Option<SemaphorePermit<'static>>,
}

impl Accepted {
    pub fn local(stream: UnixStream) -> Self {
        Self { stream: Box::new(stream), kind: ConnectionKind::Local, _permit: None }
    }
}

/// Returns what `accept` returned, or logs its failure and returns `None` after a pause.
async fn ok_or_pause<T>(accepted: io::Result<T>) -> Option<T> {
    if let Err(error) = &accepted {
        tracing::warn!("cannot accept a connection: {error}");
        tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
    }
    accepted.ok()
}

/// Accepts connections on a Unix socket, for ever.
pub fn of_unix(listener: UnixListener) -> impl Stream<Item = Accepted> {
    async_stream::stream! {
        loop {
            if let Some((stream, _)) = ok_or_pause(listener.accept().await).await {
                yield Accepted::local(stream);
            }
        }
    }
}

/// Accepts connections on a TCP port, for ever, and yields each one once its handshake is done.
pub fn of_tcp(listener: TcpListener, access: Arc<Access>) -> impl Stream<Item = Accepted> {
    let admissions = async_stream::stream! {
        loop {
            if let Some((stream, _)) = ok_or_pause(listener.accept().await).await {
                yield admit(stream, access.clone());
            }
        }
    };
    // All the handshakes run side by side, so those that stall hold up no other.
    admissions.buffer_unordered(usize::MAX).filter_map(async |admitted| admitted)
}

/// Counts a new connection against the limit, and does its handshake. Returns `None` if the connection was closed.
async fn admit(stream: TcpStream, access: Arc<Access>) -> Option<Accepted> {
    let Ok(permit) = CONNECTION_PERMITS.try_acquire() else { return admit_over_limit(stream, access).await };
    let (stream, kind) = timeout(HANDSHAKE_TIMEOUT, handshake(stream, access)).await.ok()?.ok()?;
    Some(Accepted { stream, kind, _permit: Some(permit) })
}

/// Admits a connection that is over the limit, for just long enough to answer a probe or to refuse a call.
async fn admit_over_limit(stream: TcpStream, access: Arc<Access>) -> Option<Accepted> {
    let permit = OVER_LIMIT_PERMITS.try_acquire().ok()?;
    let (mut stream, _) = timeout(OVER_LIMIT_TIMEOUT, handshake(stream, access)).await.ok()?.ok()?;
    // The server gets only a pipe to the connection. The task that copies between them closes both when time is up.
    let (server_end, mut client_end) = tokio::io::duplex(OVER_LIMIT_PIPE_BYTES);
    let copy = async move { tokio::io::copy_bidirectional(&mut stream, &mut client_end).await };
    crate::tasks::spawn("refuse a connection", timeout(OVER_LIMIT_TIMEOUT, copy));
    Some(Accepted { stream: Box::new(server_end), kind: ConnectionKind::OverLimit, _permit: Some(permit) })
}

/// Sets a connection's TCP options, and does a TLS handshake if the node has TLS and the client begins one.
///
/// A node with TLS takes plain connections too, to answer probes and to tell other callers of their mistake.
async fn handshake(stream: TcpStream, access: Arc<Access>) -> io::Result<(Box<dyn Connection>, ConnectionKind)> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_AFTER))?;
    let mut first = [0];
    stream.peek(&mut first).await?;
    match &access.keys().tls {
        Some(tls) if first == [TLS_FIRST_BYTE] => {
            Ok((Box::new(tls.acceptor.accept(stream).await?), ConnectionKind::Tls))
        }
        _ => Ok((Box::new(stream), ConnectionKind::Plain)),
    }
}

impl Connected for Accepted {
    type ConnectInfo = ConnectionKind;

    fn connect_info(&self) -> ConnectionKind {
        self.kind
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
