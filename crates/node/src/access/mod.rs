//! Says who may do what. A transport finds each call's [`Caller`], and the service checks it with [`Caller::authorize`].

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

/// What guards a node's port. By default nothing does.
#[derive(Default)]
pub struct Access {
    keys: RwLock<Arc<Keys>>,
    /// Names under which browsers may reach it, besides `localhost` and plain addresses.
    pub(crate) hosts: Vec<String>,
    /// Except from a page.
    pub(crate) takes_any_host: bool,
    /// Whether the port is there only for other nodes and for probes.
    pub(crate) refuses_clients: bool,
}

/// These can be replaced while it runs.
#[derive(Default)]
pub struct Keys {
    pub tokens: Option<Tokens>,
    pub tls: Option<Tls>,
}

impl Access {
    pub fn new(keys: Keys, hosts: Vec<String>, takes_any_host: bool, refuses_clients: bool) -> Arc<Self> {
        Arc::new(Self { keys: Arc::new(keys).into(), hosts, takes_any_host, refuses_clients })
    }

    /// The calls of a token that is no longer there as it was are ended. Others go on.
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

    /// For calls on other nodes.
    pub(crate) fn bearer(&self) -> Bearer {
        self.keys.read().tokens.as_ref().and_then(|tokens| tokens.of_nodes.clone()).unwrap_or_default()
    }

    pub fn scheme(&self) -> &'static str {
        if self.keys.read().tls.is_some() { "https" } else { "http" }
    }
}
