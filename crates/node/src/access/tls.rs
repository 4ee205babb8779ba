//! Sets up TLS for a node, both for the connections that it accepts and for those that it makes to other nodes.

use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use tokio_rustls::TlsAcceptor;
use weirgate_api::Error;
use weirgate_client::internal::{Trust, certificates, cryptography};

use crate::error::Result;

/// This holds a node's own certificate, and says whose certificates it trusts when it calls other nodes.
pub struct Tls {
    pub(crate) acceptor: TlsAcceptor,
    pub(crate) trust: Trust,
}

impl Tls {
    /// Loads a certificate chain and its private key. Each is given as a file's path, for errors, and its PEM text.
    ///
    /// Other nodes must have a certificate that `authority` has signed. With no `authority`, the signer may be any
    /// certificate of this chain, or any that the system trusts.
    pub fn new(chain: (&Path, &[u8]), key: (&Path, &[u8]), authority: Option<&Path>) -> Result<Self> {
        let (chain_path, chain_pem) = chain;
        let (key_path, key_pem) = key;
        let lacks = |path: &Path, what: &str| Error::invalid(format!("{} has no {what}", path.display()));
        let own_chain =
            certificates(chain_pem).ok_or_else(|| lacks(chain_path, "certificate; give --tls-cert a PEM file"))?;
        let private_key = PrivateKeyDer::from_pem_slice(key_pem)
            .map_err(|_| lacks(key_path, "private key; give --tls-key a PEM file with no passphrase"))?;
        let config = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_no_client_auth().with_single_cert(own_chain.clone(), private_key));
        let mut config = config.map_err(|error| {
            let key = key_path.display();
            let chain = chain_path.display();
            Error::invalid(format!(
                "{key} cannot be used with {chain} ({error}); the key's own certificate comes first"
            ))
        })?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let trust = match authority {
            Some(authority) => Trust::only(authority)?,
            None => Trust::system_and(own_chain),
        };
        Ok(Self { acceptor: Arc::new(config).into(), trust })
    }
}
