//! The scheduler's view of each worker. The worker's process and its I/O are in `handlers`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;

use crate::handlers::Request;
use crate::shares::Turn;
use crate::task::Task;

/// A task that has been given to a worker, and has no reply yet.
pub struct RunningTask {
    /// The id of the task's request, which the worker's reply must repeat.
    pub id: u64,
    pub task: Task,
    pub turn: Turn,
    pub sent_at: Instant,
}

/// A task that has had its turn and been assigned a worker, but cannot start yet.
pub struct WaitingTask {
    pub task: Task,
    pub turn: Turn,
}

/// Says why the scheduler killed a worker.
#[derive(Clone, Copy, PartialEq)]
pub enum KillReason {
    /// The worker did not answer this request within the pipeline's timeout.
    TimedOut { request_id: u64 },
    /// The pool is aborting, or a lease has ended. The worker's tasks are given back without using up an attempt,
    /// except that a task whose HTTP request is still open at an abort fails with a delayed retry.
    Withdrawn,
}

/// One position in the pool, which holds one worker after another. Users know a worker by its slot's index plus one.
pub enum WorkerSlot {
    /// The slot has no worker, and none may be started before `fill_at`.
    Empty {
        fill_at: Instant,
    },
    Filled(Box<Worker>),
}

/// Holds what the scheduler knows of one worker, from its start to its end.
pub struct Worker {
    /// The channel to the worker's Tokio task, or `None` once the worker has been told to exit. The channel needs no
    /// bound, because it never holds more requests than the window.
    pub request_sender: Option<UnboundedSender<Vec<Request>>>,
    /// Cancelling this token makes the worker's Tokio task kill the worker.
    kill_token: CancellationToken,
    pub started_at: Instant,
    /// The unanswered tasks, oldest first. The requests of the last few may still be in `unsent_requests`.
    pub running: VecDeque<RunningTask>,
    /// The requests that the present round has queued, which are sent together at its end.
    pub unsent_requests: Vec<Request>,
    /// A suspect task, which must run alone and so waits until `running` is empty.
    pub waiting_suspect: Option<WaitingTask>,
    /// The time at which the first task in `running` became the first, from which its timeout counts. The other tasks
    /// are not timed, because the worker may not have looked at them yet.
    pub first_task_since: Instant,
    /// The time of the worker's latest reply.
    pub replied_at: Option<Instant>,
    /// Whether the worker has replied, or said that it is ready. Until then it may still be starting.
    pub is_warm: bool,
    /// Whether the worker has said that it is ready, or given a verdict other than a retry. That passes a trial.
    pub is_known_to_work: bool,
    pub last_task_took: Option<Duration>,
    /// Whether the worker's last task took far longer than another worker's.
    pub is_slow: bool,
    /// The worker takes no new task until this time. A slow worker rests so that the key which it has just freed goes
    /// to another worker. A trial worker rests while it starts, and after each reply.
    pub rests_until: Option<Instant>,
    pub records_sent: u64,
    /// A retiring worker takes no new task, and is told to exit once it has answered those that it has.
    pub is_retiring: bool,
    /// Whether one of the worker's replies had `"exit":true`.
    pub asked_to_exit: bool,
    /// Whether the worker was started before the latest reload began.
    pub is_outdated: bool,
    /// Why the scheduler has killed the worker, or `None` if it has not.
    pub kill_reason: Option<KillReason>,
}

impl WorkerSlot {
    pub fn worker(&self) -> Option<&Worker> {
        if let Self::Filled(worker) = self { Some(worker) } else { None }
    }

    pub fn worker_mut(&mut self) -> Option<&mut Worker> {
        if let Self::Filled(worker) = self { Some(worker) } else { None }
    }
}

impl Worker {
    pub fn new(now: Instant, request_sender: UnboundedSender<Vec<Request>>, kill_token: CancellationToken) -> Self {
        Self {
            request_sender: Some(request_sender),
            kill_token,
            started_at: now,
            running: VecDeque::new(),
            unsent_requests: Vec::new(),
            waiting_suspect: None,
            first_task_since: now,
            replied_at: None,
            is_warm: false,
            is_known_to_work: false,
            last_task_took: None,
            is_slow: false,
            rests_until: None,
            records_sent: 0,
            is_retiring: false,
            asked_to_exit: false,
            is_outdated: false,
            kill_reason: None,
        }
    }

    /// Returns how many more tasks the worker can take now, given that it may have `window` unanswered at once.
    pub fn room(&self, window: usize) -> usize {
        let runs_suspect = self.running.front().is_some_and(|first| first.task.is_suspect);
        let has_suspect = runs_suspect || self.waiting_suspect.is_some();
        if self.is_retiring || has_suspect || self.rests_until.is_some() { 0 } else { window - self.running.len() }
    }

    /// Returns true if the worker has a running or waiting task of this pipeline.
    pub fn serves(&self, pipeline: usize) -> bool {
        self.running.iter().any(|running| running.turn.pipeline == pipeline)
            || self.waiting_suspect.as_ref().is_some_and(|waiting| waiting.turn.pipeline == pipeline)
    }

    /// Removes and returns the running task with this request id. If it was the first, the next one's timeout starts.
    pub fn remove_running(&mut self, now: Instant, id: u64) -> Option<RunningTask> {
        let index = self.running.iter().position(|running| running.id == id)?;
        if index == 0 {
            self.first_task_since = now;
        }
        self.running.remove(index)
    }

    /// Has the worker killed. It stays in its slot until its end is reported. Only the first reason is kept.
    pub fn kill(&mut self, reason: KillReason) {
        self.kill_reason.get_or_insert(reason);
        self.is_retiring = true;
        self.kill_token.cancel();
    }
}
