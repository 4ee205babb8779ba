//! `work --listen`: what probes, dashboards and people can ask of a pool.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;
use serde_json::{Value, json};
use weirgate_api::text::millis;
use weirgate_node::Families;
use weirgate_pool::{Controls, Pipeline, PipelineStatus, Status};

type Figure = fn(&PipelineStatus) -> f64;
const METRICS: [(&str, &str, Figure); 5] = [
    ("pool_acked_total", "Records acked.", |one| one.acked as f64),
    ("pool_failed_total", "Verdicts other than an ack.", |one| one.failed as f64),
    ("pool_worker_seconds_total", "Time that workers have spent.", |one| one.worker_time.as_secs_f64()),
    ("pool_running_records", "Records that workers have now.", |one| one.running as f64),
    ("pool_wait_seconds", "How long a record has been ready with none started.", |one| one.wait().as_secs_f64()),
];

struct Metrics(Vec<Arc<Pipeline>>, Arc<Controls>);

/// Adds the pool's metrics to those of the process, and gives its other routes.
pub fn start(pipelines: Vec<Arc<Pipeline>>, controls: Arc<Controls>) -> prometheus::Result<Router> {
    prometheus::register(Box::new(Metrics(pipelines.clone(), controls.clone())))?;
    let with = |show: fn(&Status, &[Arc<Pipeline>]) -> Response| {
        let (pipelines, controls) = (pipelines.clone(), controls.clone());
        get(async move || show(&controls.status.lock().clone(), &pipelines))
    };
    Ok(Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", with(|status, _| ready(status).into_response()))
        .route("/status", with(|status, pipelines| Json(describe(status, pipelines)).into_response())))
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

impl Collector for Metrics {
    fn desc(&self) -> Vec<&Desc> {
        Vec::new()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let (status, mut families) = (self.1.status.lock().clone(), Families::default());
        families.set("pool_workers", "Workers that are alive.", &[], status.workers as f64);
        families.set("pool_replaced_total", "Workers that died or were recycled.", &[], status.replaced as f64);
        for (pipeline, status) in self.0.iter().zip(&status.pipelines) {
            let labels = [("stream", &*pipeline.stream), ("group", &*pipeline.group)];
            METRICS.iter().for_each(|(name, help, figure)| families.set(name, help, &labels, figure(status)));
        }
        families.finish()
    }
}
