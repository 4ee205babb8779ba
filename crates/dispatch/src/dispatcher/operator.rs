//! Carries out what an operator does to a group: create, delete, configure and seek it, and retry or skip its records.

use weirgate_api::{Order, Seek};
use weirgate_ids::{GroupId, Offset};
use weirgate_log::Bounds;

use super::Dispatcher;
use crate::keys::key_hash;
use crate::offsets::{self, Offsets};
use crate::seats::SeatPhase;
use crate::state::{FailedRecord, Wait};
use crate::{Millis, Settings};

/// Of the records that an operator retries, this many are released at once. The rest only become due, and are released
/// in batches as other retries are.
const RETRIED_AT_ONCE: u64 = 4;

/// Names the failed records that an operator's command applies to.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum Selection {
    /// The records of one key, which is given in the form in which the group compares keys. A dispatcher knows keys
    /// only under `order key`, and under other orders this selects all.
    Key(bytes::Bytes),
    Offsets(Vec<Offset>),
    All,
}

/// What an operator wants done with a failed record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Verb {
    /// Run the record again now.
    Retry,
    /// Make the record a dead letter.
    Skip,
    /// Finish the record with no dead letter.
    Drop,
}

/// The result of [`Dispatcher::intervene`].
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct Intervention {
    /// How many records were acted on.
    pub count: u64,
    /// The records to ask about again, because they are running or their dead letters are not written yet.
    pub pending: Vec<Offset>,
    /// Why a dead letter of a skipped record was refused or cannot be written, if that is so.
    pub failure: Option<String>,
}

impl Dispatcher {
    /// Starts the group `group_id` at `floor`, in place of any group that the dispatcher had.
    pub fn begin(&mut self, now: Millis, group_id: GroupId, floor: Offset, settings: Settings) {
        self.settings = settings;
        self.replace_group(now, Some(group_id), floor);
    }

    /// Deletes the group. The dispatcher must be kept until [`Self::may_be_dropped`], since readers may still run
    /// records.
    pub fn delete(&mut self, now: Millis) {
        if self.state.group_id().is_some() {
            self.replace_group(now, None, 0);
        }
    }

    fn replace_group(&mut self, now: Millis, group_id: Option<GroupId>, floor: Offset) {
        self.state.begin(group_id, self.settings.order, floor);
        self.last_error = None;
        self.restart(now);
    }

    /// Takes the group's current settings. A pause asks readers to give their records back. A change of order revokes
    /// all seats, and has every unfinished record read and run anew.
    pub fn handle_settings(&mut self, now: Millis, settings: Settings) {
        if settings.paused && !self.settings.paused {
            for id in self.seats.ids_where(|_| true) {
                self.ask_to_give_back(id);
            }
        }
        self.settings = settings;
        if settings.order != self.state.head.order() {
            self.state.restart_with_order(settings.order);
            self.restart(now);
        }
    }

    /// Moves the group to the offset `to`, and returns how many records that skips and how many it repeats. With
    /// `dry_run`, it only counts them.
    ///
    /// `to` must be within `bounds`, which the log must have returned just now. `partition` is only for the result.
    pub fn seek(&mut self, now: Millis, partition: u32, to: Offset, bounds: Bounds, dry_run: bool) -> Seek {
        let from = self.state.head.floor;
        let finished = &self.state.finished;
        let redriven = self.state.redrives.ids().filter(|offset| *offset < to).count() as u64;
        let skipped = to.saturating_sub(from) - finished.range_cardinality(..to) + redriven;
        let repeated = from.saturating_sub(to) + finished.range_cardinality(to..);
        if !dry_run {
            // The seek forgets which records were trimmed, so keep their number.
            self.state.head.lost = self.lost_count();
            // The known end otherwise only rises, but this log has gone backwards.
            if self.state.head.shrunk_to.is_some() {
                self.bounds = bounds;
            }
            self.state.seek(to);
            self.restart(now);
            self.handle_bounds(bounds);
        }
        Seek { partition, from, to, skipped, repeated }
    }

    /// Revokes every seat and derives the working state anew. Call it after the delivery state has been replaced.
    fn restart(&mut self, now: Millis) {
        for id in self.seats.ids_where(|seat| seat.phase != SeatPhase::Revoked) {
            self.revoke(id);
        }
        self.rebuild_working_state(now);
    }

    /// Returns the held and delayed records that `selection` names, in the order of their offsets.
    pub fn select(&self, selection: &Selection) -> Vec<Offset> {
        let is_selectable = |failed: &FailedRecord| failed.wait != Wait::DeadLetter;
        let selectable = self.state.failed_records.iter().filter(|(_, failed)| is_selectable(failed));
        let mut offsets: Vec<Offset> = match selection {
            Selection::Offsets(offsets) => offsets
                .iter()
                .copied()
                .filter(|offset| self.state.failed_records.get(*offset).is_some_and(is_selectable))
                .collect(),
            Selection::Key(key) if self.settings.order == Order::Key => {
                let id = key_hash(Some(key));
                selectable.filter(|(_, failed)| failed.key == id).map(|(offset, _)| offset).collect()
            }
            Selection::Key(_) | Selection::All => selectable.map(|(offset, _)| offset).collect(),
        };
        offsets.sort_unstable();
        offsets.dedup();
        offsets
    }

    /// Retries, skips or drops those of `offsets` that are held or delayed. The caller should call again with the
    /// result's `pending` offsets, until there are none.
    pub fn intervene(&mut self, verb: Verb, offsets: Vec<Offset>) -> Intervention {
        let mut count = 0;
        let mut pending = Vec::new();
        let mut refusal = None;
        for offset in self.select(&Selection::Offsets(offsets.clone())) {
            let Some(failed) = self.state.failed_records.get(offset).cloned() else { continue };
            if self.may_be_running(offset, &failed) {
                pending.push(offset);
                continue;
            }
            // If a record that was skipped is held again, the dead letter that the skip asked for was refused.
            let was_skipped = self.work.skipped.remove(offset);
            if was_skipped && verb == Verb::Skip {
                refusal = Some(format!("offset {offset} stays held, since {}", failed.error));
                continue;
            }
            count += 1;
            if self.is_trimmed(offset) {
                self.write_off_failed(offset);
                continue;
            }
            match verb {
                Verb::Retry => {
                    let is_released_at_once = count <= RETRIED_AT_ONCE;
                    self.retry_record(offset, failed, is_released_at_once);
                }
                Verb::Skip => self.skip_record(offset, failed),
                Verb::Drop => self.drop_record(offset, failed),
            }
        }

        let (unwritten, others): (Vec<_>, Vec<_>) =
            offsets.into_iter().partition(|offset| verb == Verb::Skip && self.awaits_dead_letter(*offset));
        self.work.skipped.extend(&unwritten);
        self.work.skipped -= offsets::from_unsorted(others);
        let write_failure = if unwritten.is_empty() { None } else { self.dead_letter_failure() };
        let delay = write_failure.map(|cause| format!("{cause}. The record is held, and skipped as soon as it can be"));
        pending.extend(unwritten);
        Intervention { count, pending, failure: refusal.or(delay) }
    }

    /// Returns true if a reader may be running a failed record, or another of its key, so that an operator must wait.
    fn may_be_running(&self, offset: Offset, failed: &FailedRecord) -> bool {
        let is_key_running = self.work.keys.get(failed.key).is_some_and(|key| key.is_running());
        let may_be_with_old_seat = failed.released && self.waits_for_old_seats();
        is_key_running || may_be_with_old_seat || self.seats.all().any(|seat| seat.unordered.contains(offset))
    }

    /// Makes a failed record due now, and with `is_released_at_once` also releases it.
    fn retry_record(&mut self, offset: Offset, failed: FailedRecord, is_released_at_once: bool) {
        if failed.released {
            // The record is on its way to a reader already, and only stops showing as held.
            self.update_released(offset, FailedRecord { wait: Wait::Delayed, ..failed });
        } else {
            let due = failed.waiting_for(Wait::Delayed, Some(0));
            self.set_failed(offset, FailedRecord { released: is_released_at_once, ..due });
        }
    }

    /// Makes a failed record wait for its dead letter.
    fn skip_record(&mut self, offset: Offset, failed: FailedRecord) {
        if failed.released {
            self.park_released(offset, failed.key);
        }
        self.set_failed(offset, failed.waiting_for(Wait::DeadLetter, None));
    }

    /// Skips a failed record, and finishes it before its dead letter can be written.
    fn drop_record(&mut self, offset: Offset, failed: FailedRecord) {
        self.skip_record(offset, failed);
        self.state.head.dropped += 1;
        self.finish_without_running(&Offsets::from([offset]));
    }
}
