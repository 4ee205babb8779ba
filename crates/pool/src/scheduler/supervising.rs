//! Starts workers, kills those that run out of time, retires them, and replaces those that have ended.

use std::time::{Duration, Instant};

use tokio::sync::mpsc::unbounded_channel;
use tokio_util::sync::CancellationToken;
use weirgate_api::text;
use weirgate_tasks::Backoff;

use super::reloading::Reload;
use super::{LONGEST_SLEEP, Scheduler};
use crate::Error;
use crate::handlers::{SchedulerLink, WorkerEnd};
use crate::worker::{KillReason, Worker, WorkerSlot};

/// A slot's workers keep dying once this many in a row have died without a reply. If no worker has ever read a record,
/// the command is then taken to be wrong, and the pool fails.
const MAX_DEATHS_IN_A_ROW: u32 = 3;
/// The pauses before a worker that keeps failing to start is started again.
const RESTART_BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(5));
/// The pool warns about buffered output if no worker has replied this long after the first request.
const BUFFERING_WARNING_AFTER: Duration = Duration::from_secs(3);
/// Once a worker has lived this long, its slot no longer counts as one whose workers keep dying.
const SURVIVAL_TIME: Duration = Duration::from_millis(500);

/// Holds what the scheduler remembers of the workers' health, beyond the life of any one worker.
pub struct Supervision {
    /// No running task's timeout or lease ends before this time, so the tasks need not be checked until then.
    pub next_check_at: Instant,
    /// The time at which the pool sent its first request to any worker.
    pub first_sent_at: Option<Instant>,
    pub replaced_workers: u64,
    /// For each slot, the number of workers in a row that died without a reply.
    deaths_in_a_row: Vec<u32>,
    /// For each slot, the pause before its next worker starts. Only a worker that died before it had read a record
    /// makes the next one wait.
    restart_backoffs: Vec<Backoff>,
    /// Whether the command is known to have been right. If so, workers that fail to start are no reason to give up.
    pub command_has_worked: bool,
    /// This is true until the first reply arrives, or the pool has warned that none has.
    may_warn_of_buffering: bool,
}

impl Supervision {
    pub fn new(now: Instant, slot_count: usize) -> Self {
        Self {
            next_check_at: now,
            first_sent_at: None,
            replaced_workers: 0,
            deaths_in_a_row: vec![0; slot_count],
            restart_backoffs: vec![RESTART_BACKOFF; slot_count],
            command_has_worked: false,
            may_warn_of_buffering: true,
        }
    }

    /// Makes sure that the running tasks are checked no later than `deadline`, if there is one.
    pub fn check_by(&mut self, deadline: Option<Instant>) {
        if let Some(deadline) = deadline {
            self.next_check_at = self.next_check_at.min(deadline);
        }
    }

    /// Records that the worker in `slot` has replied, which shows that the command works.
    pub fn note_reply(&mut self, slot: usize) {
        self.deaths_in_a_row[slot] = 0;
        self.restart_backoffs[slot].reset();
        self.command_has_worked = true;
        self.may_warn_of_buffering = false;
    }
}

impl Scheduler {
    /// Kills the workers that are overdue, moves a reload on, fills empty slots, and lets retiring workers exit.
    pub(super) fn supervise(&mut self, now: Instant) {
        if now >= self.supervision.next_check_at {
            self.kill_overdue_workers(now);
        }
        self.continue_reload(now);
        self.warn_of_buffering(now);
        for slot in 0..self.slots.len() {
            match self.slots[slot] {
                WorkerSlot::Empty { fill_at } => self.supervise_empty_slot(now, slot, fill_at),
                WorkerSlot::Filled(_) => self.supervise_worker(now, slot),
            }
        }
    }

    /// Starts a worker in an empty slot, if the slot needs one and `fill_at` has come.
    fn supervise_empty_slot(&mut self, now: Instant, slot: usize, fill_at: Instant) {
        let is_unused_trial_slot = slot == self.trial_slot() && self.reload != Some(Reload::Trying);
        if self.is_stopping() || is_unused_trial_slot {
            return;
        }
        if fill_at <= now {
            self.start_worker(now, slot);
        } else {
            self.wake_by(fill_at);
        }
    }

    /// Gives back a waiting suspect that may no longer run, ends the worker's rest when that is due, and tells the
    /// worker to exit once it should and is idle.
    fn supervise_worker(&mut self, now: Instant, slot: usize) {
        let is_stopping = self.is_stopping();
        let Some(worker) = self.slots[slot].worker_mut() else { return };
        if worker.waiting_suspect.as_ref().is_some_and(|suspect| is_stopping || suspect.task.is_withdrawn()) {
            worker.waiting_suspect = None;
        }
        if let Some(rests_until) = worker.rests_until {
            if rests_until <= now {
                worker.rests_until = None;
            } else {
                self.wake_at = self.wake_at.min(rests_until);
            }
        }
        let should_exit = worker.is_retiring || is_stopping;
        let is_idle = worker.running.is_empty() && worker.waiting_suspect.is_none();
        if should_exit && is_idle {
            // Closing its channel of requests tells the worker to exit.
            worker.request_sender = None;
        }
    }

    fn start_worker(&mut self, now: Instant, slot: usize) {
        let (request_sender, requests) = unbounded_channel();
        let kill = CancellationToken::new();
        let is_on_trial = slot == self.trial_slot();
        let link = SchedulerLink { slot, requests, events: self.event_sender.clone(), kill: kill.clone(), is_on_trial };
        match self.launcher.launch(link) {
            Ok(()) => {
                self.slots[slot] = WorkerSlot::Filled(Box::new(Worker::new(now, request_sender, kill)));
                if is_on_trial {
                    self.rest_trial_worker(now + self.trial_boot_time);
                }
            }
            // The command has worked before, so a deploy may be in the middle of replacing its file.
            Err(error) if self.supervision.command_has_worked => {
                self.supervision.deaths_in_a_row[slot] += 1;
                let pause = self.delay_restart(now, slot);
                tracing::warn!("{error}. Trying again in {pause}");
            }
            Err(error) => self.fail(error),
        }
    }

    /// Leaves `slot` empty for the next pause of its backoff. Returns the length of that pause, as text for the log.
    pub(super) fn delay_restart(&mut self, now: Instant, slot: usize) -> String {
        let pause = self.supervision.restart_backoffs[slot].next_pause();
        self.slots[slot] = WorkerSlot::Empty { fill_at: now + pause };
        self.wake_by(now + pause);
        text::duration(text::millis(pause))
    }

    /// Counts a long-lived worker as replaced, and handles its end as a death unless the end was expected.
    ///
    /// `tasks_read` is the number of its unanswered tasks that the worker had begun to read.
    pub(super) fn note_end(&mut self, now: Instant, slot: usize, worker: &Worker, tasks_read: usize, end: &WorkerEnd) {
        if self.is_stopping() || !self.has_long_lived_workers() {
            return;
        }
        if slot == self.trial_slot() {
            self.note_trial_end(now, worker, end);
            return;
        }
        self.supervision.replaced_workers += 1;
        if tasks_read > 0 {
            self.supervision.command_has_worked = true;
        }
        let was_told_to_exit = worker.request_sender.is_none();
        let ending = match worker.kill_reason {
            Some(KillReason::Withdrawn) => return,
            Some(KillReason::TimedOut { .. }) => format!("ran out of time{}", end.last_output),
            None if worker.asked_to_exit || was_told_to_exit => return,
            None => end.ending.clone(),
        };
        self.note_death(now, slot, worker, tasks_read, ending);
    }

    /// Decides when a worker that died or timed out is replaced, and logs the death. Fails the pool if the command
    /// seems to be wrong. `ending` says how the worker ended, such as "exited with status 1".
    fn note_death(&mut self, now: Instant, slot: usize, worker: &Worker, tasks_read: usize, ending: String) {
        let has_replied = worker.replied_at.is_some();
        if !has_replied {
            self.supervision.deaths_in_a_row[slot] += 1;
        }
        let when = if tasks_read > 0 || has_replied {
            self.supervision.restart_backoffs[slot].reset();
            String::from("now")
        } else {
            let pause = self.delay_restart(now, slot);
            format!("in {pause}")
        };
        let number = slot + 1;
        let keeps_dying = self.supervision.deaths_in_a_row[slot] >= MAX_DEATHS_IN_A_ROW;
        match tasks_read {
            0 if self.supervision.command_has_worked => {
                tracing::warn!("worker {number} {ending} between records, and is replaced {when}");
            }
            0 if keeps_dying => self.fail(Error::NeverReads { ending }),
            // A death with one task is logged with that task's failure, if it fails.
            0 | 1 => {}
            _ => tracing::warn!(
                "worker {number} {ending} with {tasks_read} lines unanswered; \
                 none uses up an attempt, and each runs again by itself"
            ),
        }
    }

    /// Returns true if the workers of every regular slot keep dying, and no present worker has lived for long.
    pub(super) fn workers_keep_dying(&self) -> bool {
        let is_new = |worker: &Worker| worker.started_at.elapsed() < SURVIVAL_TIME;
        self.slots[..self.trial_slot()]
            .iter()
            .zip(&self.supervision.deaths_in_a_row)
            .all(|(slot, deaths)| *deaths >= MAX_DEATHS_IN_A_ROW && slot.worker().is_none_or(is_new))
    }

    /// Kills each worker that has a task whose lease or timeout has ended, and works out when to check again.
    fn kill_overdue_workers(&mut self, now: Instant) {
        self.supervision.next_check_at = now + LONGEST_SLEEP;
        for worker in self.slots.iter_mut().filter_map(WorkerSlot::worker_mut) {
            if worker.kill_reason.is_some() {
                continue;
            }
            let mut kill_reason = None;
            for (index, running) in worker.running.iter().enumerate() {
                // Only the first task's timeout is running. A later task's timeout can start now at the earliest.
                let timed_from = if index == 0 { worker.first_task_since } else { now };
                let timeout_at = timed_from.checked_add(self.runners[running.turn.pipeline].pipeline.timeout);
                let lease_ends_at = running.task.lease_ends_at();
                if lease_ends_at.is_none_or(|time| time <= now) {
                    kill_reason = Some(KillReason::Withdrawn);
                } else if timeout_at.is_some_and(|time| time <= now) {
                    kill_reason = Some(KillReason::TimedOut { request_id: running.id });
                } else {
                    self.supervision.check_by(timeout_at);
                    self.supervision.check_by(lease_ends_at);
                }
            }
            let Some(kill_reason) = kill_reason else { continue };
            if kill_reason == KillReason::Withdrawn {
                tracing::warn!("a worker is stopped, because its lease could not be renewed");
            }
            worker.kill(kill_reason);
        }
    }

    /// Warns once if the first reply is long in coming, because the usual cause is a worker that does not flush.
    fn warn_of_buffering(&mut self, now: Instant) {
        if !self.supervision.may_warn_of_buffering || !self.has_long_lived_workers() {
            return;
        }
        let Some(first_sent_at) = self.supervision.first_sent_at else { return };
        let warn_at = first_sent_at + BUFFERING_WARNING_AFTER;
        if now < warn_at {
            self.wake_by(warn_at);
            return;
        }
        self.supervision.may_warn_of_buffering = false;
        tracing::warn!(
            "no worker has replied yet. Unless records take this long, its output may be buffered: \
             flush after each reply, which must be one line (Python: flush=True; jq: -c --unbuffered). \
             For a command that reads one value and exits, add --each"
        );
    }
}
