//! Parses a server's address, and opens TCP and TLS connections to it.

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

/// The TCP connection and the TLS handshake may each take this long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// An address that names no port has this one.
const DEFAULT_PORT: u16 = 7420;

/// The pauses between tries to reach a server. They are brief at first, and never long.
pub const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));
/// A loop that retries for ever warns once it has taken this many pauses, so that a brief failure logs nothing.
pub const PAUSES_BEFORE_WARNING: u32 = 3;

/// Any stream of bytes to a server, such as TCP, TLS or a Unix socket.
pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// A function that opens a connection. A channel calls it for its first connection, and again whenever one is lost.
pub type Dial = Arc<dyn Fn() -> BoxFuture<'static, Result<Box<dyn Connection>>> + Send + Sync>;

/// Says where a server is, and whether connections to it use TLS.
#[derive(Clone)]
pub struct Address {
    /// The server's URL, which always has a scheme, a host and a port.
    pub origin: http::Uri,
}

impl Address {
    /// Parses `[SCHEME://]HOST[:PORT]`. With no scheme, the address is `https://` if `prefers_tls`, and else `http://`.
    pub fn parse(url: &str, prefers_tls: bool) -> Result<Self> {
        // This is checked first, because the other error quotes the address, and would show a password in it.
        if url.contains('@') {
            return Err(Error::invalid("a server's address has no user or password; give a token with --token"));
        }
        let origin = parse_origin(url, prefers_tls).ok_or_else(|| {
            Error::invalid(format!(
                "{url:?} is not a server's address; write it as http://HOST:PORT or https://HOST:PORT"
            ))
        })?;
        Ok(Self { origin })
    }

    /// Returns true if connections to the server use TLS.
    pub fn is_secure(&self) -> bool {
        self.origin.scheme_str() == Some("https")
    }

    pub fn host_and_port(&self) -> &str {
        self.origin.authority().map_or("", |authority| authority.as_str())
    }

    /// Returns a function that connects to this address, with TLS if there is a `trust`.
    pub fn dial(&self, trust: Option<Trust>) -> Dial {
        let address = self.clone();
        Arc::new(move || address.clone().connect_as_client(trust.clone()).boxed())
    }

    /// Opens a connection as [`Self::connect`] does, with an error that tells a client's user how to reach a server.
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
        match timeout(CONNECT_TIMEOUT, trust.handshake(self.origin.host().unwrap_or_default(), stream)).await {
            Ok(Ok(secured)) => Ok(Box::new(secured)),
            Ok(Err(cause)) => {
                let error = Error::new(Reason::Unavailable, format!("TLS with {address} failed: {cause}"));
                Err(ConnectFailure::Tls(error))
            }
            Err(_) => Err(ConnectFailure::Unreachable(io::ErrorKind::TimedOut)),
        }
    }
}

/// Returns `url` with its scheme and port filled in. Returns `None` if it has a path, a query, an invalid port, or a
/// scheme other than `http` and `https`.
fn parse_origin(url: &str, prefers_tls: bool) -> Option<http::Uri> {
    let uri = url.parse::<http::Uri>().ok()?;
    let has_path_or_query = uri.path().len() > 1 || uri.query().is_some();
    let default_scheme = if prefers_tls { "https" } else { "http" };
    let scheme = uri.scheme_str().unwrap_or(default_scheme);
    if has_path_or_query || !matches!(scheme, "http" | "https") {
        return None;
    }
    let authority = uri.authority()?;
    let names_port = authority.as_str() != authority.host();
    let port = if names_port { authority.port_u16()? } else { DEFAULT_PORT };
    format!("{scheme}://{}:{port}", authority.host()).parse().ok()
}

/// Says why a connection could not be opened.
pub enum ConnectFailure {
    /// Nothing answered at the address in time.
    Unreachable(io::ErrorKind),
    /// Something answered, and the TLS handshake with it failed.
    Tls(Error),
}

#[test]
fn an_address_is_a_host_and_a_port_and_no_error_shows_a_password() {
    let valid = [("http://db:1/", "db:1"), ("db:1", "db:1"), ("https://db:1", "db:1"), ("http://[::1]", "[::1]:7420")];
    for (url, expected) in valid {
        assert_eq!(Address::parse(url, false).unwrap().host_and_port(), expected);
    }
    for url in ["", "ftp://db:1", "http://me:secret@db:1", "http://db:1/v1", "http://db:99999", "a b"] {
        assert!(Address::parse(url, false).is_err_and(|error| !error.to_string().contains("secret")), "{url}");
    }
}
