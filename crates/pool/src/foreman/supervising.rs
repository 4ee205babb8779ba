//! Starts, times, retires and replaces workers.

use std::time::{Duration, Instant};

use tokio::sync::mpsc::unbounded_channel;
use tokio_util::sync::CancellationToken;
use weirgate_api::text;
use weirgate_tasks::Backoff;

use super::reloading::Reload;
use super::{Foreman, LONGEST_SLEEP};
use crate::handlers::{End, Line};
use crate::worker::{Cut, Place, Worker};
use crate::{Error, Handler};

/// If no worker has ever read a record, this many deaths in a row mean that the command is wrong.
const FALSE_STARTS: u32 = 3;
/// These are the pauses before a worker that keeps failing to start is started again.
const RESTART_BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(5));
const FIRST_REPLY_WARNING: Duration = Duration::from_secs(3);
/// A worker that has lived this long is not counted as dying.
const SURVIVAL_TIME: Duration = Duration::from_millis(500);

pub struct Supervision {
    /// No timeout or lease ends before this.
    pub next_check: Instant,
    pub first_sent: Option<Instant>,
    pub replaced: u64,
    /// By place, the workers in a row that died with no reply.
    deaths: Vec<u32>,
    /// By place, the workers in a row that died before they read a record. Only those make the next one wait.
    restart_backoffs: Vec<Backoff>,
    /// Whether the command is known to have been right, so that workers which do not start are no reason to give up.
    pub has_worked: bool,
    /// Set by the first reply, or by the warning that there has been none.
    needs_no_warning: bool,
}

impl Supervision {
    pub fn new(now: Instant, places: usize) -> Self {
        Self {
            next_check: now,
            first_sent: None,
            replaced: 0,
            deaths: vec![0; places],
            restart_backoffs: vec![RESTART_BACKOFF; places],
            has_worked: false,
            needs_no_warning: false,
        }
    }

    pub fn check_by(&mut self, times: impl IntoIterator<Item = Instant>) {
        self.next_check = times.into_iter().fold(self.next_check, Instant::min);
    }

    pub fn note_reply(&mut self, index: usize) {
        self.deaths[index] = 0;
        self.restart_backoffs[index].reset();
        self.has_worked = true;
        self.needs_no_warning = true;
    }
}

impl Foreman {
    pub(super) fn supervise(&mut self, now: Instant) {
        if now >= self.supervision.next_check {
            self.check_deadlines(now);
        }
        self.go_on_reloading(now);
        self.warn_of_buffering(now);
        for index in 0..self.places.len() {
            let is_stopping = self.stopping_since.is_some();
            let is_unused = index == self.trial_place() && self.reload != Some(Reload::Trying);
            match &mut self.places[index] {
                Place::Empty(_) if is_stopping || is_unused => {}
                Place::Empty(until) if *until <= now => self.fill(now, index),
                Place::Empty(until) => self.wake_at = self.wake_at.min(*until),
                Place::Filled(worker) => {
                    worker.next.take_if(|(task, _)| is_stopping || task.is_withdrawn());
                    worker.rests_until.take_if(|until| *until <= now);
                    self.wake_at = worker.rests_until.map_or(self.wake_at, |until| until.min(self.wake_at));
                    if (worker.is_retiring || is_stopping) && worker.running.is_empty() && worker.next.is_none() {
                        worker.requests = None;
                    }
                }
            }
        }
    }

    fn fill(&mut self, now: Instant, index: usize) {
        let ((sender, requests), kill) = (unbounded_channel(), CancellationToken::new());
        let is_on_trial = index == self.trial_place();
        match self.launcher.launch(Line {
            index,
            requests,
            events: self.events.0.clone(),
            kill: kill.clone(),
            is_on_trial,
        }) {
            Ok(()) => {
                self.places[index] = Place::Filled(Worker::new(now, sender, kill).into());
                if is_on_trial {
                    self.rest_trial(now + self.boot_time);
                }
            }
            // It has worked before, so its file may be in the middle of being replaced.
            Err(error) if self.supervision.has_worked => {
                self.supervision.deaths[index] += 1;
                let pause = self.back_off(now, index);
                tracing::warn!("{error}. Trying again in {pause}");
            }
            Err(error) => self.fail(error),
        }
    }

    pub(super) fn back_off(&mut self, now: Instant, index: usize) -> String {
        let pause = self.supervision.restart_backoffs[index].next_pause();
        self.places[index] = Place::Empty(now + pause);
        self.wake_by(now + pause);
        text::duration(text::millis(pause))
    }

    /// `read` of its tasks had reached it.
    pub(super) fn note_end(&mut self, now: Instant, index: usize, worker: &Worker, read: usize, end: &End) {
        if self.stopping_since.is_some() || !matches!(self.settings.handler, Handler::LongLived(_)) {
            return;
        }
        if index == self.trial_place() {
            return self.note_trial_end(now, worker, end);
        }
        self.supervision.replaced += 1;
        self.supervision.has_worked |= read > 0;
        let ending = match worker.cut {
            Some(Cut::Withdrawn) => return,
            Some(Cut::TimedOut(_)) => format!("ran out of time{}", end.last_words),
            None if worker.said_exit || worker.requests.is_none() => return,
            None => end.ending.clone(),
        };
        self.supervision.deaths[index] += u32::from(worker.replied_at.is_none());
        let when = if read > 0 || worker.replied_at.is_some() {
            self.supervision.restart_backoffs[index].reset();
            "now".into()
        } else {
            format!("in {}", self.back_off(now, index))
        };
        match read {
            0 if !self.supervision.has_worked && self.supervision.deaths[index] >= FALSE_STARTS => {
                self.fail(Error::NeverReads { ending })
            }
            0 if self.supervision.has_worked => {
                tracing::warn!("worker {} {ending} between records, and is replaced {when}", index + 1)
            }
            2.. => tracing::warn!(
                "worker {} {ending} with {read} lines unanswered; none is charged, and each runs again by itself",
                index + 1
            ),
            _ => {}
        }
    }

    pub(super) fn workers_keep_dying(&self) -> bool {
        let is_new = |worker: &Worker| worker.started.elapsed() < SURVIVAL_TIME;
        self.places[..self.trial_place()]
            .iter()
            .zip(&self.supervision.deaths)
            .all(|(place, deaths)| *deaths >= FALSE_STARTS && place.worker().is_none_or(is_new))
    }

    fn check_deadlines(&mut self, now: Instant) {
        self.supervision.next_check = now + LONGEST_SLEEP;
        for worker in self.places.iter_mut().filter_map(Place::worker_mut).filter(|worker| worker.cut.is_none()) {
            let mut cut = None;
            for (place, running) in worker.running.iter().enumerate() {
                let timed_from = if place == 0 { worker.first_since } else { now };
                let timeout_at = timed_from.checked_add(self.lanes[running.turn.pipeline].pipeline.timeout);
                let lease_ends_at = running.task.lease_ends_at();
                if lease_ends_at <= Some(now) {
                    cut = Some(Cut::Withdrawn);
                } else if timeout_at.is_some_and(|time| time <= now) {
                    cut = Some(Cut::TimedOut(running.id));
                } else {
                    self.supervision.check_by(timeout_at.into_iter().chain(lease_ends_at));
                }
            }
            if cut == Some(Cut::Withdrawn) {
                tracing::warn!("a worker is stopped, because its lease could not be renewed");
            }
            cut.into_iter().for_each(|cut| worker.cut_short(cut));
        }
    }

    fn warn_of_buffering(&mut self, now: Instant) {
        let may_warn = !self.supervision.needs_no_warning && matches!(self.settings.handler, Handler::LongLived(_));
        let first_sent = self.supervision.first_sent.filter(|_| may_warn);
        let Some(due) = first_sent.map(|sent| sent + FIRST_REPLY_WARNING) else { return };
        if now < due {
            return self.wake_by(due);
        }
        self.supervision.needs_no_warning = true;
        tracing::warn!(
            "no worker has replied yet. Unless records take this long, its output may be buffered: flush after each reply, \
             which must be one line (Python: flush=True; jq: -c --unbuffered). For a command that reads one value and exits, add --each"
        );
    }
}
