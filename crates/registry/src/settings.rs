//! Says where a registry is and how to log in to it, and turns that into URLs and headers.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;
use reqwest::Url;
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderMap, HeaderValue};
use weirgate_api::Error;

const ACCEPTED_TYPES: &str = "application/vnd.schemaregistry.v1+json, application/json";

/// These are the settings of a registry's client. Their `Debug` shows no secret.
#[derive(Clone, Default)]
pub struct RegistrySettings {
    /// These are one or more URLs, with commas between them. Each may have a path, and `USER:PASSWORD@`.
    pub urls: String,
    /// This login is used in place of any in the URLs.
    pub login: Option<Login>,
    /// This is Confluent Cloud's id of the registry.
    pub logical_cluster: Option<String>,
    /// This is Confluent Cloud's id of the identity pool.
    pub identity_pool: Option<String>,
    /// These certificates are trusted in place of the system's.
    pub ca_pem: Option<String>,
    /// This has the client's chain of certificates, and its key, which is not encrypted.
    pub identity_pem: Option<String>,
}

/// This is what a client sends to say who it is.
#[derive(Clone)]
pub enum Login {
    /// This holds `USER:PASSWORD`.
    Basic(String),
    /// This holds a token.
    Bearer(String),
}

/// This is one of a registry's URLs, with the headers of each request to it.
pub(crate) struct Endpoint {
    /// This has no credentials, so messages may quote it.
    pub url: Url,
    pub headers: HeaderMap,
}

impl fmt::Debug for RegistrySettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let endpoints = self.endpoints().unwrap_or_default();
        let urls: Vec<&str> = endpoints.iter().map(Endpoint::address).collect();
        f.debug_struct("RegistrySettings").field("urls", &urls).finish_non_exhaustive()
    }
}

impl Endpoint {
    /// Returns the URL with no slash at its end.
    pub fn address(&self) -> &str {
        self.url.as_str().trim_end_matches('/')
    }
}

impl RegistrySettings {
    /// Returns the settings of a registry that needs nothing but its URLs.
    pub fn at(urls: impl Into<String>) -> Self {
        Self { urls: urls.into(), ..Self::default() }
    }

    /// Returns at least one endpoint.
    pub(crate) fn endpoints(&self) -> Result<Vec<Endpoint>, Error> {
        self.urls.trim().trim_end_matches(',').split(',').map(|url| self.endpoint(url.trim())).collect()
    }

    fn endpoint(&self, url: &str) -> Result<Endpoint, Error> {
        let (url, user_info) = parse_url(url)?;
        let basic = |user_info: &[u8]| format!("Basic {}", BASE64_STANDARD.encode(user_info));
        let authorization = match &self.login {
            Some(Login::Basic(user_info)) => Some(basic(user_info.as_bytes())),
            Some(Login::Bearer(token)) => Some(format!("Bearer {token}")),
            None => user_info.as_deref().map(basic),
        };
        let mut headers = HeaderMap::new();
        headers.insert(ACCEPT, HeaderValue::from_static(ACCEPTED_TYPES));
        if let Some(authorization) = authorization {
            headers.insert(AUTHORIZATION, header_value("token", &authorization)?);
        }
        if let Some(cluster) = &self.logical_cluster {
            headers.insert("target-sr-cluster", header_value("logical cluster", cluster)?);
        }
        if let Some(pool) = &self.identity_pool {
            headers.insert("confluent-identity-pool-id", header_value("identity pool", pool)?);
        }
        Ok(Endpoint { url, headers })
    }
}

fn header_value(what: &str, text: &str) -> Result<HeaderValue, Error> {
    let mut value = HeaderValue::from_str(text).map_err(|_| {
        Error::invalid(format!("the schema registry's {what} has a line break or a control character; remove that"))
    })?;
    value.set_sensitive(true);
    Ok(value)
}

/// Splits a URL from its `USER:PASSWORD`. An error never quotes the URL, since any part of a bad one may be a password.
fn parse_url(text: &str) -> Result<(Url, Option<Vec<u8>>), Error> {
    let invalid = || {
        Error::invalid(
            "the schema registry's URL is not valid; write it as http[s]://[USER:PASSWORD@]HOST[:PORT][/PATH], \
             and percent-encode any / ? # or comma in the password",
        )
    };
    let mut url = Url::parse(text).map_err(|_| invalid())?;
    // An `@` in the path is most likely the end of a password that has a slash.
    let has_extra_parts = url.query().is_some() || url.fragment().is_some() || url.path().contains('@');
    if !matches!(url.scheme(), "http" | "https") || has_extra_parts {
        return Err(invalid());
    }
    let user_info = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let user_info = (user_info != ":").then(|| percent_decode_str(&user_info).collect());
    url.set_username("").map_err(|()| invalid())?;
    url.set_password(None).map_err(|()| invalid())?;
    Ok((url, user_info))
}
