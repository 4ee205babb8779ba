//! The tokens that a node knows. Only their secrets' digests are compared, so a comparison's time tells nothing.

use std::sync::Arc;

use foldhash::HashMap;
use tokio_util::sync::CancellationToken;
use weirgate_api::Error;
use weirgate_client::internal::Bearer;
use weirgate_wording::Named;

use super::Names;
use crate::error::Result;

const SECRET_LENGTHS: std::ops::RangeInclusive<usize> = 16..=512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Read,
    Write,
    Work,
    Admin,
    /// For the calls between nodes, and no other.
    Node,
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

pub struct Token {
    pub name: String,
    pub roles: Vec<Role>,
    /// What it has its roles on.
    pub streams: Vec<Names>,
    pub tables: Vec<Names>,
    /// It is cancelled once the token has been removed or changed.
    pub revoked: CancellationToken,
}

impl Token {
    fn has_same_rights(&self, other: &Self) -> bool {
        (&self.roles, &self.streams, &self.tables) == (&other.roles, &other.streams, &other.tables)
    }
}

pub enum Secret {
    Plain(String),
    Sha256([u8; 32]),
}

#[derive(Default)]
pub struct Tokens {
    by_digest: HashMap<[u8; 32], Arc<Token>>,
    /// The first that this node can show to others.
    pub(super) of_nodes: Option<Bearer>,
}

fn digest(secret: &[u8]) -> [u8; 32] {
    ring::digest::digest(&ring::digest::SHA256, secret).as_ref().try_into().expect("that is its length")
}

impl Tokens {
    /// No error quotes a secret.
    pub fn add(&mut self, token: Token, secret: Secret) -> Result<()> {
        let digest = match secret {
            Secret::Sha256(given) if given == digest(b"") => {
                return Err(Error::invalid("that is the digest of an empty secret; check how it was made"));
            }
            Secret::Sha256(digest) => digest,
            Secret::Plain(secret) if !SECRET_LENGTHS.contains(&secret.len()) => {
                return Err(Error::invalid("a secret has from 16 to 512 characters; `openssl rand -hex 24` makes one"));
            }
            Secret::Plain(secret) => {
                let bearer = Some(Bearer::new(&secret)?).filter(|_| token.roles.contains(&Role::Node));
                self.of_nodes = self.of_nodes.take().or(bearer);
                digest(secret.as_bytes())
            }
        };
        match self.by_digest.insert(digest, token.into()) {
            Some(other) => Err(Error::invalid(format!("token {} has the same secret; give each its own", other.name))),
            None => Ok(()),
        }
    }

    /// Revokes each of `old` that is not here with the same rights. The others' calls can be ended by a later file.
    pub(super) fn take_over_from(&mut self, old: &Self) {
        for (digest, old) in &old.by_digest {
            match self.by_digest.get_mut(digest).and_then(Arc::get_mut).filter(|new| new.has_same_rights(old)) {
                Some(new) => new.revoked = old.revoked.clone(),
                None => old.revoked.cancel(),
            }
        }
    }

    pub fn has_one_for_nodes(&self) -> bool {
        self.of_nodes.is_some()
    }

    pub fn count(&self) -> usize {
        self.by_digest.len()
    }

    pub(crate) fn find(&self, secret: &[u8]) -> Option<Arc<Token>> {
        self.by_digest.get(&digest(secret)).cloned()
    }
}
