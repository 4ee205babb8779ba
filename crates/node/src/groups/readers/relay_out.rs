//! The near end of a relay. It takes a reader's messages to another node, and lends that node credit when it has work.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until};
use weirgate_api::Join;
use weirgate_ids::NodeId;
use weirgate_peers::{Loan, RelayRequest, RelayResponse};
use weirgate_tasks::Backoff;

use super::{RELAY_QUEUE, Session, rerouted};
use crate::error::Result;
use crate::members::Member;
use crate::peer_client::Messages;
use crate::shard::{CreditWaiter, Outgoing, ReaderLink};
use crate::tasks;

const CONNECT_AGAIN_AFTER: Duration = Duration::from_millis(250);
/// After a loan that was asked for and not used, the next one waits a moment, and twice as long each time.
const UNUSED_LOAN_BACKOFF: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(32));

/// These are the queues of a reader's relays, by the id of the node that each goes to.
pub type Relays = BTreeMap<NodeId, mpsc::Sender<RelayRequest>>;

/// This is a relay's call on the other node.
struct RelayCall {
    requests: mpsc::Sender<RelayRequest>,
    responses: Messages<RelayResponse>,
}

/// This decides when the other node gets the reader's credit. A loan is always of all the credit.
struct Lender {
    /// Whether the other node has asked for credit, and has not been given any since.
    is_wanted: bool,
    is_lent: bool,
    /// No loan is made before this time, unless it goes with the reader's own messages.
    not_before: Instant,
    backoff: Backoff,
    /// This is notified when the reader has credit again.
    has_credit: Arc<Notify>,
}

impl Lender {
    fn new() -> Self {
        Self {
            is_wanted: false,
            is_lent: false,
            not_before: Instant::now(),
            backoff: UNUSED_LOAN_BACKOFF,
            has_credit: Arc::default(),
        }
    }

    fn note_return(&mut self, was_used: bool) {
        self.is_lent = false;
        self.not_before = Instant::now();
        if was_used {
            self.backoff.reset();
        } else {
            self.not_before += self.backoff.next_pause();
        }
    }

    fn is_pausing(&self) -> bool {
        self.is_wanted && !self.is_lent && Instant::now() < self.not_before
    }

    /// Takes the reader's credit for a loan, if one is due.
    ///
    /// A loan always goes with verdicts, because an ack frees its key for the same reader first if that has credit.
    fn lend(&mut self, link: &ReaderLink, goes_with_verdicts: bool) -> Option<Loan> {
        let is_due = self.is_wanted && Instant::now() >= self.not_before;
        if self.is_lent || !(is_due || goes_with_verdicts) {
            return None;
        }
        let waiter = self.is_wanted.then(|| CreditWaiter::Task(self.has_credit.clone()));
        let loan = link.lend(waiter.as_ref())?;
        self.is_lent = true;
        self.is_wanted = false;
        Some(loan)
    }
}

/// Runs one relay until `queue` is closed. If the relay breaks, or comes back after it was down, it ends the reader's
/// call.
pub async fn run(session: Arc<Session>, peer: Arc<Member>, join: Join, queue: mpsc::Receiver<RelayRequest>) {
    let ended = tasks::catch_panic("relay a reader", relay(&session, &peer, &join, queue)).await;
    if let Err(error) = ended.flatten() {
        session.link.close(error);
    }
}

async fn relay(session: &Session, peer: &Member, join: &Join, mut queue: mpsc::Receiver<RelayRequest>) -> Result<()> {
    if let Ok(call) = connect(session, peer, join).await {
        return carry_messages(session, call, &mut queue).await;
    }
    // The node may be dead, and not yet known to be. The reader goes on with the other nodes' shards meanwhile.
    let is_back = async {
        sleep(CONNECT_AGAIN_AFTER).await;
        while connect(session, peer, join).await.is_err() {
            sleep(CONNECT_AGAIN_AFTER).await;
        }
    };
    let drop_all_messages = async { while queue.recv().await.is_some() {} };
    tokio::select! {
        () = is_back => Err(rerouted()),
        () = drop_all_messages => Ok(()),
    }
}

async fn connect(session: &Session, peer: &Member, join: &Join) -> Result<RelayCall> {
    let cluster = &session.readers.cluster;
    let (requests, mut unsent) = mpsc::channel(RELAY_QUEUE);
    let first = RelayRequest {
        envelope: Some(cluster.envelope(peer.id())),
        join: Some(join.clone()),
        ..RelayRequest::default()
    };
    let rest = futures::stream::poll_fn(move |context| unsent.poll_recv(context));
    let responses = cluster.client_of(peer).relay(futures::stream::iter([first]).chain(rest)).await?;
    Ok(RelayCall { requests, responses })
}

async fn carry_messages(session: &Session, call: RelayCall, queue: &mut mpsc::Receiver<RelayRequest>) -> Result<()> {
    let RelayCall { requests, mut responses } = call;
    let mut lender = Lender::new();
    loop {
        let mut request = RelayRequest::default();
        tokio::select! {
            next = queue.recv() => match next {
                Some(next) => request = next,
                None => break,
            },
            response = responses.next() => match response {
                Some(Ok(response)) => handle_response(session, &mut lender, response).await,
                Some(Err(_)) | None => return Err(rerouted()),
            },
            () = lender.has_credit.notified() => {}
            () = sleep_until(lender.not_before), if lender.is_pausing() => {}
        }
        request.loan = lender.lend(&session.link, !request.seats.is_empty());
        if request != RelayRequest::default() {
            requests.try_send(request).map_err(|_| rerouted())?;
        }
    }
    // The other node ends the call once it has passed on all that was sent.
    drop(requests);
    while let Some(Ok(_)) = responses.next().await {}
    Ok(())
}

async fn handle_response(session: &Session, lender: &mut Lender, response: RelayResponse) {
    for seat in response.seats {
        session.link.send(Outgoing::Response(seat));
    }
    for range in response.ranges {
        session.link.send(Outgoing::Range(range));
    }
    lender.is_wanted |= response.wants_credit;
    if let Some(returned) = response.returned {
        lender.note_return(response.was_used);
        session.add_credit(returned).await;
        // Those who were woken get their turn before the credit is lent again.
        tokio::task::yield_now().await;
    }
}
