//! Sends each call to one of the client's servers, and leaves a server that cannot serve for one that can.
//!
//! With several servers, the one in use is asked for its health once a second. A node that has lost Kafka still takes
//! connections, and the kernel takes them for one that is frozen, so nothing less would show either.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use http::{Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Endpoint;
use tonic::{Code, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tower::{BoxError, Service, ServiceExt};
use weirgate_tasks::catch_panic;

use crate::dial::{Address, Dial};
use crate::half_close::HalfClose;
use crate::security::{Bearer, Trust};
use crate::{Error, Reason, Result};

/// A server that does not answer a ping for this long is taken for gone.
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const WINDOW_BYTES: u32 = 8 << 20;
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// How long a server has to say that it is healthy: to be chosen, and to stay in use.
const CHOICE_TIMEOUT: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);
/// Calls to a server that has been left get this long to end.
const LEAVE_GRACE: Duration = Duration::from_secs(2);

/// This is a way to some servers, which connects when it is first used. Clones share it.
#[derive(Clone)]
pub struct Channel(Arc<Servers>);

struct Servers {
    all: Vec<Server>,
    choice: Mutex<Choice>,
    /// It is held while a server is being chosen.
    choosing: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, Default)]
struct Choice {
    index: usize,
    /// If not, the servers are checked before the next call.
    is_trusted: bool,
}

#[derive(Clone)]
struct Server {
    origin: Uri,
    transport: tonic::transport::Channel,
    /// It ends the connections that have been made so far.
    hang_up: Arc<Mutex<CancellationToken>>,
}

/// From the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Serving,
    NotServing,
    Silent,
    Unreachable,
}

impl Channel {
    /// `servers` is a comma-separated list. With a `trust` they must all have TLS.
    pub fn to_servers(servers: &str, trust: Option<Trust>) -> Result<Self> {
        let parse = |url: &str| Address::parse(url.trim(), trust.is_some());
        let addresses = servers.split(',').map(parse).collect::<Result<Vec<_>>>()?;
        let has_plain = addresses.iter().any(|address| !address.is_secure());
        if has_plain && trust.is_some() {
            let advice = "write https://, or give no --tls-ca and unset WEIRGATE_TLS_CA";
            return Err(Error::invalid(format!("a TLS authority is given, but http:// would use no TLS; {advice}")));
        }
        if has_plain && addresses.iter().any(Address::is_secure) {
            return Err(Error::invalid(
                "a failover would drop TLS; write https:// before every server, or before none",
            ));
        }
        let trust = (!has_plain).then(|| trust.unwrap_or_else(|| Trust::system_and(Vec::new())));
        let server = |address: &Address| Server::new(address.origin.clone(), address.dial(trust.clone()), false);
        let channel = Self::of(addresses.iter().map(server).collect());
        if addresses.len() > 1 {
            let servers = Arc::downgrade(&channel.0);
            tokio::spawn(async move {
                // The checks keep no state of their own, so after a panic they simply start again.
                while catch_panic("check the servers' health", Servers::keep_checking(servers.clone())).await.is_err() {
                }
            });
        }
        Ok(channel)
    }

    /// If it `is_patient`, answers may be read slowly: each takes little memory, and none holds another up.
    pub fn to_one(origin: Uri, dial: Dial, is_patient: bool) -> Self {
        Self::of(vec![Server::new(origin, dial, is_patient)])
    }

    fn of(all: Vec<Server>) -> Self {
        Self(Arc::new(Servers { all, choice: Mutex::default(), choosing: Default::default() }))
    }
}

impl Service<Request<Body>> for Channel {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let servers = self.0.clone();
        async move {
            let index = servers.choose().await?;
            let answer = servers.all[index].clone().send(request).await;
            let is_unavailable = |response: &Response<Body>| {
                response
                    .headers()
                    .get("grpc-status")
                    .is_some_and(|code| Code::from_bytes(code.as_bytes()) == Code::Unavailable)
            };
            if answer.as_ref().map_or(true, is_unavailable) {
                servers.choice.lock().is_trusted = false;
            }
            answer
        }
        .boxed()
    }
}

impl Servers {
    fn trusted(&self) -> Option<usize> {
        let Choice { index, is_trusted } = *self.choice.lock();
        (is_trusted || self.all.len() == 1).then_some(index)
    }

    async fn choose(self: &Arc<Self>) -> Result<usize> {
        if let Some(index) = self.trusted() {
            return Ok(index);
        }
        let _alone = self.choosing.lock().await;
        if let Some(index) = self.trusted() {
            return Ok(index);
        }
        let present = self.choice.lock().index;
        let (mut best, mut failures) = ((Health::Unreachable, present), Vec::new());
        for index in (present..self.all.len()).chain(0..present) {
            let health = self.all[index].health(CHOICE_TIMEOUT).await;
            let health = health.map_err(|error| failures.push(error)).unwrap_or(Health::Unreachable);
            // Among equals, another is better than the one that has just failed.
            if health < best.0 || health == best.0 && best.1 == present {
                best = (health, index);
            }
            if best.0 == Health::Serving {
                break;
            }
        }
        if best.0 == Health::Unreachable {
            let causes = Vec::from_iter(failures.iter().map(Error::to_string));
            return Err(Error::new(Reason::Unavailable, causes.join("\n")));
        }
        self.move_to(best.1);
        Ok(best.1)
    }

    fn move_to(self: &Arc<Self>, index: usize) {
        let left = std::mem::replace(&mut *self.choice.lock(), Choice { index, is_trusted: true }).index;
        if left == index {
            return;
        }
        let servers = Arc::downgrade(self);
        tokio::spawn(catch_panic("hang up on a server", async move {
            sleep(LEAVE_GRACE).await;
            if let Some(servers) = servers.upgrade().filter(|servers| servers.choice.lock().index != left) {
                std::mem::take(&mut *servers.all[left].hang_up.lock()).cancel();
            }
        }));
    }

    /// It ends with the client.
    async fn keep_checking(servers: Weak<Self>) {
        loop {
            sleep(CHECK_EVERY).await;
            let Some(servers) = servers.upgrade() else { return };
            let present = servers.choice.lock().index;
            if servers.all[present].health(CHECK_TIMEOUT).await == Ok(Health::Serving) {
                continue;
            }
            for index in (present + 1..servers.all.len()).chain(0..present) {
                if servers.all[index].health(CHOICE_TIMEOUT).await == Ok(Health::Serving) {
                    servers.move_to(index);
                    break;
                }
            }
        }
    }
}

impl Server {
    fn new(origin: Uri, dial: Dial, is_patient: bool) -> Self {
        let (call_window, window) =
            if is_patient { (WINDOW_BYTES / 8, i32::MAX as u32) } else { (WINDOW_BYTES, 4 * WINDOW_BYTES) };
        let hang_up = Arc::new(Mutex::new(CancellationToken::new()));
        let latest_hang_up = hang_up.clone();
        let connect = move |_| {
            let hang_up = latest_hang_up.lock().clone();
            dial().map_ok(|connection| TokioIo::new(HalfClose::new(connection, hang_up)))
        };
        // The endpoint's own address is not used, since `connect` does the dialling and the TLS.
        let transport = Endpoint::from_static("http://localhost")
            .origin(origin.clone())
            .initial_stream_window_size(call_window)
            .initial_connection_window_size(window)
            .max_frame_size(1 << 20)
            .http2_keep_alive_interval(PING_TIMEOUT / 2)
            .keep_alive_timeout(PING_TIMEOUT)
            .connect_with_connector_lazy(tower::service_fn(connect));
        Self { origin, transport, hang_up }
    }

    async fn send(self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let response = self.transport.oneshot(request).await?;
        let content_type = response.headers().get(http::header::CONTENT_TYPE);
        if content_type.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
            Ok(response)
        } else {
            Err(not_weirgate(&self.origin, response.status()).into())
        }
    }

    async fn health(&self, patience: Duration) -> Result<Health> {
        let mut client = HealthClient::new(self.transport.clone());
        match timeout(patience, client.check(HealthCheckRequest::default())).await {
            Ok(Ok(answer)) if answer.get_ref().status() == ServingStatus::Serving => Ok(Health::Serving),
            Ok(Err(status)) if std::error::Error::source(&status).is_some() => Err(explain(status)),
            // A proxy that refuses this call may still let others through.
            Ok(_) => Ok(Health::NotServing),
            Err(_) => Ok(Health::Silent),
        }
    }
}

fn not_weirgate(origin: &Uri, status: StatusCode) -> Error {
    let reason = match status.as_u16() {
        401 => Reason::Unauthenticated,
        403 => Reason::PermissionDenied,
        413 => Reason::TooLarge,
        300..500 => Reason::Unavailable,
        // The proxy may have passed the call on.
        _ => Reason::Interrupted,
    };
    let (server, advice) =
        (origin.authority().map_or("", |at| at.as_str()), "check the address, and any proxy's route for gRPC");
    Error::new(reason, format!("what answered at {server} is not weirgate: it said HTTP {status}; {advice}"))
}

/// Tells a call that never left from one that may have been carried out.
pub fn explain(status: Status) -> Error {
    for cause in std::iter::successors(std::error::Error::source(&status), |cause| cause.source()) {
        if let Some(error) = cause.downcast_ref::<Error>() {
            return error.clone();
        }
        let h2 = cause.downcast_ref::<h2::Error>();
        // The first bytes of any other protocol read as a frame that is too large.
        if h2.is_some_and(|error| error.is_library() && error.reason() == Some(h2::Reason::FRAME_SIZE_ERROR)) {
            let advice = "if it has TLS, write https://; otherwise check the address, and any proxy's route for gRPC";
            return Error::new(
                Reason::Unavailable,
                format!("what answered is not weirgate, or not in plain HTTP/2; {advice}"),
            );
        }
        let was_refused = |error: &h2::Error| {
            error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
        };
        if cause.downcast_ref().is_some_and(hyper::Error::is_canceled) || h2.is_some_and(was_refused) {
            let advice =
                "check that it is running. One that always does so is not weirgate, or is a proxy without HTTP/2";
            return Error::new(Reason::Unavailable, format!("the server closed the connection; {advice}"));
        }
    }
    status.into()
}

/// Gives the error for a streaming call that the server ended while more was expected.
pub fn ended_early() -> Error {
    Error::new(Reason::Interrupted, "the server ended the call")
}

/// This is a channel whose calls bear a token, if there is one.
pub type Calls = InterceptedService<Channel, Bearer>;

impl Bearer {
    pub fn on(&self, channel: Channel) -> Calls {
        InterceptedService::new(channel, self.clone())
    }
}
