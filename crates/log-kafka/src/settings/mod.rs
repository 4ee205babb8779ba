//! Reads the user's client settings, which may have Java's names or librdkafka's, and translates them for librdkafka.
//! Those of a schema registry are set apart, for `registry` to read.
//!
//! No error or warning from this module quotes a secret.

pub mod properties;
mod registry;
#[cfg(test)]
mod registry_tests;
mod stores;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use self::registry::RegistryProperties;
use self::stores::StoreFormat;
use super::ffi::{SettingError, check_setting};

/// Each pair has a setting's name in Java, or an alias of it in librdkafka, and then the name that is used here.
const RENAMED: [(&str, &str); 11] = [
    ("metadata.broker.list", "bootstrap.servers"),
    ("sasl.mechanisms", "sasl.mechanism"),
    ("max.request.size", "message.max.bytes"),
    ("send.buffer.bytes", "socket.send.buffer.bytes"),
    ("receive.buffer.bytes", "socket.receive.buffer.bytes"),
    ("ssl.truststore.certificates", "ssl.ca.pem"),
    ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
    ("ssl.keystore.key", "ssl.key.pem"),
    ("compression.codec", "compression.type"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("message.timeout.ms", "delivery.timeout.ms"),
];
/// The user's values for these settings are ignored, because weirgate's promises or its bounds on memory rest on them.
/// A name that ends in a dot stands for all the names that start with it.
const DECIDED_BY_WEIRGATE: &[&str] = &[
    "group.",
    "auto.",
    "enable.auto.",
    "enable.idempotence",
    "enable.gapless.guarantee",
    "enable.partition.eof",
    "acks",
    "request.required.acks",
    "isolation.level",
    "transactional.id",
    "allow.auto.create.topics",
    "partitioner",
    "max.in.flight",
    "max.in.flight.",
    "retries",
    "message.send.max.retries",
    "fetch.",
    "max.partition.fetch.bytes",
    "queued.",
    "queue.",
    "max.poll.",
    "session.timeout.ms",
    "heartbeat.interval.ms",
    "partition.assignment.strategy",
    "delivery.report.only.error",
    "statistics.interval.ms",
];
/// No more than this is read of a settings file or a store of certificates.
const MAX_FILE_BYTES: u64 = 4 << 20;
/// Messages name this as the source of a setting that was given with the flag `-X`.
const FLAG_SOURCE: &str = "-X";

/// Holds the user's settings for Kafka's clients, under librdkafka's names.
#[derive(Clone, Default)]
pub struct Settings {
    values: BTreeMap<String, String>,
    /// These are to be shown to the user. Each names a setting that has no effect, and says why.
    pub warnings: Vec<String>,
}

/// Holds the last value that the user gave for each setting, before any is checked.
pub struct GivenSettings {
    kafka: BTreeMap<String, GivenValue>,
    registry: BTreeMap<String, GivenValue>,
}

/// Holds a setting's value as the user gave it.
#[derive(Clone)]
struct GivenValue {
    value: String,
    /// Messages say that the setting came from here: a file and a line, or a flag.
    source: String,
}

/// Holds the name and the value of each of librdkafka's settings that one of the user's settings becomes.
type Translated<'a> = Vec<(&'a str, String)>;

/// Returns true if a setting's value may be a secret, and so must not be quoted.
fn is_secret(name: &str) -> bool {
    ["password", "passphrase", "secret", "key.pem", ".config"].iter().any(|part| name.contains(part))
}

fn is_decided_by_weirgate(name: &str) -> bool {
    DECIDED_BY_WEIRGATE.iter().any(|&decided| {
        let is_prefix = decided.ends_with('.');
        if is_prefix { name.starts_with(decided) } else { name == decided }
    })
}

/// Returns true if it is an error, and not only a warning, that librdkafka has no setting of this name.
///
/// That is so for a setting about security, which it would be unsafe to ignore, and for one that was given with `-X`.
fn must_be_known(name: &str, source: &str) -> bool {
    let is_for_security = ["ssl.", "sasl.", "security."].iter().any(|start| name.starts_with(start));
    let is_harmless = ["ssl.protocol", "ssl.enabled.protocols"].contains(&name);
    (is_for_security || source == FLAG_SOURCE) && !is_harmless
}

/// Returns the name that is used here for a setting that may be in [`RENAMED`].
fn renamed(name: &str) -> &str {
    RENAMED.iter().find(|(other, _)| *other == name).map_or(name, |(_, ours)| ours)
}

impl GivenSettings {
    /// Reads the settings in `files`, then the `name=value` in each of `flags`, and then `brokers`. Later ones win.
    ///
    /// This and the other methods' errors are messages for the user.
    pub fn read(brokers: Option<&str>, files: &[impl AsRef<Path>], flags: &[String]) -> Result<Self, String> {
        let given = collect_given(brokers, files, flags)?;
        let (registry, kafka) = given.into_iter().partition(|(name, _)| registry::canonical_name(name).is_some());
        Ok(Self { kafka, registry })
    }

    /// Returns true if there are settings for a schema registry, and none for Kafka.
    pub fn is_only_for_registry(&self) -> bool {
        self.kafka.is_empty() && !self.registry.is_empty()
    }

    /// Returns the settings for a schema registry. `urls` wins over `schema.registry.url`.
    pub fn for_registry(&self, urls: Option<&str>) -> Result<RegistryProperties, String> {
        registry::read(urls, &self.registry, &self.kafka)
    }

    /// Translates the settings for Kafka, and checks them.
    pub fn for_kafka(&self) -> Result<Settings, String> {
        let mut given = self.kafka.clone();
        // librdkafka has no such setting. The password is only needed here, to open the truststore.
        let truststore_password = given.remove("ssl.truststore.password").map(|given| given.value).unwrap_or_default();
        let mut settings = Settings::default();
        for (name, GivenValue { value, source }) in given {
            let translated =
                translate(&name, value, &truststore_password).map_err(|cause| format!("{source}: {name} {cause}"))?;
            for (name, value) in translated {
                settings.add(name, value, &source)?;
            }
        }
        check_brokers(settings.brokers())?;
        Ok(settings)
    }
}

impl Settings {
    /// Reads the settings for Kafka, from the same sources as [`GivenSettings::read`].
    pub fn read(brokers: Option<&str>, files: &[impl AsRef<Path>], flags: &[String]) -> Result<Self, String> {
        GivenSettings::read(brokers, files, flags)?.for_kafka()
    }

    /// Adds a setting that has librdkafka's name. If it cannot be used, this adds a warning or fails instead.
    fn add(&mut self, name: &str, value: String, source: &str) -> Result<(), String> {
        if is_decided_by_weirgate(name) {
            self.warnings.push(format!("{source}: {name} is not used, since weirgate decides it"));
            return Ok(());
        }
        match check_setting(name, &value) {
            Ok(()) => {
                self.values.insert(name.into(), value);
                Ok(())
            }
            Err(SettingError::Unknown) if must_be_known(name, source) => Err(format!(
                "{source}: {name} has no counterpart in librdkafka, which weirgate uses; check its spelling, or remove it"
            )),
            Err(SettingError::Unknown) => {
                self.warnings.push(format!("{source}: {name} is not used, since librdkafka has no counterpart"));
                Ok(())
            }
            // librdkafka's own reason may quote the value.
            Err(SettingError::Invalid(_)) if is_secret(name) => Err(format!("{source}: {name} cannot have that value")),
            Err(SettingError::Invalid(cause)) => Err(format!("{source}: {cause}")),
        }
    }

    /// Returns the user's value for a setting, by librdkafka's name for it.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// Returns the addresses of the brokers to connect to first, with commas between them.
    pub fn brokers(&self) -> &str {
        self.get("bootstrap.servers").unwrap_or_default()
    }

    /// Returns true if the user has named certificates to trust, but none of them is a root, which signs itself.
    pub(super) fn trusts_no_root(&self) -> bool {
        let in_file = || read_file(Path::new(self.get("ssl.ca.location")?)).ok();
        self.get("ssl.ca.pem").map(Vec::from).or_else(in_file).is_some_and(|pem| stores::lacks_a_root(&pem))
    }

    /// Iterates over the name and the value of every setting.
    pub(super) fn all(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}

/// Collects the last value that was given for each setting, with the names in [`RENAMED`] replaced.
fn collect_given(
    brokers: Option<&str>,
    files: &[impl AsRef<Path>],
    flags: &[String],
) -> Result<BTreeMap<String, GivenValue>, String> {
    let mut given = BTreeMap::new();
    let mut give = |name: &str, value: String, source: String| {
        let name = registry::canonical_name(name).unwrap_or_else(|| renamed(name).into());
        given.insert(name, GivenValue { value, source });
    };
    for file in files.iter().map(AsRef::as_ref) {
        for (line, name, value) in properties::parse(&String::from_utf8_lossy(&read_file(file)?)) {
            let source = format!("{}, line {line}", file.display());
            if may_be_stray_secret(&name, &value) {
                return Err(format!("{source} is not NAME=VALUE; a line that goes on must end in a backslash"));
            }
            give(&name, value, source);
        }
    }
    for flag in flags {
        let (name, value) = flag.split_once('=').ok_or("write each -X as NAME=VALUE")?;
        give(name.trim(), value.into(), FLAG_SOURCE.into());
    }
    if let Some(brokers) = brokers {
        give("bootstrap.servers", brokers.into(), "--kafka".into());
    }
    Ok(given)
}

/// Returns true if a line of a file does not look like a setting.
///
/// Such a line may be a secret whose name is missing, or whose previous line lacks its backslash. The secret would then
/// be taken for a name, and later messages would quote it.
fn may_be_stray_secret(name: &str, value: &str) -> bool {
    let has_odd_character = !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter));
    let is_lone_word = value.is_empty() && !name.contains('.');
    has_odd_character || is_lone_word
}

/// Fails if no broker is named, or if the brokers are written as a URL.
fn check_brokers(brokers: &str) -> Result<(), String> {
    if brokers.is_empty() {
        return Err("say where Kafka is, with --kafka HOST:PORT".into());
    }
    let is_http_url = brokers.starts_with("http") && brokers.contains("://");
    if brokers.starts_with("kafka://") || is_http_url {
        return Err("write the brokers as HOST:PORT, with nothing before".into());
    }
    Ok(())
}

/// Reads a file, up to [`MAX_FILE_BYTES`]. The error is a message for the user.
fn read_file(path: &Path) -> Result<Vec<u8>, String> {
    let cannot_read = |error: std::io::Error| format!("cannot read {}: {error}", path.display());
    let file = File::open(path).map_err(cannot_read)?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(cannot_read)?;
    Ok(bytes)
}

/// Translates one of the user's settings into those that librdkafka needs for it, which may be none or several.
///
/// The error is the rest of a sentence that starts with the setting's name.
fn translate<'a>(name: &'a str, value: String, truststore_password: &str) -> Result<Translated<'a>, String> {
    let read_store = || read_file(Path::new(&value)).map_err(|error| format!("is of no use: {error}"));
    Ok(match name {
        "sasl.jaas.config" => translate_jaas(&value)?,
        "ssl.truststore.location" => {
            let cause = "has no certificate that can be read; check ssl.truststore.password";
            vec![("ssl.ca.pem", stores::truststore_to_pem(&read_store()?, truststore_password).ok_or(cause)?)]
        }
        "ssl.keystore.location" => match stores::format_of(&read_store()?) {
            StoreFormat::Pem => vec![("ssl.certificate.location", value.clone()), ("ssl.key.location", value)],
            StoreFormat::Pkcs12 => {
                stores::allow_old_ciphers();
                vec![(name, value)]
            }
            StoreFormat::Jks => return Err(jks_advice(&value)),
        },
        // These are not needed, because a store's format is told from its content.
        "ssl.truststore.type" | "ssl.keystore.type" => Vec::new(),
        "ssl.ca.pem" | "ssl.certificate.pem" | "ssl.key.pem" if !value.contains('\n') => {
            vec![(name, stores::with_line_breaks(&value))]
        }
        // Java turns the check of host names off with an empty value.
        "ssl.endpoint.identification.algorithm" if value.is_empty() => vec![(name, "none".into())],
        // Java asks for the system's default size with -1, and librdkafka with 0.
        "socket.send.buffer.bytes" | "socket.receive.buffer.bytes" if value == "-1" => vec![(name, "0".into())],
        _ => vec![(name, value)],
    })
}

/// Says how to convert a JKS keystore, as the rest of a sentence that starts with the setting's name.
fn jks_advice(path: &str) -> String {
    let command = format!("keytool -importkeystore -srckeystore {path} -destkeystore client.p12 -deststoretype PKCS12");
    format!("is a JKS file; convert it with `{command}`")
}

/// Translates Java's `sasl.jaas.config` into a user name and a password. The error is as for [`translate`].
fn translate_jaas(config: &str) -> Result<Translated<'static>, String> {
    let (module, options) =
        properties::jaas(config).ok_or(r#"must be MODULE required username="..." password="...";"#)?;
    let is_supported = module.ends_with(".PlainLoginModule") || module.ends_with(".ScramLoginModule");
    if !is_supported {
        return Err("has a login module with no counterpart; weirgate has PLAIN, SCRAM and TLS certificates".into());
    }
    let translate_option = |(name, value): (String, String)| match &*name {
        "username" => Ok(("sasl.username", value)),
        "password" => Ok(("sasl.password", value)),
        _ => Err("may have only the options username and password".to_owned()),
    };
    options.into_iter().map(translate_option).collect()
}

#[test]
fn java_s_settings_are_translated_or_named() {
    let read = |text: &str, flag: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("bootstrap.servers=a:1\n{text}")).unwrap();
        Settings::read(None, &[file.path()], &[flag.into()])
    };
    let jaas = "sasl.jaas.config=x.ScramLoginModule required \\\n username=\"me\" password=\"hunter2\";";
    let settings =
        read(&format!("{jaas}\nacks=0\nkey.serializer=x\nmax.request.size=9999\nclient.rack=a"), "client.rack=b")
            .unwrap();
    let expected = [
        ("bootstrap.servers", "a:1"),
        ("client.rack", "b"),
        ("message.max.bytes", "9999"),
        ("sasl.password", "hunter2"),
        ("sasl.username", "me"),
    ];
    assert_eq!(settings.all().collect::<Vec<_>>(), expected);
    let [acks, other] = &settings.warnings[..] else { panic!("{:?}", settings.warnings) };
    assert!(acks.contains("line 4: acks") && other.contains("key.serializer"));
    for (text, flag, cause) in [
        ("security.protocl=SSL", "client.id=a", "security.protocl has no counterpart"),
        ("", "client.rak=a", "client.rak has no counterpart"),
        ("", "hunter2", "NAME=VALUE"),
        ("hunter2", "client.id=a", "line 2 is not NAME=VALUE"),
        ("sasl.jaas.config=x.Krb5LoginModule required password=hunter2;", "client.id=a", "login module"),
        ("", "security.protocol=tls", "security.protocol"),
    ] {
        let error = read(text, flag).err().unwrap();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
}
