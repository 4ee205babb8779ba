//! Serves the plain HTTP routes that read tables: SQL queries, and lookups of one row by its key.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt};
use http::{HeaderValue, StatusCode, header};
use serde::Deserialize;
use serde_json::value::RawValue;
use weirgate_api::{Bound, Error, LookupRequest, LookupResponse, QueryRequest, Reason, text};
use weirgate_wording::json;

use super::{error_json, error_response, whole_body};
use crate::access::Caller;
use crate::error::Result;
use crate::services::Services;

/// An answer is held back until it ends or has this many bytes. The HTTP status goes out with the first bytes, so this
/// lets most errors be sent with their own status.
const HELD_BACK_BYTES: usize = 1 << 20;
const USUAL_ROW_RESPONSE_BYTES: usize = 1024;

/// These parameters say how fresh an answer must be, and how long to wait for that.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BoundParameters {
    staleness: Option<String>,
    max_lag: Option<u64>,
    after: Option<String>,
    wait: Option<String>,
}

/// This is the JSON body of `POST /v1/sql`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Sql {
    sql: String,
    params: Option<Vec<Box<RawValue>>>,
    staleness: Option<String>,
    max_lag: Option<u64>,
    after: Option<String>,
    wait: Option<String>,
    timeout: Option<String>,
}

/// Parses a duration such as `1s` into milliseconds, if one is given.
fn parse_ms(duration: Option<String>) -> Result<Option<u64>> {
    duration.map(|duration| text::parse_duration(&duration).map(text::millis)).transpose()
}

impl BoundParameters {
    fn into_bound(self) -> Result<Bound> {
        let Self { staleness, max_lag, after, wait } = self;
        Ok(Bound {
            staleness: staleness.unwrap_or_default(),
            max_lag,
            after: after.unwrap_or_default(),
            wait_ms: parse_ms(wait)?,
        })
    }
}

fn as_json(status: StatusCode, body: impl Into<Body>) -> Response {
    (status, [(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))], body.into()).into_response()
}

/// Reads a query from the JSON body of `POST /v1/sql`.
fn parse_query(body: &[u8]) -> Result<QueryRequest> {
    // Counting the commas bounds the number of parameters before any memory is spent on them.
    weirgate_api::limits::check_parts(body.iter().filter(|byte| **byte == b',').count())?;
    let advice = r#"send one such as {"sql": "SELECT count(*) FROM orders", "staleness": "1s"}"#;
    let Sql { sql, params, staleness, max_lag, after, wait, timeout } = serde_json::from_slice(body)
        .map_err(|error| Error::invalid(format!("that is not a query ({error}); {advice}")))?;
    let params = params.iter().flatten().map(|param| param.get().into()).collect();
    let bound = BoundParameters { staleness, max_lag, after, wait }.into_bound()?;
    Ok(QueryRequest { sql, params, bound: Some(bound), timeout_ms: parse_ms(timeout)? })
}

/// Runs a query, and answers with one JSON object: `{"columns": [...], "rows": [...], "freshness": {...}}`.
pub async fn sql(State(services): State<Arc<Services>>, Extension(caller): Extension<Caller>, body: Body) -> Response {
    let answer = async {
        let body = whole_body(body).await?;
        let request = parse_query(&body)?;
        let mut responses = services.queries.query(&caller, request).await?;

        // The first response has the columns and the freshness, and the later ones have the rows.
        let first = responses.try_next().await?.unwrap_or_default();
        let mut held_back = format!(r#"{{"columns":{},"rows":["#, json::columns(&first.columns)).into_bytes();
        let mut ending = br#"],"freshness":"#.to_vec();
        json::write_freshness(&mut ending, &first.freshness.unwrap_or_default());
        ending.extend_from_slice(b"}\n");

        let mut is_first = true;
        let rows = responses.map_ok(move |response| {
            let separator = if is_first { "" } else { "," };
            is_first = false;
            // A response has one row of JSON on each line, so commas between them make them items of the array.
            format!("{separator}{}", response.rows.trim_end().replace('\n', ",")).into_bytes()
        });
        let mut rest = rows.chain(futures::stream::iter([Ok(ending)]));
        while held_back.len() < HELD_BACK_BYTES {
            let Some(more) = rest.try_next().await? else { return Ok(as_json(StatusCode::OK, held_back)) };
            held_back.extend(more);
        }
        // The status goes out now. A later error cuts the body off, so that a part of it cannot pass for the whole.
        Ok(as_json(StatusCode::OK, Body::from_stream(futures::stream::iter([Ok(held_back)]).chain(rest))))
    };
    answer.await.unwrap_or_else(error_response)
}

/// Looks up the row of one key. Whether or not there is such a row, the answer says how fresh the table was.
pub async fn row(
    State(services): State<Arc<Services>>,
    Extension(caller): Extension<Caller>,
    path: Result<Path<(String, String)>, PathRejection>,
    parameters: Result<Query<BoundParameters>, QueryRejection>,
) -> Response {
    let answer = async {
        let Path((table, key)) = path.map_err(|rejection| Error::invalid(rejection.body_text()))?;
        let Query(parameters) = parameters.map_err(|rejection| Error::invalid(rejection.body_text()))?;
        let request = LookupRequest { table, keys: vec![key.into()], bound: Some(parameters.into_bound()?) };
        let wants_columns = false;
        let found = services.queries.lookup(&caller, request, wants_columns).await?;
        Ok(row_response(found))
    };
    answer.await.unwrap_or_else(error_response)
}

/// Answers with `{"row": ..., "freshness": ...}`. If the key has no row, the fields of an error take the row's place.
fn row_response(found: LookupResponse) -> Response {
    let mut body = Vec::with_capacity(USUAL_ROW_RESPONSE_BYTES);
    let status = match found.rows.first().filter(|row| !row.is_empty()) {
        Some(row) => {
            body.extend_from_slice(br#"{"row":"#);
            body.extend_from_slice(row.as_bytes());
            StatusCode::OK
        }
        None => {
            let error = Error::new(Reason::NoSuchRow, "the table has no row with that key");
            body.extend_from_slice(error_json(&error).to_string().as_bytes());
            // The object's closing brace comes off, so that the freshness can be added.
            body.pop();
            StatusCode::NOT_FOUND
        }
    };
    body.extend_from_slice(br#","freshness":"#);
    json::write_freshness(&mut body, &found.freshness.unwrap_or_default());
    body.extend_from_slice(b"}\n");
    as_json(status, body)
}
