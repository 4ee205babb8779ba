//! Takes a request about some partitions to the shards that hold them, on whichever nodes those are.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use weirgate_api::{Error, Reason};
use weirgate_log::{StreamInfo, Usage};
use weirgate_peers::AskRequest;
use weirgate_tasks::Backoff;

use super::Shards;
use super::owner::Owner;
use super::request::{ShardContext, ShardRequest};
use crate::catalog::Catalog;
use crate::cluster::Cluster;
use crate::error::{Result, interrupted, unknown_peer_call};
use crate::members::Member;
use crate::mirror::Mirror;
use crate::node_log::NodeLog;
use crate::tasks::Lifecycle;

/// A request is tried again for this long. That is time for a node to be found dead and replaced, or for Kafka to
/// replace a leader.
const RETRY_FOR: Duration = Duration::from_secs(20);
/// This bounds a whole call with its retries, in case one try never returns.
const CALL_TIMEOUT: Duration = Duration::from_secs(40);
/// A response that [`ShardRequest::WAITS_FOR_MIRROR`] waits at most this long for it.
const MIRROR_WAIT: Duration = Duration::from_secs(5);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250)).growing_by(1.25);

/// This is a request with the partitions of one shard that it is for. It is what goes between nodes.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct ShardCall<R: ShardRequest> {
    #[serde(rename = "question")]
    request: Arc<R>,
    stream: StreamInfo,
    inputs: Vec<(u32, R::Input)>,
}

/// These are the responses to a [`ShardCall`], one for each of its inputs.
type Responses<R> = Vec<Result<<R as ShardRequest>::Response>>;

/// This is an error as it goes between nodes: the name of its reason, and its text.
#[derive(Serialize, Deserialize)]
struct SentError(String, String);

/// This decodes another node's [`ShardCall`] of one kind, handles it, and encodes the responses.
type Handler = for<'a> fn(&'a ShardRouter, &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>>>;

/// This is the service through which features reach shards. It hides which node owns each.
pub struct ShardRouter {
    shards: Arc<Shards>,
    catalog: Arc<Catalog>,
    cluster: Arc<Cluster>,
    log: Arc<NodeLog>,
    mirror: Arc<Mirror>,
    lifecycle: Lifecycle,
    /// These are keyed by [`ShardRequest::KIND`].
    handlers: RwLock<HashMap<&'static str, Handler>>,
}

impl ShardRouter {
    pub fn new(
        shards: Arc<Shards>,
        catalog: Arc<Catalog>,
        cluster: Arc<Cluster>,
        log: Arc<NodeLog>,
        mirror: Arc<Mirror>,
        lifecycle: Lifecycle,
    ) -> Self {
        Self { shards, catalog, cluster, log, mirror, lifecycle, handlers: RwLock::default() }
    }

    /// Lets other nodes send this kind of request to this node's shards.
    pub fn register<R: ShardRequest>(&self) {
        let handler: Handler = |router, json| router.handle_json::<R>(json).boxed();
        let earlier = self.handlers.write().insert(R::KIND, handler);
        assert!(earlier.is_none(), "two requests have the kind {}", R::KIND);
    }

    pub fn shard_count(&self) -> usize {
        self.shards.count()
    }

    /// Sends `request` for each of `inputs`, which are pairs of a partition and that partition's input. It returns each
    /// partition with its result, in order of partition.
    pub async fn call_each<R: ShardRequest>(
        &self,
        stream: &StreamInfo,
        request: R,
        inputs: impl IntoIterator<Item = (u32, R::Input)>,
    ) -> Vec<(u32, Result<R::Response>)> {
        // This makes a test on one node fail too, though only a call from another node needs the handler.
        debug_assert!(self.handlers.read().contains_key(R::KIND), "{} is not registered", R::KIND);
        let request = Arc::new(request);
        let mut by_shard = BTreeMap::<usize, Vec<_>>::new();
        for (partition, input) in inputs {
            by_shard.entry(self.shards.index_of(stream.id, partition)).or_default().push((partition, input));
        }
        let call_shard = |(shard, inputs)| {
            let call = Arc::new(ShardCall { request: request.clone(), stream: stream.clone(), inputs });
            async move {
                let partitions = call.inputs.iter().map(|(partition, _)| *partition);
                match self.call_shard(shard, &call).await {
                    Ok(responses) => Vec::from_iter(partitions.zip(responses)),
                    Err(error) => partitions.map(|partition| (partition, Err(error.clone()))).collect(),
                }
            }
        };
        let results_by_shard = join_all(by_shard.into_iter().map(call_shard)).await;
        let mut results: Vec<_> = results_by_shard.into_iter().flatten().collect();
        results.sort_by_key(|(partition, _)| *partition);
        results
    }

    /// Does the same as [`Self::call_each`], and fails if the request fails for any partition.
    pub async fn call<R: ShardRequest>(
        &self,
        stream: &StreamInfo,
        request: R,
        inputs: impl IntoIterator<Item = (u32, R::Input)>,
    ) -> Result<Vec<R::Response>> {
        self.call_each(stream, request, inputs).await.into_iter().map(|(_, result)| result).collect()
    }

    pub async fn call_one<R: ShardRequest>(
        &self,
        stream: &StreamInfo,
        partition: u32,
        request: R,
        input: R::Input,
    ) -> Result<R::Response> {
        self.call(stream, request, [(partition, input)]).await?.pop().ok_or_else(interrupted)
    }

    async fn call_shard<R: ShardRequest>(&self, shard: usize, call: &Arc<ShardCall<R>>) -> Result<Responses<R>> {
        if !self.cluster.can_have_peers() {
            return self.call_owner(shard, call).await;
        }
        let retrying = self.log.contact.unless_cut_off(Reason::Interrupted, self.call_with_retries(shard, call));
        timeout(CALL_TIMEOUT, retrying).await.unwrap_or_else(|_| Err(interrupted()))
    }

    /// Calls the shard's owner, and tries again while the shard moves or the log is away.
    async fn call_with_retries<R: ShardRequest>(&self, shard: usize, call: &Arc<ShardCall<R>>) -> Result<Responses<R>> {
        let began = Instant::now();
        let mut backoff = RETRY_BACKOFF;
        let mut roster = self.catalog.watch_roster();
        loop {
            roster.mark_unchanged();
            let error = match self.call_owner(shard, call).await {
                Ok(responses) => return Ok(responses),
                Err(error) => error,
            };
            let was_not_begun = error.reason() == Reason::Unavailable;
            let is_safe_to_retry = was_not_begun || (error.is_transient() && R::IS_REPEATABLE);
            if !is_safe_to_retry || began.elapsed() >= RETRY_FOR || self.lifecycle.is_stopping() {
                return Err(error);
            }
            let _ = timeout(backoff.next_pause(), roster.changed()).await;
        }
    }

    /// Makes one try of a call, on the node that the roster names as the shard's owner now.
    async fn call_owner<R: ShardRequest>(&self, shard: usize, call: &Arc<ShardCall<R>>) -> Result<Responses<R>> {
        let owner = self.catalog.roster().owner(shard).map(|assignment| assignment.member.clone());
        match owner {
            None => Err(Error::new(Reason::Unavailable, format!("shard {} has no owner yet", shard + 1))),
            Some(owner) if owner.id() == self.cluster.me.id() => self.handle(call.clone()).await,
            Some(owner) => self.call_peer(&owner, call).await,
        }
    }

    async fn call_peer<R: ShardRequest>(&self, peer: &Member, call: &ShardCall<R>) -> Result<Responses<R>> {
        let request = AskRequest {
            envelope: Some(self.cluster.envelope(peer.id())),
            kind: R::KIND.into(),
            json: encode(call).into(),
        };
        let json = self.cluster.unless_dead(peer, self.cluster.client_of(peer).ask(request)).await?;
        let responses: Vec<Result<R::Response, SentError>> = serde_json::from_slice(&json).map_err(unreadable)?;
        let to_error = |SentError(reason, text)| Error::new(Reason::named(&reason), text);
        Ok(responses.into_iter().map(|response| response.map_err(to_error)).collect())
    }

    /// Answers a call from another node. A call with no kind only has this node catch up with the catalog.
    pub async fn answer_peer(&self, AskRequest { envelope, kind, json }: AskRequest) -> Result<Bytes> {
        self.cluster.open_envelope(envelope).await?;
        if kind.is_empty() {
            return Ok(Bytes::new());
        }
        let handler = self.handlers.read().get(kind.as_str()).copied().ok_or_else(unknown_peer_call)?;
        Ok(handler(self, &json).await?.into())
    }

    async fn handle_json<R: ShardRequest>(&self, json: &[u8]) -> Result<Vec<u8>> {
        let call: ShardCall<R> = serde_json::from_slice(json).map_err(unreadable)?;
        if !R::OUTLIVES_STREAM {
            self.catalog.note_stream(&call.stream);
        }
        let responses = self.handle(Arc::new(call)).await?;
        let to_sent = |error: Error| SentError(error.reason().name().into(), error.to_string());
        Ok(encode(&Vec::from_iter(responses.into_iter().map(|response| response.map_err(to_sent)))))
    }

    /// Handles a call in a shard of this node.
    async fn handle<R: ShardRequest>(&self, call: Arc<ShardCall<R>>) -> Result<Responses<R>> {
        let Some((first_partition, _)) = call.inputs.first() else { return Ok(Vec::new()) };
        let shard = self.shards.index_of(call.stream.id, *first_partition);
        if R::NEEDS_CATALOG {
            self.catalog.sync().await?;
        }
        let mut usages = Vec::new();
        if let Some(freshness) = call.request.needs_usage() {
            let partitions = call.inputs.iter().map(|(partition, _)| *partition).collect();
            usages = self.log.usages(&call.stream, partitions, freshness).await;
        }
        let handle_all = move |owner: &mut Owner, now| {
            let ShardCall { request, stream, inputs } = &*call;
            let mut usages = usages.into_iter();
            let handle_one = |(index, input): &(u32, R::Input)| {
                let usage = usages.next().unwrap_or(Ok(Usage::default()));
                let context = ShardContext { owner, now, stream, partition: &stream.partition(*index), usage };
                request.handle(context, input.clone())
            };
            inputs.iter().map(handle_one).collect()
        };
        let responses = self.shards.run_on(shard, handle_all).await?;
        if R::WAITS_FOR_MIRROR {
            // If Kafka is slow, the mirror's own task goes on trying.
            let _ = timeout(MIRROR_WAIT, self.mirror.flush()).await;
        }
        Ok(responses)
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("requests and responses have only plain fields")
}

fn unreadable(error: serde_json::Error) -> Error {
    let message = format!("two nodes do not understand each other ({error}); run one release on all of them");
    Error::new(Reason::Unknown, message)
}
