//! Serves three things on one port: gRPC, the same calls as JSON (`transcode`), and a few plain routes (`plain`).
//!
//! Every request first passes the `guard`.

mod call_metrics;
pub mod connections;
mod guard;
mod health;
mod operations;
mod origin;
mod plain;
mod revoking;
mod rows;
mod transcode;
mod write_budget;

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

/// These are HTTP/2's flow-control windows, for one call and for a whole connection.
const CALL_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 4 * CALL_WINDOW_BYTES;
const MAX_FRAME_BYTES: u32 = 1 << 20;
/// A health request must be small, because anyone may send one without a token.
const MAX_HEALTH_REQUEST_BYTES: usize = 1 << 10;
/// The limit is high because another node relays all its readers over one connection, with a call for each.
const MAX_CALLS_PER_CONNECTION: u32 = 16_384;
/// The server pings a peer this often, and takes it for gone if it does not answer within the same time.
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// These routes serve gRPC reflection. They are built at their first use, because few nodes ever need them.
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
/// A path of `extra_routes` takes precedence over the same path of the node. If `extra_routes` is `None`, the server
/// speaks only HTTP/2.
pub async fn serve(
    services: Arc<Services>,
    access: Arc<Access>,
    extra_routes: Option<axum::Router>,
    accepted: impl Stream<Item = Accepted>,
    stopping: CancellationToken,
) {
    let probes = extra_routes.clone().unwrap_or_default().fallback_service(plain::routes(services.clone()));
    let health = HealthServer::new(health::HealthService { routes: probes, stopping: stopping.clone() });
    let grpc = grpc::routes(services.clone()).add_service(health.max_decoding_message_size(MAX_HEALTH_REQUEST_BYTES));
    let grpc = grpc.prepare().into_axum_router();
    let transcode = {
        let grpc = grpc.clone();
        async move |request: Request| transcode::call(grpc, request).await.unwrap_or_else(error_response)
    };
    let plain = plain::routes(services).fallback(transcode).with_state::<()>(());
    let server = Server::builder()
        .accept_http1(extra_routes.is_some())
        .initial_stream_window_size(CALL_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .http2_keepalive_interval(Some(PING_TIMEOUT))
        .http2_keepalive_timeout(Some(PING_TIMEOUT));
    let plain = extra_routes.unwrap_or_default().fallback_service(plain).with_state(());
    let routes = guard::guarded(access, move |request: Request| {
        if !is_grpc(&request) {
            route(&plain, request)
        } else if request.uri().path().starts_with("/grpc.reflection.") {
            route(&REFLECTION, request)
        } else {
            route(&grpc, request)
        }
    });
    let connections = accepted.map(io::Result::Ok);
    if let Err(error) = server.serve_with_incoming_shutdown(routes, connections, stopping.cancelled()).await {
        tracing::error!("the server has stopped taking calls: {error}");
    }
}

/// Serves only `routes`, behind the same guard as a node's. It is for a process that is not a node.
pub async fn serve_only(routes: axum::Router, listener: TcpListener, access: Arc<Access>) {
    let connections = connections::of_tcp(listener, access.clone()).map(io::Result::Ok);
    let server = Server::builder().accept_http1(true);
    let routes = guard::guarded(access, move |request| route(&routes, request));
    if let Err(error) = server.serve_with_incoming(routes, connections).await {
        tracing::error!("probes are no longer answered: {error}");
    }
}

/// Has `routes` answer one request.
fn route(routes: &axum::Router, request: Request) -> impl Future<Output = Response> + use<> {
    routes.clone().oneshot(request).map(IntoResponse::into_response)
}

fn is_grpc(request: &Request) -> bool {
    request.headers().get(header::CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

/// Returns a header's value, if the request has that header. A value that is not ASCII is returned as `?`, so that it
/// counts as present and matches nothing.
fn header_text<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or("?"))
}

/// Makes the response to a scrape, from metrics in Prometheus's text format.
fn metrics_response(text: String) -> Response {
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response()
}

/// Answers a scrape of a process that is not a node, with all the metrics that the process has registered.
pub fn metrics_of_process() -> Response {
    metrics_response(crate::metrics::encode(&[]))
}

fn error_json(error: &Error) -> Value {
    json!({"reason": error.reason().name(), "error": error.to_string()})
}

/// Makes the plain HTTP response for an error: the status that goes with its reason, and a body of JSON.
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

/// Reads a request's whole body. It fails if the body is over the limit for a message, or is cut short.
async fn whole_body(body: axum::body::Body) -> Result<bytes::Bytes> {
    axum::body::to_bytes(body, limits::MESSAGE_BYTES).await.map_err(|error| {
        let is_over_limit = error.into_inner().is::<http_body_util::LengthLimitError>();
        if is_over_limit { too_large() } else { cut_short() }
    })
}
