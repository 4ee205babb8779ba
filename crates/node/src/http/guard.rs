//! Stands before every route. It refuses other sites' pages, finds the caller, checks its role, and counts the call.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use http::uri::Authority;
use http::{Version, header};
use parking_lot::Mutex;
use weirgate_api::text::{cut, printable};
use weirgate_api::{Error, Reason};

use super::connections::Way;
use super::{error_response, is_grpc};
use crate::access::rules::{self, Need};
use crate::access::{Access, Caller, Role};
use crate::{Result, metrics};

pub fn guarded(routes: Router, access: Arc<Access>) -> Router {
    routes.layer(from_fn_with_state(access, guard))
}

async fn guard(State(access): State<Arc<Access>>, mut request: Request, next: Next) -> Response {
    let (began, (call, need)) = (Instant::now(), rules::of(request.uri().path()));
    let (found, admitted) = match find_caller(&access, &request, need) {
        Ok(found) => (found.clone(), found.map_or(Ok(()), |caller| need.check(&caller))),
        Err(error) => (None, Err(error)),
    };
    let response = match admitted {
        Ok(()) => {
            found.iter().for_each(|caller| _ = request.extensions_mut().insert(caller.clone()));
            next.run(request).await
        }
        Err(error) if is_grpc(&request) => tonic::Status::from(error).into_http(),
        Err(error) => error_response(error),
    };
    let outcome = metrics::count_call(call, &response, began.elapsed());
    tell_of(call, need, found.as_ref(), outcome);
    response
}

/// Logs which token changed something, and at most once a second, which was denied.
fn tell_of(call: &str, need: Need, caller: Option<&Caller>, outcome: &str) {
    static LAST_DENIAL: Mutex<Option<Instant>> = Mutex::new(None);
    let name = match caller {
        Some(Caller::Trusted) => return,
        Some(Caller::Bearing(token)) => Some(&token.name),
        None => None,
    };
    match (outcome, name) {
        ("ok", Some(name)) if need == Need::Role(Role::Admin) => tracing::info!("token {name} called {call}"),
        ("denied", _) => {
            let mut last = LAST_DENIAL.lock();
            if last.is_none_or(|time| time.elapsed() >= Duration::from_secs(1)) {
                *last = Some(Instant::now());
                let whom = name.map_or("another site's page, or a caller with no known token".into(), |name| {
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
    }
    let lacks_tls = way == Way::Plain && keys.tls.is_some();
    if need == Need::Nothing && !(lacks_tls && request.uri().path() == "/") {
        return Ok(None);
    } else if lacks_tls {
        return Err(Error::invalid("this server takes calls only over TLS; write its address with https://"));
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
