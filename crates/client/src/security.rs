//! Secures the client's calls, with TLS for the connection and a bearer token for each call.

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

/// [`read_small`] refuses a file that is larger than this.
const SMALL_FILE_BYTES: u64 = 1 << 20;

/// A gRPC interceptor that adds a token to each call. The default adds none.
#[derive(Clone, Default)]
pub struct Bearer {
    /// The value of the `authorization` header.
    header: Option<AsciiMetadataValue>,
}

impl Bearer {
    /// Returns an interceptor for `token`, or one that adds nothing if `token` is empty.
    ///
    /// Fails if the token has a space, or any other character that is not printable ASCII.
    pub fn new(token: &str) -> Result<Self> {
        if token.is_empty() {
            return Ok(Self::default());
        }
        let is_printable = token.bytes().all(|byte| byte.is_ascii_graphic());
        if is_printable && let Ok(mut header) = format!("Bearer {token}").parse::<AsciiMetadataValue>() {
            // A sensitive header is hidden in debug output, and is kept out of HTTP/2's compression tables.
            header.set_sensitive(true);
            return Ok(Self { header: Some(header) });
        }
        Err(Error::invalid("the token has a space, or a character that is not ASCII; check how it was copied"))
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.header {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

/// The TLS settings of a client, which say whose certificates it accepts.
#[derive(Clone)]
pub struct Trust {
    connector: TlsConnector,
}

/// Returns the provider of cryptography that all of weirgate's uses of rustls share.
pub fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    #[allow(deprecated, reason = "it lacks only post-quantum key exchange, and builds far faster than what has it")]
    rustls::crypto::ring::default_provider().into()
}

/// Reads a file of keys or settings, and fails if it has over 1 MiB. The limit is there because a user may by mistake
/// name a huge file, or an endless one such as a device.
pub fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    let file = std::fs::File::open(path)?;
    let mut bytes = Vec::new();
    // One byte more than the limit is read, to show that the limit was passed.
    let read_bytes = file.take(SMALL_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if read_bytes as u64 > SMALL_FILE_BYTES {
        return Err(io::Error::other("it is over the limit of 1MiB"));
    }
    Ok(bytes)
}

/// Returns the certificates in the text of a PEM file, or `None` if the text is malformed or has no certificate.
pub fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok()?;
    if found.is_empty() { None } else { Some(found) }
}

impl Trust {
    /// Trusts the authorities in this PEM file, and no others.
    pub fn only(file: &Path) -> Result<Self> {
        let name = file.display();
        let pem = read_small(file)
            .map_err(|error| Error::invalid(format!("cannot read the TLS authority {name}: {error}")))?;
        let Some(authorities) = certificates(&pem) else {
            return Err(Error::invalid(format!(
                "{name} is not a certificate; give a PEM file, with BEGIN CERTIFICATE"
            )));
        };
        Ok(Self::from_authorities(authorities))
    }

    /// Trusts the system's authorities, and these `more`.
    pub fn system_and(more: Vec<CertificateDer<'static>>) -> Self {
        Self::from_authorities([rustls_native_certs::load_native_certs().certs, more].concat())
    }

    fn from_authorities(authorities: Vec<CertificateDer<'static>>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities);
        let mut config = ClientConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .expect("ring has the default versions")
            .with_root_certificates(roots)
            .with_no_client_auth();
        // gRPC needs HTTP/2, so no other protocol is offered.
        config.alpn_protocols = vec![b"h2".into()];
        Self { connector: Arc::new(config).into() }
    }

    /// Makes a TLS handshake with `host` on `stream`. The error names the cause, and what the user can do about it.
    pub(crate) async fn handshake(&self, host: &str, stream: TcpStream) -> Result<TlsStream<TcpStream>, String> {
        // A URL has an IPv6 address in brackets, which are no part of the name.
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(|error| error.to_string())?;
        self.connector.connect(name, stream).await.map_err(|error| {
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
