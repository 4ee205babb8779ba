//! Makes requests to a registry's URLs in turn, and decides whether a 404 means that a schema does not exist.

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::redirect::{Attempt, Policy};
use reqwest::{Certificate, Identity, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use weirgate_api::{Error, Reason};
use weirgate_formats::MAX_SCHEMA_BYTES;

use crate::failure::Failure;
use crate::settings::{Endpoint, RegistrySettings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A request may take this long, from connecting to the end of its answer.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 4 } else { 10 });
const MAX_REDIRECTS: usize = 3;
/// No more than this is read of an answer. It leaves room for the escapes in a schema's text.
pub const MAX_BODY_BYTES: usize = 3 * MAX_SCHEMA_BYTES;
/// This is the `error_code` with which a registry says that it has no such schema.
const SCHEMA_NOT_FOUND: i64 = 40403;
/// Every registry answers this path, even if it has no schema.
const TYPES_PATH: &str = "/schemas/types";

pub struct Client {
    http: reqwest::Client,
    endpoints: Vec<Endpoint>,
    /// This is the index of the endpoint that answered last.
    preferred: AtomicUsize,
    /// This is the path of the last schema that was found.
    last_good_path: Mutex<Option<String>>,
}

/// This is a schema as a registry sends it, whether by its id or by its subject.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Document {
    pub schema: String,
    pub schema_type: Option<String>,
    pub references: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
pub struct Reference {
    pub name: String,
    pub subject: String,
    pub version: i64,
}

/// This is what a registry itself says of a path.
pub enum Answer<T> {
    Found(T),
    Missing,
    TooLarge,
}

#[derive(Deserialize)]
struct ErrorBody {
    error_code: i64,
}

impl Client {
    pub fn new(settings: &RegistrySettings) -> Result<Self, Error> {
        let endpoints = settings.endpoints()?;
        let http = http_client(settings, &endpoints)?;
        Ok(Self { http, endpoints, preferred: AtomicUsize::new(0), last_good_path: Mutex::default() })
    }

    pub fn address(&self) -> String {
        self.endpoints.iter().map(Endpoint::address).collect::<Vec<_>>().join(",")
    }

    /// Succeeds if any of the URLs answers as a registry does.
    pub async fn check(&self) -> Result<(), Error> {
        self.ask_in_turn(|endpoint| self.get_types(endpoint)).await
    }

    /// Gets the schema at `path`, from the first URL that can say whether there is one.
    pub async fn document(&self, path: &str) -> Result<Answer<Document>, Error> {
        let answer = self.ask_in_turn(|endpoint| self.document_at(endpoint, path)).await?;
        if matches!(answer, Answer::Found(_)) {
            *self.last_good_path.lock() = Some(path.into());
        }
        Ok(answer)
    }

    /// Asks each endpoint until one answers, starting with the one that answered last.
    async fn ask_in_turn<'a, T, Asking>(&'a self, ask: impl Fn(&'a Endpoint) -> Asking) -> Result<T, Error>
    where
        Asking: Future<Output = Result<T, Failure>>,
    {
        let first = self.preferred.load(Ordering::Relaxed);
        let mut failures = Vec::new();
        for index in (first..self.endpoints.len()).chain(0..first) {
            let endpoint = &self.endpoints[index];
            match ask(endpoint).await {
                Ok(answer) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    return Ok(answer);
                }
                Err(failure) => failures.push(format!("the schema registry at {} {failure}", endpoint.address())),
            }
        }
        Err(Error::new(Reason::Unavailable, failures.join("; and ")))
    }

    /// Gets a schema from one endpoint.
    ///
    /// A 404 without [`SCHEMA_NOT_FOUND`] may come from a wrong URL, or from a proxy whose registry is down. So it is
    /// believed only if the registry then answers another path, and gives this one a 404 again.
    async fn document_at(&self, endpoint: &Endpoint, path: &str) -> Result<Answer<Document>, Failure> {
        match self.get(endpoint, path).await {
            Err(Failure::Status(StatusCode::NOT_FOUND)) => self.probe(endpoint).await?,
            answer => return answer,
        }
        match self.get(endpoint, path).await {
            Err(Failure::Status(StatusCode::NOT_FOUND)) => Ok(Answer::Missing),
            answer => answer,
        }
    }

    /// Succeeds if a registry is answering at `endpoint`.
    async fn probe(&self, endpoint: &Endpoint) -> Result<(), Failure> {
        let last_good_path = self.last_good_path.lock().clone();
        if let Some(path) = last_good_path
            && let Ok(Answer::Found(_)) = self.get::<Document>(endpoint, &path).await
        {
            return Ok(());
        }
        self.get_types(endpoint).await
    }

    async fn get_types(&self, endpoint: &Endpoint) -> Result<(), Failure> {
        match self.get::<Vec<String>>(endpoint, TYPES_PATH).await? {
            Answer::Found(_) => Ok(()),
            Answer::Missing => Err(Failure::Status(StatusCode::NOT_FOUND)),
            Answer::TooLarge => Err(Failure::NotARegistry),
        }
    }

    /// Makes one request.
    async fn get<T: DeserializeOwned>(&self, endpoint: &Endpoint, path: &str) -> Result<Answer<T>, Failure> {
        let request = self.http.get(format!("{}{path}", endpoint.address())).headers(endpoint.headers.clone());
        let mut response = request.send().await?;
        let status = response.status();
        if !matches!(status, StatusCode::OK | StatusCode::NOT_FOUND) {
            return Err(Failure::Status(status));
        }
        let mut body = Vec::new();
        while body.len() <= MAX_BODY_BYTES
            && let Some(chunk) = response.chunk().await?
        {
            body.extend_from_slice(&chunk);
        }
        if status == StatusCode::NOT_FOUND {
            return match serde_json::from_slice(&body) {
                Ok(ErrorBody { error_code: SCHEMA_NOT_FOUND }) => Ok(Answer::Missing),
                _ => Err(Failure::Status(status)),
            };
        }
        if body.len() > MAX_BODY_BYTES && body.trim_ascii_start().starts_with(b"{") {
            return Ok(Answer::TooLarge);
        }
        serde_json::from_slice(&body).map(Answer::Found).map_err(|_| Failure::NotARegistry)
    }
}

fn http_client(settings: &RegistrySettings, endpoints: &[Endpoint]) -> Result<reqwest::Client, Error> {
    #[allow(deprecated, reason = "the other provider is a large C library, and slow to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = reqwest::Client::builder()
        .user_agent(concat!("weirgate/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(REQUEST_TIMEOUT)
        .redirect(Policy::custom(follow_within_origin));
    if endpoints.iter().all(|endpoint| is_loopback(&endpoint.url)) {
        builder = builder.no_proxy();
    }
    if let Some(pem) = &settings.ca_pem {
        let certificates = Certificate::from_pem_bundle(pem.as_bytes()).unwrap_or_default();
        if certificates.is_empty() {
            return Err(Error::invalid("the schema registry's authority has no certificate; give one in PEM"));
        }
        builder = builder.tls_certs_only(certificates);
    } else if endpoints.iter().all(|endpoint| endpoint.url.scheme() == "http") {
        // Plain HTTP must also work on a system that has no certificates.
        builder = builder.tls_certs_only([]);
    }
    if let Some(pem) = &settings.identity_pem {
        let identity = Identity::from_pem(pem.as_bytes()).map_err(|_| {
            Error::invalid("the client certificate for the schema registry cannot be read; give it and its key in PEM")
        })?;
        builder = builder.identity(identity);
    }
    builder.build().map_err(|error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        Error::invalid(format!("TLS cannot be set up for the schema registry ({cause}); check schema.registry.ssl.*"))
    })
}

/// Follows a redirect only to the same scheme, host and port, so that no other server is shown a login.
fn follow_within_origin(attempt: Attempt<'_>) -> reqwest::redirect::Action {
    let is_same_origin = attempt.previous().first().is_some_and(|first| first.origin() == attempt.url().origin());
    if is_same_origin && attempt.previous().len() <= MAX_REDIRECTS { attempt.follow() } else { attempt.stop() }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
