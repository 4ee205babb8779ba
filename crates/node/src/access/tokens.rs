//! Keeps the tokens that a node knows.
//!
//! Only the digests of secrets are compared, so the time that a comparison takes tells an attacker nothing.

use std::sync::Arc;

use foldhash::HashMap;
use tokio_util::sync::CancellationToken;
use weirgate_api::Error;
use weirgate_client::internal::Bearer;
use weirgate_wording::Named;

use super::Names;
use crate::error::Result;

const SECRET_LENGTHS: std::ops::RangeInclusive<usize> = 16..=512;

/// A role is a set of operations that a token may ask for. `operation.rs` says which role each operation needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Read,
    Write,
    Work,
    Admin,
    /// This role allows the calls between nodes and nothing else. No other role includes it.
    Node,
}

impl Role {
    /// Returns true if a token with this role may do what needs the role `needed`.
    pub(super) fn includes(self, needed: Self) -> bool {
        match self {
            Self::Admin => needed != Self::Node,
            Self::Work => matches!(needed, Self::Work | Self::Read),
            Self::Read | Self::Write | Self::Node => needed == self,
        }
    }
}

impl Named for Role {
    const NAMES: &'static [(Self, &'static str)] = &[
        (Self::Read, "read"),
        (Self::Write, "write"),
        (Self::Work, "work"),
        (Self::Admin, "admin"),
        (Self::Node, "node"),
    ];
}

/// A token has a name for the logs, and the rights of whoever shows its secret.
pub struct Token {
    pub name: String,
    pub roles: Vec<Role>,
    /// The token's roles hold only for the streams and the tables that these patterns match.
    pub streams: Vec<Names>,
    pub tables: Vec<Names>,
    /// This is cancelled once the token has been removed or its rights have changed, which ends its streaming calls.
    pub revoked: CancellationToken,
}

impl Token {
    fn has_same_rights(&self, other: &Self) -> bool {
        self.roles == other.roles && self.streams == other.streams && self.tables == other.tables
    }
}

/// The tokens file has either a token's secret itself, or only its SHA-256 digest.
pub enum Secret {
    Plain(String),
    Sha256([u8; 32]),
}

/// These are all the tokens of one reading of the tokens file, keyed by the digests of their secrets.
#[derive(Default)]
pub struct Tokens {
    by_digest: HashMap<[u8; 32], Arc<Token>>,
    /// This node shows this token when it calls other nodes. It is the first that has the role `node` and a plain
    /// secret.
    pub(super) for_calls_to_nodes: Option<Bearer>,
}

fn sha256(secret: &[u8]) -> [u8; 32] {
    ring::digest::digest(&ring::digest::SHA256, secret).as_ref().try_into().expect("that is its length")
}

impl Tokens {
    /// Adds a token. It fails if the secret is unfit, or if another token has the same one. No error quotes a secret.
    pub fn add(&mut self, token: Token, secret: Secret) -> Result<()> {
        let digest = match secret {
            Secret::Sha256(given) if given == sha256(b"") => {
                return Err(Error::invalid("that is the digest of an empty secret; check how it was made"));
            }
            Secret::Sha256(digest) => digest,
            Secret::Plain(secret) if !SECRET_LENGTHS.contains(&secret.len()) => {
                return Err(Error::invalid("a secret has from 16 to 512 characters; `openssl rand -hex 24` makes one"));
            }
            Secret::Plain(secret) => {
                // This fails for a secret that cannot be sent in a header, whatever the token's roles.
                let bearer = Bearer::new(&secret)?;
                if self.for_calls_to_nodes.is_none() && token.roles.contains(&Role::Node) {
                    self.for_calls_to_nodes = Some(bearer);
                }
                sha256(secret.as_bytes())
            }
        };
        match self.by_digest.insert(digest, token.into()) {
            Some(other) => Err(Error::invalid(format!("token {} has the same secret; give each its own", other.name))),
            None => Ok(()),
        }
    }

    /// Revokes each token of `old` that is not here with the same secret and the same rights.
    ///
    /// A token that is unchanged takes over the old one's `revoked`, so that a later change of the file can still end
    /// the calls that began before this one.
    pub(super) fn take_over_from(&mut self, old: &Self) {
        for (digest, old_token) in &old.by_digest {
            let new_token = self.by_digest.get_mut(digest).and_then(Arc::get_mut);
            match new_token.filter(|new_token| new_token.has_same_rights(old_token)) {
                Some(new_token) => new_token.revoked = old_token.revoked.clone(),
                None => old_token.revoked.cancel(),
            }
        }
    }

    /// Returns true if there is a token that this node can show to other nodes.
    pub fn has_one_for_nodes(&self) -> bool {
        self.for_calls_to_nodes.is_some()
    }

    pub fn count(&self) -> usize {
        self.by_digest.len()
    }

    pub(crate) fn find(&self, secret: &[u8]) -> Option<Arc<Token>> {
        self.by_digest.get(&sha256(secret)).cloned()
    }
}
