//! A journal that every node follows, and that any may write: a writer claims it only when it has something to commit.

use std::sync::Arc;

use weirgate_ids::Epoch;
use weirgate_log::{Appending, Log, PartitionId};

use crate::entry::{JournalRecord, MAX_PAYLOAD};
use crate::replay::{CommitFilter, visit};
use crate::writer::SNAPSHOT_AFTER_BYTES;
use crate::{Error, FeatureLevel, Result};

/// Is shown what a shared journal holds, in order. After a trim it may be shown a snapshot next, which must replace all.
pub trait Observer: Sync {
    fn commit(&self, payload: &[u8]) -> Result<(), String>;
    fn note(&self, offset: u64, payload: &[u8]);
}

pub struct SharedJournal {
    log: Arc<dyn Log>,
    partition: PartitionId,
    /// `None` until the log's start is known.
    next: Option<u64>,
    filter: CommitFilter,
    /// The offset of the last commit that counted.
    last_commit: Option<u64>,
    own_epoch: Option<Epoch>,
    /// Of the last snapshot, and of all since.
    snapshot_bytes: u64,
    bytes: u64,
    is_in_snapshot: bool,
    /// How often a trim has overtaken it.
    restarts: u64,
    /// A commit that counted and could not be applied. Nothing after it would be right.
    failure: Option<Error>,
}

/// About what a record takes beyond its payload.
const RECORD_BYTES: u64 = 100;

impl SharedJournal {
    pub fn new(log: Arc<dyn Log>, partition: PartitionId) -> Self {
        let filter = CommitFilter::default();
        Self {
            log,
            partition,
            next: None,
            filter,
            last_commit: None,
            own_epoch: None,
            snapshot_bytes: 0,
            bytes: 0,
            is_in_snapshot: false,
            restarts: 0,
            failure: None,
        }
    }

    /// Appends a note. Notes are always written at the first level, so that they cannot raise the shared journal's.
    pub fn note(log: &dyn Log, partition: &PartitionId, payload: &[u8]) -> Appending {
        log.append(partition, vec![JournalRecord::Note(payload).to_chunk(FeatureLevel::FIRST)])
    }

    /// All before this has been shown.
    pub fn position(&self) -> u64 {
        self.next.unwrap_or(0)
    }

    /// The level that commits are written at, as far as the shared journal has been read.
    pub fn level(&self) -> FeatureLevel {
        self.filter.level
    }

    /// Raises the shared journal's level for good. Whoever does not know `level` can no longer read it.
    pub async fn raise(&mut self, level: FeatureLevel, observer: &impl Observer) -> Result<()> {
        let claim = self.log.append(&self.partition, vec![JournalRecord::Claim.to_chunk(level)]).await?;
        self.read_to(claim + 1, observer).await
    }

    pub fn last_commit(&self) -> Option<u64> {
        self.last_commit
    }

    pub fn wants_snapshot(&self) -> bool {
        self.bytes >= SNAPSHOT_AFTER_BYTES.max(3 * self.snapshot_bytes)
    }

    /// Safe to cancel.
    pub async fn read_to(&mut self, mut end: u64, observer: &impl Observer) -> Result<()> {
        let (log, partition) = (self.log.clone(), self.partition.clone());
        self.failure.clone().map_or(Ok(()), Err)?;
        loop {
            let from = match self.next {
                Some(next) => next,
                // The snapshot at the start may end after `end`.
                None => log.bounds(&partition).await.inspect(|bounds| end = end.max(bounds.end))?.start,
            };
            match visit(&*log, &partition, from..end, |offset, level, entry| {
                self.accept(offset, level, entry, observer)
            })
            .await
            {
                Err(Error::Log(weirgate_log::Error::Trimmed { .. })) => {
                    (self.next, self.filter, self.restarts) = (None, CommitFilter::default(), self.restarts + 1)
                }
                result => return result.map(|_| self.next = Some(from.max(end))),
            }
        }
    }

    fn accept(
        &mut self,
        offset: u64,
        level: FeatureLevel,
        entry: JournalRecord<'_>,
        observer: &impl Observer,
    ) -> Result<()> {
        match entry {
            JournalRecord::Claim => self.is_in_snapshot = false,
            JournalRecord::Note(payload) => observer.note(offset, payload),
            JournalRecord::Commit { starts_snapshot, .. } => self.is_in_snapshot |= starts_snapshot,
        }
        self.bytes += RECORD_BYTES;
        let accepted = self.filter.accept(offset, level, entry, |payload| {
            (self.last_commit, self.bytes) = (Some(offset), self.bytes + payload.len() as u64);
            if std::mem::take(&mut self.is_in_snapshot) {
                (self.snapshot_bytes, self.bytes) = (payload.len() as u64, 0);
            }
            observer.commit(payload)
        });
        accepted.inspect_err(|error| self.failure = Some(error.clone()))?;
        self.next = Some(offset + 1);
        Ok(())
    }

    /// Commits on top of what has been shown, and gives the offset where that begins. [`Error::Fenced`] means that it
    /// did not count, because another writer came first: look again. A snapshot must be all of the state.
    pub async fn commit(&mut self, payload: &[u8], is_snapshot: bool, observer: &impl Observer) -> Result<u64> {
        let (seen, mut epoch) = (self.last_commit, self.own_epoch.take());
        if epoch.is_none() || epoch != self.filter.expected.map(|(epoch, _)| epoch) {
            let claim = self.log.append(&self.partition, vec![JournalRecord::Claim.to_chunk(self.level())]).await?;
            self.read_to(claim + 1, observer).await?;
            epoch = Some(Epoch(claim));
        }
        let expected = self.filter.expected.filter(|(now, _)| Some(*now) == epoch && self.last_commit == seen);
        let (epoch, first_sequence) = expected.ok_or(Error::Fenced)?;
        let (count, mut offsets) = (payload.len().div_ceil(MAX_PAYLOAD).max(1), Vec::new());
        for index in 0..count {
            let payload = &payload[index * MAX_PAYLOAD..payload.len().min((index + 1) * MAX_PAYLOAD)];
            let (sequence, continues, starts_snapshot) =
                (first_sequence + index as u64, index + 1 < count, is_snapshot && index == 0);
            let part = JournalRecord::Commit { epoch, sequence, continues, starts_snapshot, payload };
            offsets.push(self.log.append(&self.partition, vec![part.to_chunk(self.level())]).await?);
        }
        let restarts = self.restarts;
        self.read_to(offsets[count - 1] + 1, observer).await?;
        match self.last_commit {
            Some(last) if last == offsets[count - 1] => {
                self.own_epoch = Some(epoch);
                Ok(offsets[0])
            }
            // A trim has passed it, so there is no telling.
            _ if self.restarts > restarts => Err(Error::Doubtful),
            _ => Err(Error::Fenced),
        }
    }
}
