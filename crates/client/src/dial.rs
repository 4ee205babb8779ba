//! Opens connections, and tells a call that never left from one that may have been carried out.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

use crate::hearing::HeardOut;
use crate::security::Trust;
use crate::{Error, Reason, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A server of a list that is silent for this long is used only if all are.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// A server that does not answer a ping for this long is taken for gone.
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const WINDOW_BYTES: u32 = 8 << 20;

pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// Called for the first connection, and again whenever one is lost.
pub type Dial = Arc<dyn Fn() -> BoxFuture<'static, Result<Box<dyn Connection>>> + Send + Sync>;

pub fn channel(dial: Dial) -> Channel {
    channel_with(dial, WINDOW_BYTES, 4 * WINDOW_BYTES)
}

/// For calls whose answers may be read slowly. Each takes little memory, and none holds another up.
pub fn patient_channel(dial: Dial) -> Channel {
    channel_with(dial, WINDOW_BYTES / 8, i32::MAX as u32)
}

fn channel_with(dial: Dial, call_window: u32, window: u32) -> Channel {
    Endpoint::from_static("http://localhost")
        .initial_stream_window_size(call_window)
        .initial_connection_window_size(window)
        .max_frame_size(1 << 20)
        .http2_keep_alive_interval(PING_TIMEOUT / 2)
        .keep_alive_timeout(PING_TIMEOUT)
        .connect_with_connector_lazy(tower::service_fn(move |_| dial().map_ok(HeardOut).map_ok(TokioIo::new)))
}

struct Server {
    host: String,
    /// With the port.
    address: String,
    is_secure: bool,
}

/// Tries each of a comma-separated list of servers, starting after the one last used.
pub fn tcp(servers: &str, trust: Option<Trust>) -> Result<Dial> {
    let servers: Arc<[Server]> = servers.split(',').map(|url| server(url.trim())).collect::<Result<_>>()?;
    if servers.iter().any(|server| server.is_secure != servers[0].is_secure) {
        return Err(Error::invalid("a failover would drop TLS; write https:// before every server, or before none"));
    }
    let trust = servers[0].is_secure.then(|| trust.unwrap_or_else(|| Trust::system_and(Vec::new())));
    let next = Arc::new(AtomicUsize::new(0));
    Ok(Arc::new(move || {
        let (servers, trust, next) = (servers.clone(), trust.clone(), next.clone());
        async move { first_that_answers(&servers, trust.as_ref(), &next).await }.boxed()
    }))
}

async fn first_that_answers(
    servers: &[Server],
    trust: Option<&Trust>,
    next: &AtomicUsize,
) -> Result<Box<dyn Connection>> {
    let (mut failures, mut silent, mut insecure) = (Vec::new(), None, None);
    for _ in servers {
        let Server { host, address, .. } = &servers[next.fetch_add(1, Relaxed) % servers.len()];
        match (connect(address).await, trust) {
            (Err(error), _) => failures.push(format!("{address} ({})", error.kind())),
            (Ok(stream), Some(trust)) => match timeout(CONNECT_TIMEOUT, trust.secure(host, stream)).await {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(cause)) => insecure = Some(format!("TLS with {address} failed: {cause}")),
                Err(_) => failures.push(format!("{address} (timed out)")),
            },
            (Ok(stream), None) if servers.len() == 1 || answers(address).await => return Ok(Box::new(stream)),
            (Ok(stream), None) => _ = silent.get_or_insert(stream),
        }
    }
    let unreached = || {
        format!(
            "cannot reach a server at {}; start one with `weirgate serve`, \
             name another with --server, or use --data DIR to need none",
            failures.join(" or ")
        )
    };
    silent
        .map(|stream| Box::new(stream) as _)
        .ok_or_else(|| Error::new(Reason::Unavailable, insecure.unwrap_or_else(unreached)))
}

async fn connect(address: &str) -> std::io::Result<TcpStream> {
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// The kernel takes connections for a server that is frozen. Any reply will do, even a refusal.
async fn answers(address: &str) -> bool {
    let ask = async {
        let mut stream = connect(address).await?;
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await?;
        stream.read_u8().await
    };
    timeout(ANSWER_TIMEOUT, ask).await.is_ok()
}

fn server(url: &str) -> Result<Server> {
    if url.contains('@') {
        return Err(Error::invalid("a server's address has no user or password; give a token with --token"));
    }
    let uri = url.parse::<http::Uri>().ok().filter(|uri| uri.path().len() <= 1 && uri.query().is_none());
    let server = uri.and_then(|uri| {
        let is_secure = ["http", "https"].iter().position(|scheme| *scheme == uri.scheme_str().unwrap_or("http"))? == 1;
        let authority = uri.authority()?;
        let port = authority.port_u16().or((authority.as_str() == authority.host()).then_some(7420))?;
        Some(Server { host: authority.host().into(), address: format!("{}:{port}", authority.host()), is_secure })
    });
    server.ok_or_else(|| {
        Error::invalid(format!("{url:?} is not a server's address; write it as http://HOST:PORT or https://HOST:PORT"))
    })
}

pub fn explain(status: Status) -> Error {
    for cause in std::iter::successors(std::error::Error::source(&status), |cause| cause.source()) {
        if let Some(error) = cause.downcast_ref::<Error>() {
            return error.clone();
        }
        let was_refused = |error: &h2::Error| {
            error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
        };
        if cause.downcast_ref().is_some_and(hyper::Error::is_canceled) || cause.downcast_ref().is_some_and(was_refused)
        {
            return Error::new(Reason::Unavailable, "the server closed the connection; check that it is running");
        }
    }
    status.into()
}

/// Waits between tries to reach a server: briefly at first, and never for long.
#[derive(Default)]
pub struct Backoff {
    tries: u32,
}

impl Backoff {
    pub async fn wait(&mut self) {
        let longest = (10u64 << self.tries.min(6)).min(500);
        self.tries += 1;
        tokio::time::sleep(Duration::from_millis(fastrand::u64(longest / 2..=longest))).await;
    }

    pub fn tries(&self) -> u32 {
        self.tries
    }
}

#[test]
fn addresses() {
    for (url, expected) in
        [("http://db:1/", "db:1"), ("db:1", "db:1"), ("https://db:1", "db:1"), ("http://[::1]", "[::1]:7420")]
    {
        assert_eq!(server(url).unwrap().address, expected);
    }
    for url in ["", "ftp://db:1", "http://me:secret@db:1", "http://db:1/v1", "http://db:99999", "a b"] {
        assert!(server(url).is_err_and(|error| !error.to_string().contains("secret")), "{url}");
    }
}
