//! The far end of a relay: a reader of another node, at this node's shards. Credit is here for one round at a time.

use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use weirgate_api::Error;
use weirgate_peers::{Loan, RelayRequest, RelayResponse};

use super::Session;
use crate::shard::Taker;
use crate::{Core, Result};

/// A shard that is being claimed does not keep a loan for longer than this.
const ROUND_TIMEOUT: Duration = Duration::from_millis(100);

pub async fn serve_relay(
    core: Arc<Core>,
    mut messages: Streaming<RelayRequest>,
) -> Result<impl Stream<Item = Result<RelayResponse>>> {
    let first =
        core.stopping.run_until_cancelled(messages.message()).await.ok_or_else(crate::stopping)??.unwrap_or_default();
    core.open(first.envelope).await?;
    let (session, mut outgoing) =
        Session::open(core, &first.join.ok_or_else(|| Error::invalid("a relay must begin with a join"))?).await?;
    let ((returns, mut returned), hung_up, listener) = (mpsc::channel(1), CancellationToken::new(), session.clone());
    let hang_up = hung_up.clone().drop_guard();
    let mut listening = tokio::spawn(async move {
        let converse =
            async { hung_up.run_until_cancelled(listen(&listener, messages, returns)).await.unwrap_or(Ok(())) };
        listener.attached(converse).await
    });
    Ok(async_stream::try_stream! {
        let _when_the_call_is_dropped = hang_up;
        loop {
            let next = tokio::select! {
                biased;
                Some(first) = outgoing.recv() => {
                    let (seats, ranges) = session.gather(first, &mut outgoing).await;
                    Ok(Some(RelayResponse { seats, ranges, ..RelayResponse::default() }))
                }
                Some((loan, was_used)) = returned.recv() => {
                    Ok(Some(RelayResponse { returned: Some(loan), was_used, wants_credit: session.link.is_wanted(), ..RelayResponse::default() }))
                }
                () = session.link.wanted.notified() => Ok(Some(RelayResponse { wants_credit: session.link.is_wanted(), ..RelayResponse::default() })),
                ending = &mut listening => ending.unwrap_or_else(|_| Err(crate::error::interrupted())).map(|()| None),
            };
            let Some(message) = next? else { break };
            yield message;
        }
    })
}

async fn listen(
    session: &Session,
    mut messages: Streaming<RelayRequest>,
    returns: mpsc::Sender<(Loan, bool)>,
) -> Result<()> {
    let Session { core, link, .. } = session;
    while let Some(RelayRequest { loan, seats, reports, .. }) = messages.message().await? {
        for report in reports {
            core.shards.report(link, report).await;
        }
        let takers = loan.map(|loan| link.add_credit(loan)).unwrap_or_default();
        let mut told = core.shards.route(link, seats).await;
        told.extend(
            takers.iter().filter_map(|taker| if let Taker::Shard(shard) = taker { Some(*shard) } else { None }),
        );
        core.shards.offer_credit(&link.group, takers).await;
        if let Some(loan) = loan {
            let _ = tokio::time::timeout(ROUND_TIMEOUT, core.shards.catch_up(told)).await;
            let left = link.take_all();
            let was_used = (left.credit.unwrap_or_default().runs, left.ranges)
                != (loan.credit.unwrap_or_default().runs, loan.ranges);
            let _ = returns.send((left, was_used)).await;
        }
    }
    Ok(())
}
