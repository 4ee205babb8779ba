//! Reads a partition's records from the log, and decodes them into the rows.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::SemaphorePermit;
use tokio::time::{sleep, timeout};
use weirgate_api::OnLoss;
use weirgate_ids::Offset;
use weirgate_log::{EndWatch, Error, Fetch, PartitionId, READ_BYTES};
use weirgate_record::Chunk;
use weirgate_replica::{ReadOutcome, TakeOutcome};
use weirgate_table::{Limits, Obstacle, Stop, TakeRules, blocking};

use super::handle::OldKeyWait;
use super::{PartitionHandle, Replica};
use crate::meter::Meter;

/// A read of at most this size is decoded on the spot, which is quicker than passing it to another thread.
const SMALL_READ_BYTES: usize = 32 << 10;
/// At most so many threads decode one partition at once.
const MAX_THREADS: usize = 8;
/// A partition waits only this long for a further read, because meanwhile it keeps its cores from the others.
const FURTHER_READ_WAIT: Duration = Duration::from_millis(100);
/// A record waits for a row of another partition only until the other partitions have stood still for this long.
const OLD_KEY_PATIENCE: Duration = Duration::from_secs(3);
/// It waits this long if one of them has records that it has yet to read.
const OLD_KEY_PATIENCE_IF_BEHIND: Duration = Duration::from_secs(30);
const LOOK_FOR_OLD_KEY_EVERY: Duration = Duration::from_millis(20);

/// Says which records that do not fit stop a partition, as [`weirgate_replica::Action::Take`] does.
#[derive(Clone, Copy)]
pub struct Strictness {
    pub stops_at_reject: bool,
    pub passed_until: Offset,
}

/// These are records that have been read, with a turn on a core for each thread that is to decode them.
pub struct Records<'a> {
    fetch: Fetch,
    turns: Vec<SemaphorePermit<'a>>,
}

fn size_of(fetch: &Fetch) -> usize {
    fetch.chunks.iter().map(Chunk::size).sum()
}

impl Replica {
    /// Has the log announce a partition's end, for as long as the watch is kept.
    pub(super) async fn watch_end(self: &Arc<Self>, partition: &PartitionHandle) -> Option<EndWatch> {
        let log = &self.context.log.engine;
        let index = partition.index;
        let source = self.loaded.stream_info().partition(index);
        let replica = Arc::downgrade(self);
        let on_end = move |end| {
            if let Some(replica) = replica.upgrade() {
                replica.handle_new_end(index, end);
            }
        };
        // If the stream is gone, the read says so.
        let watch = EndWatch::start(&**log, &source, on_end).ok();
        if !log.capabilities().is_remote
            && let Ok(bounds) = log.bounds(&source).await
        {
            partition.announced_end.lock().get_or_insert(bounds.end);
        }
        watch
    }

    fn handle_new_end(&self, index: u32, end: Offset) {
        self.proofs.lock().handle_end(index, end);
        let partition = &self.partitions()[index as usize];
        *partition.announced_end.lock() = Some(end);
        partition.note_readable();
    }

    /// Returns the records from an offset on, or else why there are none.
    pub(super) async fn read(&self, partition: &PartitionHandle, from: Offset) -> Result<Records<'_>, ReadOutcome> {
        let source = self.def().stream_info().partition(partition.index);
        if self.rows.newest(partition.index).is_none() {
            *partition.first_load_began_at.lock() = Some(Instant::now());
        }
        let fetch =
            self.context.log.cache.read_and_prefetch(&source, from, READ_BYTES).await.map_err(|error| match error {
                Error::Trimmed { start, .. } => ReadOutcome::Trimmed { start },
                Error::PastEnd { end, .. } => ReadOutcome::PastEnd { end },
                Error::NoSuchStream(_) => ReadOutcome::StreamDeleted,
                error => ReadOutcome::Failed(error.to_string()),
            })?;
        if fetch.next <= from {
            *partition.first_load_began_at.lock() = None;
            *partition.old_key_wait.lock() = None;
            return Err(ReadOutcome::AtEnd);
        }
        let mut records = Records { fetch, turns: Vec::new() };
        if size_of(&records.fetch) > SMALL_READ_BYTES {
            records.turns.extend(self.context.resources.decoding_turns.acquire().await);
            self.read_for_free_cores(&source, &mut records).await;
        }
        Ok(records)
    }

    /// Lets a backlog use the cores that other partitions leave free: for each, it adds a further read to decode.
    async fn read_for_free_cores<'a>(&'a self, source: &PartitionId, Records { fetch, turns }: &mut Records<'a>) {
        let cache = &self.context.log.cache;
        while size_of(fetch) > turns.len() * READ_BYTES / 2 && turns.len() < MAX_THREADS {
            let Ok(turn) = self.context.resources.decoding_turns.try_acquire() else { break };
            let Ok(Ok(further)) =
                timeout(FURTHER_READ_WAIT, cache.read_and_prefetch(source, fetch.next, READ_BYTES)).await
            else {
                break;
            };
            let added_bytes = fetch.join(&further).unwrap_or(0);
            if added_bytes == 0 {
                break;
            }
            turns.push(turn);
        }
        if turns.len() > 1 {
            cache.read_ahead(source, fetch.next, READ_BYTES, turns.len());
        }
    }

    /// Decodes records into the rows, whose position is `from`. If one needs a schema or other columns, it sees to
    /// that, and the record is then read again.
    pub(super) async fn take(
        self: &Arc<Self>,
        partition: &PartitionHandle,
        Records { fetch, turns }: Records<'_>,
        from: Offset,
        Strictness { stops_at_reject, passed_until }: Strictness,
    ) -> TakeOutcome {
        let index = partition.index;
        let settings = self.def().in_effect();
        let doubtful_gaps = self.gaps_that_may_hide_deletes(partition, from, &fetch);
        if !doubtful_gaps.is_empty() && settings.on_loss() == OnLoss::Stop {
            return TakeOutcome::MayHideDeletes;
        }

        let limits = Limits { records: settings.segment_rows(), bytes: settings.segment_bytes() };
        let may_wait = self.may_wait_for_old_key(partition);
        let rules = TakeRules { limits, threads: turns.len().max(1), stops_at_reject, passed_until, may_wait };
        let rows = self.rows.clone();
        let take = move || {
            let taken = rows.take(index, &fetch, rules);
            let position = rows.position(index).unwrap_or(from);
            for gap in doubtful_gaps.into_iter().filter(|gap| gap.end <= position) {
                rows.count_as_lost(index, gap);
            }
            taken.map(|stop| (position, stop, fetch))
        };
        let taken = if turns.is_empty() { take() } else { blocking(take).await };
        drop(turns);
        let (position, stop, fetch) = match taken {
            Ok(taken) => taken,
            Err(error) => return TakeOutcome::Failed(error.to_string()),
        };
        if position > from {
            // A later record's wait must not begin with the time that this one has used.
            *partition.old_key_wait.lock() = None;
        }
        self.note_pace(partition, position);
        self.seal_if_over_budget();

        let cleared = match stop {
            // The rows that came before the record are shown first.
            _ if position > from => Ok(()),
            None => Ok(()),
            Some(Stop::Rejected(reject)) => {
                let outcome = TakeOutcome::Rejected { offset: reject.offset, reason: reject.reason.clone() };
                *partition.last_reject.lock() = Some(reject);
                return outcome;
            }
            // These two futures are large, and are seldom needed.
            Some(Stop::Obstacle(Obstacle::NeedsSchema(id))) => {
                Box::pin(self.load_needed_schema(id, self.missing_schemas(fetch.records(position)))).await
            }
            Some(Stop::Obstacle(Obstacle::NeedsColumns(columns))) => Box::pin(self.evolve(&columns)).await,
            Some(Stop::WaitsForOldKey(positions)) => {
                self.wait_for_old_key(partition, positions).await;
                Ok(())
            }
        };
        cleared.map_or_else(|error| TakeOutcome::Failed(error.to_string()), |()| TakeOutcome::Moved)
    }

    /// Returns false once a partition has waited so long for an old key's row that the row is taken to be lost.
    fn may_wait_for_old_key(&self, partition: &PartitionHandle) -> bool {
        let Some(wait) = *partition.old_key_wait.lock() else { return true };
        let is_behind = |other: &PartitionHandle| {
            let end = *other.announced_end.lock();
            self.rows.position(other.index).is_none_or(|position| end.is_some_and(|end| position < end))
        };
        let is_any_behind = self.partitions().iter().any(|other| other.index != partition.index && is_behind(other));
        wait.unmoved_since.elapsed() < if is_any_behind { OLD_KEY_PATIENCE_IF_BEHIND } else { OLD_KEY_PATIENCE }
    }

    /// Gives the other partitions a moment to move. `positions` is the sum of where they are now.
    async fn wait_for_old_key(&self, partition: &PartitionHandle, positions: u64) {
        let have_moved = partition.old_key_wait.lock().is_none_or(|wait| wait.positions != positions);
        if have_moved {
            *partition.old_key_wait.lock() = Some(OldKeyWait { positions, unmoved_since: Instant::now() });
        }
        sleep(LOOK_FOR_OLD_KEY_EVERY).await;
    }

    /// Tells the partition's meter that it has reached `position`.
    pub(super) fn note_pace(&self, partition: &PartitionHandle, position: Offset) {
        let end = partition.announced_end.lock().unwrap_or(0).max(position);
        Meter::note(&mut partition.meter.lock(), self.context.resources.clock.now(), (position, end));
    }
}
