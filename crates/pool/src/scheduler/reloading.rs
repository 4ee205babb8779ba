//! Replaces the workers after a deploy.
//!
//! A reload first starts one extra worker, the *trial worker*, beside the old ones. The old workers stay until the
//! trial worker has shown that the new code works. They are then replaced one at a time.

use std::time::{Duration, Instant};

use super::Scheduler;
use crate::handlers::WorkerEnd;
use crate::worker::{KillReason, Worker, WorkerSlot};

/// A replacement that has no task and has printed no reply is taken to have started after this long. That is safe to
/// assume, because the trial worker has shown that the code works.
const ASSUME_STARTED_IF_IDLE: Duration = Duration::from_millis(500);
/// A replacement that has a task and has not yet replied is taken to have started after this long.
const ASSUME_STARTED_IF_BUSY: Duration = Duration::from_secs(5);
/// A trial worker gets its first record this long after it was started. The time doubles, up to [`LONGEST_BOOT_TIME`],
/// whenever a trial worker is not yet reading when that record comes.
pub const FIRST_BOOT_TIME: Duration = Duration::from_millis(500);
const LONGEST_BOOT_TIME: Duration = Duration::from_secs(300);
/// A trial worker takes no task for this long after each reply, so that new code which fails every record fails few.
pub const TRIAL_REST_AFTER_REPLY: Duration = Duration::from_secs(1);

/// The stage that a reload has reached.
#[derive(Clone, Copy, PartialEq)]
pub enum Reload {
    /// The reload waits for the trial worker to say that it is ready, or to give a verdict other than a retry.
    Trying,
    /// The reload waits for the old worker in this slot to exit, and for its replacement to start.
    Replacing { slot: usize },
}

impl Scheduler {
    /// Returns the index of the trial worker's slot, which follows those of the regular workers.
    pub(super) fn trial_slot(&self) -> usize {
        self.settings.workers
    }

    /// Keeps new tasks from the trial worker, if there is one, until the given time.
    pub(super) fn rest_trial_worker(&mut self, until: Instant) {
        let trial_slot = self.trial_slot();
        if let Some(worker) = self.slots[trial_slot].worker_mut() {
            worker.rests_until = Some(until);
            self.wake_by(until);
        }
    }

    /// Logs why a trial worker has ended, and delays the next one. Does nothing if the worker was simply retired.
    pub(super) fn note_trial_end(&mut self, now: Instant, worker: &Worker, end: &WorkerEnd) {
        if end.was_not_reading {
            self.trial_boot_time = (2 * self.trial_boot_time).min(LONGEST_BOOT_TIME);
        }
        let ending = if end.was_not_reading {
            "was not reading yet"
        } else if matches!(worker.kill_reason, Some(KillReason::TimedOut { .. })) {
            "ran out of time"
        } else if worker.is_retiring {
            return;
        } else {
            end.ending.as_str()
        };
        let pause = self.delay_restart(now, self.trial_slot());
        tracing::warn!(
            "a new worker {ending}, so the old ones stay, and no record uses up an attempt. Trying again in {pause}"
        );
    }

    /// Marks every worker as outdated, and begins a trial. A reload that is under way starts over.
    pub(super) fn begin_reload(&mut self) {
        if !self.has_long_lived_workers() {
            return;
        }
        tracing::info!(
            r#"trying a new worker; the old ones stay until it has finished a record, or said {{"ready":true}}"#
        );
        // New code that cannot start must not end the pool.
        self.supervision.command_has_worked = true;
        for worker in self.slots.iter_mut().filter_map(WorkerSlot::worker_mut) {
            worker.is_outdated = true;
        }
        let trial_slot = self.trial_slot();
        match &mut self.slots[trial_slot] {
            WorkerSlot::Filled(earlier_trial_worker) => earlier_trial_worker.is_retiring = true,
            WorkerSlot::Empty { fill_at } => *fill_at = Instant::now(),
        }
        self.trial_boot_time = FIRST_BOOT_TIME;
        self.reload = Some(Reload::Trying);
    }

    /// Takes a reload as far as it can go now.
    pub(super) fn continue_reload(&mut self, now: Instant) {
        if self.reload == Some(Reload::Trying) {
            self.end_trial_if_passed();
        }
        self.replace_outdated_workers(now);
    }

    /// Retires the trial worker and begins to replace the others, if the trial worker has shown that it works.
    fn end_trial_if_passed(&mut self) {
        let trial_slot = self.trial_slot();
        let Some(worker) = self.slots[trial_slot].worker_mut() else { return };
        // An outdated trial worker is left from an earlier reload, and shows nothing about the newest code.
        if worker.is_known_to_work && !worker.is_outdated {
            worker.is_retiring = true;
            tracing::info!("replacing the workers one by one");
            self.move_to_next_outdated_worker();
        }
    }

    /// Retires the outdated worker that the reload has reached, and moves on once its replacement has started.
    fn replace_outdated_workers(&mut self, now: Instant) {
        while let Some(Reload::Replacing { slot }) = self.reload {
            let Some(worker) = self.slots[slot].worker_mut() else {
                // The slot is empty, and is about to be filled.
                self.wake_by(now + ASSUME_STARTED_IF_IDLE);
                return;
            };
            if worker.is_outdated {
                worker.is_retiring = true;
                return;
            }
            let start_time = if worker.running.is_empty() { ASSUME_STARTED_IF_IDLE } else { ASSUME_STARTED_IF_BUSY };
            let assume_started_at = worker.started_at + start_time;
            if !worker.is_warm && now < assume_started_at {
                self.wake_by(assume_started_at);
                return;
            }
            self.move_to_next_outdated_worker();
        }
    }

    /// Points the reload at the first regular worker that is outdated, or ends the reload if there is none.
    fn move_to_next_outdated_worker(&mut self) {
        let is_outdated = |slot: &WorkerSlot| slot.worker().is_some_and(|worker| worker.is_outdated);
        let outdated_slot = self.slots[..self.trial_slot()].iter().position(is_outdated);
        self.reload = outdated_slot.map(|slot| Reload::Replacing { slot });
        if self.reload.is_none() {
            tracing::info!("all workers are replaced");
        }
    }
}
