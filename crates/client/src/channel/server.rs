//! The HTTP/2 transport to one server, and that server's health check.

use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use http::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tower::{BoxError, ServiceExt};

use super::errors::{explain, not_weirgate};
use crate::Result;
use crate::dial::Dial;
use crate::half_close::HalfClose;

/// A connection is closed if the server does not answer a ping within this time.
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_FRAME_BYTES: u32 = 1 << 20;

/// The sizes of HTTP/2's flow-control windows, which limit how much the server may send that has not been read.
#[derive(Clone, Copy)]
pub struct FlowWindows {
    call_bytes: u32,
    connection_bytes: u32,
}

impl FlowWindows {
    pub const NORMAL: Self = Self { call_bytes: 8 << 20, connection_bytes: 32 << 20 };
    /// Each call buffers little, and the connection's window is the largest that HTTP/2 allows. So calls whose
    /// responses are not being read cannot fill that window and hold up the others.
    pub const FOR_SLOW_READERS: Self = Self { call_bytes: 1 << 20, connection_bytes: i32::MAX as u32 };
}

/// The transport to one server. It connects when it is first used, and again whenever its connection is lost.
#[derive(Clone)]
pub struct Server {
    origin: Uri,
    transport: tonic::transport::Channel,
    /// Each new connection gets a clone of this token. Cancelling the token ends those connections.
    hang_up_token: Arc<Mutex<CancellationToken>>,
}

/// The result of a health check. The variants are in order from best to worst, so a lesser value is healthier.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Serving,
    /// Something answered the check, but did not say that the server is serving.
    NotServing,
    /// The check got no answer in time.
    Silent,
    /// The connection could not be opened, or broke.
    Unreachable,
}

impl Server {
    pub fn new(origin: Uri, dial: Dial, windows: FlowWindows) -> Self {
        let hang_up_token = Arc::new(Mutex::new(CancellationToken::new()));
        let latest_token = hang_up_token.clone();
        let connect = move |_| {
            let token = latest_token.lock().clone();
            dial().map_ok(|connection| TokioIo::new(HalfClose::new(connection, token)))
        };
        // The endpoint's own address is not used, since `connect` does the dialling and the TLS.
        let transport = Endpoint::from_static("http://localhost")
            .origin(origin.clone())
            .initial_stream_window_size(windows.call_bytes)
            .initial_connection_window_size(windows.connection_bytes)
            .max_frame_size(MAX_FRAME_BYTES)
            .http2_keep_alive_interval(PING_TIMEOUT / 2)
            .keep_alive_timeout(PING_TIMEOUT)
            .connect_with_connector_lazy(tower::service_fn(connect));
        Self { origin, transport, hang_up_token }
    }

    /// Ends the connections that have been made so far. Later connections get a new token, and are not affected.
    pub fn hang_up(&self) {
        let mut token = self.hang_up_token.lock();
        token.cancel();
        *token = CancellationToken::new();
    }

    /// Sends one call. Fails if the response is not gRPC, as when a proxy or another web server has answered.
    pub async fn send(self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let response = self.transport.oneshot(request).await?;
        let content_type = response.headers().get(http::header::CONTENT_TYPE);
        if content_type.is_some_and(|content_type| content_type.as_bytes().starts_with(b"application/grpc")) {
            Ok(response)
        } else {
            Err(not_weirgate(&self.origin, response.status()).into())
        }
    }

    /// Asks the server for its health, and waits up to `timeout` for the answer.
    ///
    /// If the server cannot be reached, this returns the cause as an error, and not [`Health::Unreachable`].
    pub async fn check_health(&self, timeout: Duration) -> Result<Health> {
        let mut client = HealthClient::new(self.transport.clone());
        match tokio::time::timeout(timeout, client.check(HealthCheckRequest::default())).await {
            Ok(Ok(answer)) if answer.get_ref().status() == ServingStatus::Serving => Ok(Health::Serving),
            // A status has a source only if the transport failed, and not if the other end sent that status.
            Ok(Err(status)) if std::error::Error::source(&status).is_some() => Err(explain(status)),
            // A refusal is not counted as unreachable, because a proxy that refuses this call may let others through.
            Ok(_) => Ok(Health::NotServing),
            Err(_) => Ok(Health::Silent),
        }
    }

    /// Returns true if the server says within `timeout` that it is serving.
    pub async fn is_serving(&self, timeout: Duration) -> bool {
        self.check_health(timeout).await == Ok(Health::Serving)
    }
}
