//! `/metrics`. What this process has done is counted as it happens; how the cluster stands is asked for at each scrape.

mod consumers;
mod families;

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use axum::response::{IntoResponse, Response};
use http::header;
use prometheus::proto::MetricFamily;
use prometheus::{HistogramVec, IntCounter, IntCounterVec, TextEncoder};
use prometheus::{register_histogram_vec, register_int_counter, register_int_counter_vec};
use tonic::{Code, Status};
use weirgate_api::Error;

pub use self::families::Families;
use crate::Core;

/// Scrapes that come closer together than this share their work.
const SCRAPE_LASTS: Duration = Duration::from_millis(500);
const CALL_SECONDS: [f64; 9] = [0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0];

#[derive(Default)]
pub(crate) struct LastScrape(tokio::sync::Mutex<Option<(Instant, Vec<MetricFamily>)>>);

struct Counters {
    calls: IntCounterVec,
    call_times: HistogramVec,
    produced_records: IntCounter,
    produced_bytes: IntCounter,
}

static COUNTERS: LazyLock<Counters> = LazyLock::new(|| {
    let register = || {
        prometheus::Result::Ok(Counters {
            calls: register_int_counter_vec!(
                "weirgate_calls_total",
                "Calls that this node has answered.",
                &["call", "outcome"]
            )?,
            call_times: register_histogram_vec!(
                "weirgate_call_duration_seconds",
                "Time until a call's answer began.",
                &["call"],
                CALL_SECONDS.into()
            )?,
            produced_records: register_int_counter!(
                "weirgate_produced_records_total",
                "Records written through this node."
            )?,
            produced_bytes: register_int_counter!("weirgate_produced_bytes_total", "Their keys, values and headers.")?,
        })
    };
    register().expect("each name is valid, and is registered once")
});

#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Ok,
    Denied,
    Refused,
    Failed,
}

impl Outcome {
    /// It goes by an error's reason, so that it is the same over gRPC as over plain HTTP.
    pub fn of(response: &Response) -> Self {
        let has_failed = response.headers().get("grpc-status").is_some_and(|code| code != "0");
        let status = match has_failed.then(|| Status::from_header_map(response.headers())).flatten() {
            None => response.status().as_u16(),
            Some(status) if !status.details().is_empty() => Error::from(status).reason().http_status(),
            Some(status) if matches!(status.code(), Code::Unknown | Code::Internal) => 500,
            Some(_) => 400,
        };
        match status {
            ..=399 => Self::Ok,
            401 | 403 => Self::Denied,
            500.. => Self::Failed,
            _ => Self::Refused,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Denied => "denied",
            Self::Refused => "refused",
            Self::Failed => "failed",
        }
    }
}

pub(crate) fn count_call(call: &str, outcome: Outcome, took: Duration) {
    COUNTERS.calls.with_label_values(&[call, outcome.name()]).inc();
    COUNTERS.call_times.with_label_values(&[call]).observe(took.as_secs_f64());
}

pub(crate) fn count_produced(records: usize, bytes: usize) {
    COUNTERS.produced_records.inc_by(records as u64);
    COUNTERS.produced_bytes.inc_by(bytes as u64);
}

/// All that this process has registered, and `more`.
pub fn page(more: &[MetricFamily]) -> Response {
    let text = TextEncoder::new().encode_to_string(&[&prometheus::gather(), more].concat());
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text.unwrap_or_default()).into_response()
}

pub(crate) async fn scrape(core: &Arc<Core>) -> Response {
    LazyLock::force(&COUNTERS);
    let mut last = core.last_scrape.0.lock().await;
    if last.as_ref().is_none_or(|(time, _)| time.elapsed() > SCRAPE_LASTS) {
        let (mut families, roster) = (Families::default(), core.catalog.roster.borrow().clone());
        let is_ready = core.unreadiness().is_none();
        families.set("build_info", "Its version.", &[("version", env!("CARGO_PKG_VERSION"))], 1.0);
        families.set("ready", "Whether this node can serve.", &[], is_ready.into());
        for (state, nodes) in [("alive", &roster.alive), ("dead", &roster.dead)] {
            families.set("nodes", "Nodes that this one knows of.", &[("state", state)], nodes.len() as f64);
        }
        let is_complete = is_ready && consumers::describe(core, &mut families).await;
        families.set(
            "scrape_complete",
            "Whether every stream and consumer is in this scrape.",
            &[],
            is_complete.into(),
        );
        *last = Some((Instant::now(), families.finish()));
    }
    page(last.as_ref().map_or(&[], |(_, families)| families))
}

#[test]
fn an_outcome_is_the_same_over_grpc_as_over_http() {
    for reason in weirgate_api::Reason::ALL {
        let plain = http::StatusCode::from_u16(reason.http_status()).unwrap().into_response();
        let grpc = Status::from(Error::new(*reason, "")).into_http();
        assert_eq!(Outcome::of(&grpc).name(), Outcome::of(&plain).name(), "{reason:?}");
    }
}
