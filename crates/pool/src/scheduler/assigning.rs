//! Gives tasks to the workers that have room for them.

use std::time::Instant;

use super::Scheduler;
use crate::handlers::Request;
use crate::pipeline_runner::Demand;
use crate::shares::Turn;
use crate::task::Task;
use crate::worker::{RunningTask, WaitingTask, Worker, WorkerSlot};

impl Scheduler {
    /// Starts as many tasks as the workers have room for. A pool that is stopping starts none.
    pub(super) fn assign(&mut self, now: Instant) {
        if self.is_stopping() {
            self.give_back_resumable_tasks();
            return;
        }
        self.start_waiting_suspects(now);
        self.fill_free_room(now);
        self.send_requests();
    }

    /// Starts each suspect task whose worker has now finished all its other tasks.
    fn start_waiting_suspects(&mut self, now: Instant) {
        for slot in 0..self.slots.len() {
            let Some(worker) = self.slots[slot].worker_mut() else { continue };
            let is_idle = worker.running.is_empty() && worker.kill_reason.is_none();
            if is_idle && let Some(WaitingTask { task, turn }) = worker.waiting_suspect.take() {
                self.start_task(now, slot, task, turn);
            }
        }
    }

    /// Lets the pipelines take turns at the workers' free room, until there is no more room or no more demand.
    ///
    /// A pipeline whose records are still on their way from the server takes its turn too, and room is then kept free
    /// for those records. Otherwise less urgent work would take the workers during each round trip.
    fn fill_free_room(&mut self, now: Instant) {
        let mut demands: Vec<Demand> = self.runners.iter_mut().map(|runner| runner.refresh_demand(now)).collect();
        let has_several_pipelines = demands.len() > 1;
        let mut room_kept_free: usize = 0;
        while self.has_more_room_than(room_kept_free) {
            let wants_turn = |pipeline: usize| {
                let demand = &demands[pipeline];
                demand.is_ready || (has_several_pipelines && demand.expected_tasks > 0)
            };
            let Some(turn) = self.shares.choose(self.seconds_at(now), wants_turn) else { break };
            let demand = &mut demands[turn.pipeline];
            let Some(slot) = self.best_slot_for(turn.pipeline) else {
                // No worker may take this pipeline's tasks, so it gets no more turns in this round.
                *demand = Demand::default();
                continue;
            };
            if !demand.is_ready {
                room_kept_free = room_kept_free.saturating_add(demand.expected_tasks);
                demand.expected_tasks = 0;
            } else if let Some(task) = self.runners[turn.pipeline].take_task(now) {
                self.give_task(now, slot, task, turn);
                *demand = self.runners[turn.pipeline].refresh_demand(now);
            } else {
                *demand = Demand::default();
            }
        }
        for demand in demands {
            if let Some(time) = demand.recheck_at {
                self.wake_by(time);
            }
        }
    }

    /// Sends each worker the requests that this round has queued for it, in one message.
    fn send_requests(&mut self) {
        for worker in self.slots.iter_mut().filter_map(WorkerSlot::worker_mut) {
            if !worker.unsent_requests.is_empty()
                && let Some(sender) = &worker.request_sender
            {
                let requests = std::mem::take(&mut worker.unsent_requests);
                // This fails only if the worker has died, and the event that says so is then on its way.
                let _ = sender.send(requests);
            }
        }
    }

    /// Returns true if the workers together have room for more than this many tasks.
    fn has_more_room_than(&self, tasks: usize) -> bool {
        let mut room = 0;
        for (_, worker) in self.workers() {
            room += worker.room(self.settings.window);
            if room > tasks {
                return true;
            }
        }
        false
    }

    /// Returns the slot of the worker that should run the pipeline's next task, or `None` if no worker may take it.
    ///
    /// A trial worker goes first, so that the new code is tried. The others rank by how soon they are likely to finish.
    fn best_slot_for(&self, pipeline: usize) -> Option<usize> {
        let may_use_another_worker = self.is_below_max_workers(pipeline);
        let may_use_idle_worker = self.may_use_idle_worker();
        let candidates = self.workers().filter(|(_, worker)| {
            worker.room(self.settings.window) > 0
                && (may_use_another_worker || worker.serves(pipeline))
                && (may_use_idle_worker || !worker.running.is_empty())
        });
        // The lowest rank wins, and `false` sorts before `true`.
        let rank = |(slot, worker): &(usize, &Worker)| {
            let is_regular = *slot != self.trial_slot();
            let is_cold = !worker.is_warm;
            (is_regular, worker.running.len(), worker.is_slow, is_cold, worker.started_at)
        };
        candidates.min_by_key(rank).map(|(slot, _)| slot)
    }

    /// Returns true if the pipeline's `max_workers` allows it one more worker than it has now.
    fn is_below_max_workers(&self, pipeline: usize) -> bool {
        let Some(max_workers) = self.runners[pipeline].pipeline.max_workers else { return true };
        self.workers().filter(|(_, worker)| worker.serves(pipeline)).count() < max_workers
    }

    /// Returns true if one more worker may become busy.
    ///
    /// A trial worker runs in place of a regular worker and not beside it, so that no more workers are busy at once
    /// than the settings allow.
    fn may_use_idle_worker(&self) -> bool {
        if self.slots[self.trial_slot()].worker().is_none() {
            return true;
        }
        self.workers().filter(|(_, worker)| !worker.running.is_empty()).count() < self.settings.workers
    }

    /// Starts a task on the worker in `slot`. A suspect task must run alone, so it waits if that worker is busy.
    fn give_task(&mut self, now: Instant, slot: usize, task: Task, turn: Turn) {
        match self.slots[slot].worker_mut() {
            Some(worker) if task.is_suspect && !worker.running.is_empty() => {
                worker.waiting_suspect = Some(WaitingTask { task, turn });
            }
            _ => self.start_task(now, slot, task, turn),
        }
    }

    /// Counts a task as running on the worker in `slot`, and queues its request for [`Self::send_requests`].
    ///
    /// A task that has lost its lease or has been withdrawn is dropped instead, which gives its records back.
    fn start_task(&mut self, now: Instant, slot: usize, task: Task, turn: Turn) {
        let now_seconds = self.seconds_at(now);
        let lease_ends_at = task.lease_ends_at();
        let Some(worker) = self.slots[slot].worker_mut() else { return };
        let has_lease = lease_ends_at.is_some_and(|ends_at| ends_at > now);
        if !has_lease || task.is_withdrawn() {
            return;
        }
        let runner = &mut self.runners[turn.pipeline];
        let records: Vec<_> = task.records().cloned().collect();
        self.last_request_id += 1;
        let id = self.last_request_id;

        self.shares.start(turn, now_seconds);
        self.supervision.check_by(lease_ends_at);
        self.supervision.check_by(now.checked_add(runner.pipeline.timeout));
        self.supervision.first_sent_at.get_or_insert(now);
        runner.status.running += records.len() as u64;

        worker.records_sent += records.len() as u64;
        if self.settings.max_records.is_some_and(|max_records| worker.records_sent >= max_records) {
            worker.is_retiring = true;
        }
        if worker.running.is_empty() {
            worker.first_task_since = now;
        }
        worker.unsent_requests.push(Request { id, pipeline: runner.pipeline.clone(), records });
        worker.running.push_back(RunningTask { id, task, turn, sent_at: now });
    }
}
