//! The plain routes for SQL and lookups.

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
use weirgate_api::{Bound, Error, LookupRequest, QueryRequest, Reason, text};
use weirgate_wording::json;

use super::{error_json, error_response, whole_body};
use crate::access::Caller;
use crate::error::Result;
use crate::services::Services;

/// An answer is held back until it ends or has this many bytes, so that most errors get their status.
const HELD_BACK_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BoundParameters {
    staleness: Option<String>,
    max_lag: Option<u64>,
    after: Option<String>,
    wait: Option<String>,
}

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

fn millis(duration: Option<String>) -> Result<Option<u64>> {
    duration.map(|duration| text::parse_duration(&duration).map(text::millis)).transpose()
}

impl BoundParameters {
    fn bound(self) -> Result<Option<Bound>> {
        let Self { staleness, max_lag, after, wait } = self;
        Ok(Some(Bound {
            staleness: staleness.unwrap_or_default(),
            max_lag,
            after: after.unwrap_or_default(),
            wait_ms: millis(wait)?,
        }))
    }
}

fn as_json(status: StatusCode, body: impl Into<Body>) -> Response {
    (status, [(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))], body.into()).into_response()
}

pub async fn sql(State(services): State<Arc<Services>>, Extension(caller): Extension<Caller>, body: Body) -> Response {
    let answer = async {
        let body = whole_body(body).await?;
        weirgate_api::limits::check_parts(body.iter().filter(|byte| **byte == b',').count())?;
        let advice = r#"send one such as {"sql": "SELECT count(*) FROM orders", "staleness": "1s"}"#;
        let Sql { sql, params, staleness, max_lag, after, wait, timeout } = serde_json::from_slice(&body)
            .map_err(|error| Error::invalid(format!("that is not a query ({error}); {advice}")))?;
        let (params, bound) = (
            params.iter().flatten().map(|param| param.get().into()).collect(),
            BoundParameters { staleness, max_lag, after, wait }.bound()?,
        );
        let mut responses =
            services.queries.query(&caller, QueryRequest { sql, params, bound, timeout_ms: millis(timeout)? }).await?;
        let first = responses.try_next().await?.unwrap_or_default();
        let mut ending = br#"],"freshness":"#.to_vec();
        json::write_freshness(&mut ending, &first.freshness.unwrap_or_default());
        ending.extend_from_slice(b"}\n");
        let mut is_first = true;
        let items = responses.map_ok(move |response| {
            let separator = if std::mem::take(&mut is_first) { "" } else { "," };
            format!("{separator}{}", response.rows.trim_end().replace('\n', ",")).into_bytes()
        });
        let (mut start, mut rest) = (
            format!(r#"{{"columns":{},"rows":["#, json::columns(&first.columns)).into_bytes(),
            items.chain(futures::stream::iter([Ok(ending)])),
        );
        while start.len() < HELD_BACK_BYTES {
            let Some(more) = rest.try_next().await? else { return Ok(as_json(StatusCode::OK, start)) };
            start.extend(more);
        }
        // A later error cuts the body off, so that no part can pass for the whole.
        Ok(as_json(StatusCode::OK, Body::from_stream(futures::stream::iter([Ok(start)]).chain(rest))))
    };
    answer.await.unwrap_or_else(error_response)
}

pub async fn row(
    State(services): State<Arc<Services>>,
    Extension(caller): Extension<Caller>,
    path: Result<Path<(String, String)>, PathRejection>,
    parameters: Result<Query<BoundParameters>, QueryRejection>,
) -> Response {
    let answer = async {
        let Path((table, key)) = path.map_err(|rejection| Error::invalid(rejection.body_text()))?;
        let bound = parameters.map_err(|rejection| Error::invalid(rejection.body_text()))?.0.bound()?;
        let found =
            services.queries.lookup(&caller, LookupRequest { table, keys: vec![key.into()], bound }, false).await?;
        let mut body = Vec::with_capacity(1024);
        let status = match found.rows.first().filter(|row| !row.is_empty()) {
            Some(row) => {
                body.extend_from_slice(br#"{"row":"#);
                body.extend_from_slice(row.as_bytes());
                StatusCode::OK
            }
            None => {
                body.extend(
                    error_json(&Error::new(Reason::NoSuchRow, "the table has no row with that key"))
                        .to_string()
                        .bytes(),
                );
                body.pop();
                StatusCode::NOT_FOUND
            }
        };
        body.extend_from_slice(br#","freshness":"#);
        json::write_freshness(&mut body, &found.freshness.unwrap_or_default());
        body.extend_from_slice(b"}\n");
        Ok(as_json(status, body))
    };
    answer.await.unwrap_or_else(error_response)
}
