//! Fills the workers' free room.

use std::time::Instant;

use super::Foreman;
use crate::handlers::Request;
use crate::lane::Demand;
use crate::shares::Turn;
use crate::task::Task;
use crate::worker::{Place, Running, Worker};

impl Foreman {
    pub(super) fn assign(&mut self, now: Instant) {
        if self.stopping_since.is_some() {
            return self.lanes.iter_mut().for_each(|lane| lane.resumed.clear());
        }
        for index in 0..self.places.len() {
            let idle =
                self.places[index].worker_mut().filter(|worker| worker.running.is_empty() && worker.cut.is_none());
            if let Some((task, turn)) = idle.and_then(|worker| worker.next.take()) {
                self.send(now, index, task, turn);
            }
        }
        let (mut demands, mut kept_free): (Vec<_>, _) =
            (self.lanes.iter_mut().map(|lane| lane.demand(now)).collect(), 0);
        while self.has_room_beyond(kept_free) {
            let wants = |lane: usize| demands[lane].is_ready || demands[lane].expected > 0 && demands.len() > 1;
            let Some(turn) = self.shares.choose(self.seconds(now), wants) else { break };
            let (lane, demand) = (turn.pipeline, &mut demands[turn.pipeline]);
            match self.best_place(lane) {
                Some(_) if !demand.is_ready => {
                    kept_free = std::mem::take(&mut demand.expected).saturating_add(kept_free)
                }
                Some(index) if let Some(task) = self.lanes[lane].take(now) => {
                    self.give(now, index, task, turn);
                    *demand = self.lanes[lane].demand(now);
                }
                _ => *demand = Demand::default(),
            }
        }
        demands.into_iter().filter_map(|demand| demand.until).for_each(|time| self.wake_by(time));
        for worker in self.places.iter_mut().filter_map(Place::worker_mut).filter(|worker| !worker.unsent.is_empty()) {
            // If it has died, the news of that is on its way.
            let _ = worker.requests.as_ref().map(|requests| requests.send(std::mem::take(&mut worker.unsent)));
        }
    }

    fn has_room_beyond(&self, kept_free: usize) -> bool {
        let mut room = 0;
        self.places.iter().filter_map(Place::worker).any(|worker| {
            room += worker.room(self.settings.window);
            room > kept_free
        })
    }

    /// The worker that may take a task of this pipeline, and is likely to finish it soonest.
    fn best_place(&self, lane: usize) -> Option<usize> {
        let workers = || self.places.iter().enumerate().filter_map(|(index, place)| Some((index, place.worker()?)));
        let serving = || workers().filter(|(_, worker)| worker.serves(lane)).count();
        let may_spread = self.lanes[lane].pipeline.max_workers.is_none_or(|most| serving() < most);
        // A worker that is on trial runs in place of another, and not beside it.
        let busy = || workers().filter(|(_, worker)| !worker.running.is_empty()).count();
        let may_wake = self.places[self.trial_place()].worker().is_none() || busy() < self.settings.workers;
        let free = workers().filter(|(_, worker)| {
            worker.room(self.settings.window) > 0
                && (may_spread || worker.serves(lane))
                && (may_wake || !worker.running.is_empty())
        });
        let rank = |(index, worker): &(usize, &Worker)| {
            (*index != self.trial_place(), worker.running.len(), worker.is_slow, !worker.is_warm, worker.started)
        };
        free.min_by_key(rank).map(|(index, _)| index)
    }

    fn give(&mut self, now: Instant, index: usize, task: Task, turn: Turn) {
        match self.places[index].worker_mut() {
            Some(worker) if task.is_suspect && !worker.running.is_empty() => worker.next = Some((task, turn)),
            _ => self.send(now, index, task, turn),
        }
    }

    fn send(&mut self, now: Instant, index: usize, task: Task, turn: Turn) {
        let (seconds, lease_ends_at) = (self.seconds(now), task.lease_ends_at());
        let Some(worker) =
            self.places[index].worker_mut().filter(|_| lease_ends_at > Some(now) && !task.is_withdrawn())
        else {
            return;
        };
        let (lane, records): (_, Vec<_>) = (&mut self.lanes[turn.pipeline], task.records().cloned().collect());
        self.last_id += 1;
        self.shares.start(turn, seconds);
        self.supervision.check_by(lease_ends_at.into_iter().chain(now.checked_add(lane.pipeline.timeout)));
        self.supervision.first_sent.get_or_insert(now);
        lane.status.running += records.len() as u64;
        worker.records += records.len() as u64;
        worker.is_retiring |= self.settings.max_records.is_some_and(|most| worker.records >= most);
        if worker.running.is_empty() {
            worker.first_since = now;
        }
        worker.unsent.push(Request { id: self.last_id, pipeline: lane.pipeline.clone(), records });
        worker.running.push_back(Running { id: self.last_id, task, turn, sent: now });
    }
}
