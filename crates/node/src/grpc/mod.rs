//! The gRPC services. Each call only takes its request apart, calls one of the node's services, and wraps the result.

mod api;
mod peers;

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use tonic::service::Routes;
use tonic::{Response, Status, Streaming};
use weirgate_api::Error;
use weirgate_api::cursors_server::CursorsServer;
use weirgate_api::groups_server::GroupsServer;
use weirgate_api::limits::{MESSAGE_BYTES, RESPONSE_BYTES};
use weirgate_api::nodes_server::NodesServer;
use weirgate_api::streams_server::StreamsServer;
use weirgate_api::tables_server::TablesServer;
use weirgate_peers::peers_server::PeersServer;
use weirgate_peers::replicas_server::ReplicasServer;

use crate::error::Result;
use crate::peer_client::Messages;
use crate::services::Services;

pub type Reply<T> = Result<Response<T>, Status>;
type ReplyStream<T> = BoxStream<'static, Result<T, Status>>;

/// This implements every gRPC service, those of the API and those between nodes.
#[derive(Clone)]
struct Grpc {
    services: Arc<Services>,
}

pub fn routes(services: Arc<Services>) -> Routes {
    let grpc = Grpc { services };
    Routes::new(StreamsServer::new(grpc.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(GroupsServer::new(grpc.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(CursorsServer::new(grpc.clone()))
        .add_service(TablesServer::new(grpc.clone()))
        .add_service(NodesServer::new(grpc.clone()))
        .add_service(PeersServer::new(grpc.clone()).max_decoding_message_size(RESPONSE_BYTES))
        .add_service(ReplicasServer::new(grpc).max_decoding_message_size(RESPONSE_BYTES))
}

fn reply<T>(result: Result<T>) -> Reply<T> {
    Ok(Response::new(result?))
}

fn reply_stream<T: 'static>(result: Result<impl Stream<Item = Result<T>> + Send + 'static>) -> Reply<ReplyStream<T>> {
    Ok(Response::new(result?.map_err(Status::from).boxed()))
}

fn messages<T: Send + 'static>(requests: Streaming<T>) -> Messages<T> {
    requests.map_err(Error::from).boxed()
}
