//! A [`ReaderLink`] joins one reader's call to this node's shards. The call may have come through another node.
//!
//! Credit comes in from the call, and the shards spend it on grants. Their messages go back through a queue.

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
/// A reader gets no grants while this many bytes wait to be sent to it.
const MAX_UNSENT_BYTES: usize = 32 << 20;
/// A reader's call is ended once more than this waits to be sent to it. One grant can use all of the reader's credit,
/// so the limit leaves room for that.
const CLOSE_ABOVE_UNSENT_BYTES: usize = 2 * MAX_UNSENT_BYTES + MAX_CREDIT_BYTES as usize;
/// Each message is taken to need this much memory beyond its records.
const MESSAGE_OVERHEAD_BYTES: usize = 256;

/// The link holds one reader's credit, and queues the messages that shards have for that reader.
///
/// All the node's shards draw on the one balance, and only at the moment of a grant. So no credit lies idle in a shard
/// that has no work while another shard needs it.
pub struct ReaderLink {
    pub id: Link,
    pub group: GroupKey,
    pub group_id: GroupId,
    credit: Mutex<CreditState>,
    /// The channel itself has no bound, but [`CreditState::unsent_bytes`] limits what is put into it.
    outgoing: mpsc::UnboundedSender<Outgoing>,
    /// This is notified whenever a new [`CreditWaiter`] begins to wait.
    pub credit_wanted: Notify,
    closed: CancellationToken,
    closed_because: OnceLock<Error>,
}

/// This is a message that waits to be sent towards the reader.
pub enum Outgoing {
    /// A dispatcher on this node has a reply for the reader.
    Reply { partition: u32, reply: Reply },
    /// A response is in the API's form already, because it came from another node or was made from a range.
    Response(SeatResponse),
    /// The reader has been granted offsets that have not been read. The reader's own node fetches their records.
    Range(Range),
}

impl Outgoing {
    /// Estimates how many bytes of memory the message takes.
    pub fn size(&self) -> usize {
        let content_bytes = match self {
            Self::Reply { reply, .. } => reply.size(),
            Self::Response(SeatResponse { message: Some(api::seat_response::Message::Grant(grant)), .. }) => {
                grant.bytes as usize
            }
            Self::Response(_) | Self::Range(_) => 0,
        };
        MESSAGE_OVERHEAD_BYTES + content_bytes
    }
}

/// A waiter had records for the reader and found no credit. It is woken when there is credit again.
#[derive(Clone)]
pub enum CreditWaiter {
    /// This node's shard with this index waits, and is woken through its mailbox.
    Shard(usize),
    /// A relay or a fetcher of ranges waits, and is woken through this `Notify`.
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

/// This is how much the reader can still be granted, and who waits for it to have more.
#[derive(Default)]
struct CreditState {
    /// The reader can take this many more runs. The number can be negative, because a reader can take credit back.
    runs: i64,
    /// The reader can take this many more bytes. A grant can also overdraw this number, by one record.
    bytes: i64,
    /// A run may have at most this many records.
    run_length: u32,
    /// The reader's node can take this many more ranges.
    ranges: u32,
    /// A range should have this many offsets.
    range_length: u64,
    /// The messages in the queue to the reader add up to this size.
    unsent_bytes: usize,
    waiters: Vec<CreditWaiter>,
}

impl CreditState {
    /// Returns the credit that a grant may use now. There is none while too much waits to be sent.
    fn available(&self) -> Option<Credit> {
        let has_credit = self.runs > 0 && self.bytes > 0;
        if !has_credit || self.unsent_bytes >= MAX_UNSENT_BYTES {
            return None;
        }
        Some(Credit {
            runs: self.runs as u64,
            bytes: self.bytes as usize,
            run_length: self.run_length as usize,
            range_length: if self.ranges > 0 { self.range_length } else { 0 },
        })
    }

    /// Takes all the waiters if credit is available. They are shuffled, so that the same one is not always first.
    fn take_waiters_to_wake(&mut self) -> Vec<CreditWaiter> {
        if self.available().is_none() {
            return Vec::new();
        }
        let mut waiters = std::mem::take(&mut self.waiters);
        fastrand::shuffle(&mut waiters);
        waiters
    }

    /// Moves all the runs, bytes and ranges into a loan that asks for these lengths.
    fn take_as_loan(&mut self, run_length: u32, range_length: u64) -> Loan {
        let runs = std::mem::take(&mut self.runs);
        let bytes = std::mem::take(&mut self.bytes);
        let ranges = std::mem::take(&mut self.ranges);
        Loan { credit: Some(api::Credit { runs, bytes, run_length }), ranges, range_length }
    }
}

impl ReaderLink {
    /// Makes a link that has no credit, and also returns the receiving end of its queue of messages.
    pub fn new(id: Link, group: GroupKey, group_id: GroupId) -> (Self, mpsc::UnboundedReceiver<Outgoing>) {
        let (outgoing, unsent) = mpsc::unbounded_channel();
        let link = Self {
            id,
            group,
            group_id,
            credit: Mutex::default(),
            outgoing,
            credit_wanted: Notify::new(),
            closed: CancellationToken::new(),
            closed_because: OnceLock::new(),
        };
        (link, unsent)
    }

    /// Adds to the reader's credit, and returns the waiters that the caller must now wake.
    ///
    /// The lengths of runs and of ranges are set, not added. A length of 0 leaves the present one as it is.
    pub fn add_credit(&self, Loan { credit, ranges, range_length }: Loan) -> Vec<CreditWaiter> {
        let added = credit.unwrap_or_default();
        let mut state = self.credit.lock();
        state.runs = state.runs.saturating_add(added.runs).clamp(-MAX_CREDIT_RUNS, MAX_CREDIT_RUNS);
        state.bytes = state.bytes.saturating_add(added.bytes).clamp(-MAX_CREDIT_BYTES, MAX_CREDIT_BYTES);
        state.ranges = state.ranges.saturating_add(ranges);
        if added.run_length > 0 {
            state.run_length = added.run_length;
        }
        if range_length > 0 {
            state.range_length = range_length;
        }
        state.take_waiters_to_wake()
    }

    /// Takes all that is left of a loan, even if that is negative, to return it to the reader's own node.
    ///
    /// Its lengths are 0, so that they do not replace any that the reader has set meanwhile.
    pub fn take_all_credit(&self) -> Loan {
        self.credit.lock().take_as_loan(0, 0)
    }

    /// Takes all the credit, to lend it to another node. If none is available, this returns `None`, and `waiter` is
    /// woken once there is some.
    pub fn lend(&self, waiter: Option<&CreditWaiter>) -> Option<Loan> {
        let mut state = self.credit.lock();
        if state.available().is_none() {
            if let Some(waiter) = waiter {
                self.add_waiter(&mut state, waiter);
            }
            return None;
        }
        let run_length = state.run_length;
        let range_length = state.range_length;
        Some(state.take_as_loan(run_length, range_length))
    }

    fn add_waiter(&self, state: &mut CreditState, waiter: &CreditWaiter) {
        if !state.waiters.contains(waiter) {
            state.waiters.push(waiter.clone());
            self.credit_wanted.notify_one();
        }
    }

    pub fn has_credit_waiters(&self) -> bool {
        !self.credit.lock().waiters.is_empty()
    }

    /// Returns true if the reader has credit. If it has none, `shard` is woken once it has some.
    pub fn has_credit_or_wake(&self, shard: usize) -> bool {
        let use_nothing = |credit: Credit| Some(Credit { runs: 0, bytes: 0, range_length: 0, ..credit });
        self.spend(&CreditWaiter::Shard(shard), use_nothing)
    }

    /// Offers the available credit to `grant`, and deducts the part that `grant` returns as used. The credit stays
    /// locked meanwhile, so no one else can spend it too.
    ///
    /// Returns false if there was no credit, or if `grant` returned `None`. If more credit could change that, `waiter`
    /// is woken when some is added.
    pub fn spend(&self, waiter: &CreditWaiter, grant: impl FnOnce(Credit) -> Option<Credit>) -> bool {
        let mut state = self.credit.lock();
        let is_closed = self.closed_because.get().is_some();
        let offered = if is_closed { None } else { state.available() };
        let Some(used) = offered.and_then(grant) else {
            // Perhaps `grant` had only a range to give, so it also waits if the credit allowed no range.
            if offered.is_none_or(|credit| credit.range_length == 0) {
                self.add_waiter(&mut state, waiter);
            }
            return false;
        };
        state.runs -= used.runs as i64;
        state.bytes -= used.bytes as i64;
        if used.range_length > 0 {
            state.ranges -= 1;
        }
        true
    }

    /// Queues a message for the reader, or ends the call if the reader has let far too much pile up.
    pub fn send(&self, outgoing: Outgoing) {
        let mut state = self.credit.lock();
        state.unsent_bytes += outgoing.size();
        if state.unsent_bytes > CLOSE_ABOVE_UNSENT_BYTES {
            self.close(Error::new(Reason::Interrupted, "the reader does not read what it is sent"));
        } else {
            // This fails only once the call has ended.
            let _ = self.outgoing.send(outgoing);
        }
    }

    /// Notes that messages of this total [size](Outgoing::size) have left the queue. If the queue was full and grants
    /// can now go on, it returns the waiters that the caller must wake.
    pub fn note_sent(&self, bytes: usize) -> Vec<CreditWaiter> {
        let mut state = self.credit.lock();
        let was_full = state.unsent_bytes >= MAX_UNSENT_BYTES;
        state.unsent_bytes -= bytes;
        if was_full { state.take_waiters_to_wake() } else { Vec::new() }
    }

    /// Ends the reader's call with `error`. If the link is closed twice, the first error stands.
    pub fn close(&self, error: Error) {
        self.closed_because.get_or_init(|| error);
        self.closed.cancel();
    }

    /// Waits until the link is closed, and returns the error that it was closed with.
    pub async fn closed(&self) -> Error {
        self.closed.cancelled().await;
        self.closed_because.get().cloned().unwrap_or_else(crate::error::interrupted)
    }
}
