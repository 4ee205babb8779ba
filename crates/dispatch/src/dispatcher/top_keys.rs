//! Finds the held, delayed and running keys that a partition's status lists.

use weirgate_api::{KeyState, KeyStatus, NO_KEY_ID};
use weirgate_ids::Offset;

use super::Dispatcher;
use super::status::Status;
use crate::offsets::Offsets;
use crate::state::Wait;
use crate::{KeyId, Millis, Redrive};

/// The candidates are cut down to the limit once there are this many more than twice the limit. So a million failed
/// records need neither much memory nor a full sort.
const SPARE_CANDIDATES: usize = 1000;

impl Dispatcher {
    /// Returns the first `limit` keys by [`Status::rank`], each with the dead letter of its record if that is redriven.
    /// `held` has the records that show as held.
    pub(super) fn top_keys(
        &self,
        now: Millis,
        partition: u32,
        limit: usize,
        held: &Offsets,
    ) -> Vec<(KeyStatus, Option<Redrive>)> {
        let waiting = self.state.failed_records.iter().filter_map(|(offset, failed)| {
            if held.contains(offset) {
                Some(self.key_status(partition, offset, failed.key, KeyState::Held))
            } else if failed.wait == Wait::Delayed && !failed.released {
                Some(self.key_status(partition, offset, failed.key, KeyState::Delayed))
            } else {
                None
            }
        });
        let running = self.work.keys.iter().filter(|(_, key)| key.is_running()).filter_map(|(id, key)| {
            // A held record that is being retried is listed once, as held.
            let offset = key.first().filter(|first| !held.contains(*first))?;
            Some(self.key_status(partition, offset, id, KeyState::Running))
        });

        let mut candidates = Vec::new();
        for key in waiting.chain(running) {
            candidates.push(key);
            if candidates.len() > 2 * limit + SPARE_CANDIDATES {
                candidates.select_nth_unstable_by_key(limit, Status::rank);
                candidates.truncate(limit);
            }
        }
        candidates.sort_unstable_by_key(Status::rank);
        let with_details = |key: KeyStatus| {
            let redrive = self.state.redrives.get(key.offset).cloned();
            (self.with_failure_details(now, key), redrive)
        };
        candidates.into_iter().take(limit).map(with_details).collect()
    }

    /// Returns as much of a key's status as ranking it needs. `offset` is that of the key's first record.
    fn key_status(&self, partition: u32, offset: Offset, id: KeyId, state: KeyState) -> KeyStatus {
        let waiting = if id == NO_KEY_ID { 0 } else { self.count_behind_first(id) };
        KeyStatus { partition, offset, state: state.into(), waiting, ..KeyStatus::default() }
    }

    /// Adds the attempts, the error and the time of the next retry to a key's status, if its record has failed.
    fn with_failure_details(&self, now: Millis, key: KeyStatus) -> KeyStatus {
        let Some(failed) = self.state.failed_records.get(key.offset) else { return key };
        let error = if failed.wait == Wait::DeadLetter
            && let Some(failure) = self.dead_letter_failure()
        {
            failure
        } else if self.work.waits.trimmed.contains(key.offset) {
            self.describe_loss(key.offset, &failed.error)
        } else {
            failed.error.to_string()
        };
        let retry_in_ms = if failed.released { None } else { failed.due_at().map(|due_at| due_at.saturating_sub(now)) };
        KeyStatus { attempt: failed.attempts, retry_in_ms, error, ..key }
    }
}
