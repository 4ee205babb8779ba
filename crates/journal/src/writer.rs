//! Writes a journal on behalf of the shard's owner: its claim, its commits and its snapshots.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::BoxFuture;
use weirgate_ids::{Epoch, Offset};
use weirgate_log::{Appending, Log, PartitionId};

use crate::record::{JournalRecord, MAX_PAYLOAD_BYTES, Sequence};
use crate::replay::{Replay, State, visit_records};
use crate::{Error, FeatureLevel, Result};

/// A journal smaller than this is not worth a snapshot.
const MIN_BYTES_FOR_SNAPSHOT: u64 = 256 << 10;
/// A journal gets a snapshot once it is this many times as large as the state that it holds.
const GROWTH_FOR_SNAPSHOT: u64 = 3;

/// Returns true if a journal has grown enough, beyond the size of its state, to be worth a snapshot.
pub fn is_snapshot_due(journal_bytes: u64, state_bytes: u64) -> bool {
    journal_bytes >= MIN_BYTES_FOR_SNAPSHOT.max(GROWTH_FOR_SNAPSHOT * state_bytes)
}

/// A journal that this node has claimed, and may write until another node claims it.
///
/// It has no task of its own. The owner sends commits with [`Self::commit`], and must keep awaiting [`Self::committed`]
/// to learn of their fate and to drive any trim.
pub struct Journal {
    log: Arc<dyn Log>,
    partition: PartitionId,
    epoch: Epoch,
    level: FeatureLevel,
    next_sequence: Sequence,
    /// The offset of the last record that is known to be committed, or of the claim if there is none yet.
    last_offset: Offset,
    /// The records that have been sent and are not yet known to be committed, oldest first.
    in_flight: VecDeque<CommitPart>,
    /// Resolves to the offset of the oldest record in flight, once that record is known to be committed.
    confirming: Option<BoxFuture<'static, Result<Offset>>>,
    /// The trim that follows a snapshot, while it is under way.
    trimming: Option<BoxFuture<'static, ()>>,
    snapshot: Option<Snapshot>,
    /// The size of the journal from the start of its last snapshot on.
    journal_bytes: u64,
    /// The current size of the part of the state that the owner keeps count of.
    known_state_bytes: u64,
    /// The size of the rest of the state, as measured by the last snapshot.
    other_state_bytes: u64,
    /// The first failure of a commit. No later commit can be trusted, so every later wait returns this.
    failure: Option<Error>,
}

/// One record of a commit. Most commits have only one.
struct CommitPart {
    sequence: Sequence,
    /// Whether another part of the same commit follows.
    continues: bool,
    /// The record's append. It moves into `confirming` when this part becomes the oldest.
    appending: Option<Appending>,
}

/// A snapshot that has begun, and whose last commit is not committed yet.
struct Snapshot {
    first_sequence: Sequence,
    /// The offset of the snapshot's first record, once that is committed. The journal will be trimmed to it.
    first_offset: Option<Offset>,
    /// The sequence number of the snapshot's last record, once that has been sent.
    last_sequence: Option<Sequence>,
}

impl Journal {
    /// Takes the shard from whoever had it, and returns the journal with the state that they left.
    ///
    /// The journal is written at `level`. If it has already reached a higher one, this fails with [`Error::Fenced`].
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
            confirming: None,
            trimming: None,
            snapshot: None,
            journal_bytes: replay.bytes,
            known_state_bytes: 0,
            other_state_bytes: 0,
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

    /// Sends a commit without waiting for earlier ones. Returns the number that [`Self::committed`] will report it by.
    ///
    /// A commit takes effect whole or not at all. A payload that is too large for one record is split, and replay
    /// applies it only on reaching its last part.
    pub fn commit(&mut self, mut payload: &[u8]) -> Sequence {
        while payload.len() > MAX_PAYLOAD_BYTES {
            let (part, rest) = payload.split_at(MAX_PAYLOAD_BYTES);
            let continues = true;
            self.send_part(part, continues);
            payload = rest;
        }
        let continues = false;
        self.send_part(payload, continues)
    }

    /// Starts to append one record of a commit, and returns its sequence number.
    fn send_part(&mut self, payload: &[u8], continues: bool) -> Sequence {
        let sequence = self.next_sequence;
        let starts_snapshot = self.snapshot.as_ref().is_some_and(|snapshot| snapshot.first_sequence == sequence);
        let record = JournalRecord::Commit { epoch: self.epoch, sequence, continues, starts_snapshot, payload };
        let chunk = record.to_chunk(self.level);
        self.journal_bytes += chunk.size() as u64;
        self.next_sequence += 1;
        let appending = self.log.append(&self.partition, vec![chunk]);
        self.in_flight.push_back(CommitPart { sequence, continues, appending: Some(appending) });
        sequence
    }

    /// Waits until the oldest commit in flight is committed, and returns its number. With no commit in flight, it waits
    /// for ever. This is cancel-safe.
    pub async fn committed(&mut self) -> Result<Sequence> {
        poll_fn(|context| self.poll_committed(context)).await
    }

    /// Waits until all commits are committed, and any trim has ended.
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
        if let Some(trimming) = &mut self.trimming
            && trimming.poll_unpin(context).is_ready()
        {
            self.trimming = None;
        }
        if let Some(failure) = &self.failure {
            return Poll::Ready(Err(failure.clone()));
        }
        // Each turn confirms one record, until the last part of a commit is reached.
        loop {
            let Some(part) = self.in_flight.front_mut() else { return Poll::Pending };
            let sequence = part.sequence;
            let continues = part.continues;
            if let Some(appending) = part.appending.take() {
                let log = self.log.clone();
                let confirming = confirm_append(log, self.partition.clone(), self.level, self.last_offset, appending);
                self.confirming = Some(confirming.boxed());
            }
            let Some(confirming) = &mut self.confirming else { return Poll::Pending };
            match ready!(confirming.poll_unpin(context)) {
                Ok(offset) => self.last_offset = offset,
                Err(error) => {
                    self.failure = Some(error.clone());
                    return Poll::Ready(Err(error));
                }
            }
            self.in_flight.pop_front();
            self.advance_snapshot(sequence);
            if !continues {
                return Poll::Ready(Ok(sequence));
            }
        }
    }

    /// Returns true if the journal has grown to a few times the size of its state, and no snapshot is under way.
    pub fn wants_snapshot(&self) -> bool {
        self.snapshot.is_none() && is_snapshot_due(self.journal_bytes, self.known_state_bytes + self.other_state_bytes)
    }

    /// Sets the current size of the part of the state that the owner keeps count of. The rest is measured only by
    /// snapshots. With this, the journal's size follows the state down as well as up.
    pub fn set_known_size(&mut self, bytes: u64) {
        self.known_state_bytes = bytes;
    }

    /// Begins a snapshot with the next commit.
    ///
    /// From then until [`Self::end_snapshot`], the owner must write each part of its state in full in some commit, as
    /// that part is at that commit. Ordinary commits may come between.
    pub fn begin_snapshot(&mut self) {
        self.snapshot = Some(Snapshot { first_sequence: self.next_sequence, first_offset: None, last_sequence: None });
        self.journal_bytes = 0;
    }

    /// Sends the snapshot's last commit, as [`Self::commit`] does. Once that is committed, all records before the
    /// snapshot's first commit are trimmed.
    pub fn end_snapshot(&mut self, payload: &[u8]) -> Sequence {
        let last_sequence = self.commit(payload);
        self.other_state_bytes = self.journal_bytes.saturating_sub(self.known_state_bytes);
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.last_sequence = Some(last_sequence);
        }
        last_sequence
    }

    /// Notes that the record `committed` is committed, at `last_offset`. If it ends a snapshot, this starts the trim.
    fn advance_snapshot(&mut self, committed: Sequence) {
        let Some(snapshot) = &mut self.snapshot else { return };
        if snapshot.first_sequence == committed {
            snapshot.first_offset = Some(self.last_offset);
        }
        if snapshot.last_sequence == Some(committed)
            && let Some(start) = snapshot.first_offset
        {
            self.snapshot = None;
            let log = self.log.clone();
            let partition = self.partition.clone();
            self.trimming = Some(Box::pin(async move {
                if let Err(error) = log.trim(&partition, start).await {
                    tracing::warn!("the journal keeps its old records until the next snapshot: {error}");
                }
            }));
        }
    }
}

/// Waits for a commit's record to be appended, checks that it is committed, and returns its offset.
///
/// The owner's previous record is at `last_offset`, and is committed. So this one is too, unless another node's claim
/// lies between the two. Usually nothing lies between them, and then nothing has to be read.
async fn confirm_append(
    log: Arc<dyn Log>,
    partition: PartitionId,
    own_level: FeatureLevel,
    last_offset: Offset,
    appending: Appending,
) -> Result<Offset> {
    let offset = appending.await?;
    if offset <= last_offset {
        return Err(Error::Doubtful);
    }
    // A claim of a lower level fences no one. It is from a node that will refuse the journal when it replays it.
    let check_is_no_claim = |_, level, record: JournalRecord<'_>| {
        if record == JournalRecord::Claim && level >= own_level { Err(Error::Fenced) } else { Ok(()) }
    };
    match visit_records(&*log, &partition, last_offset + 1..offset, check_is_no_claim).await {
        Ok(_) => Ok(offset),
        // The records between have been trimmed, so there is no telling whether one of them was a claim.
        Err(Error::Log(weirgate_log::Error::Trimmed { .. })) => Err(Error::Doubtful),
        Err(error) => Err(error),
    }
}
