//! The flags that guard a node's port, and the files that they name.

use std::io::IsTerminal;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};
use toml::de::{DeTable, DeValue};
use weirgate_api::Error;
use weirgate_node::{Access, Keys, Names, Role, Secret, Tls, Token, Tokens};

use super::file::{self, Mistake, read_small};
use crate::flags::named;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Access")]
pub struct AccessFlags {
    /// Take only calls that bear a token of this TOML file. SIGHUP reads it, and the TLS files, again
    #[arg(long, value_name = "FILE")]
    pub tokens: Option<PathBuf>,

    /// Take calls only over TLS, with this chain of certificates, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,

    /// Its private key, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,

    /// With no tokens: a name, besides localhost, under which HTTP clients may reach it
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub allow_host: Vec<String>,
}

/// One `[[token]]`.
#[derive(clap::Args)]
struct TokenKeys {
    #[arg(long, value_parser = name)]
    name: String,
    #[arg(long)]
    secret: Option<String>,
    #[arg(long, value_parser = digest)]
    sha256: Option<[u8; 32]>,
    #[arg(long, required = true, value_parser = named::<Role>())]
    roles: Vec<Role>,
    #[arg(long)]
    streams: Vec<Names>,
    #[arg(long)]
    tables: Vec<Names>,
}

fn is_plain(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

fn name(text: &str) -> Result<String, &'static str> {
    ((1..=100).contains(&text.len()) && is_plain(text))
        .then(|| text.into())
        .ok_or("give up to 100 ASCII letters, digits, . _ and -")
}

fn digest(text: &str) -> Result<[u8; 32], &'static str> {
    let bytes = (0..text.len()).step_by(2).map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok());
    let digest = bytes.collect::<Option<Vec<_>>>().and_then(|bytes| bytes.try_into().ok());
    digest.ok_or("give the 64 hex digits of `printf %s SECRET | sha256sum`")
}

fn take_tokens(all: &DeTable<'_>) -> Result<Tokens, Mistake> {
    let mut tokens = Tokens::default();
    for (key, value) in all {
        let ("token", DeValue::Array(tables)) = (&**key.get_ref(), value.get_ref()) else {
            return Err((key.span().start, "each token goes under a heading [[token]]".into()));
        };
        for table in tables.iter() {
            let TokenKeys { name, secret, sha256, roles, streams, tables } =
                file::flags(table, "[[token]]", |_, _| None)?;
            // An empty list is a limit too.
            let is_limited = ["streams", "tables"].iter().any(|key| table.get_ref().get(*key).is_some());
            let secret = match (secret, sha256) {
                _ if is_limited && roles.contains(&Role::Node) => {
                    Err("a token for nodes cannot be limited to some names")
                }
                (Some(secret), None) => Ok(Secret::Plain(secret)),
                (None, Some(digest)) => Ok(Secret::Sha256(digest)),
                _ => Err("this [[token]] needs either a `secret` or its `sha256`"),
            };
            let [streams, tables] = [streams, tables].map(|some| if is_limited { some } else { vec![Names::ALL] });
            let added = secret.map_err(Error::invalid).and_then(|secret| {
                tokens.add(Token { name, roles, streams, tables, revoked: Default::default() }, secret)
            });
            added.map_err(|error| (table.span().start, error.to_string()))?;
        }
    }
    Some(tokens).filter(|tokens| tokens.count() > 0).ok_or((0, "the file has no [[token]]".into()))
}

pub fn warn_if_open(path: &Path) {
    if std::fs::metadata(path).is_ok_and(|about| about.mode() & 0o004 != 0) {
        tracing::warn!("every user of this machine may read {0}; close it with: chmod o-rwx {0}", path.display());
    }
}

impl AccessFlags {
    /// `authority` vouches for other nodes.
    pub fn read(&self, authority: Option<&Path>, is_on_kafka: bool) -> Result<Keys, Error> {
        for (flag, path) in [("--tokens", &self.tokens), ("--tls-key", &self.tls_key), ("--tls-cert", &self.tls_cert)] {
            // What was given may be the secret itself, so it is not quoted.
            if let Some(Err(error)) = path.as_ref().map(std::fs::metadata) {
                return Err(Error::invalid(format!(
                    "cannot find the file of {flag} ({error}); give its path, and not what is in it"
                )));
            }
        }
        self.tokens.iter().chain(&self.tls_key).for_each(|path| warn_if_open(path));
        let tokens = self.tokens.as_deref().map(|path| file::read(path, take_tokens)).transpose()?;
        if is_on_kafka && tokens.as_ref().is_some_and(|tokens| !tokens.has_one_for_nodes()) {
            let advice = r#"add a [[token]] with a `secret` and roles = ["node"], the same on every node"#;
            return Err(Error::invalid(format!("on Kafka, nodes need a token to call each other; {advice}")));
        }
        let tls = match (&self.tls_cert, &self.tls_key) {
            (None, None) => None,
            (Some(chain), Some(key)) => {
                Some(Tls::new((chain, &read_small(chain)?), (key, &read_small(key)?), authority)?)
            }
            _ => return Err(Error::invalid("give both --tls-cert and --tls-key")),
        };
        Ok(Keys { tokens, tls })
    }

    pub fn has_keys(&self) -> bool {
        self.tokens.is_some() || self.tls_cert.is_some() || self.tls_key.is_some()
    }

    pub fn read_again_at_sighup(
        &self,
        access: Arc<Access>,
        authority: Option<PathBuf>,
        is_on_kafka: bool,
    ) -> std::io::Result<()> {
        // With nothing to read again, a server in a terminal still ends with it.
        if !self.has_keys() && std::io::stdin().is_terminal() {
            return Ok(());
        }
        let (flags, mut hangups) = (self.clone(), signal(SignalKind::hangup())?);
        weirgate_tasks::spawn("read tokens and certificates again", async move {
            while hangups.recv().await.is_some() && flags.has_keys() {
                match flags.read(authority.as_deref(), is_on_kafka) {
                    Ok(keys) => _ = (access.replace(keys), tracing::info!("read its tokens and certificates again")),
                    Err(error) => tracing::error!("{error}. It keeps the tokens and certificates that it had"),
                }
            }
        });
        Ok(())
    }
}
