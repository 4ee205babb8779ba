use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use tokio_rustls::TlsAcceptor;
use weirgate_api::Error;
use weirgate_client::internal::{Trust, certificates, cryptography};

use crate::error::Result;

/// A node's certificate, and whose it accepts from other nodes.
pub struct Tls {
    pub(crate) acceptor: TlsAcceptor,
    pub(crate) trust: Trust,
}

impl Tls {
    /// The first two are each a path, and the PEM that is in it. With no `authority`, other nodes must have a certificate
    /// that one of this chain, or the system, has signed.
    pub fn new(chain: (&Path, &[u8]), key: (&Path, &[u8]), authority: Option<&Path>) -> Result<Self> {
        let lacks = |path: &Path, what: &str| Error::invalid(format!("{} has no {what}", path.display()));
        let own = certificates(chain.1).ok_or_else(|| lacks(chain.0, "certificate; give --tls-cert a PEM file"))?;
        let secret = PrivateKeyDer::from_pem_slice(key.1)
            .map_err(|_| lacks(key.0, "private key; give --tls-key a PEM file with no passphrase"))?;
        let config = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_no_client_auth().with_single_cert(own.clone(), secret));
        let mut config = config.map_err(|error| {
            let (key, chain) = (key.0.display(), chain.0.display());
            Error::invalid(format!(
                "{key} cannot be used with {chain} ({error}); the key's own certificate comes first"
            ))
        })?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let trust = authority.map_or_else(|| Ok(Trust::system_and(own)), Trust::only)?;
        Ok(Self { acceptor: Arc::new(config).into(), trust })
    }
}
