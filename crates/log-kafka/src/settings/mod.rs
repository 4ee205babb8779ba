//! The user's client settings, in Java's or librdkafka's spelling. No message here quotes a secret.

pub mod properties;
mod stores;

use std::collections::BTreeMap;
use std::path::Path;

use self::stores::Kind;
use super::native::{Refusal, check_setting};

/// Java's names, and librdkafka's.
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
/// Weirgate's promises, or its bounds on memory, rest on these. A name that ends in a dot is a prefix.
const DECIDED: &str = "group. auto. enable.auto. enable.idempotence enable.gapless.guarantee enable.partition.eof acks request.required.acks \
    isolation.level transactional.id allow.auto.create.topics partitioner max.in.flight max.in.flight. retries \
    message.send.max.retries fetch. max.partition.fetch.bytes queued. queue. max.poll. session.timeout.ms \
    heartbeat.interval.ms partition.assignment.strategy delivery.report.only.error statistics.interval.ms";

#[derive(Clone, Default)]
pub struct Settings {
    values: BTreeMap<String, String>,
    /// For the user: each names a setting that has no effect, and says why.
    pub warnings: Vec<String>,
}

fn is_secret(name: &str) -> bool {
    ["password", "passphrase", "secret", "key.pem", ".config"].iter().any(|part| name.contains(part))
}

impl Settings {
    /// Later ones win: the files, then each `name=value`, then `brokers`.
    pub fn read(brokers: Option<&str>, files: &[impl AsRef<Path>], flags: &[String]) -> Result<Self, String> {
        let mut given = BTreeMap::new();
        let mut give = |name: &str, value: String, source: String| {
            let name = RENAMED.iter().find(|(other, _)| *other == name).map_or(name, |(_, ours)| ours);
            given.insert(name.to_owned(), (value, source));
        };
        for file in files.iter().map(AsRef::as_ref) {
            for (line, name, value) in properties::parse(&String::from_utf8_lossy(&read(file)?)) {
                let source = format!("{}, line {line}", file.display());
                // A secret that has lost its name, or its line's backslash, would be quoted as a name.
                if !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
                    || value.is_empty() && !name.contains('.')
                {
                    return Err(format!("{source} is not NAME=VALUE; a line that goes on must end in a backslash"));
                }
                give(&name, value, source);
            }
        }
        for flag in flags {
            let (name, value) = flag.split_once('=').ok_or("write each -X as NAME=VALUE")?;
            give(name.trim(), value.into(), "-X".into());
        }
        brokers.into_iter().for_each(|brokers| give("bootstrap.servers", brokers.into(), "--kafka".into()));

        let mut settings = Self::default();
        let truststore_password = given.remove("ssl.truststore.password").unwrap_or_default().0;
        for (name, (value, source)) in given {
            let translated =
                translate(&name, value, &truststore_password).map_err(|cause| format!("{source}: {name} {cause}"))?;
            translated.into_iter().try_for_each(|(name, value)| settings.add(name, value, &source))?;
        }
        match settings.brokers() {
            "" => Err("say where Kafka is, with --kafka HOST:PORT".into()),
            brokers if brokers.starts_with("kafka://") || brokers.starts_with("http") && brokers.contains("://") => {
                Err("write the brokers as HOST:PORT, with nothing before".into())
            }
            _ => Ok(settings),
        }
    }

    fn add(&mut self, name: &str, value: String, source: &str) -> Result<(), String> {
        let is_decided =
            DECIDED.split(' ').any(|decided| name == decided || decided.ends_with('.') && name.starts_with(decided));
        let is_for_safety = ["ssl.", "sasl.", "security."].iter().any(|start| name.starts_with(start));
        let is_harmless = ["ssl.protocol", "ssl.enabled.protocols"].contains(&name);
        match check_setting(name, &value) {
            _ if is_decided => self.warnings.push(format!("{source}: {name} is not used, since weirgate decides it")),
            Ok(()) => _ = self.values.insert(name.into(), value),
            Err(Refusal::Unknown) if (is_for_safety || source == "-X") && !is_harmless => {
                return Err(format!(
                    "{source}: {name} has no counterpart in librdkafka, which weirgate uses; check its spelling, or remove it"
                ));
            }
            Err(Refusal::Unknown) => {
                self.warnings.push(format!("{source}: {name} is not used, since librdkafka has no counterpart"))
            }
            Err(Refusal::Invalid(_)) if is_secret(name) => {
                return Err(format!("{source}: {name} cannot have that value"));
            }
            Err(Refusal::Invalid(cause)) => return Err(format!("{source}: {cause}")),
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    pub fn brokers(&self) -> &str {
        self.get("bootstrap.servers").unwrap_or_default()
    }

    /// Whether certificates are trusted of which none signs itself.
    pub(super) fn trusts_no_root(&self) -> bool {
        let in_file = || read(Path::new(self.get("ssl.ca.location")?)).ok();
        self.get("ssl.ca.pem").map(Vec::from).or_else(in_file).is_some_and(|pem| stores::lacks_a_root(&pem))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    let (mut bytes, cannot) = (Vec::new(), |error| format!("cannot read {}: {error}", path.display()));
    let file = std::fs::File::open(path).map_err(cannot)?;
    std::io::Read::read_to_end(&mut std::io::Read::take(file, 4 << 20), &mut bytes).map_err(cannot).map(|_| bytes)
}

/// What librdkafka needs for a setting. The error follows the setting's name.
fn translate<'a>(name: &'a str, value: String, truststore_password: &str) -> Result<Vec<(&'a str, String)>, String> {
    let store = || read(Path::new(&value)).map_err(|error| format!("is of no use: {error}"));
    Ok(match name {
        "sasl.jaas.config" => {
            let (module, options) =
                properties::jaas(&value).ok_or(r#"must be MODULE required username="..." password="...";"#)?;
            let option = |(name, value): (String, String)| match &*name {
                "username" => Ok(("sasl.username", value)),
                "password" => Ok(("sasl.password", value)),
                _ => Err("may have only the options username and password".to_owned()),
            };
            match module.ends_with(".PlainLoginModule") || module.ends_with(".ScramLoginModule") {
                true => options.into_iter().map(option).collect::<Result<_, _>>()?,
                false => {
                    return Err(
                        "has a login module with no counterpart; weirgate has PLAIN, SCRAM and TLS certificates".into(),
                    );
                }
            }
        }
        "ssl.truststore.location" => {
            let cause = "has no certificate that can be read; check ssl.truststore.password";
            vec![("ssl.ca.pem", stores::trusted(&store()?, truststore_password).ok_or(cause)?)]
        }
        "ssl.keystore.location" => match stores::kind(&store()?) {
            Kind::Pem => vec![("ssl.certificate.location", value.clone()), ("ssl.key.location", value)],
            Kind::Pkcs12 => {
                stores::allow_old_ciphers();
                vec![(name, value)]
            }
            Kind::Jks => {
                return Err(format!(
                    "is a JKS file; convert it with `keytool -importkeystore -srckeystore {value} -destkeystore client.p12 -deststoretype PKCS12`"
                ));
            }
        },
        // The files show their own types.
        "ssl.truststore.type" | "ssl.keystore.type" => Vec::new(),
        "ssl.ca.pem" | "ssl.certificate.pem" | "ssl.key.pem" if !value.contains('\n') => {
            vec![(name, stores::with_line_breaks(&value))]
        }
        "ssl.endpoint.identification.algorithm" if value.is_empty() => vec![(name, "none".into())],
        "socket.send.buffer.bytes" | "socket.receive.buffer.bytes" if value == "-1" => vec![(name, "0".into())],
        _ => vec![(name, value)],
    })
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
    assert!(
        matches!(&settings.warnings[..], [acks, other] if acks.contains("line 4: acks") && other.contains("key.serializer"))
    );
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
