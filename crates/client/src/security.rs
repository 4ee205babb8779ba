//! TLS, and the token that each call bears.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{CertificateError, ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::{Request, Status};

use crate::{Error, Result};

const SMALL_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Default)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Bearer {
    pub fn new(token: &str) -> Result<Self> {
        let header = format!("Bearer {token}").parse::<AsciiMetadataValue>().ok();
        let mut header = header.filter(|_| token.bytes().all(|byte| byte.is_ascii_graphic())).ok_or_else(|| {
            Error::invalid("the token has a space, or a character that is not ASCII; check how it was copied")
        })?;
        header.set_sensitive(true);
        Ok(Self((!token.is_empty()).then_some(header)))
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        self.0.iter().for_each(|header| _ = request.metadata_mut().insert("authorization", header.clone()));
        Ok(request)
    }
}

/// Whose certificates a client accepts.
#[derive(Clone)]
pub struct Trust(TlsConnector);

pub fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    #[allow(deprecated, reason = "it lacks only post-quantum key exchange, and builds far faster than what has it")]
    rustls::crypto::ring::default_provider().into()
}

/// For keys and settings, whose path may by mistake be of a huge or endless file.
pub fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match std::fs::File::open(path)?.take(SMALL_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 {
        ..=SMALL_FILE_BYTES => Ok(bytes),
        _ => Err(io::Error::other("it is over the limit of 1MiB")),
    }
}

pub fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok().filter(|all| !all.is_empty())
}

impl Trust {
    /// The authorities in this file alone.
    pub fn only(file: &Path) -> Result<Self> {
        let name = file.display();
        let pem = read_small(file)
            .map_err(|error| Error::invalid(format!("cannot read the TLS authority {name}: {error}")))?;
        let refusal = || Error::invalid(format!("{name} is no certificate; give a PEM file, with BEGIN CERTIFICATE"));
        Ok(Self::of(certificates(&pem).ok_or_else(refusal)?))
    }

    pub fn system_and(more: Vec<CertificateDer<'static>>) -> Self {
        Self::of([rustls_native_certs::load_native_certs().certs, more].concat())
    }

    fn of(authorities: Vec<CertificateDer<'static>>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities);
        let mut config = ClientConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .expect("ring has the default versions")
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".into()];
        Self(Arc::new(config).into())
    }

    /// The error names the cause and the next step.
    pub(crate) async fn secure(&self, host: &str, stream: TcpStream) -> Result<TlsStream<TcpStream>, String> {
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(|error| error.to_string())?;
        self.0.connect(name, stream).await.map_err(|error| {
            let advice = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(
                    CertificateError::UnknownIssuer | CertificateError::BadSignature,
                )) => "name its authority with --tls-ca",
                Some(rustls::Error::InvalidCertificate(_)) => {
                    "it must be in date, have this host as a subjectAltName, and have CA:FALSE"
                }
                _ => "if the server has no TLS, write http://",
            };
            format!("{error}; {advice}")
        })
    }
}
