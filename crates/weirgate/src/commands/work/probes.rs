//! Serves a pool's health probes, status and metrics on the port of `work --listen`.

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

/// Describes a metric that has one series for each pipeline.
struct PipelineMetric {
    name: &'static str,
    help: &'static str,
    value: fn(&PipelineStatus) -> f64,
}

const PIPELINE_METRICS: [PipelineMetric; 5] = [
    PipelineMetric { name: "pool_acked_total", help: "Records acked.", value: |status| status.acked as f64 },
    PipelineMetric {
        name: "pool_failed_total",
        help: "Verdicts other than an ack.",
        value: |status| status.failed as f64,
    },
    PipelineMetric {
        name: "pool_worker_seconds_total",
        help: "Time that workers have spent.",
        value: |status| status.worker_time.as_secs_f64(),
    },
    PipelineMetric {
        name: "pool_running_records",
        help: "Records that workers have now.",
        value: |status| status.running as f64,
    },
    PipelineMetric {
        name: "pool_wait_seconds",
        help: "How long a record has been ready with none started.",
        value: |status| status.wait().as_secs_f64(),
    },
];

/// Turns the pool's current status into Prometheus metrics at each scrape.
struct PoolCollector {
    pipelines: Vec<Arc<Pipeline>>,
    controls: Arc<Controls>,
}

/// Adds the pool's metrics to those of the process, and returns the routes `/healthz`, `/readyz` and `/status`.
pub fn start(pipelines: Vec<Arc<Pipeline>>, controls: Arc<Controls>) -> prometheus::Result<Router> {
    prometheus::register(Box::new(PoolCollector { pipelines: pipelines.clone(), controls: controls.clone() }))?;
    let get_from_status = |respond: fn(&Status, &[Arc<Pipeline>]) -> Response| {
        let pipelines = pipelines.clone();
        let controls = controls.clone();
        get(async move || respond(&controls.status.lock().clone(), &pipelines))
    };
    Ok(Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get_from_status(|status, _| readiness(status).into_response()))
        .route("/status", get_from_status(|status, pipelines| Json(status_json(status, pipelines)).into_response())))
}

/// Returns the response of `/readyz`: 200 if the pool can take work, and otherwise 503 with the reason.
fn readiness(status: &Status) -> (StatusCode, String) {
    let reason = match status.reason_not_ready {
        Some(reason_not_ready) => reason_not_ready,
        // The status lists no pipelines until the pool has started.
        None if status.pipelines.is_empty() => "it is starting",
        None => return (StatusCode::OK, "ready\n".into()),
    };
    (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n"))
}

/// Returns a JSON array with each pipeline's settings and counts, for `/status` and for the summary of `work`.
pub fn pipelines_json(status: &Status, pipelines: &[Arc<Pipeline>]) -> Value {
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

fn status_json(status: &Status, pipelines: &[Arc<Pipeline>]) -> Value {
    json!({"workers": status.workers, "replaced": status.replaced, "pipelines": pipelines_json(status, pipelines)})
}

impl Collector for PoolCollector {
    fn desc(&self) -> Vec<&Desc> {
        Vec::new()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let status = self.controls.status.lock().clone();
        let mut families = Families::default();
        families.set("pool_workers", "Workers that are alive.", &[], status.workers as f64);
        families.set("pool_replaced_total", "Workers that died or were recycled.", &[], status.replaced as f64);
        for (pipeline, pipeline_status) in self.pipelines.iter().zip(&status.pipelines) {
            let labels = [("stream", &*pipeline.stream), ("group", &*pipeline.group)];
            for PipelineMetric { name, help, value } in PIPELINE_METRICS {
                families.set(name, help, &labels, value(pipeline_status));
            }
        }
        families.finish()
    }
}
