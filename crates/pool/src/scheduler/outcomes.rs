//! Decides what a worker's reply, a worker's death and a finished write mean for the records concerned.

use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use weirgate_api::{FailureKind, text};
use weirgate_client::Verdict;

use super::reloading::TRIAL_REST_AFTER_REPLY;
use super::{ClosedRequest, FinishedWrite, Scheduler};
use crate::handlers::{Reply, WorkerEnd, WorkerEvent};
use crate::task::Task;
use crate::worker::{KillReason, RunningTask, WaitingTask, Worker, WorkerSlot};

/// A worker counts as slow only if its last task took longer than this.
const SLOW_TASK: Duration = Duration::from_millis(50);
/// A worker counts as slow only if its last task took over this many times as long as some other worker's last task.
const SLOW_FACTOR: u32 = 4;
/// A slow worker rests for its last task's time divided by this number, and for at most [`LONGEST_REST`].
const REST_DIVISOR: u32 = 50;
const LONGEST_REST: Duration = Duration::from_millis(500);
/// After an HTTP request has timed out, the pool waits this many more timeouts for it to close, and at most
/// [`LONGEST_OPEN_REQUEST_WAIT`].
const OPEN_REQUEST_WAIT_TIMEOUTS: u32 = 10;
const LONGEST_OPEN_REQUEST_WAIT: Duration = Duration::from_secs(300);

/// Says whether an unanswered task may be the reason why its worker ended.
#[derive(Clone, Copy, PartialEq)]
enum Blame {
    /// The worker had not read the task, or its end is put down to something else.
    Blameless,
    /// The worker had read several tasks, so any of them may be the cause.
    Shared,
    /// The worker had read only this task.
    Sole,
}

impl Scheduler {
    pub(super) fn handle_event(&mut self, now: Instant, event: WorkerEvent) {
        match event {
            WorkerEvent::Replies { slot, replies } => {
                for reply in replies {
                    self.handle_reply(now, slot, reply);
                }
            }
            WorkerEvent::Ready { slot } => {
                if let Some(worker) = self.slots[slot].worker_mut() {
                    worker.is_warm = true;
                    worker.is_known_to_work = true;
                }
            }
            WorkerEvent::OverMemoryLimit { slot } => {
                if let Some(worker) = self.slots[slot].worker_mut() {
                    worker.is_retiring = true;
                }
            }
            WorkerEvent::Ended { slot, end } => self.handle_end(now, slot, end),
            WorkerEvent::Failed(error) => self.fail(error),
        }
    }

    /// Records what a reply shows about its worker, and passes the verdict and outputs on to the task's pipeline.
    fn handle_reply(&mut self, now: Instant, slot: usize, reply: Reply) {
        let Reply { id, verdict, outputs, asks_to_exit } = reply;
        let Some(worker) = self.slots[slot].worker_mut() else { return };
        let Some(running) = worker.remove_running(now, id) else { return };
        if asks_to_exit {
            worker.is_retiring = true;
            worker.asked_to_exit = true;
        }
        let is_retry = verdict.as_failure().is_some_and(|failure| failure.kind() == FailureKind::Retry);
        if !is_retry {
            worker.is_known_to_work = true;
        }
        let previous_reply_at = worker.replied_at;
        worker.replied_at = Some(now);
        let was_warm = worker.is_warm;
        worker.is_warm = true;

        self.supervision.note_reply(slot);
        let took = self.account_for_task(now, &running, previous_reply_at);
        if slot == self.trial_slot() {
            self.rest_trial_worker(now + TRIAL_REST_AFTER_REPLY);
        } else if was_warm {
            // A cold worker's first task may have waited for the worker to start, so its time shows nothing.
            self.compare_speed(now, slot, took);
        }
        self.runners[running.turn.pipeline].handle_reply(running.task, verdict, outputs);
    }

    /// Marks the worker in `slot` as slow if `took`, the time of its last task, is far longer than another worker's.
    ///
    /// A slow worker that is now idle also rests for a moment. The next record of the key that it has just finished is
    /// the oldest that can run, so the slow worker would otherwise get that key again and again.
    fn compare_speed(&mut self, now: Instant, slot: usize, took: Duration) {
        let is_slow = took > SLOW_TASK && self.has_long_lived_workers() && self.has_far_quicker_worker(slot, took);
        let Some(worker) = self.slots[slot].worker_mut() else { return };
        worker.last_task_took = Some(took);
        worker.is_slow = is_slow;
        let should_rest = is_slow && worker.running.is_empty();
        worker.rests_until = should_rest.then(|| now + (took / REST_DIVISOR).min(LONGEST_REST));
    }

    /// Returns true if a worker outside `slot` finished its last task in far less time than `took`.
    fn has_far_quicker_worker(&self, slot: usize, took: Duration) -> bool {
        let is_far_quicker = |worker: &Worker| worker.last_task_took.is_some_and(|other| other * SLOW_FACTOR < took);
        self.workers().any(|(other_slot, worker)| other_slot != slot && is_far_quicker(worker))
    }

    /// Counts a task as no longer running, and adds the worker's time to the task's pipeline. Returns that time.
    ///
    /// A worker may have several tasks at once, and its time must be counted only once. So a task is given the time
    /// since it was sent or since the worker's previous task ended, whichever is later.
    fn account_for_task(&mut self, now: Instant, running: &RunningTask, previous_end: Option<Instant>) -> Duration {
        let started_at = previous_end.map_or(running.sent_at, |previous_end| previous_end.max(running.sent_at));
        let took = now - started_at;
        self.shares.finish(running.turn, self.seconds_at(running.sent_at), took.as_secs_f64());
        let status = &mut self.runners[running.turn.pipeline].status;
        status.running -= running.task.records().len() as u64;
        status.worker_time += took;
        took
    }

    /// Empties the slot of a worker that has ended, and deals with each task that the worker left unanswered.
    fn handle_end(&mut self, now: Instant, slot: usize, mut end: WorkerEnd) {
        let old_slot = std::mem::replace(&mut self.slots[slot], WorkerSlot::Empty { fill_at: now });
        let WorkerSlot::Filled(mut worker) = old_slot else { return };
        let tasks_read = worker.running.iter().filter(|running| running.id <= end.last_read_id).count();
        self.note_end(now, slot, &worker, tasks_read, &end);

        // A trial worker runs new code that has never worked, which is more likely to be at fault than the record.
        let was_on_trial = slot == self.trial_slot();
        let kill_reason = worker.kill_reason;
        let has_other_cause = worker.asked_to_exit || was_on_trial || kill_reason == Some(KillReason::Withdrawn);
        let mut previous_end = worker.replied_at;
        for running in worker.running.drain(..) {
            self.account_for_task(now, &running, previous_end);
            previous_end = Some(now);
            let was_read = running.id <= end.last_read_id;
            let blame = if has_other_cause || !was_read {
                Blame::Blameless
            } else if tasks_read == 1 {
                Blame::Sole
            } else {
                Blame::Shared
            };
            self.handle_unanswered(running, blame, kill_reason, &mut end);
        }
        if let Some(WaitingTask { task, turn }) = worker.waiting_suspect.take() {
            self.runners[turn.pipeline].put_back(task);
        }
    }

    /// Fails a task whose worker has ended if the task is known to be the cause, and otherwise lets it run again.
    fn handle_unanswered(
        &mut self,
        running: RunningTask,
        blame: Blame,
        kill_reason: Option<KillReason>,
        end: &mut WorkerEnd,
    ) {
        let RunningTask { id, mut task, turn, .. } = running;
        let pipeline = turn.pipeline;
        match kill_reason {
            Some(KillReason::TimedOut { request_id }) if blame == Blame::Sole && request_id == id => {
                self.handle_timeout(pipeline, task, end);
            }
            Some(KillReason::Withdrawn) if self.is_aborting && end.open_request.is_some() => {
                self.runners[pipeline].abandon(task);
            }
            None if blame == Blame::Sole => self.runners[pipeline].settle(task, Verdict::crash(&end.record_error)),
            _ => {
                if blame != Blame::Blameless {
                    task.is_suspect = true;
                }
                self.runners[pipeline].put_back(task);
            }
        }
    }

    /// Fails a task that ran out of time. If its HTTP request is still open, the verdict waits for that to close.
    fn handle_timeout(&mut self, pipeline: usize, task: Task, end: &mut WorkerEnd) {
        let timeout = text::duration(text::millis(self.runners[pipeline].pipeline.timeout));
        let error = format!("the worker gave no answer within the timeout of {timeout}{}", end.last_output);
        match end.open_request.take() {
            // A slow HTTP server is no reason to think that the record kills workers, so this is a retry, not a crash.
            Some(request) => self.wait_for_open_request(pipeline, task, request, Verdict::retry(error)),
            None => self.runners[pipeline].settle(task, Verdict::crash(error)),
        }
    }

    /// Holds back a task's `verdict` until its HTTP request has closed, its lease has ended, or the wait is too long.
    ///
    /// The task keeps its keys meanwhile, so the URL gets no later record of a key while it still works on this one.
    fn wait_for_open_request(
        &mut self,
        pipeline: usize,
        task: Task,
        request: BoxFuture<'static, ()>,
        verdict: Verdict,
    ) {
        let runner = &mut self.runners[pipeline];
        runner.note_request_left_open();
        let timeout = runner.pipeline.timeout;
        let longest_wait = timeout.saturating_mul(OPEN_REQUEST_WAIT_TIMEOUTS).min(LONGEST_OPEN_REQUEST_WAIT);
        let abort = self.controls.abort.clone();
        self.open_requests.spawn(weirgate_tasks::essential("wait for an open request", async move {
            let verdict = tokio::select! {
                _ = tokio::time::timeout(longest_wait, request) => Some(verdict),
                () = wait_for_lease_to_end(&task) => Some(verdict),
                () = abort.cancelled() => None,
            };
            ClosedRequest { pipeline, task, verdict }
        }));
    }

    /// Gives a task the verdict that [`Self::wait_for_open_request`] held back.
    pub(super) fn handle_closed_request(&mut self, request: ClosedRequest) {
        let runner = &mut self.runners[request.pipeline];
        runner.note_request_closed();
        match request.verdict {
            Some(verdict) => runner.settle(request.task, verdict),
            None => runner.abandon(request.task),
        }
    }

    /// Settles the tasks whose outputs a write has covered. If the write failed, the tasks are given back untried, and
    /// the pool stops.
    pub(super) fn handle_finished_write(&mut self, write: FinishedWrite) {
        let tasks = self.runners[write.pipeline].sink.finish_write();
        match write.result {
            Ok(mut refusals_by_task) => {
                for (index, task) in tasks.into_iter().enumerate() {
                    let refusals = refusals_by_task.remove(&index).unwrap_or_default();
                    self.runners[write.pipeline].settle_written(task, refusals);
                }
            }
            Err(error) => self.fail(error),
        }
    }
}

/// Waits until the task's lease has ended. A renewal moves the end, so the end is read again after each sleep.
async fn wait_for_lease_to_end(task: &Task) {
    while let Some(ends_at) = task.lease_ends_at()
        && ends_at > Instant::now()
    {
        tokio::time::sleep_until(ends_at.into()).await;
    }
}
