//! POSTs each request to a URL, as `--url` asks. The HTTP status is the verdict, and redirects are not followed.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures::FutureExt;
use http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use serde_json::value::RawValue;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};
use weirgate_api::json::BytesAs;
use weirgate_api::limits;
use weirgate_client::Verdict;

use super::protocol::{self, Destination};
use super::{Answer, Output, Request, Unanswered};
use crate::{Error, lines};

/// An idle connection is closed after this long. That is sooner than servers close theirs, so that few requests are
/// sent on a connection that the server is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// An idempotency key is this many bytes of a SHA-256 hash, in hexadecimal.
const IDEMPOTENCY_KEY_BYTES: usize = 16;
/// A response with this content type gives whole records. The body of any other response is one output's value.
const RECORDS_CONTENT_TYPE: &str = "application/vnd.weirgate.records+json";

/// An `http` or `https` URL to POST records to. A user and password in it are sent as basic authentication.
#[derive(Clone)]
pub struct Url {
    /// The URL without its user and password, so that no message can show them.
    uri: Uri,
    /// The value of the `Authorization` header, if the URL had a user or a password.
    authorization: Option<HeaderValue>,
}

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_url(text).ok_or("write it as http://HOST:PORT/PATH or https://HOST/PATH")
    }
}

/// Returns `None` unless `text` is an `http` or `https` URL that has a host, and either a valid port or none.
fn parse_url(text: &str) -> Option<Url> {
    let uri = text.parse::<Uri>().ok()?;
    if !matches!(uri.scheme_str(), Some("http" | "https")) {
        return None;
    }
    let mut parts = uri.into_parts();
    let authority = parts.authority.take()?;
    let (credentials, host_and_port) = authority.as_str().rsplit_once('@').unwrap_or(("", authority.as_str()));
    let after_host = host_and_port.strip_prefix(authority.host())?;
    let has_invalid_port = !after_host.is_empty() && authority.port().is_none();
    if authority.host().is_empty() || has_invalid_port {
        return None;
    }
    parts.authority = Some(host_and_port.parse().ok()?);
    Some(Url { uri: Uri::from_parts(parts).ok()?, authorization: basic_authorization(credentials) })
}

/// Returns the `Authorization` header for a percent-encoded `USER` or `USER:PASSWORD`, or `None` if that is empty.
fn basic_authorization(credentials: &str) -> Option<HeaderValue> {
    if credentials.is_empty() {
        return None;
    }
    let mut decoded: Vec<u8> = percent_encoding::percent_decode_str(credentials).collect();
    if !credentials.contains(':') {
        decoded.push(b':');
    }
    format!("Basic {}", BASE64_STANDARD.encode(decoded)).parse().ok()
}

/// Opens a TCP connection, either directly or through a proxy's tunnel.
type Connector = BoxCloneSyncService<Uri, TokioIo<TcpStream>, BoxError>;

/// Returns the connector for `target`. Only `https` goes through a proxy, which `HTTPS_PROXY` and `NO_PROXY` choose.
fn connector(target: &Uri) -> Result<Connector, Error> {
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    tcp.enforce_http(false);
    let is_https = target.scheme_str() == Some("https");
    let proxy = if is_https { Matcher::from_env().intercept(target) } else { None };
    let Some(proxy) = proxy else {
        return Ok(Connector::new(tcp.map_err(Into::into)));
    };
    if proxy.uri().scheme_str() != Some("http") {
        return Err(Error::UnusableProxy);
    }
    let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
    if let Some(authorization) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(authorization.clone());
    }
    Ok(Connector::new(tunnel.map_err(Into::into)))
}

/// Returns the `Idempotency-Key` header, which is the same for each attempt at the same records, and changes after a
/// redrive.
fn idempotency_key(request: &Request) -> String {
    let stream = &request.pipeline.stream;
    let group = &request.pipeline.group;
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    for record in &request.records {
        let partition = record.partition();
        let offset = record.offset();
        // The timestamp tells a record from the one at the same offset of an earlier stream that had the same name.
        let timestamp = record.timestamp();
        let redrive_id = record.redrive_id();
        digest.update(format!("{stream} {group} {partition} {offset} {timestamp} {redrive_id}\n").as_bytes());
    }
    digest.finish().as_ref()[..IDEMPOTENCY_KEY_BYTES].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The HTTP client that all the workers of a pool share.
pub struct Poster {
    client: Client<HttpsConnector<Connector>, Full<Bytes>>,
    url: Url,
    bytes_as: BytesAs,
}

impl Poster {
    pub fn new(url: Url, bytes_as: BytesAs) -> Result<Self, Error> {
        let provider = weirgate_client::internal::cryptography();
        let tls = match url.uri.scheme_str() {
            Some("https") => HttpsConnectorBuilder::new().with_provider_and_native_roots(provider),
            // Plain http must work on a machine that has no certificates, so it gets an empty set of roots.
            _ => rustls::ClientConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()
                .map(|config| config.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth())
                .map(|config| HttpsConnectorBuilder::new().with_tls_config(config))
                .map_err(std::io::Error::other),
        };
        let tls = tls.map_err(Error::NoCertificates)?;
        let tcp = connector(&url.uri)?;
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
        let client = builder.build(tls.https_or_http().enable_http1().wrap_connector(tcp));
        Ok(Self { client, url, bytes_as })
    }

    /// POSTs one request. A failure of the connection is a retry, and not an error.
    ///
    /// If `kill` is cancelled first, the HTTP request is handed back still open. The URL may be working on it, and the
    /// scheduler needs to know when that work ends.
    pub(super) async fn post(self: Arc<Self>, request: Request, kill: CancellationToken) -> Result<Answer, Unanswered> {
        let poster = self.clone();
        let mut exchange = async move { poster.exchange(&request).await }.boxed();
        match kill.run_until_cancelled(&mut exchange).await {
            Some(Ok(answer)) => Ok(answer),
            Some(Err(error)) => Ok(Answer::without_output(self.failed_post(&*error))),
            None => Err(Unanswered::StillOpen(exchange.map(drop).boxed())),
        }
    }

    /// Returns the verdict for a POST that got no usable response. It names only the root cause of `error`.
    fn failed_post(&self, error: &dyn std::error::Error) -> Verdict {
        let mut cause = error;
        while let Some(source) = cause.source() {
            cause = source;
        }
        let host = self.url.uri.authority().map_or("", |authority| authority.as_str());
        Verdict::retry(format_args!("the POST to {host} failed: {cause}"))
    }

    /// Sends the request and reads the whole response. A 2xx status acks, 422 rejects, and any other status retries.
    async fn exchange(&self, request: &Request) -> Result<Answer, BoxError> {
        let post = self.build_post(request)?;
        let (head, body) = self.client.request(post).await?.into_parts();
        let has_records = has_records_content_type(&head.headers);
        let max_body_bytes = if has_records { limits::MESSAGE_BYTES } else { limits::RECORD_BYTES };
        let body = Limited::new(body, max_body_bytes).collect().await.map(|body| body.to_bytes());
        if head.status.is_success() {
            // A body that is too large or is cut off matters only if it is wanted as the output.
            if request.pipeline.output.is_none() {
                return Ok(Answer::without_output(Verdict::ack()));
            }
            let body = body?;
            return Ok(if has_records { answer_with_records(request, &body) } else { Answer::ack_with_value(body) });
        }
        let error = format!("the URL answered {}: {}", head.status, lines::quote(&body.unwrap_or_default()));
        let error = error.trim_end_matches([':', ' ']);
        let retry_after =
            head.headers.get(header::RETRY_AFTER).and_then(|value| parse_retry_after(value.to_str().ok()?));
        let verdict = if head.status == StatusCode::UNPROCESSABLE_ENTITY {
            Verdict::reject(error)
        } else if let Some(delay) = retry_after {
            Verdict::retry_no_sooner_than(delay, error)
        } else {
            Verdict::retry(error)
        };
        Ok(Answer::without_output(verdict))
    }

    /// Builds the HTTP request, whose body is the line that a long-lived worker would read.
    fn build_post(&self, request: &Request) -> Result<http::Request<Full<Bytes>>, http::Error> {
        let mut body = Vec::<u8>::new();
        protocol::write_request(&mut body, request, self.bytes_as);
        let mut post = http::Request::post(&self.url.uri)
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::USER_AGENT, concat!("weirgate/", env!("CARGO_PKG_VERSION")))
            .header("idempotency-key", idempotency_key(request));
        if let Some(authorization) = &self.url.authorization {
            post = post.header(header::AUTHORIZATION, authorization);
        }
        post.body(body.into())
    }
}

fn has_records_content_type(headers: &HeaderMap) -> bool {
    let Some(content_type) = headers.get(header::CONTENT_TYPE) else { return false };
    let media_type = content_type.as_bytes().split(|byte| *byte == b';').next().unwrap_or_default();
    media_type.trim_ascii().eq_ignore_ascii_case(RECORDS_CONTENT_TYPE.as_bytes())
}

/// Returns an ack with the records in a response's body, or a retry if any of them cannot be used.
fn answer_with_records(request: &Request, body: &[u8]) -> Answer {
    let batch_len = request.pipeline.batch.is_some().then_some(request.records.len());
    match parse_records_body(body, batch_len) {
        Ok(outputs) => Answer { verdict: Verdict::ack(), outputs },
        Err(cause) => {
            let error = format!("the URL's response {} broke the protocol: {cause}", lines::quote(body));
            Answer::without_output(Verdict::retry(error))
        }
    }
}

/// Parses a body of the form `{"records":[...]}`, whose list is as in a long-lived worker's reply. An empty body, as a
/// response with the status 204 has, gives no records.
fn parse_records_body(body: &[u8], batch_len: Option<usize>) -> Result<Vec<Output>, String> {
    if body.is_empty() {
        return Ok(Vec::new());
    }
    let fields: HashMap<String, &RawValue> =
        serde_json::from_slice(body).map_err(|error| format!("it is not a JSON object: {error}"))?;
    let records = fields.get("records").ok_or("it has no field named records")?;
    if records.get() == "null" {
        return Ok(Vec::new());
    }
    protocol::parse_records(records.get(), batch_len, Destination::Stream)
}

/// Parses a `Retry-After` header, which is a number of seconds or a date. A date in the past is a delay of zero.
fn parse_retry_after(value: &str) -> Option<Duration> {
    if let Ok(seconds) = value.parse::<u64>() {
        return Some(Duration::from_secs(seconds));
    }
    let date = httpdate::parse_http_date(value).ok()?;
    Some(date.duration_since(SystemTime::now()).unwrap_or_default())
}

#[test]
fn a_url_loses_its_credentials_to_a_header_and_a_bad_one_is_refused() {
    let url: Url = "https://me:p%40ss@host:8/a?b".parse().unwrap();
    assert_eq!(url.uri.to_string(), "https://host:8/a?b");
    assert_eq!(url.authorization, Some(HeaderValue::from_static("Basic bWU6cEBzcw==")));
    for text in ["host:8", "ftp://host", "http://host:99999", "http://:8"] {
        assert!(text.parse::<Url>().is_err(), "{text}");
    }
}

#[test]
fn retry_after_is_seconds_or_a_date() {
    let is_about_a_minute = |delay: Duration| (50..100).contains(&delay.as_secs());
    let in_a_minute = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(61));
    assert!(parse_retry_after("60").is_some_and(is_about_a_minute));
    assert!(parse_retry_after(&in_a_minute).is_some_and(is_about_a_minute));
    assert_eq!(parse_retry_after("soon"), None);
}
