//! The owner's side of a journal.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::BoxFuture;
use weirgate_ids::Epoch;
use weirgate_log::{Appending, Log, PartitionId};

use crate::entry::{JournalRecord, MAX_PAYLOAD};
use crate::replay::{Replay, State, visit};
use crate::{Error, FeatureLevel, Result};

/// A journal smaller than this is not worth a snapshot.
pub const SNAPSHOT_AFTER_BYTES: u64 = 256 << 10;

/// Names a commit within its epoch. Commits count in this order.
pub type Sequence = u64;

pub struct Journal {
    log: Arc<dyn Log>,
    partition: PartitionId,
    epoch: Epoch,
    level: FeatureLevel,
    next_sequence: Sequence,
    /// The offset of the last record known to count.
    last_offset: u64,
    in_flight: VecDeque<Part>,
    /// Gives the offset of the oldest part in flight, once it is known to count.
    landing: Option<BoxFuture<'static, Result<u64>>>,
    trimming: Option<BoxFuture<'static, ()>>,
    snapshot: Option<Snapshot>,
    bytes: u64,
    /// The size of the state: the part that the owner keeps count of, and the rest as of the last snapshot.
    known_size: u64,
    other_size: u64,
    failure: Option<Error>,
}

struct Part {
    sequence: Sequence,
    continues: bool,
    appending: Option<Appending>,
}

struct Snapshot {
    first: Sequence,
    first_offset: Option<u64>,
    last: Option<Sequence>,
}

impl Journal {
    /// Takes the shard from whoever had it, and gives the state that they left. It writes at `level`, and is fenced
    /// if the journal has reached a higher one.
    pub async fn claim<S: State>(log: Arc<dyn Log>, partition: PartitionId, level: FeatureLevel) -> Result<(Self, S)> {
        let claim = log.append(&partition, vec![JournalRecord::Claim.to_chunk(level)]).await?;
        let replay = Replay::<S>::up_to(&*log, &partition, claim).await?;
        if replay.level > level {
            return Err(Error::Fenced);
        }
        let journal = Self {
            log,
            partition,
            epoch: Epoch(claim),
            level,
            next_sequence: 0,
            last_offset: claim,
            in_flight: VecDeque::new(),
            landing: None,
            trimming: None,
            snapshot: None,
            bytes: replay.bytes,
            known_size: 0,
            other_size: 0,
            failure: None,
        };
        Ok((journal, replay.state))
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn level(&self) -> FeatureLevel {
        self.level
    }

    /// Sends a commit without waiting for earlier ones. It takes effect whole or not at all:
    /// a payload too large for one record is split, and replay applies it with its last part.
    pub fn commit(&mut self, mut payload: &[u8]) -> Sequence {
        loop {
            let (part, rest) = payload.split_at(payload.len().min(MAX_PAYLOAD));
            let (sequence, continues) = (self.next_sequence, !rest.is_empty());
            let starts_snapshot = self.snapshot.as_ref().is_some_and(|snapshot| snapshot.first == sequence);
            let entry =
                JournalRecord::Commit { epoch: self.epoch, sequence, continues, starts_snapshot, payload: part };
            let chunk = entry.to_chunk(self.level);
            self.bytes += chunk.size() as u64;
            self.next_sequence += 1;
            let appending = Some(self.log.append(&self.partition, vec![chunk]));
            self.in_flight.push_back(Part { sequence, continues, appending });
            if !continues {
                return sequence;
            }
            payload = rest;
        }
    }

    /// Waits for the oldest commit in flight to count; for ever, if there is none. Safe to cancel.
    pub async fn committed(&mut self) -> Result<Sequence> {
        poll_fn(|context| self.poll_committed(context)).await
    }

    /// Waits until all commits have counted, and any trim has ended.
    pub async fn flush(&mut self) -> Result<()> {
        while !self.in_flight.is_empty() {
            self.committed().await?;
        }
        if let Some(trimming) = &mut self.trimming {
            trimming.await;
            self.trimming = None;
        }
        Ok(())
    }

    fn poll_committed(&mut self, context: &mut Context<'_>) -> Poll<Result<Sequence>> {
        if self.trimming.as_mut().is_some_and(|trimming| trimming.poll_unpin(context).is_ready()) {
            self.trimming = None;
        }
        loop {
            self.failure.clone().map_or(Ok(()), Err)?;
            let Some(part) = self.in_flight.front_mut() else { return Poll::Pending };
            let (sequence, continues) = (part.sequence, part.continues);
            if let Some(appending) = part.appending.take() {
                self.landing = Some(
                    land(self.log.clone(), self.partition.clone(), self.level, self.last_offset, appending).boxed(),
                );
            }
            let Some(landing) = &mut self.landing else { return Poll::Pending };
            self.last_offset =
                ready!(landing.poll_unpin(context)).inspect_err(|error| self.failure = Some(error.clone()))?;
            self.in_flight.pop_front();
            self.advance_snapshot(sequence);
            if !continues {
                return Poll::Ready(Ok(sequence));
            }
        }
    }

    /// True when the journal has grown to a few times the size of its state.
    pub fn wants_snapshot(&self) -> bool {
        self.snapshot.is_none() && self.bytes >= SNAPSHOT_AFTER_BYTES.max(3 * (self.known_size + self.other_size))
    }

    /// Says how large a part of the state is now, so that the journal follows it down as well as up.
    pub fn set_known_size(&mut self, bytes: u64) {
        self.known_size = bytes;
    }

    /// Until [`Self::end_snapshot`], the owner restates each part of its state in some commit,
    /// as of that commit. Ordinary commits may come between.
    pub fn begin_snapshot(&mut self) {
        self.snapshot = Some(Snapshot { first: self.next_sequence, first_offset: None, last: None });
        self.bytes = 0;
    }

    /// Sends the snapshot's last commit. All before its first is trimmed once this has counted.
    pub fn end_snapshot(&mut self, payload: &[u8]) -> Sequence {
        let last = self.commit(payload);
        self.other_size = self.bytes.saturating_sub(self.known_size);
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.last = Some(last);
        }
        last
    }

    fn advance_snapshot(&mut self, committed: Sequence) {
        let Some(snapshot) = &mut self.snapshot else { return };
        if snapshot.first == committed {
            snapshot.first_offset = Some(self.last_offset);
        }
        if let Some(start) = snapshot.first_offset.filter(|_| snapshot.last == Some(committed)) {
            self.snapshot = None;
            let (log, partition) = (self.log.clone(), self.partition.clone());
            self.trimming = Some(Box::pin(async move {
                if let Err(error) = log.trim(&partition, start).await {
                    tracing::warn!("the journal keeps its old records until the next snapshot: {error}");
                }
            }));
        }
    }
}

/// The commit before this one counted, at `last_offset`. So this one counts unless a claim came between.
/// A claim of a lower level is from a node that will refuse the journal, and fences no one.
async fn land(
    log: Arc<dyn Log>,
    partition: PartitionId,
    own_level: FeatureLevel,
    last_offset: u64,
    appending: Appending,
) -> Result<u64> {
    let offset = appending.await?;
    if offset <= last_offset {
        return Err(Error::Doubtful);
    }
    let no_claim = |_, level, entry: JournalRecord<'_>| {
        if entry == JournalRecord::Claim && level >= own_level { Err(Error::Fenced) } else { Ok(()) }
    };
    match visit(&*log, &partition, last_offset + 1..offset, no_claim).await {
        Err(Error::Log(weirgate_log::Error::Trimmed { .. })) => Err(Error::Doubtful),
        result => result.map(|_| offset),
    }
}
