//! What the foreman knows of one place in the pool, whichever process is in it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;

use crate::handlers::Request;
use crate::shares::Turn;
use crate::task::Task;

pub struct Running {
    pub id: u64,
    pub task: Task,
    pub turn: Turn,
    pub sent: Instant,
}

/// Why a worker was killed.
#[derive(Clone, Copy, PartialEq)]
pub enum Cut {
    /// The request with this id took too long.
    TimedOut(u64),
    /// What it had is given back, and not charged.
    Withdrawn,
}

pub enum Place {
    /// Until this time.
    Empty(Instant),
    Filled(Box<Worker>),
}

pub struct Worker {
    /// `None` once it has been told to exit. It holds no more than the window.
    pub requests: Option<UnboundedSender<Vec<Request>>>,
    pub kill: CancellationToken,
    pub started: Instant,
    /// In the order in which they were sent. The last few are still in `unsent`.
    pub running: VecDeque<Running>,
    pub unsent: Vec<Request>,
    /// A suspect, which waits for those to end.
    pub next: Option<(Task, Turn)>,
    /// Only the first of `running` is timed, and only from here: the others may not have been looked at yet.
    pub first_since: Instant,
    pub replied_at: Option<Instant>,
    /// It has replied, or said that it is ready. Until then it may still be starting.
    pub is_warm: bool,
    /// It has said that it is ready, or given a verdict other than a retry.
    pub works: bool,
    /// How long its last task took, and whether that was far longer than another worker's.
    pub last_took: Option<Duration>,
    pub is_slow: bool,
    /// It takes nothing until then. A slow worker rests so that the key which it has just freed goes to another.
    pub rests_until: Option<Instant>,
    pub records: u64,
    pub is_retiring: bool,
    pub said_exit: bool,
    /// It was started before the last reload.
    pub is_outdated: bool,
    pub cut: Option<Cut>,
}

impl Place {
    pub fn worker(&self) -> Option<&Worker> {
        if let Self::Filled(worker) = self { Some(worker) } else { None }
    }

    pub fn worker_mut(&mut self) -> Option<&mut Worker> {
        if let Self::Filled(worker) = self { Some(worker) } else { None }
    }
}

impl Worker {
    pub fn new(now: Instant, requests: UnboundedSender<Vec<Request>>, kill: CancellationToken) -> Self {
        Self {
            requests: Some(requests),
            kill,
            started: now,
            running: VecDeque::new(),
            unsent: Vec::new(),
            next: None,
            first_since: now,
            replied_at: None,
            is_warm: false,
            works: false,
            last_took: None,
            is_slow: false,
            rests_until: None,
            records: 0,
            is_retiring: false,
            said_exit: false,
            is_outdated: false,
            cut: None,
        }
    }

    /// How many more tasks it can take.
    pub fn room(&self, window: usize) -> usize {
        let has_suspect = self.next.is_some() || self.running.front().is_some_and(|first| first.task.is_suspect);
        if self.is_retiring || has_suspect || self.rests_until.is_some() { 0 } else { window - self.running.len() }
    }

    pub fn serves(&self, pipeline: usize) -> bool {
        let turns = self.running.iter().map(|running| running.turn).chain(self.next.as_ref().map(|(_, turn)| *turn));
        turns.into_iter().any(|turn| turn.pipeline == pipeline)
    }

    pub fn cut_short(&mut self, cut: Cut) {
        self.cut.get_or_insert(cut);
        self.is_retiring = true;
        self.kill.cancel();
    }
}
