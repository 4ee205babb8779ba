//! Reads a journal, and decides which commits count.

use std::ops::Range;

use weirgate_ids::Epoch;
use weirgate_log::{Log, PartitionId};

use crate::entry::JournalRecord;
use crate::{Error, FeatureLevel, Result};

const READ_BYTES: usize = 1 << 20;

/// What a shard's commits build.
///
/// Replay may begin at a snapshot. Commits between its parts can then speak of things that have not
/// been restated yet, so `apply` must accept those, and a restatement must replace what they left.
pub trait State: Default {
    fn apply(&mut self, payload: &[u8]) -> Result<(), String>;
}

pub struct Replay<S> {
    pub state: S,
    pub bytes: u64,
    pub level: FeatureLevel,
}

/// Goes through a journal from its start, and decides which commits count.
#[derive(Default)]
pub struct CommitFilter {
    has_begun: bool,
    /// The highest level of any claim or commit so far.
    pub level: FeatureLevel,
    /// The epoch and sequence number of the next commit that would count.
    pub expected: Option<(Epoch, u64)>,
    /// The start of a payload that spans commits. It takes effect only with its last part.
    unfinished: Vec<u8>,
}

impl<S: State> Replay<S> {
    /// The state just before the claim at offset `claim`.
    pub async fn up_to(log: &dyn Log, partition: &PartitionId, claim: u64) -> Result<Self> {
        loop {
            let start = log.bounds(partition).await?.start;
            if start > claim {
                return Err(Error::Fenced);
            }
            let (mut state, mut filter) = (S::default(), CommitFilter::default());
            let accept = |offset, level, entry: JournalRecord<'_>| {
                filter.accept(offset, level, entry, |payload| state.apply(payload))
            };
            match visit(log, partition, start..claim, accept).await {
                Err(Error::Log(weirgate_log::Error::Trimmed { .. })) => {}
                result => return result.map(|bytes| Self { state, bytes, level: filter.level }),
            }
        }
    }
}

impl CommitFilter {
    /// Calls `apply` with each whole payload that counts.
    pub fn accept(
        &mut self,
        offset: u64,
        level: FeatureLevel,
        entry: JournalRecord<'_>,
        apply: impl FnOnce(&[u8]) -> Result<(), String>,
    ) -> Result<()> {
        let starts_snapshot = matches!(entry, JournalRecord::Commit { starts_snapshot: true, .. });
        if !std::mem::replace(&mut self.has_begun, true) && offset > 0 && !starts_snapshot {
            let cause = "the records before it were removed, and it is not the start of a snapshot".into();
            return Err(Error::Unreadable { offset, cause });
        }
        if matches!(entry, JournalRecord::Note(_)) || level < self.level {
            return Ok(());
        }
        self.level = level;
        match entry {
            JournalRecord::Note(_) => {}
            JournalRecord::Claim => {
                self.expected = Some((Epoch(offset), 0));
                self.unfinished.clear();
            }
            JournalRecord::Commit { epoch, sequence, continues, payload, .. } => {
                if *self.expected.get_or_insert((epoch, sequence)) != (epoch, sequence) {
                    return Ok(());
                }
                self.expected = Some((epoch, sequence.wrapping_add(1)));
                self.unfinished.extend_from_slice(payload);
                if !continues {
                    apply(&self.unfinished).map_err(|cause| Error::Unreadable { offset, cause })?;
                    self.unfinished.clear();
                }
            }
        }
        Ok(())
    }
}

/// Shows `each` the entries at `offsets`, and gives the number of bytes read.
pub async fn visit(
    log: &dyn Log,
    partition: &PartitionId,
    mut offsets: Range<u64>,
    mut each: impl FnMut(u64, FeatureLevel, JournalRecord<'_>) -> Result<()>,
) -> Result<u64> {
    let mut bytes = 0;
    while !offsets.is_empty() {
        let mut fetch = log.read(partition, offsets.start, READ_BYTES).await?;
        if fetch.next == offsets.start {
            // A shared log may not have heard yet of what another node wrote.
            log.bounds(partition).await?;
            fetch = log.read(partition, offsets.start, READ_BYTES).await?;
        }
        if fetch.next == offsets.start {
            return Err(Error::Doubtful);
        }
        for record in fetch.records(offsets.start).take_while(|record| record.offset < offsets.end) {
            let (level, entry) = JournalRecord::decode(record)?;
            each(record.offset, level, entry)?;
        }
        bytes += fetch.chunks.iter().map(|chunk| chunk.size() as u64).sum::<u64>();
        offsets.start = fetch.next;
    }
    Ok(bytes)
}
