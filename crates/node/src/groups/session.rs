//! One `Groups.Read` call: carries messages between a reader and the shards.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use weirgate_api::{Error, ReadRequest, ReadResponse, Reason};
use weirgate_dispatch::{Link, Reply};

use super::Found;
use crate::catalog::GroupKey;
use crate::shard::ReaderLink;
use crate::{Core, Result, local_readers};

const MAX_READERS: usize = 10_000;
/// Replies are joined into a response until it is this large.
const RESPONSE_BYTES: usize = 256 << 10;
const RESPONSE_REPLIES: usize = 1024;

/// The readers that are connected to this node.
#[derive(Default)]
pub struct Readers {
    calls: Mutex<HashMap<(u64, GroupKey), Call>>,
    connections: AtomicU64,
}

struct Call {
    link: Arc<ReaderLink>,
    /// Cancelled when its group is deleted.
    dismissed: CancellationToken,
}

impl Readers {
    pub fn count(&self, group: &GroupKey) -> u32 {
        self.calls.lock().keys().filter(|(_, key)| key == group).count() as u32
    }

    pub fn is_connected(&self, reader: u64) -> bool {
        self.calls.lock().keys().any(|(other, _)| *other == reader)
    }

    pub fn dismiss(&self, group: &GroupKey) {
        self.calls.lock().values().filter(|call| call.link.group == *group).for_each(|call| call.dismissed.cancel());
    }

    fn add(&self, link: &Arc<ReaderLink>) -> Result<CancellationToken> {
        let (mut calls, dismissed) = (self.calls.lock(), CancellationToken::new());
        if calls.len() >= MAX_READERS {
            return Err(Error::new(
                Reason::LimitReached,
                format!("the server already has {MAX_READERS} readers; use fewer, each with more workers"),
            ));
        }
        let call = Call { link: link.clone(), dismissed: dismissed.clone() };
        if let Some(earlier) = calls.insert((link.id.reader, link.group.clone()), call) {
            earlier.link.close(Error::new(Reason::Interrupted, "the reader has connected again"));
        }
        Ok(dismissed)
    }

    fn remove(&self, link: &ReaderLink) {
        let (mut calls, key) = (self.calls.lock(), (link.id.reader, link.group.clone()));
        if calls.get(&key).is_some_and(|call| call.link.id == link.id) {
            calls.remove(&key);
        }
    }
}

pub async fn start(
    core: Arc<Core>,
    mut requests: Streaming<ReadRequest>,
) -> Result<impl Stream<Item = Result<ReadResponse>>> {
    let mut first =
        core.stopping.run_until_cancelled(requests.message()).await.ok_or_else(crate::stopping)??.unwrap_or_default();
    let join = first.join.take().ok_or_else(|| Error::invalid("the first request of a Read call must have a join"))?;
    let found = core.find_group(&join.stream, &join.group).await?;
    let id = Link { reader: join.reader, connection: core.readers.connections.fetch_add(1, Relaxed) };
    let (link, mut replies) = ReaderLink::new(id, found.key.clone(), found.def.id);
    let session = Arc::new(Session { link: Arc::new(link), core, found });
    let dismissed = session.core.readers.add(&session.link)?;
    let (listening, hung_up) = (session.clone(), CancellationToken::new());
    let mut listening = tokio::spawn(listening.listen(first, requests, dismissed, hung_up.clone()));
    let hang_up = hung_up.drop_guard();
    Ok(async_stream::try_stream! {
        let _when_the_call_is_dropped = hang_up;
        yield ReadResponse::default();
        loop {
            let next = tokio::select! {
                Some(first) = replies.recv() => Ok(Some(first)),
                ending = &mut listening => ending.unwrap_or_else(|_| Err(crate::error::interrupted())).map(|()| None),
            };
            let Some(first) = next? else { break };
            yield session.respond(first, &mut replies).await;
        }
    })
}

struct Session {
    core: Arc<Core>,
    found: Found,
    link: Arc<ReaderLink>,
}

impl Session {
    async fn listen(
        self: Arc<Self>,
        first: ReadRequest,
        mut requests: Streaming<ReadRequest>,
        dismissed: CancellationToken,
        hung_up: CancellationToken,
    ) -> Result<()> {
        let Self { core, link, .. } = &*self;
        core.shards.attach(link).await;
        let relay = async {
            let mut next = Some(first);
            while let Some(request) = next {
                // Credit first, so that a shard which hears the verdicts can use it at once.
                let waiting = request.credit.map(|credit| link.add_credit(credit)).unwrap_or_default();
                core.shards.route(link, request.seats).await;
                core.shards.offer_credit(&link.group, waiting).await;
                next = requests.message().await?;
            }
            Ok(())
        };
        let result = tokio::select! {
            result = relay => result,
            error = link.closed() => Err(error),
            error = self.outlive_group(dismissed) => Err(error),
            () = hung_up.cancelled() => Ok(()),
            () = core.stopping.cancelled() => Err(crate::stopping()),
        };
        core.shards.detach(link).await;
        core.readers.remove(link);
        local_readers::watch(core, link.id.reader);
        result
    }

    /// A deleted group's reader stays until it has left its seats, or a group made again would wait for its lease.
    async fn outlive_group(&self, dismissed: CancellationToken) -> Error {
        let Found { stream, key, def } = &self.found;
        if self.core.catalog.group(key).is_some_and(|now| now.id == def.id) {
            dismissed.cancelled().await;
        }
        let reader = self.link.id.reader;
        let seats = || {
            self.core.shards.ask(
                key,
                (0..stream.layout.partitions).map(|index| (index, ())),
                move |dispatcher, _, _, ()| dispatcher.has_seat_of(reader),
            )
        };
        while seats().await.is_ok_and(|seats| seats.iter().any(|(_, has_seat)| *has_seat)) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Error::new(
            Reason::NoSuchGroup,
            format!("group {} of stream {} was deleted; start again to make it anew", key.name, stream.name),
        )
    }

    async fn respond(&self, first: (u32, Reply), replies: &mut UnboundedReceiver<(u32, Reply)>) -> ReadResponse {
        let (mut seats, mut bytes, mut next) = (Vec::new(), 0, Some(first));
        while let Some((partition, reply)) = next {
            bytes += reply.size();
            seats.push(reply.into_response(partition));
            next =
                (bytes < RESPONSE_BYTES && seats.len() < RESPONSE_REPLIES).then(|| replies.try_recv().ok()).flatten();
        }
        self.core.shards.offer_credit(&self.link.group, self.link.sent(seats.len(), bytes)).await;
        ReadResponse { seats }
    }
}
