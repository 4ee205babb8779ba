//! Reads a journal, and decides which of its commits are committed.

use std::ops::Range;

use weirgate_ids::{Epoch, Offset};
use weirgate_log::{Log, PartitionId};

use crate::record::{JournalRecord, Sequence};
use crate::{Error, FeatureLevel, Result};

/// How much of the journal one read asks for.
const READ_BYTES: usize = 1 << 20;

/// The state that a shard's commits build.
pub trait State: Default {
    /// Applies the payload of one commit. An error means that the journal is unreadable.
    ///
    /// Replay may begin at a snapshot, which is spread over several commits with ordinary ones between them. So a
    /// commit can change something that the snapshot has not stated yet. This method must accept such a change, and the
    /// snapshot's statement of that thing must later replace whatever the change left.
    fn apply(&mut self, payload: &[u8]) -> Result<(), String>;
}

/// The result of replaying a journal.
pub struct Replay<S> {
    pub state: S,
    /// How much of the log was read.
    pub bytes: u64,
    /// The feature level that the journal had reached.
    pub level: FeatureLevel,
}

impl<S: State> Replay<S> {
    /// Builds the state as it was just before the claim at the offset `claim`.
    ///
    /// If another owner trims the journal meanwhile, the replay starts again. If that trim has removed the claim, a
    /// later owner has taken over, and this fails with [`Error::Fenced`].
    pub async fn up_to(log: &dyn Log, partition: &PartitionId, claim: Offset) -> Result<Self> {
        loop {
            let start = log.bounds(partition).await?.start;
            if start > claim {
                return Err(Error::Fenced);
            }
            let mut state = S::default();
            let mut filter = CommitFilter::default();
            let accept = |offset, level, record: JournalRecord<'_>| {
                filter.accept(offset, level, record, |payload| state.apply(payload))
            };
            match visit_records(log, partition, start..claim, accept).await {
                Ok(bytes) => return Ok(Self { state, bytes, level: filter.level }),
                Err(Error::Log(weirgate_log::Error::Trimmed { .. })) => {}
                Err(error) => return Err(error),
            }
        }
    }
}

/// Identifies one commit record of a journal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CommitId {
    pub epoch: Epoch,
    pub sequence: Sequence,
}

/// Applies the rule of fencing. It is shown a journal's records in order from the start, and picks out the commits that
/// are committed.
#[derive(Default)]
pub struct CommitFilter {
    has_seen_a_record: bool,
    /// The highest level of any claim or commit so far.
    pub level: FeatureLevel,
    /// The id that the next commit must have to be committed. It is `None` until the first claim or commit.
    pub expected: Option<CommitId>,
    /// The parts so far of a payload that is split over several commits. It takes effect only with its last part.
    partial_payload: Vec<u8>,
}

impl CommitFilter {
    /// Takes the journal's next record. If that completes a payload which is committed, this calls `apply` with it.
    ///
    /// Fails if `apply` does, or if the journal has been trimmed to a record that does not start a snapshot.
    pub fn accept(
        &mut self,
        offset: Offset,
        level: FeatureLevel,
        record: JournalRecord<'_>,
        apply: impl FnOnce(&[u8]) -> Result<(), String>,
    ) -> Result<()> {
        let is_first = !self.has_seen_a_record;
        self.has_seen_a_record = true;
        let starts_snapshot = matches!(record, JournalRecord::Commit { starts_snapshot: true, .. });
        if is_first && offset > 0 && !starts_snapshot {
            let cause = "the records before it were removed, and it is not the start of a snapshot".into();
            return Err(Error::Unreadable { offset, cause });
        }
        if level < self.level {
            return Ok(());
        }
        match record {
            JournalRecord::Note(_) => {}
            JournalRecord::Claim => {
                self.level = level;
                self.expected = Some(CommitId { epoch: Epoch(offset), sequence: 0 });
                self.partial_payload.clear();
            }
            JournalRecord::Commit { epoch, sequence, continues, payload, .. } => {
                self.level = level;
                // In a trimmed journal, the first commit has no claim before it. It starts a snapshot that was trimmed
                // to, so it is known to be committed.
                let is_expected = self.expected.is_none_or(|expected| expected == CommitId { epoch, sequence });
                if !is_expected {
                    return Ok(());
                }
                self.expected = Some(CommitId { epoch, sequence: sequence.wrapping_add(1) });
                self.partial_payload.extend_from_slice(payload);
                if !continues {
                    apply(&self.partial_payload).map_err(|cause| Error::Unreadable { offset, cause })?;
                    self.partial_payload.clear();
                }
            }
        }
        Ok(())
    }
}

/// Decodes the records at `offsets`, and calls `visit` with each in order. Returns the number of bytes that were read.
///
/// Fails with [`Error::Doubtful`] if the log ends before `offsets` does.
pub async fn visit_records(
    log: &dyn Log,
    partition: &PartitionId,
    mut offsets: Range<Offset>,
    mut visit: impl FnMut(Offset, FeatureLevel, JournalRecord<'_>) -> Result<()>,
) -> Result<u64> {
    let mut bytes = 0;
    while !offsets.is_empty() {
        let mut fetch = log.read(partition, offsets.start, READ_BYTES).await?;
        if fetch.next == offsets.start {
            // A shared log may not have heard yet of what another node wrote. Asking for the bounds makes it find out.
            log.bounds(partition).await?;
            fetch = log.read(partition, offsets.start, READ_BYTES).await?;
        }
        if fetch.next == offsets.start {
            return Err(Error::Doubtful);
        }
        for stored in fetch.records(offsets.start).take_while(|stored| stored.offset < offsets.end) {
            let (level, record) = JournalRecord::decode(stored)?;
            visit(stored.offset, level, record)?;
        }
        bytes += fetch.chunks.iter().map(|chunk| chunk.size() as u64).sum::<u64>();
        offsets.start = fetch.next;
    }
    Ok(bytes)
}
