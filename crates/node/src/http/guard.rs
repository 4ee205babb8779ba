//! Stands before every route. It refuses other sites' pages, finds the caller, checks its role, and counts the call.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::response::Response;
use http::uri::Authority;
use http::{HeaderValue, Method, Version, header};
use parking_lot::Mutex;
use tower::Service;
use weirgate_api::text::{cut, printable};
use weirgate_api::{Error, Reason};

use super::call_metrics::{CallOutcome, count_call};
use super::connections::{self, Way};
use super::operations::operation_of;
use super::{error_response, intake, is_grpc, revoking};
use crate::access::{Access, Caller, Need, Operation, Role};
use crate::error::Result;
use crate::peer_client::TOKEN_REFUSED_HEADER;

/// Puts the guard before `next`. It is a plain function, since each layer of a router costs a call several allocations.
pub fn guarded<F: Future<Output = Response> + Send + 'static>(
    access: Arc<Access>,
    next: impl Fn(Request) -> F + Send + Sync + 'static,
) -> impl Service<http::Request<tonic::body::Body>, Response = Response, Error = Infallible, Future: Send + 'static>
+ Clone
+ Send
+ 'static {
    let shared = Arc::new((access, next));
    tower::service_fn(move |request: http::Request<tonic::body::Body>| {
        let shared = shared.clone();
        async move { Ok(guard(&shared.0, request.map(Body::new), &shared.1).await) }
    })
}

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

    let found = find_caller(access, &request, operation.need());
    let caller = found.clone().ok().flatten();
    let admitted = found.and_then(|caller| caller.map_or(Ok(()), |caller| caller.check_operation(operation)));
    if let Some(caller) = &caller {
        request.extensions_mut().insert(caller.clone());
    }
    let response = match admitted {
        Ok(()) if operation == Operation::Produce => intake::within_budget(request, next).await.unwrap_or_else(refuse),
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
        Some(Caller::Bearing(token)) if is_streaming => {
            revoking::until_revoked(response, token.revoked.clone(), is_grpc)
        }
        _ => response,
    }
}

fn refusal(error: Error, is_grpc: bool, is_head: bool) -> Response {
    if is_grpc {
        tonic::Status::from(error).into_http()
    } else if is_head {
        error_response(error).map(|_| Body::empty())
    } else {
        error_response(error)
    }
}

/// Logs which token has changed something, and at most once a second, which was denied.
fn log_call(operation: Operation, caller: Option<&Caller>, outcome: CallOutcome) {
    static LAST_DENIAL: Mutex<Option<Instant>> = Mutex::new(None);
    let token = match caller {
        Some(Caller::Trusted) => return,
        Some(Caller::Bearing(token)) => Some(&token.name),
        None => None,
    };
    let call = operation.name();
    match (outcome, token) {
        (CallOutcome::Ok, Some(token)) if operation.need() == Need::Role(Role::Admin) => {
            tracing::info!("token {token} called {call}")
        }
        (CallOutcome::Denied, _) => {
            let mut last_denial = LAST_DENIAL.lock();
            if last_denial.is_some_and(|time| time.elapsed() < Duration::from_secs(1)) {
                return;
            }
            *last_denial = Some(Instant::now());
            match token {
                Some(token) => tracing::warn!("{call} was denied to token {token}"),
                None => tracing::warn!(
                    "{call} was denied to a caller with no valid token, or from a place that is not allowed"
                ),
            }
        }
        _ => {}
    }
}

/// Finds out who has made a call. It gives `None` for a call that anyone may make.
fn find_caller(access: &Access, request: &Request, need: Need) -> Result<Option<Caller>> {
    let (way, keys) = (request.extensions().get().copied().unwrap_or(Way::Plain), access.keys());
    if way == Way::Local {
        return Ok(Some(Caller::Trusted));
    } else if way == Way::Surplus {
        // A probe that failed would have a busy node killed.
        return if need == Need::Nothing { Ok(None) } else { Err(connections::too_many()) };
    }
    let lacks_tls = way == Way::Plain && keys.tls.is_some();
    if need == Need::Nothing && !(lacks_tls && request.uri().path() == "/") {
        return Ok(None);
    } else if lacks_tls {
        return Err(Error::invalid("this server takes calls only over TLS; write its address with https://"));
    }
    if access.refuses_clients && need != Need::Role(Role::Node) {
        let advice = "call a `weirgate serve --kafka`, or start this `work` with --listen";
        return Err(Error::new(Reason::PermissionDenied, format!("this port is only for other nodes; {advice}")));
    }
    check_origin(request)?;
    let Some(tokens) = &keys.tokens else {
        // No browser speaks HTTP/2 with no TLS, and with TLS the certificate vouches for the name.
        let is_excused = access.takes_any_host && text_of(request, "origin").is_none();
        if way == Way::Plain && request.version() < Version::HTTP_2 && !is_excused {
            check_host(access, request)?;
        }
        return Ok(Some(Caller::Trusted));
    };
    let refuse = |cause: &str| Error::new(Reason::Unauthenticated, cause);
    let given = text_of(request, "authorization").and_then(|value| value.split_once(' '));
    let (_, secret) = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(|| {
        refuse(
            "this server needs a token; give one with WEIRGATE_TOKEN or --token, or as `Authorization: Bearer TOKEN`",
        )
    })?;
    let token = tokens.find(secret.trim().as_bytes());
    let caller = Caller::Bearing(token.ok_or_else(|| {
        refuse("the server does not know that token; check that it is whole, and is in the server's --tokens file")
    })?);
    Ok(Some(caller))
}

/// One that is not ASCII is there, and matches nothing.
fn text_of<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or("?"))
}

fn host_of(request: &Request) -> Option<&str> {
    text_of(request, header::HOST.as_str()).or(request.uri().authority().map(Authority::as_str))
}

/// A page of any site can make a browser send a request here, but not hide where it came from.
fn check_origin(request: &Request) -> Result<()> {
    let is_own = |origin: &str| {
        let authority = origin.split_once("://").and_then(|(_, rest)| rest.parse::<Authority>().ok());
        authority.is_some_and(|origin| host_of(request).is_some_and(|host| origin == *host))
    };
    match (text_of(request, "sec-fetch-site"), text_of(request, "origin")) {
        (Some("same-origin"), _) | (None | Some("none"), None) => Ok(()),
        (None, Some(origin)) if is_own(origin) => Ok(()),
        _ => Err(Error::new(
            Reason::PermissionDenied,
            "a page of another site may not call this server; open the console at its own address",
        )),
    }
}

/// A site can point its own name at this machine, and its page is then of the same origin.
fn check_host(access: &Access, request: &Request) -> Result<()> {
    let is_safe = |authority: Authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.parse::<IpAddr>().is_ok()
            || access
                .hosts
                .iter()
                .map(String::as_str)
                .chain(["localhost"])
                .any(|known| known.eq_ignore_ascii_case(host))
    };
    match host_of(request).filter(|host| !host.parse().is_ok_and(is_safe)) {
        None => Ok(()),
        Some(host) => {
            let host = printable(cut(host, 255).as_bytes());
            let message = format!("this server is not known as {host}; use its address, or start it with --allow-host");
            Err(Error::new(Reason::PermissionDenied, message))
        }
    }
}
