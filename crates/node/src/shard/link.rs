//! What the shards share with one reader's call.

use std::sync::OnceLock;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use weirgate_api::{self as api, Error, Reason};
use weirgate_dispatch::{Credit, Link, Reply};

use crate::catalog::GroupKey;

const MAX_CREDIT_RUNS: i64 = 1 << 20;
const MAX_CREDIT_BYTES: i64 = 64 << 20;
/// A reader gets no grants while this much waits to be sent to it, and is dropped at twice as much.
const MAX_UNSENT_BYTES: usize = 32 << 20;
const REPLY_OVERHEAD: usize = 256;

pub struct ReaderLink {
    pub id: Link,
    pub group: GroupKey,
    pub group_id: u64,
    state: Mutex<State>,
    /// Bounded by `unsent_bytes`.
    replies: mpsc::UnboundedSender<(u32, Reply)>,
    closed: CancellationToken,
    closed_because: OnceLock<Error>,
}

/// Credit stays here until a shard has something to grant, so none is parked where there is no work.
#[derive(Default)]
struct State {
    runs: i64,
    bytes: i64,
    run_length: usize,
    unsent_bytes: usize,
    /// Shards that had work and found no credit.
    waiting: Vec<usize>,
}

impl State {
    fn available(&self) -> Option<Credit> {
        let has_some = self.runs > 0 && self.bytes > 0 && self.unsent_bytes < MAX_UNSENT_BYTES;
        has_some.then_some(Credit { runs: self.runs as u64, bytes: self.bytes as usize, run_length: self.run_length })
    }

    /// In no fixed order, so that no shard is always first.
    fn shards_to_wake(&mut self) -> Vec<usize> {
        let mut shards = self.available().map(|_| std::mem::take(&mut self.waiting)).unwrap_or_default();
        fastrand::shuffle(&mut shards);
        shards
    }
}

impl ReaderLink {
    pub fn new(id: Link, group: GroupKey, group_id: u64) -> (Self, mpsc::UnboundedReceiver<(u32, Reply)>) {
        let (replies, unsent) = mpsc::unbounded_channel();
        let (closed, closed_because) = Default::default();
        (Self { id, group, group_id, state: Mutex::default(), replies, closed, closed_because }, unsent)
    }

    /// Gives the shards that should hear of it.
    pub fn add_credit(&self, credit: api::Credit) -> Vec<usize> {
        let mut state = self.state.lock();
        state.runs = state.runs.saturating_add(credit.runs).clamp(-MAX_CREDIT_RUNS, MAX_CREDIT_RUNS);
        state.bytes = state.bytes.saturating_add(credit.bytes).clamp(-MAX_CREDIT_BYTES, MAX_CREDIT_BYTES);
        state.run_length = credit.run_length as usize;
        state.shards_to_wake()
    }

    /// If there is none, `shard` is told when there is.
    pub(super) fn has_credit(&self, shard: usize) -> bool {
        self.spend(shard, |credit| Some(Credit { runs: 0, bytes: 0, ..credit }))
    }

    /// Lets `grant` use the credit, which no other shard can use meanwhile. False if it used none.
    pub(super) fn spend(&self, shard: usize, grant: impl FnOnce(Credit) -> Option<Credit>) -> bool {
        let mut state = self.state.lock();
        let Some(credit) = state.available().filter(|_| self.closed_because.get().is_none()) else {
            if !state.waiting.contains(&shard) {
                state.waiting.push(shard);
            }
            return false;
        };
        let Some(used) = grant(credit) else { return false };
        state.runs -= used.runs as i64;
        state.bytes -= used.bytes as i64;
        true
    }

    pub(super) fn send(&self, partition: u32, reply: Reply) {
        let mut state = self.state.lock();
        state.unsent_bytes += reply.size() + REPLY_OVERHEAD;
        if state.unsent_bytes > 2 * MAX_UNSENT_BYTES + MAX_CREDIT_BYTES as usize {
            self.close(Error::new(Reason::Interrupted, "the reader does not read what it is sent"));
        } else {
            let _ = self.replies.send((partition, reply));
        }
    }

    /// Gives the shards that should hear that there is room again.
    pub fn sent(&self, replies: usize, bytes: usize) -> Vec<usize> {
        let mut state = self.state.lock();
        state.unsent_bytes -= bytes + replies * REPLY_OVERHEAD;
        state.shards_to_wake()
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
