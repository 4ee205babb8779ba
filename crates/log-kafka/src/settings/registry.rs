//! Reads the settings of a schema registry's client, which Confluent's clients keep among those for Kafka.

use std::collections::BTreeMap;
use std::path::Path;

use super::stores::{self, StoreFormat};
use super::{GivenValue, jks_advice, read_file, renamed, translate_jaas};

const PREFIX: &str = "schema.registry.";
/// The settings of a login start with one of these, and may have [`PREFIX`] before that.
const LOGIN_PREFIXES: [&str; 2] = ["basic.auth.", "bearer.auth."];
const BASIC_SOURCE: &str = "basic.auth.credentials.source";
const BEARER_SOURCE: &str = "bearer.auth.credentials.source";
const USER_INFO: &str = "basic.auth.user.info";
const TOKEN: &str = "bearer.auth.token";
/// A warning quotes the kind of a login only if it is one of these, since any other value may be a misplaced secret.
const KNOWN_OTHER_LOGINS: [&str; 5] =
    ["OAUTHBEARER", "SASL_OAUTHBEARER_INHERIT", "OAUTHBEARER_AZURE_IMDS", "UAMI", "CUSTOM"];

/// Holds the user's settings for a schema registry, with the files that they name already read.
#[derive(Default)]
pub struct RegistryProperties {
    /// These are the URLs, with commas between them. If there are none, nothing else is set but the warnings.
    pub urls: Option<String>,
    /// This is `USER:PASSWORD`. It is never set together with [`Self::token`].
    pub user_info: Option<String>,
    pub token: Option<String>,
    pub logical_cluster: Option<String>,
    pub identity_pool: Option<String>,
    pub ca_pem: Option<String>,
    /// This has the client's certificates, and its key, which is not encrypted.
    pub identity_pem: Option<String>,
    /// These are to be shown to the user. Each names a setting that has no effect, and says why.
    pub warnings: Vec<String>,
}

/// Holds the registry's settings that have not been used yet.
struct Unused(BTreeMap<String, GivenValue>);

/// Returns the one name that is used here for a setting of the registry, or `None` for a setting of Kafka.
pub(super) fn canonical_name(name: &str) -> Option<String> {
    let short = name.strip_prefix(PREFIX).unwrap_or(name);
    if LOGIN_PREFIXES.iter().any(|prefix| short.starts_with(prefix)) {
        return Some(short.into());
    }
    name.starts_with(PREFIX).then(|| format!("{PREFIX}{}", renamed(short)))
}

/// Reads the settings in `given`. `urls` wins over theirs, and `kafka` has the login for `SASL_INHERIT`.
pub(super) fn read(
    urls: Option<&str>,
    given: &BTreeMap<String, GivenValue>,
    kafka: &BTreeMap<String, GivenValue>,
) -> Result<RegistryProperties, String> {
    let mut unused = Unused(given.clone());
    // Templates leave the settings that they do not need empty.
    unused.0.retain(|name, given| !given.value.is_empty() || name.ends_with("identification.algorithm"));
    if let Some((name, given)) = unused.0.iter().find(|(_, given)| given.value.contains('\0')) {
        return Err(format!("{}: {name} has a NUL character; remove it", given.source));
    }
    let given_urls = unused.take_value("schema.registry.url");
    let Some(urls) = urls.map(Into::into).or(given_urls) else {
        let warnings = unused.warnings("since no schema registry is named; add schema.registry.url");
        return Ok(RegistryProperties { warnings, ..RegistryProperties::default() });
    };
    let mut warnings = Vec::new();
    let user_info = unused.take_user_info(kafka, &mut warnings)?;
    let token = unused.take_token(&mut warnings)?;
    if user_info.is_some() && token.is_some() {
        return Err(format!("the schema registry has both a password and a token; remove {TOKEN} or basic.auth.*"));
    }
    let logical_cluster = unused.take_value("bearer.auth.logical.cluster");
    let identity_pool = unused.take_value("bearer.auth.identity.pool.id");
    let ca_pem = unused.take_authorities()?;
    let identity_pem = unused.take_identity()?;
    unused.drop_needless();
    warnings.extend(unused.warnings("since weirgate's client of the schema registry has no counterpart"));
    let urls = Some(urls);
    Ok(RegistryProperties { urls, user_info, token, logical_cluster, identity_pool, ca_pem, identity_pem, warnings })
}

impl Unused {
    fn take_value(&mut self, name: &str) -> Option<String> {
        self.0.remove(name).map(|given| given.value)
    }

    /// Returns `USER:PASSWORD`, unless there is none or it is to come from the URL.
    fn take_user_info(
        &mut self,
        kafka: &BTreeMap<String, GivenValue>,
        warnings: &mut Vec<String>,
    ) -> Result<Option<String>, String> {
        let Some(kind) = self.0.remove(BASIC_SOURCE) else { return self.take_given_user_info() };
        let lacks = |what: &str| format!("{}: {BASIC_SOURCE} is {}, so add {what}", kind.source, kind.value);
        match &*kind.value.to_uppercase() {
            "USER_INFO" => self.take_given_user_info()?.map(Some).ok_or_else(|| lacks(USER_INFO)),
            "SASL_INHERIT" => sasl_user_info(kafka).map(Some).ok_or_else(|| lacks("sasl.username and sasl.password")),
            "URL" => {
                if let Some(given) = self.0.remove(USER_INFO) {
                    warnings.push(format!("{}: {USER_INFO} is not used, since {BASIC_SOURCE} is URL", given.source));
                }
                Ok(None)
            }
            _ => {
                warnings.push(unsupported_login(BASIC_SOURCE, &kind, "URL, USER_INFO or SASL_INHERIT"));
                self.take_given_user_info()
            }
        }
    }

    fn take_given_user_info(&mut self) -> Result<Option<String>, String> {
        match self.0.remove(USER_INFO) {
            Some(given) if !given.value.contains(':') => {
                Err(format!("{}: write {USER_INFO} as USER:PASSWORD", given.source))
            }
            given => Ok(given.map(|given| given.value)),
        }
    }

    fn take_token(&mut self, warnings: &mut Vec<String>) -> Result<Option<String>, String> {
        let token = self.take_value(TOKEN);
        let Some(kind) = self.0.remove(BEARER_SOURCE) else { return Ok(token) };
        if !kind.value.eq_ignore_ascii_case("STATIC_TOKEN") {
            warnings.push(unsupported_login(BEARER_SOURCE, &kind, "STATIC_TOKEN with bearer.auth.token"));
        } else if token.is_none() {
            return Err(format!("{}: {BEARER_SOURCE} is STATIC_TOKEN, so add {TOKEN}", kind.source));
        }
        Ok(token)
    }

    /// Returns all the certificates to trust, as PEM.
    fn take_authorities(&mut self) -> Result<Option<String>, String> {
        let password = self.take_value("schema.registry.ssl.truststore.password").unwrap_or_default();
        let mut pem = String::new();
        for name in ["ca.pem", "ca.location", "truststore.location"] {
            let Some((store, given)) = self.take_content(name)? else { continue };
            let advice = if name == "truststore.location" { "check its password" } else { "give one in PEM" };
            pem += &stores::truststore_to_pem(&store, &password).ok_or_else(|| {
                format!("{}: {PREFIX}ssl.{name} has no certificate that can be read; {advice}", given.source)
            })?;
        }
        Ok(Some(pem).filter(|pem| !pem.is_empty()))
    }

    /// Returns the client's certificates and its key, as PEM.
    fn take_identity(&mut self) -> Result<Option<String>, String> {
        let key_password = self.take_value("schema.registry.ssl.key.password");
        let store_password = self.take_value("schema.registry.ssl.keystore.password");
        if let Some((store, given)) = self.take_content("keystore.location")? {
            let setting = format!("{}: {PREFIX}ssl.keystore.location", given.source);
            if stores::format_of(&store) == StoreFormat::Jks {
                return Err(format!("{setting} {}", jks_advice(&given.value)));
            }
            let open = |password: Option<String>| stores::keystore_to_pem(&store, &password.unwrap_or_default());
            let pem = open(store_password).or_else(|| open(key_password));
            let cause = "has no certificate and key that can be read; check its password";
            return pem.map(Some).ok_or_else(|| format!("{setting} {cause}"));
        }
        let mut pem = Vec::new();
        for name in ["certificate.pem", "certificate.location", "key.pem", "key.location"] {
            if let Some((part, _)) = self.take_content(name)? {
                pem.extend(part);
                pem.push(b'\n');
            }
        }
        if pem.is_empty() {
            return Ok(None);
        }
        let error = "the client certificate for the schema registry cannot be read; give both it and its key in PEM, \
                     and check schema.registry.ssl.key.password";
        stores::keystore_to_pem(&pem, &key_password.unwrap_or_default()).map(Some).ok_or_else(|| error.into())
    }

    /// Takes a setting under `schema.registry.ssl`, and returns the PEM that it has or the file that it names.
    fn take_content(&mut self, name: &str) -> Result<Option<(Vec<u8>, GivenValue)>, String> {
        let name = format!("{PREFIX}ssl.{name}");
        let Some(given) = self.0.remove(&name) else { return Ok(None) };
        let content = if name.ends_with(".pem") {
            if given.value.contains('\n') { given.value.clone() } else { stores::with_line_breaks(&given.value) }.into()
        } else if stores::format_of(given.value.as_bytes()) == StoreFormat::Pem {
            // The error for a missing file would quote this value, which may be a key.
            return Err(format!("{}: {name} has PEM in it; give the path of a file", given.source));
        } else {
            read_file(Path::new(&given.value))
                .map_err(|error| format!("{}: {name} is of no use: {error}", given.source))?
        };
        Ok(Some((content, given)))
    }

    /// Drops the settings that ask for what the client does anyway.
    fn drop_needless(&mut self) {
        self.0.retain(|name, given| match name.strip_prefix("schema.registry.ssl.") {
            Some("truststore.type" | "keystore.type" | "protocol" | "enabled.protocols") => false,
            Some("endpoint.identification.algorithm") => !given.value.eq_ignore_ascii_case("https"),
            _ => true,
        });
    }

    fn warnings(self, reason: &str) -> Vec<String> {
        self.0.into_iter().map(|(name, given)| format!("{}: {name} is not used, {reason}", given.source)).collect()
    }
}

/// Returns the login to Kafka as `USER:PASSWORD`.
fn sasl_user_info(kafka: &BTreeMap<String, GivenValue>) -> Option<String> {
    let in_jaas = kafka.get("sasl.jaas.config").and_then(|given| translate_jaas(&given.value).ok()).unwrap_or_default();
    let value_of = |wanted: &str| {
        let from_jaas = || in_jaas.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value);
        kafka.get(wanted).map(|given| &given.value).or_else(from_jaas)
    };
    Some(format!("{}:{}", value_of("sasl.username")?, value_of("sasl.password")?))
}

fn unsupported_login(name: &str, kind: &GivenValue, supported: &str) -> String {
    let known = KNOWN_OTHER_LOGINS.into_iter().find(|known| known.eq_ignore_ascii_case(&kind.value));
    let login = known.map_or("a login".into(), |known| format!("the login {known},"));
    format!("{}: {name} asks for {login} which weirgate does not have; use {supported}", kind.source)
}
