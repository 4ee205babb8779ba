//! Starts, times, retires and replaces workers.

use std::time::{Duration, Instant};

use tokio::sync::mpsc::unbounded_channel;
use tokio_util::sync::CancellationToken;
use weirgate_api::text;

use super::{Foreman, LONGEST_SLEEP};
use crate::handlers::{End, Line};
use crate::worker::{Cut, Place, Worker};
use crate::{Error, Handler};

/// If no worker has ever read a record, this many deaths in a row mean that the command is wrong.
const FALSE_STARTS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const FIRST_REPLY_WARNING: Duration = Duration::from_secs(3);
/// A new worker that has not replied is taken to be sound after this long: if it is idle, and if it is busy.
const SOUND_AFTER: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(5)];

pub struct Supervision {
    /// No timeout or lease ends before this.
    pub next_check: Instant,
    pub first_sent: Option<Instant>,
    pub replaced: u64,
    /// By place, the workers in a row that died with no reply.
    deaths: Vec<u32>,
    any_has_read: bool,
    /// Set by the first reply, or by the warning that there has been none.
    needs_no_warning: bool,
    /// The place that a reload has come to.
    reloading: Option<usize>,
}

impl Supervision {
    pub fn new(now: Instant, workers: usize) -> Self {
        let deaths = vec![0; workers];
        Self {
            next_check: now,
            first_sent: None,
            replaced: 0,
            deaths,
            any_has_read: false,
            needs_no_warning: false,
            reloading: None,
        }
    }

    pub fn check_by(&mut self, times: impl IntoIterator<Item = Instant>) {
        self.next_check = times.into_iter().fold(self.next_check, Instant::min);
    }

    pub fn note_reply(&mut self, index: usize) {
        (self.deaths[index], self.any_has_read, self.needs_no_warning) = (0, true, true);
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
            match &mut self.places[index] {
                Place::Empty(_) if is_stopping => {}
                Place::Empty(until) if *until <= now => self.fill(now, index),
                Place::Empty(until) => self.wake_at = self.wake_at.min(*until),
                Place::Filled(worker) => {
                    worker.next.take_if(|_| is_stopping);
                    if (worker.is_retiring || is_stopping) && worker.running.is_empty() && worker.next.is_none() {
                        worker.requests = None;
                    }
                }
            }
        }
    }

    fn fill(&mut self, now: Instant, index: usize) {
        let ((sender, requests), kill) = (unbounded_channel(), CancellationToken::new());
        match self.launcher.launch(Line { index, requests, events: self.events.0.clone(), kill: kill.clone() }) {
            Ok(()) => self.places[index] = Place::Filled(Worker::new(now, sender, kill).into()),
            // It has worked before, so its file may be in the middle of being replaced.
            Err(error) if self.supervision.any_has_read => {
                let pause = self.back_off(now, index);
                tracing::warn!("{error}. Trying again in {pause}");
            }
            Err(error) => self.fail(error),
        }
    }

    fn back_off(&mut self, now: Instant, index: usize) -> String {
        let deaths = &mut self.supervision.deaths[index];
        *deaths += 1;
        let pause = (FIRST_PAUSE * (1 << (*deaths).min(10))).min(LONGEST_PAUSE);
        self.places[index] = Place::Empty(now + pause);
        self.wake_by(now + pause);
        text::duration(text::millis(pause))
    }

    /// `read` of its tasks had reached it.
    pub(super) fn note_end(&mut self, now: Instant, index: usize, worker: &Worker, read: usize, end: &End) {
        if self.stopping_since.is_some() || !matches!(self.settings.handler, Handler::LongLived(_)) {
            return;
        }
        self.supervision.replaced += 1;
        self.supervision.any_has_read |= read > 0;
        let ending = match worker.cut {
            Some(Cut::Withdrawn) => return,
            Some(Cut::TimedOut(_)) => format!("ran out of time{}", end.last_words),
            None if worker.said_exit || worker.requests.is_none() => return,
            None => end.ending.clone(),
        };
        let when = if worker.replied_at.is_some() { "now".into() } else { format!("in {}", self.back_off(now, index)) };
        match read {
            0 if !self.supervision.any_has_read && self.supervision.deaths[index] >= FALSE_STARTS => {
                self.fail(Error::NeverReads { ending })
            }
            0 if self.supervision.any_has_read => {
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
        let is_new = |worker: &Worker| worker.started.elapsed() < SOUND_AFTER[0];
        self.places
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

    pub(super) fn begin_reload(&mut self) {
        if let Handler::LongLived(_) = self.settings.handler {
            tracing::info!("replacing the workers one by one");
            self.places.iter_mut().filter_map(Place::worker_mut).for_each(|worker| worker.is_outdated = true);
            self.supervision.reloading.get_or_insert(0);
        }
    }

    /// The next old worker goes only when the last new one is sound. So broken code costs one worker.
    fn go_on_reloading(&mut self, now: Instant) {
        while let Some(worker) = self.supervision.reloading.and_then(|index| self.places[index].worker_mut()) {
            if worker.is_outdated {
                worker.is_retiring = true;
                return;
            }
            let sound_at = worker.started + SOUND_AFTER[usize::from(!worker.running.is_empty())];
            if worker.replied_at.is_none() && now < sound_at {
                return self.wake_by(sound_at);
            }
            self.supervision.reloading =
                self.places.iter().position(|place| place.worker().is_some_and(|worker| worker.is_outdated));
            if self.supervision.reloading.is_none() {
                tracing::info!("all workers are replaced");
            }
        }
        // The place is about to be filled.
        self.supervision.reloading.into_iter().for_each(|_| self.wake_by(now + SOUND_AFTER[0]));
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
