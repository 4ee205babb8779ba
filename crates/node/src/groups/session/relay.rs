//! The home end of a relay: takes a reader's messages to another node, and lends that node credit when it has work.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until};
use tonic::Streaming;
use weirgate_api::Join;
use weirgate_peers::{RelayRequest, RelayResponse};

use super::{RELAY_QUEUE, Session, rerouted};
use crate::Result;
use crate::cluster::Member;
use crate::shard::{Outgoing, Taker};

const CONNECT_AGAIN_AFTER: Duration = Duration::from_millis(250);
/// After a loan that was asked for and not used, the next waits a moment, and twice as long each time.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(32)];

type Call = (mpsc::Sender<RelayRequest>, Streaming<RelayResponse>);

async fn connect(session: &Session, peer: &Member, join: &Join) -> Result<Call> {
    let (outward, mut queue) = mpsc::channel(RELAY_QUEUE);
    let first =
        RelayRequest { envelope: session.core.envelope(peer.id), join: Some(join.clone()), ..RelayRequest::default() };
    let messages =
        futures::stream::iter([first]).chain(futures::stream::poll_fn(move |context| queue.poll_recv(context)));
    Ok((outward, session.core.peer(&peer.address).relay(messages).await?.into_inner()))
}

pub async fn run(session: Arc<Session>, peer: Arc<Member>, join: Join, mut queue: mpsc::Receiver<RelayRequest>) {
    if let Ok(call) = connect(&session, &peer, &join).await {
        if converse(&session, call, &mut queue).await.is_none() {
            session.link.close(rerouted());
        }
        return;
    }
    // The node may be dead, and not yet known to be. The reader goes on with the others' shards meanwhile.
    let mended = async {
        sleep(CONNECT_AGAIN_AFTER).await;
        while connect(&session, &peer, &join).await.is_err() {
            sleep(CONNECT_AGAIN_AFTER).await;
        }
    };
    tokio::select! {
        () = mended => session.link.close(rerouted()),
        () = async { while queue.recv().await.is_some() {} } => {}
    }
}

/// `None` if the relay broke.
async fn converse(
    session: &Session,
    (outward, mut homeward): Call,
    queue: &mut mpsc::Receiver<RelayRequest>,
) -> Option<()> {
    let (Session { core, link, .. }, has_credit) = (session, Arc::new(Notify::new()));
    let taker = Taker::Task(has_credit.clone());
    let (mut is_wanted, mut is_lent, mut lend_at, mut pause) = (false, false, Instant::now(), PAUSES[0]);
    loop {
        let mut message = RelayRequest::default();
        tokio::select! {
            next = queue.recv() => match next {
                Some(next) => message = next,
                None => break,
            },
            answer = homeward.message() => {
                let RelayResponse { seats, ranges, returned, was_used, wants_credit } = answer.ok()??;
                seats.into_iter().map(Outgoing::Response).chain(ranges.into_iter().map(Outgoing::Range)).for_each(|outgoing| link.send(outgoing));
                is_wanted |= wants_credit;
                if let Some(returned) = returned {
                    (lend_at, pause) = if was_used { (Instant::now(), PAUSES[0]) } else { (Instant::now() + pause, PAUSES[1].min(2 * pause)) };
                    is_lent = false;
                    core.shards.offer_credit(&link.group, link.add_credit(returned)).await;
                    // Those who were woken get their turn before it is lent again.
                    tokio::task::yield_now().await;
                }
            }
            () = has_credit.notified() => {}
            () = sleep_until(lend_at), if is_wanted && !is_lent && Instant::now() < lend_at => {}
        }
        // An ack frees its key for this reader first, if there is credit with it.
        let asks = is_wanted && Instant::now() >= lend_at;
        if !is_lent && (asks || !message.seats.is_empty()) {
            message.loan = link.lend(is_wanted.then_some(&taker));
            (is_lent, is_wanted) = (message.loan.is_some(), is_wanted && message.loan.is_none());
        }
        if message != RelayRequest::default() {
            outward.try_send(message).ok()?;
        }
    }
    drop(outward);
    while let Ok(Some(_)) = homeward.message().await {}
    Some(())
}
