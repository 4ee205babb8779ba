//! One `Groups.Read` call: carries messages between a reader and the shards, on this node and on others.
//!
//! Whenever a shard moves, or the way to one breaks or mends, the call is ended. The reader then connects again at
//! once, and every owner recalls its seats, so nothing that was lost on the way matters.

mod away;
mod ranges;
mod relay;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use weirgate_api::{Error, Join, ReadRequest, ReadResponse, Reason, SeatResponse};
use weirgate_dispatch::Link;
use weirgate_peers::{Loan, Range, RelayRequest};

pub use self::away::serve_relay;
use super::Found;
use super::questions::HasSeat;
use crate::access::Caller;
use crate::catalog::GroupKey;
use crate::cluster::{Roster, each};
use crate::shard::{Outgoing, ReaderLink};
use crate::{Core, Result, local_readers};

const MAX_READERS: usize = 10_000;
/// Replies are joined into a response until it is this large.
const RESPONSE_BYTES: usize = 256 << 10;
/// On a shared log, how often it checks that its stream is still the same.
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// Messages that may wait for a node that is slow or dead.
const RELAY_QUEUE: usize = 1024;
const LAST_WORDS_WAIT: Duration = Duration::from_secs(2);

/// The readers that are connected to this node, or relayed to it.
#[derive(Default)]
pub struct Readers {
    calls: Mutex<HashMap<(u64, GroupKey), Arc<ReaderLink>>>,
    connections: AtomicU64,
}

impl Readers {
    pub fn is_connected(&self, reader: u64) -> bool {
        self.calls.lock().keys().any(|(other, _)| *other == reader)
    }

    fn add(&self, link: &Arc<ReaderLink>) -> Result<()> {
        let mut calls = self.calls.lock();
        if calls.len() >= MAX_READERS {
            let message = format!("the server already has {MAX_READERS} readers; use fewer, each with more workers");
            return Err(Error::new(Reason::LimitReached, message));
        }
        if let Some(earlier) = calls.insert((link.id.reader, link.group.clone()), link.clone()) {
            earlier.close(Error::new(Reason::Interrupted, "the reader has connected again"));
        }
        Ok(())
    }

    fn remove(&self, link: &ReaderLink) {
        let (mut calls, key) = (self.calls.lock(), (link.id.reader, link.group.clone()));
        if calls.get(&key).is_some_and(|call| call.id == link.id) {
            calls.remove(&key);
        }
    }
}

/// A reader's place at this node.
struct Session {
    core: Arc<Core>,
    found: Found,
    link: Arc<ReaderLink>,
    /// As it was when the call began.
    roster: Arc<Roster>,
}

/// The way to each other node that owns shards, by its id.
type Relays = BTreeMap<u64, mpsc::Sender<RelayRequest>>;

fn rerouted() -> Error {
    Error::new(Reason::Unavailable, "shards have moved between nodes")
}

pub async fn start(
    core: Arc<Core>,
    mut requests: Streaming<ReadRequest>,
    caller: Caller,
) -> Result<impl Stream<Item = Result<ReadResponse>>> {
    let mut first =
        core.stopping.run_until_cancelled(requests.message()).await.ok_or_else(crate::stopping)??.unwrap_or_default();
    let join = first.join.take().ok_or_else(|| Error::invalid("the first request of a Read call must have a join"))?;
    caller.check_stream(&join.stream)?;
    let (session, mut outgoing) = Session::open(core, &join).await?;
    let ((to_fetch, ranges), hung_up) = (mpsc::unbounded_channel(), CancellationToken::new());
    let mut listening = tokio::spawn(session.clone().listen(join, first, requests, ranges, hung_up.clone()));
    let hang_up = hung_up.drop_guard();
    Ok(async_stream::try_stream! {
        let _when_the_call_is_dropped = hang_up;
        yield ReadResponse::default();
        loop {
            let next = tokio::select! {
                Some(first) = outgoing.recv() => Ok(Some(first)),
                ending = &mut listening => ending.unwrap_or_else(|_| Err(crate::error::interrupted())).map(|()| None),
            };
            let Some(first) = next? else { break };
            let (seats, ranges) = session.gather(first, &mut outgoing).await;
            ranges.into_iter().for_each(|range| _ = to_fetch.send((range, tokio::time::Instant::now())));
            if !seats.is_empty() {
                yield ReadResponse { seats };
            }
        }
    })
}

impl Session {
    async fn open(core: Arc<Core>, join: &Join) -> Result<(Arc<Self>, UnboundedReceiver<Outgoing>)> {
        let found = core.unless_cut_off(Reason::Unavailable, core.find_group(&join.stream, &join.group)).await?;
        let id = Link { reader: join.reader, connection: core.readers.connections.fetch_add(1, Relaxed) };
        let (link, outgoing) = ReaderLink::new(id, found.key.clone(), found.def.id);
        let (link, roster) = (Arc::new(link), core.catalog.roster.borrow().clone());
        core.readers.add(&link)?;
        Ok((Arc::new(Self { core, found, link, roster }), outgoing))
    }

    /// Runs `converse` with the reader attached to this node's shards, until either must end.
    async fn attached(&self, converse: impl Future<Output = Result<()>>) -> Result<()> {
        let Self { core, link, .. } = self;
        core.shards.attach(link).await;
        let mut roster = core.catalog.roster.subscribe();
        let result = tokio::select! {
            result = converse => result,
            error = link.closed() => Err(error),
            _ = roster.wait_for(|now| now.owners != self.roster.owners) => Err(rerouted()),
            () = core.stopping.cancelled() => Err(crate::stopping()),
            error = core.cut_off() => Err(error),
        };
        core.shards.detach(link).await;
        core.readers.remove(link);
        result
    }

    async fn listen(
        self: Arc<Self>,
        join: Join,
        first: ReadRequest,
        mut requests: Streaming<ReadRequest>,
        ranges: ranges::ToFetch,
        hung_up: CancellationToken,
    ) -> Result<()> {
        let (Self { core, link, .. }, mut relays, mut relaying) = (&*self, Relays::new(), JoinSet::new());
        for peer in
            self.roster.owners.iter().flatten().map(|tenure| &tenure.member).filter(|peer| peer.id != core.me.id)
        {
            relays.entry(peer.id).or_insert_with(|| {
                let (relay, queue) = mpsc::channel(RELAY_QUEUE);
                relaying.spawn(relay::run(self.clone(), peer.clone(), join.clone(), queue));
                relay
            });
        }
        let pass_on = async {
            let mut next = Some(first);
            while let Some(request) = next {
                // Credit first, so that a shard which hears the verdicts can use it at once.
                let waiting =
                    request.credit.map(|credit| link.add_credit(Loan { credit: Some(credit), ..Loan::default() }));
                let (mut here, mut away) = (Vec::new(), BTreeMap::<_, RelayRequest>::new());
                for request in request.seats {
                    match self.other_owner_of(request.partition) {
                        None => here.push(request),
                        Some(node) => away.entry(node).or_default().seats.push(request),
                    }
                }
                away.into_iter()
                    .try_for_each(|(node, outward)| relays[&node].try_send(outward).map_err(|_| rerouted()))?;
                core.shards.route(link, here).await;
                core.shards.offer_credit(&link.group, waiting.unwrap_or_default()).await;
                next = requests.message().await?;
            }
            Ok(())
        };
        let converse = async {
            tokio::select! {
                result = pass_on => result,
                error = ranges::fetch_all(&self, &relays, ranges) => Err(error),
                error = self.outlive_group() => Err(error),
                () = hung_up.cancelled() => Ok(()),
            }
        };
        let result = self.attached(converse).await;
        // Its last verdicts, and its leaving, must have arrived when the call ends.
        drop(relays);
        let _ =
            tokio::time::timeout(if result.is_ok() { LAST_WORDS_WAIT } else { Duration::ZERO }, relaying.join_all())
                .await;
        local_readers::watch(core, link.id.reader);
        result
    }

    fn other_owner_of(&self, partition: u32) -> Option<u64> {
        let owner = self.roster.owner(self.core.shards.index_of(self.found.stream.id, partition))?;
        Some(owner.member.id).filter(|node| *node != self.core.me.id)
    }

    /// A deleted group's reader stays until it has left its seats, or a group made again would wait for its lease.
    async fn outlive_group(&self) -> Error {
        let (Found { stream, key, def }, core) = (&self.found, &self.core);
        let mut catalog = core.catalog.version.subscribe();
        while core.catalog.group(key).is_some_and(|now| now.id == def.id) {
            let _ = tokio::time::timeout(if core.is_shared() { CHECK_EVERY } else { Duration::MAX }, catalog.changed())
                .await;
            match core.stream(&stream.name).await {
                Ok(now) if now.id != stream.id => return crate::error::replaced(&stream.name, &key.name),
                Err(error) if error.reason() == Reason::NoSuchStream && core.is_shared() => {
                    let message = format!(
                        "stream {} was deleted; if it is made again, go on with `weirgate group seek`",
                        stream.name
                    );
                    return Error::new(Reason::NoSuchStream, message);
                }
                _ => {}
            }
        }
        let seats = || core.ask(stream, HasSeat(key.clone(), self.link.id.reader), each(0..stream.layout.partitions));
        while seats().await.is_ok_and(|seats| seats.contains(&true)) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Error::new(
            Reason::NoSuchGroup,
            format!("group {} of stream {} was deleted; start again to make it anew", key.name, stream.name),
        )
    }

    /// What fits in one message.
    async fn gather(&self, first: Outgoing, rest: &mut UnboundedReceiver<Outgoing>) -> (Vec<SeatResponse>, Vec<Range>) {
        let (mut seats, mut ranges, mut bytes, mut next) = (Vec::new(), Vec::new(), 0, Some(first));
        while let Some(outgoing) = next {
            bytes += outgoing.size();
            match outgoing {
                Outgoing::Reply(partition, reply) => seats.push(reply.into_response(partition)),
                Outgoing::Response(response) => seats.push(response),
                Outgoing::Range(range) => ranges.push(range),
            }
            next = (bytes < RESPONSE_BYTES).then(|| rest.try_recv().ok()).flatten();
        }
        self.core.shards.offer_credit(&self.link.group, self.link.sent(bytes)).await;
        (seats, ranges)
    }
}
