//! What a node's shards share with one reader's call, which may have come through another node.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;
use weirgate_api::{self as api, Error, Reason, SeatResponse};
use weirgate_dispatch::{Credit, Link, Reply};
use weirgate_ids::GroupId;
use weirgate_peers::{Loan, Range};

use crate::catalog::GroupKey;

const MAX_CREDIT_RUNS: i64 = 1 << 20;
const MAX_CREDIT_BYTES: i64 = 64 << 20;
/// A reader gets no grants while this much waits to be sent to it, and is dropped at twice as much.
const MAX_UNSENT_BYTES: usize = 32 << 20;
const REPLY_OVERHEAD: usize = 256;

pub struct ReaderLink {
    pub id: Link,
    pub group: GroupKey,
    pub group_id: GroupId,
    state: Mutex<State>,
    /// Bounded by `unsent_bytes`.
    outgoing: mpsc::UnboundedSender<Outgoing>,
    /// Notified when a shard begins to wait for credit.
    pub wanted: Notify,
    closed: CancellationToken,
    closed_because: OnceLock<Error>,
}

pub enum Outgoing {
    Reply(u32, Reply),
    Response(SeatResponse),
    Range(Range),
}

impl Outgoing {
    pub fn size(&self) -> usize {
        REPLY_OVERHEAD
            + match self {
                Self::Reply(_, reply) => reply.size(),
                Self::Response(SeatResponse { message: Some(api::seat_response::Message::Grant(grant)), .. }) => {
                    grant.bytes as usize
                }
                Self::Response(_) | Self::Range(_) => 0,
            }
    }
}

/// Something that has had records for the reader, and found no credit.
#[derive(Clone)]
pub enum CreditWaiter {
    Shard(usize),
    Task(Arc<Notify>),
}

impl PartialEq for CreditWaiter {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Shard(one), Self::Shard(other)) => one == other,
            (Self::Task(one), Self::Task(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }
}

/// Credit stays here until there is something to grant, so none is parked where there is no work.
#[derive(Default)]
struct State {
    runs: i64,
    bytes: i64,
    run_length: u32,
    ranges: u32,
    range_length: u64,
    unsent_bytes: usize,
    waiting: Vec<CreditWaiter>,
}

impl State {
    fn available(&self) -> Option<Credit> {
        (self.runs > 0 && self.bytes > 0 && self.unsent_bytes < MAX_UNSENT_BYTES).then_some(Credit {
            runs: self.runs as u64,
            bytes: self.bytes as usize,
            run_length: self.run_length as usize,
            range_length: if self.ranges > 0 { self.range_length } else { 0 },
        })
    }

    /// In no fixed order, so that none is always first.
    fn waiters_to_wake(&mut self) -> Vec<CreditWaiter> {
        let mut waiters = self.available().map(|_| std::mem::take(&mut self.waiting)).unwrap_or_default();
        fastrand::shuffle(&mut waiters);
        waiters
    }
}

impl ReaderLink {
    pub fn new(id: Link, group: GroupKey, group_id: GroupId) -> (Self, mpsc::UnboundedReceiver<Outgoing>) {
        let ((outgoing, unsent), (state, wanted, closed, closed_because)) =
            (mpsc::unbounded_channel(), Default::default());
        (Self { id, group, group_id, state, outgoing, wanted, closed, closed_because }, unsent)
    }

    /// A length of 0 changes nothing. Gives those who should hear of it.
    pub fn add_credit(&self, Loan { credit, ranges, range_length }: Loan) -> Vec<CreditWaiter> {
        let (mut state, credit) = (self.state.lock(), credit.unwrap_or_default());
        state.runs = state.runs.saturating_add(credit.runs).clamp(-MAX_CREDIT_RUNS, MAX_CREDIT_RUNS);
        state.bytes = state.bytes.saturating_add(credit.bytes).clamp(-MAX_CREDIT_BYTES, MAX_CREDIT_BYTES);
        state.ranges = state.ranges.saturating_add(ranges);
        state.run_length = if credit.run_length > 0 { credit.run_length } else { state.run_length };
        state.range_length = if range_length > 0 { range_length } else { state.range_length };
        state.waiters_to_wake()
    }

    /// All the credit that is left, even a debt.
    pub fn take_all(&self) -> Loan {
        let mut state = self.state.lock();
        let credit = api::Credit {
            runs: std::mem::take(&mut state.runs),
            bytes: std::mem::take(&mut state.bytes),
            run_length: 0,
        };
        Loan { credit: Some(credit), ranges: std::mem::take(&mut state.ranges), range_length: 0 }
    }

    /// All the credit, for another node. If there is none, `waiter` is told when there is.
    pub fn lend(&self, waiter: Option<&CreditWaiter>) -> Option<Loan> {
        let mut state = self.state.lock();
        if state.available().is_none() {
            waiter.into_iter().for_each(|waiter| self.enlist(&mut state, waiter));
            return None;
        }
        let credit = api::Credit {
            runs: std::mem::take(&mut state.runs),
            bytes: std::mem::take(&mut state.bytes),
            run_length: state.run_length,
        };
        Some(Loan { credit: Some(credit), ranges: std::mem::take(&mut state.ranges), range_length: state.range_length })
    }

    fn enlist(&self, state: &mut State, waiter: &CreditWaiter) {
        if !state.waiting.contains(waiter) {
            state.waiting.push(waiter.clone());
            self.wanted.notify_one();
        }
    }

    pub fn is_wanted(&self) -> bool {
        !self.state.lock().waiting.is_empty()
    }

    /// If there is none, `shard` is told when there is.
    pub fn has_credit_or_wake(&self, shard: usize) -> bool {
        self.spend(&CreditWaiter::Shard(shard), |credit| Some(Credit { runs: 0, bytes: 0, range_length: 0, ..credit }))
    }

    /// Lets `grant` use the credit, which no one else can use meanwhile. False if it used none.
    pub fn spend(&self, waiter: &CreditWaiter, grant: impl FnOnce(Credit) -> Option<Credit>) -> bool {
        let mut state = self.state.lock();
        let credit = state.available().filter(|_| self.closed_because.get().is_none());
        let Some(used) = credit.and_then(grant) else {
            // It may have had only a range to give.
            if credit.is_none_or(|credit| credit.range_length == 0) {
                self.enlist(&mut state, waiter);
            }
            return false;
        };
        state.runs -= used.runs as i64;
        state.bytes -= used.bytes as i64;
        state.ranges -= u32::from(used.range_length > 0);
        true
    }

    pub fn send(&self, outgoing: Outgoing) {
        let mut state = self.state.lock();
        state.unsent_bytes += outgoing.size();
        if state.unsent_bytes > 2 * MAX_UNSENT_BYTES + MAX_CREDIT_BYTES as usize {
            self.close(Error::new(Reason::Interrupted, "the reader does not read what it is sent"));
        } else {
            let _ = self.outgoing.send(outgoing);
        }
    }

    /// Gives those who should hear that there is room again.
    pub fn sent(&self, bytes: usize) -> Vec<CreditWaiter> {
        let mut state = self.state.lock();
        let was_full = state.unsent_bytes >= MAX_UNSENT_BYTES;
        state.unsent_bytes -= bytes;
        if was_full { state.waiters_to_wake() } else { Vec::new() }
    }

    /// Ends the call with `error`.
    pub fn close(&self, error: Error) {
        self.closed_because.get_or_init(|| error);
        self.closed.cancel();
    }

    pub async fn closed(&self) -> Error {
        self.closed.cancelled().await;
        self.closed_because.get().cloned().unwrap_or_else(crate::error::interrupted)
    }
}
