//! Tests a registry that has a private authority and asks for a client certificate.

use std::path::Path;
use std::process::Command;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};

use super::*;

/// Makes a certificate for 127.0.0.1, and returns it with its key. The one named `ca` signs the others.
fn make_certificate(folder: &Path, name: &str) -> String {
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    let mut args = format!("req -x509 {key} -days 2 -subj /CN={name} -keyout {name}.key -out {name}.pem");
    if name != "ca" {
        args += " -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    }
    let output = Command::new("openssl").args(args.split(' ')).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    ["pem", "key"].map(|ending| std::fs::read_to_string(folder.join(format!("{name}.{ending}"))).unwrap()).concat()
}

#[tokio::test]
#[allow(deprecated, reason = "the client uses this provider too")]
async fn a_private_authority_and_a_client_certificate_are_used() {
    let folder = tempfile::tempdir().unwrap();
    let [ca, server, client] = ["ca", "server", "client"].map(|name| make_certificate(folder.path(), name));
    let other_ca = make_certificate(tempfile::tempdir().unwrap().path(), "ca");
    let _ = rustls::crypto::ring::default_provider().install_default();
    let certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate(&ca)).unwrap();
    let config = ServerConfig::builder()
        .with_client_cert_verifier(WebPkiClientVerifier::builder(roots.into()).build().unwrap())
        .with_single_cert(vec![certificate(&server)], PrivateKeyDer::from_pem_slice(server.as_bytes()).unwrap())
        .unwrap();
    let mock = Mock::start_with(Some(Arc::new(config).into()), healthy).await;
    let with = |ca: &str, identity: Option<&str>| {
        let settings = RegistrySettings::at(&mock.url);
        Registry::new(RegistrySettings { ca_pem: Some(ca.into()), identity_pem: identity.map(Into::into), ..settings })
    };

    schema(&with(&ca, Some(&client)).unwrap(), 1).await;
    assert_has(&outage(&with(&other_ca, Some(&client)).unwrap(), 1).await, "schema.registry.ssl.ca.location");
    assert_has(&outage(&with(&ca, None).unwrap(), 1).await, "cannot be reached");
    assert_has(&with("hunter2", None).err().unwrap().to_string(), "no certificate");
    assert_has(&with(&ca, Some("hunter2")).err().unwrap().to_string(), "client certificate");
}
