//! Defines the flags that guard a node's port, and reads the files of tokens and certificates that they name.

use std::io::IsTerminal;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use weirgate_api::Error;
use weirgate_node::{Access, Keys, Names, Role, Secret, Tls, Token, Tokens};

use super::file::{self, FileError, read_small};
use crate::flags::named;

const MAX_TOKEN_NAME_BYTES: usize = 100;
/// This permission bit lets every user of the machine read a file.
const WORLD_READABLE_BIT: u32 = 0o004;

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

// These are the keys of a table in the tokens file. They are declared as flags only so that clap can check them.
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

/// Checks a token's name.
fn name(text: &str) -> Result<String, &'static str> {
    let has_valid_length = (1..=MAX_TOKEN_NAME_BYTES).contains(&text.len());
    let has_valid_characters = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if has_valid_length && has_valid_characters {
        Ok(text.into())
    } else {
        Err("give up to 100 ASCII letters, digits, . _ and -")
    }
}

/// Parses a SHA-256 digest from its hex digits.
fn digest(text: &str) -> Result<[u8; 32], &'static str> {
    let bytes = (0..text.len()).step_by(2).map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok());
    let digest = bytes.collect::<Option<Vec<_>>>().and_then(|bytes| bytes.try_into().ok());
    digest.ok_or("give the 64 hex digits of `printf %s SECRET | sha256sum`")
}

/// Converts the root table of a tokens file, which must have at least one `[[token]]` and nothing else.
fn parse_tokens(root: &DeTable<'_>) -> Result<Tokens, FileError> {
    let mut tokens = Tokens::default();
    for (key, value) in root {
        let key_name: &str = key.get_ref();
        let ("token", DeValue::Array(tables)) = (key_name, value.get_ref()) else {
            return Err(FileError::new(key.span().start, "each token goes under a heading [[token]]"));
        };
        for table in tables.iter() {
            add_token(&mut tokens, table)?;
        }
    }
    if tokens.count() == 0 {
        return Err(FileError::new(0, "the file has no [[token]]"));
    }
    Ok(tokens)
}

/// Checks one `[[token]]` table, and adds its token to `tokens`.
fn add_token(tokens: &mut Tokens, table: &Spanned<DeValue<'_>>) -> Result<(), FileError> {
    let at_byte = table.span().start;
    let keys: TokenKeys = file::to_flags(table, "[[token]]", |_, _| None)?;
    // Look for the keys in the table itself: an empty list also limits the token, but parses as a missing key does.
    let is_limited = ["streams", "tables"].iter().any(|key| table.get_ref().get(*key).is_some());
    if is_limited && keys.roles.contains(&Role::Node) {
        return Err(FileError::new(at_byte, "a token for nodes cannot be limited to some names"));
    }
    let secret = match (keys.secret, keys.sha256) {
        (Some(secret), None) => Secret::Plain(secret),
        (None, Some(digest)) => Secret::Sha256(digest),
        _ => return Err(FileError::new(at_byte, "this [[token]] needs either a `secret` or its `sha256`")),
    };
    let token = Token {
        name: keys.name,
        roles: keys.roles,
        streams: if is_limited { keys.streams } else { vec![Names::ALL] },
        tables: if is_limited { keys.tables } else { vec![Names::ALL] },
        revoked: Default::default(),
    };
    tokens.add(token, secret).map_err(|error| FileError::new(at_byte, error.to_string()))
}

pub fn warn_if_world_readable(path: &Path) {
    if std::fs::metadata(path).is_ok_and(|metadata| metadata.mode() & WORLD_READABLE_BIT != 0) {
        tracing::warn!("every user of this machine may read {0}; close it with: chmod o-rwx {0}", path.display());
    }
}

impl AccessFlags {
    /// Reads the tokens and the TLS files. `tls_ca` is the certificate authority to trust when calling other nodes.
    pub fn read_keys(&self, tls_ca: Option<&Path>, is_on_kafka: bool) -> Result<Keys, Error> {
        self.check_that_files_exist()?;
        for secret_file in self.tokens.iter().chain(&self.tls_key) {
            warn_if_world_readable(secret_file);
        }
        let tokens = self.read_tokens(is_on_kafka)?;
        let tls = self.read_tls(tls_ca)?;
        Ok(Keys { tokens, tls })
    }

    fn check_that_files_exist(&self) -> Result<(), Error> {
        for (flag, path) in [("--tokens", &self.tokens), ("--tls-key", &self.tls_key), ("--tls-cert", &self.tls_cert)] {
            // The error does not quote the path, because the user may have given the secret itself in its place.
            if let Some(path) = path
                && let Err(error) = std::fs::metadata(path)
            {
                return Err(Error::invalid(format!(
                    "cannot find the file of {flag} ({error}); give its path, and not what is in it"
                )));
            }
        }
        Ok(())
    }

    /// Reads the file of `--tokens`. Returns `None` if that flag was not given.
    fn read_tokens(&self, is_on_kafka: bool) -> Result<Option<Tokens>, Error> {
        let Some(path) = &self.tokens else { return Ok(None) };
        let tokens = file::read(path, parse_tokens)?;
        if is_on_kafka && !tokens.has_one_for_nodes() {
            let advice = r#"add a [[token]] with a `secret` and roles = ["node"], the same on every node"#;
            return Err(Error::invalid(format!("on Kafka, nodes need a token to call each other; {advice}")));
        }
        Ok(Some(tokens))
    }

    /// Reads the files of `--tls-cert` and `--tls-key`. Returns `None` if neither flag was given.
    fn read_tls(&self, tls_ca: Option<&Path>) -> Result<Option<Tls>, Error> {
        match (&self.tls_cert, &self.tls_key) {
            (None, None) => Ok(None),
            (Some(chain_file), Some(key_file)) => {
                let chain = read_small(chain_file)?;
                let key = read_small(key_file)?;
                Ok(Some(Tls::new((chain_file, &chain), (key_file, &key), tls_ca)?))
            }
            _ => Err(Error::invalid("give both --tls-cert and --tls-key")),
        }
    }

    /// Returns true if any file of tokens or for TLS was given.
    pub fn has_keys(&self) -> bool {
        self.tokens.is_some() || self.tls_cert.is_some() || self.tls_key.is_some()
    }

    /// Starts a task that reads the files again at each SIGHUP, and puts the new keys into `access`.
    pub fn reload_on_sighup(
        &self,
        access: Arc<Access>,
        tls_ca: Option<PathBuf>,
        is_on_kafka: bool,
    ) -> std::io::Result<()> {
        // With nothing to reload, a server in a terminal leaves SIGHUP unhandled, so it ends when the terminal closes.
        if !self.has_keys() && std::io::stdin().is_terminal() {
            return Ok(());
        }
        let flags = self.clone();
        let mut hangups = signal(SignalKind::hangup())?;
        weirgate_tasks::spawn("read tokens and certificates again", async move {
            while hangups.recv().await.is_some() && flags.has_keys() {
                match flags.read_keys(tls_ca.as_deref(), is_on_kafka) {
                    Ok(keys) => {
                        access.replace(keys);
                        tracing::info!("read its tokens and certificates again");
                    }
                    Err(error) => tracing::error!("{error}. The earlier tokens and certificates stay in use"),
                }
            }
        });
        Ok(())
    }
}
