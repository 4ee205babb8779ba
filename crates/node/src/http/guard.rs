//! The guard stands before every route. It refuses other sites' pages, finds the caller, checks the caller's role, and
//! counts the call.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::response::Response;
use http::{HeaderValue, Method, Version};
use parking_lot::Mutex;
use tower::Service;
use weirgate_api::{Error, Reason};

use super::call_metrics::{CallOutcome, count_call};
use super::connections::{self, ConnectionKind};
use super::operations::operation_of;
use super::origin::{check_host, check_origin};
use super::{error_response, header_text, is_grpc, revoking, write_budget};
use crate::access::{Access, Caller, Need, Operation, Role, Token, Tokens};
use crate::error::Result;
use crate::peer_client::TOKEN_REFUSED_HEADER;

/// At most one denied call is logged in this time, so that a caller cannot flood the log.
const DENIAL_LOG_PAUSE: Duration = Duration::from_secs(1);

/// Returns a service that passes each request through the guard, and then to `next`.
///
/// The guard is a plain function and not a layer of the router, because each layer costs a call several allocations.
pub fn guarded<F: Future<Output = Response> + Send + 'static>(
    access: Arc<Access>,
    next: impl Fn(Request) -> F + Send + Sync + 'static,
) -> impl Service<http::Request<tonic::body::Body>, Response = Response, Error = Infallible, Future: Send + 'static>
+ Clone
+ Send
+ 'static {
    // The two share one `Arc`, so that each call has only one to clone.
    let shared = Arc::new((access, next));
    tower::service_fn(move |request: http::Request<tonic::body::Body>| {
        let shared = shared.clone();
        async move {
            let (access, next) = &*shared;
            Ok(guard(access, request.map(Body::new), next).await)
        }
    })
}

/// Answers one request, either with a refusal or through `next`, which finds the [`Caller`] among its extensions.
async fn guard<F: Future<Output = Response> + Send + 'static>(
    access: &Access,
    mut request: Request,
    next: impl Fn(Request) -> F,
) -> Response {
    let began = Instant::now();
    let operation = operation_of(request.uri().path());
    let is_grpc = is_grpc(&request);
    let is_head = request.method() == Method::HEAD;
    let refuse = |error| refusal(error, is_grpc, is_head);

    // A caller that lacks the role is kept all the same, so that the log can name its token.
    let (caller, admitted) = match find_caller(access, &request, operation.need()) {
        Ok(Some(caller)) => {
            let admitted = caller.check_operation(operation);
            (Some(caller), admitted)
        }
        Ok(None) => (None, Ok(())),
        Err(error) => (None, Err(error)),
    };
    if let Some(caller) = &caller {
        request.extensions_mut().insert(caller.clone());
    }
    let response = match admitted {
        Ok(()) if operation == Operation::Produce => {
            write_budget::within_budget(request, next).await.unwrap_or_else(refuse)
        }
        Ok(()) => next(request).await,
        Err(error) if operation == Operation::PeerCall && error.reason() == Reason::PermissionDenied => {
            let mut response = refuse(error);
            response.headers_mut().insert(TOKEN_REFUSED_HEADER, HeaderValue::from_static("1"));
            response
        }
        Err(error) => refuse(error),
    };

    let outcome = CallOutcome::of(&response);
    count_call(operation, outcome, began.elapsed());
    log_call(operation, caller.as_ref(), outcome);
    // A body of a known size is whole already, so there is nothing that a revoked token could cut off.
    let is_streaming = response.body().size_hint().exact().is_none();
    match caller {
        Some(Caller::WithToken(token)) if is_streaming => {
            revoking::until_revoked(response, token.revoked.clone(), is_grpc)
        }
        _ => response,
    }
}

/// Turns an error into the kind of response that the request expects. The response to a `HEAD` has no body.
fn refusal(error: Error, is_grpc: bool, is_head: bool) -> Response {
    if is_grpc {
        tonic::Status::from(error).into_http()
    } else if is_head {
        error_response(error).map(|_| Body::empty())
    } else {
        error_response(error)
    }
}

/// Logs which token has made a successful call that needs the role `admin`, and which calls were denied.
fn log_call(operation: Operation, caller: Option<&Caller>, outcome: CallOutcome) {
    let token_name = match caller {
        Some(Caller::Trusted) => return,
        Some(Caller::WithToken(token)) => Some(token.name.as_str()),
        None => None,
    };
    let call = operation.name();
    match (outcome, token_name) {
        (CallOutcome::Ok, Some(token)) if operation.need() == Need::Role(Role::Admin) => {
            tracing::info!("token {token} called {call}")
        }
        (CallOutcome::Denied, _) => log_denial(call, token_name),
        _ => {}
    }
}

/// Logs a denied call, unless another was logged less than [`DENIAL_LOG_PAUSE`] ago.
fn log_denial(call: &str, token_name: Option<&str>) {
    static LAST_LOGGED_AT: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last_logged_at = LAST_LOGGED_AT.lock();
    if last_logged_at.is_some_and(|time| time.elapsed() < DENIAL_LOG_PAUSE) {
        return;
    }
    *last_logged_at = Some(Instant::now());
    match token_name {
        Some(token) => tracing::warn!("{call} was denied to token {token}"),
        None => {
            tracing::warn!(
                "{call} was denied to a caller with no valid token, or whose address, Host or Origin is not allowed"
            )
        }
    }
}

/// Finds out who has made a call. Returns `None` for a call that anyone may make, whose caller does not matter.
///
/// It fails if the token is missing or unknown, or if the call has come in a way that this server does not accept.
fn find_caller(access: &Access, request: &Request, need: Need) -> Result<Option<Caller>> {
    let connection = request.extensions().get::<ConnectionKind>().copied().unwrap_or(ConnectionKind::Plain);
    let keys = access.keys();
    let is_open_to_all = need == Need::Nothing;
    match connection {
        ConnectionKind::Local => return Ok(Some(Caller::Trusted)),
        // Health probes are answered even over the limit, because a failed probe would get a busy node killed.
        ConnectionKind::OverLimit if is_open_to_all => return Ok(None),
        ConnectionKind::OverLimit => return Err(connections::too_many()),
        ConnectionKind::Plain | ConnectionKind::Tls => {}
    }

    let is_plain = connection == ConnectionKind::Plain;
    let lacks_tls = is_plain && keys.tls.is_some();
    // Probes need no TLS. But someone who opens the console with http:// is told of the mistake at its front page.
    let is_front_page = request.uri().path() == "/";
    if lacks_tls && (!is_open_to_all || is_front_page) {
        return Err(Error::invalid("this server takes calls only over TLS; write its address with https://"));
    }
    if is_open_to_all {
        return Ok(None);
    }
    if access.refuses_clients && need != Need::Role(Role::Node) {
        let advice = "call a `weirgate serve --kafka`, or start this `work` with --listen";
        return Err(Error::new(Reason::PermissionDenied, format!("this port is only for other nodes; {advice}")));
    }
    check_origin(request)?;
    if let Some(tokens) = &keys.tokens {
        return Ok(Some(Caller::WithToken(find_token(tokens, request)?)));
    }

    // With no tokens, the host's name must be checked wherever a browser could be misled about it. That is only over
    // plain HTTP/1: no browser speaks HTTP/2 without TLS, and with TLS the certificate vouches for the name.
    let is_plain_http1 = is_plain && request.version() < Version::HTTP_2;
    let may_name_any_host = access.takes_any_host && header_text(request, "origin").is_none();
    if is_plain_http1 && !may_name_any_host {
        check_host(access, request)?;
    }
    Ok(Some(Caller::Trusted))
}

/// Finds the token whose secret is in the request's header `Authorization: Bearer SECRET`.
fn find_token(tokens: &Tokens, request: &Request) -> Result<Arc<Token>> {
    let authorization = header_text(request, "authorization").and_then(|value| value.split_once(' '));
    let Some((_, secret)) = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
        let message =
            "this server needs a token; give one with WEIRGATE_TOKEN or --token, or as `Authorization: Bearer TOKEN`";
        return Err(Error::new(Reason::Unauthenticated, message));
    };
    tokens.find(secret.trim().as_bytes()).ok_or_else(|| {
        let message =
            "the server does not know that token; check that it is whole, and is in the server's --tokens file";
        Error::new(Reason::Unauthenticated, message)
    })
}
