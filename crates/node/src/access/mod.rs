//! Who may call. `http::guard` finds each call's [`Caller`] and checks its role, and the call then checks its names.

mod caller;
pub mod rules;
mod scope;
mod tls;
mod tokens;

use std::sync::Arc;

use parking_lot::RwLock;
use weirgate_client::internal::{self as dial, Bearer, Dial};

pub use self::caller::Caller;
pub use self::scope::{Scope, admit, admit_with_caller};
pub use self::tls::Tls;
pub use self::tokens::{Role, Secret, Token, Tokens};
use crate::Result;

/// What guards a node's port. By default nothing does.
#[derive(Default)]
pub struct Access {
    keys: RwLock<Arc<Keys>>,
    /// Names under which browsers may reach it, besides `localhost` and plain addresses.
    pub(crate) hosts: Vec<String>,
    /// Except from a page.
    pub(crate) takes_any_host: bool,
}

/// These can be replaced while it runs.
#[derive(Default)]
pub struct Keys {
    pub tokens: Option<Tokens>,
    pub tls: Option<Tls>,
}

impl Access {
    pub fn new(keys: Keys, hosts: Vec<String>, takes_any_host: bool) -> Arc<Self> {
        Arc::new(Self { keys: Arc::new(keys).into(), hosts, takes_any_host })
    }

    /// Calls and connections that have begun go on.
    pub fn replace(&self, keys: Keys) {
        *self.keys.write() = keys.into();
    }

    pub fn keys(&self) -> Arc<Keys> {
        self.keys.read().clone()
    }

    /// For calls on other nodes.
    pub(crate) fn bearer(&self) -> Bearer {
        self.keys.read().tokens.as_ref().and_then(|tokens| tokens.of_nodes.clone()).unwrap_or_default()
    }

    /// To another node, with TLS if this one has it.
    pub(crate) fn dial(self: &Arc<Self>, address: &str) -> Dial {
        let (access, address) = (self.clone(), address.to_owned());
        Arc::new(move || {
            let trust = access.keys().tls.as_ref().map(|tls| tls.trust.clone());
            let dial: Result<Dial> = dial::tcp(&format!("{}://{address}", access.scheme()), trust);
            Box::pin(async move { dial?().await })
        })
    }

    pub fn scheme(&self) -> &'static str {
        if self.keys.read().tls.is_some() { "https" } else { "http" }
    }
}
