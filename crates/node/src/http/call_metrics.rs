//! Counts the calls that this process answers, by operation and by how they ended.

use std::sync::LazyLock;
use std::time::Duration;

use axum::response::Response;
use prometheus::{HistogramVec, IntCounterVec, register_histogram_vec, register_int_counter_vec};
use tonic::{Code, Status};
use weirgate_api::Error;

use crate::access::Operation;

/// These are the upper bounds of the buckets in the histogram of call times.
const BUCKET_SECONDS: [f64; 9] = [0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0];

static CALLS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    register_int_counter_vec!("weirgate_calls_total", "Calls that this node has answered.", &["call", "outcome"])
        .expect("the name is valid, and is registered once")
});
static CALL_TIMES: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "Time until a call's answer began.";
    register_histogram_vec!("weirgate_call_duration_seconds", help, &["call"], BUCKET_SECONDS.into())
        .expect("the name is valid, and is registered once")
});

pub fn count_call(operation: Operation, outcome: CallOutcome, took: Duration) {
    CALLS.with_label_values(&[operation.name(), outcome.name()]).inc();
    CALL_TIMES.with_label_values(&[operation.name()]).observe(took.as_secs_f64());
}

/// This says how a call ended.
#[derive(Clone, Copy)]
pub enum CallOutcome {
    Ok,
    /// The caller has no valid token, or lacks a right.
    Denied,
    /// The request was at fault.
    Refused,
    /// The server was at fault.
    Failed,
}

impl CallOutcome {
    /// Judges a response by its HTTP status. A gRPC error counts as the status that its reason has over plain HTTP, so
    /// that the outcome is the same in both protocols.
    pub fn of(response: &Response) -> Self {
        let has_grpc_error = response.headers().get("grpc-status").is_some_and(|code| code != "0");
        let grpc_error = if has_grpc_error { Status::from_header_map(response.headers()) } else { None };
        let http_status = match grpc_error {
            None => response.status().as_u16(),
            // Weirgate's own errors have their reason in the details. The gRPC library's errors have only a code.
            Some(status) if !status.details().is_empty() => Error::from(status).reason().http_status(),
            Some(status) if matches!(status.code(), Code::Unknown | Code::Internal) => 500,
            Some(_) => 400,
        };
        match http_status {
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

#[test]
fn an_outcome_is_the_same_over_grpc_as_over_http() {
    use axum::response::IntoResponse;

    for reason in weirgate_api::Reason::ALL {
        let plain = http::StatusCode::from_u16(reason.http_status()).unwrap().into_response();
        let grpc = Status::from(Error::new(*reason, "")).into_http();
        assert_eq!(CallOutcome::of(&grpc).name(), CallOutcome::of(&plain).name(), "{reason:?}");
    }
}
