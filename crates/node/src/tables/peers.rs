//! Makes calls on other nodes' replicas, and gives them up when a node falls silent.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use tokio::time::timeout_at;
use weirgate_api::{Error, Reason};
use weirgate_ids::NodeId;

use super::reports::HeardReports;
use crate::cluster::Cluster;
use crate::error::Result;
use crate::peer_client::{Messages, PeerClient};

/// A call is given up once its node has made no report for this long. It may be frozen, or cut off from this one.
const SILENCE: Duration = Duration::from_secs(2);

/// This calls other nodes' replicas. A call may take as long as it needs, while its node goes on reporting.
pub struct ReplicaPeers {
    cluster: Arc<Cluster>,
    reports: Arc<HeardReports>,
}

impl ReplicaPeers {
    pub fn new(cluster: Arc<Cluster>, reports: Arc<HeardReports>) -> Self {
        Self { cluster, reports }
    }

    /// Makes one call on `node`. The error is `Unavailable` wherever another node might do better.
    pub async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        node: NodeId,
        call: impl FnOnce(PeerClient) -> F,
    ) -> Result<T> {
        let member = self.cluster.member(node).ok_or_else(|| Error::new(Reason::Unavailable, "its node has left"))?;
        let result = self.unless_silent(node, call(self.cluster.client_of(&member))).await?;
        result.map_err(|error| {
            // Another node may have the store, and this one's own catalog says whether there is such a table.
            if error.is_transient() || matches!(error.reason(), Reason::NoStore | Reason::NoSuchTable) {
                Error::new(Reason::Unavailable, format!("node {}: {error}", member.name))
            } else {
                error
            }
        })
    }

    /// Waits for the next message of a streaming call on `node`.
    pub async fn next_from<T>(&self, node: NodeId, messages: &mut Messages<T>) -> Result<Option<T>> {
        self.unless_silent(node, messages.try_next()).await?
    }

    async fn unless_silent<T>(&self, node: NodeId, call: impl Future<Output = T>) -> Result<T> {
        let began = Instant::now();
        let mut call = pin!(call);
        loop {
            let last_sign = self.reports.heard_at(node).map_or(began, |time| time.max(began));
            if last_sign.elapsed() >= SILENCE {
                let message = format!("node {} does not answer", self.cluster.name_of(node));
                return Err(Error::new(Reason::Unavailable, message));
            }
            if let Ok(output) = timeout_at((last_sign + SILENCE).into(), &mut call).await {
                return Ok(output);
            }
        }
    }
}
