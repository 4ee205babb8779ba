//! Implements gRPC's standard health service. It asks the port's own `/readyz`, so that the two can never disagree.

use std::time::Duration;

use axum::Router;
use futures::stream::BoxStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::Health;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use weirgate_api::{cursors_server, groups_server, nodes_server, streams_server, tables_server};

use crate::grpc::Reply;

/// A caller may ask about these services, which all have the same status. The empty name stands for the whole server.
const SERVICES: [&str; 6] = [
    "",
    streams_server::SERVICE_NAME,
    groups_server::SERVICE_NAME,
    cursors_server::SERVICE_NAME,
    nodes_server::SERVICE_NAME,
    tables_server::SERVICE_NAME,
];
/// A `Watch` call looks for a change of status this often.
const WATCH_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct HealthService {
    /// These routes must include `/readyz`.
    pub routes: Router,
    pub stopping: CancellationToken,
}

impl HealthService {
    async fn status(&self) -> HealthCheckResponse {
        let request = http::Request::get("/readyz").body(Default::default()).expect("the request is a constant");
        let is_ready = super::route(&self.routes, request).await.status().is_success();
        let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
        HealthCheckResponse { status: status.into() }
    }
}

/// Fails unless the request names one of [`SERVICES`].
fn check_name(request: Request<HealthCheckRequest>) -> Result<(), Status> {
    let is_known = SERVICES.contains(&request.get_ref().service.as_str());
    if is_known { Ok(()) } else { Err(Status::not_found("the server has no service of that name")) }
}

#[tonic::async_trait]
impl Health for HealthService {
    async fn check(&self, request: Request<HealthCheckRequest>) -> Reply<HealthCheckResponse> {
        check_name(request)?;
        Ok(self.status().await.into())
    }

    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Reply<Self::WatchStream> {
        check_name(request)?;
        let service = self.clone();
        let changes: Self::WatchStream = Box::pin(async_stream::stream! {
            let mut last_sent = None;
            loop {
                // This is read before the status, so that a watcher hears of a stop before its call ends.
                let is_stopping = service.stopping.is_cancelled();
                let status = service.status().await;
                if last_sent != Some(status) {
                    last_sent = Some(status);
                    yield Ok(status);
                }
                if is_stopping {
                    break;
                }
                service.stopping.run_until_cancelled(tokio::time::sleep(WATCH_EVERY)).await;
            }
        });
        Ok(changes.into())
    }
}
