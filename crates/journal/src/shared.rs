//! Reads and writes a journal that every node follows, and that any node may write.
//!
//! Such a journal has no lasting owner. A node claims it only when it has something to commit, and its commit takes
//! effect only if the node had seen all earlier ones. So a commit is a compare-and-swap on the whole state.

use std::sync::Arc;

use weirgate_ids::{Epoch, Offset};
use weirgate_log::{Appending, Log, PartitionId};

use crate::record::{JournalRecord, MAX_PAYLOAD_BYTES};
use crate::replay::{CommitFilter, CommitId, visit_records};
use crate::writer::is_snapshot_due;
use crate::{Error, FeatureLevel, Result};

/// Roughly what a record takes in the log beyond its payload.
const RECORD_OVERHEAD_BYTES: u64 = 100;

/// Receives the contents of a shared journal, in order.
///
/// If a trim overtakes the reading, the next commit that the observer receives is a snapshot. So applying a snapshot
/// must replace all the state that came before it.
pub trait Observer: Sync {
    /// Applies the payload of a commit that is committed. An error means that the journal is unreadable.
    fn commit(&self, payload: &[u8]) -> Result<(), String>;
    /// Takes a note, which is a message that is no part of the state.
    fn note(&self, offset: Offset, payload: &[u8]);
}

/// One node's position in a shared journal, through which it also writes.
pub struct SharedJournal {
    log: Arc<dyn Log>,
    partition: PartitionId,
    /// The offset to read next, or `None` if reading must begin at the log's start, which has to be asked for.
    next_offset: Option<Offset>,
    filter: CommitFilter,
    /// The offset of the last commit that was applied. For a commit of several records, it is that of the last.
    last_commit: Option<Offset>,
    /// The epoch of this node's last commit, if that succeeded. Until another node claims, no new claim is needed.
    own_epoch: Option<Epoch>,
    /// The size of the last snapshot's payload.
    snapshot_bytes: u64,
    /// The size of all that has been read since that snapshot.
    bytes_since_snapshot: u64,
    /// Whether the payload that is being read is a snapshot.
    is_in_snapshot: bool,
    /// How many times a trim has overtaken the reading, so that it had to begin again at the log's start.
    restarts: u64,
    /// Set if a record could not be accepted, such as a commit that could not be applied. No state that was built
    /// after that would be right, so every later read returns this.
    failure: Option<Error>,
}

impl SharedJournal {
    /// Returns a journal of which nothing has been read yet.
    pub fn new(log: Arc<dyn Log>, partition: PartitionId) -> Self {
        Self {
            log,
            partition,
            next_offset: None,
            filter: CommitFilter::default(),
            last_commit: None,
            own_epoch: None,
            snapshot_bytes: 0,
            bytes_since_snapshot: 0,
            is_in_snapshot: false,
            restarts: 0,
            failure: None,
        }
    }

    /// Appends a note, which needs no claim. Notes are always written at the first feature level, so that every release
    /// can read them.
    pub fn note(log: &dyn Log, partition: &PartitionId, payload: &[u8]) -> Appending {
        log.append(partition, vec![JournalRecord::Note(payload).to_chunk(FeatureLevel::FIRST)])
    }

    /// Returns the offset before which every record has been read.
    pub fn position(&self) -> Offset {
        self.next_offset.unwrap_or(0)
    }

    /// Returns the feature level that commits are written at, as far as the journal has been read.
    pub fn level(&self) -> FeatureLevel {
        self.filter.level
    }

    /// Raises the journal's feature level for good. A node that does not know `level` can no longer read the journal.
    pub async fn raise(&mut self, level: FeatureLevel, observer: &impl Observer) -> Result<()> {
        self.claim(level, observer).await?;
        Ok(())
    }

    /// Returns the offset of the last commit that was applied, or `None` if none has been.
    pub fn last_commit(&self) -> Option<Offset> {
        self.last_commit
    }

    /// Returns true if the journal has grown to a few times the size of its last snapshot.
    pub fn wants_snapshot(&self) -> bool {
        is_snapshot_due(self.bytes_since_snapshot, self.snapshot_bytes)
    }

    /// Reads at least all records before `end`, and passes their contents to `observer`. This is cancel-safe.
    pub async fn read_to(&mut self, mut end: Offset, observer: &impl Observer) -> Result<()> {
        let log = self.log.clone();
        let partition = self.partition.clone();
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        loop {
            let from = match self.next_offset {
                Some(next_offset) => next_offset,
                None => {
                    let bounds = log.bounds(&partition).await?;
                    // The snapshot at the log's start may end after `end`, and half of it would be of no use.
                    end = end.max(bounds.end);
                    bounds.start
                }
            };
            let accept = |offset, level, record: JournalRecord<'_>| self.accept(offset, level, record, observer);
            let result = visit_records(&*log, &partition, from..end, accept).await;
            match result {
                Ok(_) => {
                    self.next_offset = Some(from.max(end));
                    return Ok(());
                }
                Err(Error::Log(weirgate_log::Error::Trimmed { .. })) => {
                    self.next_offset = None;
                    self.filter = CommitFilter::default();
                    self.restarts += 1;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Takes the journal's next record, and passes it to `observer` if it is a note or completes a commit.
    fn accept(
        &mut self,
        offset: Offset,
        level: FeatureLevel,
        record: JournalRecord<'_>,
        observer: &impl Observer,
    ) -> Result<()> {
        match record {
            JournalRecord::Claim => self.is_in_snapshot = false,
            JournalRecord::Note(payload) => observer.note(offset, payload),
            JournalRecord::Commit { starts_snapshot, .. } => self.is_in_snapshot |= starts_snapshot,
        }
        self.bytes_since_snapshot += RECORD_OVERHEAD_BYTES;
        let accepted = self.filter.accept(offset, level, record, |payload| {
            self.last_commit = Some(offset);
            if self.is_in_snapshot {
                self.is_in_snapshot = false;
                self.snapshot_bytes = payload.len() as u64;
                self.bytes_since_snapshot = 0;
            } else {
                self.bytes_since_snapshot += payload.len() as u64;
            }
            observer.commit(payload)
        });
        if let Err(error) = accepted {
            self.failure = Some(error.clone());
            return Err(error);
        }
        self.next_offset = Some(offset + 1);
        Ok(())
    }

    /// Commits a change to the state that `observer` has been shown, and returns the offset of the commit's first
    /// record. The change reaches `observer` as any other does. If `is_snapshot`, the payload must be the whole state.
    ///
    /// [`Error::Fenced`] means that the commit had no effect, because another writer came first. The caller should then
    /// look at the state again, and retry if the change still makes sense.
    pub async fn commit(&mut self, payload: &[u8], is_snapshot: bool, observer: &impl Observer) -> Result<Offset> {
        let last_seen = self.last_commit;
        let current_epoch = self.filter.expected.map(|expected| expected.epoch);
        let own_epoch = self.own_epoch.take();
        let epoch = match own_epoch {
            Some(epoch) if current_epoch == Some(epoch) => epoch,
            _ => self.claim(self.level(), observer).await?,
        };
        // Claiming reads on, and may find a later claim, or a commit that the caller had not seen.
        let first_id = match self.filter.expected {
            Some(expected) if expected.epoch == epoch && self.last_commit == last_seen => expected,
            _ => return Err(Error::Fenced),
        };
        let offsets = self.append_parts(first_id, payload, is_snapshot).await?;
        let first_offset = offsets[0];
        let last_offset = offsets[offsets.len() - 1];

        // Read the commit back, to learn whether it is committed.
        let restarts_before = self.restarts;
        self.read_to(last_offset + 1, observer).await?;
        if self.last_commit == Some(last_offset) {
            self.own_epoch = Some(epoch);
            Ok(first_offset)
        } else if self.restarts > restarts_before {
            // A trim has overtaken the reading, so there is no telling.
            Err(Error::Doubtful)
        } else {
            Err(Error::Fenced)
        }
    }

    /// Appends a claim at `level`, reads the journal through that claim, and returns the claim's epoch.
    async fn claim(&mut self, level: FeatureLevel, observer: &impl Observer) -> Result<Epoch> {
        let claim = self.log.append(&self.partition, vec![JournalRecord::Claim.to_chunk(level)]).await?;
        self.read_to(claim + 1, observer).await?;
        Ok(Epoch(claim))
    }

    /// Appends a payload as one or more commit records, one after another. Returns the offset of each.
    async fn append_parts(&self, first_id: CommitId, payload: &[u8], is_snapshot: bool) -> Result<Vec<Offset>> {
        let part_count = payload.len().div_ceil(MAX_PAYLOAD_BYTES).max(1);
        let mut offsets = Vec::new();
        for index in 0..part_count {
            let start = index * MAX_PAYLOAD_BYTES;
            let end = payload.len().min(start + MAX_PAYLOAD_BYTES);
            let part = JournalRecord::Commit {
                epoch: first_id.epoch,
                sequence: first_id.sequence + index as u64,
                continues: index + 1 < part_count,
                starts_snapshot: is_snapshot && index == 0,
                payload: &payload[start..end],
            };
            let offset = self.log.append(&self.partition, vec![part.to_chunk(self.level())]).await?;
            offsets.push(offset);
        }
        Ok(offsets)
    }
}
