//! `work --listen`: what probes, dashboards and people can ask of a pool.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};
use weirgate_api::text::millis;
use weirgate_pool::{Controls, Pipeline, PipelineStatus, Status};

type Figure = fn(&PipelineStatus) -> f64;
const METRICS: [(&str, &str, &str, Figure); 5] = [
    ("acked_total", "counter", "Records acked.", |one| one.acked as f64),
    ("failed_total", "counter", "Verdicts other than an ack.", |one| one.failed as f64),
    ("worker_seconds_total", "counter", "Time that workers have spent.", |one| one.worker_time.as_secs_f64()),
    ("running_records", "gauge", "Records that workers have now.", |one| one.running as f64),
    ("wait_seconds", "gauge", "How long a record has been ready with none started.", |one| one.wait().as_secs_f64()),
];

pub fn routes(pipelines: Vec<Arc<Pipeline>>, controls: Arc<Controls>) -> Router {
    let with = |show: fn(&Status, &[Arc<Pipeline>]) -> Response| {
        let (pipelines, controls) = (pipelines.clone(), controls.clone());
        get(async move || show(&controls.status.lock().clone(), &pipelines))
    };
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", with(|status, _| ready(status).into_response()))
        .route("/status", with(|status, pipelines| Json(describe(status, pipelines)).into_response()))
        .route("/metrics", with(|status, pipelines| metrics(status, pipelines).into_response()))
}

fn ready(status: &Status) -> (StatusCode, String) {
    match status.hindrance.or(status.pipelines.is_empty().then_some("it is starting")) {
        None => (StatusCode::OK, "ready\n".into()),
        Some(hindrance) => (StatusCode::SERVICE_UNAVAILABLE, format!("{hindrance}\n")),
    }
}

pub fn describe_pipelines(status: &Status, pipelines: &[Arc<Pipeline>]) -> Value {
    let describe = |(pipeline, status): (&Arc<Pipeline>, &PipelineStatus)| {
        json!({
            "stream": pipeline.stream,
            "group": pipeline.group,
            "priority": pipeline.priority,
            "weight": pipeline.weight,
            "acked": status.acked,
            "failed": status.failed,
            "running": status.running,
            "worker_ms": millis(status.worker_time),
            "wait_ms": millis(status.wait()),
            "longest_wait_ms": millis(status.longest_wait()),
        })
    };
    pipelines.iter().zip(&status.pipelines).map(describe).collect()
}

fn describe(status: &Status, pipelines: &[Arc<Pipeline>]) -> Value {
    json!({"workers": status.workers, "replaced": status.replaced, "pipelines": describe_pipelines(status, pipelines)})
}

fn metrics(status: &Status, pipelines: &[Arc<Pipeline>]) -> String {
    let head = |name, kind, help| format!("# HELP weirgate_pool_{name} {help}\n# TYPE weirgate_pool_{name} {kind}\n");
    let mut text =
        head("workers", "gauge", "Workers that are alive.") + &format!("weirgate_pool_workers {}\n", status.workers);
    text += &head("replaced_total", "counter", "Workers that died or were recycled.");
    text += &format!("weirgate_pool_replaced_total {}\n", status.replaced);
    for (name, kind, help, figure) in METRICS {
        text += &head(name, kind, help);
        for (pipeline, status) in pipelines.iter().zip(&status.pipelines) {
            // Neither kind of name can hold a character that would need escaping.
            text += &format!(
                "weirgate_pool_{name}{{stream=\"{}\",group=\"{}\"}} {}\n",
                pipeline.stream,
                pipeline.group,
                figure(status)
            );
        }
    }
    text
}
