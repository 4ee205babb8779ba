//! Resolves and binds the address of `--listen`.

use std::net::SocketAddr;

use tokio::net::{TcpListener, lookup_host};
use weirgate_api::{Error, Reason};

use crate::settings::access::AccessFlags;

/// Returns the socket addresses that `listen` names.
///
/// Unless `insecure` is set, an address that other machines can reach is refused if there are no tokens, and causes a
/// warning if there is no TLS.
pub async fn resolve(listen: &str, insecure: bool, access: &AccessFlags) -> Result<Vec<SocketAddr>, Error> {
    let explain_failed_lookup = |error: std::io::Error| {
        // Only a malformed address is a usage error. A host name that is not found now may be found later.
        let is_malformed = error.kind() == std::io::ErrorKind::InvalidInput;
        let reason = if is_malformed { Reason::InvalidArgument } else { Reason::Unavailable };
        Error::new(reason, format!("cannot listen on {listen:?}: {error}; write it as HOST:PORT"))
    };
    let addresses: Vec<_> = lookup_host(listen).await.map_err(explain_failed_lookup)?.collect();
    let is_loopback_only = addresses.iter().all(|address| address.ip().is_loopback());
    if insecure || is_loopback_only {
        return Ok(addresses);
    }
    if access.tokens.is_none() {
        return Err(Error::invalid(format!(
            "{listen} can be reached from other machines, and calls are not authenticated; give it --tokens, use 127.0.0.1, or add --insecure"
        )));
    }
    if access.tls_cert.is_none() {
        tracing::warn!("tokens and records cross the network unencrypted; add --tls-cert and --tls-key");
    }
    Ok(addresses)
}

/// Listens on the first of `addresses` that can be bound. `listen` is the address as the user wrote it, for the error.
pub async fn bind(listen: &str, addresses: &[SocketAddr]) -> Result<TcpListener, Error> {
    TcpListener::bind(addresses).await.map_err(|error| {
        let message = format!("cannot listen on {listen} ({error}); choose another address with --listen");
        Error::new(Reason::Unavailable, message)
    })
}
