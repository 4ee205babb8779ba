//! Replaces the workers after a deploy. The old ones stay until one more, on trial beside them, has shown that it works.

use std::time::{Duration, Instant};

use super::Foreman;
use crate::Handler;
use crate::worker::Place;

/// The code has worked once, so a new worker that has not spoken is taken to have started after this long.
const STARTED_IF_IDLE: Duration = Duration::from_millis(500);
const STARTED_IF_BUSY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Reload {
    /// It waits for the worker on trial to reply, or to say that it is ready.
    Trying,
    /// It has come to the worker in this place.
    Replacing(usize),
}

impl Foreman {
    pub(super) fn trial_place(&self) -> usize {
        self.settings.workers
    }

    pub(super) fn begin_reload(&mut self) {
        if !matches!(self.settings.handler, Handler::LongLived(_)) {
            return;
        }
        tracing::info!(
            r#"trying a new worker; the old ones stay until it has answered a record, or said {{"ready":true}}"#
        );
        self.supervision.has_worked = true;
        self.places.iter_mut().filter_map(Place::worker_mut).for_each(|worker| worker.is_outdated = true);
        let trial_place = self.trial_place();
        match &mut self.places[trial_place] {
            Place::Filled(earlier_trial) => earlier_trial.is_retiring = true,
            Place::Empty(until) => *until = Instant::now(),
        }
        self.reload = Some(Reload::Trying);
    }

    pub(super) fn go_on_reloading(&mut self, now: Instant) {
        if self.reload == Some(Reload::Trying) {
            let trial_place = self.trial_place();
            let trial = self.places[trial_place].worker_mut();
            let Some(trial) = trial.filter(|worker| worker.is_warm && !worker.is_outdated) else { return };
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
