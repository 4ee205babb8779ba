//! Makes the schema registry's client for a node in this process, from `--schema-registry`, `-F` and `-X`.

use std::sync::Arc;

use weirgate_api::Error;
use weirgate_log_kafka::{GivenSettings, RegistryProperties};
use weirgate_registry::{Login, Registry, RegistrySettings};

use crate::flags::Target;

/// Returns the client, or `None` if no registry is named. It logs a warning for each setting that has no effect.
pub fn open(target: &Target, given: Option<&GivenSettings>) -> Result<Option<Arc<Registry>>, Error> {
    open_with(target, given, |warning| tracing::warn!("{warning}"))
}

/// Does the same as [`open`], but passes the warnings to `warn`.
pub fn open_with(
    target: &Target,
    given: Option<&GivenSettings>,
    warn: impl Fn(&str),
) -> Result<Option<Arc<Registry>>, Error> {
    let urls = target.registry_urls();
    let properties = match given {
        Some(given) => given.for_registry(urls.as_deref()).map_err(Error::invalid)?,
        None => RegistryProperties { urls, ..RegistryProperties::default() },
    };
    for warning in &properties.warnings {
        warn(warning);
    }
    let Some(urls) = properties.urls else { return Ok(None) };
    let settings = RegistrySettings {
        urls,
        login: properties.user_info.map(Login::Basic).or(properties.token.map(Login::Bearer)),
        logical_cluster: properties.logical_cluster,
        identity_pool: properties.identity_pool,
        ca_pem: properties.ca_pem,
        identity_pem: properties.identity_pem,
    };
    Ok(Some(Arc::new(Registry::new(settings)?)))
}
