//! A reader's call at the node that it is connected to.
//!
//! One task passes the reader's requests to the shards, here or through relays. The call's own stream sends the
//! responses, so a reader that is slow to take them does not hold up its verdicts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, TryStreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use weirgate_api::{Error, Join, ReadRequest, ReadResponse, Reason};
use weirgate_ids::NodeId;
use weirgate_peers::{Loan, RelayRequest};

use super::decode::GrantDecoder;
use super::ranges::{self, RangeQueue};
use super::relay_out::{self, Relays};
use super::{RELAY_QUEUE, Readers, Session, rerouted};
use crate::access::{Caller, Operation};
use crate::error::{Result, stream_replaced};
use crate::groups::found::FoundGroup;
use crate::groups::requests::HasSeat;
use crate::peer_client::Messages;
use crate::shard::each;
use crate::tasks;

/// Where other programs can delete a stream, a call checks this often that its stream is still the same.
const CHECK_STREAM_EVERY: Duration = Duration::from_secs(2);
const CHECK_SEATS_EVERY: Duration = Duration::from_millis(100);
/// A call that ends well waits this long for its last messages to reach the other nodes.
const LAST_MESSAGES_WAIT: Duration = Duration::from_secs(2);
/// A call whose records cannot be decoded for now ends after this long, so that its reader does not spin.
const PAUSE_FOR_REGISTRY: Duration = Duration::from_secs(1);

/// This is the reader's side of a call.
struct ReaderInput {
    join: Join,
    first: ReadRequest,
    rest: Messages<ReadRequest>,
    /// This is cancelled when the transport drops the call's responses.
    hung_up: CancellationToken,
}

impl Readers {
    /// Serves one `Groups.Read` call. Its first request says which group the reader joins.
    pub async fn read(
        self: &Arc<Self>,
        caller: &Caller,
        mut requests: Messages<ReadRequest>,
    ) -> Result<impl Stream<Item = Result<ReadResponse>> + use<>> {
        caller.check_operation(Operation::Read)?;
        let mut first = self.lifecycle.unless_stopping(requests.try_next()).await??.unwrap_or_default();
        let join =
            first.join.take().ok_or_else(|| Error::invalid("the first request of a Read call must have a join"))?;
        caller.check_stream(&join.stream)?;
        let mut decoder = GrantDecoder::new(&join, &self.log)?;
        // The nodes that the call is relayed to do no decoding.
        let join = Join { decoding: None, ..join };
        let (session, mut outgoing) = self.open(&join).await?;

        let (to_fetch, range_queue) = mpsc::unbounded_channel();
        let hung_up = CancellationToken::new();
        let hang_up = hung_up.clone().drop_guard();
        let input = ReaderInput { join, first, rest: requests, hung_up };
        let mut listening = tasks::spawn_for_call("listen to a reader", session.clone().listen(input, range_queue));
        Ok(async_stream::try_stream! {
            let _hang_up_when_dropped = hang_up;
            // An empty response tells the reader that it has joined.
            yield ReadResponse { decodes: decoder.decodes_records(), ..ReadResponse::default() };
            loop {
                let next = tokio::select! {
                    Some(first) = outgoing.recv() => Ok(Some(first)),
                    ended = &mut listening => ended.flatten().map(|()| None),
                };
                let Some(first) = next? else { break };
                let batch = session.take_batch(first, &mut outgoing).await;
                for range in batch.ranges {
                    // This fails only once the call is ending.
                    let _ = to_fetch.send((range, Instant::now()));
                }
                if batch.seats.is_empty() {
                    continue;
                }
                let responses = decoder.apply(batch.seats).await;
                if let Err(error) = &responses {
                    // The call ends, so that the reader's verdicts are still confirmed on its later calls.
                    yield ReadResponse { waits_because: error.to_string(), ..ReadResponse::default() };
                    sleep(PAUSE_FOR_REGISTRY).await;
                }
                for seats in responses? {
                    yield ReadResponse { seats, ..ReadResponse::default() };
                }
            }
        })
    }
}

impl Session {
    async fn listen(self: Arc<Self>, input: ReaderInput, range_queue: RangeQueue) -> Result<()> {
        let ReaderInput { join, first, rest, hung_up } = input;
        let (relays, relay_tasks) = self.start_relays(&join);
        let work = async {
            tokio::select! {
                result = self.pass_requests_on(first, rest, &relays) => result,
                error = ranges::fetch_all(&self, &relays, range_queue) => Err(error),
                error = self.wait_for_end_of_group() => Err(error),
                () = hung_up.cancelled() => Ok(()),
            }
        };
        let result = self.while_attached(work).await;
        // The reader's last verdicts, and its leaving, must have arrived by the time that its call ends.
        drop(relays);
        if result.is_ok() {
            let _ = timeout(LAST_MESSAGES_WAIT, relay_tasks.join_all()).await;
        }
        self.readers.watch_local_reader(self.link.id.reader);
        result
    }

    /// Starts a relay to each other node that owns shards.
    fn start_relays(self: &Arc<Self>, join: &Join) -> (Relays, JoinSet<()>) {
        let mut relays = Relays::new();
        let mut tasks = JoinSet::new();
        for assignment in self.roster.owners.iter().flatten() {
            let peer = &assignment.member;
            if peer.id() != self.readers.cluster.me.id() && !relays.contains_key(&peer.id()) {
                let (relay, queue) = mpsc::channel(RELAY_QUEUE);
                tasks.spawn(relay_out::run(self.clone(), peer.clone(), join.clone(), queue));
                relays.insert(peer.id(), relay);
            }
        }
        (relays, tasks)
    }

    async fn pass_requests_on(
        &self,
        first: ReadRequest,
        mut rest: Messages<ReadRequest>,
        relays: &Relays,
    ) -> Result<()> {
        self.pass_request_on(first, relays).await?;
        while let Some(request) = rest.try_next().await? {
            self.pass_request_on(request, relays).await?;
        }
        Ok(())
    }

    async fn pass_request_on(&self, request: ReadRequest, relays: &Relays) -> Result<()> {
        // The credit is added first, so that a shard which hears the verdicts can use it at once.
        let mut waiters = Vec::new();
        if request.credit.is_some() {
            waiters = self.link.add_credit(Loan { credit: request.credit, ..Loan::default() });
        }
        let mut for_this_node = Vec::new();
        let mut for_others = BTreeMap::<NodeId, RelayRequest>::new();
        for seat in request.seats {
            match self.other_owner_of(seat.partition) {
                None => for_this_node.push(seat),
                Some(node) => for_others.entry(node).or_default().seats.push(seat),
            }
        }
        for (node, message) in for_others {
            relays[&node].try_send(message).map_err(|_| rerouted())?;
        }
        self.readers.shards.send_seat_requests(&self.link, for_this_node).await;
        self.readers.shards.wake_for_credit(&self.link.group, waiters).await;
        Ok(())
    }

    /// Waits until the group or its stream has been deleted, and returns the error that says so.
    async fn wait_for_end_of_group(&self) -> Error {
        let FoundGroup { stream, key, def } = &self.found;
        let Readers { catalog, log, .. } = &*self.readers;
        let has_other_clients = log.capabilities.has_other_clients;
        let check_every = if has_other_clients { CHECK_STREAM_EVERY } else { Duration::MAX };
        let mut catalog_version = catalog.watch_version();
        while catalog.group(key).is_some_and(|now| now.id() == def.id()) {
            let _ = timeout(check_every, catalog_version.changed()).await;
            match log.stream(&stream.name).await {
                Ok(now) if now.id != stream.id => return stream_replaced(&stream.name, &key.name),
                Err(error) if error.reason() == Reason::NoSuchStream && has_other_clients => {
                    let name = &stream.name;
                    let message =
                        format!("stream {name} was deleted; if it is made again, go on with `weirgate group seek`");
                    return Error::new(Reason::NoSuchStream, message);
                }
                _ => {}
            }
        }
        // The reader stays until it has left its seats. A group that is made again would otherwise wait for its lease.
        while self.has_any_seat().await {
            sleep(CHECK_SEATS_EVERY).await;
        }
        let message = format!("group {} of stream {} was deleted; start again to make it anew", key.name, stream.name);
        Error::new(Reason::NoSuchGroup, message)
    }

    async fn has_any_seat(&self) -> bool {
        let FoundGroup { stream, key, .. } = &self.found;
        let request = HasSeat(key.clone(), self.link.id.reader);
        let seats = self.readers.router.call(stream, request, each(0..stream.layout.partitions)).await;
        seats.is_ok_and(|seats| seats.contains(&true))
    }
}
