//! Routes that suit curl, probes and autoscalers.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use http::{StatusCode, header};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use weirgate_api::{Error, GetGroupRequest, ProduceRequest, Reason};
use weirgate_input::{Options, Records};
use weirgate_wording::Named;
use weirgate_wording::json;

use super::intake::Growth;
use super::{error_json, error_response, metrics_response, rows, whole_body};
use crate::access::Caller;
use crate::error::{Result, stopping};
use crate::services::Services;

const TOP_KEYS: u32 = 10;
/// What the records of one request may take in memory. Tiny lines cost far more than their bytes.
const PARSED_BYTES: usize = 96 << 20;

/// Each parser has buffers of its own, and many at once would use up the budget with none finished.
static PARSERS: Semaphore = Semaphore::const_new(2);

pub fn routes(services: Arc<Services>) -> Router {
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .route("/v1/streams/{stream}/records", post(records))
        .route("/v1/streams/{stream}/groups/{group}", get(group))
        .route("/v1/sql", post(rows::sql))
        .route("/v1/tables/{table}/rows/{*key}", get(rows::row))
        .method_not_allowed_fallback(async |method: http::Method| {
            error_response(Error::new(Reason::NoSuchCall, format!("this route does not take {method}")))
        })
        .with_state(services)
}

fn respond(result: Result<Value>) -> Response {
    result.map_or_else(error_response, |value| Json(value).into_response())
}

async fn ready(State(services): State<Arc<Services>>) -> Response {
    match services.readiness.check() {
        Ok(()) => "ready\n".into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, Json(error_json(&error))).into_response(),
    }
}

async fn metrics(State(services): State<Arc<Services>>, Extension(caller): Extension<Caller>) -> Response {
    services.metrics.scrape(&caller).await.map_or_else(error_response, metrics_response)
}

async fn group(
    State(services): State<Arc<Services>>,
    Extension(caller): Extension<Caller>,
    Path((stream, group)): Path<(String, String)>,
) -> Response {
    let request = GetGroupRequest { stream, group, top_keys: TOP_KEYS, for_drain: false };
    respond(services.groups.get(&caller, request).await.map(|group| json::group(&group)))
}

/// The flags of `weirgate produce`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Parameters {
    key_field: Option<String>,
    key: Option<String>,
    partition: Option<u32>,
    input: Option<String>,
    delimiter: Option<String>,
    encoding: Option<String>,
    quote: Option<String>,
    total_row: Option<String>,
}

async fn records(
    State(services): State<Arc<Services>>,
    Extension(caller): Extension<Caller>,
    Path(stream): Path<String>,
    parameters: Result<Query<Parameters>, QueryRejection>,
    request: Request,
) -> Response {
    let written = async {
        caller.check_stream(&stream)?;
        let Query(parameters) = parameters.map_err(|rejection| Error::invalid(rejection.body_text()))?;
        let content_type = request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let partition = parameters.partition;
        let options = options(parameters, content_type.unwrap_or_default())?;
        let body = whole_body(request.into_body()).await?;
        let turn = PARSERS.acquire().await;
        let parsing = tokio::task::spawn_blocking(move || parse(&body, options));
        let (records, notes, _share) = parsing.await.map_err(|_| stopping())??;
        drop(turn);
        let rest = weirgate_api::rest::ProduceRequest { stream, partition, create: true, partial: false };
        let response = services.streams.produce(&caller, ProduceRequest { records, rest }).await?;
        Ok(json!({"records": response.records, "mark": response.mark, "notes": notes}))
    };
    respond(written.await)
}

/// Reads the value of a parameter that is one of a few words.
fn named<T: Named>(parameter: &str, given: Option<String>) -> Result<Option<T>> {
    let unknown = || {
        let names = Vec::from_iter(T::NAMES.iter().map(|(_, name)| *name));
        Error::invalid(format!("{parameter} must be one of {}", names.join(", ")))
    };
    given.map(|name| T::from_name(&name).ok_or_else(unknown)).transpose()
}

fn options(parameters: Parameters, content_type: &str) -> Result<Options> {
    if parameters.key.is_some() && parameters.key_field.is_some() {
        return Err(Error::invalid("give key or key_field, not both"));
    }
    let extension = match content_type.split(';').next().unwrap_or_default().trim() {
        "application/json" => "json",
        "application/x-ndjson" | "application/jsonl" => "jsonl",
        "text/csv" | "text/tab-separated-values" => "csv",
        _ => "",
    };
    Ok(Options {
        format: named("input", parameters.input)?,
        extension: Some(extension.into()),
        key_fields: parameters.key_field.iter().flat_map(|fields| fields.split(',')).map(Into::into).collect(),
        key: parameters.key.map(Into::into),
        delimiter: parameters
            .delimiter
            .as_deref()
            .map(weirgate_input::parse_delimiter)
            .transpose()
            .map_err(Error::invalid)?,
        encoding: parameters.encoding,
        quote: named("quote", parameters.quote)?,
        total_row: named("total_row", parameters.total_row)?,
    })
}

/// All or nothing, since a caller could not tell which part to send again.
fn parse(body: &[u8], options: Options) -> Result<(weirgate_api::Records, Vec<String>, Growth)> {
    let refuse = |error| Error::invalid(format!("{error}. Nothing was written"));
    let (mut input, mut records, mut bytes) =
        (Records::new(body, options).map_err(refuse)?, weirgate_api::Records::default(), 0);
    let mut share = Growth::default();
    for item in &mut input {
        let (_, record) = item.map_err(refuse)?;
        bytes += record.size() + 2 * size_of_val(&record);
        if bytes > PARSED_BYTES {
            return Err(Error::new(
                Reason::TooLarge,
                "the request holds too many records; send it in parts, or use `weirgate produce`",
            ));
        }
        share.reach(bytes)?;
        records.add(&record);
    }
    if records.is_empty() && !body.contains(&b'\n') && body.trim_ascii().first().is_some_and(|first| *first != b'[') {
        return Err(Error::invalid("the body is one line, and holds no record; with curl, use --data-binary, not -d"));
    }
    Ok((records, input.take_notes(), share))
}
