//! The metrics, as Prometheus reads them. What this process has done is counted as it happens, wherever that is. How
//! the cluster stands is asked for at each scrape.

mod consumers;
mod families;

use std::sync::Arc;
use std::time::{Duration, Instant};

use prometheus::TextEncoder;
use prometheus::proto::MetricFamily;

pub use self::families::Families;
use crate::access::{Caller, Operation};
use crate::catalog::Catalog;
use crate::error::Result;
use crate::lag::LagReporter;
use crate::readiness::Readiness;

/// Scrapes that come closer together than this share their work.
const SCRAPE_LASTS: Duration = Duration::from_millis(500);

/// This is the service that answers scrapes.
pub struct Metrics {
    catalog: Arc<Catalog>,
    lag: Arc<LagReporter>,
    readiness: Arc<Readiness>,
    last_scrape: tokio::sync::Mutex<Option<Scrape>>,
}

struct Scrape {
    ended_at: Instant,
    families: Vec<MetricFamily>,
}

/// Returns all that this process has registered, and `more`, in Prometheus's text format.
pub fn encode(more: &[MetricFamily]) -> String {
    TextEncoder::new().encode_to_string(&[&prometheus::gather(), more].concat()).unwrap_or_default()
}

impl Metrics {
    pub fn new(catalog: Arc<Catalog>, lag: Arc<LagReporter>, readiness: Arc<Readiness>) -> Self {
        Self { catalog, lag, readiness, last_scrape: Default::default() }
    }

    pub async fn scrape(&self, caller: &Caller) -> Result<String> {
        caller.check_operation(Operation::Metrics)?;
        crate::streams::register_metrics();
        let mut last = self.last_scrape.lock().await;
        let scrape = match last.take() {
            Some(scrape) if scrape.ended_at.elapsed() <= SCRAPE_LASTS => scrape,
            _ => Scrape { families: self.describe_cluster().await, ended_at: Instant::now() },
        };
        Ok(encode(&last.insert(scrape).families))
    }

    async fn describe_cluster(&self) -> Vec<MetricFamily> {
        let mut families = Families::default();
        families.set("build_info", "This node's version.", &[("version", env!("CARGO_PKG_VERSION"))], 1.0);
        let is_ready = self.readiness.check().is_ok();
        families.set("ready", "Whether this node can serve.", &[], is_ready.into());
        let roster = self.catalog.roster();
        for (state, nodes) in [("alive", &roster.alive), ("dead", &roster.dead)] {
            families.set("nodes", "Nodes that this one knows of.", &[("state", state)], nodes.len() as f64);
        }
        let is_complete = is_ready && consumers::describe(&self.lag, &mut families).await;
        families.set(
            "scrape_complete",
            "Whether every stream and consumer is in this scrape.",
            &[],
            is_complete.into(),
        );
        families.finish()
    }
}
