//! Serves the plain HTTP routes, which suit curl, health probes and autoscalers. Those for tables are in `rows`.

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

use super::write_budget::ParsingReservation;
use super::{error_json, error_response, metrics_response, rows, whole_body};
use crate::access::Caller;
use crate::error::Result;
use crate::services::Services;

/// A group's status names this many of the keys that hold back the most records.
const TOP_KEYS: u32 = 10;
/// The parsed records of one request may take this much memory. The limit on the body is not enough, because tiny lines
/// cost far more than their bytes.
const MAX_PARSED_BYTES: usize = 96 << 20;

/// Only a few bodies are parsed at once. Each parser has buffers of its own, and many parsers could use up the budget
/// for writes before any of them had finished.
static PARSER_TURNS: Semaphore = Semaphore::const_new(2);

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

/// These query parameters are the flags of `weirgate produce`.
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

/// Parses the request's body as CSV, JSON or lines, and writes the records to the stream.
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
        let options = input_options(parameters, content_type.unwrap_or_default())?;
        let body = whole_body(request.into_body()).await?;
        let turn = PARSER_TURNS.acquire().await;
        let parsing = crate::tasks::run_blocking("parse a request's body", move || parse(&body, options));
        // The reservation is kept until the records have been written.
        let ParsedBody { records, notes, reservation: _reservation } = parsing.await??;
        drop(turn);
        let rest = weirgate_api::rest::ProduceRequest { stream, partition, create: true, partial: false };
        let response = services.streams.produce(&caller, ProduceRequest { records, rest }).await?;
        Ok(json!({"records": response.records, "mark": response.mark, "notes": notes}))
    };
    respond(written.await)
}

/// Reads the value of a parameter that must be one of a few words. Returns `None` if the parameter was not given.
fn parse_choice<T: Named>(parameter: &str, given: Option<String>) -> Result<Option<T>> {
    let unknown = || {
        let names = Vec::from_iter(T::NAMES.iter().map(|(_, name)| *name));
        Error::invalid(format!("{parameter} must be one of {}", names.join(", ")))
    };
    given.map(|name| T::from_name(&name).ok_or_else(unknown)).transpose()
}

/// Works out how to parse a body. Its content type stands in for the extension that a file would have.
fn input_options(parameters: Parameters, content_type: &str) -> Result<Options> {
    if parameters.key.is_some() && parameters.key_field.is_some() {
        return Err(Error::invalid("give key or key_field, not both"));
    }
    let extension = match content_type.split(';').next().unwrap_or_default().trim() {
        "application/json" => "json",
        "application/x-ndjson" | "application/jsonl" => "jsonl",
        "text/csv" | "text/tab-separated-values" => "csv",
        _ => "",
    };
    let format = parse_choice("input", parameters.input)?;
    let delimiter = parameters.delimiter.as_deref().map(weirgate_input::parse_delimiter);
    Ok(Options {
        format,
        extension: Some(extension.into()),
        key_fields: parameters.key_field.iter().flat_map(|fields| fields.split(',')).map(Into::into).collect(),
        key: parameters.key.map(Into::into),
        delimiter: delimiter.transpose().map_err(Error::invalid)?,
        encoding: parameters.encoding,
        quote: parse_choice("quote", parameters.quote)?,
        total_row: parse_choice("total_row", parameters.total_row)?,
    })
}

struct ParsedBody {
    records: weirgate_api::Records,
    /// The notes tell the caller what the parser has guessed about the input.
    notes: Vec<String>,
    /// This keeps the memory of `records` reserved in the budget for writes.
    reservation: ParsingReservation,
}

/// Parses a body into records. One bad record fails the whole body, because after a partial write the caller could not
/// tell which part to send again.
fn parse(body: &[u8], options: Options) -> Result<ParsedBody> {
    let refuse = |error| Error::invalid(format!("{error}. Nothing was written"));
    let mut input = Records::new(body, options).map_err(refuse)?;
    let mut records = weirgate_api::Records::default();
    let mut reservation = ParsingReservation::default();
    let mut parsed_bytes = 0;
    for item in &mut input {
        let (_, record) = item.map_err(refuse)?;
        let overhead_bytes = 2 * size_of_val(&record);
        parsed_bytes += record.size() + overhead_bytes;
        if parsed_bytes > MAX_PARSED_BYTES {
            let message = "the request holds too many records; send it in parts, or use `weirgate produce`";
            return Err(Error::new(Reason::TooLarge, message));
        }
        reservation.grow_to(parsed_bytes)?;
        records.add(&record);
    }
    if records.is_empty() && seems_stripped_of_newlines(body) {
        return Err(Error::invalid("the body is one line, and holds no record; with curl, use --data-binary, not -d"));
    }
    Ok(ParsedBody { records, notes: input.take_notes(), reservation })
}

/// Returns true if the body is one line that is neither blank nor a JSON array.
///
/// `curl -d @FILE` strips a file's newlines, after which a whole CSV file looks like a header with no rows.
fn seems_stripped_of_newlines(body: &[u8]) -> bool {
    let is_one_line = !body.contains(&b'\n');
    is_one_line && body.trim_ascii().first().is_some_and(|first| *first != b'[')
}
