//! The gRPC transport, which sends each call to one of the client's servers.
//!
//! `server` connects to one server, `failover` chooses the server, and `errors` works out what a failed call means.

mod errors;
mod failover;
mod server;

use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response, Uri};
use tonic::Code;
use tonic::body::Body;
use tonic::service::interceptor::InterceptedService;
use tower::{BoxError, Service};

pub use self::errors::{ended_early, explain};
use self::failover::Servers;
use self::server::{FlowWindows, Server};
use crate::dial::{Address, Dial};
use crate::security::{Bearer, Trust};
use crate::{Error, Result};

/// A gRPC channel to one or more servers. It connects when it is first used, and its clones share its connections.
#[derive(Clone)]
pub struct Channel {
    servers: Arc<Servers>,
}

/// A channel that adds the client's token, if it has one, to each call.
pub type Calls = InterceptedService<Channel, Bearer>;

impl Channel {
    /// Returns a channel that fails over among `servers`, which is a comma-separated list of addresses.
    ///
    /// Either all of the servers must have TLS, or none. If `trust` is given they all must, and otherwise those with
    /// TLS are checked against the system's authorities.
    pub fn to_servers(servers: &str, trust: Option<Trust>) -> Result<Self> {
        let prefers_tls = trust.is_some();
        let parse = |url: &str| Address::parse(url.trim(), prefers_tls);
        let addresses = servers.split(',').map(parse).collect::<Result<Vec<_>>>()?;
        let trust = choose_trust(&addresses, trust)?;
        let to_server =
            |address: &Address| Server::new(address.origin.clone(), address.dial(trust.clone()), FlowWindows::NORMAL);
        let servers = Servers::new(addresses.iter().map(to_server).collect());
        if addresses.len() > 1 {
            servers.start_health_checks();
        }
        Ok(Self { servers })
    }

    /// Returns a channel to the one server that `dial` connects to. `origin` is the address that the calls name.
    ///
    /// Set `is_patient` if responses may be read slowly. Each call then buffers little, and none holds up another.
    pub fn to_one(origin: Uri, dial: Dial, is_patient: bool) -> Self {
        let windows = if is_patient { FlowWindows::FOR_SLOW_READERS } else { FlowWindows::NORMAL };
        Self { servers: Servers::new(vec![Server::new(origin, dial, windows)]) }
    }
}

/// Returns the authorities that the servers' certificates are checked against, or `None` if the servers have no TLS.
///
/// Fails if a server without TLS is named together with a `given` authority, or with a server that has TLS.
fn choose_trust(addresses: &[Address], given: Option<Trust>) -> Result<Option<Trust>> {
    if addresses.iter().all(Address::is_secure) {
        return Ok(Some(given.unwrap_or_else(|| Trust::system_and(Vec::new()))));
    }
    if given.is_some() {
        let advice = "write https://, or give no --tls-ca and unset WEIRGATE_TLS_CA";
        return Err(Error::invalid(format!("a TLS authority is given, but http:// would use no TLS; {advice}")));
    }
    if addresses.iter().any(Address::is_secure) {
        return Err(Error::invalid("a failover would drop TLS; write https:// before every server, or before none"));
    }
    Ok(None)
}

impl Service<Request<Body>> for Channel {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    /// Sends the call to the server that is in use. A call that does not reach a working server is not repeated here,
    /// but it makes the next call check the servers first.
    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let servers = self.servers.clone();
        async move {
            let server = servers.choose().await?.clone();
            let result = server.send(request).await;
            let has_failed = match &result {
                Ok(response) => says_unavailable(response),
                Err(_) => true,
            };
            if has_failed {
                servers.doubt_choice();
            }
            result
        }
        .boxed()
    }
}

/// Returns true if the server refused the call at once, with the gRPC status `UNAVAILABLE`.
fn says_unavailable(response: &Response<Body>) -> bool {
    let status = response.headers().get("grpc-status");
    status.is_some_and(|code| Code::from_bytes(code.as_bytes()) == Code::Unavailable)
}

impl Bearer {
    /// Wraps `channel` so that each call on it carries this token.
    pub fn on(&self, channel: Channel) -> Calls {
        InterceptedService::new(channel, self.clone())
    }
}
