//! One port for gRPC, the same calls as JSON, and the plain routes.

mod call_metrics;
pub mod connections;
mod guard;
mod health;
mod intake;
mod operations;
mod plain;
mod revoking;
mod rows;
mod transcode;

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures::{FutureExt, Stream, StreamExt};
use http::{StatusCode, header};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::pb::health_server::HealthServer;
use tower::ServiceExt;
use weirgate_api::{DESCRIPTORS, Error, Reason, limits, text};

use self::connections::Accepted;
use crate::access::Access;
use crate::error::Result;
use crate::grpc;
use crate::services::Services;

const WINDOW_BYTES: u32 = 4 << 20;
/// These calls need no token.
const HEALTH_BYTES: usize = 1 << 10;
/// Another node carries all its readers on one.
const CALLS_ON_A_CONNECTION: u32 = 16_384;
/// A peer that does not answer a ping for this long is taken for gone.
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// Made when it is first asked for, since few nodes need it.
static REFLECTION: LazyLock<axum::Router> = LazyLock::new(|| {
    let builder = || {
        let builder = tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
        builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Routes::new(builder().build_v1().expect("the descriptors are built in"))
        .add_service(builder().build_v1alpha().expect("the descriptors are built in"))
        .into_axum_router()
});

/// Serves these connections until `stopping` is cancelled and their calls have ended.
///
/// The paths of `first` come before all others. Without it, only HTTP/2 is taken.
pub async fn serve(
    services: Arc<Services>,
    access: Arc<Access>,
    first: Option<axum::Router>,
    accepted: impl Stream<Item = Accepted>,
    stopping: CancellationToken,
) {
    let probes = first.clone().unwrap_or_default().fallback_service(plain::routes(services.clone()));
    let health = HealthServer::new(health::Service { routes: probes, stopping: stopping.clone() });
    let grpc = grpc::routes(services.clone()).add_service(health.max_decoding_message_size(HEALTH_BYTES));
    let grpc = grpc.prepare().into_axum_router();
    let transcode = {
        let grpc = grpc.clone();
        async move |request: Request| transcode::call(grpc, request).await.unwrap_or_else(error_response)
    };
    let plain = plain::routes(services).fallback(transcode).with_state::<()>(());
    let server = Server::builder()
        .accept_http1(first.is_some())
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(4 * WINDOW_BYTES)
        .max_frame_size(1 << 20)
        .max_concurrent_streams(CALLS_ON_A_CONNECTION)
        .http2_keepalive_interval(Some(PING_TIMEOUT))
        .http2_keepalive_timeout(Some(PING_TIMEOUT));
    let plain = first.unwrap_or_default().fallback_service(plain).with_state(());
    let routes = guard::guarded(access, move |request| match is_grpc(&request) {
        true if request.uri().path().starts_with("/grpc.reflection.") => route(&REFLECTION, request),
        true => route(&grpc, request),
        false => route(&plain, request),
    });
    let connections = accepted.map(io::Result::Ok);
    if let Err(error) = server.serve_with_incoming_shutdown(routes, connections, stopping.cancelled()).await {
        tracing::error!("the server has stopped taking calls: {error}");
    }
}

/// For a process that is no node, and guards its routes as one does.
pub async fn serve_only(routes: axum::Router, listener: TcpListener, access: Arc<Access>) {
    let connections = connections::of_tcp(listener, access.clone()).map(io::Result::Ok);
    let server = Server::builder().accept_http1(true);
    let routes = guard::guarded(access, move |request| route(&routes, request));
    if let Err(error) = server.serve_with_incoming(routes, connections).await {
        tracing::error!("probes are no longer answered: {error}");
    }
}

fn route(routes: &axum::Router, request: Request) -> impl Future<Output = Response> + use<> {
    routes.clone().oneshot(request).map(IntoResponse::into_response)
}

fn is_grpc(request: &Request) -> bool {
    request.headers().get(header::CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

/// Makes the response to a scrape, from metrics in Prometheus's text format.
fn metrics_response(text: String) -> Response {
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response()
}

/// Answers a scrape of a process that is no node, with all that it has registered.
pub fn metrics_of_process() -> Response {
    metrics_response(crate::metrics::encode(&[]))
}

fn error_json(error: &Error) -> Value {
    json!({"reason": error.reason().name(), "error": error.to_string()})
}

fn error_response(error: Error) -> Response {
    let status = StatusCode::from_u16(error.reason().http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
    (status, challenge, Json(error_json(&error))).into_response()
}

fn too_large() -> Error {
    let limit = text::size(limits::MESSAGE_BYTES as u64);
    Error::new(Reason::TooLarge, format!("a request may hold {limit}; send it in parts, or use `weirgate produce`"))
}

fn cut_short() -> Error {
    Error::invalid("the request's body was cut short; send it again")
}

async fn whole_body(body: axum::body::Body) -> Result<bytes::Bytes> {
    axum::body::to_bytes(body, limits::MESSAGE_BYTES).await.map_err(|error| {
        match error.into_inner().is::<http_body_util::LengthLimitError>() {
            true => too_large(),
            false => cut_short(),
        }
    })
}
