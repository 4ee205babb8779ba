//! Stands before every route. It refuses other sites' pages, finds the caller, checks its role, and counts the call.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::response::Response;
use http::uri::Authority;
use http::{Method, Version, header};
use parking_lot::Mutex;
use tower::Service;
use weirgate_api::text::{cut, printable};
use weirgate_api::{Error, Reason};

use super::connections::{self, Way};
use super::{error_response, intake, is_grpc, revoking};
use crate::access::rules::{self, Need};
use crate::access::{Access, Caller, Role};
use crate::metrics::Outcome;
use crate::{Result, metrics};

/// A plain function, since each layer of a router costs a call several allocations.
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
    let (began, (call, need)) = (Instant::now(), rules::of(request.uri().path()));
    let (found, admitted) = match find_caller(access, &request, need) {
        Ok(found) => (found.clone(), found.map_or(Ok(()), |caller| need.check(&caller))),
        Err(error) => (None, Err(error)),
    };
    let (is_grpc, is_head) = (is_grpc(&request), request.method() == Method::HEAD);
    found.iter().for_each(|caller| _ = request.extensions_mut().insert(caller.clone()));
    let answered = match admitted {
        Ok(()) if call == "Streams/Produce" => intake::within_budget(request, next).await,
        Ok(()) => Ok(next(request).await),
        Err(error) => Err(error),
    };
    let response = answered.unwrap_or_else(|error| match () {
        () if is_grpc => tonic::Status::from(error).into_http(),
        () if is_head => error_response(error).map(|_| Body::empty()),
        () => error_response(error),
    });
    let outcome = Outcome::of(&response);
    metrics::count_call(call, outcome, began.elapsed());
    tell_of(call, need, found.as_ref(), outcome);
    match found {
        // A body of a known size is whole already.
        Some(Caller::Bearing(token)) if response.body().size_hint().exact().is_none() => {
            revoking::until_revoked(response, token.revoked.clone(), is_grpc)
        }
        _ => response,
    }
}

/// Logs which token changed something, and at most once a second, which was denied.
fn tell_of(call: &str, need: Need, caller: Option<&Caller>, outcome: Outcome) {
    static LAST_DENIAL: Mutex<Option<Instant>> = Mutex::new(None);
    let name = match caller {
        Some(Caller::Trusted) => return,
        Some(Caller::Bearing(token)) => Some(&token.name),
        None => None,
    };
    match (outcome, name) {
        (Outcome::Ok, Some(name)) if need == Need::Role(Role::Admin) => tracing::info!("token {name} called {call}"),
        (Outcome::Denied, _) => {
            let mut last = LAST_DENIAL.lock();
            if last.is_none_or(|time| time.elapsed() >= Duration::from_secs(1)) {
                *last = Some(Instant::now());
                let whom = name
                    .map_or("a caller with no valid token, or from a place that is not allowed".into(), |name| {
                        format!("token {name}")
                    });
                tracing::warn!("{call} was denied to {whom}");
            }
        }
        _ => {}
    }
}

/// `None` for a call that needs none.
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
