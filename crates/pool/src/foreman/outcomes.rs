//! What replies, deaths and written output mean for the records concerned.

use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use weirgate_api::{FailureKind, text};
use weirgate_client::Verdict;

use super::Foreman;
use super::reloading::REST_AFTER_FAILURE;
use crate::Handler;
use crate::handlers::{End, Event, Reply};
use crate::sink::Written;
use crate::worker::{Cut, Place, Running, Worker};

/// A worker is slow if its last task took at least this long, and this many times as long as another worker's.
const SLOW_TASK: Duration = Duration::from_millis(50);
const SLOW_FACTOR: u32 = 4;
/// It then rests for this part of that time.
const REST_DIVISOR: u32 = 50;
const LONGEST_REST: Duration = Duration::from_millis(500);
/// A request that has timed out is waited for this many timeouts more, and no longer than this.
const OPEN_FOR_TIMEOUTS: u32 = 10;
const LONGEST_OPEN: Duration = Duration::from_secs(300);

impl Foreman {
    pub(super) fn handle(&mut self, now: Instant, event: Event) {
        match event {
            Event::Replies(index, replies) => {
                replies.into_iter().for_each(|reply| self.handle_reply(now, index, reply))
            }
            Event::Ready(index) => {
                if let Some(worker) = self.places[index].worker_mut() {
                    worker.is_warm = true;
                    worker.works = true;
                }
            }
            Event::Outgrown(index) => {
                self.places[index].worker_mut().into_iter().for_each(|worker| worker.is_retiring = true)
            }
            Event::Ended(index, end) => self.handle_end(now, index, end),
            Event::Failed(error) => self.fail(error),
        }
    }

    fn handle_reply(&mut self, now: Instant, index: usize, Reply { id, verdict, outputs, retires }: Reply) {
        let Some(worker) = self.places[index].worker_mut() else { return };
        let place = worker.running.iter().position(|running| running.id == id);
        let Some(running) = place.and_then(|place| worker.running.remove(place)) else { return };
        if place == Some(0) {
            worker.first_since = now;
        }
        (worker.is_retiring, worker.said_exit) = (worker.is_retiring || retires, worker.said_exit || retires);
        let since = worker.replied_at.replace(now);
        worker.works |= verdict.as_failure().is_none_or(|failure| failure.kind() != FailureKind::Retry);
        let was_warm = std::mem::replace(&mut worker.is_warm, true);
        self.supervision.note_reply(index);
        let took = self.bill(now, &running, since);
        // A first task may have waited for the worker to start.
        if index == self.trial_place() {
            self.rest_trial(now + REST_AFTER_FAILURE);
        } else if was_warm {
            self.compare_speed(now, index, took);
        }
        self.lanes[running.turn.pipeline].answer(running.task, verdict, outputs);
    }

    /// A key's next record is the oldest that can run, so a slow worker would otherwise get it again and again.
    fn compare_speed(&mut self, now: Instant, index: usize, took: Duration) {
        let is_far_quicker = |worker: &Worker| worker.last_took.is_some_and(|other| other * SLOW_FACTOR < took);
        let others = self.places.iter().enumerate().filter(|(other, _)| *other != index);
        let is_slow = took > SLOW_TASK
            && matches!(self.settings.handler, Handler::LongLived(_))
            && others.filter_map(|(_, place)| place.worker()).any(is_far_quicker);
        let Some(worker) = self.places[index].worker_mut() else { return };
        worker.last_took = Some(took);
        worker.is_slow = is_slow;
        worker.rests_until =
            (is_slow && worker.running.is_empty()).then(|| now + (took / REST_DIVISOR).min(LONGEST_REST));
    }

    /// A worker's time goes to the task that ends it: the time since that was sent, or since the reply before.
    fn bill(&mut self, now: Instant, running: &Running, since: Option<Instant>) -> Duration {
        let took = now - running.sent.max(since.unwrap_or(running.sent));
        self.shares.finish(running.turn, self.seconds(running.sent), took.as_secs_f64());
        let status = &mut self.lanes[running.turn.pipeline].status;
        status.running -= running.task.records().len() as u64;
        status.worker_time += took;
        took
    }

    fn handle_end(&mut self, now: Instant, index: usize, mut end: End) {
        let Place::Filled(mut worker) = std::mem::replace(&mut self.places[index], Place::Empty(now)) else { return };
        let read = worker.running.iter().filter(|running| running.id <= end.last_read).count();
        self.note_end(now, index, &worker, read, &end);
        // New code that has never worked is more likely to be at fault than the record.
        let was_on_trial = index == self.trial_place();
        let mut since = worker.replied_at;
        for mut running in worker.running.drain(..) {
            self.bill(now, &running, since.replace(now));
            let lane = &mut self.lanes[running.turn.pipeline];
            let is_to_blame =
                running.id <= end.last_read && !worker.said_exit && !was_on_trial && worker.cut != Some(Cut::Withdrawn);
            match worker.cut {
                Some(Cut::TimedOut(id)) if is_to_blame && read == 1 && id == running.id => {
                    let timeout = text::duration(text::millis(lane.pipeline.timeout));
                    let error = format!("the worker gave no answer within the timeout of {timeout}{}", end.last_words);
                    match end.open_request.take() {
                        // A slow server is no reason to think that the record kills.
                        Some(request) => self.wait_for_request(running, request, Verdict::retry(error)),
                        None => lane.settle(running.task, Verdict::crash(error)),
                    }
                }
                Some(Cut::Withdrawn) if self.is_aborting && end.open_request.is_some() => lane.abandon(running.task),
                None if is_to_blame && read == 1 => lane.settle(running.task, Verdict::crash(&end.error)),
                _ => {
                    running.task.is_suspect |= is_to_blame;
                    lane.put_back(running.task);
                }
            }
        }
        worker.next.into_iter().for_each(|(task, turn)| self.lanes[turn.pipeline].put_back(task));
    }

    /// Keeps a task's keys until its request has closed, so that the URL does not get a later record before it is done.
    fn wait_for_request(
        &mut self,
        Running { task, turn, .. }: Running,
        request: BoxFuture<'static, ()>,
        verdict: Verdict,
    ) {
        let lane = &mut self.lanes[turn.pipeline];
        lane.count_open_requests(1);
        let longest_wait = lane.pipeline.timeout.saturating_mul(OPEN_FOR_TIMEOUTS).min(LONGEST_OPEN);
        let abort = self.controls.abort.clone();
        self.open_requests.spawn(weirgate_tasks::essential("wait for an open request", async move {
            let lease_ending = async {
                while let Some(end) = task.lease_ends_at().filter(|end| *end > Instant::now()) {
                    tokio::time::sleep_until(end.into()).await;
                }
            };
            let verdict = tokio::select! {
                _ = tokio::time::timeout(longest_wait, request) => Some(verdict),
                () = lease_ending => Some(verdict),
                () = abort.cancelled() => None,
            };
            (turn.pipeline, task, verdict)
        }));
    }

    pub(super) fn handle_written(&mut self, lane: usize, written: Written) {
        let tasks = self.lanes[lane].sink.written();
        match written {
            Ok(mut refusals) => {
                for (place, task) in tasks.into_iter().enumerate() {
                    self.lanes[lane].settle_written(task, refusals.remove(&place).unwrap_or_default());
                }
            }
            Err(error) => self.fail(error),
        }
    }
}
