//! The reader's side of one seat: its lease, its records, and verdicts until they are confirmed.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use weirgate_api::seat_request::Message;
use weirgate_api::{Claim, Confirm, Leave, Report, Verdicts};

use super::{Millis, RunOutcome};
use crate::record::{Batch, Permission};

/// Work stops a tenth of the lease early, and no more than this, to leave time to end it.
const LONGEST_MARGIN: Millis = 1000;
/// Beyond this many unconfirmed batches, verdicts are gathered until a confirmation comes.
const MAX_UNCONFIRMED: usize = 64;
/// A batch is closed at about this size, so that it fits in a message.
const BATCH_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The connection is new. The owner will send a recall, or an end once the seat has knocked.
    Away {
        has_knocked: bool,
    },
    Recalled,
    Present,
    Ended,
}

pub struct Seat {
    pub epoch: u64,
    pub state: State,
    pub permission: Arc<Permission>,
    /// Records that have no verdict.
    pub open: usize,
    /// Of all that it has been granted.
    pub highest_offset: u64,
    lease: Millis,
    last_sent_at: Millis,
    grants: BTreeMap<u64, Held>,
    /// Its sequence is that of the next batch.
    gathering: Verdicts,
    gathered_bytes: usize,
    /// The first `sent` of these have a time of first sending.
    unconfirmed: VecDeque<(Verdicts, Millis)>,
    sent: usize,
}

struct Held {
    batch: Arc<Batch>,
    /// For each record, the batch that holds its verdict, or 0.
    settled_in: Vec<u64>,
    open: usize,
    last_settled_in: u64,
}

impl Seat {
    pub fn new(now: Millis, state: State) -> Self {
        Self {
            epoch: 0,
            state,
            permission: Arc::default(),
            open: 0,
            highest_offset: 0,
            lease: 0,
            last_sent_at: now,
            grants: BTreeMap::new(),
            gathering: Verdicts { sequence: 1, ..Verdicts::default() },
            gathered_bytes: 0,
            unconfirmed: VecDeque::new(),
            sent: 0,
        }
    }

    pub fn recall(&mut self, epoch: u64, applied: u64) {
        (self.epoch, self.state) = (epoch, State::Recalled);
        if self.is_settled() {
            self.gathering.sequence = self.gathering.sequence.max(applied.saturating_add(1));
        }
    }

    pub fn hold(&mut self, batch: Arc<Batch>) {
        let open = batch.records.len();
        self.open += open;
        self.grants.insert(batch.number, Held { batch, settled_in: vec![0; open], open, last_settled_in: 0 });
    }

    pub fn settle(&mut self, batch: &Batch, range: Range<usize>, outcome: RunOutcome) {
        let Some(held) = self.grants.get_mut(&batch.number) else { return };
        held.settled_in[range.clone()].fill(self.gathering.sequence);
        held.last_settled_in = self.gathering.sequence;
        held.open -= range.len();
        self.open -= range.len();
        self.gathered_bytes += 8 * range.len();
        let mut offsets = batch.records.offsets(range);
        match outcome {
            RunOutcome::Acked => self.gathering.acks.extend(offsets),
            RunOutcome::Untried => self.gathering.untried.extend(offsets),
            RunOutcome::Lost => self.gathering.lost.extend(offsets.next()),
            RunOutcome::Failed(mut failure) => {
                failure.offset = offsets.next().unwrap_or_default();
                self.gathered_bytes += 16 + failure.error.len();
                self.gathering.failures.push(failure);
            }
        }
        if self.gathered_bytes >= BATCH_BYTES {
            self.close_batch();
        }
    }

    /// Says that `offset` is about to run alone, and gives the batch that must be confirmed first.
    pub fn announce(&mut self, offset: u64) -> u64 {
        self.gathering.starting = Some(offset);
        self.close_batch();
        self.gathering.sequence - 1
    }

    fn close_batch(&mut self) {
        let next = Verdicts { sequence: self.gathering.sequence + 1, ..Verdicts::default() };
        self.unconfirmed.push_back((std::mem::replace(&mut self.gathering, next), 0));
        self.gathered_bytes = 0;
    }

    pub fn is_confirmed(&self, sequence: u64) -> bool {
        self.unconfirmed.front().is_none_or(|(batch, _)| batch.sequence > sequence)
    }

    pub fn confirm(&mut self, confirm: &Confirm) {
        while self.sent > 0
            && let Some((batch, sent_at)) =
                self.unconfirmed.pop_front_if(|(batch, _)| batch.sequence <= confirm.sequence)
        {
            self.sent -= 1;
            if batch.sequence == confirm.sequence {
                self.lease = confirm.lease_ms;
                let usable = self.lease - (self.lease / 10).min(LONGEST_MARGIN);
                self.permission.deadline.fetch_max(sent_at.saturating_add(usable), Relaxed);
            }
        }
        self.grants.retain(|_, held| held.open > 0 || held.last_settled_in > confirm.sequence);
    }

    /// Nothing is held, and every verdict is confirmed.
    pub fn is_settled(&self) -> bool {
        self.grants.is_empty() && self.unconfirmed.is_empty()
    }

    /// The owner ends an idle seat well before this, and may have no way to say so.
    pub fn is_forgotten(&self, now: Millis) -> bool {
        self.grants.is_empty() && self.state != State::Recalled && now > self.last_sent_at + self.lease.max(60_000)
    }

    pub fn renewal_due_at(&self) -> Option<Millis> {
        let may_send = self.state == State::Present && self.sent < MAX_UNCONFIRMED;
        (may_send && self.open > 0).then_some(self.last_sent_at + (self.lease / 3).max(1))
    }

    /// The next message to send. After a `Leave` the seat is no more.
    pub fn poll_message(&mut self, now: Millis, is_closing: bool) -> Option<Message> {
        match self.state {
            State::Ended if self.open == 0 => Some(Message::Leave(Leave {})),
            State::Recalled | State::Present if is_closing && self.is_settled() => Some(Message::Leave(Leave {})),
            State::Ended | State::Away { has_knocked: true } => None,
            State::Away { has_knocked: false } => {
                self.state = State::Away { has_knocked: true };
                Some(Message::Verdicts(Verdicts::default()))
            }
            State::Recalled => Some(Message::Report(self.report(now))),
            State::Present if self.sent >= MAX_UNCONFIRMED => None,
            State::Present => {
                let has_news = self.gathered_bytes > 0 || self.renewal_due_at().is_some_and(|due| due <= now);
                if self.sent == self.unconfirmed.len() && has_news {
                    self.close_batch();
                }
                self.send_next(now).cloned().map(Message::Verdicts)
            }
        }
    }

    fn send_next(&mut self, now: Millis) -> Option<&Verdicts> {
        let (batch, sent_at) = self.unconfirmed.get_mut(self.sent)?;
        (*sent_at, self.last_sent_at) = (now, now);
        self.sent += 1;
        Some(batch)
    }

    fn report(&mut self, now: Millis) -> Report {
        self.state = State::Present;
        self.close_batch();
        while self.send_next(now).is_some() {}
        let claims = self.grants.values().flat_map(|Held { batch, settled_in, .. }| {
            let records = batch.records.offsets(0..settled_in.len()).zip(&batch.key_ids).zip(settled_in);
            records.map(|((offset, key_id), settled_in)| Claim { offset, key_id: *key_id, settled_in: *settled_in })
        });
        Report {
            epoch: self.epoch,
            claims: claims.filter(|claim| claim.settled_in == 0 || !self.is_confirmed(claim.settled_in)).collect(),
            batches: self.unconfirmed.iter().map(|(batch, _)| batch.clone()).collect(),
        }
    }
}
