//! What replies, deaths and written output mean for the records concerned.

use std::time::Instant;

use weirgate_api::text;
use weirgate_client::Verdict;

use super::Foreman;
use crate::handlers::{End, Event, Reply};
use crate::worker::{Cut, Place, Running};
use crate::{Error, Handler};

impl Foreman {
    pub(super) fn handle(&mut self, now: Instant, event: Event) {
        match event {
            Event::Replies(index, replies) => {
                replies.into_iter().for_each(|reply| self.handle_reply(now, index, reply))
            }
            Event::Outgrown(index) => {
                self.places[index].worker_mut().into_iter().for_each(|worker| worker.is_retiring = true)
            }
            Event::Ended(index, end) => self.handle_end(now, index, &end),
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
        self.supervision.note_reply(index);
        self.bill(now, &running, since);
        self.lanes[running.turn.pipeline].answer(running.task, verdict, outputs);
    }

    /// A worker's time goes to the task that ends it: the time since that was sent, or since the reply before.
    fn bill(&mut self, now: Instant, running: &Running, since: Option<Instant>) {
        let took = now - running.sent.max(since.unwrap_or(running.sent));
        self.shares.finish(running.turn, self.seconds(running.sent), took.as_secs_f64());
        let status = &mut self.lanes[running.turn.pipeline].status;
        status.running -= running.task.records().len() as u64;
        status.worker_time += took;
    }

    fn handle_end(&mut self, now: Instant, index: usize, end: &End) {
        let Place::Filled(mut worker) = std::mem::replace(&mut self.places[index], Place::Empty(now)) else { return };
        let read = worker.running.iter().filter(|running| running.id <= end.last_read).count();
        self.note_end(now, index, &worker, read, end);
        let mut since = worker.replied_at;
        for mut running in worker.running.drain(..) {
            self.bill(now, &running, since.replace(now));
            let lane = &mut self.lanes[running.turn.pipeline];
            let is_to_blame = running.id <= end.last_read && !worker.said_exit && worker.cut != Some(Cut::Withdrawn);
            match worker.cut {
                Some(Cut::TimedOut(id)) if is_to_blame && read == 1 && id == running.id => {
                    let timeout = text::duration(text::millis(lane.pipeline.timeout));
                    let error = format!("the worker gave no answer within the timeout of {timeout}{}", end.last_words);
                    // A slow server is no reason to think that the record kills.
                    let verdict =
                        if let Handler::Url(_) = self.settings.handler { Verdict::retry } else { Verdict::crash };
                    lane.settle(running.task, verdict(error));
                }
                None if is_to_blame && read == 1 => lane.settle(running.task, Verdict::crash(&end.error)),
                _ => {
                    running.task.is_suspect |= is_to_blame;
                    lane.put_back(running.task);
                }
            }
        }
        worker.next.into_iter().for_each(|(task, turn)| self.lanes[turn.pipeline].put_back(task));
    }

    pub(super) fn handle_written(&mut self, lane: usize, result: Result<(), Error>) {
        let tasks = self.lanes[lane].sink.written();
        match result {
            Ok(()) => tasks.into_iter().for_each(|task| self.lanes[lane].settle(task, Verdict::ack())),
            Err(error) => self.fail(error),
        }
    }
}
