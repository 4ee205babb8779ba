use std::net::SocketAddr;

use tokio::net::{TcpListener, lookup_host};
use weirgate_api::{Error, Reason};

use crate::settings::access::AccessFlags;

/// Refuses an address beyond loopback, unless tokens guard it or it is `insecure`ly allowed.
pub async fn resolve(listen: &str, insecure: bool, access: &AccessFlags) -> Result<Vec<SocketAddr>, Error> {
    let not_an_address = |error: std::io::Error| {
        // A name that is not found now may be found later.
        let reason = if error.kind() == std::io::ErrorKind::InvalidInput {
            Reason::InvalidArgument
        } else {
            Reason::Unavailable
        };
        Error::new(reason, format!("cannot listen on {listen:?}: {error}; write it as HOST:PORT"))
    };
    let addresses: Vec<_> = lookup_host(listen).await.map_err(not_an_address)?.collect();
    match (&access.tokens, &access.tls_cert) {
        _ if insecure || addresses.iter().all(|address| address.ip().is_loopback()) => {}
        (None, _) => {
            return Err(Error::invalid(format!(
                "{listen} can be reached from other machines, and calls are not authenticated; give it --tokens, use 127.0.0.1, or add --insecure"
            )));
        }
        (_, None) => tracing::warn!("tokens and records cross the network unencrypted; add --tls-cert and --tls-key"),
        _ => {}
    }
    Ok(addresses)
}

pub async fn bind(listen: &str, addresses: &[SocketAddr]) -> Result<TcpListener, Error> {
    let explain = |error| format!("cannot listen on {listen} ({error}); choose another address with --listen");
    TcpListener::bind(addresses).await.map_err(|error| Error::new(Reason::Unavailable, explain(error)))
}
