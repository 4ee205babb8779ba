//! Java's stores of certificates, as the PEM that librdkafka takes.

use std::sync::OnceLock;

use bytes::Buf;
use openssl::pkcs12::Pkcs12;
use openssl::provider::Provider;
use openssl::x509::{X509, X509VerifyResult};

const JKS: &[u8] = &[0xfe, 0xed, 0xfe, 0xed];

#[derive(PartialEq)]
pub enum Kind {
    Pem,
    Jks,
    Pkcs12,
}

pub fn kind(store: &[u8]) -> Kind {
    match store {
        _ if store.starts_with(JKS) => Kind::Jks,
        _ if store.windows(10).any(|window| window == b"-----BEGIN") => Kind::Pem,
        _ => Kind::Pkcs12,
    }
}

/// Java before 8u301 and 11.0.12 encrypts PKCS12 files with RC2. TLS does not use the ciphers that this adds.
pub fn allow_old_ciphers() {
    static LEGACY: OnceLock<Option<Provider>> = OnceLock::new();
    LEGACY.get_or_init(|| Provider::try_load(None, "legacy", true).ok());
}

pub fn lacks_a_root(pem: &[u8]) -> bool {
    let certificates = X509::stack_from_pem(pem).unwrap_or_default();
    !certificates.is_empty() && certificates.iter().all(|one| one.issued(one) != X509VerifyResult::OK)
}

/// `None` if it is damaged or empty, or the password is wrong.
pub fn trusted(store: &[u8], password: &str) -> Option<String> {
    let certificates = match kind(store) {
        Kind::Pem => X509::stack_from_pem(store).ok()?,
        Kind::Jks => in_jks(store)?,
        Kind::Pkcs12 => {
            allow_old_ciphers();
            let parsed = Pkcs12::from_der(store).ok()?.parse2(password).ok()?;
            parsed.cert.into_iter().chain(parsed.ca.into_iter().flatten()).collect()
        }
    };
    let pem: Vec<_> = certificates.iter().map(|certificate| certificate.to_pem().ok()).collect::<Option<_>>()?;
    String::from_utf8(pem.concat()).ok().filter(|pem| !pem.is_empty())
}

/// Its certificates are not encrypted. Each entry is a kind, a name, a date, and then a key and a chain, or one certificate.
fn in_jks(store: &[u8]) -> Option<Vec<X509>> {
    fn sized<'a>(rest: &mut &'a [u8], length_bytes: usize) -> Option<&'a [u8]> {
        let len = rest.try_get_uint(length_bytes).ok()?;
        rest.split_off(..len as usize)
    }
    let (rest, mut certificates) = (&mut store.get(8..)?, Vec::new());
    for _ in 0..rest.try_get_u32().ok()? {
        let has_key = rest.try_get_u32().ok()? == 1;
        sized(rest, 2).and(rest.try_get_u64().ok())?;
        for _ in 0..if has_key { sized(rest, 4).and(rest.try_get_u32().ok())? } else { 1 } {
            certificates.push(X509::from_der(sized(rest, 2).and(sized(rest, 4))?).ok()?);
        }
    }
    Some(certificates)
}

/// Java takes PEM whose lines have run together, as they do in a properties file.
pub fn with_line_breaks(pem: &str) -> String {
    let part = |(index, part): (usize, &str)| match index % 2 {
        1 => format!("-----{part}-----\n"),
        _ => {
            let letters: Vec<_> = part.chars().filter(|letter| !letter.is_whitespace()).collect();
            letters.chunks(64).flat_map(|line| line.iter().chain(&['\n'])).collect()
        }
    };
    pem.split("-----").enumerate().map(part).collect()
}
