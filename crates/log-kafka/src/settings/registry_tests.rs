//! Tests how the settings of a schema registry are read.

use openssl::asn1::Asn1Time;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkcs12::Pkcs12;
use openssl::pkey::PKey;
use openssl::symm::Cipher;
use openssl::x509::X509;

use super::*;

fn given(text: &str, flags: &[&str]) -> GivenSettings {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    GivenSettings::read(None, &[file.path()], &flags.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap()
}

fn read(text: &str) -> Result<RegistryProperties, String> {
    given(text, &[]).for_registry(Some("https://a"))
}

#[test]
fn the_registry_s_settings_are_kept_from_kafka() {
    let file = "schema.registry.url=http://a\nschema.registry.basic.auth.user.info=me:old";
    assert!(given(file, &[]).is_only_for_registry());
    assert!(!given("", &[]).is_only_for_registry());
    let both = given(file, &["bootstrap.servers=a:1", "basic.auth.user.info=me:new"]);
    assert!(!both.is_only_for_registry());
    let kafka = both.for_kafka().unwrap();
    assert_eq!((kafka.all().count(), kafka.warnings.len()), (1, 0));
    let registry = both.for_registry(None).unwrap();
    assert_eq!((registry.urls.as_deref(), registry.user_info.as_deref()), (Some("http://a"), Some("me:new")));
    assert!(registry.warnings.is_empty());
    assert_eq!(both.for_registry(Some("http://b")).unwrap().urls.unwrap(), "http://b");
    assert!(given("bearer.auth.token=a", &[]).for_registry(None).unwrap().warnings[0].contains("schema.registry.url"));
}

#[test]
fn each_login_is_found() {
    let inherit = "basic.auth.credentials.source=SASL_INHERIT";
    for text in [
        "basic.auth.credentials.source=USER_INFO\nbasic.auth.user.info=me:hunter2".into(),
        format!("{inherit}\nsasl.username=me\nsasl.password=hunter2"),
        format!("{inherit}\nsasl.jaas.config=x.PlainLoginModule required username=\"me\" password=\"hunter2\";"),
    ] {
        assert_eq!(read(&text).unwrap().user_info.unwrap(), "me:hunter2");
    }
    let bearer = read("bearer.auth.token=t\nbearer.auth.logical.cluster=c\nbearer.auth.identity.pool.id=p").unwrap();
    assert_eq!([bearer.token, bearer.logical_cluster, bearer.identity_pool].map(Option::unwrap), ["t", "c", "p"]);
}

#[test]
fn what_cannot_be_used_is_named_without_its_secret() {
    for (text, cause) in [
        ("bearer.auth.credentials.source=OAUTHBEARER", "the login OAUTHBEARER"),
        ("bearer.auth.client.secret=hunter2", "bearer.auth.client.secret is not used"),
        ("basic.auth.credentials.source=hunter2", "asks for a login"),
        ("basic.auth.credentials.source=URL\nbasic.auth.user.info=me:hunter2", "user.info is not used"),
        ("basic.auth.credentials.source=USER_INFO", "add basic.auth.user.info"),
        ("basic.auth.credentials.source=SASL_INHERIT", "add sasl.username"),
        ("basic.auth.user.info=hunter2", "USER:PASSWORD"),
        ("basic.auth.user.info=me:hunter2\nbearer.auth.token=hunter2", "both a password and a token"),
        ("schema.registry.ssl.endpoint.identification.algorithm=", "algorithm is not used"),
        ("schema.registry.ssl.key.pem=hunter2", "cannot be read"),
        ("schema.registry.ssl.key.location=-----BEGIN hunter2", "path of a file"),
    ] {
        let message = read(text).map_or_else(|error| error, |registry| registry.warnings.concat());
        assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn certificates_are_read_from_pem_and_from_java_s_stores() {
    let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1).unwrap();
    let key = PKey::from_ec_key(EcKey::generate(&curve).unwrap()).unwrap();
    let mut builder = X509::builder().unwrap();
    builder.set_pubkey(&key).unwrap();
    builder.set_not_before(&Asn1Time::days_from_now(0).unwrap()).unwrap();
    builder.set_not_after(&Asn1Time::days_from_now(1).unwrap()).unwrap();
    builder.sign(&key, MessageDigest::sha256()).unwrap();
    let certificate = builder.build();
    let certificate_pem = String::from_utf8(certificate.to_pem().unwrap()).unwrap();
    let key_pem = String::from_utf8(key.private_key_to_pem_pkcs8().unwrap()).unwrap();

    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, content: &[u8]| {
        let path = folder.path().join(name);
        std::fs::write(&path, content).unwrap();
        path.display().to_string()
    };
    let pem = write("pem", certificate_pem.as_bytes());
    let locked = write("key", &key.private_key_to_pem_pkcs8_passphrase(Cipher::aes_128_cbc(), b"pw").unwrap());
    let store = write("p12", &Pkcs12::builder().pkey(&key).cert(&certificate).build2("pw").unwrap().to_der().unwrap());
    let [flat_certificate, flat_key] = [&certificate_pem, &key_pem].map(|pem| pem.replace('\n', " "));
    for text in [
        format!("ca.location={pem}\ncertificate.location={pem}\nkey.location={locked}\nkey.password=pw"),
        format!("truststore.location={store}\ntruststore.password=pw\nkeystore.location={store}\nkeystore.password=pw"),
        format!(
            "truststore.certificates={flat_certificate}\nkeystore.type=PEM\n\
             keystore.certificate.chain={flat_certificate}\nkeystore.key={flat_key}"
        ),
    ] {
        let text: String = text.lines().flat_map(|line| ["schema.registry.ssl.", line, "\n"]).collect();
        let registry = read(&text).unwrap();
        assert_eq!(registry.ca_pem.unwrap(), certificate_pem);
        assert_eq!(registry.identity_pem.unwrap(), format!("{certificate_pem}{key_pem}"));
        assert_eq!(registry.warnings, [""; 0]);
        if text.contains("=pw\n") {
            assert!(read(&text.replace("=pw\n", "=wrong\n")).err().unwrap().contains("password"));
        }
    }
}
