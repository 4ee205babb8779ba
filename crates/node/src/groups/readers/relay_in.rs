//! The far end of a relay: a reader of another node, at this node's shards.
//!
//! The reader's credit stays with its own node, which lends it to this one for one round of grants at a time.

use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, TryStreamExt};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use weirgate_api::Error;
use weirgate_peers::{Loan, RelayRequest, RelayResponse};

use super::{Batch, Readers, Session};
use crate::error::Result;
use crate::peer_client::Messages;
use crate::shard::CreditWaiter;
use crate::tasks;

/// A loan is returned after this long at the latest, even if a shard is being claimed and has not looked at it.
const ROUND_TIMEOUT: Duration = Duration::from_millis(100);

/// This is what is left of a loan after a round of grants.
struct ReturnedLoan {
    left: Loan,
    was_used: bool,
}

impl Readers {
    /// Serves one relay from another node. Its first message says which reader it is for.
    pub async fn serve_relay(
        self: &Arc<Self>,
        mut requests: Messages<RelayRequest>,
    ) -> Result<impl Stream<Item = Result<RelayResponse>> + use<>> {
        let first = self.lifecycle.unless_stopping(requests.try_next()).await??.unwrap_or_default();
        self.cluster.open_envelope(first.envelope).await?;
        let join = first.join.ok_or_else(|| Error::invalid("a relay must begin with a join"))?;
        let (session, mut outgoing) = self.open(&join).await?;

        let (returns, mut returned_loans) = mpsc::channel(1);
        let hung_up = CancellationToken::new();
        let hang_up = hung_up.clone().drop_guard();
        let listen = session.clone().listen_to_relay(requests, returns, hung_up);
        let mut listening = tasks::spawn_for_call("listen to a relay", listen);
        Ok(async_stream::try_stream! {
            let _hang_up_when_dropped = hang_up;
            let link = &session.link;
            loop {
                // The grants that a loan paid for are sent before the loan is returned.
                let next = tokio::select! {
                    biased;
                    Some(first) = outgoing.recv() => {
                        let Batch { seats, ranges } = session.take_batch(first, &mut outgoing).await;
                        Ok(Some(RelayResponse { seats, ranges, ..RelayResponse::default() }))
                    }
                    Some(ReturnedLoan { left, was_used }) = returned_loans.recv() => {
                        let returned = Some(left);
                        let wants_credit = link.has_credit_waiters();
                        Ok(Some(RelayResponse { returned, was_used, wants_credit, ..RelayResponse::default() }))
                    }
                    () = link.credit_wanted.notified() => {
                        Ok(Some(RelayResponse { wants_credit: link.has_credit_waiters(), ..RelayResponse::default() }))
                    }
                    ended = &mut listening => ended.flatten().map(|()| None),
                };
                let Some(response) = next? else { break };
                yield response;
            }
        })
    }
}

impl Session {
    async fn listen_to_relay(
        self: Arc<Self>,
        mut requests: Messages<RelayRequest>,
        returns: mpsc::Sender<ReturnedLoan>,
        hung_up: CancellationToken,
    ) -> Result<()> {
        let pass_requests_on = async {
            while let Some(request) = requests.try_next().await? {
                if let Some(returned) = self.pass_relayed_request_on(request).await {
                    // This fails only once the call is ending.
                    let _ = returns.send(returned).await;
                }
            }
            Ok(())
        };
        self.while_attached(async { hung_up.run_until_cancelled(pass_requests_on).await.unwrap_or(Ok(())) }).await
    }

    /// Passes one message to the shards. If it has a loan, this waits for their grants and returns what is left of the
    /// loan.
    async fn pass_relayed_request_on(&self, request: RelayRequest) -> Option<ReturnedLoan> {
        let shards = &self.readers.shards;
        for report in request.reports {
            shards.send_range_report(&self.link, report).await;
        }
        let waiters = request.loan.map(|loan| self.link.add_credit(loan)).unwrap_or_default();
        let mut busy_shards = shards.send_seat_requests(&self.link, request.seats).await;
        for waiter in &waiters {
            if let CreditWaiter::Shard(shard) = waiter {
                busy_shards.push(*shard);
            }
        }
        shards.wake_for_credit(&self.link.group, waiters).await;

        let loan = request.loan?;
        let _ = timeout(ROUND_TIMEOUT, shards.wait_for_mailboxes(busy_shards)).await;
        let left = self.link.take_all_credit();
        let runs = |loan: Loan| loan.credit.unwrap_or_default().runs;
        Some(ReturnedLoan { left, was_used: runs(left) != runs(loan) || left.ranges != loan.ranges })
    }
}
