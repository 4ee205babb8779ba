//! POSTs each request to a URL. Redirects are not followed.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures::FutureExt;
use http::{HeaderValue, StatusCode, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};
use weirgate_api::json::BytesAs;
use weirgate_api::limits;
use weirgate_client::Verdict;

use super::{Request, Unanswered, protocol};
use crate::{Error, lines};

/// Shorter than servers keep an idle connection, so that few requests meet one that is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Url {
    /// Without the user and password, so that no message has them.
    uri: Uri,
    authorization: Option<HeaderValue>,
}

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let mut parts =
                text.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")))?.into_parts();
            let authority = parts.authority.take()?;
            let (user, host) = authority.as_str().rsplit_once('@').unwrap_or(("", authority.as_str()));
            let port = host.strip_prefix(authority.host()).filter(|_| !authority.host().is_empty())?;
            parts.authority = Some(host.parse().ok().filter(|_| port.is_empty() || authority.port().is_some())?);
            let mut secret: Vec<u8> = percent_encoding::percent_decode_str(user).collect();
            secret.extend((!user.contains(':')).then_some(b':'));
            let authorization =
                format!("Basic {}", BASE64_STANDARD.encode(secret)).parse().ok().filter(|_| !user.is_empty());
            Some(Self { uri: Uri::from_parts(parts).ok()?, authorization })
        };
        parse().ok_or("write it as http://HOST:PORT/PATH or https://HOST/PATH")
    }
}

type Connector = BoxCloneSyncService<Uri, TokioIo<TcpStream>, BoxError>;

/// Connects directly, or for `https` through the proxy that `HTTPS_PROXY` and `NO_PROXY` choose.
fn connector(target: &Uri) -> Result<Connector, Error> {
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    tcp.enforce_http(false);
    let Some(proxy) = Matcher::from_env().intercept(target).filter(|_| target.scheme_str() == Some("https")) else {
        return Ok(Connector::new(tcp.map_err(Into::into)));
    };
    if proxy.uri().scheme_str() != Some("http") {
        return Err(Error::UnusableProxy);
    }
    let tunnel = proxy.basic_auth().cloned().into_iter().fold(Tunnel::new(proxy.uri().clone(), tcp), Tunnel::with_auth);
    Ok(Connector::new(tunnel.map_err(Into::into)))
}

/// It is the same for each attempt at the same records, and new after a redrive.
fn idempotency_key(Request { pipeline, records, .. }: &Request) -> String {
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    for record in records {
        // The timestamp tells a stream that was made again from its namesake.
        let facts = (record.partition(), record.offset(), record.timestamp(), record.redrive_id());
        digest.update(
            format!("{} {} {} {} {} {}\n", pipeline.stream, pipeline.group, facts.0, facts.1, facts.2, facts.3)
                .as_bytes(),
        );
    }
    digest.finish().as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub struct Poster {
    client: Client<HttpsConnector<Connector>, Full<Bytes>>,
    url: Url,
    bytes: BytesAs,
}

impl Poster {
    pub fn new(url: Url, bytes: BytesAs) -> Result<Self, Error> {
        let provider = weirgate_client::internal::cryptography();
        let tls = match url.uri.scheme_str() {
            Some("https") => HttpsConnectorBuilder::new().with_provider_and_native_roots(provider),
            // Plain http must work on a machine that has no certificates.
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
        Ok(Self { client: builder.build(tls.https_or_http().enable_http1().wrap_connector(tcp)), url, bytes })
    }

    pub(super) async fn post(
        self: Arc<Self>,
        request: Request,
        kill: CancellationToken,
    ) -> Result<(Verdict, Bytes), Unanswered> {
        let poster = self.clone();
        let mut exchange = async move { poster.exchange(&request).await }.boxed();
        let Some(answer) = kill.run_until_cancelled(&mut exchange).await else {
            return Err(Unanswered::StillOpen(exchange.map(drop).boxed()));
        };
        Ok(answer.unwrap_or_else(|error| {
            let cause = std::iter::successors(Some(&*error as &dyn std::error::Error), |error| error.source()).last();
            let host = self.url.uri.authority().map_or("", |authority| authority.as_str());
            (Verdict::retry(format_args!("the POST to {host} failed: {}", cause.unwrap_or(&*error))), Bytes::new())
        }))
    }

    async fn exchange(&self, request: &Request) -> Result<(Verdict, Bytes), BoxError> {
        let mut body = Vec::new();
        protocol::write_request(&mut body, request, self.bytes);
        let mut post = http::Request::post(&self.url.uri).header(header::CONTENT_TYPE, "application/json");
        post = post.header(header::USER_AGENT, concat!("weirgate/", env!("CARGO_PKG_VERSION")));
        post = post.header("idempotency-key", idempotency_key(request));
        post = self.url.authorization.iter().fold(post, |post, value| post.header(header::AUTHORIZATION, value));
        let (head, body) = self.client.request(post.body(body.into())?).await?.into_parts();
        let body = Limited::new(body, limits::RECORD_BYTES).collect().await.map(|body| body.to_bytes());
        if head.status.is_success() {
            return Ok((Verdict::ack(), if request.pipeline.output.is_some() { body? } else { Bytes::new() }));
        }
        let error = format!("the URL answered {}: {}", head.status, lines::quote(&body.unwrap_or_default()));
        let error = error.trim_end_matches([':', ' ']);
        let verdict = match head.headers.get(header::RETRY_AFTER).and_then(|value| delay(value.to_str().ok()?)) {
            _ if head.status == StatusCode::UNPROCESSABLE_ENTITY => Verdict::reject(error),
            Some(delay) => Verdict::retry_no_sooner_than(delay, error),
            None => Verdict::retry(error),
        };
        Ok((verdict, Bytes::new()))
    }
}

fn delay(retry_after: &str) -> Option<Duration> {
    let until =
        || Some(httpdate::parse_http_date(retry_after).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    retry_after.parse().ok().map(Duration::from_secs).or_else(until)
}

#[test]
fn urls_and_delays() {
    let url: Url = "https://me:p%40ss@host:8/a?b".parse().unwrap();
    assert_eq!(
        (url.uri.to_string(), url.authorization.unwrap()),
        ("https://host:8/a?b".into(), "Basic bWU6cEBzcw==".parse().unwrap())
    );
    assert!(["host:8", "ftp://host", "http://host:99999", "http://:8"].iter().all(|text| text.parse::<Url>().is_err()));
    let in_a_minute = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(61));
    assert_eq!(["60", &in_a_minute, "soon"].map(|text| Some(delay(text)?.as_secs() / 50)), [Some(1), Some(1), None]);
}
