//! Replaces the workers after a deploy. The old ones stay until one more, on trial beside them, has shown that it works.

use std::time::{Duration, Instant};

use super::Foreman;
use crate::Handler;
use crate::handlers::End;
use crate::worker::{Cut, Place, Worker};

/// The code has worked once, so a new worker that has not spoken is taken to have started after this long.
const STARTED_IF_IDLE: Duration = Duration::from_millis(500);
const STARTED_IF_BUSY: Duration = Duration::from_secs(5);
/// A worker on trial gets its first record after this long. It doubles each time that one has not read its record.
pub const FIRST_BOOT_TIME: Duration = Duration::from_millis(500);
const LONGEST_BOOT_TIME: Duration = Duration::from_secs(300);
/// So new code that fails every record fails few of them.
pub const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Reload {
    /// It waits for the worker on trial to finish a record, or to say that it is ready.
    Trying,
    /// It has come to the worker in this place.
    Replacing(usize),
}

impl Foreman {
    pub(super) fn trial_place(&self) -> usize {
        self.settings.workers
    }

    pub(super) fn rest_trial(&mut self, until: Instant) {
        let trial_place = self.trial_place();
        if let Some(trial) = self.places[trial_place].worker_mut() {
            trial.rests_until = Some(until);
            self.wake_by(until);
        }
    }

    pub(super) fn note_trial_end(&mut self, now: Instant, worker: &Worker, end: &End) {
        if end.was_not_reading {
            self.boot_time = (2 * self.boot_time).min(LONGEST_BOOT_TIME);
        }
        let ending = match worker.cut {
            _ if end.was_not_reading => "was not reading yet",
            Some(Cut::TimedOut(_)) => "ran out of time",
            _ if worker.is_retiring => return,
            _ => &end.ending,
        };
        let pause = self.back_off(now, self.trial_place());
        tracing::warn!(
            "a new worker {ending}, so the old ones stay, and no record is charged. Trying again in {pause}"
        );
    }

    pub(super) fn begin_reload(&mut self) {
        if !matches!(self.settings.handler, Handler::LongLived(_)) {
            return;
        }
        tracing::info!(
            r#"trying a new worker; the old ones stay until it has finished a record, or said {{"ready":true}}"#
        );
        self.supervision.has_worked = true;
        self.places.iter_mut().filter_map(Place::worker_mut).for_each(|worker| worker.is_outdated = true);
        let trial_place = self.trial_place();
        match &mut self.places[trial_place] {
            Place::Filled(earlier_trial) => earlier_trial.is_retiring = true,
            Place::Empty(until) => *until = Instant::now(),
        }
        self.boot_time = FIRST_BOOT_TIME;
        self.reload = Some(Reload::Trying);
    }

    pub(super) fn go_on_reloading(&mut self, now: Instant) {
        if self.reload == Some(Reload::Trying) {
            let trial_place = self.trial_place();
            let trial = self.places[trial_place].worker_mut();
            let Some(trial) = trial.filter(|worker| worker.works && !worker.is_outdated) else { return };
            trial.is_retiring = true;
            tracing::info!("replacing the workers one by one");
            self.go_to_next_outdated();
        }
        while let Some(Reload::Replacing(index)) = self.reload {
            // An empty place is about to be filled.
            let Some(worker) = self.places[index].worker_mut() else { return self.wake_by(now + STARTED_IF_IDLE) };
            if worker.is_outdated {
                worker.is_retiring = true;
                return;
            }
            let started_at = worker.started + if worker.running.is_empty() { STARTED_IF_IDLE } else { STARTED_IF_BUSY };
            if !worker.is_warm && now < started_at {
                return self.wake_by(started_at);
            }
            self.go_to_next_outdated();
        }
    }

    fn go_to_next_outdated(&mut self) {
        let is_outdated = |place: &Place| place.worker().is_some_and(|worker| worker.is_outdated);
        self.reload = self.places[..self.trial_place()].iter().position(is_outdated).map(Reload::Replacing);
        if self.reload.is_none() {
            tracing::info!("all workers are replaced");
        }
    }
}
