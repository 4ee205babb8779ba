//! Opens connections to one server.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use weirgate_tasks::Backoff;

use crate::security::Trust;
use crate::{Error, Reason, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// Called for the first connection, and again whenever one is lost.
pub type Dial = Arc<dyn Fn() -> BoxFuture<'static, Result<Box<dyn Connection>>> + Send + Sync>;

/// This says where a server is, and whether it is spoken to with TLS.
#[derive(Clone)]
pub struct Address {
    /// It has a scheme, a host and a port.
    pub origin: http::Uri,
}

impl Address {
    /// With no scheme, it is `https://` if `prefers_tls`.
    pub fn parse(url: &str, prefers_tls: bool) -> Result<Self> {
        if url.contains('@') {
            return Err(Error::invalid("a server's address has no user or password; give a token with --token"));
        }
        let uri = url.parse::<http::Uri>().ok().filter(|uri| uri.path().len() <= 1 && uri.query().is_none());
        let address = uri.and_then(|uri| {
            let scheme = uri.scheme_str().unwrap_or(if prefers_tls { "https" } else { "http" });
            let authority = uri.authority().filter(|_| ["http", "https"].contains(&scheme))?;
            let port = authority.port_u16().or((authority.as_str() == authority.host()).then_some(7420))?;
            let origin = format!("{scheme}://{}:{port}", authority.host()).parse().ok()?;
            Some(Self { origin })
        });
        address.ok_or_else(|| {
            Error::invalid(format!(
                "{url:?} is not a server's address; write it as http://HOST:PORT or https://HOST:PORT"
            ))
        })
    }

    pub fn is_secure(&self) -> bool {
        self.origin.scheme_str() == Some("https")
    }

    pub fn host_and_port(&self) -> &str {
        self.origin.authority().map_or("", |authority| authority.as_str())
    }

    pub fn dial(&self, trust: Option<Trust>) -> Dial {
        let address = self.clone();
        Arc::new(move || address.clone().connect_as_client(trust.clone()).boxed())
    }

    /// Connects as a client. The error tells a user how to reach a server.
    async fn connect_as_client(self, trust: Option<Trust>) -> Result<Box<dyn Connection>> {
        let address = self.host_and_port();
        self.connect(trust).await.map_err(|failure| match failure {
            ConnectFailure::Unreachable(cause) => {
                let message = format!(
                    "cannot reach a server at {address} ({cause}); start one with `weirgate serve`, \
                     name another with --server, or use --data DIR to need none"
                );
                Error::new(Reason::Unavailable, message)
            }
            ConnectFailure::Tls(error) => error,
        })
    }

    /// Opens a connection, with TLS if there is a `trust`.
    pub async fn connect(&self, trust: Option<Trust>) -> Result<Box<dyn Connection>, ConnectFailure> {
        let address = self.host_and_port();
        let open = async {
            let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
            stream.set_nodelay(true)?;
            io::Result::Ok(stream)
        };
        let stream = open.await.map_err(|error| ConnectFailure::Unreachable(error.kind()))?;
        let Some(trust) = trust else { return Ok(Box::new(stream)) };
        match timeout(CONNECT_TIMEOUT, trust.secure(self.origin.host().unwrap_or_default(), stream)).await {
            Ok(Ok(secured)) => Ok(Box::new(secured)),
            Ok(Err(cause)) => {
                let error = Error::new(Reason::Unavailable, format!("TLS with {address} failed: {cause}"));
                Err(ConnectFailure::Tls(error))
            }
            Err(_) => Err(ConnectFailure::Unreachable(io::ErrorKind::TimedOut)),
        }
    }
}

/// This says why a connection could not be opened.
pub enum ConnectFailure {
    /// Nothing answered at the address in time.
    Unreachable(io::ErrorKind),
    /// Something answered, and the TLS handshake with it failed.
    Tls(Error),
}

/// These are the pauses between tries to reach a server: brief at first, and never long.
pub const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));

#[test]
fn addresses() {
    for (url, expected) in
        [("http://db:1/", "db:1"), ("db:1", "db:1"), ("https://db:1", "db:1"), ("http://[::1]", "[::1]:7420")]
    {
        assert_eq!(Address::parse(url, false).unwrap().host_and_port(), expected);
    }
    for url in ["", "ftp://db:1", "http://me:secret@db:1", "http://db:1/v1", "http://db:99999", "a b"] {
        assert!(Address::parse(url, false).is_err_and(|error| !error.to_string().contains("secret")), "{url}");
    }
}
