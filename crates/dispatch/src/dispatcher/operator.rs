//! What an operator can do to a group.

use weirgate_api::{Order, Seek};
use weirgate_ids::GroupId;
use weirgate_log::Bounds;

use super::Dispatcher;
use crate::keys::key_hash;
use crate::seats::Phase;
use crate::state::{FailedRecord, Wait};
use crate::{Millis, Settings};

/// So many records that an operator retries go out at once. The rest fall due, and go out as other retries do.
const RETRIED_AT_ONCE: u64 = 4;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum Selection {
    /// Keys are known here only under `order key`. Under the others this selects all.
    Key(bytes::Bytes),
    Offsets(Vec<u64>),
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Verb {
    Retry,
    /// Makes it a dead letter.
    Skip,
    /// Finishes it with no dead letter.
    Drop,
}

#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct Intervention {
    /// How many records were acted on.
    pub count: u64,
    /// Those to ask about again: they are running, or their dead letters are not written yet.
    pub pending: Vec<u64>,
    /// Why those dead letters cannot be written.
    pub failure: Option<String>,
}

impl Dispatcher {
    /// Starts the group `group_id` at `floor`, in place of any other.
    pub fn begin(&mut self, now: Millis, group_id: GroupId, floor: u64, settings: Settings) {
        self.settings = settings;
        self.replace_group(now, Some(group_id), floor);
    }

    fn replace_group(&mut self, now: Millis, group_id: Option<GroupId>, floor: u64) {
        self.state.begin(group_id, self.settings.order, floor);
        self.last_error = None;
        self.restart(now);
    }

    pub fn delete(&mut self, now: Millis) {
        if self.state.group_id().is_some() {
            self.replace_group(now, None, 0);
        }
    }

    pub fn handle_settings(&mut self, now: Millis, settings: Settings) {
        if settings.paused && !self.settings.paused {
            self.seats.ids_where(|_| true).into_iter().for_each(|id| self.ask_to_give_back(id));
        }
        self.settings = settings;
        if settings.order != self.state.head.order() {
            self.state.reorder(settings.order);
            self.restart(now);
        }
    }

    /// `to` must be within `bounds`, which the log gave just now.
    pub fn seek(&mut self, now: Millis, partition: u32, to: u64, bounds: Bounds, dry_run: bool) -> Seek {
        let (from, finished) = (self.state.head.floor, &self.state.finished);
        let redriven = self.state.redrives.ids().filter(|offset| *offset < to).count() as u64;
        let skipped = to.saturating_sub(from) - finished.range_cardinality(..to) + redriven;
        let repeated = from.saturating_sub(to) + finished.range_cardinality(to..);
        if !dry_run {
            self.state.head.lost = self.lost();
            if self.state.head.shrunk_to.is_some() {
                self.bounds = bounds;
            }
            self.state.seek(to);
            self.restart(now);
            self.handle_bounds(bounds);
        }
        Seek { partition, from, to, skipped, repeated }
    }

    fn restart(&mut self, now: Millis) {
        self.seats.ids_where(|seat| seat.phase != Phase::Revoked).into_iter().for_each(|id| self.revoke(id));
        self.rebuild_work(now);
    }

    /// The held and delayed records that `selection` names, in order.
    pub fn select(&self, selection: &Selection) -> Vec<u64> {
        let waits = |failed: &FailedRecord| failed.wait != Wait::DeadLetter;
        let failed_records = self.state.failed_records.iter().filter(|(_, failed)| waits(failed));
        let mut offsets: Vec<u64> = match selection {
            Selection::Offsets(offsets) => offsets
                .iter()
                .copied()
                .filter(|offset| self.state.failed_records.get(*offset).is_some_and(waits))
                .collect(),
            Selection::Key(key) if self.settings.order == Order::Key => {
                let id = key_hash(Some(key));
                failed_records.filter(|(_, failed)| failed.key == id).map(|(offset, _)| offset).collect()
            }
            Selection::Key(_) | Selection::All => failed_records.map(|(offset, _)| offset).collect(),
        };
        offsets.sort_unstable();
        offsets.dedup();
        offsets
    }

    /// Acts on those of `offsets` that wait.
    pub fn intervene(&mut self, verb: Verb, offsets: Vec<u64>) -> Intervention {
        let (mut count, mut pending, mut refusal) = (0, Vec::new(), None);
        for offset in self.select(&Selection::Offsets(offsets.clone())) {
            let Some(failed) = self.state.failed_records.get(offset).cloned() else { continue };
            let key_is_running = self.work.keys.get(failed.key).is_some_and(|key| key.is_running());
            let may_run = failed.released && self.waits_for_old_seats();
            if key_is_running || may_run || self.seats.all().any(|seat| seat.unordered.contains(offset)) {
                pending.push(offset);
                continue;
            }
            // It is held again, so the letter that the last skip asked for was refused.
            if self.work.skipped.remove(offset) && verb == Verb::Skip {
                refusal = Some(format!("offset {offset} stays held, since {}", failed.error));
                continue;
            }
            count += 1;
            match verb {
                _ if self.is_gone(offset) => self.give_up(offset),
                // It is on its way already, and only stops showing as held.
                Verb::Retry if failed.released => {
                    self.change_released(offset, FailedRecord { wait: Wait::Delayed, ..failed })
                }
                Verb::Retry => {
                    let due = failed.waiting(Wait::Delayed, Some(0));
                    self.set_failed(offset, FailedRecord { released: count <= RETRIED_AT_ONCE, ..due });
                }
                Verb::Skip | Verb::Drop => {
                    if failed.released {
                        self.park_again(offset, failed.key);
                    }
                    self.set_failed(offset, failed.waiting(Wait::DeadLetter, None));
                    if verb == Verb::Drop {
                        self.state.head.dropped += 1;
                        self.finish_waiting(&[offset].into());
                    }
                }
            }
        }
        let (unwritten, others): (Vec<_>, Vec<_>) =
            offsets.into_iter().partition(|offset| verb == Verb::Skip && self.awaits_dead_letter(*offset));
        self.work.skipped.extend(&unwritten);
        self.work.skipped -= crate::offsets::from_unsorted(others);
        let delay = self.dead_letter_failure().filter(|_| !unwritten.is_empty());
        let failure =
            refusal.or(delay.map(|cause| format!("{cause}. The record is held, and skipped as soon as it can be")));
        Intervention { count, pending: [pending, unwritten].concat(), failure }
    }
}
