//! Both ends of the calls on another node's replicas.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};
use weirgate_api::{Error, ListRejectsResponse, Reason};
use weirgate_client::internal::Calls;
use weirgate_freshness::NodeId;
use weirgate_peers::replicas_client::ReplicasClient;
use weirgate_peers::*;

use crate::cluster::{Member, peers};
use crate::streams::Answer;
use crate::{Core, Result};

/// A call is given up once its node has not been heard for this long. It may be frozen, or cut off from this one.
const SILENCE: Duration = Duration::from_secs(2);
const CATALOG_WAIT: Duration = Duration::from_secs(1);

impl Core {
    fn member(&self, node: NodeId) -> Option<Arc<Member>> {
        let roster = self.catalog.roster.borrow();
        roster.alive.iter().chain(&roster.dead).find(|member| member.id == node).cloned()
    }

    pub(super) fn name_of(&self, node: NodeId) -> String {
        match node == self.me.id {
            true => self.me.name.clone(),
            false => self.member(node).map_or_else(|| "(gone)".into(), |member| member.name.clone()),
        }
    }

    pub(super) fn envelope_of_content(&self, to: NodeId) -> Envelope {
        Envelope { to, catalog: self.catalog.position_of_content() }
    }

    pub(super) async fn on_peer<T, F>(&self, node: NodeId, call: impl FnOnce(ReplicasClient<Calls>) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let member = self.member(node).ok_or_else(|| Error::new(Reason::Unavailable, "its node has left"))?;
        let client = ReplicasClient::new(self.channels_to(&member.address).tables)
            .max_decoding_message_size(weirgate_api::limits::RESPONSE_BYTES);
        let answer = self.unless_silent(node, call(client)).await?;
        answer.map(Response::into_inner).map_err(|status| match peers::explain(&member.address, status) {
            // Another node may have the store, and this one's own catalog says whether there is such a table.
            error if error.is_transient() || matches!(error.reason(), Reason::NoStore | Reason::NoSuchTable) => {
                Error::new(Reason::Unavailable, format!("node {}: {error}", member.name))
            }
            error => error,
        })
    }

    pub(super) async fn next_from<T>(&self, node: NodeId, messages: &mut Streaming<T>) -> Result<Option<T>> {
        Ok(self.unless_silent(node, messages.message()).await??)
    }

    /// They end with an error when the node stops, so that no part can pass for the whole.
    pub(super) fn until_stopped<T: Send + 'static>(
        &self,
        all: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let (stopping, mut all) = (self.stopping.clone(), all.boxed());
        Box::pin(async_stream::try_stream! {
            while let Some(one) = stopping.run_until_cancelled(all.next()).await.ok_or_else(crate::stopping)? {
                yield one?;
            }
        })
    }

    async fn unless_silent<T>(&self, node: NodeId, call: impl Future<Output = T>) -> Result<T> {
        let (began, mut call) = (Instant::now(), std::pin::pin!(call));
        loop {
            let due = self.tables.gossip.heard.lock().heard_at(node).map_or(began, |time| time.max(began)) + SILENCE;
            if Instant::now() >= due {
                return Err(Error::new(Reason::Unavailable, format!("node {} does not answer", self.name_of(node))));
            }
            if let Ok(answer) = tokio::time::timeout_at(due.into(), &mut call).await {
                return Ok(answer);
            }
        }
    }
}

pub struct ReplicaService(pub Arc<Core>);

type Messages<T> = BoxStream<'static, Result<T, Status>>;

/// Takes a pin away when its call ends.
struct Release(Arc<Core>, u64);

impl Drop for Release {
    fn drop(&mut self) {
        let _freed_after_the_lock = self.0.tables.pins.lock().remove(&self.1);
    }
}

impl ReplicaService {
    async fn open(&self, slice: &Option<TableSlice>) -> Result<()> {
        let opening = self.0.open(slice.as_ref().and_then(|slice| slice.envelope));
        let behind = || Err(Error::new(Reason::Unavailable, "it cannot read the catalog"));
        tokio::time::timeout(CATALOG_WAIT, opening).await.unwrap_or_else(|_| behind())
    }

    fn send<T: Send + 'static>(&self, messages: impl Stream<Item = Result<T>> + Send + 'static) -> Answer<Messages<T>> {
        Ok(self.0.until_stopped(messages).map_err(Status::from).boxed().into())
    }
}

#[tonic::async_trait]
impl replicas_server::Replicas for ReplicaService {
    type ListenStream = Messages<ReplicaReports>;

    async fn listen(&self, request: Request<Envelope>) -> Answer<Self::ListenStream> {
        self.0.open(Some(Envelope { catalog: 0, ..request.into_inner() })).await?;
        self.send(self.0.clone().tidings().map(Ok))
    }

    type PinStream = Messages<ReadResult>;

    async fn pin(&self, request: Request<ReplicaRead>) -> Answer<Self::PinStream> {
        let visit = request.into_inner();
        self.open(&visit.slice).await?;
        let (served, pinned) = self.0.pin(&visit).await?;
        let release = Release(self.0.clone(), crate::cluster::secret_id());
        self.0.tables.pins.lock().insert(release.1, pinned);
        self.send(async_stream::stream! {
            let release = release;
            yield Ok(ReadResult { pin: release.1, ..served });
            tokio::time::sleep(Duration::from_micros(visit.keep)).await;
        })
    }

    type RunStream = Messages<FragmentBatch>;

    async fn run(&self, request: Request<Fragment>) -> Answer<Self::RunStream> {
        let Fragment { pin, plan } = request.into_inner();
        let pinned = self.0.tables.pins.lock().get(&pin).cloned();
        let pinned = pinned.ok_or_else(|| Error::new(Reason::Unavailable, "it no longer has the query's rows"))?;
        self.send(pinned.run(&plan)?.map_ok(|arrow| FragmentBatch { arrow }))
    }

    async fn lookup(&self, request: Request<ReplicaRead>) -> Answer<ReadResult> {
        let visit = request.into_inner();
        self.open(&visit.slice).await?;
        Ok(self.0.look_up(&visit).await?.into())
    }

    async fn run_errand(&self, request: Request<ReplicaCommand>) -> Answer<CommandResult> {
        let errand = request.into_inner();
        self.open(&errand.slice).await?;
        Ok(self.0.uninterrupted(|core| core.run_errand(errand)).await?.into())
    }

    type ListRejectsStream = Messages<ListRejectsResponse>;

    async fn list_rejects(&self, request: Request<ReplicaCommand>) -> Answer<Self::ListRejectsStream> {
        let errand = request.into_inner();
        self.open(&errand.slice).await?;
        self.send(self.0.rejects_here(&errand).await?)
    }
}
