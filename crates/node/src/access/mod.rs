//! Decides who may do what. A transport finds each call's [`Caller`], and the service checks it with
//! [`Caller::authorize`].

mod caller;
mod names;
mod operation;
mod scope;
mod tls;
mod tokens;

use std::sync::Arc;

use parking_lot::RwLock;
use weirgate_client::internal::Bearer;

pub use self::caller::Caller;
pub use self::names::{Names, default_dead_letter};
pub use self::operation::{Need, Operation};
pub use self::scope::Scope;
pub use self::tls::Tls;
pub use self::tokens::{Role, Secret, Token, Tokens};

/// These settings decide who may call a node's port. By default there are no tokens and no TLS.
#[derive(Default)]
pub struct Access {
    keys: RwLock<Arc<Keys>>,
    /// Browsers may reach the node under these names, besides `localhost` and IP addresses.
    pub(crate) hosts: Vec<String>,
    /// If this is true, a request may use any name for the node, unless its `Origin` header shows that a web page made
    /// it.
    pub(crate) takes_any_host: bool,
    /// This is true if the port is there only for other nodes and for health probes.
    pub(crate) refuses_clients: bool,
}

/// The keys are a node's tokens and its certificate. They can be replaced while the node runs.
#[derive(Default)]
pub struct Keys {
    /// With `None`, callers need no token.
    pub tokens: Option<Tokens>,
    pub tls: Option<Tls>,
}

impl Access {
    pub fn new(keys: Keys, hosts: Vec<String>, takes_any_host: bool, refuses_clients: bool) -> Arc<Self> {
        Arc::new(Self { keys: Arc::new(keys).into(), hosts, takes_any_host, refuses_clients })
    }

    /// Puts new keys in force. This ends the streaming calls of each token that has been removed or has other rights
    /// now. The calls of the other tokens go on.
    pub fn replace(&self, mut keys: Keys) {
        let mut current = self.keys.write();
        if let (Some(new), Some(old)) = (&mut keys.tokens, &current.tokens) {
            new.take_over_from(old);
        }
        *current = keys.into();
    }

    pub fn keys(&self) -> Arc<Keys> {
        self.keys.read().clone()
    }

    /// Returns the token that this node shows when it calls other nodes. It is empty if the node has none.
    pub(crate) fn bearer(&self) -> Bearer {
        self.keys.read().tokens.as_ref().and_then(|tokens| tokens.for_calls_to_nodes.clone()).unwrap_or_default()
    }

    /// Returns the scheme that the node's URL begins with.
    pub fn scheme(&self) -> &'static str {
        if self.keys.read().tls.is_some() { "https" } else { "http" }
    }
}
