//! Converts Java's truststores and keystores to PEM, and tells a store's format from its content.

use std::sync::OnceLock;

use bytes::Buf;
use openssl::pkcs12::Pkcs12;
use openssl::pkey::PKey;
use openssl::provider::Provider;
use openssl::x509::{X509, X509VerifyResult};

/// A JKS file starts with these bytes.
const JKS_MAGIC: &[u8] = &[0xfe, 0xed, 0xfe, 0xed];
/// A JKS file's header is its magic bytes and its version.
const JKS_HEADER_BYTES: usize = 8;
/// An entry of this kind in a JKS file holds a private key and its chain of certificates.
const JKS_KEY_ENTRY: u32 = 1;
/// Each certificate or key in a PEM file starts with this.
const PEM_BEGIN: &[u8] = b"-----BEGIN";
/// PEM breaks its base64 into lines of this length.
const PEM_LINE_CHARS: usize = 64;

#[derive(PartialEq)]
pub enum StoreFormat {
    Pem,
    Jks,
    Pkcs12,
}

/// Tells a store's format from its content. Anything that is neither JKS nor PEM is taken for PKCS12.
pub fn format_of(store: &[u8]) -> StoreFormat {
    if store.starts_with(JKS_MAGIC) {
        StoreFormat::Jks
    } else if store.windows(PEM_BEGIN.len()).any(|window| window == PEM_BEGIN) {
        StoreFormat::Pem
    } else {
        StoreFormat::Pkcs12
    }
}

/// Loads OpenSSL's legacy ciphers, because Java before 8u301 and 11.0.12 encrypts PKCS12 files with RC2. TLS does not
/// use the ciphers that this adds.
pub fn allow_old_ciphers() {
    static LEGACY: OnceLock<Option<Provider>> = OnceLock::new();
    LEGACY.get_or_init(|| Provider::try_load(None, "legacy", true).ok());
}

/// Returns true if `pem` has certificates, but none of them is a root, which is one that signs itself.
pub fn lacks_a_root(pem: &[u8]) -> bool {
    let certificates = X509::stack_from_pem(pem).unwrap_or_default();
    !certificates.is_empty() && certificates.iter().all(|one| one.issued(one) != X509VerifyResult::OK)
}

/// Returns all the certificates in a truststore, as PEM. Returns `None` if the store is damaged or empty, or if the
/// password is wrong.
pub fn truststore_to_pem(store: &[u8], password: &str) -> Option<String> {
    let certificates = match format_of(store) {
        StoreFormat::Pem => X509::stack_from_pem(store).ok()?,
        StoreFormat::Jks => certificates_in_jks(store)?,
        StoreFormat::Pkcs12 => {
            allow_old_ciphers();
            let parsed = Pkcs12::from_der(store).ok()?.parse2(password).ok()?;
            parsed.cert.into_iter().chain(parsed.ca.into_iter().flatten()).collect()
        }
    };
    let pem: Vec<_> = certificates.iter().map(|certificate| certificate.to_pem().ok()).collect::<Option<_>>()?;
    String::from_utf8(pem.concat()).ok().filter(|pem| !pem.is_empty())
}

/// Returns a keystore's chain of certificates and then its key, as PEM with no encryption. Returns `None` if either is
/// missing, if the password is wrong, or if the store is a JKS file. The password must not contain NUL.
pub fn keystore_to_pem(store: &[u8], password: &str) -> Option<String> {
    allow_old_ciphers();
    let key = match format_of(store) {
        StoreFormat::Pem => PKey::private_key_from_pem_passphrase(store, password.as_bytes()).ok()?,
        StoreFormat::Pkcs12 => Pkcs12::from_der(store).ok()?.parse2(password).ok()?.pkey?,
        StoreFormat::Jks => return None,
    };
    let key = String::from_utf8(key.private_key_to_pem_pkcs8().ok()?).ok()?;
    Some(truststore_to_pem(store, password)? + &key)
}

/// Returns the certificates in a JKS file, or `None` if the file is damaged. They are not encrypted, so this needs no
/// password.
///
/// Each entry has a kind, a name and a date. Then comes either a key with its chain of certificates, or one
/// certificate.
fn certificates_in_jks(store: &[u8]) -> Option<Vec<X509>> {
    let mut rest = store.get(JKS_HEADER_BYTES..)?;
    let mut certificates = Vec::new();
    let entry_count = rest.try_get_u32().ok()?;
    for _ in 0..entry_count {
        let kind = rest.try_get_u32().ok()?;
        let _name = take_with_length(&mut rest, size_of::<u16>())?;
        let _date = rest.try_get_u64().ok()?;
        let certificate_count = if kind == JKS_KEY_ENTRY {
            let _key = take_with_length(&mut rest, size_of::<u32>())?;
            rest.try_get_u32().ok()?
        } else {
            1
        };
        for _ in 0..certificate_count {
            let _certificate_type = take_with_length(&mut rest, size_of::<u16>())?;
            let der = take_with_length(&mut rest, size_of::<u32>())?;
            certificates.push(X509::from_der(der).ok()?);
        }
    }
    Some(certificates)
}

/// Takes a big-endian length of `length_bytes` bytes from the start of `rest`, and then takes and returns that many
/// bytes.
fn take_with_length<'a>(rest: &mut &'a [u8], length_bytes: usize) -> Option<&'a [u8]> {
    let len = rest.try_get_uint(length_bytes).ok()?;
    rest.split_off(..len as usize)
}

/// Puts the line breaks back into PEM whose lines have run together, as they do in a properties file. Java accepts such
/// PEM, but OpenSSL does not.
pub fn with_line_breaks(pem: &str) -> String {
    let mut lines = String::new();
    // The parts between the dashes are base64 and labels by turns. A label is such as `BEGIN CERTIFICATE`.
    for (index, part) in pem.split("-----").enumerate() {
        let is_label = index % 2 == 1;
        if is_label {
            lines += &format!("-----{part}-----\n");
        } else {
            let letters: Vec<_> = part.chars().filter(|letter| !letter.is_whitespace()).collect();
            for line in letters.chunks(PEM_LINE_CHARS) {
                lines.extend(line);
                lines.push('\n');
            }
        }
    }
    lines
}
