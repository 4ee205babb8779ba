//! Refuses the requests that a page of another site could make a user's browser send to this server.

use std::net::IpAddr;

use axum::extract::Request;
use http::header;
use http::uri::Authority;
use weirgate_api::text::{cut, printable};
use weirgate_api::{Error, Reason};

use super::header_text;
use crate::access::Access;
use crate::error::Result;

/// An error quotes at most this much of a host's name.
const MAX_QUOTED_HOST_BYTES: usize = 255;

/// Returns the host and port that a request was sent to. HTTP/1 has them in a header, and HTTP/2 in the URI.
fn host_of(request: &Request) -> Option<&str> {
    header_text(request, header::HOST.as_str()).or(request.uri().authority().map(Authority::as_str))
}

/// Fails if a browser has sent the request for a page of another site.
///
/// Any page can make a browser send a request here, but no page can stop the browser from saying where it came from.
pub fn check_origin(request: &Request) -> Result<()> {
    let is_allowed = match (header_text(request, "sec-fetch-site"), header_text(request, "origin")) {
        (Some("same-origin"), _) => true,
        // No page has made the request. It is from a program, or the user has typed its address.
        (None | Some("none"), None) => true,
        // Browsers do not always send `Sec-Fetch-Site`.
        (None, Some(origin)) => is_own_origin(request, origin),
        _ => false,
    };
    if is_allowed {
        return Ok(());
    }
    let message = "a page of another site may not call this server; open the console at its own address";
    Err(Error::new(Reason::PermissionDenied, message))
}

/// Returns true if `origin`, such as `http://localhost:7421`, has the host and port that the request was sent to.
fn is_own_origin(request: &Request, origin: &str) -> bool {
    let authority = origin.split_once("://").and_then(|(_scheme, rest)| rest.parse::<Authority>().ok());
    authority.is_some_and(|authority| host_of(request).is_some_and(|host| authority == *host))
}

/// Fails if the request was sent to a host name that this server does not know as its own.
///
/// This stops DNS rebinding, in which a site points its own name at this machine so that its page passes
/// [`check_origin`].
pub fn check_host(access: &Access, request: &Request) -> Result<()> {
    let Some(host) = host_of(request) else { return Ok(()) };
    if host.parse::<Authority>().is_ok_and(|authority| is_own_host(access, &authority)) {
        return Ok(());
    }
    let host = printable(cut(host, MAX_QUOTED_HOST_BYTES).as_bytes());
    let message = format!("this server is not known as {host}; use its address, or start it with --allow-host");
    Err(Error::new(Reason::PermissionDenied, message))
}

/// Returns true if the host is an IP address, `localhost`, or one of the names that the server was started with.
fn is_own_host(access: &Access, authority: &Authority) -> bool {
    // An IPv6 address is written in brackets.
    let host = authority.host().trim_matches(['[', ']']);
    host.parse::<IpAddr>().is_ok()
        || access.hosts.iter().any(|known| known.eq_ignore_ascii_case(host))
        || host.eq_ignore_ascii_case("localhost")
}
