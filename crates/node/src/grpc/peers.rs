//! The gRPC services that other nodes call. The calling end is in `peer_client.rs`.

use tonic::{Request, Streaming};
use weirgate_api::ListRejectsResponse;
use weirgate_peers::*;

use super::{Grpc, Reply, ReplyStream, messages, reply, reply_stream};

#[tonic::async_trait]
impl peers_server::Peers for Grpc {
    async fn ask(&self, request: Request<AskRequest>) -> Reply<AskResponse> {
        let json = self.services.shard_router.answer_peer(request.into_inner()).await?;
        Ok(AskResponse { json }.into())
    }

    async fn greet(&self, request: Request<Greeting>) -> Reply<AskResponse> {
        self.services.cluster.answer_greeting(request.into_inner()).await?;
        Ok(AskResponse::default().into())
    }

    type RelayStream = ReplyStream<RelayResponse>;

    async fn relay(&self, request: Request<Streaming<RelayRequest>>) -> Reply<Self::RelayStream> {
        reply_stream(self.services.readers.serve_relay(messages(request.into_inner())).await)
    }
}

#[tonic::async_trait]
impl replicas_server::Replicas for Grpc {
    type ListenStream = ReplyStream<ReplicaReports>;

    async fn listen(&self, request: Request<Envelope>) -> Reply<Self::ListenStream> {
        reply_stream(self.services.replicas.serve_listener(request.into_inner()).await)
    }

    type PinStream = ReplyStream<ReadResult>;

    async fn pin(&self, request: Request<ReplicaRead>) -> Reply<Self::PinStream> {
        reply_stream(self.services.replicas.pin_for_peer(request.into_inner()).await)
    }

    type RunStream = ReplyStream<FragmentBatch>;

    async fn run(&self, request: Request<Fragment>) -> Reply<Self::RunStream> {
        reply_stream(self.services.replicas.run_fragment_for_peer(request.into_inner()))
    }

    async fn lookup(&self, request: Request<ReplicaRead>) -> Reply<ReadResult> {
        reply(self.services.replicas.look_up_for_peer(request.into_inner()).await)
    }

    async fn run_errand(&self, request: Request<ReplicaCommand>) -> Reply<CommandResult> {
        reply(self.services.replicas.run_command_for_peer(request.into_inner()).await)
    }

    type ListRejectsStream = ReplyStream<ListRejectsResponse>;

    async fn list_rejects(&self, request: Request<ReplicaCommand>) -> Reply<Self::ListRejectsStream> {
        reply_stream(self.services.replicas.list_rejects_for_peer(request.into_inner()).await)
    }
}
