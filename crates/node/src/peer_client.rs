//! The calling end of the protocol between nodes. It hides gRPC, so its users see only messages and errors.
//!
//! The answering end is in `grpc/peers.rs`.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tonic::{Response, Status, Streaming};
use weirgate_api::{Error, ListRejectsResponse, Reason, limits};
use weirgate_client::internal::{Address, Bearer, Calls, Channel, ConnectFailure, Dial, explain};
use weirgate_peers::peers_client::PeersClient;
use weirgate_peers::replicas_client::ReplicasClient;
use weirgate_peers::*;

use crate::access::Access;
use crate::error::Result;
use crate::members::Roster;

/// A node sets this header when it refuses another node's token. Without it, a refusal for want of a right could as
/// well be Kafka's.
pub const TOKEN_REFUSED_HEADER: &str = "weirgate-token-refused";

/// These are the messages of one streaming call, in either direction.
pub type Messages<T> = BoxStream<'static, Result<T>>;

/// This has the node's connections to the other nodes, by address. Each is made when it is first used.
pub struct PeerClients {
    access: Arc<Access>,
    by_address: Mutex<HashMap<String, Channels>>,
}

#[derive(Clone)]
struct Channels {
    for_shards: Channel,
    /// A query's rows are read only as fast as its client takes them, so they must not share a connection with readers.
    for_replicas: Channel,
}

/// This says how soon the answers on a channel are read.
#[derive(Clone, Copy, PartialEq)]
enum AnswerPace {
    Prompt,
    /// Each answer gets little memory, and one that is read slowly holds up no other.
    MayBeSlow,
}

/// This makes calls on one other node.
pub struct PeerClient {
    address: String,
    channels: Channels,
    bearer: Bearer,
}

impl PeerClients {
    pub fn new(access: Arc<Access>) -> Self {
        Self { access, by_address: Mutex::default() }
    }

    /// Returns a client for `address`. If the address is new, this also closes the connections to addresses that no
    /// node in `roster` has.
    pub fn get(&self, address: &str, roster: &Roster) -> PeerClient {
        let mut by_address = self.by_address.lock();
        if !by_address.contains_key(address) {
            by_address.retain(|known, _| roster.alive.iter().any(|member| member.address == *known));
            let channels = Channels {
                for_shards: self.open(address, AnswerPace::Prompt),
                for_replicas: self.open(address, AnswerPace::MayBeSlow),
            };
            by_address.insert(address.into(), channels);
        }
        PeerClient { address: address.into(), channels: by_address[address].clone(), bearer: self.access.bearer() }
    }

    /// Makes a channel, which has TLS if this node has it.
    fn open(&self, address: &str, pace: AnswerPace) -> Channel {
        let parsed = Address::parse(address, self.access.keys().tls.is_some());
        let origin = match &parsed {
            Ok(address) => address.origin.clone(),
            // Each try to connect then fails, and says what is wrong with the address.
            Err(_) => http::Uri::from_static("http://localhost"),
        };
        let nothing_answers = Error::new(Reason::Unavailable, format!("nothing answers at {address}"));
        let access = self.access.clone();
        let dial: Dial = Arc::new(move || {
            let parsed = parsed.clone();
            let nothing_answers = nothing_answers.clone();
            let trust = access.keys().tls.as_ref().map(|tls| tls.trust.clone());
            Box::pin(async move {
                parsed?.connect(trust).await.map_err(|failure| match failure {
                    ConnectFailure::Unreachable(_) => nothing_answers,
                    ConnectFailure::Tls(error) => error,
                })
            })
        });
        Channel::to_one(origin, dial, pace == AnswerPace::MayBeSlow)
    }
}

impl PeerClient {
    /// Sends a request to one of the node's shards, and returns the response as JSON.
    pub async fn ask(&self, request: AskRequest) -> Result<Bytes> {
        Ok(self.response(self.shards().ask(request).await)?.json)
    }

    pub async fn greet(&self, greeting: Greeting) -> Result<()> {
        self.response(self.shards().greet(greeting).await)?;
        Ok(())
    }

    pub async fn relay(
        &self,
        requests: impl Stream<Item = RelayRequest> + Send + 'static,
    ) -> Result<Messages<RelayResponse>> {
        self.responses(self.shards().relay(requests).await)
    }

    pub async fn listen(self, envelope: Envelope) -> Result<Messages<ReplicaReports>> {
        self.responses(self.replicas().listen(envelope).await)
    }

    pub async fn pin(self, read: ReplicaRead) -> Result<Messages<ReadResult>> {
        self.responses(self.replicas().pin(read).await)
    }

    pub async fn run_fragment(self, fragment: Fragment) -> Result<Messages<FragmentBatch>> {
        self.responses(self.replicas().run(fragment).await)
    }

    pub async fn lookup(self, read: ReplicaRead) -> Result<ReadResult> {
        self.response(self.replicas().lookup(read).await)
    }

    pub async fn run_command(self, command: ReplicaCommand) -> Result<CommandResult> {
        self.response(self.replicas().run_errand(command).await)
    }

    pub async fn list_rejects(self, command: ReplicaCommand) -> Result<Messages<ListRejectsResponse>> {
        self.responses(self.replicas().list_rejects(command).await)
    }

    fn shards(&self) -> PeersClient<Calls> {
        let calls = self.bearer.clone().on(self.channels.for_shards.clone());
        PeersClient::new(calls).max_decoding_message_size(limits::RESPONSE_BYTES)
    }

    fn replicas(&self) -> ReplicasClient<Calls> {
        let calls = self.bearer.clone().on(self.channels.for_replicas.clone());
        ReplicasClient::new(calls).max_decoding_message_size(limits::RESPONSE_BYTES)
    }

    fn response<T>(&self, result: Result<Response<T>, Status>) -> Result<T> {
        result.map(Response::into_inner).map_err(|status| self.explain(status))
    }

    fn responses<T: Send + 'static>(&self, result: Result<Response<Streaming<T>>, Status>) -> Result<Messages<T>> {
        Ok(self.response(result)?.map_err(Error::from).boxed())
    }

    /// Turns the status of a failed call into an error. If the other node refused this node's token, the error says so
    /// in other words, because it may go on to a client, which must not think that its own token is at fault.
    fn explain(&self, status: Status) -> Error {
        let is_token_refused = status.metadata().contains_key(TOKEN_REFUSED_HEADER);
        let error = explain(status);
        if is_token_refused || error.reason() == Reason::Unauthenticated {
            let address = &self.address;
            let message =
                format!("{address} refuses this node's token; all nodes need the same one, with the role node");
            return Error::new(Reason::Unavailable, message);
        }
        error
    }
}
